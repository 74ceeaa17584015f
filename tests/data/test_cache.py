"""The cache never changes a result, whatever happens to it."""

import multiprocessing
import os
import shutil
import signal

import h5py
import numpy as np
import pytest

from croissant.probes import PROBE, build_cache, readers
from support import read_rows, series_args, write_rows, write_signal
from trainrig.datasets.croissant import CroissantDataLoader

pytestmark = pytest.mark.usefixtures("cache")


def probed(folder, **args):
    return series_args(folder, transforms=[PROBE], batch_size=64) | args


def assert_served_as_on_disk(folder, **args):
    batch = next(iter(CroissantDataLoader(**probed(folder, **args))))
    heights = [float(row["height"]) for row in read_rows(folder / "table.csv")]
    assert len(batch.ids) == 32
    assert batch["height"].tolist() == [heights[id] for id in batch.ids]
    for id, served in zip(batch.ids, batch["signal"], strict=True):
        with h5py.File(folder / f"{id}.h5") as file:
            np.testing.assert_array_equal(served, file["signal/data"])


def building(folder, **environment):
    process = multiprocessing.get_context("fork").Process(
        target=build_cache, args=(probed(folder), environment)
    )
    process.start()
    return process


def ending(process):
    process.join(60)
    process.kill()
    return process.exitcode


def test_files_are_read_once_even_if_columns_or_the_split_change(series):
    assert_served_as_on_disk(series)
    rows = read_rows(series / "table.csv")
    write_rows(series / "table.csv", [row | {"height": row["index"]} for row in rows])
    assert_served_as_on_disk(series, inputs=["signal", "colour"], validation_split=4, seed=3)
    assert len(readers()) == 40


def test_a_changed_file_is_read_again_even_with_its_old_size_and_time(series):
    assert_served_as_on_disk(series)
    before = (series / "0.h5").stat()
    with h5py.File(series / "0.h5", "r+") as file:
        file["signal/data"][0, 0] = 99
    os.utime(series / "0.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_served_as_on_disk(series)


def test_changed_arguments_are_not_served_from_the_old_cache(series):
    def first(**args):
        loader = CroissantDataLoader(**series_args(series, shuffle=False, **args))
        return next(iter(loader))["signal"][0]

    def filled(value):
        args = {"field": "signal", "value": value}
        return [{"module": "trainrig.transforms", "type": "FillMissing", "args": args}]

    write_signal(series / "0.h5", np.array([[np.nan, 1], [2, 3]] * 8, "f4"))
    assert first(transforms=filled(7))[0].tolist() == [7, 1]
    assert first(transforms=filled(8))[0].tolist() == [8, 1]
    assert first(transforms=filled(8), length=2).tolist() == [[8, 1], [2, 3]]
    view = {"signal": {"path": "signal/data", "index": [1, 3]}}
    assert first(transforms=filled(8), view=view).tolist() == [[2, 3], [2, 3]]


@pytest.mark.parametrize("name", ["0.bin", "index.npz"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_cache_file_that_is_gone_or_cut_short_is_rebuilt(series, cache, name, kept):
    assert_served_as_on_disk(series)
    (path,) = cache.rglob(name)
    path.unlink() if kept is None else os.truncate(path, int(kept * path.stat().st_size))
    assert_served_as_on_disk(series)
    assert len(readers()) == 80


def test_a_loader_outlives_the_deletion_of_its_cache(series, cache):
    loader = CroissantDataLoader(**probed(series))
    before = next(iter(loader))["signal"]
    shutil.rmtree(cache)
    assert next(iter(loader))["signal"].equal(before)


@pytest.mark.parametrize("torn", [None, "0.bin", "journal.jsonl"])
def test_a_killed_build_is_taken_up_where_it_stopped(series, cache, torn):
    assert ending(building(series, PROBE_DIES_AT="30")) == -signal.SIGKILL
    for path in cache.rglob(torn) if torn else ():
        os.truncate(path, path.stat().st_size - 5)
    assert_served_as_on_disk(series)
    assert len(readers()) < 30 + 40


def test_two_builders_at_once_both_finish_with_one_cache(series, cache):
    builders = [building(series, PROBE_SECONDS="0.005") for _ in range(2)]
    assert [ending(builder) for builder in builders] == [0, 0]
    assert_served_as_on_disk(series)
    assert len(readers()) == 40
    assert len(list(cache.rglob("index.npz"))) == 1


def test_a_slow_build_is_shared_among_processes(series, monkeypatch):
    monkeypatch.setenv("PROBE_SECONDS", "0.07")
    assert_served_as_on_disk(series, num_workers=4)
    assert len(readers()) == 40
    assert len(set(readers())) > 2


def test_nothing_is_written_to_a_read_only_data_folder(series):
    before = {path: path.stat().st_mtime_ns for path in [series, *series.iterdir()]}
    series.chmod(0o555)
    assert_served_as_on_disk(series)
    series.chmod(0o755)
    assert {path: path.stat().st_mtime_ns for path in [series, *series.iterdir()]} == before


@pytest.mark.parametrize("args", [{"cache": False}, {"cache_gb": 1e-6}])
def test_data_beyond_the_budget_is_read_directly(series, cache, args):
    assert_served_as_on_disk(series, **args)
    assert not sum(path.stat().st_size for path in cache.rglob("*.bin"))


def test_a_cache_folder_that_cannot_be_made_is_a_warning(series, cache, caplog):
    cache.write_text("a file is in the way")
    assert_served_as_on_disk(series)
    assert "TRAINRIG_CACHE" in caplog.text
