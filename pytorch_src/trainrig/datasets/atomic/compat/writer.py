"""The writer of atomic Zarr stores. If it is killed, the earlier samples stay readable."""

import math
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import zarr
from filelock import FileLock
from pydantic import PositiveInt
from zarr.codecs import Crc32cCodec, ZstdCodec

from trainrig.config.schema import Settings
from trainrig.datasets.atomic.compat.data import AtomicData, Batch, as_tensor, validated
from trainrig.datasets.atomic.packed import Packed, as_positions, implied_rows
from trainrig.datasets.atomic.store import (
    FORMAT_VERSION,
    GROUPS,
    MARK,
    WINDOW_BYTES,
    AtomicStore,
    beside,
    check_name,
    local_path,
    open_array,
)
from trainrig.datasets.atomic.structures import KNOWN, NEIGHBORS, check_layout, check_level
from trainrig.errors import ConfigError, DataError, RunError

CHUNK_BYTES = 2**19

Data = AtomicData | Batch | Sequence[AtomicData]

BLOCK_BYTES = 4 * WINDOW_BYTES
SAMPLES_PER_DELETION = 1024


class ZarrArrayConfig(Settings):
    """How one array is stored. `chunk_size` and `shard_size` count rows; codecs are Zarr's own."""

    compressors: Any = None
    filters: Any = None
    serializer: Any = None
    chunk_size: PositiveInt | None = None
    shard_size: PositiveInt | None = None
    write_empty_chunks: bool = True


class ZarrWriteConfig(Settings):
    """How each group of arrays is stored, with overrides for single fields."""

    meta: ZarrArrayConfig = pydantic.Field(default_factory=ZarrArrayConfig)
    core: ZarrArrayConfig = pydantic.Field(default_factory=ZarrArrayConfig)
    custom: ZarrArrayConfig = pydantic.Field(default_factory=ZarrArrayConfig)
    field_overrides: dict[str, ZarrArrayConfig] = {}  # noqa: RUF012 (pydantic copies defaults)

    def of(self, key: str) -> ZarrArrayConfig:
        """Return the options of the array `<group>/<name>`."""
        group, name = key.split("/")
        return self.field_overrides.get(name) or getattr(self, group)


def create_array(root: Path, key: str, like: np.ndarray, config: ZarrArrayConfig) -> None:
    """Create an array without rows. Whatever its codecs, each chunk ends in a checksum."""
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
    """Apply `write_empty_chunks` to an opened array, since Zarr does not store that option."""
    options = {"write_empty_chunks": config.write_empty_chunks}
    return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, options))


Config = ZarrWriteConfig | Mapping[str, Any] | None


