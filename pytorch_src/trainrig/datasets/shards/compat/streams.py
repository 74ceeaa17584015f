"""Passes over a data set, as samples or batches, alone or under PyTorch's `DataLoader`."""

import itertools
import secrets
import sys
import typing
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from trainrig.data.plan import SEEDS, EpochCounter, EpochPlan, current_worker, require_shared_seed
from trainrig.errors import DataError, require_whole

T = TypeVar("T")


class SampleBatch(Generic[T]):
    """A batch of samples with an attribute per field: arrays stacked, anything else as a list.

    `batch["name"]` gives the same, and also serves a field that is itself called `samples`.

    Example:
        >>> from trainrig.datasets import shards
        >>> data = shards.write_samples([{"worn": True}, {"worn": False}], "two.tar")
        >>> batch = next(iter(data.ordered(batch_size=2)))
        >>> batch.worn, len(batch.samples)
        ([True, False], 2)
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


@dataclass(eq=False)
class Stream:
    """An iterable of a data set's samples or batches, which allows any number of passes.

    DataLoader workers take batches in turn from one order, so each sample comes once. With
    `world_size` ranks, each takes its share, and `batch_size` is that of one rank.
    """

    read: Callable[[np.ndarray], Iterator[Any]]
    """The samples at some positions, less those that a filter drops."""
    count: int
    is_filtered: bool
    batch_size: int | None = None
    shuffle: bool = False
    seed: int | None = None
    shuffle_block: int | None = None
    epochs: EpochCounter = field(default_factory=EpochCounter)
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        size = 1 if self.batch_size is None else self.batch_size
        require_whole(size, "batch_size", 1)
        self._plan = EpochPlan(
            self.count, size * max(1, self.world_size), self.shuffle, self.shuffle_block,
            rank=self.rank, ranks=self.world_size,
        )  # fmt: skip
        require_shared_seed(self.seed, shuffle=self.shuffle, ranks=self.world_size)
        if self.seed is not None:
            require_whole(self.seed, "seed", below=SEEDS)
        self._entropy, self._passes = secrets.randbits(32), 0
        # Subclassing would make everyone wait for torch, which only DataLoader's users need.
        if torch_data := sys.modules.get("torch.utils.data"):
            torch_data.IterableDataset.register(Stream)
            if self.seed is not None:
                self.epochs.share()

    @property
    def epoch(self) -> int:
        return self.epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.epochs.set(epoch)

    def set_epoch(self, epoch: int) -> None:
        """With a seed, choose the order of the next pass, in persistent workers too."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data.get_worker_info() if torch_data else None
        self._passes += 1
        seed = self.seed
        if seed is None:
            # A worker counts passes in its own copy, but all share a base seed that is drawn anew.
            base = worker.seed - worker.id if worker else 0
            seed = zlib.crc32(repr((self._entropy, self._passes, base)).encode())
        samples = self.read(self._plan.positions(seed, self.epoch, current_worker()))
        return samples if self.batch_size is None else self._batches(samples)

    def __len__(self) -> int:
        if self.is_filtered:
            raise TypeError("A filtered stream has no length. Its Dataset has one.")
        return len(self._plan)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, position: object) -> NoReturn:
        raise TypeError(
            "A stream cannot be indexed: use Dataset.select. For a DataLoader, import torch "
            "before calling ordered() or shuffled()."
        )

    def _batches(self, samples: Iterator[Any]) -> Iterator[Any]:
        while batch := list(itertools.islice(samples, self.batch_size)):
            yield SampleBatch(batch)
