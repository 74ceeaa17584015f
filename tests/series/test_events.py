"""events.csv, the metrics per sample, and the report's figures of recordings."""

import numpy as np
import pandas as pd
import pytest

from support import infer, read_json, read_rows, run, train

WINDOW, STRIDE, BASELINE, SECONDS = 8, 2, 200, 3
FAULTS = {"=cmd": [(300, 360), (500, 520)], "<i>b": [(250, 600)], "c": [], "d": []}
"""Where the labels say so. The second fault of `=cmd` changes no value."""
CHANGES = {"=cmd": [(310, 360)], "<i>b": [(250, 600)], "c": [(400, 420)], "d": []}


def mask(spans):
    return np.array([any(first <= n < stop for first, stop in spans) for n in range(600)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Synthetic: a slow cycle with no noise, so that only the planted changes are flagged."""
    home = tmp_path_factory.mktemp("events")
    (home / "data").mkdir()
    steps = np.arange(600)
    for offset, (name, spans) in enumerate(CHANGES.items()):
        samples = {
            "time": pd.Timestamp("2025-01-01") + pd.to_timedelta(SECONDS * steps, "s"),
            "flow": np.sin(steps) + offset,
            "load": np.cos(0.7 * steps) + 50 * mask(spans),
            "fault": mask(FAULTS[name]).astype(int),
        }
        pd.DataFrame(samples).to_csv(home / "data" / f"{name}.csv", index=False)
    options = [f"window={WINDOW}", f"stride={STRIDE}", f"baseline={BASELINE}", "normal={fault:0}"]
    return train(f"data={home / 'data'}", *options, "report=false", to=home / "run")


@pytest.fixture(scope="module")
def scored(trained):
    return infer(
        trained, f"data={trained.parent / 'data'}", "report=true", to=trained.parent / "out"
    )


def test_each_run_of_flagged_windows_is_one_event_with_its_times_and_its_channel(scored):
    events = pd.read_csv(scored / "events.csv")
    assert list(events) == [
        *("recording", "start", "end", "peak_score", "worst_channel", "start_time", "end_time")
    ]
    # Windows end at odd samples. An event spans all those that hold a changed sample.
    assert sorted(events[["recording", "start", "end"]].to_numpy().tolist()) == [
        ["'=cmd", 304, 365],
        ["<i>b", 244, 599],
        ["c", 394, 425],
    ]
    assert set(events["worst_channel"]) == {"load"}
    last = events.set_index("recording").loc["c"]
    assert pd.Timestamp(last["end_time"]) == pd.Timestamp("2025-01-01 00:21:15")
    peaks = pd.read_csv(scored / "predictions.csv").groupby("recording")["anomaly_score"].max()
    assert last["peak_score"] == pytest.approx(peaks["c"])


def test_a_sample_takes_the_latest_verdict_and_no_fault_is_credited_in_hindsight(scored):
    metrics = read_json(scored / "metrics.json")["metrics"]
    # Flagged are 311 to 366 of `=cmd`, all from 251 of `<i>b`, and 401 to 426 of `c`.
    hits, faults, false = 49 + 349, 60 + 20 + 350, 7 + 26
    normals = 4 * (600 - BASELINE) - faults
    expected = {
        "known_events": 3,
        "events_caught": 2 / 3,
        "event_delay": (11 + 1) / 2,
        "event_delay_seconds": 6 * SECONDS,
        "false_events": 1,
        "false_events_per_hour": 3600 / (normals * SECONDS),
        "faults_caught_per_sample": hits / faults,
        "false_alarms_per_sample": false / normals,
        "f1_per_sample": 2 * hits / (hits + false + faults),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_a_training_run_has_the_events_of_its_test_windows(trained):
    assert {"'=cmd", "<i>b"} <= {row["recording"] for row in read_rows(trained / "events.csv")}
    metrics = read_json(trained / "run.json")["scores"]["test"]["metrics"]
    assert (metrics["known_events"], metrics["events_caught"]) == (3, pytest.approx(2 / 3))


def test_the_report_draws_each_recording_and_escapes_its_name(scored):
    page = (scored / "report.html").read_text()
    assert "Faults caught: 2 of 3 known faults" in page
    assert all(f"Recording {name}" in page for name in ("=cmd", "&lt;i&gt;b", "c", "d"))
    assert "<i>" not in page


def test_a_recording_with_no_event_gives_a_header_alone(trained):
    out = infer(trained, f"data={trained.parent / 'data' / 'd.csv'}")
    assert (out / "events.csv").read_text().count("\n") == 1


@pytest.mark.slow
def test_the_run_repeats(trained):
    assert run("verify", trained).status == 0
