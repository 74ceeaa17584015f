"""From a column as a file holds it to a NumPy array of one kind."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.io.tables import dates, numbers, typed
from trainrig.io.tables.file import TableFile
from trainrig.io.tables.options import Kind, ReadOptions
from trainrig.io.tables.text import CellError, Cells, among


@dataclass(frozen=True)
class Column:
    values: np.ndarray
    kind: Kind
    doubt: str | None = None
    """Why the column is text, although most of it looks like another kind."""


@dataclass(frozen=True)
class Converter:
    file: TableFile
    options: ReadOptions

    def convert(self, name: str, place: int, raw: pa.ChunkedArray, kind: Kind | None) -> Column:
        """Raises `DataError` if the column is not of `kind`. Without one, the kind is inferred."""
        raw, is_first_version = typed.plain(raw), self.options.version == 1
        if typed.is_list(raw.type) and kind != "text":
            return Column(typed.as_arrays(name, raw, self.file.locate), "number")
        if kind in (None, "integer") and raw.type == "string" and not self.file.is_typed(place):
            raw = numbers.as_plain_integers(raw)
        own = typed.kind_of(raw.type)
        if own == "date" and (kind == "date" or not (kind or is_first_version)):
            return Column(self._without_missing_dates(typed.as_dates(raw)), "date")
        if own not in ("text", "date") and kind not in ("text", "date"):
            return Column(self._without_missing(typed.as_numbers(raw)), kind or own)
        cells = self.cells(name, place, raw)
        if self.options.missing_values:
            words = [str(value).strip() for value in self.options.missing_values]
            cells = cells.with_values(pc.if_else(among(cells.values, words), "", cells.values))
        if kind == "text":
            return Column(cells.as_numpy(), kind)
        is_typed = self.file.is_typed(place)
        trimmed = cells.tidied(trim=True, plain_spaces=False) if is_typed else cells
        given = numbers.given_in(trimmed)
        found = kind or self._infer(trimmed, given, is_typed)
        try:
            if found == "text" and not is_first_version:
                numbers.refuse_measurements(trimmed, given)
            values = cells.as_numpy() if found == "text" else self._parse(trimmed, given, found)
        except CellError as error:
            if kind:
                raise
            return Column(cells.as_numpy(), "text", str(error))
        is_fraction = found == "integer" and not kind and values.dtype.kind == "f"
        return Column(values, "number" if is_fraction else found)

    def cells(self, name: str, place: int, raw: pa.ChunkedArray) -> Cells:
        """Any column as text."""
        version = self.options.version
        cells = Cells.of(name, typed.as_written(typed.plain(raw), version), self.file.locate)
        return cells.tidied(trim=not self.file.is_typed(place), plain_spaces=version > 1)

    @cached_property
    def _numbers(self) -> numbers.NumberParser:
        return numbers.NumberParser(self.file.separator, self._decimal_marks, self.options.version)

    def _decimal_marks(self) -> set[str]:
        return self._marks

    @cached_property
    def _marks(self) -> set[str]:
        return numbers.decimal_marks(self.file.first_cells())

    def _infer(self, cells: Cells, given: np.ndarray, is_typed: bool) -> Kind:
        is_first_version = self.options.version == 1
        if not is_typed and numbers.are_switches(cells, given):
            return "boolean"
        if not pc.any(pc.match_substring_regex(cells.values, r"\d|(?i:inf)")).as_py():
            return "text"
        if not is_typed and self._numbers.recognises(cells, given):
            is_code = not is_first_version and numbers.are_codes(cells, given)
            return "text" if is_code else "integer"
        format = self.options.format_of(cells.name)
        return "date" if not is_first_version and dates.are_dates(cells, given, format) else "text"

    def _parse(self, cells: Cells, given: np.ndarray, kind: Kind) -> np.ndarray:
        if kind == "date":
            return dates.parse_dates(cells, given, self.options.format_of(cells.name))
        # A model may have stored true and false with empty cells among them as numbers.
        if kind == "boolean" or numbers.are_switches(cells, given):
            switches = numbers.parse_switches(cells, given)
            return switches if kind == "boolean" else switches.astype(float)
        return self._without_missing(self._numbers.parse(cells, given, whole=kind == "integer"))

    def _without_missing(self, values: np.ndarray) -> np.ndarray:
        marks = self._missing_as(lambda text: float(text.replace(",", ".")))
        if not marks or values.dtype == bool:
            return values
        with np.errstate(over="ignore"):  # The file may have held the mark as float32.
            missing = np.isin(values, [*marks, *np.array(marks, np.float32)])
        return np.where(missing, np.nan, values) if missing.any() else values

    def _without_missing_dates(self, values: np.ndarray) -> np.ndarray:
        marks = self._missing_as(lambda text: np.datetime64(text if "-" in text[1:] else "NaT"))
        values[np.isin(values, np.array(marks, dates.DATE))] = np.datetime64("NaT", "us")
        return values

    def _missing_as(self, parse: Callable[[str], Any]) -> list[Any]:
        """Those of `missing_values` that `parse` can read."""
        marks = []
        for value in self.options.missing_values:
            with suppress(ValueError):
                marks.append(parse(str(value)))
        return marks
