"""Which cache entries live processes are using.

Each process lists its entries in a file of its own, and keeps a lock on it. The system drops that
lock however the process ends. Results never depend on a lease: a map outlives its file.
"""

import atexit
import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainrig.io.files import cache_root

LEASES = "leases"


class _Lease:
    """One process's list. A line is `number bytes path` to hold, and `number` to let go."""

    def __init__(self, root: Path) -> None:
        self.root, self.pid = root, os.getpid()
        self.path = root / LEASES / f"{uuid.uuid4().hex[:12]}.txt"
        self.numbers = itertools.count()
        self.lock = FileLock(self.path.with_suffix(".lock"), thread_local=False)
        self.lock.acquire()

    @property
    def is_current(self) -> bool:
        """False in a forked child, and once the cache has been deleted or moved."""
        is_mine = self.pid == os.getpid() and self.root == cache_root()
        return is_mine and self.path.with_suffix(".lock").exists()

    def write(self, line: str) -> None:
        if self.is_current:
            # A warm cache stays usable on a full disk.
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write(f"{line}\n")


_lease: _Lease | None = None
_inherited: list[_Lease] = []
"""Collected in a forked child, a lease would unlock its parent's."""


@contextmanager
def folder_lock() -> Iterator[None]:
    """Keep other processes from leasing or removing entries. Hold it only briefly."""
    (cache_root() / LEASES).mkdir(parents=True, exist_ok=True)
    with FileLock(cache_root() / LEASES / "all").acquire(poll_interval=0.002):
        yield


def hold(path: Path, reserved: int = 0) -> Callable[[], None]:
    """Mark `path` as in use, and as about to take `reserved` bytes. Needs the `folder_lock`.

    Returns the function that lets go. Otherwise the hold ends with the process.
    """
    global _lease
    if _lease is None or not _lease.is_current:
        if _lease is not None and _lease.pid != os.getpid():
            _inherited.append(_lease)
        _lease = _Lease(cache_root())
    lease, number = _lease, next(_lease.numbers)
    lease.write(f"{number} {reserved} {path.relative_to(lease.root).as_posix()}")
    return lambda: lease.write(str(number))


def held() -> dict[str, int]:
    """Return the bytes reserved for each path in use, from the root. Needs the `folder_lock`."""
    found: dict[str, int] = {}
    for lock in (cache_root() / LEASES).glob("*.lock"):
        listing = lock.with_suffix(".txt")
        if not _is_locked(lock):
            _remove(listing)
            continue
        holds = {}
        with suppress(OSError):
            for line in listing.read_text(encoding="utf-8", errors="replace").splitlines():
                number, *rest = line.split(" ", 2)
                holds[number] = rest
        for reserved, name in (rest for rest in holds.values() if len(rest) == 2):
            found[name] = max(found.get(name, 0), int(reserved) if reserved.isdecimal() else 0)
    return found


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except (Timeout, PermissionError):  # Another user's process may well be alive.
        return True


def _remove(listing: Path) -> None:
    for path in (listing, listing.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()


@atexit.register
def _end_lease() -> None:
    if _lease is not None and _lease.is_current:
        _lease.lock.release()
        _remove(_lease.path)
