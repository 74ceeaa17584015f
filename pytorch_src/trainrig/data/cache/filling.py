"""Filling a store, in several processes if that is slow, or finding it in the cache."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trainrig
from trainrig.data.cache.folder import cached
from trainrig.data.cache.store import Store, StoreWriter
from trainrig.data.field import Fields
from trainrig.data.options import LoaderOptions
from trainrig.data.prefetch import Prefetcher
from trainrig.data.reader import Prepared
from trainrig.data.workers import die_with_parent
from trainrig.errors import DamagedRecordError
from trainrig.io.files import cache_root
from trainrig.terminal import log, progress_bar

STORE_VERSION = 1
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


def open_store(filling: Filling, key: str | None) -> Store:
    """The cached store for `key`, filled if need be. Without a key, one that keeps no values."""
    if key is not None and filling.options.cache:
        name = f"{key}-{filling.options.cache_gb:g}-v{STORE_VERSION}-{trainrig.__version__}"
        opened = partial(Store.open, fields=filling.fields)
        try:
            return cached(cache_root() / "records" / name, opened, partial(_fill, filling))
        except OSError as error:
            log.warning(
                f"Cannot use the cache in {cache_root()} ({error.strerror}), so records are read "
                "directly. TRAINRIG_CACHE sets another folder."
            )
    return _fill(filling, None)


def refuse_damage(cause: str) -> DamagedRecordError:
    return DamagedRecordError(
        f"{cause} To leave out damaged records, set data_loader.args.on_error=skip."
    )


def _fill(filling: Filling, folder: Path | None) -> Store:
    total = len(filling.indices)
    if folder is not None:
        folder.mkdir(exist_ok=True)
    writer = StoreWriter(folder, filling.fields, total, filling.options.cache_gb * 1e9)
    with progress_bar("Reading records", total) as update:
        for records in _read_all(filling.read, filling.indices[writer.done :], filling.options):
            for record in records:
                if record.damage and filling.options.on_error == "raise":
                    raise refuse_damage(record.damage)
            writer.append(records)
            update(writer.done)
    return writer.finish()


def _read_all(
    read: Read, indices: Sequence[int], options: LoaderOptions
) -> Iterator[list[Prepared]]:
    """Chunks of records, in order. The first few show how large and how slow the rest are."""
    context = multiprocessing.get_context(options.start_method)
    # Unasked, only fork is safe: the other methods import the user's script a second time.
    can_fork = context.get_start_method() == "fork" and not multiprocessing.current_process().daemon
    workers = options.num_workers or (min(os.cpu_count() or 1, 16) if can_fork else 0)
    done, size = 0, 1
    while done < len(indices):
        started = time.perf_counter()
        records = read(indices[done : done + size])
        seconds = (time.perf_counter() - started) / len(records) + 1e-9
        yield records
        done += len(records)
        nbytes = max(sum(value.nbytes for value in record.values.values()) for record in records)
        limit = min(CHUNK_BYTES / (nbytes + 1), CHUNK_SECONDS / seconds, CHUNK_RECORDS)
        size = max(1, int(min(limit, 8 * size)))
        if workers > 1 and done > 1 and seconds * (len(indices) - done) > SECONDS_WORTH_A_POOL:
            chunks = [indices[start : start + size] for start in range(done, len(indices), size)]
            pool = partial(ProcessPoolExecutor, workers, context, _start_worker, (read,))
            yield from Prefetcher(pool).map(_read_in_worker, chunks, ahead=2 * workers)
            return


_worker_read: Read


def _start_worker(read: Read) -> None:
    global _worker_read
    _worker_read = read
    die_with_parent()


def _read_in_worker(indices: Sequence[int]) -> list[Prepared]:
    return _worker_read(indices)
