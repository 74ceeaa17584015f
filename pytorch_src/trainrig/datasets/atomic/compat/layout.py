"""How a writer cuts a store's arrays into chunks, and what it compresses them with."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import zarr
from pydantic import PositiveInt
from zarr.codecs import Crc32cCodec, ZstdCodec

from trainrig.config.schema import Settings
from trainrig.errors import ConfigError

CHUNK_BYTES = 2**19


class ZarrArrayConfig(Settings):
    """`chunk_size` and `shard_size` count rows. The codecs are Zarr's own objects."""

    compressors: Any = None
    filters: Any = None
    serializer: Any = None
    chunk_size: PositiveInt | None = None
    shard_size: PositiveInt | None = None
    write_empty_chunks: bool = True


class ZarrWriteConfig(Settings):
    """The settings of each group of arrays, and of single fields."""

    meta: ZarrArrayConfig = pydantic.Field(default_factory=ZarrArrayConfig)
    core: ZarrArrayConfig = pydantic.Field(default_factory=ZarrArrayConfig)
    custom: ZarrArrayConfig = pydantic.Field(default_factory=ZarrArrayConfig)
    field_overrides: dict[str, ZarrArrayConfig] = {}  # noqa: RUF012 (pydantic copies defaults)

    def of(self, key: str) -> ZarrArrayConfig:
        """The settings of the array `<group>/<name>`."""
        group, name = key.split("/")
        return self.field_overrides.get(name) or getattr(self, group)


def create_array(root: Path, key: str, like: np.ndarray, config: ZarrArrayConfig) -> None:
    """An array with no rows yet. Whatever its codecs, each chunk ends in a checksum."""
    width = [max(1, size) for size in like.shape[1:]]
    rows = config.chunk_size or max(1, CHUNK_BYTES // (math.prod(width) * like.itemsize))
    if config.shard_size and not config.chunk_size:
        rows = next(
            n for n in range(min(rows, config.shard_size), 0, -1) if not config.shard_size % n
        )
    if config.shard_size and config.shard_size % rows:
        raise ConfigError(
            f"shard_size {config.shard_size} is no multiple of chunk_size {rows}.", "config"
        )
    given = [ZstdCodec()] if config.compressors is None else config.compressors
    compressors = list(given) if isinstance(given, list | tuple) else [given]
    if not any(isinstance(codec, Crc32cCodec) for codec in compressors):
        compressors.append(Crc32cCodec())
    try:
        zarr.create_array(
            root / key,
            shape=(0, *like.shape[1:]),
            dtype=like.dtype,
            chunks=(rows, *width),
            shards=(config.shard_size, *width) if config.shard_size else None,
            compressors=compressors,
            filters=config.filters or "auto",
            serializer=config.serializer or "auto",
            overwrite=True,
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{key} cannot be stored so: {error}", "config") from error


def writable(array: Any, config: ZarrArrayConfig) -> Any:
    """`write_empty_chunks` is not stored with an array, so each opening must set it."""
    settings = {"write_empty_chunks": config.write_empty_chunks}
    return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, settings))
