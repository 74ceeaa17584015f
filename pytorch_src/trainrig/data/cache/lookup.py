"""Finding records in the cache, and reading those that it lacks. `open_store` is the way in.

It checks the entry, compacts it if that is due, and appends the records that are new or changed.
"""

import errno
import gc
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import trainrig
from trainrig.data.cache.folder import folder_lock, hold, locked, reserve
from trainrig.data.cache.keys import CacheKey, DamagedEntryError, warn_of_damage
from trainrig.data.cache.store import (
    DAMAGED,
    INDEX,
    UNKEPT,
    Index,
    Store,
    StoreWriter,
    check_values,
    discard,
    is_mapped,
    warn_of_unusable_cache,
)
from trainrig.data.field import Fields
from trainrig.data.options import LoaderOptions
from trainrig.data.recipe import Prepared
from trainrig.data.workers import cores_for_workers, in_workers, process_context
from trainrig.errors import DamagedRecordError
from trainrig.io.files import cache_root
from trainrig.terminal import progress_bar

STORE_VERSION = 3
MOST_OUTDATED = 0.25
"""The share of a store that earlier states of its records may take, before it is compacted."""
CHUNK_BYTES = 32 * 2**20
CHUNK_RECORDS = 256
CHUNK_SECONDS = 0.5
SECONDS_WORTH_A_POOL = 2.0

Read = Callable[[Sequence[int]], list[Prepared]]


@dataclass(frozen=True)
class Filling:
    """What goes into a store: the `fields` that `read` gives for `indices`."""

    read: Read
    indices: Sequence[int]
    fields: Fields
    options: LoaderOptions

    @property
    def budget(self) -> float:
        return self.options.cache_gb * 1e9


def open_store(filling: Filling, key: CacheKey | str | None) -> Store:
    """Return the filling's records, having read only those that the cache lacks.

    A text as `key` stands for all the records together. Without a key, no values are kept.
    """
    is_cached = key is not None and filling.options.cache and filling.budget
    if not isinstance(key, CacheKey):
        places = range(len(filling.indices))
        key = CacheKey.of(key, ", ".join(filling.fields), places, filling.indices)
    entry: Path | None = None
    index = Index.empty(filling.fields, key.about)
    with ExitStack() as stack:
        if is_cached:
            name = f"{key.store}-v{STORE_VERSION}-{trainrig.__version__}"
            entry = cache_root() / "records" / name
            try:
                stack.enter_context(locked(entry))
                index = _open_index(entry, filling, key) or index
            except OSError as error:
                warn_of_unusable_cache(error)
                entry = None
        with StoreWriter(entry, index, filling.fields, filling.budget) as writer:
            _fill(writer, filling, key)
        store = Store.of(writer.index, writer.index.find(key), filling.fields, writer.entry)
        _hold_while_mapped(store)
        return store


def refuse_damage(cause: str) -> DamagedRecordError:
    """Return the error for a damaged record, with the advice on how to skip it."""
    return DamagedRecordError(
        f"{cause} To leave out damaged records, set data_loader.args.on_error=skip."
    )


def _open_index(entry: Path, filling: Filling, key: CacheKey) -> Index | None:
    """Load and check an entry, and compact it if that is due. None if there is nothing to use."""
    if not (entry / INDEX).exists():
        return None
    try:
        index = Index.load(entry)
        found = index.find(key)
        survivors = _survivors(entry, index, found, filling, key)
        check_values(index, found[found >= 0] if survivors is None else survivors, entry)
    except (DamagedEntryError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EIO):
            raise
        warn_of_damage(entry, error)
        discard(entry)
        return None
    return index if survivors is None else _compacted(entry, index, survivors, filling)


def _survivors(
    entry: Path, index: Index, found: np.ndarray, filling: Filling, key: CacheKey
) -> np.ndarray | None:
    """Return the rows to keep if the entry should be laid out anew, and else None."""
    sizes, is_kept = index.sizes(filling.fields), index.rows["block"] >= 0
    is_wanted = np.zeros(len(sizes), bool)
    is_wanted[found[found >= 0]] = True
    is_outdated = index.outdated(key, found)
    kept = int(sizes[is_kept].sum())
    typical = sizes.sum() // max(len(sizes), 1) + index.rows.itemsize
    lacking = int(sizes[is_wanted & ~is_kept].sum() + typical * (found < 0).sum())

    def has_room(size: int) -> bool:
        let_go = reserve(entry, index.nbytes + size, filling.budget)
        if let_go:
            let_go()
        return let_go is not None

    outdated = int(sizes[is_outdated & is_kept].sum())
    is_stale = outdated > MOST_OUTDATED * kept
    if has_room(kept + lacking - is_stale * outdated):
        survives = ~is_outdated if is_stale else None
    elif has_room(int(sizes[is_wanted & is_kept].sum()) + lacking) or not has_room(kept):
        survives = is_wanted
    else:
        survives = None
    if survives is None:
        return None
    if is_mapped(entry / index.values):
        gc.collect()  # An earlier loader of this process may only be waiting to be collected.
    return None if is_mapped(entry / index.values) else np.flatnonzero(survives)


