"""The cache never changes a result, whatever happens to it."""

import importlib
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import types
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

from croissant.probes import PROBE, build_cache, readers
from support import (
    infer,
    read_rows,
    run,
    series_args,
    series_config,
    train,
    weights,
    write_rows,
    write_signal,
)
from trainrig.data.cache.folder import clear, list_entries
from trainrig.data.location import given_or_demo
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


@pytest.mark.parametrize("torn", [None, "0.bin", "index.npz"])
def test_a_killed_build_is_taken_up_where_it_stopped(series, cache, torn):
    assert ending(building(series, PROBE_DIES_AT="30")) == -signal.SIGKILL
    for path in cache.rglob(torn) if torn else ():
        os.truncate(path, path.stat().st_size - 5)
    assert_served_as_on_disk(series)
    assert len(readers()) < 30 + 40 or torn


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


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def flip(path, share):
    content = bytearray(path.read_bytes())
    content[round(share * (len(content) - 1))] ^= 4
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["0.bin", "index.npz"])
def test_a_flipped_bit_anywhere_in_an_entry_is_a_warning_and_a_rebuild(series, cache, caplog, name):
    assert_served_as_on_disk(series)
    for flips, share in enumerate([0, 0.003, 0.5, 0.97, 1], start=1):
        flip(max(cache.rglob(name), key=os.path.getmtime), share)
        assert_served_as_on_disk(series)
        assert caplog.text.count("is damaged") == flips
    assert_served_as_on_disk(series)
    assert len(readers()) == 6 * 40


def test_a_run_on_a_damaged_cache_warns_and_ends_with_the_same_weights(series, cache):
    expected = weights(train(*series_config(series), to="clean"))
    flip(next(cache.rglob("0.bin")), 0.5)
    assert "is damaged" in run("train", *series_config(series), "run_dir=run").ok().err
    assert weights("run") == expected


@pytest.mark.parametrize("name", ["inner/a.txt", ".checksums"])
def test_damaged_demo_data_is_written_again(caplog, name):
    def write(folder):
        (folder / "inner").mkdir(parents=True)
        (folder / "inner/a.txt").write_text("as written")

    flip(given_or_demo(None, "tiny", write) / name, 0.5)
    assert (given_or_demo(None, "tiny", write) / "inner/a.txt").read_text() == "as written"
    assert caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("change", [Path.touch, partial(Path.chmod, mode=0o640)])
def test_a_touched_file_costs_its_own_reading_within_the_budget(series, cache, change):
    assert_served_as_on_disk(series)
    budget = 1.3 * size_of(cache)
    for _ in range(4):
        change(series / "7.h5")
        assert_served_as_on_disk(series, cache_gb=budget / 1e9)
        assert size_of(cache) <= budget
    assert len(readers()) == 40 + 4


def test_a_disk_that_fills_leaves_no_partial_entry_and_the_run_goes_on(series, cache):
    for id in range(40):
        write_signal(series / f"{id}.h5", np.full((2000, 2), id, "f4"))
    config = *series_config(series), "model.args.hidden=[1]", "trainer.epochs=1"
    fill_the_disk = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (300_000, 300_000))
    result = run("train", *config, "run_dir=run", before=fill_the_disk).ok()
    assert "Cannot use the cache" in result.err
    assert size_of(cache / "records") == 0


def test_editing_the_base_class_of_a_transform_rebuilds(series):
    base = (
        "from trainrig.data import FieldTransform\n"
        "class Base(FieldTransform):\n"
        "    def apply(self, values, field):\n"
        "        return values {}\n"
    )
    Path("mine.py").write_text("from base import Base\nclass Mine(Base): pass\n")
    mine = {"module": "mine", "type": "Mine", "args": {"field": "signal"}}
    config = series_config(series, transforms=[mine])
    Path("base.py").write_text(base.format(""))
    train(*config, to="before")
    Path("base.py").write_text(base.format("** 3"))
    cached = train(*config, to="cached")
    direct = train(*config, "data_loader.args.cache=false", to="direct")
    assert weights("before") != weights(cached) == weights(direct)


STEP = """
import importlib, json, pathlib
from trainrig.data import FieldTransform
{top}
class Step(FieldTransform):
    def __init__(self, field, table=None):
        super().__init__(field)
    def apply(self, values, field):
        {inside}
        return values * 0 + LEVEL
"""


