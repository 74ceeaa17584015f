"""Roles that only some tasks take on.

A task has a role if it has the member that the role names. Only `Exportable` is inherited from.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from trainrig.data import Batch, Source
from trainrig.tasks.base import Outputs, Tally, Task

Passes = Mapping[str, Callable[[], Iterable[Outputs]]]
"""By split, a function that decodes its batches with the trained model."""


# What it asks of the data.


@runtime_checkable
class ReadsColumns(Protocol):
    columns: Collection[str]
    """Table columns that batches should carry for the task's own use, where the data has them.

    If it maps them to conditions, a window carries the value that `Source.deciding` gives.
    """


@runtime_checkable
class HoldsOut(Protocol):
    def held_out(self, source: Source) -> np.ndarray | None:
        """Return a mask of the records that must never train or validate, but are always tested."""


def columns_for(task: Task) -> Collection[str]:
    return task.columns if isinstance(task, ReadsColumns) else ()


def held_out(task: Task, source: Source) -> np.ndarray | None:
    return task.held_out(source) if isinstance(task, HoldsOut) else None


def has_class_targets(task: type[Task]) -> bool:
    """Return whether the class sets `has_class_targets`, so that numbers count as labels."""
    return getattr(task, "has_class_targets", False)


# How it meets the model.


@runtime_checkable
class ArrangesInputs(Protocol):
    def model_inputs(self, batch: Batch) -> list[Any]:
        """Return the model's arguments, in place of the scaled inputs."""


@runtime_checkable
class CallsModel(Protocol):
    def call(self, model: Callable[..., Any], inputs: Sequence[Tensor], batch: Batch) -> Any:
        """Run the model on `inputs`. The result is the `output` that `loss` and `decode` get."""


@runtime_checkable
class Calibrated(Protocol):
    def calibrate(self, passes: Passes, sizes: Mapping[str, int]) -> None:
        """Fit what depends on the trained model. `sizes` counts the records of each split."""


@runtime_checkable
class Adjustable(Protocol):
    adjustable: Sequence[str]
    """The arguments that an inference may override, since nothing fitted depends on them."""


# What it says.


@runtime_checkable
class Summarised(Protocol):
    def summarise(self, tally: Tally) -> dict[str, float]:
        """Turn the tally of all batches into metrics, where those are not plain means."""


@runtime_checkable
class ScoresSamples(Protocol):
    def metrics_per_sample(self, source: Source, outputs: Outputs) -> dict[str, float]:
        """Return the metrics that need whole recordings, given the outputs for all windows."""


@runtime_checkable
class InUnits(Protocol):
    def unit_of(self, metric: str) -> str:
        """Return the metric's unit, or empty text."""


@runtime_checkable
class Cautions(Protocol):
    def cautions(self) -> list[str]:
        """Return what whoever reads this task's predictions should know."""


@runtime_checkable
class Explains(Protocol):
    def findings(self, outputs: Outputs) -> list[str]:
        """Return sentences that sum up the outputs, beyond the metrics."""


def means_of(tally: Tally) -> dict[str, float]:
    return {name: float(total / count) for name, (total, count) in tally.items() if count}


def metrics_of(task: Task, tally: Tally) -> dict[str, float]:
    return task.summarise(tally) if isinstance(task, Summarised) else means_of(tally)


def unit_of(task: Task, metric: str) -> str:
    return task.unit_of(metric) if isinstance(task, InUnits) else ""


# What it writes.


@runtime_checkable
class Reduces(Protocol):
    def keep(self, outputs: Outputs, batch: Batch) -> Outputs:
        """Choose the outputs that stay in memory, for the report and the predictions files."""


@runtime_checkable
class WritesRecords(Protocol):
    def write_batch(self, folder: Path, source: Source, batch: Batch, outputs: Outputs) -> None:
        """In an inference, write each record's own files, such as images."""


@runtime_checkable
class WritesSummary(Protocol):
    def write_summary(
        self, folder: Path, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> dict[str, Any]:
        """At the end of an inference, write further files. Return more keys for metrics.json."""


class Exportable:
    """The base of a task that can go into an ONNX file."""

    outside_the_graph: Sequence[str] = ()
    """The steps of `decode` that `graph_outputs` leaves out."""

    def graph_outputs(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Return as much of `decode` as tensor operations can do."""
        raise NotImplementedError

    def graph_labels(self) -> dict[str, Sequence[Any]]:
        """Return the texts that an output of `graph_outputs` is an index into, by its name."""
        return {}
