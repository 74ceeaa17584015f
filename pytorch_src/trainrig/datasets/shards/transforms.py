"""Bringing an array into the layout that models expect: positions first, channels last."""

from dataclasses import replace

import numpy as np

from trainrig.data import Field, FieldTransform
from trainrig.errors import DamagedRecordError, DataError


class ChannelAxis(FieldTransform):
    """Says which `axis` of `field` holds its channels, and moves that last.

    0 suits (channels, length) and (channels, height, width). None suits an array that has no
    channel axis, such as a grey (height, width) image.
    """

    def __init__(self, field: str, axis: int | None = 0, output: str | None = None) -> None:
        super().__init__(field, output)
        self.axis = axis

    def describe_output(self, field: Field) -> Field:
        shape = list(field.shape)
        if self.axis is not None and not -len(shape) <= self.axis < len(shape):
            raise DataError(f"'{field.name}' has shape {field.shape}, so no axis {self.axis}.")
        channels = 1 if self.axis is None else shape.pop(self.axis)
        return replace(field, shape=(*shape, channels))

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        if values.ndim != len(field.shape):
            raise DamagedRecordError(f"'{field.name}' has shape {values.shape}, not {field.shape}.")
        return values[..., None] if self.axis is None else np.moveaxis(values, self.axis, -1)
