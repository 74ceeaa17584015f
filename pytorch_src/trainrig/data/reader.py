"""Reading and preparing records, with a digest of what was read."""

import hashlib
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainrig.data.cache.keys import CacheKey
from trainrig.data.field import Record
from trainrig.data.recipe import Pipeline
from trainrig.data.source import Source
from trainrig.errors import DamagedRecordError

DIGEST_BYTES = 8


@dataclass(frozen=True)
class Prepared:
    """One record's prepared values and the digest of its raw ones, or what is wrong with it.

    A record with no value in any file has no digest, since nothing tells it from another.
    """

    values: Record
    digest: str = ""
    damage: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values.values())


def digest_of(values: Iterable[object]) -> str:
    """Return a digest of `values`, in which a scalar's type and the byte order do not count."""
    digest = hashlib.sha256()
    for value in values:
        array = np.asarray(value)
        if array.dtype.kind in "UO":
            digest.update(repr(array.tolist()).encode())
        else:
            dtype = array.dtype.newbyteorder("<") if array.ndim else np.dtype("<f8")
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[: 2 * DIGEST_BYTES]


@dataclass(frozen=True)
class Reader:
    """Prepares a source's records through a pipeline. It can be sent to a worker."""

    source: Source
    pipeline: Pipeline

    def __call__(self, indices: Sequence[int]) -> list[Prepared]:
        try:
            names = [name for name in self.pipeline.raw if name not in self.source.columns]
            raw = self.source.read_many(indices, names) if names else [{} for _ in indices]
        except DamagedRecordError as damage:
            if len(indices) > 1:
                return [prepared for index in indices for prepared in self([index])]
            return [Prepared({}, damage=f"{self.source.locate(indices[0])}: {damage}")]
        return [self._prepare(*pair, names) for pair in zip(indices, raw, strict=True)]

    def cache_key(self, indices: Sequence[int]) -> CacheKey | None:
        """Return what names these records in the cache, or None if the source has no stamps."""
        source, pipeline = self.source, self.pipeline
        stamps = source.stamps(indices)
        if stamps is None:
            return None
        if len(stamps) != len(indices):  # They cannot be told apart, so each record gets them all.
            stamps = [digest_of([repr(list(stamps))])] * len(indices)
        columns = [source.columns[name][indices] for name in pipeline.raw if name in source.columns]
        if columns:
            stamps = list(zip(stamps, *(column.tolist() for column in columns), strict=True))
        settings = [
            [source.location, source.identity()],
            [pipeline.raw, pipeline.fields, pipeline.signature],
            _code_digests([source, *(transform for transform, _ in pipeline.steps)]),
        ]
        about = f"{', '.join(pipeline.fields)} of {source.location or type(source).__name__}"
        return CacheKey.of(settings, about, source.ids[indices].tolist(), stamps)

    def _prepare(self, index: int, raw: Record, names: list[str]) -> Prepared:
        columns = self.source.columns
        row = {name: columns[name][index] for name in self.pipeline.raw if name in columns}
        try:
            values = self.pipeline(raw | row)
        except DamagedRecordError as damage:
            return Prepared({}, damage=f"{self.source.locate(index)}: {damage}")
        read = [raw[name] for name in sorted(names)]
        return Prepared(values, digest_of(read) if any(map(np.size, read)) else "")


def _code_digests(parts: Iterable[object]) -> list[str]:
    """Return a digest of each file that defines the class of one of `parts`, or a base of it."""
    classes = [cls for part in parts for cls in type(part).__mro__]
    return [_digest_of_file(cls) for cls in dict.fromkeys(classes)]


def _digest_of_file(cls: type) -> str:
    try:
        return hashlib.sha256(Path(inspect.getfile(cls)).read_bytes()).hexdigest()
    except (TypeError, OSError):
        return cls.__qualname__
