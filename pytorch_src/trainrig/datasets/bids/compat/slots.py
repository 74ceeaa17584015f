"""Buffers that are filled again once nobody holds the batch that lay in them.

Fresh memory costs a page fault for every 4 kB, which can take longer than reading a window.

Each buffer starts with two flags. The worker's is up while any array in the worker looks at the
buffer. The receiver's goes up when a tensor is sent, and down when the receiver has let go of
every view of it. A batch that is kept thus keeps its slot, and the worker takes fresh memory.
"""

import math
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch

WORKER, RECEIVER = 0, 1
FLAG_BYTES = 64


class Slots:
    """One process's buffers: up to `count` for each array of a batch. A worker's are `shared`."""

    def __init__(self, count: int, shared: bool) -> None:
        self.count, self.shared = count, shared
        self._buffers: dict[int, list[torch.Tensor]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Slots, (self.count, self.shared)

    def allocate(self, position: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array for the batch's image number `position`, in a slot if one is free."""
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
    """A tensor in a slot. It arrives as a plain one, and what is computed from it is plain too."""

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
    """The buffer's room, whose `flag` stays up for as long as any view of that array lives."""
    whole = buffer.numpy()
    whole[flag] = True
    weakref.finalize(whole, _release, buffer, flag, os.getpid()).atexit = False
    return whole[FLAG_BYTES:]


def _release(buffer: torch.Tensor, flag: int, holder: int) -> None:
    if os.getpid() == holder:  # A forked child has copies of its parent's batches.
        buffer.numpy()[flag] = False
