"""The optimizer and its step: precision, accumulation, clipping, DDP and the schedule."""

import struct
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainrig.compute.ranks import Ranks
from trainrig.config.factory import build, parameters
from trainrig.config.schema import OptimizerSpec, SchedulerSpec, TrainConfig
from trainrig.data import Batch
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion
from trainrig.optimizers import EAGER
from trainrig.predictor import Predictor
from trainrig.tasks.head import loss_terms
from trainrig.terminal import log

if TYPE_CHECKING:
    from lightning_fabric.plugins import Precision

SCHEDULED = ("lr", "momentum", "betas")


class Objective(nn.Module):
    """The loss of a batch. DDP wraps this, so it synchronises a task's own parameters too."""

    def __init__(self, predictor: Predictor, precision: "Precision | None") -> None:
        super().__init__()
        self.predictor, self.precision = predictor, precision

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], float]:
        """The model runs in the chosen precision. The batch is not cast, and nor is the loss."""
        with self.precision.forward_context() if self.precision else nullcontext():
            output = self.predictor(batch)
        output = self.precision.convert_output(output) if self.precision else output
        return loss_terms(self.predictor.task, output, batch)


class Updater:
    """Makes the same update from a step's batches however many ranks share them."""

    def __init__(self, predictor: Predictor, config: TrainConfig, ranks: Ranks) -> None:
        self.predictor, self.ranks, self.seed = predictor, ranks, config.seed
        self._as_tensor = cache(partial(torch.tensor, device=predictor.device))
        self.clip = config.trainer.gradient_clip
        freeze(predictor, config.trainer.freeze)
        self._frozen_norms = frozen_norms(predictor, config.trainer.freeze)
        self.parameters = [p for p in predictor.parameters() if p.requires_grad]
        self.optimizer = build_optimizer(predictor, config.optimizer)

        device = predictor.device
        self.generator = (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        if config.trainer.compile:
            # This form of the switch reaches the compiler too.
            torch.use_deterministic_algorithms(config.trainer.deterministic, warn_only=True)
            predictor.model.compile()
        self.precision = _precision(str(config.trainer.precision), device)
        self.objective: Any = Objective(predictor, self.precision)
        if ranks.count > 1:
            # DDP regroups its gradients after a process's first step, which would change the
            # order of sums after a resume. Looking for unused parameters turns that off.
            self.objective = DistributedDataParallel(self.objective, find_unused_parameters=True)
        # With nothing for them to do, the wrappers would add a tenth to a small model's step.
        self.is_plain = ranks.count == 1 and not self.precision
        self._forward, self._task = predictor.forward, predictor.task

    def start_epoch(self) -> None:
        set_mode(self.predictor, training=True)
        for norm in self._frozen_norms:
            norm.eval()

    def find_gradients(
        self, step: int, plan: Sequence[np.ndarray], batches: Iterator[Batch]
    ) -> tuple[dict[str, float], float]:
        """Return this rank's summed loss terms and their count.

        `batches` yields this rank's `share_of` each entry of `plan`.
        """
        # Seeded anew at each step, dropout needs no saved state to resume.
        self.generator.manual_seed(zlib.crc32(struct.pack("<3q", self.seed, step, self.ranks.rank)))
        for parameter in self.parameters:
            parameter.grad = None
        weight = self.ranks.count / sum(map(len, plan))  # DDP averages over the ranks.
        totals: dict[str, float] = {}
        count = 0.0
        for indices in plan:
            batch = next(batches)
            share = len(range(self.ranks.rank, len(indices), self.ranks.count))
            if self.is_plain and share > 1:
                terms, terms_count = loss_terms(self._task, self._forward(batch), batch)
                (terms["loss"] * self._as_tensor(weight)).backward()  # An argument imports sympy.
            else:
                with self._syncing(indices is plan[-1]), self._normalising(share):
                    terms, terms_count = self.objective(batch)
                    loss = terms["loss"] * (weight if share else 0.0)
                    self.precision.backward(loss, None) if self.precision else loss.backward()
            if share:
                count += terms_count
                for name, term in terms.items():
                    totals[name] = totals.get(name, 0.0) + term.item()
        return totals, count

    def finish_gradients(self, records: int, count: float) -> None:
        """Turn the gradients from a mean over `records` into one over `count`, and clip them."""
        if count and count != records:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad *= records / count
        if scaler := getattr(self.precision, "scaler", None):
            scaler.unscale_(self.optimizer)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.clip)

    def step(self) -> None:
        self.precision.optimizer_step(self.optimizer) if self.precision else self.optimizer.step()

    def state(self) -> dict[str, Any]:
        precision = self.precision.state_dict() if self.precision else {}
        return {"optimizer": self.optimizer.state_dict(), "precision": precision}

    def load_state(self, state: dict[str, Any], *, keep_rates: bool) -> None:
        """With `keep_rates`, what the schedule has set by now overrides the stored values."""
        keys = SCHEDULED if keep_rates else ()
        groups = self.optimizer.param_groups
        scheduled = [{key: group[key] for key in keys if key in group} for group in groups]
        self.optimizer.load_state_dict(state["optimizer"])
        for group, values in zip(self.optimizer.param_groups, scheduled, strict=True):
            group.update(values)
        if self.precision and state["precision"]:
            self.precision.load_state_dict(state["precision"])

    def _syncing(self, is_last: bool) -> Any:
        return nullcontext() if is_last or self.ranks.count == 1 else self.objective.no_sync()

    def _normalising(self, records: int) -> Any:
        return nullcontext() if records > 1 else _running_statistics(self.predictor)


