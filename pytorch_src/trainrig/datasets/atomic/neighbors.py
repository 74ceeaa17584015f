"""The transforms that turn a structure into the graph that a potential sees."""

from collections.abc import Sequence

import numpy as np
import vesin
from pydantic import PositiveFloat

from trainrig.data import Field, Fields, Record, Transform
from trainrig.data.field import ELEMENTS
from trainrig.datasets.atomic.structures import NEIGHBORS, volume_of
from trainrig.errors import DamagedRecordError

MOST_NEIGHBORS = 5000
"""Per atom. Diamond has 92 within 5 Å, and 1,270 within 12 Å."""
CLOSEST = 0.01
FARTHEST = 1e6
"""In Å, like `CLOSEST`."""


class Neighbors(Transform):
    """Writes every ordered pair of atoms within `cutoff` Å, over all periodic images.

    `edges` is (E, 2), and `edge_vectors` (E, 3) points from an edge's first atom to its second.
    With `stored`, the pairs come from the data's `neighbor_list`, less those beyond the cutoff.
    """

    writes = ("edges", "edge_vectors", "cutoff")

    def __init__(self, cutoff: PositiveFloat = 5.0, stored: bool = False) -> None:
        self.cutoff, self.stored = cutoff, stored
        pairs = (NEIGHBORS, "shifts") if stored else ("cell", "pbc")
        self.reads = ("atomic_numbers", "positions", *pairs)

    def describe(self, fields: Fields) -> Sequence[Field]:
        return [
            Field("edges", "int32", (None, 2), "edge"),
            Field("edge_vectors", "float32", (None, 3), "edge", units=("Å",)),
            Field("cutoff", "float32", units=("Å",)),
        ]

    def __call__(self, record: Record, fields: Fields) -> Record:
        numbers, positions = record["atomic_numbers"], np.asarray(record["positions"], float)
        if not len(numbers) or len(numbers) != len(positions):
            raise DamagedRecordError(f"it has {len(numbers)} atoms and {len(positions)} positions.")
        if len(unknown := numbers[(numbers < 1) | (numbers > ELEMENTS)]):
            raise DamagedRecordError(f"there is no element with the atomic number {unknown[0]}.")
        for name in ("positions", "shifts" if self.stored else "cell"):
            if not (np.abs(record[name]) < FARTHEST).all():
                raise DamagedRecordError(f"'{name}' is NaN, infinite or beyond {FARTHEST:g} Å.")
        if self.stored:
            edges, shifts = record[NEIGHBORS], record["shifts"]
            if len(shifts) != len(edges) or ((edges < 0) | (edges >= len(numbers))).any():
                raise DamagedRecordError("its neighbour list does not fit its atoms and shifts.")
        else:
            edges, steps = find_neighbors(positions, record["cell"], record["pbc"], self.cutoff)
            shifts = steps @ record["cell"]
        # In float64, since coordinates may be far larger than the distances between them.
        vectors = positions[edges[:, 1]] - positions[edges[:, 0]] + shifts
        lengths = np.linalg.norm(vectors, axis=1)
        if len(overlapping := edges[lengths < CLOSEST]):
            first, second = overlapping[0]
            raise DamagedRecordError(f"its atoms {first} and {second} lie on top of each other.")
        near = lengths < self.cutoff
        return {"edges": edges[near], "edge_vectors": vectors[near], "cutoff": self.cutoff}


class Volume(Transform):
    """Writes the cell's `volume` in Å³, which is 0 for a structure that is not periodic."""

    reads, writes = ("cell", "pbc"), ("volume",)

    def describe(self, fields: Fields) -> Sequence[Field]:
        return [Field("volume", "float64", units=("Å³",))]

    def __call__(self, record: Record, fields: Fields) -> Record:
        return {"volume": volume_of(record)}


def find_neighbors(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted (E, 2) pairs within `cutoff`, both ways, and their (E, 3) cell shifts."""
    pbc = np.asarray(pbc, bool)
    box = np.where(pbc[:, None], cell, 0.0)
    if pbc.any():
        _require_room(box[pbc], len(positions), cutoff)
    if len(positions) > MOST_NEIGHBORS:
        _require_spread(positions, cutoff)
    finder = vesin.NeighborList(cutoff=cutoff, full_list=True, n_threads=1)
    try:
        pairs, steps = finder.compute(positions, box, pbc, "PS")
    except RuntimeError as error:
        raise DamagedRecordError(f"its neighbours cannot be found: {error}.") from error
    order = np.lexsort((*steps.T, pairs[:, 1], pairs[:, 0]))
    return pairs[order].astype(np.int64), steps[order]


def _require_room(vectors: np.ndarray, atoms: int, cutoff: float) -> None:
    """Refuse a cell whose images would not fit in memory, before looking for them."""
    gram = vectors @ vectors.T
    if np.linalg.matrix_rank(gram) < len(vectors):
        raise DamagedRecordError("it is periodic, but its cell is missing or flat.")
    heights = np.diag(np.linalg.inv(gram)) ** -0.5
    images = np.prod(np.maximum(2 * cutoff / heights, 1))
    in_reach = atoms * 4 / 3 * np.pi * cutoff**3 / np.sqrt(np.linalg.det(gram))
    expected = max(in_reach if len(vectors) == 3 else 0, images / 20)
    if expected > MOST_NEIGHBORS:
        raise DamagedRecordError(
            f"its cell is so small that an atom has some {expected:,.0f} neighbours within "
            f"{cutoff:g} Å, and the limit is {MOST_NEIGHBORS:,}. Are its lengths in Å?"
        )


def _require_spread(positions: np.ndarray, cutoff: float) -> None:
    """Refuse a clump of atoms. They are counted in cubes of the volume that the cutoff reaches."""
    cubes = np.floor(positions / (cutoff * (4 / 3 * np.pi) ** (1 / 3)))
    counts = np.unique(cubes, axis=0, return_counts=True)[1]
    if (expected := counts @ counts / len(positions)) > MOST_NEIGHBORS:
        raise DamagedRecordError(
            f"its atoms lie so close that each has some {expected:,.0f} neighbours within "
            f"{cutoff:g} Å, and the limit is {MOST_NEIGHBORS:,}. Are its lengths in Å?"
        )
