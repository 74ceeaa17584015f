"""Sample types, their annotations, and their bytes: one msgpack map from field name to value.

An array in it is a short header and the elements, or a whole `.npy` file.
"""

import dataclasses
import io
import itertools
import math
import re
import secrets
import struct
import sys
import types
import typing
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from tokenize import TokenError
from typing import Any, Self, TypeVar, dataclass_transform

import msgpack
import numpy as np
from numpy.lib import format as npy

from trainrig.errors import DamagedRecordError, DataError

T = TypeVar("T")

MOST_NESTING = 100
_PLAIN = frozenset({str, float, bool, bytes, type(None)})
_MULTICAST = 1 << 40

_UNIONS = (typing.Union, types.UnionType)
_ARRAY_TEXT = re.compile(r"(^|\|)\s*([\w.]*(Optional|Union)\[)?([\w.]+\.)?(NDArray|ndarray)\b")
NPY_MAGIC = b"\x93NUMPY"
_DTYPE_TEXT = re.compile(rb"[<>|=]([biufcmMSUV]\d+(\[\w+\])?|O\d*)")
_NO_OBJECTS = "holds Python objects, which only pickle can store. Nothing is ever unpickled"

Layout = tuple[np.dtype, tuple[int, ...], int]
"""An array's dtype and shape, and the number of bytes before its elements."""


@dataclass_transform()
def packable(cls: type[T]) -> type[T]:
    """Make `cls` a dataclass with `packed`, `as_wds`, `from_bytes(bs)` and `from_data(data)`.

    A field annotated as an array, in any spelling, holds a NumPy array of any dtype but `object`.
    The others hold None, numbers, text, bytes, and nested lists and text-keyed dicts of those.
    Only the annotation tells an array from bytes, and nothing is ever unpickled.

    Example:
        >>> import numpy as np
        >>> from trainrig.datasets import shards
        >>> @shards.packable
        ... class Clip:
        ...     signal: np.ndarray
        ...     worn: bool
        >>> Clip.from_bytes(Clip(np.arange(3), True).packed)
        Clip(signal=array([0, 1, 2]), worn=True)
    """
    if "__dataclass_fields__" not in vars(cls):
        cls = dataclasses.dataclass(cls)
    methods = {
        "packed": property(pack),
        "as_wds": property(_as_wds),
        "from_bytes": classmethod(_from_bytes),
        "from_data": classmethod(_from_data),
    }
    for name, method in methods.items():
        if name in cls.__dataclass_fields__:  # type: ignore[attr-defined]
            raise SampleTypeError(f"{cls.__name__}.{name}: every sample has this name already.")
        setattr(cls, name, method)
    return cls


class DictSample(Mapping[str, Any]):
    """A sample of no declared type. Its fields are items and attributes; arrays stay bytes."""

    def __init__(self, _data: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        self._data = {**(_data or {}), **fields}

    @classmethod
    def from_bytes(cls, bs: bytes) -> Self:
        return cls(unpack(bs))

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        return cls(data)

    @property
    def packed(self) -> bytes:
        return pack(self)

    @property
    def as_wds(self) -> dict[str, Any]:
        return _as_wds(self)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._data)

    def __getitem__(self, name: str) -> Any:
        return self._data[name]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_data"][name]
        except KeyError:
            raise AttributeError(f"The sample has no field '{name}'.") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return f"DictSample({', '.join(f'{name}=...' for name in self)})"


def new_keys() -> Iterator[str]:
    """Yield time-based UUIDs, a tick apart, with a random node in place of the machine's."""
    first = uuid.uuid1(secrets.randbits(48) | _MULTICAST)
    node = str(first)[19:]
    for tick in itertools.count(first.time):
        yield f"{tick & 0xFFFFFFFF:08x}-{tick >> 32 & 0xFFFF:04x}-1{tick >> 48:03x}-{node}"


def values_of(sample: Any) -> Mapping[str, Any]:
    """Return the fields of a typed sample or of a mapping, by name."""
    sample_type: type = type(sample)
    if hasattr(sample_type, "__dataclass_fields__"):
        return {name: getattr(sample, name) for name in annotations_of(sample_type)}
    if isinstance(sample, Mapping):
        return sample
    raise SampleTypeError(
        f"A sample is an instance of a @packable class or a dict, not {type(sample).__name__}."
    )


def storable(sample: Any) -> dict[str, Any]:
    """Return a sample's fields as msgpack stores them: arrays as bytes, and no NumPy scalars."""
    stored = dict(values_of(sample))
    sample_type: type = type(sample)
    is_typed = dataclasses.is_dataclass(sample_type)
    arrays = array_fields(sample_type) if is_typed else ()
    for name, value in stored.items():
        try:
            if not isinstance(name, str):
                raise SampleTypeError("is not named by text")
            if name in arrays and value is not None:
                stored[name] = _array_field(value)
            elif isinstance(value, np.ndarray) and not is_typed:
                stored[name] = array_to_bytes(value)
            elif type(value) not in _PLAIN:
                stored[name] = _plain(value, 0)
        except SampleTypeError as error:
            raise SampleTypeError(f"{sample_type.__name__}.{name} {error}.") from None
    return stored


