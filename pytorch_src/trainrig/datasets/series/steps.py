"""The step that turns samples as they were logged into a curve at even steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

import trainrig.data.tensor_ops as ops
from trainrig.data import Field, Fields, Record
from trainrig.data.options import ARGS
from trainrig.data.transform import TensorTransform
from trainrig.errors import DamagedRecordError
from trainrig.formatting import counted

RepeatedTimes = Literal["error", "mean", "last"]
Precision = Literal["float32", "float64"]
MOST_BATCHED_ROWS = 2**13
EVEN_ENOUGH = 1e-3
"""Steps that differ by less than this share of their mean are left as they are."""
MOST_OFFSET = 1000
"""At this many times its range from 0, float32 still resolves a channel to 1 part in 10,000."""


def needs_float64(samples: np.ndarray) -> bool:
    """Return whether float32 would blur a channel that varies little beside its size."""
    low, high = (f.reduce(samples.astype(float), initial=np.nan) for f in (np.fmin, np.fmax))
    return bool((np.abs(high) > MOST_OFFSET * np.where(high > low, high - low, 1)).any())


class EvenSteps(TensorTransform):
    """Orders the samples of `field` by its channel `time`, and puts as many at even steps.

    `time` leaves the channels. `<field>_extent` keeps what resampling would lose: the number of
    samples, and the time of the first and the last. Without `time`, they count from 0: in seconds
    if `sample_rate` is given in Hz, and else in samples. `missing` says what becomes of NaN and
    infinities: `keep` leaves them to a later transform. With `keep_extremes`, neither this step
    nor a later resampling loses a peak that falls between the new rows.
    """

    def __init__(
        self,
        field: str,
        time: str | None = None,
        repeated_times: RepeatedTimes = "error",
        missing: Literal["error", "interpolate", "keep"] = "error",
        sample_rate: float | None = None,
        keep_extremes: bool = False,
        precision: Precision = "float32",
    ) -> None:
        self.field, self.time, self.extent = field, time, f"{field}_extent"
        self.repeated_times, self.missing, self.sample_rate = repeated_times, missing, sample_rate
        self.keep_extremes, self.precision = keep_extremes, precision
        self.reads, self.writes = (field,), (field, self.extent)

    def describe(self, fields: Fields) -> Sequence[Field]:
        field = fields[self.field]
        kept = self._kept(field)
        axis, unit = ("time", "s") if self.sample_rate else ("sample", "")
        if self.time:
            axis, unit = self.time, field.unit_of(*field.find_channels([self.time]))
        curve = replace(
            field,
            dtype=self.precision,
            shape=(None, len(kept)),
            channels=tuple(field.channels[place] for place in kept),
            units=tuple(map(field.unit_of, kept)),
            extent=self.extent,
            keeps_extremes=self.keep_extremes,
        )
        names = ("samples", f"first {axis}", f"last {axis}")
        return [curve, Field(self.extent, "float64", (3,), channels=names, units=("", unit, unit))]

    def __call__(self, record: Record, fields: Fields) -> Record:
        samples = np.asarray(record[self.field], float)
        made = super().__call__(record, fields) if len(samples) else None
        if made is None or np.isnan(made[self.extent][0]):
            raise DamagedRecordError(self._explain_damage(samples, fields[self.field]))
        return made

    def on_many(self, records: Sequence[Record], fields: Fields) -> Sequence[Record | None]:
        """Do short curves in batches, since starting an operation takes longer than doing it."""
        made: list[Record | None] = [None] * len(records)
        counts = np.array([len(record[self.field]) for record in records])
        sizes = np.frexp(counts)[1]  # Curves within a factor of 2 in length make a batch.
        for size in np.unique(sizes[(counts > 1) & (counts < MOST_BATCHED_ROWS)]):
            chosen = np.flatnonzero(sizes == size).tolist()
            samples = np.empty(
                (len(chosen), counts[chosen].max(), fields[self.field].channel_count)
            )
            for padded, place in zip(samples, chosen, strict=True):
                curve = records[place][self.field]
                padded[: len(curve)], padded[len(curve) :] = curve, curve[-1]
            batch = {self.field: samples, ops.ROWS: counts[chosen, None]}
            with torch.inference_mode():
                found = self.in_graph(
                    {n: torch.from_numpy(part) for n, part in batch.items()}, fields
                )
            curves, extents = found[self.field].numpy(), found[self.extent].numpy()
            for place, curve, extent in zip(chosen, curves, extents, strict=True):
                if not np.isnan(extent[0]):
                    made[place] = {self.field: curve[: int(extent[0])], self.extent: extent}
        return made

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        field, values = fields[self.field], batch[self.field].double()
        count = ops.rows_in_use(batch, values)
        if self.time:
            place = field.channels.index(self.time)
            times, values = values[..., place], values[..., self._kept(field)]
            times, values, count, is_damaged = self._in_order(times, values, count)
            extent = torch.cat([count.double(), times[:, :1], times[:, -1:]], dim=1)
        else:
            samples, is_damaged = count.double(), count < 2
            last = (samples - 1) / self.sample_rate if self.sample_rate else samples - 1
            extent = torch.cat([samples, torch.zeros_like(last), last], dim=1)
        if self.missing != "keep" and ops.may_have_gaps(values):
            if self.missing == "interpolate":
                at = (
                    times
                    if self.time
                    else ops.row_numbers(values).double().expand(values.shape[0], -1)
                )
                values = torch.stack([_filled(at, part, count) for part in values.unbind(2)], dim=2)
            is_damaged = is_damaged | ~ops.for_all(values.isfinite())[:, None]
        if self.time:
            values = self._at_even_times(times, values, count)
        if ops.may_hold(is_damaged):  # The extent shows the damage even if a later step fills NaN.
            values, extent = (ops.nan_unless(~is_damaged, part) for part in (values, extent))
        curves = values.to(getattr(torch, self.precision))
        return {self.field: curves, self.extent: extent, ops.ROWS: count}

    def _kept(self, field: Field) -> list[int]:
        return [place for place, name in enumerate(field.channels) if name != self.time]

    def _in_order(
        self, times: Tensor, values: Tensor, count: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Sort the samples by time, and merge those of one time.

        Returns the times, the values, their number, and as (batch, 1) which records are damaged.
        """
        is_given = times.isfinite()
        is_damaged, times = ~is_given.all(dim=1, keepdim=True), times.where(is_given, 0)
        rows = ops.row_numbers(times)
        if not ops.may_hold((times[:, 1:] <= times[:, :-1]) & (rows[1:] < count)):
            return times, values, count, is_damaged | (count < 2)
        times, order = times.sort(dim=1)
        is_first, groups = ops.groups_of(times)
        times, distinct = ops.kept_rows(times, is_first)
        values = ops.take_rows(values, order)
        # Channels that are logged on rows of their own leave each other's cells empty.
        is_counted = values.isfinite() & (order < count)[..., None]
        if self.repeated_times == "last":
            logged = order[..., None].where(is_counted, -1)
            places = groups[..., None].expand_as(values)
            latest = logged.new_full(logged.shape, -1).scatter_reduce(1, places, logged, "amax")
            is_counted = is_counted & (logged == latest.gather(1, places))
        elif self.repeated_times == "error":
            is_damaged = is_damaged | (distinct < count)
        merged = ops.group_means(values, groups, is_counted)
        merged = ops.take_rows(merged, rows.minimum(distinct - 1))
        return times, merged, distinct, is_damaged | (distinct < 2)

    def _at_even_times(self, times: Tensor, values: Tensor, count: Tensor) -> Tensor:
        rows, last = ops.row_numbers(times), (count - 1).clamp(min=1)
        mean_step = (times[:, -1:] - times[:, :1]) / last.double()
        steps = times.gather(1, (rows + 1).minimum(count - 1)) - times
        steps = steps.where(rows < last, mean_step)
        is_uneven = steps.amax(dim=1) - steps.amin(dim=1) > EVEN_ENOUGH * mean_step[:, 0]
        if not ops.may_hold(is_uneven):
            return values
        even = (rows.double() * mean_step + times[:, :1]).where(rows < last, times[:, -1:])
        spaced = ops.interpolate(even, times, values, count)
        if self.keep_extremes:
            nearest = ((times - times[:, :1]) / mean_step).where(mean_step > 0, 0).round().long()
            spaced = ops.with_extremes(spaced, values, nearest, rows < count)
            spaced = ops.take_rows(spaced, rows.minimum(count - 1))
        return spaced.where(is_uneven[:, None, None], values)

    def _explain_damage(self, samples: np.ndarray, field: Field) -> str:
        """Return why `in_graph` gives NaN for these samples."""
        times = (
            samples[:, field.channels.index(self.time)] if self.time else np.arange(len(samples))
        )
        if untimed := int((~np.isfinite(times)).sum()):
            return (
                f"'{self.time}' is empty or NaN in {counted(untimed, 'sample')} of '{self.field}'."
            )
        distinct, repeats = np.unique(times, return_counts=True)
        if self.repeated_times == "error" and len(distinct) < len(times):
            return (
                f"{self.time} {distinct[(repeats > 1).argmax()]:.15g} is repeated. In training, "
                f"{ARGS}.repeated_times=mean or last makes one sample of those with one time."
            )
        if len(distinct) < 2:
            found = counted(len(distinct), "sample")
            return f"'{self.field}' has {found}, and a curve needs at least 2."
        for place in self._kept(field):
            gaps = np.setdiff1d(distinct, times[np.isfinite(samples[:, place])])
            which = f"in '{self.field}', the channel '{field.channels[place]}'"
            if len(gaps) == len(distinct):
                return f"{which} is empty or NaN throughout."
            if len(gaps) and self.missing == "error":
                return (
                    f"{which} is empty, NaN or infinite at {self.time or 'sample'} {gaps[0]:.15g}. "
                    f"In training, {ARGS}.fill_missing=true interpolates over such gaps."
                )
        return f"'{self.field}' holds values that are too large to compute with."


def _filled(times: Tensor, channel: Tensor, count: Tensor) -> Tensor:
    """Return one channel of each record, interpolated over its gaps."""
    is_given = channel.isfinite() & (ops.row_numbers(channel) < count)
    given, given_count = ops.kept_rows(torch.stack([times, channel], dim=2), is_given)
    return ops.interpolate(times, given[..., 0], given[..., 1], given_count)
