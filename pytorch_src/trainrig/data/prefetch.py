"""Work that is started ahead of its use, on threads or in processes."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any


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
