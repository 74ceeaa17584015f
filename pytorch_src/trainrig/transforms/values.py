"""Transforms that change values and leave shapes alone."""

import numpy as np
from pydantic import NonNegativeFloat

from trainrig.data import Augmentation, Field, Fields, FieldTransform, Record
from trainrig.data.field import is_missing


class FillMissing(FieldTransform):
    """Puts `value` in place of NaN, infinities and empty text, which are damage otherwise."""

    def __init__(self, field: str, value: float | str = 0.0, output: str | None = None) -> None:
        super().__init__(field, output)
        self.value = value

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        filler = str(self.value) if values.dtype.kind == "U" else float(self.value)
        return np.where(is_missing(values), filler, values)


class AddNoise(Augmentation):
    """Adds Gaussian noise of standard deviation `std`, in the field's own units."""

    def __init__(self, field: str, std: NonNegativeFloat) -> None:
        self.field, self.std = field, std

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        values = np.asarray(record[self.field])
        return {
            self.field: (values + random.normal(0, self.std, values.shape)).astype(values.dtype)
        }
