"""What a task is: everything between a model's raw output and the user's question."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from trainrig.data import Batch, Field
from trainrig.data.recipe import Recipe
from trainrig.errors import ConfigError
from trainrig.tasks.hooks import Chart as Chart
from trainrig.tasks.hooks import DataNeeds, Export, Fitting, Metrics, Outputs, Reporting
from trainrig.tasks.hooks import Tally as Tally


class Scales(Protocol):
    """The fitted scalers, as a task sees them."""

    @property
    def by_name(self) -> Mapping[str, Any]:
        """Each field's scaler, for a task that needs more of one than `scale` and `unscale`."""

    def scale(self, name: str, batch: Batch) -> Tensor: ...

    def unscale(self, name: str, values: Tensor) -> Tensor: ...

    def categories(self, name: str) -> Sequence[Any] | None: ...


@dataclass(frozen=True)
class Problem:
    targets: Sequence[Field]
    scales: Scales
    inputs: Sequence[Field] = ()
    recipe: Recipe | None = None


class Task(DataNeeds, Metrics, Fitting, Reporting, Export, nn.Module, ABC):
    """One kind of prediction. A subclass writes `loss` and `decode`; `tasks.hooks` has the rest.

    What it learns from the data goes into buffers, which may take any shape, and into `fitted`,
    as JSON values. Both are saved with the model.
    """

    problem: Problem

    def __init__(self) -> None:
        super().__init__()
        self.fitted: dict[str, Any] = {}

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> tuple[Tensor | Mapping[str, Tensor], float]:
        """Return the summed loss, and the count to divide it by: about one for each record.

        The loss may be a dict of named terms, which are added up and each logged.
        """

    @abstractmethod
    def decode(self, output: Any, batch: Batch) -> Outputs:
        """Return the predictions and, where the batch has them, the targets."""

    def setup(self, problem: Problem) -> None:
        """Take note of the fields and fitted scalers. Raises `ConfigError` for unfit targets."""
        self.problem = problem

    @property
    def out_features(self) -> int:
        """How many numbers the model gives: by default one for each target value or class."""
        categories = self.problem.scales.categories
        return sum(
            len(categories(target.name) or ()) or math.prod(size or 1 for size in target.shape)
            for target in self.problem.targets
        )

    def model_sizes(self, sizes: dict[str, int]) -> dict[str, int]:
        """Choose what the model's constructor gets, of the `sizes` that the fields suggest."""
        return sizes

    def call(self, model: Callable[..., Tensor], inputs: Sequence[Tensor], batch: Batch) -> Any:
        """Run the model on the scaled `inputs`."""
        return model(*inputs)

    def only_target(self) -> Field:
        if len(self.problem.targets) != 1:
            raise ConfigError(f"{type(self).__name__} needs one target.", "data_loader.args.target")
        return self.problem.targets[0]

    def require_fixed_size(self, target: Field) -> None:
        if target.level not in ("record", "row"):
            raise ConfigError(
                f"{type(self).__name__} cannot predict '{target.name}', which has a value per "
                f"{target.level}. Leave the task to the loader's preset.",
                "task",
            )

    def require_width(self, output: Tensor) -> None:
        if not isinstance(output, Tensor) or math.prod(output.shape[1:]) != self.out_features:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ConfigError(
                f"its output is {found}, but the task needs {self.out_features} per record.",
                "model",
            )


def one_each(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """An entry of `Outputs` for records that differ in size, from an array for each."""
    return np.fromiter(arrays, object)
