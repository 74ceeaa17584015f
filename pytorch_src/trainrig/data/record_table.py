"""The table of a data set's records: their ids, their columns, and the file that holds each."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed, suggestion

if TYPE_CHECKING:
    from trainrig.io.tables import Table

Where = Mapping[str, Any] | Callable[[Any], Any]
"""A filter on records. In a config it is data; in Python it may be a function of the row."""

SPLIT_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
MOST_UNUSED, MOST_UNDATED = 32, 0.1
_BOUNDS = {"min": np.greater_equal, "max": np.less_equal}
_SWITCH_WORDS = {"yes": True, "true": True, "no": False, "false": False}


VERDICT, GOOD, BAD = "verdict of the feedback", 1, -1
"""The column that feedback for a detector adds, and its values. 0 is no feedback."""


@dataclass(frozen=True)
class Amendment:
    """What a file of feedback changes about the records."""

    columns: Mapping[str, np.ndarray]
    """They replace the data's columns of those names, or are added to them."""
    withheld: np.ndarray
    """Whether each record is left out, as if it did not pass `where`."""
    account: Mapping[str, Any]
    """The file's `location`, a `digest` of what it says, and more, as JSON values."""


@dataclass(frozen=True)
class RecordTable:
    """All that is known of the records before one is read. Every array has a value per record.

    A source builds one with `of_table` or `of_files`, and assigns it to its `record_table`.
    """

    ids: np.ndarray
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    sort_keys: np.ndarray | None = None
    """A random split is drawn over the records in this order, so that sorting a table keeps it."""
    table: "Table | None" = None
    """The user's table, if the records are its rows."""
    files: Sequence[object] = ()
    """What holds the records' fields. Messages name each by its `str`."""
    file_numbers: np.ndarray | None = None
    """Each record's place in `files`, or -1 if it has no file."""
    unlisted: Sequence[str] = ()
    """The files that no row of the table names."""
    amendment: Amendment | None = None

    @classmethod
    def of_table(cls, table: "Table", columns: Mapping[str, np.ndarray] | None = None) -> Self:
        """Return the rows of a table whose needed columns are loaded. `columns` replace its own."""
        table.refuse_totals()
        return cls(table.ids, table.columns if columns is None else columns, table.keys, table)

    @classmethod
    def of_files(
        cls,
        ids: np.ndarray,
        keys: np.ndarray,
        files: Sequence[object],
        columns: Mapping[str, np.ndarray] | None = None,
        table: "Table | None" = None,
    ) -> Self:
        """Return a record for each of `files` or, with a `table`, its rows matched to them by id.

        `ids`, `keys` and `columns` have a value for each file. The keys are the ids as
        `canonical_id` gives them. The table's loaded columns come before those of the files.
        """
        if table is None:
            return cls(ids, columns or {}, ids, None, files, np.arange(len(ids)))
        table.refuse_totals()
        numbers = places_among(table.keys, keys)
        if len(table) and len(ids) and (numbers < 0).all():
            raise DataError(
                f"No id in {table.path} ({listed(table.ids, 3)}) matches one in the data's files "
                f"({listed(ids, 3)}), such as {files[0]}."
            )
        joined = {name: values[numbers] for name, values in (columns or {}).items()} | table.loaded
        strays = np.setdiff1d(np.arange(len(ids)), numbers).tolist()
        unlisted = [str(files[number]) for number in strays]
        return cls(table.ids, joined, table.keys, table, files, numbers, unlisted)

    def amended(self, amendment: Amendment) -> Self:
        # A chain leaves the columns of a table unread until they are needed.
        columns: Any = ChainMap(dict(amendment.columns), self.columns)  # type: ignore[arg-type]
        return replace(self, columns=columns, amendment=amendment)

    def present(self) -> np.ndarray:
        """Return whether each record has its file."""
        return np.ones(len(self.ids), bool) if self.file_numbers is None else self.file_numbers >= 0

    def column(self, name: str) -> np.ndarray:
        """Return a column for a model to use. Numbers with stray text among them are refused."""
        if self.table:
            self.table.refuse_doubts(name)
        return self.columns[name]

    def date_column(self) -> str | None:
        """Return the name of the first column that has a date for nearly every record.

        Of a table's columns that nothing else has needed, only the first few are read for this.
        """
        lazy = [name for name in self.columns if self.table and name in self.table.names]
        unread = [name for name in lazy if self.table and name not in self.table.loaded]
        with suppress(DataError):  # A column that nobody uses may be unreadable.
            if self.table:
                self.table.load(unread[:MOST_UNUSED])
        passed_over = set(unread[MOST_UNUSED:])
        for name in (name for name in self.columns if name not in passed_over):
            with suppress(DataError):
                values = self.columns[name]
                if values.dtype.kind == "M" and np.isnat(values).mean() <= MOST_UNDATED:
                    return name
        return None

    def split_order(self) -> np.ndarray:
        """Return the indices in the order over which a random split is drawn."""
        if self.sort_keys is None:
            return np.arange(len(self.ids))
        return np.argsort(self.sort_keys, kind="stable")

    def split_marks(
        self,
        name: str,
        locate: Callable[[int, str], str],
        meanings: Mapping[str, str] = SPLIT_SPELLINGS,
    ) -> np.ndarray:
        """Read a column as `train`, `val` and `test`. `meanings` come before the usual words."""
        written, inverse = np.unique(self.columns[name], return_inverse=True)
        marks = np.array(
            [
                meanings.get(mark) or SPLIT_SPELLINGS.get(mark.casefold(), "")
                for mark in map(str, written)
            ]
        )
        if len(unknown := np.flatnonzero((marks == "")[inverse])):
            raise DataError(
                f"{locate(int(unknown[0]), name)}: the split '{written[inverse[unknown[0]]]}' "
                "is none of train, val and test."
            )
        return marks[inverse]

    def locate(self, index: int, name: str | None = None) -> str:
        """Name a record for a message, with the line or the file that holds its value `name`."""
        number = -1 if self.file_numbers is None else int(self.file_numbers[index])
        if self.table and (number < 0 or name in self.table.names):
            return f"Record {self.ids[index]} ({self.table.locate(index)})"
        if number < 0:
            return f"record {self.ids[index]}"
        return f"Record {self.ids[index]} ({self.files[number]})"


