"""A sweep over folds or seeds, applied as one model."""

import numpy as np
import pytest

from support import infer, read_json, read_rows, run, series_config, write_signal


def column(folder, name):
    return np.array([float(row[name]) for row in read_rows(folder / "predictions.csv")])


def test_folds_are_averaged_each_with_its_own_scaling_and_length(series):
    write_signal(series / "0.h5", np.full((23, 2), 10.5, "f4"))  # One fold never trains on it.
    config = series_config(series, variable_length="resample", folds=2)
    both = ["task=multi", "data_loader.args.target=[height,label]", "trainer.epochs=1"]
    run("train", "-m", *config, *both, "data_loader.args.fold=0,1", "run_dir=sweep").ok()
    lengths = [read_json(f"sweep/{job}/model/model.json")["recipe"]["lengths"] for job in "01"]
    assert lengths[0] != lengths[1]

    together, *alone = (infer(f"sweep/{job}", to=f"out{job}") for job in ("", "0", "1"))
    for name in ("prediction_height", "probability_label_low"):
        each = [column(out, name) for out in alone]
        assert column(together, name) == pytest.approx(np.mean(each, axis=0), rel=1e-5)
    errors = column(together, "prediction_height") - column(together, "target_height")
    scores = read_json(together / "metrics.json")["metrics"]
    assert scores["mae_height"] == pytest.approx(np.abs(errors).mean())
    run("verify", together).ok()

    warned = run("infer", "run=sweep", "split=all", "report=false").ok().err
    assert "36 of 40 records were used in training" in warned


def test_runs_with_other_targets_are_no_ensemble(series):
    targets = ["data_loader.args.target=height,subject", "trainer.epochs=1"]
    run("train", "-m", *series_config(series), *targets, "run_dir=sweep").ok()
    run("infer", "run=sweep").refused("cannot be averaged", "targets")
