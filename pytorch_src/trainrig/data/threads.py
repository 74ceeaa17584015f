"""Independent pieces of tensor work on the cores that `trainer.threads` leaves idle.

Each piece is computed just as it would be alone, so no result depends on the number of cores.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import TypeVar

import torch

from trainrig.io.allocation import usable_cores

T = TypeVar("T")
U = TypeVar("U")
MOST_AT_ONCE = 4
"""More would mostly wait for Python's lock."""
_pool: ContextVar[Executor | None] = ContextVar("pool", default=None)


@contextmanager
def idle_cores() -> Iterator[None]:
    """Let `side_by_side` use threads within the block."""
    threads = torch.get_num_threads()
    count = max(1, min(MOST_AT_ONCE, usable_cores() // threads))
    with ThreadPoolExecutor(count, "trainrig", _start, (threads,)) as pool:
        token = _pool.set(pool if count > 1 else None)
        try:
            yield
        finally:
            _pool.reset(token)


def side_by_side(work: Callable[[T], U], pieces: Iterable[T]) -> list[U]:
    """Return `work` of each piece: on threads, if within `idle_cores` and without gradients."""
    if (pool := _pool.get()) is None or torch.is_grad_enabled():
        return list(map(work, pieces))
    return list(pool.map(work, pieces))


def streamed(work: Callable[[T], U], pieces: Iterable[T]) -> Iterator[U]:
    """Yield what `side_by_side` returns, with only a few pieces in memory."""
    pieces = iter(pieces)
    while some := list(islice(pieces, 2 * MOST_AT_ONCE)):
        yield from side_by_side(work, some)


def _start(threads: int) -> None:
    torch.set_num_threads(threads)  # Matrix products would take all cores, and round otherwise.
    torch.set_grad_enabled(False)
    _pool.set(None)  # A piece's own pieces take turns.
