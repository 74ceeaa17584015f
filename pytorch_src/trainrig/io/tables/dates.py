"""Dates and times in text. They become `datetime64[us]`, in UTC where they have a zone."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.errors import ConfigError
from trainrig.io.tables.cells import Cells, matches
from trainrig.io.tables.numbers import OFFER_MISSING, given_in

DATE = np.dtype("datetime64[us]")
FORMAT_KEY = "data_loader.args.date_format"

_MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<m>{'|'.join(_MONTH_NAMES)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY, _YEAR = r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<y>\d{4}|\d\d)"
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?(?: ?(?P<half>[ap])m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_TIME = rf"(?:(?:t|,? +){_CLOCK})?"
_CLEAR_FORMS = (
    rf"(?P<y>\d{{4}})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?){_TIME}",
    rf"{_WEEKDAY}{_DAY}[- /]?{_MONTH},?[- /]?{_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_MONTH}[- /]{_DAY},?[- /]{_YEAR}{_TIME}",
    rf"(?P<d>\d\d?)\. ?(?P<m>\d\d?)\. ?(?P<y>\d{{4}}){_TIME}",
    rf"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d){_TIME}",
)
_OPEN_FORM = rf"(?P<a>\d\d?)[-/](?P<b>\d\d?)[-/](?P<c>\d{{4}}|\d\d){_TIME}"
"""Day and month in either order, or with a two-digit year first."""
_ORDERS = ("%d/%m/%Y", "%m/%d/%Y", "%y/%m/%d")
_SHORT_FORMS = (r"(?P<y>(?:19|20)\d\d)-(?P<m>\d\d)", rf"{_MONTH}[- ](?P<y>\d{{4}})", _CLOCK)
"""A month, or a time of day. Labels look like these too, so they count only if all cells do."""
_UNREAD_FORM = r"\d\d?(\.\d\d?\.|\.? [a-zäéû]{3,10}\.? )(19|20)\d\d( \d.*)?"
"""Dates that we cannot read, such as `14. März 2024`. They are an error, and not a category."""
_COMPACT_FORM = rf"(?P<y>\d{{4}})(?P<m>\d\d)(?P<d>\d\d){_TIME}"
_CELLS_TO_JUDGE = 1000


def are_dates(cells: Cells, given: np.ndarray, format: str | None) -> bool:
    """Return whether most values are dates. A code such as `12-34-56` only looks like one."""
    values = cells.values.filter(given)[:_CELLS_TO_JUDGE]
    if not matches(values, r"(.*\d){3}.*").any():
        return False
    found = ~np.isnat(_by_format(values, format)) | matches(values, _UNREAD_FORM)
    for form in _CLEAR_FORMS:
        found |= ~np.isnat(_by_form(values, form))
    found |= (~np.isnat(_in_each_order(values))).any(axis=0)
    if 2 * found.sum() > len(values):
        return True
    is_ratio = matches(values, r"\d:\d\d").all()
    return not is_ratio and any(not np.isnat(_by_form(values, f)).any() for f in _SHORT_FORMS)


def parse_dates(
    cells: Cells, given: np.ndarray, format: str | None
) -> tuple[np.ndarray, str | None]:
    """Return a date or NaT for each row, and the order of day and month if it was inferred.

    `given` marks the values that are not empty. `format` is tried first, and then each form that
    can be read in only one way. The order is returned as a format, such as `%d/%m/%Y`.
    """
    values = pc.if_else(given, cells.values, None)
    if format is None:
        with suppress(pa.ArrowInvalid):
            values[:_CELLS_TO_JUDGE].cast(pa.timestamp("us"))  # A cast is slow to fail.
            return cells.spread(np.array(values.cast(pa.timestamp("us")), DATE)), None
    dates, found = _by_format(cells.values, format), None
    fits_format = not np.isnat(dates).all()
    for form in (*_CLEAR_FORMS, *_SHORT_FORMS, _COMPACT_FORM):
        if (left := given & np.isnat(dates)).any():
            dates[left] = _by_form(cells.values.filter(left), form)
    if (is_open := given & np.isnat(dates) & matches(cells.values, _OPEN_FORM)).any():
        readings = _in_each_order(cells.values.filter(is_open))
        order = _order_of(format)
        # A cell that the format does not fit casts doubt on those that it happens to fit.
        if not fits_format and (order is None or np.isnat(readings[order]).any()):
            order, found = _only_order(cells, is_open, readings)
        if order is not None:
            dates[is_open] = readings[order]
    if (faulty := given & np.isnat(dates)).any():
        wanted = f"a date as in {format}" if format else f"a date, or needs {FORMAT_KEY}"
        raise cells.error(faulty, f"is not {wanted}. {OFFER_MISSING}")
    return cells.spread(np.where(given, dates, np.datetime64("NaT", "us"))), found


def as_dates(values: Sequence[object], name: str, format: str | None = None) -> np.ndarray:
    """Parse values that come from no table: text, `datetime`, `datetime64` or None."""
    column = pa.chunked_array([[str(value).replace("NaT", "") for value in values]], pa.string())
    cells = Cells.of(name, column, lambda row: "The value").tidied(trim=True, plain_spaces=True)
    return parse_dates(cells, given_in(cells), format)[0]


def _order_of(format: str | None) -> int | None:
    """Return the place in `_ORDERS` of a format that starts as one of them does."""
    starts = [order[:6] for order in _ORDERS]
    start = (format or "").replace("-", "/")[:6]
    return starts.index(start) if start in starts else None


def _only_order(cells: Cells, chosen: np.ndarray, readings: np.ndarray) -> tuple[int, str | None]:
    """Return which of the `readings` fits the most cells, and its format if no other ties."""
    fitting = (~np.isnat(readings)).sum(axis=1)
    best = readings[fitting == fitting.max()]
    unclear = np.zeros(len(chosen), bool)
    unclear[chosen] = (best != best[0]).any(axis=0)
    if unclear.any() and not np.isnat(best[0]).any():
        year = "%Y" if matches(cells.values.filter(unclear), r"\d+\D\d+\D\d{4}.*")[0] else "%y"
        raise cells.error(
            unclear,
            f"could have the day or the month first. Set {FORMAT_KEY}, such as '%d/%m/{year}' or "
            f"'%m/%d/{year}'.",
        )
    order = int(fitting.argmax())
    return order, _ORDERS[order] if len(best) == 1 else None


def _in_each_order(values: pa.Array) -> np.ndarray:
    """Return the values as read in each of `_ORDERS`, with the shape (3, values)."""
    forms = [
        _OPEN_FORM.replace("<a>", f"<{a}>").replace("<b>", f"<{b}>").replace("<c>", f"<{c}>")
        for a, b, c in ("dmy", "mdy", "ymd")
    ]
    readings = np.stack([_by_form(values, form) for form in forms])
    readings[2, ~matches(values, r"\d\d\D\d\d\D.*")] = np.datetime64("NaT", "us")
    return readings


def _by_format(values: pa.Array, format: str | None) -> np.ndarray:
    if format is None:
        return np.full(len(values), "NaT", DATE)
    import pandas as pd  # Arrow's own strptime has no %f for fractions of a second.

    texts = values.to_numpy(zero_copy_only=False)
    try:
        if "%" not in format:
            raise ValueError("it has no code such as %d")
        dates = pd.to_datetime(texts, format=format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise ConfigError(f"'{format}' is no strptime format: {error}.", FORMAT_KEY) from None
    return np.array(dates.tz_localize(None), DATE)


def _by_form(values: pa.Array, form: str) -> np.ndarray:
    """Parse by a regular expression. Other forms, and days that do not exist, become NaT.

    Arrow's `strptime` reads no fractions of a second and `24` as the year 24; pandas is slower.
    """
    dates, fits = np.full(len(values), "NaT", DATE), matches(values, form)
    if not fits.any():
        return dates
    parts = pc.extract_regex(pc.ascii_lower(values.filter(fits)), f"^(?:{form})$")
    texts = {field.name: parts.field(field.name) for field in parts.type}

    def number(name: str, default: int = 0) -> np.ndarray:
        if name not in texts:
            return np.full(len(parts), default)
        if name == "m" and "jan" in form:
            return pc.index_in(texts[name], pa.array(_MONTH_NAMES)).to_numpy() + 1
        digits = pc.if_else(pc.equal(texts[name], ""), str(default), texts[name])
        if name == "second":
            return pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy()
        return digits.cast(pa.int64()).to_numpy()

    def has(name: str, text: str) -> np.ndarray:
        return matches(texts[name], text) if name in texts else np.zeros(len(parts), bool)

    year, month, day = number("y", 1970), number("m", 1), number("d", 1)
    year = year + has("y", r"\d\d") * np.where(year < 69, 2000, 1900)  # As strptime does.
    hour, minute, second = number("hour"), number("minute"), number("second")
    exists = (month >= 1) & (month <= 12) & (hour < 24) & (minute < 60) & (second < 61)
    hour = np.where(has("half", "[ap]"), hour % 12 + 12 * has("half", "p"), hour)
    zone = (60 * number("zone_hours") + number("zone_minutes")) * np.where(has("sign", "-"), -1, 1)
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    exists &= days.astype("datetime64[M]") == months
    micros = (60 * hour + minute - zone) * 60_000_000 + np.floor(second * 1e6 + 1e-4).astype(int)
    dates[fits] = np.where(
        exists, days + micros.astype("timedelta64[us]"), np.datetime64("NaT", "us")
    )
    return dates
