"""A task's loss as named terms, and a loss module that a config chooses."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.data import Batch
from trainrig.errors import ConfigError
from trainrig.tasks.base import Task


def loss_terms(task: Task, output: Any, batch: Batch) -> tuple[dict[str, Tensor], float]:
    """Return a batch's summed `loss`, each named term of it as `loss_<name>`, and their count."""
    result: Any = task.loss(output, batch)
    if type(result) is not tuple:
        raise ConfigError(
            "its loss() must return the summed loss, or a dict of summed terms, and a count.",
            "task",
        )
    total, count = result
    if isinstance(total, Tensor) or not isinstance(total, Mapping):
        return {"loss": total}, count
    first, *others = total.values()
    named = {f"loss_{name}": term for name, term in total.items()}
    return {"loss": sum(others, first), **named}, count


class ChosenLoss(nn.Module):
    """The module that `task.args.loss` names. It is called with prediction and target."""

    def __init__(self, given: Spec | Mapping[str, Any]) -> None:
        super().__init__()
        spec = Spec.parse(given, "task.args.loss")  # A user's subclass hands it on as written.
        if spec.args.get("reduction", "none") != "none":
            raise ConfigError("the task does the summing.", "task.args.loss.args.reduction")
        self.module = build(spec, nn.Module, "task.args.loss", offered={"reduction": "none"})

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return each record's loss: (records,). One number counts as the batch's mean."""
        values = self.module(predicted, target)
        if values.ndim == 0:
            return values.expand(len(predicted))
        return values.flatten(1).mean(dim=1) if values.ndim > 1 else values
