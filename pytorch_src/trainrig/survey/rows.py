"""The first rows of a table, and the patterns in them that tell records from samples.

They are read in the light of a `Question`, which is what the user's options already say.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.config.overrides import as_argument
from trainrig.data.field import is_missing
from trainrig.datasets.series.curves import split_unit
from trainrig.datasets.series.sheets import TAG_NAME, VALUE_NAME, numbered_runs
from trainrig.datasets.series.times import SECOND, read_times, time_names
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import one_line
from trainrig.io.tables import ReadOptions, folded, open_table

MOST_CELLS, MOST_COLUMNS = 200_000, 300
FEWEST_SAMPLES, FEWEST_CURVES = 4, 4
SMOOTH = 0.5
"""Neighbours in a curve are at least so well correlated. Unrelated records come near 0."""

_RECORD = (
    "run|part|piece|workpiece|record|recording|curve|series|trial|test|experiment|specimen|case|"
    "shot|stroke|cycle|unit|engine|subject|patient|file|filename|teile?|bauteil"
)
_NUMBERED = (
    f"{_RECORD}|sample|row|item|order|job|lot|batch|serial|serien|measurement|lfd|product|article|"
    "customer|account|invoice"
)
_ID_NAME = re.compile(
    rf"(.* )?(u?u?id|guid|sn|dmc|barcode|serial)|id .*|identifier|{_RECORD}|"
    rf"(.* )?({_NUMBERED}) ?(id|no|nr|num|number|nummer|index|idx|key|name)|"
    r"no|nr|num|number|nummer|index|idx|key"
)
_COUNTER_WORD = re.compile(
    r"sample|step|timestep|point|frame|tick|cycle|index|idx|[ikn]|year|month|week|day|hour"
)


@dataclass(frozen=True)
class Question:
    """The data, and what the user's own options already say about it."""

    path: Path
    loader: str | None
    """The name of the format, if it is known."""
    args: Mapping[str, Any]
    """The loader's arguments that the user has set."""
    targets: list[str]
    normal: Mapping[str, Any]
    detects: bool
    """Whether the task is to flag anomalies."""
    has_feedback: bool = False
    """Whether a file of feedback may give the `labels`, so that the data need not have them."""

    @property
    def labels(self) -> list[str]:
        """The columns that say what a record is, so that each record has one value of them."""
        return [*self.targets, *self.normal]


def doubt(cause: str, *answers: tuple[Mapping[str, Any], str]) -> ConfigError:
    """Return the error for data with several readings. Each answer is options and their meaning."""
    typed = [shlex.join(as_argument(*option) for option in keys.items()) for keys, _ in answers]
    width = max(map(len, typed))
    lines = [f"  {keys:<{width}}  {words}" for keys, (_, words) in zip(typed, answers, strict=True)]
    return ConfigError("\n".join(map(one_line, [f"{cause} Set one of:", *lines])))


def words_of(name: str) -> list[str]:
    """Split a column's name into words in lower case: `PartID (new)` gives `part` and `id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\s*[(\[].*[)\]]$", "", name))
    return re.findall(r"[^\W_]+", spaced.casefold()) or [""]


def is_named_like_id(name: str) -> bool:
    """Return whether a column is called as ids are, such as `part_no`, but not `mach_number`."""
    return not split_unit(name)[1] and bool(_ID_NAME.fullmatch(" ".join(words_of(name))))


@dataclass(frozen=True)
class Grouping:
    """A column whose values repeat as the ids of a long table's records do."""

    name: str
    count: int
    """How many values it has."""
    clock: str | None
    """A column that rises among the rows of each value."""
    restarts: bool
    """Whether that clock covers the same times again for other values."""
    shares_times: bool
    """Whether it even has the very same times for them, as a controller's samples have."""
    is_smooth: bool
    """Whether the rows of a value follow each other as samples do."""
    is_timed: bool
    """Whether the clock holds times or counts samples, rather than being any number that rises."""
    varying_label: str | None
    """Says in words which label differs among the rows of a value, if one does."""

    @property
    def is_sure(self) -> bool:
        """Whether the signs are enough to take the rows for samples without asking."""
        is_named = is_named_like_id(self.name)
        if self.is_smooth:
            return is_named or (self.restarts and self.is_timed)
        return is_named and self.restarts and self.shares_times


