"""Filling a store once, under a lock, and finding it again."""

import multiprocessing
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

import trainrig
from trainrig.data.field import Fields
from trainrig.data.options import LoaderOptions
from trainrig.data.reader import Prepared
from trainrig.data.store import Store, StoreWriter
from trainrig.data.workers import die_with_parent, in_order
from trainrig.errors import DamagedRecordError
from trainrig.files import cache_root
from trainrig.terminal import log, progress_bar

STORE_VERSION = 1
CHUNK_BYTES = 32 * 2**20
CHUNK_RECORDS = 256
CHUNK_SECONDS = 0.5
SECONDS_WORTH_A_POOL = 2.0
DAYS_KEPT_UNUSED = 30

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
        try:
            return _open_cached(filling, cache_root() / "records" / name)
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


def _open_cached(filling: Filling, folder: Path) -> Store:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            os.utime(folder)
            return Store.open(folder, filling.fields)
        shutil.rmtree(folder, ignore_errors=True)
        _remove_unused(folder.parent)
        partial = Path(f"{folder}.partial")
        partial.mkdir(exist_ok=True)
        _fill(filling, partial)
        partial.rename(folder)
        return Store.open(folder, filling.fields)


def _remove_unused(root: Path) -> None:
    for folder in root.iterdir():
        with suppress(OSError):
            if folder.is_dir() and time.time() - folder.stat().st_mtime > DAYS_KEPT_UNUSED * 86400:
                shutil.rmtree(folder)
                Path(f"{folder}.lock").unlink(missing_ok=True)


def _fill(filling: Filling, folder: Path | None) -> Store:
    total = len(filling.indices)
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
            with ProcessPoolExecutor(workers, context, _start_worker, (read,)) as pool:
                yield from in_order(pool, _read_in_worker, chunks, ahead=2 * workers)
            return


_worker_read: Read


def _start_worker(read: Read) -> None:
    global _worker_read
    _worker_read = read
    die_with_parent()


def _read_in_worker(indices: Sequence[int]) -> list[Prepared]:
    return _worker_read(indices)
