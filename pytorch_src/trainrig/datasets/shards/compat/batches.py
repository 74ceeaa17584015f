"""Samples joined into a batch."""

import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from trainrig.errors import DataError

T = TypeVar("T")


class SampleBatch(Generic[T]):
    """One attribute per field: arrays stacked on a new first axis, anything else as a list.

    `batch["name"]` gives the same, and also serves a field that is itself called `samples`.
    """

    def __init__(self, samples: Iterable[T]) -> None:
        self.samples = list(samples)
        self._joined: dict[str, Any] = {}

    @property
    def sample_type(self) -> Any:
        if declared := typing.get_args(vars(self).get("__orig_class__")):
            return declared[0]
        return type(self.samples[0]) if self.samples else None

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[T]:
        return iter(self.samples)

    def __getitem__(self, name: str) -> Any:
        if name not in self._joined:
            self._joined[name] = _joined(name, self._values(name))
        return self._joined[name]

    def __getattr__(self, name: str) -> Any:
        try:
            if name.startswith("__") or "_joined" not in vars(self):  # It is being unpickled.
                raise KeyError(name)
            return self[name]
        except KeyError:
            raise AttributeError(f"The samples have no field '{name}'.") from None

    def __repr__(self) -> str:
        return f"SampleBatch[{getattr(self.sample_type, '__name__', '')}]({len(self)} samples)"

    def _values(self, name: str) -> list[Any]:
        if self.samples and isinstance(self.samples[0], Mapping):
            return [sample[name] for sample in self.samples]  # type: ignore[index]
        try:
            return [getattr(sample, name) for sample in self.samples]
        except AttributeError:
            raise KeyError(name) from None


def _joined(name: str, values: list[Any]) -> Any:
    if not values or not isinstance(values[0], np.ndarray):
        return values
    for place, value in enumerate(values):
        if value is None or getattr(value, "shape", ()) != values[0].shape:
            found = f"shape {value.shape}" if isinstance(value, np.ndarray) else "no array"
            raise DataError(
                f"'{name}' cannot be stacked: it has shape {values[0].shape} in the batch's first "
                f"sample, but {found} in sample {place}. Take it from `batch.samples`."
            )
    return np.stack(values)
