"""A store of prepared records, its index and its writer. Each field is one memory-mapped file.

A store also lists its damaged records and the digests of the rest. One that would pass the budget
keeps those lists and the shapes, but no values.
"""

import dataclasses
import io
import json
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from trainrig.data.batch import Ragged, Rows, pointers
from trainrig.data.cache import keys
from trainrig.data.cache.folder import folder_lock, held, remove, reserve
from trainrig.data.cache.keys import CacheKey, DamagedEntryError, span_checksum
from trainrig.data.field import TEXT, Field, Fields
from trainrig.data.recipe import DIGEST_BYTES, Prepared
from trainrig.errors import RunError
from trainrig.io.files import cache_root
from trainrig.terminal import log

INDEX = "index.npz"
UNKEPT, DAMAGED = -1, -2
"""In place of a block's number: the record is valid but its values are not here, or it is not."""
HEADER_BYTES = 1024


@dataclass
class Index:
    """What a store holds, and where. Values are only appended, so others' maps stay right."""

    rows: np.ndarray
    """For each record: `id`, `version`, `digest`, `block`, and `shape_<n>` for each field."""
    blocks: np.ndarray
    """(blocks, fields, 2): the byte at which each run of records ends, and its checksum."""
    causes: dict[int, str] = dataclasses.field(default_factory=dict)
    """What is wrong with each damaged record, by its `version`."""
    about: str = ""
    values: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:12])
    """The folder of the values. Values that are laid out anew get a new one."""

    @classmethod
    def empty(cls, fields: Fields, about: str) -> Self:
        layout: list[tuple[object, ...]] = [("id", "u8"), ("version", "u8")]
        layout += [("digest", f"S{2 * DIGEST_BYTES}"), ("block", "i4")]
        for n, each in enumerate(fields.values()):
            layout.append((f"shape_{n}", "i8", (1 if each.dtype == TEXT else len(each.shape),)))
        return cls(np.zeros(0, layout), np.zeros((0, len(fields), 2), np.uint64), about=about)

    @classmethod
    def load(cls, entry: Path) -> Self:
        """Read an entry's index. Raises `DamagedEntryError` or `OSError`."""
        keys.check_seal(entry / INDEX)
        content = (entry / INDEX).read_bytes()[: -keys.SEAL_BYTES]
        # Its header lists every field, and has just passed the checksum.
        with np.load(io.BytesIO(content), max_header_size=len(content)) as stored:
            notes = json.loads(stored["notes"].tobytes())
            return cls(stored["rows"], stored["blocks"], dict(notes.pop("causes")), **notes)

    def save(self, entry: Path) -> None:
        notes = {"causes": list(self.causes.items()), "about": self.about, "values": self.values}
        partial = entry / f"{INDEX}.partial"
        with partial.open("wb") as file:
            text = np.frombuffer(json.dumps(notes).encode(), np.uint8)
            np.savez(file, rows=self.rows, blocks=self.blocks, notes=text)
        keys.seal(partial)
        partial.replace(entry / INDEX)

    @property
    def nbytes(self) -> int:
        """About the size of its file."""
        text = len(self.about) + sum(len(cause) + 28 for cause in self.causes.values())
        return self.rows.nbytes + self.blocks.nbytes + text + HEADER_BYTES

    @property
    def ends(self) -> np.ndarray:
        """(fields,) the bytes in each field's file."""
        return self.blocks[-1:, :, 0].sum(axis=0).astype(np.int64)

    def find(self, key: CacheKey) -> np.ndarray:
        """Return the newest row of each of the key's records, or -1."""
        versions = self.rows["version"]
        if np.array_equal(versions, key.versions):
            return np.arange(len(versions))
        if not len(versions):
            return np.full(len(key.versions), -1)
        order = np.argsort(versions, kind="stable")
        rows = order[versions[order].searchsorted(key.versions, "right") - 1]
        return np.where(versions[rows] == key.versions, rows, -1)

    def outdated(self, key: CacheKey, found: np.ndarray) -> np.ndarray:
        """Return whether each row is an earlier state of one of the key's records."""
        unused = np.ones(len(self.rows), bool)
        unused[found[found >= 0]] = False
        if unused.any():
            unused[unused] = np.isin(self.rows["id"][unused], key.ids)
        return unused

    def counts(self, n: int) -> np.ndarray:
        """Return the number of values in the nth field of each row."""
        return self.rows[f"shape_{n}"].prod(axis=1)

    def sizes(self, fields: Fields) -> np.ndarray:
        """Return the bytes of each row's values, whether they are kept or not."""
        sizes = np.zeros(len(self.rows), np.int64)
        for n, each in enumerate(fields.values()):
            sizes += self.counts(n) * stored_dtype(each).itemsize
        return sizes * (self.rows["block"] != DAMAGED)


