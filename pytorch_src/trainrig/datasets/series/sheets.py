"""Tables of samples in their four layouts, each read as rows of a long table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainrig.data.field import is_missing
from trainrig.data.options import ARGS
from trainrig.datasets.series.curves import NUMBER, SIGNAL, VALUE, Reading, Rows
from trainrig.datasets.series.times import SECOND, read_times, time_names, without_clock_jumps
from trainrig.errors import DataError
from trainrig.formatting import listed
from trainrig.io.tables import Table, canonical_id, folded

_ROW_NUMBERS = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_NUMBERED = re.compile(r"(.*?)[\s_-]*(\d+(?:[.,]\d+)?)")
TAG_NAME = re.compile(
    r"(tag|signal|sensor|channel|variable|parameter|metric|point)(_?(name|id))?|name"
)
VALUE_NAME = re.compile(r"(tag_?)?val(ue)?|reading|(mess)?wert")
_OFFER = f"{ARGS}.layout=auto finds a table's layout."
MANY_COLUMNS = 8
"""So many columns that are numbered in turn, as `p1` to `p8`, are samples or records."""

Headers = Mapping[str, tuple[str, str]]
"""Each column's header and unit, by its name."""


def read_sheet(path: Path, reading: Reading, with_columns: bool, is_alone: bool) -> Rows:
    """Read a table of samples. `with_columns` also reads the columns that are no channels.

    A table that `is_alone` cannot be meant as one of many records, which helps to tell its layout.
    """
    table = reading.open(path)
    headers = _by_name(table, reading)
    time = _time_among(headers, reading)
    layout = _layout_of(table, headers, time, reading, is_alone)
    if layout == "long":
        return rows_of_long_table(table, reading, with_columns)
    # The other layouts are folded from all of the columns.
    as_long = replace(reading, channels=(), patterns={}, time=reading.time and time)
    rows = _read_long(table, headers, as_long, True, keeps_ids=layout == "row_per_record")
    # A numbered column without any value looks like text, but is a record or a sample that lacks.
    numbered = [name for run in numbered_runs(list(rows.columns)).values() for name in run]
    empty = [name for name in numbered if is_missing(rows.columns[name]).all()]
    rows = replace(
        rows, columns={**rows.columns, **dict.fromkeys(empty, np.full(len(rows), np.nan))}
    )
    if layout == "tags":
        rows = _from_tags(path, rows, time, reading)
    elif layout == "row_per_record":
        if time and (
            not numbered_runs(headers) or (rows.ids is None and _has_like_columns(table, headers))
        ):
            raise DataError(f"{path} has the column '{time}', so no row per record. {_OFFER}")
        table.refuse_totals()
        rows = _from_row_per_record(path, rows, reading, "" if is_alone else f"{path.stem}/")
    else:
        rows = _from_column_per_record(path, rows, time, reading)
    reading.require_curve(path, rows.columns)
    # A wide table of a few new records could not be told by its form.
    found = table.notation_of(table.names) | ({} if layout == "tags" else {"layout": layout})
    return replace(rows, metadata=table.metadata, other_data=found)


def is_long_table(table: Table, reading: Reading) -> bool:
    """Return whether a table of long recordings, or its first piece, has a row for each sample."""
    headers = _by_name(table, reading)
    return _layout_of(table, headers, _time_among(headers, reading), reading, True) == "long"


def rows_of_long_table(table: Table, reading: Reading, with_columns: bool) -> Rows:
    rows = _read_long(table, _by_name(table, reading), reading, with_columns)
    return replace(rows, metadata=table.metadata, other_data=table.notation_of(table.names))


def _time_among(headers: Headers, reading: Reading) -> str | None:
    clocks = [reading.time] if reading.time else time_names({n: u for n, (_, u) in headers.items()})
    return next((n for n in clocks if n in headers and n not in reading.channels), None)


def _by_name(table: Table, reading: Reading) -> Headers:
    """Return the columns other than the id and any row numbers."""
    headers = [n for n in table.names if n != table.id_column and not _ROW_NUMBERS.fullmatch(n)]
    return _named(table.path, {header: table.units.get(header, "") for header in headers}, reading)


def _named(path: Path, units: Mapping[str, str], reading: Reading) -> Headers:
    """Name each header as the config does. `units` has those that the file states apart."""
    parts = reading.split_units(units)
    named = {name: (header, unit or units[header]) for header, (name, unit) in parts.items()}
    return reading.respelled(path, named)


