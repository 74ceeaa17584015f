"""The stages `open` and `split`: from a config to its records, with each mistake found early.

The short keys and `model=auto` become plain options here, before a training starts."""

import inspect
import logging
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from trainrig import survey
from trainrig.callbacks import Callback
from trainrig.config import factory
from trainrig.config.compose import Composition, UserSettings, asks_for_plan
from trainrig.config.factory import build, find_class, require_trust
from trainrig.config.overrides import flatten, lay_over, nested
from trainrig.config.schema import Spec, TrainConfig
from trainrig.data import Loader
from trainrig.data.loader import for_training
from trainrig.data.recipe import Recipe
from trainrig.data.splits import all_indices
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed
from trainrig.io.files import absolute
from trainrig.monitoring.feedback import Feedback
from trainrig.predictor import Predictor, storage
from trainrig.predictor.evaluation import unseen_inputs
from trainrig.predictor.predictor import FILLED_IN
from trainrig.tasks import Anomaly, Multi, Task
from trainrig.tasks.classification import warn_of_labels
from trainrig.tasks.hooks import columns_for, held_out
from trainrig.terminal import log
from trainrig.training.optimizer import SCHEDULER_ARGS
from trainrig.training.rules import Facts, choose, reading_args

_PLUG_INS: dict[str, tuple[type, tuple[str, ...]]] = {
    "data_loader": (Loader, ("seed",)),
    "model": (torch.nn.Module, FILLED_IN),
    "task": (Task, ()),
    "optimizer": (torch.optim.Optimizer, ("params",)),
    "lr_scheduler": (LRScheduler, SCHEDULER_ARGS),
}
"""Each block's base class, and the arguments that the harness supplies."""
CHANGED_BY_PLANS = {"batch_size", "validation_split", "transforms"}
"""The options that an opened loader can take on afterwards."""


def completed(config: TrainConfig) -> TrainConfig:
    """Return `config` with each plug-in checked and its defaults spelled out. No data is read."""
    plug_ins = dict(_PLUG_INS)
    if config.logger:
        from lightning_fabric.loggers import Logger

        plug_ins["logger"] = (Logger, ("root_dir",))
    specs = {key: getattr(config, key) for key in plug_ins}
    callbacks = {
        name: factory.complete(spec, Callback, f"callbacks.{name}")
        for name, spec in config.callbacks.items()
    }
    return config.model_copy(
        update={"callbacks": callbacks}
        | {
            key: factory.complete(specs[key], base, key, supplied=supplied)
            for key, (base, supplied) in plug_ins.items()
            if specs[key] is not None
        }
    )


@dataclass(frozen=True)
class Draft:
    """A loader that was opened to look at the data, before the config was settled."""

    spec: Spec
    loader: Loader
    warnings: Sequence[str]
    """What it had to say. That counts only if the run goes on with it."""

    def for_spec(self, spec: Spec) -> Loader | None:
        """Return the loader that `spec` names, if that needs no file to be opened again."""
        before, now = (factory.complete(s, Loader, "data_loader").args for s in (self.spec, spec))
        changed = {key: now[key] for key in now if now[key] != before.get(key)}
        own = inspect.signature(type(self.loader)).parameters
        if changed.keys() - CHANGED_BY_PLANS or changed.keys() & own.keys():
            return None
        if "transforms" in changed:
            given, wanted = before.get("transforms") or [], changed["transforms"]
            if wanted[: len(given)] != given:
                return None
            changed["transforms"] = [*self.loader.options.transforms, *wanted[len(given) :]]
        for warning in self.warnings:
            log.warning(warning)
        return self.loader.with_options(**changed)


def open_loader(config: TrainConfig, draft: Draft | None = None) -> tuple[TrainConfig, Loader]:
    """Return the loader, and `config` with the place where it found its data."""
    loader = draft.for_spec(config.data_loader) if draft else None
    if loader is None:
        offered = {"seed": config.seed}
        loader = factory.build(config.data_loader, Loader, "data_loader", offered=offered)
    if config.feedback:
        config = config.model_copy(update={"feedback": str(absolute(config.feedback))})
        if not loader.source.record_table.amendment:
            Feedback.of_training(config).apply_to(loader)
    places = {k: v for k, v in loader.places().items() if k in config.data_loader.args}
    settled = {"data_loader": config.data_loader.with_args(**places)}
    return config.model_copy(update=settled | {"scaling": _with_classes(config, loader)}), loader


