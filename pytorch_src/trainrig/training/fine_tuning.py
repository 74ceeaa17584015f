"""`init_from`: a new run that starts from a trained model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainrig.config.factory import find_class
from trainrig.config.schema import Spec, TrainConfig
from trainrig.data import Loader
from trainrig.data.recipe import Recipe, steps_to
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute
from trainrig.models.base import Model
from trainrig.predictor import Predictor, evaluation, load_model, storage
from trainrig.predictor.scaling import choose_scalers
from trainrig.predictor.storage import use_saved_code
from trainrig.scalers import Scaler
from trainrig.tasks import Task
from trainrig.tasks.hooks import has_class_targets
from trainrig.terminal import log
from trainrig.training import fit
from trainrig.training.preparation import completed
from trainrig.training.start import Start, describe_origin

PARTS = ("model", "task")


class FineTuned(Start):
    """A run that keeps all that fits of the model in `init_from`.

    The config's model and task take effect. Inputs keep their transforms and their scaling.
    """

    def settle(self, config: TrainConfig) -> TrainConfig:
        origin = str(absolute(str(config.init_from)))
        if config.trust:
            use_saved_code(storage.find_model(origin), over_edits=False)
        completed(config)  # The user's edited modules are imported before any saved ones.
        self.trained = trained = load_model(storage.find_model(origin), trust=config.trust)
        parts = {key: _over(trained.specs[key], getattr(config, key)) for key in PARTS}
        config = completed(config.model_copy(update=parts | {"init_from": origin}))
        if config.data_loader.args.get("inputs", ()) is None:  # An old target would join them.
            inherited = config.data_loader.with_args(inputs=list(trained.recipe.inputs))
            config = config.model_copy(update={"data_loader": inherited})
        return config

    def recipe(self, opened: Loader) -> Recipe:
        return _recipe(self.trained.recipe, opened)

    def predictor(
        self, config: TrainConfig, loader: Loader, device: torch.device
    ) -> tuple[TrainConfig, Predictor]:
        trained, scaling = self.trained, _scaling(config, self.trained, loader)
        dumped = {name: spec.model_dump() for name, spec in scaling.items()}
        config = config.model_copy(update={"scaling": dumped})
        kept = [name for name in scaling if _keeps_scaler(name, scaling[name], trained, loader)]
        predictor = None
        if kept == list(trained.scaling.specs) == list(scaling) and all(
            _is_same_class(trained.specs[key], getattr(config, key)) for key in PARTS
        ):
            with suppress(RuntimeError):  # The arguments have changed the tensors.
                predictor = storage.with_specs(trained, model=config.model, task=config.task)
        if predictor:
            spec = config.data_loader.with_args(**loader.args_for_other_data())
            predictor.specs["data_loader"] = spec
            fit.fit_scalers(predictor, loader, [])
            predictor.ignore_constant_inputs()
            fit.fit_task(predictor, loader)
        else:
            predictor = _with_new_parts(config, loader, trained, kept)
        fit.adapt_model(predictor, loader)
        describe_origin(predictor, config, loader.source.synthetic or trained.about["synthetic"])
        return config, predictor

    def notes(self, config: TrainConfig, loader: Loader) -> dict[str, Any]:
        """The loaded model is scored as it is, on the records that the result will be scored on."""
        trained, before = self.trained, {}
        if list(trained.recipe.targets) == list(loader.recipe.targets):
            for split, subset in fit.splits_of(loader, "test", "val").items():
                results = evaluation.apply(trained, subset, full=False)
                before[split] = evaluation.combine(trained.task, results).metrics
        return {"model": storage.identify(str(config.init_from)), "scores_before": before}


def _with_new_parts(
    config: TrainConfig, loader: Loader, trained: Predictor, kept_scalers: Sequence[str]
) -> Predictor:
    """Return a new predictor, with the `kept_scalers` and those tensors that fit its model."""
    predictor = fit.unfitted_predictor(config, loader)
    scalers = dict(predictor.scaling.by_name)
    for name in kept_scalers:
        copy_scaler(trained.scaling.by_name[name], scalers.pop(name))
    predictor.ranges = {name: seen for name, seen in trained.ranges.items() if name in kept_scalers}
    fit.fit_scalers(predictor, loader, list(scalers.values()))
    predictor.assemble(config.model)
    if predictor.takes_steps or not isinstance(predictor.model, Model):
        copy_tensors(trained.model, predictor.model)
    fit.fit_task(predictor, loader)
    fit.fit_model(predictor, loader)
    return predictor


def _is_same_class(first: Spec, second: Spec) -> bool:
    return find_class(first, object, "model") is find_class(second, object, "model")


def _over(stored: Spec, given: Spec) -> Spec:
    return stored.with_args(**given.args) if _is_same_class(stored, given) else given


def _recipe(trained: Recipe, opened: Loader) -> Recipe:
    """Return the trained recipe with the config's targets. The inputs must be the same."""
    asked = opened.draft_recipe
    if list(asked.inputs) != list(trained.inputs):
        raise ConfigError(
            f"the model of init_from was trained with {listed(trained.inputs)}.",
            "data_loader.args.inputs",
        )
    shared = [*trained.inputs, *(name for name in trained.targets if name in asked.targets)]
    if steps_to(asked, shared) != (steps := steps_to(trained, shared)):
        raise ConfigError(
            f"the model of init_from was trained with {listed(steps)}.",
            "data_loader.args.transforms",
        )
    dropped = set(trained.targets) - set(shared)
    return replace(
        trained,
        targets=asked.targets,
        transforms=asked.transforms,
        lengths={name: rows for name, rows in trained.lengths.items() if name not in dropped},
        fields={name: field for name, field in trained.fields.items() if name not in dropped},
    )


