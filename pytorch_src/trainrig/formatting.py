"""Pieces of wording that messages share."""

import itertools
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def counted(number: int, noun: str) -> str:
    """`1 record`, `8,982 records`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], most: int = 20) -> str:
    """`a, b, c and 12 more`."""
    items = items if isinstance(items, Collection) else list(items)
    words = [one_line(str(item)) for item in itertools.islice(items, most)]
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(words) + rest if words else "none"


def quoted(names: Iterable[object]) -> str:
    """List names in quotes, as in `'a', 'b'`."""
    return listed(f"'{name}'" for name in names)


def suggestion(name: object, valid: Iterable[object]) -> str:
    """Return a sentence that offers the nearest valid name, or else all of them."""
    by_folded = {str(choice).casefold(): str(choice) for choice in valid}
    if close := get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean '{by_folded[close[0]]}'?"
    return f"The choices are: {listed(by_folded.values(), 30)}."


def measured(value: float, unit: str = "", digits: int = 4) -> str:
    """Return a score to some significant digits, with its unit: `0.4841 kN`, `44773`."""
    is_large = 10**digits - 0.5 <= abs(value) < 1e9
    return f"{value:{'.0f' if is_large else f'.{digits}g'}} {unit}".strip()


def in_bytes(size: float) -> str:
    """`312 B`, `4.1 MB`."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, such as `\\x1b`. Line breaks stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Return `printable(text)` with its line breaks and tabs spelled out too."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
