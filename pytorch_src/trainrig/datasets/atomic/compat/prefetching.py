"""What the three datasets share: nvalchemi's calls for reading ahead, and CUDA streams."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, Self, runtime_checkable

import torch

from trainrig.data.workers import Prefetcher
from trainrig.datasets.atomic.compat.batch import Batch
from trainrig.datasets.atomic.compat.data import AtomicData, Device
from trainrig.datasets.atomic.compat.reader import Metadata
from trainrig.errors import ConfigError, DataError, require_whole

Sample = tuple[AtomicData, Metadata]
IndexLists = Sequence[Sequence[int]]
Stream = torch.cuda.Stream | None

SAMPLES_PER_READ = 256


@runtime_checkable
class BatchDatasetProtocol(Protocol):
    """What `DataLoader` and `MultiDataset` need of a dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...

    @property
    def field_names(self) -> list[str]: ...

    @property
    def prefetch_count(self) -> int: ...

    def get_metadata(self, index: int) -> tuple[int, int]: ...

    def load_batches(self, batch_index_lists: IndexLists, stream: Stream = None) -> list[Batch]: ...

    def prefetch(self, index: int, stream: Stream = None) -> None: ...

    def prefetch_fused_batches(
        self, batch_index_lists: IndexLists, stream: Stream = None
    ) -> None: ...

    def has_pending_fused_batches(self) -> bool: ...

    def get_fused_batches(self) -> Iterator[Batch]: ...

    def cancel_prefetch(self, index: int | None = None) -> None: ...

    def close(self) -> None: ...


def choose_device(device: Device | None) -> torch.device:
    """None and `auto` are CUDA if there is a GPU, and else the CPU."""
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{device!r} is not a device.", "device") from error
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"{device} was asked for, but torch finds no GPU.", "device")
    return chosen


class PrefetchingDataset(ABC):
    """A subclass says how to read samples and batches. This runs either now, or on a thread."""

    def __init__(self, num_workers: int) -> None:
        require_whole(num_workers, "num_workers", 1)
        self.num_workers = num_workers
        self._ahead = Prefetcher(partial(ThreadPoolExecutor, num_workers, "trainrig-atomic"))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_many(self, indices: Sequence[int]) -> list[Sample]:
        """Validated samples and their metadata, in order."""

    @abstractmethod
    def _read_batches(self, lists: IndexLists) -> list[Batch]: ...

    def _resident_bytes(self) -> int | None:
        """The size of all samples, if a batch is no more than a copy from memory."""
        return None

    def __getitem__(self, index: int) -> Sample:
        index = operator.index(index)
        is_begun = index in self._ahead.keyed
        return (_arrived(*self._ahead.take(index)) if is_begun else self.read_many([index]))[0]

    def __iter__(self) -> Iterator[Sample]:
        for start in range(0, len(self), SAMPLES_PER_READ):
            yield from self.read_many(range(start, min(start + SAMPLES_PER_READ, len(self))))

    def get_batch(self, indices: Sequence[int]) -> Batch:
        return self.load_batches([indices])[0]

    def load_batches(self, batch_index_lists: IndexLists, stream: Stream = None) -> list[Batch]:
        """A batch for each list of indices, from one read."""
        if not len(batch_index_lists):
            return []
        if not all(map(len, batch_index_lists)):
            raise DataError("A batch needs at least one sample.")
        return _arrived(*_on_stream(self._read_batches, batch_index_lists, stream))

    def prefetch(self, index: int, stream: Stream = None) -> None:
        """Start reading one sample, for `dataset[index]` to pick up."""
        index = operator.index(index)
        self._ahead.start(_on_stream, self.read_many, [index], stream, key=index)

    def prefetch_batch(
        self, indices: Sequence[int], streams: Sequence[Stream] | None = None
    ) -> None:
        """`prefetch` each of `indices`, on `streams` in turn."""
        for place, index in enumerate(indices):
            self.prefetch(index, streams[place % len(streams)] if streams else None)

    def prefetch_many(self, indices: Sequence[int], stream: Stream = None) -> None:
        """Start reading one batch, for `get_fused_batches` to pick up."""
        self.prefetch_fused_batches([indices], stream)

    def prefetch_fused_batches(self, batch_index_lists: IndexLists, stream: Stream = None) -> None:
        """Start one read for several batches. Reads are picked up in the order of their start."""
        lists = [list(indices) for indices in batch_index_lists]
        self._ahead.start(_on_stream, self.load_batches, lists, stream)

    def has_pending_fused_batches(self) -> bool:
        return bool(self._ahead.queued)

    def get_fused_batches(self) -> Iterator[Batch]:
        """Wait for the oldest fused read and yield its batches, or raise what it raised."""
        if not self._ahead.queued:
            raise RuntimeError("No fused prefetch is pending. Call prefetch_fused_batches first.")
        return iter(_arrived(*self._ahead.take()))

    @property
    def prefetch_count(self) -> int:
        return len(self._ahead.keyed) + len(self._ahead.queued)

    def cancel_prefetch(self, index: int | None = None) -> None:
        """Drop the read of one sample, or else all pending reads."""
        self._ahead.cancel(index)

    def close(self) -> None:
        """Drop pending reads, and wait for those that have begun."""
        self._ahead.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": copy.copy(self._ahead)}  # A copy has no pending reads.


def _on_stream(
    read: Callable[[Any], list[Any]], what: Any, stream: Stream
) -> tuple[list[Any], Any]:
    """What `read` gives, and the CUDA event after which it may be used."""
    if stream is None:
        return read(what), None
    with torch.cuda.stream(stream):
        return read(what), stream.record_event()


def _arrived(items: list[Any], event: Any) -> list[Any]:
    """Make the caller's stream wait for `items`, and keep their memory until it is done."""
    for item in items if event is not None else ():
        graphs = item[0] if isinstance(item, tuple) else item
        if graphs.device.type == "cuda":
            current = torch.cuda.current_stream(graphs.device)
            current.wait_event(event)
            for _, tensor in graphs:
                tensor.record_stream(current)
    return items
