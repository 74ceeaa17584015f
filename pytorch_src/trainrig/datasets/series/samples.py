"""Tables with a row per sample."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainrig.data.field import is_missing
from trainrig.data.options import ARGS
from trainrig.data.record_table import comparable
from trainrig.datasets.series.curves import Curves, Reading
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.tables import Table, canonical_id
from trainrig.io.tables.header import folded

_WITH_UNIT = re.compile(r"(.*\S)\s*(?:\((.+)\)|\[(.+)\])")
_ROW_NUMBERS = re.compile(r"Unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class _Rows:
    """The samples of one file, in its order."""

    ids: np.ndarray
    keys: np.ndarray
    starts: np.ndarray
    """Each of `ids` and `keys` holds from this row until the next start."""
    is_numbered: bool
    """Whether the ids are the file's own, rather than its name."""
    columns: dict[str, np.ndarray]
    units: dict[str, str]
    unreadable: dict[str, str]


def read_curves(files: Sequence[Path], reading: Reading, with_columns: bool) -> Curves:
    """The curves of `files`. A file without an id column is one record, named as the file is.

    Such files are read later, one at a time, unless they also hold a record's own values.
    `with_columns` looks for those.
    """
    parts, failures = {}, []
    for path in files:
        try:
            parts[path] = _read_rows(path, reading, with_columns)
        except DataError as error:
            failures.append(error)
            continue
        if len(parts) == 1 and len(files) > 1 and not parts[path].is_numbered:
            first = _joined(parts, reading)
            # A flat channel looks like a record's value, and only the other files can tell.
            if not first.columns.keys() - (set() if with_columns else {reading.time}):
                ids, keys = _named_after(files)
                return Curves(ids, keys, files, first.units, first.time)
    if not parts:
        raise failures[0]
    _named_after([path for path, part in parts.items() if not part.is_numbered])
    return replace(_joined(parts, reading), unreadable=[str(error) for error in failures])


def read_curve(path: Path, reading: Reading, units: Mapping[str, str]) -> np.ndarray:
    """(samples, channels) of a file that is one record. `units` has each channel's unit."""
    reading = replace(reading, channels=[name for name in units if name != reading.time])
    try:
        curves = _joined({path: _read_rows(path, reading, with_columns=False)}, reading)
        _require_units(path, curves.units, units)
    except DataError as error:
        raise DamagedRecordError(str(error)) from error
    if len(curves.ids) > 1:
        raise DamagedRecordError(f"it holds the records {listed(curves.ids)}, unlike other files.")
    assert curves.values is not None
    return curves.values


