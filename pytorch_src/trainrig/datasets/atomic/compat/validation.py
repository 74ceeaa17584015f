"""Checking tensors against the schema, a whole pack at a time, and filling in the defaults."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.data.field import ELEMENTS
from trainrig.datasets.atomic.packed import Packed
from trainrig.datasets.atomic.schema import KNOWN, NEIGHBORS, REQUIRED, check_layout, check_level
from trainrig.errors import DataError


def as_tensor(name: str, value: Any) -> Tensor:
    """A scalar becomes one row, for the system."""
    if not isinstance(value, Tensor):
        try:
            is_array = isinstance(value, np.ndarray)
            value = torch.tensor(value.astype(value.dtype.newbyteorder("=")) if is_array else value)
        except (TypeError, ValueError, RuntimeError):
            raise DataError(
                f"'{name}' must be a tensor or an array of numbers. Keep other values in `info`."
            ) from None
    return value if value.ndim or name in KNOWN else value[None]


def pack_sample(values: Mapping[str, Any], levels: Mapping[str, str] | None = None) -> Packed:
    """One sample, with its rows counted. An extra field without a level gets the one that fits."""
    arrays = {name: as_tensor(name, value) for name, value in values.items() if value is not None}
    for name in REQUIRED:
        if name not in arrays:
            raise DataError(f"A sample needs '{name}'.")
    found, rows = {}, {}
    for name, tensor in arrays.items():
        if not tensor.ndim:
            check_layout(name, (), "")
        rows[name] = tensor.shape[0]
        if name in KNOWN:
            found[name] = KNOWN[name].level
        elif levels and name in levels:
            check_level(name, levels[name])
            found[name] = levels[name]
    on_edges = (rows[name] for name, level in found.items() if level == "edge")
    edges = rows.get(NEIGHBORS, next(on_edges, 0))
    counts = {"system": 1, "atom": rows["atomic_numbers"], "edge": edges}
    for name, count in rows.items():
        if name not in found:
            found[name] = next((level for level in counts if counts[level] == count), "atom")
        if count != counts[found[name]]:
            check_layout(name, arrays[name].shape, kind_of(arrays[name]))
            raise DataError(
                f"'{name}' has {count:,} rows, but there are {counts[found[name]]:,} of its level, "
                f"{found[name]}."
            )
    return Packed(arrays, found, np.array([counts["atom"]]), np.array([edges]))


def validated(packed: Packed, *, check_neighbors: bool = True) -> Packed:
    """`packed` with its floats in the type of `positions`, and with the default fields."""
    arrays, positions = dict(packed.arrays), packed.arrays["positions"]
    cast = []
    for name, tensor in packed.arrays.items():
        kind = kind_of(tensor)
        check_layout(name, tensor.shape, kind)
        if kind == "f" and tensor.dtype != positions.dtype:
            cast.append(name)
            tensor = tensor.to(positions.dtype)
        arrays[name] = tensor if tensor.device == positions.device else tensor.to(positions.device)
    if cast:
        message = f"Cast to {positions.dtype}, the type of the positions: {', '.join(cast)}."
        warnings.warn(message, stacklevel=2)
    # On another device, looking at the values would stall its stream.
    if check_neighbors and positions.is_cpu and (stray := packed.stray_neighbors()):
        which = f"Sample {stray[0]} of {len(packed)}" if len(packed) > 1 else "The sample"
        raise DataError(f"{which} is unsound: {stray[1]}")

    numbers = arrays["atomic_numbers"]
    if "atomic_masses" not in arrays:
        if numbers.is_cpu and len(unknown := numbers[(numbers < 0) | (numbers > ELEMENTS)]):
            raise DataError(f"There is no element with the atomic number {int(unknown[0])}.")
        arrays["atomic_masses"] = _masses().to(positions)[numbers.long()]
    if "atom_categories" not in arrays:
        arrays["atom_categories"] = torch.zeros_like(numbers, dtype=torch.int64)
    if "velocities" not in arrays:
        arrays["velocities"] = torch.zeros_like(positions)
    levels = {name: packed.levels.get(name, "atom") for name in arrays}
    return Packed(arrays, levels, packed.atoms, packed.edges)


def kind_of(tensor: Tensor) -> str:
    """NumPy's letter for a tensor's type."""
    dtype = tensor.dtype
    if dtype.is_floating_point:
        return "f"
    return "b" if dtype == torch.bool else "c" if dtype.is_complex else "i"


@cache
def _masses() -> Tensor:
    """By atomic number, in u. Number 0 is a placeholder without mass."""
    import periodictable

    masses = [periodictable.elements[number].mass for number in range(1, ELEMENTS + 1)]
    return torch.tensor([0.0, *masses], dtype=torch.float64)
