"""What each file format gives the reader, and the limit on what a file may unpack to."""

import gzip
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import IO

import pyarrow as pa

from trainrig.errors import DataError

MOST_BYTES = 2 * 2**30
MOST_GROWTH = 1000
MOST_ZIP_GROWTH = 100
"""Deflate cannot shrink anything much more than 1,000 times, so it needs a lower limit."""


class TableFile(ABC):
    """A table's header and its cells as Arrow columns. No file stays open between calls."""

    path: Path
    header: list[str]
    """A column without a name has the empty one."""
    header_place: str
    """Where the header is, for messages."""
    separator = ","
    parts: Sequence[Path] = ()
    """The files of a table that is a folder."""
    units: Sequence[str] = ()
    """What a row of units below the header says, in the header's order."""
    metadata: Mapping[str, str] = MappingProxyType({})
    """What the `key,value` lines above the header say."""

    @abstractmethod
    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        """The columns at `places` of the header. Those in `numeric` may come parsed as floats."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """The file and the line or row, for messages."""

    def is_typed(self, place: int) -> bool:
        """Whether the format tells text from numbers, so that text such as `12` stays text."""
        return False

    def is_list(self, place: int) -> bool:
        return False

    def first_cells(self) -> list[str]:
        """The cells of the first rows, which show how the file writes decimals."""
        return []


def require_size(path: Path, size: int, on_disk: int, what: str, growth: int = MOST_GROWTH) -> None:
    if size > max(MOST_BYTES, growth * on_disk):
        raise DataError(
            f"{path} {what} {size:,} bytes. The limit is {MOST_BYTES:,}, or {growth:,} times the "
            "file's size if that is more."
        )


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Open a text file, plain or gzipped. Whatever goes wrong in reading it is a `DataError`."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with (gzip.open if is_gzip(path) else open)(path, "rt", encoding=codec) as file:
            yield file
    except UnicodeError:
        raise not_text(path, encoding) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as cause:
        raise DataError(f"{path} is damaged or not gzip ({cause}).") from cause
    except OSError as cause:
        raise DataError(f"Cannot read {path}: {cause.strerror}.") from cause


def open_bytes(path: Path) -> pa.NativeFile:
    return pa.input_stream(path, compression="gzip" if is_gzip(path) else None)


def not_text(path: Path, encoding: str) -> DataError:
    return DataError(
        f"{path} is not {encoding.upper()} text. Save this file as UTF-8 (in Excel: CSV UTF-8), or "
        "name its encoding, such as data_loader.args.encoding=cp1252."
    )


def require_unpacked_size(path: Path) -> None:
    """Refuse a gzip file that unpacks to more than the limit, without keeping any of it."""
    if not is_gzip(path):
        return
    with open_text(path) as file:
        size, on_disk = 0, path.stat().st_size
        while block := file.buffer.read(2**22):  # type: ignore[attr-defined]
            size += len(block)
            require_size(path, size, on_disk, "unpacks to at least", MOST_ZIP_GROWTH)
