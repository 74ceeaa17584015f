"""`infer.py`, the server and onnxruntime on the test records of four models, and Node on one."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from serving.client import serving
from support import ROOT, infer, run, shared_data, train
from trainrig.data import build_loader
from trainrig.inference.export import PLACES

pytestmark = pytest.mark.slow

TIES_IN_GRAPH = 2
"""Records whose worst stretch may have another end, since rounding decides between equal ones."""


def screw_curves(channels):
    samples = pd.read_parquet(shared_data("screw") / "curves.parquet")
    by_run = samples.groupby("run")
    return lambda id: {"signal": by_run.get_group(id)[channels].to_dict("list")}


def screw_settings(*settings):
    where = f"data_loader.args.data_dir={shared_data('screw')}", "data_loader.args.id_column=run"
    return "data_loader=series", *where, *settings, "report=false"


def as_feed(record, inputs):
    """A record for the graph, made from the file's own description."""
    feed = {}
    for name in inputs.keys() & record.keys():
        value, entry = record[name], inputs[name]
        if entry["categories"]:
            value = entry["categories"].index(value)
        elif entry["channels"]:
            value = np.column_stack([value[channel] for channel in entry["channels"]])
        feed[name] = np.array([value], entry["dtype"])
    return feed


def assert_same(found, written, tolerance, ties=0):
    """`found` has a row for each of `written`, which is predictions.csv."""
    found = pd.DataFrame(found)
    for name in found.columns.intersection(written.columns):
        if written[name].dtype.kind == "f":
            margin = tolerance * written[name].abs().max()
            is_off = ~np.isclose(found[name], written[name], 0, margin, equal_nan=True)
            assert is_off.sum() <= (ties if name in PLACES else 0), found[name][is_off]
        else:
            assert found[name].tolist() == written[name].tolist(), name


def agreed_outputs(trained, record_of):
    """Check the server and the graph against `infer.py`. Returns its table, and their answers."""
    out = infer(trained, to=trained.parent / "out")
    ids = ["nearest_normal", "nearest_fault"]
    written = pd.read_csv(out / "predictions.csv", dtype=dict.fromkeys(ids, str))
    written = written.fillna(dict.fromkeys(written.columns.intersection(ids), ""))
    records = [record_of(id) for id in written["id"]]
    with serving(trained) as server:
        parts = (records[start : start + 100] for start in range(0, len(records), 100))
        served = [row for part in parts for row in server.predict(part)["predictions"]]
    assert served[0].keys() >= set(written.columns) - {"target", "known_as"}
    assert_same(served, written.drop(columns="id"), 1e-5)

    assert "32 records of the data" in run("export", trained, "include_records=true").ok().out
    session = onnxruntime.InferenceSession(trained / "model.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["trainrig"])
    results = (session.run(None, as_feed(record, about["inputs"])) for record in records)
    from_graph = [dict(zip(about["outputs"], (v[0] for v in r), strict=True)) for r in results]
    assert_same(from_graph, written, 1e-4, TIES_IN_GRAPH)
    return written, pd.DataFrame(served), pd.DataFrame(from_graph)


@pytest.fixture(scope="module")
def screw(tmp_path_factory):
    task = (
        "task=anomaly",
        "task.args.normal={result:OK}",
        "data_loader.args.channels=[angle,torque]",
    )
    trained = train(*screw_settings(*task), to=tmp_path_factory.mktemp("screw") / "run")
    return trained, *agreed_outputs(trained, screw_curves(["angle", "torque"]))


def test_the_screw_anomaly_model(screw):
    _, written, _, from_graph = screw
    assert set(from_graph) == {
        "anomaly_score",
        "is_anomaly",
        "worst_channel",
        "worst_from",
        "worst_to",
        "worst_view",
        "worst_band_from",
        "worst_band_to",
    }
    assert 0.3 < written["is_anomaly"].mean() < 0.7


def test_node_gives_the_verdicts_of_infer_and_flags_a_damaged_curve(screw):
    trained, written, _, _ = screw
    shutil.copytree(ROOT / "examples/onnx_node", "example")
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd="example", check=True)
    curve_of, some = screw_curves(["angle", "torque"]), written[::10]
    curves = [curve_of(id)["signal"] for id in some["id"]]
    good = curves[some["is_anomaly"].argmin()]
    damaged = good | {"torque": [None, *good["torque"][1:]]}
    Path("curves.json").write_text(json.dumps([*curves, damaged]))
    command = ["node", "example/score.mjs", trained / "model.onnx", "curves.json"]
    *lines, last = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    assert lines[0].keys() >= {"anomaly_score", "is_anomaly"}
    assert_same(lines, some, 1e-4, TIES_IN_GRAPH)
    assert (last["anomaly_score"], last["is_anomaly"]) == (None, True)


def test_the_force_model():
    run("demo", "rddac", "data", "--records", "90").ok()
    trained = train("trainer.epochs=20", "report=false")
    args = {"data_dir": "data", "view": "force-curve"}
    source = build_loader(
        {"module": "datasets.rddac", "type": "RDDACDataLoader", "args": args}
    ).source

    def record_of(id):
        index, field = source.ids.tolist().index(id), source.fields["force_data"]
        table = source.read(index, [field.name])[field.name]
        settings = ("geometry", "blankholder_force", "oil_type", "mean_punch_temp")
        curves = {field.name: dict(zip(field.channels, table.T.tolist(), strict=True))}
        return curves | {name: source.columns[name][index].item() for name in settings}

    _, served, from_graph = agreed_outputs(trained, record_of)
    assert {"anomaly_score", "is_anomaly"} < set(from_graph)
    for answers in (served, from_graph):
        expected = np.load("out/predictions.npz")["prediction"]
        np.testing.assert_allclose(np.stack(answers["prediction"]), expected, atol=1e-2)


def test_a_classifier_of_curves_with_a_time():
    task = "task=classification", "data_loader.args.target=result", "data_loader.args.time=time"
    fewer = "data_loader.args.where={run:{max:1596738}}", "data_loader.args.length=200"
    trained = train(*screw_settings(*task, *fewer, "data_loader.args.repeated_times=mean"))
    written, _, from_graph = agreed_outputs(trained, screw_curves(["time", "angle", "torque"]))
    assert set(from_graph["prediction"]) == {"NOK", "OK"}
    found = np.stack(from_graph["probabilities"])
    np.testing.assert_allclose(found, written[["probability_NOK", "probability_OK"]], atol=1e-3)


def test_the_housing_model_with_its_intervals_and_empty_cells():
    path = shared_data("housing") / "housing.csv"
    data = f"data_loader.args.data_dir={path}", "data_loader.args.target=median_house_value"
    settings = "model=auto", "task.args.coverage=0.9", "trainer.epochs=1", "report=false"
    trained = train("data_loader=table", *data, *settings)
    table = pd.read_csv(path).drop(columns=["split", "median_house_value"])
    table = table.set_index("id") if "id" in table else table
    rows = table.astype(object).where(table.notna(), None).to_dict("index")
    written, _, from_graph = agreed_outputs(trained, rows.get)
    assert list(from_graph) == ["prediction", "prediction_low", "prediction_high"]
    assert table.loc[written["id"]].isna().any(axis=None)
