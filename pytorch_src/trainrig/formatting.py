"""Pieces of wording that messages share."""

import itertools
import re
from collections.abc import Collection, Iterable
from decimal import Decimal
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

SHARES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "precision": "precision",
    "recall": "recall",
    "faults_caught": "faults caught",
    "false_alarms": "false alarms",
    "events_caught": "events caught",
    "faults_caught_per_sample": "faults caught per sample",
    "false_alarms_per_sample": "false alarms per sample",
    "coverage": "coverage",
    "pairwise_precision": "pairwise precision",
    "pairwise_recall": "pairwise recall",
    "trigger_accuracy": "trigger accuracy",
}
"""The metrics that are written in percent."""
FRACTIONS = {
    "roc_auc": "ROC AUC",
    "dice": "Dice",
    "f1": "F1",
    "f1_per_sample": "F1 per sample",
    "pairwise_f1": "pairwise F1",
    "trigger_roc_auc": "trigger ROC AUC",
}
"""Those that lie between 0 and 1 too, but that their fields do not write in percent."""
AMOUNTS = {
    "mae": "mean absolute error",
    "rmse": "root mean square error",
    "event_delay": "median delay in samples",
    "event_delay_seconds": "median delay in seconds",
    "interval_width": "interval width",
    "energy_mae": "mean absolute error of energies",
    "energy_rmse": "root mean square error of energies",
    "force_mae": "mean absolute error of forces",
    "force_rmse": "root mean square error of forces",
    "stress_mae": "mean absolute error of stresses",
    "stress_rmse": "root mean square error of stresses",
}
METRIC_NAMES = SHARES | FRACTIONS | AMOUNTS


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
    """Return a number to some significant digits, with its unit. No whole digit is rounded away.

    Only numbers too long to read get an exponent.

    >>> measured(0.48412, "kN"), measured(34350.2), measured(0.00001234), measured(2.5e-9)
    ('0.4841 kN', '34,350', '0.00001234', '2.5e-09')
    """
    text = f"{value + 0.0:.{digits}g}"  # Adding zero takes the sign off -0.0.
    if min(1000, 10**digits) <= abs(float(text)) < 1e15:
        text = f"{value:,.0f}" if "e" in text else f"{Decimal(text):,}"
    elif 1e-6 <= abs(value) < 1:
        text = f"{Decimal(text):f}"
    return f"{text} {unit}".strip()


def percent(share: float, decimals: int = 1) -> str:
    """Return a share of 1 in percent, with more `decimals` where it would pass for none or all.

    >>> percent(0.9561), percent(0.01), percent(0.9996), percent(0.00003), percent(1)
    ('95.6%', '1%', '99.96%', '0.003%', '100%')
    """
    return f"{_short_of(100, 100 * float(share), decimals)}%"


def fraction(value: float) -> str:
    """Return a score between 0 and 1 to three decimals, or more where it would pass for either.

    >>> fraction(0.98712), fraction(0.99996), fraction(1.0)
    ('0.987', '0.99996', '1')
    """
    return _short_of(1, float(value), 3)


def _short_of(whole: int, value: float, decimals: int) -> str:
    """Round `value`, but never to 0 or to `whole`."""
    while value not in (0, whole) and round(value, decimals) in (0, whole):
        decimals += 1
    text = f"{value + 0.0:,.{decimals}f}"
    return text.rstrip("0").removesuffix(".") if decimals else text


def share_of(part: int, whole: int, noun: str) -> str:
    """Return a count beside the count that it is a part of, which must not be 0.

    >>> share_of(43, 45, "known fault")
    '43 of 45 known faults (95.6%)'
    """
    return f"{part:,} of {counted(whole, noun)} ({percent(part / whole)})"


def metric_name(key: str) -> str:
    """Return a metric in words. That of a user's own task gets spaces for its underscores."""
    return METRIC_NAMES.get(key, key.replace("_", " "))


def metric_text(key: str, value: float, unit: str = "") -> str:
    """Return a metric's value as its field writes it.

    >>> metric_text("accuracy", 0.9561), metric_text("dice", 0.9561), metric_text("mae", 0.9561)
    ('95.6%', '0.956', '0.9561')
    """
    if unit or not 0 <= value <= 1 or key not in SHARES | FRACTIONS:
        return measured(value, unit)
    return percent(value) if key in SHARES else fraction(value)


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
