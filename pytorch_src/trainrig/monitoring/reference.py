"""The reference: a summary of the few numbers of each training record by which drift is judged.

It holds a histogram for each quantity, and no value of a single record. Each edge is the mean of
several records, and a rare category has no name.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from trainrig.data import Batch, Field, Loader
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.dependence import Neighbours, window_positions
from trainrig.data.field import TEXT, dates_as_seconds, is_missing
from trainrig.data.plan import in_batches
from trainrig.data.windows import RECORDING, START
from trainrig.predictor import Predictor
from trainrig.tasks import Outputs
from trainrig.tasks.head import heads_of
from trainrig.tasks.inspection import NORMAL_SCORES

OF_CURVES = ("mean", "amplitude", "peak", "minimum", "step")
"""What is measured of each channel, the plainest first. The amplitude is a standard deviation, and
the step the mean distance between neighbouring samples."""
OF_MODEL = ("score", "prediction", "class")
MOST_CHANNELS = 64
"""A field with more is a picture or a spectrum, whose single entries mean little to anyone."""


class Quantity(NamedTuple):
    """One value that every record has, such as the `peak` of the channel `torque`."""

    name: str
    statistic: str
    """`value`, `category`, `length`, or one of `OF_CURVES` or `OF_MODEL`."""
    unit: str = ""

    @property
    def is_category(self) -> bool:
        return self.statistic in ("category", "class")

    @property
    def is_output(self) -> bool:
        return self.statistic in OF_MODEL


Values = dict[Quantity, np.ndarray]
"""An array of (records,) for each quantity. NaN is an empty cell."""
SCORE = Quantity("anomaly_score", "score")


class Gauge:
    """Measures the quantities of a predictor's records: of their columns, curves and outputs."""

    def __init__(self, predictor: Predictor) -> None:
        recipe, categories = predictor.recipe, predictor.scaling.categories
        fields = [recipe.fields[name] for name in recipe.inputs]
        if any(field.level not in ("record", "row") for field in fields):
            fields = []
        else:  # A curve that is predicted is also measured, and its sensor can drift like any.
            fields += [f for name in recipe.targets if (f := recipe.fields[name]).level == "row"]
        self._columns = [
            (field, Quantity(field.name, "category" if has_categories else "value", field.unit))
            for field in fields
            if not field.shape and not field.is_date  # Every new date lies after the old ones.
            for has_categories in [field.dtype == "bool" or categories(field.name) is not None]
        ]
        arrays = [
            field
            for field in fields
            if field.shape
            and field.dtype != TEXT
            and len(field.shape) <= 1 + (field.level == "row")
            if field.channel_count <= MOST_CHANNELS
        ]
        self._vectors = [field for field in arrays if field.level == "record"]
        curves = [field for field in arrays if field.level == "row"]
        self._curves = [
            (
                field,
                _curve_quantities(field, recipe.fields.get(field.extent or ""), len(curves) > 1),
            )
            for field in curves
        ]
        self._outputs = [SCORE, *_predictions(predictor)]

    @property
    def has_inputs(self) -> bool:
        return bool(self._columns or self._vectors or self._curves)

    def inputs(self, batch: Batch) -> Values:
        """Return the quantities of the fields that the batch has."""
        found = {quantity: _cells(field, batch) for field, quantity in self._columns}
        for field in self._vectors:
            for place, entries in enumerate(_cells(field, batch).T):
                found[Quantity(field.channel_names[place], "value", field.unit_of(place))] = entries
        for field, quantities in self._curves:
            if field.name in batch:
                # A curve with neither an extent nor a mask has no length of its own.
                found |= zip(quantities, _curve_statistics(field, batch), strict=False)
        return found

    def outputs(self, outputs: Outputs) -> Values:
        """Return the score, and each prediction that is one number or one class."""
        return {
            quantity: values
            for quantity in self._outputs
            if (values := outputs.get(quantity.name)) is not None and values.ndim == 1
            if quantity.is_category or values.dtype.kind in "fiu"
        }


def _predictions(predictor: Predictor) -> Iterator[Quantity]:
    recipe, heads = predictor.recipe, heads_of(predictor.task)
    for name in recipe.targets:
        target = recipe.fields[name]
        statistic = "prediction" if predictor.scaling.categories(name) is None else "class"
        key = heads[0].key("prediction", target) if heads else "prediction"
        yield Quantity(key, statistic, target.unit)


def _cells(field: Field, batch: Batch) -> np.ndarray:
    values, valid = to_numpy(batch[field.name]), valid_of(field, batch)
    if valid is None or field.dtype == TEXT:
        return values
    return np.where(to_numpy(valid), values, np.nan)


def _curve_quantities(field: Field, extent: Field | None, is_one_of_many: bool) -> list[Quantity]:
    prefix = f"{field.name}." if is_one_of_many else ""
    names = [prefix + name for name in field.channels] or field.channel_names
    of_channels = [
        Quantity(name, statistic, field.unit_of(place))
        for statistic in OF_CURVES
        for place, name in enumerate(names)
    ]
    return [
        *of_channels,
        Quantity(f"{prefix}length", "length", extent.unit_of(1) if extent else ""),
    ]


def _curve_statistics(field: Field, batch: Batch) -> Sequence[np.ndarray]:
    """Return `OF_CURVES` for each channel and then any length, each as (records,)."""
    given, mask = to_numpy(batch[field.name]), valid_of(field, batch)
    # With the samples on the last axis, a record's sums are the same in a batch of any size.
    curves = np.ascontiguousarray(np.atleast_3d(given).transpose(0, 2, 1), float)
    valid: Any = True
    pairs: Any = True
    rows, steps = np.array(curves.shape[2]), np.array(curves.shape[2] - 1)
    lengths = []
    if mask is not None:
        valid = np.atleast_3d(to_numpy(mask)).transpose(0, 2, 1)
        pairs = valid[..., 1:] & valid[..., :-1]
        rows, steps = valid.sum(axis=2), pairs.sum(axis=2)
        lengths = [rows.max(axis=1)]
    if field.extent and field.extent in batch:
        samples, first, last = to_numpy(batch[field.extent]).T
        steps, lengths = np.minimum(steps, samples[:, None] - 1), [last - first]
    with np.errstate(all="ignore"):
        mean = curves.sum(axis=2, where=valid) / rows
        amplitude = np.sqrt(np.square(curves - mean[..., None]).sum(axis=2, where=valid) / rows)
        peak = curves.max(axis=2, where=valid, initial=-np.inf)
        minimum = curves.min(axis=2, where=valid, initial=np.inf)
        step = np.abs(curves[..., 1:] - curves[..., :-1]).sum(axis=2, where=pairs) / steps
    return [*np.concatenate([mean, amplitude, peak, minimum, step], axis=1).T, *lengths]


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
