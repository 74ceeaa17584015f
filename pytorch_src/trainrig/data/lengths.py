"""Bringing tables of unequal length to one number of rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainrig.data.field import TEXT, Field, Fields, Record
from trainrig.data.transform import Transform
from trainrig.errors import ConfigError, DamagedRecordError

MOST_BYTES = 2 * 2**30


def resample(values: np.ndarray, length: int) -> np.ndarray:
    """Resample to `length` evenly spaced rows: linearly for floats, else by the nearest row."""
    if len(values) == length:
        return values
    at = np.linspace(0, len(values) - 1, length)
    if values.dtype.kind != "f":
        return values[np.rint(at).astype(int)]
    below, above = np.floor(at).astype(int), np.ceil(at).astype(int)
    share = (at - below).reshape(-1, *[1] * (values.ndim - 1))
    return (values[below] * (1 - share) + values[above] * share).astype(values.dtype)


def pad(values: np.ndarray, length: int) -> np.ndarray:
    """The first `length` rows, with zeros after the last."""
    padded = np.zeros((length, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values[:length]
    return padded


class FitLength(Transform):
    """Resamples or pads one field, and keeps its mask in step. Padding adds a mask."""

    idempotent = True

    def __init__(self, field: Field, length: int, padded: bool) -> None:
        self.name, self.length, self.padded = field.name, length, padded
        itemsize = 1 if field.dtype == TEXT else np.dtype(field.dtype).itemsize
        row_bytes = math.prod(size or 1 for size in field.shape[1:]) * itemsize
        if length * row_bytes > MOST_BYTES:
            raise ConfigError(
                f"with {length:,} rows, each '{field.name}' takes {length * row_bytes:,} bytes, "
                f"and the limit is {MOST_BYTES:,}.",
                "data_loader.args.length",
            )
        self.old_mask = field.mask
        self.mask = field.mask or (f"{field.name}_mask" if padded else None)
        self.reads = [name for name in (self.name, self.old_mask) if name]
        self.writes = [name for name in (self.name, self.mask) if name]

    def describe(self, fields: Fields) -> Sequence[Field]:
        field = replace(fields[self.name], mask=self.mask)
        written = [replace(field, axis=None) if self.padded else field]
        if self.mask:
            written.append(fields.get(self.mask) or Field(self.mask, "bool", (None,), "row"))
        return [replace(field, shape=(self.length, *field.shape[1:])) for field in written]

    def __call__(self, record: Record, fields: Fields) -> Record:
        values = record[self.name]
        if not len(values):
            raise DamagedRecordError(f"'{self.name}' has no rows.")
        fitted = {self.name: (pad if self.padded else resample)(values, self.length)}
        if self.mask:
            mask = record[self.old_mask] if self.old_mask else np.ones(len(values), bool)
            if self.padded:
                fitted[self.mask] = pad(mask, self.length)
            else:  # A new row counts only if both rows that it lies between do.
                fitted[self.mask] = resample((~mask).astype(float), self.length) == 0
        return fitted

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.data.tensor_ops import fit_length, rows_in_use

        values, field = batch[self.name], fields[self.name]
        count = rows_in_use(batch if field.shape[0] is None else {}, values)
        mask, is_float = batch.get(self.mask or ""), field.dtype.startswith("float")
        values, mask = fit_length(values, mask, count, self.length, self.padded, is_float)
        return {self.name: values} | ({self.mask: mask} if self.mask else {})
