"""The detector for windows on synthetic plants: its false alarms, its blame and its defaults."""

import logging

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.signal import lfilter

import trainrig
from support import run as command
from trainrig.errors import ConfigError
from trainrig.tasks.threshold import independent_tail


def noise(seed, count, memory=0.0, channels=3):
    """AR(1) noise of variance 1."""
    white = np.random.default_rng(seed).normal(size=(count + 1000, channels))
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], white, axis=0)[1000:]


def table(*recordings):
    frames = (pd.DataFrame(own).add_prefix("s").assign(id=n) for n, own in enumerate(recordings))
    return pd.concat(frames)


@pytest.fixture
def train(tmp_path):
    def train(*recordings, overrides=(), **args):
        args = {"window": 16, "stride": 1, "id_column": "id"} | args
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        options = {"data_loader": {"args": args}, "report": False, "verbose": False}
        return trainrig.train(None, *overrides, data=table(*recordings), run_dir=folder, **options)

    return train


def flagged(run, recording, start=0):
    found = run.predict(table(recording))
    return found["is_anomaly"][found["start"] >= start].mean()


@pytest.mark.parametrize(("memory", "count"), [(0.0, 6000), (0.9, 3000), (0.99, 1000)])
def test_false_alarms_on_a_new_autocorrelated_recording_are_within_twice_the_rate(
    train, memory, count
):
    run = train(noise(0, count, memory))
    assert flagged(run, noise(1, 12_000, memory)) <= 0.02
    rough = noise(2, 600, memory)
    rough[300:, 1] += 4 * np.diff(rough[:, 1]).std() * noise(3, 300)[:, 0]
    assert flagged(run, rough, 300) > 0.95


def test_a_higher_rate_is_met_and_not_just_undercut(train):
    run = train(noise(0, 8000), overrides=["task.args.false_alarm_rate=0.1"])
    assert 0.04 < flagged(run, noise(1, 8000)) < 0.15


def test_a_broken_relation_is_flagged_while_each_channel_wanders_far_unflagged(train):
    def plant(seed, count):
        walk = noise(seed, count, channels=1).cumsum(axis=0)
        return walk * [1, 2, -1] + 0.3 * noise(seed + 1, count)

    normal, new = plant(0, 1500), plant(2, 3000)
    run = train(normal)
    assert np.abs(new - normal.mean(axis=0)).max(axis=0)[0] > 3 * normal[:, 0].std()
    assert flagged(run, new) < 0.02
    new[:, 1] += 0.3 * normal[:, 1].std()
    found = run.predict(table(new))
    assert found["is_anomaly"].mean() > 0.95
    assert found["worst_view"].mode()[0] == "relation"


def test_a_new_tone_is_blamed_on_its_channel_and_its_band(train):
    run = train(noise(0, 30_000), window=512, stride=256, sample_rate=1000)
    humming = noise(1, 5000)
    humming[:, 2] += 0.7 * np.sin(2 * np.pi * 60 * np.arange(5000) / 1000)
    found = run.predict(table(humming))
    assert found["is_anomaly"].all()
    assert set(found["worst_channel"] + " " + found["worst_view"]) == {"s2 spectrum"}
    assert (found["worst_band_from"] < 60).all()
    assert found["worst_band_to"].between(60, 80).all()


def test_each_recording_is_judged_against_its_own_start_and_by_its_past_alone(train):
    run = train(*(noise(n, 500) * (1 + n) + 100 * n for n in range(4)), baseline=400)
    new = 0.01 * noise(9, 1000) - 70
    assert flagged(run, new) < 0.02
    shifted = new + np.outer(np.arange(1000) >= 700, [0, 0.03, 0])
    before, after = (run.predict(table(own)).set_index("end") for own in (new, shifted))
    pd.testing.assert_frame_equal(before.loc[:699], after.loc[:699])
    assert after.loc[715:, "is_anomaly"].all()
    assert set(after.loc[715:, "worst_channel"]) == {"s1"}


