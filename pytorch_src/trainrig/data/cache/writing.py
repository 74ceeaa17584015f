"""Adding records to a store, within the cache's budget."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np
import xxhash

from trainrig.data.cache.folder import remove, reserve
from trainrig.data.cache.index import DAMAGED, INDEX, UNKEPT, Index
from trainrig.data.cache.leases import folder_lock, held
from trainrig.data.field import TEXT, Field, Fields
from trainrig.data.reader import Prepared
from trainrig.io.files import cache_root
from trainrig.terminal import log

HEADROOM = 1.01
"""Reserving a little more than is expected saves asking again for each chunk."""
SHARE_SPENT_SAVING = 0.02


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
