"""Curves as the readers hand them to the source, and what a user may say about their files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainrig.io.tables import Kind, ReadOptions, Table, open_table


@dataclass(frozen=True)
class Reading:
    """The loader's arguments that decide how a file is read."""

    id_names: Sequence[str]
    channels: Sequence[str] | None
    time: str | None
    kinds: Mapping[str, Kind]
    options: ReadOptions
    named: Sequence[str] = ()
    """The columns that the config uses as a record's values. They are no channels by default."""

    def open(self, path: Path, kinds: Mapping[str, Kind] | None = None) -> Table:
        """A table whose ids may repeat or be absent."""
        kinds = {**self.kinds, **(kinds or {})}
        return open_table(path, self.id_names, kinds, [], unique_ids=False, options=self.options)


@dataclass(frozen=True)
class Curves:
    """Record n has the samples `values[offsets[n]:offsets[n + 1]]`."""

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
