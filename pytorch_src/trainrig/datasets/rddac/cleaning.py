"""The cleaning that RDDAC's authors published for its three tables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainrig.data import Axis, Field, Fields, FieldTransform, Record
from trainrig.datasets.rddac.layout import FORCES
from trainrig.errors import DamagedRecordError

FORCE_WINDOW_S = (0.25, 2.25)
TRAVERSE_ROWS = 200
OUTLIER_REACH_MM = 5
OUTLIER_SCALES = 3.0
LEAST_OIL_SCALE = 0.01


class CleanForce(FieldTransform):
    """Keeps 0.25 < t <= 2.25 s, starts time and each force's minimum at 0, and rounds."""

    def __init__(self, field: str = "force_data", output: str | None = None) -> None:
        super().__init__(field, output)

    def describe_output(self, field: Field) -> Field:
        field.find_channels(["time", "punch_temp", "punch_pos", *FORCES])
        return field

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        time, temperature, position, *forces = field.find_channels(
            ["time", "punch_temp", "punch_pos", *FORCES]
        )
        start, stop = FORCE_WINDOW_S
        rows = values[(values[:, time] > start) & (values[:, time] <= stop)].astype(float)
        if not len(rows):
            raise DamagedRecordError(f"'{field.name}' has no row between {start} and {stop} s.")
        rows[:, time] = (rows[:, time] - rows[0, time]).round(4)
        rows[:, forces] = (rows[:, forces] - rows[:, forces].min(axis=0)).round(2)
        rows[:, temperature] = rows[:, temperature].round(1)
        rows[:, position] = (2 * rows[:, position]).round() / 2
        return rows.astype(values.dtype)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.data.tensor_ops import ROWS
        from trainrig.datasets.rddac.tensor_forms import clean_force

        channels = fields[self.field].find_channels(["time", "punch_temp", "punch_pos", *FORCES])
        return dict(zip((self.output, ROWS), clean_force(batch[self.field], channels), strict=True))


class CleanSheet(FieldTransform):
    """Keeps the last 200 rows, starts positions at 0, turns error codes into NaN, and rounds.

    Follow it with `MaskMissing` or `FillMissing`.
    """

    def __init__(self, field: str = "sheet_thickness_data", output: str | None = None) -> None:
        super().__init__(field, output)

    def describe_output(self, field: Field) -> Field:
        _traverse_channels(field, "sheet_thickness")
        return field

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        position, thickness = _traverse_channels(field, "sheet_thickness")
        rows = values[-TRAVERSE_ROWS:].astype(float)
        rows[:, position] -= rows[:1, position]
        rows[rows[:, thickness] < 0, thickness] = np.nan
        return rows.round(2).astype(values.dtype)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.data.tensor_ops import ROWS
        from trainrig.datasets.rddac.tensor_forms import clean_sheet

        channels = _traverse_channels(fields[self.field], "sheet_thickness")
        rows, count = clean_sheet(batch[self.field], *channels)
        return {self.output: rows, ROWS: count}


class CleanOil(FieldTransform):
    """Drops NaNs and outliers, averages repeats, and interpolates onto 0 to 199 mm."""

    def __init__(self, field: str = "oil_thickness_data", output: str | None = None) -> None:
        super().__init__(field, output)

    def describe_output(self, field: Field) -> Field:
        _traverse_channels(field, "oil_value")
        axis = Axis("sensor position", "mm", 0.0, TRAVERSE_ROWS - 1.0)
        return replace(field, shape=(TRAVERSE_ROWS, *field.shape[1:]), axis=axis)

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        channels = _traverse_channels(field, "oil_value")
        position, oil = values[:, channels].astype(float).T
        kept = (position.round() < TRAVERSE_ROWS) & ~np.isnan(oil)
        position, oil = position[kept].round(), oil[kept]
        if not (position >= 0).any():
            raise DamagedRecordError(f"'{field.name}' has no measurement from 0 to 199 mm.")
        kept = ~_are_outliers(position, oil) & (position >= 0)
        places, which = np.unique(position[kept], return_inverse=True)
        means = np.bincount(which, oil[kept]) / np.bincount(which)
        grid = np.arange(TRAVERSE_ROWS)
        cleaned = np.empty((TRAVERSE_ROWS, 2), values.dtype)
        cleaned[:, channels] = np.column_stack([grid, np.interp(grid, places, means)])
        return cleaned

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.datasets.rddac.tensor_forms import clean_oil

        channels = _traverse_channels(fields[self.field], "oil_value")
        return {self.output: clean_oil(batch[self.field], *channels)}


def _traverse_channels(field: Field, measured: str) -> Sequence[int]:
    return field.find_channels(["sensor_position", measured])


def _are_outliers(position: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A Hampel filter, whose window is a distance and so holds a varying number of rows."""
    order = np.argsort(position, kind="stable")
    first = position[order].searchsorted(position - OUTLIER_REACH_MM, "left")
    counts = position[order].searchsorted(position + OUTLIER_REACH_MM, "right") - first
    steps = np.arange(counts.max())
    neighbours = values[order].take(first[:, None] + steps, mode="clip")
    windows = np.where(steps < counts[:, None], neighbours, np.nan)
    median = _medians(windows, counts)
    deviations = np.abs(windows - median[:, None])
    # Both factors turn a deviation into the standard deviation of a normal distribution.
    scale = 1.4826 * _medians(deviations, counts)
    fallback = np.maximum(1.2533 * np.nansum(deviations, axis=1) / counts, LEAST_OIL_SCALE)
    return np.abs(values - median) > OUTLIER_SCALES * np.where(scale > 0, scale, fallback)


def _medians(windows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the median of each row's `counts` numbers, several times faster than `nanmedian`."""
    ordered, rows = np.sort(windows, axis=1), np.arange(len(windows))
    return (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) / 2
