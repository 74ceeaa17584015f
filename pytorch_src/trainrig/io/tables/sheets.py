"""The formats that are a grid of text below a header: CSV files and Excel workbooks."""

import copy
import csv
import io
import itertools
import re
import warnings
import zipfile
from bisect import bisect, bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from trainrig.errors import DataError, TrainrigError
from trainrig.formatting import listed, suggestion
from trainrig.io.tables.file import (
    MOST_ZIP_GROWTH,
    ReadOptions,
    TableFile,
    open_bytes,
    open_text,
    require_size,
    require_unpacked_size,
    zero_bytes,
)
from trainrig.io.tables.header import (
    MOST_TITLE_LINES,
    Line,
    find_header,
    folded,
    is_record,
    is_unit,
)
from trainrig.io.tables.numbers import FORTRAN, NO_VALUE, are_grouped, plain_decimal_mark

SEPARATORS = ",;\t|"
ROWS_FOR_DECIMALS = 1000
ROWS_AT_ONCE = 20_000
CHARACTERS_PER_CELL = 8
_NO_DECIMAL_COMMA = re.compile(r"[;|\t]|(?<!\d),|,(?!\d+([eEdD][-+]?\d+)?(\s|$))|[.:/]\S*,")
"""A separator, or a comma that cannot be the decimal mark of a number between spaces."""
_DOUBLES = re.compile(r"[-+.,;|\s\ddDeE]*")
_NULLS = sorted({spell(word) for word in NO_VALUE for spell in (str, str.upper, str.title)})