def set_mode(module: nn.Module, *, training: bool) -> None:
    """Do what `module.train` does, ten times as fast. A short epoch feels the difference."""
    kind = type(module)
    if kind.train is not nn.Module.train or kind.__setattr__ is not nn.Module.__setattr__:
        module.train(training)
        return
    vars(module)["training"] = training
    for child in module._modules.values():
        if child is not None:
            set_mode(child, training=training)


@contextmanager
def _running_statistics(module: nn.Module) -> Iterator[None]:
    """One record has no batch statistics, and a stand-in must leave the running ones alone."""
    kind = nn.modules.batchnorm._NormBase
    norms = [part for part in module.modules() if isinstance(part, kind) and part.training]
    for norm in norms:
        norm.eval()
    yield
    for norm in norms:
        norm.train()


def _precision(name: str, device: torch.device) -> "Precision | None":
    if name.startswith("32"):
        return None
    from lightning_fabric.plugins import MixedPrecision

    if name == "16-mixed" and device.type == "cpu":
        log.warning("On the CPU, trainer.precision=16-mixed runs as bf16-mixed.")
        name = "bf16-mixed"
    return MixedPrecision(name, device.type)  # type: ignore[arg-type]


def freeze(predictor: Predictor, patterns: Sequence[str]) -> None:
    for parameter in _matching(predictor, patterns, "trainer.freeze"):
        parameter.requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in predictor.parameters()):
        raise ConfigError("this leaves no parameter to train.", "trainer.freeze")


def frozen_norms(predictor: Predictor, patterns: Sequence[str]) -> list[nn.Module]:
    """Return the frozen normalisation layers, whose running statistics must stay as they are."""
    frozen = set(_matching(predictor, patterns, "trainer.freeze"))
    return [
        layer
        for layer in predictor.modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase)
        and layer.affine
        and frozen.issuperset(layer.parameters())
    ]


def build_optimizer(predictor: Predictor, spec: OptimizerSpec) -> Optimizer:
    """Build an optimizer whose first group holds the parameters that `spec.groups` leave.

    A parameter goes to the first of `spec.groups` that matches it. Any group may be empty.
    """
    left = [parameter for parameter in predictor.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = []
    for place, group in enumerate(spec.groups):
        matched = set(_matching(predictor, group.match, f"optimizer.groups.{place}.match"))
        groups.append({"params": [p for p in left if p in matched], **group.settings})
        left = [parameter for parameter in left if parameter not in matched]
    # Not every optimizer takes groups, so a plain list goes where it will do.
    given = left if left and not groups else [{"params": left}, *groups]
    optimizer = build(spec, Optimizer, "optimizer", given, stand_ins=EAGER)
    for place, group in enumerate(spec.groups):
        for name, value in group.settings.items():
            _check_setting(optimizer, name, value, f"optimizer.groups.{place}.{name}")
    return optimizer


def _check_setting(optimizer: Optimizer, name: str, value: Any, key: str) -> None:
    """An optimizer checks its own arguments, but takes any key and value in a group."""
    if name not in optimizer.defaults:
        advice = suggestion(name, optimizer.defaults)
        raise ConfigError(f"{type(optimizer).__name__} has no such setting. {advice}", key)
    numbers = (int, float)
    if type(optimizer.defaults[name]) in numbers and not (type(value) in numbers and value >= 0):
        raise ConfigError(f"got {value!r}, but expected a number of at least 0.", key)


def _matching(predictor: Predictor, patterns: Sequence[str], key: str) -> list[nn.Parameter]:
    """The model's parameters go by their own names, and the task's by `task.<name>`."""
    named = [
        *predictor.model.named_parameters(remove_duplicate=False),
        *predictor.task.named_parameters("task"),
    ]
    found = []
    for pattern in patterns:
        matches = [parameter for name, parameter in named if fnmatchcase(name, pattern)]
        if not matches:
            layers = [f"{name.rpartition('.')[0]}.*" if "." in name else name for name, _ in named]
            raise ConfigError(
                f"'{pattern}' matches no parameter. {suggestion(pattern, layers)}", key
            )
        found += matches
    return found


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


SCHEDULER_ARGS = ("optimizer", "T_max", "total_steps", "mode")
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
