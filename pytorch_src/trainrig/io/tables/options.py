"""The kinds of columns, and what a user may say about how a table is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

Kind = Literal["integer", "number", "boolean", "text", "date"]


@dataclass(frozen=True)
class ReadOptions:
    missing_values: Sequence[str | float] = ()
    """Further spellings of an empty cell. A number matches however it is written."""
    date_format: str | Mapping[str, str] | None = None
    """A `strptime` format for all columns, or one for each by name."""
    sheet: str | None = None
    version: int = 2
    """Version 1 of the rules, which stored runs may follow, infers no dates, reads `038` as 38,
    knows no thousands separators and leaves no-break spaces in labels."""

    @classmethod
    def of(cls, missing_values: Any, date_format: Any, sheet: Any, version: int = 2) -> Self:
        """From a loader's arguments, in which one value stands for a list of one."""
        is_list = isinstance(missing_values, list | tuple | None)
        spellings = tuple(missing_values or ()) if is_list else (missing_values,)
        return cls(spellings, date_format, None if sheet is None else str(sheet), version)

    def format_of(self, column: str) -> str | None:
        formats = self.date_format
        return formats.get(column) if isinstance(formats, Mapping) else formats
