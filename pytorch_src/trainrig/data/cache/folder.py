"""The cache folder: its entries, its budget, and removing the least recently used.

Its shelves are `records` (stores), `unpacked` (inflated or parsed files) and `demo` (synthetic
data), which only their owner may enter. An entry is known by the digest in its name or, in `demo`,
by its list of checksums. Nothing else is ever removed. Lock files tell nothing, since filelock may
delete them.

A live process holds a lease on the entries that it uses: it lists them in a file of its own, and
keeps a lock on it, which the system drops however the process ends. Results never depend on a
lease, since a memory map outlives its file.
"""

import atexit
import itertools
import json
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from trainrig.data.cache import keys
from trainrig.data.cache.keys import SEAL_BYTES, DamagedEntryError
from trainrig.io.files import cache_root

SHELVES, LEASES = ("records", "unpacked", "demo"), "leases"
CHECKSUMS = ".checksums"
SECONDS_KEPT_UNUSED = 30 * 86400
_DIGEST = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    """One store, inflated file or demo data set in the cache."""

    name: str
    """Its path from the cache's root, such as `demo/rddac-1`."""
    size: int
    """In bytes, with those that a live process has reserved for it."""
    used: float
    """When it was last opened, in seconds since 1970."""
    is_live: bool

    @property
    def path(self) -> Path:
        return cache_root() / self.name


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Have `entry` to this process alone, safe from removal, and note that it was used."""
    _make_private(cache_root())
    with folder_lock():
        let_go = hold(entry)
    try:
        with FileLock(f"{entry}.lock"):
            with suppress(OSError):
                os.utime(entry)
            yield
    finally:
        let_go()


def reserve(
    entry: Path, size: int, budget: float, *, spare_since: float = math.inf
) -> Callable[[], None] | None:
    """Make room for `entry` to have `size` bytes, in a folder of at most `budget` bytes.

    Returns the function that ends the reservation, or None if there can be no room. The rest of
    the folder is brought within the budget either way. Entries used after `spare_since` stay.
    """
    with folder_lock():
        entries, name = _entries(), entry.relative_to(cache_root()).as_posix()
        others = [other for other in entries if other.name != name]
        total, taken = (sum(each.size for each in part) for part in (entries, others))
        limit = budget
        if taken + size > total:
            limit = min(budget, (total + shutil.disk_usage(cache_root()).free) / 2)
        idle = [other for other in others if not other.is_live and other.used < spare_since]
        fits = taken - sum(other.size for other in idle) + size <= limit
        allowed = limit - size if fits else budget
        for other in idle:
            if taken > allowed or time.time() - other.used > SECONDS_KEPT_UNUSED:
                _evict(other.path)
                taken -= other.size
        return hold(entry, size) if fits else None


def list_entries() -> list[Entry]:
    """Return all entries, least recently used first."""
    if not cache_root().exists():
        return []
    with folder_lock():
        return [entry for entry in _entries() if entry.size]


def clear() -> list[Entry]:
    """Remove every entry that no live process uses, and return those that are gone."""
    if not cache_root().exists():
        return []
    with folder_lock():
        idle = [entry for entry in _entries() if not entry.is_live]
        for entry in idle:
            _evict(entry.path)
    return [entry for entry in idle if entry.size and not entry.path.exists()]


def partial_of(entry: Path) -> Path:
    """Return where `entry` is written, until it is whole."""
    return Path(f"{entry}.partial")


def remove(path: Path) -> None:
    """Remove a file or folder, as far as that is possible."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _make_private(root: Path) -> None:
    """Create the cache's folders, for their owner alone. Raises `OSError` if they are another's."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    for name in (*SHELVES, LEASES):
        (root / name).mkdir(0o700, exist_ok=True)
        (root / name).chmod(0o700)
    # TRAINRIG_CACHE may name a folder that has other uses, such as /scratch.
    if {path.name for path in root.iterdir()} <= {*SHELVES, LEASES}:
        with suppress(PermissionError):
            root.chmod(0o700)


def _evict(entry: Path) -> None:
    # Renamed first, so that a kill leaves no half of an entry to be taken for a damaged one.
    """Remove an entry, with its lock file and any half-written form."""
    remove(partial_of(entry))
    with suppress(OSError):
        entry.rename(partial_of(entry))
    remove(partial_of(entry))
    if not (entry.exists() or partial_of(entry).exists()):
        remove(Path(f"{entry}.lock"))


def _entries() -> list[Entry]:
    """Return all entries, least recently used first. Needs the `folder_lock`."""
    reserved: dict[str, int] = {}
    for path, size in held().items():
        name = "/".join(path.split("/")[:2])
        reserved[name] = max(reserved.get(name, 0), size)
    entries = []
    for shelf in SHELVES:
        found = {item.name: item for item in _scan(cache_root() / shelf)}
        bases = {name.removesuffix(".lock").removesuffix(".partial") for name in found}
        for base in (base for base in bases if _is_entry(shelf, base)):
            name, size, used = f"{shelf}/{base}", 0, 0.0
            for item in filter(None, (found.get(base), found.get(f"{base}.partial"))):
                with suppress(OSError):  # Its process has just renamed it.
                    used = max(used, item.stat().st_mtime)
                    is_fixed = shelf == "demo" and item.name == base
                    size += _fixed_size(item.path, used) if is_fixed else _size(item)
            entries.append(Entry(name, max(size, reserved.get(name, 0)), used, name in reserved))
    return sorted(entries, key=lambda entry: entry.used)


def _is_entry(shelf: str, name: str) -> bool:
    if shelf != "demo":
        return bool(_DIGEST.search(name))
    path = cache_root() / shelf / name
    return (path / CHECKSUMS).exists() or partial_of(path).is_dir()


def _scan(folder: str | Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as items:
        return list(items)
    return []


def _size(item: os.DirEntry[str]) -> int:
    if item.is_dir(follow_symlinks=False):
        return sum(map(_size, _scan(item.path)))
    with suppress(OSError):
        return item.stat(follow_symlinks=False).st_size
    return 0


@lru_cache(64)
def _fixed_size(folder: str, used: float) -> int:
    """Return a demo's size. It is remembered, since its many files do not change."""
    return sum(map(_size, _scan(folder)))


