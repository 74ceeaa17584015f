"""Writing, appending, deleting and defragmenting, and being killed while at it."""

import itertools
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from atomic.samples import assert_holds, fields, open_dataset, samples, write_store
from support import read_json, shared_data
from trainrig.datasets.atomic import AtomicData, AtomicDataZarrReader, AtomicDataZarrWriter, Batch
from trainrig.errors import ConfigError, DamagedRecordError, DataError

STEPS = st.lists(
    st.tuples(st.sampled_from(["append", "delete", "defragment"]), st.integers(1, 3)),
    min_size=2,
    max_size=4,
)


@settings(max_examples=3)
@given(STEPS)
def test_any_series_of_changes_leaves_the_samples_that_a_list_would_hold(steps):
    shutil.rmtree("s.zarr", ignore_errors=True)
    writer = AtomicDataZarrWriter(write_store("s.zarr", 3))
    physical, fresh = [0, 1, 2], itertools.count(3)
    for step, size in steps:
        if step == "append":
            added = list(itertools.islice(fresh, size))
            writer.append(samples(added))
            physical += added
        elif step == "delete":
            writer.delete(range(size - 1, len(physical), 3))
            physical = [None if at % 3 == size - 1 else n for at, n in enumerate(physical)]
        else:
            writer.defragment()
            physical = [number for number in physical if number is not None]
    assert_holds(AtomicDataZarrReader("s.zarr"), [n for n in physical if n is not None])
    assert read_json("s.zarr/zarr.json")["attributes"]["num_samples"] == len(physical)


def test_neighbours_are_stored_store_wide_and_deleted_rows_are_zeroed():
    writer = AtomicDataZarrWriter("s.zarr", {"core": {"chunk_size": 2, "shard_size": 4}})
    writer.write(samples([1])[0])
    writer.append(Batch.from_data_list(samples([2, 6])))
    store = zarr.open_group("s.zarr")
    ring = [[0, 1], [1, 0], [2, 3], [3, 4], [4, 2], [5, 6], [6, 5]]
    assert store["core/neighbor_list"][:].tolist() == ring
    writer.delete([1])
    assert store["meta/atoms_mask"][:].tolist() == [True] * 2 + [False] * 3 + [True] * 2
    assert store["core/neighbor_list"][:].tolist() == [*ring[:2], *[[0, 0]] * 3, *ring[5:]]
    writer.defragment({"core": {"chunk_size": 3}})
    assert store["core/neighbor_list"][:].tolist() == [[0, 1], [1, 0], [2, 3], [3, 2]]
    assert store["core/neighbor_list"].chunks == (3, 2)


@pytest.mark.parametrize("config", [None, {"core": {"compressors": [zarr.codecs.GzipCodec()]}}])
def test_every_array_ends_in_a_checksum(config):
    arrays = list(Path(write_store("s.zarr", 2, config)).glob("*/*/zarr.json"))
    assert len(arrays) == 14
    assert {read_json(path)["codecs"][-1]["name"] for path in arrays} == {"crc32c"}


def test_custom_fields_keep_their_level_and_an_append_must_bring_them():
    writer = AtomicDataZarrWriter(write_store("s.zarr", 3))
    writer.add_custom("tag", torch.arange(6), "atom")
    with pytest.raises(DataError, match="has 'tag', and the new samples lack it"):
        writer.append(samples([5]))
    with pytest.raises(DataError, match="does not fit the int64"):
        writer.append(AtomicData(**fields(5), tag=torch.tensor([0.5])))
    with pytest.raises(DataError, match="has no 'other'"):
        writer.append(AtomicData(**fields(5), tag=torch.tensor([6]), other=1))
    with pytest.raises(DataError, match="not one per system: 3"):
        writer.add_custom("weight", torch.ones(2), "system")
    writer.append(AtomicData(**fields(5), tag=torch.tensor([6])))
    writer.delete([1])
    writer.defragment()
    dataset = open_dataset("s.zarr")
    assert dataset.reader.field_levels["tag"] == "atom"
    assert [data.tag.tolist() for data, _ in dataset] == [[0], [3, 4, 5], [6]]


def test_a_store_without_edges_can_gain_some():
    lone = {name: v for name, v in fields(0).items() if name not in ("neighbor_list", "shifts")}
    writer = AtomicDataZarrWriter("s.zarr")
    writer.write(AtomicData(**lone))
    writer.append(samples([3]))
    writer.append(AtomicData(**lone))
    assert_holds(AtomicDataZarrReader("s.zarr"), [0, 3, 0])


def test_a_real_store_can_be_extended_and_defragmented():
    shutil.copytree(shared_data("atomic") / "atomic.zarr", "s.zarr", copy_function=shutil.copyfile)
    before = [data for data, _ in open_dataset("s.zarr")]
    AtomicDataZarrWriter("s.zarr").append(before[-3:])
    AtomicDataZarrWriter("s.zarr").defragment()
    assert [data for data, _ in open_dataset("s.zarr")] == before + before[-3:]


def test_defragment_refuses_corrupted_samples_until_they_are_deleted():
    shutil.copytree(
        shared_data("atomic") / "atomic_appended.zarr", "s.zarr", copy_function=shutil.copyfile
    )
    writer = AtomicDataZarrWriter("s.zarr")
    with pytest.raises(DamagedRecordError, match="sample 2"):
        writer.defragment()
    writer.delete([2, 3, 4])
    writer.defragment()
    assert open_dataset("s.zarr").get_batch([0, 1]).num_nodes_list == [4, 2]


def test_nothing_is_overwritten_and_a_wrong_setting_is_named():
    with pytest.raises(FileExistsError):
        write_store(write_store("s.zarr", 3), 1)
    assert_holds(AtomicDataZarrReader("s.zarr"), range(3))
    with pytest.raises(ConfigError, match=r"config\.core\.chunk_szie.*chunk_size"):
        AtomicDataZarrWriter("t.zarr", {"core": {"chunk_szie": 3}})


def _die_at(rename, change):
    """Every file of a store is put in place by a rename. This process is killed before one."""
    renames = itertools.count()
    for name in ("rename", "replace"):
        real = getattr(os, name)

        def fatal(*arguments, real=real):
            if next(renames) == rename:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)

        setattr(os, name, fatal)
    change(AtomicDataZarrWriter("s.zarr"))


CHANGES = {
    "append": (lambda writer: writer.append(samples([4, 8])), [1, 2, 3, 4, 8]),
    "delete": (lambda writer: writer.delete([2]), [1, 3]),
    "defragment": (lambda writer: writer.defragment(), [1, 2, 3]),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("name", "stride"),
    [("append", 13), *(pytest.param(name, 1, marks=pytest.mark.slow) for name in CHANGES)],
)
def test_a_write_that_is_killed_at_any_step_has_happened_or_not(name, stride):
    change, after = CHANGES[name]
    AtomicDataZarrWriter(write_store("sound.zarr", 4)).delete([0])
    for rename in itertools.count(0, stride):
        shutil.rmtree("s.zarr", ignore_errors=True)
        shutil.copytree("sound.zarr", "s.zarr")
        process = multiprocessing.get_context("fork").Process(target=_die_at, args=(rename, change))
        process.start()
        process.join(60)
        reader = AtomicDataZarrReader("s.zarr")
        held = [1, 2, 3] if process.exitcode and len(reader) == 3 else after
        assert_holds(reader, held)
        AtomicDataZarrWriter("s.zarr").append(samples([9]))
        assert_holds(AtomicDataZarrReader("s.zarr"), [*held, 9])
        assert not [path for path in Path().glob(".s.zarr.*") if path.is_dir()]
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    assert rename > 0
