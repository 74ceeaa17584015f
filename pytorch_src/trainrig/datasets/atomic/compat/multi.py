"""`MultiDataset`: several datasets behind one index."""

from collections.abc import Sequence

import numpy as np

from trainrig.data.batch import pointers
from trainrig.datasets.atomic.compat.batch import Batch
from trainrig.datasets.atomic.compat.prefetching import (
    BatchDatasetProtocol,
    IndexLists,
    PrefetchingDataset,
    Sample,
)
from trainrig.datasets.atomic.packed import Packed, as_positions, join
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed


class MultiDataset(PrefetchingDataset):
    """Several datasets, one after another. With `output_strict`, all must have the same fields."""

    def __init__(
        self, *datasets: BatchDatasetProtocol, output_strict: bool = True, num_workers: int = 2
    ) -> None:
        if not datasets:
            raise ConfigError("MultiDataset needs at least one dataset.")
        super().__init__(num_workers)
        self.datasets = datasets
        names = {n: set(dataset.field_names) for n, dataset in enumerate(datasets) if len(dataset)}
        first = min(names, default=0)
        self.field_names = datasets[first].field_names
        for place, own in names.items() if output_strict else ():
            if differing := sorted(own ^ names[first]):
                raise DataError(
                    f"Datasets {first} and {place} differ in the fields {listed(differing)}. "
                    "With output_strict=False, only those that share a batch must agree."
                )

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    @property
    def offsets(self) -> list[int]:
        """The first index of each dataset, and then the length."""
        return pointers(np.array([len(dataset) for dataset in self.datasets])).tolist()

    @property
    def pin_memory(self) -> bool:
        return all(getattr(dataset, "pin_memory", False) for dataset in self.datasets)

    @pin_memory.setter
    def pin_memory(self, pins: bool) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "pin_memory"):
                dataset.pin_memory = pins

    def to_local_index(self, index: int) -> tuple[int, int]:
        """The number of a sample's dataset, and its index there."""
        owners, local = self._locate([index])
        return int(owners[0]), int(local[0])

    def to_global_index(self, dataset_index: int, local_index: int) -> int:
        local = as_positions([local_index], len(self.datasets[dataset_index]))[0]
        return self.offsets[:-1][dataset_index] + int(local)

    def get_metadata(self, index: int) -> tuple[int, int]:
        owner, local = self.to_local_index(index)
        return self.datasets[owner].get_metadata(local)

    def read_many(self, indices: Sequence[int]) -> list[Sample]:
        owners, local = (part.tolist() for part in self._locate(indices))
        samples = (self.datasets[owner][at] for owner, at in zip(owners, local, strict=True))
        return [
            (data, {**about, "dataset_index": owner})
            for (data, about), owner in zip(samples, owners, strict=True)
        ]

    def close(self) -> None:
        super().close()
        for dataset in self.datasets:
            dataset.close()

    def _read_batches(self, lists: IndexLists) -> list[Batch]:
        """One read from each dataset, whose parts are then put back in the order asked for."""
        located = [self._locate(indices) for indices in lists]
        parts: list[list[Packed]] = [[] for _ in lists]
        for number, dataset in enumerate(self.datasets):
            shares = {
                n: local[owners == number].tolist() for n, (owners, local) in enumerate(located)
            }
            shares = {place: share for place, share in shares.items() if share}
            batches = dataset.load_batches(list(shares.values())) if shares else []
            for place, batch in zip(shares, batches, strict=True):
                parts[place].append(batch.packed)
        orders = (np.argsort(np.argsort(owners, kind="stable")) for owners, _ in located)
        return [
            Batch.of(join(packs).take(order) if len(packs) > 1 else packs[0])
            for packs, order in zip(parts, orders, strict=True)
        ]

    def _locate(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        offsets, wanted = np.array(self.offsets), as_positions(indices, len(self))
        owners = offsets.searchsorted(wanted, side="right") - 1
        return owners, wanted - offsets[owners]
