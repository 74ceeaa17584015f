"""The Predictor: the one way from a raw record to a prediction."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.config import factory
from trainrig.config.schema import Spec
from trainrig.data import Batch, Field, Loader, Record
from trainrig.data.batch import Position, stack
from trainrig.data.field import TEXT, has_volumes, windowing_of
from trainrig.data.plan import in_batches
from trainrig.data.recipe import Pipeline, Recipe
from trainrig.data.windows import places_in
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.models.base import Model
from trainrig.predictor.cells import as_cell
from trainrig.predictor.scaling import Ranges, RangeWatch, Scaling
from trainrig.predictor.stream import Stream, stretch_loaders
from trainrig.scalers import AffineScaler, FixedScaler, is_constant
from trainrig.tasks.base import Outputs, Problem, Tally, Task
from trainrig.tasks.head import loss_terms
from trainrig.tasks.hooks import ArrangesInputs, CallsModel, Cautions, Exportable
from trainrig.tasks.inspection import DRAWINGS
from trainrig.terminal import log

FILLED_IN = ("in_features", "in_channels", "dims", "out_features", "series", "columns")
"""The arguments that a model gets without the config naming them."""
MODEL_INPUT = "model input:"
PREDICTIONS = ("prediction", "probabilit")
"""How the names of the outputs start that must be finite numbers."""


class Predictor(nn.Module):
    """A trained model with all that it needs to turn raw records into predictions.

    It holds the recipe that prepares a record, the fitted scalers, the model and the task. Get one
    from `trainrig.load_model`. It is a `torch.nn.Module`, so `.to("cuda")` moves it.

    Example:
        >>> import pandas as pd, trainrig
        >>> curves = [pd.read_csv(f"press/curves/P000{n}.csv") for n in (1, 2, 3)]
        >>> found = trainrig.load_model("runs/press").predict([{"signal": c} for c in curves])
        >>> found["anomaly_score"].shape, found["is_anomaly"].dtype
        ((3,), dtype('bool'))
    """

    model: nn.Module

    def __init__(
        self, recipe: Recipe, loader: Spec, scalers: Mapping[str, Spec], task: Spec
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.specs = {"data_loader": loader, "task": task}
        self.scaling = Scaling(recipe, scalers)
        self.task = factory.build(task, Task, "task")
        self.ranges: Ranges = {}
        self.reference: dict[str, Any] = {}
        """The summary of its training records by which drift is judged, as JSON values."""
        self._pipelines: dict[frozenset[str], Pipeline] = {}
        self._has_cautioned = False
        self.about: dict[str, Any] = {}
        """How it was trained: `synthetic`, `threads`, and digests of any plug-ins' `code`."""

    def assemble(self, model: Spec) -> None:
        """Set up the task and build the model, once the scalers know their categories."""
        self.ignore_constant_inputs()
        targets = [self.recipe.fields[name] for name in self.recipe.targets]
        self.task.setup(Problem(targets, self.scaling, self.scaling.inputs, self.recipe))
        model_class = factory.find_class(model, nn.Module, "model")
        named = factory.parameters(model_class)
        sizes: dict[str, Any] = self.scaling.input_sizes(series_apart="in_channels" in named)
        self.scaling.is_coded = issubclass(model_class, Model)
        if self.scaling.is_coded:
            sizes |= self.scaling.coded_sizes()
        if callable(self.task.out_features):
            raise ConfigError("a task needs `out_features` as a property.", "task")
        sizes["out_features"] = self.task.out_features
        self.specs["model"] = model
        offered = {} if self.task.out_features is None else sizes
        for name in sorted(named.keys() & sizes.keys() - offered.keys() - model.args.keys()):
            if named[name].default is inspect.Parameter.empty:
                raise ConfigError(
                    f"{model.type} needs {name}, which the task {type(self.task).__name__} does "
                    "not give. Leave the model to the loader's preset, or set it in model.args.",
                    "model",
                )
        self.model = factory.build(model, nn.Module, "model", offered=offered)
        self._takes_mask = "mask" in inspect.signature(self.model.forward).parameters
        self.task.problem = replace(self.task.problem, model=self.model)
        # Asked once, since a small model's step would feel it.
        self._call = self.task.call if isinstance(self.task, CallsModel) else None
        self._arranges_inputs = isinstance(self.task, ArrangesInputs)

    @property
    def takes_steps(self) -> bool:
        """Whether the model or the task has a parameter for an optimizer to train."""
        return any(parameter.requires_grad for parameter in self.parameters())

    @property
    def holds_records(self) -> bool:
        """Whether training records can be read out of it, as they can out of a detector."""
        return any(isinstance(part, Model) and part.holds_records for part in self.modules())

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @cached_property
    def loader_class(self) -> type[Loader]:
        return factory.find_class(self.specs["data_loader"], Loader, "data_loader")

    def prepare(self, record: Any) -> Record:
        """Apply the training transforms to one raw record. Its targets may be missing.

        A table is an array with the channels in training's order, or anything that gives a
        column by name, such as a DataFrame.
        """
        loader, args = self.loader_class, self.specs["data_loader"].args
        record = loader.as_trained(loader.as_record(record), self.recipe.raw, args)
        given = frozenset(name for name in self.recipe.raw if name in record)
        if given not in self._pipelines:
            self._pipelines[given] = self._pipeline_for(given)
        pipeline = self._pipelines[given]
        return pipeline(
            {n: _as_array(as_cell(record[n], f, args), f) for n, f in pipeline.raw.items()}
        )

    def collate(self, records: Sequence[Record], ids: Sequence[int | str] | None = None) -> Batch:
        """Join prepared records as the training loader did."""
        ids = list(range(len(records)) if ids is None else ids)
        fields = {n: f for n, f in self.recipe.fields.items() if all(n in r for r in records)}
        return self.loader_class.collate(ids, stack(records, ids, fields))

    def forward(self, batch: Batch) -> Any:
        """The model's output for a batch of prepared records, still scaled."""
        model: Any = self.model
        if self._takes_mask:
            model = partial(model, mask=self.scaling.series_mask(batch))
        inputs = self._encoded_inputs(batch)
        return self._call(model, inputs, batch) if self._call else model(*inputs)

    def decode(self, output: Any, batch: Batch) -> Outputs:
        """Turn what `forward` gave into arrays in the data's units."""
        return self.task.decode(output, batch)

    def graph_outputs(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Do as much of `decode` as tensor operations can, for a task that can be exported."""
        assert isinstance(self.task, Exportable)
        return self.task.graph_outputs(output, batch)

    def losses(self, output: Any, batch: Batch) -> Tally:
        """Return the batch's summed loss and its named terms, each with its count."""
        terms, count = loss_terms(self.task, output, batch)
        return {name: (float(total), count) for name, total in terms.items()}

    def decoded(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Any, Outputs]]:
        """Yield each batch on the predictor's device, the model's output, and that decoded."""
        if self.training:
            self.eval()
        device, windowing = self.device, windowing_of(self.recipe.raw.values())
        for batch in batches:
            batch = batch if device.type == "cpu" else batch.to(device)
            with torch.no_grad(), _seeded(device):
                output = self(batch)
                outputs = self.decode(output, batch)
            yield batch, output, places_in(batch, windowing) | outputs if windowing else outputs

    def model_inputs(self, batch: Batch) -> list[Any]:
        """Return the model's arguments for a batch: its scaled inputs, unless the task differs."""
        arranger: Any = self.task if self._arranges_inputs else self.scaling
        return arranger.model_inputs(batch)

    def cautions(self) -> list[str]:
        """Return what whoever reads its predictions should know."""
        return self.task.cautions() if isinstance(self.task, Cautions) else []

    def in_advance(self, batch: Batch) -> dict[str, Tensor]:
        """Return what no step changes, under keys by which `forward` and the loss find it."""
        inputs = {f"{MODEL_INPUT}{n}": part for n, part in enumerate(self._encoded_inputs(batch))}
        return self.scaling.scaled_targets(batch) | inputs

    def predict(self, records: Any, batch_size: int = 64) -> Outputs:
        """Predict for raw records, with the checks of `infer.py`.

        Warnings about the values go to the logger `trainrig`. A model that draws random numbers
        is seeded for each batch, so it gives the same answer each time.

        Args:
            records: One record or several. A record is a mapping of raw values by name. A curve in
                it is an array with training's order of channels, or anything that gives a column by
                name, such as a DataFrame.
            batch_size: How many records the model sees at once.

        Returns:
            An array in the data's units for each output, named as in `predictions.csv`.
        """
        if windowing_of(self.recipe.raw.values()):
            outputs, warnings, _ = predict_stretches(self, records, batch_size)
        else:
            outputs, warnings = predict_raw(self, records, batch_size)
        cautions = [] if self._has_cautioned else self.cautions()
        self._has_cautioned = True
        for warning in (*cautions, *warnings):
            log.warning(warning)
        return outputs

    def stream(self, name: str = "0", state: str | None = None) -> Stream:
        """Begin a recording that is fed piece by piece, to a model that was trained on windows.

        Args:
            name: What the predictions call the recording.
            state: The `state` of an earlier stream, to go on where that left off.

        Example:
            >>> import numpy as np, trainrig
            >>> samples = np.random.default_rng(0).normal(size=(2000, 2))
            >>> np.savetxt("pump.csv", samples, delimiter=",", header="flow,load", comments="")
            >>> loader = {"args": {"window": 10, "stride": 10}}
            >>> run = trainrig.train(data="pump.csv", data_loader=loader, verbose=False)
            >>> stream = trainrig.load_model(run.path).stream("pump")
            >>> [stream.predict(piece)["end"].tolist() for piece in np.split(samples[:30], [7, 25])]
            [[], [9, 19], [29]]
        """
        if not windowing_of(self.recipe.raw.values()):
            raise DataError("This model was not trained on windows, so it takes whole records.")
        return Stream(partial(predict_stretches, self), self.recipe.raw, name, state)

    def batches(self, loader: Loader, plan: Sequence[np.ndarray]) -> Iterator[Batch]:
        """Yield a batch of the loader's records for each entry of `plan`, as it takes them."""
        return loader.batches(plan)

    def _encoded_inputs(self, batch: Batch) -> list[Tensor]:
        inputs: list[Tensor] = []
        while (key := f"{MODEL_INPUT}{len(inputs)}") in batch:
            inputs.append(batch[key])
        if inputs:
            return inputs
        inputs = self.model_inputs(batch)
        return self.model.encode(*inputs) if isinstance(self.model, Model) else inputs

    def ignore_constant_inputs(self) -> None:
        """Hide the columns that never varied from the model, whose weights for them are random."""
        for field in self.scaling.inputs:
            scaler, seen = self.scaling.by_name[field.name], self.ranges.get(field.name)
            if seen and not field.shape and isinstance(scaler, AffineScaler):
                is_fitted = not isinstance(scaler, FixedScaler)
                scaler.is_ignored = is_fitted and bool(is_constant(seen["low"], seen["high"]).all())

    def _pipeline_for(self, given: frozenset[str]) -> Pipeline:
        recipe = self.recipe
        if missing := sorted(recipe.needs(recipe.inputs) - given):
            raise DataError(f"it lacks {listed(missing)}.")
        targets = recipe.targets if recipe.needs(recipe.targets) <= given else []
        exact = {*recipe.targets, *(field.mask for field in recipe.raw.values())}
        # A setting that was always whole in training need not be whole, or even given, now.
        raw = {
            name: replace(field, dtype="float64")
            if field.dtype in ("int64", "bool") and not field.shape and name not in exact
            else field
            for name, field in recipe.raw.items()
        }
        return Pipeline(recipe, raw, [*recipe.inputs, *targets])


