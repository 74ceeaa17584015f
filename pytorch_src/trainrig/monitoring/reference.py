"""The reference: the summary of its training records that a model keeps to judge drift by.

It holds a histogram for each quantity, and no value of a single record. Each edge is the mean of
several records, and a rare category has no name.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from trainrig.data import Loader
from trainrig.data.dependence import Neighbours, window_positions
from trainrig.data.field import dates_as_seconds, is_missing
from trainrig.data.plan import in_batches
from trainrig.data.windows import RECORDING, START
from trainrig.monitoring.quantities import OF_CURVES, SCORE, Gauge, Quantity, Values
from trainrig.predictor import Predictor
from trainrig.tasks.inspection import NORMAL_SCORES

FEWEST_RECORDS = 20
CROWD = 5
"""The fewest records behind an edge, beyond an edge, or in a category that is named."""
EDGE_SHARES = (0.01, 0.04, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, 0.99)
MOST_CATEGORIES = 30
MOST_RECORDS, MOST_SCORED, MOST_VALUES = 20_000, 2_000, 2**23
"""Limits on what is read for the summary: of training records, validation records and numbers."""
VALUES_AT_ONCE = 2**20
IN_A_ROW = 64
"""Records with an order are drawn in runs of this many, so that neighbours can be compared."""


class Aspect(NamedTuple):
    """One way in which a quantity can change, as a score for each cell whose mean then moves."""

    kind: str
    """`level`, `spread`, or the `share` of one cell."""
    scores: np.ndarray
    """NaN for a cell whose records do not count."""
    cell: int = -1


@dataclass(frozen=True)
class Histogram:
    """How a quantity was distributed in training.

    Its cells are the stretches that the `edges` cut, or else the `categories` and then all others.
    The last cell of either kind holds the records with no value.
    """

    quantity: Quantity
    counts: Sequence[int]
    edges: Sequence[float] = ()
    categories: Sequence[Any] = ()
    typical: float = 0.0
    correlations: Sequence[float] = ()
    """Between records at each level of distance, as `Neighbours` measures it."""
    design_effect: float = 1.0

    @classmethod
    def of(cls, quantity: Quantity, values: np.ndarray, finest: float = 0) -> Self | None:
        """Summarise `values`, unless they are too few. Differences below `finest` are noise."""
        given = np.sort(values[~is_missing(values)])
        if len(given) < FEWEST_RECORDS:
            return None
        if quantity.is_category:
            names, counts = np.unique(given, return_counts=True)
            common = np.sort(np.argsort(-counts, kind="stable")[:MOST_CATEGORIES])
            blank = cls(quantity, (), categories=names[common[counts[common] >= CROWD]].tolist())
        else:
            edges, digits = _edges(given.astype(float), finest)
            blank = cls(quantity, (), edges, typical=round(typical_of(given), digits))
        cells = blank.cells(blank.numbers(values))
        size = len(blank.edges) + len(blank.categories) + 2
        return replace(blank, counts=np.bincount(cells, minlength=size).tolist())

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "quantity": Quantity(*stored["quantity"])})

    def to_json(self) -> dict[str, Any]:
        names = ("counts", "edges", "categories", "typical", "correlations", "design_effect")
        filled = {name: value for name in names if (value := getattr(self, name))}
        return {"quantity": list(self.quantity), **filled}

    def numbers(self, values: np.ndarray) -> np.ndarray:
        """Return a quantity's values as numbers. Those of a category are its cell's."""
        if not self.quantity.is_category:
            return values
        known = self._categories
        codes = np.zeros(len(values))
        if len(known):
            places = known.searchsorted(values).clip(max=len(known) - 1)
            codes = np.where(known[places] == values, places, len(known))
        return np.where(is_missing(values), np.nan, codes)

    def cells(self, numbers: np.ndarray) -> np.ndarray:
        cells = numbers if self.quantity.is_category else np.searchsorted(self.edges, numbers)
        empty = len(self.edges) + len(self.categories) + 1
        return np.where(np.isfinite(numbers), cells, empty).astype(np.int8)

    @cached_property
    def normal_scores(self) -> np.ndarray:
        """For each cell, where its middle would lie in a standard normal distribution.

        So a change is measured in spreads whatever the distribution, and a wild value counts for
        no more than a rare one.
        """
        counts = np.array(self.counts[:-1])
        middles = ((counts.cumsum() - counts / 2) / counts.sum()).clip(0.005, 0.995)
        return np.array([*map(NormalDist().inv_cdf, middles), np.nan])

    @cached_property
    def spread(self) -> float:
        """The standard deviation of a normal distribution with the same outer edges."""
        return (self.edges[-1] - self.edges[0]) / float(np.ptp(self.normal_scores[:-1]))

    @cached_property
    def aspects(self) -> list[Aspect]:
        shares = [Aspect("share", scores, at) for at, scores in enumerate(np.eye(len(self.counts)))]
        if self.quantity.is_category:
            return shares
        level = Aspect("level", self.normal_scores)
        if self.quantity.is_output:
            return [level]
        spread = Aspect("spread", np.abs(self.normal_scores))
        return (
            [level, spread, shares[-1]] if self.quantity.statistic == "value" else [level, spread]
        )

    @cached_property
    def _categories(self) -> np.ndarray:
        return np.array(self.categories)


def typical_of(values: np.ndarray) -> float:
    """Return the mean of the sorted `values` without their lowest and their highest tenth."""
    cut = len(values) // 10
    return float(values[cut : len(values) - cut].mean(dtype=float))


def _edges(values: np.ndarray, finest: float) -> tuple[list[float], int]:
    """Return the edges for sorted `values`, and the decimal places that it takes to write them.

    Edges lie halfway between round numbers, so a round value is in one cell in any precision. A
    value that many records share gets a cell of its own.
    """
    firsts = (np.array(EDGE_SHARES) * len(values)).astype(int) - CROWD // 2
    crowds = values[firsts.clip(CROWD, len(values) - 2 * CROWD)[:, None] + np.arange(CROWD)]
    middles = crowds.mean(axis=1)
    width = middles[-4] - middles[3] or middles[-1] - middles[0] or abs(middles[0]) / 10 or 1e-6
    digits = -math.floor(math.log10(max(width / 1000, finest, abs(middles[6]) * 1e-13)))
    step = 10.0**-digits
    rounded, is_shared = np.round(middles / step), np.ptp(np.round(crowds / step), axis=1) == 0
    halves = np.unique(np.concatenate([rounded - 0.5, rounded[is_shared] + 0.5]))
    halves = halves if len(halves) > 1 else halves + np.arange(2)
    return [round(half * step, digits + 1) for half in halves.tolist()], digits + 1


def summarise(predictor: Predictor, loader: Loader) -> dict[str, Any]:
    """Return the reference of a finished predictor, as JSON values. `loader` is its training's."""
    gauge, training = Gauge(predictor), loader.subset("train")
    assert training is not None
    if not gauge.has_inputs:
        return {"records": len(training.indices), "histograms": []}
    width = sum(math.prod(size or 1 for size in field.shape) for field in loader.fields.values())
    most = min(MOST_RECORDS, max(MOST_SCORED, MOST_VALUES // width))
    at_once = max(1, VALUES_AT_ONCE // width)

    positions = _positions(training)
    drawn = _draw(len(training.indices), most, positions)
    plan = in_batches(training.indices[drawn], at_once)
    values = _joined(map(gauge.inputs, training.batches(plan)))
    found = [
        Histogram.of(quantity, values[quantity], _finest(quantity, values)) for quantity in values
    ]
    histograms = [histogram for histogram in found if histogram]
    if positions is not None:
        windowing = loader.source.windowing
        neighbours, overlap = Neighbours(positions[drawn]), windowing.size if windowing else 0
        histograms = [
            _with_dependence(h, values[h.quantity], neighbours, overlap) for h in histograms
        ]
    if histograms:
        # The outputs are made from the inputs, so they depend on their neighbours no more.
        most_dependent = max(histograms, key=lambda histogram: histogram.design_effect)
        shared = {key: getattr(most_dependent, key) for key in ("correlations", "design_effect")}
        outputs = _held_out_outputs(predictor, loader, gauge)
        found = [Histogram.of(quantity, column) for quantity, column in outputs.items()]
        histograms += [replace(histogram, **shared) for histogram in found if histogram]
    return {"records": len(drawn), "histograms": [histogram.to_json() for histogram in histograms]}


def without_classes(reference: dict[str, Any]) -> dict[str, Any]:
    """Leave out the shares of the predicted classes, which another threshold would move."""
    kept = [h for h in reference.get("histograms", ()) if h["quantity"][1] != "class"]
    return reference and reference | {"histograms": kept}


def _positions(loader: Loader) -> np.ndarray | None:
    """Return where each record lies among the others: in samples for windows, else in seconds."""
    source, indices = loader.source, loader.indices
    if source.windowing:
        return window_positions(*(source.columns[name][indices] for name in (RECORDING, START)))
    return times_of(loader)


def times_of(loader: Loader) -> np.ndarray | None:
    """Return each record's time in seconds since 1970, if the data has a column of dates.

    The few records without a date are taken to lie between those beside them in the table.
    """
    if (name := loader.source.record_table.date_column()) is None:
        return None
    seconds = dates_as_seconds(loader.source.columns[name])
    given = np.flatnonzero(np.isfinite(seconds))
    return np.interp(loader.indices, given, seconds[given])


def _draw(count: int, most: int, positions: np.ndarray | None) -> np.ndarray:
    """Return the places of at most `most` of `count` records, the same in every training."""
    if count <= most:
        return np.arange(count)
    random = np.random.RandomState(0)
    if positions is None:
        return np.sort(random.choice(count, most, replace=False))
    bounds = np.linspace(0, count, most // IN_A_ROW + 1).astype(int)
    firsts = random.randint(bounds[:-1], bounds[1:] - IN_A_ROW + 1)
    return np.argsort(positions, kind="stable")[(firsts[:, None] + np.arange(IN_A_ROW)).ravel()]


def _joined(parts: Iterable[Values]) -> Values:
    first, *others = parts
    return {key: np.concatenate([first[key], *(part[key] for part in others)]) for key in first}


def _finest(quantity: Quantity, values: Values) -> float:
    """A curve that was scaled to the mean 0 has a mean that is all rounding."""
    if quantity.statistic not in OF_CURVES:
        return 0
    amplitudes = values[quantity._replace(statistic="amplitude")]
    return 1e-4 * float(np.median(np.nan_to_num(amplitudes)))


def _with_dependence(
    histogram: Histogram, values: np.ndarray, neighbours: Neighbours, overlap: int
) -> Histogram:
    scores = np.nan_to_num([aspect.scores for aspect in histogram.aspects]).T
    found = neighbours.correlations(scores[histogram.cells(histogram.numbers(values))], overlap)
    correlations = np.trim_zeros(found.round(5), "b")
    effect = round(neighbours.design_effect(correlations), 2)
    return replace(histogram, correlations=correlations.tolist(), design_effect=effect)


def _held_out_outputs(predictor: Predictor, loader: Loader, gauge: Gauge) -> Values:
    """Return outputs for records that the model was not fitted to, since its own flatter it."""
    if tails := predictor.task.fitted.get(NORMAL_SCORES):
        return {SCORE: np.concatenate([tail["largest"] for tail in tails.values()])}
    if (validation := loader.subset("val")) is None:
        return {}
    drawn = validation.indices[_draw(len(validation.indices), MOST_SCORED, None)]
    batches = validation.batches(in_batches(drawn, validation.options.batch_size))
    return _joined(gauge.outputs(outputs) for _, _, outputs in predictor.decoded(batches))
