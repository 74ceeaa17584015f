"""Mixed targets, operating points, intervals and calibration. The tables are synthetic."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from support import (
    history,
    infer,
    read_json,
    read_rows,
    run,
    series_config,
    shared_data,
    train,
    write_rows,
)
from trainrig import load_model
from trainrig.tasks.threshold import Threshold, fit_temperature, softmax, tail_of

QUICK = ["data_loader=table", "trainer.epochs=4", "data_loader.args.batch_size=100"]
QUICK += ["model=mlp", "optimizer.args.lr=1e-2", "model.args.hidden=[16]"]


def column(rows, name, kind=float):
    return np.array([kind(row[name]) for row in rows])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """3,000 parts, of which a fifth are cracked. `noise` tells nothing."""
    home, random = tmp_path_factory.mktemp("heads"), np.random.RandomState(0)
    load, heat, noise = random.randn(3, 3000)
    cracked = load + 0.7 * random.randn(3000) > 1
    columns = {
        "load": load,
        "heat": heat,
        "noise": noise,
        "state": np.where(cracked, "cracked", "whole"),
        "hot": (heat > 0).astype(int),
        "length": 3 * heat + load + 0.5 * random.randn(3000),
        "split": np.repeat(["train", "val", "test"], 1000),
    }
    rows = zip(*columns.values(), strict=True)
    write_rows(home / "parts.csv", [dict(zip(columns, row, strict=True)) for row in rows])
    return home


@pytest.fixture(scope="module")
def parts(home):
    data = f"data_loader.args.data_dir={home / 'parts.csv'}"
    return [*QUICK, data, "data_loader.args.inputs=[load,heat,noise]"]


@pytest.fixture(scope="module")
def mixed(home, parts):
    target = "data_loader.args.target=[length,state,hot]"
    arguments = [*parts, "task=multi", target, "task.args.coverage=0.9", "task.args.weights.hot=2"]
    result = run("train", *arguments, f"run_dir={home / 'mixed'}").ok()
    return home / "mixed", result.out


@pytest.fixture(scope="module")
def two(home, parts):
    task = ["task=classification", "data_loader.args.target=state", "report=false"]
    return train(*parts, *task, to=home / "two")


def test_each_of_mixed_targets_has_its_predictions_metrics_and_loss_term(mixed):
    out = infer(mixed[0])
    rows, scores = read_rows(out / "predictions.csv"), read_json(out / "metrics.json")
    errors = column(rows, "prediction_length") - column(rows, "target_length")
    assert scores["metrics"]["mae_length"] == pytest.approx(np.abs(errors).mean())
    assert (
        np.abs(errors).mean() < scores["baselines"]["mean_or_most_frequent_class"]["mae_length"] / 3
    )
    for name in ("state", "hot"):
        right = column(rows, f"prediction_{name}", str) == column(rows, f"target_{name}", str)
        assert scores["metrics"][f"accuracy_{name}"] == right.mean() > 0.8
    assert {"probability_state_cracked", "probability_hot_1"} <= rows[0].keys()
    line = history(mixed[0])[-1]
    terms = [line[f"train/loss_{name}"] for name in ("length", "state", "hot")]
    assert sum(terms) == pytest.approx(line["train/loss"])
    record = {"load": 3.0, "heat": -1.0, "noise": 0.0}
    assert load_model(mixed[0]).predict(record)["prediction_state"].tolist() == ["cracked"]


@pytest.mark.parametrize("coverage", [0.9, 0.5])
def test_intervals_cover_their_share_of_test_records_at_any_coverage(mixed, coverage):
    out = infer(mixed[0], f"task.args.coverage={coverage}")
    rows = read_rows(out / "predictions.csv")
    low, high = (column(rows, f"prediction_{side}_length") for side in ("low", "high"))
    reached = (low <= column(rows, "target_length")) & (column(rows, "target_length") <= high)
    assert reached.mean() == pytest.approx(coverage, abs=0.05)
    assert read_json(out / "metrics.json")["metrics"]["coverage_length"] == reached.mean()


def test_the_report_has_a_baseline_the_inputs_that_matter_and_the_worst_errors(mixed):
    folder, printed = mixed
    record, page = read_json(folder / "run.json"), (folder / "report.html").read_text()
    # The noise alone gives a mean absolute error of 0.4.
    assert 0.38 < record["rival"]["metrics"]["mae_length"] < 0.55
    wins = (
        record["rival"]["metrics"]["mae_length"] < record["scores"]["test"]["metrics"]["mae_length"]
    )
    assert f"gradient boosting {'beats' if wins else 'is behind'} this model" in printed
    costs = record["importance"]["costs"]
    assert list(costs) == ["heat", "load", "noise"]
    assert abs(costs["noise"]) < 0.05 * costs["load"]
    rows = read_rows(infer(folder) / "predictions.csv")
    worst = np.abs(column(rows, "prediction_length") - column(rows, "target_length")).argmax()
    first_cell = page.partition("Worst errors: length")[2].partition("<td>")[2].partition("<")[0]
    assert first_cell == rows[worst]["id"]
    assert "baseline: gradient boosting" in page


def test_the_many_scores_of_mixed_targets_have_a_row_each_in_the_report(mixed):
    page = (mixed[0] / "report.html").read_text()
    table = page[page.rindex("<tr>", 0, page.index(">score</th>")) :].partition("</table>")[0]
    header, *rows = (re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row) for row in table.split("</tr>"))
    scores = {row[0]: dict(zip(header, row, strict=True)) for row in rows if row}
    mae = read_json(mixed[0] / "run.json")["scores"]["test"]["metrics"]["mae_length"]
    assert scores["mean absolute error of length"]["model"] == f"{mae:.4g}"


def test_a_baseline_that_wins_is_announced_and_a_series_has_an_importance_per_channel(series):
    untrained = ["optimizer.args.lr=0", "trainer.epochs=1", "report=true", "run_dir=run"]
    printed = run("train", *series_config(series), *untrained).ok().out
    assert "Baseline: scikit-learn's nearest neighbours on raw curves beats this model" in printed
    assert read_json("run/run.json")["importance"]["costs"].keys() == {"signal: a", "signal: b"}


def test_the_rarer_class_is_positive_and_inference_moves_its_threshold(two):
    out = infer(two, "task.args.threshold=0.2")
    rows = read_rows(out / "predictions.csv")
    true, predicted = (column(rows, name, str) for name in ("target", "prediction"))
    assert ((predicted == "cracked") == (column(rows, "probability_cracked") >= 0.2)).all()
    found = read_json(out / "metrics.json")["metrics"]
    for name, score in {
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
    }.items():
        assert found[name] == pytest.approx(score(true, predicted, pos_label="cracked"))


@pytest.mark.parametrize(("positive", "other"), [("cracked", "whole"), ("whole", "cracked")])
def test_inference_sets_a_false_alarm_rate_for_either_class(two, positive, other):
    point = ["task.args.false_alarm_rate=0.1", f"task.args.positive={positive}"]
    rows = read_rows(infer(two, *point, "split=val") / "predictions.csv")
    alarms = [row["prediction"] == positive for row in rows if row["target"] == other]
    assert 0.09 <= np.mean(alarms) <= 0.1


def test_a_rate_at_inference_takes_over_from_trainings_threshold(parts):
    task = ["task=classification", "data_loader.args.target=state", "task.args.threshold=0.9"]
    trained = train(*parts, *task, "report=false")
    assert read_json(trained / "run.json")["scores"]["test"]["metrics"]["false_alarms"] < 0.02
    found = read_json(infer(trained, "task.args.false_alarm_rate=0.3") / "metrics.json")
    assert found["metrics"]["false_alarms"] == pytest.approx(0.3, abs=0.06)


def test_without_validation_a_closed_form_model_takes_a_rate_from_leave_one_out(series):
    model = ["model=auto", "model.args.kernels=256", "task=classification"]
    config = series_config(series, target="label", validation_split=0)
    Path(config[1]).write_text(json.dumps(read_json(config[1]) | {"trainer": {}}))
    trained = train(*config, *model)
    rows = read_rows(infer(trained, "task.args.false_alarm_rate=0.1") / "predictions.csv")
    assert all(row["prediction"] == "low" for row in rows if row["target"] == "low")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["task.args.positive=craked"], ["task.args.positive", "'cracked'"]),
        (["task.args.threshold=0.2", "task.args.false_alarm_rate=0.1"], ["not both"]),
    ],
)
def test_a_wrong_operating_point_is_refused(two, settings, words):
    run("infer", f"run={two}", *settings).refused(*words)


@given(count=st.integers(1, 5000), share=st.floats(0.001, 0.999))
def test_a_bound_is_the_conformal_one_or_at_most_2_percent_more_careful(count, share):
    exact = max(1, int((count + 1) * share + 1e-9))
    # Of the scores count, ..., 2, 1, that of rank r is count + 1 - r.
    rank = count + 1 - Threshold.of({"val": tail_of(np.arange(1.0, count + 1))}, share).value
    assert rank == exact if exact <= 100 else 0.98 * exact <= rank <= exact


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_the_temperature_of_overstated_logits_is_found(temperature):
    random = np.random.RandomState(0)
    logits = 2 * random.randn(5000, 3)
    codes = (softmax(logits).cumsum(axis=1) < random.rand(5000, 1)).sum(axis=1)
    found = fit_temperature(logits * temperature, codes, np.ones(5000))
    assert found == pytest.approx(temperature, rel=0.06)


def test_calibration_lowers_the_log_loss_and_changes_no_class(two):
    model, rows = load_model(two), read_rows(two.parent / "parts.csv")[1000:2000]
    records = [{name: float(row[name]) for name in ("load", "heat", "noise")} for row in rows]
    calibrated = model.predict(records)
    del model.task.fitted["temperature"]
    plain = model.predict(records)
    assert (calibrated["prediction"] == plain["prediction"]).all()
    is_cracked = column(rows, "state", str) == "cracked"
    better, worse = (
        metrics.log_loss(is_cracked, p["probability_cracked"]) for p in (calibrated, plain)
    )
    assert better < worse


@pytest.mark.slow
def test_intervals_at_90_percent_cover_88_to_92_percent_of_the_housing_test_rows():
    data = f"data_loader.args.data_dir={shared_data('housing') / 'housing.csv'}"
    trained = train(
        *("data_loader=table", "model=mlp", data, "data_loader.args.target=median_house_value"),
        *("data_loader.args.fill_missing=true", "task.args.coverage=0.9", "trainer.epochs=5"),
    )
    assert 0.88 <= read_json(trained / "run.json")["scores"]["test"]["metrics"]["coverage"] <= 0.92
