"""One process's place among those that share a job, and what they tell each other."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainrig.compute.srun import meet_other_tasks, task_store
from trainrig.terminal import show_log

T = TypeVar("T")

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
PATIENCE = timedelta(hours=12)
"""Ranks may wait this long for one that builds a cache. One that dies is noticed at once."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    """How many of the ranks are on this machine."""
    is_task: bool = False
    """Whether srun started this process, and so has given it cores of its own."""

    @property
    def is_first(self) -> bool:
        """The first rank alone prints and writes."""
        return self.rank == 0

    def my_turns(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T | None) -> T:
        """Return the first rank's `value`, on every rank."""
        values: list[Any] = [value]
        if self.count > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def add_up(self, numbers: list[float]) -> list[float]:
        if self.count == 1:
            return numbers
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals)
        return totals.tolist()

    def share_buffers(self, module: torch.nn.Module) -> None:
        """Give every rank the first one's running statistics."""
        for buffer in module.buffers() if self.count > 1 else ():
            dist.broadcast(buffer, src=0)

    def wait_for_all(self) -> None:
        self.add_up([0])


def is_launched() -> bool:
    """Return whether torchrun, srun or our own launcher made this process one of a job's ranks."""
    return set(PLACE) <= os.environ.keys() or meet_other_tasks()


@contextmanager
def joined(meeting_place: str = "env://") -> Iterator[Ranks]:
    """Connect to the other ranks that the environment tells of, if there are any."""
    if not is_launched() or os.environ["WORLD_SIZE"] == "1":
        yield Ranks()
        return
    rank, count, local_rank, local_count = (int(os.environ[name]) for name in PLACE)
    store = task_store()
    ranks = Ranks(rank, count, local_rank, local_count, is_task=store is not None)
    if not ranks.is_first:
        show_log(False)
    if not dist.is_initialized():  # The jobs of a sweep share one connection.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
        dist.init_process_group(
            backend, None if store else meeting_place, PATIENCE, count, rank, store
        )
    yield ranks
    ranks.wait_for_all()