def _compacted(entry: Path, index: Index, rows: np.ndarray, filling: Filling) -> Index:
    """Copy `rows` into new files. The old ones are mapped and unlinked first, never rewritten."""
    is_kept = index.rows["block"][rows] >= 0
    copied, sizes = rows[is_kept], index.sizes(filling.fields)
    old = Store.of(index, copied, filling.fields, entry)
    discard(entry)
    fresh = Index.empty(filling.fields, index.about)
    fresh.rows = index.rows[rows[~is_kept]]
    damaged = fresh.rows["version"][fresh.rows["block"] == DAMAGED].tolist()
    fresh.causes = {version: index.causes[version] for version in damaged}
    step = int(np.clip(CHUNK_BYTES // (sizes.max(initial=0) + 1), 1, CHUNK_RECORDS))
    to_come = int(sizes[copied].sum())
    with StoreWriter(entry, fresh, filling.fields, filling.budget) as writer:
        for start in range(0, len(copied), step):
            chunk = index.rows[copied[start : start + step]]
            records = [
                Prepared({n: c.record(row) for n, c in old.columns.items()}, digest.decode())
                for row, digest in enumerate(chunk["digest"], start)
            ]
            to_come -= int(sizes[copied[start : start + step]].sum())
            writer.append(chunk["id"], chunk["version"], records, to_come)
    return writer.index


def _fill(writer: StoreWriter, filling: Filling, key: CacheKey) -> None:
    """Read the records that are new or changed, and those whose values now have room."""
    index = writer.index
    found = index.find(key)
    # Row -1 stands for a record that has never been read.
    sizes = np.append(index.sizes(filling.fields), -1)[found]
    is_unkept = np.append(index.rows["block"], 0)[found] == UNKEPT
    if is_unkept.any() and not writer.has_room(int(sizes[is_unkept].sum())):
        writer.keeps_values = False
    places = np.flatnonzero((found < 0) | (is_unkept & writer.keeps_values))
    if not len(places):
        return
    is_replaced = index.outdated(key, found)
    is_replaced[found[is_unkept & writer.keeps_values]] = True
    is_replaced &= index.rows["block"] < 0  # Rows with values mark the places of later ones.
    for version in index.rows["version"][is_replaced].tolist():
        index.causes.pop(version, None)
    index.rows = index.rows[~is_replaced]

    known, unknown = int(sizes[places].clip(0).sum()), int((sizes[places] < 0).sum())
    indices = np.asarray(filling.indices)[places].tolist()
    done = read_bytes = 0
    with progress_bar("Reading records", len(places)) as update:
        for records in read_in_chunks(filling.read, indices, filling.options):
            for record in records:
                if record.damage and filling.options.on_error == "raise":
                    writer.save()
                    raise refuse_damage(record.damage)
            chunk = places[done : done + len(records)]
            done += len(records)
            read_bytes += sum(record.nbytes for record in records)
            known -= int(sizes[chunk].clip(0).sum())
            unknown -= int((sizes[chunk] < 0).sum())
            to_come = known + unknown * (read_bytes // done + index.rows.itemsize)
            writer.append(key.ids[chunk], key.versions[chunk], records, to_come)
            update(done)


def read_in_chunks(
    read: Read, indices: Sequence[int], options: LoaderOptions
) -> Iterator[list[Prepared]]:
    """Yield chunks of records, in order. The first few show how large and slow the rest are."""
    context = process_context(options.start_method)
    workers = options.num_workers or min(cores_for_workers(context), 16)
    done, size = 0, 1
    while done < len(indices):
        started = time.perf_counter()
        records = read(indices[done : done + size])
        seconds = (time.perf_counter() - started) / len(records) + 1e-9
        yield records
        done += len(records)
        nbytes = max(record.nbytes for record in records)
        limit = min(CHUNK_BYTES / (nbytes + 1), CHUNK_SECONDS / seconds, CHUNK_RECORDS)
        size = max(1, int(min(limit, 8 * size)))
        if workers > 1 and done > 1 and seconds * (len(indices) - done) > SECONDS_WORTH_A_POOL:
            chunks = [indices[start : start + size] for start in range(done, len(indices), size)]
            yield from in_workers(read, chunks, workers, context)
            return


def _hold_while_mapped(store: Store) -> None:
    """Keep the store's values from removal for as long as this process has them mapped."""
    for column in store.columns.values():
        if column.path is not None and column.length:
            with folder_lock():
                let_go = hold(column.path.parent)
            weakref.finalize(column.flat.base, let_go)
