"""Bringing scans to one intensity scale, and cutting training windows from them."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pydantic

from trainrig.data import Augmentation, Field, Fields, Record, Transform
from trainrig.data.volumes import Window, window_shape

Share = Annotated[float, pydantic.Field(ge=0, le=1)]

PROBES = 4096


class NormaliseIntensity(Transform):
    """Gives the body in each scan mean 0 and standard deviation 1, for each channel.

    MRI has no unit, so scans differ by a gain and an offset, which this removes. The body is
    taken to be the voxels that are brighter than the scan's mean.
    """

    def __init__(self, fields: str | list[str]) -> None:
        self.reads = self.writes = [fields] if isinstance(fields, str) else fields

    def describe(self, fields: Fields) -> Sequence[Field]:
        return [fields[name] for name in self.writes]

    def __call__(self, record: Record, fields: Fields) -> Record:
        return {
            name: _normalised(record[name]) if fields[name].level == "voxel" else record[name]
            for name in self.writes
        }


class RandomWindow(Augmentation):
    """Cuts one window from all volumes of a record, repeating the edges of those too small.

    A `foreground` share of the windows holds a labelled voxel of `mask`, with each label that
    4,096 random probes hit as likely as any other. The rest lie anywhere.
    """

    def __init__(self, size: Window, mask: str | None = None, foreground: Share = 0.5) -> None:
        self.size, self.mask, self.foreground = np.array(window_shape(size)), mask, foreground

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        volumes = {name: record[name] for name in fields if fields[name].level == "voxel"}
        shape = np.array(next(iter(volumes.values())).shape[:3])
        room = np.maximum(shape - self.size, 0)
        start = random.integers(room + 1)
        if self.mask in volumes and random.random() < self.foreground:
            probes = random.integers(shape, size=(PROBES, 3))
            labels = volumes[self.mask][tuple(probes.T)]
            if len(found := np.unique(labels[labels > 0])):
                voxel = probes[np.argmax(labels == random.choice(found))]
                start = np.clip(voxel - random.integers(self.size), 0, room)
        index = tuple(map(slice, start, start + self.size))
        windows = {name: values[index] for name, values in volumes.items()}
        if not (lacking := np.maximum(self.size - shape, 0)).any():
            return windows
        widths = [(count // 2, count - count // 2) for count in lacking]
        return {
            name: np.pad(values, widths + [(0, 0)] * (values.ndim - 3), "edge")
            for name, values in windows.items()
        }


def _normalised(values: np.ndarray) -> np.ndarray:
    if values.ndim > 3:
        return np.stack([_normalised(channel) for channel in np.moveaxis(values, -1, 0)], axis=-1)
    if not np.isfinite(mean := values.mean(dtype=float)):
        return values  # The pipeline refuses it, and names the field.
    body = values[values > mean]
    centre, spread = (body.mean(dtype=float), body.std(dtype=float)) if len(body) else (mean, 0)
    # A body of one value, as in a binary image, has no spread of its own.
    return (values - np.float32(centre)) / np.float32(spread or centre - mean or 1)
