"""An array as the bytes in a sample: a short header and the elements, or a whole `.npy` file."""

import io
import math
import re
import struct
from functools import lru_cache
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from trainrig.errors import DamagedRecordError, DataError

NPY_MAGIC = b"\x93NUMPY"
_DTYPE_TEXT = re.compile(rb"[<>|=]([biufcmMSUV]\d+(\[\w+\])?|O\d*)")
_NO_OBJECTS = "holds Python objects, which only pickle can store. Nothing is ever unpickled"

Layout = tuple[np.dtype, tuple[int, ...], int]
"""An array's dtype and shape, and the number of bytes before its elements."""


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
