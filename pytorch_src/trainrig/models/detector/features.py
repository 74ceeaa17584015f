"""What both detectors measure of a curve. Each feature is in the unit of its channel."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

MOST_POINTS = 128
"""The most points of an outline, which is a downsampled curve."""
FARTHEST = 1e6
"""A limit on a feature, in spreads. The squares of more could overflow."""
SHORTEST_SCALE = 6
"""Texture is measured at halving resolutions, while a curve has this many rows."""


class Features(NamedTuple):
    """A batch of curves, each reduced to a size that hardly depends on its length."""

    outline: Tensor
    """(records, points, channels): the mean of each stretch."""
    roughness: Tensor
    """(records, points, channels): the sharpest bend in each stretch."""
    summary: Tensor
    """(records, 6, channels): the extremes, the mean, the spread and both ends."""
    texture: Tensor
    """(records, 6 * scales, channels): the mean and the extreme slopes and bends."""
    size: Tensor
    """(records, 2): the logarithms of the samples and of the duration, or zeros if unknown."""

    @classmethod
    def of(cls, curves: Tensor, extent: Tensor | None = None, points: int = MOST_POINTS) -> Self:
        """`curves` is (records, rows, channels), and `extent` is as `Field.extent` has it."""
        rows = torch.from_numpy(stretches(curves.shape[1], points)).to(curves.device)
        mean = curves.mean(dim=1)
        spread = (curves - mean[:, None]).square().mean(dim=1).sqrt()
        ends = curves[:, 0], curves[:, -1]
        summary = torch.stack([curves.amax(dim=1), curves.amin(dim=1), mean, spread, *ends], dim=1)
        if curves.shape[1] < 3:
            roughness = torch.zeros_like(curves)
        else:
            bends = _steps(_steps(curves)).abs()
            roughness = bends[:, (rows - 1).clamp(0, bends.shape[1] - 1)].amax(dim=2)
        if extent is None:
            size = torch.zeros_like(summary[:, :2, 0])
        else:
            size = torch.stack([extent[:, 0], extent[:, 2] - extent[:, 1]], dim=1)
            size = size.float().clamp(min=1e-30).log()
        texture = _texture(curves) if curves.shape[1] >= SHORTEST_SCALE else summary
        return cls(curves[:, rows].mean(dim=2), roughness, summary, texture, size)

    def take(self, records: Tensor) -> Self:
        return type(self)(*(part[records] for part in self))

    def flat(self) -> Tensor:
        """(records, all features)"""
        return torch.cat([part.flatten(1) for part in self], dim=1)

    def like(self, flat: Tensor) -> Self:
        """The inverse of `flat`, for features of these shapes."""
        parts = flat.split([part.flatten(1).shape[1] for part in self], dim=1)
        return type(self)(*(new.reshape_as(old) for new, old in zip(parts, self, strict=True)))


def stretches(rows: int, points: int) -> np.ndarray:
    """(points, width): the rows behind each point of an outline. Neighbours may share a row."""
    points = min(rows, points)
    width = -(-rows // points)
    return np.linspace(0, rows - width, points).round().astype(np.int64)[:, None] + np.arange(width)


def _texture(curves: Tensor) -> Tensor:
    """Where along the axis a slope or a bend lies is left out, so a shift changes little."""
    measures = []
    while curves.shape[1] >= SHORTEST_SCALE:
        slopes = _steps(curves)
        for steps in (slopes, _steps(slopes)):
            measures += [steps.abs().mean(dim=1), steps.amax(dim=1), steps.amin(dim=1)]
        curves = (curves[:, :-1:2] + curves[:, 1::2]) / 2
    return torch.stack(measures, dim=1)


def _steps(curves: Tensor) -> Tensor:
    return curves[:, 1:] - curves[:, :-1]


class Places(NamedTuple):
    """Where the windows of a batch lie in their recordings."""

    recordings: np.ndarray
    """The name of each window's recording."""
    starts: np.ndarray
    baselines: np.ndarray | None = None
    """An array of objects: for each window, the (samples, channels) that it is judged against."""

    @classmethod
    def joined(cls, parts: "list[Places]") -> Self:
        columns: Any = zip(*parts, strict=True)
        return cls(*(np.concatenate(column) for column in columns if column[0] is not None))

    def take(self, windows: np.ndarray) -> Self:
        return type(self)(*(column[windows] for column in self if column is not None))

    def by_baseline(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each baseline with the positions of its windows, in the order of those."""
        assert self.baselines is not None
        identities = np.fromiter(map(id, self.baselines), np.int64, len(self.baselines))
        order = identities.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(identities[order])) + 1)
        return [(self.baselines[own[0]], own) for own in sorted(groups, key=lambda own: own[0])]


class Measured(NamedTuple):
    """A batch as a detector takes it."""

    curves: Tensor
    """(records, rows, channels), in the data's units. A table's row is a curve of one row."""
    extent: Tensor | None = None
    """(records, 3): the samples as measured, and the first and the last one's position."""
    parameters: Tensor | None = None
    """(records, values): the process parameters, which decide what is normal."""
    predicted: Tensor | None = None
    """What another model expects of `curves`. The detector then judges the difference."""
    is_padded: bool = False
    """If not, the curves were resampled, and fill all rows whatever their duration."""
    trusted: Tensor | None = None
    """(records,): in a fit, which records are known to be good."""
    places: Places | None = None
    """Set if the records are windows of long recordings."""

    @property
    def judged(self) -> Tensor:
        """The curves, less what was predicted of them."""
        return self.curves if self.predicted is None else self.curves - self.predicted
