"""What names a store and its records in the cache, and the checksums that reveal accidents."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np
import xxhash
from xxhash import xxh3_64_intdigest

from trainrig.formatting import without_credentials
from trainrig.terminal import log

SEAL_BYTES = 8
BLOCK_BYTES = 2**18


@dataclass(frozen=True)
class CacheKey:
    """Names a store, and the present state of each record that is wanted from it."""

    store: str
    """A digest of all that decides how any record is prepared."""
    about: str
    """What the store holds, for `trainrig cache`."""
    ids: np.ndarray
    """(records,) hashes of the ids."""
    versions: np.ndarray
    """(records,) hashes of each id together with its stamp."""

    @classmethod
    def of(
        cls, settings: object, about: str, ids: Iterable[object], stamps: Iterable[object]
    ) -> Self:
        """Make a key from the `repr` of each argument. A stamp changes when its record does."""
        store = hashlib.sha256(repr(settings).encode()).hexdigest()[:32]
        hashed = hashes(ids)
        # An odd factor keeps equal ids and stamps from cancelling out.
        versions = hashed * np.uint64(0x9E3779B97F4A7C15) + hashes(stamps)
        return cls(store, without_credentials(about), hashed, versions)


def hashes(values: Iterable[object]) -> np.ndarray:
    """Return 64 bits for the `repr` of each value."""
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, map(repr, values))), np.uint64)


class DamagedEntryError(Exception):
    """A cache entry is not as it was written."""


def span_checksum(file: IO[bytes], start: int, stop: int) -> int:
    """Return the checksum of some bytes. They are read, since a bad sector in a map is fatal."""
    state = xxhash.xxh3_64()
    file.seek(start)
    while start < stop and (block := file.read(min(stop - start, BLOCK_BYTES))):
        state.update(block)
        start += len(block)
    return state.intdigest()


def file_checksum(path: Path, size: int) -> int:
    """Return the checksum of a file's first `size` bytes."""
    with path.open("rb", buffering=0) as file:
        return span_checksum(file, 0, size)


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
