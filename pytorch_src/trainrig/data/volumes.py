"""What a source of scans and a task on them agree on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Protocol, runtime_checkable

import numpy as np
import pydantic
from pydantic import PositiveInt

UNLABELLED = -1
"""The value that fills the mask of a scan that has none."""
LABEL_NAMES = "label_names"
"""The column that holds, as JSON, the name of each label."""

Window = PositiveInt | Annotated[list[PositiveInt], pydantic.Field(min_length=3, max_length=3)]
"""Voxels on each of i, j and k, or one number for a cube."""


@runtime_checkable
class MaskWriter(Protocol):
    """A source that can write predicted masks in its own format."""

    def write_mask(self, folder: Path, id: object, labels: np.ndarray) -> None:
        """Write the record's `labels`, which have the axes that `read` gave."""

    def describe_masks(self, folder: Path, names: Mapping[int, str]) -> None:
        """Write what all masks share, such as the name of each label."""


def window_shape(window: int | Sequence[int]) -> tuple[int, ...]:
    return (window,) * 3 if isinstance(window, int) else tuple(window)
