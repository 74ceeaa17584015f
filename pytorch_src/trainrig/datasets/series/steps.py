"""From samples as they were logged to a curve at even steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from trainrig.data import Field, Fields, Record, Transform
from trainrig.data.options import ARGS
from trainrig.errors import DamagedRecordError
from trainrig.formatting import counted

RepeatedTimes = Literal["error", "mean", "last"]
EVEN_ENOUGH = 1e-3
"""Steps that differ by less than this share of their mean are left as they are."""


class EvenSteps(Transform):
    """Orders the samples of `field` by its channel `time`, and puts as many at even steps.

    `time` leaves the channels. `<field>_extent` keeps what resampling would lose: the number of
    samples, and the time of the first and the last. Without `time`, samples count from 0.
    `missing` says what becomes of NaN and infinities: `keep` leaves them to a later transform.
    """

    def __init__(
        self,
        field: str,
        time: str | None = None,
        repeated_times: RepeatedTimes = "error",
        missing: Literal["error", "interpolate", "keep"] = "error",
    ) -> None:
        self.field, self.time, self.extent = field, time, f"{field}_extent"
        self.repeated_times, self.missing = repeated_times, missing
        self.reads, self.writes = (field,), (field, self.extent)

    def describe(self, fields: Fields) -> Sequence[Field]:
        field = fields[self.field]
        kept = self._kept(field)
        unit = field.unit_of(*field.find_channels([self.time])) if self.time else ""
        axis = self.time or "sample"
        curve = replace(
            field,
            dtype="float32",
            shape=(None, len(kept)),
            channels=tuple(field.channels[place] for place in kept),
            units=tuple(map(field.unit_of, kept)),
            extent=self.extent,
        )
        names = ("samples", f"first {axis}", f"last {axis}")
        return [curve, Field(self.extent, "float64", (3,), channels=names, units=("", unit, unit))]

    def __call__(self, record: Record, fields: Fields) -> Record:
        field, samples = fields[self.field], np.asarray(record[self.field], float)
        kept = self._kept(field)
        times, values = np.arange(len(samples), dtype=float), samples[:, kept]
        if self.time:
            times, values = self._in_order(samples[:, field.channels.index(self.time)], values)
        if len(times) < 2:
            raise DamagedRecordError(
                f"'{self.field}' has {counted(len(times), 'sample')}, and a curve needs at least 2."
            )
        if self.missing != "keep" and not np.isfinite(values).all():
            values = self._filled(times, values, [field.channels[place] for place in kept])
        steps = np.diff(times)
        if np.ptp(steps) > EVEN_ENOUGH * steps.mean():
            even = np.linspace(times[0], times[-1], len(times))
            values = np.stack([np.interp(even, times, channel) for channel in values.T], axis=1)
        with np.errstate(over="ignore"):
            curve = values.astype(np.float32)
        return {self.field: curve, self.extent: np.array([len(times), times[0], times[-1]])}

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.data.tensor_ops import ROWS
        from trainrig.datasets.series.tensor_forms import even_steps

        field, samples = fields[self.field], batch[self.field].double()
        times = samples[..., field.channels.index(self.time)] if self.time else None
        made = even_steps(samples[..., self._kept(field)], times, self.repeated_times, self.missing)
        return dict(zip((self.field, self.extent, ROWS), made, strict=True))

    def _kept(self, field: Field) -> list[int]:
        return [place for place, name in enumerate(field.channels) if name != self.time]

    def _in_order(self, times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if untimed := int((~np.isfinite(times)).sum()):
            raise DamagedRecordError(
                f"'{self.time}' is empty or NaN in {counted(untimed, 'sample')} of '{self.field}'."
            )
        order = np.argsort(times, kind="stable")
        times, values = times[order], values[order]
        is_first = np.diff(times, prepend=-np.inf) > 0
        if is_first.all():
            return times, values
        if self.repeated_times == "error":
            raise DamagedRecordError(
                f"{self.time} {times[is_first.argmin()]:.15g} is repeated. In training, "
                f"{ARGS}.repeated_times=mean or last makes one sample of those with one time."
            )
        # Channels that are logged on rows of their own leave each other's cells empty.
        starts, given = np.flatnonzero(is_first), np.isfinite(values)
        counts = np.add.reduceat(given, starts, dtype=int)
        if self.repeated_times == "mean":
            merged = np.add.reduceat(np.where(given, values, 0), starts) / np.maximum(counts, 1)
        else:
            rows = np.maximum.reduceat(given * np.arange(len(times))[:, None], starts)
            merged = np.take_along_axis(values, rows, axis=0)
        return times[starts], np.where(counts > 0, merged, np.nan)

    def _filled(self, times: np.ndarray, values: np.ndarray, names: Sequence[str]) -> np.ndarray:
        channels = []
        for name, channel in zip(names, values.T, strict=True):
            given, which = np.isfinite(channel), f"in '{self.field}', the channel '{name}'"
            if not given.any():
                raise DamagedRecordError(f"{which} is empty or NaN throughout.")
            if self.missing == "error" and not given.all():
                raise DamagedRecordError(
                    f"{which} is empty, NaN or infinite at {self.time or 'sample'} "
                    f"{times[given.argmin()]:.15g}. In training, {ARGS}.fill_missing=true "
                    "interpolates over such gaps."
                )
            channels.append(np.interp(times, times[given], channel[given]))
        return np.stack(channels, axis=1)
