"""The log that `trainrig serve` keeps, read as a table with a row for each record.

A log is a folder of JSON Lines files, to which the server only ever appends. A line holds a
record's `id`, the `time`, the digest of the `model`, its `answer`, and the `record` itself, with
`units` and a `sample_rate` where the model knows them.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic_core

from trainrig.errors import DataError
from trainrig.io.tables.cells import canonical_id
from trainrig.io.tables.file import TableFile, require_size
from trainrig.io.tables.typed import as_one_type, require_readable

LOGGED_AT, FLAGGED = "logged_at", "logged_is_anomaly"
"""The two columns that are the server's own. No other part of an answer can be read as data."""
FILE_NAME = "trainrig-log-{:06d}.jsonl"
_FILE_NAME = re.compile(r"trainrig-log-(\d{6,})\.jsonl")
_MOMENT = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$"


def log_files(path: Path) -> dict[int, Path]:
    """Return the files of the log at `path` by their numbers, oldest first."""
    paths = path.glob("trainrig-log-*") if path.is_dir() else [path]
    numbered = ((int(found[1]), p) for p in paths if (found := _FILE_NAME.fullmatch(p.name)))
    return dict(sorted(numbered))


def is_log(path: Path) -> bool:
    """Return whether `path` is a server's log, or one of its files."""
    return bool(log_files(path))


def log_holds_curves(path: Path) -> bool:
    """Return whether a log's first record has a curve, so that the loader for series reads it."""
    return any(entry.curve for entry in [next(_entries_in(path), None)] if entry)


def as_moment(seconds: float) -> str:
    """Spell a time since 1970 as the log does, such as `2024-03-14T08:30:00.000000Z`."""
    return f"{np.datetime64(round(seconds * 1e6), 'us')}Z"


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of a log."""

    file: Path
    line: int
    id: str
    cells: dict[str, Any]
    """The record's values other than its curve, and the server's own columns."""
    curve: dict[str, np.ndarray]
    """The samples by channel. Empty for the row of a table."""
    units: dict[str, str]
    rate: float | None
    content: int
    """A hash of the record, by which a request that was sent again is known."""


class LogFile(TableFile):
    """The records of a log as they were when it was opened. The server may go on writing."""

    def __init__(self, path: Path, id_name: str = "id") -> None:
        self.path, self.header_place = path, str(path)
        self.parts = list(log_files(path).values())
        self.entries, self._ids = _with_unique_ids(list(_entries_in(path)))
        if not self.entries:
            raise DataError(f"The log {path} holds no record yet.")
        names = dict.fromkeys(name for entry in self.entries for name in entry.cells)
        self.header = [id_name, *(name for name in names if name != id_name)]
        self.bookkeeping = [name for name in (LOGGED_AT, FLAGGED) if name in names]
        units = {name: unit for entry in self.entries for name, unit in entry.units.items()}
        self.units = [units.get(name, "") for name in self.header]

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        size = 8 * len(self.entries) * len(places)
        require_size(self.path, size, 0, f"has {len(places):,} keys in use, which take")
        return [pa.chunked_array([self._column(place)]) for place in places]

    def locate(self, row: int) -> str:
        return f"{self.entries[row].file}, line {self.entries[row].line}"

    def is_typed(self, place: int) -> bool:
        return True

    def is_list(self, place: int) -> bool:
        cells = (entry.cells.get(self.header[place]) for entry in self.entries)
        return isinstance(next((cell for cell in cells if cell is not None), None), list)

    def _column(self, place: int) -> pa.Array:
        if place == 0:
            return pa.array(self._ids)
        name = self.header[place]
        column = as_one_type([entry.cells.get(name) for entry in self.entries])
        require_readable(self.path, name, column.type)
        # As timestamps, they are safe from the `date_format` of the files that a model trained on.
        if column.type == "string" and pc.all(pc.match_substring_regex(column, _MOMENT)).as_py():
            with suppress(pa.ArrowInvalid):
                return column.cast(pa.timestamp("us", "UTC"))
        return column


def _entries_in(path: Path) -> Iterator[Entry]:
    for file in log_files(path).values():
        try:
            with file.open("rb") as lines:
                for number, line in enumerate(lines, start=1):
                    if not line.endswith(b"\n"):
                        break  # It is being written, or was cut short before it was answered.
                    yield _entry(file, number, line)
        except FileNotFoundError:
            continue  # The server has just deleted it, to make room.
        except OSError as error:
            raise DataError(f"Cannot read {file}: {error.strerror}.") from error


def _entry(file: Path, number: int, line: bytes) -> Entry:
    try:
        logged = pydantic_core.from_json(line)
        record = logged["record"]
        cells = {name: value for name, value in record.items() if not isinstance(value, dict)}
        cells[LOGGED_AT] = logged["time"]
        if "is_anomaly" in logged["answer"]:
            cells[FLAGGED] = logged["answer"]["is_anomaly"]
        channels = next((value for value in record.values() if isinstance(value, dict)), {})
        curve = dict(zip(channels, np.array(list(channels.values()), float), strict=True))
        units, rate = dict(logged.get("units", {})), logged.get("sample_rate")
        content = hash(pydantic_core.to_json(record))
        return Entry(file, number, str(logged["id"]), cells, curve, units, rate, content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"{file}, line {number}: this is not a line that the server wrote. Delete it."
        ) from error


def _with_unique_ids(entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Return the entries without repeats of a request, and an id for each.

    Where one id came with other values, the latest record keeps it, since that is what feedback on
    a part is about. Those before it are `ID~1`, `ID~2` and so on, counting back.
    """
    latest = {(canonical_id(e.id), e.content): place for place, e in enumerate(entries)}
    kept = [entries[place] for place in sorted(latest.values())]
    given, later = {key for key, _ in latest}, Counter[int | str]()
    ids = []
    for entry in reversed(kept):
        key = canonical_id(entry.id)
        while later[key] and f"{key}~{later[key]}" in given:
            later[key] += 1
        ids.append(f"{key}~{later[key]}" if later[key] else entry.id)
        later[key] += 1
    return kept, ids[::-1]
