"""The order of an epoch: a pure function of (seed, epoch), so that resume needs no state."""

import numpy as np


def epoch_order(
    count: int, *, shuffle: bool, seed: int, epoch: int, block: int | None = None
) -> np.ndarray:
    """A permutation of `range(count)`. With `block`, runs of that many neighbours stay together."""
    if not shuffle:
        return np.arange(count)
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    random = np.random.RandomState([seed, epoch])
    order = random.permutation(count)
    if block:
        place_of_block = random.permutation(count // block + 1)
        order = order[np.argsort(place_of_block[order // block], kind="stable")]
    return order


def in_batches(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