def _as_array(values: Any, field: Field) -> np.ndarray:
    if field.channels and hasattr(values, "keys"):
        if missing := [channel for channel in field.channels if channel not in values]:
            raise DamagedRecordError(f"'{field.name}' has no channel {listed(missing)}.")
        channels = {name: _converted(values[name], field) for name in field.channels}
        if len({channel.shape for channel in channels.values()}) > 1:
            sizes = listed(f"{name} has {channel.size:,}" for name, channel in channels.items())
            raise DamagedRecordError(f"the channels of '{field.name}' differ in length: {sizes}.")
        values = np.stack(list(channels.values()), axis=-1)
    array = _converted(values, field)
    if array.ndim != len(field.shape) or any(
        expected not in (None, size)
        for size, expected in zip(array.shape, field.shape, strict=True)
    ):
        raise DamagedRecordError(f"'{field.name}' has shape {array.shape}, not {field.shape}.")
    return array


def _converted(values: Any, field: Field) -> np.ndarray:
    """None is an empty cell: NaN, or empty text."""
    with suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        if field.dtype == "bool":  # NumPy would take the text "false" for true.
            if not np.isnan(numbers := np.asarray(values, float)).any():
                return numbers.astype(bool)
        elif field.dtype != TEXT:
            return np.asarray(values, field.dtype)
        elif field.shape or not isinstance(values, list | Mapping):
            return np.asarray("" if values is None else values, str)
    raise DamagedRecordError(f"'{field.name}' does not hold {field.dtype} values.")


