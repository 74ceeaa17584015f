"""Parts of HDF5 datasets as arrays of real numbers. No pointer to another file is followed."""

import lzma
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from zlib_ng import zlib_ng

from trainrig.data.field import TEXT, Field
from trainrig.datasets.croissant.members import Member, open_member
from trainrig.datasets.croissant.view import Grid, ViewField, to_json_path
from trainrig.errors import DamagedRecordError, TrainrigError

MAX_ARRAY_BYTES = 2 * 2**30


class ViewIndexError(DamagedRecordError, IndexError):
    """A view's index or window lies outside a dataset."""


@contextmanager
def open_hdf5(member: Member, *, whole: bool = False) -> Iterator[h5py.File]:
    """Open a member as HDF5. Any failure while it is open becomes `DamagedRecordError`."""
    with as_damage(), open_member(member, whole=whole) as stream, h5py.File(stream, "r") as file:
        yield file


@contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except TrainrigError:
        raise
    except (  # type: ignore[misc]
        *(OSError, EOFError, zlib_ng.error, lzma.LZMAError, zipfile.BadZipFile),
        # What h5py makes of the errors of the HDF5 library.
        *(KeyError, ValueError, TypeError, RuntimeError, OverflowError),
    ) as error:
        raise DamagedRecordError(f"it is damaged or not HDF5 ({error}).") from error


def read_values(dataset: h5py.Dataset, part: ViewField) -> np.ndarray:
    """Read the part of a dataset that the view chooses, in native byte order."""
    dtype = dataset.dtype
    # A chunk is inflated whole, and may be declared larger than its dataset.
    nbytes = max(math.prod(dataset.shape), math.prod(dataset.chunks or ())) * dtype.itemsize
    if nbytes > MAX_ARRAY_BYTES:
        raise DamagedRecordError(
            f"'{part.path}' declares {nbytes:,} bytes; the limit is {MAX_ARRAY_BYTES:,}."
        )
    if part.grid:
        values = _read_grid(dataset, part.grid)
    elif part.index is None and dtype.kind in "fiu":
        # Indexing would first set up a selector, which counts when the table is small.
        values = np.zeros(dataset.shape, dtype)
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    elif part.index is None:
        values = dataset[()]
    elif isinstance(part.index, slice):
        values = dataset[part.index]
        if not len(values):
            raise ViewIndexError(
                f"'{part.path}' has {len(dataset)} rows, so none is at {to_json_path(part.index)}."
            )
    else:
        rows, wanted = len(dataset), np.array(part.index)
        if ((wanted < -rows) | (wanted >= rows)).any():
            raise ViewIndexError(f"'{part.path}' has {rows} rows, so it has no index {part.index}.")
        distinct, places = np.unique(wanted % rows, return_inverse=True)
        values = dataset[distinct.tolist()][places.reshape(wanted.shape)]
    array = np.asarray(values)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def read_labels(dataset: h5py.Dataset, attribute: str) -> tuple[str, ...]:
    """Return the attribute `columns` or `units`, if it has an entry for each channel."""
    if len(dataset.shape) < 2:
        return ()
    for owner in (dataset.parent, dataset):
        if attribute in owner.attrs:
            labels = np.atleast_1d(owner.attrs[attribute]).tolist()
            if len(labels) == dataset.shape[-1]:
                return tuple(
                    (x.decode() if isinstance(x, bytes) else str(x)).strip() for x in labels
                )
    return ()


def describe(name: str, dataset: h5py.Dataset, part: ViewField) -> Field:
    """Describe a dataset as a field. Axis 0 counts rows, unless the view has picked from it."""
    dtype = TEXT if is_text(dataset.dtype) else dataset.dtype.newbyteorder("=").name
    if not is_plain(dataset.dtype):
        return _describe_converted(name, dataset, part)
    if part.grid:
        return Field(name, dtype, (None, None, 1), "row")
    shape: tuple[Any, ...] = dataset.shape[isinstance(part.index, int) :]
    channels, units = read_labels(dataset, "columns"), read_labels(dataset, "units")
    if len(set(channels)) < len(channels):
        channels = ()
    if not shape or (len(shape) == 1 and isinstance(part.index, int)):
        return Field(name, dtype, shape, "record", channels, units)
    return Field(name, dtype, (None, *shape[1:]), "row", channels, units)


