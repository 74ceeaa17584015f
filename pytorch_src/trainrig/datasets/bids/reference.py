"""Asking for one image per record, and saying in what form it should come."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from trainrig.datasets.bids.entities import Value, long_name, schema
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion

Query = Mapping[str, frozenset[Value | None]]
"""The values that each entity may have. None stands for a file without that entity."""


class ReturnType(StrEnum):
    TENSOR = "tensor"
    METATENSOR = "metatensor"
    """MONAI's tensor with an affine."""
    OBJECT = "object"
    """The nibabel image."""
    BYTES = "bytes"
    """The file as it is on disk."""


class Codes(NamedTuple):
    """Values as they are stored. Stacked, `scale` and `offset` have shape (batch,)."""

    codes: Any
    scale: Any
    offset: Any

    def dequantize(self) -> Any:
        """The true values, `codes * scale + offset`."""
        if isinstance(self.scale, float):
            return self.codes * np.float64(self.scale) + self.offset
        shape = (-1, *[1] * (self.codes.ndim - 1))
        return self.codes * self.scale.reshape(shape) + self.offset.reshape(shape)


class BIDSReference:
    """Selects one image for each record, by `suffix` and any other `entities`.

    An entity takes a value, a list of values, or None for files that lack it. `scope` is `raw`,
    `derivatives`, or the name of one pipeline under `derivatives/`. Tensors have the type that
    nibabel gives (the stored one, or float64 if the file has a scale) unless `dtype` is set.
    """

    def __init__(
        self,
        suffix: str | Iterable[str] | None = None,
        *,
        name: str | None = None,
        scope: str = "raw",
        return_type: ReturnType | str = ReturnType.TENSOR,
        port: Literal["image", "stored"] | None = None,
        dequantize: Literal["apply", "attach"] = "apply",
        dtype: DTypeLike | None = None,
        **entities: Any,
    ) -> None:
        if name is None and not isinstance(suffix, str):
            raise ConfigError("a reference without a single suffix needs a name.", "name")
        self.name, self.scope = name or str(suffix), scope
        self.query = as_query(entities if suffix is None else {"suffix": suffix, **entities})
        self.return_type = ReturnType(_one_of(str(return_type).lower(), ReturnType, "return_type"))
        self.port = _one_of(port or "image", ("image", "stored"), "port")
        self.dequantize = _one_of(dequantize, ("apply", "attach"), "dequantize")
        try:
            self.dtype = None if dtype is None else np.dtype(dtype)
        except TypeError:
            raise ConfigError(f"{dtype!r} is not a NumPy type, as 'float32' is.", "dtype") from None

        self.is_lazy = self.return_type in (ReturnType.TENSOR, ReturnType.METATENSOR)
        self.is_scaled = self.port == "image" and dequantize == "apply"
        if dequantize == "attach" and self.return_type != ReturnType.TENSOR:
            raise ConfigError("'attach' goes with return_type TENSOR only.", "dequantize")
        if not self.is_lazy and (self.port == "stored" or dtype is not None):
            raise ConfigError(f"{self.return_type.name} has no port and no dtype.", "return_type")

    def __repr__(self) -> str:
        return f"<BIDSReference {self.name}: {in_words(self.query)} in {self.scope}>"


def as_query(entities: Mapping[str, Any]) -> Query:
    query = {}
    for written, given in entities.items():
        name = long_name(written)
        values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        query[name] = frozenset(None if v is None else _as_value(name, str(v)) for v in values)
    return query


def in_words(query: Query) -> str:
    return ", ".join(f"{name}={'|'.join(sorted(map(str, query[name])))}" for name in query)


def _as_value(name: str, text: str) -> Value:
    """Parse an entity's value: `sub-01` is the subject `01`, and `run-01` or `01` the run 1."""
    if name == "extension":
        return f".{text.removeprefix('.')}"
    text = text.removeprefix(f"{schema().short.get(name, name)}-")
    if name not in schema().indices:
        return text
    if not text.isdecimal():
        raise ConfigError(f"got {text!r}, but this entity is a whole number.", name)
    return int(text)


def _one_of(given: str, choices: Iterable[str], key: str) -> str:
    if given not in list(choices):
        raise ConfigError(
            f"NIfTI images have no {key} '{given}'. {suggestion(given, choices)}", key
        )
    return given
