"""The learning-rate schedule: per step, per epoch, or on a plateau."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainrig.config.factory import build, parameters
from trainrig.config.schema import SchedulerSpec
from trainrig.training.progress import Monitor, Progress

FILLED_IN = ("optimizer", "T_max", "total_steps", "mode")
"""The arguments that a scheduler gets without the config naming them."""


class Schedule:
    """Steps the config's scheduler. Resume replays it, so it stretches when epochs are added."""

    def __init__(
        self,
        spec: SchedulerSpec | None,
        optimizer: Optimizer,
        monitor: Monitor,
        epochs: int,
        steps_per_epoch: int,
    ) -> None:
        self.monitor = monitor
        self.scheduler: Any = None
        self.interval, self.spans_the_run = "never", False
        if spec is not None:
            length = epochs * (steps_per_epoch if spec.interval == "step" else 1)
            offered: dict[str, Any] = {"T_max": length}
            if "steps_per_epoch" not in spec.args:
                offered["total_steps"] = length
            if "Plateau" in spec.type:
                offered["mode"] = "max" if monitor.maximised else "min"
            spec = _per_group(spec, optimizer)
            if spec.type == "OneCycleLR" and spec.args.get("pct_start") == 1 / length:
                # torch divides by zero where the warm-up is exactly one step.
                spec = spec.with_args(pct_start=1.000001 / length)
            self.scheduler = build(spec, LRScheduler, "lr_scheduler", optimizer, offered=offered)
            filled_in = offered.keys() & parameters(type(self.scheduler)).keys() - spec.args.keys()
            self.spans_the_run = bool(filled_in - {"mode"})
            on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
            self.interval = "plateau" if on_plateau else spec.interval

    def after_step(self) -> None:
        if self.interval == "step":
            self.scheduler.step()

    def after_epoch(self, line: Mapping[str, Any]) -> None:
        if self.interval == "plateau":
            self.scheduler.step(line[self.monitor.key])
        elif self.interval == "epoch":
            self.scheduler.step()

    def replay(self, progress: Progress) -> None:
        with warnings.catch_warnings(action="ignore"):  # The optimizer has taken no step here.
            for _ in range(progress.step):
                self.after_step()
            for line in progress.history:
                self.after_epoch(line)


def _per_group(spec: SchedulerSpec, optimizer: Optimizer) -> SchedulerSpec:
    """Scale a cycle's rates for each parameter group, whose own rate they would overwrite."""
    rates = [group["lr"] for group in optimizer.param_groups]
    if len(rates) == 1 or not rates[0]:
        return spec
    return spec.with_args(
        **{
            name: [spec.args[name] * rate / rates[0] for rate in rates]
            for name in ("max_lr", "base_lr")
            if isinstance(spec.args.get(name), int | float)
        }
    )
