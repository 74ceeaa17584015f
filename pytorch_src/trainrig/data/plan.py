"""The order of an epoch: a pure function of (seed, epoch), so that resume needs no state."""

import secrets
import sys
import threading
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from trainrig.errors import ConfigError, require_whole

Items = TypeVar("Items", np.ndarray, list[Any])


class _PerThread(threading.local):
    """Seeding a generator again is 20 times quicker than making one, which a short epoch feels."""

    def __init__(self) -> None:
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        self.random = np.random.RandomState()


_THIS_THREAD = _PerThread()


@dataclass(frozen=True)
class EpochPlan:
    """How `count` records fall into an epoch's batches. All ranks share each batch.

    Workers take batches in turn, so their number changes nothing.
    """

    count: int
    batch_size: int = 1
    shuffle: bool = False
    block: int | None = None
    drop_last: bool = False
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        require_whole(self.batch_size, "batch_size", 1)
        require_whole(1 if self.block is None else self.block, "shuffle_block", 1)
        if self.rank not in range(self.ranks or 0):
            raise ConfigError(f"{self.rank} is no rank of world_size={self.ranks}.", "rank")

    def __len__(self) -> int:
        whole, rest = divmod(self.count, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def batches(self, seed: int, epoch: int, worker: tuple[int, int] = (0, 1)) -> list[np.ndarray]:
        """Return this rank's share of each batch that `worker`, as (number, count), takes."""
        batches = in_batches(self._order(seed, epoch), self.batch_size)[worker[0] :: worker[1]]
        return [share_of(b, self.rank, self.ranks) for b in batches] if self.ranks > 1 else batches

    def positions(self, seed: int, epoch: int, worker: tuple[int, int] = (0, 1)) -> np.ndarray:
        """Return the records of `batches` as one array, without an object for each batch."""
        order = self._order(seed, epoch)
        if self.ranks == worker[1] == 1:
            return order
        batch, place = np.divmod(np.arange(len(order)), self.batch_size)
        size = np.minimum(self.batch_size, len(order) - batch * self.batch_size)
        is_mine = np.where(self.rank < size, place % self.ranks == self.rank, place == 0)
        return order[is_mine & (batch % worker[1] == worker[0])]

    def _order(self, seed: int, epoch: int) -> np.ndarray:
        order = epoch_order(
            self.count, shuffle=self.shuffle, seed=seed, epoch=epoch, block=self.block
        )
        return order[: len(self) * self.batch_size]


def require_shared_seed(seed: int | None, *, shuffle: bool, ranks: int | None) -> None:
    if shuffle and seed is None and ranks != 1:
        raise ConfigError("ranks cannot agree on a shuffled order without one.", "seed")


def current_rank() -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks, if it is in a torch process group."""
    group: Any = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return None


def current_worker() -> tuple[int, int]:
    """Return this process's number among a torch DataLoader's workers, and their count."""
    torch_data: Any = sys.modules.get("torch.utils.data")
    worker = torch_data and torch_data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def epoch_order(
    count: int, *, shuffle: bool, seed: int, epoch: int, block: int | None = None
) -> np.ndarray:
    """Return a permutation of `range(count)`. With `block`, that many neighbours stay together."""
    if not shuffle:
        return np.arange(count)
    random = _THIS_THREAD.random
    random.seed([seed, epoch])
    order = random.permutation(count)
    if block:
        place_of_block = random.permutation(count // block + 1)
        order = order[np.argsort(place_of_block[order // block], kind="stable")]
    return order


def in_batches(items: Items, size: int) -> list[Items]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def share_of(batch: np.ndarray, rank: int, ranks: int) -> np.ndarray:
    """Return a rank's part of a batch. If it has none, it repeats a record to keep step."""
    return batch[rank::ranks] if rank < len(batch) else batch[:1]


SEEDS = 2**32
"""NumPy's generators take seeds and epochs below this."""


class EpochCounter:
    """The epoch, and a fresh seed for its order where the user has given none."""

    def __init__(self, epoch: int = 0) -> None:
        self._values: Any = np.zeros(2, np.int64)
        self.set(epoch)

    def set(self, epoch: int) -> None:
        require_whole(epoch, "epoch", below=SEEDS)
        np.asarray(self._values)[:] = epoch, secrets.randbits(32)

    def get(self) -> list[int]:
        return self._values.tolist()

    @property
    def epoch(self) -> int:
        return self.get()[0]

    def share(self) -> None:
        """Let workers that outlive an epoch see the next one."""
        import torch

        self._values = torch.as_tensor(self._values).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(self._values, np.ndarray):  # A copy may get workers of its own.
            self.share()
