"""Reading many records in chunks, on several processes if that is slow."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from trainrig.data.options import LoaderOptions
from trainrig.data.prefetch import Prefetcher
from trainrig.data.reader import Prepared
from trainrig.data.workers import become_worker, process_context
from trainrig.io.allocation import usable_cores

CHUNK_BYTES = 32 * 2**20
CHUNK_RECORDS = 256
CHUNK_SECONDS = 0.5
SECONDS_WORTH_A_POOL = 2.0
SECONDS_TO_ANSWER = 10

Read = Callable[[Sequence[int]], list[Prepared]]


def read_in_chunks(
    read: Read, indices: Sequence[int], options: LoaderOptions
) -> Iterator[list[Prepared]]:
    """Yield chunks of records, in order. The first few show how large and slow the rest are."""
    context = process_context(options.start_method)
    # Unasked, only fork is safe: the other methods import the user's script a second time.
    can_fork = context.get_start_method() == "fork" and not multiprocessing.current_process().daemon
    workers = options.num_workers or (min(usable_cores(), 16) if can_fork else 0)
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
            pool = partial(ProcessPoolExecutor, workers, context, _start_worker, (read,))
            yield from Prefetcher(pool).map(_read_in_worker, chunks, ahead=2 * workers)
            return


_worker_read: Read


def _start_worker(read: Read) -> None:
    global _worker_read
    _worker_read = read
    # Ended in the middle of an answer, it would leave the pool waiting for the rest for ever.
    become_worker(lambda: _exit_after(SECONDS_TO_ANSWER))


def _exit_after(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


def _read_in_worker(indices: Sequence[int]) -> list[Prepared]:
    return _worker_read(indices)