def _with_classes(config: TrainConfig, loader: Loader) -> dict[str, Any]:
    """Return `scaling` with an entry for each target that `task=multi` takes as classes."""
    if not issubclass(factory.find_class(config.task, Task, "task"), Multi):
        return config.scaling
    task = factory.build(config.task, Multi, "task")
    classes = task.class_targets(loader.options.target_names, loader.source)
    return dict.fromkeys(classes, "category") | config.scaling


def split(config: TrainConfig, opened: Loader, recipe: Recipe | None = None) -> Loader:
    """Split and prepare the data as the task asks, by a trained model's `recipe` if given."""
    task = factory.build(config.task, Task, "task")
    for key, is_needed in {"inputs": True, "target": task.needs_target}.items():
        if is_needed and not getattr(opened.options, key):
            choices = listed([*opened.source.fields, *opened.source.columns], 30)
            raise ConfigError(f"name one or more of: {choices}.", f"data_loader.args.{key}")
    return for_training(opened, recipe, columns_for(task), held_out(task, opened.source))


def check_categories(predictor: Predictor, loader: Loader) -> None:
    """Before training: refuse categories that the model cannot take, and name unknown classes."""
    _refuse_unseen_inputs(predictor, loader)
    warn_of_labels(loader, getattr(predictor.task, "normal", None), is_training=True)
    if isinstance(predictor.task, Anomaly) and not predictor.task.normal:
        _warn_of_unused_labels(loader)
    for name in loader.records.columns.keys() & set(predictor.recipe.targets):
        for split, indices in loader.splits.items():
            labels = loader.records.columns[name][indices]
            if (unseen := predictor.scaling.unseen(name, labels)).any():
                log.warning(
                    f"The {split} split has classes of '{name}' that the model does not know: "
                    f"{listed(np.unique(labels[unseen]))}. Their records count as misclassified."
                )
        if predictor.scaling.categories(name) is not None:
            _warn_of_absent_classes(name, loader)


def _warn_of_unused_labels(loader: Loader) -> None:
    """Folders such as `good` and `bad` give a `label`, and only the user knows what it means."""
    windowing = loader.source.windowing  # With a baseline, the user has said what is normal.
    if "label" in loader.source.columns and not (windowing and windowing.baseline):
        labels = np.unique(loader.source.columns["label"][loader.indices])
        if len(labels) > 1:
            log.warning(
                f"Records of every 'label' ({listed(labels, 5)}) train as normal. If some are "
                "faults, name the good ones: 'task.args.normal={label:VALUE}'."
            )


def _warn_of_absent_classes(name: str, loader: Loader) -> None:
    labels = loader.records.columns[name]
    trained = np.unique(labels[loader.splits["train"]])
    for split in ("val", "test"):
        held = labels[loader.splits[split]]
        if len(held) and len(absent := np.setdiff1d(trained, held)):
            log.warning(
                f"The {split} split has no record where '{name}' is {listed(absent, 5)}, so its "
                "scores say nothing of that. It needs more records, or "
                "data_loader.args.stratify=true where the split is drawn."
            )


def _refuse_unseen_inputs(predictor: Predictor, loader: Loader) -> None:
    """All such columns are named at once, since a table with one often has more."""
    if found := unseen_inputs(predictor, loader, all_indices(loader.splits)):
        columns, ids = loader.records.columns, loader.source.ids
        cases = [f"{name} '{columns[name][at]}' (record {ids[at]})" for name, at in found.items()]
        raise DataError(
            f"No training record has {listed(cases)}. Leave names, dates and free text "
            "out of the inputs. If the values are merely rare, allow them, as in "
            f"scaling.{next(iter(found))}=open_category."
        )


MOST_SHOWN = 40


def choices_to_plan_for(config: TrainConfig, composition: Composition) -> UserSettings | None:
    """Return what the user chose, if the rest follows from the data or is for `model=auto`."""
    users = UserSettings(composition)
    return users if composition.follows_data or _needs_plan(config, users) else None


