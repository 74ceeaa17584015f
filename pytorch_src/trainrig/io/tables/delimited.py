"""CSV files as programs, spreadsheets and people save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from trainrig.errors import DataError
from trainrig.io.tables.file import (
    TableFile,
    not_utf8,
    open_bytes,
    open_text,
    require_unpacked_size,
)
from trainrig.io.tables.header import MOST_TITLE_LINES, Line, find_header
from trainrig.io.tables.numbers import NO_VALUE, plain_decimal_mark

SEPARATORS = ",;\t|"
ROWS_FOR_DECIMALS = 1000
ROWS_AT_ONCE = 20_000
_NULLS = sorted({spell(word) for word in NO_VALUE for spell in (str, str.upper, str.title)})


class DelimitedFile(TableFile):
    """Arrow parses a file whose rows are one line each and equally long.

    Any other file goes through the `csv` module, which is slower but knows the line of a fault.
    """

    def __init__(
        self, path: Path, id_names: Sequence[str], landmarks: Sequence[str] | None
    ) -> None:
        require_unpacked_size(path)
        with open_text(path) as file:
            top = list(itertools.islice(file, MOST_TITLE_LINES))
        if any("\0" in line for line in top):
            raise not_utf8(path)
        readings = [
            Line(number, _split(top[number - 1 :], separator), separator)
            for number, line in enumerate(top, start=1)
            for separator in sorted(SEPARATORS, key=line.count, reverse=True)
            if separator in line or separator == "," or line.count('"') % 2
        ]
        found = find_header(path, readings, id_names, landmarks)
        self.path, self.separator, self._header_line = path, found.separator, found.number
        with closing(self._rows(found.number)) as rows:  # type: ignore[type-var]
            _, header = next(rows)
            self._first_rows = [cells for _, cells in itertools.islice(rows, 20)]
        width = max(place for place, name in enumerate(header) if name.strip()) + 1
        self.header = [name.strip() for name in header[:width]]
        self._is_header_wrapped = "\n" in "".join(header)
        self.header_place = f"{path}, line {found.number}"
        self._lines = np.zeros(0, int)

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        filled = None if self._is_header_wrapped else self._filled_lines()
        columns = None if filled is None else self._read_by_arrow(places, numeric, len(filled))
        if filled is None or columns is None:
            return self._read_by_row(places)
        self._lines = self._header_line + 1 + np.flatnonzero(filled)
        return columns if filled.all() else [column.filter(filled) for column in columns]

    def locate(self, row: int) -> str:
        return f"{self.path}, line {self._lines[row]}"

    def first_cells(self) -> list[str]:
        with closing(self._rows(self._header_line)) as rows:  # type: ignore[type-var]
            first = itertools.islice(rows, 1, ROWS_FOR_DECIMALS)
            return [cell.strip() for _, cells in first for cell in cells]

    def _filled_lines(self) -> np.ndarray | None:
        """Which lines below the header hold a value. None if Arrow would misread their quotes."""
        padding = f'{self.separator}" \t\n\N{NO-BREAK SPACE}'
        spaced_quote = re.compile(f'[{self.separator}\n] +"')
        filled: list[bool] = []
        with open_text(self.path) as file:
            for _ in range(self._header_line):
                file.readline()
            while lines := file.readlines(2**18):
                text = "".join(["\n", *lines])
                if "\0" in text:
                    raise not_utf8(self.path)
                if '"' in text and ' "' in text and spaced_quote.search(text):
                    return None
                filled += [bool(line.lstrip(padding)) for line in lines]
        return np.array(filled, bool)

    def _read_by_arrow(
        self, places: Sequence[int], numeric: Collection[int], lines: int
    ) -> list[pa.ChunkedArray] | None:
        """None unless each of the `lines` is a row, with nothing beyond the header's width."""
        width = len(self._first_rows[0]) if self._first_rows else 0
        if width < len(self.header) or any(len(row) != width for row in self._first_rows):
            return None
        marks = {p: plain_decimal_mark([row[p] for row in self._first_rows]) for p in numeric}
        mark = "," if "," in marks.values() else "."
        wanted = [*places, *range(len(self.header), width)]
        # Decimals that are parsed at once never take up memory as text.
        for floats in dict.fromkeys([tuple(p for p in marks if marks[p] == mark), ()]):
            types = {str(p): pa.float64() if p in floats else pa.string() for p in wanted}
            try:
                columns = self._parse(width, types, mark).columns
            except pa.ArrowInvalid:
                continue
            beyond = (column.unique().to_pylist() for column in columns[len(places) :])
            is_regular = len(columns[0]) == lines and all(cells == [""] for cells in beyond)
            return columns[: len(places)] if is_regular else None
        return None

    def _parse(self, width: int, types: dict[str, pa.DataType], mark: str) -> pa.Table:
        with open_bytes(self.path) as file:
            return arrow_csv.read_csv(
                file,
                arrow_csv.ReadOptions(
                    use_threads=False,  # They would hold the whole file in memory, and break forks.
                    skip_rows=self._header_line,
                    column_names=[str(place) for place in range(width)],
                ),
                arrow_csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=_NULLS,
                    decimal_point=mark,
                    check_utf8=False,
                ),
            )

    def _read_by_row(self, places: Sequence[int]) -> list[pa.ChunkedArray]:
        width, lines = len(self.header), []
        chunks: list[list[pa.Array]] = [[] for _ in places]
        rows = itertools.islice(self._rows(self._header_line), 1, None)
        while batch := list(itertools.islice(rows, ROWS_AT_ONCE)):
            for line, cells in batch:
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise DataError(
                        f"{self.path}, line {line}: the row has {len(cells)} cells, but the "
                        f"header has {width}."
                    )
                lines.append(line)
            for place, column in zip(places, chunks, strict=True):
                column.append(pa.array([cells[place] for _, cells in batch], pa.string()))
        self._lines = np.array(lines, int)
        return [pa.chunked_array(column, pa.string()) for column in chunks]

    def _rows(self, first: int) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, from line `first` on, with the line on which it starts."""
        with open_text(self.path) as file:
            body = itertools.islice(file, first - 1, None)
            # Unless it is strict, a quote that is never closed swallows all the rows after it.
            reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True, strict=True)
            line = first
            try:
                for cells in reader:
                    if "".join(cells).strip():
                        yield line, cells
                    line = first + reader.line_num
            except csv.Error as error:
                raise DataError(
                    f"{self.path}, line {line}: {error}. Check the row's quotes."
                ) from None


def _split(lines: Sequence[str], separator: str) -> list[str]:
    """The cells of the first row, which may span several of `lines`."""
    try:
        cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # With the wrong separator, a wide line is one cell that is too long.
        return []
    return [cell.strip() for cell in cells]
