"""Reading what a record function returns, record by record or as one stacked batch."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from trainrig.data.batch import require_one_shape
from trainrig.datasets.bids.compat.lazy_tensor import Allocate, LazyTensor, read_stacked
from trainrig.datasets.bids.reference import Codes, ReturnType
from trainrig.errors import DataError

_ADVICE = "Cut windows of one size, or pass stack=False."


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied inside its dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return {name: mapped(part, change) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return _like(value, [mapped(part, change) for part in value])
    return change(value)


def resolved(value: Any) -> Any:
    return mapped(value, lambda part: part.read() if isinstance(part, LazyTensor) else part)


def stacked(
    values: Sequence[Any], labels: Sequence[str], allocate: Allocate, name: str = "result"
) -> Any:
    """The records' common structure, with arrays and numbers stacked, and the rest in lists."""
    first, kinds = values[0], list(map(_structure, values))
    if set(kinds) == {"a number", "an object"}:  # Such as a run that is None for some.
        return list(values)
    for kind, label in zip(kinds, labels, strict=True):
        if kind != kinds[0]:
            raise DataError(
                f"'{name}' is {kinds[0]} in record {labels[0]}, but {kind} in record {label}. "
                "Return the same for each record, or pass stack=False."
            )
    if isinstance(first, Mapping):
        return {key: stacked([v[key] for v in values], labels, allocate, key) for key in first}
    if isinstance(first, list | tuple):
        columns = zip(*values, strict=True)
        return _like(first, [stacked(column, labels, allocate, name) for column in columns])
    if isinstance(first, Number | np.bool_):
        return np.array(values)
    if isinstance(first, str) or not hasattr(first, "__array__"):
        return list(values)

    shapes = [tuple(value.shape) for value in values]
    if len(set(shapes)) > 1:
        if len(set(map(len, shapes))) > 1:
            raise DataError(f"'{name}' differs in its number of axes: {set(shapes)}. {_ADVICE}")
        require_one_shape(name, shapes, labels, _ADVICE)
    if isinstance(first, np.ndarray):
        return np.stack(values)
    if not isinstance(first, LazyTensor) or first.reference.return_type == ReturnType.METATENSOR:
        from torch.utils.data import default_collate

        return default_collate([resolved(value) for value in values])

    batch = read_stacked(values, allocate)
    if first.reference.dequantize == "apply":
        return batch
    _, scales, offsets = zip(*(value.dressed(batch) for value in values), strict=True)
    return Codes(batch, np.array(scales), np.array(offsets))


def _structure(value: Any) -> str:
    if isinstance(value, LazyTensor):
        return "codes" if value.reference.dequantize == "attach" else value.reference.return_type
    if isinstance(value, Mapping):
        return f"a dict of {sorted(map(str, value))}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    if isinstance(value, Number | np.bool_):
        return "a number"
    return "an array" if hasattr(value, "__array__") and not isinstance(value, str) else "an object"


def _like(model: Sequence[Any], parts: list[Any]) -> Any:
    kind: Any = type(model)
    return kind(*parts) if hasattr(model, "_fields") else kind(parts)
