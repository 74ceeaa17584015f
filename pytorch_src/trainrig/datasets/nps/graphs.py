"""An event as a graph: its checked fields, its thinning and scaling, and batches of graphs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Augmentation, Batch, Field, Fields, Ragged, Record
from trainrig.data.batch import Gathered, graph_of_each_node, joined_edges, node_offsets
from trainrig.errors import ConfigError, DamagedRecordError
from trainrig.scalers import Scaler
from trainrig.tasks.condensation import NTIME, TRIGGER_MEV

HITS = Field("x", "float32", (None, 2), "node", ("energy", "time"), ("MeV", "sample"))
POSITIONS = Field("pos", "float32", (None, 2), "node", ("col", "row"))
LABELS = Field("y", "int64", (None,), "node")
TYPES = Field("cluster_type", "int64", (None,), "node")
EDGES = Field("edge_index", "int64", (None, 2), "edge")
"""The engine joins records on axis 0, so edges are rows until a batch is made."""
MOST_HITS = 32_768
"""Twice what the detector can record, since a hit in two clusters is written twice."""


def fields_like(arrays: Mapping[str, np.ndarray]) -> Fields:
    """Describe the fields of graphs that have the same widths and float types as `arrays`."""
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
    """Return an event's (E, 2) edges, with the interleaving of the detector's writer undone.

    That writer stores source, target, source, ... in a (2, E) array, and a hand-made file may not.
    Edges count as interleaved if, read that way, they lead from each cluster's seed to its other
    hits.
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


class DownsampleNoise(Augmentation):
    """Keeps at most `int((signal hits + 1) * mask_scale)` random noise hits of an event."""

    def __init__(self, mask_scale: float = 1.0, noise_idx: int = -1) -> None:
        if not 0 <= mask_scale < np.inf:
            raise ValueError(f"mask_scale is {mask_scale}, but should be 0 or more.")
        self.mask_scale, self.noise_idx = mask_scale, noise_idx

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        is_kept = record["y"].ravel() != self.noise_idx
        noise, most = np.flatnonzero(~is_kept), int((is_kept.sum() + 1) * self.mask_scale)
        if len(noise) <= most:
            return {}
        is_kept[random.choice(noise, most, replace=False)] = True
        thinned = {name: record[name][is_kept] for name, f in fields.items() if f.level == "node"}
        if "edge_index" in record:
            is_whole = is_kept[record["edge_index"]].all(axis=1)
            thinned |= {n: record[n][is_whole] for n, f in fields.items() if f.level == "edge"}
            thinned["edge_index"] = (is_kept.cumsum() - 1)[thinned["edge_index"]]
        return thinned


@dataclass(eq=False)
class TorchGraphBatch:
    """A batch of events with N hits and E edges, in plain tensors. What the data lacks is None."""

    x: Tensor
    """(N, features)"""
    edge_index: Tensor | None = None
    """(2, E), counting hits through the whole batch."""
    edge_attr: Tensor | None = None
    y: Tensor | None = None
    pos: Tensor | None = None
    """(N, 2): column and row."""
    cluster_type: Tensor | None = None
    batch: Tensor | None = None
    """(N,): the place in the batch of each hit's event."""
    ptr: Tensor | None = None
    """(events + 1,): where each event's hits begin."""
    ids: Sequence[int | str] = ()

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return vars(self).get(name) is not None

    @property
    def num_graphs(self) -> int:
        return len(self.ids)

    @property
    def num_nodes(self) -> int:
        return len(self.x)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, move: Callable[[Tensor], Any]) -> Self:
        tensors = {name: v for name, v in vars(self).items() if name != "ids" and v is not None}
        return replace(self, **{name: move(tensor) for name, tensor in tensors.items()})


def has_pyg() -> bool:
    return find_spec("torch_geometric") is not None


def torch_batch(ids: Sequence[int | str], gathered: Gathered) -> TorchGraphBatch:
    return TorchGraphBatch(ids=ids, **_tensors(ids, gathered))


def pyg_batch(ids: Sequence[int | str], gathered: Gathered) -> Any:
    """Build the batch that PyG's `Batch.from_data_list` would, without its loop."""

    batch, tensors = copy.copy(_empty_pyg_batch()), _tensors(ids, gathered)
    store = batch._store
    for name, values in (tensors | {"ids": ids}).items():
        store[name] = values
    starts, unshifted = tensors["ptr"][:-1], torch.zeros(len(ids), dtype=torch.int64)
    store._num_graphs = len(ids)
    store._slice_dict = {n: torch.from_numpy(cast(Ragged, v).offsets) for n, v in gathered.items()}
    store._inc_dict = {name: starts if name == "edge_index" else unshifted for name in gathered}
    return batch


@cache
def _empty_pyg_batch() -> Any:
    """Return a batch to copy. PyG's constructor defines a class, which is slower than our read."""
    from torch_geometric.data import Batch

    return Batch()


def _tensors(ids: Sequence[int | str], gathered: Gathered) -> dict[str, Any]:

    fields = cast(dict[str, Ragged], gathered)
    arrays = {name: field.values for name, field in fields.items()}
    ptr = node_offsets([f for name, f in fields.items() if not name.startswith("edge_")], ids)
    if edges := fields.get("edge_index"):
        arrays["edge_index"] = joined_edges(edges, ptr, transposed=True)
    arrays |= {"batch": graph_of_each_node(ptr), "ptr": ptr}
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


class HitScaler(Scaler):
    """Turns each hit's energy E and time t into `E/energy`, `log1p(E)` and `2t/samples - 1`."""

    def __init__(self, energy: float = TRIGGER_MEV, samples: float = NTIME) -> None:
        super().__init__()
        if min(energy, samples) <= 0:
            raise ValueError("energy and samples should be above 0.")
        self.energy, self.samples = energy, samples

    def finish(self) -> None:
        if self.field.channel_count != 2:
            raise ConfigError(
                f"the hit trainer needs an energy and a time for each hit, but '{self.field.name}' "
                f"holds waveforms of {self.field.channel_count} samples. Set it to 'hit'.",
                "data_loader.args.feature_mode",
            )

    def forward(self, batch: Batch) -> Tensor:
        energy, time = batch[self.field.name].float().unbind(dim=1)
        # Pedestal subtraction can leave an energy below zero.
        scaled = [energy / self.energy, energy.clamp(min=0).log1p(), 2 * time / self.samples - 1]
        return torch.stack(scaled, dim=1)
