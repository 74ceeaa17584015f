"""Worker processes that execute a batch plan, and work that is started ahead of its use."""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from trainrig.data.batch import Batch
from trainrig.errors import ConfigError, TrainrigError
from trainrig.formatting import listed
from trainrig.io.allocation import usable_cores

Fetch = Callable[[np.ndarray, int], Batch]
"""Makes the batch for some indices in some epoch."""
SECONDS_TO_ANSWER = 10
_work: Callable[[Any], Any]


class Workers:
    """Processes that make batches ahead of their use, and live from epoch to epoch."""

    def __init__(self, fetch: Fetch, count: int, start_method: str | None) -> None:
        import torch

        self._jobs: list[tuple[np.ndarray, int]] = []
        self._busy = False
        self._arguments = (fetch, count, start_method)
        context = process_context(start_method)
        is_ending, self._forks = context.RawValue("b"), context.get_start_method() == "fork"
        # This runs before multiprocessing ends the workers with SIGTERM at exit.
        multiprocessing.util.Finalize(self, setattr, (is_ending, "value", 1), exitpriority=0)
        with warnings.catch_warnings(action="ignore"):  # More workers than cores is a fair choice.
            self._loader = torch.utils.data.DataLoader(
                _Jobs(fetch),  # type: ignore[arg-type, var-annotated]
                sampler=self._jobs,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=count,
                persistent_workers=True,
                multiprocessing_context=context,
                worker_init_fn=partial(_start, is_ending, self._forks),
                generator=torch.Generator(),  # Otherwise each epoch draws from the global one.
            )

    def run(self, plan: Sequence[np.ndarray], epoch: int) -> Iterator[Batch]:
        if self._busy:  # Two passes at once cannot share the processes.
            yield from Workers(*self._arguments).run(plan, epoch)
            return
        self._jobs[:] = [(indices, epoch) for indices in plan]
        self._busy = True
        try:
            with warnings.catch_warnings(action="ignore"), ExitStack() as starting:
                if self._forks:  # SIGTERM waits until a new worker has its own handler.
                    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
                    starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
                results = iter(self._loader)
            for result in results:
                if isinstance(result, TrainrigError):
                    raise result
                yield result
        finally:
            self._busy = False


def process_context(start_method: str | None) -> Any:
    """Return multiprocessing's context for `start_method`, or for the platform's default."""
    available = multiprocessing.get_all_start_methods()
    if start_method not in (None, *available):
        raise ConfigError(
            f"this platform cannot start processes by {start_method}. It has: {listed(available)}.",
            "data_loader.args.start_method",
        )
    return multiprocessing.get_context(start_method)


def cores_for_workers(context: Any) -> int:
    """Return how many processes may be started unasked.

    Only fork is safe for that: the other methods import the user's script a second time.
    """
    can_fork = context.get_start_method() == "fork" and not multiprocessing.current_process().daemon
    return usable_cores() if can_fork else 0


def in_workers(
    work: Callable[[Any], Any], jobs: Iterable[Any], count: int, context: Any
) -> Iterator[Any]:
    """Yield `work` of each job, in order, from `count` processes. A fork needs no pickle of it."""
    pool = partial(ProcessPoolExecutor, count, context, _take_on, (work,))
    return Prefetcher(pool).map(_do, jobs, ahead=2 * count)


def _take_on(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    # Ended in the middle of an answer, it would leave the pool waiting for the rest for ever.
    become_worker(lambda: _exit_after(SECONDS_TO_ANSWER))


def _exit_after(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


def _do(job: Any) -> Any:
    return _work(job)


def become_worker(on_terminate: Callable[[], None]) -> None:
    """Leave stop signals to the parent, which needs its workers to come to an orderly stop.

    A terminal and a scheduler both send them to every process. SIGTERM is also how the parent
    ends a worker, so `on_terminate` decides what follows it.
    """
    for name in ("SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: on_terminate())
    die_with_parent()
    if torch := sys.modules.get("torch"):  # The parent's threads do not survive a fork.
        torch.set_num_threads(1)


def die_with_parent() -> None:
    """End this process when its parent is gone, so that a kill leaves nothing running."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _Jobs:
    def __init__(self, fetch: Fetch) -> None:
        self.fetch = fetch

    def __getitem__(self, job: tuple[np.ndarray, int]) -> Batch | TrainrigError:
        try:
            return self.fetch(*job)
        except TrainrigError as error:
            return error  # Raised here, torch would wrap it in the worker's traceback.


def _unchanged(result: Any) -> Any:
    return result


def _start(is_ending: Any, is_forked: bool, worker: int) -> None:
    become_worker(lambda: os._exit(0) if is_ending.value else None)
    if is_forked:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class Prefetcher:
    """Results wait in a queue, or under a key. The pool starts on first use, and is not pickled."""

    def __init__(self, make_pool: Callable[[], Executor]) -> None:
        self._make_pool = make_pool
        self._pool: Executor | None = None
        self.queued: deque[Future[Any]] = deque()
        self.keyed: dict[Hashable, Future[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._make_pool,)

    def start(self, work: Callable[..., Any], *arguments: Any, key: Hashable = None) -> None:
        self._pool = self._pool or self._make_pool()
        if key is None:
            self.queued.append(self._pool.submit(work, *arguments))
        elif key not in self.keyed:
            self.keyed[key] = self._pool.submit(work, *arguments)

    def take(self, key: Hashable = None) -> Any:
        """Wait for the result under `key`, or else the oldest, and raise what its work raised."""
        return (self.queued.popleft() if key is None else self.keyed.pop(key)).result()

    def cancel(self, key: Hashable = None) -> None:
        """Drop the work under `key`, or else all of it."""
        for dropped in self.keyed.keys() & (self.keyed.keys() if key is None else {key}):
            self.keyed.pop(dropped).cancel()
        while key is None and self.queued:
            self.queued.pop().cancel()

    def close(self) -> None:
        """Drop all work, and wait for what has begun."""
        self.cancel()
        if self._pool:
            self._pool.shutdown()
            self._pool = None

    def map(self, work: Callable[[Any], Any], jobs: Iterable[Any], ahead: int) -> Iterator[Any]:
        """The results in order, with few of them waiting, so that memory stays level."""
        try:
            for job in jobs:
                self.start(work, job)
                if len(self.queued) > ahead:
                    yield self.take()
            while self.queued:
                yield self.take()
        finally:
            self.close()
