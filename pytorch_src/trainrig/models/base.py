"""`Model`: the base class of models that are fitted in one call.

Any `torch.nn.Module` is a model, and is trained by gradient steps. A `Model` first gets to see the
training records all at once. If it has no trainable parameter after that, the run takes no step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn


class Examples(Protocol):
    """The training records, as `Model.fit` sees them.

    Each method takes the positions of the records that are wanted: `np.arange(count)` for all.
    """

    count: int
    class_outputs: list[slice]
    """Which of the model's outputs are the logits of each target that has classes."""
    device: torch.device
    """Where heavy work may be done. In `fit`, the model and the records are on the CPU."""

    @property
    def validation(self) -> "Examples | None":
        """The validation records in the same form, if there are any."""

    def groups(self) -> np.ndarray:
        """Return a number for each record. Those that share it would give each other away."""

    def inputs(self, at: np.ndarray) -> Iterator[list[Any]]:
        """Yield the model's inputs, batch by batch."""

    def targets(self, at: np.ndarray) -> Tensor:
        """Return (records, values): scaled numbers and one-hot classes, with NaN where unknown."""

    def loss(self, at: np.ndarray) -> Callable[[Tensor], Tensor]:
        """Return the task's summed loss, as a function of the model's outputs for these records."""

    def note_left_out(self, at: np.ndarray, outputs: Any, *, by_groups: bool = False) -> None:
        """Hand over outputs that were each found without their own record, if the fit gives any.

        Thresholds and intervals can rest on those where validation records are lacking.
        Say `by_groups` if the record's whole group was left out, which windows need.
        """


class Model(nn.Module, ABC):
    """A model that is fitted to the training records in one call. Write `fit` and `forward`.

    The constructor gets those of these arguments that it names: `series`, the (channels, steps) of
    each series; `columns`, each table column's number of categories, or 0 for a number; and
    `out_features`. `forward` gets each series as (batch, channels, steps), then the table if there
    is one. That is (batch, columns), and holds scaled numbers, NaN for an empty cell, and the codes
    of categories, with -1 for an unseen one. A curve of `data_loader=series` adds two columns to
    the table, its number of samples and its span, both unscaled, so there is always a table then.

    It returns (batch, out_features): scaled numbers, or logits. With `task=anomaly` it gets one
    `Measured` instead, and returns (batch,) scores.

    What it learns goes into buffers, which are saved. One that starts empty may take any shape.

    Example:
        >>> import numpy as np, torch
        >>> from trainrig.models import Model
        >>> class Median(Model):
        ...     def __init__(self, out_features):
        ...         super().__init__()
        ...         self.register_buffer("median", torch.zeros(out_features))
        ...     def fit(self, examples):
        ...         self.median = examples.targets(np.arange(examples.count)).median(0).values
        ...     def forward(self, table):
        ...         return self.median.expand(len(table), -1)
        >>> Median(out_features=1)(torch.ones(8, 3)).shape
        torch.Size([8, 1])
    """

    holds_records: ClassVar[bool] = False
    """Whether training records can be read out of it, so that it must not be shared unasked."""
    encoded_size = 0
    """How many values `encode` adds for a record."""

    @abstractmethod
    def fit(self, examples: Examples) -> None:
        """Learn from the training records. It is called once, without gradients."""

    def adapt(self, examples: Examples) -> None:
        """Learn from the records of a run with `init_from`. By default it is fitted anew."""
        self.fit(examples)

    def finish(self, examples: Examples) -> None:
        """Fit what needs the trained weights. It is called after the last step, if there is one."""

    def encode(self, *inputs: Any) -> list[Any]:
        """Do the part of the work that no gradient step changes. `forward` takes its result."""
        return list(inputs)
