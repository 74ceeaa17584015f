"""The kinds of columns, and what a user may say about how a table is written."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from trainrig.errors import ConfigError

Kind = Literal["integer", "number", "boolean", "text", "date"]


@dataclass(frozen=True)
class ReadOptions:
    """What a user may say about how a table is written."""

    missing_values: Sequence[str | float] = ()
    """Further spellings of an empty cell. A number matches however it is written."""
    date_format: str | Mapping[str, str] | None = None
    """A `strptime` format for all columns, or one for each by name."""
    sheet: str | None = None
    version: int = 2
    """Version 1 of the rules, which stored runs may follow, infers no dates, reads `038` as 38,
    knows no thousands separators and leaves no-break spaces in labels."""

    encoding: str = "utf-8"
    """Python's name for the encoding of a text file."""
    column_names: Sequence[str] = ()
    """The names of the columns, for a text file or sheet without a header."""

    @classmethod
    def of(
        cls,
        missing_values: Any,
        date_format: Any,
        sheet: Any,
        version: int = 2,
        *,
        encoding: str = "utf-8",
        column_names: Sequence[str] | None = None,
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
        return cls(spellings, date_format, sheet, version, codecs.lookup(encoding).name, names)

    def format_of(self, column: str) -> str | None:
        formats = self.date_format
        return formats.get(column) if isinstance(formats, Mapping) else formats
