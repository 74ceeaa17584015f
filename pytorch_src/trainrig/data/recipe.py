"""From a raw record to a prepared one: the steps, and their stored form."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.data.field import (
    TEXT,
    Field,
    Fields,
    Record,
    dates_as_seconds,
    describe_missing,
    is_missing,
)
from trainrig.data.transform import FieldTransform, TensorTransform, Transform
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import quoted, suggestion

MOST_BYTES = 2 * 2**30
FAR = 3
"""A curve this many times longer or shorter than any in training is unlike them."""

DIGEST_BYTES = 8
"""The size of the digest that a prepared record carries."""


def resample(values: np.ndarray, length: int) -> np.ndarray:
    """Resample to `length` evenly spaced rows: linearly for floats, else by the nearest row."""
    return FitLength(Field("x", shape=(None,)), length, padded=False)({"x": values}, {})["x"]


def pad(values: np.ndarray, length: int) -> np.ndarray:
    """Return the first `length` rows, with zeros after the last."""
    padded = np.zeros((length, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values[:length]
    return padded


class FitLength(TensorTransform):
    """Resamples or pads one field to `length` rows, and its mask with it. Padding adds a mask."""

    idempotent = True

    def __init__(self, field: Field, length: int, padded: bool) -> None:
        self.field, self.name, self.length, self.padded = field, field.name, length, padded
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
        values = np.asarray(record[self.name])
        if not len(values):
            raise DamagedRecordError(f"'{self.name}' has no rows.")
        if len(values) == self.length and not self.padded:
            return {name: record[name] for name in self.writes}
        if values.dtype.kind == "f":
            return super().__call__(record, fields)
        # Whole numbers and text are picked, not interpolated, so the rows' numbers stand in.
        made = super().__call__(record | {self.name: np.arange(len(values))}, fields)
        picked = values[made[self.name]]
        if self.padded:
            picked[len(values) :] = values.dtype.type()
        return made | {self.name: picked}

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        import trainrig.data.tensor_ops as ops

        values, mask = batch[self.name], batch.get(self.mask or "")
        count = ops.rows_in_use(batch if self.field.shape[0] is None else {}, values)
        if self.padded:
            mask = ops.row_numbers(values) < count if mask is None else mask
            made = [ops.padded_rows(part, count, self.length) for part in (values, mask)]
            return dict(zip(self.writes, made, strict=True))
        grid = ops.even_grid(count, self.length)
        is_float = values.is_floating_point() and self.field.dtype.startswith("float")
        fitted = grid.interpolate(values) if is_float else grid.nearest(values)
        if self.field.keeps_extremes and ops.may_exceed(values, self.length):
            is_reduced = count > self.length
            rows = ops.row_numbers(values).minimum(count - 1)
            nearest = (rows * (self.length - 1) + count // 2) // (count - 1).clamp(min=1)
            counted = is_reduced if mask is None else ops.spread(is_reduced, mask) & mask
            fitted = ops.with_extremes(fitted, values, nearest.clamp(0, self.length - 1), counted)
        if mask is None:
            return {self.name: fitted}
        return {self.name: fitted, str(self.mask): grid.interpolate(mask)}


class LimitSpan(TensorTransform):
    """Refuses a curve that is far longer or shorter than those in training.

    Resampling would hide that from the model. `span` has the least and the greatest distance from
    a training curve's first sample to its last, which the field `extent` gives.
    """

    idempotent = True

    def __init__(self, extent: Field, span: Sequence[float]) -> None:
        self.extent, self.span = extent, span
        self.reads = self.writes = (extent.name,)

    def describe(self, fields: Fields) -> Sequence[Field]:
        return [self.extent]

    def __call__(self, record: Record, fields: Fields) -> Record:
        made = super().__call__(record, fields)
        if np.isnan(made[self.extent.name][0]):
            _, first, last = record[self.extent.name]
            axis = self.extent.channels[1].removeprefix("first ")
            unit = self.extent.unit_of(1) or ("steps" if axis == "sample" else f"in '{axis}'")
            raise DamagedRecordError(
                f"the curve spans {last - first:g} {unit}, and those in training spanned "
                f"{self.span[0]:g} to {self.span[1]:g}. If the model suits such a curve, set "
                "data_loader.args.any_length=true."
            )
        return made

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.data.tensor_ops import nan_unless

        extent = batch[self.extent.name]
        span = extent[:, 2] - extent[:, 1]
        is_near = (span * FAR >= self.span[0]) & (span <= self.span[1] * FAR)
        return {self.extent.name: nan_unless(is_near, extent)}


@dataclass(frozen=True)
class Recipe:
    """How records are prepared. Training settles it, and the model keeps it."""

    inputs: Sequence[str]
    targets: Sequence[str]
    transforms: Sequence[Spec] = ()
    lengths: Mapping[str, int] = field(default_factory=dict)
    padded: bool = False
    raw: Fields = field(default_factory=dict)
    """The fields as training read them."""
    fields: Fields = field(default_factory=dict)
    """The fields as training prepared them. Other data is matched to these by name."""
    spans: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For each curve whose length is limited, the shortest and the longest span in training."""

    @property
    def unfitted(self) -> Self:
        """The recipe without its last step, which brings curves to one length."""
        return replace(self, lengths={}, padded=False)

    def build_transforms(self) -> list[Transform]:
        return [
            build(spec, Transform, f"data_loader.args.transforms.{position}")
            for position, spec in enumerate(self.transforms)
        ]

    def needs(self, names: Iterable[str]) -> set[str]:
        """Return the raw values that `names` are made from."""
        return _work_back(self.build_transforms(), names)[1]

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": list(self.inputs),
            "targets": list(self.targets),
            "transforms": [spec.model_dump() for spec in self.transforms],
            "lengths": dict(self.lengths),
            "padded": self.padded,
            "spans": {name: list(span) for name, span in self.spans.items()},
            "raw": [field.to_json() for field in self.raw.values()],
            "fields": [field.to_json() for field in self.fields.values()],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        described: dict[str, Any] = {
            key: {entry["name"]: Field.from_json(entry) for entry in stored[key]}
            for key in ("raw", "fields")
        }
        described["transforms"] = [Spec.parse(spec) for spec in stored["transforms"]]
        return cls(**{**stored, **described})


