"""A read plan: which voxels of a file are wanted, and how the result's axes are laid out."""

import operator
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trainrig.datasets.bids.nifti import Index
from trainrig.errors import ConfigError


class PlanError(ConfigError, IndexError):
    """An index or a window does not fit the image."""


class Region(NamedTuple):
    along: tuple[range | int, ...]
    """The positions on each of the file's axes. A single position drops its axis."""
    layout: tuple[int | range, ...]
    """For each axis of the result, the number of the file's axis, or a range for a new axis."""

    @staticmethod
    @lru_cache(1024)
    def whole(shape: tuple[int, ...]) -> "Region":
        return Region(tuple(map(range, shape)), tuple(range(len(shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        along: Any = self.along
        return tuple([len(along[axis] if isinstance(axis, int) else axis) for axis in self.layout])

    @property
    def slices(self) -> Index:
        """The region as an index into the file's array. It must not be empty."""
        return tuple(
            [
                at
                if isinstance(at, int)
                else slice(at[0], None if at.stop < 0 else at.stop, at.step)
                for at in self.along
            ]
        )

    def indexed(self, index: Any) -> "Region":
        """Apply a basic NumPy index: whole numbers, slices, `...` and None."""
        if index is None:  # The channel axis, which nearly every window gets.
            return Region(self.along, (range(1), *self.layout))
        parts = index if isinstance(index, tuple) else (index,)
        dots = [place for place, part in enumerate(parts) if part is Ellipsis]
        spare = len(self.layout) - sum(part is not None for part in parts) + len(dots)
        if spare < 0 or len(dots) > 1:
            raise PlanError(f"the index {index!r} does not fit the shape {self.shape}.")
        place = dots[0] if dots else len(parts)
        along, axes = list(self.along), iter(self.layout)
        layout: list[int | range] = []
        for part in (*parts[:place], *[slice(None)] * spare, *parts[place + 1 :]):
            if part is None:
                layout.append(range(1))
                continue
            axis: Any = next(axes)
            taken = _taken(along[axis] if isinstance(axis, int) else axis, part)
            if isinstance(axis, int):
                along[axis] = taken
            if isinstance(taken, range):
                layout.append(axis if isinstance(axis, int) else taken)
        return Region(tuple(along), tuple(layout))

    def with_axes(self, changed: Mapping[int, range | int]) -> "Region":
        along = tuple([changed.get(axis, at) for axis, at in enumerate(self.along)])
        kept = [a for a in self.layout if isinstance(a, range) or isinstance(along[a], range)]
        return Region(along, tuple(kept))

    def moved(self, affine: np.ndarray) -> np.ndarray:
        """The affine of the result's spatial axes, in order. Those that are dropped come last."""
        step = np.eye(4)
        for axis, at in enumerate(self.along[:3]):
            step[axis, [axis, 3]] = (1, at) if isinstance(at, int) else (at.step, at.start)
        dropped = [axis for axis, at in enumerate(self.along[:3]) if isinstance(at, int)]
        return affine @ step[:, [*sorted(range(3), key=dropped.__contains__), 3]]


def _taken(positions: Any, part: Any) -> Any:
    try:
        if isinstance(part, bool) or getattr(part, "ndim", 0) > 0:
            raise TypeError
        return positions[part if isinstance(part, slice) else operator.index(part)]
    except IndexError:
        raise PlanError(f"index {part} is outside an axis of size {len(positions)}.") from None
    except (TypeError, ValueError):
        raise PlanError(
            f"a lazy tensor takes whole numbers, slices, ... and None as indices, not {part!r}. "
            "For other indexing, call .read() first."
        ) from None
