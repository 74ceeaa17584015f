"""HDF5's compound, complex and variable-length types, as plain arrays of real numbers."""

from collections.abc import Iterator

import h5py
import numpy as np

from trainrig.errors import DamagedRecordError


def is_text(dtype: np.dtype) -> bool:
    return h5py.check_string_dtype(dtype) is not None


def is_plain(dtype: np.dtype) -> bool:
    """Whether values of this type need no conversion."""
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
