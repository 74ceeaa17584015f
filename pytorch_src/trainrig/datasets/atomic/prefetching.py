"""What the three datasets share: reading now or ahead of time, on threads and CUDA streams."""

import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self, runtime_checkable

import torch

from trainrig.datasets.atomic.batch import Batch
from trainrig.datasets.atomic.data import AtomicData, Device
from trainrig.datasets.atomic.reader import Metadata
from trainrig.errors import ConfigError, DataError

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
        if num_workers < 1:
            raise ConfigError(f"got {num_workers}, but it takes at least 1.", "num_workers")
        self.num_workers = num_workers
        self._pool: ThreadPoolExecutor | None = None
        self._singles: dict[int, Future[Any]] = {}
        self._fused: deque[Future[Any]] = deque()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_many(self, indices: Sequence[int]) -> list[Sample]:
        """Validated samples and their metadata, in order."""

    @abstractmethod
    def _read_batches(self, lists: IndexLists) -> list[Batch]: ...

    def __getitem__(self, index: int) -> Sample:
        index = operator.index(index)
        ahead = self._singles.pop(index, None)
        return (_arrived(*ahead.result()) if ahead else self.read_many([index]))[0]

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
        if index not in self._singles:
            self._singles[index] = self._submit(self.read_many, [index], stream)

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
        self._fused.append(self._submit(self.load_batches, lists, stream))

    def has_pending_fused_batches(self) -> bool:
        return bool(self._fused)

    def get_fused_batches(self) -> Iterator[Batch]:
        """Wait for the oldest fused read and yield its batches, or raise what it raised."""
        if not self._fused:
            raise RuntimeError("No fused prefetch is pending. Call prefetch_fused_batches first.")
        return iter(_arrived(*self._fused.popleft().result()))

    @property
    def prefetch_count(self) -> int:
        return len(self._singles) + len(self._fused)

    def cancel_prefetch(self, index: int | None = None) -> None:
        """Drop the read of one sample, or else all pending reads."""
        for wanted in list(self._singles) if index is None else [index]:
            if ahead := self._singles.pop(wanted, None):
                ahead.cancel()
        while index is None and self._fused:
            self._fused.pop().cancel()

    def close(self) -> None:
        """Drop pending reads, and wait for those that have begun."""
        self.cancel_prefetch()
        if self._pool:
            self._pool.shutdown()
            self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_singles": {}, "_fused": deque()}

    def _submit(self, read: Callable[[Any], list[Any]], what: Any, stream: Stream) -> Future[Any]:
        self._pool = self._pool or ThreadPoolExecutor(self.num_workers, "trainrig-atomic")
        return self._pool.submit(_on_stream, read, what, stream)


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
