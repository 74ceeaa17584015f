"""The few numbers of each record by which drift is judged."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.field import TEXT
from trainrig.predictor import Predictor
from trainrig.tasks import Outputs
from trainrig.tasks.head import heads_of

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