def _needs_plan(config: TrainConfig, users: UserSettings) -> bool:
    """Whether the model is `auto`, or only a preset chose a network where a detector is needed."""
    if asks_for_plan(config.model_dump()):
        return True
    if config.task.module != "trainrig.tasks":  # Other code is not imported before it is trusted.
        return False
    return issubclass(find_class(config.task, Task, "task"), Anomaly) and "model" not in users


def opened(composition: Composition) -> tuple[Composition, Draft]:
    """Open the data, and print the options that follow from it. Return those and the loader."""
    config, users = TrainConfig.parse(composition.settings()), UserSettings(composition)
    args = reading_args(config, users) if _needs_plan(config, users) else {}
    survey.show(shown := composition.findings)
    draft = _draft(config.data_loader.with_args(**args), config.seed)
    # The task may follow from a target that only the feedback has. A curve is never that.
    source, targets = draft.loader.source, draft.loader.options.target_names
    if config.feedback and all(n in source.columns or n not in source.fields for n in targets):
        with _held_warnings(list(draft.warnings)) as warnings:
            Feedback.of_training(config).apply_to(draft.loader)
        draft = replace(draft, warnings=warnings)
    if composition.follows_data:
        composition = survey.after_opening(composition, draft.loader)
    survey.show(composition.findings[len(shown) :])
    return composition, draft


def _draft(spec: Spec, seed: int) -> Draft:
    with _held_warnings([]) as warnings:
        return Draft(spec, build(spec, Loader, "data_loader", offered={"seed": seed}), warnings)


def planned(config: TrainConfig, users: UserSettings) -> tuple[TrainConfig, Draft]:
    """Settle all that the data decides, and print what was chosen. Return the opened data too."""
    trained = storage.read_description(config.init_from) if config.init_from else None
    trust = {"trust": config.trust}
    if trained and not config.trust:
        require_trust(trained, Path(str(config.init_from)))
    composition, draft = opened(users.composition)
    config, users = TrainConfig.parse(composition.settings() | trust), UserSettings(composition)
    if not _needs_plan(config, users):
        return config, draft
    # The inputs of a format with any fields are known only now. Opening such data reads no record.
    names = {key: config.data_loader.args.get(key) for key in ("inputs", "target")}
    if any(draft.spec.args.get(key) != value for key, value in names.items()):
        draft = _draft(draft.spec.with_args(**names), config.seed)
    with _held_warnings(list(draft.warnings)) as warnings:
        plan = choose(Facts(config, users, draft.loader, trained))
    chosen = reduce(lay_over, (nested(*entry) for entry in plan.settings.items()), {})
    if trained:
        chosen["model"] = trained["model"]
        chosen.pop("scaling", None)
    result = users.over(chosen).settings()
    _show(plan.reason, flatten(chosen), flatten(result))
    return TrainConfig.parse(result | trust), replace(draft, warnings=warnings)


def _show(reason: str, chosen: Mapping[str, Any], final: Mapping[str, Any]) -> None:
    shown = {k: v for k, v in chosen.items() if not k.endswith(".module") and "${" not in str(v)}
    kept = [f"{k}={_in_brief(v)}" for k, v in shown.items() if k in final and final[k] == v]
    lines = textwrap.wrap(listed(kept, MOST_SHOWN), 96, break_long_words=False)
    log.info("\n  ".join([f"model=auto chose, for {reason}:", *lines]))
    if replaced := [key for key, value in shown.items() if final.get(key) != value]:
        log.info(f"  Your own options replace its {listed(replaced)}.")


def _in_brief(value: Any) -> str:
    """A list of plug-ins is shown by their types; `config.yaml` has the rest."""
    if isinstance(value, list):
        types = [entry["type"] for entry in value if isinstance(entry, dict) and "type" in entry]
        return f"[{','.join(dict.fromkeys(types) or map(_in_brief, value))}]"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


@contextmanager
def _held_warnings(held: list[str]) -> Iterator[list[str]]:
    """Add warnings to `held` and show none, since the plan may open the data in another way."""

    def is_shown(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            held.append(record.getMessage())
        return record.levelno < logging.WARNING

    log.addFilter(is_shown)
    try:
        yield held
    finally:
        log.removeFilter(is_shown)
