"""The source and the loader of typed shards, and a transform that moves channels last.

Shards store no schema, so it is found from their bytes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Field, FieldTransform, Loader, Record, Source
from trainrig.data.cache.keys import hashes
from trainrig.data.field import TEXT
from trainrig.data.location import DATA_DIR_KEY, SYNTHETIC_MARK, given_or_demo
from trainrig.data.options import ARGS, LoaderOptions
from trainrig.datasets.shards import demo
from trainrig.datasets.shards.index import (
    Index,
    Listing,
    as_location,
    find_shards,
    list_shard,
    scan_once,
)
from trainrig.datasets.shards.samples import (
    array_from_bytes,
    decode_array,
    layout_of,
    looks_like_array,
    unpack,
    values_of,
)
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import counted, listed, quoted, suggestion
from trainrig.terminal import log

MOST_COLUMN_CHARACTERS = 200
MOST_SPARE_NAMES = 1000
"""Field names beyond those of the widest sample. Each takes a value for every sample."""
HARMLESS_GAPS = 10**7
NUMBERS, SHORT_TEXT, LONG_TEXT, ARRAYS = "numbers", "text", "long text", "arrays"
_NUMERIC = "biuf"
_WIDER_FOR_TORCH = {"uint16": "int32", "uint32": "int64", "uint64": "float64"}


class ShardSource(Source):
    """The samples of some shards as records, read without their class.

    A sample's key is its id. Scalar fields are columns. Arrays are series or images, unless they
    are among `vectors`.
    """

    noun = "sample"

    def __init__(
        self,
        location: Path,
        paths: Sequence[Path],
        vectors: Collection[str],
        options: LoaderOptions,
    ) -> None:
        self.location = location
        self.synthetic = any((home / SYNTHETIC_MARK).exists() for home in {p.parent for p in paths})
        schema, parts, unreadable = SchemaScan(), [], []
        for path, listing in zip(paths, scan_once(scan_shard_schema, paths, options), strict=True):
            if isinstance(listing, DamagedRecordError):
                unreadable.append(str(listing))
            else:
                schema.add(listing)
                parts.append(Index.of_shard(path, listing))
        if schema.count == len(schema.damage):
            causes = [*unreadable, *(f"In the first, {cause}" for cause in schema.damage.values())]
            raise DataError(" ".join([f"{location} holds no valid sample.", *causes[:1]]))

        self.index = Index.joined(parts)
        if pair := self.index.repeated():
            first, second = (self.index.paths[self.index.shards[position]] for position in pair)
            raise DataError(
                f"The key {self.index.key(pair[0])} is in {first} and again in {second}. "
                "Is one a copy of the other? Each sample needs a key of its own."
            )
        self.ids = np.char.decode(self.index.keys, "utf-8", "backslashreplace")
        self.unreadable, self.damaged = unreadable, schema.damage
        self.columns = columns = schema.columns()
        self._has_split = "split" in columns and columns["split"].dtype.kind == "U"
        if self._has_split:
            columns["split"] = np.char.strip(columns["split"])
        self.fields = {
            name: replace(field, level="record") if name in vectors else field
            for name, field in schema.fields().items()
        }
        self._contents = {name: schema.describe(name) for name in schema.kinds}
        self.not_scalar = {n for n, seen in schema.kinds.items() if seen and n not in self.columns}

    def read(self, index: int, names: Collection[str]) -> Record:
        return self.read_many([index], names)[0]

    def read_many(
        self, indices: Sequence[int], names: Collection[str] | None = None
    ) -> list[Record]:
        samples = (unpack(packed) for _, packed in self.index.read(np.array(indices, int)))
        wanted = self.fields if names is None else names
        return [
            {name: self._value(name, values.get(name)) for name in wanted} for values in samples
        ]

    def stamps(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        index = self.index
        shards = hashes(zip(index.paths, index.stamps, strict=True))
        places = shards[index.shards[indices]].tolist(), index.offsets[indices].tolist()
        return list(zip(*places, strict=True))

    def locate(self, index: int, name: str | None = None) -> str:
        return self.index.locate(index)

    def own_split(self) -> np.ndarray | None:
        """Return the splits that the `split` field marks, unless it holds numbers."""
        return super().own_split() if self._has_split else None

    def explain_missing(self, name: str) -> str | None:
        if name not in self._contents:
            return None
        return (
            f"'{name}' holds {self._contents[name]}. A model takes numbers, text or arrays of real "
            "numbers; `where` and `split_by` take numbers or short text."
        )

    def check_deeply(self, index: int) -> None:
        for _, packed in self.index.read(np.array([index])):
            for name, value in unpack(packed).items():
                if looks_like_array(value):
                    decode_array(name, value)

    def _value(self, name: str, stored: Any) -> Any:
        if self.fields[name].dtype == TEXT:
            if stored is None or isinstance(stored, str):
                return stored or ""
            raise DamagedRecordError(f"'{name}' is not text.")
        if stored is None:
            raise DamagedRecordError(f"'{name}' is None or absent.")
        array = numbers_in(stored) if isinstance(stored, list) else None
        if isinstance(stored, bytes):
            array = decode_array(name, stored)
        if array is None or array.dtype.kind not in "biuf":
            raise DamagedRecordError(f"'{name}' is not an array of real numbers.")
        # Transforms then see the dtype that the field declares, in this machine's byte order.
        return array.astype(self.fields[name].dtype, copy=False)


def scan_shard_schema(path: Path) -> Listing:
    """Read a shard once, and return its listing with its scalars, array layouts and damage.

    `kinds` gives, for each field, the key of a sample with each kind of value.
    """
    listing = list_shard(path)
    index = Index.of_shard(path, listing)
    kinds: dict[str, dict[str, str]] = defaultdict(dict)
    scalars: dict[str, list[Any]] = defaultdict(lambda: [None] * len(index))
    layouts: dict[str, Counter[Any]] = defaultdict(Counter)
    damage, widest = [], 0
    for position, packed in index.read(np.arange(len(index))):
        try:
            values = unpack(packed)
            if not values.keys() <= kinds.keys() and not all(type(n) is str for n in values):
                raise DamagedRecordError("its fields are not all named by text.")
        except DamagedRecordError as cause:
            damage.append((position, str(cause)))
            continue
        widest = max(widest, len(values))
        _require_shared_names(len(kinds), widest, len(index), f"The samples of {path}")
        for name, value in values.items():
            kind, found = _inspect(value)
            seen = kinds[name]
            if kind and kind not in seen:
                seen[kind] = index.key(position)
            if kind == ARRAYS:
                layouts[name][found] += 1
            elif found is not None:
                scalars[name][position] = found
    counted = {name: list(found.items()) for name, found in layouts.items()}
    found = {"kinds": kinds, "scalars": scalars, "layouts": counted, "damage": damage}
    return listing | found | {"widest": widest}


def _require_shared_names(names: int, widest: int, samples: int, whose: str) -> None:
    if names - widest > max(MOST_SPARE_NAMES, HARMLESS_GAPS / max(1, samples)):
        raise DataError(
            f"{whose} have {names:,} field names or more, but none has over {widest:,} fields. The "
            f"limit is {MOST_SPARE_NAMES:,} names more than that. Is a value used as a name?"
        )


def _inspect(value: Any) -> tuple[str, Any]:
    """Return the kind of a value, with the scalar itself or an array's (dtype, shape)."""
    if value is None:
        return "", None
    if isinstance(value, int | float):
        return NUMBERS, value
    if isinstance(value, str):
        return (SHORT_TEXT, value) if len(value) <= MOST_COLUMN_CHARACTERS else (LONG_TEXT, None)
    if isinstance(value, list):
        array = numbers_in(value)
        if array is None:
            return "lists that are not arrays of numbers", None
        return ARRAYS, (array.dtype.str, array.shape)
    if not isinstance(value, bytes):
        return "dicts" if isinstance(value, dict) else "values of an unknown type", None
    if not looks_like_array(value):
        return "bytes", None
    try:
        dtype, shape, _ = layout_of(value)
        if not shape and dtype.kind in f"{_NUMERIC}U":
            scalar = array_from_bytes(value)
            return _inspect(float(scalar) if dtype.kind == "f" else scalar.item())
    except DamagedRecordError:
        return "damaged or pickled arrays", None
    if dtype.kind not in _NUMERIC:
        return "arrays that are not of real numbers", None
    return ARRAYS, (dtype.str, shape)


