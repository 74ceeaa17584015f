"""A record set's batches for torch's `DataLoader`, and the buffers that they reuse."""

import itertools
import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from trainrig.data.plan import EpochPlan, current_rank, current_worker, require_shared_seed
from trainrig.data.workers import Prefetcher
from trainrig.datasets.bids.compat.lazy_tensor import mapped
from trainrig.errors import require_whole

if TYPE_CHECKING:
    from trainrig.datasets.bids.compat.records import RecordSet

WORKER, RECEIVER = 0, 1
FLAG_BYTES = 64


@dataclass(eq=False)
class RecordLoader(IterableDataset[Any]):
    """The batches of `RecordSet.loader`. Workers take turns, so their number changes no batch."""

    records: "RecordSet"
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


class Slots:
    """One process's buffers for batches: up to `count` for each array. A worker's are `shared`.

    Fresh memory costs a page fault for every 4 kB, which can take longer than reading a window. So
    a buffer is filled again once nobody holds the batch that lay in it.

    Each buffer starts with two flags. The worker's is up while any array in the worker looks at the
    buffer. The receiver's goes up when a tensor is sent, and down when the receiver has let go of
    every view of it. A batch that is kept thus keeps its slot, and the worker takes fresh memory.
    """

    def __init__(self, count: int, shared: bool) -> None:
        self.count, self.shared = count, shared
        self._buffers: dict[int, list[torch.Tensor]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Slots, (self.count, self.shared)

    def allocate(self, position: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an array for the batch's image number `position`, in a free buffer if any."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            buffers = self._buffers.setdefault(position, [])
            free = next((n for n, b in enumerate(buffers) if not any(b.numpy()[:2])), None)
            if free is None and len(buffers) >= self.count:
                return np.empty(shape, dtype)
            buffer = None if free is None else buffers.pop(free)
            if buffer is None or len(buffer) < FLAG_BYTES + size:
                buffer = torch.zeros(FLAG_BYTES + size, dtype=torch.uint8)
                buffer = buffer.share_memory_() if self.shared else buffer
            buffers.append(buffer)
            return _held(buffer, WORKER)[:size].view(dtype).reshape(shape)

    def as_tensor(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        if not self.shared:
            return tensor
        with self._lock:
            buffers = [buffer for group in self._buffers.values() for buffer in group]
        for buffer in buffers:
            if buffer.data_ptr() + FLAG_BYTES == tensor.data_ptr():
                lent: Any = tensor.as_subclass(_Lent)
                lent.slot = buffer
                return lent
        return tensor


class _Lent(torch.Tensor):
    """A tensor in a shared buffer, which reaches the main process as a plain tensor, uncopied."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    slot: torch.Tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        flags = self.slot.numpy()
        is_in_place = self.untyped_storage().data_ptr() == self.slot.data_ptr() + FLAG_BYTES
        if flags[RECEIVER] or not is_in_place:  # One flag cannot stand for two messages.
            return torch.as_tensor, (self.clone(),)
        flags[RECEIVER] = True
        view = (tuple(self.shape), self.stride(), self.storage_offset())
        return _receive, (self.slot, self.untyped_storage().nbytes(), self.dtype, view)


def _receive(buffer: torch.Tensor, size: int, dtype: torch.dtype, view: Any) -> torch.Tensor:
    return torch.from_numpy(_held(buffer, RECEIVER)[:size]).view(dtype).as_strided(*view)


def _held(buffer: torch.Tensor, flag: int) -> np.ndarray:
    """Return the buffer's data as an array, and keep `flag` up while any view of it is alive."""
    whole = buffer.numpy()
    whole[flag] = True
    weakref.finalize(whole, _release, buffer, flag, os.getpid()).atexit = False
    return whole[FLAG_BYTES:]


def _release(buffer: torch.Tensor, flag: int, holder: int) -> None:
    if os.getpid() == holder:  # A forked child has copies of its parent's batches.
        buffer.numpy()[flag] = False
