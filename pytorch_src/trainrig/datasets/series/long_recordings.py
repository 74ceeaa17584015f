"""The samples of long recordings, read piece by piece into one array and put in order."""

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np

from trainrig.data.batch import Rows as RunsOfRows
from trainrig.data.batch import pointers
from trainrig.data.field import dates_as_seconds, is_missing
from trainrig.data.record_table import comparable
from trainrig.data.windows import Runs, as_dates, unload
from trainrig.datasets.series import ucr
from trainrig.datasets.series.curves import Curves, Reading, Rows
from trainrig.datasets.series.layout import Layout
from trainrig.datasets.series.long_files import CELLS_AT_ONCE, is_label, read_pieces, with_roles
from trainrig.datasets.series.samples import all_columns, require_units, stated_id
from trainrig.datasets.series.steps import needs_float64
from trainrig.datasets.series.times import without_clock_jumps
from trainrig.errors import DataError, RunError
from trainrig.io.files import cache_root
from trainrig.io.tables import canonical_id

MOST_HELD_BYTES = 2**26
"""More samples than this are kept in a temporary file, which is mapped."""


@dataclass(frozen=True)
class LongCurves(Curves):
    """Long recordings. `values` has the model's precision, and holds the channels alone."""

    reading: Reading = field(default_factory=Reading)
    """The user's options, with what the first file has settled."""
    times: np.ndarray | None = None
    """One for each sample, in float64. Dates are seconds since 1970."""
    time_unit: str = ""
    is_dated: bool = False
    labels: Mapping[str, Runs] = field(default_factory=dict)
    """The columns that are no channels, and vary within a recording."""


def read_long_recordings(layout: Layout, reading: Reading, precision: str) -> LongCurves:
    """Read all files. One that cannot be read is left out, and listed as `unreadable`."""
    if all(map(ucr.is_ucr, layout.samples)):
        found = ucr.read_ucr(layout.samples, reading.channels, False)
        assert found.values is not None
        values = found.values.astype("float32" if precision == "auto" else precision)
        reading = replace(reading, channels=found.channels)
        return LongCurves(**vars(replace(found, values=values)), reading=reading)
    files, failures, is_alone = None, [], len(layout.samples) == 1
    for path in layout.samples:
        try:
            files = files or _Files(with_roles(path, reading, is_alone), precision)
            files.add(path, layout.ids[path], is_alone)
        except DataError as error:
            failures.append(error)
    if not files or not files.firsts:
        raise failures[0]
    curves = files.as_curves(layout, finds_parameters=not reading.channels)
    columns = all_columns(curves, files.firsts, layout, files.reading)
    return replace(curves, columns=columns, unreadable=list(map(str, failures)))


class _Spool:
    """An array that grows at its end: in memory at first, and then in a file without a name."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._held = 0

    def append(self, values: np.ndarray) -> None:
        self._parts.append(np.ascontiguousarray(values))
        self._dtype, self._row = values.dtype, values.shape[1:]
        self._held += values.nbytes
        if self._held <= MOST_HELD_BYTES:
            return
        try:
            cache_root().mkdir(parents=True, exist_ok=True)
            self._file = self._file or tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
            while self._parts:
                self._file.write(self._parts.pop(0).data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the recordings' samples in {cache_root()} ({error.strerror}). "
                "TRAINRIG_CACHE sets another folder."
            ) from error

    def finished(self) -> np.ndarray:
        if self._file is None:
            return np.concatenate(self._parts)
        with self._file:
            return np.asarray(np.memmap(self._file, self._dtype, "r+")).reshape(-1, *self._row)


class _Tape:
    """Samples with their times and labels, which are appended piece by piece."""

    def __init__(self) -> None:
        self.rows, self._samples, self._times = 0, _Spool(), _Spool()
        self._labels: list[tuple[int, dict[str, Runs]]] = []

    def append(
        self, samples: np.ndarray, times: np.ndarray | None, labels: Mapping[str, np.ndarray]
    ) -> None:
        self._labels.append((self.rows, {n: Runs.of(v, self.rows) for n, v in labels.items()}))
        self._samples.append(samples)
        self._has_times = times is not None
        if times is not None:
            self._times.append(times)
        self.rows += len(samples)

    def finished(self) -> tuple[np.ndarray, np.ndarray | None, dict[str, Runs]]:
        names = dict.fromkeys(name for _, piece in self._labels for name in piece)
        times = self._times.finished() if self._has_times else None
        return self._samples.finished(), times, {name: self._label(name) for name in names}

    def _label(self, name: str) -> Runs:
        """Join a label's pieces. It is empty in those that lack it, such as an unlabelled file."""
        found = {first: piece[name] for first, piece in self._labels if name in piece}
        found = {n: runs for n, runs in found.items() if not is_missing(runs.values).all()}
        kinds = {runs.values.dtype.kind for runs in found.values()}
        empty = np.array([np.nan] if kinds <= set("biuf") else [""])
        empty = empty.astype("datetime64[us]") if kinds == {"M"} else empty
        parts = [found.get(first) or Runs(np.array([first]), empty) for first, _ in self._labels]
        values = [
            part.values.astype(str) if empty.dtype.kind == "U" else part.values for part in parts
        ]
        joined = Runs.of(np.concatenate(values))
        return Runs(np.concatenate([part.starts for part in parts])[joined.starts], joined.values)


