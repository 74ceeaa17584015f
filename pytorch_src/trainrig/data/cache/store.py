"""The ragged columnar store: one flat memory-mapped file per field, and each record's place in it.

A store also lists its damaged records and the digests of the rest. One that would pass the budget
keeps those lists and the shapes, but no values.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainrig.data.batch import Ragged
from trainrig.data.cache.checksums import DamagedEntryError, span_checksum
from trainrig.data.cache.index import DAMAGED, UNKEPT, Index, stored_dtype
from trainrig.data.field import TEXT, Field, Fields
from trainrig.data.rows import Rows, pointers
from trainrig.errors import RunError


@dataclass
class Column:
    """One field of some valid records. Its file may hold others between them."""

    field: Field
    shapes: np.ndarray
    """(records, axes)"""
    starts: np.ndarray
    """(records,) where each begins in `flat`."""
    path: Path | None
    length: int
    """The number of values in `flat`."""

    def __getstate__(self) -> dict[str, Any]:
        # A worker maps the file itself; pickling a map would copy all of its values.
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def flat(self) -> np.ndarray:
        if self.path is None or not self.length:
            return np.empty(0, stored_dtype(self.field))
        try:
            return np.asarray(np.memmap(self.path, stored_dtype(self.field), "r", 0, self.length))
        except FileNotFoundError:
            raise RunError(f"The cache lost {self.path} while it was in use. Try again.") from None

    def record(self, row: int) -> np.ndarray:
        """Return a read-only view, which costs nothing until it is used."""
        values = self.flat[self.starts[row] : self._stops[row]]
        if self.field.dtype == TEXT:
            return np.array(values.tobytes().decode())
        return values.reshape(self.shapes[row])

    def gather(self, rows: np.ndarray) -> np.ndarray | Ragged:
        """Copy some records in one step: joined if they are graphs, and else stacked."""
        if self.field.level in ("node", "edge"):
            return self._joined(rows)
        if not self._has_one_shape:
            return np.stack([self.record(row) for row in rows])
        if self._as_items is None:
            size = math.prod(self.shapes[0].tolist())
            windows = np.lib.stride_tricks.sliding_window_view(self.flat, size)
            return windows[self.starts[rows]].reshape(len(rows), *self.shapes[0])
        items, firsts = self._as_items
        return items.take(rows if self._is_in_order else firsts[rows], axis=0)

    def _joined(self, rows: np.ndarray) -> Ragged:
        counts = self.shapes[rows, 0]
        if self._as_items is None:
            values = Rows(self.starts[rows], self._stops[rows] - self.starts[rows]).of(self.flat)
            return Ragged(values.reshape(counts.sum(), *self.shapes[0, 1:]), pointers(counts))
        items, firsts = self._as_items
        runs = Rows(firsts[rows], counts)
        return Ragged(runs.of(items), runs.offsets)

    @cached_property
    def _stops(self) -> np.ndarray:
        return self.starts + self.shapes.prod(axis=1)

    @cached_property
    def _has_one_shape(self) -> bool:
        return self.field.dtype != TEXT and bool((self.shapes == self.shapes[:1]).all())

    @cached_property
    def _as_items(self) -> tuple[np.ndarray, np.ndarray] | None:
        """`flat` as an array of records, or of nodes or edges, and each record's first item.

        None if records of other shapes have put these out of step.
        """
        shape = self.shapes[0, 1 if self.field.level in ("node", "edge") else 0 :].tolist()
        size = math.prod(shape)
        if not size or (self.starts % size).any():
            return None
        count = self.length // size
        return self.flat[: count * size].reshape(count, *shape), self.starts // size

    @cached_property
    def _is_in_order(self) -> bool:
        assert self._as_items is not None
        return np.array_equal(self._as_items[1], np.arange(len(self.starts)))


@dataclass(frozen=True)
class Store:
    """Some records of a cache entry, in the order in which they were asked for."""

    columns: dict[str, Column]
    digests: np.ndarray
    """One for each valid record, as ASCII bytes."""
    damage: dict[int, str]
    """What is wrong with each other record, by its place among those asked for."""
    has_values: bool

    @classmethod
    def of(cls, index: Index, rows: np.ndarray, fields: Fields, entry: Path | None) -> Self:
        """Map the values of the index's `rows`, if `entry` holds them all."""
        blocks, versions = index.rows["block"], index.rows["version"]
        is_damaged = blocks[rows] == DAMAGED
        places, valid = np.flatnonzero(is_damaged).tolist(), rows[~is_damaged]
        damage = {place: index.causes[int(versions[rows[place]])] for place in places}
        if (blocks[valid] == UNKEPT).any():
            entry = None
        columns = {}
        for n, (name, field) in enumerate(fields.items()):
            offsets = pointers(index.counts(n) * (blocks >= 0))
            path = entry and entry / index.values / f"{n}.bin"
            shapes = index.rows[f"shape_{n}"][valid]
            columns[name] = Column(field, shapes, offsets[valid], path, int(offsets[-1]))
            columns[name].flat  # noqa: B018 (a map outlives the deletion of the cache)
        return cls(columns, index.rows["digest"][valid], damage, entry is not None)


def check_values(index: Index, rows: np.ndarray, entry: Path) -> None:
    """Raise `DamagedEntryError` or `OSError` unless the values of `rows` are as written."""
    is_wanted = np.zeros(len(index.blocks), bool)
    blocks = index.rows["block"][rows]
    is_wanted[blocks[blocks >= 0]] = True
    for n, size in enumerate(index.ends.tolist()):
        path = entry / index.values / f"{n}.bin"
        if not size:
            continue
        if path.stat().st_size < size:
            raise DamagedEntryError(f"{path.name} is cut short")
        ends, sums = index.blocks[:, n].T.tolist()
        with path.open("rb", buffering=0) as file:
            for block in np.flatnonzero(is_wanted).tolist():
                if span_checksum(file, ends[block - 1] if block else 0, ends[block]) != sums[block]:
                    raise DamagedEntryError(f"{path.name} does not match its checksum")
