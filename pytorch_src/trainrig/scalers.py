"""Scalers: fitted in one pass over the training records, per channel, in float64."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.data import Batch, Field
from trainrig.data.field import TEXT, as_text
from trainrig.errors import ConfigError
from trainrig.phrases import listed
from trainrig.tasks.base import to_numpy, valid_of
from trainrig.terminal import log

__all__ = [
    "AffineScaler",
    "CategoryScaler",
    "FixedScaler",
    "MinMaxScaler",
    "NoScaler",
    "OpenCategoryScaler",
    "RobustScaler",
    "Scaler",
    "StandardScaler",
]

ROBUST_SAMPLE_VALUES = 4_000_000


class Scaler(nn.Module, ABC):
    """Scales one field, and may read others of the batch to do so.

    What it learns goes into buffers, which may take any shape, and into `fitted`, as JSON
    values. Both are saved with the model.
    """

    field: Field
    has_range = True
    """Whether inference should warn of values far outside those of training."""

    def __init__(self) -> None:
        super().__init__()
        self.fitted: dict[str, Any] = {}

    def observe(self, batch: Batch) -> None:
        """Take in one batch of training records."""

    def finish(self) -> None:
        """Settle the statistics, after the last batch."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The scaled values, in the field's shape."""

    def inverse(self, values: Tensor) -> Tensor:
        """Scaled values back in the data's units. Only a target's scaler needs it."""
        raise NotImplementedError


class AffineScaler(Scaler):
    """`(values - offset) / scale`. With `per_row`, each row has statistics of its own."""

    def __init__(self, per_row: bool = False) -> None:
        super().__init__()
        self.per_row = per_row
        self.offset: Tensor
        self.scale: Tensor
        self.register_buffer("offset", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def forward(self, batch: Batch) -> Tensor:
        # In float32, values near 1e6 with a spread of 1 would be off by a few percent of that.
        return (batch[self.field.name].double() - self.offset).div_(self.scale).float()

    def inverse(self, values: Tensor) -> Tensor:
        dtype = torch.float32 if self.field.dtype == "float32" else torch.float64
        return torch.addcmul(self.offset.to(dtype), values.to(dtype), self.scale.to(dtype))

    def samples(self, batch: Batch) -> np.ndarray:
        """The batch as float64 (samples, *statistics' shape), with NaN where it is masked."""
        return samples_of(self.field, batch, self.per_row)

    def settle(self, offset: Any, scale: Any) -> None:
        """A channel that is constant, to within float32, is shifted but not stretched."""
        offset, scale = np.nan_to_num(np.asarray(offset, float)), np.asarray(scale, float)
        resolution = np.finfo(np.float32 if self.field.dtype == "float32" else float).eps
        self.offset = torch.tensor(offset)
        self.scale = torch.tensor(np.where(scale > resolution * np.abs(offset), scale, 1.0))


class StandardScaler(AffineScaler):
    """Mean 0 and standard deviation 1."""

    _count: Any = 0
    _mean: Any = 0.0
    _squares: Any = 0.0

    def observe(self, batch: Batch) -> None:
        # Sums about the running mean, merged as by Chan et al., so that a large mean costs nothing.
        samples = self.samples(batch)
        count = (~np.isnan(samples)).sum(axis=0)
        mean = np.nansum(samples, axis=0) / np.maximum(count, 1)
        share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
        self._squares += np.nansum((samples - mean) ** 2, axis=0) + shift**2 * self._count * share
        self._mean, self._count = self._mean + shift * share, self._count + count

    def finish(self) -> None:
        self.settle(self._mean, np.sqrt(self._squares / np.maximum(self._count, 1)))


class MinMaxScaler(AffineScaler):
    """The training range becomes 0 to 1."""

    _low: Any = np.nan
    _high: Any = np.nan

    def observe(self, batch: Batch) -> None:
        samples = self.samples(batch)
        self._low = np.fmin(self._low, np.fmin.reduce(samples))
        self._high = np.fmax(self._high, np.fmax.reduce(samples))

    def finish(self) -> None:
        self.settle(self._low, self._high - self._low)


class RobustScaler(AffineScaler):
    """Median 0 and interquartile range 1: exact up to 4 million values, from a sample beyond."""

    def __init__(self, per_row: bool = False) -> None:
        super().__init__(per_row)
        self._kept: list[np.ndarray] = []
        self._share = 1.0
        self._random = np.random.RandomState(0)

    def observe(self, batch: Batch) -> None:
        self._kept.append(self._thinned(self.samples(batch), self._share))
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
    """`(values - offset) / scale`, with one constant for all channels or one each."""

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
    """Values as they are."""

    def __init__(self) -> None:
        super().__init__()


class CategoryScaler(Scaler):
    """Each value's place in the sorted training vocabulary, or -1. Models get inputs one-hot."""

    has_range = False

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()
        self._vocabulary: np.ndarray | None = None
        self.anchor: Tensor
        self.register_buffer("anchor", torch.zeros(0), persistent=False)  # Tells the device.

    @property
    def categories(self) -> list[Any]:
        return self.fitted["categories"]

    def observe(self, batch: Batch) -> None:
        if self.field.shape and self.field.level != "voxel":
            raise ConfigError(f"'{self.field.name}' is an array, so it cannot be a category.")
        self._seen.update(np.unique(to_numpy(batch[self.field.name])).tolist())

    def finish(self) -> None:
        self.fitted["categories"] = sorted(self._seen)
        folded = [str(category).casefold() for category in self.categories]
        if len(set(folded)) < len(folded):
            alike = [c for c, f in zip(self.categories, folded, strict=True) if folded.count(f) > 1]
            log.warning(
                f"In '{self.field.name}', {listed(map(repr, alike))} differ only in letter case, "
                "and are taken as different categories."
            )

    def codes(self, values: np.ndarray) -> np.ndarray:
        """A value in another letter case counts, if only one category can be meant."""
        if self._vocabulary is None:
            is_text = self.field.dtype == TEXT
            self._vocabulary = as_text(self.categories) if is_text else np.array(self.categories)
        codes = np.minimum(self._vocabulary.searchsorted(values), len(self._vocabulary) - 1)
        for place in np.flatnonzero(self._vocabulary[codes] != values):
            folded = str(values[place]).casefold()
            alike = [
                n for n, known in enumerate(self.categories) if str(known).casefold() == folded
            ]
            codes[place] = alike[0] if len(alike) == 1 else -1
        return codes

    def forward(self, batch: Batch) -> Tensor:
        return torch.from_numpy(self.codes(to_numpy(batch[self.field.name]))).to(self.anchor.device)


class OpenCategoryScaler(CategoryScaler):
    """For an input with rare values. One that training never saw is all zeros, and no error."""


def samples_of(field: Field, batch: Batch, per_row: bool = False) -> np.ndarray:
    """A field as float64 (samples, channels) or (samples, rows, channels); NaN if masked."""
    values, valid = to_numpy(batch[field.name]).astype(float), valid_of(field, batch)
    if valid is not None:
        values = np.where(to_numpy(valid), values, np.nan)
    if per_row:
        return values
    return values.reshape(-1, values.shape[-1]) if field.has_channel_axis else values.ravel()
