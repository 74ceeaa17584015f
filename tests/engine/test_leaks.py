"""What a training says beside its score: of copies, of giveaways, and of the latest records."""

import html
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import infer, read_json, read_rows, run, shared_data, train
from trainrig.data.leaks import giveaways, time_column

QUICK = ["model=mlp", "optimizer.args.lr=0.02", "data_loader.args.batch_size=128"]
QUICK += ["trainer.epochs=30", "trainer.monitor=train/loss"]


def trained_on(table, *overrides, report=False):
    """Return the line that the leak checks print, and `run.json`."""
    table.to_csv("table.csv", index_label="id")
    data = ["data_loader=table", "data_loader.args.data_dir=table.csv", "data_loader.args.target=y"]
    printed = run("train", *data, *QUICK, *overrides, f"report={report}", "run_dir=run").ok().out
    lines = [line for line in printed.splitlines() if line.startswith("Leak checks:")]
    assert len(lines) <= 1
    return "".join(lines), read_json("run/run.json")


def random_labels(original, noise=0.0):
    """Synthetic rows, where row n is a copy of the record `original[n]`."""
    random = np.random.RandomState(0)
    values = random.randn(600, 8)[original] + noise * random.randn(len(original), 8)
    return pd.DataFrame(values).add_prefix("x").assign(y=random.choice(["a", "b"], 600)[original])


@pytest.mark.parametrize("noise", [pytest.param(0, marks=pytest.mark.slow), 0.02])
def test_repeated_rows_with_random_labels_score_as_guessing_does(noise):
    table = random_labels(np.arange(600) % 150, noise)
    line, record = trained_on(table, "task=classification", "data_loader.args.test_split=0.4")
    # The test records are 60 coin tosses, whose mean has a spread of 0.065.
    assert record["scores"]["test"]["metrics"]["accuracy"] == pytest.approx(0.5, abs=0.17)
    assert "450 of 600. No test record has one in training" in line
    again = read_rows(infer("run", "data_loader.args.test_split=0.4") / "predictions.csv")
    assert [int(row["id"]) for row in again] == read_json("run/splits.json")["test"]


def test_copies_across_the_datas_own_split_are_counted_and_the_score_is_given_without_them():
    table = random_labels(np.r_[:150, :250]).assign(split=["train"] * 150 + ["test"] * 250)
    line, record = trained_on(table, "task=classification", "data_loader.args.validation_split=0")
    without = record["leaks"]["copies"]["without"]["metrics"]["accuracy"]
    assert record["scores"]["test"]["metrics"]["accuracy"] > 0.72
    assert without == pytest.approx(0.5, abs=0.13)
    assert f"copy of 150 test records. On the other 100, accuracy is {100 * without:.3g}%." in line


def drifting(count=400):
    """A synthetic target that rises steadily, and then falls in the last fifth."""
    random, place = np.random.RandomState(1), np.arange(count) / count
    level = 20 * np.minimum(place, 1.6 - place) - 40 * np.maximum(place - 0.8, 0)
    x = random.randn(count)
    return pd.DataFrame({"x": x, "y": level + 3 * x + 0.2 * random.randn(count)})


@pytest.mark.parametrize(
    "when",
    [
        np.arange(400) * 3 + 7000,
        pytest.param(pd.date_range("2024-01-01", periods=400, freq="h"), marks=pytest.mark.slow),
    ],
)
def test_with_a_serial_number_or_a_date_as_input_the_latest_rows_are_scored_too(when):
    line, record = trained_on(drifting().assign(when=when))
    latest = record["leaks"]["latest"]
    # Whatever continues the past misses the last fifth by 6 to 8 on average.
    assert record["scores"]["val"]["metrics"]["mae"] < 1.5 and latest["metrics"]["mae"] > 4.5
    assert (latest["records"], latest["fitted_on"]) == (80, 288)
    error = f"mean absolute error is {latest['metrics']['mae']:.4g}"
    assert f"On 80 of the latest records by 'when', {error}" in line


def test_dates_count_though_they_are_no_input_and_the_latest_rows_have_a_new_category():
    table = drifting().assign(date=pd.date_range("2024-01-01", periods=400))
    table["tool"] = ["old"] * 370 + ["new"] * 30
    _, record = trained_on(table[::-1], "data_loader.args.inputs=[x,tool]", "trainer.epochs=1")
    assert (record["leaks"]["latest"]["column"], record["leaks"]["latest"]["records"]) == (
        "date",
        50,
    )


@pytest.mark.slow
def test_a_split_in_order_and_a_fine_tuning_are_not_fitted_anew():
    table = drifting().assign(date=pd.date_range("2024-01-01", periods=400))
    assert trained_on(table, "data_loader.args.split_in_order=date")[0] == ""
    first = train("-c", "run/config.yaml", "data_loader.args.split_in_order=null", to="first")
    tuned = run("train", f"init_from={first}", "run_dir=tuned").ok().out
    assert "no score on the latest records by 'date': the model of init_from may have seen" in tuned


def test_an_input_that_gives_the_target_away_is_named_in_the_terminal_and_the_report():
    table = random_labels(np.arange(300))
    table["bin"] = table["y"].map({"a": "scrap", "b": "ship"})
    line, _ = trained_on(table, "task=classification", "trainer.epochs=1", report=True)
    assert line == "Leak checks: 'bin' alone gives 'y' away."
    assert line in html.unescape(Path("run/report.html").read_text(encoding="utf-8"))


def test_giveaways_are_found_in_any_form_and_merely_useful_inputs_are_not():
    random = np.random.RandomState(2)
    price, rows = np.exp(2 * random.randn(1000)), np.arange(1000)
    is_dear = price > np.quantile(price, 0.95)
    inputs = {
        "with tax": 1.2 * price + 0.001 * random.randn(1000),
        "log": np.log(price),
        "useful": np.log(price) + random.randn(1000),
        "name": rows.astype(str),
        "constant": np.ones(1000),
    }
    assert giveaways(inputs, price, rows, has_classes=False) == ["with tax", "log"]
    inputs["approved on"] = np.where(is_dear, random.rand(1000), np.nan)
    del inputs["with tax"], inputs["log"]
    assert giveaways(inputs, is_dear, rows, has_classes=True) == ["approved on"]


def test_no_column_of_housing_is_a_giveaway_or_tells_the_time():
    table = pd.read_csv(shared_data("housing") / "housing.csv").drop(columns="split")
    target = table.pop("median_house_value").to_numpy()
    columns = {name: np.array(table[name].tolist()) for name in table}
    assert giveaways(columns, target, np.arange(len(table)), has_classes=False) == []
    assert time_column(columns, list(columns)) is None


def test_rows_of_a_group_that_is_tested_are_left_out_and_counted():
    table = drifting(100).assign(lot=np.arange(100) // 10, split=["train"] * 87 + ["test"] * 13)
    _, record = trained_on(table, "data_loader.args.split_by=lot", "trainer.epochs=1")
    data, splits = record["data"], read_json("run/splits.json")
    assert max(splits["train"] + splits["val"]) == 79
    assert data["kept_from_training"] == data["in_no_split"] == 7
    assert sum(data["records"].values()) + data["in_no_split"] == data["total"]
