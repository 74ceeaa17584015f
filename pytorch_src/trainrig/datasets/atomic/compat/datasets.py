"""The three datasets: one over a reader, one held in memory, and several behind one index."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch

from trainrig.data.batch import pointers
from trainrig.datasets.atomic.compat.data import (
    AtomicData,
    Batch,
    Device,
    Graphs,
    pack_samples,
    validated,
)
from trainrig.datasets.atomic.compat.dataloader import (
    BatchDatasetProtocol,
    BatchTransform,
    IndexLists,
    PrefetchingDataset,
    Sample,
)
from trainrig.datasets.atomic.compat.reader import Metadata, ReaderProtocol, reads_packed
from trainrig.datasets.atomic.packed import Packed, as_positions, join
from trainrig.datasets.atomic.structures import NEIGHBORS
from trainrig.errors import ConfigError, DataError, require_whole
from trainrig.formatting import listed

SampleTransform = Callable[[AtomicData, Metadata], Sample]
G = TypeVar("G", bound=Graphs)


class Dataset(PrefetchingDataset):
    """A reader's samples as `(AtomicData, metadata)` pairs or as batches, on `device`.

    `num_workers` is the number of threads that prefetch. `transforms` apply to each sample once
    it is on the device, in batches too. `skip_validation` leaves batches as they were read.

    Example:
        >>> from trainrig.datasets import atomic
        >>> reader = atomic.AtomicDataZarrReader("cells/train.zarr")
        >>> with atomic.Dataset(reader, device="cpu") as dataset:
        ...     data, metadata = dataset[0]
        >>> data.energy.shape
        torch.Size([1, 1])
    """

    def __init__(
        self,
        reader: ReaderProtocol,
        *,
        device: Device | None = None,
        num_workers: int = 2,
        skip_validation: bool = False,
        transforms: Sequence[SampleTransform] | None = None,
    ) -> None:
        if not isinstance(reader, ReaderProtocol):
            raise TypeError(f"A reader needs read_many, __len__ and close. Got {reader!r:.80}.")
        super().__init__(num_workers)
        self.reader: Any = reader
        self.target_device, self.skip_validation = _choose_device(device), skip_validation
        self.transforms = list(transforms or ())
        self.pin_memory = bool(getattr(reader, "pin_memory", False))

    def __len__(self) -> int:
        return len(self.reader)

    @property
    def pin_memory(self) -> bool:
        """Whether tensors pass through pinned memory. Without a GPU it has no effect."""
        return self._pins

    @pin_memory.setter
    def pin_memory(self, pins: bool) -> None:
        self._pins = pins
        if hasattr(self.reader, "pin_memory"):
            self.reader.pin_memory = pins

    @property
    def field_names(self) -> list[str]:
        if hasattr(self.reader, "field_names"):
            return list(self.reader.field_names)
        return list(self._raw([0])[0][0]) if len(self) else []

    def get_metadata(self, index: int) -> tuple[int, int]:
        """A sample's numbers of atoms and of edges, without validating it."""
        if hasattr(self.reader, "get_metadata"):
            return self.reader.get_metadata(index)
        raw = self._raw([index])[0][0]
        return len(raw["atomic_numbers"]), 0 if raw.get(NEIGHBORS) is None else len(raw[NEIGHBORS])

    def read_many(self, indices: Sequence[int]) -> list[Sample]:
        if not len(indices):
            return []
        if reads_packed(self.reader):
            whole = self._placed(Batch.of(self._read(indices, validate=True)))
            metadata = map(self.reader.describe, as_positions(indices, len(self)).tolist())
            samples = list(zip(whole.to_data_list(), metadata, strict=True))
        else:  # Samples that are not batched need not have the same fields.
            samples = [
                (self._placed(AtomicData.from_dict(raw, self._levels)), about)
                for raw, about in self._raw(indices)
            ]
        for transform in self.transforms:
            samples = [transform(*sample) for sample in samples]
        return samples

    def close(self) -> None:
        super().close()
        self.reader.close()

    def _resident_bytes(self) -> int | None:
        is_plain = reads_packed(self.reader) and not self.transforms
        return self.reader._store.nbytes if is_plain and self.reader._store.is_resident else None

    def _read_batches(self, lists: IndexLists) -> list[Batch]:
        indices, sizes = list(chain.from_iterable(lists)), [len(indices) for indices in lists]
        if not self.transforms:
            whole = self._placed(Batch.of(self._read(indices, not self.skip_validation)))
            return [Batch.of(part) for part in whole.packed.split(sizes)]
        samples, ends = [data for data, _ in self.read_many(indices)], np.cumsum(sizes)
        return [
            Batch.from_data_list(samples[end - size : end], skip_validation=self.skip_validation)
            for end, size in zip(ends, sizes, strict=True)
        ]

    def _read(self, indices: Sequence[int], validate: bool) -> Packed:
        if is_checked := reads_packed(self.reader):
            packed = self.reader.read_packed(indices)
        else:
            packed = pack_samples([raw for raw, _ in self._raw(indices)], self._levels)
        return validated(packed, check_neighbors=not is_checked) if validate else packed

    def _raw(self, indices: Sequence[int]) -> list[Any]:
        samples = list(self.reader.read_many(as_positions(indices, len(self)).tolist()))
        if len(samples) != len(indices):
            raise DataError(f"The reader gave {len(samples)} samples for {len(indices)} indices.")
        return samples

    @property
    def _levels(self) -> dict[str, str]:
        return getattr(self.reader, "field_levels", None) or {}

    def _placed(self, graphs: G) -> G:
        return _placed(graphs, self.target_device, self.pin_memory)


