"""Simple, strong methods from scikit-learn, fitted and scored on the model's own split.

The best of them is the learned baseline of a report, which `run.json` keeps as `rival`. Their work
is bounded by counts and never by a clock, so that their scores are repeatable.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from trainrig.data import Batch, Field, Loader
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.plan import in_batches
from trainrig.predictor import Predictor
from trainrig.predictor.evaluation import BatchResult, combine
from trainrig.tasks import Anomaly, Classification, Outputs, Regression, Task
from trainrig.tasks.head import heads_of

MOST_RECORDS, MOST_VALUES, BATCH_VALUES = 20_000, 4_000_000, 2**20
BOOSTING_WORK = 1e8
"""The most trees times values that boosting may take, which is about two seconds."""
TREE_OVERHEAD, VALUES_PER_PREDICTION, VALUES_PER_HISTOGRAM = 50_000, 5, 5_000
FEWEST_ROUNDS = 10
NEIGHBOUR_WORK = 2e10
"""The most training records times scored records times values, which is about a second."""
FEWEST_RECORDS, SMALLEST_SHARE = 200, 0.05
"""With less of the training records than this, beating the baseline would mean nothing."""
MOST_CATEGORIES = 255
FOLDS, MOST_TRIAL_RECORDS = 5, 1000
SPECTRUM_BANDS, WIDE_BANDS = 128, 32

View = Callable[[np.ndarray], np.ndarray]
"""Turns curves of (records, rows, channels) into another array with a first axis of records."""


def _self_normalised(curves: np.ndarray) -> np.ndarray:
    centred = curves - curves.mean(axis=1, keepdims=True)
    return centred / centred.std(axis=1, keepdims=True).clip(min=1e-6)


def _log_powers(curves: np.ndarray, bands: int) -> np.ndarray:
    """Return the log of the power in equal bands of frequency, at most `bands` for a channel."""
    window = np.hanning(curves.shape[1] + 2)[1:-1, None]
    centred = curves - curves.mean(axis=1, keepdims=True)
    powers = np.square(np.abs(np.fft.rfft(centred * window, axis=1)))
    starts = np.unique(np.arange(bands) * powers.shape[1] // bands)
    return np.log(np.add.reduceat(powers, starts, axis=1) + 1e-10)


VIEWS: dict[str, View] = {
    "raw curves": np.asarray,
    "self-normalised curves": _self_normalised,
    "spectra": partial(_log_powers, bands=SPECTRUM_BANDS),
}


@dataclass(frozen=True)
class _Method:
    """An estimator of scikit-learn, and the view of the curves that it is given."""

    name: str
    estimator: Any
    view: View = np.asarray

    def features(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return what `_inputs` gave as (records, values)."""
        parts = (self.view(part) if part.ndim == 3 else part for part in inputs)
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype="float32")


