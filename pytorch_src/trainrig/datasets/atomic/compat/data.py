"""`AtomicData`, one structure, and what it shares with a batch of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainrig.datasets.atomic.compat.validation import pack_sample, validated
from trainrig.datasets.atomic.packed import Packed
from trainrig.datasets.atomic.schema import KNOWN

Device = str | torch.device


class Graphs:
    """Tensors by name, as attributes and as items."""

    packed: Packed

    @classmethod
    def of(cls, packed: Packed) -> Self:
        """Wrap `packed` as it is, without validation."""
        graphs = object.__new__(cls)
        vars(graphs)["packed"] = packed
        return graphs

    def __getattr__(self, name: str) -> Any:
        if name != "packed" and name in self.packed.arrays:
            return self.packed.arrays[name]
        raise AttributeError(f"This {type(self).__name__} has no '{name}'.")

    def __contains__(self, name: str) -> bool:
        return name in self.packed.arrays

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.packed.arrays.items())

    def __eq__(self, other: object) -> bool:
        """Equal if all fields are, labels included."""
        if not isinstance(other, type(self)):
            return NotImplemented
        mine, theirs = self.packed, other.packed
        return (
            mine.arrays.keys() == theirs.arrays.keys()
            and np.array_equal([mine.atoms, mine.edges], [theirs.atoms, theirs.edges])
            and all(torch.equal(v.cpu(), theirs.arrays[name].cpu()) for name, v in self)
        )

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(values.shape)}" for name, values in self)
        return f"{type(self).__name__}({shapes})"

    @property
    def num_nodes(self) -> int:
        return int(self.packed.atoms.sum())

    @property
    def num_edges(self) -> int:
        return int(self.packed.edges.sum())

    @property
    def device(self) -> torch.device:
        return self.packed.arrays["positions"].device

    @property
    def dtype(self) -> torch.dtype:
        return self.packed.arrays["positions"].dtype

    def to_dict(self) -> dict[str, Tensor]:
        return dict(self.packed.arrays)

    def to(
        self, device: Device, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> Self:
        """On `device`, with the floats as `dtype` if that is given."""
        return self._map(
            lambda v: v.to(device, dtype if v.is_floating_point() else None, non_blocking)
        )

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        return self._map(lambda values: values.cuda(device, non_blocking))

    def clone(self) -> Self:
        return self._map(Tensor.clone)

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.of(self.packed.with_arrays({name: change(values) for name, values in self}))


class AtomicData(Graphs):
    """One structure of V atoms and E edges. Wrong shapes and types raise `ValueError`.

    It needs `atomic_numbers` (V,) and `positions` (V, 3). A known field that it lacks is None.
    An extra field may have any name, and has 1, V or E rows. `info` is never batched or stored.
    """

    def __init__(self, *, info: Mapping[str, Any] | None = None, **fields: Any) -> None:
        self.info.update(info or {})
        self._settle(fields, {})

    @classmethod
    def from_dict(
        cls, dictionary: Mapping[str, Any], field_levels: Mapping[str, str] | None = None
    ) -> Self:
        """`field_levels` gives `atom`, `edge` or `system` for extra fields."""
        fields, data = dict(dictionary), object.__new__(cls)
        data.info.update(fields.pop("info", None) or {})
        data._settle(fields, field_levels or {})
        return data

    @classmethod
    def from_atoms(
        cls,
        atoms: Any,
        energy_key: str = "energy",
        forces_key: str = "forces",
        stress_key: str = "stress",
        virials_key: str = "virials",
        dipole_key: str = "dipole",
        charges_key: str = "charges",
        device: Device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """From an `ase.Atoms`. Labels come from its `info`, `arrays` or last calculation."""
        from trainrig.datasets.atomic.structures import fields_of

        keys = {"energy": energy_key, "forces": forces_key, "stress": stress_key}
        keys |= {"virial": virials_key, "dipole": dipole_key, "charges": charges_key}
        fields = fields_of(atoms, keys | {"charge": "charge", "spin": "spin"})
        fields["atomic_masses"] = atoms.get_masses()
        if atoms.has("momenta"):
            fields["velocities"] = atoms.get_velocities()
        if not atoms.pbc.any():
            del fields["cell"], fields["pbc"]
        info = {key: value for key, value in atoms.info.items() if key not in keys.values()}
        return cls(**fields, info=info).to(device, dtype)

    @property
    def info(self) -> dict[str, Any]:
        return vars(self).setdefault("_info", {})

    def __getattr__(self, name: str) -> Any:
        return self.packed.arrays.get(name) if name in KNOWN else super().__getattr__(name)

    def __getitem__(self, name: str) -> Any:
        return self.packed.arrays.get(name) if name in KNOWN else self.packed.arrays[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "info":
            vars(self)["_info"] = dict(value)
        else:
            self._settle({**self.packed.arrays, name: value}, self.declared_levels)

    __setitem__ = __setattr__

    @property
    def declared_levels(self) -> Mapping[str, str]:
        """The levels that were given. The others are inferred from rows, and so may be wrong."""
        return vars(self).get("_declared", self.packed.levels)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with other values for some fields. None removes a field."""
        copy = self._map(lambda values: values)
        copy["info"] = changes.pop("info", self.info)
        copy._settle({**self.packed.arrays, **changes}, self.declared_levels)
        return copy

    def add_node_property(self, key: str, value: Any) -> None:
        self._add(key, value, "atom")

    def add_edge_property(self, key: str, value: Any) -> None:
        self._add(key, value, "edge")

    def add_system_property(self, key: str, value: Any) -> None:
        self._add(key, value, "system")

    def _add(self, key: str, value: Any, level: str) -> None:
        self._settle({**self.packed.arrays, key: value}, {**self.declared_levels, key: level})

    def _settle(self, fields: Mapping[str, Any], levels: Mapping[str, str]) -> None:
        vars(self).update(packed=validated(pack_sample(fields, levels)), _declared=levels)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        mapped = super()._map(change)
        vars(mapped).update(_info=dict(self.info), _declared=self.declared_levels)
        return mapped