class InMemoryDataset(PrefetchingDataset):
    """All samples in one `Batch`: given, or read from `reader` `chunk_size` samples at a time.

    `batch_transforms` apply once, as it is loaded. With `device`, what it serves is moved there.

    Example:
        >>> from trainrig.datasets import atomic
        >>> len(atomic.InMemoryDataset(reader=atomic.AtomicDataZarrReader("cells/train.zarr")))
        16
    """

    def __init__(
        self,
        in_memory_batch: Batch | None = None,
        *,
        reader: ReaderProtocol | None = None,
        chunk_size: int = 4096,
        device: Device | None = None,
        skip_validation: bool = False,
        batch_transforms: Sequence[BatchTransform] | None = None,
    ) -> None:
        if (in_memory_batch is None) == (reader is None):
            raise ConfigError("Give InMemoryDataset either a batch or a reader.")
        require_whole(chunk_size, "chunk_size", 1)
        super().__init__(num_workers=1)
        self.reader, self.pin_memory = reader, False
        self.target_device = None if device is None else _choose_device(device)
        chunks: Any = [in_memory_batch]
        if reader is not None:
            source = Dataset(reader, device="cpu", skip_validation=skip_validation)
            everything = range(len(source))
            starts = everything[::chunk_size] or [0]
            chunks = (source.get_batch(everything[start : start + chunk_size]) for start in starts)
        for transform in batch_transforms or ():
            chunks = map(transform, chunks)
        packs = [chunk.packed for chunk in chunks]
        self.in_memory_batch = Batch.of(join(packs) if len(packs) > 1 else packs[0])

    def __len__(self) -> int:
        return len(self.in_memory_batch)

    @property
    def field_names(self) -> list[str]:
        return list(self.in_memory_batch.to_dict())

    def get_metadata(self, index: int) -> tuple[int, int]:
        at, packed = as_positions([index], len(self))[0], self.in_memory_batch.packed
        return int(packed.atoms[at]), int(packed.edges[at])

    def read_many(self, indices: Sequence[int]) -> list[Sample]:
        return [(data, {}) for data in self._select(indices).to_data_list()]

    def close(self) -> None:
        super().close()
        if self.reader is not None:
            self.reader.close()

    def _resident_bytes(self) -> int | None:
        return sum(values.nbytes for _, values in self.in_memory_batch)

    def _read_batches(self, lists: IndexLists) -> list[Batch]:
        whole = self._select(list(chain.from_iterable(lists)))
        return [Batch.of(part) for part in whole.packed.split([len(each) for each in lists])]

    def _select(self, indices: Sequence[int]) -> Batch:
        batch = self.in_memory_batch.index_select(as_positions(indices, len(self)))
        return _placed(batch, self.target_device or batch.device, self.pin_memory)


def _placed(graphs: G, device: torch.device, pins: bool) -> G:
    if pins := pins and torch.cuda.is_available() and graphs.device.type == "cpu":
        graphs = graphs.pin_memory()
    return graphs if graphs.device == device else graphs.to(device, non_blocking=pins)


class MultiDataset(PrefetchingDataset):
    """Several datasets, one after another. With `output_strict`, all must have the same fields.

    Example:
        >>> from trainrig.datasets import atomic
        >>> cells = atomic.Dataset(atomic.AtomicDataZarrReader("cells/train.zarr"))
        >>> atomic.MultiDataset(cells, cells).to_local_index(19)
        (1, 3)
    """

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
        """Read once from each dataset, and put the samples back in the order asked for."""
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


def _choose_device(device: Device | None) -> torch.device:
    """Return the device. None and `auto` mean CUDA if there is a GPU, and else the CPU."""
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{device!r} is not a device.", "device") from error
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"{device} was asked for, but torch finds no GPU.", "device")
    return chosen
