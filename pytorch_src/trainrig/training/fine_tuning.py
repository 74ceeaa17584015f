"""`init_from`: a new run that starts from a trained model."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from trainrig.config.factory import find_class
from trainrig.config.schema import Spec, TrainConfig
from trainrig.data import Loader
from trainrig.data.recipe import Recipe, steps_to
from trainrig.errors import ConfigError
from trainrig.formatting import listed
from trainrig.io.files import absolute
from trainrig.predictor import Predictor, load_model, saving
from trainrig.predictor.evaluation import evaluate
from trainrig.predictor.scaling import choose_scalers
from trainrig.predictor.user_code import use_saved_code
from trainrig.tasks import Task
from trainrig.terminal import log
from trainrig.training import preparing


def prepare(config: TrainConfig) -> tuple[TrainConfig, Loader, Predictor]:
    """Return the settled config, the data, and a predictor with all that fits of the trained one.

    The config's model and task take effect. Inputs keep their transforms and their scaling.
    """
    origin = str(absolute(str(config.init_from)))
    if config.trust:
        use_saved_code(saving.find_model(origin), over_edits=False)
    preparing.completed(config)  # The user's edited modules are imported before any saved ones.
    trained = load_model(origin, trust=config.trust)
    parts = {key: _over(trained.specs[key], getattr(config, key)) for key in ("model", "task")}
    config = preparing.completed(config.model_copy(update=parts | {"init_from": origin}))
    if config.data_loader.args.get("inputs", ()) is None:  # An old target would join them.
        inherited = config.data_loader.with_args(inputs=list(trained.recipe.inputs))
        config = config.model_copy(update={"data_loader": inherited})
    config, opened = preparing.open_loader(config)
    loader = preparing.training_data(config, opened, _recipe(trained.recipe, opened))

    scaling = _scaling(config, trained, loader)
    config = config.model_copy(update={"scaling": {n: s.model_dump() for n, s in scaling.items()}})
    kept = [name for name in scaling if _keeps_scaler(name, scaling[name], trained, loader)]
    predictor = None
    if kept == list(trained.scaling.specs) == list(scaling) and all(
        _is_same_class(trained.specs[key], spec) for key, spec in parts.items()
    ):
        with suppress(RuntimeError):  # The arguments have changed the tensors.
            predictor = saving.with_specs(trained, model=config.model, task=config.task)
    if predictor:
        spec = config.data_loader.with_args(**loader.args_for_other_data())
        predictor.specs["data_loader"] = spec
        predictor.about["has_new_parts"] = False
        predictor.survey(loader)
    else:
        torch.manual_seed(config.seed)
        specs = config.data_loader, config.scaling, config.task, config.model
        predictor = Predictor.fit(loader, *specs, trained=trained, kept_scalers=kept)
    return config, loader, predictor


def scores_before(predictor: Predictor, loader: Loader) -> dict[str, Any]:
    """Score the starting point, on the records that the result will be scored on."""
    subsets = {split: loader.subset(split) for split in ("test", "val")}
    return {s: evaluate(predictor, subset).metrics for s, subset in subsets.items() if subset}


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
    was_class = trained.task.has_class_targets
    has_classes = find_class(config.task, Task, "task").has_class_targets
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
