"""The base class of callbacks, and the built-in ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol, SupportsFloat

import pydantic
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainrig.tasks import Task


class Run(Protocol):
    """A training under way, as a callback sees it."""

    model: nn.Module
    """The model itself, with no wrapper. So are `task` and `optimizer`."""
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
        """Put a finite number into this epoch's line of `metrics.jsonl`. The last one counts."""

    def stop(self) -> None:
        """End the training on all ranks after this step. The run is validated and finished."""


class Callback:
    """The base of code that runs at fixed points of the training loop. Override any of its hooks.

    Each hook is called in every process, and gets the training under way as `run`.

    Example:
        >>> from types import SimpleNamespace
        >>> from trainrig.callbacks import Callback
        >>> class GoodEnough(Callback):
        ...     def on_epoch_end(self, run):
        ...         if run.metrics["val/loss"] < 0.01:
        ...             run.stop()
        >>> run = SimpleNamespace(metrics={"val/loss": 0.002}, stop=lambda: print("stopped"))
        >>> GoodEnough().on_epoch_end(run)  # In a training, the loop calls it.
        stopped
    """

    def on_train_start(self, run: Run) -> None:
        """Called before the first step. On a resume too, where `load_state_dict` follows it.

        `run.step` is then the step that is resumed at.
        """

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


class EMA(Callback):
    """Keeps an exponential moving average of the weights, for validation and the saved model.

    It covers the trained parameters of model and task, and batch normalisation's running
    statistics. `callbacks=ema` chooses it.

    Args:
        decay: The share of the average that each step keeps.
        warmup: Whether the decay after step n is at most (1 + n) / (10 + n), so that the untrained
            weights fade from a short run too.

    Example:
        Here one step has moved a weight from 0 to 1.

        >>> import torch, types
        >>> from trainrig.callbacks import EMA
        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> run = types.SimpleNamespace(model=layer, task=torch.nn.Module(), step=1)
        >>> average, weight = EMA(decay=0.75, warmup=False), layer.weight.detach().zero_()
        >>> average.on_train_start(run)
        >>> weight += 1
        >>> average.on_step_end(run)
        >>> average.on_validation_start(run)
        >>> layer.weight.item()
        0.25
    """

    def __init__(
        self, decay: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.999, warmup: bool = True
    ) -> None:
        self.decay, self.warmup = decay, warmup
        self.live: list[Tensor] = []
        self.average: list[Tensor] = []

    def on_train_start(self, run: Run) -> None:
        for module in (run.model, run.task):
            self.live += [p.detach() for p in module.parameters() if p.requires_grad]
        statistics = ("running_mean", "running_var")
        self.live += [b for name, b in run.model.named_buffers() if name.endswith(statistics)]
        self.average = [tensor.clone() for tensor in self.live]

    def on_step_end(self, run: Run) -> None:
        decay = min(self.decay, (1 + run.step) / (10 + run.step)) if self.warmup else self.decay
        torch._foreach_lerp_(self.average, self.live, 1 - decay)

    def on_validation_start(self, run: Run) -> None:
        self._swap()

    def on_validation_end(self, run: Run) -> None:
        self._swap()

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, stored in zip(self.average, state["average"], strict=True):
            tensor.copy_(stored)

    def _swap(self) -> None:
        for place, tensor in enumerate(self.live):
            before = tensor.clone()
            tensor.copy_(self.average[place])
            self.average[place] = before


__all__ = ["EMA", "Callback", "Run"]
