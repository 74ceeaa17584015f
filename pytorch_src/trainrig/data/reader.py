"""Reading and preparing records, with a digest of what was read."""

import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainrig.config.imports import (
    digest_of_source,
    file_of,
    imported_files,
    is_installed,
    source_of,
)
from trainrig.data.cache.keys import CacheKey
from trainrig.data.field import Record
from trainrig.data.recipe import DIGEST_BYTES, Pipeline, Prepared
from trainrig.data.source import Source
from trainrig.errors import DamagedRecordError
from trainrig.io.files import Stamp, stamp_of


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
        columns = {n: self.source.columns[n] for n in self.pipeline.raw if n not in names}
        pairs = list(zip(indices, raw, strict=True))
        made = self.pipeline.on_many(
            [read | {name: values[at] for name, values in columns.items()} for at, read in pairs]
        )
        return [self._prepared(*p, values, names) for p, values in zip(pairs, made, strict=True)]

    def cache_key(self, indices: Sequence[int]) -> CacheKey | None:
        """Return what names these records in the cache, or None if a change would not show."""
        source, pipeline = self.source, self.pipeline
        stamps = source.stamps(indices)
        code = _code_digests([source, *(transform for transform, _ in pipeline.steps)])
        if stamps is None or code is None:
            return None
        if len(stamps) != len(indices):  # They cannot be told apart, so each record gets them all.
            stamps = [digest_of([repr(list(stamps))])] * len(indices)
        columns = [source.columns[name][indices] for name in pipeline.raw if name in source.columns]
        if columns:
            stamps = list(zip(stamps, *(column.tolist() for column in columns), strict=True))
        settings = [
            [source.location, source.identity()],
            [pipeline.raw, pipeline.fields, pipeline.signature],
            [code, _named_files([spec.args for spec in pipeline.recipe.transforms])],
        ]
        about = f"{', '.join(pipeline.fields)} of {source.location or type(source).__name__}"
        return CacheKey.of(settings, about, source.ids[indices].tolist(), stamps)

    def _prepared(
        self, index: int, raw: Record, values: Record | DamagedRecordError, names: list[str]
    ) -> Prepared:
        if isinstance(values, DamagedRecordError):
            return Prepared({}, damage=f"{self.source.locate(index)}: {values}")
        read = [raw[name] for name in sorted(names)]
        return Prepared(values, digest_of(read) if any(map(np.size, read)) else "")


def _code_digests(parts: Iterable[object]) -> dict[str, object] | None:
    """Return a digest of each module that `parts` may run: their classes' and all those import.

    Returns None if a class has no file, as in a notebook, since an edit to it would not show.
    """
    names = {cls.__module__ for part in parts for cls in type(part).__mro__}
    defining = {name: file_of(name) for name in sorted(names - sys.stdlib_module_names)}
    digests: dict[str, object] = {}
    for name, file in (imported_files(defining) | defining).items():
        if file is None:
            return None
        is_library = name not in defining and is_installed(
            file
        )  # Its file's time shows an upgrade.
        digests[name] = (
            file.stat().st_mtime if is_library else digest_of_source(source_of(name, file))
        )
    return digests


def _named_files(value: object) -> list[Stamp | None]:
    """Return the stamp of each file that a transform's arguments name, such as a lookup table."""
    if isinstance(value, dict | list | tuple):
        inner = value.values() if isinstance(value, dict) else value
        return [stamp for part in inner for stamp in _named_files(part)]
    if not isinstance(value, str | Path):
        return []
    path = os.path.expanduser(value)  # noqa: PTH111 (Path raises for text that is no path)
    return [stamp_of(path)] if os.path.isfile(path) else []  # noqa: PTH113
