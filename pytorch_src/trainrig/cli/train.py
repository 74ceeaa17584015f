"""Train a model.

train.py data_loader=rddac_force data_loader.args.data_dir=PATH
train.py -c experiment.yaml optimizer.args.lr=3e-4
train.py -m optimizer.args.lr=1e-3,1e-2 seed=0,1,2
train.py resume=RUN [trainer.epochs=N]
train.py init_from=RUN data_loader.args.data_dir=PATH
"""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override

from trainrig.cli.arguments import PresetParser, as_switch, peek, refuse_bare_data_key, take
from trainrig.config.compose import Composition, asks_for_plan, chooses_preset, compose_training
from trainrig.config.factory import require_trust
from trainrig.config.files import read_settings
from trainrig.config.overrides import parse_overrides
from trainrig.config.schema import TrainConfig
from trainrig.errors import ConfigError, RunError
from trainrig.io.files import absolute
from trainrig.runs.folder import CONFIG, Folder
from trainrig.terminal import command_to_type, is_log_shown, log


def main(arguments: Sequence[str]) -> int:
    parser = PresetParser("train", __doc__)
    parser.take_settings()
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="train with each combination of a,b,... values",
    )
    parser.add_argument("--lr", "--learning_rate", help="short for optimizer.args.lr=LR")
    parser.add_argument("--bs", "--batch_size", help="short for data_loader.args.batch_size=BS")
    given = parser.parse_intermixed_args(arguments)
    flags = {"optimizer.args.lr": given.lr, "data_loader.args.batch_size": given.bs}
    typed = [*given.overrides, *(f"{key}={value}" for key, value in flags.items() if value)]
    overrides = parse_overrides(typed, sweep=given.multirun)
    if given.multirun:
        from trainrig.cli.sweep import sweep

        return sweep(train_once, given.config, overrides)
    run = train_once(given.config, overrides)
    if is_log_shown():
        log.info(f"Next: {command_to_type('infer', *run.as_argument('run'))}")
    return 0


def train_once(file: Path | None, overrides: list[Override]) -> Folder:
    refuse_bare_data_key(overrides)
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

    composition = compose_training(stored or file, overrides)
    if not run and composition.interpolate:
        composition = _with_trained_parts(composition)
    with composition.naming_files():
        settings = composition.settings() | ({"trust": trusted} if stored else {})
        if run and settings.get("run_dir") and absolute(str(settings["run_dir"])) != run.path:
            raise ConfigError("a resumed run stays in its own folder.", "run_dir")
        config = TrainConfig.parse(settings)
        from trainrig.training.plan import choices_to_plan_for
        from trainrig.training.run import train

        return train(config, run, None if run else choices_to_plan_for(config, composition))


def _with_trained_parts(composition: Composition) -> Composition:
    """With `init_from`, the model and the task default to the trained ones, not to the preset's."""
    with composition.naming_files():
        settings = composition.settings()
        if not settings.get("init_from"):
            return composition
        config = TrainConfig.parse(settings)
    from trainrig.predictor import storage
    from trainrig.predictor.user_code import use_saved_code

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