def learned_baseline(
    predictor: Predictor, training: Loader, scored: Loader
) -> dict[str, Any] | None:
    """Return the name and the metrics of the best simple method, or None if there is none.

    It is gradient boosting for tables. For curves, cross-validation on the training records
    chooses among several. For `task=anomaly`, it is the distance to the nearest normal records.
    """
    task, inputs = predictor.task, predictor.scaling.inputs
    head = next(iter(heads_of(task)), task)
    if not _is_plain(head, inputs):
        return None
    width = sum(math.prod(size or 1 for size in field.shape) for field in inputs)
    available = len(training.indices)
    count = min(available, MOST_RECORDS, MOST_VALUES // width)
    if _has_curves(predictor) or isinstance(head, Anomaly):
        count = min(count, int(NEIGHBOUR_WORK / (len(scored.indices) * width)))
    if count < max(min(FEWEST_RECORDS, available), SMALLEST_SHARE * available):
        return None

    def batches(loader: Loader, indices: np.ndarray) -> Iterator[Batch]:
        plan = in_batches(indices, max(1, BATCH_VALUES // width))
        return (batch.to(predictor.device) for batch in loader.batches(plan))

    from threadpoolctl import threadpool_limits

    sample = np.sort(np.random.RandomState(0).permutation(training.indices)[:count])
    known, asked = list(batches(training, sample)), batches(scored, scored.indices)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if isinstance(head, Classification | Regression):
            copies = training.copies[sample]
            found = _supervised(predictor, head, known, copies, asked, len(scored.indices))
        else:
            found = _one_class(predictor, known, asked)
    return found and found | {"split": scored.split, "fitted_on": count, "of": available}


def _supervised(
    predictor: Predictor,
    head: Classification | Regression,
    known: Sequence[Batch],
    copies: np.ndarray,
    asked: Iterator[Batch],
    scored: int,
) -> dict[str, Any] | None:
    """Fit a method to the first target of the batches `known`, and score it on those `asked`."""
    y = np.concatenate([_target(predictor, head.problem.targets[0], batch) for batch in known])
    is_given, is_class = ~np.isnan(y), isinstance(head, Classification)
    inputs, y = [part[is_given] for part in _inputs(predictor, *known)], y[is_given]
    if len(np.unique(y)) < 2:
        return None
    if _has_curves(predictor):
        method = _best_on_curves(inputs, y, copies[is_given], is_class)
    elif (boosting := _boosting(predictor, inputs, y, is_class, scored)) is not None:
        if isinstance(head, Classification) and head.class_weights:
            boosting.set_params(class_weight="balanced")
        method = _Method("gradient boosting", boosting)
    else:
        return None
    method.estimator.fit(method.features(inputs), y)
    results = []
    for batch in asked:
        outputs = _outputs(head, method.estimator, method.features(_inputs(predictor, batch)))
        results.append(BatchResult((), tally=head.tally(outputs, batch)))
    metrics = combine(head, results).metrics
    others = tuple(f"_{other.name}" for other in head.problem.targets[1:])
    if isinstance(head, Classification) and head.operating_point.is_chosen:
        # The baseline has no such threshold, so only the ranking can be compared.
        metrics = {key: value for key, value in metrics.items() if key == "roc_auc"}
    metrics = {key: value for key, value in metrics.items() if not key.endswith(others)}
    return {"name": method.name, "metrics": metrics}


def _best_on_curves(
    inputs: Sequence[np.ndarray], y: np.ndarray, copies: np.ndarray, is_class: bool
) -> _Method:
    """Return the method that errs least in cross-validation, where copies share a fold."""
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    tried = np.random.RandomState(0).permutation(len(y))[:MOST_TRIAL_RECORDS]
    units = np.unique(copies[tried], return_inverse=True)[1]
    folds = np.random.RandomState(0).permutation(units.max() + 1)[units] % FOLDS
    trials = [(folds != fold, folds == fold) for fold in np.unique(folds)]
    trials = [(known, asked) for known, asked in trials if len(np.unique(y[tried][known])) > 1]
    fewest = min((int(known.sum()) for known, _ in trials), default=len(y))

    if is_class:
        noun, neighbours = "neighbour", KNeighborsClassifier(1, algorithm="brute")
    else:
        noun = "neighbours"
        neighbours = KNeighborsRegressor(min(5, fewest), weights="distance", algorithm="brute")
    linear = make_pipeline(
        StandardScaler(), LogisticRegression() if is_class else RidgeCV(np.logspace(-2, 4, 7))
    )
    methods = [
        *(_Method(f"nearest {noun} on {name}", neighbours, view) for name, view in VIEWS.items()),
        _Method("linear model on log band powers", linear, partial(_log_powers, bands=WIDE_BANDS)),
    ]

    def error(method: _Method) -> float:
        x, truth, total = method.features([part[tried] for part in inputs]), y[tried], 0.0
        for known, asked in trials:
            misses = method.estimator.fit(x[known], truth[known]).predict(x[asked]) - truth[asked]
            total += np.count_nonzero(misses) if is_class else np.abs(misses).sum()
        return total

    return min(methods, key=error)


def _one_class(
    predictor: Predictor, known: Sequence[Batch], asked: Iterator[Batch]
) -> dict[str, Any] | None:
    """Score by the mean distance to the nearest `known` records, in the view that does best.

    Only the scored records hold faults, so they choose the view. That favours the baseline.
    """
    from sklearn.neighbors import NearestNeighbors

    task, inputs = predictor.task, _inputs(predictor, *known)
    views = VIEWS if _has_curves(predictor) else {"the columns": np.asarray}
    results: dict[_Method, list[BatchResult]] = {}
    for name, view in views.items():
        neighbours = NearestNeighbors(n_neighbors=min(5, len(inputs[0])), algorithm="brute")
        method = _Method(f"nearest neighbours on {name}", neighbours, view)
        neighbours.fit(method.features(inputs))
        results[method] = []
    for batch in asked:
        inputs = _inputs(predictor, batch)
        for method, found in results.items():
            scores = method.estimator.kneighbors(method.features(inputs))[0].mean(axis=1)
            found.append(BatchResult((), tally=task.tally({"anomaly_score": scores}, batch)))
    metrics = {method.name: combine(task, found).metrics for method, found in results.items()}
    best = max(metrics, key=lambda name: metrics[name].get("roc_auc", 0))
    return {"name": best, "metrics": metrics[best]} if metrics[best] else None


def _is_plain(head: Task, inputs: list[Field]) -> bool:
    """Return whether inputs are rows of numbers, any target a scalar, and the metrics our own."""
    bases = [cls for cls in (Classification, Regression, Anomaly) if isinstance(head, cls)]
    return (
        bool(bases and inputs)
        and all(field.level in ("record", "row") and None not in field.shape for field in inputs)
        and not any(target.shape or target in inputs for target in head.problem.targets[:1])
        and all(
            getattr(type(head), name) is getattr(bases[0], name) for name in ("tally", "summarise")
        )
    )


def _has_curves(predictor: Predictor) -> bool:
    return any(field.level == "row" for field in predictor.scaling.inputs)


def _inputs(predictor: Predictor, *batches: Batch) -> list[np.ndarray]:
    """Return each scaled input: a curve as (records, rows, channels), others as (records, values).

    Boosting takes a category as its code and a gap as NaN. The others take categories one-hot.
    """
    for_boosting = not (_has_curves(predictor) or isinstance(predictor.task, Anomaly))

    def scaled(field: Field, batch: Batch) -> np.ndarray:
        values = predictor.scaling.scale(field.name, batch)
        categories = predictor.scaling.categories(field.name)
        if categories and not for_boosting:
            values = values[:, None] == torch.arange(len(categories))[:MOST_CATEGORIES].to(values)
        elif for_boosting and (valid := valid_of(field, batch)) is not None:
            values = values.float().where(valid, torch.nan)
        leading = values.shape[: 2 if field.level == "row" else 1]
        return to_numpy(values.float().reshape(*leading, -1))

    fields = predictor.scaling.inputs
    return [np.concatenate([scaled(field, batch) for batch in batches]) for field in fields]


def _target(predictor: Predictor, target: Field, batch: Batch) -> np.ndarray:
    """Return the values or the class codes, with NaN where there is none."""
    if predictor.scaling.categories(target.name) is None:
        return Regression.measured(target, batch).astype(float)
    codes = to_numpy(predictor.scaling.scale(target.name, batch))
    return np.where(codes >= 0, codes, np.nan)


def _boosting(
    predictor: Predictor, inputs: Sequence[np.ndarray], y: np.ndarray, is_class: bool, scored: int
) -> Any:
    """Return boosting with as many rounds as the work allows, or None if those are too few."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    sizes = np.unique(y, return_counts=True)[1] if is_class else np.array([len(y)])
    width = sum(part.shape[1] for part in inputs)
    per_tree = TREE_OVERHEAD + (len(y) + VALUES_PER_HISTOGRAM) * width
    per_round = (per_tree + VALUES_PER_PREDICTION * scored) * (len(sizes) if len(sizes) > 2 else 1)
    stops_early = len(y) > 10_000 and sizes.min() > 1
    rounds = min(int(BOOSTING_WORK / per_round), 1000 if stops_early else 100)
    if rounds < FEWEST_ROUNDS:
        return None
    is_category = [
        0 < len(predictor.scaling.categories(field.name) or ()) <= MOST_CATEGORIES
        for field in predictor.scaling.inputs
        for _ in range(math.prod(size or 1 for size in field.shape))
    ]
    return (HistGradientBoostingClassifier if is_class else HistGradientBoostingRegressor)(
        learning_rate=float(np.clip(10 / rounds, 0.1, 0.3)),
        max_iter=rounds,
        min_samples_leaf=int(np.clip(len(y) // 10, 1, 20)),
        categorical_features=np.array(is_category),
        early_stopping=bool(stops_early),
        random_state=0,
    )


def _outputs(head: Classification | Regression, method: Any, x: np.ndarray) -> Outputs:
    if isinstance(head, Regression):
        values = method.predict(x)
        shapes = zip(head.targets, head.shapes, strict=True)
        zeros = {head.key("prediction", t): np.zeros((len(x), *shape)) for t, shape in shapes}
        return zeros | {next(iter(zeros)): values}
    probabilities = np.zeros((len(x), len(head.classes)))
    probabilities[:, method.classes_.astype(int)] = method.predict_proba(x)
    return head.outputs_from(probabilities)
