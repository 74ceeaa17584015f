"""The order of an epoch: a pure function of (seed, epoch), so that resume needs no state."""

import threading
from typing import Any, TypeVar

import numpy as np

Items = TypeVar("Items", np.ndarray, list[Any])


class _PerThread(threading.local):
    """Seeding a generator again is 20 times quicker than making one, which a short epoch feels."""

    def __init__(self) -> None:
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        self.random = np.random.RandomState()


_THIS_THREAD = _PerThread()


def epoch_order(
    count: int, *, shuffle: bool, seed: int, epoch: int, block: int | None = None
) -> np.ndarray:
    """A permutation of `range(count)`. With `block`, runs of that many neighbours stay together."""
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
    """A rank's part of a batch. One that a short batch leaves out gets a stand-in, to keep step."""
    return batch[rank::ranks] if rank < len(batch) else batch[:1]
