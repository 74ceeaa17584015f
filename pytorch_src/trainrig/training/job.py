"""A training from beginning to end: prepare, open the run, loop, finish."""

import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning_fabric.loggers import Logger

from trainrig.compute import hardware
from trainrig.compute.ranks import Ranks, on_ranks
from trainrig.compute.signals import stoppable
from trainrig.config.factory import code_of, require_trust
from trainrig.config.schema import TrainConfig
from trainrig.data import Loader
from trainrig.errors import DataError, Stopped, TrainrigError
from trainrig.io.files import absolute
from trainrig.predictor import Predictor, saving
from trainrig.predictor.user_code import save_code, use_saved_code
from trainrig.runs.folder import START_AGAIN, Folder, now, software
from trainrig.runs.inventory import RecordInventory, account, in_words, warn_of_gaps
from trainrig.terminal import collected_warnings, log, short
from trainrig.training import fine_tuning, preparing, resuming
from trainrig.training.checkpoints import load_checkpoint, save_checkpoint
from trainrig.training.finishing import finish, keep_best_model
from trainrig.training.logging import logging_to
from trainrig.training.loop import DivergedError, Loop
from trainrig.training.tracking import Tracking


def train(config: TrainConfig, resume: Folder | None = None) -> Folder:
    """Train into a new run, or go on with `resume`, on as many processes as the config asks."""
    return on_ranks(config.trainer.devices, partial(_train, config, resume, sys.argv))


def _train(config: TrainConfig, resume: Folder | None, command: list[str], ranks: Ranks) -> Folder:
    with ExitStack() as outer, ExitStack() as stack:
        advice = resume.way_on if resume else lambda: START_AGAIN
        stop = outer.enter_context(stoppable(advice, impatient=ranks.count == 1))
        warnings = stack.enter_context(collected_warnings())
        device = hardware.choose_device(config.trainer.accelerator, ranks)
        hardware.use_deterministic_kernels(config.trainer.deterministic)
        threads = hardware.use_threads(config.trainer.threads, ranks)
        trainer = config.trainer.model_copy(update={"devices": ranks.count, "threads": threads})
        config = config.model_copy(update={"trainer": trainer})

        state = None
        if resume:
            if ranks.is_first:
                stack.enter_context(resume.locked())
            state = ranks.from_first(load_checkpoint(resume.path) if ranks.is_first else None)
            config, loader, predictor = _prepare_again(config, resume, state)
        else:
            if ranks.is_first:
                Folder.refuse_used(config.run_dir, "training")
            config, loader, predictor = _prepare(config)
        inventory = _take_inventory(loader, ranks)
        if resume:
            resuming.require_same_data(resume, loader)
        preparing.check_categories(predictor, loader)
        loop = Loop(config, predictor.to(device), loader, ranks, state)

        stop.defer_to(partial(setattr, loop, "signal"))
        run, logger = resume, None
        if ranks.is_first:
            entry = {"command": command, "hardware": hardware.describe(device, ranks)}
            if not run:
                run = Folder.create(config.run_dir, Path(config.runs_dir, config.name), "training")
                stack.enter_context(run.locked())
                _note_start(run, config, loop, inventory, entry)
            tracking = stack.enter_context(Tracking(config.logger, run))
            stack.enter_context(run.running(warnings))
            stack.enter_context(stop.explained(run.way_on))
            if resume:
                _note_resume(run, config, loop, entry)
            else:
                _save_start(run, config, loop, inventory)
            logger = tracking.start()
        run = ranks.from_first(run)
        ending = _run_loop(loop, run, config, warnings, logger)
        if ending:
            outer.callback(ranks.wait_for_all)  # Not before the first rank has noted the ending.
            raise ending
        return run


def _prepare(config: TrainConfig) -> tuple[TrainConfig, Loader, Predictor]:
    if config.init_from:
        config, loader, predictor = fine_tuning.prepare(config)
    else:
        config, opened = preparing.open_loader(preparing.completed(config))
        loader = preparing.training_data(config, opened)
        predictor = preparing.new_predictor(config, loader)
    synthetic = loader.source.synthetic or predictor.about.get("synthetic", False)
    inherited = {"has_new_parts": True} if predictor.about.get("has_new_parts") else {}
    predictor.about = {"synthetic": synthetic, "threads": config.trainer.threads, **inherited}
    if code := code_of(saving.describe(predictor)):
        predictor.about["code"] = code
    return config, loader, predictor


