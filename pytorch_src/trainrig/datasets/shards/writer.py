"""The writer of shards, and of the JSON and Parquet manifests that describe each."""

import dataclasses
import io
import itertools
import json
import math
import numbers
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import IO, Any, TypeVar

from trainrig.datasets.shards.compat import Dataset
from trainrig.datasets.shards.index import as_location, brace_pattern
from trainrig.datasets.shards.samples import (
    DictSample,
    SampleTypeError,
    annotations_of,
    array_fields,
    kinds_of,
    new_keys,
    pack_values,
    storable,
)
from trainrig.datasets.shards.tars import BLOCK, END_MARKER, MOST_SAMPLE_BYTES, RECORD, header_for
from trainrig.errors import ConfigError, DataError, RunError
from trainrig.formatting import counted
from trainrig.io.files import atomic_file, write_bytes, write_json
from trainrig.terminal import log

MANIFEST_VERSION = SCHEMA_VERSION = "1.0.0"
_PLACES = {"__key__": "string", "__offset__": "int64", "__size__": "int64"}
_KINDS = {str: "categorical", bool: "categorical", int: "numeric", float: "numeric", list: "set"}

T = TypeVar("T")

DEFAULT_MAXCOUNT, DEFAULT_MAXSIZE = 100_000, 3e9
_NUMBER_FIELD = re.compile(r"%\d*d")
_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip")


def manifest_paths(shard: Path) -> tuple[Path, Path]:
    return shard.with_suffix(".manifest.json"), shard.with_suffix(".manifest.parquet")


