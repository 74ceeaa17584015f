"""The times of samples: which column holds them, how they are written, and where clocks jump."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from trainrig.errors import DataError
from trainrig.io.tables import as_dates, folded

_TIME_NAME = re.compile(
    r"(elapsed_?|rel_|relative_|date_?)?(time|zeit)(_?(stamps?|stempel|values|s|sec|ms|us))?"
    r"|times|elapsed|seconds"
)
_TIME_UNIT = re.compile(
    r"|[mµμun]?s(ec)?|(milli|micro)?seconds?|min(utes?)?|h(ours?)?|utc|[ymdhs]{2,4}\W.*",
    re.IGNORECASE,
)
_DURATION = r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d([.,]\d+)?|P(\d+D)?T[\d.HMS]+|[\d.]+ ?(m?s|min|h)|"
_MINUTES = r"\d+:\d\d[.,]\d+"
SECOND, HOUR, DAY = (np.timedelta64(1, unit).astype("m8[us]") for unit in ("s", "h", "D"))


def time_names(units: Mapping[str, str]) -> list[str]:
    """Return those of the columns whose name and unit are a time's. `T` is a temperature."""
    return [
        name
        for name, unit in units.items()
        if (name == "t" or _TIME_NAME.fullmatch(folded(name))) and _TIME_UNIT.fullmatch(unit)
    ]


def read_times(
    values: np.ndarray, unit: str, format: str | None = None, parses_dates: bool = True
) -> tuple[np.ndarray | None, str]:
    """Return a column of times as numbers or `datetime64[us]`, and its unit. None if it is none.

    Durations become seconds. `format` is a `strptime` format for dates in text.
    """
    if values.dtype.kind in "iuf":
        return values, unit
    if values.dtype.kind in "mM":
        return values / SECOND if values.dtype.kind == "m" else values.astype("M8[us]"), "s"
    texts = values.astype(str)
    # Times of day look like durations, but as dates they can pass midnight.
    with suppress(DataError):
        if parses_dates:
            return as_dates(texts.tolist(), "time", format), "s"
    seconds = _as_seconds(texts)
    return seconds, unit if seconds is None else "s"


def _as_seconds(texts: np.ndarray) -> np.ndarray | None:
    """Parse texts such as `0 days 00:00:01.5` and `01:30.5`. None if any is no duration."""
    import pandas as pd

    cells = pd.Series(texts, dtype=str).str.strip()
    cells = cells.mask(cells.str.fullmatch(_MINUTES), "00:" + cells)
    if not cells.str.fullmatch(_DURATION).all():
        return None
    durations = pd.to_timedelta(
        cells.str.replace(r"(\d),(\d)", r"\1.\2", regex=True), errors="coerce"
    )
    return durations.to_numpy() / SECOND


def without_clock_jumps(stamps: np.ndarray, record: np.ndarray) -> np.ndarray:
    """Return `datetime64[us]` that go on where a clock was set back or forward within a record.

    The stamps are in the file's order, and `record` numbers their records in ascending order.
    Times of day pass midnight, and local times jump by an hour when summer time starts or ends.
    """
    steps = np.diff(stamps)
    is_step = (np.diff(record) == 0) & ~np.isnat(steps)
    since_epoch = stamps - np.datetime64(0, "us")
    if not is_step.any():
        return stamps
    if not (np.abs(since_epoch) >= DAY).any():  # A time of day is read as one on 1 January 1970.
        shifts = ((steps < -DAY / 2).astype(int) - (steps > DAY / 2)) * DAY
    else:
        usual = np.median(steps[is_step].astype(np.int64)).astype("m8[us]")
        slack = min(3 * usual, HOUR / 2)
        reached = since_epoch[1:]
        # Clocks are changed on the hour, in the night to a Sunday. 4 January 1970 was one.
        is_change = ((reached - 3 * DAY) % (7 * DAY) < 5 * HOUR) & (reached % HOUR <= slack)
        is_back = (steps > -HOUR) & (steps <= slack - HOUR)
        is_forward = (steps > HOUR) & (steps <= HOUR + slack) & (usual < HOUR / 2)
        shifts = is_change * (is_back.astype(int) - is_forward) * HOUR
    total = np.cumsum(np.append(0 * SECOND, shifts * is_step))
    return stamps + (total - total[np.searchsorted(record, record)])
