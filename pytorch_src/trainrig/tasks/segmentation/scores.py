"""Dice, and the intensity thresholds that a model has to beat."""

from collections.abc import Iterable, Mapping

import numpy as np

from trainrig.data.volumes import UNLABELLED

BINS = 256


def dice_by_label(predicted: np.ndarray, mask: np.ndarray) -> dict[int, float]:
    """The Dice of each label above 0 that either volume has. Empty if the scan has no mask."""
    if mask.flat[0] == UNLABELLED:
        return {}
    size = int(max(predicted.max(), mask.max())) + 1
    both = np.bincount(predicted.ravel(), None, size) + np.bincount(mask.ravel(), None, size)
    agreed = np.bincount(mask[predicted == mask], None, size)
    return {n: float(2 * agreed[n] / both[n]) for n in np.flatnonzero(both).tolist() if n}


def by_label(
    outputs: Mapping[str, np.ndarray], name: str, labels: Iterable[int]
) -> dict[int, np.ndarray]:
    """The scans' values of `<name>_<label>`, for each label that has any."""
    found = {label: outputs.get(f"{name}_{label}", np.zeros(0)) for label in labels}
    return {label: v[~np.isnan(v)] for label, v in found.items() if not np.isnan(v).all()}


def class_of_each_bin(counts: np.ndarray) -> np.ndarray:
    """Assign a class to each intensity bin. `counts` is (classes, bins), background first.

    Each other class takes the run of bins that gives it the highest Dice. Where two runs overlap,
    a bin goes to the class that has more voxels in it.
    """
    claims = np.full(counts.shape, -1)
    in_runs_of_all = _in_runs(counts.sum(axis=0))
    for place in range(1, len(counts)):
        dice = 2 * _in_runs(counts[place]) / np.maximum(in_runs_of_all + counts[place].sum(), 1)
        start, stop = np.unravel_index(dice.argmax(), dice.shape)
        claims[place, start:stop] = counts[place, start:stop]
    return claims.argmax(axis=0)


def _in_runs(counts: np.ndarray) -> np.ndarray:
    """A table that holds the sum of `counts[start:stop]` at [start, stop]."""
    below = np.concatenate([[0], np.cumsum(counts)])
    return np.triu(below[None, :] - below[:, None])
