"""Transforms of the force table: the rest offset, and alignment on punch depth."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pydantic

from trainrig.data import Axis, Field, Fields, FieldTransform, Record
from trainrig.datasets.rddac.layout import FORCES, STROKE_MM
from trainrig.errors import DamagedRecordError


class Tare(FieldTransform):
    """Subtracts from each of `channels` what it reads while the punch is clear of the sheet.

    That is the median over the first half of the rows before contact. A minimum would not do:
    it is one noisy sample, and it may be negative.
    """

    def __init__(
        self, field: str = "force_data", channels: Sequence[str] = FORCES, output: str | None = None
    ) -> None:
        super().__init__(field, output)
        self.channels = list(channels)

    def describe_output(self, field: Field) -> Field:
        field.find_channels([*self.channels, "punch_pos"])
        return field

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        depth = loading_depth(values, field)
        at_rest = values[: (np.count_nonzero(depth <= 0) + 1) // 2]
        columns = field.find_channels(self.channels)
        tared = values.copy()
        tared[:, columns] -= np.median(at_rest[:, columns], axis=0)
        return tared

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.datasets.rddac.tensor_forms import tared

        position, *columns = fields[self.field].find_channels(["punch_pos", *self.channels])
        return {self.output: tared(batch[self.field], position, columns)}


class AlignOnDepth(FieldTransform):
    """`channels` at `points` even steps of punch depth, from contact to bottom dead centre.

    Time would not do as the axis: the punch is slower at 100 kN, so the length of a record
    gives its setting away. The default step is 0.25 mm, about one sample of the faster stroke.
    """

    def __init__(
        self,
        field: str = "force_data",
        channels: Sequence[str] = FORCES,
        output: str = "force",
        points: Annotated[int, pydantic.Field(ge=2, le=100_000)] = 121,
    ) -> None:
        super().__init__(field, output)
        self.channels, self.points = list(channels), points

    def describe_output(self, field: Field) -> Field:
        field.find_channels(["punch_pos"])
        return Field(
            self.output,
            shape=(self.points, len(self.channels)),
            level="row",
            channels=tuple(self.channels),
            units=tuple(map(field.unit_of, field.find_channels(self.channels))),
            axis=Axis("punch depth", "mm", 0.0, STROKE_MM),
        )

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        depth = loading_depth(values, field)
        stroke = values[: len(depth), field.find_channels(self.channels)]
        if not np.isfinite(stroke).all():
            raise DamagedRecordError(f"'{field.name}' has NaN or infinite forces.")
        # Rows at one depth, as where the position is rounded or jitters back, are averaged.
        depths, starts, counts = np.unique(depth, return_index=True, return_counts=True)
        means = np.add.reduceat(stroke, starts, dtype=float) / counts[:, None]
        grid = np.linspace(0, STROKE_MM, self.points)
        return np.stack([np.interp(grid, depths, channel) for channel in means.T], axis=1)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.datasets.rddac.tensor_forms import aligned

        position, *columns = fields[self.field].find_channels(["punch_pos", *self.channels])
        return {self.output: aligned(batch[self.field], position, columns, self.points)}


def loading_depth(values: np.ndarray, field: Field) -> np.ndarray:
    """The depth in mm, never falling, of each row up to the first at bottom dead centre."""
    position = values[:, field.find_channels(["punch_pos"])[0]].astype(float)
    if not len(position) or not np.isfinite(position).all():
        raise DamagedRecordError(f"'{field.name}' has no rows, or NaN or infinite punch_pos.")
    stroke = position[: position.argmax() + 1]
    # The stroke starts from its highest point, in case the punch is still rising at first.
    depth = stroke - (stroke[-1] - STROKE_MM)
    depth[: depth.argmin()] = depth.min()
    if depth[0] > 0:
        raise DamagedRecordError(
            f"in '{field.name}' the punch travels {STROKE_MM - depth[0]:.1f} mm, less than the "
            f"{STROKE_MM:g} mm of a stroke."
        )
    return np.maximum.accumulate(depth)
