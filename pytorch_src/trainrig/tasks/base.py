"""What a task is: everything between a model's raw output and the user's question."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from torch import Tensor, nn

from trainrig.data import Batch, Field, Source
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
    targets: Sequence[Field]
    scales: Scales


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: "Figure"


class Task(nn.Module, ABC):
    """Loss, metrics, decoding, baselines and figures for one kind of prediction.

    What it learns from the data goes into buffers, which may take any shape, and into `fitted`,
    as JSON values. Both are saved with the model.
    """

    score: str
    """The metric to quote first."""
    maximised: ClassVar[Sequence[str]] = ()
    """The metrics for which more is better."""
    has_class_targets: ClassVar[bool] = False
    outside_the_graph: ClassVar[Sequence[str]] = ()
    """The steps of `decode` that `graph_outputs` leaves out."""
    adjustable: ClassVar[Sequence[str]] = ()
    """The arguments that an inference may override, since nothing fitted depends on them."""

    fitting_packages: ClassVar[Sequence[str]] = ()
    """What `fit` imports, so that training can miss it before it has read any data."""
    problem: Problem
    columns: Sequence[str] = ()
    """Table columns that batches should carry for the task's own use, where the data has them."""

    def __init__(self) -> None:
        super().__init__()
        self.fitted: dict[str, Any] = {}

    def setup(self, problem: Problem) -> None:
        """Called once the scalers are fitted or loaded. Raises `ConfigError` for unfit targets."""
        self.problem = problem

    @property
    @abstractmethod
    def out_features(self) -> int:
        """How many numbers the model gives for a record."""

    def model_sizes(self, sizes: dict[str, int]) -> dict[str, int]:
        """What the model's constructor is offered, of the `sizes` that the fields suggest."""
        return sizes

    def fit(self, batches: Iterable[Batch]) -> None:
        """Learn the baselines from the training records."""

    def call(self, model: Callable[..., Tensor], inputs: Sequence[Tensor], batch: Batch) -> Any:
        """Run the model on the scaled `inputs`."""
        return model(*inputs)

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, float]:
        """The summed loss, and the count to divide it by: about one for each record."""

    @abstractmethod
    def decode(self, output: Any, batch: Batch) -> Outputs:
        """The predictions and, where the batch has them, the targets."""

    @abstractmethod
    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        """The metrics' sums, for a batch that has targets."""

    def summarise(self, tally: Tally) -> dict[str, float]:
        return {name: float(total / count) for name, (total, count) in tally.items() if count}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        """What each trivial method predicts, under the same keys as `decode`."""
        return {}

    def calibrate(
        self, passes: Mapping[str, Callable[[], Iterable[Outputs]]], sizes: Mapping[str, int]
    ) -> None:
        """Fit what depends on the trained model. `passes["train"]()` decodes that split."""

    def write_batch(self, folder: Path, source: Source, batch: Batch, outputs: Outputs) -> None:
        """In an inference, write each record's own files, such as images."""

    def keep(self, outputs: Outputs, batch: Batch) -> Outputs:
        """What of a batch's outputs stays in memory, for `charts` and the predictions files."""
        return outputs

    def write_summary(
        self, folder: Path, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> dict[str, Any]:
        """At the end of an inference, write further files. Returns more keys for metrics.json."""
        return {}

    def graph_outputs(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """The outputs of an exported graph: as much of `decode` as tensor operations can do."""
        raise NotImplementedError

    def unit_of(self, metric: str) -> str:
        return ""

    def cautions(self) -> list[str]:
        """What whoever reads this task's predictions should know."""
        return []

    def findings(self, outputs: Outputs) -> list[str]:
        """Sentences that sum up the outputs, beyond the metrics."""
        return []

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        return []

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
