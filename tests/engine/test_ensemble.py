"""A sweep over folds or seeds, applied as one model."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from support import (
    infer,
    read_json,
    read_rows,
    run,
    series_config,
    write_rows,
    write_series,
    write_signal,
)
from trainrig import load_model

SIGNAL = np.linspace(10, 12, 40, dtype="f4").reshape(20, 2)


def column(folder, name):
    return np.array([float(row[name]) for row in read_rows(folder / "predictions.csv")])


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    home = tmp_path_factory.mktemp("ensemble")
    series = write_series(home / "series")
    write_signal(series / "0.h5", np.full((23, 2), 10.5, "f4"))  # One fold never trains on it.
    rows = read_rows(series / "table.csv")
    for row, colour in zip(rows[:6], "uvwxyz", strict=True):  # Each fold knows some of these.
        row["colour"] = colour
    write_rows(series / "table.csv", rows)
    args = {"variable_length": "resample", "folds": 2, "inputs": ["signal", "colour"]}
    config = series_config(series, home / "series.json", **args)
    both = ["task=multi", "data_loader.args.target=[height,label]", "trainer.epochs=1"]
    both += ["scaling.colour=open_category", "data_loader.args.fold=0,1"]
    run("train", "-m", *config, *both, "run_dir=sweep", cwd=home).ok()
    return home / "sweep"


def test_folds_are_averaged_each_with_its_own_scaling_and_length(sweep):
    lengths = [read_json(sweep / job / "model/model.json")["recipe"]["lengths"] for job in "01"]
    assert lengths[0] != lengths[1]

    together, *alone = (infer(sweep / job, to=f"out{job}") for job in ("", "0", "1"))
    for name in ("prediction_height", "probability_label_low"):
        each = [column(out, name) for out in alone]
        assert column(together, name) == pytest.approx(np.mean(each, axis=0), rel=1e-5)
    errors = column(together, "prediction_height") - column(together, "target_height")
    scores = read_json(together / "metrics.json")["metrics"]
    assert scores["mae_height"] == pytest.approx(np.abs(errors).mean())
    run("verify", together).ok()

    warned = run("infer", f"run={sweep}", "split=all", "report=false").ok().err
    assert "36 of 40 records were used in training" in warned


def test_python_applies_a_sweep_as_one_model(sweep):
    record = {"signal": SIGNAL, "colour": "red"}
    together, *alone = (load_model(sweep / job).predict(record) for job in ("", "0", "1"))
    each = [found["prediction_height"] for found in alone]
    assert together["prediction_height"] == pytest.approx(np.mean(each, axis=0))
    assert together["prediction_std_height"] == pytest.approx(np.std(each, axis=0), abs=1e-5)


def test_a_sweep_is_exported_with_the_categories_of_all_its_runs(sweep):
    run("export", sweep, "out=all.onnx").ok()
    described = json.loads(onnx.load("all.onnx").metadata_props[-1].value)
    known = described["inputs"]["colour"]["categories"]
    assert set(known) == {"red", "green", "blue", *"uvwxyz"}
    feed = {"signal": np.stack([SIGNAL] * len(known)), "colour": np.arange(len(known))}
    names = ["prediction_height", "prediction_label"]
    heights, labels = onnxruntime.InferenceSession("all.onnx").run(names, feed)
    expected = load_model(sweep).predict([{"signal": SIGNAL, "colour": c} for c in known])
    assert heights == pytest.approx(expected["prediction_height"], rel=1e-5)
    assert labels.tolist() == expected["prediction_label"].tolist()


def test_runs_with_other_targets_are_no_ensemble(series):
    targets = ["data_loader.args.target=height,subject", "trainer.epochs=1"]
    run("train", "-m", *series_config(series), *targets, "run_dir=sweep").ok()
    run("infer", "run=sweep").refused("cannot be averaged", "targets")
