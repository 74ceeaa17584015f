"""Boosted trees, and intervals that follow the record, on synthetic tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier

import trainrig
from support import infer, read_json, run, train, weights
from trainrig.models.forest import Forest, Layout, Rows
from trainrig.predictor.evaluation import Evaluation
from trainrig.report.run import _learning_curves
from trainrig.runs.folder import Folder


def table(count, seed=0):
    """`y` has a step far out in an amount that is mostly 0, and more noise on the night shift."""
    random = np.random.default_rng(seed)
    amount = random.lognormal(7, 1, count) * (random.random(count) < 0.2)
    branch, shift = random.integers(40, size=count), random.choice(["day", "night"], count)
    gap = np.where(random.random(count) < 0.2, np.nan, random.normal(size=count))
    clean = 4.0 * (amount > 2000) + 2 * (branch % 3) + 3 * np.isnan(gap)
    noise = random.normal(size=count) * np.where(shift == "night", 0.8, 0.1)
    return pd.DataFrame(
        {"amount": amount, "branch": [f"b{n}" for n in branch], "shift": shift, "gap": gap}
    ).assign(y=clean + noise), clean


def command(file, *more):
    data = [f"data_loader.args.data_dir={file}", "data_loader.args.target=y"]
    return ["data_loader=table", *data, "report=false", *more]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    table(2500)[0].to_csv(folder / "table.csv", index=False)
    options = ["trainer.epochs=2", "data_loader.args.validation_split=0.25"]
    options += ["task.args.coverage=0.9"]
    return train(*command(folder / "table.csv", *options), to=folder / "run")


@pytest.fixture(scope="module")
def new(trained):
    rows, clean = table(2000, seed=1)
    return rows, clean, trainrig.load_model(trained).predict(rows.to_dict("records"), 500)


def test_auto_goes_by_the_trees_where_the_network_has_hardly_learned(trained, new):
    _, clean, found = new
    assert read_json(trained / "model/model.json")["model"]["type"] == "TabMWithTrees"
    assert np.sqrt(np.mean((found["prediction"] - clean) ** 2)) < 0.3 < clean.std() / 5


def test_intervals_are_narrow_for_easy_records_and_cover_hard_ones_too(new):
    rows, _, found = new
    low, high = found["prediction_low"], found["prediction_high"]
    is_inside, width = ((low <= rows["y"]) & (rows["y"] <= high)).groupby(rows["shift"]), high - low
    assert is_inside.mean().between(0.83, 0.96).all()
    assert width[rows["shift"] == "night"].mean() > 2.5 * width[rows["shift"] == "day"].mean()


def test_a_report_says_that_the_width_is_a_mean_and_that_the_curve_is_tabms(trained, new):
    task, (rows, _, found) = trainrig.load_model(trained).task, new
    assert " on average cover " in task.findings(found | {"target": rows["y"].to_numpy()})[0]
    chart = _learning_curves(Folder(trained), task, Evaluation([], {}, {}, {}))[1]
    assert chart.figure.axes[0].lines[0].get_label() == "TabM, before trees are added"


def test_a_record_has_the_same_answer_alone_and_an_unseen_category_has_one(trained, new):
    rows, _, found = new
    model = trainrig.load_model(trained)
    for name, values in model.predict(rows.to_dict("records")[:20], 1).items():
        np.testing.assert_allclose(values, found[name][:20], atol=1e-4)
    strange = {"amount": 1e30, "branch": "new", "shift": "", "gap": None}
    assert 3 < model.predict(strange)["prediction"][0] < 13


def test_the_forest_predicts_what_scikit_learn_does(monkeypatch):
    """Whole numbers from 0 are their own bins, so both take the same table."""
    random, fitted, fit = np.random.default_rng(0), [], HistGradientBoostingClassifier.fit
    monkeypatch.setattr(
        HistGradientBoostingClassifier, "fit", lambda s, **data: fitted.append(s) or fit(s, **data)
    )
    cells = random.integers(10, size=(900, 3)).astype("f")
    cells[:600, 0] = random.choice([1, 2, 4, 5, 7], 600)  # Later rows have unseen categories.
    cells[::7, 2] = np.nan
    classes = (cells[:, 0] % 2 + (cells[:, 1] > 6) + np.isnan(cells[:, 2])).astype(int) % 3
    rows = Rows(cells, np.eye(3)[classes], np.ones((900, 3)))
    forest = Forest()
    forest.grow(
        rows.at(slice(600)),
        rows.at(slice(0)),
        Layout(1, np.arange(3), [slice(0, 3)], stumps_first=True),
        budget=0.1,
    )
    expected = fitted[-1].decision_function(cells)
    np.testing.assert_allclose(forest(torch.from_numpy(cells)), expected, atol=1e-5)
    assert (expected.argmax(axis=1) == classes)[:600].mean() > 0.9


def test_stumps_first_come_closer_to_effects_that_mostly_add_up():
    cells, clean = make_friedman1(6000, random_state=0)
    noisy = clean + np.random.default_rng(0).normal(size=6000)
    rows = Rows(cells := cells.astype("f"), noisy[:, None], np.ones((6000, 1)))
    errors = []
    for stumps_first in (False, True):
        torch.manual_seed(0)
        forest, layout = Forest(), Layout(0, np.arange(10), [], stumps_first)
        forest.grow(rows.at(slice(3000)), rows.at(slice(3000, 4000)), layout, budget=5)
        errors.append(np.mean((forest(torch.from_numpy(cells))[:, 0].numpy() - clean)[4000:] ** 2))
    assert errors[1] < 0.9 * errors[0]


def test_class_weights_reach_the_trees():
    """The input says nothing, so the probability is the class's share of the weight."""
    random = np.random.default_rng(0)
    y = np.where(np.arange(600) % 10, "good", "bad")
    pd.DataFrame({"x": random.normal(size=600), "y": y}).to_csv("t.csv", index=False)
    options = ["model=trees", "task=classification", "task.args.calibrated=false"]
    trained = train(*command("t.csv", *options, "task.args.class_weights=balanced"))
    found = trainrig.load_model(trained).predict([{"x": x} for x in np.linspace(-2, 2, 50)])
    assert found["probability_bad"].mean() == pytest.approx(0.5, abs=0.12)


