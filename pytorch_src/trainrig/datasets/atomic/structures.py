"""One structure as NumPy arrays: from an `ase.Atoms`, and as a record for the engine."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainrig.data import Record
from trainrig.datasets.atomic.schema import KNOWN, NEIGHBORS
from trainrig.errors import DamagedRecordError

STEPS = "neighbor_list_shifts"


def fields_of(atoms: Any, keys: Mapping[str, str]) -> dict[str, np.ndarray]:
    """An `ase.Atoms` in the shapes of `AtomicData`. `keys` says under which name each label is.

    Labels are taken as they were stored: no calculator is run, and no constraint is applied.
    """
    fields = {
        "atomic_numbers": atoms.numbers.astype(np.int32),
        "positions": atoms.positions,
        "cell": atoms.cell.array[None],
        "pbc": atoms.pbc[None],
    }
    is_current = atoms.calc is not None and not _has_moved(atoms)
    labels = {**(atoms.calc.results if is_current else {}), **atoms.info, **atoms.arrays}
    for name, key in keys.items():
        if key in labels:
            fields[name] = _shaped(name, key, labels[key], len(atoms))
    return fields


def names_in(atoms: Any) -> set[str]:
    """Every name under which an `ase.Atoms` might hold a label."""
    return {*atoms.info, *atoms.arrays, *getattr(atoms.calc, "results", ())}


def as_record(given: Any) -> Record:
    """A raw record from an `ase.Atoms`, an `AtomicData` or a mapping of their fields.

    System fields lose their leading axis. A structure without a cell is not periodic, and one
    with a cell but no `pbc` is periodic along each vector that is not zero.
    """
    if hasattr(given, "get_atomic_numbers"):
        given = fields_of(given, {})
    elif hasattr(given, "packed"):
        given = given.to_dict()
    if not isinstance(given, Mapping):
        raise DamagedRecordError(
            f"it is a {type(given).__name__}. Give a list of ase.Atoms, AtomicData or dicts."
        )
    record = {
        name: values.numpy(force=True) if hasattr(values, "detach") else values
        for name, values in given.items()
        if values is not None
    }
    try:
        record["cell"] = cell = np.asarray(record.get("cell", np.zeros(9)), float).reshape(3, 3)
        pbc = np.ravel(record.get("pbc", cell.any(axis=1)))
        record["pbc"] = np.broadcast_to(pbc, 3).astype(bool)
        if "energy" in record:
            record["energy"] = np.asarray(record["energy"], float).reshape(())
        for name in record.keys() & {"stress", "virial"}:
            if np.shape(record[name]) == (1, 3, 3):
                record[name] = record[name][0]
        if NEIGHBORS in record and STEPS in record:
            record["shifts"] = np.asarray(record[STEPS], float) @ cell
    except (TypeError, ValueError) as error:
        raise DamagedRecordError(
            f"its cell, pbc, energy or shifts are malformed: {error}."
        ) from None
    if NEIGHBORS in record and not (record["pbc"].any() and len(record[NEIGHBORS])):
        record.setdefault("shifts", np.zeros((len(record[NEIGHBORS]), 3)))
    return record


def _has_moved(atoms: Any) -> bool:
    """Whether the calculator's results are those of another geometry."""
    before = getattr(atoms.calc, "atoms", None)
    return before is not None and not (
        np.array_equal(before.positions, atoms.positions, equal_nan=True)
        and np.array_equal(before.numbers, atoms.numbers)
        and np.array_equal(before.cell.array, atoms.cell.array, equal_nan=True)
    )


def _shaped(name: str, key: str, label: Any, atoms: int) -> np.ndarray:
    known = KNOWN[name]
    shape = (atoms if known.level == "atom" else 1, *(size or -1 for size in known.width))
    try:
        if np.asarray(label).dtype.kind not in "fiu":
            raise TypeError(key)
        values = np.asarray(label, float)
        if known.width == (3, 3) and values.size == 6:
            values = values.ravel()[[0, 5, 4, 5, 1, 3, 4, 3, 2]]  # From Voigt's order.
        return values.reshape(shape)
    except (TypeError, ValueError):
        raise DamagedRecordError(
            f"its '{key}' is {str(label)[:40]!r}, but must be numbers of shape {shape}."
        ) from None
