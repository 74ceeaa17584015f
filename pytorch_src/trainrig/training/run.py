"""A training from beginning to end: open, split, fit, calibrate, save and report."""

import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainrig.compute import hardware
from trainrig.compute.ranks import Ranks, on_ranks
from trainrig.compute.signals import StopRequest, stoppable
from trainrig.config.compose import UserSettings
from trainrig.config.schema import STEP_KEYS, TrainConfig
from trainrig.data import Loader
from trainrig.data.threads import idle_cores
from trainrig.errors import DataError, Stopped, TrainrigError
from trainrig.formatting import listed
from trainrig.io.files import absolute
from trainrig.monitoring.reference import summarise
from trainrig.predictor import Predictor, storage
from trainrig.predictor.evaluation import evaluate
from trainrig.predictor.storage import save_code
from trainrig.report.summary import summary
from trainrig.runs.folder import REPORT, START_AGAIN, Folder, now, software
from trainrig.runs.inventory import RecordInventory, account, in_words, warn_of_gaps
from trainrig.tasks.curves import for_metrics_only
from trainrig.tasks.events import write_events
from trainrig.tasks.hooks import unit_of
from trainrig.terminal import collected_warnings, log, short
from trainrig.training.fine_tuning import FineTuned
from trainrig.training.fit import calibrate, finish_model, splits_of
from trainrig.training.known_records import keep_known_records, write_suspects
from trainrig.training.leaks import find_leaks
from trainrig.training.logs import Tracking, logging_to
from trainrig.training.loop import (
    DivergedError,
    Loop,
    choose_monitor,
    load_checkpoint,
    save_checkpoint,
    snapshot,
)
from trainrig.training.preparation import check_categories, open_loader, planned, split
from trainrig.training.start import Resumed, Start

if TYPE_CHECKING:
    from lightning_fabric.loggers import Logger


def train(
    config: TrainConfig,
    resume: Folder | None = None,
    users: UserSettings | None = None,
    command: Sequence[str] | None = None,
) -> Folder:
    """Train into a new run, or go on with `resume`, on as many processes as the config asks.

    Given what the `users` chose, the rules of `model=auto` choose the rest. The run notes the
    `command` that began it, by default this process's own.
    """
    work = partial(_train, config, resume, users, list(command or sys.argv))
    return on_ranks(config.trainer.devices, work)


def _train(
    config: TrainConfig,
    resume: Folder | None,
    users: UserSettings | None,
    command: list[str],
    ranks: Ranks,
) -> Folder:
    with _Job(resume, command, ranks) as job:
        device = hardware.choose_device(config.trainer.accelerator, ranks)
        start = job.start(config)

        # Open.
        config, draft = planned(config, users) if users else (config, None)
        config, opened = open_loader(start.settle(_on_hardware(config, ranks)), draft)

        # Split.
        loader = split(config, opened, start.recipe(opened))
        inventory = _take_inventory(loader, ranks)

        # Fit: in one call, and then by gradient steps if there is a parameter to train.
        config, predictor = start.predictor(config, loader, device)
        check_categories(predictor, loader)
        monitor = choose_monitor(config.trainer.monitor, predictor.to(device), loader)
        loop = None
        if predictor.takes_steps:
            loop = Loop(config, predictor, loader, ranks, monitor, start.checkpoint)
        run = job.begin(config, start, predictor, loader, inventory, loop)
        ending = job.take_steps(loop) if loop else None
        tensors = loop.best_tensors if loop else storage.tensors_of(predictor)

        if device.type == "cpu":
            job.enter_context(idle_cores())
        if ranks.is_first and (tensors or not ending):
            # Calibrate and save, with the model as inference will load it.
            predictor = storage.restore(storage.describe(predictor), tensors).to(device)
            if loop and not ending:
                finish_model(predictor, loader, config.seed)
            calibrate(predictor, loader)
            keep_known_records(predictor, loader)
            predictor.reference = summarise(predictor, loader)
            storage.save_model(predictor, run.path / "model")
            kept = {"monitor": monitor.key, "maximised": monitor.maximised}
            run.note(best=kept | (loop.progress.best if loop else {}))
        if ending:
            job.end_with(ending)

        # Report.
        if ranks.is_first:
            _report(job, config, predictor, loader, loop)
        return run


