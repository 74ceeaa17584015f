"""One array of a Zarr store, read in runs of rows so that each chunk is decoded once."""

import asyncio
import gzip
import io
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BytesCodec, GzipCodec, ShardingCodec, ZstdCodec

from trainrig.data.batch import Rows
from trainrig.errors import DamagedRecordError, DataError

WINDOW_BYTES = 32 * 2**20
MOST_BYTES = 4 * 2**30
"""The limit on whatever must be in memory at once: a chunk, a sample's field or a pointer array."""

_CHUNK_KEY = re.compile(r"(?:c[/.])?(\d+)(?:[/.]\d+)*")

_UNWRITTEN = 0xA5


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


def bounded(array: Any) -> Any:
    """Return the array with compressors that unpack no more than one chunk's size.

    Zarr's own unpack whatever a file holds, and a file of kilobytes can hold gigabytes.
    """
    metadata = replace(array.metadata, codecs=_with_bounds(array.metadata.codecs))
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


def _with_bounds(codecs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace each compressor of raw values, since only its output has a known size."""
    found = list(codecs)
    for place, codec in enumerate(codecs):
        if isinstance(codec, ShardingCodec):
            found[place] = replace(codec, codecs=_with_bounds(codec.codecs))
        elif place and isinstance(codecs[place - 1], BytesCodec) and type(codec) in _BOUNDED:
            found[place] = _BOUNDED[type(codec)].from_dict(codec.to_dict())
    return tuple(found)


class _Bounded:
    def unpack(self, packed: np.ndarray, size: int) -> Any:
        """Decompress at most `size` bytes, or one more to show that the chunk is too long."""
        raise NotImplementedError

    async def decode(self, chunks_and_specs: Iterable[tuple[Any, Any]]) -> list[Any]:
        return await asyncio.gather(*(self._decode_one(*pair) for pair in chunks_and_specs))

    async def _decode_one(self, chunk: Any, spec: Any) -> Any:
        if chunk is None:
            return None
        size = math.prod(spec.shape) * spec.dtype.to_native_dtype().itemsize
        content = await asyncio.to_thread(self.unpack, chunk.as_numpy_array(), size)
        if len(content) != size:
            raise ValueError(f"it does not unpack to its {size:,} bytes")
        return spec.prototype.buffer.from_bytes(content)


class _Zstd(_Bounded, ZstdCodec):
    def unpack(self, packed: np.ndarray, size: int) -> Any:
        room = np.empty(size, np.uint8)
        room[-1] = _UNWRITTEN
        try:
            numcodecs.Zstd().decode(packed, room)
        except ValueError:  # The room is too small.
            return b""
        # It does not say how much it wrote. If that is in doubt, it is at least known to be little.
        return numcodecs.Zstd().decode(packed) if room[-1] == _UNWRITTEN else room


class _Gzip(_Bounded, GzipCodec):
    def unpack(self, packed: np.ndarray, size: int) -> Any:
        return gzip.GzipFile(fileobj=io.BytesIO(packed.data)).read(size + 1)


_BOUNDED: dict[type, Any] = {ZstdCodec: _Zstd, GzipCodec: _Gzip}
