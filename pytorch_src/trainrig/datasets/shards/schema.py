"""What a sample type's annotations say about its fields."""

import dataclasses
import re
import sys
import types
import typing
from functools import cache
from typing import Any

import numpy as np

_UNIONS = (typing.Union, types.UnionType)
_ARRAY_TEXT = re.compile(r"(^|\|)\s*([\w.]*(Optional|Union)\[)?([\w.]+\.)?(NDArray|ndarray)\b")


@cache
def annotations_of(sample_type: type) -> dict[str, Any]:
    """Each field's annotation, in order. One that names something unknown stays text."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(sample_type):
        owners = (c for c in sample_type.__mro__ if field.name in getattr(c, "__annotations__", ()))
        module = sys.modules.get(next(owners, sample_type).__module__)
        holder = types.SimpleNamespace(__annotations__={field.name: field.type})
        try:
            found |= typing.get_type_hints(holder, vars(module) if module else {})
        except (NameError, AttributeError, TypeError, SyntaxError):
            found[field.name] = field.type
    return found


@cache
def array_fields(sample_type: type) -> tuple[str, ...]:
    """The fields that may hold an array."""
    annotations = annotations_of(sample_type)
    return tuple(name for name, given in annotations.items() if np.ndarray in kinds_of(given))


def kinds_of(annotation: Any) -> set[Any]:
    """The classes that an annotation allows, without None: `list[str] | None` gives `list`."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return {np.ndarray if _ARRAY_TEXT.search(annotation.strip("'\"")) else Any}
    origin = typing.get_origin(annotation)
    if origin in _UNIONS:
        return set().union(*map(kinds_of, typing.get_args(annotation)))
    if origin is typing.Annotated:
        return kinds_of(typing.get_args(annotation)[0])
    if origin is typing.Literal:
        return {type(value) for value in typing.get_args(annotation)} - {types.NoneType}
    for inner in ("__value__", "__supertype__"):  # A `type` alias, or a NewType.
        if hasattr(origin or annotation, inner):
            return kinds_of(getattr(origin or annotation, inner))
    return {origin or annotation} - {None, types.NoneType}