def pack(sample: Any) -> bytes:
    return pack_values(storable(sample))


def pack_values(stored: Mapping[str, Any]) -> bytes:
    try:
        return msgpack.packb(stored)
    except ValueError as cause:  # Text with half a surrogate pair, or a value beyond 4 GB.
        raise SampleTypeError(f"The sample cannot be stored: {cause}.") from None


def unpack(packed: bytes) -> dict[str, Any]:
    try:
        # atdata writes dicts with numbers as keys, though it cannot read them.
        values = msgpack.unpackb(packed, strict_map_key=False)
    except (ValueError, TypeError) as cause:
        raise DamagedRecordError(f"its msgpack is broken ({cause or 'bad byte'}).") from None
    if type(values) is not dict:
        raise DamagedRecordError(f"it holds a {type(values).__name__}, not a map of fields.")
    return values


def decode_array(name: str, stored: bytes) -> np.ndarray:
    try:
        return array_from_bytes(stored)
    except DamagedRecordError as damage:
        raise DamagedRecordError(f"'{name}' {damage}.") from None


@cache
def builder(sample_type: Any) -> Callable[[dict[str, Any]], Any]:
    """Return a function that makes a `sample_type` from unpacked values, which it may change."""
    if sample_type is DictSample:
        return DictSample
    if not (isinstance(sample_type, type) and dataclasses.is_dataclass(sample_type)):
        raise SampleTypeError(f"{sample_type!r} is not a @packable class.")
    arrays = array_fields(sample_type)
    set_later = [field.name for field in dataclasses.fields(sample_type) if not field.init]

    def build(values: dict[str, Any]) -> Any:
        for name in arrays:
            if type(stored := values.get(name)) is bytes:
                values[name] = decode_array(name, stored)
        later = [(n, values.pop(n)) for n in set_later if n in values] if set_later else ()
        try:
            sample = sample_type(**values)
        except TypeError as cause:
            raise SampleTypeError(
                f"the fields do not fit {sample_type.__name__}: {cause}."
            ) from cause
        for name, value in later:
            object.__setattr__(sample, name, value)
        return sample

    return build


def convert(sample_type: Any, sample: Any) -> Any:
    """Convert `sample` to `sample_type`, dropping the fields that it does not declare."""
    if sample_type is DictSample:
        return DictSample(storable(sample))
    declared = annotations_of(sample_type)
    return builder(sample_type)({n: v for n, v in values_of(sample).items() if n in declared})


def _as_wds(sample: Any) -> dict[str, Any]:
    return {"__key__": next(new_keys()), "msgpack": pack(sample)}


def _from_bytes(cls: Any, bs: bytes) -> Any:
    return builder(cls)(unpack(bs))


def _from_data(cls: Any, data: Mapping[str, Any]) -> Any:
    return builder(cls)(dict(data))


