"""One process's place among those that share a job, and what they tell each other."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainrig.terminal import show_log

T = TypeVar("T")

PATIENCE = timedelta(hours=12)
"""Ranks may wait this long for one that builds a cache. One that dies is noticed at once."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    """How many of the ranks are on this machine."""

    @property
    def is_first(self) -> bool:
        """The first rank alone prints and writes."""
        return self.rank == 0

    def my_turns(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T | None) -> T:
        """The first rank's `value`, on every rank."""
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
    """Whether torchrun, or our own launcher, started this process as one of a job's ranks."""
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= os.environ.keys()


@contextmanager
def joined(meeting_place: str = "env://") -> Iterator[Ranks]:
    """Connect to the other ranks that the environment tells of, if there are any."""
    if not is_launched() or os.environ["WORLD_SIZE"] == "1":
        yield Ranks()
        return
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    ranks = Ranks(*(int(os.environ[name]) for name in names))
    if not ranks.is_first:
        show_log(False)
    if not dist.is_initialized():  # The jobs of a sweep under torchrun share one connection.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.device_count() else "gloo"
        dist.init_process_group(backend, meeting_place, PATIENCE, ranks.count, ranks.rank)
    yield ranks
    ranks.wait_for_all()
