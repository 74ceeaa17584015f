"""What a source of scans and a task on them agree on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol, runtime_checkable

import numpy as np
import pydantic
from pydantic import PositiveInt

UNLABELLED = -1
"""The value that fills the mask of a scan that has none."""
LABEL_NAMES = "label_names"
"""The column that holds, as JSON, the name of each label."""
ZOOM = "zoom"
"""The field that holds a scan's voxel size over the model's, on each of i, j and k."""

Axis = Literal[0, 1, 2]
Window = PositiveInt | Annotated[list[PositiveInt], pydantic.Field(min_length=3, max_length=3)]
"""Voxels on each of i, j and k, or one number for a cube."""


@dataclass(frozen=True)
class ScanFacts:
    """What planning needs to know of the training scans. Axes are those of `orientation`."""

    orientation: str
    voxel_sizes: np.ndarray
    """(scans, 3) in mm."""
    lengths: np.ndarray
    """(scans, 3) in mm: the field of view."""
    ranges: Mapping[str, tuple[float, float] | None]
    """For each image, the range of its labelled voxels if it is CT, and else None."""
    one_piece: Sequence[int]
    """The labels that are a single connected part in every mask."""
    mirror: Sequence[int]
    """The left-to-right axis, unless some label keeps to one side and a flip would falsify it."""


@runtime_checkable
class MaskWriter(Protocol):
    """A source that can write predicted masks in its own format."""

    def write_mask(self, folder: Path, id: object, labels: np.ndarray) -> None:
        """Write the record's `labels`, which have the axes that `read` gave."""

    def describe_masks(self, folder: Path, names: Mapping[int, str]) -> None:
        """Write what all masks share, such as the name of each label."""


def window_shape(window: int | Sequence[int]) -> tuple[int, ...]:
    return (window,) * 3 if isinstance(window, int) else tuple(window)


def rounded(voxel_size: Iterable[float]) -> list[float]:
    """To five digits, which drops the noise of a header's 32-bit numbers."""
    return [float(f"{size:.5g}") for size in voxel_size]


def strays(inside: np.ndarray) -> np.ndarray:
    """The voxels of `inside` that are not connected to its largest part, even by a corner."""
    from scipy import ndimage

    parts, count = ndimage.label(inside, np.ones((3, 3, 3)))
    if count < 2:
        return np.zeros_like(inside)
    return inside & (parts != np.bincount(parts[inside]).argmax())
