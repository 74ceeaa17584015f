"""Scalers that shift and stretch numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Batch
from trainrig.errors import ConfigError
from trainrig.scalers.base import Scaler, samples_of

ROBUST_SAMPLE_VALUES = 4_000_000
ROUNDING = 64 * np.finfo(float).eps
"""The relative error that arithmetic leaves in a value such as `0.1 + 0.2`."""


def is_constant(low: Any, high: Any) -> np.ndarray:
    """Return where a range is one value, but for rounding or a trip through float32."""
    low, high = np.asarray(low, float), np.asarray(high, float)
    with np.errstate(over="ignore", invalid="ignore"):
        is_narrowed = (low == high.astype(np.float32)) | (high == low.astype(np.float32))
        # Beyond 2**24, float32 would merge whole numbers, such as the seconds of a date.
        is_narrowed &= np.abs(high) < 2**24
        error = np.where(is_narrowed, np.finfo(np.float32).eps, ROUNDING)
        return high - low <= error * np.abs(high)


class AffineScaler(Scaler):
    """Scales by `(values - offset) / scale`. With `per_row`, each row has its own statistics."""

    is_ignored = False
    """Whether every value scales to 0, as for an input column that training saw constant."""
    _low: Any = np.nan
    _high: Any = np.nan

    def __init__(self, per_row: bool = False) -> None:
        super().__init__()
        self.per_row = per_row
        self.offset: Tensor
        self.scale: Tensor
        self.register_buffer("offset", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def forward(self, batch: Batch) -> Tensor:
        if self.is_ignored:
            return (batch[self.field.name].double() * 0).float()
        # In float32, values near 1e6 with a spread of 1 would be off by a few percent of that.
        return (batch[self.field.name].double() - self.offset).div_(self.scale).float()

    def inverse(self, values: Tensor) -> Tensor:
        dtype = torch.float32 if self.field.dtype == "float32" else torch.float64
        return torch.addcmul(self.offset.to(dtype), values.to(dtype), self.scale.to(dtype))

    def samples(self, batch: Batch) -> np.ndarray:
        """Return the batch as float64 (samples, *statistics' shape), NaN where masked."""
        return samples_of(self.field, batch, self.per_row)

    def settle(self, offset: Any, scale: Any) -> None:
        """Set the buffers. A channel that is constant but for rounding is not stretched."""
        offset, scale = np.nan_to_num(np.asarray(offset, float)), np.asarray(scale, float)
        resolution = np.finfo(np.float32 if self.field.dtype == "float32" else float).eps
        is_spread = scale > max(resolution, ROUNDING) * np.abs(offset)
        self.offset = torch.tensor(offset)
        self.scale = torch.tensor(
            np.where(is_spread & ~is_constant(self._low, self._high), scale, 1.0)
        )

    def _observed(self, batch: Batch) -> np.ndarray:
        """Return the batch's samples, and take them into the range that has been seen."""
        samples = self.samples(batch)
        self._low = np.fmin(self._low, np.fmin.reduce(samples, initial=np.nan))
        self._high = np.fmax(self._high, np.fmax.reduce(samples, initial=np.nan))
        return samples


class StandardScaler(AffineScaler):
    """Scales to mean 0 and standard deviation 1."""

    _count: Any = 0
    _mean: Any = 0.0
    _squares: Any = 0.0

    def observe(self, batch: Batch) -> None:
        # Sums about the running mean, merged as by Chan et al., so that a large mean costs nothing.
        samples = self._observed(batch)
        count = (~np.isnan(samples)).sum(axis=0)
        mean = np.nansum(samples, axis=0) / np.maximum(count, 1)
        share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
        self._squares += np.nansum((samples - mean) ** 2, axis=0) + shift**2 * self._count * share
        self._mean, self._count = self._mean + shift * share, self._count + count

    def finish(self) -> None:
        self.settle(self._mean, np.sqrt(self._squares / np.maximum(self._count, 1)))


class MinMaxScaler(AffineScaler):
    """Scales the training range to 0 to 1."""

    def observe(self, batch: Batch) -> None:
        self._observed(batch)

    def finish(self) -> None:
        self.settle(self._low, self._high - self._low)


class RobustScaler(AffineScaler):
    """Scales to median 0 and interquartile range 1, from a sample beyond 4 million values."""

    def __init__(self, per_row: bool = False) -> None:
        super().__init__(per_row)
        self._kept: list[np.ndarray] = []
        self._share = 1.0
        self._random = np.random.RandomState(0)

    def observe(self, batch: Batch) -> None:
        self._kept.append(self._thinned(self._observed(batch), self._share))
        while sum(part.size for part in self._kept) > ROBUST_SAMPLE_VALUES and self._rows() > 1000:
            self._kept, self._share = (
                [self._thinned(part, 0.5) for part in self._kept],
                self._share / 2,
            )

    def finish(self) -> None:
        samples, self._kept = np.concatenate(self._kept), []
        samples = np.where(np.isnan(samples).all(axis=0), 0, samples)
        low, median, high = np.nanquantile(samples, [0.25, 0.5, 0.75], axis=0)
        self.settle(median, high - low)

    def _rows(self) -> int:
        return sum(map(len, self._kept))

    def _thinned(self, samples: np.ndarray, share: float) -> np.ndarray:
        return samples[self._random.rand(len(samples)) < share]


class FixedScaler(AffineScaler):
    """Scales by a given `offset` and `scale`: one for all channels, or one for each."""

    def __init__(
        self, offset: float | Sequence[float] = 0.0, scale: float | Sequence[float] = 1.0
    ) -> None:
        super().__init__()
        self.offset = torch.tensor(offset, dtype=torch.float64)
        self.scale = torch.tensor(scale, dtype=torch.float64)
        if not self.scale.all():
            raise ValueError("scale cannot be 0.")

    def finish(self) -> None:
        channels = self.field.channel_count
        if {self.offset.numel(), self.scale.numel()} - {1, channels}:
            raise ConfigError(f"give one constant, or {channels}.", f"scaling.{self.field.name}")


class NoScaler(FixedScaler):
    """Leaves numbers as they are, but for making them float32."""

    def __init__(self) -> None:
        super().__init__()
