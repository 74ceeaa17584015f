"""`DataLoader`: an atomic dataset's batches, read ahead in fused windows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler

from trainrig.data.plan import EpochPlan, require_shared_seed
from trainrig.datasets.atomic.compat.batch import Batch
from trainrig.datasets.atomic.compat.datasets import BatchTransform
from trainrig.datasets.atomic.compat.prefetching import (
    BatchDatasetProtocol,
    PrefetchingDataset,
    Stream,
)
from trainrig.errors import ConfigError, require_whole

READ_BYTES, MOST_BATCHES_PER_READ = 2**21, 16


class DataLoader:
    """Yields a `Batch` at a time, and reads `prefetch_factor` of them at once, on a thread.

    A shuffled order is a function of `seed` and the epoch. The seed defaults to a draw from torch's
    generator, and each pass is the next epoch unless `set_epoch` says otherwise. `shuffle_block`
    keeps runs of that many neighbours together, for a store too large for the cache. With
    `rank` and `world_size`, the ranks share each batch.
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
        """Small samples in memory are read more at once, since a read costs more than their bytes.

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
        """The next window is read while this one is used."""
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
