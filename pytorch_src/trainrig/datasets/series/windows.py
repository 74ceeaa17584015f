"""Long recordings cut into windows: their size and stride, their gaps, and the life left."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainrig.data.field import Windowing, is_missing
from trainrig.data.options import ARGS
from trainrig.data.record_table import SPLIT_SPELLINGS
from trainrig.data.windows import Recordings, WindowSource, as_dates, unload, window_ends
from trainrig.datasets.series.curves import SIGNAL
from trainrig.datasets.series.layout import split_in_name
from trainrig.datasets.series.long_recordings import LongCurves
from trainrig.datasets.series.source import SeriesSource
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed
from trainrig.io.tables import open_text
from trainrig.terminal import log

Auto = Literal["auto"]
GAP_STEPS = 5.5
"""A step this many times the usual one is a gap. Loggers jitter, and skip a sample or a few."""
OTHER_PACE, STEPS_FOR_PACE = 1.9, 50
"""A recording whose usual step is this many times longer or shorter has another sample rate."""
ROWS_AT_ONCE, ROWS_TO_PROBE = 2**18, 2**14
SHORTEST, FOR_PROCESS, FOR_VIBRATION, LONGEST = 4, 32, 1024, 2048
FAST_SECONDS = 1e-3
DENSE_SAMPLES, DENSE_VALUES, PLENTY_OF_WINDOWS = 60_000, 2**23, 30_000
_SETTLED = ("window", "stride", "sample_period", "max_step")
LIFE_COLUMN, LIFE_KEY = "remaining_life", f"{ARGS}.life_left"


@dataclass(frozen=True)
class Cutting:
    """The loader's arguments that say how recordings become windows."""

    window: int | Auto
    stride: int | Auto = "auto"
    baseline: int | None = None
    remaining_life: int | None = None
    life_left: float | str | None = "auto"
    sample_period: float | Auto | None = "auto"
    max_step: float | Auto | None = "auto"
    fill_missing: bool = False