def _array_field(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        try:
            return array_to_bytes(array_from_bytes(bytes(value)))
        except DamagedRecordError:
            raise SampleTypeError("holds bytes, which would be read as an array") from None
    if isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return _plain(value, 0)
    try:
        array = np.asanyarray(value)
    except (ValueError, TypeError, RuntimeError) as cause:  # A tensor on a GPU, say.
        raise SampleTypeError(f"cannot be made an array: {cause}") from None
    return array_to_bytes(array)


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        value = float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise SampleTypeError("holds a whole number beyond 64 bits")
    if value is None or isinstance(value, str | int | float | bytes | bytearray):
        return value
    if depth >= MOST_NESTING:
        raise SampleTypeError(f"is nested more than {MOST_NESTING} deep")
    if isinstance(value, list | tuple):
        return [item if type(item) in _PLAIN else _plain(item, depth + 1) for item in value]
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise SampleTypeError("holds a dict whose keys are not all text")
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        raise SampleTypeError(
            "holds an array, which would be read back as bytes. An array needs a field of its "
            "own, annotated as NDArray"
        )
    raise SampleTypeError(
        f"holds a {type(value).__name__}. A field holds an array, None, a number, text, bytes, "
        "or a list or dict of the last four"
    )


@cache
def annotations_of(sample_type: type) -> dict[str, Any]:
    """Return each field's annotation, in order. One that names something unknown stays text."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(sample_type):
        owners = (c for c in sample_type.__mro__ if field.name in getattr(c, "__annotations__", ()))
        module = sys.modules.get(next(owners, sample_type).__module__)
        holder = types.SimpleNamespace(__annotations__={field.name: field.type})
        try:
            found |= typing.get_type_hints(holder, vars(module) if module else {})
        except (NameError, AttributeError, TypeError, SyntaxError):
            found[field.name] = field.type
    return found


@cache
def array_fields(sample_type: type) -> tuple[str, ...]:
    """Return the names of the fields whose annotation allows an array."""
    annotations = annotations_of(sample_type)
    return tuple(name for name, given in annotations.items() if np.ndarray in kinds_of(given))


def kinds_of(annotation: Any) -> set[Any]:
    """Return the classes that an annotation allows, less None: `list[str] | None` gives `list`."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return {np.ndarray if _ARRAY_TEXT.search(annotation.strip("'\"")) else Any}
    origin = typing.get_origin(annotation)
    if origin in _UNIONS:
        return set().union(*map(kinds_of, typing.get_args(annotation)))
    if origin is typing.Annotated:
        return kinds_of(typing.get_args(annotation)[0])
    if origin is typing.Literal:
        return {type(value) for value in typing.get_args(annotation)} - {types.NoneType}
    for inner in ("__value__", "__supertype__"):  # A `type` alias, or a NewType.
        if hasattr(origin or annotation, inner):
            return kinds_of(getattr(origin or annotation, inner))
    return {origin or annotation} - {None, types.NoneType}


class SampleTypeError(DataError, TypeError):
    """A value cannot be stored, or a stored sample does not fit the type that reads it."""


def array_to_bytes(array: np.ndarray) -> bytes:
    if array.dtype.hasobject:
        raise SampleTypeError(f"{_NO_OBJECTS}. Give it a numeric or fixed-width dtype")
    if isinstance(array, np.ma.MaskedArray):
        raise SampleTypeError("would lose its mask. Store `filled()`, and the mask as a field")
    if not array.dtype.itemsize:
        raise SampleTypeError("has elements of no size")
    if array.dtype.names is not None:
        file = io.BytesIO()
        np.save(file, array, allow_pickle=False)
        return file.getvalue()
    if array.dtype.kind == "V" and array.dtype != np.dtype(array.dtype.str):
        raise SampleTypeError(f"has the dtype {array.dtype}, which NumPy could not read back")
    text, axes = array.dtype.str.encode(), array.ndim
    return struct.pack(f"<{len(text) + 1}pB{axes}q", text, axes, *array.shape) + array.tobytes()


def array_from_bytes(stored: bytes) -> np.ndarray:
    """Decode a writable array. The caller adds the field's name to a `DamagedRecordError`."""
    dtype, shape, start = layout_of(stored)
    try:
        if stored[0] == NPY_MAGIC[0]:
            return np.load(io.BytesIO(stored), allow_pickle=False)
        return np.ndarray(shape, dtype, stored, start).copy()
    except ValueError as cause:
        raise DamagedRecordError(f"is not a valid array ({cause})") from None


def layout_of(stored: bytes) -> Layout:
    """Parse an array's header, and check that the number of bytes agrees with it."""
    if stored.startswith(NPY_MAGIC):
        layout, size = _sized(_npy_layout(stored))
    else:
        try:
            axes_at = 1 + stored[0]
            layout, size = _compact_layout(stored[: axes_at + 1 + 8 * stored[axes_at]])
        except IndexError:
            raise DamagedRecordError("is not an array, or is cut short") from None
    if len(stored) != size:
        dtype, shape, start = layout
        raise DamagedRecordError(
            f"declares {size - start:,} bytes ({dtype} of shape {shape}), "
            f"but holds {len(stored) - start:,}"
        )
    return layout


def looks_like_array(stored: object) -> bool:
    """Whether a value of no declared type starts as an array does, damaged or not."""
    if not isinstance(stored, bytes) or not stored:
        return False
    return stored.startswith(NPY_MAGIC) or bool(_DTYPE_TEXT.fullmatch(stored, 1, 1 + stored[0]))


@lru_cache(maxsize=1024)
def _compact_layout(header: bytes) -> tuple[Layout, int]:
    axes_at = 1 + header[0]
    try:
        if not _DTYPE_TEXT.fullmatch(header, 1, axes_at):
            raise TypeError
        dtype = np.dtype(header[1:axes_at].decode())
        shape = struct.unpack_from(f"<{header[axes_at]}q", header, axes_at + 1)
    except (TypeError, ValueError, OverflowError, struct.error):
        raise DamagedRecordError("is not an array, or is cut short") from None
    return _sized((dtype, shape, len(header)))


def _npy_layout(stored: bytes) -> Layout:
    file = io.BytesIO(stored)
    try:
        # Version 3 differs from 2 only in the encoding of names, which do not matter here.
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, TokenError) as cause:
        raise DamagedRecordError(f"has a broken .npy header ({cause})") from None
    return dtype, shape, file.tell()


def _sized(layout: Layout) -> tuple[Layout, int]:
    dtype, shape, start = layout
    if dtype.hasobject:
        raise DamagedRecordError(_NO_OBJECTS)
    if not dtype.itemsize or min(shape, default=0) < 0:
        raise DamagedRecordError(f"declares an impossible array ({dtype} of shape {shape})")
    return layout, start + math.prod(shape) * dtype.itemsize
