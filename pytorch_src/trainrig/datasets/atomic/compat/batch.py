"""`Batch`: structures joined into one disjoint graph."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainrig.datasets.atomic.compat.data import (
    AtomicData,
    Device,
    Graphs,
    as_tensor,
    kind_of,
    pack_sample,
    validated,
)
from trainrig.datasets.atomic.packed import Packed, as_positions, join
from trainrig.datasets.atomic.structures import (
    KNOWN,
    NEIGHBORS,
    REQUIRED,
    check_layout,
    check_level,
)
from trainrig.errors import ConfigError, DataError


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
