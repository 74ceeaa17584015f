"""How far a training has come, and the learning-rate schedule that follows from that."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainrig.config.factory import build, parameters
from trainrig.config.schema import SchedulerSpec


@dataclass(frozen=True)
class Monitor:
    """The key of `metrics.jsonl` that picks the best epoch, stops early and detects a plateau."""

    key: str
    maximised: bool = False


@dataclass
class Progress:
    step: int = 0
    """Optimizer steps taken. Every epoch has the same number, so this tells the next batch."""
    loss: float = 0.0
    count: float = 0.0
    """The sum of the training loss in the epoch under way, and its count."""
    terms: dict[str, float] = field(default_factory=dict)
    """The sums of its named terms."""
    logged: dict[str, float] = field(default_factory=dict)
    """What callbacks have logged in the epoch under way."""
    ended: bool = False
    """Whether a callback has stopped the training."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The line of `metrics.jsonl` of each finished epoch."""
    best_epoch: int = 0
    last_gain: int = 0
    """The epoch from which early stopping counts: the last to gain more than `min_delta`."""

    @property
    def epoch(self) -> int:
        """Epochs finished."""
        return len(self.history)

    @property
    def best(self) -> dict[str, Any]:
        return self.history[self.best_epoch - 1]

    def finish_step(self, totals: Mapping[str, float], count: float) -> None:
        self.step += 1
        self.count += count
        for name, total in totals.items():
            if name == "loss":
                self.loss += total
            else:
                self.terms[name] = self.terms.get(name, 0.0) + total

    def mean_losses(self) -> dict[str, float]:
        """Return the training losses of the epoch under way, by their keys in `metrics.jsonl`."""
        totals = {"loss": self.loss} | self.terms if self.step else {}
        return {f"train/{name}": total / (self.count or 1) for name, total in totals.items()}

    def finish_epoch(self, line: dict[str, Any], monitor: Monitor, min_delta: float) -> None:
        def gain_over(epoch: int) -> float:
            change = line[monitor.key] - self.history[epoch - 1][monitor.key]
            return change if monitor.maximised else -change

        self.history.append(line)
        self.loss, self.count, self.terms, self.logged = 0.0, 0.0, {}, {}
        if not self.best_epoch or gain_over(self.best_epoch) > 0:
            self.best_epoch = self.epoch
        if not self.last_gain or gain_over(self.last_gain) > min_delta:
            self.last_gain = self.epoch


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
