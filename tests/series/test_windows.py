"""Long recordings become windows: in any format, never across a gap, and split without a leak.

The recordings are synthetic. Their channel `a` is half the sample's number, so a window shows
where it was cut.
"""

import itertools
import json
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy.io import wavfile

from support import shared_data
from trainrig.data.loader import for_training
from trainrig.data.windows import baselines_in
from trainrig.datasets.series import SeriesDataLoader, long_files, long_recordings
from trainrig.errors import ConfigError, DataError
from trainrig.tasks import Anomaly


def recording(count=200, seed=0, **more):
    noise = np.random.RandomState(seed).randint(-99, 99, count) / 8
    return pd.DataFrame(
        {"time": np.arange(count) / 4, "a": np.arange(count) / 2, "b": noise, **more}
    )


def written(**frames):
    for name, frame in frames.items():
        path = Path("data", *name.split("__")).with_suffix(".csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(path, index=False)
    return "data"


def opened(data="data", window=10, **args):
    return SeriesDataLoader(data, window=window, **args)


def all_of(loader):
    """Every window's samples, and the columns."""
    source = loader.source
    return source.gather(np.arange(len(source))), pd.DataFrame(dict(source.columns))


def ends(loader):
    return loader.source.columns["end"].tolist()


def recordings_in(loader, split):
    return set(loader.source.columns["recording"][loader.splits[split]])


def assert_apart(loader):
    """No sample of one split lies within a window's length of another split's."""
    columns, size = loader.source.columns, loader.source.windowing.size

    def samples(split, margin):
        at = loader.splits[split]
        places = zip(*(columns[name][at] for name in ("recording", "start", "end")), strict=True)
        return {(n, s) for n, start, end in places for s in range(start - margin, end + 1 + margin)}

    for one, other in itertools.combinations(loader.splits, 2):
        assert not samples(one, size) & samples(other, 0)


def test_a_batch_holds_the_samples_that_its_places_name():
    frames = {"x": recording(200, 1), "y": recording(150, 2)}
    loader = opened(written(**frames), stride=3, batch_size=50)
    batch = next(iter(loader))
    assert batch["signal"].shape == (50, 10, 2)
    for n, (name, start) in enumerate(
        zip(batch["recording"], batch["start"].tolist(), strict=True)
    ):
        rows = frames[name][start : start + 10]
        assert start % 3 == 0
        assert batch.ids[n] == f"{name}:{start}"
        assert np.array_equal(batch["signal"][n], rows[["a", "b"]])
        assert [batch["start_time"][n], batch["end_time"][n]] == rows["time"].iloc[[0, -1]].tolist()


def test_memory_and_disk_follow_the_recording_and_not_the_overlap(cache):
    written(x=recording(20_000))
    tracemalloc.start()
    loader = opened(window=2000, stride=1)
    next(iter(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 18_000 * 2000 * 2 * 4 / 10
    assert sum(path.stat().st_size for path in cache.rglob("*")) < 20_000 * 2 * 4


def save(frame, path):
    arrays = {name: frame[name].to_numpy() for name in frame}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".mat":
        scipy.io.savemat(path, arrays)
    elif path.suffix == ".json":
        path.write_text(json.dumps(frame.to_dict("list")))
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False, sep=" " if path.suffix == ".txt" else ",")


@pytest.mark.parametrize(
    "suffix", ["csv", "csv.gz", "txt", "parquet", "jsonl", "npz", "mat", "json", "h5"]
)
def test_each_format_gives_the_same_windows_in_pieces_and_from_a_mapped_file(suffix, monkeypatch):
    monkeypatch.setattr(long_files, "CELLS_AT_ONCE", 400)
    monkeypatch.setattr(long_files, "SHORT", 64)
    monkeypatch.setattr(long_recordings, "MOST_HELD_BYTES", 1000)
    frame = recording(700, mode=np.arange(700) // 300)
    save(frame, Path(f"x.{suffix}"))
    loader = opened(f"x.{suffix}", stride=10, target="mode")
    windows, columns = all_of(loader)
    assert loader.source.signal.channels == ("a", "b")
    assert np.array_equal(windows.reshape(700, 2), frame[["a", "b"]])
    assert np.array_equal(columns[["end_time", "mode"]], frame[["time", "mode"]][9::10])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet", "h5"])
def test_a_recording_that_is_read_in_pieces_is_never_in_memory_whole(suffix, monkeypatch):
    monkeypatch.setattr(long_files, "CELLS_AT_ONCE", 2**13)
    monkeypatch.setattr(long_files, "SHORT", 256)
    monkeypatch.setattr(long_recordings, "MOST_HELD_BYTES", 1000)
    values = np.random.RandomState(0).randint(0, 99, (40_000, 20))
    save(pd.DataFrame(values, columns=[*"ABCDEFGHIJKLMNOPQRSU"]), Path(f"x.{suffix}"))
    opened(written(warm=recording()))
    tracemalloc.start()
    source = opened(f"x.{suffix}", 100, stride=100).source
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(source.samples("x"), values)
    assert peak < source.samples("x").nbytes / 2


def test_a_bad_cell_in_a_later_piece_is_named_by_its_line_in_the_file(monkeypatch):
    monkeypatch.setattr(long_files, "CELLS_AT_ONCE", 200)
    frame = recording(700).astype({"b": object})
    frame.loc[600, "b"] = "oops"
    with pytest.raises(DataError, match=r"x\.csv, line 602.*oops"):
        opened(written(x=frame))


def test_sound_has_times_by_its_rate_and_a_window_for_its_spectrum():
    tone = np.sin(np.arange(80_000) / 3).astype("float32")
    wavfile.write("hum.wav", 8000, tone)
    windows, columns = all_of(opened("hum.wav", "auto"))
    assert np.array_equal(windows[2, :, 0], tone[512:1536])
    assert columns["start_time"][2] == 512 / 8000


@pytest.mark.parametrize("form", ["interleaved", "shuffled", "by day", "tags", "wide", "columns"])
def test_each_layout_gives_the_windows_of_a_file_for_each_recording(form, monkeypatch):
    monkeypatch.setattr(long_files, "CELLS_AT_ONCE", 300)
    frames = {id: recording(60, id).drop(columns="a") for id in (1, 2, 3)}
    long = pd.concat(frames, names=["id", None]).reset_index("id")
    wide = long.pivot(index="id", columns="time", values="b")
    files = {
        "interleaved": {"all": long.sort_values("time", kind="stable")},
        "shuffled": {"all": long.sample(frac=1, random_state=0)},
        "by day": {"monday": long[long.time < 7], "friday": long[long.time >= 7]},
        "tags": {"all": long.rename(columns={"b": "value"}).assign(tag="b")},
        "wide": {"all": wide.set_axis([f"p{n}" for n in range(60)], axis=1).reset_index()},
        "columns": {"all": wide.T.reset_index()},
    }[form]
    layout = {"tags": "tags", "columns": "column_per_record"}.get(form, "auto")
    windows, columns = all_of(opened(written(**files), stride=10, layout=layout))
    for id, frame in frames.items():
        assert np.array_equal(windows[columns["recording"] == str(id)].ravel(), frame["b"])


@pytest.mark.parametrize(("name", "by_time"), [("Machine ID", False), ("x", False), ("x", True)])
def test_the_column_that_tells_recordings_apart_is_found(name, by_time):
    frames = {id: recording(60, seed) for seed, id in enumerate(["p7", "p8", "p9"])}
    long = pd.concat(frames, names=[name, None]).reset_index(name)
    long = long.drop(columns="time") if name != "x" else long
    long = long.sort_values("time", kind="stable") if by_time else long
    source = opened(written(all=long)).source
    for id, frame in frames.items():
        assert np.array_equal(source.samples(id), frame[["a", "b"]])


def test_a_tag_that_is_logged_seldom_keeps_its_value_until_the_next():
    fast = pd.DataFrame({"time": range(20), "tag": "fast", "value": np.arange(20) / 2})
    slow = pd.DataFrame({"time": [0, 10], "tag": "slow", "value": [1.5, 9.5]})
    windows, _ = all_of(opened(written(x=pd.concat([fast, slow])), stride=10))
    assert windows[..., 1].tolist() == [[1.5] * 10, [9.5] * 10]


def test_no_window_crosses_a_gap_but_jitter_and_a_skipped_sample_are_none():
    steps = np.random.RandomState(0).uniform(0.8, 1.2, 60)
    steps[[7, 25]] = 2, 60
    written(x=recording(60).assign(time=steps.cumsum()))
    assert ends(opened(stride=5)) == [9, 14, 19, 24, 34, 39, 44, 49, 54, 59]
    assert ends(opened(stride=5, max_step=1.5)) == [16, 21, 34, 39, 44, 49, 54, 59]


def test_a_clock_that_starts_again_is_a_gap_and_is_not_sorted():
    windows, _ = all_of(opened(written(x=recording(50).assign(time=np.arange(50) % 25)), stride=10))
    assert (2 * windows[:, 0, 0]).tolist() == [0, 10, 25, 35]


def test_time_stamps_that_are_coarser_than_the_samples_lose_none():
    stamps = np.datetime64("2024-03-01T08:00:00") + np.arange(200) // 10
    loader = opened(written(x=recording().assign(time=stamps)), stride=1)
    assert ends(loader) == list(range(9, 200))
    assert loader.source.windowing.period == pytest.approx(0.1, rel=0.1)


def test_a_recording_at_another_pace_is_refused():
    written(x=recording(), y=recording(), z=recording().assign(time=np.arange(200.0)))
    with pytest.raises(DataError, match=r"recording z .* every 1, and the others every 0\.25"):
        len(opened())


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (recording(7), r"recording bad .* has 7 samples, fewer than the window of 10"),
        (recording(0), r"bad\.csv has no samples"),
        (pd.DataFrame(), r"bad\.csv has no header"),
        (recording().replace({"a": {50: np.nan}}), r"recording bad .* NaN .* 'a' at sample 100"),
        (recording().replace({"time": {1: np.nan}}), r"recording bad .* no time at sample 4"),
    ],
)
def test_a_damaged_recording_is_named_and_can_be_skipped(frame, message):
    written(bad=frame, good=recording(), more=recording(seed=1))
    with pytest.raises(DataError, match=message):
        len(opened())
    windows, columns = all_of(opened(on_error="skip"))
    assert np.isfinite(windows).all()
    assert (columns["recording"] == "good").sum() == 191


def test_a_missing_value_is_filled_from_the_past_alone():
    frame = recording(30)
    frame.loc[[*range(12), 20, 21], "a"] = np.nan
    loader = opened(written(x=frame), fill_missing=True)
    assert ends(loader)[0] == 12
    assert (2 * loader.source.samples("x")[18:23, 0]).tolist() == [18, 19, 19, 19, 22]


def test_one_long_file_without_a_window_is_offered_one():
    with pytest.raises(DataError, match=r"data_loader\.args\.window=auto"):
        SeriesDataLoader(written(x=recording())).warn_of_traps()
    with pytest.raises(ConfigError, match=r"data_loader\.args\.window"):
        SeriesDataLoader("data", baseline=50)


# Labels.


def test_labels_are_no_channels_and_a_file_may_lack_them():
    steps = np.arange(200) // 150
    labelled = recording(anomaly=steps, ChangePoint=steps, phase=steps, y=recording(seed=3)["b"])
    written(first=labelled, second=labelled.drop(columns=["anomaly", "ChangePoint", "phase"]))
    assert opened().source.signal.channels == ("a", "b", "phase", "y")
    source = opened(labels="phase").source
    assert source.signal.channels == ("a", "b", "y")
    assert np.array_equal(source.per_sample("first", "phase"), steps)
    assert np.isnan(source.per_sample("second", "anomaly")).all()


def test_a_target_is_taken_at_the_last_sample_and_normal_must_hold_at_every_one():
    state = np.where(np.isin(np.arange(200), [100, 101]), "jam", "run")
    loader = opened(written(x=recording(state=state)), labels="state")
    assert loader.source.columns["end"][loader.source.columns["state"] == "jam"].tolist() == [
        100,
        101,
    ]

    task = Anomaly(normal={"state": "run"})
    loader = for_training(loader, None, task.columns, task.held_out(loader.source))
    (batch,) = loader.batches([loader.splits["test"]])
    assert batch["end"][batch["state"] == "jam"].tolist() == list(range(100, 111))
    assert_apart(loader)


@pytest.mark.parametrize("suffix", ["h5", "mat", "json"])
def test_a_label_may_be_text_in_a_file_of_arrays(suffix):
    state = np.repeat(["run", "jammed"], 100).astype(object)
    save(recording(state=pd.Series(state, dtype=object)), Path(f"x.{suffix}"))
    assert np.array_equal(
        opened(f"x.{suffix}", target="state").source.per_sample("x", "state"), state
    )


def test_a_value_of_each_recording_is_a_column_wherever_it_is_written():
    written(ok__x=recording(speed=1.1), worn__y=recording(speed=2.2))
    pd.DataFrame({"id": ["y", "x"], "site": ["north", "south"]}).to_csv(
        "data/sites.csv", index=False
    )
    loader = opened(stride=200)
    assert loader.source.signal.channels == ("a", "b")
    found = all_of(loader)[1][["label", "speed", "site"]].to_numpy().tolist()
    assert found == [["ok", 1.1, "south"], ["worn", 2.2, "north"]]


def engines(lengths):
    frames = {n + 1: recording(count, n).drop(columns="time") for n, count in enumerate(lengths)}
    return pd.concat(frames, names=["unit", "cycle"]).reset_index()


def test_remaining_life_is_unknown_for_test_recordings_unless_a_file_gives_it():
    written(train_a=engines([40, 50, 60, 70, 80]), test_a=engines([30, 35]))
    loader = opened(remaining_life=25, target="remaining_life")
    columns = all_of(loader)[1].set_index("recording")["remaining_life"]
    assert columns["train_a/1"].tolist() == [25] * 6 + list(range(24, -1, -1))
    assert columns["test_a/1"].isna().all()
    assert all(name.startswith("train_a/") for name in recordings_in(loader, "test"))

    with pytest.raises(DataError, match="not known to end in a failure"):
        len(opened("data/test_a.csv", remaining_life=25, target="remaining_life"))

    Path("data/RUL_a.txt").write_text("7\n30\n")
    loader = opened(remaining_life=25, target="remaining_life")
    last = all_of(loader)[1].groupby("recording")["remaining_life"].last()
    assert last[["test_a/1", "test_a/2", "train_a/2"]].tolist() == [7, 25, 0]
    assert recordings_in(loader, "test") == {"test_a/1", "test_a/2"}


def test_a_baseline_is_carried_without_a_target_and_subtracted_with_one():
    frames = {"x": recording(kind=np.arange(200) // 20 % 2), "y": recording(seed=1, kind=1)}
    loader = opened(written(**frames), baseline=42, stride=5, labels="kind")
    assert 41 in ends(loader)
    assert loader.source.columns["end"][loader.splits["train"]].max() == 41
    assert_apart(loader)
    (batch,) = loader.batches([loader.splits["test"]])
    baselines, places = baselines_in(batch)
    for name, place in zip(batch["recording"], places, strict=True):
        assert np.array_equal(baselines[place], frames[name][["a", "b"]][:42])

    windows, _ = all_of(opened(baseline=42, target="kind"))
    assert windows[0, :, 0].tolist() == (np.arange(10) / 2 - 41 / 4).tolist()


# Splits.


def test_enough_recordings_are_held_out_whole_with_every_class_on_each_side():
    written(**{f"{'ab'[n % 2]}__{n}": recording(80, n) for n in range(12)})
    loader = opened(target="label")
    sides = [recordings_in(loader, split) for split in ("train", "val", "test")]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 12
    assert all({int(name) % 2 for name in side} == {0, 1} for side in sides)
    assert sum(map(len, loader.splits.values())) == len(loader.source)


def test_a_recording_for_each_class_is_cut_into_blocks_with_the_latest_tested():
    loader = opened(
        written(**{name: recording(300, n) for n, name in enumerate("vwxyz")}), target="recording"
    )
    train, val, test = (loader.source.columns["end"][at] for at in loader.splits.values())
    assert train.max() < val.min() < val.max() < test.min() < test.max() == 299
    assert all(recordings_in(loader, split) == set("vwxyz") for split in loader.splits)
    assert_apart(loader)


def test_a_class_that_only_comes_at_the_end_still_trains():
    loader = opened(written(x=recording(1000, mode=np.arange(1000) // 820)), target="mode")
    assert all({*loader.source.columns["mode"][at]} == {0, 1} for at in loader.splits.values())
    assert_apart(loader)


@pytest.mark.parametrize(
    "args",
    [
        {"folds": 3, "fold": 1},
        {"split_by": "shift", "validation_split": 0.3},
        {"split_in_order": "end_time"},
        {"validation_split": 40, "test_split": 0.4},
        {"labels": "shift", "where": {"shift": {"min": 1}}},
    ],
)
def test_no_way_to_split_brings_neighbours_to_different_sides(args):
    loader = opened(written(x=recording(600, shift=np.arange(600) // 60)), **args)
    assert all(len(at) for at in loader.splits.values())
    assert_apart(loader)


def test_the_own_split_of_a_recording_is_kept_with_a_gap():
    loader = opened(written(x=recording(300, split=np.repeat(["train", "val", "test"], 100))))
    found = {name: loader.source.columns["end"][at] for name, at in loader.splits.items()}
    assert [(at.min(), at.max()) for at in found.values()] == [(9, 80), (100, 180), (200, 299)]


def test_a_copy_of_a_recording_stays_on_its_side_and_overlap_is_no_copy():
    written(**{f"r{n}": recording(80, n) for n in range(6)})
    assert len(set(opened().copies)) == 6 * 71
    written(**{f"s{n}": recording(80, n)[5:] for n in range(6)})
    for seed in range(3):
        loader = opened(split_seed=seed)
        twins = [{name[1] for name in recordings_in(loader, split)} for split in loader.splits]
        assert sum(map(len, twins)) == 6


def test_a_stretch_that_two_exports_share_does_not_train_if_it_is_tested():
    log = recording(1500)
    loader = opened(written(**{f"r{n}": log[200 * n : 200 * n + 260] for n in range(6)}))
    seen = {
        name: set(loader.source.gather(at)[..., 0].ravel()) for name, at in loader.splits.items()
    }
    assert all(seen.values())
    assert sum(map(len, seen.values())) == len(set.union(*seen.values()))


def test_machines_that_stand_still_are_no_copies_of_each_other():
    frames = {f"r{n}": recording(200, n) for n in range(6)}
    for frame in frames.values():
        frame.loc[:150, ["a", "b"]] = 0
    loader = opened(written(**frames))
    assert sum(map(len, loader.splits.values())) == len(set(loader.copies)) == 6 * 191


def test_too_little_data_for_a_gap_is_refused():
    with pytest.raises(ConfigError, match="no window of 80 samples is left to train on"):
        len(opened(written(x=recording()), 80))


# Real recordings, as they lie.


def test_the_pump_has_eight_channels_and_windows_across_its_skipped_samples():
    source = opened(shared_data("pump"), "auto", baseline=400).source
    frame = pd.read_csv(shared_data("pump") / "valve1/0.csv", sep=";")
    assert source.signal.channels == tuple(frame.columns[1:9])
    assert (source.columns["recording"] == "valve1/0").sum() == len(
        frame
    ) - source.windowing.size + 1
    assert np.array_equal(source.per_sample("valve1/0", "anomaly"), frame["anomaly"])


def test_each_test_engine_has_a_last_window_with_its_published_life():
    folder = shared_data("turbofan")
    columns = pd.DataFrame(dict(opened(folder, 30, remaining_life=125).source.columns))
    last = columns[columns["split"] == "test"].groupby("recording", sort=False).last()
    assert np.array_equal(
        last["remaining_life"], np.loadtxt(folder / "RUL_FD001.txt").clip(max=125)
    )
    assert np.array_equal(
        last["end"] + 1, np.bincount(np.loadtxt(folder / "test_FD001.txt", int, usecols=0))[1:]
    )


def test_the_bearings_share_their_channels_though_each_file_numbers_them():
    source = opened(shared_data("bearings"), "auto").source
    stored = scipy.io.loadmat(shared_data("bearings") / "B007_0.mat")
    assert source.signal.channels == ("DE_time", "FE_time")
    assert np.allclose(source.samples("B007_0")[:, 1], stored["X122_FE_time"].ravel())