@pytest.fixture
def served(series, tmp_path, monkeypatch):
    """Gives a value that the transform `own.step` has made, with the user's modules read anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own").mkdir()

    def forget():
        importlib.invalidate_caches()
        for name in [name for name in sys.modules if name.startswith("own")]:
            del sys.modules[name]

    def value(anew=True, **args):
        if anew:
            forget()
        step = {"module": "own.step", "type": "Step", "args": {"field": "signal", **args}}
        loader = CroissantDataLoader(**series_args(series, transforms=[step, PROBE]))
        return next(iter(loader))["signal"].unique().item()

    yield value
    forget()


@pytest.mark.parametrize(
    ("top", "inside"),
    [
        ("from own.levels import LEVEL", ""),
        ("from own_between import *", ""),
        ("", "from .levels import LEVEL"),
        ("", "from . import levels; LEVEL = levels.LEVEL"),
        ("", "import own_between; LEVEL = own_between.LEVEL"),
        ("", "LEVEL = importlib.import_module('own_between').LEVEL"),
        ("", "LEVEL = importlib.import_module('own.' + 'levels'.lower()).LEVEL"),
    ],
)
def test_editing_a_module_that_a_transform_imports_rebuilds(served, top, inside):
    Path("own/step.py").write_text(STEP.format(top=top, inside=inside))
    Path("own_between.py").write_text("from own.levels import LEVEL")
    for level in (1, 2):
        Path("own/levels.py").write_text(f"LEVEL = {level}")
        assert served() == level


def test_an_edit_counts_once_it_is_imported_and_an_unrelated_one_never(served):
    Path("own/step.py").write_text(STEP.format(top="from own.levels import LEVEL", inside=""))
    Path("own/levels.py").write_text("LEVEL = 1")
    assert served() == 1
    Path("own/unrelated.py").write_text("LEVEL = 3")
    assert served() == 1
    Path("own/levels.py").write_text("LEVEL = 2")
    assert served(anew=False) == 1  # As in a sweep that is under way.
    assert len(readers()) == 40
    assert served() == 2


def test_editing_a_file_that_a_transforms_arguments_name_rebuilds(served):
    inside = "LEVEL = json.loads(pathlib.Path('level.json').read_text())"
    Path("own/step.py").write_text(STEP.format(top="", inside=inside))
    for level in (1, 22):
        Path("level.json").write_text(str(level))
        assert served(table="level.json") == level


def test_a_transform_from_a_notebook_is_not_served_as_it_was_before_an_edit(served):
    notebook = sys.modules["own.step"] = types.ModuleType("own.step")
    for level in (1, 2):
        exec(STEP.format(top=f"LEVEL = {level}", inside=""), vars(notebook))
        assert served(anew=False) == level


def open_to_others(folder):
    return {path.name for path in (folder, *folder.iterdir()) if path.stat().st_mode & 0o077}


def test_the_cache_is_its_owners_alone_also_if_an_earlier_release_made_it(series, cache):
    assert_served_as_on_disk(series)
    assert open_to_others(cache) == set()
    for path in (cache, *cache.iterdir()):
        path.chmod(0o755)
    assert_served_as_on_disk(series)
    assert open_to_others(cache) == set()


def test_a_cache_folder_with_other_uses_keeps_its_mode_and_its_files(series, cache):
    for path in (cache, cache / "theirs", cache / "demo", cache / "demo/talk-1"):
        path.mkdir()
        path.chmod(0o755)
    assert_served_as_on_disk(series)
    clear()
    assert open_to_others(cache) == {"cache", "theirs"}
    assert (cache / "demo/talk-1").exists()


def test_entries_are_found_and_removed_without_their_lock_files(series, cache):
    assert ending(building(series)) == 0
    given_or_demo(None, "tiny", Path.mkdir)
    for lock in cache.glob("[!l]*/*.lock"):  # Some releases of filelock delete them.
        lock.unlink()
    assert sorted(entry.path.parent.name for entry in list_entries()) == ["demo", "records"]
    assert len(clear()) == 1
    assert not list(cache.rglob("*.bin"))


def test_the_cache_command_lists_entries_and_clears_only_its_own_unused_ones(series, cache):
    assert ": 0 entries, 0 B" in run("cache").ok().out
    assert ending(building(series)) == 0
    live = CroissantDataLoader(**series_args(series))
    assert len(live)
    (cache / "records" / "notes.txt").write_text("someone else's")
    listing = run("cache").ok().out
    assert "2 entries" in listing
    assert listing.count(f"40 records: signal of {series}") == 2
    assert listing.count(" yes ") == 1
    assert "Removed 1 entry" in run("cache", "clear").ok().out
    assert len(list(cache.rglob("0.bin"))) == 1
    assert (cache / "records" / "notes.txt").exists()
    run("cache", "empty").refused("clear")


@pytest.mark.parametrize("length", [None, 10])
def test_inference_and_other_selections_reuse_what_training_read(series, length):
    config = series_config(series, transforms=[PROBE], length=length, where={"subject": {"max": 7}})
    trained = train(*config)
    assert len(readers()) == 32
    infer(trained, "trust=true")
    assert len(readers()) == 32
    infer(trained, "trust=true", f"data={series}", to="all")
    assert len(readers()) == 40


@pytest.mark.parametrize("mode", ["resample", "pad"])
def test_with_no_room_for_fitted_lengths_files_are_still_read_only_once(series, cache, mode):
    args = probed(series, length=500, variable_length=mode)
    tight = next(iter(CroissantDataLoader(**args, cache_gb=50e-6)))
    assert len(readers()) == 40
    assert size_of(cache) <= 50e3
    for name, values in next(iter(CroissantDataLoader(**args, cache=False))).items():
        assert tight[name].equal(values)