class SeriesWindows(WindowSource):
    """The windows of the recordings in `series`. A damaged recording is listed as `unreadable`."""

    unlisted_noun = "recording"

    def __init__(self, series: SeriesSource, cutting: Cutting, *, is_centred: bool) -> None:
        curves = series.curves
        assert isinstance(curves, LongCurves)
        self._series, self.location, self.synthetic = series, series.location, series.synthetic
        self._reading = curves.reading
        recordings, is_listed = _recordings_of(series, curves)
        self.cutting = cutting = _settled(cutting, recordings, curves.rate, curves.time_unit)
        """With plain numbers in place of `auto`."""
        windowing = windowing_of_options(cutting, curves.rate, curves.time_unit, curves.is_dated)

        ends, self.unreadable = [], list(series.unreadable)
        for number in np.flatnonzero(is_listed).tolist():
            start, stop = recordings.offsets[number : number + 2].tolist()
            times = None if curves.times is None else curves.times[start:stop]
            stretch = Stretch(recordings.samples[start:stop], times, recordings.described.channels)
            own, damage = stretch.whole_windows(windowing, cutting)
            ends.append(start + own)
            if damage:
                name, file = recordings.names[number], recordings.files[number]
                self.unreadable.append(f"The recording {name} ({file}) {damage}")
        if not sum(map(len, ends)):
            raise DataError(self.unreadable[-1])
        super().__init__(recordings, windowing, np.concatenate(ends), is_centred=is_centred)

        columns = dict(self.columns)
        if cutting.remaining_life:
            to_end = recordings.offsets[self.owners + 1] - 1 - self.last_rows
            life = to_end + life_left_of(series, recordings, cutting.life_left)[self.owners]
            columns[LIFE_COLUMN] = np.minimum(life, cutting.remaining_life)
        self.record_table = replace(self.record_table, columns=columns, unlisted=series.unlisted)

    @property
    def settled_args(self) -> dict[str, Any]:
        """The loader's arguments with which other recordings are read and cut as these were."""
        reading, cutting = self._reading, self.cutting
        patterns = {name: reading.patterns.get(name) for name in reading.channels}
        return {
            "channels": patterns if reading.patterns else list(reading.channels),
            "time": reading.time,
            "id_column": reading.id_names[0] if len(reading.id_names) == 1 else None,
            "column_names": list(reading.options.column_names) or None,
            "sample_rate": self._series.curves.rate,
            "precision": self.signal.dtype,
        } | {name: getattr(cutting, name) for name in _SETTLED}

    def describe(self, usable: np.ndarray, targets: Sequence[str]) -> None:
        """Log how the recordings were read and cut, and which of them cannot be learned from."""
        windowing, reading, recordings = self.windowing, self._reading, self.recordings
        axis = f", over '{reading.time}'" if reading.time else ""
        log.info(f"Channels: {listed(reading.channels)}{axis}")
        if len(reading.id_names) == 1:
            log.info(f"Recordings: one for each '{reading.id_names[0]}'")
        if recordings.labels:
            log.info(f"Labels, and no channels: {listed(recordings.labels)}")
        log.info(
            f"Windows: {counted(windowing.size, 'sample')} every {windowing.stride:,}, of "
            f"{counted(len(np.unique(self.owners)), 'recording')}"
        )
        for name in self.columns.keys() & set(targets):
            if (is_unknown := is_missing(self.columns[name]) & usable).any():
                names = listed(recordings.names[np.unique(self.owners[is_unknown])], 3)
                count = counted(int(is_unknown.sum()), "window")
                log.warning(f"Left out: {count} of {names}, where {self.explain_empty(name)}")

    def explain_empty(self, name: str) -> str:
        if name != LIFE_COLUMN or not self.cutting.remaining_life:
            return f"'{name}' is empty."
        return (
            f"'{name}' is unknown, since the recording is not known to end in a failure. "
            f"{ARGS}.life_left says how long it went on, such as 0."
        )

    def explain_missing(self, name: str) -> str | None:
        if name in self.signal.channels:
            return f"'{name}' is a channel. If it is a label, name it in {ARGS}.labels."
        if name == LIFE_COLUMN:
            return f"{ARGS}.remaining_life=N adds the column '{name}', which is at most N."
        return self._series.explain_missing(name)


def windowing_of_options(
    cutting: Cutting, rate: float | None, unit: str, is_dated: bool
) -> Windowing:
    period = 1 / rate if rate else cutting.sample_period
    assert "auto" not in (cutting.window, cutting.stride, period)
    sizes = int(cutting.window), int(cutting.stride), cutting.baseline or 0
    return Windowing(*sizes, float(period) if period else None, unit if period else "", is_dated)


