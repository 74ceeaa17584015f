"""Sweeps, tuning and comparisons."""

import copy
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import optuna
import pytest

from support import ROOT, hide_package, read_json, run, series_config, train, weights, write_series
from trainrig.config.files import read_settings
from trainrig.runs.comparison import Comparison, differing_settings
from trainrig.runs.folder import Folder

OPTUNA = "train", "-m", "hydra/sweeper=optuna"


def table_rows(text):
    lines = text[text.index("rank  ") :].splitlines()
    return [line for line in lines if line.strip()[:1].isdigit()]


def val_mae(folder):
    return read_json(Path(folder, "run.json"))["scores"]["val"]["metrics"]["mae"]


@pytest.mark.slow
def test_a_sweep_ranks_its_experiments_and_joins_their_folds(series):
    config = [*series_config(series), "data_loader.args.folds=2", "run_dir=sweep", "report=true"]
    out = (
        run("train", "-m", *config, "optimizer.args.lr=0,1e-2", "data_loader.args.fold=0,1")
        .ok()
        .out
    )
    best, worst = table_rows(out)
    scores = [val_mae("sweep/2"), val_mae("sweep/3")]
    assert (best.split()[0], best.split()[-3:]) == ("1", ["0.01", "2,", "3"])
    assert f"{statistics.mean(scores):.4g} ± {statistics.stdev(scores):.2g}" in best
    assert worst.endswith("0, 1")
    assert Path("sweep/report.html").exists()


def test_one_failed_job_does_not_stop_a_sweep(series):
    swept = ["data_loader.args.batch_size=0,8", "model=mlp,fcn"]
    result = run("train", "-m", *series_config(series), *swept)
    assert result.status == 1
    assert "2 jobs failed" in result.err
    assert "Traceback" not in result.err
    assert len(table_rows(result.out)) == 2
    assert len(list(Path("runs/croissant").glob("sweep*/*/model"))) == 2


def test_compare_shows_only_the_settings_that_differ(series):
    slow = train(*series_config(series), "optimizer.args.lr=1e-5", to="slow")
    fast = train(*series_config(series), "optimizer.args.lr=1e-2", "name=<b>", to="fast")
    out = run("compare", slow, fast, "out=both").ok().out
    assert [row.split()[-1] for row in table_rows(out)] == ["fast", "slow"]
    page = Path("both/report.html").read_text(encoding="utf-8")
    assert re.search(r"setting +fast +slow\n.*\n +optimizer.args.lr +0.01 +1e-05\n", out)
    for text in (out, page.split("base64")[0]):
        assert "optimizer.args.lr" in text
        assert "batch_size" not in text
    assert "<b>" not in page
    assert page.count("<img") == 3
    run("compare", slow, series).refused("not a run")


@pytest.mark.slow
def test_tuning_maximises_accuracy_survives_a_failed_trial_and_writes_the_best_settings(series):
    config = [*series_config(series, target="label"), "task=classification", "run_dir=sweep"]
    space = ["optimizer.args.lr=-1,1e-9,1e-2", "hydra.sweeper.n_trials=12"]
    result = run(*OPTUNA, *config, *space, "hydra.sweeper.storage=sqlite:///study.db").ok()
    accuracies = {
        path.parent: read_json(path)["scores"]["val"]["metrics"]["accuracy"]
        for path in Path("sweep").glob("*/run.json")
    }
    assert sorted(accuracies.values()) == [pytest.approx(0.5, abs=0.49), 1]
    best = max(accuracies, key=accuracies.get)
    assert f"Best trial: {best}, with val accuracy 100%: optimizer.args.lr=0.01" in result.out
    assert "1 job failed" in result.err
    study = optuna.load_study(study_name="trainrig", storage="sqlite:///study.db")
    assert (study.direction.name, study.best_value, len(study.trials)) == ("MAXIMIZE", 1, 12)
    assert weights(train("-c", "sweep/best.yaml")) == weights(best)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["loss", "rmse"])
