"""Gathered events as one graph: a PyG `Batch`, or a `TorchGraphBatch`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self, cast

from trainrig.data import Ragged
from trainrig.data.batch import Gathered, graph_of_each_node, joined_edges, node_offsets

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class TorchGraphBatch:
    """The N hits and E edges of some events, in plain tensors. What the data lacks is None."""

    x: "Tensor"
    """(N, features)"""
    edge_index: "Tensor | None" = None
    """(2, E), counting hits through the whole batch."""
    edge_attr: "Tensor | None" = None
    y: "Tensor | None" = None
    pos: "Tensor | None" = None
    """(N, 2): column and row."""
    cluster_type: "Tensor | None" = None
    batch: "Tensor | None" = None
    """(N,): the place in the batch of each hit's event."""
    ptr: "Tensor | None" = None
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

    def _map(self, move: Callable[["Tensor"], Any]) -> Self:
        tensors = {name: v for name, v in vars(self).items() if name != "ids" and v is not None}
        return replace(self, **{name: move(tensor) for name, tensor in tensors.items()})


def has_pyg() -> bool:
    return find_spec("torch_geometric") is not None


def torch_batch(ids: Sequence[int | str], gathered: Gathered) -> TorchGraphBatch:
    return TorchGraphBatch(ids=ids, **_tensors(ids, gathered))


def pyg_batch(ids: Sequence[int | str], gathered: Gathered) -> Any:
    """Build the batch that PyG's `Batch.from_data_list` would, without its loop."""
    import torch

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
    """PyG defines a class for each batch that it constructs, which outlasts our whole gather."""
    from torch_geometric.data import Batch

    return Batch()


def _tensors(ids: Sequence[int | str], gathered: Gathered) -> dict[str, Any]:
    import torch

    fields = cast(dict[str, Ragged], gathered)
    arrays = {name: field.values for name, field in fields.items()}
    ptr = node_offsets([f for name, f in fields.items() if not name.startswith("edge_")], ids)
    if edges := fields.get("edge_index"):
        arrays["edge_index"] = joined_edges(edges, ptr, transposed=True)
    arrays |= {"batch": graph_of_each_node(ptr), "ptr": ptr}
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
