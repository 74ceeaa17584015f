"""The samples of all files, grouped by record and put in order."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainrig.data.field import is_missing
from trainrig.data.options import ARGS
from trainrig.data.record_table import comparable
from trainrig.datasets.series.curves import LABEL_WORDS, SIGNAL, Curves, Reading, Rows
from trainrig.datasets.series.formats import READERS, suffix_of, text_of
from trainrig.datasets.series.layout import Layout
from trainrig.datasets.series.recordings import at_rate, read_recording, stated_rate
from trainrig.datasets.series.sheets import read_sheet
from trainrig.datasets.series.times import SECOND, time_names, without_clock_jumps
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.io.tables import Table, canonical_id, folded
from trainrig.io.tables.file import TableFile

MOST_HELD_BYTES = 2**30
"""Files of one record each that are larger in all are read twice, and not kept in memory."""


def read_curves(layout: Layout, reading: Reading) -> Curves:
    """Read the curves of all files. A file without ids is one record, named as the file is.

    Such files are read later, one at a time, unless they also hold a record's own values, which
    are looked for if there is no table of records.
    """
    files, with_columns = layout.samples, layout.table is None
    parts: dict[Path, Rows] = {}
    failures = []
    sample: Curves | None = None  # The first file's curve, if the others are left for later.
    each = reading
    for path in files:
        try:
            part = _read_rows(path, each, with_columns, is_alone=len(files) == 1)
        except DataError as error:
            failures.append(error)
            continue
        if not parts and reading.sample_rate == "auto":
            each = reading = replace(reading, sample_rate=part.rate)
        if not parts and part.ids is None and len(files) > 1:
            each = replace(reading, channels=reading.channels or part.channels)
            first = _joined({path: part}, layout.ids, reading)
            # A flat channel looks like a record's value, and only the other files can tell.
            clocks = set() if with_columns else {first.time, first.ordered_by}
            is_bare = first.columns.keys() <= clocks
            if is_bare and not ((with_columns and part.metadata) or stated_id(part, reading)):
                parts, sample, failures = dict.fromkeys(files, Rows({}, {})), first, []
                break
            if is_bare and sum(file.stat().st_size for file in files) > MOST_HELD_BYTES:
                sample = first
        parts[path] = Rows({}, {}, metadata=part.metadata) if sample else part
    if not parts:
        raise failures[0]
    names = {path: stated_id(part, reading) or layout.ids[path] for path, part in parts.items()}
    ids, keys = _named_after([path for path in parts if parts[path].ids is None], names)
    if sample:
        curves = replace(sample, ids=ids, keys=keys, files=[*parts], values=None, columns={})
    else:
        curves = _joined(parts, names, reading, layout.columns)
    columns = all_columns(curves, parts, layout, reading)
    return replace(curves, columns=columns, unreadable=[str(error) for error in failures])


def stated_id(rows: Rows, reading: Reading) -> str:
    """Return the file's scalar that `id_column` names, if there is one."""
    wanted = [folded(name) for name in reading.id_names]  # The default has two, and so fits none.
    return next((text_of(v) for name, v in rows.metadata.items() if [folded(name)] == wanted), "")


def all_columns(
    curves: Curves, parts: Mapping[Path, Rows], layout: Layout, reading: Reading
) -> dict[str, np.ndarray]:
    """Return the records' columns: from their rows, their files' scalars and their paths."""
    metadata = {path: part.metadata for path, part in parts.items()}
    own = _columns_of(curves.files, metadata, reading) | dict(curves.columns)
    of_paths = _columns_of(curves.files, layout.columns, reading)
    # A path outranks the file, unless all say the same: the only folder may be called `curves`.
    return (
        of_paths
        | own
        | {n: values for n, values in of_paths.items() if (values != values[0]).any()}
    )


def read_curve(path: Path, reading: Reading, curves: Curves) -> np.ndarray:
    """Return the (samples, channels) of a file that is one record, in the form of `curves`."""
    reading = replace(reading, channels=curves.channels, time=curves.time, sample_rate=curves.rate)
    try:
        return one_curve(path, _read_rows(path, reading, False, False), reading, curves.units)
    except DataError as error:
        raise DamagedRecordError(str(error)) from error


