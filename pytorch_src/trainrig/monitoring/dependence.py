"""How far records that lie close together say the same thing.

Overlapping windows share samples, and parts from one hour share a box of screws. The mean of n
such records varies more than that of n independent ones, by a factor that surveys call the design
effect. Training measures the correlation of records at each distance. The distances within a new
batch then give its factor, however densely it was sampled.
"""

import zlib
from collections.abc import Iterator

import numpy as np

LEVELS = 17
"""Records are at level k if they first share a block at the length 4**k: seconds, or samples."""
RECORDING = 4.0 ** (LEVELS - 1)
FEWEST_PAIRS, EVIDENCE = 30, 3.0
"""A correlation counts if it rests on this many pairs, and is this many standard errors above 0."""
MARGIN = 1.5
"""Measured correlations are too low: weak ones lack evidence, and the mean takes up slow ones."""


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
