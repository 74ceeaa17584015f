"""Arrow columns that have a type of their own, as NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from trainrig.errors import DataError
from trainrig.io.tables.dates import DATE
from trainrig.io.tables.options import Kind


def flattened(table: pa.Table) -> pa.Table:
    """With a column `a.b` for each member `b` of a struct `a`."""
    while any(types.is_struct(type) for type in table.schema.types):
        table = table.flatten()
    return table


def is_text(type: pa.DataType) -> bool:
    type = type.value_type if types.is_dictionary(type) else type
    return str(type).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def is_list(type: pa.DataType) -> bool:
    type = getattr(type, "storage_type", type)
    return types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type)


def why_unreadable(type: pa.DataType) -> str | None:
    """The end of a sentence about a column of this type, if it cannot be read."""
    inner = getattr(type, "storage_type", type)
    while is_list(inner):
        inner = inner.value_type
    if _is_number(inner) if is_list(type) else not types.is_nested(inner):
        return None
    return f"holds {type}, which is neither a value nor an array of numbers. Leave it out."


def kind_of(type: pa.DataType) -> Kind:
    if types.is_boolean(type):
        return "boolean"
    if types.is_integer(type):
        return "integer"
    if types.is_timestamp(type) or types.is_date(type) or types.is_time(type):
        return "date"
    is_number = types.is_floating(type) or types.is_decimal(type) or types.is_duration(type)
    return "number" if is_number else "text"


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without a dictionary around anything but text."""
    if types.is_dictionary(column.type) and not is_text(column.type):
        return column.cast(column.type.value_type)
    return column


def as_numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Booleans and whole numbers as such, unless some are null. Durations are seconds."""
    type = column.type
    if types.is_duration(type):
        return column.to_numpy() / np.timedelta64(1, "s")
    if types.is_decimal(type):
        column = column.cast(pa.string())  # Arrow's direct cast is not rounded correctly.
    elif types.is_float16(type):
        return column.to_numpy().astype(float)
    elif not column.null_count and (types.is_boolean(type) or types.is_integer(type)):
        values = column.to_numpy()
        keeps_type = types.is_boolean(type) or values.max(initial=0) >= 2**63
        return values.astype(values.dtype if keeps_type else np.int64)
    # A copy of NumPy's own, so that Arrow's memory can be used again for the next column.
    parts = [chunk.cast(pa.float64(), safe=False) for chunk in column.chunks]
    return np.concatenate([np.zeros(0), *(part.to_numpy(zero_copy_only=False) for part in parts)])


def as_dates(column: pa.ChunkedArray) -> np.ndarray:
    """A time of day falls on 1 January 1970."""
    if types.is_time(column.type):
        column = column.cast(pa.time64("us"), safe=False).cast(pa.int64()).cast(pa.timestamp("us"))
    return column.to_numpy().astype(DATE)


def as_written(column: pa.ChunkedArray, version: int) -> pa.ChunkedArray:
    """Any column as text, spelled as pandas would write it to a CSV file."""
    if is_text(column.type):
        return column
    if types.is_integer(column.type) or types.is_null(column.type):
        return column.cast(pa.string())
    if version == 1 and types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if types.is_floating(column.type):
        column = pa.chunked_array([as_numbers(column)])
    if types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.chunked_array([[_spelled(v, version) for v in column.to_pylist()]], pa.string())
    distinct = column.unique()
    texts = pa.array([_spelled(value, version) for value in distinct.to_pylist()], pa.string())
    return pc.take(texts, pc.index_in(column, distinct))


def as_arrays(name: str, column: pa.ChunkedArray, locate: Callable[[int], str]) -> np.ndarray:
    """An array for each row, all views of one. A null list is empty, and a null in one is NaN."""
    lists = column.combine_chunks()
    shape = list(getattr(lists.type, "shape", ()))  # A tensor's type holds its shape.
    lists = getattr(lists, "storage", lists)
    ends = np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), dtype=np.int64)
    values, inner = lists.flatten(), shape[1:]
    while is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if (uneven := lengths != lengths[:1]).any():
            row = ends.searchsorted(uneven.argmax() // np.prod(inner, dtype=int), side="right")
            raise DataError(f"{locate(int(row))}: the lists within '{name}' differ in length.")
        values = values.flatten()
        inner.append(int(lengths.max(initial=0)))
    is_narrow = types.is_float32(values.type) or types.is_float16(values.type)
    flat = as_numbers(pa.chunked_array([values])).astype(np.float32 if is_narrow else float)
    ends //= np.prod(shape[1:], dtype=int)
    flat = flat.reshape(ends[-1] if len(ends) else 0, *inner)
    rows = (flat[start:end] for start, end in zip([0, *ends], ends, strict=False))
    return np.fromiter(rows, object, len(ends))


def _is_number(type: pa.DataType) -> bool:
    return types.is_null(type) or kind_of(type) in ("boolean", "integer", "number")


def _spelled(value: Any, version: int) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # pandas makes floats of whole numbers as soon as one is missing.
    is_whole = version > 1 and isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value)
