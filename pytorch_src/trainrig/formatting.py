"""Pieces of wording that messages share."""

import itertools
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

HIDDEN = "***"
_USERINFO = re.compile(
    r"""(?P<start>[a-z0-9]{2}:/{1,2})  # One slash is left of a URL that was taken for a path.
    (?P<userinfo>
        [^/?\#\s]+
      # People leave a password's /, ?, # and spaces unescaped. Digits alone are a port.
      | [^/?\#\s:\[]*:(?!\d+(?:[/?\#\s]|[.,:;'")]+\s))(?:(?!://)[^@\n]){1,256}
    )@""",
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_PARAMETER = re.compile(
    r"""([?&;#][\w.-]{0,40}
    (?:pass|password|passwd|passphrase|pwd|token|secret|key|sig|signature|credentials?
      |auth|authorization|jwt|odbc_connect)=)
    (?:[^&\s'"]|['"](?=\w))+""",
    re.IGNORECASE | re.VERBOSE,
)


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


def without_credentials(text: str) -> str:
    """Put `***` for the user and password of each URL in `text`, and for parameters like `token`.

    A user's name alone stays, except in a web address, where it is usually a token.
    """

    def hide(found: re.Match[str]) -> str:
        is_web = text[: found.start("userinfo")].lower().rstrip(":/").endswith(("http", "https"))
        return f"{found['start']}{HIDDEN}@" if is_web or ":" in found["userinfo"] else found[0]

    return _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", _USERINFO.sub(hide, text))


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
