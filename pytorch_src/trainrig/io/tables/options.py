"""The kinds of columns, and what a user may say about how a table is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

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

    def format_of(self, column: str) -> str | None:
        formats = self.date_format
        return formats.get(column) if isinstance(formats, Mapping) else formats
