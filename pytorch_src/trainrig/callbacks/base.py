"""The hooks of the training loop, and what they see of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

from torch import nn
from torch.optim import Optimizer

from trainrig.tasks import Task


class Run(Protocol):
    """A training under way, as a callback sees it."""

    model: nn.Module
    task: Task
    optimizer: Optimizer
    folder: Path
    """The run's folder."""
    is_first: bool
    """Whether this is the first rank, which alone should print and write files."""
    epoch: int
    """The epoch under way, counted from 1. In `on_epoch_end`, the one just finished."""
    losses: Mapping[str, float]
    """The last step's mean `loss` over all ranks, and each named term as `loss_<name>`."""

    @property
    def step(self) -> int:
        """The optimizer steps taken so far."""

    @property
    def metrics(self) -> Mapping[str, float]:
        """The last finished epoch's line of `metrics.jsonl`. Empty before there is one."""

    def log(self, name: str, value: SupportsFloat) -> None:
        """Put a number into this epoch's line of `metrics.jsonl`. The last one given counts."""

    def stop(self) -> None:
        """End the training on all ranks after this step. The run is validated and finished."""


class Callback:
    """Code that runs at fixed points of the loop, on every rank. Override any of the hooks."""

    def on_train_start(self, run: Run) -> None:
        """Called before the first step. On a resume too, where `load_state_dict` follows it."""

    def on_before_step(self, run: Run) -> None:
        """Called when the gradients are summed and clipped, before the optimizer uses them."""

    def on_step_end(self, run: Run) -> None:
        """Called after the optimizer's step."""

    def on_validation_start(self, run: Run) -> None:
        """Called after an epoch's last step. The weights that it leaves are validated and kept."""

    def on_validation_end(self, run: Run) -> None:
        """Called after that, in reverse order, to undo what `on_validation_start` did."""

    def on_epoch_end(self, run: Run) -> None:
        """Called when the epoch's scores are in `run.metrics`."""

    def on_train_end(self, run: Run) -> None:
        """Called after the last epoch, but not when a signal or an error cuts the run short."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume must restore, as tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned on the first rank. Its tensors are on the CPU."""
