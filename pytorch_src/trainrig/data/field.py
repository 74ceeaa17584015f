"""What a named value of a record is: its type, shape, channels and units."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from trainrig.errors import DataError
from trainrig.formatting import listed

Record = dict[str, Any]
"""One record's NumPy arrays and scalars, by field name."""

TEXT = "text"
DATE_UNIT = "s since 1970"
"""The unit of a date, which reaches a model as a number."""


@dataclass(frozen=True)
class Axis:
    """What a field's evenly spaced rows stand for, such as punch depth from 0 to 30 mm."""

    name: str
    unit: str
    start: float
    stop: float


@dataclass(frozen=True)
class Windowing:
    """How records were cut from long recordings. All sizes count samples."""

    size: int
    stride: int
    baseline: int = 0
    """How many samples at the start of each recording are its normal state, if any."""
    period: float | None = None
    """The usual time from one sample to the next, in `unit`. None without times or a rate."""
    unit: str = ""
    is_dated: bool = False
    """Whether the times are dates, which batches hold as seconds since 1970."""


@dataclass(frozen=True)
class Field:
    """Describes one named value of a record, such as a curve, an image or a table's cell.

    Args:
        name: What configs and batches call it.
        dtype: The name of a NumPy type, or `text`.
        shape: Its shape in one record, with None where records may differ. Channels lie on the
            last axis; a scalar or a plain series has one.
        level: What axis 0 counts: nothing in particular (`record`), a series' or an image's rows,
            or a graph's nodes or edges. A `voxel` field is a volume, whose first three axes may
            all differ between records. Whole volumes come one to a batch; in training, an
            augmentation cuts windows of one size.
        channels: The channels' names, by which new data is matched.
        units: One unit for all channels, or one for each.
        axis: What evenly spaced rows stand for, such as a depth.
        mask: The name of a boolean field that is False where this one holds no measurement. Its
            shape is the start of this field's.
        extent: The name of a field that keeps what resampling would lose, such as the number of
            rows as measured.

    Example:
        >>> from trainrig.data import Field
        >>> signal = Field("signal", shape=(None, 2), level="row", channels=("angle", "torque"))
        >>> signal.find_channels(["torque"])
        [1]
    """

    name: str
    dtype: str = "float32"
    shape: tuple[int | None, ...] = ()
    level: Literal["record", "row", "node", "edge", "voxel"] = "record"
    channels: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    axis: Axis | None = None
    mask: str | None = None
    extent: str | None = None
    keeps_extremes: bool = False
    """Whether resampling to fewer rows keeps the peaks and dips that fall between the new rows."""
    constants: tuple[tuple[str, float], ...] = ()
    """Named numbers that the data states for all records, such as each isolated atom's energy."""
    windowing: Windowing | None = None
    """Set if each record is a window of a long recording."""

    @classmethod
    def of_column(cls, name: str, values: np.ndarray, unit: str = "") -> Self:
        if values.dtype.kind == "M":
            return cls(name, "float64", units=(DATE_UNIT,))
        dtype = TEXT if values.dtype.kind in "UO" else values.dtype.name
        return cls(name, dtype, units=(unit,) if unit else ())

    @property
    def is_date(self) -> bool:
        return self.units == (DATE_UNIT,)

    @property
    def has_channel_axis(self) -> bool:
        return len(self.shape) > {"record": 0, "voxel": 3}.get(self.level, 1)

    @property
    def channel_count(self) -> int:
        return (self.shape[-1] or 1) if self.has_channel_axis else 1

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The channels' own names, or made-up ones for display."""
        if self.channels or self.channel_count == 1:
            return self.channels or (self.name,)
        return tuple(f"{self.name}[{position}]" for position in range(self.channel_count))

    @property
    def unit(self) -> str:
        """The unit that all channels share, if they do."""
        return self.units[0] if len(set(self.units)) == 1 else ""

    def unit_of(self, channel: int) -> str:
        return self.units[channel] if len(self.units) > 1 else self.unit

    def find_channels(self, names: Iterable[str]) -> list[int]:
        """Return the position of each named channel on the last axis."""
        names = list(names)
        if missing := [name for name in names if name not in self.channels]:
            raise DataError(
                f"'{self.name}' has no channel {listed(missing)}. "
                f"Its named channels are: {listed(self.channels)}."
            )
        return [self.channels.index(name) for name in names]

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        if not self.windowing:
            del stored["windowing"]
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        tuples = {key: tuple(stored[key]) for key in ("shape", "channels", "units")}
        tuples["constants"] = tuple(map(tuple, stored.get("constants", ())))
        axis = Axis(**stored["axis"]) if stored["axis"] else None
        windowing = Windowing(**stored["windowing"]) if "windowing" in stored else None
        return cls(**{**stored, **tuples, "axis": axis, "windowing": windowing})


Fields = Mapping[str, Field]


def has_volumes(fields: Fields) -> bool:
    return any(field.level == "voxel" for field in fields.values())


def windowing_of(fields: Iterable[Field]) -> Windowing | None:
    """Return how the records with these fields were cut, or None if they are no windows."""
    return next((field.windowing for field in fields if field.windowing), None)


def as_text(values: Sequence[str]) -> np.ndarray:
    """Return texts as an array: of objects, if padding all to the longest would waste much."""
    lengths = list(map(len, values))
    padded = len(lengths) * max(lengths, default=0)
    return np.array(values, object if padded > max(2**26, 20 * sum(lengths)) else str)


def dates_as_seconds(values: Any) -> Any:
    """Return dates as float64 seconds since 1970, with NaN for NaT, and anything else as it is."""
    if not isinstance(values, np.ndarray | np.generic) or values.dtype.kind != "M":
        return values
    return (values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def is_missing(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that are NaN, NaT, infinite or empty text."""
    return values == "" if values.dtype.kind in "UO" else ~np.isfinite(values)


def describe_missing(name: str) -> str:
    return (
        f"'{name}' is empty, NaN or infinite. In training, the FillMissing transform can fill it."
    )


ELEMENTS = 118
