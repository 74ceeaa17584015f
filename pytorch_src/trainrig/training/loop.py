"""The training loop, which fits a predictor by gradient steps, and its checkpoint files.

Those are written atomically, read without running code, and pruned."""

import copy
import io
import math
import pickle
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from trainrig.callbacks import Callback
from trainrig.compute.device_batches import DeviceBatches
from trainrig.compute.ranks import Ranks
from trainrig.config.factory import build
from trainrig.config.schema import Spec, TrainConfig
from trainrig.data import Batch, Loader
from trainrig.data.plan import in_batches, share_of
from trainrig.errors import ConfigError, RunError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import write_bytes
from trainrig.migrations import CHECKPOINT_VERSION, upgrade_checkpoint
from trainrig.predictor import Predictor, evaluation, storage
from trainrig.runs.folder import CHECKPOINTS
from trainrig.terminal import log
from trainrig.training.optimizer import Monitor, Progress, Schedule, Updater, set_mode


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} The last good checkpoint is kept. Try a new run with a lower "
            "optimizer.args.lr, or with trainer.gradient_clip."
        )


class Loop:
    """Trains `predictor` on this rank, from the start or from a checkpoint's `state`.

    It is the `Run` that callbacks are given.
    """

    folder: Path

    def __init__(
        self,
        config: TrainConfig,
        predictor: Predictor,
        loader: Loader,
        ranks: Ranks,
        monitor: Monitor,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.settings, self.predictor, self.ranks = config.trainer, predictor, ranks
        self.model, self.task, self.is_first = predictor.model, predictor.task, ranks.is_first
        self.callbacks = build_callbacks(config.callbacks)
        self.training = DeviceBatches(loader, predictor, self.settings.resident_gb)
        validation = loader.subset("val")
        self.validation = (
            DeviceBatches(validation, predictor, self.settings.resident_gb) if validation else None
        )
        self._turns = cache(lambda split: ranks.my_turns(split.loader.plan()))
        self.monitor = monitor
        self.steps_per_epoch = math.ceil(len(loader) / self.settings.accumulate)

        self.updater = Updater(predictor, config, ranks)
        self.optimizer, self._groups = self.updater.optimizer, config.optimizer.groups
        epochs = self.settings.epochs
        self.schedule = Schedule(
            config.lr_scheduler, self.optimizer, self.monitor, epochs, self.steps_per_epoch
        )
        self.progress = Progress(**state["progress"]) if state else Progress()
        self.best_tensors: dict[str, torch.Tensor] = state["best_tensors"] if state else {}
        self._stored_callbacks = state.get("callbacks", {}) if state else {}
        if state:
            self.schedule.replay(self.progress)
            stretched = self.schedule.spans_the_run and state.get("epochs") != epochs
            self.updater.load_state(state, keep_rates=stretched)
        self.epoch = self.progress.epoch + 1
        self.losses: Mapping[str, float] = {}
        self.signal = 0
        """Set this to a signal's number, on any rank, to stop all ranks after the step."""
        self._hooks: list[Callback] = []
        self._logged, self._wants_stop = self.progress.logged, False
        self._saved_at = time.monotonic()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def metrics(self) -> Mapping[str, float]:
        return self.progress.history[-1] if self.progress.history else {}

    def log(self, name: str, value: SupportsFloat) -> None:
        if name in ("epoch", "step") or not math.isfinite(value):
            why = "is the loop's own" if math.isfinite(value) else "is NaN or infinite"
            raise RunError(f"A callback logs '{name}' at step {self.step}, which {why}.")
        self._logged[name] = value if type(value) is int else float(value)

    def stop(self) -> None:
        self._wants_stop = True

    @property
    def has_stalled(self) -> bool:
        patience = self.settings.early_stopping or math.inf
        return self.progress.epoch - self.progress.last_gain >= patience

    @property
    def is_done(self) -> bool:
        return (
            self.progress.ended or self.progress.epoch >= self.settings.epochs or self.has_stalled
        )

    def outcome(self) -> str:
        """Say why the finished loop ended, if that was early, and which epoch it kept."""
        progress, key = self.progress, self.monitor.key
        kept = f"Kept epoch {progress.best_epoch} of {progress.epoch}, by {key}."
        if self.has_stalled and progress.epoch < self.settings.epochs:
            return (
                f"Stopped early: {key} has not improved for {progress.epoch - progress.last_gain} "
                f"epochs (trainer.early_stopping).\n{kept}"
            )
        stopped = f"A callback stopped the training at step {progress.step}.\n"
        return stopped * progress.ended + kept

    def position(self) -> dict[str, Any]:
        """Return the start of a logged line: epoch, step, and the learning rate of each group."""
        names = ["lr", *(f"lr/{','.join(group.match)}" for group in self._groups)]
        rates = zip(names, self.optimizer.param_groups, strict=False)
        return {"epoch": self.epoch, "step": self.step} | {n: float(g["lr"]) for n, g in rates}

    def start(self, folder: Path, *reporters: Callback) -> None:
        """Start the config's callbacks, and after them this rank's `reporters`."""
        self.folder, self._hooks = folder, [*self.callbacks.values(), *reporters]
        for callback in self._hooks:
            callback.on_train_start(self)
        for name, state in self._stored_callbacks.items():
            self.callbacks[name].load_state_dict(state)

    def run(self, folder: Path, save: Callable[[], None], *reporters: Callback) -> int:
        """Train until done and return 0, or return the signal that stopped it.

        `save` writes a checkpoint.
        """
        self.start(folder, *reporters)
        while not self.is_done:
            if signal := self.run_epoch(save):
                return signal
        self.epoch, self._logged = self.progress.epoch, self.progress.history[-1]
        for callback in self._hooks:
            callback.on_train_end(self)
        return 0

    def state(self) -> dict[str, Any]:
        """Return all that a checkpoint holds."""
        return {
            **snapshot(self.predictor, self.best_tensors),
            "progress": asdict(self.progress),
            "epochs": self.settings.epochs,
            "callbacks": states_of(self.callbacks) if self._hooks else {},
            **self.updater.state(),
        }

    def run_epoch(self, save: Callable[[], None]) -> int:
        """Run the rest of the epoch under way. Return the signal that cut the run short, or 0."""
        progress, loader, ranks = self.progress, self.training.loader, self.ranks
        self.epoch, self._logged = progress.epoch + 1, progress.logged
        self.updater.start_epoch()
        loader.set_epoch(progress.epoch)
        steps = in_batches(loader.plan(), self.settings.accumulate)
        steps = steps[progress.step % self.steps_per_epoch :]
        shares = [share_of(batch, ranks.rank, ranks.count) for plan in steps for batch in plan]
        batches = self.training.batches(shares)
        for plan in steps:
            signal, is_due = self._step(plan, batches)
            if plan is steps[-1] or progress.ended:
                self._finish_epoch()
                if self.is_done:
                    signal, is_due = 0, True
            if signal or is_due:
                self._require_finite_weights()
                save()
                self._saved_at = time.monotonic()
            if signal or progress.ended:
                return signal
        return 0

    def _step(self, plan: Sequence[np.ndarray], batches: Iterator[Batch]) -> tuple[int, bool]:
        """Return the signal to stop for, and whether a checkpoint is due. All ranks agree."""
        progress, every = self.progress, self.settings.checkpoint_every_steps
        totals, count = self.updater.find_gradients(progress.step, plan, batches)
        is_due = time.monotonic() - self._saved_at > self.settings.checkpoint_every_seconds
        signal = self.signal
        if self.ranks.count > 1:
            totals, count, is_due, signal = self._agree(totals, count, is_due, signal)
        if not math.isfinite(loss := totals["loss"]):
            raise DivergedError(
                f"The loss is {'NaN' if math.isnan(loss) else 'infinite'} at step "
                f"{progress.step + 1}, in epoch {self.epoch}."
            )
        self.losses = {name: total / (count or 1) for name, total in totals.items()}
        self.updater.finish_gradients(sum(map(len, plan)), count)
        for callback in self._hooks:
            callback.on_before_step(self)
        self.updater.step()
        self.schedule.after_step()
        progress.finish_step(totals, count)
        for callback in self._hooks:
            callback.on_step_end(self)
        self._agree_on_stop()
        return signal, is_due or (every is not None and progress.step % every == 0)

    def _agree(
        self, totals: dict[str, float], count: float, is_due: bool, signal: int
    ) -> tuple[dict[str, float], float, bool, int]:
        """Combine the ranks' results of a step. Only named terms need a second exchange."""
        loss, count, late, signals, stopping, has_terms = self.ranks.add_up(
            [totals.get("loss", 0.0), count, is_due, signal, bool(signal), len(totals) > 1]
        )
        by_rank = self.ranks.gather(totals) if has_terms else []
        terms = {name: sum(t.get(name, 0.0) for t in by_rank) for own in by_rank for name in own}
        return terms | {"loss": loss}, count, late > 0, int(signals // (stopping or 1))

    def _agree_on_stop(self) -> None:
        if self.callbacks and self.ranks.add_up([self._wants_stop])[0]:
            self.progress.ended = True

    def _require_finite_weights(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.updater.parameters):
            raise DivergedError(f"The weights are NaN or infinite after step {self.step}.")

    def _finish_epoch(self) -> None:
        progress = self.progress
        for callback in self._hooks:
            callback.on_validation_start(self)
        line = self.position() | progress.mean_losses() | self._validate() | progress.logged
        if not all(map(math.isfinite, line.values())):
            raise DivergedError(f"Validation gives NaN or infinity after step {progress.step}.")
        if (key := self.monitor.key) not in line:
            raise ConfigError(f"the validation records give no {key}.", "trainer.monitor")
        if self.validation is None:
            self._require_finite_weights()
        progress.finish_epoch(line, self.monitor, self.settings.min_delta)
        self._logged = line
        if progress.best_epoch == progress.epoch:
            self.best_tensors = storage.tensors_of(self.predictor)
        for callback in reversed(self._hooks):
            callback.on_validation_end(self)
        self.schedule.after_epoch(line)
        for callback in self._hooks:
            callback.on_epoch_end(self)
        self._agree_on_stop()
        if progress.epoch == 1:
            states_of(self.callbacks)  # A state that cannot be saved should not wait for the end.

    def _validate(self) -> dict[str, float]:
        scores = self._score(self.validation) if self.validation else {}
        return {f"val/{name}": value for name, value in scores.items()}

    def _score(self, split: DeviceBatches) -> dict[str, float]:
        """Ranks take whole batches in turn, so that their number changes nothing."""
        self.ranks.share_buffers(self.model)
        set_mode(self.predictor, training=False)
        batches = split.batches(self._turns(split))
        mine = evaluation.apply(self.predictor, batches, full=False)
        found = evaluation.combine(self.task, evaluation.interleave(self.ranks.gather(mine)))
        return {"loss": 0.0, "records": len(found.ids)} | found.metrics


def choose_monitor(asked: str, predictor: Predictor, loader: Loader) -> Monitor:
    """Return the metric to go by. One batch shows which there are, and that model and task fit."""
    validation, task = loader.subset("val"), predictor.task
    tried = copy.copy(loader if validation is None else validation)
    tried.options = tried.options.model_copy(update={"num_workers": 0})  # Not for one batch.
    trial = evaluation.try_out(predictor, tried.batches(tried.plan()[:1]))
    metrics = [*trial.metrics, *task.maximised, "loss"]
    name = asked.removeprefix("val/").removeprefix("val_")
    if asked == "train/loss":
        return Monitor("train/loss")
    if name not in metrics:
        advice = suggestion(name, metrics)
        raise ConfigError(f"there is no metric '{name}'. {advice}", "trainer.monitor")
    if validation is None or _has_only_unseen_classes(predictor, validation):
        return Monitor("train/loss")
    return Monitor(f"val/{name}", name in task.maximised)


def _has_only_unseen_classes(predictor: Predictor, validation: Loader) -> bool:
    columns = validation.records.columns
    unseen = [
        predictor.scaling.unseen(name, columns[name][validation.indices])
        for name in predictor.recipe.targets
        if name in columns
    ]
    return any(len(flags) and flags.all() for flags in unseen)


def build_callbacks(specs: Mapping[str, Spec]) -> dict[str, Callback]:
    callbacks = {name: build(spec, Callback, f"callbacks.{name}") for name, spec in specs.items()}
    hooks = [member for member in vars(Callback) if member.startswith("on_")]
    for name, callback in callbacks.items():
        if unknown := [m for m in dir(callback) if m.startswith("on_") and m not in hooks]:
            log.warning(
                f"The callback '{name}' has {listed(unknown)}, which the loop never calls. "
                f"The hooks are: {listed(hooks)}."
            )
    return callbacks


def states_of(callbacks: Mapping[str, Callback]) -> dict[str, Any]:
    """Return each callback's state, after checking that a resume could load it."""
    states = {name: callback.state_dict() for name, callback in callbacks.items()}
    for name, state in states.items():
        content = io.BytesIO()
        try:
            torch.save(state, content)
            content.seek(0)
            torch.load(content, map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise ConfigError(
                "a checkpoint cannot hold its state_dict(). Use tensors and plain Python values, "
                "and no NumPy values or other objects.",
                f"callbacks.{name}",
            ) from error
    return states


def snapshot(predictor: Predictor, best_tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the part of a checkpoint that every run has, whether or not it takes steps."""
    return {
        "predictor": storage.describe(predictor),
        "tensors": storage.tensors_of(predictor),
        "best_tensors": best_tensors,
    }


def save_checkpoint(run: Path, step: int, state: dict[str, Any], keep: int) -> None:
    content = io.BytesIO()
    torch.save({"format_version": CHECKPOINT_VERSION, **state}, content)
    folder = run / CHECKPOINTS
    folder.mkdir(exist_ok=True)
    write_bytes(folder / f"step-{step:09d}.pt", content.getbuffer())
    for old in [*_checkpoints(run)[:-keep], *folder.glob(".*.partial")]:
        old.unlink()


def load_checkpoint(run: Path) -> dict[str, Any]:
    """Return the newest checkpoint. If it is damaged, it is for the user to fall back."""
    if not (paths := _checkpoints(run)):
        raise RunError(f"{run / CHECKPOINTS} holds no checkpoint, so the run cannot be resumed.")
    try:
        with zipfile.ZipFile(paths[-1]) as archive:
            if any(member.compress_type for member in archive.infolist()):
                raise RunError(
                    f"The checkpoint {paths[-1]} is compressed, so trainrig did not write it."
                )
            if archive.testzip():
                raise zipfile.BadZipFile
        state = torch.load(paths[-1], map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise RunError(
            f"The checkpoint {paths[-1]} holds pickled objects, which could run code. "
            "It was not loaded."
        ) from None
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        advice = f" Delete it to go on from {paths[-2].name}." if len(paths) > 1 else ""
        raise RunError(f"The checkpoint {paths[-1]} is damaged or cut short.{advice}") from error
    upgrade_checkpoint(state if isinstance(state, dict) else {}, paths[-1])
    return state


def _checkpoints(run: Path) -> list[Path]:
    return sorted((run / CHECKPOINTS).glob("step-*.pt"))
