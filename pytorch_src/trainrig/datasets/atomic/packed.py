"""Several samples in one set of arrays, as a store and a batch hold them, in NumPy or torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from trainrig.data.batch import Rows, edge_shifts, pointers
from trainrig.datasets.atomic.structures import NEIGHBORS
from trainrig.errors import DataError


def as_positions(indices: Any, count: int) -> np.ndarray:
    """Turn indices that may count from the end into indices from 0, and check their range."""
    given = np.asarray(indices.tolist() if hasattr(indices, "device") else indices)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(f"Expected a sequence of whole numbers, not {indices!r:.80}.")
    given = given.astype(np.int64)
    if len(outside := given[(given < -count) | (given >= count)]):
        raise IndexError(f"Index {outside[0]} is out of range for {count:,} samples.")
    return np.where(given < 0, given + count, given)


@dataclass(frozen=True)
class Packed:
    """Samples whose arrays are concatenated on axis 0.

    Each array has a row per atom, per edge or per sample, which `levels` says. Atom numbers in
    `neighbor_list` count from the first atom of the first sample.
    """

    arrays: Mapping[str, Any]
    levels: Mapping[str, str]
    atoms: np.ndarray
    """(samples,) counts, like `edges`."""
    edges: np.ndarray

    def __len__(self) -> int:
        return len(self.atoms)

    @cached_property
    def ptr(self) -> dict[str, np.ndarray]:
        """The row at which each sample starts, then the total: (samples + 1,) for each level."""
        systems = np.arange(len(self) + 1)
        return {"atom": pointers(self.atoms), "edge": pointers(self.edges), "system": systems}

    def take(self, positions: np.ndarray) -> "Packed":
        """Return a copy of the samples at `positions`, in that order."""
        rows = rows_of(self.ptr, positions)
        arrays = {name: rows[self.levels[name]].of(v) for name, v in self.arrays.items()}
        return renumbered(arrays, self.levels, rows)

    def split(self, sizes: Sequence[int]) -> list["Packed"]:
        """Cut the samples into consecutive parts of these sizes, which share this memory."""
        if len(sizes) == 1:
            return [self]
        parts, ends = [], np.cumsum(sizes, dtype=int).tolist()
        for start, stop in zip([0, *ends], ends, strict=False):
            runs = {level: slice(ptr[start], ptr[stop]) for level, ptr in self.ptr.items()}
            arrays = {name: v[runs[self.levels[name]]] for name, v in self.arrays.items()}
            if NEIGHBORS in arrays and start:
                arrays[NEIGHBORS] = arrays[NEIGHBORS] - int(runs["atom"].start)
            parts.append(
                Packed(arrays, self.levels, self.atoms[start:stop], self.edges[start:stop])
            )
        return parts

    def samples(self) -> list[dict[str, Any]]:
        """Return each sample's fields as views, with atoms numbered from 0 within the sample."""
        arrays = dict(self.arrays)
        if NEIGHBORS in arrays and len(self) > 1:
            steps = _steps(-self.ptr["atom"][:-1], self.edges, arrays[NEIGHBORS])
            arrays[NEIGHBORS] = arrays[NEIGHBORS] + steps
        offsets = {level: ptr.tolist() for level, ptr in self.ptr.items()}
        runs = {level: list(map(slice, at[:-1], at[1:])) for level, at in offsets.items()}
        return [
            {name: values[runs[self.levels[name]][place]] for name, values in arrays.items()}
            for place in range(len(self))
        ]

    def with_arrays(self, arrays: Mapping[str, Any]) -> "Packed":
        return replace(self, arrays=arrays)

    def stray_neighbors(self) -> tuple[int, str] | None:
        """Find the first sample with an edge to another sample's atom, and describe the fault."""
        filled = np.flatnonzero(self.edges)
        if NEIGHBORS not in self.arrays or not len(filled):
            return None
        flat, starts = np.asarray(self.arrays[NEIGHBORS]).ravel(), 2 * self.ptr["edge"][filled]
        first, atoms = self.ptr["atom"][filled], self.atoms[filled]
        low = np.minimum.reduceat(flat, starts) - first
        high = np.maximum.reduceat(flat, starts) - first
        if (is_stray := (low < 0) | (high >= atoms)).any():
            at = is_stray.argmax()
            return int(filled[at]), (
                f"its neighbour list has the atoms {low[at]} to {high[at]}, but its own are "
                f"0 to {atoms[at] - 1}."
            )
        return None


def rows_of(ptr: Mapping[str, np.ndarray], positions: np.ndarray) -> dict[str, Rows]:
    """Return, for each level, the rows that belong to the samples at `positions`."""
    return {
        level: Rows(at[positions], at[positions + 1] - at[positions]) for level, at in ptr.items()
    }


def renumbered(arrays: dict[str, Any], levels: Mapping[str, str], rows: dict[str, Rows]) -> Packed:
    """Pack `arrays`, just gathered from `rows`, and shift their atom numbers to the new places."""
    atoms, edges = rows["atom"], rows["edge"]
    if NEIGHBORS in arrays:
        arrays[NEIGHBORS] += _steps(
            atoms.offsets[:-1] - atoms.starts, edges.counts, arrays[NEIGHBORS]
        )
    return Packed(arrays, levels, atoms.counts, edges.counts)


def join(packs: Sequence[Packed]) -> Packed:
    """Concatenate several packs of tensors. A field that only some have is an error.

    There are two exceptions, where absence has one meaning: a sample without edges needs no edge
    fields, and one without a cell is not periodic.
    """
    import torch

    levels = {name: pack.levels[name] for pack in packs for name in pack.arrays}
    arrays = {}
    for name, level in levels.items():
        like = next(pack.arrays[name] for pack in packs if name in pack.arrays)
        parts: list[Any] = [pack.arrays.get(name) for pack in packs]
        for place, pack in enumerate(packs):
            if parts[place] is None:
                parts[place] = like.new_zeros((implied_rows(pack, name, level), *like.shape[1:]))
            elif pack.levels[name] != level:
                raise DataError(f"'{name}' has the levels {pack.levels[name]} and {level}.")
        try:
            arrays[name] = torch.cat(parts)
        except RuntimeError as error:
            raise DataError(f"The samples' '{name}' cannot be joined: {error}") from None
    if NEIGHBORS in arrays:
        firsts = pointers(np.array([pack.atoms.sum() for pack in packs]))[:-1]
        edges = np.array([pack.edges.sum() for pack in packs])
        arrays[NEIGHBORS] = arrays[NEIGHBORS] + _steps(firsts, edges, arrays[NEIGHBORS])
    counts = (np.concatenate([getattr(pack, n) for pack in packs]) for n in ("atoms", "edges"))
    return Packed(arrays, levels, *counts)


def implied_rows(pack: Packed, name: str, level: str) -> int:
    """Return how many rows of zeros stand for a field that `pack` lacks, or raise if none can."""
    if level == "edge" and not pack.edges.any():
        return 0
    if name in ("cell", "pbc") and not {"cell", "pbc"} & pack.arrays.keys():
        return len(pack)
    raise DataError(f"Some samples have '{name}' and some do not. Give it to all, or to none.")


def _steps(per_sample: np.ndarray, edges: np.ndarray, like: Any) -> Any:
    """Return `edge_shifts` as an array or a tensor, whichever `like` is."""
    steps = edge_shifts(per_sample, edges)
    if isinstance(like, np.ndarray):
        return steps
    import torch

    return torch.from_numpy(steps).to(like.device)