class Pipeline:
    """A recipe, set up to make `names` from the `available` raw fields of some data."""

    def __init__(self, recipe: Recipe, available: Fields, names: Collection[str]) -> None:
        self.recipe, transforms = recipe, recipe.build_transforms()
        active, needed = _work_back(transforms, names)
        if missing := sorted(needed - available.keys()):
            known = [*available, *(name for t in transforms for name in t.writes)]
            advice = suggestion(missing[0], known)
            raise DataError(f"The data has no field or column {quoted(missing)}. {advice}")
        self.raw = _with_companions(available, [name for name in available if name in needed])
        self._dates = [name for name, field in self.raw.items() if field.is_date]
        self.steps: list[tuple[Transform, Fields]] = []
        self._current = dict(self.raw)
        for transform in active:
            self._add(transform)
        for name in names:
            if name in recipe.fields:
                self._match(recipe.fields[name])
            if name in recipe.spans:
                extent = self._current[str(self._current[name].extent)]
                self._add(LimitSpan(extent, recipe.spans[name]))
            if name in recipe.lengths:
                self._add(FitLength(self._current[name], recipe.lengths[name], recipe.padded))
        self.fields = _with_companions(self._current, names)
        self._finite = [n for n in (*recipe.inputs, *recipe.targets) if n in self.fields]
        self.signature = repr(
            [recipe.transforms, recipe.lengths, recipe.padded, recipe.spans, self._finite]
        )

    def transformed(self, record: Record) -> Record:
        """Return the record with all that the transforms write, and with dates as numbers."""
        record = self._with_dates(record)
        for transform, fields in self.steps:
            record = record | transform(record, fields)
        return record

    def __call__(self, record: Record) -> Record:
        return self._checked(self.transformed(record))

    def on_many(self, raw: Sequence[Record]) -> list[Record | DamagedRecordError]:
        """Return each record prepared, or its damage. A step may take them all as one batch."""
        records = dict(enumerate(map(self._with_dates, raw)))
        results: dict[int, Record | DamagedRecordError] = {}
        for transform, fields in self.steps:
            batched = transform.on_many(list(records.values()), fields) if records else ()
            for place, made in zip(list(records), batched, strict=True):
                record = records.pop(place)
                try:
                    records[place] = record | (transform(record, fields) if made is None else made)
                except DamagedRecordError as damage:
                    results[place] = damage
        for place, record in records.items():
            try:
                results[place] = self._checked(record)
            except DamagedRecordError as damage:
                results[place] = damage
        return [results[place] for place in range(len(raw))]

    def _with_dates(self, record: Record) -> Record:
        return record | {name: dates_as_seconds(record[name]) for name in self._dates}

    def _checked(self, record: Record) -> Record:
        prepared = {name: _as_declared(record[name], field) for name, field in self.fields.items()}
        for name, values in prepared.items():
            if self.fields[name].level == "row" and not values.size:
                raise DamagedRecordError(f"'{name}' has no {'values' if len(values) else 'rows'}.")
        for name in self._finite:
            missing, mask = is_missing(prepared[name]), self.fields[name].mask
            if (missing[prepared[mask]] if mask else missing).any():
                raise DamagedRecordError(describe_missing(name))
        return prepared

    def _add(self, transform: Transform) -> None:
        self.steps.append((transform, self._current))
        self._current = self._current | {f.name: f for f in transform.describe(self._current)}

    def _match(self, trained: Field) -> None:
        """Give a field the channels that it had in training, or say why that cannot be."""
        found = self._current[trained.name]
        if trained.channels and found.channels and found.channels != trained.channels:
            self._add(PickChannels(trained.name, trained.channels))
            found = self._current[trained.name]
        if (found.dtype == TEXT) != (trained.dtype == TEXT):
            raise DataError(
                f"'{found.name}' holds {found.dtype} here, but held {trained.dtype} in training."
            )
        if len(found.shape) != len(trained.shape) or any(
            None not in sizes and sizes[0] != sizes[1]
            for sizes in zip(found.shape[1:], trained.shape[1:], strict=True)
        ):
            raise DataError(
                f"'{found.name}' has shape {found.shape} here, but had {trained.shape} in training."
            )
        for channel, name in enumerate(trained.channel_names):
            units = found.unit_of(channel), trained.unit_of(channel)
            if all(units) and units[0] != units[1]:
                raise DataError(
                    f"'{name}' is in {units[0]} here, but was in {units[1]} in training."
                )


