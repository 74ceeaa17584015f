"""What regression and classification share, so that either can be one head of a task."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from trainrig.config.schema import Spec
from trainrig.data import Field
from trainrig.tasks.base import Outputs, Task
from trainrig.tasks.losses import ChosenLoss


class Head(Task):
    """A task that predicts numbers or classes, which rivals and ensembles can predict too."""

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

    def _key(self, stem: str, target: Field) -> str:
        return f"{stem}_{target.name}" if self.names_its_targets else stem


def heads_of(task: Task) -> list[Head]:
    """Return the task if it is a head, or else the heads that it consists of."""
    parts = [task] if isinstance(task, Head) else task.modules()
    return [part for part in parts if isinstance(part, Head)]