def numbers_in(nested: list[Any]) -> np.ndarray | None:
    """Return nested lists of numbers as an array, or None if they are not one."""
    first: Any = nested
    while isinstance(first, list) and first:
        first = first[0]
    try:
        array = np.array(nested) if isinstance(first, int | float | list) else None
    except ValueError:
        return None
    return array if array is not None and array.dtype.kind in _NUMERIC else None


@dataclass
class SchemaScan:
    """What the fields of several shards hold, gathered from the scan of each."""

    count: int = 0
    widest: int = 0
    damage: dict[int, str] = field(default_factory=dict)
    kinds: dict[str, dict[str, str]] = field(default_factory=dict)
    scalars: dict[str, list[Any]] = field(default_factory=dict)
    layouts: dict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, listing: Listing) -> None:
        size = len(listing["keys"])
        self.damage |= {self.count + position: cause for position, cause in listing["damage"]}
        for name, seen in listing["kinds"].items():
            self.kinds[name] = seen | self.kinds.get(name, {})
        self.widest = max(self.widest, listing["widest"])
        _require_shared_names(
            len(self.kinds), self.widest, self.count + size, "The shards' samples"
        )
        for name in self.scalars.keys() | listing["scalars"].keys():
            if name not in self.scalars:
                self.scalars[name] = [None] * self.count
            self.scalars[name] += listing["scalars"].get(name) or [None] * size
        for name, layouts in listing["layouts"].items():
            for (dtype, shape), count in layouts:
                self.layouts[name][dtype, tuple(shape)] += count
        self.count += size

    def columns(self) -> dict[str, np.ndarray]:
        """Return the scalar fields as arrays. None becomes NaN or empty text."""
        columns = {}
        for name, seen in self.kinds.items():
            if seen.keys() not in ({NUMBERS}, {SHORT_TEXT}):
                continue
            values = list(self.scalars[name])
            # A damaged sample is never used. Left empty, it would turn whole numbers into floats.
            stand_in = next(value for value in values if value is not None)
            for position in self.damage:
                values[position] = stand_in
            empty = np.nan if NUMBERS in seen else ""
            columns[name] = np.array([empty if value is None else value for value in values])
        return columns

    def fields(self) -> dict[str, Field]:
        """Describe the fields that hold arrays or long text. Any other value there is damage."""
        fields = {}
        for name, seen in self.kinds.items():
            if ARRAYS in seen:
                fields[name] = _array_field(name, self.layouts[name])
            elif LONG_TEXT in seen:
                fields[name] = Field(name, TEXT)
        return fields

    def describe(self, name: str) -> str:
        """Say what a field holds, such as `numbers (as in sample a) and text (as in sample b)`."""
        seen = self.kinds[name].items()
        return " and ".join(f"{kind} (as in sample {key})" for kind, key in seen) or "only None"


