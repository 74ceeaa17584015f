"""task=anomaly on synthetic curves with planted faults, and on real tightening runs."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from support import infer, read_json, read_rows, run, shared_data, train, write_rows
from trainrig import load_model
from trainrig.models.detector import model as detector
from trainrig.models.detector.features import Measured
from trainrig.tasks.threshold import Threshold, tail_of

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
    out = infer(
        train("data_loader=series", "task=curves", "task.args.detector=distances", data, *args)
    )
    arrays, metrics = np.load(out / "predictions.npz"), read_json(out / "metrics.json")["metrics"]
    errors = np.abs(arrays["prediction"] - arrays["target"]).mean(axis=(0, 1))
    assert [metrics["mae_angle"], metrics["mae_torque"]] == pytest.approx(errors, rel=1e-4)
    assert metrics["mae"] == metrics["mae_angle"]


def fitted(curves):
    found = detector.DistanceDetector()
    _, scores = found.learn(map(Measured, curves.split(500)))
    tails = {"train": tail_of(scores.numpy(), whole=True)}
    found.threshold = lambda rate: Threshold.of(tails, rate).value
    return found


def test_the_saved_detector_stops_growing_with_the_training_set(monkeypatch):
    monkeypatch.setattr(detector, "MOST_RECORDS", 2100)
    monkeypatch.setattr(detector, "FOLDS", 2)
    curves = torch.randn(6000, 8, 1, generator=torch.Generator().manual_seed(0))
    sizes = [sum(map(torch.numel, fitted(curves[:n]).buffers())) for n in (500, 2100, 6000)]
    assert sizes[0] < sizes[1] == sizes[2]


def test_new_normal_records_are_flagged_at_about_the_rate_asked_for():
    curves = torch.randn(3000, 12, 2, generator=torch.Generator().manual_seed(0)).cumsum(dim=1)
    found = fitted(curves[:600])
    flags = found(Measured(curves[600:])).score > found.threshold(0.2)
    # A threshold from 600 records and a share of 2,400 have a standard error of 0.018.
    assert flags.float().mean() == pytest.approx(0.2, abs=0.045)


@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e3)])
def test_scores_do_not_depend_on_a_channel_s_unit(factor, offset):
    curves = torch.randn(60, 20, 2, generator=torch.Generator().manual_seed(0))
    changed = curves * torch.tensor([factor, 1]) + torch.tensor([offset, 0])
    before, after = (fitted(c[:50])(Measured(c[50:])).score for c in (curves, changed))
    assert after == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize("records", [1, 2, 30])
@pytest.mark.parametrize("rows", [2, 20])
def test_identical_training_curves_pass_their_twin_and_flag_any_other(records, rows):
    curves = torch.stack([torch.linspace(0, 1, rows), torch.full((rows,), 0.1)], dim=1)
    found = fitted(curves.expand(records, -1, -1))
    twin, other, huge = found(Measured(torch.stack([curves, curves + 0.2, curves * 1e30]))).score
    assert twin <= found.threshold(0.01) < other <= huge < torch.inf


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
    assert flags[fault].mean() >= 0.9
    assert flags[complete].mean() >= 0.85
    assert flags[~fault].mean() <= 0.02
