"""The simple method that the report sets beside a model of curves."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat

from support import read_json, run, shared_data

UNTRAINED = ["model=mlp", "model.args.hidden=[2]", "trainer.epochs=1", "optimizer.args.lr=0"]


def baseline_on(curves, table, *overrides):
    """Return `rival` of `run.json`, and what the training printed."""
    ids = np.arange(len(curves))
    samples = pd.DataFrame({"id": ids.repeat(curves.shape[1]), "value": curves.ravel()})
    samples.to_parquet("curves.parquet")
    pd.DataFrame(table).to_csv("records.csv", index_label="id")
    data = ["data_loader=series", "data_loader.args.data_dir=.", "run_dir=run"]
    printed = run("train", *data, *overrides).ok().out
    return read_json("run/run.json")["rival"], printed


def test_real_vibration_is_told_apart_by_its_spectrum():
    pieces, labels, splits = [], [], []
    for path in sorted(shared_data("bearings").glob("*.mat")):
        recording = next(v for name, v in loadmat(path).items() if name.endswith("FE_time"))
        pieces += list(recording[: 40 * 2048].reshape(40, 2048))
        labels += [path.stem] * 40
        splits += ["train"] * 25 + ["test"] * 15
    table, target = {"label": labels, "split": splits}, "data_loader.args.target=label"
    rival, printed = baseline_on(np.array(pieces), table, target, "task=classification", *UNTRAINED)
    assert rival["metrics"]["accuracy"] == 1
    assert "nearest neighbour on spectra beats this model" in printed


def bumps(places):
    """Synthetic curves with a bump at each of `places`, whose size and level vary widely."""
    random = np.random.RandomState(0)
    shapes = np.exp(-(((np.linspace(0, 1, 64) - places[:, None]) / 0.05) ** 2))
    shapes += 0.02 * random.randn(*shapes.shape)
    return shapes * np.exp(random.randn(len(places), 1)) + 10 * random.randn(len(places), 1)


@pytest.mark.slow
def test_a_number_that_lies_in_the_shape_is_read_from_self_normalised_curves():
    places = np.random.RandomState(1).uniform(0.2, 0.8, 150)
    rival, _ = baseline_on(bumps(places), {"at": places}, "data_loader.args.target=at", *UNTRAINED)
    assert rival["name"] == "nearest neighbours on self-normalised curves"
    assert rival["metrics"]["mae"] < 0.01  # The mean is off by 0.15.


@pytest.mark.slow
def test_the_detector_stands_beside_the_best_simple_one_class_method():
    is_fault = np.arange(150) % 10 == 0
    table, task = {"ok": ~is_fault}, ["task=anomaly", "task.args.normal={ok:true}"]
    rival, printed = baseline_on(bumps(np.where(is_fault, 0.55, 0.45)), table, *task)
    assert rival["metrics"] == {"roc_auc": 1}
    assert "Baseline: scikit-learn's nearest neighbours on self-normalised curves" in printed