@dataclass(frozen=True)
class Stretch:
    """Some consecutive samples of one recording, or all of them."""

    samples: np.ndarray
    """(samples, channels)"""
    times: np.ndarray | None
    channels: tuple[str, ...]
    origin: int = 0
    """The number of the first sample in its recording."""
    seen: int = 0
    """How many of the samples an earlier stretch has had, and has looked for gaps in."""

    def whole_windows(self, windowing: Windowing, cutting: Cutting) -> tuple[np.ndarray, str]:
        """Return where the windows of a whole recording end, and what is wrong with it, if any."""
        ends, _, damage = self.windows(first_end(windowing), windowing, cutting)
        count, size, baseline = len(self.samples), windowing.size, windowing.baseline
        if count < max(size, baseline):
            limit = f"window of {size:,}" if count < size else f"baseline of {baseline:,}"
            return ends[:0], f"has {counted(count, 'sample')}, fewer than the {limit}."
        # Filling leaves a channel empty at the start only if it has no value at all.
        if cutting.fill_missing and not (is_given := np.isfinite(self.samples[0])).all():
            return ends[:0], f"has no value at all in '{self.channels[is_given.argmin()]}'."
        if not np.isfinite(self.samples[:baseline]).all():
            return ends[:0], damage
        if not len(ends) and not damage:
            damage = (
                f"has no {size:,} samples in a row, as a window needs, between its gaps in time. "
                f"A step back, or one over {ARGS}.max_step={cutting.max_step}, is a gap."
            )
        return ends, damage

    def windows(
        self, first: int, windowing: Windowing, cutting: Cutting
    ) -> tuple[np.ndarray, int, str]:
        """Return the rows at which windows end, that of the next one, and what is wrong, if any.

        The first would end at the row `first`. A window with a missing value is left out, unless
        that is filled, which happens in place.
        """
        count, size, stride = len(self.samples), windowing.size, windowing.stride
        if damage := self._damage_of_times(windowing, cutting):
            return np.zeros(0, int), first, damage
        gaps = self._gaps(cutting.max_step)
        gaps = gaps[gaps >= self.seen]
        firsts, stops = np.append(first, gaps + size - 1), np.append(gaps, count)
        ends = window_ends(firsts, stops, stride)
        following = max(firsts[-1], count + (firsts[-1] - count) % stride)

        bad = _rows_with_nan(self.samples)
        if len(bad) and cutting.fill_missing:
            return ends[ends >= _hold_last_values(self.samples, bad)], int(following), ""
        if len(bad):
            damage = self._damage_of_values(int(bad[0]), windowing)
        is_whole = bad.searchsorted(ends - size + 1) == bad.searchsorted(ends + 1)
        return ends[is_whole], int(following), damage

    def _gaps(self, max_step: float | str | None) -> np.ndarray:
        """Return the rows that follow a gap."""
        if self.times is None:
            return np.zeros(0, int)
        steps = np.diff(self.times)
        return np.flatnonzero((steps < 0) | (steps > float(max_step or np.inf))) + 1

    def _damage_of_times(self, windowing: Windowing, cutting: Cutting) -> str:
        if self.times is None:
            return ""
        if len(untimed := np.flatnonzero(is_missing(self.times))):
            return f"has no time at sample {self.origin + untimed[0]:,}."
        period = _usual_steps([self.times])[0] if len(self.times) > STEPS_FOR_PACE else None
        usual = cutting.sample_period
        if period and isinstance(usual, float) and not 1 / OTHER_PACE < period / usual < OTHER_PACE:
            unit = f" {windowing.unit}".rstrip()
            return (
                f"has a sample every {period:g}{unit}, and the others every {usual:g}{unit}, so "
                f"its windows would span another time. {ARGS}.sample_period=null accepts that."
            )
        return ""

    def _damage_of_values(self, row: int, windowing: Windowing) -> str:
        channel = self.channels[int(np.isfinite(self.samples[row]).argmin())]
        when = ""
        if self.times is not None:
            time = self.times[row]
            when = f" ({as_dates(time).item()})" if windowing.is_dated else f" (time {time:.15g})"
        return (
            f"has an empty, NaN or infinite '{channel}' at sample {self.origin + row:,}{when}. In "
            f"training, {ARGS}.fill_missing=true repeats the value before."
        )


def first_end(windowing: Windowing) -> int:
    """Return where a recording's first window ends. One window ends where the baseline does."""
    return windowing.size - 1 + max(windowing.baseline - windowing.size, 0) % windowing.stride


def _rows_with_nan(samples: np.ndarray) -> np.ndarray:
    found = [np.zeros(0, int)]
    for start in range(0, len(samples), ROWS_AT_ONCE):
        if not (is_given := np.isfinite(samples[start : start + ROWS_AT_ONCE])).all():
            found.append(start + np.flatnonzero(~is_given.all(axis=1)))
        unload(samples)
    return np.concatenate(found)