def test_tuning_minimises_the_monitored_error_over_each_kind_of_range(series, metric):
    space = [
        "optimizer.args.lr=tag(log,interval(1e-4,1e-1))",
        "data_loader.args.batch_size=range(4,13,4)",
        "trainer.accumulate=int(interval(1,2))",
        "model.args.hidden=[4],[8,8]",
        "scaling=standard,minmax",
    ]
    sweeper = "hydra.sweeper.n_trials=5", "hydra.sweeper.n_jobs=2", "hydra/sweeper/sampler=random"
    config = *series_config(series), f"trainer.monitor={metric}", "run_dir=sweep"
    out = run(*OPTUNA, *config, *sweeper, *space).ok().out
    records = [read_json(f"sweep/{number}/run.json") for number in range(5)]
    best = min(records, key=lambda record: record["scores"]["val"]["metrics"][metric])
    assert read_settings(Path("sweep/best.yaml")) == best["config"] | {"run_dir": None}
    assert table_rows(out)[0].split()[-1] == str(records.index(best))
    assert {r["config"]["data_loader"]["args"]["batch_size"] for r in records} <= {4, 8, 12}


@pytest.mark.slow
def test_a_stored_study_goes_on_unless_its_choices_have_changed(series):
    study = *series_config(series), "hydra.sweeper.storage=sqlite:///study.db"
    for _ in range(2):
        run(*OPTUNA, *study, "hydra.sweeper.n_trials=2", "seed=1,2,3").ok()
    assert len(optuna.load_study(study_name="trainrig", storage="sqlite:///study.db").trials) == 4
    run(*OPTUNA, *study, "seed=1,2").refused("seed", "new study")


@pytest.mark.slow
def test_a_stored_study_does_not_go_on_with_another_metric_or_direction(series):
    config = *series_config(series, target="label"), "task=classification", "trainer.epochs=1"
    study = *config, "hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.n_trials=1"
    study += ("optimizer.args.lr=interval(1e-4,1e-2)",)
    run(*OPTUNA, *study, "run_dir=first").ok()
    run(*OPTUNA, *study, "trainer.monitor=loss").refused("maximize", "val loss", "new study")
    shutil.rmtree("first")
    run(*OPTUNA, *study, "trainer.monitor=roc_auc").refused("val accuracy", "val roc_auc")
    assert not list(Path().rglob("best.yaml"))
    stored = optuna.load_study(study_name="trainrig", storage="sqlite:///study.db")
    assert [trial.state.name for trial in stored.trials] == ["COMPLETE", "FAIL", "FAIL"]


@pytest.mark.slow
def test_trials_on_other_records_are_not_set_against_each_other(series):
    config = *series_config(series), "hydra.sweeper.n_trials=4"
    run(*OPTUNA, *config, "data_loader.args.where.subject.max=5,9").refused("other records")
    study = *config, "hydra.sweeper.storage=sqlite:///study.db", "seed=0,1"
    run(*OPTUNA, *study).ok()
    write_series(series, seed=1)
    run(*OPTUNA, *study).refused("other records", "new study")


def ranking(*runs):
    """The first two cells of each row of scores, and its runs."""
    comparison = Comparison([Folder.open(path) for path in runs], [Path(r).name for r in runs])
    return [(*row[:2], row[-1]) for row in comparison.tables()["Scores"].rows]


def test_runs_are_ranked_only_among_those_with_the_same_test_records(series):
    config = *series_config(series), "trainer.epochs=1"
    swept = "data_loader.args.where.subject.max=9,5", "data_loader.args.inputs=[signal],[colour]"
    out = run("train", "-m", *config, *swept, "run_dir=sweep").ok()
    assert [row.split()[:3] for row in table_rows(out.out)] == [
        [rank, "set", group] for group in "12" for rank in "12"
    ]
    assert "not ranked against each other" in out.err
    assert ranking("sweep/0", "sweep/2") == [("-", "set 1", "0"), ("-", "set 2", "2")]
    better, worse = sorted("01", key=lambda job: val_mae(f"sweep/{job}"))
    assert [row[::2] for row in ranking("sweep/0", "sweep/1")] == [("1", better), ("2", worse)]

    write_series(series, seed=1)  # The same ids in the same place, with other values.
    train(*config, "data_loader.args={where:{subject:{max:9}},batch_size:8}", to="changed")
    assert ranking("sweep/0", "changed") == [("-", "set 1", "0"), ("-", "set 2", "changed")]

    record = read_json("changed/run.json")  # As SIGKILL leaves it, less the lock's file.
    Path("changed/run.json").write_text(json.dumps(record | {"status": "running", "scores": {}}))
    Path("changed/.lock").unlink(missing_ok=True)
    assert [row[::2] for row in ranking("changed", "sweep/0")] == [
        ("1", "0"),
        ("-", "changed (killed)"),
    ]


