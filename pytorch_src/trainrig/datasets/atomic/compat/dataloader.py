"""`DataLoader`, and the calls by which it has a dataset read ahead on threads and CUDA streams."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch.utils.data import BatchSampler

from trainrig.data.plan import EpochPlan, require_shared_seed
from trainrig.data.workers import Prefetcher
from trainrig.datasets.atomic.compat.data import AtomicData, Batch
from trainrig.datasets.atomic.compat.reader import Metadata
from trainrig.errors import ConfigError, DataError, require_whole

Sample = tuple[AtomicData, Metadata]
BatchTransform = Callable[[Batch], Batch]
IndexLists = Sequence[Sequence[int]]
Stream = torch.cuda.Stream | None

SAMPLES_PER_READ = 256

READ_BYTES, MOST_BATCHES_PER_READ = 2**21, 16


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


class PrefetchingDataset(ABC):
    """The base of the three datasets, which runs their reads either at once or on a thread.

    A subclass defines `__len__`, `read_many` and `_read_batches`. A "fused" read fetches several
    batches in one request.
    """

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
        """Return the size of all samples if they are in memory, and else None."""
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
        """Return a batch for each list of indices, from one read."""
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
    """Call `read` on a CUDA stream. Return its result, and the event after which that is ready."""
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


class DataLoader:
    """Yields a `Batch` at a time, and reads `prefetch_factor` of them at once, on a thread.

    A shuffled order is a function of `seed` and the epoch. The seed defaults to a draw from torch's
    generator, and each pass is the next epoch unless `set_epoch` says otherwise. `shuffle_block`
    keeps runs of that many neighbours together, for a store too large for the cache. With
    `rank` and `world_size`, the ranks share each batch.

    Small samples that are in memory or in the cache are read up to 16 batches or 2 MiB at once,
    unless there is a sampler or `prefetch_factor=0`.

    Example:
        >>> from trainrig.datasets import atomic
        >>> cells = atomic.Dataset(atomic.AtomicDataZarrReader("cells/train.zarr"), device="cpu")
        >>> [batch.num_graphs for batch in atomic.DataLoader(cells, batch_size=6, shuffle=True)]
        [6, 6, 4]
    """

    def __init__(
        self,
        dataset: BatchDatasetProtocol,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        prefetch_factor: int = 2,
        num_streams: int = 4,
        use_streams: bool = True,
        pin_memory: bool = False,
        batch_transforms: Sequence[BatchTransform] | None = None,
        seed: int | None = None,
        shuffle_block: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        require_whole(prefetch_factor, "prefetch_factor")
        require_whole(num_streams, "num_streams")
        if batch_sampler is not None and (sampler is not None or shuffle):
            raise ConfigError("it decides the order, so drop sampler and shuffle.", "batch_sampler")
        if world_size != 1 and (sampler is not None or batch_sampler is not None):
            raise ConfigError("a sampler decides each rank's share itself.", "world_size")
        require_shared_seed(seed, shuffle=shuffle, ranks=world_size)
        self.rank, self.world_size = rank, world_size
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.shuffle, self.shuffle_block = shuffle, shuffle_block
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.prefetch_factor, self.num_streams = prefetch_factor, num_streams
        self.use_streams = use_streams and torch.cuda.is_available()
        self.pin_memory, self.batch_transforms = pin_memory, list(batch_transforms or ())
        if pin_memory and hasattr(dataset, "pin_memory"):
            dataset.pin_memory = True
        self.seed = int(torch.randint(2**32, ())) if seed is None and shuffle else seed or 0
        self._epoch = self._skipped = 0
        self._epoch_plan(0)
        self._streams: list[Stream] = [None]
        if self.use_streams and num_streams:
            device = getattr(dataset, "target_device", None)
            if device is None or device.type == "cuda":
                self._streams = [torch.cuda.Stream(device) for _ in range(num_streams)]

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        return len(self._epoch_plan(len(self.dataset if self.sampler is None else self.sampler)))

    @property
    def effective_read_window(self) -> int:
        """The most samples in one read from disk."""
        return self.batch_size * max(1, self.prefetch_factor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, a sampler's too."""
        self._epoch = epoch
        for sampler in (
            self.sampler,
            self.batch_sampler,
            getattr(self.batch_sampler, "sampler", None),
        ):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def set_epoch_step(self, step: int) -> None:
        """Start the next pass at its batch `step`, without reading those before."""
        require_whole(step, "step")
        self._skipped = step

    def __iter__(self) -> Iterator[Batch]:
        plan = islice(self._plan(), self._skipped, None)
        self._epoch, self._skipped = self._epoch + 1, 0
        return self._transformed(self._batches(plan))

    def _plan(self) -> Iterable[Sequence[int]]:
        if self.batch_sampler is not None:
            return self.batch_sampler
        if self.sampler is not None:
            return BatchSampler(self.sampler, self.batch_size, self.drop_last)
        batches = self._epoch_plan(len(self.dataset)).batches(self.seed, self._epoch)
        return (indices.tolist() for indices in batches)

    def _epoch_plan(self, count: int) -> EpochPlan:
        order = self.shuffle, self.shuffle_block, self.drop_last
        return EpochPlan(count, self.batch_size, *order, self.rank, self.world_size)

    def _transformed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            for transform in self.batch_transforms:
                batch = transform(batch)
            yield batch

    def _batches_per_read(self) -> int:
        """Return how many batches to read at once.

        Small samples in memory are read more at a time, since the call costs more than their bytes.
        A sampler is never asked further ahead than `prefetch_factor` says.
        """
        has_own_order = self.sampler is None and self.batch_sampler is None
        if not (
            self.prefetch_factor and has_own_order and isinstance(self.dataset, PrefetchingDataset)
        ):
            return max(1, self.prefetch_factor)
        size = self.dataset._resident_bytes()
        fitting = READ_BYTES * len(self.dataset) // (size * self.batch_size) if size else 0
        return max(self.prefetch_factor, min(fitting, MOST_BATCHES_PER_READ))

    def _batches(self, plan: Iterator[Sequence[int]]) -> Iterator[Batch]:
        """Yield the batches of `plan`, reading the next group while this one is used."""
        dataset, streams, size = self.dataset, cycle(self._streams), self._batches_per_read()
        windows = iter(lambda: list(islice(plan, size)), [])
        # A dataset has one queue. If another pass is using it, this one reads as it goes.
        if not self.prefetch_factor or dataset.has_pending_fused_batches():
            for window in windows:
                yield from dataset.load_batches(window)
            return
        window = next(windows, [])
        if window:
            dataset.prefetch_fused_batches(window, next(streams))
        try:
            while window:
                batches = list(dataset.get_fused_batches())
                if window := next(windows, []):
                    dataset.prefetch_fused_batches(window, next(streams))
                yield from batches
        finally:
            if window:
                dataset.cancel_prefetch()
