"""CSV files as spreadsheets and people save them."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from trainrig.data.field import TEXT, Field, as_text
from trainrig.errors import DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import read_text

Kind = Literal["integer", "number", "boolean", "text"]

SEPARATORS = ",;\t|"
MOST_TITLE_LINES = 50
_BOOLEANS = dict.fromkeys(["true", "1", "1.0", "yes", "wahr"], 1.0)
_BOOLEANS |= dict.fromkeys(["false", "0", "0.0", "no", "falsch"], 0.0)
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf)", re.IGNORECASE | re.ASCII)
_WHOLE = re.compile(r"([-+]?\d+)([.,]0*)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Table:
    path: Path
    ids: list[int | str]
    columns: dict[str, np.ndarray]
    """Numbers are int64 or float64, with NaN for an empty cell."""
    lines: np.ndarray
    """The line of the file on which each row starts."""
    doubts: dict[str, str]
    """Why a column that was not declared may have been taken for the wrong kind."""
    counts: str = "line"
    """What `lines` counts."""

    def locate(self, row: int) -> str:
        return f"{self.path}, {self.counts} {self.lines[row]}"

    def refuse_doubts(self, name: str) -> None:
        if name in self.doubts:
            raise DataError(
                f"{self.doubts[name]} If the column holds labels, say so with "
                f"data_loader.args.columns.{name}=text."
            )

    def require(self, names: Iterable[str], owner: str) -> None:
        for name in sorted(set(names) - self.columns.keys()):
            raise DataError(
                f"{owner} names the column '{name}', which {self.path} lacks. "
                f"{suggestion(name, self.columns)}"
            )


def canonical_id(written: str) -> int | str:
    """`0042`, `42.0` and `42` are one id."""
    whole = _WHOLE.fullmatch(written)
    return int(whole[1]) if whole and len(whole[1]) <= 18 else written


def kind_of(field: Field) -> Kind:
    kinds: dict[str, Kind] = {TEXT: "text", "bool": "boolean", "int64": "integer"}
    return kinds.get(field.dtype, "number")


def read_table(
    path: Path,
    id_names: Sequence[str],
    kinds: Mapping[str, Kind],
    landmarks: Sequence[str] | None = None,
) -> Table:
    """Read the table whose header has one of `id_names`, the first of which it goes by.

    Columns in `kinds` are matched whatever their letter case, and must hold that kind. The
    kinds of the others are inferred. With `landmarks` the ids are optional: the header may be
    known by one of these names, and the rows are then numbered from 0.
    """
    text = unicodedata.normalize("NFC", read_text(path, DataError))
    separator, header_line, id_name = _find_header(path, text, id_names, landmarks)
    rows = list(_rows(path, text, separator, header_line))
    spelled = {_folded(name): name for name in (*(landmarks or ()), *kinds)}
    spelled |= {_folded(id_name): id_names[0]} if id_name in id_names else {}
    spelled.setdefault("split", "split")
    header = [spelled.get(_folded(name), name) for name in rows[0][1]]
    lines = np.array([line for line, _ in rows[1:]], int)
    cells = _by_column(path, header, header_line, rows[1:])

    ids: list[int | str] = list(range(len(lines)))
    columns = {}
    if id_name in id_names:
        ids = _ids(path, cells.pop(id_names[0]), lines, kinds.get(id_names[0]) == "integer")
        columns[id_names[0]] = np.array(ids)
    commas = separator == ";" and any(
        "," in cell and _NUMBER.fullmatch(cell) for column in cells.values() for cell in column
    )
    parser = _Parser(path, lines, separator, commas)
    doubts = {}
    for name, column in cells.items():
        try:
            columns[name] = parser.parse(name, column, kinds.get(name) or _likely_kind(column))
        except DataError as error:
            if name in kinds:
                raise
            columns[name], doubts[name] = as_text(column), str(error)
    return Table(path, ids, columns, lines, doubts)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _find_header(
    path: Path, text: str, id_names: Sequence[str], landmarks: Sequence[str] | None
) -> tuple[str, int, str]:
    """The separator, the header's line and the name that it was known by, below any title."""
    top = text.split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES]
    readings = [
        (separator, number, _names_in(line, separator))
        for number, line in enumerate(top, start=1)
        for separator in sorted(SEPARATORS, key=line.count, reverse=True)
    ]
    # A title may be the id column's name, so a line with no other name is the last resort.
    for fewest_names, id_name in itertools.product((2, 1), [*id_names, *(landmarks or ())]):
        folded = _folded(id_name)
        for separator, number, names in readings:
            if folded in names and names.total() >= fewest_names:
                return separator, number, id_name
    first = next((line for line in top if line.strip()), "")
    if landmarks is not None and not landmarks and first:
        return max(SEPARATORS, key=first.count), top.index(first) + 1, ""
    wanted = f"column '{landmarks[0]}'" if landmarks else f"id column '{id_names[0]}'"
    names = max((names for _, number, names in readings if number < 5), key=len)
    advice = f" {suggestion(landmarks[0], names)}" if landmarks and len(names) > 1 else ""
    raise DataError(
        f"{path} has no header with the {wanted}, separated by commas, "
        f"semicolons or tabs. The file starts: {first[:80]!r}.{advice}"
    )


