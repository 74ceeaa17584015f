"""An atomic Zarr store and its arrays, read into NumPy so that each chunk is decoded once."""

import asyncio
import hashlib
import math
import os
import re
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import BytesCodec, GzipCodec, ShardingCodec, ZstdCodec

from trainrig.data import Field
from trainrig.data.batch import Rows
from trainrig.data.cache.lookup import CHUNK_BYTES, Filling, open_store
from trainrig.data.options import LoaderOptions
from trainrig.data.recipe import Prepared
from trainrig.datasets.atomic.packed import Packed, renumbered, rows_of
from trainrig.datasets.atomic.structures import NEIGHBORS, REQUIRED, check_layout, check_level
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute, read_json, stamp_of
from trainrig.terminal import log

FORMAT_VERSION = 1
MARK = "trainrig"
"""The root attribute that holds `format_version`, `revision` and `synthetic`."""
GROUPS = ("core", "custom")
WINDOW_BYTES = 32 * 2**20
MOST_BYTES = 4 * 2**30
"""The limit on whatever must be in memory at once: a chunk, a sample's field or a pointer array."""

_CHUNK_KEY = re.compile(r"(?:c[/.])?(\d+)(?:[/.]\d+)*")
_OFTEN_ZERO = ("core/velocities", "core/atom_categories")
"""Their default is zeros, for which nvalchemi writes no chunks: nearly all its stores lack them."""
_NAME = re.compile(r"(?!zarr\.json$|__)[^./\\\0][^/\\\0]*")


def local_path(store: Any) -> Path:
    """Return the folder of a store that is given as a path or a `zarr.storage.LocalStore`."""
    path = store if isinstance(store, str | os.PathLike) else getattr(store, "root", None)
    if path is None or "://" in str(path):
        raise ConfigError(f"A store must be a folder on this machine, not {store!r}.")
    return absolute(path)


def beside(path: Path, role: str) -> Path:
    """Return the hidden path next to a store where a writer keeps its lock or unfinished work."""
    return path.with_name(f".{path.name}.{role}")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DataError(f"{name!r} cannot be the name of a field: it must be a plain file name.")


