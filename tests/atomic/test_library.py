"""AtomicData, Batch, the datasets and their DataLoader."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from hypothesis import given
from hypothesis import strategies as st

from atomic.samples import fields, numbers_in, open_dataset, samples, write_store
from trainrig.datasets.atomic import (
    AtomicData,
    AtomicDataZarrReader,
    Batch,
    BatchDatasetProtocol,
    DataLoader,
    Dataset,
    InMemoryDataset,
    MultiDataset,
    Reader,
)
from trainrig.errors import ConfigError, DataError


class Plain:
    """The least that meets the reader protocol."""

    closed = False

    def __init__(self, make=fields, count=12):
        self.make, self.count, self.requests = make, count, []

    def read_many(self, indices):
        self.requests.append(list(indices))
        return [(self.make(index), {"number": index}) for index in indices]

    def __len__(self):
        return self.count

    def close(self):
        self.closed = True


class Subclassed(Reader):
    def __len__(self):
        return 12

    def _load_sample(self, index):
        return fields(index)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("library") / "s.zarr")


@pytest.fixture(params=["store", "plain", "subclassed", "memory", "multi"])
def dataset(request, store):
    halves = Plain(count=5), Plain(lambda index: fields(index + 5), 7)
    made = {
        "store": lambda: open_dataset(store),
        "plain": lambda: Dataset(Plain()),
        "subclassed": lambda: Dataset(Subclassed()),
        "memory": lambda: InMemoryDataset(reader=AtomicDataZarrReader(store), chunk_size=5),
        "multi": lambda: MultiDataset(*(InMemoryDataset(reader=half) for half in halves)),
    }
    with made[request.param]() as opened:
        yield opened


def test_defaults_are_masses_and_zeros():
    data = AtomicData(atomic_numbers=[8, 1], positions=np.zeros((2, 3)))
    assert data.atomic_masses.tolist() == [15.999, 1.008]
    assert (data.atom_categories.tolist(), data.velocities.abs().sum()) == ([0, 0], 0)
    assert (data.forces, data.info, data.num_edges) == (None, {}, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("forces", torch.zeros(2, 3)),
        ("forces", torch.zeros(3, 2)),
        ("forces", torch.zeros(3, 3, dtype=torch.int64)),
        ("energy", torch.zeros(1)),
        ("energy", torch.tensor(1.0)),
        ("shifts", torch.zeros(2, 3)),
        ("neighbor_list", torch.tensor([[0, 1], [1, 2], [2, 3]])),
        ("pbc", torch.ones(1, 3)),
        ("positions", None),
        ("extra", torch.zeros(7)),
        ("extra", "text"),
    ],
)
def test_a_wrong_field_is_refused_at_construction_and_on_assignment(name, value):
    with pytest.raises(ValueError, match=name.replace("neighbor_list", "neighbour list")):
        AtomicData(**fields(2) | {name: value})
    data = AtomicData(**fields(2))
    with pytest.raises(ValueError):
        setattr(data, name, value)
    assert data == AtomicData(**fields(2))


def test_floats_take_the_type_of_the_positions_with_a_warning():
    with pytest.warns(UserWarning, match="energy"):
        data = AtomicData(**fields(2) | {"energy": torch.ones(1, 1, dtype=torch.float64)})
    assert data.energy.dtype == torch.float32


def test_replace_leaves_the_original_and_equality_sees_labels():
    data = AtomicData(**fields(2), info={"name": "ring"})
    changed = data.replace(energy=data.energy + 1, forces=None)
    assert (changed.energy.item(), changed.forces, changed.info) == (3, None, {"name": "ring"})
    assert (
        data == AtomicData(**fields(2)) == pickle.loads(pickle.dumps(data)) == copy.deepcopy(data)
    )
    assert data != data.replace(energy=data.energy + 1)


def test_from_atoms_takes_the_labels_of_a_calculation_unless_the_atoms_have_moved():
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1)
    atoms.calc = EMT()
    stress = atoms.get_stress(voigt=False)
    data = AtomicData.from_atoms(atoms, dtype=torch.float64)
    assert data.energy.tolist() == [[atoms.get_potential_energy()]]
    np.testing.assert_allclose(data.forces, atoms.get_forces())
    np.testing.assert_allclose(data.stress[0], stress)
    np.testing.assert_allclose(data.cell[0], atoms.cell)
    atoms.positions[0] += 0.1
    assert AtomicData.from_atoms(atoms).energy is None


def test_a_molecule_batches_with_a_crystal_as_not_periodic():
    batch = Batch.from_data_list([AtomicData.from_atoms(a) for a in (molecule("H2O"), bulk("Cu"))])
    assert batch.pbc.tolist() == [[False] * 3, [True] * 3]


def test_a_batch_counts_atoms_from_its_first_and_offsets_only_edges():
    parts = [AtomicData(**fields(n), label=torch.arange(1 + n % 5)) for n in (0, 1, 2, 5)]
    batch = Batch.from_data_list(parts)
    assert batch.neighbor_list.tolist() == [[1, 2], [2, 1], [3, 4], [4, 5], [5, 3]]
    assert batch.label.tolist() == [0, 0, 1, 0, 1, 2, 0]
    assert batch.batch_idx.tolist() == [0, 1, 1, 2, 2, 2, 3]
    assert batch.batch_ptr.tolist() == [0, 1, 3, 6, 7]
    assert batch.edge_ptr.tolist() == [0, 0, 1, 2, 3, 4, 5, 5]
    assert batch.num_edges_list == batch.num_edges_per_graph.tolist() == [0, 2, 3, 0]
    assert (batch.num_graphs, batch.num_nodes, batch.num_edges) == (4, 7, 5)
    assert batch.max_num_nodes == 3
    assert not hasattr(batch, "stress")
    assert batch.to_data_list() == parts
    assert batch[torch.tensor([False, True, False, True])] == batch[1::2]
    batch.weight = torch.arange(4.0)
    assert batch[-2].weight.tolist() == [2]
    with pytest.raises(ValueError, match="forces"):
        batch.forces = torch.zeros(4, 3)


@given(st.lists(st.integers(-8, 7), min_size=1, max_size=9), st.booleans())
def test_selecting_from_a_batch_equals_batching_the_selection(wanted, needs_gradient):
    parts = samples(range(8))
    whole = Batch.from_data_list(parts)
    whole.positions.requires_grad_(needs_gradient)
    assert whole.index_select(wanted) == Batch.from_data_list([parts[n] for n in wanted])


def test_a_field_that_some_samples_lack_is_never_dropped_in_silence():
    parts = [AtomicData(**fields(1) | {"forces": None}), AtomicData(**fields(2))]
    with pytest.raises(DataError, match="Some samples have 'forces'"):
        Batch.from_data_list(parts)
    assert "forces" not in Batch.from_data_list(parts, exclude_keys=["forces"])


def test_every_dataset_serves_the_same_samples_and_batches(dataset):
    assert isinstance(dataset, BatchDatasetProtocol)
    assert [data for data, _ in dataset] == samples(range(12))
    assert dataset[-1][0] == samples([11])[0]
    assert dataset.get_metadata(7) == (3, 3)
    assert {"positions", "energy"} <= set(dataset.field_names)
    lists = [[11, 0, 6, 2], [5], [7, 7, 1]]
    assert dataset.load_batches(lists) == [Batch.from_data_list(samples(ns)) for ns in lists]
    with pytest.raises(IndexError):
        dataset.get_batch([0, 12])


def test_changing_what_was_served_changes_nothing_that_is_served_later(dataset):
    dataset[3][0].positions.zero_()
    dataset.get_batch(range(12)).positions.zero_()
    assert dataset[3][0] == samples([3])[0]


def test_prefetched_reads_are_picked_up_in_order_or_cancelled(dataset):
    dataset.prefetch_fused_batches([[3, 1], [9]])
    dataset.prefetch_many([4])
    dataset.prefetch_batch([5, 6, 5])
    assert dataset.prefetch_count == 4
    assert [numbers_in(batch) for batch in dataset.get_fused_batches()] == [[3, 1], [9]]
    assert dataset[5][0].energy == 5
    dataset.cancel_prefetch(6)
    assert (dataset.prefetch_count, dataset.has_pending_fused_batches()) == (1, True)
    dataset.cancel_prefetch()
    with pytest.raises(RuntimeError, match="No fused prefetch"):
        dataset.get_fused_batches()


def test_a_fused_prefetch_is_one_request_on_another_thread():
    threads = set()
    reader = Plain(lambda index: threads.add(threading.current_thread()) or fields(index))
    with Dataset(reader) as dataset:
        dataset.prefetch_fused_batches([[3, 1], [9]])
        assert len(list(dataset.get_fused_batches())) == 2
    assert reader.requests == [[3, 1, 9]]
    assert threading.current_thread() not in threads
    assert reader.closed
    assert not any(thread.is_alive() for thread in threads)


def test_an_error_in_a_background_read_reaches_the_caller():
    dataset = Dataset(Plain(lambda index: fields(index) if index < 9 else {}["broken"]))
    dataset.prefetch(9)
    with pytest.raises(KeyError, match="broken"):
        dataset[9]
    with pytest.raises(KeyError, match="broken"):
        list(DataLoader(dataset, batch_size=2))
    assert dataset.prefetch_count == 0


def test_another_readers_samples_are_validated_unless_that_is_skipped():
    reader = Plain(lambda index: fields(index) | {"energy": torch.ones(1, 2)})
    with pytest.raises(DataError, match="'energy' has shape"):
        Dataset(reader).get_batch([1, 2])
    assert Dataset(reader, skip_validation=True).get_batch([1, 2]).energy.shape == (2, 2)
    stray = Plain(lambda index: fields(1) | {"neighbor_list": torch.tensor([[0, 1], [1, index]])})
    with pytest.raises(DataError, match="Sample 0 of 2"):
        Dataset(stray).get_batch([2, 0])


@pytest.mark.parametrize("skip", [False, True])
def test_transforms_apply_to_samples_and_to_batches(store, skip):
    def shift(data, metadata):
        return data.replace(energy=data.energy + 100 * metadata["index"]), metadata | {"seen": 1}

    dataset = open_dataset(store, transforms=[shift], skip_validation=skip)
    assert (dataset[2][0].energy, dataset[2][1]["seen"]) == (202, 1)
    assert [numbers_in(batch) for batch in dataset.load_batches([[1, 3], [2]])] == [
        [101, 303],
        [202],
    ]


def test_an_extra_field_of_a_lone_atom_gets_the_level_that_the_other_samples_show():
    reader = Plain(lambda index: fields(index) | {"tag": torch.arange(1 + index % 5)})
    batch = Dataset(reader, transforms=[lambda *sample: sample]).get_batch([2, 0])
    assert [data.tag.tolist() for data in batch.to_data_list()] == [[0, 1, 2], [0]]


def test_a_subclass_of_the_store_reader_is_not_bypassed(store):
    class Doubling(AtomicDataZarrReader):
        def _load_many_samples(self, indices):
            return [s | {"energy": 2 * s["energy"]} for s in super()._load_many_samples(indices)]

    assert numbers_in(Dataset(Doubling(store)).get_batch([1, 4])) == [2, 8]


def test_batches_arrive_on_the_chosen_device(store):
    dataset = Dataset(AtomicDataZarrReader(store, pin_memory=True), device="meta")
    assert dataset.pin_memory
    for batch in dataset.load_batches([[1, 2], [3]]):
        assert {values.device.type for _, values in batch} == {"meta"}
    with pytest.raises(ConfigError, match="not a device"):
        Dataset(Plain(), device="gpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinned_batches_on_cuda_streams_equal_those_on_the_cpu(store):
    dataset = Dataset(AtomicDataZarrReader(store), device="cuda")
    batches = list(DataLoader(dataset, batch_size=2, pin_memory=True))
    assert {batch.device.type for batch in batches} == {"cuda"}
    assert batches == list(DataLoader(open_dataset(store), batch_size=2))


def test_multi_dataset_names_the_owner_and_insists_on_the_same_fields(store):
    both = MultiDataset(open_dataset(store), open_dataset(store))
    assert (both[14][1]["dataset_index"], both[14][1]["index"]) == (1, 2) == both.to_local_index(14)
    assert both.to_global_index(1, 2) == 14
    other = Dataset(Plain())
    with pytest.raises(DataError, match="differ in the fields atom_categories"):
        MultiDataset(open_dataset(store), other)
    loose = MultiDataset(open_dataset(store), other, output_strict=False)
    assert numbers_in(loose.get_batch([13, 4])) == [1, 4]


@pytest.mark.parametrize("prefetch_factor", [0, 2, 50])
def test_each_pass_is_a_new_order_that_the_epoch_and_step_repeat(store, prefetch_factor):
    settings = {"batch_size": 5, "shuffle": True, "prefetch_factor": prefetch_factor}
    torch.manual_seed(1)
    loader = DataLoader(open_dataset(store), **settings)
    first, second = ([numbers_in(batch) for batch in loader] for _ in range(2))
    assert first != second
    assert sorted(np.concatenate(second)) == list(range(12))
    torch.manual_seed(1)
    resumed = DataLoader(open_dataset(store), **settings)
    resumed.set_epoch(1)
    resumed.set_epoch_step(1)
    assert [numbers_in(batch) for batch in resumed] == second[1:]
    assert len(list(resumed)) == len(resumed) == 3


def test_samplers_drop_last_and_batch_transforms(store):
    def served(**settings):
        loader = DataLoader(open_dataset(store), batch_transforms=[numbers_in], **settings)
        batches = list(loader)
        assert len(batches) == len(loader)
        return batches

    assert served(batch_size=5, drop_last=True) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert served(batch_size=2, sampler=[7, 3, 5]) == [[7, 3], [5]]
    assert served(batch_sampler=[[1], [4, 2]]) == [[1], [4, 2]]
    assert DataLoader(open_dataset(store), batch_size=5).effective_read_window == 10


def test_passes_that_overlap_or_are_abandoned_do_not_mix(store):
    loader = DataLoader(open_dataset(store), batch_size=2)
    next(iter(loader))
    assert loader.dataset.prefetch_count == 0
    pairs = [(numbers_in(a), numbers_in(b)) for a, b in zip(loader, loader, strict=True)]
    assert pairs == [([n, n + 1],) * 2 for n in range(0, 12, 2)]


def test_a_property_gets_the_level_that_it_is_added_at():
    data = AtomicData(**fields(2))  # As many edges as atoms, so their number tells nothing.
    data.add_node_property("a", torch.zeros(3))
    data.add_edge_property("b", torch.zeros(3))
    data.add_system_property("c", torch.zeros(1))
    keys = Batch.from_data_list([data]).keys
    assert [keys[level] & {*"abc"} for level in ("node", "edge", "system")] == [{"a"}, {"b"}, {"c"}]


def test_ranks_share_each_batch_of_a_data_loader(store):
    loaders = [DataLoader(open_dataset(store), batch_size=4, rank=r, world_size=2) for r in (0, 1)]
    assert [numbers_in(next(iter(loader))) for loader in loaders] == [[0, 2], [1, 3]]
    assert len(list(loaders[0])) == len(list(loaders[1]))