def _array_field(name: str, layouts: Counter[Any]) -> Field:
    """Describe an array field, with the commonest number of axes and a dtype that holds all."""
    by_axes: Counter[int] = Counter()
    for (_, shape), count in layouts.items():
        by_axes[len(shape)] += count
    axes = by_axes.most_common(1)[0][0]
    dtypes, shapes = zip(*(layout for layout in layouts if len(layout[1]) == axes), strict=True)
    sizes = [set(along) for along in zip(*shapes, strict=True)]
    dtype = np.result_type(*map(np.dtype, set(dtypes)))
    return Field(
        name,
        "float64" if dtype.itemsize > 8 else _WIDER_FOR_TORCH.get(dtype.name, dtype.name),
        tuple(found.pop() if len(found) == 1 else None for found in sizes),
        "row",
    )


class ShardDataLoader(Loader):
    """Batches from the shards at `data_dir`: a folder, one tar, a glob or a brace pattern.

    An array is taken for a series or an image, with channels on the last of several axes.
    `vectors` names those that are plain features instead, each scaled by itself. Without
    `data_dir` it reads `./data` if that exists, and else synthetic demo data. The other
    arguments are those of `Loader`.
    """

    source: ShardSource

    def __init__(
        self, data_dir: str | Path | None = None, *, vectors: Sequence[str] = (), **options: Any
    ) -> None:
        parsed = self.Options.parse(options, ARGS)
        try:
            given = None if data_dir is None else as_location(data_dir)
            location = given_or_demo(given, demo.CACHED_NAME, demo.write_demo)
            named = find_shards(location)
        except DataError as error:
            raise ConfigError(str(error), DATA_DIR_KEY) from None
        paths = [path for path in named if path.exists()]
        if absent := sorted(set(named) - set(paths)):
            names = listed(path.name for path in absent)
            log.warning(
                f"Left out as absent from disk: {len(absent):,} of "
                f"{counted(len(named), 'shard')} ({names})."
            )
        super().__init__(ShardSource(location, paths, vectors, parsed), **options)
        self.source.absent_files = list(map(str, absent))
        self._check_names(vectors)

    @staticmethod
    def as_record(given: Any) -> Mapping[str, Any]:
        """Return a sample's fields with arrays decoded, leaving out those that are None."""
        return {
            name: decode_array(name, value) if looks_like_array(value) else value
            for name, value in values_of(given).items()
            if value is not None
        }

    def default_names(self) -> list[str]:
        return [*self.source.fields, *self.source.columns]

    def _check_names(self, vectors: Sequence[str]) -> None:
        source, options = self.source, self.options
        # New data may lack the target, and then has none to be a vector.
        if unknown := sorted({*vectors} - {*source.fields, *options.target_names}):
            advice = suggestion(unknown[0], source.fields)
            raise ConfigError(f"there is no array {quoted(unknown)}. {advice}", f"{ARGS}.vectors")
        filtered = list(options.where) if isinstance(options.where, Mapping) else []
        for key, columns in (("split_by", [options.split_by]), ("where", filtered)):
            if unfit := sorted(source.not_scalar.intersection(columns)):
                causes = " ".join(str(source.explain_missing(name)) for name in unfit)
                raise ConfigError(causes, f"{ARGS}.{key}")


class ChannelAxis(FieldTransform):
    """Says which `axis` of `field` holds its channels, and moves that last.

    0 suits (channels, length) and (channels, height, width). None suits an array that has no
    channel axis, such as a grey (height, width) image.
    """

    def __init__(self, field: str, axis: int | None = 0, output: str | None = None) -> None:
        super().__init__(field, output)
        self.axis = axis

    def describe_output(self, field: Field) -> Field:
        shape = list(field.shape)
        if self.axis is not None and not -len(shape) <= self.axis < len(shape):
            raise DataError(f"'{field.name}' has shape {field.shape}, so no axis {self.axis}.")
        channels = 1 if self.axis is None else shape.pop(self.axis)
        return replace(field, shape=(*shape, channels))

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        if values.ndim != len(field.shape):
            raise DamagedRecordError(f"'{field.name}' has shape {values.shape}, not {field.shape}.")
        return values[..., None] if self.axis is None else np.moveaxis(values, self.axis, -1)