class _Job(ExitStack):
    """What surrounds the stages: stop signals, warnings, and the run's folder with its record."""

    run: Folder
    _logger: "Logger | None" = None

    def __init__(self, resume: Folder | None, command: list[str], ranks: Ranks) -> None:
        super().__init__()
        self._resume, self._command, self._ranks = resume, command, ranks
        advice = resume.way_on if resume else lambda: START_AGAIN
        self._stop: StopRequest = self.enter_context(stoppable(advice, impatient=ranks.count == 1))
        self.callback(torch.set_num_threads, torch.get_num_threads())  # For a sweep's next job.
        self._at_last = self.enter_context(ExitStack())
        self.warnings = self.enter_context(collected_warnings())

    def start(self, config: TrainConfig) -> Start:
        """Claim the run's folder, and return what the run starts from."""
        ranks = self._ranks
        if resume := self._resume:
            if ranks.is_first:
                self.enter_context(resume.locked())
            checkpoint = load_checkpoint(resume.path) if ranks.is_first else None
            return Resumed(resume, ranks.from_first(checkpoint))
        if ranks.is_first:
            Folder.refuse_used(config.run_dir, "training")
        return FineTuned() if config.init_from else Start()

    def begin(
        self,
        config: TrainConfig,
        start: Start,
        predictor: Predictor,
        loader: Loader,
        inventory: RecordInventory,
        loop: Loop | None,
    ) -> Folder:
        """Write all that a resume needs. From here on, a stop signal waits for a checkpoint."""
        self.pass_signals_to(loop)
        if config.callbacks and not loop:
            log.warning(f"The model takes no steps, so {listed(config.callbacks)} is never called.")
        if not self._ranks.is_first:
            self.run = self._ranks.from_first(None)
            return self.run
        parent = Path(config.runs_dir, config.name)
        self.run = run = self._resume or Folder.create(config.run_dir, parent, "training")
        stored = _as_stored(config, run, takes_steps=loop is not None)
        machine = hardware.describe(predictor.device, self._ranks)
        entry = {"started": now(), "command": self._command, "hardware": machine}
        if not self._resume:
            self.enter_context(run.locked())
            facts = _facts(predictor, loader, inventory)
            run.begin("training", seed=config.seed, **entry, **facts, resumes=[], config=stored)
        tracking = self.enter_context(Tracking(config.logger, run))
        self.enter_context(run.running(self.warnings))
        self.enter_context(self._stop.explained(run.way_on))
        notes = start.notes(config, loader)
        run.write_config(stored)
        if self._resume:
            _note_resume(run, loop, entry | notes | {"ranks": self._ranks.count})
        else:
            run.note(**notes)
            save_code(config.model_dump(), run.path / "model")
            inventory.write(run.path)
            run.write_history([])
            save_checkpoint(run.path, 0, loop.state() if loop else snapshot(predictor, {}), keep=1)
            log.info(f"Run: {short(run.path)}")
        self._logger = tracking.start()
        return self._ranks.from_first(run)

    def pass_signals_to(self, loop: Loop | None) -> None:
        """Let a stop signal end `loop` after its step, and interrupt nothing else."""
        self._stop.defer_to(partial(setattr, loop, "signal") if loop else lambda _: None)

    def take_steps(self, loop: Loop) -> TrainrigError | None:
        """Run the loop. Return what cut it short, which all ranks then know of."""
        run, ranks = self.run, self._ranks

        def save() -> None:
            if ranks.is_first:
                save_checkpoint(run.path, loop.step, loop.state(), loop.settings.keep_checkpoints)

        try:
            if ranks.is_first:
                with logging_to(run, loop, self._logger) as reporter:
                    number = loop.run(run.path, save, reporter)
            else:
                number = loop.run(run.path, save)
        except DivergedError as error:
            return error
        if not number:
            return None
        advice = ranks.from_first(run.way_on() if ranks.is_first else None)
        return Stopped(f"{signal.strsignal(number)}: saved at step {loop.step}. {advice}", number)

    def end_with(self, ending: TrainrigError) -> None:
        """Raise `ending`. No rank leaves before the first has noted it."""
        self._at_last.callback(self._ranks.wait_for_all)
        raise ending