@pytest.mark.parametrize("baseline", [{}, {"baseline": 600}], ids=["trained", "baseline"])
def test_wild_samples_blind_nothing_and_a_constant_that_changes_is_flagged(train, baseline):
    def plant(seed):
        samples = np.column_stack([noise(seed, 1200), np.full((1200, 2), 0.1)])
        samples[[100, 420, 250, 330], [0, 0, 1, 3]] = 9999, 32767, 9.9e37, 9999
        return samples

    run = train(plant(0), **baseline)
    assert flagged(run, plant(1), 600) < 0.03
    for channel, shift in (0, 3), (1, 3), (3, 0.001), (4, 0.001):
        new = plant(1)
        new[800:, channel] += shift
        assert flagged(run, new, 800) > 0.95
    new = plant(1)
    new[900, 2] = 3.4e38
    assert run.predict(table(new)).set_index("end").loc[900:915, "is_anomaly"].all()


def test_a_coarse_sensor_may_flicker_but_not_jump(train):
    def plant(seed):
        return (0.2 * noise(seed, 2000)).round()

    run, jumped = train(plant(0)), plant(1)
    assert flagged(run, jumped) < 0.03
    jumped[1000:, 0] += 2
    assert flagged(run, jumped, 1000) == 1


def test_a_meter_that_counts_on_raises_no_alarm(train):
    samples = np.column_stack([noise(0, 1600), 0.37 * np.arange(1600)])
    assert flagged(train(samples[:600]), samples[600:]) < 0.02


def test_a_large_offset_changes_no_score(train):
    runs = [train(0.1 * noise(0, 800) + offset) for offset in (0, 1e7)]
    near, far = (
        run.predict(table(0.1 * noise(1, 200) + offset))["anomaly_score"]
        for run, offset in zip(runs, (0, 1e7), strict=True)
    )
    np.testing.assert_allclose(far, near, atol=0.01)


def test_faults_among_the_training_data_are_still_caught_and_are_named(train, caplog):
    dirty, new = noise(0, 4000), noise(1, 600)
    dirty[1000:1200, 0] += 3
    new[300:, 0] += 3
    with caplog.at_level(logging.WARNING, "trainrig"):
        run = train(dirty)
    assert flagged(run, new, 300) > 0.95
    assert "They are taken for faults" in caplog.text
    assert "independent windows, too few" in caplog.text


def test_another_detector_on_windows_takes_its_threshold_from_later_blocks(train):
    run = train(noise(0, 3000, 0.9), overrides=["model=distances"])
    assert flagged(run, noise(1, 3000, 0.9)) <= 0.02
    assert flagged(run, noise(1, 300, 0.9) + 10) == 1


@pytest.mark.slow
def test_the_exported_graph_gives_the_same_verdicts(train):
    trained, new = train(noise(0, 3000, 0.5), window=64, stride=64), noise(1, 640, 0.5)
    new[320:, 1] += 3
    command("export", trained.path, "out=model.onnx").ok()
    session = onnxruntime.InferenceSession("model.onnx")
    kind = np.float64 if "double" in session.get_inputs()[0].type else np.float32
    names = ["anomaly_score", "is_anomaly"]
    scores, flags = session.run(names, {"signal": new.reshape(10, 64, 3).astype(kind)})
    np.testing.assert_allclose(scores, trained.predict(table(new))["anomaly_score"], rtol=1e-4)
    assert flags.tolist() == [False] * 5 + [True] * 5


def test_a_baseline_too_short_for_its_windows_is_refused(train):
    with pytest.raises(ConfigError, match="baseline of 30 samples is too short for windows of 16"):
        train(noise(0, 300), baseline=30)


@pytest.mark.parametrize(("memory", "size"), [(0.0, 1), (0.0, 20), (0.9, 1)])
def test_the_count_of_independent_windows_follows_the_textbook(memory, size):
    starts = np.arange(20_000)
    places = {"recording": np.full(len(starts), "a"), "start": starts, "end": starts + size - 1}
    values = np.convolve(noise(0, len(starts) + size - 1, memory)[:, 0], np.ones(size), "valid")
    expected = len(starts) / size * (1 - memory) / (1 + memory)
    assert independent_tail(values, places)["count"] == pytest.approx(expected, rel=0.25)
