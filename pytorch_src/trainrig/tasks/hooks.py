"""The optional parts of a task, by concern. `Task` has them all, each with a plain default."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from trainrig.data import Batch, Source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Outputs = dict[str, np.ndarray]
"""Results in the data's units, records on axis 0. Scalars become columns of predictions.csv.

Where records differ in size, the array has dtype object and holds an array for each.
"""
Tally = dict[str, tuple[Any, Any]]
"""(sum, count) pairs, which add up over batches and ranks. Either may be an array."""


@dataclass(frozen=True)
class Chart:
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


class DataNeeds:
    """What the task asks of the data."""

    needs_inputs: ClassVar[bool] = True
    needs_target: ClassVar[bool] = True
    needs_model: ClassVar[bool] = True
    """If not, `model=auto` chooses one with nothing to train."""
    has_class_targets: ClassVar[bool] = False
    columns: Sequence[str] = ()
    """Table columns that batches should carry for the task's own use, where the data has them."""

    def held_out(self, source: Source) -> np.ndarray | None:
        """Return a mask of the records that must never train or validate, but are always tested."""
        return None


class Metrics:
    """Scores beyond the loss, and the trivial methods that they stand beside."""

    score: str = "loss"
    """The metric to quote first."""
    maximised: ClassVar[Sequence[str]] = ()
    """The metrics for which more is better."""

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        """Return each metric's sum and count, for a batch that has targets."""
        return {}

    def summarise(self, tally: Tally) -> dict[str, float]:
        """Turn the tally of all batches into metrics."""
        return {name: float(total / count) for name, (total, count) in tally.items() if count}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        """Return what each trivial method predicts, under the same keys as `decode`."""
        return {}

    def unit_of(self, metric: str) -> str:
        return ""


class Fitting:
    """What the task learns from the data, before and after the model is trained."""

    fitting_packages: ClassVar[Sequence[str]] = ()
    """What `fit` imports, so that training can miss it before it has read any data."""
    adjustable: ClassVar[Sequence[str]] = ()
    """The arguments that an inference may override, since nothing fitted depends on them."""

    def fit(self, batches: Iterable[Batch]) -> None:
        """Learn the baselines from the training records."""

    def calibrate(
        self, passes: Mapping[str, Callable[[], Iterable[Outputs]]], sizes: Mapping[str, int]
    ) -> None:
        """Fit what depends on the trained model. `passes["train"]()` decodes that split."""


class Reporting:
    """What the terminal, the report and an inference's folder show."""

    def cautions(self) -> list[str]:
        """Return what whoever reads this task's predictions should know."""
        return []

    def findings(self, outputs: Outputs) -> list[str]:
        """Return sentences that sum up the outputs, beyond the metrics."""
        return []

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        return []

    def details(
        self, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> list[Chart | Listing]:
        """Return lists of records, and charts that need the table. These charts come first."""
        return []

    def write_batch(self, folder: Path, source: Source, batch: Batch, outputs: Outputs) -> None:
        """In an inference, write each record's own files, such as images."""

    def keep(self, outputs: Outputs, batch: Batch) -> Outputs:
        """Choose the outputs that stay in memory, for `charts` and the predictions files."""
        return outputs

    def write_summary(
        self, folder: Path, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> dict[str, Any]:
        """At the end of an inference, write further files. Returns more keys for metrics.json."""
        return {}


class Export:
    """What goes into an ONNX file."""

    outside_the_graph: ClassVar[Sequence[str]] = ()
    """The steps of `decode` that `graph_outputs` leaves out."""

    def graph_outputs(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Return as much of `decode` as tensor operations can do."""
        raise NotImplementedError

    def graph_labels(self) -> dict[str, Sequence[Any]]:
        """Return the texts that an output of `graph_outputs` is an index into, by its name."""
        return {}
