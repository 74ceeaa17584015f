"""Comparisons with nvalchemi-toolkit. `make oracle-atomic` runs them."""

import shutil

import nvalchemi.data as peer
import pytest
import torch
from ase.build import bulk, molecule

import trainrig.datasets.atomic as ours
from atomic.samples import assert_holds, fields, samples
from support import shared_data
from trainrig.errors import DamagedRecordError, DataError

LAYOUTS = [None, {"core": {"chunk_size": 3}}, {"core": {"chunk_size": 2, "shard_size": 8}}]
DERIVED = ["batch_idx", "batch_ptr", "edge_ptr", "num_nodes_per_graph", "num_edges_per_graph"]


def peer_samples(numbers):
    return [peer.AtomicData(**fields(number)) for number in numbers]


def assert_same(mine, theirs, names):
    for name in names:
        torch.testing.assert_close(
            getattr(mine, name), getattr(theirs, name), rtol=0, atol=0, msg=name
        )


@pytest.mark.parametrize("config", LAYOUTS)
def test_the_oracle_reads_what_we_write_append_delete_and_defragment(config):
    writer = ours.AtomicDataZarrWriter("s.zarr", config)
    writer.write(samples(range(7)))
    assert_holds(peer.AtomicDataZarrReader("s.zarr"), range(7))
    writer.append(samples([7])[0])
    writer.append(ours.Batch.from_data_list(samples([8, 9, 10])))
    assert_holds(peer.AtomicDataZarrReader("s.zarr"), range(11))
    writer.add_custom("number", torch.arange(11), "system")
    writer.delete([1, 2, 8])
    kept = [0, 3, 4, 5, 6, 7, 9, 10]
    assert_holds(peer.AtomicDataZarrReader("s.zarr"), kept)
    writer.defragment()
    assert_holds(peer.AtomicDataZarrReader("s.zarr"), kept)
    dataset = peer.Dataset(peer.AtomicDataZarrReader("s.zarr"), device="cpu")
    assert dataset.get_batch(range(8)).number.tolist() == kept


def test_the_oracle_reads_its_own_store_after_our_append_and_defragment():
    shutil.copytree(shared_data("atomic") / "atomic.zarr", "s.zarr", copy_function=shutil.copyfile)
    reader = peer.AtomicDataZarrReader(shared_data("atomic") / "atomic.zarr")
    expected = [raw for raw, _ in reader.read_many([*range(164), 5, 163])]
    writer = ours.AtomicDataZarrWriter("s.zarr")
    writer.append(ours.Dataset(ours.AtomicDataZarrReader("s.zarr")).get_batch([5, 163]))
    for change in (lambda: None, writer.defragment):
        change()
        found = peer.AtomicDataZarrReader("s.zarr").read_many(range(166))
        torch.testing.assert_close([raw for raw, _ in found], expected, rtol=0, atol=0)


@pytest.mark.parametrize("config", LAYOUTS)
def test_we_read_what_the_oracle_writes_and_deletes(config):
    writer = peer.AtomicDataZarrWriter("s.zarr", config)
    writer.write(peer_samples(range(1, 14)))
    writer.delete([3])
    assert_holds(ours.AtomicDataZarrReader("s.zarr"), [1, 2, 3, *range(5, 14)])


def test_we_refuse_what_the_oracles_defragment_and_append_leave_behind():
    writer = peer.AtomicDataZarrWriter("s.zarr")
    writer.write(peer_samples([1, 2, 3]))
    writer.delete([0])
    writer.defragment()
    with pytest.raises(DamagedRecordError, match="sample 0"):
        ours.AtomicDataZarrReader("s.zarr")[0]
    writer.add_custom("number", torch.arange(2), "system")
    writer.append(peer_samples([4]))
    with pytest.raises(DataError, match="custom/number has 2 rows"):
        ours.AtomicDataZarrReader("s.zarr")


@pytest.mark.parametrize("name", ["atomic.zarr", "atomic_noedges.zarr"])
def test_samples_metadata_and_batches_equal_the_oracles(name):
    path = shared_data("atomic").resolve() / name
    mine, theirs = (m.Dataset(m.AtomicDataZarrReader(path), device="cpu") for m in (ours, peer))
    assert sorted(mine.field_names) == sorted(theirs.field_names)
    assert mine.reader.field_levels == theirs.reader.field_levels
    order = torch.randperm(len(theirs), generator=torch.Generator().manual_seed(0)).tolist()
    for (a, about), (b, expected) in zip(
        mine.read_many(order), theirs.read_many(order), strict=True
    ):
        assert about == expected
        assert_same(a, b, mine.field_names)
    derived = DERIVED if "neighbor_list" in mine.field_names else DERIVED[:2]
    assert_same(mine.get_batch(order), theirs.get_batch(order), [*mine.field_names, *derived])


def test_default_masses_equal_the_oracles_for_every_element():
    given = {"atomic_numbers": torch.arange(1, 119), "positions": torch.zeros(118, 3)}
    names = ["atomic_masses", "atom_categories", "velocities"]
    assert_same(ours.AtomicData(**given), peer.AtomicData(**given), names)


@pytest.mark.parametrize("atoms", [molecule("H2O"), bulk("Cu")])
def test_from_atoms_equals_the_oracles(atoms):
    atoms.info |= {"energy": -1.5, "stress": torch.arange(6.0).numpy()}
    atoms.arrays["forces"] = atoms.positions + 1
    mine, theirs = ours.AtomicData.from_atoms(atoms), peer.AtomicData.from_atoms(atoms)
    assert mine.to_dict().keys() == theirs.model_dump(exclude_none=True).keys() - {"info"}
    assert_same(mine, theirs, mine.to_dict())
