"""A record set's batches, as an iterable for torch's `DataLoader`."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from trainrig.data.plan import EpochPlan, current_rank, current_worker, require_shared_seed
from trainrig.data.workers import Prefetcher
from trainrig.datasets.bids.compat.records import RecordSet
from trainrig.datasets.bids.compat.slots import Slots
from trainrig.datasets.bids.compat.stacking import mapped
from trainrig.errors import require_whole


@dataclass(eq=False)
class RecordLoader(IterableDataset[Any]):
    """Made by `RecordSet.loader`. Workers take batches in turn, so their number changes nothing."""

    records: RecordSet
    batch_size: int
    shuffle: bool
    drop_last: bool
    stack: bool
    in_flight: int
    slots: int
    rank: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        for name, least in (("in_flight", 1), ("slots", 0)):
            require_whole(getattr(self, name), name, least)
        if self.rank is None and self.world_size is None:
            self.rank, self.world_size = current_rank() or (0, 1)
        self._plan = EpochPlan(
            len(self.records), self.batch_size, self.shuffle, None, self.drop_last,
            self.rank, self.world_size,  # type: ignore[arg-type]
        )  # fmt: skip
        require_shared_seed(self.records.seed, shuffle=self.shuffle, ranks=self.world_size)
        self.records.clock.share()
        self._slots = Slots(self.slots, shared=False)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the windows of the next pass, in persistent workers too."""
        self.records.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[Any]:
        epoch, fresh_seed = self.records.clock.get()
        seed = fresh_seed if self.records.seed is None else self.records.seed
        shares = [share.tolist() for share in self._plan.batches(seed, epoch, current_worker())]
        if get_worker_info() and not self._slots.shared:
            self._slots = Slots(self.slots, shared=True)
        return self._batches(shares, epoch)

    def _batches(self, shares: Sequence[list[int]], epoch: int) -> Iterator[Any]:
        read = partial(self._read, epoch=epoch)
        if self.in_flight == 1:
            return map(read, shares)
        threads = Prefetcher(partial(ThreadPoolExecutor, self.in_flight))
        return threads.map(read, shares, ahead=self.in_flight - 1)

    def _read(self, indices: list[int], epoch: int) -> Any:
        slots, positions = self._slots, itertools.count()

        def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            return slots.allocate(next(positions), shape, dtype)

        def as_tensor(value: Any) -> Any:
            if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
                return value
            if min(value.strides, default=0) < 0:  # As after np.flip, which torch cannot view.
                value = value.copy()
            return slots.as_tensor(value)

        batch = self.records.read_in_epoch(indices, epoch, allocate if self.stack else None)
        return mapped(batch, as_tensor)