class AtomicStore:
    """A store as it was when opened. Samples go by physical index, which counts deleted ones.

    `num_samples` in the root attributes is what commits a write, so rows beyond it are ignored.
    Once reads prove scattered or repeated, the decoded arrays move to the cache, if they fit in
    `cache_gb`. A few reads, or one pass in order, never fill it.
    """

    def __init__(self, path: Path, cache_gb: float = 0) -> None:
        self.path, self.cache_gb = path, cache_gb
        # A defragment that was killed between its two renames leaves only the old store.
        is_aside = not path.exists() and beside(path, "old").exists()
        self.root = beside(path, "old") if is_aside else path
        if not (self.root / "zarr.json").is_file():
            cause = "it has no zarr.json" if path.exists() else "there is no such folder"
            raise DataError(f"{path} is not a Zarr v3 store: {cause}.")
        self._lock = threading.Lock()
        self._seen, self.attributes = self._root_stamp(), self._read_attributes()
        self.files = _list_files(self.root)
        try:
            self._open()
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
        self.nbytes = sum(array.rows * array.row_bytes for array in self.arrays.values())
        self._may_cache = self.nbytes <= cache_gb * 1e9

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cache_gb)

    @property
    def mark(self) -> dict[str, Any]:
        return self.attributes.get(MARK, {})

    @property
    def stamp(self) -> str:
        """A digest that changes when any file of the store does."""
        return hashlib.sha256(repr([self.path, self.count, self.files]).encode()).hexdigest()[:32]

    @property
    def is_resident(self) -> bool:
        """Whether all arrays are in memory or in the cache, so that reads decode nothing."""
        return all(array.is_held for array in self.arrays.values())

    def read(self, positions: np.ndarray, names: Collection[str] | None = None) -> Packed:
        """Read the fields `names` of some samples, without checking their neighbour lists."""
        rows = rows_of(self.ptr, positions)
        with self._lock:
            if self._may_cache and self._is_worth_caching():
                self._move_to_cache()
            try:
                arrays = {
                    name: array.gather(rows[self.levels[name]])
                    for name, array in self.arrays.items()
                    if names is None or name in names
                }
            finally:
                self._require_unchanged()
        if NEIGHBORS in arrays:
            arrays[NEIGHBORS] = arrays[NEIGHBORS].astype(np.int64, copy=False)
        return renumbered(arrays, self.levels, rows)

    def read_checked(self, positions: np.ndarray) -> Packed:
        """Read all fields of some samples. Damage is an error that names the store and sample."""
        try:
            packed = self.read(positions)
        except DamagedRecordError as error:
            raise DamagedRecordError(f"{self.path}: {error}") from error
        if stray := packed.stray_neighbors():
            physical = positions[stray[0]]
            raise DamagedRecordError(
                f"{self.path}, sample {self.live.searchsorted(physical)} (physical index "
                f"{physical}): {stray[1]} nvalchemi 0.2.0 writes such lists in append and "
                "defragment, and they cannot be repaired."
            )
        return packed

    def warn_of_gaps(self) -> None:
        if gaps := {key: n for key, n in self.missing_chunks.items() if key not in _OFTEN_ZERO}:
            where = listed(f"{count:,} of {key}" for key, count in gaps.items())
            log.warning(
                f"{self.path} lacks {counted(sum(gaps.values()), 'chunk file')} ({where}), whose "
                "rows read as zeros. That is right if their writer left them out for being all "
                "zero, and wrong if the copy is incomplete."
            )
        if self._unfinished:
            log.warning(f"{self.path} ends in an unfinished append, whose samples are left out.")

    def _open(self) -> None:
        count, declared = self.attributes.get("num_samples"), self.attributes.get("fields")
        if type(count) is not int or count < 0 or not isinstance(declared, dict):
            raise DataError("this is no atomic store: its attributes lack num_samples or fields.")
        version = self.mark.get("format_version", 1) if isinstance(self.mark, dict) else None
        if version != FORMAT_VERSION:
            raise DataError(f"it has format version {version}, not 1. Upgrade trainrig.")
        require_size(f"the index of its {count:,} samples", 3 * 8 * count)
        self.count = count
        mask = StoredArray(self.root, "meta/samples_mask", count)
        meta = {n: StoredArray(self.root, f"meta/{n}s_ptr", count + 1) for n in ("atom", "edge")}
        self.ptr = {level: _pointers(array) for level, array in meta.items()}
        self.ptr["system"] = np.arange(count + 1)
        if mask.width:
            raise DataError("meta/samples_mask is not a vector.")
        self.live = np.flatnonzero(mask.decode(0, count))
        """The physical index of each sample that is not deleted."""

        self.levels: dict[str, str] = {}
        self.arrays: dict[str, StoredArray] = {}
        largest = {level: int(np.diff(at).max(initial=0)) for level, at in self.ptr.items()}
        for group in GROUPS:
            if not isinstance(declared.get(group, {}), dict):
                raise DataError(f"its attribute fields.{group} does not map names to levels.")
            for name, level in declared.get(group, {}).items():
                check_name(name)
                check_level(name, level)
                if name in self.arrays:
                    raise DataError(f"'{name}' is both a core and a custom field.")
                array = StoredArray(self.root, f"{group}/{name}", int(self.ptr[level][-1]))
                check_layout(name, (array.rows, *array.width), array.dtype.kind)
                require_size(f"one sample's '{name}'", largest[level] * array.row_bytes)
                self.levels[name], self.arrays[name] = level, array
        for name in REQUIRED:
            if name not in self.arrays:
                raise DataError(f"it has no '{name}'.")

        everything = [mask, *meta.values(), *self.arrays.values()]
        gaps = {a.key: a.missing_chunks(self.files.get(a.key, ())) for a in everything}
        if "edge" not in self.levels.values():  # Its pointers are all zero, so they have no files.
            del gaps["meta/edges_ptr"]
        self.missing_chunks = {key: missing for key, missing in gaps.items() if missing}
        self._unfinished = any(array.stored_rows > array.rows for array in everything)

    def _read_attributes(self) -> dict[str, Any]:
        attributes = read_json(self.root / "zarr.json", DataError).get("attributes")
        return attributes if isinstance(attributes, dict) else {}

    def _root_stamp(self) -> tuple[int, int]:
        status = os.stat(f"{self.root}/zarr.json")  # noqa: PTH116 (pathlib takes 10 times as long)
        return status.st_ino, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        """Raise if another process has rewritten the store. An append is harmless."""
        try:
            stamp = self._root_stamp()
        except OSError as error:
            raise DataError(f"{self.path} has vanished since it was opened.") from error
        if stamp != self._seen:
            now = self._read_attributes()
            if now.get(MARK, {}) != self.mark or now.get("num_samples", 0) < self.count:
                raise DataError(f"{self.path} has changed since it was opened. Call refresh().")
            self._seen = stamp

    def _is_worth_caching(self) -> bool:
        arrays = self.arrays.values()
        is_reread = sum(array.decoded_bytes for array in arrays) > self.nbytes
        return is_reread or sum(array.wasted_bytes for array in arrays) > self.nbytes / 8

    def _move_to_cache(self) -> None:
        """Decode the whole store into the cache, in blocks of chunks that are plain copies."""
        self._may_cache = False
        blocks = -(-self.nbytes // CHUNK_BYTES)
        fields = {
            n: Field(n, a.dtype.name, (None, *a.width), "node") for n, a in self.arrays.items()
        }
        options = LoaderOptions(cache_gb=self.cache_gb, num_workers=1)
        filling = Filling(partial(self._blocks, blocks), range(blocks), fields, options)
        try:
            cached = open_store(filling, f"atomic-{self.stamp}")
        except DamagedRecordError:
            return  # Read directly, a damaged chunk costs only the samples that lie in it.
        for name, array in self.arrays.items() if cached.has_values else ():
            array.hold(cached.columns[name].flat.reshape(array.rows, *array.width))

    def _blocks(self, count: int, wanted: Sequence[int]) -> list[Prepared]:
        def part(array: StoredArray, block: int) -> np.ndarray:
            chunks = -(-array.rows // array.chunk_rows)
            return array.decode(
                *(n * chunks // count * array.chunk_rows for n in (block, block + 1))
            )

        blocks = [{name: part(array, n) for name, array in self.arrays.items()} for n in wanted]
        self._require_unchanged()
        return [Prepared(block) for block in blocks]


def open_array(root: Path, key: str, mode: str = "r") -> Any:
    try:
        return zarr.open_array(root / key, mode=mode, zarr_format=3)
    except Exception as error:  # Zarr has no common base for what bad metadata raises.
        raise DataError(f"the array {key} is missing or unreadable ({error}).") from error


def require_size(what: str, size: int) -> None:
    if size > MOST_BYTES:
        raise DataError(f"{what} takes {size / 2**30:,.1f} GiB, and the limit is 4 GiB.")


class StoredArray:
    """One array of a store, of which the first `rows` rows are valid.

    The rows that were last decoded stay in memory, so reading in order decodes each chunk once.
    """

    def __init__(self, root: Path, key: str, rows: int) -> None:
        self.key, self.rows = key, rows
        self._array = array = bounded(open_array(root, key))
        if array.dtype.kind not in "biuf" or not array.shape or not all(array.chunks):
            raise DataError(f"{key} is not an array of numbers.")
        if array.shape[0] < rows:
            raise DataError(
                f"{key} has {array.shape[0]:,} rows, but its samples need {rows:,}. An append that "
                "skipped this field leaves it so."
            )
        self.stored_rows: int = array.shape[0]
        self.dtype: np.dtype = array.dtype.newbyteorder("=")
        self.width: tuple[int, ...] = array.shape[1:]
        self.row_bytes = math.prod(self.width) * self.dtype.itemsize
        self.chunk_rows: int = array.chunks[0]
        require_size(f"a chunk of {key}", math.prod(array.chunks) * self.dtype.itemsize)
        require_size(f"a chunk of {key}", min(rows, self.chunk_rows) * self.row_bytes)
        self.decoded_bytes = self._served_bytes = 0
        self.hold(np.empty((0, *self.width), self.dtype))

    @property
    def wasted_bytes(self) -> int:
        """Estimate the bytes that were decoded and dropped again without being asked for."""
        return max(0, self.decoded_bytes - self._served_bytes - self._held[1].nbytes)

    @property
    def is_held(self) -> bool:
        return len(self._held[1]) == self.rows

    def hold(self, values: np.ndarray, start: int = 0) -> None:
        """Keep `values` in memory as the decoded rows from `start` on."""
        self._held = start, values

    def missing_chunks(self, files: Iterable[str]) -> int:
        """Count the chunks, or shards, that are not among the `files` of the array's folder."""
        sizes = self._array.shards or self._array.chunks
        grid = [-(-n // size) for n, size in zip((self.rows, *self.width), sizes, strict=True)]
        keys = filter(None, map(_CHUNK_KEY.fullmatch, files))
        return max(0, math.prod(grid) - sum(int(key[1]) < grid[0] for key in keys))

    def decode(self, start: int, stop: int) -> np.ndarray:
        try:
            values = np.ascontiguousarray(self._array[start : min(stop, self.rows)], self.dtype)
        except Exception as error:  # Each codec raises its own kind.
            raise DamagedRecordError(f"a chunk of {self.key} is damaged ({error}).") from error
        self.decoded_bytes += values.nbytes
        return values

    def gather(self, rows: Rows) -> np.ndarray:
        """Return a copy of `rows`. Besides that copy, it holds at most 32 MiB or two chunks."""
        self._served_bytes += rows.total * self.row_bytes
        if self.is_held:
            return rows.of(self._held[1])
        gathered = np.empty((rows.total, *self.width), self.dtype)
        order = np.flatnonzero(rows.counts)
        if not len(order):
            return gathered
        order = order[np.argsort(rows.starts[order])]
        runs = np.stack([rows.starts, rows.counts, rows.offsets[:-1]], axis=1)[order]
        first, last = (
            runs[:, 0] // self.chunk_rows,
            (runs[:, 0] + runs[:, 1] - 1) // self.chunk_rows,
        )
        window = first // max(1, WINDOW_BYTES // max(1, self.chunk_rows * self.row_bytes))
        breaks = np.flatnonzero((first[1:] > last[:-1] + 1) | (window[1:] != window[:-1])) + 1
        for group in np.split(np.arange(len(runs)), breaks):
            base, values = self._chunks(int(first[group[0]]), int(last[group[-1]]) + 1)
            for start, count, place in runs[group].tolist():
                gathered[place : place + count] = values[start - base : start - base + count]
        return gathered

    def _chunks(self, first: int, end: int) -> tuple[int, np.ndarray]:
        """Return a row number, and the decoded rows from there on that cover these chunks."""
        start, stop = first * self.chunk_rows, min(end * self.chunk_rows, self.rows)
        base, held = self._held
        held_to = base + len(held)
        if not base <= start < held_to:
            self.hold(self.decode(start, stop), start)
        elif stop > held_to:
            self.hold(np.concatenate([held[start - base :], self.decode(held_to, stop)]), start)
        return self._held


def _pointers(array: StoredArray) -> np.ndarray:
    if array.width or array.dtype.kind not in "iu":
        raise DataError(f"{array.key} is not a vector of integers.")
    offsets = array.decode(0, array.rows).astype(np.int64)
    if offsets[0] or (offsets[1:] < offsets[:-1]).any():
        raise DataError(f"{array.key} is damaged: it does not rise from 0.")
    return offsets


def _list_files(root: Path) -> dict[str, dict[str, object]]:
    """Return the stamp of each file, grouped by the array that it belongs to."""
    found: dict[str, dict[str, object]] = {}
    for path in sorted(root.glob("*/*/**/*")):
        if path.is_file():
            group, name, *key = path.parts[len(root.parts) :]
            found.setdefault(f"{group}/{name}", {})["/".join(key)] = stamp_of(path)
    return found


def bounded(array: Any) -> Any:
    """Return the array with compressors that unpack no more than one chunk's size."""
    metadata = replace(array.metadata, codecs=_with_bounds(array.metadata.codecs))
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


def _with_bounds(codecs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace each compressor of raw values, since only its output has a known size."""
    found = list(codecs)
    for place, codec in enumerate(codecs):
        is_raw = place and isinstance(codecs[place - 1], BytesCodec)
        if isinstance(codec, ShardingCodec):
            found[place] = replace(codec, codecs=_with_bounds(codec.codecs))
        elif is_raw and isinstance(codec, ZstdCodec | GzipCodec):
            found[place] = _BoundedCodec(codec.to_dict()["name"])
    return tuple(found)


@dataclass(frozen=True)
class _BoundedCodec(BytesBytesCodec):
    """Unpacks `zstd` or `gzip` through Arrow. Zarr's own codecs let kilobytes become gigabytes."""

    name: str
    is_fixed_size = False

    async def _decode_single(self, chunk: Any, spec: Any) -> Any:
        size = math.prod(spec.shape) * spec.dtype.to_native_dtype().itemsize
        stream = pa.input_stream(pa.py_buffer(chunk.as_numpy_array()), compression=self.name)
        room = np.empty(size + 1, np.uint8)  # NumPy asks for huge pages, which `bytes` does not.
        if await asyncio.to_thread(stream.readinto, room) != size:
            raise ValueError(f"it does not unpack to its {size:,} bytes")
        return spec.prototype.buffer.from_bytes(room[:size])

    def compute_encoded_size(self, size: int, spec: Any) -> int:
        raise NotImplementedError
