"""The results of each hit, their scores, and the files that upstream makes of them."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.formatting import inert
from trainrig.io.files import atomic_file, write_json, write_text
from trainrig.tasks import Outputs
from trainrig.tasks.base import one_each
from trainrig.tasks.threshold import area_under, roc_curve

Hits = dict[str, np.ndarray]
"""Columns with a value for each hit. `event` holds its event's place, from 0."""

CLUSTER_SCORES = ("adjusted_rand", "homogeneity", "completeness", "v_measure", "fowlkes_mallows")


@dataclass(frozen=True)
class Marks:
    """The ids of hits that are in no object: in the truth, and in the prediction."""

    noise: int
    empty: int

    def sides(self, hits: Mapping[str, np.ndarray]) -> dict[str, "Side"]:
        """The truth, if `hits` have it, and the prediction."""
        sides = {"pred": Side(hits["object_ids"], self.empty, hits["is_triggered"].astype(int))}
        if "truth_ids" in hits:
            return {"true": Side(hits["truth_ids"], self.noise, hits["cluster_type"])} | sides
        return sides


@dataclass(frozen=True)
class Side:
    """Each hit's object and trigger flag, by the truth or by the prediction."""

    ids: np.ndarray
    unassigned: int
    flags: np.ndarray

    def objects(self, events: np.ndarray, chosen: np.ndarray | bool = True) -> np.ndarray:
        """Return the event and size of each object among the `chosen` hits, as (2, objects)."""
        members = (self.ids != self.unassigned) & chosen
        groups = groups_of(events[members], self.ids[members], self.unassigned)
        _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
        return np.stack([events[members][first], sizes])


def by_event(hits: Hits, ptr: np.ndarray) -> Outputs:
    """Each column as an array of arrays, cut where `ptr` says that an event begins."""
    cuts = [slice(*ends) for ends in pairwise(ptr.tolist())]
    return {name: one_each(map(values.__getitem__, cuts)) for name, values in hits.items()}


def by_hit(outputs: Outputs, names: Iterable[str] | None = None) -> Hits:
    """The inverse of `by_event`."""
    ragged = list(names or (name for name, values in outputs.items() if values.dtype == object))
    sizes = list(map(len, outputs[ragged[0]]))
    hits = {name: np.concatenate(outputs[name].tolist()) for name in ragged}
    return {"event": np.arange(len(sizes)).repeat(sizes)} | hits


def counts(hits: Hits, events: np.ndarray, ptr: np.ndarray, marks: Marks) -> Outputs:
    """The columns of `predictions.csv`: each event's hits, objects and triggered objects."""
    columns = {"num_hits": np.diff(ptr)}
    for name, side in reversed(marks.sides(hits).items()):
        for kind, chosen in {"objects": True, "triggered": side.flags == 1}.items():
            found = np.bincount(side.objects(events, chosen)[0], minlength=len(ptr) - 1)
            columns[f"{'true' if name == 'true' else 'num'}_{kind}"] = found
    return columns


def agreement(hits: Hits, count: int, marks: Marks) -> "Agreement":
    events = hits["event"]
    truth = groups_of(events, hits["truth_ids"], marks.noise)
    found = groups_of(events, hits["object_ids"], marks.empty)
    return Agreement(events, truth, found, count)


def known_triggers(hits: Hits) -> list[np.ndarray]:
    """The true flag, the predicted one and the logit of the hits whose flag is known."""
    is_known = hits["cluster_type"] >= 0
    return [hits[name][is_known] for name in ("cluster_type", "is_triggered", "trigger_logit")]


def metrics(ids: Sequence[Any], outputs: Outputs, marks: Marks) -> dict[str, Any]:
    """Return upstream's keys of `metrics.json`. Without truth there are only the two counts."""
    hits = by_hit(outputs)
    sizes = {"num_events": len(ids), "num_hits": len(hits["event"])}
    if "truth_ids" not in hits:
        return sizes
    whole = agreement(hits, len(ids), marks)
    triggered = whole.among(hits["cluster_type"] == 1)
    pairs, of_all = whole.pair_matrices().sum(axis=0), whole.cluster_scores()
    of_triggered = triggered.cluster_scores()
    truth, flagged, logit = known_triggers(hits)
    matrix = confusion(truth, flagged)
    return sizes | {
        "aggr_cm": pairs.tolist(),
        "hit_metrics": matrix_scores(pairs),
        "clus_metrics": {
            name: {"mean": of_all[name].mean(), "std": of_all[name].std()}
            for name in (CLUSTER_SCORES if len(of_all["event"]) else ())
        },
        "trig_cm": matrix.tolist(),
        "trig_metrics": trigger_scores(matrix, truth, logit),
        "trig_aggr_cm": triggered.pair_matrices().sum(axis=0).tolist(),
        "trig_clus_metrics": [
            {"event_id": ids[event]} | {n: of_triggered[n][place] for n in CLUSTER_SCORES}
            for place, event in enumerate(of_triggered["event"])
        ],
    }


def statistics(hits: Hits, marks: Marks) -> dict[str, dict[str, dict[int, int]]]:
    """The content of `stats_summary.json`. An event counts for a kind if it has such hits."""
    events, summary = hits["event"], {}
    for name, side in marks.sides(hits).items():
        kinds = {"trig": side.flags == 1, "non_trig": side.flags == 0, "all": events >= 0}
        for kind, chosen in kinds.items():
            (homes, sizes), shown = side.objects(events, chosen), np.unique(events[chosen])
            strays, count = events[chosen & (side.ids == side.unassigned)], events.max(initial=0)
            summary[f"{name}_{kind}"] = {
                "nobjs": _tallied(np.bincount(homes, minlength=count + 1)[shown]),
                "nbkgs": _tallied(np.bincount(strays, minlength=count + 1)[shown]),
                "obj_sizes": _tallied(sizes),
            }
    return summary


def write_results(folder: Path, ids: Sequence[Any], outputs: Outputs, marks: Marks) -> None:
    """Write `results.csv`, `results.json` and `stats_summary.json`."""
    import pandas as pd

    hits = by_hit(outputs)
    write_json(folder / "stats_summary.json", statistics(hits, marks))
    events = hits.pop("event")
    table = {"event_id": np.array(ids)[events]}
    for name, values in hits.items():
        table |= (
            {f"x_c_{n}": v for n, v in enumerate(values.T)} if name == "x_c" else {name: values}
        )
    write_text(folder / "results.json", json.dumps({n: v.tolist() for n, v in table.items()}))
    table["event_id"] = np.array([inert(str(id)) for id in ids])[events]
    with atomic_file(folder / "results.csv") as file:
        # Unasked, csv leaves a carriage return bare before Python 3.13.
        has_return = any("\r" in str(id) for id in ids)
        quoting: Any = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
        pd.DataFrame(table).to_csv(file, index=False, lineterminator="\n", quoting=quoting)


def _tallied(values: np.ndarray) -> dict[int, int]:
    distinct, numbers = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), numbers.tolist(), strict=True))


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