class AtomicDataZarrWriter:
    """Writes, extends and prunes the Zarr store at the path `store`.

    `config` maps `meta`, `core`, `custom` and `field_overrides[name]` to the options of
    `ZarrArrayConfig`. It applies to the arrays that this writer creates.

    Example:
        >>> from ase.build import molecule
        >>> from trainrig.datasets import atomic
        >>> writer = atomic.AtomicDataZarrWriter("gases.zarr")
        >>> writer.write([atomic.AtomicData.from_atoms(molecule(name)) for name in ("H2O", "N2")])
        >>> writer.delete([0])
        >>> len(atomic.AtomicDataZarrReader("gases.zarr"))
        1
    """

    def __init__(self, store: Any, config: Config = None) -> None:
        self.path = local_path(store)
        self.config = ZarrWriteConfig.parse(config or {}, "config")

    def write(self, data: Data, *, synthetic: bool = False) -> None:
        """Create the store. With `synthetic`, runs and reports on it say that it is."""
        packed = _packed(data)
        with self._turn():
            if self.path.exists():
                raise FileExistsError(f"{self.path} exists. Use append, or another path.")
            partial = self._start({MARK: {"synthetic": synthetic}})
            self._extend(partial, packed, None)
            partial.rename(self.path)

    def append(self, data: Data) -> None:
        """Add samples, which must have the store's fields, its custom ones too."""
        packed = _packed(data)
        with self._turn():
            self._extend(self.path, packed, AtomicStore(self.path))

    def add_custom(self, key: str, data: Any, level: str) -> None:
        """Add a field, with a row for each `atom`, `edge` or `system`, deleted ones included."""
        check_name(key)
        check_level(key, level)
        values = as_tensor(key, data).numpy(force=True)
        check_layout(key, values.shape, values.dtype.kind)
        with self._turn():
            store = AtomicStore(self.path)
            if key in store.levels or key == NEIGHBORS:
                raise DataError(f"'{key}' cannot be added to {self.path}: the name is taken.")
            if len(values) != (rows := store.ptr[level][-1]):
                raise DataError(f"'{key}' has {len(values):,} rows, not one per {level}: {rows:,}.")
            self._put(self.path, f"custom/{key}", 0, values, is_new=True)
            fields = store.attributes["fields"]
            _commit(self.path, fields=fields | {"custom": fields.get("custom", {}) | {key: level}})

    def delete(self, indices: Sequence[int]) -> None:
        """Mask samples by **physical** index and zero their rows. `defragment` frees the space."""
        with self._turn():
            store = AtomicStore(self.path)
            doomed = np.unique(as_positions(indices, store.count))
            if not len(doomed):
                return
            _commit(self.path, **{MARK: _revised(store.mark)})
            # The samples' mask goes first: after it, nothing reads the rows that are zeroed.
            keys = {f"meta/{n}s_mask": n for n in ("sample", "atom", "edge")}
            keys |= {array.key: store.levels[name] for name, array in store.arrays.items()}
            blocks = np.array_split(doomed, len(doomed) // SAMPLES_PER_DELETION + 1)
            for key, level in keys.items():
                ptr = store.ptr["system" if level == "sample" else level]
                array = writable(open_array(self.path, key, "r+"), self.config.of(key))
                for block in blocks:
                    rows = [np.arange(ptr[sample], ptr[sample + 1]) for sample in block]
                    array.oindex[np.concatenate(rows)] = 0

    def defragment(self, config: Config = None) -> None:
        """Rewrite the store without its deleted samples, a block at a time, under `config`."""
        if config is not None:
            self.config = ZarrWriteConfig.parse(config, "config")
        with self._turn():
            old = AtomicStore(self.path)
            old.warn_of_gaps()
            partial, new = self._start(old.attributes), None
            blocks = min(old.nbytes // BLOCK_BYTES + 1, len(old.live) or 1)
            for block in np.array_split(old.live, blocks):
                self._extend(partial, old.read_checked(block), new)
                new = AtomicStore(partial)
            self.path.rename(beside(self.path, "old"))
            partial.rename(self.path)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(beside(self.path, "lock")):
                self._tidy()
                try:
                    yield
                finally:
                    self._tidy()
        except FileExistsError:
            raise
        except OSError as error:
            raise RunError(f"Cannot write {self.path}: {error.strerror}.") from error

    def _tidy(self) -> None:
        """Clear away what a write has left beside the store, even one that was killed."""
        old = beside(self.path, "old")
        if old.exists() and not self.path.exists():
            old.rename(self.path)
        if old.exists():  # Renamed first, so that half of it is never taken for the store.
            shutil.rmtree(beside(self.path, "partial"), ignore_errors=True)
            old.rename(beside(self.path, "partial"))
        shutil.rmtree(beside(self.path, "partial"), ignore_errors=True)

    def _start(self, attributes: Mapping[str, Any]) -> Path:
        partial = beside(self.path, "partial")
        mark = _revised(attributes.get(MARK, {}))
        root = zarr.create_group(partial, attributes={**attributes, MARK: mark})
        for group in ("meta", *GROUPS):
            root.create_group(group)
        return partial

    def _extend(self, root: Path, packed: Packed, store: AtomicStore | None) -> None:
        """Write `packed` after the samples of `store`. Until the last step, readers ignore it."""
        ends = {level: int(store.ptr[level][-1]) if store else 0 for level in packed.ptr}
        declared = zarr.open_group(root, mode="r").attrs.get("fields", {})
        fields = {group: dict(declared.get(group, {})) for group in GROUPS}
        arrays = dict(packed.arrays)
        if NEIGHBORS in arrays:
            arrays[NEIGHBORS] = arrays[NEIGHBORS].astype(np.int64) + ends["atom"]
        if store:
            arrays = _matched(packed.with_arrays(arrays), store)
        for name, values in arrays.items():
            level = (store.levels if store else {}).get(name) or packed.levels[name]
            is_core = name in fields["core"] or (name in KNOWN and name not in fields["custom"])
            group = "core" if is_core else "custom"
            fields[group][name] = level
            is_new = not store or name not in store.arrays
            self._put(root, f"{group}/{name}", ends[level], values, is_new)
        for level in ("atom", "edge"):
            offsets = packed.ptr[level] + ends[level]
            self._put(root, f"meta/{level}s_ptr", ends["system"], offsets, not store)
            mask = np.ones(packed.ptr[level][-1], bool)
            self._put(root, f"meta/{level}s_mask", ends[level], mask, not store)
        self._put(root, "meta/samples_mask", ends["system"], np.ones(len(packed), bool), not store)
        _commit(root, fields=fields, num_samples=ends["system"] + len(packed))

    def _put(self, root: Path, key: str, start: int, values: np.ndarray, is_new: bool) -> None:
        """Make `values` the rows from `start` to the end."""
        if is_new:
            create_array(root, key, values, self.config.of(key))
        array = writable(open_array(root, key, "r+"), self.config.of(key))
        array.resize((start + len(values), *array.shape[1:]))
        if values.size:
            array[start:] = values


def _packed(data: Data) -> Packed:
    """Validate the samples, and return them as NumPy arrays."""
    batch = data if isinstance(data, Batch | AtomicData) else Batch.from_data_list(list(data))
    packed = validated(batch.cpu().packed)
    for name in packed.arrays:
        check_name(name)
    return packed.with_arrays({name: v.numpy(force=True) for name, v in packed.arrays.items()})


def _matched(packed: Packed, store: AtomicStore) -> dict[str, np.ndarray]:
    """Return the arrays of `packed` in the store's types, or raise if they do not fit the store."""
    arrays = dict(packed.arrays)
    for name in arrays.keys() - store.arrays.keys():
        if packed.levels[name] != "edge" or store.ptr["edge"][-1]:
            raise DataError(f"{store.path} has no '{name}'. Drop it, or add it with add_custom.")
    for name, array in store.arrays.items():
        level = store.levels[name]
        if name not in arrays:
            try:
                arrays[name] = np.zeros(
                    (implied_rows(packed, name, level), *array.width), array.dtype
                )
            except DataError:
                raise DataError(
                    f"{store.path} has '{name}', and the new samples lack it."
                ) from None
        elif arrays[name].shape != (shape := (int(packed.ptr[level][-1]), *array.width)):
            raise DataError(
                f"'{name}' has shape {arrays[name].shape}, but {store.path} needs {shape}."
            )
        given, arrays[name] = arrays[name], arrays[name].astype(array.dtype, copy=False)
        if not np.array_equal(given, arrays[name], equal_nan=True):
            if array.dtype.kind != "f":
                raise DataError(f"'{name}' does not fit the {array.dtype} of {store.path}.")
            warnings.warn(f"'{name}' is rounded to the store's {array.dtype}.", stacklevel=4)
    return arrays


def _revised(mark: Mapping[str, Any]) -> dict[str, Any]:
    """Return the store's mark with a new `revision`, which tells open readers that rows changed."""
    return {**mark, "format_version": FORMAT_VERSION, "revision": uuid.uuid4().hex}


def _commit(root: Path, **attributes: Any) -> None:
    zarr.open_group(root, mode="r+").update_attributes(attributes)
