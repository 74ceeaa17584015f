"""Windows of long recordings as records. Each is a view of the recordings' samples, not a copy."""

import mmap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from trainrig.data.batch import Batch, Rows, to_numpy
from trainrig.data.field import Axis, Field, Record, Windowing, is_missing
from trainrig.data.record_table import RecordTable, Where, matching_rows
from trainrig.data.source import Source

RECORDING, START, END = "recording", "start", "end"
TIMES = ("start_time", "end_time")
PLACES = (RECORDING, START, END, *TIMES)
"""The columns that say where a window lies. `start` and `end` count from 0, and are inclusive."""
BASELINE = "baseline"


@dataclass(frozen=True)
class Runs:
    """A value for each sample, kept once for each run of equal ones. Runs begin at `starts`."""

    starts: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, first: int = 0) -> Self:
        """Return the runs of `values`, which begin at the sample `first`."""
        missing = is_missing(values)
        changes = (values[1:] != values[:-1]) & ~(missing[1:] & missing[:-1])
        starts = np.flatnonzero(np.append(True, changes))
        return cls(first + starts, values[starts])

    def number_at(self, samples: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(samples, "right") - 1

    def at(self, samples: np.ndarray) -> np.ndarray:
        return self.values[self.number_at(samples)]


@dataclass(frozen=True)
class Recordings:
    """Recordings, one after the other. Number n has the rows `offsets[n]` to `offsets[n + 1]`."""

    names: np.ndarray
    """As text."""
    offsets: np.ndarray
    samples: np.ndarray
    """(rows, channels), perhaps mapped from a file."""
    described: Field
    """The name, the channels and the units of `samples`."""
    times: np.ndarray | None = None
    """(rows,) in float64, if they were logged. Dates are seconds since 1970."""
    labels: Mapping[str, Runs] = field(default_factory=dict)
    """The columns that have a value for each row."""
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The columns that have a value for each recording."""
    files: Sequence[object] = ()
    origins: np.ndarray | int = 0
    """The number of each recording's first row. A stretch of a live one begins later than 0."""
    baselines: Sequence[np.ndarray] = ()
    """The first samples of each recording, where `samples` no longer holds them."""


def window_ends(firsts: np.ndarray, stops: np.ndarray, stride: int) -> np.ndarray:
    """Return the last row of every window in some stretches that have no gap.

    In each stretch, the first window ends at its row of `firsts`, and all end before `stops`.

    >>> window_ends(np.array([3, 13]), np.array([10, 16]), 2).tolist()
    [3, 5, 7, 9, 13, 15]
    """
    counts = np.maximum(0, (stops - 1 - firsts) // stride + 1)
    return firsts.repeat(counts) + stride * Rows(np.zeros_like(counts), counts).index


class WindowSource(Source):
    """The windows that end at the rows `ends` of `recordings`, in that order.

    A label that varies within a recording is a column with its value at each window's last sample.
    If it `is_centred`, each window comes less the mean of its recording's baseline.
    """

    noun = "window"
    windowing: Windowing

    def __init__(
        self,
        recordings: Recordings,
        windowing: Windowing,
        ends: np.ndarray,
        *,
        is_centred: bool = False,
    ) -> None:
        self.recordings, self.windowing, self.last_rows = recordings, windowing, ends
        self.is_centred = is_centred and bool(windowing.baseline)
        self.owners = recordings.offsets.searchsorted(ends, "right") - 1
        """The number of each window's recording."""
        size, period, described = windowing.size, windowing.period, recordings.described
        self.signal = replace(
            described,
            shape=(size, described.channel_count),
            axis=Axis("time", windowing.unit, 0.0, (size - 1) * period) if period else None,
            windowing=windowing,
        )
        self.fields = {self.signal.name: self.signal}

        columns = {name: values[self.owners] for name, values in recordings.columns.items()}
        columns |= {name: runs.at(ends) for name, runs in recordings.labels.items()}
        columns |= self._places()
        unload(recordings.times)
        starts = columns[START].astype(f"U{len(str(columns[START].max(initial=0)))}")
        ids = np.char.add(np.char.add(recordings.names, ":")[self.owners], starts)
        rank = recordings.names.argsort(kind="stable").argsort()
        self.record_table = RecordTable(ids, columns, rank[self.owners])

    # Whole recordings, by name.

    @property
    def recording_names(self) -> list[str]:
        return self.recordings.names.tolist()

    def samples(self, recording: str) -> np.ndarray:
        """Return a view of a recording's (samples, channels)."""
        return self.recordings.samples[self._rows_of(recording)]

    def times(self, recording: str) -> np.ndarray | None:
        """Return the time of each sample, if the data has times or a rate. Dates are seconds."""
        rows, period = self._rows_of(recording), self.windowing.period
        if self.recordings.times is not None:
            return self.recordings.times[rows]
        return np.arange(rows.stop - rows.start) * period if period else None

    def per_sample(self, recording: str, column: str) -> np.ndarray | None:
        """Return a column's value at each sample, or None if the data has no such column."""
        rows, recordings = self._rows_of(recording), self.recordings
        if column in recordings.labels:
            return recordings.labels[column].at(np.arange(rows.start, rows.stop))
        values = {**recordings.columns, RECORDING: recordings.names}.get(column)
        if values is None:
            return None
        return np.broadcast_to(values[self._numbers[recording]], rows.stop - rows.start)

    # Windows.

    @cached_property
    def baselines(self) -> list[np.ndarray]:
        """The first samples of each recording, as (samples, channels)."""
        recordings, count = self.recordings, self.windowing.baseline
        firsts = recordings.offsets[:-1].tolist()
        return list(recordings.baselines) or [recordings.samples[n : n + count] for n in firsts]

    def predictable(self) -> np.ndarray:
        return self.columns[END] >= self.windowing.baseline - 1

    def gather(self, indices: np.ndarray) -> np.ndarray:
        """Copy some windows in one step, as (windows, samples, channels)."""
        size, samples = self.windowing.size, self.recordings.samples
        every = np.lib.stride_tricks.sliding_window_view(samples, size, axis=0).swapaxes(1, 2)
        windows = every[self.last_rows[indices] - size + 1]
        unload(samples)
        if self.is_centred:
            windows -= self._levels[self.owners[indices], None]
        return windows

    def read(self, index: int, names: Collection[str]) -> Record:
        return {self.signal.name: self.gather(np.array([index]))[0]}

    def deciding(self, where: Where | None) -> Mapping[str, np.ndarray]:
        """A condition must hold at every sample, so one that breaks it stands for its window.

        An empty label breaks any condition, but gives way to one that is known to break it.
        """
        columns, labels = dict(self.columns), self.recordings.labels
        for name, condition in where.items() if isinstance(where, Mapping) else ():
            if runs := labels.get(name):
                values = runs.values
                breaks = ~matching_rows(
                    {name: condition}, {name: values}, len(values), strict=False
                )
                first = runs.number_at(self.last_rows - self.windowing.size + 1)
                chosen = last = runs.number_at(self.last_rows)
                for kind in (is_missing(values), breaks & ~is_missing(values)):
                    latest = np.maximum.accumulate(np.where(kind, np.arange(len(values)), -1))[last]
                    chosen = np.where(latest >= first, latest, chosen)
                columns[name] = values[chosen]
        return columns

    def locate(self, index: int, name: str | None = None) -> str:
        files = self.recordings.files
        return f"Window {self.ids[index]}" + (f" ({files[self.owners[index]]})" if files else "")

    def _places(self) -> dict[str, np.ndarray]:
        recordings, windowing, before = self.recordings, self.windowing, self.windowing.size - 1
        ends = self.last_rows + (recordings.origins - recordings.offsets[:-1])[self.owners]
        places = {RECORDING: recordings.names[self.owners], START: ends - before, END: ends}
        if recordings.times is not None:
            times = [recordings.times[self.last_rows - back] for back in (before, 0)]
            times = list(map(as_dates, times)) if windowing.is_dated else times
        elif windowing.period:
            times = [places[name] * windowing.period for name in (START, END)]
        else:
            return places
        return places | dict(zip(TIMES, times, strict=True))

    def _rows_of(self, recording: str) -> slice:
        number = self._numbers[recording]
        return slice(*self.recordings.offsets[number : number + 2].tolist())

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.recording_names)}

    @cached_property
    def _levels(self) -> np.ndarray:
        """The mean of each baseline, as (recordings, channels)."""
        levels = np.zeros((len(self.baselines), self.signal.channel_count), self.signal.dtype)
        for owner in np.unique(self.owners).tolist():
            levels[owner] = self.baselines[owner].mean(axis=0, dtype=float)
        return levels


def unload(array: Any) -> None:
    """If an array is mapped from a file, let the pages that were read leave this process's memory.

    They would count against its limit, up to the size of the file. No value is lost.
    """
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)


def as_dates(seconds: np.ndarray) -> np.ndarray:
    """Return seconds since 1970 as `datetime64[us]`."""
    return np.rint(seconds * 1e6).astype(np.int64).astype("datetime64[us]")


def places_in(batch: Batch, windowing: Windowing) -> dict[str, np.ndarray]:
    """Return the columns that say where each window of a batch lies."""
    places: dict[str, Any] = {name: to_numpy(batch[name]) for name in PLACES if name in batch}
    dated = [name for name in TIMES if name in places and windowing.is_dated]
    return places | {name: as_dates(places[name]) for name in dated}


def baselines_in(batch: Batch) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the baselines of a batch's recordings, and each window's place in that list.

    A baseline is (samples, channels). It is the same object in every batch of one loader.
    """
    baselines = batch[BASELINE]
    identities = np.fromiter(map(id, baselines), np.int64, len(baselines))
    _, firsts, places = np.unique(identities, return_index=True, return_inverse=True)
    return baselines[firsts].tolist(), places
