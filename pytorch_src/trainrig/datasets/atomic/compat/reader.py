"""The readers from which a `Dataset` gets its raw tensors."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from trainrig.data.options import CACHE_GB
from trainrig.datasets.atomic.packed import Packed, as_positions
from trainrig.datasets.atomic.store import AtomicStore, local_path
from trainrig.errors import DataError

Metadata = dict[str, Any]
RawSample = tuple[dict[str, Tensor], Metadata]


@runtime_checkable
class ReaderProtocol(Protocol):
    """The methods that a `Dataset` needs. It also uses `field_levels` and `get_metadata`."""

    def read_many(self, indices: Sequence[int]) -> list[RawSample]: ...

    def __len__(self) -> int: ...

    def close(self) -> None: ...


class Reader(ABC):
    """A base for readers. Define `__len__`, and `_load_sample` or `_load_many_samples`."""

    pin_memory = False
    include_index_in_metadata = True

    def __init__(self, *, pin_memory: bool = False, include_index_in_metadata: bool = True) -> None:
        self.pin_memory, self.include_index_in_metadata = pin_memory, include_index_in_metadata

    @abstractmethod
    def __len__(self) -> int: ...

    def _load_sample(self, index: int) -> dict[str, Tensor]:
        if type(self)._load_many_samples is Reader._load_many_samples:
            raise NotImplementedError("A Reader needs _load_sample or _load_many_samples.")
        return self._load_many_samples([index])[0]

    def _load_many_samples(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        return [self._load_sample(index) for index in indices]

    def _get_sample_metadata(self, index: int) -> Metadata:
        return {}

    @property
    def field_names(self) -> list[str]:
        return list(self._load_sample(0)) if len(self) else []

    @property
    def field_levels(self) -> dict[str, str]:
        """The level (`atom`, `edge` or `system`) of each extra field whose rows might not tell."""
        return {}

    def read(self, index: int) -> RawSample:
        return self.read_many([operator.index(index)])[0]

    def read_many(self, indices: Sequence[int]) -> list[RawSample]:
        """Each sample's tensors and metadata, in order. Indices may count from the end."""
        wanted = as_positions(indices, len(self)).tolist()
        samples = self._load_many_samples(wanted)
        if self.pin_memory and torch.cuda.is_available():
            samples = [{name: v.pin_memory() for name, v in sample.items()} for sample in samples]
        return list(zip(samples, map(self.describe, wanted), strict=True))

    def describe(self, index: int) -> Metadata:
        """The metadata of the sample at an index from 0."""
        own = self._get_sample_metadata(index)
        return {"index": index, **own} if self.include_index_in_metadata else dict(own)

    def close(self) -> None:  # noqa: B027
        """Release whatever is held."""

    def __getitem__(self, index: int) -> RawSample:
        return self.read(index)

    def __iter__(self) -> Iterator[RawSample]:
        return map(self.read, range(len(self)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AtomicDataZarrReader(Reader):
    """Reads the Zarr store at `store` by logical index, which passes over deleted samples.

    Neighbour indices count from the sample's own first atom, and one outside the sample raises
    `DamagedRecordError`.

    It keeps the chunks that it last decoded. Once reads prove scattered or repeated, it decodes the
    store into the cache, if that fits in `cache_gb`. A larger store streams. Give its `DataLoader`
    a `shuffle_block`, so that a chunk is not decoded for each sample.

    Example:
        >>> from trainrig.datasets import atomic
        >>> tensors, metadata = atomic.AtomicDataZarrReader("cells/train.zarr").read(0)
        >>> tensors["cell"].shape
        torch.Size([1, 3, 3])
    """

    def __init__(
        self,
        store: Any,
        *,
        pin_memory: bool = False,
        include_index_in_metadata: bool = True,
        cache_gb: float = CACHE_GB,
    ) -> None:
        super().__init__(pin_memory=pin_memory, include_index_in_metadata=include_index_in_metadata)
        self.path, self.cache_gb = local_path(store), cache_gb
        self._opened: AtomicStore | None = None
        self.refresh()

    def refresh(self) -> None:
        """Take in what has been appended, deleted or defragmented since the store was opened."""
        self._opened = AtomicStore(self.path, self.cache_gb)
        self._opened.warn_of_gaps()

    def close(self) -> None:
        self._opened = None

    def __len__(self) -> int:
        return len(self._store.live)

    @property
    def field_names(self) -> list[str]:
        return list(self._store.levels)

    @property
    def field_levels(self) -> dict[str, str]:
        return dict(self._store.levels)

    @property
    def missing_chunks(self) -> dict[str, int]:
        """By array, the number of chunk files that are absent and so read as the fill value."""
        return dict(self._store.missing_chunks)

    def get_metadata(self, index: int) -> tuple[int, int]:
        """A sample's numbers of atoms and of edges, without reading it."""
        at, ptr = self._physical([index])[0], self._store.ptr
        atoms, edges = (int(ptr[level][at + 1] - ptr[level][at]) for level in ("atom", "edge"))
        return atoms, edges

    def read_packed(self, indices: Sequence[int]) -> Packed:
        """Read the samples as one `Packed`, which is many times faster than `read_many`."""
        packed = self._store.read_checked(self._physical(indices))
        return packed.with_arrays({n: torch.from_numpy(v) for n, v in packed.arrays.items()})

    def _load_many_samples(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        samples = self._store.read_checked(self._physical(indices)).samples()
        return [{name: torch.from_numpy(v) for name, v in sample.items()} for sample in samples]

    def _get_sample_metadata(self, index: int) -> Metadata:
        return {"source_file": str(self.path), "physical_index": str(self._store.live[index])}

    def _physical(self, indices: Sequence[int]) -> np.ndarray:
        return self._store.live[as_positions(indices, len(self))]

    @property
    def _store(self) -> AtomicStore:
        if self._opened is None:
            raise DataError(f"The reader of {self.path} is closed.")
        return self._opened


def reads_packed(reader: object) -> bool:
    """Whether `read_packed` gives what `read_many` would. A subclass may have changed that."""
    return isinstance(reader, AtomicDataZarrReader) and all(
        getattr(getattr(reader, name), "__func__", None) is getattr(AtomicDataZarrReader, name)
        for name in ("read_many", "_load_many_samples")
    )
