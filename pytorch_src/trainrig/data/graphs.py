"""Joining the graphs of a batch into one disjoint graph."""

from collections.abc import Sequence

import numpy as np

from trainrig.data.batch import Ragged
from trainrig.errors import DamagedRecordError


def node_offsets(fields: Sequence[Ragged], ids: Sequence[int | str]) -> np.ndarray:
    """Return the (graphs + 1,) offsets that the per-node `fields` must share."""
    offsets = fields[0].offsets
    for field in fields[1:]:
        if field.offsets.tobytes() != offsets.tobytes():
            id = ids[np.flatnonzero(field.offsets != offsets)[0] - 1]
            raise DamagedRecordError(f"The arrays of record {id} differ in their number of nodes.")
    return offsets


def graph_of_each_node(offsets: np.ndarray) -> np.ndarray:
    return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])


def edge_shifts(first_nodes: np.ndarray, edge_counts: np.ndarray) -> np.ndarray:
    """Return the (edges, 2) to add to pairs of nodes, so that each graph's start at its first."""
    # Not a column: broadcasting over rows of two is several times slower.
    return first_nodes.repeat(2 * edge_counts).reshape(-1, 2)


def joined_edges(edges: Ragged, offsets: np.ndarray, *, transposed: bool = False) -> np.ndarray:
    """Return pairs that count nodes through the whole batch: (edges, 2), or else (2, edges)."""
    counts = edges.offsets[1:] - edges.offsets[:-1]
    if transposed:
        return np.add(edges.values.T, offsets[:-1].repeat(counts), order="C")
    return edges.values + edge_shifts(offsets[:-1], counts)
