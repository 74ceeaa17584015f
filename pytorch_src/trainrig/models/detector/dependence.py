"""How much a run of windows is worth, given that neighbours overlap and resemble each other."""

import numpy as np
import torch
from torch import Tensor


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
