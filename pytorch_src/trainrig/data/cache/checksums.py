"""Checksums of what the cache holds. They reveal accidents, and are no defence against forgery."""

from pathlib import Path
from typing import Any

import xxhash

from trainrig.terminal import log

SEAL_BYTES = 8
BLOCK_BYTES = 2**18


class DamagedEntryError(Exception):
    """A cache entry is not as it was written."""


def checksum(content: Any) -> int:
    """Return 64 bits for any contiguous buffer."""
    return xxhash.xxh3_64_intdigest(content)


def file_checksum(path: Path, size: int) -> int:
    """Return the checksum of a file's first `size` bytes."""
    state = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while size and (block := file.read(min(size, BLOCK_BYTES))):
            state.update(block)
            size -= len(block)
    return state.intdigest()


def seal(path: Path) -> None:
    """Append to a file the checksum of its content."""
    found = file_checksum(path, path.stat().st_size)
    with path.open("ab") as file:
        file.write(found.to_bytes(SEAL_BYTES, "little"))


def check_seal(path: Path) -> None:
    """Raise `DamagedEntryError` unless the file is as `seal` left it."""
    size = max(path.stat().st_size - SEAL_BYTES, 0)
    with path.open("rb") as file:
        file.seek(size)
        stored = file.read()
    if stored != file_checksum(path, size).to_bytes(SEAL_BYTES, "little"):
        raise DamagedEntryError(f"{path.name} does not match its checksum")


def warn_of_damage(entry: Path, cause: Exception) -> None:
    log.warning(
        f"The cache entry {entry} is damaged ({cause}), so it is rebuilt. If this recurs, check "
        "that disk, or set TRAINRIG_CACHE to another."
    )
