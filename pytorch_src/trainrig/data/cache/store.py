"""The ragged columnar store: one flat memory-mapped file per field, and each record's shape.

A store also lists its damaged records and the digests of the rest. One that would pass its
budget keeps those lists and the shapes, but no values.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data.batch import Ragged
from trainrig.data.field import TEXT, Field, Fields
from trainrig.data.reader import DIGEST_BYTES, Prepared
from trainrig.data.rows import Rows, pointers

JOURNAL = "journal.jsonl"
INDEX = "index.npz"


@dataclass
class Column:
    """One field of all valid records. Text is kept as UTF-8 bytes."""

    field: Field
    shapes: np.ndarray
    """(records, axes)"""
    path: Path | None

    def __getstate__(self) -> dict[str, Any]:
        # A worker maps the file itself; pickling a map would copy all of its values.
        return {"field": self.field, "shapes": self.shapes, "path": self.path}

    @cached_property
    def offsets(self) -> np.ndarray:
        return pointers(self.shapes.prod(axis=1))

    @cached_property
    def flat(self) -> np.ndarray:
        if self.path is None or not self.offsets[-1]:
            return np.empty(0, _stored_dtype(self.field))
        size = (int(self.offsets[-1]),)
        return np.asarray(np.memmap(self.path, _stored_dtype(self.field), "r", shape=size))

    @cached_property
    def stacked(self) -> np.ndarray | None:
        """All records as one (records, ...) array, if they have one shape."""
        if self.field.dtype == TEXT or (self.shapes != self.shapes[:1]).any():
            return None
        return self.flat.reshape(len(self.shapes), *self.shapes[0])

    def record(self, row: int) -> np.ndarray:
        """A read-only view, which costs nothing until it is used."""
        values = self.flat[self.offsets[row] : self.offsets[row + 1]]
        if self.field.dtype == TEXT:
            return np.array(values.tobytes().decode())
        return values.reshape(self.shapes[row])

    def gather(self, rows: np.ndarray) -> np.ndarray | Ragged:
        if self.field.level in ("node", "edge"):
            items = self.flat.reshape(self._item_offsets[-1], *self.shapes[0, 1:])
            runs = Rows(self._item_offsets[rows], self.shapes[rows, 0])
            return Ragged(runs.of(items), runs.offsets)
        if self.stacked is None:
            return np.stack([self.record(row) for row in rows])
        return self.stacked.take(rows, axis=0)

    @cached_property
    def _item_offsets(self) -> np.ndarray:
        return pointers(self.shapes[:, 0])


@dataclass(frozen=True)
class Store:
    columns: dict[str, Column]
    digests: np.ndarray
    """One for each valid record, as ASCII bytes."""
    damage: dict[int, str]
    """What is wrong with each other record, by its place among those asked for."""
    has_values: bool

    @classmethod
    def open(cls, folder: Path, fields: Fields) -> "Store":
        """Raises `ValueError` or `OSError` unless the store is whole."""
        with np.load(folder / INDEX) as index:
            store = cls._from_index(dict(index), fields, folder)
        for column in store.columns.values():
            size = column.offsets[-1] * _stored_dtype(column.field).itemsize
            if column.path and column.path.stat().st_size != size:
                raise ValueError(f"{column.path} is not {size} bytes long")
            column.flat  # noqa: B018 (a map outlives the deletion of the cache)
        return store

    @classmethod
    def _from_index(cls, index: dict[str, Any], fields: Fields, folder: Path | None) -> "Store":
        kept_in = folder if index["has_values"] else None
        columns = {
            name: Column(field, index[f"shapes_{n}"], kept_in and kept_in / f"{n}.bin")
            for n, (name, field) in enumerate(fields.items())
        }
        damage = dict(zip(index["damaged"].tolist(), index["causes"].tolist(), strict=True))
        return cls(columns, index["digests"], damage, kept_in is not None)


class StoreWriter:
    """Appends records to a store. With a `folder`, it takes up where an earlier writer stopped.

    Values are appended first and a journal line after them, so the journal never claims more
    than was written.
    """

    def __init__(self, folder: Path | None, fields: Fields, total: int, budget: float) -> None:
        self.folder, self.fields, self.total = folder, fields, total
        self.budget = min(budget, shutil.disk_usage(folder).free / 2) if folder else 0
        self.done = 0
        self.sizes = [0] * len(fields)
        self.has_values = folder is not None
        self._entries: list[dict[str, Any]] = []
        if folder is not None:
            self._take_up(folder)

    def append(self, records: Sequence[Prepared]) -> None:
        valid = [record for record in records if record.damage is None]
        arrays = [
            [_as_stored(record.values[name], field) for record in valid]
            for name, field in self.fields.items()
        ]
        sizes = [
            size + sum(array.nbytes for array in column)
            for size, column in zip(self.sizes, arrays, strict=True)
        ]
        done = self.done + len(records)
        entry = {
            "done": done,
            "sizes": sizes,
            "has_values": self.has_values and sum(sizes) / done * self.total <= self.budget,
            "shapes": [[array.shape for array in column] for column in arrays],
            "digests": [record.digest for record in valid],
            "damage": [(self.done + n, r.damage) for n, r in enumerate(records) if r.damage],
        }
        if self.folder is not None:
            for n, column in enumerate(arrays if entry["has_values"] else []):
                with (self.folder / f"{n}.bin").open("ab") as file:
                    file.writelines(array.reshape(-1).view(np.uint8).data for array in column)
            with (self.folder / JOURNAL).open("a", encoding="utf-8") as journal:
                journal.write(json.dumps(entry) + "\n")
        self._count(entry)

    def finish(self) -> Store:
        damage = [pair for entry in self._entries for pair in entry["damage"]]
        digests = [digest for entry in self._entries for digest in entry["digests"]]
        index: dict[str, Any] = {
            "has_values": self.has_values,
            "digests": np.array(digests, f"S{2 * DIGEST_BYTES}"),
            "damaged": np.array([place for place, _ in damage], int),
            "causes": np.array([cause for _, cause in damage], str),
        }
        for n, field in enumerate(self.fields.values()):
            shapes = [shape for entry in self._entries for shape in entry["shapes"][n]]
            axes = 1 if field.dtype == TEXT else len(field.shape)
            index[f"shapes_{n}"] = np.array(shapes, np.int64).reshape(len(digests), axes)
        if self.folder is not None:
            self._cut_files(self.folder)
            np.savez(self.folder / INDEX, **index)
            (self.folder / JOURNAL).unlink(missing_ok=True)
        return Store._from_index(index, self.fields, self.folder)

    def _count(self, entry: dict[str, Any]) -> None:
        self._entries.append(entry)
        self.done, self.sizes, self.has_values = entry["done"], entry["sizes"], entry["has_values"]

    def _take_up(self, folder: Path) -> None:
        journal = folder / JOURNAL
        paths = [folder / f"{n}.bin" for n in range(len(self.fields))]
        for path in (journal, *paths):
            path.touch()
        on_disk = np.array([path.stat().st_size for path in paths])
        kept = []
        for line in journal.read_bytes().split(b"\n")[:-1]:
            try:
                entry = json.loads(line)
            except ValueError:
                break
            if entry["has_values"] and (on_disk < entry["sizes"]).any():
                break
            kept.append(line + b"\n")
            self._count(entry)
        journal.write_bytes(b"".join(kept))
        self._cut_files(folder)

    def _cut_files(self, folder: Path) -> None:
        for n, size in enumerate(self.sizes):
            with (folder / f"{n}.bin").open("ab") as file:
                file.truncate(size if self.has_values else 0)


def _stored_dtype(field: Field) -> np.dtype:
    return np.dtype(np.uint8 if field.dtype == TEXT else field.dtype)


def _as_stored(values: np.ndarray, field: Field) -> np.ndarray:
    if field.dtype == TEXT:
        return np.frombuffer(values.item().encode(), np.uint8)
    return np.asarray(values, order="C")
