"""Transforms that suit any format."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from pydantic import NonNegativeFloat

from trainrig.config import Spec
from trainrig.data import Augmentation, Field, Fields, Record, Source
from trainrig.data.field import TEXT, is_missing
from trainrig.data.recipe import PickChannels
from trainrig.data.transform import TensorTransform
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import suggestion


class FillMissing(TensorTransform):
    """Puts a value in place of NaN, infinities and empty text, which are damage otherwise.

    Args:
        field: The name of the field to fill.
        value: What to put there.
        output: The name of a new field for the result. By default it replaces `field`.

    Example:
        >>> import numpy as np
        >>> from trainrig.data import Field
        >>> from trainrig.transforms import FillMissing
        >>> FillMissing("oil", value=-1)({"oil": [2, np.nan]}, {"oil": Field("oil")})
        {'oil': array([ 2., -1.])}
    """

    takes_columns = idempotent = True

    def __init__(self, field: str, value: float | str = 0.0, output: str | None = None) -> None:
        self.field, self.value, self.output = field, value, output or field
        self.reads, self.writes = (field,), (self.output,)

    def describe(self, fields: Fields) -> Sequence[Field]:
        return [replace(fields[self.field], name=self.output)]

    def __call__(self, record: Record, fields: Fields) -> Record:
        values = np.asarray(record[self.field])
        if values.dtype.kind in "UO":
            return {self.output: np.where(is_missing(values), str(self.value), values)}
        return (
            super().__call__(record, fields) if values.dtype.kind == "f" else {self.output: values}
        )

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        values = batch[self.field]
        return {self.output: values.where(values.isfinite(), float(self.value))}


class MaskMissing(TensorTransform):
    """Masks the rows or pixels in which a channel is NaN, infinite or equal to a given value.

    They are set to 0 and count in no statistic, loss or metric. The mask is `<output>_mask`.

    Args:
        field: The name of the field to mask.
        value: A number that stands for no measurement, such as a sensor's error code.
        output: The name of a new field for the result. By default it replaces `field`.

    Example:
        >>> from trainrig.data import Field
        >>> from trainrig.transforms import MaskMissing
        >>> fields = {"oil": Field("oil", shape=(2,), level="row")}
        >>> MaskMissing("oil", value=999)({"oil": [2.0, 999.0]}, fields)
        {'oil': array([2., 0.]), 'oil_mask': array([ True, False])}
    """

    takes_columns = idempotent = True

    def __init__(self, field: str, value: float | None = None, output: str | None = None) -> None:
        self.field, self.value, self.output = field, value, output or field
        self.mask = f"{self.output}_mask"
        self.reads, self.writes = (field,), (self.output, self.mask)

    def describe(self, fields: Fields) -> Sequence[Field]:
        field = fields[self.field]
        if field.dtype == TEXT:
            raise DataError(f"'{field.name}' holds text, which cannot be masked. Try FillMissing.")
        shape = field.shape[:-1] if field.has_channel_axis else field.shape
        mask = Field(self.mask, "bool", shape, field.level)
        return [replace(field, name=self.output, mask=self.mask), mask]

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.data.tensor_ops import spread

        values, field = batch[self.field], fields[self.field]
        valid = values.isfinite()
        valid = valid if self.value is None else valid & (values != self.value)
        valid = valid.all(dim=-1) if field.has_channel_axis else valid
        # The graph's caller may have given the mask too.
        for earlier in sorted(batch.keys() & {field.mask, self.mask}):
            valid = valid & spread(batch[earlier], valid)
        return {self.output: values.masked_fill(~spread(valid, values), 0), self.mask: valid}


class Peak(TensorTransform):
    """Gives the largest value of a curve as a new scalar field.

    Args:
        field: The name of the curve.
        output: The name of the new field.
        channel: The channel to look at. By default it is all of them.

    Example:
        >>> from trainrig.data import Field
        >>> from trainrig.transforms import Peak
        >>> found = Peak("force", "peak")({"force": [1.0, 7.0, 3.0]}, {"force": Field("force")})
        >>> float(found["peak"])
        7.0
    """

    def __init__(self, field: str, output: str, channel: str | None = None) -> None:
        self.field, self.output, self.channel = field, output, channel
        self.reads, self.writes = (field,), (output,)

    def describe(self, fields: Fields) -> Sequence[Field]:
        field = fields[self.field]
        unit = field.unit_of(*field.find_channels([self.channel])) if self.channel else field.unit
        return [Field(self.output, field.dtype, units=(unit,) if unit else ())]

    def __call__(self, record: Record, fields: Fields) -> Record:
        mask = fields[self.field].mask
        if not np.size(record[self.field]) or (mask and not np.any(record[mask])):
            raise DamagedRecordError(f"'{self.field}' has no measurement to take the peak of.")
        return super().__call__(record, fields)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        from trainrig.data.tensor_ops import for_all, nan_unless, spread

        values, field = batch[self.field], fields[self.field]
        values = values if values.is_floating_point() else values.double()
        if self.channel:
            values = values[..., field.find_channels([self.channel])]
        if field.mask:
            values = values.where(spread(batch[field.mask], values), -np.inf)
        peaks = values[..., None].flatten(1).amax(dim=1)
        return {self.output: nan_unless(for_all(~values.isnan()), peaks)}


class AddNoise(Augmentation):
    """An augmentation that adds Gaussian noise. Whole numbers become floating-point numbers.

    Args:
        field: The name of the field to change.
        std: The noise's standard deviation, in the field's own units.

    Example:
        >>> import numpy as np
        >>> from trainrig.transforms import AddNoise
        >>> noisy = AddNoise("x", std=0.5)({"x": np.zeros(10_000)}, {}, np.random.default_rng(0))
        >>> print(noisy["x"].std().round(1))
        0.5
    """

    def __init__(self, field: str, std: NonNegativeFloat) -> None:
        self.field, self.std = field, std

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        key = "data_loader.args.augment"
        if self.field not in record:
            advice = suggestion(self.field, record)
            raise ConfigError(f"AddNoise finds no field '{self.field}'. {advice}", key)
        values = np.asarray(record[self.field])
        if values.dtype.kind not in "biuf":
            raise ConfigError(f"AddNoise needs numbers, and '{self.field}' holds text.", key)
        noisy = values + random.normal(0, self.std, values.shape)
        kept = values.dtype if values.dtype.kind == "f" else np.result_type(values, np.float32)
        return {self.field: noisy.astype(kept)}


EMPTY = "(empty)"


def fill_for(name: str, is_text: bool) -> Spec:
    """Return the transform that makes empty text a category, or masks an empty number."""
    if is_text:
        args = {"field": name, "value": EMPTY}
        return Spec(module="trainrig.transforms", type="FillMissing", args=args)
    return Spec(module="trainrig.transforms", type="MaskMissing", args={"field": name})


def fills_for(source: Source, inputs: Iterable[str]) -> list[Spec]:
    """Return `fill_for` each of `inputs` that is a column of `source`."""
    columns = [name for name in inputs if name in source.columns]
    return [fill_for(name, source.column(name).dtype.kind in "UO") for name in columns]


__all__ = ["AddNoise", "FillMissing", "MaskMissing", "Peak", "PickChannels"]
