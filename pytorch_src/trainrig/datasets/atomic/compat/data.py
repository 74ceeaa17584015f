"""`AtomicData`, one structure as validated tensors, and `Batch`, several joined into one graph."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainrig.data.field import ELEMENTS
from trainrig.datasets.atomic.packed import Packed, as_positions, join
from trainrig.datasets.atomic.structures import (
    KNOWN,
    NEIGHBORS,
    REQUIRED,
    check_layout,
    check_level,
    fields_of,
)
from trainrig.errors import ConfigError, DataError

Device = str | torch.device


class Graphs:
    """The base of `AtomicData` and `Batch`: named tensors that can be moved and compared."""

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
        """Return a copy on `device`, with the floats as `dtype` if that is given."""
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

    Example:
        >>> from ase.build import molecule
        >>> from trainrig.datasets import atomic
        >>> atomic.AtomicData.from_atoms(molecule("H2O")).atomic_numbers.tolist()
        [8, 1, 1]
    """

    def __init__(self, *, info: Mapping[str, Any] | None = None, **fields: Any) -> None:
        self.info.update(info or {})
        self._settle(fields, {})

    @classmethod
    def from_dict(
        cls, dictionary: Mapping[str, Any], field_levels: Mapping[str, str] | None = None
    ) -> Self:
        """Convert a dict. `field_levels` gives `atom`, `edge` or `system` for extra fields."""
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
        """Convert an `ase.Atoms`. Labels come from its `info`, `arrays` or last calculation.

        Total energies of thousands of eV need `dtype=torch.float64` to keep their meV.
        """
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
        """Return a validated copy with other values for some fields. None removes a field."""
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


def as_tensor(name: str, value: Any) -> Tensor:
    """Convert a field's value to a tensor. A scalar of an extra field becomes one row."""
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
    """Pack one sample and check its row counts. An extra field gets the level that fits it."""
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
    """Check `packed`, cast its floats to the type of `positions`, and add the default fields."""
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
    """Return NumPy's letter for a tensor's type, such as `f` for floats."""
    dtype = tensor.dtype
    if dtype.is_floating_point:
        return "f"
    return "b" if dtype == torch.bool else "c" if dtype.is_complex else "i"


@cache
def _masses() -> Tensor:
    """Return the masses in u by atomic number. Number 0 is a placeholder without mass."""
    import periodictable

    masses = [periodictable.elements[number].mass for number in range(1, ELEMENTS + 1)]
    return torch.tensor([0.0, *masses], dtype=torch.float64)


