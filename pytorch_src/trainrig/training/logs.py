"""A run's progress, told to the terminal, `metrics.jsonl`, `steps.jsonl` and a plug-in logger."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

from trainrig.callbacks import Callback, Run
from trainrig.config.factory import build
from trainrig.config.overrides import flatten
from trainrig.config.schema import Spec
from trainrig.formatting import measured
from trainrig.runs.folder import STEPS, Folder
from trainrig.tasks.hooks import unit_of
from trainrig.terminal import is_interactive, log, progress_bar
from trainrig.training.loop import Loop

if TYPE_CHECKING:  # Importing Fabric takes as long as importing torch.
    from lightning_fabric.loggers import Logger

SECONDS_BETWEEN_LINES = 2.0


@contextmanager
def logging_to(folder: Folder, loop: Loop, logger: "Logger | None") -> Iterator[Callback]:
    """Yield the callback that reports on `loop`, and close its bar afterwards."""
    with progress_bar("Training", loop.settings.epochs * loop.steps_per_epoch) as update_bar:
        yield ProgressLog(folder, loop, logger, update_bar)


class ProgressLog(Callback):
    """Writes each line to its file and the logger. A terminal gets a bar, a log file some lines."""

    def __init__(
        self, folder: Folder, loop: Loop, logger: "Logger | None", update_bar: Callable[..., None]
    ) -> None:
        self.folder, self.loop, self.logger, self.update_bar = folder, loop, logger, update_bar
        self.every, self.has_bar = loop.settings.log_every_steps, is_interactive()
        self.note, self.printed_at = "", -SECONDS_BETWEEN_LINES

    def on_train_start(self, run: Run) -> None:
        """Drop the lines that a killed run wrote after its last checkpoint."""
        self.folder.write_history(self.loop.progress.history)
        if (self.folder.path / STEPS).exists():
            kept = [line for line in self.folder.read_lines(STEPS) if line["step"] <= run.step]
            self.folder.write_history(kept, STEPS)

    def on_step_end(self, run: Run) -> None:
        if self.every and run.step % self.every == 0:
            losses = {f"step/{name}": value for name, value in run.losses.items()}
            line = self.loop.position() | losses | self.loop.progress.logged
            self.folder.add_to_history(line, STEPS)
            self._publish(line, f"step {run.step}  loss {measured(run.losses['loss'])}")
        if self.has_bar:
            self.update_bar(run.step, self.note)

    def on_epoch_end(self, run: Run) -> None:
        line, score = dict(run.metrics), run.task.score
        self.folder.add_to_history(line)
        units = {"train/loss": "", "val/loss": "", f"val/{score}": unit_of(run.task, score)}
        scores = [f"{key} {measured(line[key], units[key])}" for key in units if key in line]
        self._publish(line, "  ".join(scores))

    def on_train_end(self, run: Run) -> None:
        self.folder.write_history(self.loop.progress.history)  # With what was logged just now.

    def _publish(self, line: dict[str, float], summary: str) -> None:
        loop = self.loop
        if self.logger:
            self.logger.log_metrics({k: v for k, v in line.items() if k != "step"}, loop.step)
        self.note = f"epoch {loop.epoch}/{loop.settings.epochs}  {summary}"
        is_due = loop.is_done or time.monotonic() > self.printed_at + SECONDS_BETWEEN_LINES
        if is_due and loop.step and not self.has_bar:
            log.info(self.note)
            self.printed_at = time.monotonic()


class Tracking:
    """A run's logger, from before its first step until `run.json` tells how the run has ended."""

    def __init__(self, spec: Spec | None, folder: Folder) -> None:
        self.spec, self.folder = spec, folder
        self.logger: Logger | None = None

    def start(self) -> "Logger | None":
        if self.spec:
            from lightning_fabric.loggers import Logger, TensorBoardLogger

            offered = {"root_dir": str(self.folder.path), "name": "logs", "version": ""}
            self.logger = build(self.spec, Logger, "logger", offered=offered)
            if not isinstance(self.logger, TensorBoardLogger):
                with suppress(NotImplementedError):  # As Fabric's CSVLogger raises.
                    self.logger.log_hyperparams(self._settings())
        return self.logger

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.logger:
            self._finish(self.logger)

    def _finish(self, logger: "Logger") -> None:
        from lightning_fabric.loggers import TensorBoardLogger

        record = self.folder.record
        is_finished = record["status"] == "finished"
        # The kept epoch's validation scores have names of their own, so as not to bend the curves.
        scores = {
            f"{split if split == 'test' else f'best_{split}'}/{name}": value
            for split, found in (record["scores"].items() if is_finished else ())
            for name, value in found["metrics"].items()
            if value is not None
        }
        step = max((line["step"] for line in self.folder.history), default=0)
        if isinstance(logger, TensorBoardLogger):
            # Its table takes the settings only once, together with the scores.
            logger.log_hyperparams(self._settings(), scores, step)
        elif scores:
            logger.log_metrics(scores, step)
        logger.finalize("success" if is_finished else "failed")

    def _settings(self) -> dict[str, Any]:
        """By dotted key. The logger's own are left out, since they may hold a password."""
        config = {
            key: value for key, value in self.folder.record["config"].items() if key != "logger"
        }
        return {
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in flatten(config).items()
        }
