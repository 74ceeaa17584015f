"""The transforms of RDDAC's tables: tare, alignment on punch depth, and the published cleaning.

Each is written once, on batches of shape (batch, rows, channels), for reading and for ONNX alike.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor

from trainrig.data import Axis, Field, Fields, FieldTransform, Record
from trainrig.data import tensor_ops as ops
from trainrig.datasets.rddac.layout import FORCES, STROKE_MM
from trainrig.errors import DamagedRecordError

FORCE_WINDOW_S = (0.25, 2.25)
TRAVERSE_ROWS = 200
OUTLIER_REACH_MM = 5
OUTLIER_SCALES = 3.0
LEAST_OIL_SCALE = 0.01
TABLES_PER_BATCH = 16
"""Larger batches were measured to be no quicker, and for `CleanOil` slower."""


class _TableTransform(FieldTransform):
    """A transform of one table that runs its `in_graph`, and names the cause of any damage."""

    needs: Sequence[str]
    """The channels that it looks at."""
    padding: Literal["last row", "nan"] | None = None
    """What a table can be lengthened with, to share a batch, without a change in its result."""
    fixed_rows = False
    """Whether the number of rows that it gives is the same for every table."""

    def describe_output(self, field: Field) -> Field:
        field.find_channels(self.needs)
        return field

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        if not len(values):
            raise DamagedRecordError(f"'{field.name}' has no rows.")
        (made,) = self._run([values], field)
        if made is None:
            columns = values[:, field.find_channels(self.needs)].T
            raise DamagedRecordError(f"'{field.name}' {self._explain_damage(*columns)}.")
        return made

    def on_many(self, records: Sequence[Record], fields: Fields) -> Sequence[Record | None]:
        """Run tables in batches, since a call of PyTorch takes longer than its work on one."""
        made: list[Record | None] = [None] * len(records)
        if type(self).__module__ != __name__:  # A subclass may work otherwise.
            return made
        tables, batches = [np.asarray(record[self.field]) for record in records], defaultdict(list)
        for place, table in enumerate(tables):
            shape = table.shape[1:] if self.padding else table.shape
            if len(table):
                batches[place // TABLES_PER_BATCH, table.dtype, shape].append(place)
        for places in batches.values():
            results = self._run([tables[place] for place in places], fields[self.field])
            for place, result in zip(places, results, strict=True):
                made[place] = None if result is None else {self.output: result}
        return made

    def _run(self, tables: Sequence[np.ndarray], field: Field) -> list[np.ndarray | None]:
        """Return each table's result, or None if it is damaged."""
        lengths = [len(table) for table in tables]
        dtype = np.promote_types(tables[0].dtype, np.float32)
        batch = np.empty((len(tables), max(lengths), *tables[0].shape[1:]), dtype)
        for padded, table in zip(batch, tables, strict=True):
            padded[: len(table)] = table
            padded[len(table) :] = np.nan if self.padding == "nan" else table[-1]
        with torch.inference_mode():
            made = self.in_graph({self.field: torch.from_numpy(batch)}, {self.field: field})
        results = made[self.output].numpy()
        if ops.ROWS in made:
            lengths = made[ops.ROWS][:, 0].tolist()
        elif self.fixed_rows:
            lengths = [results.shape[1]] * len(tables)
        cut = (result[:length] for result, length in zip(results, lengths, strict=True))
        return [None if np.isnan(result).all() else result for result in cut]

    def _explain_damage(self, *columns: np.ndarray) -> str:
        """Say why `in_graph` gives only NaN for a table with these columns of `needs`."""
        return "holds only NaN"


class _StrokeTransform(_TableTransform):
    """A transform of some force `channels` that goes by the depth of the punch."""

    padding = "last row"

    def __init__(self, field: str, channels: Sequence[str], output: str | None) -> None:
        super().__init__(field, output)
        self.channels, self.needs = list(channels), ["punch_pos", *channels]

    def _explain_damage(self, *columns: np.ndarray) -> str:
        position = columns[0]
        if not np.isfinite(position).all():
            return "has NaN or infinite punch_pos"
        if (travel := np.ptp(position[: position.argmax() + 1])) < STROKE_MM:
            return f"has a punch that travels {travel:.1f} mm, of the {STROKE_MM:g} mm of a stroke"
        return "has NaN or infinite forces"


