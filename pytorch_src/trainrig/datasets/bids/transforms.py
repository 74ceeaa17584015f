"""Bringing scans to one intensity scale."""

from collections.abc import Sequence

import numpy as np

from trainrig.data import Field, Fields, Record, Transform
from trainrig.data.transform import FieldTransform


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


class ClipIntensity(FieldTransform):
    """Limits `field` to the range from `low` to `high`, for values with a unit, as in CT."""

    def __init__(self, field: str, low: float, high: float) -> None:
        if not low < high:
            raise ValueError(f"low is {low:g}, which is not below high.")
        super().__init__(field)
        self.low, self.high = low, high

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        # An infinity stays, for the pipeline to refuse.
        return np.where(np.isinf(values), values, np.clip(values, self.low, self.high))


def _normalised(values: np.ndarray) -> np.ndarray:
    if values.ndim > 3:
        return np.stack([_normalised(channel) for channel in np.moveaxis(values, -1, 0)], axis=-1)
    if not np.isfinite(mean := values.mean(dtype=float)):
        return values  # The pipeline refuses it, and names the field.
    body = values[values > mean]
    centre, spread = (body.mean(dtype=float), body.std(dtype=float)) if len(body) else (mean, 0)
    # A body of one value, as in a binary image, has no spread of its own.
    return (values - np.float32(centre)) / np.float32(spread or centre - mean or 1)
