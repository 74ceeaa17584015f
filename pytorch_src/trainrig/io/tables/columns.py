"""From a column as a file holds it to a NumPy array of one kind."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from trainrig.errors import DataError
from trainrig.io.tables import dates, numbers
from trainrig.io.tables.cells import CellError, Cells, among
from trainrig.io.tables.dates import DATE
from trainrig.io.tables.file import Kind, ReadOptions, TableFile


@dataclass(frozen=True)
class Column:
    """A column's values, and what was decided in reading them."""

    values: np.ndarray
    kind: Kind
    notation: Mapping[str, str] = field(default_factory=dict)
    """The `decimal_mark`, `thousands_mark` and `date_format` that its cells showed."""
    doubt: str | None = None
    """Why the column is text, although most of it looks like another kind."""


@dataclass(frozen=True)
class Converter:
    """Turns the cells of a file's columns into values. All that reads a cell goes through it."""

    file: TableFile
    options: ReadOptions

    def convert(self, name: str, place: int, raw: pa.ChunkedArray, kind: Kind | None) -> Column:
        """Convert a column to `kind`, or raise `DataError`. Without a kind, one is inferred."""
        column = self._convert(name, place, raw, kind)
        values, is_open = column.values, not kind and self.options.table_rules > 2
        if is_open and values.dtype.kind in "fiu" and not types.is_floating(raw.type):
            is_long = (np.abs(values) >= 2**53).any()
            if is_long and numbers.are_long_codes(self.cells(name, place, raw), values):
                return self._convert(name, place, raw, "text")
        return column

    def _convert(self, name: str, place: int, raw: pa.ChunkedArray, kind: Kind | None) -> Column:
        raw, is_typed = plain(raw), self.file.is_typed(place)
        if is_list(raw.type) and kind != "text":
            return Column(as_arrays(name, raw, self.file.locate), "number")
        if kind in (None, "integer") and raw.type == "string" and not is_typed:
            raw = numbers.as_plain_integers(raw)
        own = kind_of(raw.type)
        if own == "date" and kind in (None, "date"):
            return Column(self._without_missing_dates(as_datetimes(raw)), "date")
        if own not in ("text", "date") and kind not in ("text", "date"):
            mark = self.file.decimal_mark if own == "number" else None
            values = self._without_missing(as_numbers(raw))
            return Column(values, kind or own, {numbers.DECIMAL: mark} if mark else {})
        cells = self.cells(name, place, raw)
        if words := self.options.missing_texts:
            cells = cells.with_values(pc.if_else(among(cells.values, words), "", cells.values))
        if kind == "text":
            return Column(cells.as_numpy(), kind)
        trimmed = cells.tidied(trim=True, plain_spaces=False) if is_typed else cells
        if self.options.table_rules > 2:
            trimmed = numbers.with_plain_exponents(trimmed)
        given = numbers.given_in(trimmed)
        try:
            found = kind or self.infer(trimmed, given, is_typed)
            if found == "text":
                return Column(cells.as_numpy(), found)
            values, notation = self._parse(trimmed, given, found)
        except CellError as error:
            if kind:
                raise
            return Column(cells.as_numpy(), "text", doubt=str(error))
        is_fraction = found == "integer" and not kind and values.dtype.kind == "f"
        return Column(values, "number" if is_fraction else found, notation)

    def cells(self, name: str, place: int, raw: pa.ChunkedArray) -> Cells:
        """Return a column of any type as tidy text."""
        cells = Cells.of(name, as_written(plain(raw)), self.file.locate)
        return cells.tidied(trim=not self.file.is_typed(place), plain_spaces=True)

    def infer(self, cells: Cells, given: np.ndarray, is_typed: bool) -> Kind:
        """Return the kind that text shows. `integer` stands for any numbers, whole or not."""
        if not is_typed and numbers.are_booleans(cells, given):
            return "boolean"
        if not pc.any(pc.match_substring_regex(cells.values, r"\d|(?i:inf)")).as_py():
            return "text"
        if not is_typed and numbers.are_numbers(cells, given):
            return "text" if numbers.are_codes(cells, given) else "integer"
        if dates.are_dates(cells, given, self.options.format_of(cells.name)):
            return "date"
        numbers.refuse_measurements(cells, given)
        return "text"

    def settle(self, cells: Cells, mark: str) -> str | None:
        """Return `DECIMAL` or `THOUSANDS` for the `mark` in cells like `1.234`, or None if unclear.

        An option, which a model stores from training, decides unless the file's other columns
        contradict it: the file then comes from another country's spreadsheet.
        """
        separator, (decimal, thousands) = self.file.separator, self.options.marks_of(cells.name)
        if separator == "," and mark == "." and decimal != "," and thousands != ".":
            return numbers.DECIMAL
        shown = self._decimal_marks
        if thousands == mark:
            return None if shown == {mark} else numbers.THOUSANDS
        if decimal:
            is_decimal = shown == {mark} or (decimal == mark and len(shown) != 1)
        elif separator == ";" and numbers.looks_grouped(cells):
            is_decimal = False
        else:
            is_decimal = shown == {mark} if shown else mark == "." or separator == ";"
        return numbers.DECIMAL if is_decimal else None

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return numbers.decimal_marks(self.file.first_cells())

    def _parse(
        self, cells: Cells, given: np.ndarray, kind: Kind
    ) -> tuple[np.ndarray, dict[str, str]]:
        if kind == "date":
            format = self.options.format_of(cells.name)
            values, format = dates.parse_dates(cells, given, format)
            return values, {"date_format": format} if format else {}
        # A model may have stored true and false with empty cells among them as numbers.
        if kind == "boolean" or numbers.are_booleans(cells, given):
            values = numbers.parse_booleans(cells, given)
            return values if kind == "boolean" else values.astype(float), {}
        settle = partial(self.settle, cells)
        values, marks = numbers.parse_numbers(cells, given, kind == "integer", settle)
        return self._without_missing(values), marks

    def _without_missing(self, values: np.ndarray) -> np.ndarray:
        if not self.options.missing_values or values.dtype == bool:
            return values
        missing = np.isin(values, self.options.missing_numbers)
        return np.where(missing, np.nan, values) if missing.any() else values

    def _without_missing_dates(self, values: np.ndarray) -> np.ndarray:
        for text in self.options.missing_texts:
            with suppress(ValueError):
                missing = np.datetime64(text if "-" in text[1:] else "NaT", "us")
                values[values == missing] = np.datetime64("NaT", "us")
        return values


