"""`trainrig compare OLD NEW data=PATH`: scores on the same records, and their difference."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from support import read_json, read_rows, run, train
from trainrig import Run, load_model
from trainrig.monitoring.pairs import Pair, Scored
from trainrig.tasks.anomaly import Anomaly
from trainrig.tasks.base import Problem

QUICK = "data_loader=table", "model=mlp", "trainer.epochs=4", "report=false"


def parts(count, seed):
    """Each batch has the ids from 1 again. `size` follows from x, and hardly from `noise`."""
    x, noise, scatter = np.random.RandomState(seed).normal(size=(3, count)).round(8)
    size = (3 * x + 0.3 * scatter).round(4)
    columns = {"x": x, "noise": noise, "size": size, "kind": np.where(x > 0, "=big", "small")}
    return pd.DataFrame({"id": np.arange(1, count + 1), **columns})


def trained_on(data, inputs, to, *options):
    given = f"data_loader.args.data_dir={data}", f"data_loader.args.inputs={inputs}"
    return train(*QUICK, *given, *(options or ["data_loader.args.target=size"]), to=to)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("compared")
    for name, count, seed in (("first", 200, 0), ("second", 200, 1), ("fresh", 150, 2)):
        parts(count, seed).to_csv(home / f"{name}.csv", index=False)
    trained_on(home / "first.csv", "[noise]", home / "old")
    trained_on(home / "second.csv", "[x,noise]", home / "new")
    return home


def compared(*arguments):
    said = run("compare", *arguments, "report=false", "out=out").ok().out
    return said, read_json("out/comparison.json")


def test_the_difference_has_the_interval_of_a_paired_t_test(home):
    said = run("compare", home / "old", home / "new", f"data={home / 'fresh.csv'}", "out=out").ok()
    fresh = parts(150, 2)
    predicted = {n: Run(home / n).predict(home / "fresh.csv")["prediction"] for n in ("old", "new")}
    old, new = ((own - fresh["size"]).abs() for own in predicted.values())
    summary = read_json("out/comparison.json")
    mae = summary["pairs"][0]["metrics"]["mae"]
    assert (summary["records"], mae["better"]) == (150, "new")
    assert [mae["old"], mae["new"]] == pytest.approx([old.mean(), new.mean()], rel=1e-5)
    low, high = stats.ttest_rel(new, old).confidence_interval()
    assert mae["interval"] == pytest.approx([low, high], abs=0.03 * (high - low))

    assert "On 150 records, new is better than old in mean absolute error" in said.out
    farthest = fresh["id"][(predicted["old"] - predicted["new"]).abs().idxmax()]
    assert re.search(rf"differ by .* on average, and by up to \S+ \({farthest}, ", said.out)
    assert read_rows("out/disagreements.csv")[0]["id"] == str(farthest)
    assert "new is better than old" in Path("out/report.html").read_text()


def test_no_model_is_scored_on_records_that_it_or_its_forerunner_learned_from(home):
    mixed = pd.concat([parts(200, 0)[:30], parts(200, 1)[:50], parts(150, 2)[:70]])
    mixed.assign(id=np.arange(1000, 1150)).to_csv("mixed.csv", index=False)
    options = f"data_loader.args.data_dir={home / 'first.csv'}", "trainer.epochs=1"
    tuned = train(f"init_from={home / 'new'}", *options, to="tuned")
    said, summary = compared(home / "old", tuned, "data=mixed.csv")
    assert summary["records"] == 70
    assert "since old has learned from them: 30 of 150" in said
    assert "since tuned has learned from them: 80 of 150" in said
    run("compare", home / "old", home / "new", f"data={home / 'second.csv'}").refused("No record")


def test_classifiers_are_set_side_by_side_with_labels_and_without(home):
    task = "data_loader.args.target=kind", "task=classification"
    runs = [trained_on(home / "first.csv", f"[{name}]", name, *task) for name in ("noise", "x")]
    fresh = parts(150, 2)
    old, new = (load_model(own).predict(fresh.to_dict("records"))["prediction"] for own in runs)
    differs = old != new
    said, summary = compared(*runs, f"data={home / 'fresh.csv'}")
    assert summary["pairs"][0]["metrics"]["accuracy"]["better"] == "x"
    assert f"x is right on {(differs & (new == fresh['kind'])).sum()}, and noise on" in said
    rows = read_rows("out/disagreements.csv")
    assert [int(row["id"]) for row in rows] == fresh["id"][differs].tolist()
    assert {rows[0]["x: prediction"], rows[0]["noise: prediction"]} == {"'=big", "small"}

    fresh.drop(columns="kind").to_csv("unlabelled.csv", index=False)
    said = run("compare", *runs, "data=unlabelled.csv", "report=false").ok().out
    assert f"disagree on the answer for {differs.sum()} of 150 records" in said
    assert "Without labels" in said
    assert "is better" not in said.replace("whether x is better", "")
    run("compare", home / "old", runs[1], "data=unlabelled.csv").refused("size", "kind")


def test_windows_that_overlap_those_of_training_do_not_count():
    random, wear = np.random.RandomState(0), np.arange(200) / 200
    pd.DataFrame({"flow": random.randn(200) + wear, "wear": wear}).to_csv("pump.csv", index=False)
    options = "data_loader=series", *QUICK[1:], "data=pump.csv", "target=wear", "task=regression"
    runs = [
        train(*options, f"data_loader.args.window={size}", f"seed={seed}", to=f"run{seed}")
        for seed, size in enumerate((8, 8, 9))
    ]
    splits = read_json(runs[0] / "splits.json")
    starts = [int(id.rpartition(":")[2]) for id in splits["train"] + splits["val"]]
    apart = [start for start in range(193) if min(abs(start - s) for s in starts) >= 8]
    assert compared(*runs[:2], "data=pump.csv")[1]["records"] == len(apart) < 193 - len(starts)
    run("compare", runs[0], runs[2], "data=pump.csv").refused("windows of 8", "windows of 9")


@pytest.mark.parametrize(
    ("options", "words"),
    [(["feedback=f.csv"], "feedback"), (["dta=x.csv"], "'data'"), (["data=x.csv"], "two")],
)
def test_a_mistake_in_the_command_is_refused(home, options, words):
    run("compare", home / "old", *options).refused(words)


def detector(name, flags, known):
    """A model that gave these `flags`. Each record is a group."""
    outputs = {"anomaly_score": flags * 1.0, "is_anomaly": flags, "known_as": known}
    each = [{key: values[[n]] for key, values in outputs.items()} for n in range(len(flags))]
    task = Anomaly()
    task.problem = Problem([], None)
    tallies = [{"verdicts": ((own,), 0)} for own in each]
    return Scored(name, task, np.arange(len(flags)), outputs, tallies)


@pytest.mark.parametrize("faults", [1, 4, 10, 60])
def test_a_few_more_faults_caught_win_only_where_a_sign_test_agrees(faults):
    places, known = np.arange(faults), np.full(faults, "fault")
    for gained in range(min(faults, 10) + 1):
        pair = Pair(detector("old", places < 0, known), detector("new", places < gained, known))
        is_clear = gained > 0 and stats.binomtest(gained, gained).pvalue < 0.05
        assert pair.differences[0].better == ("new" if is_clear else None)


@pytest.mark.parametrize(("own_alarms", "better"), [(20, "neither"), (2, "new")])
def test_a_model_does_not_win_because_only_the_others_alarms_were_checked(own_alarms, better):
    places = np.arange(100)
    known = np.where(places < 20, "normal", "")
    new = detector("new", places >= 100 - own_alarms, known)
    pair = Pair(detector("old", places < 20, known), new)
    assert pair.differences == []  # Of the checked records, they would be 100% against 0%.
    assert f"20 records and old on 0, with {own_alarms} unchecked. So {better} is" in pair.verdict()
    assert "no rate holds for all" in pair.verdict()
