"""Zarr's compressors, held to the size of a chunk: a file of kilobytes can unpack to gigabytes."""

import asyncio
import gzip
import io
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BytesCodec, GzipCodec, ShardingCodec, ZstdCodec

_UNWRITTEN = 0xA5


def bounded(array: Any) -> Any:
    """The same array, for reading."""
    metadata = replace(array.metadata, codecs=_with_bounds(array.metadata.codecs))
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


def _with_bounds(codecs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Only for a compressor of the bare values is the right size known."""
    found = list(codecs)
    for place, codec in enumerate(codecs):
        if isinstance(codec, ShardingCodec):
            found[place] = replace(codec, codecs=_with_bounds(codec.codecs))
        elif place and isinstance(codecs[place - 1], BytesCodec) and type(codec) in _BOUNDED:
            found[place] = _BOUNDED[type(codec)].from_dict(codec.to_dict())
    return tuple(found)


class _Bounded:
    def unpack(self, packed: np.ndarray, size: int) -> Any:
        """At most `size` bytes, or one more to show that there are more."""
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
