"""Stores that nvalchemi wrote, other layouts, and damage."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

from atomic.samples import assert_holds, fields, numbers_in, open_dataset, samples, write_store
from support import read_json, shared_data
from trainrig.datasets.atomic import (
    AtomicData,
    AtomicDataZarrReader,
    AtomicDataZarrWriter,
    DataLoader,
    Dataset,
)
from trainrig.errors import ConfigError, DamagedRecordError, DataError

CHUNKED = {"core": {"chunk_size": 4}}


def reference(name):
    return shared_data("atomic") / name, read_json(shared_data("atomic") / "expected.json")[name]


def edit(path, change):
    content = read_json(path)
    change(content)
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize("name", ["atomic.zarr", "atomic_noedges.zarr"])
def test_the_real_tools_stores_read_as_expected(name):
    path, expected = reference(name)
    dataset = open_dataset(path)
    assert len(dataset) == expected["len"]
    for (data, about), sample in zip(dataset, expected["samples"], strict=True):
        assert about == {
            "index": sample["index"],
            "source_file": str(path.resolve()),
            "physical_index": str(sample["physical"]),
        }
        counts = sample["num_atoms"], sample["num_edges"]
        assert (data.num_nodes, data.num_edges) == counts == dataset.get_metadata(about["index"])
        assert (data.energy.item(), data.atomic_numbers.sum()) == (
            sample["energy"],
            sample["sum_z"],
        )
        assert data.forces.double().abs().sum().item() == pytest.approx(sample["abs_force_sum"])
        if "edge_length_sum" in sample:
            assert data.neighbor_list.sum() == sample["local_neighbor_index_sum"]
            first, second = data.neighbor_list.T
            lengths = (data.positions[second] - data.positions[first] + data.shifts).norm(dim=1)
            assert lengths.sum().item() == pytest.approx(sample["edge_length_sum"], rel=1e-5)
        for field, values in expected["full"].get(sample["name"], {}).items():
            assert data[field].tolist() == values
    batch = dataset.get_batch(expected["batch"].pop("indices"))
    if dtype := expected["batch"].pop("neighbor_list_dtype", None):
        assert str(batch.neighbor_list.dtype).endswith(dtype)
    for field, values in expected["batch"].items():
        assert getattr(batch, field).tolist() == values


def test_samples_that_the_real_append_corrupted_raise_and_the_others_read():
    path, expected = reference("atomic_appended.zarr")
    dataset = open_dataset(path, skip_validation=True)
    assert [sample["peer_read_correct"] for sample in expected["samples"]] == [1, 1, 0, 0, 0]
    for index, sample in enumerate(expected["samples"]):
        if sample["peer_read_correct"]:
            assert dataset[index][0].neighbor_list.tolist() == sample["true_local_neighbor_list"]
            continue
        for read in (dataset.__getitem__, dataset.reader.read, lambda n: dataset.get_batch([0, n])):
            with pytest.raises(DamagedRecordError, match=f"atomic_appended.zarr, sample {index} "):
                read(index)


@pytest.mark.parametrize("layout", [{"chunk_size": 3}, {"chunk_size": 2, "shard_size": 8}])
def test_chunked_and_sharded_stores_read_in_any_order(layout):
    reader = AtomicDataZarrReader(write_store("s.zarr", 20, {"core": layout}), cache_gb=0)
    array = zarr.open_array("s.zarr/core/forces")
    assert array.chunks[0] == layout["chunk_size"]
    assert (array.shards or [None])[0] == layout.get("shard_size")
    for wanted in ([19, 0, 7, 7, 8], [3], [4], [-1, 5], [10, 0]):
        for (found, _), index in zip(reader.read_many(wanted), wanted, strict=True):
            assert all(torch.equal(found[n], v) for n, v in fields(index % 20).items())


def test_big_endian_arrays_give_their_true_values():
    config = {"core": {"serializer": zarr.codecs.BytesCodec(endian="big")}}
    assert_holds(AtomicDataZarrReader(write_store("s.zarr", 4, config)), range(4))


def test_a_store_that_is_read_again_moves_to_the_cache_unless_it_is_too_large(cache):
    write_store("s.zarr", 12, CHUNKED)
    for budget, is_cached in ((1e-9, False), (1, True)):
        dataset = Dataset(AtomicDataZarrReader("s.zarr", cache_gb=budget), device="cpu")
        for _ in range(6):
            assert numbers_in(dataset.get_batch([11, 1, 6])) == [11, 1, 6]
        assert any(cache.rglob("*.bin")) == is_cached
    shutil.rmtree("s.zarr/core")
    assert_holds(dataset.reader, range(12))


def test_a_store_past_the_budget_streams_in_a_fraction_of_its_size():
    large = AtomicData(**fields(1), node_embeddings=torch.ones(2, 25_000))
    AtomicDataZarrWriter("s.zarr").write([large] * 200)
    dataset = Dataset(AtomicDataZarrReader("s.zarr", cache_gb=0.001), device="cpu")
    tracemalloc.start()
    loader = DataLoader(dataset, batch_size=4, shuffle=True, seed=0)
    total = sum(batch.node_embeddings.sum().item() for batch in loader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 200 * 50_000
    assert peak < 4 * total / 3


@pytest.mark.parametrize("harm", [lambda b: b[:-5], lambda b: b[:12] + bytes([b[12] ^ 1]) + b[13:]])
def test_a_cut_or_flipped_chunk_costs_only_the_samples_in_it(harm):
    chunk = Path(write_store("s.zarr", 12, CHUNKED), "core/energy/c/1/0")
    chunk.write_bytes(harm(chunk.read_bytes()))
    dataset = open_dataset("s.zarr")
    for _ in range(6):
        assert numbers_in(dataset.get_batch([11, 0])) == [11, 0]
    with pytest.raises(DamagedRecordError, match=r"s\.zarr: a chunk of core/energy is damaged"):
        dataset[5]


def test_missing_chunk_files_are_counted_and_reported(caplog):
    Path(write_store("s.zarr", 12, CHUNKED), "core/energy/c/1/0").unlink()
    Path("s.zarr/core/energy/c/.DS_Store").touch()
    assert AtomicDataZarrReader("s.zarr").missing_chunks == {"core/energy": 1}
    assert "lacks 1 chunk file (1 of core/energy)" in caplog.text


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("core/forces/", lambda m: m.update(shape=[5, 3]), "core/forces has 5 rows"),
        ("core/forces/", lambda m: m.update(shape=[33, 2]), "'forces' has shape"),
        ("core/forces/", lambda m: m.pop("codecs"), "core/forces is missing or unreadable"),
        ("", lambda m: m["attributes"].update(num_samples=10**12), "the limit is 4 GiB"),
        ("", lambda m: m["attributes"].pop("fields"), "no atomic store"),
        ("", lambda m: m["attributes"]["trainrig"].update(format_version=2), "Upgrade"),
        ("", lambda m: m["attributes"]["fields"]["custom"].update({"../x": "atom"}), "plain file"),
        ("", lambda m: m["attributes"]["fields"]["core"].update(energy="atom"), "the level"),
        (
            "core/forces/",
            lambda m: m["chunk_grid"]["configuration"].update(chunk_shape=[10**12, 3]),
            "a chunk of core/forces takes 11,175.9 GiB",
        ),
    ],
)
def test_unsound_metadata_is_refused_on_opening(file, change, message):
    edit(f"{write_store('s.zarr')}/{file}zarr.json", change)
    with pytest.raises(DataError, match=message):
        AtomicDataZarrReader("s.zarr")


def test_pointers_that_fall_are_refused():
    zarr.open_array(f"{write_store('s.zarr')}/meta/atoms_ptr")[3] = 0
    with pytest.raises(DataError, match="atoms_ptr is damaged"):
        AtomicDataZarrReader("s.zarr")


def test_only_a_local_folder_is_a_store():
    with pytest.raises(DataError, match="no such folder"):
        AtomicDataZarrReader("absent.zarr")
    with pytest.raises(ConfigError, match="folder on this machine"):
        AtomicDataZarrReader(zarr.storage.MemoryStore())
    assert len(AtomicDataZarrReader(zarr.storage.LocalStore(write_store("s.zarr")))) == 12


def test_an_open_reader_outlives_an_append_but_asks_for_a_refresh_after_a_delete():
    reader, writer = AtomicDataZarrReader(write_store("s.zarr", 4)), AtomicDataZarrWriter("s.zarr")
    writer.append(samples([4]))
    assert_holds(reader, range(4))
    writer.delete([1])
    with pytest.raises(DataError, match="refresh"):
        reader[0]
    reader.refresh()
    assert_holds(pickle.loads(pickle.dumps(reader)), [0, 2, 3, 4])
    assert reader[np.int64(-3)][1]["physical_index"] == "2"
    with pytest.raises(IndexError):
        reader[4]
