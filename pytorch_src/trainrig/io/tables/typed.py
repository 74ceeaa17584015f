"""The formats whose values have types: Parquet files, folders of their parts, and JSON Lines."""

import copy
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pydantic_core
from pyarrow import json as arrow_json

from trainrig.errors import DataError
from trainrig.io.tables.columns import is_list, is_text, kind_of
from trainrig.io.tables.file import (
    ReadOptions,
    TableFile,
    open_bytes,
    open_text,
    require_size,
    require_unpacked_size,
    zero_bytes,
)

PARQUET_SUFFIXES = (".parquet", ".pq")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DELTA_TEXT = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}


def find_parts(folder: Path) -> list[Path]:
    """Return the Parquet files in `folder` and its `key=value` folders, part 2 before part 10."""
    parts = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if "=" in name]
        visible = (Path(parent, name) for name in files if name[0] not in "._~")
        parts += [path for path in visible if path.suffix.lower() in PARQUET_SUFFIXES]
    if log := _delta_log(folder):
        parts = [part for part in _current_files(log) if part.is_relative_to(folder)]
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def is_one_table(folder: Path) -> bool:
    """Return whether a folder's Parquet files are named as parts, not as `train` and `test`."""
    if _delta_log(folder):
        return True
    stems = {re.sub(r"[0-9a-f]{4,}|\d+", "", part.stem) for part in find_parts(folder)}
    return len(stems) == 1 or (bool(stems) and folder.suffix.lower() in PARQUET_SUFFIXES)


def _delta_log(folder: Path) -> Path | None:
    """Return the log of the Delta Lake table that `folder` is, or is a partition of."""
    while "=" in folder.name and not (folder / "_delta_log").is_dir():
        folder = folder.parent
    return folder / "_delta_log" if (folder / "_delta_log").is_dir() else None


def _current_files(log: Path) -> list[Path]:
    """Replay a Delta Lake log. The folder also holds files whose rows were changed or deleted."""
    commits, current = sorted(log.glob("[0-9]" * 20 + ".json")), set[str]()
    refusal = DataError(
        f"{log.parent} is a Delta Lake table with a shortened or damaged log, deletion vectors or "
        "renamed columns. Export it, as with deltalake: DeltaTable(path).to_pandas().to_parquet()."
    )
    if not commits or int(commits[-1].stem) != len(commits) - 1:
        raise refusal
    for commit in commits:
        with open_text(commit) as file:
            lines = list(filter(str.strip, file))
        try:
            for action in map(json.loads, lines):
                options = action.get("metaData", {}).get("configuration", {})
                is_renamed = options.get("delta.columnMapping.mode", "none") != "none"
                if is_renamed or action.get("add", {}).get("deletionVector"):
                    raise refusal
                if "add" in action:
                    current.add(unquote(action["add"]["path"]))
                elif "remove" in action:
                    current.discard(unquote(action["remove"]["path"]))
        except (ValueError, KeyError, AttributeError, TypeError):
            raise refusal from None
    on_disk = {path.relative_to(log.parent).as_posix() for path in log.parent.rglob("*.parquet")}
    if absent := sorted(current - on_disk):
        raise DataError(f"{log.parent} lacks {absent[0]}, which its Delta Lake log lists.")
    return [log.parent / name for name in current]


