import json
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest

import trainrig
from support import run, series_config, train, write_signal


def exported(trained, *settings):
    said = run("export", trained, *settings).ok().out
    session = onnxruntime.InferenceSession(trained / "model.onnx")
    return session, json.loads(session.get_modelmeta().custom_metadata_map["trainrig"]), said


def signals(folder, count):
    return np.stack([h5py.File(folder / f"{id}.h5")["signal/data"][()] for id in range(count)])


def test_the_force_model_takes_settings_in_their_own_units():
    run("demo", "rddac", "data", "--records", "36").ok()
    trained = train("trainer.epochs=3", "report=false")
    session, about, said = exported(trained)
    part = {
        "geometry": "convex",
        "blankholder_force": 400,
        "oil_type": "fine",
        "mean_punch_temp": 22,
    }
    feed = {
        name: np.full(
            2,
            codes.index(value) if (codes := about["inputs"][name]["categories"]) else float(value),
        )
        for name, value in part.items()
    }
    expected = trainrig.load_model(trained).predict([part] * 2)["prediction"]
    np.testing.assert_allclose(session.run(["prediction"], feed)[0], expected, atol=1e-3)
    assert "The anomaly score" in said


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "fcn"])
def test_a_classifier_gives_its_probabilities_for_any_batch_size(series, model):
    trained = train(*series_config(series, target="label"), "task=classification", f"model={model}")
    session, about, said = exported(trained)
    values = signals(series, 11)
    expected = trainrig.load_model(trained).predict([{"signal": v} for v in values])
    found = session.run(["probabilities"], {"signal": values})[0]
    np.testing.assert_allclose(
        found[:, about["classes"].index("low")], expected["probability_low"], atol=1e-5
    )
    assert "Resampling of 'signal' to 16 rows" in said


@pytest.mark.slow
def test_padded_series_come_with_their_mask(series):
    short = signals(series, 1)[0, :9]
    write_signal(series / "0.h5", short)
    trained = train(*series_config(series, variable_length="pad"), "model=fcn")
    feed = {"signal": np.pad(short, ((0, 7), (0, 0)))[None], "signal_mask": np.arange(16)[None] < 9}
    expected = trainrig.load_model(trained).predict({"signal": short})["prediction"]
    np.testing.assert_allclose(exported(trained)[0].run(None, feed)[0], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_model_that_cannot_be_exported_is_refused_and_nothing_is_written(series):
    Path("mine.py").write_text(
        "import torch\n"
        "class Moody(torch.nn.Linear):\n"
        "    def __init__(self, in_features, out_features):\n"
        "        super().__init__(in_features, out_features)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.flatten(1) if x.sum() > 0 else -x.flatten(1))\n"
    )
    trained = train(*series_config(series), "model.module=mine", "model.type=Moody")
    run("export", trained, "trust=true").refused("cannot export Moody")
    assert not (trained / "model.onnx").exists()


@pytest.mark.slow
def test_the_nps_model_takes_events_of_any_size_and_keeps_them_apart():
    run("demo", "nps", "data", "--records", "30").ok()
    trained = train("data_loader=nps_hits", "trainer.epochs=1", "report=false")
    session, _, said = exported(trained)
    random = np.random.RandomState(0)
    events = [
        {"x": random.uniform(10, 100, (n, 2)), "pos": random.uniform(0, 30, (n, 2))}
        for n in (1, 4, 40)
    ]
    feed = {name: np.concatenate([e[name] for e in events], dtype="f4") for name in ("x", "pos")}
    feed["batch"] = np.repeat([0, 1, 2], [1, 4, 40])
    expected = np.concatenate(trainrig.load_model(trained).predict(events)["beta"].tolist())
    np.testing.assert_allclose(session.run(["beta"], feed)[0], expected, atol=1e-5)
    assert "Clustering" in said


@pytest.mark.slow
def test_a_task_without_a_graph_is_refused():
    run("demo", "atomic", "data", "--records", "20").ok()
    trained = train("data_loader=atomic", "trainer.epochs=1", "report=false")
    run("export", trained).refused("cannot be exported")


def test_an_empty_cell_and_an_unseen_category_have_their_codes(series):
    args = "data_loader.args={target:height,inputs:[subject,colour],fill_missing:true}"
    table = "data_loader=table", f"data_loader.args.data_dir={series}", args
    trained = train(*table, "scaling.colour=open_category", "trainer.epochs=2", "report=false")
    feed = {"subject": [0.0], "subject_mask": [False], "colour": [-1]}
    (found,) = exported(trained)[0].run(None, {name: np.array(v) for name, v in feed.items()})
    expected = trainrig.load_model(trained).predict({"subject": np.nan, "colour": "pink"})
    assert found == pytest.approx(expected["prediction"], rel=1e-5)
