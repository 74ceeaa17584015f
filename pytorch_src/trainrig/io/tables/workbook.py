"""One sheet of an Excel workbook."""

import re
import warnings
import zipfile
from collections.abc import Collection, Sequence
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainrig.errors import DataError, TrainrigError
from trainrig.formatting import listed, suggestion
from trainrig.io.tables.file import MOST_ZIP_GROWTH, TableFile, require_size
from trainrig.io.tables.header import MOST_TITLE_LINES, Line, find_header
from trainrig.io.tables.options import ReadOptions

SUFFIXES = (".xlsx", ".xlsm")


class WorkbookFile(TableFile):
    """Cells become the text of a clean CSV file, since a sheet's column has no one type.

    A formula gives the value that was saved with it.
    """

    def __init__(
        self,
        path: Path,
        id_names: Sequence[str],
        landmarks: Sequence[str] | None,
        options: ReadOptions,
    ) -> None:
        rows = _read_sheet(path, options.sheet)
        width = max(map(len, rows.values()), default=0)
        top = [
            Line(number, cells + [""] * (width - len(cells)))
            for number, cells in list(rows.items())[:MOST_TITLE_LINES]
        ]
        found = find_header(path, top, id_names, landmarks, options.column_names)
        self.path, self.header = path, found.names
        self.units, self.metadata = found.units, found.metadata
        self.header_place = f"{path}, row {found.line}"
        self._numbers = [number for number in rows if number >= found.line][found.rows :]
        body = [rows[number] for number in self._numbers]
        self._columns = [
            pa.chunked_array([[row[place] if place < len(row) else "" for row in body]], "string")
            if name
            else None
            for place, name in enumerate(self.header)
        ]

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        return [self._columns[place] for place in places]

    def locate(self, row: int) -> str:
        return f"{self.path}, row {self._numbers[row]}"


def _read_sheet(path: Path, sheet: str | None) -> dict[int, list[str]]:
    """The rows that are not empty, by their number."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles and other parts it drops.
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            require_size(path, size, path.stat().st_size, "unpacks to", MOST_ZIP_GROWTH)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            rows, size = {}, 0
            for number, row in enumerate(_choose(path, book.worksheets, sheet).rows, start=1):
                size += 64 * len(row)
                require_size(path, size, 0, "has cells that take at least", MOST_ZIP_GROWTH)
                if any(cells := [_as_text(cell) for cell in row]):
                    rows[number] = cells
            return rows
    except TrainrigError:
        raise
    except Exception as error:  # openpyxl has no one error type for a malformed file.
        raise DataError(f"{path} is damaged, encrypted or not a workbook ({error}).") from error


def _choose(path: Path, sheets: Sequence[Any], name: str | None) -> Any:
    """The sheet `name`, or else the only one with content, as new data for a model may have."""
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
        raise DataError(
            f"{path} has several sheets ({listed(sheet.title for sheet in filled)}). Choose one "
            "with data_loader.args.sheet=NAME."
        )
    return (filled or sheets)[0]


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
    return str(value).strip()
