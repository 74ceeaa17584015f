"""The baseline: DBSCAN on column, row and scaled time, with an energy sum for the trigger."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from trainrig.tasks.condensation import TRIGGER_MEV
from trainrig.tasks.condensation.results import Agreement, groups_of, matrix_scores

Hits = Mapping[str, np.ndarray]
"""Columns of `results.csv`, with each hit's event numbered from 0 as `event`."""

RADII = (1.05, 1.2, 1.45, 1.6, 1.9)
"""In blocks: from a cross of neighbours, to the 3 x 3 window with room for time."""
BLOCKS_PER_SAMPLE = (0.1, 0.2, 0.3, 0.45)
LEAST_HITS = (1, 3, 5)


def tune(hits: Hits, noise_idx: int) -> dict[str, float]:
    """The settings with the best pairwise F1, and the threshold that flags the most hits right."""
    events = hits["event"]
    truth, count = groups_of(events, hits["truth_ids"], noise_idx), events.max(initial=0) + 1

    def f1(settings: Mapping[str, float]) -> float:
        found = groups_of(events, _dbscan(hits, settings), -1)
        return matrix_scores(Agreement(events, truth, found, count).pair_matrices().sum(0))["f1"]

    grid = product(RADII, BLOCKS_PER_SAMPLE)
    best = max(({"eps": e, "time_scale": t, "min_samples": 1.0} for e, t in grid), key=f1)
    best = max((best | {"min_samples": least} for least in LEAST_HITS), key=f1)
    is_known = hits["cluster_type"] >= 0
    sums = _energy_sums(hits, _dbscan(hits, best))
    return best | {"threshold": _best_threshold(sums[is_known], hits["cluster_type"][is_known])}


def predict(hits: Hits, settings: Mapping[str, float], empty_idx: int) -> dict[str, np.ndarray]:
    """The logit is the sum's excess over the threshold in MeV, of which only the rank counts."""
    labels = _dbscan(hits, settings)
    excess = _energy_sums(hits, labels) - settings["threshold"]
    return {
        "object_ids": labels + 1 + empty_idx,
        "trigger_logit": excess,
        "is_triggered": excess >= 0,
    }


def _dbscan(hits: Hits, settings: Mapping[str, float]) -> np.ndarray:
    from sklearn.cluster import dbscan

    if not len(hits["event"]):
        return np.zeros(0, int)
    # On an axis of their own, events lie too far apart to mix, so one call clusters them all.
    axes = [hits["col"], hits["row"], hits["time"] * settings["time_scale"], hits["event"] * 100.0]
    # A hit between two clusters goes to the one found first, so rows get an order of their own.
    order = np.lexsort(axes)
    labels = np.empty(len(order), int)
    labels[order] = dbscan(
        np.column_stack(axes)[order],
        settings["eps"],
        min_samples=int(settings["min_samples"]),
        algorithm="kd_tree",
    )[1]
    return labels


def _energy_sums(hits: Hits, labels: np.ndarray) -> np.ndarray:
    groups = groups_of(hits["event"], labels, -1)
    return np.bincount(groups, hits["energy"])[groups]


def _best_threshold(sums: np.ndarray, truth: np.ndarray) -> float:
    levels, places = np.unique(sums, return_inverse=True)
    if len(levels) < 2 or truth.all() or not truth.any():
        return TRIGGER_MEV
    last_below = np.bincount(places, 1 - 2 * truth).cumsum()[:-1].argmax()
    return float(levels[last_below : last_below + 2].mean())