class Tare(_StrokeTransform):
    """Subtracts from each of `channels` what it reads while the punch is clear of the sheet.

    That is the median over the first half of the rows before contact. A minimum would not do:
    it is one noisy sample, and it may be negative.
    """

    def __init__(
        self, field: str = "force_data", channels: Sequence[str] = FORCES, output: str | None = None
    ) -> None:
        super().__init__(field, channels, output)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        values = batch[self.field]
        position, *columns = fields[self.field].find_channels(self.needs)
        depth, _, is_whole = _depth(values[..., position])
        clear_rows = ((depth > 0).cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
        resting_rows = (clear_rows + 1) // 2
        resting = values[:, : _most(resting_rows, values)]
        offsets = ops.median(resting, (ops.row_numbers(resting) < resting_rows)[..., None], dim=1)
        is_force = torch.tensor([column in columns for column in range(values.shape[2])])
        return {self.output: _nan_unless(is_whole, values - offsets.where(is_force, 0))}


class AlignOnDepth(_StrokeTransform):
    """Gives `channels` at `points` even steps of punch depth, from contact to bottom dead centre.

    Time would not do as the axis: the punch is slower at 100 kN, so the length of a record gives
    the blank-holder force away. The default step is 0.25 mm, about one sample of the faster stroke.
    """

    fixed_rows = True

    def __init__(
        self,
        field: str = "force_data",
        channels: Sequence[str] = FORCES,
        output: str = "force",
        points: Annotated[int, pydantic.Field(ge=2, le=100_000)] = 121,
    ) -> None:
        super().__init__(field, channels, output)
        self.points = points

    def describe_output(self, field: Field) -> Field:
        return Field(
            self.output,
            shape=(self.points, len(self.channels)),
            level="row",
            channels=tuple(self.channels),
            units=tuple(map(field.unit_of, field.find_channels(self.needs)[1:])),
            axis=Axis("punch depth", "mm", 0.0, STROKE_MM),
        )

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        values = batch[self.field]
        position, *columns = fields[self.field].find_channels(self.needs)
        depth, count, is_whole = _depth(values[..., position])
        forces = values[:, : depth.shape[1], columns].double()
        in_stroke = (ops.row_numbers(depth) < count)[..., None]
        if ops.may_hold((forces.sum() * 0).isnan()):  # A sum is finite only if every value is.
            is_whole = is_whole & ops.for_all(forces.isfinite() | ~in_stroke)
        # Rows at one depth, as where the position is rounded or jitters back, are averaged.
        depth = ops.running_max(depth)
        _, groups = ops.groups_of(depth)
        depths, means = depth.scatter(1, groups, depth), ops.group_means(forces, groups, in_stroke)
        grid = _steps(self.points, depth) * (STROKE_MM / (self.points - 1))
        aligned = ops.interpolate(grid, depths, means, groups[:, -1:] + 1)
        return {self.output: _nan_unless(is_whole, aligned)}


class CleanForce(_TableTransform):
    """Keeps 0.25 < t <= 2.25 s, starts time and each force's minimum at 0, and rounds."""

    needs = ("time", "punch_temp", "punch_pos", *FORCES)
    padding = "nan"

    def __init__(self, field: str = "force_data", output: str | None = None) -> None:
        super().__init__(field, output)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        values = batch[self.field]
        time, temperature, position, *forces = fields[self.field].find_channels(self.needs)
        start, stop = FORCE_WINDOW_S
        is_kept = (values[..., time] > start) & (values[..., time] <= stop)
        rows, count = ops.kept_rows(values, is_kept)
        columns = list(rows.double().unbind(dim=2))
        columns[time] = _rounded(columns[time] - columns[time][:, :1], 10_000)
        for force in forces:
            columns[force] = _rounded(columns[force] - columns[force].amin(1, keepdim=True), 100)
        columns[temperature] = _rounded(columns[temperature], 10)
        columns[position] = _rounded(columns[position], 2)
        cleaned = _nan_unless(count[:, 0] > 0, torch.stack(columns, dim=2))
        return {self.output: cleaned.to(values.dtype), ops.ROWS: count}

    def _explain_damage(self, *columns: np.ndarray) -> str:
        return f"has no row between {FORCE_WINDOW_S[0]} and {FORCE_WINDOW_S[1]} s"


class CleanSheet(_TableTransform):
    """Keeps the last 200 rows, starts positions at 0, turns error codes into NaN, and rounds.

    Follow it with `MaskMissing` or `FillMissing`.
    """

    needs = ("sensor_position", "sheet_thickness")

    def __init__(self, field: str = "sheet_thickness_data", output: str | None = None) -> None:
        super().__init__(field, output)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        values = batch[self.field]
        position, thickness = fields[self.field].find_channels(self.needs)
        is_late = ops.row_numbers(values) >= ops.rows_in_use({}, values) - TRAVERSE_ROWS
        rows, count = ops.kept_rows(values, is_late)
        columns = list(rows.double().unbind(dim=2))
        columns[position] = columns[position] - columns[position][:, :1]
        columns[thickness] = columns[thickness].where(columns[thickness] >= 0, torch.nan)
        cleaned = _rounded(torch.stack(columns, dim=2), 100).to(values.dtype)
        return {self.output: cleaned, ops.ROWS: count}


class CleanOil(_TableTransform):
    """Drops NaNs and outliers, averages repeats, and interpolates onto 0 to 199 mm."""

    needs = ("sensor_position", "oil_value")
    padding, fixed_rows = "nan", True

    def __init__(self, field: str = "oil_thickness_data", output: str | None = None) -> None:
        super().__init__(field, output)

    def describe_output(self, field: Field) -> Field:
        field.find_channels(self.needs)
        axis = Axis("sensor position", "mm", 0.0, TRAVERSE_ROWS - 1.0)
        return replace(field, shape=(TRAVERSE_ROWS, *field.shape[1:]), axis=axis)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        values = batch[self.field]
        position, oil = fields[self.field].find_channels(self.needs)
        places, film = values[..., position].double().round(), values[..., oil].double()
        is_kept = (places < TRAVERSE_ROWS) & ~film.isnan()
        places, order = places.where(is_kept, TRAVERSE_ROWS + 2 * OUTLIER_REACH_MM).sort(dim=1)
        film, is_kept = film.gather(1, order), places < TRAVERSE_ROWS
        is_kept = is_kept & ~_are_outliers(places, film, is_kept) & (places >= 0)

        grid, bins = _steps(TRAVERSE_ROWS, film), places.where(is_kept, 0).long()
        counts = torch.zeros_like(grid).scatter_add(1, bins, is_kept.double())
        means = torch.zeros_like(grid).scatter_add(1, bins, film.where(is_kept, 0)) / counts
        measured, count = ops.kept_rows(torch.stack([grid, means], dim=2), counts > 0)
        bridged = ops.interpolate(grid, measured[..., 0], measured[..., 1], count)
        columns = {position: grid, oil: bridged}
        cleaned = _nan_unless(count[:, 0] > 0, torch.stack([columns[0], columns[1]], dim=2))
        return {self.output: cleaned.to(values.dtype)}

    def _explain_damage(self, *columns: np.ndarray) -> str:
        return "has no measurement from 0 to 199 mm"


def _depth(position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the depth in mm over the loading stroke, its number of rows, and whether it is whole.

    The stroke ends at bottom dead centre, and the depth stays level after that. It is also level
    before the highest point, in case the punch is still rising at first.
    """
    is_finite = (position.sum(dim=1) * 0) == 0
    if ops.may_hold(~is_finite):
        position = position.where(is_finite[:, None], 0)
    bottom = position.argmax(dim=1, keepdim=True)
    position = position[:, : _most(bottom + 1, position)]
    rows = ops.row_numbers(position).minimum(bottom)
    top = position.gather(1, rows).argmin(dim=1, keepdim=True)
    stroke = position.gather(1, rows.maximum(top)).double()
    depth = stroke - (stroke[:, -1:] - STROKE_MM)
    return depth, bottom + 1, is_finite & (depth[:, 0] <= 0)


def _are_outliers(places: Tensor, film: Tensor, is_kept: Tensor) -> Tensor:
    """Apply a Hampel filter over ascending `places`. Its window is a distance, not a row count."""
    first = ops.count_below(places, places - (OUTLIER_REACH_MM + 0.5))
    counts = (ops.count_below(places, places + (OUTLIER_REACH_MM + 0.5)) - first).where(is_kept, 1)
    steps = ops.row_numbers(film[:, : _most(counts, film)])
    is_near = steps < counts[..., None]
    neighbours = (first[..., None] + steps).where(is_near, 0)
    windows = film.gather(1, neighbours.flatten(1)).reshape(neighbours.shape)
    median = ops.median(windows, is_near, dim=2)
    deviations = (windows - median).abs()
    typical = ops.median(deviations, is_near, dim=2)[..., 0]
    total = deviations.where(is_near, 0).sum(dim=2)
    # Both factors turn a deviation into the standard deviation of a normal distribution.
    least, of_median, of_mean = film.new_tensor([LEAST_OIL_SCALE, 1.4826, 1.2533]).unbind()
    fallback = (of_mean * total / counts.double()).maximum(least)
    scale = (of_median * typical).where(typical > 0, fallback)
    return (film - median[..., 0]).abs() > OUTLIER_SCALES * scale


def _most(counts: Tensor, values: Tensor) -> int:
    """Return how many rows of `values` cover all `counts`. A graph cannot know, and takes all."""
    return values.shape[1] if torch.compiler.is_exporting() else max(int(counts.max()), 1)


def _nan_unless(is_valid: Tensor, values: Tensor) -> Tensor:
    return ops.nan_unless(is_valid, values) if ops.may_hold(~is_valid) else values


def _steps(count: int, like: Tensor) -> Tensor:
    """Return 0, 1, ... as (batch, count)."""
    return torch.arange(count, dtype=like.dtype).expand(like.shape[0], -1)


def _rounded(values: Tensor, steps_per_unit: int) -> Tensor:
    return (values * steps_per_unit).round() / steps_per_unit