def _named_after(files: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the keys that the files' names give."""
    stems = [Path(path.name.removesuffix(".gz")).stem for path in files]
    first: dict[int | str, Path] = {}
    for path, stem in zip(files, stems, strict=True):
        if first.setdefault(key := canonical_id(stem), path) != path:
            raise DataError(f"{first[key]} and {path} are both the record {key}.")
    keys = np.array(list(first))
    return keys if keys.astype(str).tolist() == stems else np.array(stems), keys


def _read_rows(path: Path, reading: Reading, with_columns: bool) -> _Rows:
    table = reading.open(path)
    if all(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", name, re.IGNORECASE) for name in table.names):
        raise DataError(f"{path} has no header. Its first line should name the channels.")
    headers = _by_name(table, reading)
    curve = [name for name in (reading.time, *(reading.channels or ())) if name]
    if missing := [name for name in curve if name not in headers]:
        raise DataError(
            f"{path} has no column {listed(map(repr, missing))}, which the field 'signal' needs. "
            f"{suggestion(missing[0], headers)}"
        )
    others = [] if reading.channels and not with_columns else sorted(headers.keys() - set(curve))
    unreadable = _load(table, [headers[n][0] for n in curve], [headers[n][0] for n in others])
    if not len(table):
        raise DataError(f"{path} has no samples.")
    columns = {n: table.loaded[h] for n, (h, _) in headers.items() if h in table.loaded}
    for name, (header, _) in headers.items():
        # A stray word in a column of numbers must not drop that channel in silence.
        is_doubted = not reading.channels and header in table.doubts and name not in reading.named
        is_time = name == reading.time and columns[name].dtype.kind == "M"
        if (name in curve or is_doubted) and columns[name].dtype.kind in "UOM" and not is_time:
            if is_doubted or name == reading.time:
                table.refuse_doubts(header)
            columns[name] = reading.open(path, {header: "number"}).columns[header]
            if columns[name].dtype == object:
                raise DataError(f"{path}: '{header}' holds arrays. Try data_loader=table.")

    starts = np.flatnonzero(np.append(True, table.keys[1:] != table.keys[:-1]))
    # A column called `id` or `index` whose values never repeat just counts the samples.
    is_counter = len(reading.id_names) > 1 and len(np.unique(table.keys[starts])) == len(table)
    is_numbered = table.id_column is not None and not is_counter
    ids, keys = (table.ids[starts], table.keys[starts]) if is_numbered else _named_after([path])
    units = {name: headers[name][1] for name in columns}
    return _Rows(ids, keys, starts[: len(ids)], is_numbered, columns, units, unreadable)


def _by_name(table: Table, reading: Reading) -> dict[str, tuple[str, str]]:
    """Each column's header and unit, by its name as the config spells it.

    `torque (N m)` is `torque`, unless the config names it in full or another has the same stem.
    """
    given = [reading.time, *(reading.channels or ()), *reading.named]
    spelled = {folded(name): name for name in given if name}
    headers = [n for n in table.names if n != table.id_column and not _ROW_NUMBERS.fullmatch(n)]
    found = [_WITH_UNIT.fullmatch(header) for header in headers]
    stems = [folded(match[1] if match else h) for h, match in zip(headers, found, strict=True)]
    named = {}
    for header, match, stem in zip(headers, found, stems, strict=True):
        name, unit = header, ""
        if match and stems.count(stem) == 1 and folded(header) not in spelled:
            name, unit = match[1], (match[2] or match[3]).strip()
        named[name if name in given else spelled.get(folded(name), name)] = header, unit
    return named


def _load(table: Table, needed: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Read the columns, in one pass if all can be read. Returns why any of `others` cannot."""
    others = [name for name in others if not table.is_list(name)]
    try:
        table.load([*needed, *others])
    except DataError:
        table.load([*needed, table.names[0]])
    unreadable = {}
    for name in others:
        try:
            table.load([name])
        except DataError as error:
            unreadable[name] = str(error)
    return unreadable


def _joined(parts: Mapping[Path, _Rows], reading: Reading) -> Curves:
    """Group the rows by record, in the order of the ids and then of the time."""
    (first_path, first), rows = next(iter(parts.items())), list(parts.values())
    run_keys = np.concatenate(comparable(*(part.keys for part in rows)))
    keys, first_run, record_of_run = np.unique(run_keys, return_index=True, return_inverse=True)
    sizes = [len(next(iter(part.columns.values()), ())) for part in rows]
    if not first.columns:
        raise DataError(f"{first_path} has no column but the id, so no field 'signal'.")
    lengths = [np.diff(part.starts, append=n) for part, n in zip(rows, sizes, strict=True)]
    record = np.repeat(record_of_run, np.concatenate(lengths))
    offsets = np.append(0, np.cumsum(np.bincount(record)))

    def joined(name: str) -> np.ndarray:
        for path, part in parts.items():
            if name not in part.columns:
                raise DataError(f"{path} lacks the column '{name}' of {first_path.name}.")
            _require_units(path, part.units, {name: first.units[name]})
        columns = [part.columns[name] for part in rows]
        if len({column.dtype.kind in "biuf" for column in columns}) > 1:
            columns = [column.astype(str) for column in columns]
        return np.concatenate(columns) if len(rows) > 1 else columns[0]

    order = np.argsort(record, kind="stable")
    if reading.time:
        order = np.lexsort((joined(reading.time), record))
    ids = np.concatenate(comparable(*(part.ids for part in rows)))[first_run]
    columns: dict[str, np.ndarray] = {}
    no_columns = dict(first.unreadable)
    for name in [name for name in first.columns if name not in (reading.channels or ())]:
        values = joined(name)
        own = values[order[offsets[:-1]]]
        if name == reading.time:
            columns |= {name: own} if own.dtype.kind == "M" else {}
        elif (differs := _differs(values, own[record])).any():
            no_columns[name] = (
                f"'{name}' varies within the record {ids[record[differs.argmax()]]} of "
                f"{first_path}, so it is not a value of a record."
            )
        else:
            columns[name] = own

    channels = reading.channels or _default_channels(first_path, first, reading, columns)
    names = [reading.time, *channels] if reading.time else channels
    samples, units = np.empty((len(record), len(names))), {n: first.units[n] for n in names}
    for place, name in enumerate(names):
        values = joined(name)[order]
        if values.dtype.kind == "M":
            since = np.repeat(values[offsets[:-1]], np.diff(offsets))
            values, units[name] = (values - since) / np.timedelta64(1, "s"), "s"
        elif values.dtype.kind in "UO":
            raise DataError(f"'{name}' holds numbers in {first_path}, but not in every file.")
        samples[:, place] = values
    file_of_run = np.repeat(np.arange(len(rows)), [len(part.keys) for part in rows])
    paths = list(parts)
    files = [paths[file] for file in file_of_run[first_run]]
    columns = {name: values for name, values in columns.items() if name not in channels}
    return Curves(ids, keys, files, units, reading.time, samples, offsets, columns, no_columns)


def _differs(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (values != others) & ~(is_missing(values) & is_missing(others))


def _default_channels(
    path: Path, rows: _Rows, reading: Reading, per_record: Mapping[str, np.ndarray]
) -> list[str]:
    """The columns of numbers. One that is constant in every record is a label or a setting."""
    taken = {reading.time, "split", *reading.named}
    numbers = [n for n, v in rows.columns.items() if v.dtype.kind in "biuf" and n not in taken]
    if not numbers:
        raise DataError(
            f"{path} has no column of numbers for the field 'signal'. Its columns are: "
            f"{listed(rows.columns)}. {ARGS}.channels names them."
        )
    return [name for name in numbers if name not in per_record] or numbers


def _require_units(path: Path, found: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    for name, unit in wanted.items():
        if unit and found[name] not in ("", unit):
            raise DataError(f"{path} has '{name}' in {found[name]}, and other files in {unit}.")
