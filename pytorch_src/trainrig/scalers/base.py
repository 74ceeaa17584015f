"""What a scaler is."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy, valid_of


class Scaler(nn.Module, ABC):
    """The base of a scaler, which brings one field to a range that suits a model.

    Training calls `observe` for each batch of training records, and then `finish`. What it learns
    goes into buffers, which may take any shape, and into `fitted`, as JSON values. Both are saved
    with the model. It may read other fields of the batch.

    Example:
        >>> import torch
        >>> from trainrig.data import Field
        >>> from trainrig.scalers import Scaler
        >>> class Decades(Scaler):
        ...     def forward(self, batch):
        ...         return batch[self.field.name].log10().float()
        ...     def inverse(self, values):
        ...         return 10**values
        >>> scaler = Decades()
        >>> scaler.field = Field("cycles")  # In a run, trainrig sets this.
        >>> scaler({"cycles": torch.tensor([10, 1000])})
        tensor([1., 3.])
    """

    field: Field
    """The field that it scales."""
    has_range = True
    """Whether inference should warn of values far outside those of training."""

    def __init__(self) -> None:
        super().__init__()
        self.fitted: dict[str, Any] = {}

    def observe(self, batch: Batch) -> None:
        """Take in one batch of training records."""

    def finish(self) -> None:
        """Settle the statistics, after the last batch."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return the scaled values, in the field's shape."""

    def inverse(self, values: Tensor) -> Tensor:
        """Return scaled values in the data's units. Only a target's scaler needs this."""
        raise NotImplementedError


class Unscaled(Scaler):
    """Passes values on in their own type. It is for labels, indices and other non-quantities."""

    has_range = False

    def forward(self, batch: Batch) -> Tensor:
        return batch[self.field.name]


def samples_of(field: Field, batch: Batch, per_row: bool = False) -> np.ndarray:
    """Return a field as float64 (samples, channels) or (samples, rows, channels), NaN if masked."""
    values, valid = to_numpy(batch[field.name]).astype(float), valid_of(field, batch)
    if valid is not None:
        values = np.where(to_numpy(valid), values, np.nan)
    if per_row:
        return values
    return values.reshape(-1, values.shape[-1]) if field.has_channel_axis else values.ravel()
