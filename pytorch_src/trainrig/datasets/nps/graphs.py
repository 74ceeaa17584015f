"""An event's arrays, checked against each other and given their declared types."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trainrig.data import Field, Fields, Record
from trainrig.errors import DamagedRecordError

HITS = Field("x", "float32", (None, 2), "node", ("energy", "time"), ("MeV", "sample"))
POSITIONS = Field("pos", "float32", (None, 2), "node", ("col", "row"))
LABELS = Field("y", "int64", (None,), "node")
TYPES = Field("cluster_type", "int64", (None,), "node")
EDGES = Field("edge_index", "int64", (None, 2), "edge")
"""The engine joins records on axis 0, so edges are rows until a batch is made."""
MOST_HITS = 32_768
"""Twice what the detector can record, since a hit in two clusters is written twice."""


def fields_like(arrays: Mapping[str, np.ndarray]) -> Fields:
    """The fields of graphs that have the widths and the float types of this one."""
    fields = []
    for field in (Field("x", level="node"), POSITIONS, Field("edge_attr", level="edge")):
        if (values := arrays.get(field.name)) is not None:
            dtype = "float64" if values.dtype == np.float64 else "float32"
            shape = field.shape or (None, *values.shape[1:])
            fields.append(replace(field, dtype=dtype, shape=shape))
    if "y" in arrays:
        fields.append(replace(LABELS, shape=(None, 1)) if arrays["y"].ndim == 2 else LABELS)
    fields += [field for field in (TYPES, EDGES) if field.name in arrays]
    return {field.name: field for field in fields}


def as_graph(arrays: Mapping[str, np.ndarray], fields: Fields, files: Mapping[str, str]) -> Record:
    """Check an event's `arrays`, with edges as (2, E). `files` names each one for messages."""
    graph: Record = {}
    for name, field in fields.items():
        shown = files.get(name, name)
        if name not in arrays:
            raise DamagedRecordError(f"it has no {shown}, unlike the first event.")
        graph[name] = _as_declared(arrays[name], field, shown)
    hits = len(graph["x"])
    if hits > MOST_HITS:
        raise DamagedRecordError(f"it has {hits:,} hits; the limit is {MOST_HITS:,}.")
    for name, values in graph.items():
        basis = "x" if fields[name].level == "node" else "edge_index"
        if basis in graph and len(values) != len(graph[basis]):
            raise DamagedRecordError(
                f"{files.get(name, name)} has {len(values)} entries, but "
                f"{files.get(basis, basis)} has {len(graph[basis])}."
            )
    if unknown := set(graph.get("cluster_type", np.empty(0)).tolist()) - {-1, 0, 1}:
        raise DamagedRecordError(f"cluster_type holds {unknown.pop()}, not just 1, 0 and -1.")
    if len(ends := graph.get("edge_index", np.empty(0)).ravel().tolist()):
        for end in (min(ends), max(ends)):
            if not 0 <= end < hits:
                raise DamagedRecordError(f"an edge leads to hit {end}, but there are {hits} hits.")
    return graph


def untangled(edges: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The writer interleaves sources and targets; a hand-made file may not. Edges are (E, 2).

    They were interleaved if, read that way, they lead from each cluster's seed to all its others.
    """
    pairs, cluster_of = edges.T.reshape(-1, 2), labels.tolist()
    sources, targets = pairs.T.tolist()
    seeds, members = set(sources), set(targets)
    clustered = [cluster for cluster in cluster_of if cluster >= 0]
    are_stars = (
        len(members) == len(targets) == len(clustered) - len(set(clustered))
        and len({cluster_of[seed] for seed in seeds}) == len(seeds)
        and seeds.isdisjoint(members)
        and [cluster_of[hit] for hit in sources] == [cluster_of[hit] for hit in targets]
    )
    return pairs if are_stars else edges


def _as_declared(values: np.ndarray, field: Field, shown: str) -> np.ndarray:
    tail: tuple = field.shape[1:]
    if values.ndim and not values.size and 0 not in tail:
        return np.empty((0, *tail), field.dtype)
    rows = values.T if field.name == EDGES.name else values
    if tail in ((), (1,)) and rows.ndim and rows.shape[1:] in ((), (1,)):
        rows = rows.reshape(-1, *tail)
    if not rows.ndim or rows.shape[1:] != tail:
        wanted = "(2, E)" if field.name == EDGES.name else str(field.shape).replace("None", "N")
        raise DamagedRecordError(f"{shown} has shape {values.shape}, not {wanted}.")
    if field.dtype == "int64" and rows.dtype.kind == "f":
        if not (np.abs(rows) < 2.0**53).all() or (rows % 1).any():
            raise DamagedRecordError(f"{shown} holds values that are not whole numbers.")
    elif field.dtype != "int64" and not np.abs(rows).max(initial=0) < 3e38:
        raise DamagedRecordError(f"{shown} holds NaN or infinity.")
    return rows.astype(field.dtype, order="C")
