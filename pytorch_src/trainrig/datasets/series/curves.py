"""The values that pass between the readers: the user's options, one file's rows, and all curves."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from trainrig.data.options import ARGS
from trainrig.errors import DataError
from trainrig.formatting import listed, quoted, suggestion
from trainrig.io.tables import Kind, ReadOptions, Table, folded, is_unit, open_table

SIGNAL, TIME, VALUE = "signal", "time", "value"
"""The field of the curves, and the names of a time and of a lone channel that have no other."""
TableLayout = Literal["auto", "long", "row_per_record", "column_per_record", "tags"]
LABEL_WORDS = {"label", "class", "target", "y", "result", "ok", "nok", "fault", "anomaly", "defect"}
LIFE = re.compile(r"(.*_)?(rul|remaining_(useful_)?life|time_to_failure)(_.*)?")
"""The name of a column or a file that says how long a machine has left."""
T = TypeVar("T")
NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_WITH_UNIT = re.compile(r"(.*\S)\s*(?:[(\uff08](.+)[)\uff09]|\[(.+)\])")
_LIKE_NUMBER = re.compile(r"\W*\d(?!.*[^\W\d_]{4})")


def split_unit(header: str, table_rules: int = 3) -> tuple[str, str]:
    """Return the name and the unit in `torque (N m)`, `torque [N m]` or `torque, N m`.

    The unit may be empty. After a comma, only a common one counts.
    """
    if match := _WITH_UNIT.fullmatch(header):
        return match[1], (match[2] or match[3]).strip()
    name, _, unit = map(str.strip, header.rpartition(","))
    has_unit = table_rules > 2 and name and is_unit(unit) and not unit.isdigit()
    return (name, unit) if has_unit else (header, "")


@dataclass(frozen=True)
class Reading:
    """The loader's arguments that decide how a file is read."""

    id_names: Sequence[str] = ("id", "index")
    channels: Sequence[str] = ()
    """Empty if the files decide."""
    patterns: Mapping[str, str] = field(default_factory=dict)
    """For some of `channels`, a shell pattern of the name that the files give it."""
    time: str | None = None
    finds_time: bool = False
    """Whether a column is taken for the time by its name, if `time` names none."""
    sample_rate: float | Literal["auto"] | None = None
    layout: TableLayout = "auto"
    repeated_times: str = "error"
    constant_channels: bool = True
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    options: ReadOptions = field(default_factory=ReadOptions)
    named: Sequence[str] = ()
    """The columns that the config uses as a record's values. They are no channels by default."""
    is_long: bool = False
    """Whether the files are long recordings, in which no value may depend on a later one."""

    @property
    def curve(self) -> list[str]:
        """The time and the channels, as far as they are named."""
        return [name for name in (self.time, *self.channels) if name]

    def open(self, path: Path, kinds: Mapping[str, Kind] | None = None) -> Table:
        """Open a table whose ids may repeat or be absent."""
        kinds = {**self.kinds, **(kinds or {})}
        return open_table(path, self.id_names, kinds, [], unique_ids=False, options=self.options)

    def split_units(self, headers: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Return each header's name and unit. It stays whole if the config or a twin needs that."""
        in_full = set(map(folded, [*self.curve, *self.named, *self.patterns.values()]))
        rules = self.options.table_rules
        parts = {header: split_unit(header, rules) for header in headers}
        # Beside `phase, B`, the end of `phase, A` is no unit.
        stems = Counter(
            folded(name if unit or rules < 3 else name.rsplit(",", 1)[0])
            for name, unit in parts.values()
        )
        return {
            header: (header, "")
            if stems[folded(name)] > 1 or folded(header) in in_full
            else (name, unit)
            for header, (name, unit) in parts.items()
        }

    def spellings(self, path: Path, names: Sequence[str]) -> dict[str, str]:
        """Return the config's name for those of a file's `names` that it mentions.

        Letter case does not count, and spaces, hyphens and underscores are alike.
        """
        given = [*self.curve, *self.named]
        by_folded = {folded(name): name for name in given if name not in names}
        spelled = {n: by_folded[folded(n)] for n in names if folded(n) in by_folded}
        spelled |= {name: name for name in names if name in given}
        for channel, pattern in self.patterns.items():
            found = [name for name in names if folded(name) == folded(pattern)]
            found = found or [name for name in names if fnmatchcase(folded(name), folded(pattern))]
            if len(found) > 1:
                raise DataError(
                    f"In {path}, the pattern '{pattern}' of {ARGS}.channels.{channel} fits more "
                    f"than one name: {listed(found)}."
                )
            if found:
                spelled = {old: new for old, new in spelled.items() if new != channel}
                spelled[found[0]] = channel
        return spelled

    def respelled(self, path: Path, by_name: Mapping[str, T]) -> dict[str, T]:
        """Return a file's parts under the config's names for them, where it has any."""
        spelled = self.spellings(path, list(by_name))
        displaced = set(spelled.values()) - spelled.keys()
        return {spelled.get(n, n): part for n, part in by_name.items() if n not in displaced}

    def require_curve(self, path: Path, names: Iterable[str], noun: str = "column") -> None:
        """Refuse a file whose `names` lack the time or a channel."""
        names = list(names)
        if missing := [self.patterns.get(n, n) for n in self.curve if n not in names]:
            offer = f" Where names differ by file, {ARGS}.channels can map each to a shell pattern."
            raise DataError(
                f"{path} has no {noun} {quoted(missing)}, which the field '{SIGNAL}' needs. "
                f"{suggestion(missing[0], names)}{offer * (noun == 'channel')}"
            )


@dataclass(frozen=True)
class Rows:
    """The samples of one file in its own order, as columns of one length. Every reader gives it."""

    columns: Mapping[str, np.ndarray]
    units: Mapping[str, str]
    """One for each column, which may be empty."""
    ids: np.ndarray | None = None
    """The id of each row, as written. None if the file is one record, and named for it."""
    keys: np.ndarray | None = None
    """The ids in the form by which they are matched."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Scalars that hold for the whole file."""
    channels: Sequence[str] = ()
    """The columns that are channels by default, if the format tells."""
    time: str | None = None
    """The column that is the time axis, if the channels were logged at different times."""
    rate: float | None = None
    """In Hz."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Why each other column of the file is not among `columns`."""
    other_data: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that read other files as this one was: its layout, and how it writes numbers."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def numbers_as_text(self, names: Iterable[str]) -> dict[str, str]:
        """Return a cell of each of `names` that is text, though most of it looks like numbers."""
        found = {}
        for name in names:
            if (values := self.columns[name]).dtype.kind in "UO":
                cells = [str(cell) for cell in values[:: len(values) // 1000 + 1] if cell]
                alike = list(filter(_LIKE_NUMBER.match, cells))
                if alike and 2 * len(alike) >= len(cells):
                    found[name] = next((c for c in cells if not NUMBER.fullmatch(c)), cells[0])
        return found


@dataclass(frozen=True)
class Curves:
    """The curves of all files. Record n has the samples `values[offsets[n]:offsets[n + 1]]`."""

    ids: np.ndarray
    """As written."""
    keys: np.ndarray
    """The ids in the form by which they are matched."""
    files: Sequence[Path]
    """Of each record: the file with its first sample."""
    units: Mapping[str, str]
    """By channel, in the order of `values`. The time, if there is one, comes first."""
    time: str | None
    values: np.ndarray | None = None
    """(samples, channels) in float64. None if each record is read from its file when needed."""
    offsets: np.ndarray | None = None
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The values that each record has one of."""
    no_columns: Mapping[str, str] = field(default_factory=dict)
    """Why each other column of the files is not among `columns`."""
    unreadable: Sequence[str] = ()
    rate: float | None = None
    """In Hz, if it is known and there is no `time`."""
    ordered_by: str | None = None
    """A column that has put the samples in order, without being their axis."""
    other_data: Mapping[str, Any] = field(default_factory=dict)
    """That of the first file's `Rows`."""
    as_text: Mapping[str, str] = field(default_factory=dict)
    """A cell of each column that looks like a channel, but is left out because it is text."""

    @property
    def channels(self) -> list[str]:
        return [name for name in self.units if name != self.time]