def _layout_of(
    table: Table, headers: Headers, time: str | None, reading: Reading, is_alone: bool
) -> str:
    has_channels = bool(reading.channels) and headers.keys() >= set(reading.channels)
    if has_channels or reading.layout != "auto":
        return "long" if has_channels else reading.layout
    names = [folded(name) for name in headers]
    if time and any(map(TAG_NAME.fullmatch, names)) and any(map(VALUE_NAME.fullmatch, names)):
        table.load(header for header, _ in headers.values() if not table.is_list(header))
        tags = table.columns[headers[_first(TAG_NAME, headers)][0]]
        # A column `sensor` that never changes within a record only says where it was measured.
        order = np.argsort(table.keys, kind="stable") if table.id_column else np.arange(len(tags))
        changes = tags[order][1:] != tags[order][:-1]
        is_inside = table.keys[order][1:] == table.keys[order][:-1] if table.id_column else True
        return "tags" if (changes & is_inside).any() or reading.channels else "long"
    # Numbered columns beside many rows of a long recording are its sensors.
    if not numbered_runs(headers) or (reading.is_long and (time or len(table) > len(headers))):
        return "long"
    if table.id_column is None:
        is_wide = is_alone and time and len(reading.channels) < 2
        return "column_per_record" if is_wide and _has_like_columns(table, headers) else "long"
    is_unique = len(np.unique(table.keys)) == len(table)
    is_counter = not is_alone and len(reading.id_names) > 1 and table.keys.dtype.kind == "i"
    return "row_per_record" if is_unique and not is_counter and (is_alone or not time) else "long"


def numbered_runs(names: Sequence[str] | Headers) -> dict[str, dict[str, float]]:
    """Return the runs of many numbered columns: the number of each, by their shared stem."""
    runs: dict[str, dict[str, float]] = {}
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            runs.setdefault(match[1], {})[name] = float(match[2].replace(",", "."))
    return {stem: run for stem, run in runs.items() if len(run) >= MANY_COLUMNS}


def _has_like_columns(table: Table, headers: Headers) -> bool:
    """Return whether the numbered columns are more alike than the rows, as records would be."""
    names = [headers[name][0] for run in numbered_runs(headers).values() for name in run]
    table.load(names)
    columns = [table.loaded[name] for name in names if table.loaded[name].dtype.kind in "iuf"]
    grid = np.ma.masked_invalid(np.array(columns, float, ndmin=2))
    return bool(grid.size and grid.mean(axis=0).var() >= grid.mean(axis=1).var())


def _first(pattern: re.Pattern[str], names: Sequence[str] | Headers) -> str:
    """Return the first name that fits the pattern, or else the first name."""
    return max(names, key=lambda name: bool(pattern.fullmatch(folded(name))))


def _read_long(
    table: Table, headers: Headers, reading: Reading, with_columns: bool, keeps_ids: bool = False
) -> Rows:
    path, curve = table.path, reading.curve
    if reading.layout in ("auto", "long") and all(map(NUMBER.fullmatch, table.names)):
        raise DataError(f"{path} has no header. Name its columns in {ARGS}.column_names.")
    reading.require_curve(path, headers)
    units = {name: unit for name, (_, unit) in headers.items()}
    clocks = [reading.time] if reading.time else time_names(units) if reading.finds_time else []
    others = clocks if reading.channels and not with_columns else sorted(headers)
    unreadable = _load(table, [headers[n][0] for n in curve], [headers[n][0] for n in others])
    if not len(table):
        raise DataError(f"{path} has no samples.")
    columns = {n: table.loaded[h] for n, (h, _) in headers.items() if h in table.loaded}
    for name, values in columns.items():
        header = headers[name][0]
        if name in clocks and name not in reading.channels:
            times, units[name] = read_times(values, units[name], parses_dates=False)
            if times is not None:
                columns[name] = times
                continue
        # A stray word in a column of numbers must not drop that channel, or the order, in silence.
        is_open = not reading.channels or name in clocks
        is_doubted = is_open and header in table.doubts and name not in reading.named
        if (name in curve or is_doubted) and values.dtype.kind in "UOM":
            if is_doubted or name == reading.time:
                table.refuse_doubts(header)
            columns[name] = reading.open(path, {header: "number"}).columns[header]
            if columns[name].dtype == object:
                raise DataError(f"{path}: '{header}' holds arrays. Try data_loader=table.")
    rows = Rows(columns, {name: units[name] for name in columns}, unreadable=unreadable)
    if table.id_column is None:
        return rows
    # A column called `id` or `index` whose values never repeat just counts the samples.
    may_count = (
        len(reading.id_names) > 1 and not keeps_ids and (table.keys[1:] != table.keys[:-1]).all()
    )
    is_counter = may_count and len(np.unique(table.keys)) == len(table)
    return rows if is_counter else replace(rows, ids=table.ids, keys=table.keys)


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


