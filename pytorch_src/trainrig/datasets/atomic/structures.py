"""One atomic structure: the fields and labels that it may have, and its form as a record."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainrig.data import Field, Record
from trainrig.errors import DamagedRecordError, DataError

LEVELS = ("atom", "edge", "system")
REQUIRED = ("atomic_numbers", "positions")
NEIGHBORS = "neighbor_list"

_KINDS = {"f": "floats", "iu": "integers", "b": "booleans", "fiu": "numbers"}

LABELS = {
    "energy": Field("energy", "float64", units=("eV",)),
    "forces": Field("forces", "float64", (None, 3), "node", units=("eV/Å",)),
    "stress": Field("stress", "float64", (3, 3), units=("eV/Å³",)),
}
MASKS = {
    name: Field(f"{name}_mask", "bool", (None,) if field.level == "node" else (), field.level)
    for name, field in LABELS.items()
}
VIRIALS = ("virial", "virials")

STEPS = "neighbor_list_shifts"


@dataclass(frozen=True)
class Known:
    """The level, shape, type and unit that a field with a standard name must have."""

    level: str
    width: tuple[int | None, ...] = ()
    """The shape after axis 0, with None where any size will do."""
    kinds: str = "f"
    """NumPy's letters for the types that it may have."""
    unit: str = ""


KNOWN = {
    "atomic_numbers": Known("atom", (), "iu"),
    "positions": Known("atom", (3,), unit="Å"),
    "atomic_masses": Known("atom", unit="u"),
    "atom_categories": Known("atom", (), "iu"),
    "charges": Known("atom"),
    "forces": Known("atom", (3,), unit="eV/Å"),
    "velocities": Known("atom", (3,)),
    "momenta": Known("atom", (3,)),
    "kinetic_energies": Known("atom", (1,)),
    "node_attrs": Known("atom", (None,)),
    "node_embeddings": Known("atom", (None,)),
    "node_alpha_spins": Known("atom", (1,)),
    "node_beta_spins": Known("atom", (1,)),
    "neighbor_matrix": Known("atom", (None,), "iu"),
    "neighbor_matrix_shifts": Known("atom", (None, 3), "fiu"),
    "num_neighbors": Known("atom", (), "iu"),
    NEIGHBORS: Known("edge", (2,), "iu"),
    "neighbor_list_shifts": Known("edge", (3,), "fiu"),
    "shifts": Known("edge", (3,), unit="Å"),
    "edge_embeddings": Known("edge", (None,)),
    "energy": Known("system", (1,), unit="eV"),
    "charge": Known("system", (1,)),
    "spin": Known("system", (1,)),
    "graph_alpha_spins": Known("system", (1,)),
    "graph_embeddings": Known("system", (None,)),
    "cell": Known("system", (3, 3), unit="Å"),
    "stress": Known("system", (3, 3)),
    "virial": Known("system", (3, 3)),
    "dipole": Known("system", (3,)),
    "pbc": Known("system", (3,), "b"),
}


def check_layout(name: str, shape: Sequence[int], kind: str) -> None:
    """Refuse a known field of the wrong rank, width or type. `kind` is NumPy's letter."""
    known = KNOWN.get(name)
    if known is None:
        return
    width = tuple(shape[1:])
    fits = width == known.width or (
        len(width) == len(known.width)
        and all(wanted in (None, size) for wanted, size in zip(known.width, width, strict=True))
    )
    if not shape or not fits:
        wanted = ", ".join([f"{known.level}s", *(str(size or "n") for size in known.width)])
        raise DataError(f"'{name}' has shape {tuple(shape)}, but must have ({wanted}).")
    if kind not in known.kinds:
        raise DataError(f"'{name}' must hold {_KINDS[known.kinds]}.")


def check_level(name: str, level: object) -> None:
    if level not in LEVELS:
        raise DataError(f"'{name}' has the level {level!r}, not atom, edge or system.")
    if name in KNOWN and level != KNOWN[name].level:
        raise DataError(f"'{name}' has the level {level!r}, not {KNOWN[name].level!r}.")


@dataclass(frozen=True)
class Labelling:
    """Which labels are read from a data set, under what names, and which may be absent."""

    keys: Mapping[str, str]
    """The name in the data of each label that is read."""
    virials_key: str | None = None
    """A virial to use instead of the stress. Without it, `virial` or `virials` is a fallback."""
    optional: Collection[str] = ()
    """The labels that a structure may lack, as long as it has another."""
    isolated_atoms: bool = False
    """Whether frames marked as isolated atoms give reference energies instead of training."""
    zero_weights: bool = True
    """Whether a label whose weight is 0, as in `config_forces_weight=0`, counts as absent."""
    missing_chunks: bool = False
    """Whether a store's positions and labels may lack chunk files, which then read as zeros."""

    def keys_among(self, names: Collection[str]) -> dict[str, str]:
        """Map each label that data with these `names` has to its key. `virial` replaces stress."""
        found = {name: key for name, key in self.keys.items() if key in names}
        if "stress" in self.keys:
            stand_ins = () if "stress" in found else VIRIALS
            if virial := next((k for k in (self.virials_key, *stand_ins) if k in names), None):
                found = {n: key for n, key in found.items() if n != "stress"} | {"virial": virial}
        return found


def with_stress(record: Record) -> Record:
    """Turn the record's `virial`, in eV, into its `stress`. Without a volume there is none."""
    record = dict(record)
    virial, volume = record.pop("virial"), volume_of(record)
    record.pop("stress", None)
    return record | ({"stress": -np.asarray(virial, float) / volume} if volume else {})


def volume_of(record: Record) -> float:
    """Return the cell's volume in Å³, or 0 for a structure that is not periodic."""
    return abs(float(np.linalg.det(record["cell"]))) if np.any(record["pbc"]) else 0.0


def masked(name: str) -> dict[str, Field]:
    """Return the fields for a label that only some structures have: its values and its mask."""
    return {name: replace(LABELS[name], mask=MASKS[name].name), MASKS[name].name: MASKS[name]}


def with_masks(record: Record, names: Collection[str]) -> Record:
    """Give each of the labels `names` its mask, and zeros for values where it is absent."""
    atoms, filled = len(record["atomic_numbers"]), dict(record)
    for name in names:
        shape = [size or atoms for size in LABELS[name].shape]
        filled.setdefault(name, np.zeros(shape))
        filled[MASKS[name].name] = np.full(shape[: len(MASKS[name].shape)], name in record)
    return filled


def require_labels(record: Record, names: Collection[str], labelling: Labelling) -> None:
    """Refuse a record that lacks one of `names` that is not optional, or every one of them."""
    lacking = [name for name in names if name not in record]
    if lacking and len(lacking) == len(names):
        raise DamagedRecordError(f"it has no '{labelling.keys[lacking[0]]}'.")
    if required := [name for name in lacking if name not in labelling.optional]:
        raise DamagedRecordError(f"it has no '{labelling.keys[required[0]]}'.")


def fields_of(atoms: Any, keys: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Return an `ase.Atoms` as arrays in the shapes of `AtomicData`. `keys` names its labels.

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
    """Return every name under which an `ase.Atoms` might hold a label."""
    return {*atoms.info, *atoms.arrays, *getattr(atoms.calc, "results", ())}


def as_record(given: Any) -> Record:
    """Make a raw record from an `ase.Atoms`, an `AtomicData` or a mapping of their fields.

    System fields lose their leading axis. A structure without a cell is not periodic, and one with
    a cell but no `pbc` is periodic along each vector that is not zero.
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