class FirstRows:
    """The first rows of a table, which are enough to tell what it holds.

    `landmarks` are names by which its header is known. Of a table of tags, only one tag is kept.
    """

    def __init__(self, path: Path, question: Question, landmarks: Sequence[str] = ()) -> None:
        options = replace(ReadOptions.among(question.args), most_cells=MOST_CELLS)
        kinds = question.args.get("columns")
        self.path, self._question = path, question
        self.table = table = open_table(path, (), kinds, landmarks, options=options)
        plain = [name for name in table.names if not table.is_list(name)]
        wanted = dict.fromkeys([*plain[:MOST_COLUMNS], *plain[-10:]])
        try:
            table.load(wanted)
        except DataError:
            # A column that is in doubt here may be clear further down, or may never be used.
            for name in wanted:
                with suppress(DataError):
                    table.load([name])
            if not table.loaded:
                raise
        self.columns = {name: table.loaded[name] for name in wanted if name in table.loaded}
        for name, values in list(self.columns.items()):
            if any(str(cell).lower().endswith(".npy") for cell in values[:FEWEST_SAMPLES]):
                del self.columns[name]
                plain.remove(name)
        self.has_arrays = len(plain) < len(table.names)
        self.is_partial = len(table) >= (options.most_rows(len(table.names)) or 0)
        self.labels = [name for name in self.columns if self._is_among(name, question.labels)]
        self.has_tags = self._keep_one_tag()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @cached_property
    def named_times(self) -> list[str]:
        """The columns that the loader takes for times by their names."""
        rules = self.table.options.table_rules
        return [name for name in self.columns if time_names(dict([split_unit(name, rules)]))]

    @cached_property
    def times(self) -> dict[str, np.ndarray]:
        """The columns that hold times, by their names or as dates, in seconds or their own unit."""
        found = {}
        for name, values in self.columns.items():
            is_named = self._is_among(name, [self._question.args.get("time") or ""])
            if is_named or name in self.named_times or values.dtype.kind == "M":
                times = read_times(values, "", parses_dates=False)[0]
                if times is not None and name not in self.labels:
                    is_date = times.dtype.kind == "M"
                    found[name] = (times - np.datetime64(0, "us")) / SECOND if is_date else times
        return found

    @cached_property
    def counters(self) -> dict[str, np.ndarray]:
        """The columns of whole numbers that are named as a count of samples, such as `step`."""
        return {
            name: values
            for name, values in self.numbers.items()
            if _COUNTER_WORD.fullmatch(words_of(name)[0]) and _is_discrete(values)
        }

    @cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """The columns of numbers that are no times, labels or saved row numbers."""
        others = {*self.times, *self.labels, *self.table.bookkeeping_columns()}
        return {
            name: values.astype(float)
            for name, values in self.columns.items()
            if values.dtype.kind in "iuf" and name not in others
        }

    @cached_property
    def keys(self) -> list[str]:
        """The columns that could name something: text or whole numbers, with no empty cell."""
        others = {*self.times, *self.labels, *self.table.doubts, *self.table.bookkeeping_columns()}
        return [
            name
            for name, values in self.columns.items()
            if name not in others | {"split"} and _is_discrete(values)
        ]

    def is_unique(self, name: str) -> bool:
        return len(np.unique(self.columns[name])) == len(self) > 1

    def is_nearly_unique(self, name: str) -> bool:
        """Return whether most values are distinct. The loader refuses a duplicate, by its line."""
        return 2 * len(np.unique(self.columns[name])) > len(self)

    def is_smooth(self) -> bool:
        """Return whether some number changes from row to row as the samples of one curve do."""
        return max(self._likeness(np.zeros(len(self), int)), default=0) > SMOOTH

    def groupings(self) -> list[Grouping]:
        """Return the columns that may tell the curves of a long table apart."""
        return [grouping for name in self.keys if (grouping := self._grouping(name))]

    def clock(self, record: np.ndarray | None = None, in_blocks: bool = False) -> str | None:
        """Return the column that rises within nearly each record. By default all rows are one.

        Any number may do if the records lie `in_blocks`, but times and counters come first.
        """
        record = np.zeros(len(self), int) if record is None else record
        order, is_inside = _by_record(record)
        others = {n: v for n, v in self.numbers.items() if in_blocks and not is_named_like_id(n)}
        for name, values in (self.times | self.counters | others).items():
            steps = np.diff(values[order])[is_inside]
            goes_back = np.bincount(record[order][1:][is_inside], steps < 0) > 0
            if len(steps) and (steps > 0).mean() >= 0.8 and goes_back.mean() <= 0.1:
                return name
        return None

    def varying_label(self, record: np.ndarray | None = None) -> str | None:
        """Say how a label changes within a record, if one does. By default all rows are one."""
        order, is_inside = _by_record(np.zeros(len(self), int) if record is None else record)
        for name in self.labels:
            values = self.columns[name][order]
            is_given = ~is_missing(values)
            changes = (values[1:] != values[:-1]) & is_given[1:] & is_given[:-1] & is_inside
            if changes.any():
                row = int(changes.argmax())
                return f"'{name}' changes from {values[row]} to {values[row + 1]}"
        return None

    def even_clock(self) -> str | None:
        """Return the times, if they come at even steps and the numbers go with them smoothly."""
        likeness = self._likeness(np.zeros(len(self), int))
        for name, times in self.times.items() if likeness else ():
            steps = np.diff(times)
            step = np.median(steps)
            is_even = step > 0 and (np.abs(steps - step) <= 0.2 * step).mean() >= 0.8
            if is_even and np.mean(likeness) > SMOOTH / 2 and max(likeness) > SMOOTH:
                return name
        return None

    def curve_in_each_row(self) -> list[str]:
        """Return the numbered columns, if they are most of the table and each row is smooth."""
        runs = [list(run) for run in numbered_runs(list(self.numbers)).values()]
        in_runs = [name for run in numbered_runs(self.table.names).values() for name in run]
        others = len(self.table.names) - len(self.labels) - len(in_runs)
        if not runs or others > 2 + len(in_runs) / 10:
            return []
        rows = np.ma.masked_invalid(np.stack([self.numbers[name] for name in runs[0]], axis=1))
        rough = np.ma.mean(np.diff(rows) ** 2, axis=1) / (2 * rows.var(axis=1))
        return in_runs if np.ma.median(1 - rough) > SMOOTH else []

    def curve_in_each_column(self) -> list[str]:
        """Return the numbered columns, if they are all beside a time and resemble each other."""
        names = [name for run in numbered_runs(list(self.numbers)).values() for name in run]
        if self.labels or len(names) < max(len(self.numbers), 1) or self.clock() not in self.times:
            return []
        columns = np.ma.masked_invalid(np.stack([self.numbers[name] for name in names], axis=1))
        apart = (columns - columns.mean(axis=1, keepdims=True)).var()
        return names if apart < columns.var() / 2 else []

    def _grouping(self, name: str) -> Grouping | None:
        _, record, sizes = np.unique(self.columns[name], return_inverse=True, return_counts=True)
        is_named = is_named_like_id(name)
        if np.median(sizes) < FEWEST_SAMPLES or (len(sizes) < 2 and not self.is_partial):
            return None
        in_blocks = int(np.count_nonzero(np.diff(record))) < 1.1 * len(sizes)
        clock = self.clock(record, in_blocks) or (self._shuffled(record) if is_named else None)
        restarts = is_shared = False
        if clock:
            times = (self.numbers | self.times)[clock]
            order = np.lexsort((times, record))
            is_shared = len(np.unique(times)) <= 0.6 * len(times)
            spans = np.nansum(np.diff(times[order])[np.diff(record[order]) == 0])
            overlaps = spans > 1.5 * (np.nanmax(times) - np.nanmin(times))
            restarts = bool(overlaps and (is_shared or in_blocks))
        if not (in_blocks or restarts) or (len(sizes) < 2 and not is_named):
            return None
        is_smooth = max(self._likeness(record, clock), default=0) > SMOOTH or self._is_fast(clock)
        is_timed = clock in self.times or clock in self.counters
        if not (is_smooth or is_named or (restarts and is_timed and is_shared)):
            return None
        label = self.varying_label(record)
        return Grouping(name, len(sizes), clock, restarts, is_shared, is_smooth, is_timed, label)

    def _shuffled(self, record: np.ndarray) -> str | None:
        """Return the times, if records share them and none has one twice, in whatever order."""
        for name, times in self.times.items():
            distinct, place = np.unique(times, return_inverse=True)
            pairs = len(np.unique(record * len(distinct) + place))
            if len(distinct) <= 0.6 * len(times) and pairs == len(times):
                return name
        return None

    def _is_fast(self, clock: str | None) -> bool:
        """Return whether a clock of dates ticks many times a second, as no line of parts does."""
        is_date = clock is not None and self.columns[clock].dtype.kind == "M"
        return is_date and bool(np.median(np.abs(np.diff(self.times[str(clock)]))) < 0.2)

    def _likeness(self, record: np.ndarray, clock: str | None = None) -> list[float]:
        """Return how well each number is correlated with the one before it in its record."""
        clocks = self.numbers | self.times
        order = np.lexsort((clocks[clock], record) if clock else (record,))
        is_inside, found = np.diff(record[order]) == 0, []
        for name, values in self.numbers.items():
            is_given = np.isfinite(values)
            sums = np.bincount(record, np.where(is_given, values, 0))
            means = sums / np.bincount(record, is_given).clip(min=1)
            apart = (values - means[record])[order]
            steps = np.diff(apart)[is_inside]
            steps = steps[np.isfinite(steps)]
            # What only counts up, as the number of a row or a lot does, is smooth in any table.
            is_count = name == clock or (name in self.keys and (steps >= 0).all())
            if not is_count and np.count_nonzero(steps) > 1:
                found.append(1 - np.mean(steps**2) / (2 * np.nanmean(apart**2)))
        return found

    def _keep_one_tag(self) -> bool:
        """In a table with a row for each time and tag, keep the rows of the first tag alone."""
        names = {folded(split_unit(name)[0]): name for name in self.columns}
        tags = [self.columns[name] for stem, name in names.items() if TAG_NAME.fullmatch(stem)]
        if not (tags and len(self) and self.times and any(map(VALUE_NAME.fullmatch, names))):
            return False
        is_kept = tags[0] == tags[0][0]
        if is_kept.all() or is_kept.sum() < FEWEST_SAMPLES:
            return False
        self.columns = {name: values[is_kept] for name, values in self.columns.items()}
        self.times = {name: times[is_kept] for name, times in self.times.items()}
        return True

    @staticmethod
    def _is_among(name: str, names: Sequence[str]) -> bool:
        return not {folded(name), folded(split_unit(name)[0])}.isdisjoint(map(folded, names))


def _is_discrete(values: np.ndarray) -> bool:
    if not len(values) or values.dtype.kind not in "iufUO" or is_missing(values).any():
        return False
    return values.dtype.kind != "f" or not (values % 1).any()


def _by_record(record: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows grouped by record, and which of the steps between them lie within one."""
    order = np.argsort(record, kind="stable")
    return order, np.diff(record[order]) == 0