def _hold_last_values(samples: np.ndarray, rows: np.ndarray) -> int:
    """Fill each missing value of `rows` with the one before, or the first that its channel has.

    Returns the row by which every channel has had a value. No window may end before it.
    """
    complete = 0
    for channel in samples.T:
        missing = rows[~np.isfinite(channel[rows])]
        before = np.maximum.accumulate(np.where(np.diff(missing, prepend=-1) > 1, missing - 1, -1))
        leading = int((before < 0).sum())
        complete = max(complete, leading)
        if leading < len(channel):
            channel[missing] = channel[np.where(before < 0, leading, before)]
    return complete


def _recordings_of(series: SeriesSource, curves: LongCurves) -> tuple[Recordings, np.ndarray]:
    """Return the recordings with the columns of their table, and which of them that table lists."""
    assert curves.values is not None and curves.offsets is not None
    numbers = np.asarray(series.record_table.file_numbers)
    rows = np.full(len(curves.ids), -1)
    rows[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
    named = series.columns.keys() & set(series.reading.named)
    columns = {n: (series.column(n) if n in named else v)[rows] for n, v in series.columns.items()}
    recordings = Recordings(
        names=curves.ids.astype(str),
        offsets=curves.offsets,
        samples=curves.values,
        described=replace(series.fields[SIGNAL], dtype=curves.values.dtype.name),
        times=curves.times,
        labels=curves.labels,
        columns=columns,
        files=curves.files,
    )
    return recordings, rows >= 0


def _settled(
    cutting: Cutting, recordings: Recordings, rate: float | None, time_unit: str
) -> Cutting:
    """Replace each `auto` by a number. No label has a say in that."""
    period = step = None
    if recordings.times is not None:
        bounds = itertools.pairwise(recordings.offsets.tolist())
        period, step = _usual_steps([recordings.times[start:stop] for start, stop in bounds])
    if cutting.sample_period == "auto":
        cutting = replace(cutting, sample_period=period)
    if cutting.max_step == "auto":
        cutting = replace(cutting, max_step=step and float(f"{GAP_STEPS * step:.6g}"))
    if cutting.window == "auto":
        pace = 1 / rate if rate else period if time_unit == "s" else None
        cutting = replace(cutting, window=_window_for(recordings, cutting.baseline, pace))
    if cutting.stride == "auto":
        stride = stride_for(
            len(recordings.samples), int(cutting.window), bool(cutting.remaining_life)
        )
        cutting = replace(cutting, stride=stride)
    return cutting


def _usual_steps(times: list[np.ndarray]) -> tuple[float | None, float | None]:
    """Return the usual time from one sample to the next, and from one time stamp to the next.

    They differ where the stamps are coarser than the samples, as whole seconds are at 10 Hz.
    """
    steps = np.concatenate([np.diff(own[:ROWS_TO_PROBE]) for own in times])
    forward = steps[steps > 0]
    if not len(forward):
        return None, None
    step = float(np.median(forward))
    period = step * len(forward) / (len(forward) + np.count_nonzero(steps == 0))
    return float(f"{period:.6g}"), step


def _window_for(recordings: Recordings, baseline: int | None, seconds: float | None) -> int:
    """Return a size that is long enough for a spectrum of vibration, and short for a process.

    It spans a few cycles of any oscillation, but every recording and baseline holds many windows.
    `seconds` is the time between samples, if that is known.
    """
    lengths = np.diff(recordings.offsets)
    start = recordings.offsets[lengths.argmax()]
    cycle = _cycle(recordings.samples[start : start + min(lengths.max(), ROWS_TO_PROBE)])
    is_vibration = seconds <= FAST_SECONDS if seconds else bool(cycle)
    wanted = min(max(FOR_VIBRATION if is_vibration else FOR_PROCESS, 4 * cycle), LONGEST)
    typical = np.median(lengths)
    most = min(typical / (5 if len(lengths) >= 20 else 20), (baseline or lengths.sum()) / 32)
    most = min(most, lengths[lengths >= typical / 10].min())
    return int(max(min(wanted, most), SHORTEST))


def _cycle(samples: np.ndarray) -> float:
    """Return the samples in a cycle of the signal's strongest oscillation, or 0 if it has none.

    In an oscillating channel, the autocorrelation soon falls well below 0.
    """
    values = np.nan_to_num(samples.astype(float), posinf=0, neginf=0)
    values -= values.mean(axis=0)
    power = np.abs(np.fft.rfft(values, 2 * len(values), axis=0)) ** 2
    covariance = np.fft.irfft(power, axis=0)[: max(1, len(values) // 64)]
    dips = covariance < -0.3 * covariance[0]
    oscillates = dips.any(axis=0)
    if 2 * oscillates.sum() < max(1, np.count_nonzero(covariance[0])):
        return 0
    return 3 * float(np.median(dips.argmax(axis=0)[oscillates]))


def stride_for(samples: int, window: int, has_life: bool = False) -> int:
    """Return 1 for few samples, and else from a quarter of the window to all of it, as they grow.

    A remaining life is wanted at a recording's very last sample, so it keeps 1 for longer.

    >>> stride_for(20_000, 30), stride_for(1_000_000, 256), stride_for(1_000_000, 32)
    (1, 64, 32)
    """
    leeway = 10 if has_life else 1
    if samples <= leeway * min(DENSE_SAMPLES, DENSE_VALUES / window):
        return 1
    return min(max(window // 4, -(-samples // PLENTY_OF_WINDOWS)), window)


def life_left_of(
    series: SeriesSource, recordings: Recordings, given: float | str | None
) -> np.ndarray:
    """Return the samples from each recording's end to its failure, or NaN where that is unknown.

    `given` is a number for all, a column, or a file with a number on each line. With `auto`, the
    recordings ran to failure, but not those that the data sets aside for testing: a benchmark stops
    these early. With None, as for new data, none is known to have failed.
    """
    count = len(recordings.names)
    if isinstance(given, int | float):
        return np.full(count, float(given))
    if given is not None and given in recordings.columns:
        if recordings.columns[given].dtype.kind not in "iuf":
            raise ConfigError(f"the column '{given}' does not hold numbers.", LIFE_KEY)
        return recordings.columns[given].astype(float)

    marks = recordings.columns.get("split", np.full(count, "")).astype(str).tolist()
    is_tested = np.array([SPLIT_SPELLINGS.get(mark.casefold()) == "test" for mark in marks])
    # One file of test recordings has no column `split`, but is no more likely to end in failures.
    is_cut_short = is_tested | [split_in_name(file) == "test" for file in series.curves.files]
    life = np.where(is_cut_short | (given is None), np.nan, 0.0)
    files = series.layout.life_files
    if given and given != "auto":
        place = series.layout.location
        folder = place if place.is_dir() else place.parent
        if not (files := [folder / given])[0].is_file():
            raise ConfigError(f"'{given}' is neither a number, a column nor a file.", LIFE_KEY)
    if files:
        told = np.flatnonzero(is_tested) if is_tested.any() else np.arange(count)
        ends = np.concatenate([_numbers_in(file) for file in files])
        if len(ends) != len(told):
            raise DataError(
                f"{files[0]} gives the life left of {counted(len(ends), 'recording')}, but there "
                f"are {len(told):,}{' to test on' * bool(is_tested.any())}."
            )
        life[sorted(told, key=lambda number: _place(recordings.names[number]))] = ends
    return life


def _place(name: str) -> list[str]:
    """Return what puts `test/9` before `test/10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _numbers_in(path: Path) -> np.ndarray:
    """Return the number on each line, below a header if there is one."""
    with open_text(path) as file:
        lines = [line.strip() for line in file if line.strip()]
    lines = lines[1:] if lines and lines[0][0].isalpha() else lines
    try:
        return np.array(lines, float)
    except ValueError as error:
        raise DataError(f"{path} should have one number on each line ({error}).") from None
