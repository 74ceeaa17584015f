"""What all file formats share: the user's options, the interface to the reader, and limits."""

import codecs
import gzip
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any, Literal, Self

import numpy as np
import pyarrow as pa

from trainrig.errors import ConfigError, DataError

Kind = Literal["integer", "number", "boolean", "text", "date"]
Mark = Literal[".", ","]
FEWEST_FIRST_ROWS = 200


@dataclass(frozen=True)
class ReadOptions:
    """What a user may say about how a table is written."""

    missing_values: Sequence[str | float] = ()
    """Further spellings of an empty cell. A number matches however it is written."""
    date_format: str | Mapping[str, str] | None = None
    """A `strptime` format for all columns, or one for each by name."""
    sheet: str | None = None
    table_rules: int = 3
    """Stored runs keep theirs. 1 is a `FirstRulesTable`; 3 knows more headers and long codes."""
    encoding: str = "utf-8"
    """Python's name for the encoding of a text file."""
    column_names: Sequence[str] = ()
    """The names of the columns, for a text file or sheet without a header."""
    decimal_mark: Mark | Mapping[str, Mark] | None = None
    thousands_mark: Mark | Mapping[str, Mark] | None = None
    """For all columns, or for each by name. They decide only where cells leave doubt: `1.234`."""
    most_cells: int | None = field(default=None, repr=False)
    """Reads only the first rows, with about so many cells, as a preview."""

    @classmethod
    def of(
        cls,
        missing_values: Any = None,
        date_format: Any = None,
        sheet: Any = None,
        *,
        table_rules: int = 3,
        encoding: str = "utf-8",
        column_names: Sequence[str] | None = None,
        decimal_mark: Any = None,
        thousands_mark: Any = None,
    ) -> Self:
        """Make the options from a loader's arguments, in which one value is a list of one."""
        is_list = isinstance(missing_values, list | tuple | None)
        spellings = tuple(missing_values or ()) if is_list else (missing_values,)
        try:
            "".encode(encoding)
        except LookupError:
            message = f"'{encoding}' is no encoding. Common ones are utf-8, utf-16 and cp1252."
            raise ConfigError(message, "data_loader.args.encoding") from None
        sheet, names = None if sheet is None else str(sheet), tuple(column_names or ())
        codec = codecs.lookup(encoding).name
        return cls(
            spellings, date_format, sheet, table_rules, codec, names, decimal_mark, thousands_mark
        )

    @classmethod
    def among(cls, args: Mapping[str, Any]) -> Self:
        """Pick the options out of a loader's arguments, such as those that a model stores."""
        return cls.of(**{f.name: args[f.name] for f in fields(cls) if f.name in args})

    def most_rows(self, width: int) -> int | None:
        """Return how many rows of `width` cells to read, or None for all."""
        return self.most_cells and max(self.most_cells // max(width, 1), FEWEST_FIRST_ROWS)

    def format_of(self, column: str) -> str | None:
        return _of_column(self.date_format, column)

    def marks_of(self, column: str) -> tuple[str | None, str | None]:
        """Return a column's decimal mark and its thousands mark, where an option gives them."""
        decimal = _of_column(self.decimal_mark, column)
        thousands = _of_column(self.thousands_mark, column)
        if decimal != thousands:
            return decimal, thousands
        # A model stores marks by column, so one for all columns is the user's override.
        return (decimal, None) if isinstance(self.decimal_mark, str) else (None, thousands)

    @property
    def missing_numbers(self) -> list[float]:
        """The numbers among `missing_values`, each also as a file of float32 would hold it."""
        numbers = []
        for value in self.missing_values:
            with suppress(ValueError):
                numbers.append(float(str(value).replace(",", ".")))
        with np.errstate(over="ignore"):
            return sorted({*numbers, *np.array(numbers, np.float32).tolist()})

    @property
    def missing_texts(self) -> list[str]:
        """`missing_values` as a column of text may spell them: -999 is also `-999.0`."""
        texts = [str(value).strip() for value in self.missing_values]
        whole = [text.removesuffix(".0") for text in texts if re.fullmatch(r"-?\d+(\.0)?", text)]
        return [*texts, *whole, *(f"{text}.0" for text in whole)]


def _of_column(option: str | Mapping[str, str] | None, column: str) -> str | None:
    return option.get(column) if isinstance(option, Mapping) else option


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
    decimal_mark: str | None = None
    """The decimal mark of the columns that the last `read` parsed as floats."""
    index_names: Sequence[str] = ()
    """The columns that are a pandas index."""
    parts: Sequence[Path] = ()
    """The files of a table that is a folder."""
    units: Sequence[str] = ()
    """What a row of units below the header says, in the header's order."""
    bookkeeping: Sequence[str] = ()
    """The columns that describe no record, such as the time at which the server logged it."""
    metadata: Mapping[str, str] = MappingProxyType({})
    """What the `key,value` lines above the header say."""

    @abstractmethod
    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        """Return the columns at these indices of `header`. Those in `numeric` may be floats."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """Name the file and the line or row, for messages."""

    def pieces(self, cells: int) -> Iterator["TableFile"]:
        """Yield the rows in files of about so many `cells` each, if the format can be read so."""
        yield self

    def is_typed(self, place: int) -> bool:
        """Return whether the format tells text from numbers, so that the text `12` stays text."""
        return False

    def is_list(self, place: int) -> bool:
        """Return whether each cell of a column is a list of numbers."""
        return False

    def first_cells(self) -> list[str]:
        """Return the cells of the first rows, which show how the file writes decimals."""
        return []


def require_size(path: Path, size: int, on_disk: int, what: str, growth: int = MOST_GROWTH) -> None:
    """Refuse a file that would take `size` bytes in memory, if that is past the limit."""
    if size > max(MOST_BYTES, growth * on_disk):
        raise DataError(
            f"{path} {what} {size:,} bytes. The limit is {MOST_BYTES:,}, or {growth:,} times the "
            "file's size if that is more."
        )


def zero_bytes(path: Path) -> DataError:
    """Return the refusal of text with zero bytes, of which UTF-16 has one for each letter."""
    return DataError(
        f"{path} is damaged or not text: it holds zero bytes. If it is UTF-16 without a byte order "
        "mark, set data_loader.args.encoding=utf-16-le, or utf-16-be."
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
        other = "utf-16-le, if it has no byte order mark" if encoding == "utf-16" else "cp1252"
        raise DataError(
            f"{path} is not {encoding.upper()} text. Save this file as UTF-8 (in Excel: CSV "
            f"UTF-8), or name its encoding, such as data_loader.args.encoding={other}."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as cause:
        raise DataError(f"{path} is damaged or not gzip ({cause}).") from cause
    except OSError as cause:
        raise DataError(f"Cannot read {path}: {cause.strerror}.") from cause


def open_bytes(path: Path) -> pa.NativeFile:
    return pa.input_stream(path, compression="gzip" if is_gzip(path) else None)


def require_unpacked_size(path: Path) -> None:
    """Refuse a gzip file that unpacks to more than the limit, without keeping any of it."""
    if not is_gzip(path):
        return
    with open_text(path) as file:
        size, on_disk = 0, path.stat().st_size
        while block := file.buffer.read(2**22):  # type: ignore[attr-defined]
            size += len(block)
            require_size(path, size, on_disk, "unpacks to at least", MOST_ZIP_GROWTH)
