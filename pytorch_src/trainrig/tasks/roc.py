"""How well a score ranks positives above negatives."""

import numpy as np


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """(2, points): the negatives and the positives that score at least each value, from (0, 0)."""
    distinct, places = np.unique(scores, return_inverse=True)
    counts = [
        np.bincount(places[side], None, len(distinct)) for side in (~is_positive, is_positive)
    ]
    return np.pad(np.array(counts)[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))


def roc_auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The share of (positive, negative) pairs that are in the right order. Ties count half."""
    return area_under(roc_curve(scores, is_positive))


def area_under(curve: np.ndarray) -> float:
    false, true = curve
    return float(np.diff(false) @ (true[1:] + true[:-1]) / (2 * false[-1] * true[-1]))