def channels_left_out(curves: Curves, reading: Reading) -> list[str]:
    """Return what the last of the records' own files would give as further channels."""
    path, reading = curves.files[-1], replace(reading, constant_channels=False)
    if len(set(curves.files)) == len(curves.ids):
        with suppress(DataError):  # A damaged file is named when its record is read.
            last = _joined({path: _read_rows(path, reading, True, False)}, {path: "last"}, reading)
            return [name for name in last.channels if name not in curves.units]
    return []


def one_curve(path: Path, rows: Rows, reading: Reading, units: Mapping[str, str]) -> np.ndarray:
    """Return the rows of one record as (samples, channels). `units` has each channel's unit."""
    read = _joined({path: rows}, {path: path.stem}, reading)
    require_units(path, read.units, units)
    if len(read.ids) > 1:
        raise DataError(f"it holds the records {listed(read.ids)}, unlike other files.")
    assert read.values is not None
    return read.values[:, [list(read.units).index(name) for name in units]]


def _read_rows(path: Path, reading: Reading, with_columns: bool, is_alone: bool) -> Rows:
    if suffix_of(path) in READERS:
        rows = read_recording(path, reading)
    else:
        rows = read_sheet(path, reading, with_columns, is_alone)
        rows = replace(rows, rate=stated_rate(rows.metadata))
    is_timed = reading.time or rows.time
    if rows.ids is None and not is_timed and isinstance(reading.sample_rate, int | float):
        return at_rate(rows, reading.sample_rate)
    return rows