class ParquetFile(TableFile):
    """A Parquet file or a folder of parts.

    Its columns are a named pandas index, the stored columns and the keys of `key=value` folders.
    `pyarrow.dataset` would read the keys `038` and `38` alike, and a part's missing column as null.
    """

    _piece: pa.Table | None = None
    """In a piece of the table: the rows of its one part, from the row `_first` on."""
    _first = 0

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.header_place = path, str(path)
        self.parts = find_parts(path) if path.is_dir() else [path]
        if not self.parts:
            raise DataError(f"There is no Parquet file in {path}.")
        with _opened(self.parts[0]) as file:
            self._types = _types_of(file.schema_arrow)
            index = _index_of(file)
            # fastparquet stores an index that has no name as `index`.
            no_name = (file.metadata.created_by or "").startswith("fastparquet")
        hidden = [n for n in index if n.startswith("__index_level_") or (no_name and n == "index")]
        self.index_names = list(index)
        self._keys = [key for key in self._keys_of(self.parts[0]) if key not in self._types]
        names = [*index, *(name for name in self._types if name not in index), *self._keys]
        self.header = [name for name in names if name not in hidden]
        self._ends, self._most_rows = np.zeros(0, int), options.most_rows(len(self.header))

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        names = [self.header[place] for place in places]
        for name in names:
            require_readable(self.path, name, self._types.get(name, pa.null()))
        if self._piece is not None:
            return self._piece.select(names).columns
        budget = _Budget(self.path, self.parts)
        tables, left = [], self._most_rows or sys.maxsize
        for part in self.parts:
            tables.append(self._read_part(part, names, budget, left))
            if not (left := left - len(tables[-1])):
                break
        self._ends = np.cumsum([len(table) for table in tables])
        try:
            return pa.concat_tables(tables, promote_options="permissive").columns
        except pa.ArrowException as error:
            raise DataError(f"The parts of {self.path} do not fit together ({error}).") from error

    def locate(self, row: int) -> str:
        part = int(self._ends.searchsorted(row, side="right"))
        above = self._ends[part - 1] if part else 0
        return f"{self.parts[part]}, row {self._first + row - above + 1}"

    def pieces(self, cells: int) -> Iterator[TableFile]:
        size, rows = max(1, cells // len(self.header)), 0
        for part in self.parts:
            with _opened(part) as file:
                rows += file.metadata.num_rows
        if rows <= size:
            yield self
            return
        budget = _Budget(self.path, self.parts)
        budget.spend(8 * rows * len(self.header), f"declares {rows:,} rows, or")
        for part in self.parts:
            with _opened(part, buffer_size=2**20, pre_buffer=False) as file:
                first, count, index = 0, file.metadata.num_rows, _index_of(file)
                even = -(-count // max(1, count // size))
                for batch in file.iter_batches(max(even, 1), use_threads=False):
                    batch.validate(full=True)
                    table = flattened(pa.table(batch))
                    columns = dict(zip(table.column_names, table.columns, strict=True))
                    for key, value in self._keys_of(part).items():
                        columns.setdefault(key, pa.repeat(value, len(table)))
                    for name, steps in index.items():
                        if steps is not None:
                            columns[name] = pa.array(steps[first : first + len(table)])
                    if absent := [name for name in self.header if name not in columns]:
                        raise self._lacking(part, absent[0])
                    piece = copy.copy(self)
                    piece._piece, piece._first = pa.table(columns), first
                    piece.parts, piece._ends = [part], np.array([len(table)])
                    yield piece
                    first += len(table)

    def is_typed(self, place: int) -> bool:
        return self.header[place] not in self._keys

    def is_list(self, place: int) -> bool:
        return is_list(self._types.get(self.header[place], pa.null()))

    def _lacking(self, part: Path, name: str) -> DataError:
        return DataError(f"{part} lacks the column '{name}' of {self.parts[0].name}.")

    def _keys_of(self, part: Path) -> dict[str, str]:
        pairs = (folder.partition("=") for folder in part.relative_to(self.path).parts[:-1])
        return {key: "" if value == _NO_PARTITION else unquote(value) for key, _, value in pairs}

    def _read_part(
        self, part: Path, names: Sequence[str], budget: "_Budget", most: int
    ) -> pa.Table:
        """Return the first `most` rows of a part, and read no group of rows beyond those."""
        columns, keys = {}, self._keys_of(part)
        with _opened(part) as file:
            rows, index = file.metadata.num_rows, _index_of(file)
            groups = file.metadata.num_row_groups
            if rows > most:
                ends = np.cumsum([file.metadata.row_group(n).num_rows for n in range(groups)])
                groups = min(int(ends.searchsorted(most)) + 1, groups)
                rows = int(ends[:groups].max(initial=0))
            budget.spend(8 * rows * len(names), f"declares {rows:,} rows, or")
            stored, leaves = _types_of(file.schema_arrow), _leaves_of(file)
            for name in names:
                if name in stored:
                    column = _read_column(
                        part, file, pa.field(name, stored[name]), leaves[name], groups, budget
                    )
                elif name in keys:
                    column = pa.repeat(keys[name], rows)
                elif (steps := index.get(name)) is not None:
                    column = pa.array(steps.start + steps.step * np.arange(rows))
                else:
                    raise self._lacking(part, name)
                if len(column) != rows:
                    raise DataError(
                        f"{part} is damaged: it declares {rows:,} rows, but '{name}' has "
                        f"{len(column):,}."
                    )
                columns[name] = column
        return pa.table(columns).slice(0, min(most, rows))


class _Budget:
    """Counts the bytes that the columns unpack to, before they are unpacked."""

    def __init__(self, path: Path, parts: Sequence[Path]) -> None:
        self.path, self.on_disk, self.size = path, sum(part.stat().st_size for part in parts), 0

    def spend(self, size: int, what: str) -> None:
        self.size += size
        require_size(self.path, self.size, self.on_disk, what)


@contextmanager
def _opened(path: Path, **options: Any) -> Iterator[pq.ParquetFile]:
    try:
        # In nanoseconds, Spark's timestamps would wrap around after the year 2262.
        with pq.ParquetFile(path, coerce_int96_timestamp_unit="us", **options) as file:
            yield file
    except DataError:
        raise
    except PermissionError as error:
        raise DataError(f"Cannot read {path}: permission denied.") from error
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise DataError(f"{path} is damaged or not Parquet ({str(error).strip()}).") from error


def flattened(table: pa.Table) -> pa.Table:
    """Return the table with a column `a.b` for each member `b` of a struct `a`."""
    while any(pa.types.is_struct(type) for type in table.schema.types):
        table = table.flatten()
    return table


def require_readable(path: Path, name: str, type: pa.DataType) -> None:
    """Refuse a column that holds neither single values nor arrays of numbers."""
    inner = getattr(type, "storage_type", type)
    while is_list(inner):
        inner = inner.value_type
    is_number = pa.types.is_null(inner) or kind_of(inner) in ("boolean", "integer", "number")
    if not is_number if is_list(type) else pa.types.is_nested(inner):
        raise DataError(
            f"{path}: the column '{name}' holds {type}, which is neither a value nor an array of "
            "numbers. Leave it out."
        )


def _types_of(fields: Iterable[pa.Field]) -> dict[str, pa.DataType]:
    """Return each column's type, with a column `a.b` for each member `b` of a struct `a`."""
    types: dict[str, pa.DataType] = {}
    for field in fields:
        is_struct = pa.types.is_struct(field.type)
        types |= _types_of(field.flatten()) if is_struct else {field.name: field.type}
    return types


def _leaves_of(file: pq.ParquetFile) -> dict[str, int]:
    """Return each column's place in the footer. A list's values lie under a longer path there."""
    paths = [file.schema.column(leaf).path for leaf in range(file.metadata.num_columns)]
    starts = {p[: dot.start()]: n for n, p in enumerate(paths) for dot in re.finditer(r"\.", p)}
    return starts | {path: leaf for leaf, path in enumerate(paths)}


def _index_of(file: pq.ParquetFile) -> dict[str, range | None]:
    """Return the columns of the pandas index, with the range of one that is stored as a range."""
    index: dict[str, range | None] = {}
    for level in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(level, str):
            index[level] = None
        elif level["name"] is not None:
            index[str(level["name"])] = range(level["start"], level["stop"], level["step"])
    return index


def _read_column(
    path: Path, file: pq.ParquetFile, field: pa.Field, leaf: int, groups: int, budget: _Budget
) -> pa.ChunkedArray:
    """Read a column's first `groups` of rows. Text is a dictionary, which holds a value once."""
    name, footer = field.name, file.metadata
    what = f"holds, with the column '{name}', at least"
    chunks = [footer.row_group(group).column(leaf) for group in range(groups)]
    width = max(8, footer.schema.column(leaf).length or 0)
    packed = [max(c.total_uncompressed_size, width * c.num_values, 1) for c in chunks]
    budget.spend(max(0, sum(packed) - 8 * footer.num_rows), what)
    if not is_text(field.type):
        return flattened(file.read_row_groups(range(groups), [name], use_threads=False))[name]

    is_delta = any(_DELTA_TEXT & set(chunk.encodings) for chunk in chunks)
    # Arrow cannot read deltas as a dictionary. They come in batches that cannot be very large.
    rows = max(64, 2**28 // max(packed)) if is_delta else 2**30
    parts, type = [], pa.large_string() if "string" in str(field.type) else pa.large_binary()
    as_dictionary = None if is_delta else [name]
    with pq.ParquetFile(path, metadata=footer, read_dictionary=as_dictionary) as again:
        for group in range(groups):
            for batch in again.iter_batches(rows, [group], [name], use_threads=False):
                for part in flattened(pa.table(batch))[name].chunks:
                    part = part if pa.types.is_dictionary(part.type) else part.dictionary_encode()
                    values = part.dictionary.cast(pa.large_binary()).cast(type)  # Checks the UTF-8.
                    lengths = pc.binary_length(values).take(part.indices)
                    budget.spend(pc.sum(lengths).as_py() or 0, what)
                    parts.append(pa.DictionaryArray.from_arrays(part.indices.cast("int32"), values))
    return pa.chunked_array(parts, pa.dictionary(pa.int32(), type))


JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


class JsonLinesFile(TableFile):
    """A file with a JSON object on each line. It is parsed whole, as any line may bring a new key.

    Arrow is several times the faster, but refuses a key with mixed types, such as numbers and
    `"?"`, and names no line for a fault. Such a file is parsed line by line, and that key is text.
    So is a file with numbers too large for a float to keep their digits, which Arrow may round.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        require_unpacked_size(path)
        self._options, self._encoding = options, options.encoding
        self.path, self.header_place = path, str(path)
        self._table = self._read_by_line() if options.most_cells else self._read_all()
        self.header = self._table.column_names

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        for place in places:
            require_readable(self.path, self.header[place], self._table[place].type)
        return [self._table[place] for place in places]

    def locate(self, row: int) -> str:
        return f"{self.path}, line {self._lines[min(row, len(self._lines) - 1)]}"

    def is_list(self, place: int) -> bool:
        return is_list(self._table[place].type)

    @cached_property
    def _lines(self) -> list[int]:
        with open_text(self.path, self._encoding) as file:
            return [number for number, line in enumerate(file, start=1) if line.strip()]

    def _read_all(self) -> pa.Table:
        try:
            table = flattened(self._parse())
            table.validate(full=True)
        except (pa.ArrowException, OSError, UnicodeError):
            return self._read_by_line()
        floats = (column for column in table.columns if pa.types.is_floating(column.type))
        is_rounded = any((pc.max(pc.abs(column)).as_py() or 0) >= 2**53 for column in floats)
        return self._read_by_line() if is_rounded else table

    def _parse(self, schema: pa.Schema | None = None) -> pa.Table:
        with open_bytes(self.path) as file:
            table = arrow_json.read_json(
                pa.transcoding_input_stream(file, self._encoding, "utf-8"),
                arrow_json.ReadOptions(use_threads=False),
                arrow_json.ParseOptions(explicit_schema=schema),
            )
        # Arrow takes some text for timestamps, which loses its spelling.
        if dates := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
            as_text = self._parse(pa.schema(dict.fromkeys(dates, pa.string())))
            return as_text.select(table.column_names)
        return table

    def _read_by_line(self) -> pa.Table:
        with open_text(self.path, self._encoding) as file:
            parsed = (self._row(n, line) for n, line in enumerate(file, start=1) if line.strip())
            rows = list(islice(parsed, 1))
            rows += islice(parsed, self._options.most_rows(sum(map(len, rows))))
        names = dict.fromkeys(name for row in rows for name in row)
        if self._options.table_rules > 2:  # A null in place of an object is no column of its own.
            for name in names.keys() & {name.rpartition(".")[0] for name in names}:
                if all(row.get(name) is None for row in rows):
                    del names[name]
        if not names:
            raise DataError(f"{self.path} has no line with a JSON object.")
        size, what = 8 * len(rows) * len(names), f"has {len(names):,} keys, which take"
        require_size(self.path, size, self.path.stat().st_size, what)
        return pa.table({name: as_one_type([row.get(name) for row in rows]) for name in names})

    def _row(self, number: int, line: str) -> dict[str, Any]:
        try:
            if isinstance(row := pydantic_core.from_json(line.rstrip()), dict):
                return dict(_flat_items(row))
            cause = "this is no object"
        except ValueError as error:
            if "\0" in line:
                raise zero_bytes(self.path) from None
            cause = f"the JSON is broken or cut short ({str(error).replace('line 1 ', '')})"
        raise DataError(f"{self.path}, line {number}: {cause}. Each line should hold one object.")


def as_one_type(values: Sequence[Any]) -> pa.Array:
    """Return JSON values as a column. If they differ in type, it is text."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array(["" if value is None else str(value) for value in values])


def _flat_items(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flat_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
