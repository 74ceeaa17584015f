"""Reading and preparing records, with a digest of what was read."""

import hashlib
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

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


def digest_of(values: Iterable[object]) -> str:
    """Equal for equal values: a scalar's storage type and an array's byte order do not count."""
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

    def cache_key(self, indices: Sequence[int]) -> str | None:
        """Changes whenever the prepared records could. None if the source cannot tell."""
        stamps = self.source.stamps(indices)
        if stamps is None:
            return None
        steps = [transform for transform, _ in self.pipeline.steps]
        columns = [name for name in self.pipeline.raw if name in self.source.columns]
        parts = [
            [self.source.location, self.source.identity(), self.source.ids[indices].tolist()],
            list(stamps),
            [self.pipeline.raw, self.pipeline.fields, self.pipeline.signature],
            digest_of(self.source.columns[name][indices] for name in columns),
            [_code_digest(type(part)) for part in (self.source, *steps)],
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def _prepare(self, index: int, raw: Record, names: list[str]) -> Prepared:
        columns = self.source.columns
        row = {name: columns[name][index] for name in self.pipeline.raw if name in columns}
        try:
            values = self.pipeline(raw | row)
        except DamagedRecordError as damage:
            return Prepared({}, damage=f"{self.source.locate(index)}: {damage}")
        read = [raw[name] for name in sorted(names)]
        return Prepared(values, digest_of(read) if any(map(np.size, read)) else "")


def _code_digest(cls: type) -> str:
    """Editing a source's or a transform's module must not leave its old output in use."""
    try:
        return hashlib.sha256(Path(inspect.getfile(cls)).read_bytes()).hexdigest()
    except (TypeError, OSError):
        return cls.__qualname__