def stored_dtype(field: Field) -> np.dtype:
    """Return the type of a field's values in its file. Text is kept as UTF-8 bytes."""
    return np.dtype(np.uint8 if field.dtype == TEXT else field.dtype)


HEADROOM = 1.01
"""Reserving a little more than is expected saves asking again for each chunk."""
SHARE_SPENT_SAVING = 0.02


@dataclass
class Column:
    """The values of one field for the records asked for. Its file may hold other records too."""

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
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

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


class StoreWriter:
    """Appends records to the locked `entry`, or only to `index` if there is none.

    Values are written first and the index after them, so it never claims more than is there. It
    is saved as the work goes on, and so a fill that is killed loses little.
    """

    def __init__(self, entry: Path | None, index: Index, fields: Fields, budget: float) -> None:
        self.entry, self.fields, self.budget = entry, fields, budget
        self.keeps_values = entry is not None
        self._index = index
        self._rows: list[np.ndarray] = []
        self._blocks: list[np.ndarray] = []
        self._ends, self._earlier_blocks = index.ends, len(index.blocks)
        self._size = index.nbytes + int(self._ends.sum())
        self._reserved = 0
        self._let_go: Callable[[], None] = lambda: None
        self._save_after, self._is_saved = 0.0, True
        with self._writing():
            self._tidy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        # An interrupt may have come in the middle of an append, so the last saved index stands.
        if kind is None:
            self.save()
            if not self._is_saved:
                with self._writing():
                    self._drop_new_values()
        self._let_go()

    @property
    def index(self) -> Index:
        if self._rows:
            self._index.rows = np.concatenate([self._index.rows, *self._rows])
            self._index.blocks = np.concatenate([self._index.blocks, *self._blocks])
            self._rows, self._blocks = [], []
        return self._index

    def has_room(self, more: int) -> bool:
        """Reserve room for the entry to grow by `more` bytes, if the budget allows."""
        size = self._size + more
        if self.entry is None or size <= self._reserved:
            return self.entry is not None
        self._let_go()
        self._let_go, self._reserved = lambda: None, 0
        for asked in (int(size + more * (HEADROOM - 1)), size):
            if let_go := reserve(self.entry, asked, self.budget):
                self._let_go, self._reserved = let_go, asked
                return True
        return False

    def append(
        self, ids: np.ndarray, versions: np.ndarray, records: Sequence[Prepared], to_come: int = 0
    ) -> None:
        """Add records. Their values are kept if there is room for `to_come` more bytes too."""
        is_valid = np.array([record.damage is None for record in records], bool)
        valid = [record for record in records if record.damage is None]
        rows = np.zeros(len(records), self._index.rows.dtype)
        rows["id"], rows["version"], rows["block"] = ids, versions, DAMAGED
        rows["digest"] = [record.digest for record in records]
        for version, record in zip(versions.tolist(), records, strict=True):
            if record.damage is not None:
                self._index.causes[version] = record.damage
                self._size += len(record.damage)
        arrays = [
            [_as_stored(record.values[name], field) for record in valid]
            for name, field in self.fields.items()
        ]
        for n, column in enumerate(arrays if valid else []):
            rows[f"shape_{n}"][is_valid] = [array.shape for array in column]

        self._size += rows.nbytes
        with self._writing():
            size = sum(array.nbytes for column in arrays for array in column)
            if self.keeps_values and not self.has_room(size + to_come):
                self._drop_new_values()
            if self.keeps_values:
                self._write_block(arrays)
        last_block = len(self._index.blocks) + len(self._blocks) - 1
        rows["block"][is_valid] = last_block if self.keeps_values else UNKEPT
        self._rows.append(rows)
        self._is_saved = False
        if time.monotonic() >= self._save_after:
            self.save()

    def save(self) -> None:
        started = time.monotonic()
        with self._writing():
            if self.entry is not None and not self._is_saved and self.has_room(0):
                self.index.save(self.entry)
                self._is_saved = True
        self._save_after = started + (time.monotonic() - started) / SHARE_SPENT_SAVING

    def _write_block(self, arrays: Sequence[Sequence[np.ndarray]]) -> None:
        assert self.entry is not None
        block = np.zeros((1, len(arrays), 2), np.uint64)
        for n, column in enumerate(arrays):
            state = xxhash.xxh3_64()
            with (self.entry / self._index.values / f"{n}.bin").open("ab") as file:
                for array in column:
                    content = array.reshape(-1).view(np.uint8).data
                    state.update(content)
                    file.write(content)
            block[0, n, 0] = self._ends[n] + sum(array.nbytes for array in column)
            block[0, n, 1] = np.uint64(state.intdigest())
        ends = block[0, :, 0].astype(np.int64)
        self._size += int((ends - self._ends).sum()) + block.nbytes
        self._ends = ends
        self._blocks.append(block)

    def _drop_new_values(self) -> None:
        """Go back to the values that were there before. No other process has mapped the rest."""
        index, self.keeps_values = self.index, False
        if len(index.blocks) == self._earlier_blocks:
            return
        index.rows["block"][index.rows["block"] >= self._earlier_blocks] = UNKEPT
        index.blocks = index.blocks[: self._earlier_blocks]
        self._ends = index.ends
        self._size = index.nbytes + int(self._ends.sum())
        if self.entry is not None:
            index.save(self.entry)
            self._tidy()

    def _tidy(self) -> None:
        """Remove what the index does not list, such as the tail that a kill has left."""
        if self.entry is None:
            return
        values = self.entry / self._index.values
        values.mkdir(parents=True, exist_ok=True)
        for path in set(self.entry.iterdir()) - {values, self.entry / INDEX}:
            if not is_mapped(path):
                remove(path)
        for n, size in enumerate(self._ends.tolist()):
            path = values / f"{n}.bin"
            if path.exists() and path.stat().st_size > size:
                os.truncate(path, size)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """If the disk fails, take the entry away and go on without it."""
        try:
            yield
        except OSError as error:
            assert self.entry is not None
            warn_of_unusable_cache(error)
            with suppress(OSError):
                discard(self.entry)
            self.entry = None
            self._drop_new_values()


def is_mapped(values: Path) -> bool:
    """Whether a live process, this one included, has a folder of values open."""
    with folder_lock():
        return values.relative_to(cache_root()).as_posix() in held()


def discard(entry: Path) -> None:
    """Empty a locked entry. Values that are in use stay until they no longer are."""
    remove(entry / INDEX)
    for path in entry.glob("*"):
        if not is_mapped(path):
            remove(path)
    with suppress(OSError):
        entry.rmdir()


def warn_of_unusable_cache(error: OSError) -> None:
    log.warning(
        f"Cannot use the cache in {cache_root()} ({error.strerror}), so records are read "
        "directly. TRAINRIG_CACHE sets another folder."
    )


def _as_stored(values: np.ndarray, field: Field) -> np.ndarray:
    if field.dtype == TEXT:
        return np.frombuffer(values.item().encode(), np.uint8)
    return np.asarray(values, order="C")
