"""What a field's `extract` and `transform` make of some files, as Arrow columns."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.datasets.croissant.record_sets.files import File
from trainrig.datasets.croissant.view import first_group, regex_of
from trainrig.errors import DataError
from trainrig.formatting import suggestion
from trainrig.io.files import read_text
from trainrig.io.tables import ReadOptions
from trainrig.io.tables.delimited import DelimitedFile
from trainrig.io.tables.file import TableFile
from trainrig.io.tables.json_lines import JsonLinesFile
from trainrig.io.tables.parquet import ParquetFile
from trainrig.io.tables.typed import as_written, is_list, plain

FILE_NUMBER = ("property", "number")
"""Stands for the content of a file that is read later, such as an image."""
_DATE_LETTERS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "dd": "%d"}
_DATE_LETTERS |= {"HH": "%H", "hh": "%I", "mm": "%M", "ss": "%S", "SSS": "%f", "'": ""}

Extract = tuple[str, str]
"""`column`, `json` or `property`, and the column's name, the JSONPath or the property."""


def extract_of(source: Any) -> Extract:
    if source.extract.column:
        return "column", source.extract.column
    if source.extract.json_path:
        return "json", source.extract.json_path
    return "property", getattr(source.extract.file_property, "name", "content")


class Resource:
    """The rows of some files: a table's rows, a JSONPath's matches, lines, or else one a file.

    `extracts` are all that a record set takes from them, and decide what a row is.
    """

    def __init__(self, files: Sequence[File], formats: str, extracts: Sequence[Extract]) -> None:
        self.files, self._formats = files, formats.casefold()
        by_row = [e for e in extracts if e[0] != "property" or e[1] in ("lines", "lineNumbers")]
        self._counted_by = min(by_row, key=lambda e: e[0] == "property", default=None)
        self.separator, self.first_cells = ",", list[str]()
        """Of a CSV file that has been read. They show how it writes decimals."""
        self._counts: np.ndarray | None = None
        self._columns: dict[Extract, pa.ChunkedArray] = {}

    def __len__(self) -> int:
        return int(self._row_counts().sum())

    def column(self, extract: Extract) -> pa.ChunkedArray:
        self.load([extract])
        return self._columns[extract]

    def load(self, extracts: Sequence[Extract], numeric: Collection[Extract] = ()) -> None:
        """Read `extracts` in one pass over the files. Those in `numeric` may come as floats."""
        new = [extract for extract in dict.fromkeys(extracts) if extract not in self._columns]
        if inside := [e for e in new if e[0] != "property" or e[1] == "lines"]:
            parts = [self._read(file, inside, numeric) for file in self.files]
            self._counts = np.array([len(columns[0]) for columns in parts])
            self._columns |= dict(zip(inside, map(_joined, zip(*parts, strict=True)), strict=True))
        for extract in set(new) - set(inside):
            self._columns[extract] = pa.chunked_array([self._property(extract[1])])

    def locate(self, row: int) -> str:
        ends = self._row_counts().cumsum()
        number = int(ends.searchsorted(row, side="right"))
        place = row + 1 - (ends[number - 1] if number else 0)
        return f"{self.files[number]}, row {place}" if self._counted_by else str(self.files[number])

    def _row_counts(self) -> np.ndarray:
        if self._counts is None and self._counted_by:
            kind = self._counted_by[0]
            self.load([("property", "lines") if kind == "property" else self._counted_by])
        return np.ones(len(self.files), int) if self._counts is None else self._counts

    def _property(self, name: str) -> pa.Array:
        counts = self._row_counts()
        owners = np.arange(len(counts)).repeat(counts)
        if name == "lineNumbers":
            return pa.array(np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
        if name == "number":
            return pa.array(owners)
        of_file: Callable[[File], str] = {
            "filename": lambda file: PurePosixPath(file.name).name,
            "content": _text_of,
        }.get(name, lambda file: file.name)
        return pa.array(list(map(of_file, self.files))).take(owners)

    def _read(
        self, file: File, extracts: Sequence[Extract], numeric: Collection[Extract]
    ) -> list[Any]:
        hints = f"{self._formats} {file.name.casefold()}"
        if extracts[0][0] == "property":
            columns = [as_column(_text_of(file).splitlines())]
        elif "json" in hints and not re.search("jsonl|json-?lines|ndjson", hints):
            content = _parsed(_text_of(file), str(file))
            paths = (name if kind == "json" else f'$[*]."{name}"' for kind, name in extracts)
            columns = [as_column(matches(path, content)) for path in paths]
        else:
            with file.as_path() as path:
                names = [
                    re.sub(r"^\$(\[\*\])?\.?", "", n) if k == "json" else n for k, n in extracts
                ]
                table = _open(path, hints, names)
                if table.separator != "," and not self.first_cells:
                    self.separator, self.first_cells = table.separator, table.first_cells()
                places = [_place_of(name, table) for name in names]
                floats = [p for p, e in zip(places, extracts, strict=True) if e in numeric]
                columns = table.read(places, floats if len(self.files) == 1 else ())
        if len({*map(len, columns)}) > 1 or len(columns) < len(extracts):
            raise DataError(
                f"In {file}, {' and '.join(name for _, name in extracts)} do not give the same "
                "number of values, so they cannot be paired into records."
            )
        return columns


def transformed(column: pa.ChunkedArray, source: Any, *, is_date: bool) -> pa.ChunkedArray:
    """Apply a source's transforms, each to the column's distinct values."""
    for step in source.transforms:
        if step.regex:
            column = _mapped(column, lambda text, regex=step.regex: first_group(regex, text))
        elif step.replace:
            old, _, new = step.replace.partition("/")
            column = _mapped(column, lambda text, old=old, new=new: regex_of(old).sub(new, text))
        elif step.json_path:
            column = _mapped(column, lambda text, path=step.json_path: _first_match(path, text))
        elif step.separator:
            column = _split(as_text(column), step.separator)
    formats = [step.format for step in (source, *source.transforms) if step.format]
    return _as_dates(column, formats[0]) if formats and is_date else column


def matches(json_path: str, content: Any) -> list[Any]:
    import jsonpath_rw

    try:
        return [match.value for match in jsonpath_rw.parse(json_path).find(content)]
    except Exception as error:  # Its parser raises plain ones.
        raise DataError(f"The JSONPath '{json_path}' cannot be followed ({error}).") from error


def as_column(values: Sequence[Any]) -> pa.ChunkedArray:
    """Objects, and values of several types, become JSON text."""
    try:
        if not pa.types.is_struct((column := pa.array(values)).type):
            return pa.chunked_array([column])
    except (pa.ArrowException, OverflowError):
        pass
    texts = [v if isinstance(v, str | None) else json.dumps(v, default=str) for v in values]
    return pa.chunked_array([texts], pa.string())


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast to text, spelling a whole number alike whether it was an integer or a float."""
    column = plain(column)
    return (as_written(column, 2) if is_list(column.type) else column).cast(pa.string())


def _open(path: Path, hints: str, names: Sequence[str]) -> TableFile:
    if "parquet" in hints:
        return ParquetFile(path, 2)
    return JsonLinesFile(path) if "json" in hints else DelimitedFile(path, (), names, ReadOptions())


def _place_of(name: str, table: TableFile) -> int:
    folded = [written.casefold() for written in table.header]
    if name.casefold() not in folded:
        raise DataError(
            f"The manifest names the column '{name}', which {table.path} lacks. "
            f"{suggestion(name, table.header)}"
        )
    return table.header.index(name) if name in table.header else folded.index(name.casefold())


def _joined(parts: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    tables = [pa.table([plain(part)], ["values"]) for part in parts]
    try:
        return pa.concat_tables(tables, promote_options="permissive")[0]
    except pa.ArrowException:
        return pa.chunked_array([chunk for part in parts for chunk in as_text(part).chunks])


def _mapped(column: pa.ChunkedArray, change: Callable[..., Any]) -> pa.ChunkedArray:
    text = as_text(column)
    distinct = text.unique()
    changed = [value and change(value) for value in distinct.to_pylist()]
    return as_column(changed).take(pc.index_in(text, distinct))


def _first_match(json_path: str, text: str) -> Any:
    return next(iter(matches(json_path, _parsed(text, f"The value {text[:40]!r}"))), None)


def _split(text: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    lists = pc.split_pattern(text, separator).combine_chunks()
    try:
        numbers = pc.utf8_trim_whitespace(lists.values).cast(pa.float64())
    except pa.ArrowInvalid:
        return pa.chunked_array([lists])
    return pa.chunked_array([pa.ListArray.from_arrays(lists.offsets, numbers)])


def _as_dates(column: pa.ChunkedArray, format: str) -> pa.ChunkedArray:
    """Parse by a `strptime` or CLDR format. If a value does not fit, the usual spellings apply."""
    if "%" not in format:
        format = re.sub("|".join(_DATE_LETTERS), lambda found: _DATE_LETTERS[found[0]], format)
    try:
        dates = pd.to_datetime(as_text(column).to_pandas(), format=format, utc=True)
    except ValueError:
        return column
    return pa.chunked_array([pa.array(dates.dt.tz_localize(None))])


def _text_of(file: File) -> str:
    with file.as_path() as path:
        return read_text(path, DataError)


def _parsed(text: str, owner: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{owner} is not JSON, or is cut short ({error}).") from error
