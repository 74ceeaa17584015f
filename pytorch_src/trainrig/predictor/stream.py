"""Predicting for the windows of a recording that is handed over whole, or piece by piece."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from trainrig.data import Field, Fields, Loader
from trainrig.data.field import TEXT
from trainrig.data.loader import for_inference
from trainrig.data.recipe import Recipe
from trainrig.data.selection import Selection
from trainrig.data.splits import Split
from trainrig.data.windows import PLACES, RECORDING
from trainrig.datasets.series.curves import SIGNAL
from trainrig.datasets.series.requests import STATE, State, as_mapping, records_in, windows_in
from trainrig.errors import DamagedRecordError, DataError
from trainrig.predictor.cells import as_cell
from trainrig.tasks.base import Outputs
from trainrig.terminal import log

Predict = Callable[[Any], tuple[Outputs, list[str], list[str]]]
"""From stretches to their predictions, the warnings about them, and the state that each leaves."""


def stretch_loaders(
    records: Any, recipe: Recipe, args: Mapping[str, Any], batch_size: int
) -> Iterator[tuple[Loader | None, str]]:
    """Yield a loader over the windows that end in each stretch, if any do, and its state."""
    names = sorted(recipe.needs(recipe.inputs) - {SIGNAL, *PLACES})
    columns = {name: partial(_as_input, field=recipe.raw[name], args=args) for name in names}
    for place, record in enumerate(records_in(records, recipe.raw, args)):
        try:
            source, state = windows_in(record, place, recipe.raw[SIGNAL], columns, args)
            loader, every = None, np.ones(len(source), bool)
            if len(source):
                split = Split(Selection(every, every), {"all": np.arange(len(source))})
                loader = for_inference(Loader(source, batch_size=batch_size), split, recipe, (), ())
        except DataError as error:
            raise type(error)(f"Record {place}: {error}") from error
        yield loader, state


def _as_input(value: Any, field: Field, args: Mapping[str, Any]) -> str | float:
    cell = as_cell(value, field, args)
    try:
        return str(cell) if field.dtype == TEXT else float(cell)
    except (TypeError, ValueError, OverflowError):
        raise DamagedRecordError(f"'{field.name}' does not hold {field.dtype} values.") from None


class Stream:
    """One recording that a model is fed piece by piece. Make one with `Predictor.stream`.

    The answers are those for the whole recording, wherever it is cut.
    """

    state: str | None
    """All that it keeps of the earlier pieces. Store it to go on later, or in another process."""

    def __init__(self, predict: Predict, raw: Fields, name: str, state: str | None) -> None:
        self._predict, self._raw, self._name, self.state = predict, raw, name, state
        self._no_windows: Outputs = {}

    def predict(self, piece: Any) -> Outputs:
        """Predict for the windows that end within the recording's next samples.

        Args:
            piece: One or more samples: an array of (samples, channels), a DataFrame, or a mapping
                with a list for each channel and for the time.

        Returns:
            An array for each column of `predictions.csv`. They are empty if no window has ended.
        """
        record = as_mapping(piece) | {RECORDING: self._name, STATE: self.state}
        outputs, warnings, (self.state,) = self._predict([record])
        for warning in warnings:
            log.warning(warning)
        if not outputs and not self._no_windows:
            self._no_windows = self._empty_outputs(record)
        return outputs or self._no_windows

    def _empty_outputs(self, record: Mapping[str, Any]) -> Outputs:
        """Only a prediction shows which outputs a model has, so one is made for some noise."""
        signal = self._raw[SIGNAL]
        windowing = signal.windowing
        assert windowing
        shape = max(windowing.size, windowing.baseline), signal.channel_count
        columns = {n: np.ravel(record[n])[0] for n in self._raw if n in record and n != SIGNAL}
        outputs = self._predict([columns | {SIGNAL: np.random.RandomState(0).randn(*shape)}])[0]
        if State.of_text(self.state, signal, windowing).times is not None:
            times = np.zeros(0, "datetime64[us]" if windowing.is_dated else float)
            outputs = dict.fromkeys(PLACES, times) | outputs
        return {name: values[:0] for name, values in outputs.items()}