def _names_in(line: str, separator: str) -> Counter[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # With the wrong separator, a wide line is one cell that is too long.
        cells = []
    return Counter(_folded(cell) for cell in cells if cell)


def _rows(path: Path, text: str, separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, from line `first` on, with its line number."""
    body = io.StringIO(text.split("\n", first - 1)[-1])
    # Unless it is strict, a quote that is never closed swallows all the rows after it.
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = first
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Check the row's quotes.") from None


def _by_column(
    path: Path, header: list[str], header_line: int, rows: list[tuple[int, list[str]]]
) -> dict[str, list[str]]:
    if repeated := sorted(name for name, count in Counter(header).items() if name and count > 1):
        raise DataError(f"{path}, line {header_line}: the header has {listed(repeated)} twice.")
    width = max(place for place, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise DataError(
                f"{path}, line {line}: the row has {len(cells)} cells, but the header has {width}."
            )
    return {name: [cells[n] for _, cells in rows] for n, name in enumerate(header) if name}


def _ids(path: Path, cells: list[str], lines: np.ndarray, whole: bool) -> list[int | str]:
    if as_text(cells).dtype == object:
        length, line = max(zip(map(len, cells), lines, strict=True))
        raise DataError(f"{path}, line {line}: an id of {length:,} characters is not usable.")
    first_line: dict[int | str, int] = {}
    for cell, line in zip(cells, lines, strict=True):
        id = canonical_id(cell)
        if id == "" or (whole and isinstance(id, str)):
            raise DataError(f"{path}, line {line}: '{cell}' is not a usable id.")
        if first_line.setdefault(id, line) != line:
            raise DataError(
                f"{path}, line {line}: duplicate id {cell}; it is also on line {first_line[id]}."
            )
    return list(first_line)


def _likely_kind(cells: list[str]) -> Kind:
    given = [cell for cell in cells if cell.casefold() not in _NO_VALUE]
    if given and all(cell.casefold() in ("true", "false") for cell in given):
        return "boolean"
    if 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in given) > len(given):
        return "integer"
    return "text"


@dataclass(frozen=True)
class _Parser:
    path: Path
    lines: np.ndarray
    separator: str
    decimal_commas: bool

    def parse(self, name: str, cells: list[str], kind: Kind) -> np.ndarray:
        if kind == "text":
            return as_text(cells)
        by_cell = {cell: self._value(name, cells, cell, kind) for cell in dict.fromkeys(cells)}
        self._refuse_thousands(name, cells, list(by_cell))
        values = np.array([by_cell[cell] for cell in cells], float)
        if kind == "number" or not (np.isfinite(values) & (values == values.round())).all():
            return values
        if kind == "boolean":
            return values.astype(bool)
        if np.abs(values).max(initial=0) < 2**53:
            return values.astype(np.int64)
        exact = [canonical_id(cell) for cell in cells]  # A float would merge long serial numbers.
        return np.array(exact) if all(isinstance(number, int) for number in exact) else values

    def _value(self, name: str, cells: list[str], cell: str, kind: Kind) -> float:
        folded = cell.casefold().replace("\N{MINUS SIGN}", "-")
        if folded in _NO_VALUE:
            return np.nan
        if kind == "boolean" and folded in _BOOLEANS:
            return _BOOLEANS[folded]
        if kind != "boolean" and _NUMBER.fullmatch(folded):
            return float(folded.replace(",", "."))
        expected = "true or false" if kind == "boolean" else "a plain number"
        raise self._error(name, cells, cell, f"is not {expected}")

    def _refuse_thousands(self, name: str, cells: list[str], distinct: list[str]) -> None:
        """`1,234` or `1.234` is refused unless the file shows the mark to be a decimal one."""
        if self.separator == ";" and not self.decimal_commas:
            return
        mark = "." if self.decimal_commas else ","
        marked = [cell for cell in distinct if mark in cell]
        if marked and all(_MAYBE_THOUSANDS.fullmatch(cell) for cell in marked):
            cause = "could be thousands or a decimal. Save numbers without a thousands separator"
            raise self._error(name, cells, marked[0], cause)

    def _error(self, name: str, cells: list[str], cell: str, cause: str) -> DataError:
        line = self.lines[cells.index(cell)]
        return DataError(f"{self.path}, line {line}: '{cell}' in column '{name}' {cause}.")