class Manifest:
    """Collects the values of one shard's samples, other than arrays, bytes and dicts."""

    def __init__(self, sample_type: type) -> None:
        self.sample_type = sample_type
        self.places: list[tuple[str, int, int]] = []
        self.rows: list[dict[str, Any]] = []

    def add(self, key: str, offset: int, size: int, stored: Mapping[str, Any]) -> None:
        self.places.append((key, offset, size))
        self.rows.append(
            {n: v for n, v in stored.items() if isinstance(v, str | int | float | list)}
        )

    def write(self, shard: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        kinds = self._kinds()
        columns = {name: [row.get(name) for row in self.rows] for name in kinds}
        table = {
            name: pa.array([place[number] for place in self.places], type)
            for number, (name, type) in enumerate(_PLACES.items())
        }
        table |= {name: _as_column(kinds[name], values) for name, values in columns.items()}
        parquet = io.BytesIO()
        # Plain pages, which every Parquet reader takes.
        pq.write_table(pa.table(table), parquet, use_dictionary=False, store_schema=False)

        json_path, parquet_path = manifest_paths(shard)
        write_bytes(parquet_path, parquet.getvalue())
        summary = {
            "manifest_version": MANIFEST_VERSION,
            "shard_id": shard.stem,
            "schema_type": self.sample_type.__name__,
            "schema_version": SCHEMA_VERSION,
            "num_samples": len(self.places),
            "size_bytes": sum(size for _, _, size in self.places),
            "created_at": datetime.now(UTC).isoformat(),
            "aggregates": {name: _aggregate(kinds[name], columns[name]) for name in kinds},
        }
        write_json(json_path, summary)

    def _kinds(self) -> dict[str, str]:
        """Return each field's kind by its values, or by its annotation if they are all None."""
        is_typed = self.sample_type is not DictSample
        declared = annotations_of(self.sample_type) if is_typed else {}
        arrays = array_fields(self.sample_type) if is_typed else ()
        kinds = {}
        for name in declared or dict.fromkeys(name for row in self.rows for name in row):
            classes = {type(row[name]) for row in self.rows if name in row}
            found = {
                next((kind for base, kind in _KINDS.items() if _is_a(cls, base)), None)
                for cls in classes or kinds_of(declared[name])
            }
            if name not in arrays and found and None not in found:
                kinds[name] = str(found.pop()) if len(found) == 1 else "categorical"
        return kinds


def _is_a(cls: Any, base: type) -> bool:
    return isinstance(cls, type) and issubclass(cls, base)


def _as_column(kind: str, values: Sequence[Any]) -> Any:
    """Return the Arrow array. Lists are stored as JSON, which is how atdata's reader takes them."""
    import pyarrow as pa

    types = {type(value) for value in values}
    if kind == "set":
        texts = [None if value is None else json.dumps(_as_json(value)) for value in values]
        return pa.array(texts, pa.json_())
    if kind == "numeric":
        for whole in (pa.int64(), pa.uint64()) if types == {int} else ():
            with suppress(OverflowError):
                return pa.array(values, whole)
        return pa.array([None if v is None else float(v) for v in values], pa.float64())
    if types - {type(None)} == {bool}:
        return pa.array(values, pa.bool_())
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _aggregate(kind: str, values: Sequence[Any]) -> dict[str, Any]:
    given = [value for value in values if value is not None]
    if kind == "categorical":
        counts = Counter(map(str, given))
        return {"type": kind, "cardinality": len(counts), "value_counts": dict(counts)}
    if kind == "set":
        items = {json.dumps(item): item for value in given for item in _as_json(value)}
        return {"type": kind, "all_values": sorted(items.values(), key=str)}
    finite = [float(value) for value in given if math.isfinite(value)]  # JSON has no NaN.
    return {
        "type": kind,
        "min": min(finite, default=None),
        "max": max(finite, default=None),
        "mean": math.fsum(value / len(finite) for value in finite) if finite else None,
        "count": len(finite),
    }


def _as_json(value: Any) -> Any:
    """Bytes as hexadecimal text, and NaN and infinities as None."""
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return value.hex()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_samples(
    samples: Iterable[T],
    path: str | os.PathLike[str],
    *,
    maxcount: int | None = None,
    maxsize: float | None = None,
    manifest: bool = False,
    content_metadata: Any = None,
) -> Dataset[T]:
    """Stream samples into tar shards, and return those as a `Dataset`.

    A shard gets its name only once it is whole. The surplus shards of an earlier, longer write
    move to `replaced/`.

    Args:
        samples: Any iterable of one `packable` type, or of dicts.
        path: The tar's path. With a limit, `x.tar` becomes `x-000000.tar` and so on, unless the
            path has a field such as `%03d`.
        maxcount: The most samples in a shard. With only `maxsize` given, it is 100,000.
        maxsize: The most bytes of samples in a shard. With only `maxcount` given, it is 3e9.
        manifest: Whether to write atdata's manifests beside each shard.
        content_metadata: Kept on the data set, and not written.

    Example:
        >>> from trainrig.datasets import shards
        >>> shards.write_samples(({"n": n} for n in range(5)), "x.tar", maxcount=3).list_shards()
        ['...x-000000.tar', '...x-000001.tar']
    """
    keyed = zip(new_keys(), samples, strict=False)
    dataset = write_keyed(keyed, path, maxcount=maxcount, maxsize=maxsize, manifest=manifest)
    dataset.content_metadata = content_metadata
    return dataset


def write_keyed(
    keyed: Iterator[tuple[str, Any]],
    path: str | os.PathLike[str],
    *,
    maxcount: int | None = None,
    maxsize: float | None = None,
    manifest: bool = False,
) -> Dataset[Any]:
    """Write (key, sample) pairs as `write_samples` does. A key has no dot, and 92 bytes at most."""
    for name, limit in (("maxcount", maxcount), ("maxsize", maxsize)):
        if limit is not None and not (isinstance(limit, numbers.Real) and limit > 0):
            raise ConfigError(f"got {limit!r}, but expected a number above 0.", name)
    is_sharded = maxcount is not None or maxsize is not None
    name_of = _namer(as_location(path), is_sharded)
    limits = (
        (maxcount or DEFAULT_MAXCOUNT, maxsize or DEFAULT_MAXSIZE) if is_sharded else (inf, inf)
    )

    paths: list[Path] = []
    sample_type = None
    for first in keyed:
        sample_type = sample_type or _type_of(first[1])
        paths.append(name_of(len(paths)))
        described = Manifest(sample_type) if manifest else None
        _write_shard(paths[-1], itertools.chain([first], keyed), sample_type, limits, described)
    if not paths:
        raise DataError("There are no samples to write.")
    if is_sharded:
        later = map(name_of, itertools.count(len(paths)))
        _move_aside(list(itertools.takewhile(Path.exists, later)))
    return Dataset.of_files(sample_type, brace_pattern(paths), paths)


def _move_aside(surplus: Sequence[Path]) -> None:
    """Move away the last shards of an earlier, longer write, which would be read with the new."""
    folder = f"replaced/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    for shard in surplus:
        (shard.parent / folder).mkdir(parents=True, exist_ok=True)
        for path in filter(Path.exists, (shard, *manifest_paths(shard))):
            path.rename(shard.parent / folder / path.name)
    if surplus:
        place = surplus[0].parent / folder
        log.warning(f"Moved {counted(len(surplus), 'shard')} of an earlier write to {place}.")


def _namer(path: Path, is_sharded: bool) -> Callable[[int], Path]:
    if path.suffix.casefold() in _COMPRESSED:
        raise ConfigError("shards are plain tars, for random access. End it in .tar.", "path")
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Name a file, such as {path}/data.tar.", "path")
    if not is_sharded:
        return lambda number: path
    if _NUMBER_FIELD.search(str(path)):
        return lambda number: Path(_NUMBER_FIELD.sub(lambda field: field[0] % number, str(path)))
    return lambda number: path.with_name(f"{path.stem}-{number:06}{path.suffix}")


def _type_of(sample: Any) -> type:
    is_untyped = isinstance(sample, Mapping) and not dataclasses.is_dataclass(sample)
    return DictSample if is_untyped else type(sample)


def _write_shard(
    path: Path,
    keyed: Iterator[tuple[str, Any]],
    sample_type: type,
    limits: tuple[float, float],
    manifest: Manifest | None,
) -> None:
    """Take samples from `keyed` until either limit is reached."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise RunError(f"Cannot write in {path.parent}: {cause.strerror}.") from cause
    try:
        with atomic_file(path) as file:
            _write_members(file, _carrying(keyed), sample_type, limits, manifest)
            for stale in manifest_paths(path):  # They would describe the shard that this replaces.
                stale.unlink(missing_ok=True)
    except _Carried as carried:
        raise carried.args[0] from None
    if manifest:
        manifest.write(path)


def _write_members(
    file: IO[bytes],
    keyed: Iterator[tuple[str, Any]],
    sample_type: type,
    limits: tuple[float, float],
    manifest: Manifest | None,
) -> None:
    now, length, payload = int(time.time()), 0, 0
    for count, (key, sample) in enumerate(keyed, start=1):
        if type(sample) is not sample_type and _type_of(sample) is not sample_type:
            raise SampleTypeError(
                f"The samples are of one type, {sample_type.__name__}, but a "
                f"{type(sample).__name__} is among them."
            )
        stored = storable(sample)
        packed = pack_values(stored)
        if len(packed) > MOST_SAMPLE_BYTES:
            raise DataError(
                f"A sample has {len(packed):,} bytes, and the limit is {MOST_SAMPLE_BYTES:,}."
            )
        padding = bytes(-len(packed) % BLOCK)
        file.writelines([header_for(key, len(packed), now), packed, padding])
        if manifest:
            manifest.add(key, length + BLOCK, len(packed), stored)
        length, payload = length + BLOCK + len(packed) + len(padding), payload + len(packed)
        if count >= limits[0] or payload >= limits[1]:
            break
    file.write(END_MARKER + bytes(-(length + len(END_MARKER)) % RECORD))


class _Carried(Exception):
    """Takes an OSError of the caller's iterable past `atomic_file`, which would blame the disk."""


def _carrying(keyed: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    try:
        yield from keyed
    except OSError as error:
        raise _Carried(error) from None
