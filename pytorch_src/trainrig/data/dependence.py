"""How much records are worth when neighbours resemble each other.

Overlapping windows share samples, and parts from one hour share a box of screws. The mean of n
such records varies more than that of n independent ones, by a factor that surveys call the design
effect. It is estimated in two ways:

- `effective_count` is for windows at even steps, as a detector is fitted to.
- `Neighbours` is for records at any positions. Training measures the correlation at each distance,
  and the distances within a new batch then give its factor, however densely it was sampled.
"""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

LEVELS = 17
"""Records are at level k if they first share a block at the length 4**k: seconds, or samples."""
RECORDING = 4.0 ** (LEVELS - 1)
FEWEST_PAIRS, EVIDENCE = 30, 3.0
"""A correlation counts if it rests on this many pairs, and is this many standard errors above 0."""
MARGIN = 1.5
"""Measured correlations are too low: weak ones lack evidence, and the mean takes up slow ones."""


def overlap_of(recordings: np.ndarray, starts: np.ndarray, size: int) -> float:
    """Return in how many windows of `size` a sample lies on average. They come in time order.

    >>> overlap_of(np.array(["a", "a", "a", "b"]), np.array([0, 5, 10, 0]), size=10)
    1.3333333333333333
    """
    steps = np.diff(starts)
    is_near = (recordings[1:] == recordings[:-1]) & (steps >= 0) & (steps < size)
    return float(len(starts) * size / (size + np.where(is_near, steps, size).sum()))


def effective_count(values: Tensor, overlap: float) -> Tensor:
    """Return how many independent values each series of (windows, ...) is worth.

    That is their number over the sum of their autocorrelations, up to the first that is not
    positive. It is never more than the number of windows that fit side by side.
    """
    count = len(values)
    powers = torch.fft.rfft(values - values.mean(dim=0), 2 * count, dim=0).abs().square()
    covariances = torch.fft.irfft(powers, dim=0)[:count]
    correlations = covariances / covariances[0].clamp(min=1e-300)
    is_early = (correlations <= 0).cumsum(dim=0) == 0
    duration = 2 * correlations.where(is_early, 0).sum(dim=0) - 1
    return count / duration.clamp(min=overlap)


def folds_in_time(count: int, folds: int, overlap: float) -> list[tuple[Tensor, Tensor]]:
    """Cut windows into blocks of time. Return for each block its windows, and those to fit to.

    Windows that share over half of their samples with the block are in neither.
    """
    places, gap = torch.arange(count), int(overlap / 2)
    blocks = places.tensor_split(min(folds, count))
    others = (places[(places < block[0] - gap) | (places > block[-1] + gap)] for block in blocks)
    # So few windows that none is left have to judge themselves.
    return [
        (block, rest if len(rest) else places) for block, rest in zip(blocks, others, strict=True)
    ]


def blocks_of(recordings: np.ndarray, overlap: float) -> list[np.ndarray]:
    """Return the positions in each block of windows, for a median over blocks.

    The blocks are the recordings if those are many and long enough. Otherwise they are equal
    stretches of time, as many as leaves each of them enough windows.
    """
    places = np.arange(len(recordings))
    whole = np.split(places, np.flatnonzero(recordings[1:] != recordings[:-1]) + 1)
    whole = [own for own in whole if len(own) >= 10 * overlap]
    if len(whole) >= 8 and 2 * sum(map(len, whole)) > len(places):
        return whole
    count = int(np.clip((len(places) / overlap) ** 0.5 / 2, 3, 16))
    return np.array_split(places, min(count, len(places)))


def window_positions(recordings: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Put windows on one axis, on which each recording has a block of the last level to itself."""
    names, places = np.unique(recordings, return_inverse=True)
    numbers = np.array([zlib.crc32(str(name).encode()) % 2**20 for name in names])
    return numbers[places] * RECORDING + starts


class Neighbours:
    """The pairs of records at each level of distance. `positions` are seconds or samples."""

    def __init__(self, positions: np.ndarray) -> None:
        self._order = np.argsort(positions, kind="stable")
        self._starts = list(_block_starts(positions[self._order]))
        sizes = [np.diff(starts, append=len(positions)).astype(float) for starts in self._starts]
        self.pairs = np.diff([size @ (size - 1) for size in sizes], prepend=0) / 2

    def correlations(self, scores: np.ndarray, overlap: int = 0) -> np.ndarray:
        """Return for each level the largest correlation of any of (records, kinds) `scores`.

        A level without evidence takes that of the next wider one. Windows of `overlap` samples
        count as equal at distances that are too short to have occurred.
        """
        centred = (scores - scores.mean(axis=0))[self._order]
        standard = centred / np.maximum(centred.std(axis=0), 1e-9)
        products = self._pair_sums(standard)
        errors = np.sqrt(np.maximum(self._pair_sums(np.square(standard)), 0))
        is_known = self.pairs >= FEWEST_PAIRS
        is_evident = is_known[:, None] & (products > EVIDENCE * errors)
        found = np.where(is_evident, products, 0).max(axis=1) / np.maximum(self.pairs, 1)
        found[~is_known & (4.0 ** np.arange(LEVELS) <= overlap)] = 1
        return np.maximum.accumulate(MARGIN * found[::-1])[::-1].clip(max=1)

    def design_effect(self, correlations: np.ndarray) -> float:
        """Return how many of these records say as much as one independent record."""
        return 1 + 2 * float(self.pairs[: len(correlations)] @ correlations) / len(self._order)

    def _pair_sums(self, values: np.ndarray) -> np.ndarray:
        """Return (levels, kinds): the sum of the products of the pairs at each level."""
        squares = [np.square(values).sum(axis=0)]
        for starts, pairs in zip(self._starts, self.pairs, strict=True):
            sums = np.add.reduceat(values, starts) if pairs else None
            squares.append(squares[-1] if sums is None else np.square(sums).sum(axis=0))
        return np.diff(squares, axis=0) / 2


def _block_starts(positions: np.ndarray) -> Iterator[np.ndarray]:
    """Yield for each level where each block begins among the sorted `positions`."""
    starts = np.arange(len(positions))
    for level in range(LEVELS):
        blocks = np.floor(positions[starts] / 4.0**level)
        starts = starts[np.diff(blocks, prepend=-np.inf) > 0]
        yield starts
