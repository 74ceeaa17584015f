"""Cache entries that are written once: an inflated file, or a folder of demo data."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainrig.data.cache import keys
from trainrig.data.cache.folder import (
    CHECKSUMS,
    folder_lock,
    hold,
    locked,
    partial_of,
    remove,
    reserve,
)
from trainrig.data.cache.keys import SEAL_BYTES, DamagedEntryError
from trainrig.io.files import cache_root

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
