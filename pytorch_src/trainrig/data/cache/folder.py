"""The cache folder. An entry is made once under a lock, is whole or absent, and expires unused.

Its shelves are `records` (stores), `unpacked` (inflated files) and `demo` (synthetic data).
"""

import errno
import os
import shutil
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from filelock import FileLock

from trainrig.io.files import cache_root

T = TypeVar("T")
DAY = 86400
DAYS_KEPT_UNUSED = 30
_BROKEN = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


def cached(entry: Path, open_entry: Callable[[Path], T], fill: Callable[[Path], object]) -> T:
    """Open `entry`, a file or folder on a shelf. If that fails, `fill` first makes it anew.

    `fill` is given another path, where it finds whatever an earlier, killed `fill` had written.
    """
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{entry}.lock"):
        with suppress(OSError):
            os.utime(entry)
        with suppress(*_BROKEN):
            return open_entry(entry)
        _remove(entry)
        for days, path in _entries(entry.parent):
            if days > DAYS_KEPT_UNUSED:
                _evict(path)
        partial = Path(f"{entry}.partial")
        fill(partial)
        return open_entry(partial.replace(entry))


def cached_file(
    key: str, size: int, write: Callable[[IO[bytes]], None], cache_gb: float
) -> Path | None:
    """The unpacked file of `size` bytes for `key`, which `write` fills the first time.

    None if the cache cannot be written, or if its unpacked files would pass `cache_gb`.
    """

    def whole(path: Path) -> Path:
        if path.stat().st_size != size:
            raise EOFError
        return path

    def fill(partial: Path) -> None:
        try:
            with FileLock(f"{partial.parent}.lock"):
                _make_room(partial.parent, size, cache_gb * 1e9)
                partial.touch()
                os.truncate(partial, size)  # Other processes count it from now on.
            with partial.open("r+b") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    with suppress(OSError):
        return cached(cache_root() / "unpacked" / f"{key}.bin", whole, fill) if cache_gb else None
    return None


def _make_room(shelf: Path, size: int, budget: float) -> None:
    """Files used within a day stay: shuffled epochs would otherwise evict what they need next."""
    held = [(days, path, path.stat().st_size) for days, path in _entries(shelf) if path.exists()]
    used = sum(taken for _, _, taken in held)
    budget = min(budget, (used + shutil.disk_usage(shelf).free) / 2)
    for days, path, taken in held:
        if days > 1 and size <= budget < used + size:
            _evict(path)
            used -= taken
    if used + size > budget:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _entries(shelf: Path) -> list[tuple[float, Path]]:
    """Each entry with the days since its last use, longest unused first."""
    found = []
    for path in shelf.iterdir():
        with suppress(OSError):  # Another process has just renamed or removed it.
            if path.suffix != ".lock":
                found.append(((time.time() - path.stat().st_mtime) / DAY, path))
    return sorted(found, reverse=True)


def _evict(entry: Path) -> None:
    _remove(entry)
    _remove(Path(f"{entry}.lock"))


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
