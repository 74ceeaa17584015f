"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from trainrig.compute.device_batches import DeviceBatches
from trainrig.compute.ranks import Ranks
from trainrig.config.schema import TrainConfig
from trainrig.data import Batch, Loader
from trainrig.data.plan import in_batches, share_of
from trainrig.errors import ConfigError, RunError
from trainrig.formatting import suggestion
from trainrig.predictor import Predictor, evaluation, saving
from trainrig.training.progress import Monitor, Progress
from trainrig.training.schedule import Schedule
from trainrig.training.update import Updater


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} The last good checkpoint is kept. Try a new run with a lower "
            "optimizer.args.lr, or with trainer.gradient_clip."
        )


class Loop:
    """Trains `predictor` on this rank, from the start or from a checkpoint's `state`."""

    def __init__(
        self,
        config: TrainConfig,
        predictor: Predictor,
        loader: Loader,
        ranks: Ranks,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.settings, self.predictor, self.ranks = config.trainer, predictor, ranks
        self.training = DeviceBatches(loader, predictor, self.settings.resident_gb)
        validation = loader.subset("val")
        self.validation = (
            DeviceBatches(validation, predictor, self.settings.resident_gb) if validation else None
        )
        self.monitor = self._choose_monitor()
        self.steps_per_epoch = math.ceil(len(loader) / self.settings.accumulate)

        self.updater = Updater(predictor, config, ranks)
        self.schedule = Schedule(
            config.lr_scheduler,
            self.updater.optimizer,
            self.monitor,
            self.settings.epochs,
            self.steps_per_epoch,
        )
        self.progress = Progress(**state["progress"]) if state else Progress()
        self.best_tensors: dict[str, torch.Tensor] = state["best_tensors"] if state else {}
        if state:
            self.schedule.replay(self.progress)
            self.updater.load_state(state)
        self._saved_at = time.monotonic()
        self.signal = 0
        """Set this to a signal's number, on any rank, to stop all ranks after the step."""

    @property
    def has_stalled(self) -> bool:
        patience = self.settings.early_stopping or math.inf
        return self.progress.epoch - self.progress.last_gain >= patience

    @property
    def is_done(self) -> bool:
        return self.progress.epoch >= self.settings.epochs or self.has_stalled

    def run(self, on_step: Callable[[bool], None], save: Callable[[], None]) -> int:
        """Train until done, or return the signal that stopped it.

        `on_step` is told whether the step finished an epoch. `save` writes a checkpoint.
        """
        progress, rank, ranks = self.progress, self.ranks.rank, self.ranks.count
        while not self.is_done:
            self.predictor.train()
            self.training.loader.set_epoch(progress.epoch)
            steps = in_batches(self.training.loader.plan(), self.settings.accumulate)
            steps = steps[progress.step % self.steps_per_epoch :]
            batches = self.training.batches([share_of(b, rank, ranks) for s in steps for b in s])
            for plan in steps:
                signal, is_due = self._step(plan, batches)
                if plan is steps[-1]:
                    self._finish_epoch()
                on_step(plan is steps[-1])
                if signal or is_due or self.is_done:
                    self._require_finite_weights()
                    save()
                    self._saved_at = time.monotonic()
                if signal and not self.is_done:
                    return signal
        return 0

    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        return {
            "predictor": saving.describe(self.predictor),
            "tensors": saving.tensors_of(self.predictor),
            "best_tensors": self.best_tensors,
            "progress": asdict(self.progress),
            **self.updater.state(),
        }

    def _step(self, plan: Sequence[np.ndarray], batches: Iterator[Batch]) -> tuple[int, bool]:
        """Returns the signal to stop for, and whether a checkpoint is due. All ranks agree."""
        progress, every = self.progress, self.settings.checkpoint_every_steps
        loss, count = self.updater.find_gradients(progress.step, plan, batches)
        is_late = time.monotonic() - self._saved_at > self.settings.checkpoint_every_seconds
        signal = self.signal
        loss, count, late, signals, stopping = self.ranks.add_up(
            [loss, count, is_late, signal, bool(signal)]
        )
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss is {'NaN' if math.isnan(loss) else 'infinite'} at step "
                f"{progress.step + 1}, in epoch {progress.epoch + 1}."
            )
        self.updater.apply(sum(map(len, plan)), count)
        self.schedule.after_step()
        progress.step += 1
        progress.loss += loss
        progress.count += count
        is_due = late > 0 or (every is not None and progress.step % every == 0)
        return int(signals // (stopping or 1)), is_due

    def _require_finite_weights(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.updater.parameters):
            raise DivergedError(f"The weights are NaN or infinite after step {self.progress.step}.")

    def _finish_epoch(self) -> None:
        progress = self.progress
        line = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "lr": float(self.updater.optimizer.param_groups[0]["lr"]),
            "train/loss": progress.loss / (progress.count or 1),
            **self._validate(),
        }
        if not all(map(math.isfinite, line.values())):
            raise DivergedError(f"Validation gives NaN or infinity after step {progress.step}.")
        if (key := self.monitor.key) not in line:
            raise ConfigError(f"the validation records give no {key}.", "trainer.monitor")
        if self.validation is None:
            self._require_finite_weights()
        progress.finish_epoch(line, self.monitor, self.settings.min_delta)
        if progress.best_epoch == progress.epoch:
            self.best_tensors = saving.tensors_of(self.predictor)
        self.schedule.after_epoch(line)

    def _validate(self) -> dict[str, float]:
        """Ranks take whole batches in turn, so that their number changes nothing."""
        if self.validation is None:
            return {}
        self.ranks.share_buffers(self.predictor.model)
        batches = self.validation.batches(self.ranks.my_turns(self.validation.loader.plan()))
        mine = evaluation.apply(self.predictor, batches, full=False)
        found = evaluation.combine(
            self.predictor.task, evaluation.interleave(self.ranks.gather(mine))
        )
        scores = {"loss": 0.0, "records": len(found.ids)} | found.metrics
        return {f"val/{name}": value for name, value in scores.items()}

    def _choose_monitor(self) -> Monitor:
        """One batch shows which metrics there are, and that model and task fit each other."""
        feed, task = self.validation or self.training, self.predictor.task
        trial = evaluation.try_out(self.predictor, feed.batches(feed.loader.plan()[:1]))
        metrics = [*trial.metrics, *task.maximised, "loss"]
        name = self.settings.monitor.removeprefix("val/").removeprefix("val_")
        if self.settings.monitor == "train/loss":
            return Monitor("train/loss")
        if name not in metrics:
            advice = suggestion(name, metrics)
            raise ConfigError(f"there is no metric '{name}'. {advice}", "trainer.monitor")
        if self.validation is None or not self._can_validate(self.validation.loader):
            return Monitor("train/loss")
        return Monitor(f"val/{name}", name in task.maximised)

    def _can_validate(self, validation: Loader) -> bool:
        """It cannot if every validation record is of a class that training lacks."""
        scaling, columns = self.predictor.scaling, validation.records.columns
        unseen = [
            scaling.unseen(name, columns[name][validation.indices])
            for name in self.predictor.recipe.targets
            if name in columns
        ]
        return not any(len(flags) and flags.all() for flags in unseen)