def _scaling(config: TrainConfig, trained: Predictor, loader: Loader) -> dict[str, Spec]:
    """Choose scalers for new targets, and for those that change between classes and numbers."""
    recipe, old = loader.recipe, trained.scaling
    gone = set(trained.recipe.targets) - set(recipe.targets)
    was_class = has_class_targets(type(trained.task))
    has_classes = has_class_targets(find_class(config.task, Task, "task"))
    changed = set(recipe.targets) if was_class != has_classes else set()
    given = {
        name: entry
        for name, entry in config.scaling.items()
        if name not in gone and not (name in changed and _is_inherited(entry, old.specs.get(name)))
    }
    asked = choose_scalers(given, recipe, has_classes)
    kept = {name: old.specs[name] for name in asked if name in old.specs and name not in changed}
    if differing := [name for name in kept if kept[name].type != asked[name].type]:
        log.warning(f"The weights of init_from need its own scaling of {listed(differing)}.")
    return asked | kept


def _is_inherited(entry: object, spec: Spec | None) -> bool:
    return spec is not None and entry == spec.model_dump()


def _keeps_scaler(name: str, spec: Spec, trained: Predictor, loader: Loader) -> bool:
    """A target's classes are fitted anew if the training records have more of them."""
    if trained.scaling.specs.get(name) != spec:
        return False
    labels = loader.records.columns.get(name)
    if name not in trained.recipe.targets or labels is None:
        return True
    return not trained.scaling.unseen(name, labels[loader.indices]).any()


def copy_scaler(fitted: Scaler, scaler: Scaler) -> None:
    """Give `scaler` what another of its kind has learned."""
    for name, buffer in fitted.named_buffers():
        scaler.get_buffer(name).data = buffer.clone()
    scaler.load_state_dict(fitted.state_dict())
    scaler.fitted = dict(fitted.fitted)


def copy_tensors(trained: nn.Module, model: nn.Module) -> None:
    """Copy and list each tensor that has a counterpart of its shape.

    Counterparts have one name. Where a layer without weights, such as dropout, has only shifted
    the numbers in the names, they go by their order.
    """
    old, new = trained.state_dict(), model.state_dict()
    counterparts = {name: name for name in new if name in old}
    earlier = _by_pattern(old)
    for pattern, names in _by_pattern(new).items():
        if len(names) == len(earlier[pattern]):
            counterparts |= zip(names, earlier[pattern], strict=True)
    kept = {
        name: old[counterparts[name]]
        for name, tensor in new.items()
        if name in counterparts and old[counterparts[name]].shape == tensor.shape
    }
    model.load_state_dict(kept, strict=False)
    if new and not kept:
        log.warning("No tensor of init_from fits this model, so only its scaling is kept.")
        return
    fresh = listed(name for name in new if name not in kept)
    log.info(f"Kept {len(kept)} of {counted(len(new), 'tensor')}: {listed(kept)}. New: {fresh}.")


def _by_pattern(names: Iterable[str]) -> dict[str, list[str]]:
    patterns = defaultdict(list)
    for name in names:
        patterns[re.sub(r"\b\d+\b", "#", name)].append(name)
    return patterns