class Batch(Graphs):
    """B structures with V atoms and E edges in all. `neighbor_list` counts from the first atom.

    A field that it lacks raises `AttributeError`. Counts and pointers are int32, but `batch_ptr`
    is int64.

    Example:
        >>> from ase.build import molecule
        >>> from trainrig.datasets import atomic
        >>> gases = [atomic.AtomicData.from_atoms(molecule(name)) for name in ("H2O", "N2")]
        >>> atomic.Batch.from_data_list(gases).batch_idx.tolist()
        [0, 0, 0, 1, 1]
    """

    @classmethod
    def from_data_list(
        cls,
        data_list: Sequence[AtomicData],
        device: Device | None = None,
        skip_validation: bool = False,
        attr_map: None = None,
        exclude_keys: Collection[str] | None = None,
        field_levels: Mapping[str, str] | None = None,
    ) -> Self:
        """Join structures. A field that only some of them have is an error, unless excluded."""
        if attr_map is not None:
            raise ConfigError("attr_map is not supported. Give field_levels={name: level}.")
        left_out = set(exclude_keys or ()) - set(REQUIRED)
        declared = {n: level for data in data_list for n, level in data.declared_levels.items()}
        samples = [{n: v for n, v in data if n not in left_out} for data in data_list]
        packed = pack_samples(samples, declared | dict(field_levels or {}))
        if not skip_validation:
            arrays = validated(packed).arrays
            packed = packed.with_arrays({name: arrays[name] for name in packed.arrays})
        return cls.of(packed) if device is None else cls.of(packed).to(device)

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, key: Any) -> Any:
        """Return a field for a name, an `AtomicData` for a number, and otherwise a `Batch`."""
        if isinstance(key, str):
            return self.packed.arrays[key]
        return self.get_data(key) if _is_number(key) else self.index_select(key)

    def __setattr__(self, name: str, value: Any) -> None:
        packed = self.packed
        arrays = {key: values for key, values in self if key != name or value is not None}
        levels = {key: packed.levels[key] for key in arrays}
        if value is not None:
            arrays[name] = tensor = as_tensor(name, value)
            check_layout(name, tensor.shape, kind_of(tensor))
            rows = {"system": len(self), "atom": self.num_nodes, "edge": self.num_edges}
            fitting = [level for level in rows if rows[level] == len(tensor)]
            levels[name] = (
                KNOWN[name].level if name in KNOWN else levels.get(name) or [*fitting, "atom"][0]
            )
            if levels[name] not in fitting:
                raise DataError(
                    f"'{name}' has {len(tensor):,} rows, but there are {rows[levels[name]]:,} of "
                    f"its level, {levels[name]}. To change the edges, use a per-sample transform."
                )
        vars(self)["packed"] = replace(packed, arrays=arrays, levels=levels)

    __setitem__ = __setattr__

    @property
    def num_graphs(self) -> int:
        return len(self.packed)

    batch_size = num_graphs

    @property
    def num_nodes_list(self) -> list[int]:
        return self.packed.atoms.tolist()

    @property
    def num_edges_list(self) -> list[int]:
        return self.packed.edges.tolist()

    @property
    def max_num_nodes(self) -> int:
        return int(self.packed.atoms.max(initial=0))

    @property
    def num_nodes_per_graph(self) -> Tensor:
        return self._counts(self.packed.atoms)

    @property
    def num_edges_per_graph(self) -> Tensor:
        return self._counts(self.packed.edges)

    @property
    def batch_ptr(self) -> Tensor:
        """The index of each structure's first atom, and then V: (B + 1,)."""
        return torch.tensor(self.packed.ptr["atom"], device=self.device)

    @property
    def batch_idx(self) -> Tensor:
        """The structure that each atom belongs to: (V,)."""
        return self._counts(np.repeat(np.arange(len(self)), self.packed.atoms))

    @property
    def edge_ptr(self) -> Tensor:
        """The index of each atom's first edge, if edges are sorted by first atom: (V + 1,)."""
        counts = torch.zeros(self.num_nodes + 1, dtype=torch.int32, device=self.device)
        if NEIGHBORS in self:
            after = self[NEIGHBORS][:, 0] + 1
            counts.index_add_(0, after, torch.ones_like(after, dtype=torch.int32))
        return counts.cumsum(0, dtype=torch.int32)

    @property
    def keys(self) -> dict[str, set[str]]:
        """The names of the `node`, `edge` and `system` fields."""
        names = {"node": "atom", "edge": "edge", "system": "system"}
        levels = self.packed.levels
        return {key: {n for n, _ in self if levels[n] == level} for key, level in names.items()}

    def get_data(self, idx: int) -> AtomicData:
        """A copy of one structure."""
        return AtomicData.of(self.packed.take(as_positions([int(idx)], len(self))))

    def to_data_list(self) -> list[AtomicData]:
        """The structures, as views of this batch."""
        return [AtomicData.of(sample) for sample in self.packed.split([1] * len(self))]

    def index_select(self, idx: Any) -> Self:
        """A copy of the structures that a number, a slice, a sequence or a boolean mask picks."""
        if isinstance(idx, slice):
            idx = np.arange(len(self))[idx]
        given = np.atleast_1d(idx.cpu().numpy() if isinstance(idx, Tensor) else idx)
        if given.dtype == bool:
            given = np.arange(len(self))[given]
        return self.of(self.packed.take(as_positions(given, len(self))))

    def _counts(self, counts: np.ndarray) -> Tensor:
        return torch.from_numpy(counts.astype(np.int32)).to(self.device)


def pack_samples(samples: Sequence[Mapping[str, Any]], levels: Mapping[str, str]) -> Packed:
    """Join samples whose neighbours count from their own first atom."""
    if not samples:
        raise DataError("A batch needs at least one sample.")
    for name, level in levels.items():
        check_level(name, level)
    packs = [pack_sample(sample, levels) for sample in samples]
    # One row may be a system's or a lone atom's: the other samples decide.
    unsure = {name for pack in packs for name in pack.arrays if name not in KNOWN} - levels.keys()
    if unsure:
        agreed = {name: _common_level(name, packs) for name in unsure}
        packs = [replace(pack, levels={**pack.levels, **agreed}) for pack in packs]
    return join(packs)


def _common_level(name: str, packs: Sequence[Packed]) -> str:
    having = [pack for pack in packs if name in pack.arrays]
    for level in ("system", "atom", "edge"):
        if all(len(pack.arrays[name]) == pack.ptr[level][-1] for pack in having):
            return level
    raise DataError(f"'{name}' has neither a row per system, nor per atom, nor per edge.")


def _is_number(key: Any) -> bool:
    return isinstance(key, int | np.integer) or (isinstance(key, Tensor) and not key.ndim)
