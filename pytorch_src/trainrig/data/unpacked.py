"""The cache's shelf of unpacked files, for formats that read parts of a compressed one."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from trainrig.data.cache import DAYS_KEPT_UNUSED
from trainrig.files import cache_root

DAY = 86400


def unpacked(
    key: str, size: int, write: Callable[[IO[bytes]], None], cache_gb: float
) -> Path | None:
    """The cached file of `size` bytes for `key`, which `write` fills the first time.

    None if the cache cannot be written, or if its unpacked files would pass `cache_gb`.
    """
    path = cache_root() / "unpacked" / f"{key}.bin"
    partial = path.with_suffix(".partial")
    if not cache_gb:
        return None
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if path.exists() and path.stat().st_size == size:
                os.utime(path)
                return path
            try:
                with FileLock(f"{path.parent}.lock"):
                    if not _make_room(path.parent, size, cache_gb * 1e9):
                        return None
                    partial.touch()
                    os.truncate(partial, size)  # Other processes count it from now on.
                with partial.open("r+b") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                return partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return None


def _make_room(folder: Path, size: int, budget: float) -> bool:
    """Files used within a day stay: shuffled epochs would otherwise evict what they need next."""
    held = []
    for path in folder.iterdir():
        with suppress(OSError):
            if path.suffix != ".lock":
                held.append((time.time() - path.stat().st_mtime, path.stat().st_size, path))
    used = sum(taken for _, taken, _ in held)
    budget = min(budget, (used + shutil.disk_usage(folder).free) / 2)
    for age, taken, path in sorted(held, reverse=True):
        if age > DAY * (1 if size <= budget < used + size else DAYS_KEPT_UNUSED):
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
            used -= taken
    return used + size <= budget