def predict_raw(
    predictor: Predictor,
    records: Any,
    batch_size: int = 64,
    on_batch: Callable[[Batch, Outputs], None] | None = None,
) -> tuple[Outputs, list[str]]:
    """Return the predictions for one raw record or several, and the warnings about their values."""
    prepared = _prepared(predictor, records)
    fields = predictor.recipe.fields
    positions = list(map(Position, range(len(prepared))))
    plan = in_batches(positions, 1 if has_volumes(fields) else batch_size)
    batches = (predictor.collate([prepared[place] for place in ids], ids) for ids in plan)
    outputs, warnings = _predicted(predictor, batches, on_batch)
    names = [name for name in predictor.recipe.inputs if fields[name].dtype == TEXT]
    texts = {name: np.array([str(record[name]) for record in prepared]) for name in names}
    return outputs, [*warnings, *predictor.scaling.unseen_warnings(texts)]


def _prepared(predictor: Predictor, records: Any) -> list[Record]:
    args = predictor.specs["data_loader"].args
    records = predictor.loader_class.records_in(records, predictor.recipe.raw, args)
    prepared = []
    for position, record in enumerate(records):
        try:
            prepared.append(predictor.prepare(record))
        except DataError as error:
            raise type(error)(f"Record {position}: {error}") from error
    if not prepared:
        raise DataError("There is no record to predict for.")
    if any(record.keys() != prepared[0].keys() for record in prepared):
        raise DataError("Some records have targets and some do not. Predict for them apart.")
    return prepared


