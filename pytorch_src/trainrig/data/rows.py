"""Gathering records of unequal length from an array in which they are joined on axis 0."""

from functools import cached_property
from typing import Any

import numpy as np

LONG_RUN = 48
"""From this many rows per record, copying slices is faster than indexing rows."""


def pointers(counts: np.ndarray) -> np.ndarray:
    """Turn (n,) counts into the (n + 1,) offsets at which each run starts and ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


class Rows:
    """Runs of rows, one run per record. Fields whose rows count the same thing can share them."""

    def __init__(self, starts: np.ndarray, counts: np.ndarray) -> None:
        self.starts, self.counts = starts, counts
        self.offsets = pointers(counts)
        self.total = int(self.offsets[-1])

    @cached_property
    def index(self) -> np.ndarray:
        return np.arange(self.total) + (self.starts - self.offsets[:-1]).repeat(self.counts)

    @cached_property
    def _slices(self) -> list[slice]:
        return list(map(slice, self.starts.tolist(), (self.starts + self.counts).tolist()))

    def of(self, values: Any) -> Any:
        """A copy of these rows of an array or a tensor."""
        if isinstance(values, np.ndarray):
            if self.total > LONG_RUN * len(self.counts):
                return np.concatenate([values[run] for run in self._slices])
            return values.take(self.index, axis=0)
        import torch

        if values.is_cpu and not values.requires_grad and values.dtype != torch.bfloat16:
            return torch.from_numpy(self.of(values.numpy()))
        return values.index_select(0, torch.from_numpy(self.index).to(values.device))
