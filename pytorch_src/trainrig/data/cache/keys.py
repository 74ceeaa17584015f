"""What names a store in the cache, and each record within it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from xxhash import xxh3_64_intdigest


@dataclass(frozen=True)
class CacheKey:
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
        """Everything counts by its `repr`. A record's stamp changes when the record does."""
        store = hashlib.sha256(repr(settings).encode()).hexdigest()[:32]
        hashed = hashes(ids)
        # An odd factor keeps equal ids and stamps from cancelling out.
        return cls(store, about, hashed, hashed * np.uint64(0x9E3779B97F4A7C15) + hashes(stamps))


def hashes(values: Iterable[object]) -> np.ndarray:
    """Return 64 bits for the `repr` of each value."""
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, map(repr, values))), np.uint64)
