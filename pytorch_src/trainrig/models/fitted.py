"""Models that look at the training records before the first step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from torch import Tensor, nn


class Examples(Protocol):
    """The training records, as a `FittedModel` sees them. `at` holds positions, from 0."""

    count: int
    class_outputs: list[slice]
    """Which of the model's outputs are the logits of each target that has classes."""

    def inputs(self, at: np.ndarray) -> Iterator[list[Tensor]]:
        """The model's inputs, batch by batch."""

    def targets(self, at: np.ndarray) -> Tensor:
        """(records, values): scaled numbers and one-hot classes, joined. NaN where unknown."""

    def loss(self, at: np.ndarray) -> Callable[[Tensor], Tensor]:
        """The task's summed loss, as a function of the model's outputs for these records."""

    def note_left_out(self, at: np.ndarray, outputs: Tensor) -> None:
        """Score outputs that were each found without their own record."""


class FittedModel(nn.Module, ABC):
    """A model that is fitted to the training records, and takes table columns as they are.

    Its constructor is offered `series`, the (channels, steps) of each series, and `columns`, each
    column's number of categories or 0 for a number. Its inputs are those series, each as (batch,
    channels, steps), then the table if there is one. That is (batch, columns), and holds scaled
    numbers, NaN for an empty cell, and the codes of categories, with -1 for an unseen one.
    """

    encoded_size = 0
    """How many values `encode` adds for a record."""

    @abstractmethod
    def fit(self, examples: Examples) -> None:
        """Called once, without gradients, on a new model."""

    def adapt(self, examples: Examples) -> None:
        """Called in a run with `init_from`, if the model has no parameter to train."""

    def encode(self, *inputs: Tensor) -> list[Tensor]:
        """The part of the model that no step changes. `forward` takes its result."""
        return list(inputs)