def _numeric(path: Path, rows: Rows, taken: Sequence[str | None]) -> list[str]:
    names = [n for n, v in rows.columns.items() if v.dtype.kind in "biuf" and n not in taken]
    if not names:
        raise DataError(f"{path} has no column of numbers for the field '{SIGNAL}'.")
    return names


def _from_row_per_record(path: Path, rows: Rows, reading: Reading, prefix: str) -> Rows:
    """Each run of numbered columns is a channel. Without one, all numbers are one channel."""
    names = _numeric(path, rows, ["split", *reading.named])
    runs = numbered_runs(names) or {"": {name: float(place) for place, name in enumerate(names)}}
    if len({len(run) for run in runs.values()}) > 1:
        sizes = listed(f"{len(run)} of '{stem}'" for stem, run in runs.items())
        raise DataError(f"The runs of numbered columns in {path} differ in length: {sizes}.")
    runs = {stem: dict(sorted(run.items(), key=lambda pair: pair[1])) for stem, run in runs.items()}
    spelled = reading.spellings(path, list(runs))
    if len(runs) == 1 and len(reading.channels) < 2:
        spelled = {stem: next(iter(reading.channels), VALUE) for stem in runs}
    grids = {
        spelled.get(s, s): np.stack([rows.columns[n] for n in run], 1) for s, run in runs.items()
    }
    units = {spelled.get(stem, stem): rows.units[next(iter(run))] for stem, run in runs.items()}
    record, sample = _cells_in_use(list(grids.values()))
    in_runs = {name for run in runs.values() for name in run}
    columns = {n: values[record] for n, values in rows.columns.items() if n not in in_runs}
    columns |= {name: grid[record, sample] for name, grid in grids.items()}
    if reading.time:
        columns[reading.time] = np.array(list(next(iter(runs.values())).values()))[sample]
    numbers = (
        np.char.add(prefix, np.arange(len(rows)).astype(str)) if prefix else np.arange(len(rows))
    )
    ids, keys = (
        (numbers, numbers) if rows.ids is None or rows.keys is None else (rows.ids, rows.keys)
    )
    if len(np.unique(keys)) < len(keys):
        raise DataError(f"Ids repeat in {path}, so it has no row per record. {_OFFER}")
    units = {name: units.get(name, rows.units.get(name, "")) for name in columns}
    return Rows(columns, units, ids[record], keys[record], channels=list(grids))


def _from_column_per_record(path: Path, rows: Rows, time: str | None, reading: Reading) -> Rows:
    """Each column of numbers but the time is a record, and its header is the id."""
    if rows.ids is not None:
        raise DataError(f"{path} has a column of ids, so no column per record. {_OFFER}")
    names = _numeric(path, rows, [time])
    if len(units := {rows.units[name] for name in names} - {""}) > 1:
        raise DataError(f"The columns of {path} differ in unit: {listed(sorted(units))}.")
    grid = np.stack([rows.columns[name] for name in names])
    record, sample = _cells_in_use([grid])
    channel, keys = next(iter(reading.channels), VALUE), np.array(list(map(canonical_id, names)))
    ids = keys if keys.astype(str).tolist() == names else np.array(names)
    columns, named = {channel: grid[record, sample]}, {channel: next(iter(units), "")}
    if time:
        columns[time], named[time] = rows.columns[time][sample], rows.units[time]
    return Rows(columns, named, ids[record], keys[record], channels=[channel])


