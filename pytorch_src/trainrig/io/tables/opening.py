"""Opening a table in the format that its name shows."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trainrig.errors import DataError
from trainrig.io.tables import json_lines, parquet, workbook
from trainrig.io.tables.delimited import DelimitedFile
from trainrig.io.tables.file import TableFile, is_gzip
from trainrig.io.tables.options import Kind, ReadOptions
from trainrig.io.tables.table import Table

SUFFIXES = (".csv", ".tsv", *parquet.SUFFIXES, *json_lines.SUFFIXES, *workbook.SUFFIXES)
_DEFAULTS = ReadOptions()


def is_table(path: Path) -> bool:
    """Whether `path` has a table's suffix, or is a folder of Parquet parts."""
    return parquet.is_one_table(path) if path.is_dir() else _suffix(path) in SUFFIXES


def open_table(
    path: Path,
    id_names: Sequence[str] = (),
    kinds: Mapping[str, Kind] | None = None,
    landmarks: Sequence[str] | None = None,
    *,
    unique_ids: bool = True,
    options: ReadOptions = _DEFAULTS,
) -> Table:
    """Read a table's header. The id is the first of `id_names` that the header has.

    Columns in `kinds` must hold that kind, and the kinds of the others are inferred. All given
    names match in any letter case. With `landmarks` the ids are optional: these names then mark
    the header below a title. An empty list leaves the header to be known by its width.
    """
    landmarks = landmarks if id_names else landmarks or []
    file = _open_file(path, id_names, landmarks, options)
    table = Table(file, id_names, kinds or {}, landmarks or (), unique_ids, options)
    if landmarks is None:
        table.require(id_names[:1], "id_column")
    return table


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
    """`open_table`, and read those of the columns `names` that it has, or else all."""
    table = open_table(path, id_names, kinds, landmarks, unique_ids=unique_ids, options=options)
    table.load(table.names if names is None else names)
    return table


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if is_gzip(path) else path).suffix.lower()


def _open_file(
    path: Path, id_names: Sequence[str], landmarks: Sequence[str] | None, options: ReadOptions
) -> TableFile:
    suffix = _suffix(path)
    if path.is_dir() or suffix in parquet.SUFFIXES:
        return parquet.ParquetFile(path, options.version)
    if suffix in json_lines.SUFFIXES:
        return json_lines.JsonLinesFile(path, options.encoding)
    if suffix in workbook.SUFFIXES:
        return workbook.WorkbookFile(path, id_names, landmarks, options)
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise DataError(f"{path} is a workbook of another kind. Save it as .xlsx or CSV UTF-8.")
    return DelimitedFile(path, id_names, landmarks, options)
