"""Drift on synthetic records, whose changes are planted and so known."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import fisher_exact

import trainrig
from support import ROOT, infer, read_json, run
from trainrig.monitoring.drift import Monitor, chance_of_more
from trainrig.predictor.predictor import predict_raw, predict_stretches

START = pd.Timestamp("2025-03-01")
STORED = ROOT / "tests" / "stored"


def parts(count, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "force": random.normal(50, 1, count),
            "offset": random.normal(0, 2, count),
            "temperature": random.normal(20, 1, count),
            "gap": random.lognormal(0, 1, count),
            "voltage": 24.0,
            "line": random.choice(["A", "B", "C"], count, p=[0.6, 0.3, 0.1]),
        }
    )


def dated(table, first_day=0):
    hours = pd.to_timedelta(np.arange(len(table)), "h")
    return table.assign(made=START + pd.Timedelta(days=first_day) + hours)


def curves(count, seed, gain=1.0, samples=60, noise=0.01):
    random = np.random.default_rng(seed)
    found = []
    for length in random.integers(samples - 3, samples + 4, count):
        x = np.linspace(0, 1, length)
        torque = random.normal(1.4, 0.01) * x**2 + random.normal(0, noise, length)
        found.append(pd.DataFrame({"angle": x * random.normal(900, 20), "torque": gain * torque}))
    return pd.concat(found, keys=range(count), names=["id", None]).reset_index(0)


def trained(folder, data, *options, **more):
    folder = folder.mktemp("drift") / "run"
    return trainrig.train(None, *options, data=data, run_dir=folder, report=False, **more)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    table = parts(1000, seed=0)
    table.loc[7, "line"] = "Jane Doe's bench"
    inputs, fills = list(table), "data_loader.args.fill_missing=true"
    return trained(tmp_path_factory, dated(table), fills, inputs=inputs, verbose=False)


@pytest.fixture(scope="module")
def screws(tmp_path_factory):
    return trained(tmp_path_factory, curves(200, seed=0), "data_loader=series", verbose=False)


def drift_of(model, data):
    return model.predict(data).attrs["drift"]


def named(drift):
    return [(cause["name"], cause["direction"]) for cause in drift["causes"]]


def rows_of(model, table):
    """Return a monitor, and the rows of a table as the server gets them."""
    predictor, rows = trainrig.load_model(model), []
    monitor = Monitor(predictor)
    records = table.to_dict("records")
    predict_raw(predictor, records, 500, lambda *batch: rows.append(monitor.measure(*batch)))
    return monitor, np.concatenate(rows)


@pytest.fixture(scope="module")
def unchanged(detector):
    return rows_of(detector, parts(3000, seed=1))


def batches(rows, size=200, count=40):
    random = np.random.default_rng(0)
    return [rows[random.choice(len(rows), size, replace=False)] for _ in range(count)]


@pytest.mark.parametrize("size", [20, 200])
def test_batches_of_unchanged_records_seldom_report_drift(unchanged, size):
    monitor, rows = unchanged
    assert sum(monitor.judge(batch).found for batch in batches(rows, size)) <= 2


def test_a_million_rows_raise_no_alarm_for_a_difference_that_does_not_matter(unchanged):
    monitor, rows = unchanged
    million = np.tile(rows, (334, 1))
    million[:, 0] += 0.1  # A tenth of a standard deviation, and far beyond chance.
    assert monitor.judge(million).status == "stable"


def test_half_a_spread_is_found_and_named_in_nearly_every_batch(unchanged):
    monitor, rows = unchanged
    found = [monitor.judge(batch - 0.5 * np.eye(monitor.width)[0]) for batch in batches(rows)]
    assert sum(named(drift.to_json())[:1] == [("force", "lower")] for drift in found) >= 38
    assert {drift.status for drift in found if drift.found} == {"shift"}


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        (lambda t: t.assign(force=t.force * 0.96), ("force", "lower"), "force is 4% lower"),
        (lambda t: t.assign(offset=t.offset + 30), ("offset", "higher"), "offset is 30 higher"),
        (
            lambda t: t.assign(temperature=t.temperature + 12),
            ("temperature", "higher"),
            "temperature is 12 higher",
        ),
        (lambda t: t.assign(voltage=12.0), ("voltage", "lower"), "voltage is 50% lower"),
        (lambda t: t.assign(offset=t.offset * 2), ("offset", "other"), "offset has a wider spread"),
        (lambda t: t.assign(force=50.0), ("force", "other"), "force has a narrower spread"),
        (
            lambda t: t.assign(line=np.tile(["A", "B", "C", "C"], 50)),
            ("line", "other"),
            "line is 'C' in 50% of the records, against",
        ),
        (
            lambda t: t.assign(gap=t.gap.where(t.index % 4 > 0)),
            ("gap", "other"),
            "gap is empty in 25% of the records, against 0% in training",
        ),
        (
            lambda t: t.assign(gap=np.nan),
            ("gap", "other"),
            "gap is empty in 100% of the records",
        ),
    ],
)
def test_the_cause_is_named_in_the_users_terms(detector, change, cause, words):
    drift = drift_of(detector, change(parts(200, seed=2)))
    assert drift["found"] is True
    assert named(drift)[0] == cause
    assert drift["message"].startswith(f"Drift: {words}")


def test_the_strongest_cause_comes_first_and_the_score_last(detector):
    table = parts(200, seed=3)
    drift = drift_of(detector, table.assign(force=table.force + 6, offset=table.offset - 40))
    assert named(drift) == [("offset", "lower"), ("force", "higher"), ("anomaly_score", "higher")]


@pytest.mark.parametrize(
    ("faults", "status", "words"),
    [(10, "few", "single ones stand out"), (60, "some", "in about 30% of the records")],
)
def test_faulty_records_are_not_called_a_shift_of_all(detector, faults, status, words):
    table = parts(200, seed=4)
    table.loc[: faults - 1, "force"] += 30
    drift = drift_of(detector, table)
    assert (drift["status"], drift["found"]) == (status, status == "some")
    assert words in drift["message"]


def test_a_small_batch_is_not_judged(detector):
    drift = drift_of(detector, parts(19, seed=5).assign(force=60.0))
    assert (drift["found"], drift["status"], drift["causes"]) == (None, "too_small", [])


def test_a_late_change_is_found_dated_and_charted(detector, tmp_path):
    table = dated(parts(2000, seed=6), first_day=100)
    table.loc[1900:, "force"] *= 0.96
    table.sample(frac=1, random_state=0).to_csv("new.csv", index=False)
    result = run("infer", f"run={detector.path}", "data=new.csv", "out=out").ok()
    drift = read_json("out/metrics.json")["drift"]
    assert (drift["status"], named(drift)[0]) == ("shift", ("force", "lower"))
    assert abs(pd.Timestamp(drift["since"]) - table.made[1900]) <= pd.Timedelta(hours=3)
    assert f"Drift since {drift['since']}: force is 4% lower" in result.out
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "Control chart" in page
    assert "force is 4% lower" in page
    run("verify", "out").ok()


def test_a_change_from_the_first_record_on_is_given_no_start(detector):
    table = dated(parts(400, seed=7), first_day=100)
    drift = drift_of(detector, table.assign(force=table.force + 1))
    assert (drift["found"], drift["since"]) == (True, None)


def test_days_that_differ_as_they_did_in_training_are_no_drift(tmp_path_factory):
    def days(count, seed, shift=0.0):
        random = np.random.default_rng(seed)
        day = np.repeat(np.arange(count), 50)
        force = random.normal(50, 0.7, count)[day] + random.normal(shift, 0.7, len(day))
        minutes = pd.to_timedelta(day * 1440 + np.tile(np.arange(50), count), "min")
        return pd.DataFrame({"force": force, "made": START + minutes})

    model = trained(tmp_path_factory, days(30, seed=0), inputs=["force"], verbose=False)
    new = days(30, seed=1)
    monitor, rows = rows_of(model, new[["force"]])
    times = (new.made - START).dt.total_seconds().to_numpy()
    each = np.split(np.arange(len(new)), 30)
    assert sum(bool(monitor.judge(rows[day], times[day]).found) for day in each) <= 1
    assert sum(bool(monitor.judge(rows[day]).found) for day in each) >= 5  # Without their dates.
    assert named(drift_of(model, days(1, seed=2, shift=8)))[0] == ("force", "higher")


def test_a_shift_that_few_days_of_training_cannot_judge_is_named_and_never_no_drift(
    tmp_path_factory,
):
    def loosened(seed, gain=1.0):
        """Negative torques from three days with unlike screws, and a channel that never varies."""
        random, day = np.random.default_rng(seed), np.repeat([0, 1, 2], 60)
        size = gain * random.lognormal(0.5 * day, 0.3)
        torque = -size[:, None] * np.linspace(1, 0.1, 20) + random.normal(0, 0.01, (180, 20))
        made = START + pd.to_timedelta(day, "D")
        table = {"id": np.arange(180).repeat(20), "made": made.repeat(20), "speed": 5.0}
        return pd.DataFrame(table | {"torque": torque.ravel()})

    model = trained(tmp_path_factory, loosened(0), "data_loader=series", verbose=False)
    assert drift_of(model, loosened(1))["status"] == "stable"
    for gain, found in ((1.5, None), (10, True)):
        drift = drift_of(model, loosened(1, gain))
        assert (drift["found"], named(drift)[0]) == (found, ("torque", "higher"))


def test_a_recording_with_its_own_baseline_is_not_held_against_training(tmp_path_factory):
    flow = np.random.default_rng(0).normal(10, 1, (2, 600))
    pd.DataFrame({"flow": flow[0]}).to_csv("old.csv", index=False)
    pd.DataFrame({"flow": flow[1] + 100}).to_csv("new.csv", index=False)
    model = trained(tmp_path_factory, "old.csv", "window=8", "baseline=300", verbose=False)
    result = run("infer", f"run={model.path}", "data=new.csv", "out=out", "report=false").ok()
    assert "training range" not in result.err
    assert "Drift is not judged: this model compares each recording with its own" in result.out


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ({"gain": 0.96}, ("torque", "lower"), "torque is 4% lower"),
        ({"samples": 48}, ("length", "lower"), r"the curve length is 2\d% lower"),
        ({"noise": 0.05}, ("torque", "higher"), "the step between samples of torque is"),
    ],
)
def test_a_change_of_curves_is_named(screws, change, cause, words):
    drift = drift_of(screws, curves(60, seed=1, **change))
    assert named(drift)[0] == cause
    assert re.match(f"Drift: {words}", drift["message"])


def test_unchanged_curves_are_stable(screws):
    assert drift_of(screws, curves(100, seed=2))["status"] == "stable"


def test_the_summary_holds_no_value_of_a_record(detector):
    reference = read_json(detector.path / "model" / "model.json")["reference"]
    assert "Jane Doe" not in json.dumps(reference)
    assert len(json.dumps(reference)) < 3000
    table = parts(1000, seed=0)
    for histogram in reference["histograms"][:4]:
        values = np.sort(table[histogram["quantity"][0]])
        assert not np.isin([*histogram["edges"], histogram["typical"]], values).any()
        assert values[4] < min(histogram["edges"]) < max(histogram["edges"]) < values[-5]


def test_an_ensemble_names_the_input_before_the_predicted_class():
    table = parts(400, seed=0).assign(grade=lambda t: np.where(t.force > 50, "firm", "loose"))
    table.to_csv("parts.csv", index=False)
    parts(200, seed=1).assign(force=lambda t: t.force + 1).to_csv("new.csv", index=False)
    options = ["data=parts.csv", "target=grade", "task=classification", "report=false"]
    options += ["data_loader=table", "model=mlp", "trainer.epochs=8"]
    for seed in range(2):
        trainrig.train(None, *options, seed=seed, run_dir=f"sweep/{seed}", verbose=False)
    out = infer("sweep", "data=new.csv", "trainer.devices=2")
    drift = read_json(out / "metrics.json")["drift"]
    assert named(drift) == [("force", "higher"), ("prediction", "other")]
    assert "With that, prediction is 'firm' in" in drift["message"]


def test_the_runs_own_records_are_not_judged(detector):
    assert detector.predict().attrs == {}


def test_a_model_of_an_earlier_release_says_that_it_has_no_summary():
    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)
    result = run("infer", "run=run/model", "data=series", "out=out", "report=false").ok()
    assert "the model has no summary" in result.out
    assert read_json("out/metrics.json")["drift"]["found"] is None


def test_a_model_of_graphs_has_nothing_to_judge():
    pytest.importorskip("torch_geometric")
    monitor = Monitor(trainrig.load_model(STORED / "formats-v1" / "atomic" / "run"))
    assert monitor.judge(np.zeros((100, monitor.width))).status == "nothing_to_judge"


def test_overlapping_windows_of_an_unchanged_process_are_no_drift(tmp_path_factory):
    random = np.random.default_rng(0)

    def recording(samples, shift=0.0):
        """A slow process, whose samples are correlated by 0.9 with the one before."""
        return 10 + shift + lfilter([0.44], [1, -0.9], random.normal(size=samples + 100))[100:]

    pd.DataFrame({"flow": recording(3000)}).to_csv("pump.csv", index=False)
    options = "data_loader=series", "data_loader.args.window=32", "data_loader.args.stride=1"
    model = trained(tmp_path_factory, "pump.csv", *options, verbose=False)
    predictor = trainrig.load_model(model)
    monitor = Monitor(predictor)

    def windows(shift=0.0):
        rows, stretch = [], {"signal": {"flow": recording(600, shift)}}
        predict_stretches(predictor, [stretch], 600, lambda *b: rows.append(monitor.measure(*b)))
        return np.concatenate(rows)

    each = [windows() for _ in range(20)]
    assert not any(monitor.judge(rows).found for rows in each)
    assert named(monitor.judge(windows(shift=2)).to_json())[0] == ("flow", "higher")
    for rows in each:
        rows[:, -1] = np.nan  # Without their positions, they pass for independent records.
    assert sum(bool(monitor.judge(rows).found) for rows in each) >= 4


@pytest.mark.parametrize("counts", [(8, 200, 33, 3260), (0, 5, 0, 5), (3, 3, 1, 100)])
def test_the_chance_of_so_many_hits_is_that_of_fishers_test(counts):
    hits, count, others, of = counts
    expected = fisher_exact([[hits, count - hits], [others, of - others]], "greater").pvalue
    assert chance_of_more(*counts) == pytest.approx(expected)


def test_an_inference_from_before_there_was_drift_still_verifies(detector):
    parts(30, seed=8).to_csv("new.csv", index=False)
    out = infer(detector.path, "data=new.csv", "drift=false")
    record = read_json(out / "run.json")
    del record["config"]["drift"], record["config"]["feedback"]
    (out / "run.json").write_text(json.dumps(record))
    assert "drift" not in read_json(out / "metrics.json")
    run("verify", out).ok()
