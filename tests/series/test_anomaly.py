"""task=anomaly on synthetic curves with planted faults, and on real tightening runs."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from support import infer, read_json, read_rows, run, shared_data, train, write_rows
from trainrig import load_model

SERIES = ("data_loader=series", "task=anomaly")
FAULTS = {300: "bump", 301: "spike", 302: "early stop", 303: "none", 304: "noise"}
HOSTILE = "<script>=1</script>"


def curve(id, fault="none", speed=1.0):
    """One of two normal kinds, shifted along its axis. Time runs from 100 s in steps of 0.5 s."""
    random = np.random.RandomState(id)
    t = np.arange(random.randint(58, 64)) * 0.5
    peak = np.exp(-(((t - (8, 14)[id % 2] - random.randn()) / 3) ** 2))
    values = np.stack([10 * t, speed * peak], axis=1) + random.randn(len(t), 2) * [0.5, 0.01]
    if fault == "bump":
        values[44:52, 1] += 0.5
    elif fault == "spike":
        values[10, 0] += 60
    elif fault == "noise":
        values[44:56, 1] += 0.1 * (-1) ** np.arange(12)
    kept = 40 if fault == "early stop" else len(t)
    return {"time": 100 + t[:kept], "angle": values[:kept, 0], "torque": values[:kept, 1]}


def rows_of(id, columns, **more):
    headers = {"time": "time (s)", "angle": "angle (deg)", "torque": "torque (N m)"}
    named = [headers[name] for name in columns]
    samples = zip(*columns.values(), strict=True)
    return [{"id": id, **dict(zip(named, values, strict=True)), **more} for values in samples]


def write_runs(folder, ids):
    folder.mkdir()
    write_rows(
        folder / "curves.csv", [r for id in ids for r in rows_of(id, curve(id, FAULTS.get(id)))]
    )
    table = [
        {
            "id": id,
            "date": f"2024-03-{1 + id % 28:02d} 08:00",
            "result": HOSTILE if id in FAULTS else "OK",
            "split": "test" if 200 <= id < 300 else "train",
        }
        for id in ids
    ]
    write_rows(folder / "runs.csv", table)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("anomaly")
    data = f"data_loader.args.data_dir={write_runs(home / 'data', range(305))}"
    args = ["task.args.normal={result:OK}", "data_loader.args.time=time", "run_dir=run"]
    run("train", *SERIES, data, *args, cwd=home).ok()
    return home / "run"


@pytest.fixture(scope="module")
def tested(trained):
    out = infer(trained, to=trained.parent / "tested")
    return {int(row["id"]): row for row in read_rows(out / "predictions.csv")}


def test_known_faults_never_train_and_are_always_tested(trained):
    splits = read_json(trained / "splits.json")
    assert sorted(splits["train"] + splits["val"]) == list(range(200))
    assert splits["test"] == list(range(200, 305))


def test_the_metrics_are_those_of_the_predictions(trained, tested):
    scores = np.array([float(row["anomaly_score"]) for row in tested.values()])
    flags = np.array([row["is_anomaly"] == "True" for row in tested.values()])
    fault = np.isin(list(tested), list(FAULTS))
    found = read_json(trained.parent / "tested" / "metrics.json")
    assert found["metrics"] == pytest.approx(
        {
            "roc_auc": roc_auc_score(fault, scores),
            "faults_caught": 4 / 5,
            "false_alarms": flags[~fault].mean(),
        }
    )
    assert found["counts"]["false_alarms"] == flags[~fault].sum() <= 4


@pytest.mark.parametrize(
    ("id", "channel", "first", "last"),
    [
        (300, "torque", 122, 125.5),
        (301, "angle", 105, 105),
        (302, "angle", 119.5, 119.5),
        (304, "torque", 122, 127.5),
    ],
)
def test_the_planted_channel_and_stretch_are_blamed_in_the_record_s_own_time(
    tested, id, channel, first, last
):
    row = tested[id]
    assert (row["is_anomaly"], row["worst_channel"]) == ("True", channel)
    assert (float(row["worst_from"]), float(row["worst_to"])) == pytest.approx((first, last), abs=1)


def test_the_report_lists_the_flagged_records_and_the_misses_as_text(trained, tested):
    page = (trained / "report.html").read_text(encoding="utf-8")
    sections = dict(re.findall(r"<h2>([^<]+)</h2>(.*?)(?=<h2>)", page, re.DOTALL))
    listed = {title: re.findall(r"<tr><td>(\d+)", text) for title, text in sections.items()}
    flagged = {row["id"] for row in tested.values() if row["is_anomaly"] == "True"}
    assert set(listed["Flagged records"]) == flagged
    assert sections["Flagged records"].count("<svg") == len(flagged)
    assert listed["Misses"] == ["303"]
    assert set(listed.get("False alarms", ())) == flagged - set(map(str, FAULTS))
    assert "The score over time" in sections
    assert "time (s)" in page
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_the_false_alarm_rate_moves_at_inference_and_the_scores_stay(trained, tested):
    rows = read_rows(infer(trained, "task.args.false_alarm_rate=0.3") / "predictions.csv")
    assert [row["anomaly_score"] for row in rows] == [r["anomaly_score"] for r in tested.values()]
    # A threshold from 200 records and a count among 100 have a standard error of 5.6.
    assert sum(row["is_anomaly"] == "True" for row in rows[:100]) == pytest.approx(30, abs=17)


def test_one_curve_file_scores_as_it_did_among_the_others(trained, tested):
    rows = rows_of(300, curve(300, "bump"))[::-1]
    write_rows("part.csv", [{name: row[name] for name in list(row)[:0:-1]} for row in rows])
    [row] = read_rows(infer(trained, "data=part.csv", "report=true") / "predictions.csv")
    assert (row["id"], row["worst_from"]) == ("part", tested[300]["worst_from"])
    assert float(row["anomaly_score"]) == pytest.approx(
        float(tested[300]["anomaly_score"]), rel=1e-5
    )
    assert read_json("out/metrics.json")["metrics"] == {}
    found = load_model(trained).predict({"signal": curve(300, "bump")})
    assert found["anomaly_score"] == pytest.approx([float(row["anomaly_score"])], rel=1e-5)


def test_new_data_without_the_curve_is_refused_by_the_field_s_name(trained):
    data = trained.parent / "data" / "runs.csv"
    run("infer", f"run={trained}", f"data={data}", "out=out").refused("'signal'", "angle")
    assert not Path("out/predictions.csv").exists()


def test_samples_without_a_row_and_rows_without_samples_are_each_named(trained, tmp_path):
    folder = write_runs(tmp_path / "new", [300, 401, 402])
    write_rows(
        folder / "runs.csv",
        [{"id": 300, "result": "NOK"}, {"id": 402, "result": ""}, {"id": 777, "result": "NOK"}],
    )
    said = run("infer", f"run={trained}", f"data={folder}", "out=out", "report=false").ok().err
    assert "1 curve (401 in curves.csv)" in said
    assert "777" in said
    assert [(r["id"], r["known_as"]) for r in read_rows("out/predictions.csv")] == [
        ("300", "fault"),
        ("402", ""),
    ]


def test_a_filter_on_training_does_not_hide_new_faults_and_settings_decide_what_is_normal():
    speeds = {id: (1, 2, 3)[id % 3] for id in range(62)}
    shown = speeds | {60: 3, 61: 1}  # Each of these curves would be normal at another speed.
    rows = [
        row
        for id, speed in speeds.items()
        for row in rows_of(
            id, curve(2 * id, speed=shown[id]), speed=speed, result="NOK" if id >= 60 else "OK"
        )
    ]
    write_rows("long.csv", rows)
    args = ["data_dir=long.csv", "time=time", "where={result:OK}", "inputs=[speed]"]
    trained = train(*SERIES, "report=false", *(f"data_loader.args.{arg}" for arg in args))
    found = read_rows(infer(trained, "data=long.csv") / "predictions.csv")
    assert len(found) == 62
    assert {row["id"] for row in found if row["is_anomaly"] == "True"} >= {"60", "61"}
    assert sum(row["is_anomaly"] == "True" for row in found) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["task.args.normal={reslt:OK}"], ["task.args.normal.reslt", "result"]),
        (["task.args.normal={result:Ok}"], ["task.args.normal.result", "OK"]),
        (["data_loader.args.target=result"], ["needs no target", "task.args.normal"]),
        (["task.args.normal={result:OK}", "data_loader.args.inputs=[result]"], ["answer away"]),
        (["model=fcn"], ["FCN"]),
    ],
)
def test_a_config_that_cannot_be_meant_is_refused(tmp_path, arguments, words):
    data = f"data_loader.args.data_dir={write_runs(tmp_path / 'data', range(12))}"
    run("train", *SERIES, data, *arguments).refused(*words)


@pytest.mark.slow
def test_the_columns_of_a_table_are_judged_where_there_is_no_curve():
    values = np.random.RandomState(0).randn(200, 2)
    values[199, 1] = 9
    rows = [{"id": n, "a": a, "b": b, "ok": n < 199} for n, (a, b) in enumerate(values)]
    write_rows("parts.csv", rows)
    args = ["data_loader.args.data_dir=parts.csv", "data_loader.args.inputs=[a,b]"]
    trained = train("data_loader=table", "task=anomaly", "task.args.normal={ok:true}", *args)
    row = read_rows(infer(trained) / "predictions.csv")[-1]
    assert (row["id"], row["is_anomaly"], row["worst_channel"]) == ("199", "True", "b")


@pytest.mark.slow
def test_a_run_verifies_and_two_ranks_score_alike(trained, tested):
    run("verify", trained).ok()
    rows = read_rows(infer(trained, "trainer.devices=2") / "predictions.csv")
    assert rows == list(tested.values())


def test_each_channel_of_a_predicted_curve_has_its_own_error_figure(tmp_path):
    data = f"data_loader.args.data_dir={write_runs(tmp_path / 'data', range(195, 205))}"
    args = ["data_loader.args.time=time", "data_loader.args.target=signal", "report=false"]
    args += ["data_loader.args.inputs=[date]", "model=mlp", "trainer.epochs=1"]
    out = infer(train("data_loader=series", "task=curves", data, *args))
    arrays, metrics = np.load(out / "predictions.npz"), read_json(out / "metrics.json")["metrics"]
    errors = np.abs(arrays["prediction"] - arrays["target"]).mean(axis=(0, 1))
    assert [metrics["mae_angle"], metrics["mae_torque"]] == pytest.approx(errors, rel=1e-4)
    assert metrics["mae"] == metrics["mae_angle"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        ["task=anomaly"],
        [
            "task=curves",
            "data_loader.args.target=signal",
            "data_loader.args.inputs=[speed]",
            "model=mlp",
            "model.args.hidden=[2]",
            "trainer.epochs=1",
        ],
    ],
)
def test_a_curve_of_100000_steps_is_drawn_from_few_points(task):
    import pyarrow as pa
    import pyarrow.parquet as pq

    values = np.random.RandomState(0).randn(12, 100_000)
    values[11, 70_000] = 50
    ids = np.arange(12).repeat(100_000)
    split = pa.array(["train", "test"]).take((ids > 9).astype(int))
    columns = {"id": ids, "speed": ids % 2, "split": split, "force": values.ravel()}
    pq.write_table(pa.table(columns), "long.parquet")
    trained = train("data_loader=series", "data_loader.args.data_dir=long.parquet", *task)
    assert (trained / "report.html").stat().st_size < 10**6
    if len(task) == 1:
        out = infer(trained)
        drawn, row = (
            np.load(out / "predictions.npz")["worst_curve"],
            read_rows(out / "predictions.csv")[1],
        )
        assert (drawn.shape, drawn.max()) == ((2, 512), 50)
        assert 69_000 < float(row["worst_from"]) <= 70_000 <= float(row["worst_to"]) < 71_000


@pytest.mark.slow
def test_real_tightening_faults_are_caught():
    folder = shared_data("screw")
    args = [f"data_dir={folder}", "id_column=run", "channels=[angle,torque]"]
    args = [f"data_loader.args.{arg}" for arg in args]
    trained = train(*SERIES, "task.args.normal={result:OK}", "report=false", *args)
    runs = {row["run"]: row for row in read_rows(folder / "runs.csv")}
    rows = read_rows(infer(trained) / "predictions.csv")
    flags = np.array([row["is_anomaly"] == "True" for row in rows])
    fault = np.array([runs[row["id"]]["result"] == "NOK" for row in rows])
    complete = fault & [runs[row["id"]]["steps"] == "4" for row in rows]
    assert (fault.sum(), complete.sum(), (~fault).sum()) == (911, 62, 829)
    assert flags[fault].mean() >= 0.95
    assert flags[complete].mean() >= 0.85
    assert flags[~fault].mean() <= 0.02


@pytest.mark.slow
def test_real_unscrewing_faults_are_caught_in_the_folder_as_it_lies():
    args = [f"data_dir={shared_data('unscrewing')}", "channels=[angle_values,torque_values]"]
    args = [f"data_loader.args.{arg}" for arg in args]
    trained = train(*SERIES, "task.args.normal={label:loesbar}", "report=false", *args)
    counts = read_json(infer(trained) / "metrics.json")["counts"]
    assert (counts["faults"], counts["normal"]) == (229, 197)
    assert counts["faults_caught"] >= 0.95 * 229
    assert counts["false_alarms"] <= 0.02 * 197


def write_hums(path, changed, records=160, offset=0.0):
    """Noisy curves at 1,000 Hz with a constant channel. The last 40 are tested."""
    time = np.arange(128) / 1000
    values = np.random.RandomState(0).randn(records, 128, 2) * [0.02, 0] + [0, 5]
    values[..., 0] += 0.1 * np.sin(2 * np.pi * 8 * time)
    changed(values, time)
    ids = np.arange(records).repeat(128)
    columns = {"id": ids, "split": np.where(ids < records - 40, "train", "test")}
    columns |= {"time (s)": np.tile(time, records), "force": values[..., 0].ravel() + offset}
    pd.DataFrame(columns | {"supply": values[..., 1].ravel()}).to_csv(path, index=False)
    args = [f"data_dir={path}", "time=time", "channels=[force,supply]"]
    return [f"data_loader.args.{arg}" for arg in args]


def dirt_and_faults(values, time):
    values[3, 50, 0], values[4, 9, 0] = 9999, 9.9e37
    values[[10, 11, 12, 13, 156], 60:80, 0] += 0.2
    values[157, :, 0] += 0.03 * np.sin(2 * np.pi * 250 * time)
    values[158, :, 1] = 5.001
    values[159, 7, 0] = 3.4e38


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    home = tmp_path_factory.mktemp("dirty")
    data = write_hums(home / "hums.csv", dirt_and_faults)
    trained = train(*SERIES, *data, to=home / "run")
    rows = read_rows(infer(trained, to=home / "out") / "predictions.csv")
    return trained, data, {int(row["id"]): row for row in rows}


def test_wild_values_and_faults_in_training_are_suspects_and_their_like_is_flagged(dirty):
    trained, _, rows = dirty
    groups = {int(row["id"]): row["group"] for row in read_rows(trained / "suspects.csv")}
    assert groups == {3: "0", 4: "0", 10: "1", 11: "1", 12: "1", 13: "1"}
    page = (trained / "report.html").read_text(encoding="utf-8")
    section = page.partition("<h2>Suspects</h2>")[2].partition("</table>")[0]
    assert set(map(int, re.findall(r"<tr><td>(\d+)", section))) == set(groups)
    assert "task.args.trusted" in section
    assert rows[156]["is_anomaly"] == "True"
    assert sum(rows[id]["is_anomaly"] == "True" for id in range(120, 156)) <= 2


def test_a_hum_is_blamed_on_its_band_in_hz(dirty):
    trained, _, rows = dirty
    row = rows[157]
    assert (row["is_anomaly"], row["worst_channel"]) == ("True", "force")
    assert row["worst_view"] == "spectrum"
    assert 200 < float(row["worst_band_from"]) < 250 < float(row["worst_band_to"]) < 300
    assert (rows[158]["worst_view"], rows[158]["worst_band_from"]) == ("level", "")
    assert re.search(r"spectrum, 2\S+ to 2\S+ Hz", (trained / "report.html").read_text("utf-8"))


def test_a_change_of_a_constant_channel_and_the_largest_float_are_flagged(dirty):
    rows = dirty[2]
    assert (rows[158]["is_anomaly"], rows[158]["worst_channel"]) == ("True", "supply")
    assert (rows[159]["is_anomaly"], rows[159]["worst_channel"]) == ("True", "force")
    assert 10 < float(rows[159]["anomaly_score"]) < np.inf


@pytest.mark.slow
def test_the_graph_gives_the_verdict_the_view_and_the_band(dirty):
    import onnxruntime

    trained, _, rows = dirty
    run("export", trained, "include_records=true", "out=model.onnx").ok()
    samples = pd.read_csv(trained.parent / "hums.csv").query("id >= 150")
    signal = samples[["time (s)", "force", "supply"]].to_numpy().reshape(10, 128, 3)
    session = onnxruntime.InferenceSession("model.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["trainrig"])["inputs"]["signal"]
    signal = signal[..., [["time", "force", "supply"].index(name) for name in about["channels"]]]
    names = ["anomaly_score", "worst_band_from", "is_anomaly", "worst_view"]
    found = session.run(names, {"signal": signal.astype(about["dtype"])})
    expected = [[rows[id][name] for id in range(150, 160)] for name in names]
    for values, cells in zip(found[:2], expected, strict=False):
        numbers = [float(cell or "nan") for cell in cells]
        assert values == pytest.approx(numbers, rel=1e-3, abs=1e-3, nan_ok=True)
    assert [list(map(str, values)) for values in found[2:]] == expected[2:]


def test_one_trusted_id_makes_its_group_normal(dirty):
    trained = train(*SERIES, *dirty[1], "task.args.trusted=[11]", "report=false")
    assert [row["id"] for row in read_rows(trained / "suspects.csv")] == ["3", "4"]


@pytest.mark.slow
def test_curves_around_ten_million_score_as_they_do_around_zero():
    scores = []
    for offset in (0, 1e7):
        data = write_hums(f"{offset}.csv", lambda *_: None, 80, offset)
        trained = train(*SERIES, *data, "report=false", to=f"run{offset}")
        rows = read_rows(infer(trained, to=f"out{offset}") / "predictions.csv")
        scores.append([float(row["anomaly_score"]) for row in rows])
    assert np.std(scores[0]) > 0.3
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def test_a_table_s_overload_blinds_no_column_and_a_constant_column_may_not_change():
    values = np.random.RandomState(0).randn(120, 2) * [1, 0.1] + [0, 1e7]
    values[5, 0] = 9.9e37
    write_rows("parts.csv", [{"id": n, "a": a, "b": b, "c": 3} for n, (a, b) in enumerate(values)])
    args = ["data_loader.args.data_dir=parts.csv", "data_loader.args.inputs=[a,b,c]"]
    trained = train("data_loader=table", "task=anomaly", "report=false", *args)
    assert "5" in [row["id"] for row in read_rows(trained / "suspects.csv")]
    usual = {"a": 0.1, "b": 1e7, "c": 3}
    changes = [{}, {"a": 8}, {"b": 1e7 + 0.8}, {"c": 3.1}, {"a": 3.4e38}]
    found = load_model(trained).predict([usual | change for change in changes])
    assert found["is_anomaly"].tolist() == [False, True, True, True, True]
    assert found["worst_channel"][1:].tolist() == ["a", "b", "c", "a"]


@pytest.mark.slow
def test_task_curves_by_default_catches_faults_of_curves_that_shift(tmp_path):
    args = [f"data_dir={write_runs(tmp_path / 'data', range(300))}", "time=time"]
    args += ["target=signal", "inputs=[date]"]
    args = [f"data_loader.args.{arg}" for arg in args]
    task = ["task=curves", "model=mlp", "trainer.epochs=3", "report=false"]
    trained = train("data_loader=series", *task, *args)
    folder = write_runs(tmp_path / "new", [300, 301, 304, *range(400, 460)])
    rows = read_rows(infer(trained, f"data={folder}") / "predictions.csv")
    flags = [row["is_anomaly"] == "True" for row in rows]
    assert all(flags[:3])
    assert sum(flags[3:]) <= 3