def _cells_in_use(grids: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Return the places in (records, samples), less the empty cells that end a shorter curve."""
    is_given = np.any([~np.isnan(grid) for grid in grids], axis=0)
    is_given[:, 0] = True  # An empty record stays, so that it is named as damaged.
    return np.nonzero(np.logical_or.accumulate(is_given[:, ::-1], axis=1)[:, ::-1])


def _from_tags(path: Path, rows: Rows, time: str | None, reading: Reading) -> Rows:
    """Make a column of each tag. Where a tag was not logged at some time, it is interpolated."""
    others = [name for name in rows.columns if name not in (time, *reading.named)]
    if time is None or len(others) < 2:
        raise DataError(
            f"layout=tags needs a time, a tag and a value, and {path} has: {listed(rows.columns)}."
        )
    texts = [name for name in others if rows.columns[name].dtype.kind in "UO"]
    tag = _first(TAG_NAME, [*texts, *others])
    value = _first(VALUE_NAME, _numeric(path, rows, [time, tag, *reading.named]))
    keys = np.zeros(len(rows), int) if rows.keys is None else rows.keys
    record, times = np.unique(keys, return_inverse=True)[1], rows.columns[time].copy()
    column, places, units = _tags_in(path, rows, tag, value, reading)
    if times.dtype.kind == "M":
        series = record * (column.max() + 1) + column
        order = np.argsort(series, kind="stable")
        times[order] = without_clock_jumps(times[order], series[order])
    is_wanted = np.isin(column, list(places.values()))
    # A record without any of the tags stays, so that it is named as damaged.
    kept = np.flatnonzero(is_wanted | (np.bincount(record, is_wanted) == 0)[record])
    kept = kept[np.lexsort((times[kept], record[kept]))]
    is_first = np.append(True, (np.diff(record[kept]) != 0) | (times[kept][1:] != times[kept][:-1]))
    sample, firsts = np.cumsum(is_first) - 1, kept[is_first]
    at = times[firsts]
    seconds = (at - at[0]) / SECOND if at.dtype.kind == "M" else at.astype(float)
    columns = {n: v[firsts] for n, v in rows.columns.items() if n not in (tag, value)} | {time: at}
    for name, place in places.items():
        is_own = column[kept] == place
        samples, values = sample[is_own], rows.columns[value][kept[is_own]]
        counts = np.bincount(samples, minlength=len(firsts))
        if counts.max() > 1 and reading.repeated_times == "error":
            raise DataError(
                f"{path} has the tag '{name}' twice at {time} {at[counts.argmax()]} of one record. "
                f"In training, {ARGS}.repeated_times=mean or last makes one sample of them."
            )
        merged = np.bincount(samples, values, len(firsts)) / counts.clip(min=1)
        if reading.repeated_times == "last":
            merged[samples] = values
        columns[name] = _between(merged, counts > 0, seconds, record[firsts], reading.is_long)
    ids = [None if part is None else part[firsts] for part in (rows.ids, rows.keys)]
    units = {name: units.get(name, rows.units.get(name, "")) for name in columns}
    return Rows(columns, units, ids[0], ids[1], channels=list(places), time=time)


def _tags_in(
    path: Path, rows: Rows, tag: str, value: str, reading: Reading
) -> tuple[np.ndarray, dict[str, int], dict[str, str]]:
    """Return a number for each row's tag, and the number and the unit of each channel's tag."""
    written, spelling = np.unique(rows.columns[tag], return_inverse=True)
    alike = np.array([folded(str(name)) for name in written])
    _, firsts, column = np.unique(alike[spelling], return_index=True, return_inverse=True)
    unit_columns = [name for name in rows.columns if folded(name) in ("unit", "units")]
    stated = rows.columns[unit_columns[0]] if unit_columns else rows.columns[value]
    if stated.dtype.kind not in "UO":
        stated = np.full(len(rows), rows.units[value])
    if (differs := (stated != stated[firsts][column]) & (stated != "")).any():
        name = rows.columns[tag][differs.argmax()]
        raise DataError(f"{path} has the tag '{name}' in more than one unit.")
    first_of = {str(rows.columns[tag][row]): row for row in np.sort(firsts)}
    named = _named(path, {name: str(stated[row]) for name, row in first_of.items()}, reading)
    replace(reading, time=None).require_curve(path, named, "tag")
    names = reading.channels or list(named)
    places = {name: int(column[first_of[named[name][0]]]) for name in names}
    return column, places, {name: named[name][1] for name in names}


def _between(
    values: np.ndarray, is_given: np.ndarray, times: np.ndarray, record: np.ndarray, holds: bool
) -> np.ndarray:
    """Interpolate within each record over the values not given. One with none at all gets NaN.

    If it `holds`, a value stands until the next one.
    """
    rows = np.arange(len(values))
    before = np.maximum.accumulate(np.where(is_given, rows, 0))
    after = np.minimum.accumulate(np.where(is_given, rows, rows[-1])[::-1])[::-1]
    has_before, has_after = (is_given[near] & (record[near] == record) for near in (before, after))
    before, after = np.where(has_before, before, after), np.where(has_after, after, before)
    gap = times[after] - times[before]
    share = np.divide(
        times - times[before], gap, out=np.zeros(len(rows)), where=(gap > 0) & (not holds)
    )
    filled = values[before] + share * (values[after] - values[before])
    return np.where(has_before | has_after, filled, np.nan)
