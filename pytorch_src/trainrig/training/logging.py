"""Where a run's progress is told: the terminal, `metrics.jsonl`, and a plug-in logger."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning_fabric.loggers import Logger

from trainrig.formatting import measured
from trainrig.runs.folder import Folder
from trainrig.terminal import is_interactive, log, progress_bar
from trainrig.training.loop import Loop

SECONDS_BETWEEN_LINES = 2.0


@contextmanager
def journal(loop: Loop, run: Folder, logger: Logger | None) -> Iterator[Callable[[bool], None]]:
    """Yield the loop's `on_step`. A terminal gets a bar; a log file gets a line now and then."""
    progress, plain = loop.progress, not is_interactive()
    note, printed_at = "", -SECONDS_BETWEEN_LINES
    run.write_history(progress.history)

    def on_step(finished_epoch: bool) -> None:
        nonlocal note, printed_at
        if finished_epoch:
            line = progress.history[-1]
            run.add_to_history(line)
            if logger:
                logger.log_metrics({k: v for k, v in line.items() if k != "step"}, progress.step)
            note = _summary(loop)
            if plain and (loop.is_done or time.monotonic() > printed_at + SECONDS_BETWEEN_LINES):
                log.info(note)
                printed_at = time.monotonic()
        update(progress.step, note)

    with progress_bar("Training", loop.settings.epochs * loop.steps_per_epoch) as update:
        try:
            yield on_step
        finally:
            if logger:
                logger.finalize("success" if loop.is_done else "failed")


def _summary(loop: Loop) -> str:
    line, task = loop.progress.history[-1], loop.predictor.task
    units = {"train/loss": "", "val/loss": "", f"val/{task.score}": task.unit_of(task.score)}
    scores = [f"{key} {measured(line[key], unit)}" for key, unit in units.items() if key in line]
    return "  ".join([f"epoch {line['epoch']}/{loop.settings.epochs}", *scores])
