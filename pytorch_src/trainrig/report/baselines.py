"""A cheap, strong method from scikit-learn, fitted and scored on the model's own split.

Its work is bounded by counts and never by a clock, so that its score is repeatable.
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainrig.data import Batch, Field, Loader
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.plan import in_batches
from trainrig.predictor import Predictor
from trainrig.predictor.evaluation import BatchResult, combine
from trainrig.tasks import Classification, Outputs, Regression
from trainrig.tasks.head import heads_of

MOST_RECORDS, MOST_VALUES, BATCH_VALUES = 20_000, 4_000_000, 2**20
BOOSTING_WORK = 1e8
"""Trees times the values that each is grown on or applied to. About two seconds."""
TREE_OVERHEAD, VALUES_PER_PREDICTION, VALUES_PER_HISTOGRAM = 50_000, 5, 5_000
FEWEST_ROUNDS = 10
NEIGHBOUR_WORK = 2e10
"""Training records times scored records times values. About a second."""
FEWEST_RECORDS, SMALLEST_SHARE = 200, 0.05
"""With less of the training records than this, beating the rival would mean nothing."""
MOST_CATEGORIES = 255


def rival_scores(predictor: Predictor, training: Loader, scored: Loader) -> dict[str, Any] | None:
    """Return the rival's name and metrics for the first target, or None if there is no rival.

    It is gradient boosting for tables, and nearest neighbours where an input is a series.
    """
    head, inputs = next(iter(heads_of(predictor.task)), None), predictor.scaling.inputs
    if not (isinstance(head, Classification | Regression) and _is_plain(head, inputs)):
        return None
    target, is_series = head.problem.targets[0], any(field.level == "row" for field in inputs)
    width = sum(math.prod(size or 1 for size in field.shape) for field in inputs)
    available = len(training.indices)
    count = min(available, MOST_RECORDS, MOST_VALUES // width)
    if is_series:
        count = min(count, int(NEIGHBOUR_WORK / (len(scored.indices) * width)))
    if count < max(min(FEWEST_RECORDS, available), SMALLEST_SHARE * available):
        return None

    def batches(loader: Loader, indices: np.ndarray) -> Iterator[Batch]:
        plan = in_batches(indices, max(1, BATCH_VALUES // width))
        return (batch.to(predictor.device) for batch in loader.batches(plan))

    sample = np.sort(np.random.RandomState(0).permutation(training.indices)[:count])
    parts = [
        (_features(predictor, batch, one_hot=is_series), _target(predictor, target, batch))
        for batch in batches(training, sample)
    ]
    x, y = map(np.concatenate, zip(*parts, strict=True))
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    is_class = isinstance(head, Classification)
    if len(np.unique(y)) < 2:
        return None

    from threadpoolctl import threadpool_limits

    if is_series:
        name, method = _neighbours(len(y), is_class)
    else:
        name, method = (
            "gradient boosting",
            _boosting(predictor, x, y, is_class, len(scored.indices)),
        )
    if method is None:
        return None
    results = []
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if isinstance(head, Classification) and head.class_weights and not is_series:
            method.set_params(class_weight="balanced")
        method.fit(x, y)
        for batch in batches(scored, scored.indices):
            outputs = _outputs(head, method, _features(predictor, batch, one_hot=is_series))
            results.append(BatchResult((), tally=head.tally(outputs, batch)))
    metrics = combine(head, results).metrics
    others = [f"_{other.name}" for other in head.problem.targets[1:]]
    if isinstance(head, Classification) and head.operating_point.is_chosen:
        # The rival has no such threshold, so only the ranking can be compared.
        metrics = {key: value for key, value in metrics.items() if key == "roc_auc"}
    return {
        "name": name,
        "split": scored.split,
        "fitted_on": count,
        "of": available,
        "metrics": {k: v for k, v in metrics.items() if not k.endswith(tuple(others))},
    }


def _is_plain(head: Classification | Regression, inputs: list[Field]) -> bool:
    """Whether records are rows of numbers, the first target a scalar, and the metrics our own."""
    base = Classification if isinstance(head, Classification) else Regression
    return (
        bool(inputs)
        and all(field.level in ("record", "row") and None not in field.shape for field in inputs)
        and not head.problem.targets[0].shape
        and head.problem.targets[0] not in inputs
        and all(getattr(type(head), name) is getattr(base, name) for name in ("tally", "summarise"))
    )


def _features(predictor: Predictor, batch: Batch, *, one_hot: bool) -> np.ndarray:
    """Return the scaled inputs as (records, values). Without `one_hot`, gaps are NaN."""
    columns = []
    for field in predictor.scaling.inputs:
        values = predictor.scaling.scale(field.name, batch)
        categories = predictor.scaling.categories(field.name)
        if categories and one_hot:
            values = values[:, None] == torch.arange(len(categories))[:MOST_CATEGORIES].to(values)
        elif not one_hot and (valid := valid_of(field, batch)) is not None:
            values = values.float().where(valid, torch.nan)
        columns.append(values.float().reshape(len(values), -1))
    return to_numpy(torch.cat(columns, dim=1))


def _target(predictor: Predictor, target: Field, batch: Batch) -> np.ndarray:
    """Return the values or the class codes, with NaN where there is none."""
    if predictor.scaling.categories(target.name) is None:
        return Regression.measured(target, batch).astype(float)
    codes = to_numpy(predictor.scaling.scale(target.name, batch))
    return np.where(codes >= 0, codes, np.nan)


def _neighbours(records: int, is_class: bool) -> tuple[str, Any]:
    from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

    if is_class:
        return "nearest neighbour", KNeighborsClassifier(1, algorithm="brute")
    method = KNeighborsRegressor(min(5, records), weights="distance", algorithm="brute")
    return "nearest neighbours", method


def _boosting(
    predictor: Predictor, x: np.ndarray, y: np.ndarray, is_class: bool, scored: int
) -> Any:
    """Return boosting with as many rounds as the work allows, or None if those are too few."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    sizes = np.unique(y, return_counts=True)[1] if is_class else np.array([len(y)])
    per_tree = TREE_OVERHEAD + x.size + VALUES_PER_HISTOGRAM * x.shape[1]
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
