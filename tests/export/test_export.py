import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest

import trainrig
from support import ROOT, run, series_config, train, write_signal


def exported(trained, *settings):
    said = run("export", trained, *settings).ok().out
    session = onnxruntime.InferenceSession(trained / "model.onnx")
    return session, json.loads(session.get_modelmeta().custom_metadata_map["trainrig"]), said


def signals(folder, count):
    return np.stack([h5py.File(folder / f"{id}.h5")["signal/data"][()] for id in range(count)])


@pytest.mark.slow
def test_the_force_model_takes_settings_alone_as_version_0_1_did():
    run("demo", "rddac", "data", "--records", "36").ok()
    trained = train("trainer.epochs=3", "report=false")
    session, about, said = exported(trained, "include_records=true")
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
    assert "The transform Tare" in said.partition("Outside")[0]
    score, verdict = session.run(["anomaly_score", "is_anomaly"], feed)
    assert (np.isnan(score).all(), verdict.all()) == (True, True)  # It was given no curve.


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


@pytest.mark.slow
def test_an_empty_cell_and_an_unseen_category_have_their_codes(series):
    args = "data_loader.args={target:height,inputs:[subject,colour],fill_missing:true}"
    table = "data_loader=table", "model=mlp", f"data_loader.args.data_dir={series}", args
    trained = train(*table, "scaling.colour=open_category", "trainer.epochs=2", "report=false")
    feed = {"subject": [0.0], "subject_mask": [False], "colour": [-1]}
    (found,) = exported(trained)[0].run(None, {name: np.array(v) for name, v in feed.items()})
    expected = trainrig.load_model(trained).predict({"subject": np.nan, "colour": "pink"})
    assert found == pytest.approx(expected["prediction"], rel=1e-5)


def test_raw_curves_of_any_length_go_in_and_a_damaged_one_is_nan(series):
    write_signal(series / "0.h5", signals(series, 1)[0, :9])
    trained = train(*series_config(series, target="label"), "task=classification")
    session, about, said = exported(trained)
    predictor = trainrig.load_model(trained)
    assert (about["format_version"], "32 records of the data" in said) == (2, True)
    assert str(ROOT).encode() not in (trained / "model.onnx").read_bytes()
    for rows in (1, 5, 16, 1000):
        values = np.random.RandomState(rows).uniform([10, 10], 16, (3, rows, 2)).astype("f4")
        expected = predictor.predict([{"signal": curve} for curve in values[:2]])
        values[2, 0, 1] = np.nan
        probabilities, labels = session.run(None, {"signal": values})
        np.testing.assert_allclose(probabilities[:2, 1], expected["probability_low"], atol=1e-5)
        assert labels.tolist() == [*expected["prediction"], ""]
        assert np.isnan(probabilities[2]).all()


@pytest.mark.slow
def test_a_field_that_a_transform_replaces_goes_in_raw_or_prepared(series):
    pick = {"field": "signal", "channels": ["b"]}
    transforms = [{"module": "trainrig.transforms", "type": "PickChannels", "args": pick}]
    trained = train(*series_config(series, transforms=transforms))
    session, values = exported(trained)[0], signals(series, 3)
    expected = trainrig.load_model(trained).predict([{"signal": v} for v in values])["prediction"]
    raw, prepared = {"raw_signal": values}, {"signal": values[..., 1:].copy()}
    for feed in (raw, prepared, raw | {"signal": np.zeros((0, 16, 1), "f4")}):
        np.testing.assert_allclose(session.run(None, feed)[0], expected, rtol=1e-5)

    plain, about, _ = exported(trained, "raw=false")
    assert [(i.name, i.shape) for i in plain.get_inputs()] == [("signal", ["batch", 16, 1])]
    assert "The transform PickChannels" in about["outside"]


@pytest.mark.slow
def test_the_residual_score_of_version_0_1_is_in_the_graph(series):
    config = series_config(series, inputs=["height"], target="signal")
    trained = train(*config, "task=curves", "task.args.detector=residual")
    values = signals(series, 2)
    values[1, :, 1] += 100
    records = [{"height": 10.5, "signal": curve} for curve in values]
    expected = trainrig.load_model(trained).predict(records)
    names = ["anomaly_score", "is_anomaly", "worst_channel"]
    found = exported(trained)[0].run(names, {"height": np.full(2, 10.5), "signal": values})
    np.testing.assert_allclose(found[0], expected["anomaly_score"], rtol=1e-5)
    assert (found[1].tolist(), found[2][1]) == ([expected["is_anomaly"][0], True], "b")


@pytest.mark.slow
def test_an_own_transform_stays_outside_and_one_whose_tensor_form_is_wrong_is_refused(series):
    Path("mine.py").write_text(
        "from trainrig.data import FieldTransform\n"
        "class Double(FieldTransform):\n"
        "    def apply(self, values, field):\n"
        "        return 2 * values\n"
        "class Wrong(Double):\n"
        "    def in_graph(self, batch, fields):\n"
        "        return {self.output: 3 * batch[self.field]}\n"
    )
    for name in ("Double", "Wrong"):
        transforms = [{"module": "mine", "type": name, "args": {"field": "signal"}}]
        train(*series_config(series, transforms=transforms), to=name)
    shutil.move(series, "elsewhere")
    result = run("export", "Double", "trust=true").ok()
    assert "Double" in result.out.partition("Outside the graph")[2]
    assert "No record of the data was at hand" in result.err
    run("export", "Wrong", "trust=true", "data=elsewhere").refused("differs from the model")
    assert not Path("Wrong/model.onnx").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", ["experiment=rddac_oil", "data_loader=rddac_thickness", "data_loader=rddac_scan"]
)
def test_the_other_rddac_presets_take_their_prepared_inputs_as_version_0_1_did(preset):
    run("demo", "rddac", "data", "--records", "18").ok()
    trained = train(preset, "trainer.epochs=1", "report=false")
    session, recipe = exported(trained)[0], trainrig.load_model(trained).recipe
    types = {entry.name: entry.type for entry in session.get_inputs()}
    released = {*recipe.inputs, *filter(None, (recipe.fields[n].mask for n in recipe.inputs))}
    assert {n for n, kind in types.items() if "optional" not in kind} <= released <= types.keys()


def test_telemetry_is_switched_off_before_onnxruntime_loads(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)  # Loading it now would fail.
    runpy.run_path(ROOT / "pytorch_src/trainrig/inference/export/__init__.py")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
