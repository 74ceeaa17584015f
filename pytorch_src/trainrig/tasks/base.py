"""`Task`: everything between a model's raw output and the user's question."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from torch import Tensor, nn

from trainrig.data import Batch, Field, Source
from trainrig.data.recipe import Recipe
from trainrig.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Outputs = dict[str, np.ndarray]
"""Results in the data's units, records on axis 0. Scalars become columns of predictions.csv.

Where records differ in size, the array has dtype object and holds an array for each.
"""
Tally = dict[str, tuple[Any, Any]]
"""(sum, count) pairs, which add up over batches and ranks. Either may be an array."""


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
    """What a task is asked to solve: the fields, their fitted scalers, and the model."""

    targets: Sequence[Field]
    scales: Scales
    inputs: Sequence[Field] = ()
    recipe: Recipe | None = None
    model: nn.Module | None = None
    """None during `setup`, since the model is built to the task's size."""


@dataclass(frozen=True)
class Chart:
    """A Matplotlib figure for a report."""

    title: str
    caption: str
    figure: "Figure"


@dataclass(frozen=True)
class Sketch:
    """A small plot in a cell of a `Listing`. Each line is (2, points) of x and y."""

    line: np.ndarray
    others: Sequence[np.ndarray]
    marked: tuple[float, float]
    """A stretch of x."""


@dataclass(frozen=True)
class Listing:
    """A long table of records, which a report shows below its charts."""

    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Task(nn.Module, ABC):
    """The base of a task, which says what is asked of a model: the loss, outputs and metrics.

    A subclass writes `loss` and `decode`. The other members have defaults, and `tasks.hooks` has
    the roles that only some tasks take on, such as export. The constructor gets `task.args`.

    Example:
        >>> import torch
        >>> from trainrig.tasks import Task
        >>> class Counts(Task):
        ...     def loss(self, output, batch):  # Poisson's, for a model of the count's logarithm.
        ...         return (output.exp() - output * batch["defects"][:, None]).sum(), len(output)
        ...     def decode(self, output, batch):
        ...         return {"prediction": output[:, 0].exp().cpu().numpy()}
        >>> Counts().decode(torch.zeros(2, 1), {})
        {'prediction': array([1., 1.], dtype=float32)}
    """

    needs_target: ClassVar[bool] = True
    score: str = "loss"
    """The metric to quote first."""
    maximised: ClassVar[Sequence[str]] = ()
    """The metrics for which more is better."""
    problem: Problem
    """The `targets` and `inputs` as fields, and their fitted `scales`."""
    fitted: dict[str, Any]
    """What it has learned from the data, as JSON values. This is saved, and so are its buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.fitted = {}

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> tuple[Tensor | Mapping[str, Tensor], float]:
        """Return the summed loss, and the count to divide it by: about one for each record.

        The loss may be a dict of named terms, which are added up and each logged.
        """

    @abstractmethod
    def decode(self, output: Any, batch: Batch) -> Outputs:
        """Return the predictions and, where the batch has them, the targets."""

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        """Return each metric's sum and count, for a batch that has targets."""
        return {}

    def setup(self, problem: Problem) -> None:
        """Take note of the fields and fitted scalers. Raises `ConfigError` for unfit targets."""
        self.problem = problem

    @property
    def out_features(self) -> int | None:
        """How many numbers the model gives. The default is one for each target value or class.

        With None, the model is built from its own `args` alone.
        """
        categories = self.problem.scales.categories
        return sum(
            len(categories(target.name) or ()) or math.prod(size or 1 for size in target.shape)
            for target in self.problem.targets
        )

    def only_target(self) -> Field:
        """Return the target. Raises `ConfigError` if there is not exactly one."""
        if len(self.problem.targets) != 1:
            raise ConfigError(f"{type(self).__name__} needs one target.", "data_loader.args.target")
        return self.problem.targets[0]

    def fit(self, batches: Iterable[Batch]) -> None:
        """Learn the baselines from the training records."""

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        """Return what each trivial method predicts, under the same keys as `decode`."""
        return {}

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        """Return figures of your own, which a report shows beside those that it draws itself."""
        return []

    def details(
        self, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> list[Chart | Listing]:
        """Return lists of records for the report, and figures that need the source's columns."""
        return []


def one_each(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """An entry of `Outputs` for records that differ in size, from an array for each."""
    return np.fromiter(arrays, object)