class DelimitedFile(TableFile):
    """A text file with a separator between its cells, plain or gzipped.

    Arrow parses it if its rows are one line each and equally long. Any other goes through the
    `csv` module, which is seven times slower: Arrow misreads a space before a quote, can only drop
    a row with a spare separator, and lets an unclosed quote swallow the rest of the file.
    """

    _body: str | None = None
    """In a piece of the file: its text, from the line `_start` on."""

    def __init__(
        self,
        path: Path,
        id_names: Sequence[str],
        landmarks: Sequence[str] | None,
        options: ReadOptions,
    ) -> None:
        if not options.most_cells:
            require_unpacked_size(path)
        self.path, self._encoding = path, options.encoding
        with open_text(path, self._encoding) as file:
            top = list(itertools.islice(file, MOST_TITLE_LINES))
        if top and all("\0" in line for line in top):
            raise zero_bytes(path)
        lines = _readings(path, top, options, [*id_names, *(landmarks or ())])
        found = find_header(path, lines, id_names, landmarks, options)
        self.separator, self.units, self.metadata = found.separator, found.units, found.metadata
        self.header_place = f"{path}, line {found.line}"
        self._width_from = "the header has" if found.rows else "column_names names"
        with closing(self._rows(found.line)) as rows:  # type: ignore[type-var]
            first = list(itertools.islice(rows, found.rows, found.rows + 20))
        self._first_rows = [cells for _, cells in first]
        self._start = first[0][0] if first else 0
        """The line of the first record, or 0 if there is none."""
        width = max(place for place, name in enumerate(found.names) if name) + 1
        self.header = found.names[:width]
        self._lines, self._most_rows = np.zeros(0, int), options.most_rows(width)

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        if not self._start:
            return [pa.chunked_array([], pa.string()) for _ in places]
        filled = None if self._most_rows else self._filled_lines()
        columns = None if filled is None else self._read_by_arrow(places, numeric, len(filled))
        if filled is None or columns is None:
            return self._read_by_row(places)
        self._lines = self._start + np.flatnonzero(filled)
        return columns if filled.all() else [column.filter(filled) for column in columns]

    def locate(self, row: int) -> str:
        return f"{self.path}, line {self._lines[row]}"

    def first_cells(self) -> list[str]:
        with closing(self._rows(self._start or 1)) as rows:  # type: ignore[type-var]
            first = itertools.islice(rows, ROWS_FOR_DECIMALS)
            return [cell.strip() for _, cells in first for cell in cells]

    def pieces(self, cells: int) -> Iterator[TableFile]:
        if not self._start:
            yield self
            return
        size, line = CHARACTERS_PER_CELL * cells, self._start
        with self._text_from(line) as file:
            body = _whole_rows(file, size)
            while body:
                following = _whole_rows(file, size)
                if len(following) < size / 2:  # A few rows alone would not show their kinds.
                    body, following = body + following, ""
                piece = copy.copy(self)
                piece._body, piece._start = body, line
                yield piece
                body, line = following, line + body.count("\n")

    @contextmanager
    def _text_from(self, line: int) -> Iterator[IO[str]]:
        if self._body is not None:
            yield io.TextIOWrapper(io.BytesIO(self._body.encode()), "utf-8")
            return
        with open_text(self.path, self._encoding) as file:
            for _ in range(line - 1):
                file.readline()
            yield file

    def _filled_lines(self) -> np.ndarray | None:
        """Return which lines of the body hold a value, or None if Arrow would misread quotes."""
        padding = f'{self.separator}" \t\N{NO-BREAK SPACE}'
        spaced_quote = re.compile(f'[{self.separator}\n] +"')
        empty_line = re.compile(f"\n[{padding}]*+(?=\n)")
        empty, lines = [], 0
        with self._text_from(self._start) as file:
            while block := file.read(2**18) + file.readline():
                text, place = "\n" + block.removesuffix("\n") + "\n", 0
                if "\0" in text:
                    raise zero_bytes(self.path)
                if '"' in text and ' "' in text and spaced_quote.search(text):
                    return None
                for found in empty_line.finditer(text):
                    lines, place = lines + text.count("\n", place, found.start()), found.start()
                    empty.append(lines)
                lines += text.count("\n", place) - 1
        return ~np.isin(np.arange(lines), np.array(empty, int))

    def _read_by_arrow(
        self, places: Sequence[int], numeric: Collection[int], lines: int
    ) -> list[pa.ChunkedArray] | None:
        """Return the columns, or None unless each of the `lines` is a row of the header's width."""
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
            self.decimal_mark = mark
            return columns[: len(places)] if is_regular else None
        return None

    def _parse(self, width: int, types: dict[str, pa.DataType], mark: str) -> pa.Table:
        text = self._single_spaced() if self.separator == " " else self._body
        with open_bytes(self.path) if text is None else pa.BufferReader(text.encode()) as file:
            return arrow_csv.read_csv(
                file,
                arrow_csv.ReadOptions(
                    use_threads=False,  # They would hold the whole file in memory, and break forks.
                    skip_rows=self._start - 1 if text is None else 0,
                    encoding=self._encoding if text is None else "utf-8",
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

    def _single_spaced(self) -> str:
        """Return the rows with one space between cells, since Arrow knows no runs of them."""
        with self._text_from(self._start) as file:
            return "\n".join([*(" ".join(line.split()) for line in file), ""])

    def _read_by_row(self, places: Sequence[int]) -> list[pa.ChunkedArray]:
        width, lines = len(self.header), []
        chunks: list[list[pa.Array]] = [[] for _ in places]
        rows = itertools.islice(self._rows(self._start), self._most_rows)
        while batch := list(itertools.islice(rows, ROWS_AT_ONCE)):
            for line, cells in batch:
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise DataError(
                        f"{self.path}, line {line}: the row has {len(cells)} cells, but "
                        f"{self._width_from} {width}."
                    )
                lines.append(line)
            for place, column in zip(places, chunks, strict=True):
                column.append(pa.array([cells[place] for _, cells in batch], pa.string()))
        self._lines = np.array(lines, int)
        return [pa.chunked_array(column, pa.string()) for column in chunks]

    def _rows(self, first: int) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is not empty, from line `first` on, with the line where it starts."""
        with self._text_from(first) as file:
            body: Iterator[str] = file
            if self.separator == " ":
                body = (f"{line.strip()}\n" for line in body)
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


def width_without_header(path: Path, options: ReadOptions) -> int:
    """Return the number of cells in a file's first line if they are all numbers, and else 0."""
    with open_text(path, options.encoding) as file:
        top = list(itertools.islice(file, MOST_TITLE_LINES))
    lines = [line for line in _readings(path, top, options) if line.filled]
    first = [line for line in lines if line.number == lines[0].number]
    first = first if options.table_rules > 2 else first[:1]
    return max((line.filled for line in first if is_record(line)), default=0)


def _whole_rows(file: IO[str], size: int) -> str:
    """Read about `size` characters, up to the end of a line that lies outside any quotes."""
    text = file.read(size) + file.readline()
    if text.count('"') % 2:
        for line in itertools.islice(file, MOST_TITLE_LINES):
            text += line
            if line.count('"') % 2:
                break
    return text


def _readings(
    path: Path, top: Sequence[str], options: ReadOptions, known: Sequence[str] = ()
) -> list[Line]:
    """Split each of a file's first lines at each separator that it may have."""
    names, start = options.column_names, 0
    if options.table_rules > 2:
        top, start = _without_hash(top, known, names)
        top = [re.sub(FORTRAN, r"\1e\2", n) if _DOUBLES.fullmatch(n) else n for n in top]
    lines = [line for line in top[start:] if line.strip()]
    widths = [len(_split([line], ",")) for line in lines]
    alike = [line for line, width in zip(lines, widths, strict=True) if width == widths[-1]]
    may_be_decimals = options.table_rules > 2 and options.decimal_mark != "."
    if may_be_decimals and alike and not any(map(_NO_DECIMAL_COMMA.search, alike)):
        rows = [Line(0, line.split()) for line in lines[-2:]]
        fits = not names or len(rows[-1].cells) == len(names)
        if fits and all(len(row.cells) > 1 and row.is_numeric for row in rows):
            is_open = not options.decimal_mark and len(names) == widths[-1] > 1
            if is_open and are_grouped([cell for n in lines for cell in _split([n], ",")]):
                raise DataError(
                    f"{path}: in {lines[0].strip()[:80]!r}, commas or spaces may part the columns. "
                    "Set data_loader.args.decimal_mark to '.' for commas, or to ',' for spaces."
                )
            lines = [line.replace(",", ".") for line in lines]
        elif options.decimal_mark == "," and all(map(is_record, rows)) and len(names) < 2:
            return [Line(n, _split([line], ";"), ";") for n, line in enumerate(top, start=1)]
    if _has_spaced_columns(lines, names):
        return [Line(n, _split([line.strip()], " "), " ") for n, line in enumerate(top, start=1)]
    return [
        Line(number, _split(top[number - 1 :], separator), separator)
        for number, line in enumerate(top, start=1)
        for separator in sorted(SEPARATORS, key=line.count, reverse=True)
        if separator in line or separator == "," or line.count('"') % 2
    ]


def _without_hash(
    top: Sequence[str], known: Sequence[str], column_names: Sequence[str]
) -> tuple[list[str], int]:
    """Take the `#` off a header and its units, as `np.savetxt` writes them above the rows.

    Returns the lines, and the index of such a header or else 0. A `known` name keeps its `#`.
    """
    lines, start = list(top), 0
    first = next((n for n, line in enumerate(top) if line.strip() and line[0] != "#"), 0)
    if not first:
        return lines, start
    separator = next((mark for mark in "\t;|," if mark in top[first]), " ")
    if separator == "," and not _NO_DECIMAL_COMMA.search(top[first]) and "," not in top[first - 1]:
        separator = " " if " " in top[first].strip() else ","
    row = Line(0, _split([top[first].strip(" \n")], separator))
    for place in [n for n in range(first) if top[n].strip()][:-3:-1]:
        text = top[place].lstrip("# \t").rstrip(" \n")
        text = re.sub(r" +(?=[(\[])", "", text.replace(",", " ")) if separator == " " else text
        names = Line(0, _split([text], separator))
        written = folded(top[place].split(separator)[0])
        is_name = written in map(folded, [*known, *column_names]) or text.startswith("of ")
        is_named = not column_names or {*map(folded, names.cells)} == {*map(folded, column_names)}
        is_units = all(map(is_unit, names.cells))
        fits = names.filled == len(names.cells) == len(row.cells) and not names.has_values
        if is_name or not (fits and row.has_values and (is_named or is_units)):
            break
        lines[place], start = f"{text}\n", place
        if not is_units:
            break
    return lines, start


def _has_spaced_columns(lines: Sequence[str], column_names: Sequence[str]) -> bool:
    """Return whether spaces separate the columns, and do not just lie in cells like `14 044`."""
    if not lines or any(separator in "".join(lines[-3:]) for separator in SEPARATORS):
        return False
    if column_names:
        return len(column_names) > 1
    rows = [Line(0, _split([line.strip()], " ")) for line in lines]
    width = Counter(len(row.cells) for row in rows[-20:]).most_common(1)[0][0]
    first = next(row for row in rows if len(row.cells) == width)
    return width > 1 and rows[-1].has_values and (first is rows[0] or not first.has_values)


def _split(lines: Sequence[str], separator: str) -> list[str]:
    """Return the cells of the first row, which may span several of `lines`."""
    try:
        cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # With the wrong separator, a wide line is one cell that is too long.
        return []
    return [cell.strip() for cell in cells]


WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


class WorkbookFile(TableFile):
    """One sheet of an Excel workbook.

    Its cells become the text of a clean CSV file, since a column need not have one type. A formula
    gives the value that was saved with it, and each of several merged cells has their value.
    """

    separator = "\t"  # Unlike a comma, it does not suggest that a point in text is a decimal one.

    def __init__(
        self,
        path: Path,
        id_names: Sequence[str],
        landmarks: Sequence[str] | None,
        options: ReadOptions,
    ) -> None:
        rows, merged = _read_sheet(path, options, landmarks or ())
        width = max(map(len, rows.values()), default=0)
        top = [
            Line(number, cells + [""] * (width - len(cells)))
            for number, cells in list(rows.items())[:MOST_TITLE_LINES]
        ]
        found = find_header(path, top, id_names, landmarks, options)
        self.path, self.header = path, found.names
        self.units, self.metadata = found.units, found.metadata
        self.header_place = f"{path}, row {found.line}"
        self._numbers = [number for number in rows if number >= found.line][found.rows :]
        self._body = [rows[number] for number in self._numbers]
        used = {place for row in self._body for place, cell in enumerate(row) if cell}
        if not found.rows and max(used) + 1 != len(self.header):
            raise DataError(
                f"{path} has {max(used) + 1} columns, but column_names names {len(self.header)}."
            )
        for left, top_row, right, bottom in merged:
            value = next(iter(rows.get(top_row, [])[left - 1 :]), "")
            if top_row == found.line and found.rows:
                # A column with values of its own must not be passed over for want of a name.
                for place in used.intersection(range(left, min(right, width))):
                    self.header[place] = value
            elif top_row > found.line:
                first, end = bisect_left(self._numbers, top_row), bisect(self._numbers, bottom)
                for row in self._body[first:end]:
                    row += [""] * (min(right, width) - len(row))
                    row[left - 1 : right] = [value] * len(row[left - 1 : right])

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        columns = []
        for place in places:
            cells = [row[place] if place < len(row) else "" for row in self._body]
            column = pa.chunked_array([cells], pa.string())
            # As text, the number 1.234 would be open to a `thousands_mark`.
            if place in numeric and any(isinstance(cell, _Fraction) for cell in cells):
                with suppress(pa.ArrowInvalid):
                    column = pa.chunked_array([[c or None for c in cells]]).cast(pa.float64())
            columns.append(column)
        return columns

    def locate(self, row: int) -> str:
        return f"{self.path}, row {self._numbers[row]}"

    def first_cells(self) -> list[str]:
        rows = self._body[:ROWS_FOR_DECIMALS]
        return [cell for row in rows for cell in row if not isinstance(cell, _Fraction)]


class _Fraction(str):
    """The text of a cell that the sheet holds as a number with decimals."""


def _read_sheet(
    path: Path, options: ReadOptions, landmarks: Sequence[str]
) -> tuple[dict[int, list[str]], list[Any]]:
    """Return the filled rows by number, and each merged range as (left, top, right, bottom)."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles and other parts it drops.
            archive = zipfile.ZipFile(file)
            size = sum(member.file_size for member in archive.infolist())
            require_size(path, size, path.stat().st_size, "unpacks to", MOST_ZIP_GROWTH)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet, rows, size = _choose(path, book.worksheets, options.sheet, landmarks), {}, 0
            for number, row in enumerate(sheet.rows, start=1):
                size += 64 * len(row)
                require_size(path, size, 0, "has cells that take at least", MOST_ZIP_GROWTH)
                if any(cells := [_as_text(cell) for cell in row]):
                    rows[number] = cells
                if len(rows) > (options.most_rows(len(row)) or len(rows)) + MOST_TITLE_LINES:
                    break
            # openpyxl tells of merged cells only if it holds every cell as an object.
            merged = _MERGED.findall(archive.read(sheet._worksheet_path))
            return rows, [openpyxl.utils.range_boundaries(cells.decode()) for cells in merged]
    except TrainrigError:
        raise
    except Exception as error:  # openpyxl has no one error type for a malformed file.
        raise DataError(f"{path} is damaged, encrypted or not a workbook ({error}).") from error


def _choose(path: Path, sheets: Sequence[Any], name: str | None, landmarks: Sequence[str]) -> Any:
    """Return the sheet `name`, or else the only one that is filled or has any of the `landmarks`.

    The name need not fit, since new data for a model may call its one sheet otherwise.
    """
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs declare a wrong size, which would cut rows off.
    titles = {sheet.title.strip().casefold(): sheet for sheet in sheets}
    if name is not None and name.strip().casefold() in titles:
        return titles[name.strip().casefold()]
    filled = [
        sheet
        for sheet in sheets
        if sheet.sheet_state == "visible"
        and any(value is not None for row in sheet.values for value in row)
    ]
    if len(filled) > 1 and name is not None:
        advice = suggestion(name, (sheet.title for sheet in filled))
        raise DataError(f"{path} has no sheet '{name}'. {advice}")
    if len(filled) > 1:
        filled = [sheet for sheet in filled if _has_any(sheet, landmarks)] or filled
    if len(filled) > 1:
        raise DataError(
            f"{path} has several sheets ({listed(sheet.title for sheet in filled)}). Choose one "
            "with data_loader.args.sheet=NAME."
        )
    return (filled or sheets)[0]


def _has_any(sheet: Any, names: Sequence[str]) -> bool:
    top = itertools.islice(sheet.values, MOST_TITLE_LINES)
    found = {folded(value) for row in top for value in row if isinstance(value, str)}
    return not found.isdisjoint(map(folded, names))


def _as_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # The sheet shows it as a code.
    return _Fraction(value) if isinstance(value, float) and value % 1 else str(value).strip()