def predict_stretches(
    predictor: Predictor,
    records: Any,
    batch_size: int = 64,
    on_batch: Callable[[Batch, Outputs], None] | None = None,
) -> tuple[Outputs, list[str], list[str]]:
    """Return the predictions for the windows of one stretch or several, warnings, and each state.

    There are no outputs at all if no window ends in any of them.
    """
    recipe, args = predictor.recipe, predictor.specs["data_loader"].args
    stretches = list(stretch_loaders(records, recipe, args, batch_size))
    if not stretches:
        raise DataError("There is no record to predict for.")
    loaders = [loader for loader, _ in stretches if loader]
    states = [state for _, state in stretches]
    if not loaders:
        return {}, [], states
    if len({frozenset(loader.fields) for loader in loaders}) > 1:
        raise DataError("Some records have times and some do not. Predict for them apart.")
    batches = (batch for loader in loaders for batch in predictor.batches(loader, loader.plan()))
    return *_predicted(predictor, batches, on_batch), states


def _predicted(
    predictor: Predictor,
    batches: Iterable[Batch],
    on_batch: Callable[[Batch, Outputs], None] | None,
) -> tuple[Outputs, list[str]]:
    """Return the outputs for all batches, and the warnings about values far outside training's."""
    watch, parts = RangeWatch(predictor.ranges, predictor.recipe.fields), []
    for batch, _, decoded in predictor.decoded(watch.over(batches)):
        require_numbers(batch.ids, decoded)
        parts.append(decoded)
        if on_batch:
            on_batch(batch, decoded)
    found = join_outputs(parts)
    return {name: found[name] for name in found if name not in DRAWINGS}, watch.warnings()


def join_outputs(parts: Sequence[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Let a model that draws random numbers give the same answer each time."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(0)
    try:
        yield
    finally:
        generator.set_state(state)


def require_numbers(ids: Sequence[int | str], outputs: Outputs) -> None:
    """Refuse a record whose prediction or probability is NaN or infinite."""
    for name, values in outputs.items():
        if name.startswith(PREDICTIONS) and values.dtype.kind == "f":
            # A structure that is not periodic has no stress.
            is_bad = np.isinf(values) if name == "prediction_stress" else ~np.isfinite(values)
            if len(bad := np.flatnonzero(is_bad.reshape(len(values), -1).any(axis=1))):
                raise DataError(
                    f"Record {ids[bad[0]]}: its {name} is NaN or infinite. One of its values may "
                    "be far too large, such as an instrument's code for an overload."
                )
