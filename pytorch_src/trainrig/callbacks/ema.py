"""Weight averaging."""

from typing import Annotated, Any

import pydantic
import torch
from torch import Tensor

from trainrig.callbacks.base import Callback, Run


class EMA(Callback):
    """An exponential moving average of the weights, which validation and the kept model use.

    It covers the trained parameters of model and task, and batch normalisation's running
    statistics. With `warmup`, the decay after step n is at most (1 + n) / (10 + n), so that the
    untrained weights fade from a short run too.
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