@dataclass(frozen=True)
class _Spans:
    """The rows of one piece on the tape: a run of them for each id."""

    file: Path
    ids: np.ndarray
    keys: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


class _Files:
    """Collects the files' rows on a tape, and then tells the recordings apart."""

    def __init__(self, reading: Reading, precision: str) -> None:
        self.reading, self._precision, self._tape = reading, precision, _Tape()
        self.firsts: dict[Path, Rows] = {}
        """The first piece of each file that has been read to its end, without its columns."""
        self._spans: list[_Spans] = []
        self._units: Mapping[str, str] = {}
        self._as_text: dict[str, str] = {}
        self._restless: set[str] = set()
        """Columns that nobody named, and that change too often to be worth keeping."""

    def add(self, path: Path, name: str, is_alone: bool) -> None:
        spans, first = [], None
        for rows in read_pieces(path, self.reading, is_alone):
            if not self.firsts and first is None:
                known = {*self.reading.named, *self.reading.kinds}
                self._as_text = rows.numbers_as_text(n for n in rows.columns if n not in known)
            first = first or replace(rows, columns={"": np.zeros(1)}, ids=None, keys=None)
            spans.append(self._append(path, stated_id(rows, self.reading) or name, rows))
        assert first is not None
        self._spans += spans
        self.firsts[path] = first

    def as_curves(self, layout: Layout, finds_parameters: bool) -> LongCurves:
        samples, times, labels = self._tape.finished()
        labels = {name: runs for name, runs in labels.items() if name not in self._restless}
        starts, counts = (np.concatenate([getattr(s, n) for s in self._spans]) for n in _EXTENTS)
        ids, keys, files, owners = self._recordings(layout, times, starts, counts)
        offsets = pointers(np.bincount(owners, counts).astype(np.int64))
        by_owner = owners.argsort(kind="stable")
        order = _order(
            starts[by_owner], counts[by_owner], len(samples), offsets, times, self._dated
        )

        channels = list(self.reading.channels)
        parameters = _parameters(samples, starts, counts, owners) if finds_parameters else {}
        columns = {channels[place]: values for place, values in parameters.items()}
        kept = [place for place in range(len(channels)) if place not in parameters]
        if order is not None or parameters:
            order = np.arange(len(samples)) if order is None else order
            samples, times, labels = _rearranged(samples, times, labels, order, kept)
        steady = [name for name, runs in labels.items() if np.isin(runs.starts, offsets).all()]
        columns |= {name: labels.pop(name).at(offsets[:-1]) for name in steady}

        reading = replace(self.reading, channels=[channels[place] for place in kept])
        return LongCurves(
            ids=ids,
            keys=keys,
            files=files,
            units={name: self._units[name] for name in reading.channels},
            time=reading.time,
            values=samples,
            offsets=offsets,
            columns=columns,
            rate=None if reading.sample_rate == "auto" else reading.sample_rate,
            other_data=next(iter(self.firsts.values())).other_data,
            as_text={name: cell for name, cell in self._as_text.items() if name not in steady},
            reading=reading,
            times=times,
            time_unit="s" if self._dated or not reading.time else self._units[reading.time],
            is_dated=self._dated,
            labels=labels,
        )

    def _append(self, path: Path, name: str, rows: Rows) -> _Spans:
        """Put a piece on the tape, with the rows of each id together."""
        reading, columns = self.reading, dict(rows.columns)
        reading.require_curve(path, columns)
        times = columns.pop(reading.time) if reading.time else None
        channels = [columns.pop(channel) for channel in reading.channels]
        is_dated = times is not None and times.dtype.kind == "M"
        if not self._units:
            self._units, self._dated = {n: rows.units[n] for n in reading.curve}, is_dated
        require_units(path, rows.units, self._units)
        if is_dated != self._dated:
            raise DataError(f"'{reading.time}' holds dates in only some files, unlike in {path}.")
        if self._precision == "auto":
            self._precision = "float64" if needs_float64(np.stack(channels, 1)) else "float32"

        order: np.ndarray | slice = slice(None)
        ids, keys, firsts = np.array([name]), np.array([canonical_id(name)]), np.zeros(1, int)
        if rows.ids is not None and rows.keys is not None:
            _, seen, owners = np.unique(rows.keys, return_index=True, return_inverse=True)
            order = seen[owners].argsort(kind="stable")
            firsts = np.flatnonzero(np.diff(owners[order], prepend=-1))
            ids, keys = rows.ids[order[firsts]], rows.keys[order[firsts]]
        counts = np.diff(firsts, append=len(rows))
        spans = _Spans(path, ids, keys, self._tape.rows + firsts, counts)
        with np.errstate(over="ignore"):  # What overflows is infinite, and named as such later.
            samples = np.stack(channels, axis=1, dtype=self._precision)[order]
        times = None if times is None else dates_as_seconds(times[order]).astype(float)
        self._tape.append(samples, times, self._labels({n: v[order] for n, v in columns.items()}))
        return spans

    def _labels(self, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name in columns.keys() - {*self.reading.named, *self._restless}:
            values = columns[name]
            is_restless = 2 * len(Runs.of(values).starts) > len(values) + 2
            self._restless |= {name} if is_restless and not is_label(name, values) else set()
        return {name: values for name, values in columns.items() if name not in self._restless}

    def _recordings(
        self, layout: Layout, times: np.ndarray | None, starts: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[Path], np.ndarray]:
        """Return each recording's id, key and first file, and the recording of each span.

        An id in several files is one recording if its time goes on from file to file. Otherwise
        each file has its own, such as the engine 1 of `train.txt` and that of `test.txt`.
        """
        paths = [spans.file for spans in self._spans for _ in spans.ids]
        ids = np.concatenate(comparable(*(spans.ids for spans in self._spans)))
        keys = np.concatenate(comparable(*(spans.keys for spans in self._spans)))
        periods: dict[object, dict[Path, tuple[float, float]]] = {}
        for key, path, start, count in zip(keys.tolist(), paths, starts, counts, strict=True):
            own = np.zeros(1) if times is None else times[start : start + count]
            low, high = periods.setdefault(key, {}).get(path, (np.inf, -np.inf))
            periods[key][path] = min(low, own.min()), max(high, own.max())
        if not all(_goes_on(by_file, layout) for by_file in periods.values()):
            ids = keys = np.array(
                [f"{layout.ids[p]}/{id}" for p, id in zip(paths, ids, strict=True)]
            )
        _, seen, owners = np.unique(keys, return_index=True, return_inverse=True)
        firsts, owners = np.unique(seen[owners], return_inverse=True)
        return ids[firsts], keys[firsts], [paths[first] for first in firsts], owners


_EXTENTS = ("starts", "counts")


def _goes_on(periods: Mapping[Path, tuple[float, float]], layout: Layout) -> bool:
    """Return whether the files that share an id follow each other in time, and are alike."""
    said = [layout.columns.get(path) for path in periods]
    in_turn = itertools.pairwise(sorted(periods.values()))
    return said.count(said[0]) == len(said) and all(a[1] < b[0] for a, b in in_turn)


def _order(
    starts: np.ndarray,
    counts: np.ndarray,
    rows: int,
    offsets: np.ndarray,
    times: np.ndarray | None,
    is_dated: bool,
) -> np.ndarray | None:
    """Return the tape's rows by recording and then by time, or None if it is in that order.

    A clock that starts again, or is set back, leaves the rows as they were logged.
    """
    is_grouped = np.array_equal(pointers(counts), np.append(starts, rows))
    order = None if is_grouped else RunsOfRows(starts, counts).index
    for start, stop in itertools.pairwise(offsets.tolist()) if times is not None else ():
        own = times[start:stop] if order is None else times[order[start:stop]]  # type: ignore[index]
        if not (own[1:] < own[:-1]).any() or not np.isfinite(own).all():
            continue
        own = without_clock_jumps(as_dates(own), np.zeros(len(own), int)) if is_dated else own
        by_time, goes_back = own.argsort(kind="stable"), own[1:] < own[:-1]
        # Shuffled rows go back often. A few stretches that would interleave were logged in turn.
        turns = np.count_nonzero(np.diff(np.cumsum(np.append(False, goes_back))[by_time]))
        if 0 < turns <= 4 * goes_back.sum():
            order = np.arange(rows) if order is None else order
            order[start:stop] = order[start:stop][by_time]
    return order


def _parameters(
    samples: np.ndarray, starts: np.ndarray, counts: np.ndarray, owners: np.ndarray
) -> dict[int, np.ndarray]:
    """Return, by its place, each column that differs between recordings but within none."""
    values = samples[starts[np.unique(owners, return_index=True)[1]]]
    places = np.flatnonzero((values != values[0]).any(axis=0))
    for start, count, owner in zip(starts, counts, owners, strict=True):
        if len(places):
            is_steady = (samples[start : start + count, places] == values[owner, places]).all(
                axis=0
            )
            places = places[is_steady]
    is_all = len(places) == samples.shape[1]
    # Through text, a float32 becomes the number that the file had.
    return {} if is_all else {int(n): values[:, n].astype(str).astype(float) for n in places}


def _rearranged(
    samples: np.ndarray,
    times: np.ndarray | None,
    labels: Mapping[str, Runs],
    order: np.ndarray,
    channels: Sequence[int],
) -> tuple[np.ndarray, np.ndarray | None, dict[str, Runs]]:
    tape = _Tape()
    for rows in np.array_split(order, 1 + samples.size // CELLS_AT_ONCE):
        own = {name: runs.at(rows) for name, runs in labels.items()}
        tape.append(samples[rows][:, channels], None if times is None else times[rows], own)
        unload(samples)
    return tape.finished()