class PickChannels(FieldTransform):
    """Keeps some channels of a field.

    Args:
        field: The name of the field.
        channels: The names of the channels to keep, in the order that they should have.
        output: The name of a new field for the result. By default it replaces `field`.

    Example:
        >>> from trainrig.data import Field
        >>> from trainrig.transforms import PickChannels
        >>> fields = {"signal": Field("signal", channels=("angle", "torque"))}
        >>> PickChannels("signal", ["torque"])({"signal": [[90, 3]]}, fields)
        {'signal': array([[3]])}
    """

    def __init__(self, field: str, channels: Sequence[str], output: str | None = None) -> None:
        super().__init__(field, output)
        self.channels = tuple(channels)

    def describe_output(self, field: Field) -> Field:
        positions = field.find_channels(self.channels)
        units = tuple(field.unit_of(position) for position in positions)
        shape = (*field.shape[:-1], len(positions))
        return replace(field, shape=shape, channels=self.channels, units=units)

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        return values[..., field.find_channels(self.channels)]

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        return {self.output: self.apply(batch[self.field], fields[self.field])}


def steps_to(recipe: Recipe, names: Iterable[str]) -> list[Spec]:
    """Return the transforms that `names` are made by."""
    built = recipe.build_transforms()
    active = set(map(id, _work_back(built, names)[0]))
    return [spec for spec, step in zip(recipe.transforms, built, strict=True) if id(step) in active]


def _work_back(
    transforms: Sequence[Transform], names: Iterable[str]
) -> tuple[list[Transform], set[str]]:
    """Return the transforms that lead to `names`, and the raw values that those start from."""
    active: list[Transform] = []
    needed = set(names)
    for transform in reversed(transforms):
        if needed & set(transform.writes):
            active.insert(0, transform)
            needed = needed - set(transform.writes) | set(transform.reads)
    return active, needed


def _with_companions(fields: Fields, names: Iterable[str]) -> dict[str, Field]:
    chosen = {name: fields[name] for name in names}
    companions = (name for field in chosen.values() for name in (field.mask, field.extent))
    return chosen | {name: fields[name] for name in companions if name}


def _as_declared(values: Any, field: Field) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != len(field.shape):
        raise DamagedRecordError(f"'{field.name}' has shape {array.shape}, not {field.shape}.")
    if field.dtype == TEXT:
        return array.astype(str)
    with np.errstate(invalid="ignore", over="ignore"):
        declared = array.astype(field.dtype, copy=False)
    if declared.dtype.kind != "f" and declared is not array and (declared != array).any():
        raise DamagedRecordError(f"'{field.name}' holds values that are not {field.dtype}.")
    return declared


@dataclass(frozen=True)
class Prepared:
    """One record's prepared values and the digest of its raw ones, or what is wrong with it.

    The digest is empty for a record that has no value in any file, such as a table's row.
    """

    values: Record
    digest: str = ""
    damage: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values.values())