def test_tuning_in_which_every_trial_fails_has_no_best(series):
    result = run(*OPTUNA, *series_config(series), "data_loader.args.batch_size=0,-1", "run_dir=s")
    assert (result.status, Path("s/best.yaml").exists()) == (1, False)
    assert "No trial has a score" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "something to tune"),
        (["seed=0,1", "hydra.sweeper.n_trials=0"], "n_trials"),
        (["seed=0,1", "hydra.sweeper.n_trails=3"], "n_trails"),
        (["seed=0,1", "hydra.sweeper.sampler.type=TPSampler"], "TPESampler"),
        (["seed=0,1", "hydra.sweeper.storage=study.db"], "storage"),
        (["optimizer.args.lr=tag(log,interval(0,1))"], "optimizer.args.lr"),
    ],
)
def test_a_mistake_in_tuning_is_refused(series, arguments, words):
    run(*OPTUNA, *series_config(series), *arguments).refused(words)


def test_tuning_names_its_extra():
    run(*OPTUNA, "seed=0,1", before=partial(hide_package, "optuna")).refused(".[tune]")


@pytest.mark.slow
def test_presets_and_sweeps_work_with_the_oldest_hydra_allowed(series, tmp_path):
    oldest = re.search(r"hydra-core>=([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]
    install = "install", "--quiet", "--no-deps", "--target", "old", f"hydra-core=={oldest}"
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def python(*words):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
        return subprocess.check_output([sys.executable, *words], env=env, text=True)

    assert python("-c", "import hydra; print(hydra.__version__)").strip() == oldest
    for sweeper in ("basic", "optuna"):
        swept = "model=mlp,fcn", f"hydra/sweeper={sweeper}"
        out = python("-m", "trainrig", "train", "-m", *series_config(series), *swept)
        assert len(table_rows(out)) == 2


def changed(record, settings):
    """A copy of `run.json` with other values at dotted keys of its config."""
    record = copy.deepcopy(record)
    for key, value in settings.items():
        *parents, name = key.split(".")
        block = record["config"]
        for parent in parents:
            block = block[parent]
        block[name] = value
    return record


@pytest.mark.parametrize(
    ("one", "other", "differing"),
    [
        ({}, {"name": "other", "data_loader.args.data_dir": "/moved"}, []),
        ({"optimizer.args.lr": 1}, {"optimizer.args.lr": 1.0}, []),
        ({}, {"callbacks": {}, "trainer.freeze": [], "data_loader.args.stratify": False}, []),
        ({"task.module": "datasets.rddac"}, {"task.module": "trainrig.datasets.rddac"}, []),
        ({}, {"model": {"module": "mine", "type": "Net", "args": {"depth": 3}}}, ["model.type"]),
        ({"lr_scheduler": None}, {}, ["lr_scheduler.type"]),
        ({}, {"model.module": "mine"}, ["model.module"]),
        ({}, {"trainer.gradient_clip": 0.5}, ["trainer.gradient_clip"]),
        ({}, {"data_loader.args.where": {"day": 3}}, ["data_loader.args.where.day"]),
        (
            {"optimizer.args.lr": 1},
            {"optimizer.type": "Other", "optimizer.args": {"lr": 2}},
            ["optimizer.type", "optimizer.args.lr"],
        ),
        (
            {"data_loader.args.transforms": [{"type": "A", "args": {"points": 1, "field": "x"}}]},
            {"data_loader.args.transforms": [{"type": "A", "args": {"points": 2, "field": "x"}}]},
            ["data_loader.args.transforms.0.args.points"],
        ),
    ],
)
def test_only_real_differences_are_listed(one, other, differing):
    stored = read_json(ROOT / "tests/stored/v1/run/run.json")
    assert list(differing_settings([changed(stored, one), changed(stored, other)])) == differing


def test_changed_data_under_the_same_settings_is_a_difference():
    stored = read_json(ROOT / "tests/stored/v1/run/run.json")
    other = stored | {"data": stored["data"] | {"fingerprint": "0" * 16}}
    assert list(differing_settings([stored, other])) == ["data fingerprint"]