def _prepare_again(
    config: TrainConfig, run: Folder, state: dict[str, Any]
) -> tuple[TrainConfig, Loader, Predictor]:
    resuming.changed_settings(run, config)
    if not config.trust:
        require_trust(state["predictor"], run.path)
    else:
        use_saved_code(run.path / "model")
    config, opened = preparing.open_loader(config)
    predictor = saving.restore(state["predictor"], state["tensors"])
    saving.warn_of_changed_code(predictor)
    loader = preparing.training_data(config, opened, predictor.recipe if config.init_from else None)
    predictor.specs["data_loader"] = config.data_loader.with_args(**loader.args_for_other_data())
    return config, loader, predictor


def _take_inventory(loader: Loader, ranks: Ranks) -> RecordInventory:
    inventory, data = RecordInventory.of(loader), account(loader)
    if len(set(ranks.gather(inventory.fingerprint))) > 1:
        raise DataError(f"The ranks do not all find the same records in {data['location']}.")
    place = f" in {short(loader.source.location)}" if loader.source.location else ""
    log.info(f"Records{place}: {in_words(data['records'])}")
    warn_of_gaps(data)
    loader.warn_of_traps()
    return inventory


def _note_start(
    run: Folder, config: TrainConfig, loop: Loop, inventory: RecordInventory, entry: dict[str, Any]
) -> None:
    task = loop.predictor.task
    run.begin(
        "training",
        started=now(),
        seed=config.seed,
        **entry,
        **software(),
        data=account(loop.training.loader) | {"fingerprint": inventory.fingerprint},
        score={
            "name": task.score,
            "unit": task.unit_of(task.score),
            "maximised": task.score in task.maximised,
        },
        resumes=[],
        config=_as_stored(config, run),
    )


def _save_start(run: Folder, config: TrainConfig, loop: Loop, inventory: RecordInventory) -> None:
    """Write all that a resume needs, and the checkpoint last."""
    if config.init_from:
        before = fine_tuning.scores_before(loop.predictor, loop.training.loader)
        new = loop.predictor.about.get("has_new_parts", False)
        run.note(model=saving.identify(config.init_from), scores_before=before, has_new_parts=new)
    save_code(config.model_dump(), run.path / "model")
    run.write_config(_as_stored(config, run))
    inventory.write(run.path)
    run.write_history([])
    _save(loop, run)
    log.info(f"Run: {short(run.path)}")


def _note_resume(run: Folder, config: TrainConfig, loop: Loop, entry: dict[str, Any]) -> None:
    progress = loop.progress
    resume: dict[str, Any] = {
        "started": now(),
        "step": progress.step,
        "ranks": loop.ranks.count,
        "changed": resuming.changed_settings(run, config),
        **entry,
    }
    if "trainer.epochs" in resume["changed"] and loop.schedule.spans_the_run:
        resume["stretched"] = True
        log.info("The learning-rate schedule spans the run, so it is stretched to the new epochs.")
    run.note(resumes=[*run.record["resumes"], resume])
    run.write_config(_as_stored(config, run))
    log.info(f"Resuming {short(run.path)} at step {progress.step}, after epoch {progress.epoch}.")


def _run_loop(
    loop: Loop, run: Folder, config: TrainConfig, warnings: Sequence[str], logger: Logger | None
) -> TrainrigError | None:
    """Returns what cut the run short, if all ranks know of it."""
    ranks = loop.ranks
    ending: TrainrigError | None
    try:
        if ranks.is_first:
            with logging_to(run, loop, logger) as reporter:
                stop = loop.run(run.path, partial(_save, loop, run), reporter)
        else:
            stop = loop.run(run.path, lambda: None)
        ending = _stopped(stop, loop, run) if stop else None
    except DivergedError as error:
        ending = error
    if ranks.is_first and not ending:
        finish(loop, run, warnings, report=config.report)
    elif ranks.is_first and loop.best_tensors:
        keep_best_model(loop, run)
    return ending


def _stopped(number: int, loop: Loop, run: Folder) -> Stopped:
    advice = loop.ranks.from_first(run.way_on() if loop.ranks.is_first else None)
    return Stopped(f"{signal.strsignal(number)}: saved at step {loop.step}. {advice}", number)


def _save(loop: Loop, run: Folder) -> None:
    save_checkpoint(run.path, loop.progress.step, loop.state(), loop.settings.keep_checkpoints)


def _as_stored(config: TrainConfig, run: Folder) -> dict[str, Any]:
    """Trust is given by whoever opens a run, never by the run."""
    return config.model_dump(mode="json", exclude={"trust"}) | {
        "runs_dir": str(absolute(config.runs_dir)),
        "run_dir": str(run.path),
    }
