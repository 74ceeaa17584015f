"""One pass after another over a data set, alone or under PyTorch's DataLoader."""

import itertools
import secrets
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from trainrig.data.plan import SEEDS, EpochCounter, EpochPlan, current_worker, require_shared_seed
from trainrig.datasets.shards.compat.batches import SampleBatch
from trainrig.errors import require_whole


@dataclass(eq=False)
class Stream:
    """Samples or batches, which can be iterated over any number of times.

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
