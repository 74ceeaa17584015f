"""A manifest's files, in a folder or an archive, and the columns that fields take from them."""

import bz2
import fnmatch
import gzip
import hashlib
import json
import lzma
import os
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.data.cache.folder import cached_file
from trainrig.data.location import require_inside
from trainrig.datasets.croissant.manifest import first_group, regex_of
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import Stamp, read_text, stamp_of
from trainrig.io.tables import ReadOptions
from trainrig.io.tables.columns import as_written, is_list, plain
from trainrig.io.tables.file import MOST_BYTES, MOST_ZIP_GROWTH, TableFile, require_size
from trainrig.io.tables.sheets import DelimitedFile
from trainrig.io.tables.typed import JsonLinesFile, ParquetFile

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class File:
    """A file by its `name` below the data folder or, in an archive, below the archive's root."""

    name: str
    on_disk: Path
    """The file itself, or the archive that holds it."""
    size: int | None = None
    """Set for a member of an archive."""
    in_tar: tuple[Path, int] | None = None
    """For a member of a tar: the tar without compression, and the member's offset in it."""

    def __str__(self) -> str:
        return str(self.on_disk) if self.size is None else f"{self.name} in {self.on_disk}"

    def read(self) -> bytes:
        size = self.on_disk.stat().st_size if self.size is None else self.size
        if size > MOST_BYTES:
            raise DamagedRecordError(f"{self} has {size:,} bytes; the limit is {MOST_BYTES:,}.")
        try:
            if self.size is not None and not self.in_tar:
                archive = _opened_zip(self.on_disk, stamp_of(self.on_disk), os.getpid())
                return archive.read(self.name)
            path, offset = self.in_tar or (self.on_disk, 0)
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except (*_BROKEN, RuntimeError) as error:
            raise DamagedRecordError(f"{self} is damaged ({error}).") from error

    @contextmanager
    def as_path(self) -> Iterator[Path]:
        """Yield a path to the content. Messages about a member's copy name the member."""
        if self.size is None:
            yield self.on_disk
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, PurePosixPath(self.name).name)
            copy.write_bytes(self.read())
            try:
                yield copy
            except DataError as error:
                raise DataError(str(error).replace(str(copy), str(self))) from error


@dataclass(frozen=True)
class Distribution:
    """A manifest's `FileObject`s and `FileSet`s by their ids, with the folder that holds them."""

    root: Path
    nodes: Mapping[str, Any]
    cache_gb: float

    def files_of(self, id: str) -> list[File]:
        """Return the files of one resource, sorted by name. Nothing is downloaded."""
        node = self.nodes[id]
        containers = [file for holder in node.contained_in or () for file in self._held(holder, id)]
        if hasattr(node, "includes"):
            found = _matching(containers if node.contained_in else _below(self.root), node)
            if not found:
                patterns = listed(node.includes or ())
                raise DataError(f"No file in {self.root} matches {patterns}, for '{id}'.")
            return sorted(found, key=lambda file: file.name)
        address = node.content_url or node.name
        if "://" in address:  # Its download would have one of these names.
            name = unquote(PurePosixPath(urlsplit(address).path).name)
            names = [f"{folder}{n}" for n in (name, node.name, id) for folder in ("", "data/")]
        else:
            names = [PurePosixPath(address).as_posix()]
        for name in names:
            require_inside(name, f"The manifest's entry '{id}'")
            if found := [file for file in containers if file.name == name]:
                return found[:1]
            if not node.contained_in and name and (self.root / name).exists():
                return [File(name, self.root / name)]
        if "git+https" in (node.encoding_formats or ()):  # The folder is a clone of it.
            return [File("", self.root)]
        raise DataError(
            f"The manifest's '{id}' ({address}) is not in {self.root}. trainrig downloads "
            f"nothing, so put it there as {names[0]}."
        )

    def _held(self, holder: Any, id: str) -> Iterator[File]:
        """Yield what the archives or folders of `holder`, a `containedIn` entry, contain."""
        if any(step.read_lines for step in getattr(holder, "transforms", ())):
            raise DataError(f"'{id}' takes its files from a list of names, which is not followed.")
        for file in self.files_of(holder if isinstance(holder, str) else holder.uuid):
            if file.size is not None:
                raise DataError(f"{file} is an archive in an archive. Unpack the outer one.")
            yield from (
                _below(file.on_disk) if file.on_disk.is_dir() else self._members(file.on_disk)
            )

    def _members(self, path: Path) -> list[File]:
        try:
            if path.suffix.lower() == ".zip" or (zipfile.is_zipfile(path) and not _is_tar(path)):
                entries = _opened_zip(path, stamp_of(path), os.getpid()).infolist()
                return [File(e.filename, path, e.file_size) for e in entries if not e.is_dir()]
            plain = self._without_compression(path)
            with tarfile.open(plain, "r:") as tar:
                members = [member for member in tar if member.isreg()]
                assert tar.fileobj is not None
                tar.fileobj.seek(tar.offset)
                if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise EOFError("its end is missing")
        except _BROKEN as error:
            raise DataError(f"{path} is damaged, or neither a zip nor a tar ({error}).") from error
        return [
            File(PurePosixPath(m.name).as_posix(), path, m.size, (plain, m.offset_data))
            for m in members
        ]

    def _without_compression(self, path: Path) -> Path:
        """Return a plain tar for random access. A compressed one is inflated into the cache."""
        with path.open("rb") as file:
            unpacker = _UNPACKERS.get(file.read(2))
        if unpacker is None or _is_tar(path):
            return path
        size = path.stat().st_size

        def write(target: IO[bytes]) -> None:
            with unpacker(path) as source:
                while block := source.read(2**22):
                    target.write(block)
                    require_size(path, target.tell(), size, "unpacks to at least", MOST_ZIP_GROWTH)

        key = hashlib.sha256(repr((path, stamp_of(path))).encode()).hexdigest()[:32]
        if plain := cached_file(key, size, write, self.cache_gb):
            return plain
        raise DataError(
            f"{path} is damaged, or has no room in the cache. Unpack it to a plain tar of the same "
            "name, or raise data_loader.args.cache_gb."
        )