def read_cell(text: str, name: str, kind: Kind, options: ReadOptions) -> np.generic:
    """Read text as if it were the only cell of the column `name`, in a CSV file."""
    raw = pa.chunked_array([[text]], pa.string())
    return Converter(_NoFile(), options).convert(name, 0, raw, kind).values[0]


class _NoFile(TableFile):
    """Stands in for the file of a single value, as `predict` and the server get them."""

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        return []

    def locate(self, row: int) -> str:
        return "The value"


def is_text(type: pa.DataType) -> bool:
    type = type.value_type if types.is_dictionary(type) else type
    return str(type).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def is_list(type: pa.DataType) -> bool:
    type = getattr(type, "storage_type", type)
    return types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type)


def kind_of(type: pa.DataType) -> Kind:
    if types.is_boolean(type):
        return "boolean"
    if types.is_integer(type):
        return "integer"
    if types.is_timestamp(type) or types.is_date(type) or types.is_time(type):
        return "date"
    is_number = types.is_floating(type) or types.is_decimal(type) or types.is_duration(type)
    return "number" if is_number else "text"


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Unpack a dictionary column, unless it holds text."""
    if types.is_dictionary(column.type) and not is_text(column.type):
        return column.cast(column.type.value_type)
    return column


def as_numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Return float64, or booleans or whole numbers if none is null. Durations become seconds."""
    type = column.type
    if types.is_duration(type):
        return column.to_numpy() / np.timedelta64(1, "s")
    if types.is_decimal(type):
        column = column.cast(pa.string())  # Arrow's direct cast is not rounded correctly.
    elif types.is_float16(type):
        return column.to_numpy().astype(float)
    elif not column.null_count and (types.is_boolean(type) or types.is_integer(type)):
        values = column.to_numpy()
        keeps_type = types.is_boolean(type) or values.max(initial=0) >= 2**63
        return values.astype(values.dtype if keeps_type else np.int64)
    # A copy of NumPy's own, so that Arrow's memory can be used again for the next column.
    parts = [chunk.cast(pa.float64(), safe=False) for chunk in column.chunks]
    return np.concatenate([np.zeros(0), *(part.to_numpy(zero_copy_only=False) for part in parts)])


def as_datetimes(column: pa.ChunkedArray) -> np.ndarray:
    """Return `datetime64[us]`. A time of day falls on 1 January 1970."""
    if types.is_time(column.type):
        column = column.cast(pa.time64("us"), safe=False).cast(pa.int64()).cast(pa.timestamp("us"))
    return column.to_numpy().astype(DATE)


def as_written(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return any column as text, spelled as pandas would write it to a CSV file."""
    if is_text(column.type):
        return column
    if types.is_integer(column.type) or types.is_null(column.type):
        return column.cast(pa.string())
    if types.is_floating(column.type):
        column = pa.chunked_array([as_numbers(column)])
    if types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.chunked_array([[_spelled(v) for v in column.to_pylist()]], pa.string())
    distinct = column.unique()
    texts = pa.array([_spelled(value) for value in distinct.to_pylist()], pa.string())
    return pc.take(texts, pc.index_in(column, distinct))


def as_arrays(name: str, column: pa.ChunkedArray, locate: Callable[[int], str]) -> np.ndarray:
    """Return an array for each row of lists. A null list is empty, and a null in one is NaN."""
    lists = column.combine_chunks()
    shape = list(getattr(lists.type, "shape", ()))  # A tensor's type holds its shape.
    lists = getattr(lists, "storage", lists)
    ends = np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), dtype=np.int64)
    values, inner = lists.flatten(), shape[1:]
    while is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if (uneven := lengths != lengths[:1]).any():
            row = ends.searchsorted(uneven.argmax() // np.prod(inner, dtype=int), side="right")
            raise DataError(f"{locate(int(row))}: the lists within '{name}' differ in length.")
        values = values.flatten()
        inner.append(int(lengths.max(initial=0)))
    is_narrow = types.is_float32(values.type) or types.is_float16(values.type)
    flat = as_numbers(pa.chunked_array([values])).astype(np.float32 if is_narrow else float)
    ends //= np.prod(shape[1:], dtype=int)
    flat = flat.reshape(ends[-1] if len(ends) else 0, *inner)
    rows = (flat[start:end] for start, end in zip([0, *ends], ends, strict=False))
    return np.fromiter(rows, object, len(ends))


def _spelled(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # pandas makes floats of whole numbers as soon as one is missing.
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value)