class _Lease:
    """The file in which one process lists the entries that it uses.

    A line `number bytes path` holds an entry, and a line with that number alone lets it go.
    """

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
"""Kept alive, since a lease that a forked child collects would unlock its parent's."""


@contextmanager
def folder_lock() -> Iterator[None]:
    """Keep other processes from leasing or removing entries. Hold it only briefly."""
    if not (cache_root() / LEASES).is_dir():
        _make_private(cache_root())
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
    for listing in (cache_root() / LEASES).glob("*.txt"):
        if not _is_locked(listing.with_suffix(".lock")):
            _remove_lease(listing)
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
    except Timeout:
        return True


def _remove_lease(listing: Path) -> None:
    for path in (listing, listing.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()


@atexit.register
def _end_lease() -> None:
    if _lease is not None and _lease.is_current:
        _lease.lock.release()
        _remove_lease(_lease.path)


FILE_VERSION = 2

_STARTED = time.time()


def cached_file(
    key: str, size: int, write: Callable[[IO[bytes]], None], cache_gb: float
) -> Path | None:
    """Return the file for `key`, whose first `size` bytes `write` fills the first time.

    Returns None if the cache cannot be written, or has no room within `cache_gb`.
    """
    entry = cache_root() / "unpacked" / f"{key}-v{FILE_VERSION}.bin"

    def fill(partial: Path) -> None:
        with partial.open("wb") as file:
            write(file)
        keys.seal(partial)

    if not cache_gb:
        return None
    with suppress(OSError), locked(entry):
        if not _is_intact(entry, keys.check_seal):
            # Workers that start anew each epoch must not evict what the last ones inflated.
            let_go = reserve(entry, size + SEAL_BYTES, cache_gb * 1e9, spare_since=_STARTED)
            if let_go is None:
                return None
            try:
                _create(entry, fill)
            finally:
                let_go()
        _keep(entry)
        return entry
    return None


def cached_folder(entry: Path, write: Callable[[Path], None]) -> None:
    """Make sure that the folder `entry` is as `write` makes it. Raises `OSError`."""

    def fill(partial: Path) -> None:
        write(partial)
        _list_checksums(partial)

    with locked(entry):
        if not _is_intact(entry, _check_folder):
            _create(entry, fill)
        _keep(entry)


def _is_intact(entry: Path, check: Callable[[Path], None]) -> bool:
    """Return whether `entry` is there and passes `check`. A damaged one is removed."""
    if not entry.exists():
        return False
    try:
        check(entry)
    except (DamagedEntryError, OSError) as error:
        keys.warn_of_damage(entry, error)
        remove(entry)
        return False
    return True


def _create(entry: Path, fill: Callable[[Path], None]) -> None:
    """Write `entry` under another name, and rename it once it is whole."""
    partial = partial_of(entry)
    remove(partial)
    try:
        fill(partial)
        os.utime(partial.replace(entry))
    finally:
        remove(partial)


def _keep(entry: Path) -> None:
    """Keep `entry` from removal until this process ends."""
    with folder_lock():
        hold(entry)


def _list_checksums(folder: Path) -> None:
    found = {
        path.relative_to(folder).as_posix(): _size_and_checksum(path)
        for path in folder.rglob("*")
        if path.is_file()
    }
    (folder / CHECKSUMS).write_text(json.dumps(found), encoding="utf-8")
    keys.seal(folder / CHECKSUMS)


def _check_folder(folder: Path) -> None:
    keys.check_seal(folder / CHECKSUMS)
    for name, expected in json.loads((folder / CHECKSUMS).read_bytes()[:-SEAL_BYTES]).items():
        if _size_and_checksum(folder / name) != expected:
            raise DamagedEntryError(f"{name} does not match its checksum")


def _size_and_checksum(path: Path) -> list[int]:
    size = path.stat().st_size
    return [size, keys.file_checksum(path, size)]
