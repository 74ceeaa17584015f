"""The Predictor: recipe, scalers, model and task."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.config import factory
from trainrig.config.schema import Spec
from trainrig.data import Batch, Field, Loader, Record
from trainrig.data.batch import stack
from trainrig.data.field import TEXT, has_volumes
from trainrig.data.loader import for_training
from trainrig.data.plan import in_batches
from trainrig.data.recipe import Pipeline, Recipe
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.models.fitted import FittedModel
from trainrig.predictor.cells import as_cell
from trainrig.predictor.examples import TrainingExamples
from trainrig.predictor.prediction import predict_raw
from trainrig.predictor.ranges import Ranges, widen
from trainrig.predictor.scaling import Scaling, choose_scalers
from trainrig.predictor.transfer import copy_scaler, copy_tensors
from trainrig.scalers import Scaler
from trainrig.scalers.affine import AffineScaler, FixedScaler, is_constant
from trainrig.tasks.base import Outputs, Problem, Task
from trainrig.terminal import log

FILLED_IN = ("in_features", "in_channels", "dims", "out_features", "series", "columns")
"""The arguments that a model gets without the config naming them."""
MODEL_INPUT = "model input:"
FITTING_BYTES = 2**23


class Predictor(nn.Module):
    """Turns raw records into predictions. Make one with `trainrig.load_model`."""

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
        self._pipelines: dict[frozenset[str], Pipeline] = {}
        self._has_cautioned = False
        self.about: dict[str, Any] = {}
        """How it was trained: `synthetic`, `threads`, and digests of any plug-ins' `code`."""

    @classmethod
    def fit(
        cls,
        loader: Loader,
        loader_spec: Spec,
        scaling: Mapping[str, Any],
        task: Spec,
        model: Spec,
        *,
        trained: "Predictor | None" = None,
        kept_scalers: Sequence[str] = (),
    ) -> Self:
        """Return an untrained predictor, with scalers and baselines fitted to the training records.

        Of a `trained` one, it takes over the `kept_scalers` and those tensors that fit the model.
        """
        task_class = factory.find_class(task, Task, "task")
        require_names(loader, task_class)
        recipe, has_classes = loader.recipe, task_class.has_class_targets
        loader_spec = loader_spec.with_args(**loader.args_for_other_data())
        predictor = cls(recipe, loader_spec, choose_scalers(scaling, recipe, has_classes), task)
        if set(predictor.task.columns) & loader.source.columns.keys() - loader.fields.keys():
            loader = for_training(loader, columns=predictor.task.columns)
        scalers = dict(predictor.scaling.by_name)
        if trained:
            for name in kept_scalers:
                copy_scaler(trained.scaling.by_name[name], scalers.pop(name))
            predictor.ranges = {n: r for n, r in trained.ranges.items() if n in kept_scalers}
        predictor._take_in(loader, unfitted=list(scalers.values()))
        predictor.assemble(model)
        if trained:
            is_whole = copy_tensors(trained.model, predictor.model)
            predictor.about = trained.about | {"has_new_parts": bool(scalers) or not is_whole}
        predictor.task.fit(_fitting_batches(loader))
        if isinstance(predictor.model, FittedModel):
            with torch.no_grad():
                predictor.model.fit(predictor._examples(loader))
        return predictor

    def survey(self, loader: Loader) -> None:
        """Fit the task's baselines to the training records, and take those into the ranges."""
        self._take_in(loader, unfitted=[])
        self._ignore_constant_inputs()
        self.task.fit(_fitting_batches(loader))

    def adapt(self, loader: Loader) -> None:
        """Let a trained model that learns in closed form learn from these training records."""
        if isinstance(self.model, FittedModel):
            with torch.no_grad():
                self.model.adapt(self._examples(loader))

    def assemble(self, model: Spec) -> None:
        """Set up the task and build the model, once the scalers know their categories."""
        self._ignore_constant_inputs()
        targets = [self.recipe.fields[name] for name in self.recipe.targets]
        self.task.setup(Problem(targets, self.scaling, self.scaling.inputs, self.recipe))
        model_class = factory.find_class(model, nn.Module, "model")
        named = factory.parameters(model_class)
        sizes: dict[str, Any] = self.scaling.input_sizes(series_apart="in_channels" in named)
        self.scaling.is_coded = issubclass(model_class, FittedModel)
        if self.scaling.is_coded:
            sizes |= self.scaling.coded_sizes()
        if callable(self.task.out_features):
            raise ConfigError("a task needs `out_features` as a property.", "task")
        sizes["out_features"] = self.task.out_features
        self.specs["model"] = model
        offered = self.task.model_sizes(sizes)
        for name in sorted(named.keys() & sizes.keys() - offered.keys() - model.args.keys()):
            if named[name].default is inspect.Parameter.empty:
                raise ConfigError(
                    f"{model.type} needs {name}, which the task {type(self.task).__name__} does "
                    "not give. Leave the model to the loader's preset, or set it in model.args.",
                    "model",
                )
        self.model = factory.build(model, nn.Module, "model", offered=offered)
        self._takes_mask = "mask" in inspect.signature(self.model.forward).parameters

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
        record = self.loader_class.as_record(record)
        given = frozenset(name for name in self.recipe.raw if name in record)
        if given not in self._pipelines:
            self._pipelines[given] = self._pipeline_for(given)
        pipeline = self._pipelines[given]
        args = self.specs["data_loader"].args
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
        return self.task.call(model, self._model_inputs(batch), batch)

    def in_advance(self, batch: Batch) -> dict[str, Tensor]:
        """Return what no step changes, under keys by which `forward` and the loss find it."""
        inputs = {f"{MODEL_INPUT}{n}": values for n, values in enumerate(self._model_inputs(batch))}
        return self.scaling.scaled_targets(batch) | inputs

    def predict(self, records: Any, batch_size: int = 64) -> Outputs:
        """Return arrays in the data's units for raw records, named as `infer.py` names them.

        The warnings of `infer.py` go to the logger `trainrig`.
        """
        outputs, warnings = predict_raw(self, records, batch_size)
        cautions = [] if self._has_cautioned else self.task.cautions()
        self._has_cautioned = True
        for warning in (*cautions, *warnings):
            log.warning(warning)
        return outputs

    def _model_inputs(self, batch: Batch) -> list[Tensor]:
        inputs: list[Tensor] = []
        while (key := f"{MODEL_INPUT}{len(inputs)}") in batch:
            inputs.append(batch[key])
        if inputs:
            return inputs
        inputs = self.scaling.model_inputs(batch)
        return self.model.encode(*inputs) if isinstance(self.model, FittedModel) else inputs

    def _examples(self, loader: Loader) -> TrainingExamples:
        return TrainingExamples(self, _plain(loader), _fitting_size(loader))

    def _take_in(self, loader: Loader, unfitted: Sequence[Scaler]) -> None:
        """One pass over the training records, for the ranges and the `unfitted` scalers."""
        numeric = [scaler.field for scaler in self.scaling.by_name.values() if scaler.has_range]
        for batch in _fitting_batches(loader):
            for scaler in unfitted:
                scaler.observe(batch)
            widen(self.ranges, numeric, batch)
        for scaler in unfitted:
            scaler.finish()

    def _ignore_constant_inputs(self) -> None:
        """Training cannot learn what such a column does, so its weights are still random."""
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


def require_names(loader: Loader, task: type[Task]) -> None:
    """Refuse a config that lacks inputs or a target, if the task needs them."""
    for key, is_needed in {"inputs": task.needs_inputs, "target": task.needs_target}.items():
        if is_needed and not getattr(loader.options, key):
            choices = listed([*loader.source.fields, *loader.source.columns], 30)
            raise ConfigError(f"name one or more of: {choices}.", f"data_loader.args.{key}")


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


def _fitting_batches(loader: Loader) -> Iterator[Batch]:
    """The training records in order and unaugmented, in batches that no setting can change."""
    plain = _plain(loader)
    return plain.batches(in_batches(plain.indices, _fitting_size(loader)))


def _plain(loader: Loader) -> Loader:
    plain = loader.subset("train")
    assert plain is not None
    return plain


def _fitting_size(loader: Loader) -> int:
    values = sum(np.prod([size or 100 for size in f.shape]) for f in loader.fields.values())
    most = 1 if has_volumes(loader.fields) else 1024
    return int(np.clip(FITTING_BYTES // (8 * values), 1, most))
