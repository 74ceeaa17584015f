"""Drawing about `wanted` records from a pool, as a mask over it.

`units` gives each record the number, from 0, of the unit that it moves with: its group, or itself.
"""

import numpy as np


def draw_at_random(units: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    return _draw_first(units, _shuffled(units, seed), wanted)


def draw_latest(units: np.ndarray, wanted: int) -> np.ndarray:
    """Draw the units with the highest numbers."""
    return _draw_first(units, np.arange(units.max(initial=-1), -1, -1), wanted)


def draw_by_class(units: np.ndarray, classes: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Draw the same share of each class, and put one that has two units on both sides.

    A unit with several classes counts as of its rarest.
    """
    if not wanted:
        return np.zeros(len(units), bool)
    rarity = np.bincount(classes).argsort(kind="stable").argsort()
    stratum = np.full(units.max() + 1, len(rarity))
    np.minimum.at(stratum, units, rarity[classes])
    order = _shuffled(units, seed)
    order = order[stratum[order].argsort(kind="stable")]
    _, firsts, counts = np.unique(stratum[order], return_index=True, return_counts=True)
    # Each unit's place within its class, from 0 to 1. The lowest places over all classes are drawn.
    number = np.arange(len(order)) - firsts.repeat(counts)
    is_last = number + 1 == counts.repeat(counts)
    is_due = (number == 0) & ~is_last
    place = np.where(is_due, 0, (number + 0.5) / counts.repeat(counts))
    candidates = order[place.argsort(kind="stable")]
    candidates = candidates[np.isin(candidates, order[~is_last])]
    if not len(candidates):
        return draw_at_random(units, wanted, seed)
    return _draw_first(units, candidates, max(wanted, np.bincount(units)[order[is_due]].sum()))


def fold_of_each(units: np.ndarray, classes: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Deal whole units out to the folds, largest first, each to where its classes are scarcest."""
    counts = np.zeros((units.max() + 1, classes.max() + 1), int)
    np.add.at(counts, (units, classes), 1)
    order = _shuffled(units, seed)
    order = order[np.argsort(-counts.sum(axis=1)[order], kind="stable")]
    filled = np.zeros((folds, counts.shape[1]), int)
    fold_of = np.empty(len(counts), int)
    for unit in order:
        fold_of[unit] = np.lexsort((filled.sum(axis=1), filled @ counts[unit]))[0]
        filled[fold_of[unit]] += counts[unit]
    return fold_of[units]


def _shuffled(units: np.ndarray, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(units.max(initial=-1) + 1)


def _draw_first(units: np.ndarray, order: np.ndarray, wanted: int) -> np.ndarray:
    """Draw the first units of `order` that come nearest to `wanted`: at least one, never all."""
    if not wanted:
        return np.zeros(len(units), bool)
    totals = np.cumsum(np.bincount(units)[order])
    count = np.abs(totals[totals < len(units)] - wanted).argmin() + 1
    return np.isin(units, order[:count])
