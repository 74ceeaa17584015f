"""Small structures whose every value follows from their number."""

import numpy as np
import torch

from trainrig.datasets.atomic import AtomicData, AtomicDataZarrReader, AtomicDataZarrWriter, Dataset


def fields(number):
    """1 to 5 atoms in a ring. Every fifth is a lone atom, without edges."""
    count, random = 1 + number % 5, np.random.RandomState(number)
    ring = [[atom, (atom + 1) % count] for atom in range(count)] if count > 1 else []
    return {
        "atomic_numbers": torch.tensor(random.randint(1, 9, count)),
        "positions": torch.tensor(random.rand(count, 3) * 3, dtype=torch.float32),
        "forces": torch.tensor(random.randn(count, 3), dtype=torch.float32),
        "energy": torch.tensor([[float(number)]]),
        "neighbor_list": torch.tensor(ring, dtype=torch.int64).reshape(-1, 2),
        "shifts": torch.zeros(len(ring), 3),
    }


def samples(numbers):
    return [AtomicData(**fields(number)) for number in numbers]


def write_store(path, count=12, config=None):
    AtomicDataZarrWriter(path, config).write(samples(range(count)))
    return path


def open_dataset(path, **settings):
    return Dataset(AtomicDataZarrReader(path), device="cpu", **settings)


def numbers_in(batch):
    return batch.energy.ravel().int().tolist()


def assert_holds(reader, numbers):
    """The reader gives exactly the structures `numbers`. It may be ours or the oracle's."""
    numbers = list(numbers)
    assert len(reader) == len(numbers)
    for (found, _), number in zip(reader.read_many(range(len(reader))), numbers, strict=True):
        for name, expected in fields(number).items():
            assert torch.equal(found[name], expected), (number, name)