def _named_after(files: Sequence[Path], names: Mapping[Path, str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the keys that the `names` of the files give."""
    written = [names[path] for path in files]
    first: dict[int | str, Path] = {}
    for path, name in zip(files, written, strict=True):
        if first.setdefault(key := canonical_id(name), path) != path:
            raise DataError(f"{first[key]} and {path} are both the record {key}.")
    keys = np.array(list(first))
    return keys if keys.astype(str).tolist() == written else np.array(written), keys


class _Scalars(TableFile):
    """The scalars of several files as a table with a row for each, so that they are typed alike."""

    def __init__(self, rows: Mapping[Path, Mapping[str, Any]]) -> None:
        self._files, self._rows = list(rows), list(rows.values())
        self.path, self.header_place = self._files[0], str(self._files[0])
        self.header = [*dict.fromkeys(name for row in self._rows for name in row if name != SIGNAL)]

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        columns = [[row.get(self.header[place]) for row in self._rows] for place in places]
        return [
            pa.chunked_array([cells])
            if {*map(type, cells)} - {type(None)} in ({float}, {int, float})
            else pa.chunked_array(
                [["" if cell is None else text_of(cell) for cell in cells]], "string"
            )
            for cells in columns
        ]

    def locate(self, row: int) -> str:
        return str(self._files[row])

    def first_cells(self) -> list[str]:
        return [cell for cell in self._rows[0].values() if isinstance(cell, str)]


def _columns_of(
    files: Sequence[Path], scalars: Mapping[Path, Mapping[str, Any]], reading: Reading
) -> dict[str, np.ndarray]:
    """Return the scalars of each record's file as columns, read as a table's cells would be."""
    if not any(scalars.values()) or not (file := _Scalars(scalars)).header:
        return {}
    table = Table(file, (), reading.kinds, reading.named, False, reading.options)
    table.load(table.names)
    for name in table.loaded.keys() & set(reading.named):
        table.refuse_doubts(name)
    numbers = {path: number for number, path in enumerate(scalars)}
    rows = np.array([numbers[path] for path in files])
    return {name: values[rows] for name, values in table.loaded.items()}


class _AllRows:
    """The rows of several files, one after the other, grouped by record in the order of the ids."""

    def __init__(self, parts: Mapping[Path, Rows], names: Mapping[Path, str]) -> None:
        self.parts, self.paths = parts, list(parts)
        self.first = parts[self.paths[0]]
        if not self.first.columns:
            raise DataError(f"{self.paths[0]} has no column but the id, so no field '{SIGNAL}'.")
        runs = [self._runs(path, part, names) for path, part in parts.items()]
        ids, keys, lengths = zip(*runs, strict=True)
        self.keys, first_run, record_of_run = np.unique(
            np.concatenate(comparable(*keys)), return_index=True, return_inverse=True
        )
        self.ids, sizes = np.concatenate(comparable(*ids))[first_run], np.concatenate(lengths)
        file_of_run = np.repeat(np.arange(len(parts)), list(map(len, keys)))
        self.files = [self.paths[file] for file in file_of_run[first_run]]
        self.spans = np.unique(record_of_run * len(parts) + file_of_run)
        """A number for each pair of a record and a file that has rows of it."""
        self.offsets = np.append(0, np.cumsum(np.bincount(record_of_run, sizes))).astype(int)
        self.record = np.repeat(record_of_run, sizes)
        self.order: np.ndarray | slice = slice(None)
        """The rows as grouped. A slice, which copies nothing, while that is the files' order."""
        if (np.diff(record_of_run) < 0).any():
            self.order = np.argsort(self.record, kind="stable")
            self.record = self.record[self.order]

    def column(self, name: str) -> np.ndarray:
        """Return one column of all files, grouped by record."""
        for path, part in self.parts.items():
            if name not in part.columns:
                raise DataError(
                    f"{path} lacks the column '{name}' of {self.paths[0].name}. {ARGS}.channels "
                    "chooses the channels, and may give a shell pattern for each."
                )
            require_units(path, part.units, {name: self.first.units[name]})
        columns = [part.columns[name] for part in self.parts.values()]
        if len({column.dtype.kind in "biuf" for column in columns}) > 1:
            columns = [column.astype(str) for column in columns]
        return (np.concatenate(columns) if len(columns) > 1 else columns[0])[self.order]

    def sort_by(self, name: str, is_guess: bool) -> np.ndarray:
        """Put each record's rows in the order of the time `name`, and return that column."""
        times = self.column(name)
        if times.dtype.kind in "UO":
            raise DataError(f"'{name}' holds times in {self.paths[0]}, but not in every file.")
        times = without_clock_jumps(times, self.record) if times.dtype.kind == "M" else times
        is_inside = self.record[1:] == self.record[:-1]
        goes_back = (times[1:] < times[:-1]) & is_inside
        if not goes_back.any():
            return times
        by_time = np.lexsort((times, self.record))
        self.order = np.arange(len(times))[self.order][by_time]
        file = np.repeat(np.arange(len(self.parts)), list(map(len, self.parts.values())))[
            self.order
        ]
        records = len(self.ids)
        turns = np.bincount(self.record[1:], (np.diff(file) != 0) & is_inside, records)
        if (is_mixed := turns >= np.bincount(self.spans // len(self.parts))).any():
            raise self.in_two_files(int(is_mixed.argmax()), f"with a '{name}' that starts again")
        if is_guess:
            # Rows that were shuffled go back often. A few stretches that overlap may be steps.
            stretch = np.cumsum(np.append(False, goes_back))[by_time]
            turns = np.bincount(self.record[1:], (np.diff(stretch) != 0) & is_inside, records)
            backs = np.bincount(self.record[1:], goes_back, records)
            is_doubtful = (np.bincount(self.record, is_missing(times)) > 0) | (name == "t")
            if (is_unclear := (turns > 4 * backs) | (is_doubtful & (backs > 0))).any():
                record = int(is_unclear.argmax())
                raise DataError(
                    f"'{name}' goes back within the record {self.ids[record]} of "
                    f"{self.files[record]}. To order the samples by it, set {ARGS}.time={name}. To "
                    f"keep the file's order, set {ARGS}.time=null."
                )
        return times[by_time]

    def in_two_files(self, record: int, how: str) -> DataError:
        owner, files = np.divmod(self.spans, len(self.parts))
        names = listed(self.paths[file] for file in files[owner == record])
        return DataError(
            f"The id {self.ids[record]} is in several files, {how}: {names}. If they hold "
            "different records, give each an id of its own."
        )

    @staticmethod
    def _runs(path: Path, part: Rows, names: Mapping[Path, str]) -> tuple[np.ndarray, ...]:
        """Return the id, the key and the length of each run of rows that have one id."""
        if part.ids is None or part.keys is None:
            return *_named_after([path], names), np.array([len(part)])
        starts = np.flatnonzero(np.append(True, part.keys[1:] != part.keys[:-1]))
        return part.ids[starts], part.keys[starts], np.diff(starts, append=len(part))


def _joined(
    parts: Mapping[Path, Rows],
    names: Mapping[Path, str],
    reading: Reading,
    of_paths: Mapping[Path, Mapping[str, str]] | None = None,
) -> Curves:
    """Group the rows by record, in the order of the ids and then of the time."""
    rows = _AllRows(parts, names)
    first, path, record, starts = rows.first, rows.paths[0], rows.record, rows.offsets[:-1]
    if of_paths:
        for owner, file in zip(*np.divmod(rows.spans, len(parts)), strict=True):
            if of_paths[rows.paths[file]] != of_paths[rows.files[owner]]:
                raise rows.in_two_files(owner, "whose paths say different things of it")
    time = reading.time or first.time
    clock = time or _found_time(rows, reading)
    columns: dict[str, np.ndarray] = {}
    if clock:
        times = rows.sort_by(clock, is_guess=not time)
        columns |= {clock: times[starts]} if times.dtype.kind == "M" else {}
        # If the user has chosen no channels, a time that never repeats becomes their axis.
        is_repeated = (times[1:] == times[:-1]) & (record[1:] == record[:-1])
        time = time or (None if reading.channels or is_repeated.any() else clock)
    no_columns, channels = dict(first.unreadable), reading.channels or first.channels
    settled = [*channels, *([clock] if clock in columns or clock not in reading.named else [])]
    for name in [name for name in first.columns if name not in settled]:
        values = rows.column(name)
        if (differs := _differs(values, values[starts][record])).any():
            no_columns[name] = (
                f"'{name}' varies within the record {rows.ids[record[differs.argmax()]]} of "
                f"{path}, so it is not a value of a record."
            )
        else:
            columns[name] = values[starts]

    varying = [name for name in first.columns if name in no_columns and name not in reading.kinds]
    as_text = first.numbers_as_text(varying)
    channels = channels or _default_channels(path, first, reading, columns, clock)
    units = {name: first.units[name] for name in ([time, *channels] if time else channels)}
    samples = np.empty((len(record), len(units)))
    for place, name in enumerate(units):
        values = times if name == time else rows.column(name)
        if values.dtype.kind == "M":
            values, units[name] = (values - values[starts][record]) / SECOND, "s"
        elif values.dtype.kind in "UO":
            raise DataError(f"'{name}' holds numbers in {path}, but not in every file.")
        samples[:, place] = values
    rate = None if time or reading.sample_rate == "auto" else reading.sample_rate
    return Curves(
        ids=rows.ids,
        keys=rows.keys,
        files=rows.files,
        units=units,
        time=time,
        values=samples,
        offsets=rows.offsets,
        columns=columns,
        no_columns=no_columns,
        rate=rate,
        ordered_by=None if time else clock,
        other_data=first.other_data,
        as_text=as_text,
    )


def _found_time(rows: _AllRows, reading: Reading) -> str | None:
    """Return the first column that has a time's name, in all files, and varies within a record."""
    for name in time_names(rows.first.units) if reading.finds_time else ():
        if name not in reading.channels and all(name in p.columns for p in rows.parts.values()):
            values = rows.column(name)
            ends = values[rows.offsets[:-1]], values[rows.offsets[1:] - 1]
            if values.dtype.kind in "iufM" and (
                _differs(*ends).any() or _differs(values, ends[0][rows.record]).any()
            ):
                return name
    return None


def _differs(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (values != others) & ~(is_missing(values) & is_missing(others))


def _default_channels(
    path: Path, rows: Rows, reading: Reading, per_record: Mapping[str, np.ndarray], time: str | None
) -> list[str]:
    """Return the columns of numbers, other than the labels and process parameters of a record.

    Those are constant within each record. But a number that is the same in all records may be a
    sensor at rest, whose waking a detector must see.
    """
    taken = {time, "split", *reading.named}
    numbers = [n for n, v in rows.columns.items() if v.dtype.kind in "biuf" and n not in taken]
    if not numbers:
        raise DataError(
            f"{path} has no column of numbers for the field '{SIGNAL}'. Its columns are: "
            f"{listed(rows.columns)}. {ARGS}.channels names them."
        )
    resting = {
        name
        for name, values in per_record.items()
        if reading.constant_channels
        and (values == values[0]).all()
        and values.dtype.kind in "if"
        and not LABEL_WORDS & set(folded(name).split("_"))
    }
    return [name for name in numbers if name not in per_record or name in resting] or numbers


def require_units(path: Path, found: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    for name, unit in wanted.items():
        if unit and found[name] not in ("", unit):
            raise DataError(f"{path} has '{name}' in {found[name]}, and other files in {unit}.")
