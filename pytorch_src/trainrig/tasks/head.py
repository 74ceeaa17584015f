"""What regression and classification share, and how any task's loss is read."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.data import Batch, Field
from trainrig.errors import ConfigError
from trainrig.tasks.base import Outputs, Task
from trainrig.tasks.hooks import Exportable


class Head(Task, Exportable):
    """A task that predicts numbers or classes, which baselines and ensembles can predict too."""

    names_its_targets = False
    """Whether the names of outputs and metrics carry the target's, as in `mae_width`."""

    def __init__(self, loss: Spec | None = None) -> None:
        super().__init__()
        self.chosen_loss = ChosenLoss(loss) if loss else None

    @abstractmethod
    def record_errors(self, outputs: Outputs) -> dict[str, dict[str, np.ndarray]]:
        """Return columns that show each record's error, by target. The last is its size, or NaN."""

    @abstractmethod
    def averaged(self, members: Sequence["Head"], outputs: Sequence[Outputs]) -> Outputs:
        """Return the outputs of an ensemble, from those that each of its `members` decoded."""

    @abstractmethod
    def averaged_in_graph(
        self, members: Sequence["Head"], outputs: Sequence[Mapping[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Return the same from each member's `graph_outputs`."""

    def _require_fixed_size(self, target: Field) -> None:
        if target.level not in ("record", "row"):
            raise ConfigError(
                f"{type(self).__name__} cannot predict '{target.name}', which has a value per "
                f"{target.level}. Leave the task to the loader's preset.",
                "task",
            )

    def key(self, stem: str, target: Field) -> str:
        """Return the name of an output or a metric of `target`."""
        return f"{stem}_{target.name}" if self.names_its_targets else stem


def merged(by_head: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the outputs or metrics of several heads, whose names differ."""
    return {name: value for part in by_head for name, value in part.items()}


def heads_of(task: Task) -> list[Head]:
    """Return the task if it is a head, or else the heads that it consists of."""
    parts = [task] if isinstance(task, Head) else task.modules()
    return [part for part in parts if isinstance(part, Head)]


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


def require_width(task: Task, output: Tensor) -> None:
    """Refuse a model's output that does not have the task's `out_features` for each record."""
    if not isinstance(output, Tensor) or math.prod(output.shape[1:]) != task.out_features:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ConfigError(
            f"its output is {found}, but the task needs {task.out_features} per record.", "model"
        )
