"""Clustering and trigger scores as scikit-learn defines them, for all events at once."""

from dataclasses import dataclass

import numpy as np

from trainrig.tasks.roc import area_under, roc_curve

CLUSTER_SCORES = ("adjusted_rand", "homogeneity", "completeness", "v_measure", "fowlkes_mallows")


def groups_of(events: np.ndarray, labels: np.ndarray, unassigned: int) -> np.ndarray:
    """A number for each hit's group, unique through all events. Unassigned hits stand alone."""
    codes = np.unique(labels, return_inverse=True)[1]
    keys = np.where(labels == unassigned, -1 - np.arange(len(labels)), events * len(labels) + codes)
    return np.unique(keys, return_inverse=True)[1]


@dataclass(frozen=True)
class Agreement:
    """Two groupings of the hits of `count` events, as `groups_of` numbers them."""

    events: np.ndarray
    truth: np.ndarray
    found: np.ndarray
    count: int

    def among(self, chosen: np.ndarray) -> "Agreement":
        return Agreement(self.events[chosen], self.truth[chosen], self.found[chosen], self.count)

    def pair_matrices(self) -> np.ndarray:
        """(events, 2, 2) counts of ordered pairs. Rows are truth; 1 means in the same group."""
        every, true, found, both = (self._sum(n - 1).astype(int) for n in self._sizes())
        cells = [every - true - found + both, found - both, true - both, both]
        return np.stack(cells, axis=1).reshape(-1, 2, 2)

    def cluster_scores(self) -> dict[str, np.ndarray]:
        """Each of `CLUSTER_SCORES` for each event that has hits, and its place as `event`."""
        tn, fp, fn, tp = self.pair_matrices().reshape(-1, 4).T.astype(float)
        every, true, found, both = self._sizes()
        information = self._sum(np.log(every * both / (true * found))).clip(0)
        homogeneity, completeness = (
            _ratio(information, self._sum(np.log(every / sizes)), 1) for sizes in (true, found)
        )
        scores = [
            _ratio(2 * (tp * tn - fn * fp), (tp + fn) * (fn + tn) + (tp + fp) * (fp + tn), 1),
            homogeneity,
            completeness,
            _ratio(2 * homogeneity * completeness, homogeneity + completeness),
            _ratio(tp, np.sqrt((tp + fp) * (tp + fn))),
        ]
        filled = np.unique(self.events)
        named = zip(CLUSTER_SCORES, scores, strict=True)
        return {"event": filled} | {name: values[filled] for name, values in named}

    def _sizes(self) -> list[np.ndarray]:
        """For each hit, the size of its event, its true group, its found one, and their overlap."""
        cells = self.truth * (self.found.max(initial=0) + 1) + self.found
        overlaps = np.unique(cells, return_inverse=True)[1]
        return [np.bincount(of)[of] for of in (self.events, self.truth, self.found, overlaps)]

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.events, values, self.count)


def confusion(truth: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """Return the (2, 2) confusion matrix, with the truth in its rows."""
    return np.bincount(2 * truth + flagged, minlength=4).reshape(2, 2)


def matrix_scores(matrix: np.ndarray) -> dict[str, float]:
    tn, fp, fn, tp = matrix.ravel().astype(float)
    return {
        "accuracy": float(_ratio(tp + tn, tp + tn + fp + fn)),
        "precision": float(_ratio(tp, tp + fp)),
        "recall": float(_ratio(tp, tp + fn)),
        "f1": float(_ratio(2 * tp, 2 * tp + fp + fn)),
    }


def trigger_scores(matrix: np.ndarray, truth: np.ndarray, logit: np.ndarray) -> dict:
    """The two scores of the ranking are None unless `truth` holds both classes."""
    tn, fp, fn, tp = matrix.ravel().astype(float)
    recalls = [right / (right + wrong) for right, wrong in ((tp, fn), (tn, fp)) if right + wrong]
    spread = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    scores: dict[str, float | None] = {
        **matrix_scores(matrix),
        "balanced_accuracy": float(np.mean(recalls or 0)),
        "matthews_correlation": float(_ratio(tp * tn - fp * fn, spread)),
        "roc_auc": None,
        "average_precision": None,
    }
    if len(recalls) == 2:
        false, true = curve = roc_curve(logit, truth == 1)
        precision = true[1:] / (true[1:] + false[1:])
        scores["roc_auc"] = area_under(curve)
        scores["average_precision"] = float(np.diff(true).astype(float) @ precision / true[-1])
    return scores


def _ratio(above: np.ndarray, below: np.ndarray, otherwise: float = 0) -> np.ndarray:
    return np.where(below != 0, above / np.where(below != 0, below, 1), otherwise)
