"""Tables in CSV, Parquet, JSON Lines and Excel files, read into NumPy columns. Not public."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from trainrig.errors import DataError
from trainrig.io.tables.cells import canonical_id
from trainrig.io.tables.columns import read_cell
from trainrig.io.tables.dates import as_dates
from trainrig.io.tables.file import Kind, Mark, ReadOptions, TableFile, is_gzip, open_text
from trainrig.io.tables.header import folded, is_unit
from trainrig.io.tables.log import LogFile, is_log, log_holds_curves
from trainrig.io.tables.sheets import (
    WORKBOOK_SUFFIXES,
    DelimitedFile,
    WorkbookFile,
    width_without_header,
)
from trainrig.io.tables.table import FirstRulesTable, Table
from trainrig.io.tables.typed import (
    JSON_LINES_SUFFIXES,
    PARQUET_SUFFIXES,
    JsonLinesFile,
    ParquetFile,
    find_parts,
    is_one_table,
)

__all__ = [
    "Kind",
    "Mark",
    "ReadOptions",
    "Table",
    "as_dates",
    "canonical_id",
    "find_parts",
    "folded",
    "headerless_width",
    "is_log",
    "is_table",
    "is_unit",
    "log_holds_curves",
    "open_pieces",
    "open_table",
    "open_text",
    "read_cell",
    "read_table",
]

SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES, *JSON_LINES_SUFFIXES, *WORKBOOK_SUFFIXES)
_DEFAULTS = ReadOptions()


def is_table(path: Path) -> bool:
    """Return whether `path` has a table's suffix, or is a folder of Parquet parts."""
    return is_one_table(path) if path.is_dir() else _suffix(path) in SUFFIXES


def open_table(
    path: Path,
    id_names: Sequence[str] = (),
    kinds: Mapping[str, Kind] | None = None,
    landmarks: Sequence[str] | None = None,
    *,
    known: Sequence[str] = (),
    unique_ids: bool = True,
    options: ReadOptions = _DEFAULTS,
) -> Table:
    """Read a table's header, in the format that the file's suffix shows.

    The id column is the first of `id_names` that the header has. Columns in `kinds` must hold that
    kind, and the kinds of the others are inferred. All these names match in any letter case, and
    so do those in `known`.

    `landmarks` are column names that the header is expected to have, which tell it from a title
    above it. With None, the id column must be there. With an empty list, the header is the first
    line of full width.
    """
    landmarks = landmarks if id_names else landmarks or []
    if is_log(path):
        log = LogFile(path, *id_names[:1])
        return Table(log, id_names, kinds or {}, landmarks or (), unique_ids, options)
    file = _open_file(path, id_names, landmarks, options)
    table_class = FirstRulesTable if options.table_rules == 1 else Table
    table = table_class(file, id_names, kinds or {}, landmarks or known, unique_ids, options)
    if landmarks is None:
        table.require(id_names[:1], "id_column")
    return table


def open_pieces(
    path: Path, id_names: Sequence[str], kinds: Mapping[str, Kind], options: ReadOptions, cells: int
) -> Iterator[Table]:
    """Yield a table of samples in pieces of about so many `cells`. Ids may repeat or be absent.

    A workbook and JSON Lines come as one piece.
    """
    for piece in _open_file(path, id_names, [], options).pieces(cells):
        yield Table(piece, id_names, kinds, (), False, options)


def headerless_width(path: Path, options: ReadOptions) -> int:
    """Return the number of columns of a text file that starts with numbers, and else 0."""
    is_text = path.is_file() and _suffix(path) not in SUFFIXES[2:]
    return width_without_header(path, options) if is_text else 0


def read_table(
    path: Path,
    id_names: Sequence[str] = (),
    kinds: Mapping[str, Kind] | None = None,
    landmarks: Sequence[str] | None = None,
    *,
    names: Iterable[str] | None = None,
    unique_ids: bool = True,
    options: ReadOptions = _DEFAULTS,
) -> Table:
    """Open a table as `open_table` does, and read the columns `names` that it has, or else all."""
    table = open_table(path, id_names, kinds, landmarks, unique_ids=unique_ids, options=options)
    table.load(table.names if names is None else names)
    return table


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if is_gzip(path) else path).suffix.lower()


def _open_file(
    path: Path, id_names: Sequence[str], landmarks: Sequence[str] | None, options: ReadOptions
) -> TableFile:
    suffix = _suffix(path)
    if path.is_dir() or suffix in PARQUET_SUFFIXES:
        return ParquetFile(path, options)
    if suffix in JSON_LINES_SUFFIXES:
        return JsonLinesFile(path, options)
    if suffix in WORKBOOK_SUFFIXES:
        return WorkbookFile(path, id_names, landmarks, options)
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise DataError(f"{path} is a workbook of another kind. Save it as .xlsx or CSV UTF-8.")
    return DelimitedFile(path, id_names, landmarks, options)
