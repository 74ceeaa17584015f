"""The labels of a structure: their fields, their names in the data, and their absence."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from trainrig.data import Field, Record
from trainrig.errors import DamagedRecordError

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


@dataclass(frozen=True)
class Labelling:
    """How a data set is labelled."""

    keys: Mapping[str, str]
    """The name in the data of each label that is read."""
    virials_key: str | None = None
    """If given, it goes before the stress. Otherwise `virial` or `virials` may stand in for it."""
    optional: Collection[str] = ()
    """The labels that a structure may lack, as long as it has another."""
    isolated_atoms: bool = False
    """Whether frames marked as isolated atoms give reference energies instead of training."""

    def keys_among(self, names: Collection[str]) -> dict[str, str]:
        """The labels that data with these `names` has, and their keys. `virial` means stress."""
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
    """The cell's volume in Å³, or 0 for a structure that is not periodic."""
    return abs(float(np.linalg.det(record["cell"]))) if np.any(record["pbc"]) else 0.0


def masked(name: str) -> dict[str, Field]:
    """The fields of a label that only some structures have."""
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
