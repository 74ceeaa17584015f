"""From a config and overrides to a finished run. The command and the Python call start here."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override

from trainrig.config.compose import (
    Composition,
    ConfigSource,
    asks_for_plan,
    chooses_preset,
    compose_training,
)
from trainrig.config.factory import find_class, parameters, require_trust
from trainrig.config.files import read_settings
from trainrig.config.overrides import as_overrides, as_switch, peek, take
from trainrig.config.schema import Spec, TrainConfig
from trainrig.errors import ConfigError, RunError
from trainrig.io.files import absolute
from trainrig.lazy import importing_torch
from trainrig.runs.folder import CONFIG, Folder


def launch(
    file: ConfigSource, overrides: Sequence[Override], command: Sequence[str] | None = None
) -> Folder:
    """Train as a config and the `overrides` on top of it say, and return the finished run.

    The config is a YAML or JSON file, a mapping with the same content, or None.
    """
    overrides = list(overrides)
    resume = take(overrides, "resume")
    run = None if resume is None else Folder.open(str(resume), "training")
    if run and file:
        raise ConfigError("a run goes on with its own config.yaml, so leave out -c.", "resume")
    if run and run.has_no_result("training"):
        raise RunError(
            f"{run.path} holds no checkpoint, so it cannot be resumed. The command that began it "
            "starts it again."
        )
    stored = run.path / CONFIG if run else None if file else _config_to_inherit(overrides)
    trusted = as_switch(peek(overrides, "trust"), "trust")
    if stored and not trusted:
        require_trust(read_settings(stored), stored)

    if stored and not run:
        overrides = [*_untied(stored, overrides), *overrides]
    composition = composed(stored or file, overrides)
    if not run and composition.interpolate:
        composition = _with_trained_parts(composition)
    with composition.naming_files():
        settings = composition.settings() | ({"trust": trusted} if stored else {})
        if run and settings.get("run_dir") and absolute(str(settings["run_dir"])) != run.path:
            raise ConfigError("a resumed run stays in its own folder.", "run_dir")
        config = TrainConfig.parse(settings)
        with importing_torch():
            from trainrig.training.preparation import choices_to_plan_for
            from trainrig.training.run import train

        users = None if run else choices_to_plan_for(config, composition)
        return train(config, run, users, command)


def composed(config: ConfigSource, overrides: Sequence[Override]) -> Composition:
    """Gather the layers of a training. With a short key, the data's files choose the loader."""
    composition = compose_training(config, overrides)
    if not composition.interpolate:  # A run's own config is complete.
        return composition
    with composition.naming_files():
        loader = TrainConfig.parse(composition.settings()).data_loader
        if not composition.follows_data and loader.args.get("data_dir") is not None:
            return composition
        with importing_torch():
            from trainrig import survey

        return survey.before_opening(composition)


def _untied(stored: Path, overrides: Sequence[Override]) -> list[Override]:
    """With `init_from=RUN data=PATH`, unset the options that picked out that run's own data."""
    if peek(overrides, "data") is None:
        is_other = peek(overrides, "data_loader.args.data_dir") is not None
        return as_overrides({"feedback": None}) if is_other else []
    from trainrig.data import Loader

    spec = Spec.parse(read_settings(stored).get("data_loader"), "data_loader")
    loader = find_class(spec, Loader, "data_loader")
    tied = {key: p.default for key, p in parameters(loader).items() if key in loader.tied_to_data}
    unset = {f"data_loader.args.{key}": tied[key] for key in tied.keys() & spec.args}
    return as_overrides(unset | {"feedback": None})


def _with_trained_parts(composition: Composition) -> Composition:
    """With `init_from`, the model and the task default to the trained ones, not to the preset's."""
    with composition.naming_files():
        settings = composition.settings()
        if not settings.get("init_from"):
            return composition
        config = TrainConfig.parse(settings)
    from trainrig.predictor import storage
    from trainrig.predictor.storage import use_saved_code

    model = storage.find_model(str(config.init_from))
    trained = storage.read_description(model)
    if config.trust:
        use_saved_code(model, over_edits=False)
    else:
        require_trust(trained, model / storage.DESCRIPTION)
    keys = ["task"] if asks_for_plan(settings) else ["model", "task"]
    return composition.with_defaults({key: trained[key] for key in keys})


def _config_to_inherit(overrides: Sequence[Override]) -> Path | None:
    """With `init_from=RUN` and no other choice of data, that run's settings are the defaults."""
    origin = peek(overrides, "init_from")
    groups = {override.key_or_group for override in overrides if chooses_preset(override)}
    if origin is None or groups & {"data_loader", "experiment"}:
        return None
    folder = absolute(str(origin))
    path = (folder.parent if folder.name == "model" else folder) / CONFIG
    return path if path.is_file() else None
