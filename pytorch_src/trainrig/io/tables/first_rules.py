"""The plainer rules for reading a table that `table_rules=1` chooses.

A model stores the kinds of its own columns. But a run that resumes must also meet the same ids,
labels and other columns as it did, or its splits and digests would change. No option says that, so
all that differs is overridden here, and the reader itself knows only today's rules.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from trainrig.io.tables import numbers
from trainrig.io.tables.cells import Cells, matches
from trainrig.io.tables.columns import Column, Converter, as_numbers, as_written, kind_of, plain
from trainrig.io.tables.file import Kind
from trainrig.io.tables.header import folded
from trainrig.io.tables.table import Table, places_of


class _FirstConverter(Converter):
    def convert(self, name: str, place: int, raw: pa.ChunkedArray, kind: Kind | None) -> Column:
        is_date = kind_of(plain(raw).type) == "date"
        return super().convert(name, place, raw, kind or ("text" if is_date else None))

    def cells(self, name: str, place: int, raw: pa.ChunkedArray) -> Cells:
        """Keep no-break spaces, spell a whole float as `1.0`, and a day with its midnight."""
        raw = plain(raw)
        if pa.types.is_floating(raw.type):
            values = as_numbers(raw)
            raw = pa.chunked_array([np.where(np.isnan(values), "", values.astype(str))])
        elif pa.types.is_date(raw.type):
            raw = raw.cast(pa.timestamp("s"))
        cells = Cells.of(name, as_written(raw), self.file.locate)
        return cells.tidied(trim=not self.file.is_typed(place), plain_spaces=False)

    def infer(self, cells: Cells, given: np.ndarray, is_typed: bool) -> Kind:
        """Take `038` for a number, and dates and `14 044` for text."""
        if is_typed:
            return "text"
        if numbers.are_booleans(cells, given):
            return "boolean"
        plain_numbers = cells.count(matches(cells.values, numbers.PLAIN_NUMBER))
        return "integer" if 2 * plain_numbers > cells.count(given) else "text"

    def settle(self, cells: Cells, mark: str) -> str | None:
        has_commas = self.file.separator == ";" and "," in self._decimal_marks | {mark}
        return numbers.DECIMAL if (mark == ",") == has_commas else None


class FirstRulesTable(Table):
    """A table in which `0042` is the id 42, and totals and saved row numbers are data."""

    converter_class = _FirstConverter

    def refuse_totals(self) -> None:
        pass

    def row_number_columns(self) -> list[str]:
        return []

    def _parse_ids(self, name: str, raw: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        place, is_plain = self._places[name], self._declared.get(name) != "text"
        if is_plain and pa.types.is_floating(raw.type) and not raw.null_count:
            ids = as_numbers(raw)
        elif self._file.is_typed(place) and not pa.types.is_integer(raw.type):
            ids = self._converter.cells(name, place, raw).as_numpy()
        else:
            _, ids = super()._parse_ids(name, raw)
        return ids, ids

    def _find_places(self, id_names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
        """Match a Parquet file's names exactly, and pass over a pandas index called `index`."""
        file = self._file
        header = ["" if n == "index" and n in file.index_names else n for n in file.header]
        is_typed = any(map(file.is_typed, range(len(header))))
        return places_of(file, header, id_names, known, str if is_typed else folded)
