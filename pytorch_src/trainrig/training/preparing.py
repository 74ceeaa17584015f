"""From a config to a loader and an untrained predictor, with every mistake found on the way."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from lightning_fabric.loggers import Logger
from torch.optim.lr_scheduler import LRScheduler

from trainrig.callbacks import Callback
from trainrig.config import factory
from trainrig.config.schema import TrainConfig
from trainrig.data import Loader
from trainrig.data.loader import for_training
from trainrig.data.recipe import Recipe
from trainrig.data.splits import all_indices
from trainrig.errors import DataError
from trainrig.formatting import listed
from trainrig.predictor import Predictor
from trainrig.predictor.evaluation import unseen_inputs
from trainrig.predictor.predictor import FILLED_IN, require_names
from trainrig.tasks import Multi, Task
from trainrig.terminal import log
from trainrig.training import schedule

_PLUG_INS: dict[str, tuple[type, tuple[str, ...]]] = {
    "data_loader": (Loader, ("seed",)),
    "model": (torch.nn.Module, FILLED_IN),
    "task": (Task, ()),
    "optimizer": (torch.optim.Optimizer, ("params",)),
    "lr_scheduler": (LRScheduler, schedule.FILLED_IN),
    "logger": (Logger, ("root_dir",)),
}
"""Each block's base class, and the arguments that the harness supplies."""


def completed(config: TrainConfig) -> TrainConfig:
    """`config` with each plug-in checked and its defaults spelled out. No data is read."""
    specs = {key: getattr(config, key) for key in _PLUG_INS}
    for package in factory.find_class(config.task, Task, "task").fitting_packages:
        import_module(package)
    callbacks = {
        name: factory.complete(spec, Callback, f"callbacks.{name}")
        for name, spec in config.callbacks.items()
    }
    return config.model_copy(
        update={"callbacks": callbacks}
        | {
            key: factory.complete(specs[key], base, key, supplied=supplied)
            for key, (base, supplied) in _PLUG_INS.items()
            if specs[key] is not None
        }
    )


def open_loader(config: TrainConfig) -> tuple[TrainConfig, Loader]:
    """The loader, and `config` with the place where it found its data."""
    loader = factory.build(config.data_loader, Loader, "data_loader", offered={"seed": config.seed})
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


def training_data(config: TrainConfig, opened: Loader, recipe: Recipe | None = None) -> Loader:
    """Split and prepare the data as the task asks, by a trained model's `recipe` if given."""
    task = factory.build(config.task, Task, "task")
    require_names(opened, type(task))
    return for_training(opened, recipe, task.columns, task.held_out(opened.source))


def new_predictor(config: TrainConfig, loader: Loader) -> Predictor:
    torch.manual_seed(config.seed)
    return Predictor.fit(loader, config.data_loader, config.scaling, config.task, config.model)


def check_categories(predictor: Predictor, loader: Loader) -> None:
    """Before training: refuse categories that the model cannot take, and name unknown classes."""
    _refuse_unseen_inputs(predictor, loader)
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
