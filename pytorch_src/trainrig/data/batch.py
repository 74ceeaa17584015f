"""Records joined into a batch: fields of one shape, ragged rows, and graphs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from trainrig.data.field import Field, Fields, Record
from trainrig.errors import DamagedRecordError, DataError

_EVEN_OUT = (
    "Rows can be evened out with data_loader.args.variable_length=resample or pad; "
    "other axes must agree."
)


class Position(int):
    """The id of a record that came without one: its place among those of one call."""


class Batch(Protocol):
    """What the engine needs of a batch. A PyG batch with `ids` meets it."""

    @property
    def ids(self) -> Sequence[int | str]: ...

    def __getitem__(self, name: str) -> Any: ...

    def __contains__(self, name: str) -> bool: ...

    def to(self, device: Any, non_blocking: bool = False) -> Self: ...


@dataclass(frozen=True)
class Ragged:
    """Unequal records, joined on axis 0: record i is `values[offsets[i]:offsets[i+1]]`."""

    values: np.ndarray
    offsets: np.ndarray


Gathered = dict[str, np.ndarray | Ragged]
"""A batch before collation. Node and edge fields are `Ragged`; the rest are (records, ...)."""


class FieldBatch:
    """Tensors by field name, with the records' `ids`. Text stays a NumPy array."""

    def __init__(self, ids: Sequence[int | str], values: Mapping[str, Any]) -> None:
        self.ids = ids
        self._values = values

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def keys(self) -> list[str]:
        return list(self._values)

    def items(self) -> list[tuple[str, Any]]:
        return list(self._values.items())

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, move: Any) -> Self:
        moved = {k: v if isinstance(v, np.ndarray) else move(v) for k, v in self._values.items()}
        return type(self)(self.ids, moved)


def collate_fields(ids: Sequence[int | str], gathered: Gathered) -> FieldBatch:
    """The default collation. A ragged field gains a `<name>_offsets` field."""
    import torch

    arrays: dict[str, np.ndarray] = {}
    for name, values in gathered.items():
        if isinstance(values, Ragged):
            arrays |= {name: values.values, f"{name}_offsets": values.offsets}
        else:
            arrays[name] = values
    return FieldBatch(
        ids, {k: v if v.dtype.kind in "UO" else torch.from_numpy(v) for k, v in arrays.items()}
    )


def stack(records: Sequence[Record], ids: Sequence[object], fields: Fields) -> Gathered:
    """Join records one by one, where there is no cache to gather them from."""
    gathered: Gathered = {}
    for name, field in fields.items():
        values = [np.asarray(record[name]) for record in records]
        if field.level in ("node", "edge"):
            offsets = np.cumsum([0, *map(len, values)])
            gathered[name] = Ragged(np.concatenate(values), offsets)
        else:
            require_one_shape(name, np.array([value.shape for value in values]), ids)
            gathered[name] = np.stack(values)
    return gathered


def require_one_shape(
    name: str, shapes: ArrayLike, ids: Sequence[object], advice: str = _EVEN_OUT
) -> None:
    """Refuse records whose `shapes`, given as (records, axes), are not all the same."""
    sizes = np.asarray(shapes)
    if (differs := (sizes != sizes[:1]).any(axis=1)).any():
        other = int(differs.argmax())
        raise DataError(
            f"'{name}' has shape {tuple(sizes[0].tolist())} in record {ids[0]}, but "
            f"{tuple(sizes[other].tolist())} in record {ids[other]}. {advice}"
        )


def to_numpy(values: Any) -> np.ndarray:
    """A tensor's values as an array on the CPU. An array is returned as it is."""
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def offsets_of(field: Field, batch: Batch) -> np.ndarray:
    """Return where each record starts in a ragged field. A PyG batch has `ptr` for its nodes."""
    key = f"{field.name}_offsets"
    return to_numpy(batch["ptr" if key not in batch and field.level == "node" else key])


def valid_of(field: Field, batch: Batch) -> Any:
    """The field's mask with axes added to broadcast against it, or None if it has none."""
    name = field.mask if field.mask and field.mask in batch else f"{field.name}_mask"
    if name not in batch:
        return None
    mask = batch[name]
    return mask.reshape(*mask.shape, *[1] * (batch[field.name].ndim - mask.ndim))


LONG_RUN = 48
"""From this many rows per record, copying slices is faster than indexing rows."""


def pointers(counts: np.ndarray) -> np.ndarray:
    """Turn (n,) counts into the (n + 1,) offsets at which each run starts and ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


class Rows:
    """Runs of rows, one run per record. Fields whose rows count the same thing can share them."""

    def __init__(self, starts: np.ndarray, counts: np.ndarray) -> None:
        self.starts, self.counts = starts, counts
        self.offsets = pointers(counts)
        self.total = int(self.offsets[-1])

    @cached_property
    def index(self) -> np.ndarray:
        return np.arange(self.total) + (self.starts - self.offsets[:-1]).repeat(self.counts)

    @cached_property
    def _slices(self) -> list[slice]:
        return list(map(slice, self.starts.tolist(), (self.starts + self.counts).tolist()))

    def of(self, values: Any) -> Any:
        """A copy of these rows of an array or a tensor."""
        if isinstance(values, np.ndarray):
            if self.total > LONG_RUN * len(self.counts):
                return np.concatenate([values[run] for run in self._slices])
            return values.take(self.index, axis=0)
        import torch

        if values.is_cpu and not values.requires_grad and values.dtype != torch.bfloat16:
            return torch.from_numpy(self.of(values.numpy()))
        return values.index_select(0, torch.from_numpy(self.index).to(values.device))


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