@pytest.mark.slow
def test_trees_repeat_resume_export_and_fine_tune(trained):
    assert "the same, to the byte" in run("verify", trained).ok().out
    before = weights(trained)
    run("train", f"resume={trained}").ok()
    assert weights(trained) == before
    run("export", trained).ok()  # It refuses a graph that disagrees with the model.
    few = table(60, seed=2)[0]
    few.to_csv("few.csv", index=False)
    tuned = train(f"init_from={trained}", "data_loader.args.data_dir=few.csv")
    table(500, seed=3)[0].to_csv("new.csv", index=False)
    assert read_json(infer(tuned, "data=new.csv") / "metrics.json")["metrics"]["rmse"] < 0.9


@pytest.mark.slow
def test_classes_and_numbers_together_with_no_validation_records():
    rows, clean = table(800)
    rows.assign(kind=np.array(["a", "b", "c"])[(clean // 3).clip(max=2).astype(int)]).to_csv(
        "t.csv", index=False
    )
    options = ["model=trees", "task=multi", "data_loader.args.target=[kind,y]"]
    options += ["data_loader.args.validation_split=0", "data_loader.args.test_split=0.2"]
    options += ["data_loader.args.fill_missing=true"]
    trained = train(*command("t.csv", *options))
    metrics = read_json(trained / "run.json")["scores"]["test"]["metrics"]
    assert (metrics["accuracy_kind"] > 0.9, metrics["rmse_y"] < 1) == (True, True)
    run("export", trained).ok()


def test_windows_go_to_trees_and_count_as_fewer_than_they_are():
    """The target is the loudness of one tone beside another, which only a spectrum shows."""
    random, steps = np.random.default_rng(0), np.arange(1600)
    amplitude = 1 + 0.8 * np.sin(steps / 37)
    tone = amplitude * np.sin(2.1 * steps) + (1.2 + np.sin(steps / 23)) * np.sin(0.8 * steps)
    tone += random.normal(0, 0.1, len(steps))
    pd.DataFrame({"time": steps, "x": tone, "y": amplitude}).to_csv("long.csv", index=False)
    options = ["data_loader.args.window=16", "task.args.coverage=0.9", "report=false"]
    said = run("train", "data=long.csv", "target=y", *options, "run_dir=run").ok()
    scores = read_json("run/run.json")["scores"]
    assert scores["test"]["metrics"]["rmse"] < amplitude.std() / 3
    tail = read_json("run/model/model.json")["task_fitted"]["error_tails"]["y"]
    assert tail["count"] <= (scores["val"]["records"] + 15) / 16 + 1
    assert ("model.type=Trees" in said.out, "too few to fit it well" in said.err) == (True, True)


@pytest.mark.slow
def test_intervals_from_cross_validation_hold_on_machines_that_did_not_train():
    """Each machine's sensor has an offset of its own, which only another machine shows up."""
    random, ages = np.random.default_rng(0), np.arange(60)
    machines = [
        pd.DataFrame({"id": n, "time": ages, "wear": ages / 10 + random.normal(0, 0.05, 60)})
        .assign(wear=lambda rows: rows["wear"] + random.normal())
        .assign(split="test" if n % 2 else "train")
        for n in range(120)
    ]
    pd.concat(machines).to_csv("fleet.csv", index=False)
    options = ["window=8", "remaining_life=60", "task.args.coverage=0.9", "report=false"]
    scores = read_json(train("data=fleet.csv", *options) / "run.json")["scores"]
    assert list(scores) == ["test"]
    assert 0.8 < scores["test"]["metrics"]["coverage"] < 0.99