def _is_tar(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(262)[257:] == b"ustar"


@lru_cache(maxsize=16)
def _opened_zip(path: Path, stamp: Stamp | None, process: int) -> zipfile.ZipFile:
    """Open a zip once per process, since listing it takes far longer than reading a member."""
    return zipfile.ZipFile(path)


def _below(folder: Path) -> list[File]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [File(path.relative_to(folder).as_posix(), path) for path in paths]


def _matching(files: list[File], file_set: Any) -> list[File]:
    def pattern(globs: list[str]) -> re.Pattern[str]:
        # `*` crosses folders here, as in mlcroissant. `**/` may also stand for no folder.
        forms = (form for glob in globs for form in (glob, glob.replace("**/", "")))
        return re.compile("|".join(fnmatch.translate(form.removeprefix("./")) for form in forms))

    included = pattern(file_set.includes or ["*"])
    excluded = pattern([*(file_set.excludes or ()), ".*", "*/.*", "__MACOSX/*"])
    return [file for file in files if included.match(file.name) and not excluded.match(file.name)]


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

    def __init__(
        self, files: Sequence[File], formats: str, extracts: Sequence[Extract], encoding: str
    ) -> None:
        self.files, self._formats, self._encoding = files, formats.casefold(), encoding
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
            columns = [as_column(json_matches(path, content)) for path in paths]
        else:
            with file.as_path() as path:
                names = [
                    re.sub(r"^\$(\[\*\])?\.?", "", n) if k == "json" else n for k, n in extracts
                ]
                table = _open(path, hints, names, self._encoding)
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


def json_matches(json_path: str, content: Any) -> list[Any]:
    import jsonpath_rw

    try:
        return [match.value for match in jsonpath_rw.parse(json_path).find(content)]
    except Exception as error:  # Its parser raises plain ones.
        raise DataError(f"The JSONPath '{json_path}' cannot be followed ({error}).") from error


def as_column(values: Sequence[Any]) -> pa.ChunkedArray:
    """Make an Arrow column of values. Objects, and values of mixed types, become JSON text."""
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
    return (as_written(column) if is_list(column.type) else column).cast(pa.string())


def _open(path: Path, hints: str, names: Sequence[str], encoding: str) -> TableFile:
    if "parquet" in hints:
        return ParquetFile(path, ReadOptions())
    if "json" in hints:
        return JsonLinesFile(path, ReadOptions(encoding=encoding))
    return DelimitedFile(path, (), names, ReadOptions(encoding=encoding))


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
    return next(iter(json_matches(json_path, _parsed(text, f"The value {text[:40]!r}"))), None)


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