def _on_hardware(config: TrainConfig, ranks: Ranks) -> TrainConfig:
    """Choose the kernels and the threads, and return the config with what is really used."""
    hardware.use_deterministic_kernels(config.trainer.deterministic)
    threads = hardware.use_threads(config.trainer.threads, ranks)
    trainer = config.trainer.model_copy(update={"devices": ranks.count, "threads": threads})
    return config.model_copy(update={"trainer": trainer})


def _take_inventory(loader: Loader, ranks: Ranks) -> RecordInventory:
    inventory, data = RecordInventory.of(loader), account(loader)
    if len(set(ranks.gather(inventory.fingerprint))) > 1:
        raise DataError(f"The ranks do not all find the same records in {data['location']}.")
    place = f" in {short(loader.source.location)}" if loader.source.location else ""
    log.info(f"Records{place}: {in_words(data['records'])}")
    warn_of_gaps(data)
    loader.warn_of_traps()
    return inventory


def _facts(predictor: Predictor, loader: Loader, inventory: RecordInventory) -> dict[str, Any]:
    """Return the entries of a new `run.json` on the software, the data and the score."""
    name, task = predictor.task.score, predictor.task
    return software() | {
        "data": account(loader) | {"fingerprint": inventory.fingerprint},
        "score": {"name": name, "unit": unit_of(task, name), "maximised": name in task.maximised},
    }


def _as_stored(config: TrainConfig, run: Folder, *, takes_steps: bool) -> dict[str, Any]:
    """Trust is given by whoever opens a run, never by the run."""
    stored = config.model_dump(mode="json", exclude={"trust"})
    for key in () if takes_steps else STEP_KEYS:
        block, _, name = key.rpartition(".")
        del (stored[block] if block else stored)[name]
    return stored | {"runs_dir": str(absolute(config.runs_dir)), "run_dir": str(run.path)}


def _note_resume(run: Folder, loop: Loop | None, entry: dict[str, Any]) -> None:
    entry = entry | {"step": loop.step if loop else 0}
    if loop and "trainer.epochs" in entry["changed"] and loop.schedule.spans_the_run:
        entry["stretched"] = True
        log.info("The learning-rate schedule spans the run, so it is stretched to the new epochs.")
    run.note(resumes=[*run.record["resumes"], entry])
    place = f" at step {loop.step}, after epoch {loop.progress.epoch}" if loop else ""
    log.info(f"Resuming {short(run.path)}{place}.")


def _report(
    job: _Job, config: TrainConfig, predictor: Predictor, loader: Loader, loop: Loop | None
) -> None:
    """Score the finished model, and say how it did: on the terminal, and perhaps as a page."""
    run = job.run
    for caution in predictor.cautions():
        log.warning(caution)
    subsets = splits_of(loader, "test", "val") or splits_of(loader, "train")
    (name, first), *others = subsets.items()
    evaluations = {name: (shown := evaluate(predictor, first))}
    with for_metrics_only(predictor.task):
        evaluations |= {other: evaluate(predictor, subset) for other, subset in others}
    run.note(scores={name: evaluation.scores() for name, evaluation in evaluations.items()})
    run.note(leaks=find_leaks(config, predictor, loader, name, job.pass_signals_to))
    write_events(run.path, loader.source, shown.outputs)
    suspects = write_suspects(run.path, predictor, loader)
    if config.report:
        from trainrig.report.baselines import learned_baseline
        from trainrig.report.importance import permutation_importance
        from trainrig.report.run import report_on

        training = splits_of(loader, "train")["train"]
        learned = None if name == "train" else learned_baseline(predictor, training, subsets[name])
        seen = (loop.progress.epoch if loop else 1) * len(loader.indices)
        run.note(rival=learned, importance=permutation_importance(predictor, subsets[name], seen))
        report_on(run, predictor.task, loader.source, evaluations, job.warnings, suspects)
    else:
        run.note(rival=None, importance=None)
        (run.path / REPORT).unlink(missing_ok=True)  # It would be of the run before its resume.

    log.info(f"{loop.outcome() if loop else 'The model was fitted in one call.'}\n")
    lines = summary(predictor.task, run.record, name, shown, loader.source)
    run.note(summary=lines)
    for line in lines:
        log.info(line)
    if config.report:
        log.info(f"Report: {short(run.path / REPORT)}")