def read_real(dataset: h5py.Dataset, part: ViewField) -> tuple[np.ndarray, tuple[str, ...]]:
    """Read a dataset that is not plain as real numbers, with the names of its channels."""
    values = read_values(dataset, part)
    return as_real(values[..., 0] if part.grid else values, dataset.dtype, str(part.path))


def _describe_converted(name: str, dataset: h5py.Dataset, part: ViewField) -> Field:
    values, channels = read_real(dataset, part)
    members, written = dataset.dtype.names or (), np.atleast_1d(dataset.attrs.get("units", ()))
    unit_of = dict(zip(members, written.astype(str).tolist(), strict=False))
    units = tuple(unit_of.get(c, "") for c in channels) if len(written) == len(members) else ()
    has_rows = values.ndim > bool(channels)
    shape = (None, *values.shape[1:]) if has_rows else values.shape
    level: Any = "row" if has_rows else "record"
    return Field(name, values.dtype.name, shape, level, channels, units if any(units) else ())


def _read_grid(dataset: h5py.Dataset, grid: Grid) -> np.ndarray:
    """Read a window of an image as (rows, columns, 1), inflating only the chunks it touches."""
    attributes = dataset.parent.attrs
    if len(dataset.shape) == 1 and "x_shape" in attributes and "y_shape" in attributes:
        height, width = int(attributes["y_shape"]), int(attributes["x_shape"])
    else:
        height, width = (*dataset.shape, 0, 0)[:2]
    if height * width != dataset.size or (len(dataset.shape) == 2 and width <= 3):
        raise DamagedRecordError(
            f"'{dataset.name}' of shape {dataset.shape} is not an image, nor y_shape by x_shape."
        )
    (top, bottom), (left, right) = grid.window or ((0, height), (0, width))
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise ViewIndexError(f"the window {grid.window} lies outside {height} x {width}.")
    stride = max(1, (right - left) // grid.width) if grid.width else grid.stride
    if len(dataset.shape) == 2:
        return dataset[top:bottom:stride, left:right][:, ::stride, None]
    rows = len(range(top, bottom, stride))
    blocks = h5py.MultiBlockSlice(top * width + left, width * stride, rows, right - left)
    return dataset[blocks].reshape(rows, -1)[:, ::stride, None]


def is_text(dtype: np.dtype) -> bool:
    return h5py.check_string_dtype(dtype) is not None


def is_plain(dtype: np.dtype) -> bool:
    """Return whether values of this type need no conversion."""
    return (dtype.kind in "fiub" and dtype.itemsize <= 8) or is_text(dtype)


def as_real(values: np.ndarray, dtype: np.dtype, path: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert `values` of a dataset of `dtype`, and name the channels that this adds.

    A compound's numeric members become channels, as do the two parts of a complex number.
    Variable-length rows are stacked, and a single one is a series.
    """
    if values.dtype == object:
        rows = list(values.ravel())
        if len({len(row) for row in rows}) != 1:
            raise DamagedRecordError(
                f"the rows of '{path}' differ in length. Choose one with the view's `index`."
            )
        values = rows[0] if len(rows) == 1 else np.stack(rows).reshape(*values.shape, -1)
    parts = dict(_parts(values, ""))
    if not parts:
        raise DamagedRecordError(f"'{path}' holds {dtype}, which has no numbers.")
    common = np.result_type(*parts.values())
    common = np.dtype(float) if common.itemsize > 8 else common.newbyteorder("=")
    if "" in parts:
        return parts[""].astype(common), ()
    return np.stack(list(parts.values()), axis=-1).astype(common), tuple(parts)


def _parts(values: np.ndarray, name: str) -> Iterator[tuple[str, np.ndarray]]:
    prefix = f"{name}." if name else ""
    for member in values.dtype.names or ():
        for inner in np.ndindex(values.dtype[member].shape):
            label = f"{prefix}{member}{list(inner) if inner else ''}"
            yield from _parts(values[member][(..., *inner)], label)
    if values.dtype.kind == "c":
        yield from ((f"{prefix}real", values.real), (f"{prefix}imaginary", values.imag))
    elif values.dtype.kind in "fiub":
        yield name, values