def comparable(*keys: np.ndarray) -> list[np.ndarray]:
    """Return arrays of ids' keys in one type: all as text, unless all are whole numbers."""
    is_whole = all(part.dtype.kind == "i" for part in keys)
    return [part if is_whole else part.astype(str) for part in keys]


def places_among(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the place of each of `keys` in `among`, or -1. The id 7 is the id "7"."""
    keys, among = comparable(keys, among)
    if not len(among):
        return np.full(len(keys), -1)
    order = np.argsort(among)
    places = order[np.searchsorted(among, keys, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == keys, places, -1)


def matching_rows(
    where: Where | None,
    columns: Mapping[str, np.ndarray],
    rows: int,
    among: np.ndarray | None = None,
    *,
    key: str = "data_loader.args.where",
    strict: bool = True,
) -> np.ndarray:
    """Return which rows pass. A condition is a value, a list of them, or `{min, max}`, inclusive.

    With `among`, only those rows can pass, and a function sees no others. `key` names the option
    in messages. If `strict`, a listed text that no row has is an error.
    """
    passing = np.ones(rows, bool) if among is None else np.isin(np.arange(rows), among)
    if callable(where):
        import pandas as pd

        if passing.any():
            table = pd.DataFrame(dict(columns), index=range(rows))[passing].astype(object)
            passing[table.index] = table.apply(lambda row: bool(where(row)), axis=1)
        return passing
    for name, condition in (where or {}).items():
        if name not in columns:
            advice = suggestion(name, columns)
            raise ConfigError(f"there is no such column. {advice}", f"{key}.{name}")
        passing &= _meets(columns[name], condition, f"{key}.{name}", strict)
    return passing


def _meets(values: np.ndarray, condition: Any, key: str, strict: bool) -> np.ndarray:
    if isinstance(condition, Mapping):
        if unknown := [bound for bound in condition if bound not in _BOUNDS]:
            advice = suggestion(unknown[0], _BOUNDS)
            raise ConfigError(f"unknown bound '{unknown[0]}'. {advice}", key)
        passing = np.ones(len(values), bool)
        for bound, limit in condition.items():
            passing &= _BOUNDS[bound](*_comparable(values, limit, key))
        return passing
    choices = condition if isinstance(condition, list | tuple | set) else [condition]
    if values.dtype.kind in "UO":
        return _among_texts(values, choices, key, strict)
    if values.dtype.kind == "M":
        equal = [np.equal(*_comparable(values, value, key)) for value in choices]
        return np.any([np.zeros(len(values), bool), *equal], axis=0)
    return np.isin(values, [_as_number(value, key) for value in choices])


def _among_texts(values: np.ndarray, choices: Any, key: str, strict: bool) -> np.ndarray:
    """Return which texts are among `choices`. The number 3 matches `03` if no row says `3`."""
    texts, places = np.unique(values, return_inverse=True)
    chosen = np.isin(texts, np.array([str(value) for value in choices], str))
    found = set(texts[chosen].tolist())
    others = [value for value in choices if str(value) not in found]
    numbers = _codes_as_numbers(texts) if others else None
    for value in others:
        if numbers is not None and _is_number(value) and value in numbers:
            chosen |= numbers == value
        elif strict:
            raise ConfigError(f"no row has '{value}'. {suggestion(value, texts)}", key)
    return chosen[places]


def _comparable(values: np.ndarray, value: Any, key: str) -> tuple[np.ndarray, Any]:
    """Return the column and `value` in one type, so that a comparison means what it says."""
    if values.dtype.kind == "M":
        date = _as_date(value, key)
        return values.astype(date.dtype), date  # So a day covers all its times.
    if values.dtype.kind not in "UO":
        return values, _as_number(value, key)
    numbers = _codes_as_numbers(values) if _is_number(value) else None
    return (values, str(value)) if numbers is None else (numbers, value)


def _as_number(value: Any, key: str) -> float:
    try:
        return float(_SWITCH_WORDS.get(str(value).casefold(), value))
    except (TypeError, ValueError):
        raise ConfigError(f"the column does not hold text such as {value!r}.", key) from None


def _as_date(value: Any, key: str) -> np.datetime64:
    """Parse a year, a month, a day or a moment, and keep the precision it is written in."""
    from trainrig.io.tables import as_dates

    text = str(value).strip()
    try:
        date = as_dates([f"{text}-01" if len(text) == 4 else text], "where")[0]
    except DataError:
        date = np.datetime64("NaT", "us")
    if np.isnat(date):
        raise ConfigError(f"'{text}' is no clear date. Write it as in 2024-03-14.", key)
    unit = "us" if ":" in text else {4: "Y", 7: "M"}.get(len(text) * ("/" not in text), "D")
    return date.astype(f"datetime64[{unit}]")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _codes_as_numbers(texts: np.ndarray) -> np.ndarray | None:
    try:
        return np.where(texts == "", "nan", texts).astype(float)
    except ValueError:
        return None
