"""Data in memory, as one Parquet file. From there on it is read as any file is."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, quoted
from trainrig.io.files import atomic_file

SHAPES = "A 2-D array is a table. A 3-D array or a list of arrays is curves of (samples, channels)."


@dataclass(frozen=True)
class MemoryTable:
    """A table, or a long table of curves, that was made from a DataFrame or from arrays."""

    frame: pd.DataFrame
    options: Mapping[str, Any] = field(default_factory=dict)
    """By dotted key, what the form of the data has already said about how to read it."""
    lengths: np.ndarray | None = None
    """The samples of each curve, if the curves were given one by one."""

    @classmethod
    def of(cls, data: Any, names: Sequence[str] = (), id_column: str = "id") -> Self:
        """Take anything that `trainrig.train` takes as `data`, other than a path or a pair.

        `names` are those of an array's columns or channels, if a trained model has settled them.
        """
        if (frame := as_frame(data)) is not None:
            return cls(frame.set_axis(_names_of(frame), axis=1))
        if holds_curves(data):
            return cls._of_curves(data, names, id_column)
        array = _as_array(data)
        if array.ndim != 2:
            raise DataError(f"The data has the shape {array.shape}. {SHAPES}")
        frame = pd.DataFrame(array, columns=_names_for(array, names, "x")).infer_objects()
        return cls(frame, {"data_loader": "table"})

    @classmethod
    def _of_curves(cls, curves: Any, names: Sequence[str], id_column: str) -> Self:
        args: dict[str, Any] = {"id_column": id_column, "layout": "long"}
        if all(isinstance(curve, pd.DataFrame) for curve in curves):
            parts = list(curves)
            _require_alike([sorted(map(str, part.columns)) for part in parts], "columns")
            frame = pd.concat(parts, ignore_index=not any(parts[0].index.names))
            frame = frame.set_axis(_names_of(frame), axis=1)
            frame = frame.rename_axis([None if n == id_column else n for n in frame.index.names])
        else:
            parts = [_as_curve(place, curve) for place, curve in enumerate(curves)]
            _require_alike([part.shape[1] for part in parts], "number of channels")
            args["channels"] = _names_for(parts[0], names, "channel_")
            frame = pd.DataFrame(np.concatenate(parts), columns=args["channels"])
        lengths = np.array([len(part) for part in parts])
        if not lengths.all():
            raise DataError(f"The curve {lengths.argmin()} has no samples.")
        frame = frame.assign(**{id_column: np.arange(len(parts)).repeat(lengths)})
        options = {f"data_loader.args.{name}": value for name, value in args.items()}
        return cls(frame, {"data_loader": "series"} | options, lengths)

    def __len__(self) -> int:
        return len(self.frame if self.lengths is None else self.lengths)

    def names_in(self, given: Any) -> str | list[str] | None:
        """Return the column or the columns that `given` names, or None if it holds values."""
        if np.isscalar(given):
            name = str(given)
            is_position = name.isdecimal() and name not in self.frame and f"x{name}" in self.frame
            return f"x{name}" if is_position else name
        if not isinstance(given, list | tuple | pd.Index) or not all(map(np.isscalar, given)):
            return None
        names = [str(self.names_in(name)) for name in given]
        are_columns = len(set(names)) == len(names) and all(name in self.frame for name in names)
        return names if are_columns or len(names) != len(self) else None

    def with_values(
        self, values: Any, key: str, names: Sequence[str] = ()
    ) -> tuple[Self, list[str]]:
        """Add the option `key`, which has a value or a row for each record, as columns.

        Returns their names too. Values go by position, whatever their index. For recordings that
        are cut into windows, they may be a list with an array of each one's samples.
        """
        sizes = list(map(len, values)) if isinstance(values, list) and holds_curves(values) else []
        if self.lengths is not None and np.array_equal(sizes, self.lengths):
            table, names = replace(self, lengths=None).with_values(
                np.concatenate(values), key, names
            )
            return replace(table, lengths=self.lengths), names
        if not isinstance(values, pd.Series | pd.DataFrame):
            values = _as_array(values)
            if values.ndim not in (1, 2):
                raise ConfigError(f"it has the shape {values.shape}, not (records,).", key)
        columns = pd.DataFrame(values).infer_objects()
        if len(columns) != len(self):
            noun = "row" if self.lengths is None else "curve"
            raise ConfigError(
                f"it has {counted(len(columns), 'value')} for {counted(len(self), noun)}.", key
            )
        if len(names) != columns.shape[1]:
            names = [n if isinstance(n, str) else f"{key}_{n}" for n in columns.columns]
            names = [key] if names == [f"{key}_0"] else names
        if self.lengths is not None:
            columns = columns.iloc[np.arange(len(self)).repeat(self.lengths)]
        added = {name: columns.iloc[:, place].array for place, name in enumerate(names)}
        for name in added.keys() & set(self.frame):
            if not pd.Series(added[name]).equals(self.frame[name].reset_index(drop=True)):
                raise ConfigError(f"the data has another column '{name}'. Rename one.", key)
        return replace(self, frame=self.frame.assign(**added)), list(names)

    def write(self, path: Path) -> None:
        """Save the table as `DataFrame.to_parquet` would, but also where that would refuse."""
        frame = self.frame
        if frame.empty:
            raise DataError(f"The data is empty: it has the shape {frame.shape}.")
        odd = {name: frame[name] for name, dtype in frame.dtypes.items() if _is_odd(dtype)}
        frame = frame.assign(**{str(name): _storable(column) for name, column in odd.items()})
        if not any(frame.index.names) or set(frame.index.names) & set(frame):
            frame = frame.reset_index(drop=True)
        try:
            table = pa.Table.from_pandas(frame, nthreads=1)
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(
                f"A column holds values of mixed or unknown types ({'; '.join(error.args)}). "
                "Convert it, as with pandas.to_numeric or astype(str), or drop it."
            ) from error
        with atomic_file(path) as file:
            pq.write_table(table, file)


@contextmanager
def called_the_data(path: Path) -> Iterator[None]:
    """Keep the path of a saved table out of errors: the user gave no file, and it is soon gone."""
    try:
        yield
    except (ConfigError, DataError) as error:
        error.args = (re.sub("^the data", "The data", str(error).replace(str(path), "the data")),)
        raise


def as_frame(data: Any) -> pd.DataFrame | None:
    """Return data whose columns have names as a DataFrame, and None for any other."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series) and data.index.inferred_type == "string":
        data = data.to_dict()  # It is a row of a DataFrame.
    if isinstance(data, Mapping):
        is_row = all(map(pd.api.types.is_scalar, data.values()))
        try:
            return pd.DataFrame([data] if is_row else dict(data))
        except ValueError as error:
            raise DataError(f"The data's entries are no columns of a table: {error}.") from error
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        return pd.DataFrame(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return pd.DataFrame(data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):  # Arrow and Polars.
        return pa.table(data).to_pandas()
    return None


def holds_curves(data: Any) -> bool:
    """Return whether `data` is a 3-D array or a list of arrays. A list of lists is a table."""
    is_ragged = getattr(data, "ndim", 0) == 1 and getattr(data, "dtype", None) == np.dtype(object)
    if isinstance(data, list) or is_ragged:
        return len(data) > 0 and all(getattr(part, "ndim", 0) > 0 for part in data)
    return getattr(data, "ndim", 0) == 3 and len(data) > 0


def _as_array(data: Any) -> np.ndarray:
    if hasattr(data, "toarray"):
        raise DataError("A sparse matrix cannot be read. Make it dense with .toarray().")
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(float), np.nan)
    if hasattr(data, "detach"):
        data = data.detach().cpu()
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise DataError(f"The rows of the data differ in length. {SHAPES}") from error
    if array.dtype.kind == "U":  # NumPy makes text of the numbers in rows that hold both.
        return np.asarray(data, object)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_curve(place: int, given: Any) -> np.ndarray:
    curve = _as_array(given)
    if curve.ndim > 2 or curve.dtype.kind not in "biuf":
        raise DataError(f"The curve {place} is {curve.dtype} of shape {curve.shape}. {SHAPES}")
    return curve[:, None] if curve.ndim == 1 else curve


def _require_alike(found: Sequence[object], what: str) -> None:
    for place, own in enumerate(found):
        if own != found[0]:
            raise DataError(
                f"The curves 0 and {place} differ in their {what}: {found[0]} and {own}. {SHAPES}"
            )


def _names_for(array: np.ndarray, settled: Sequence[str], stem: str) -> list[str]:
    if settled and len(settled) != array.shape[1]:
        raise DataError(
            f"The array has {array.shape[1]:,} values along its last axis, but the model takes "
            f"{len(settled):,}: {listed(settled)}."
        )
    return list(settled) or [f"{stem}{place}" for place in range(array.shape[1])]


def _names_of(frame: pd.DataFrame) -> list[str]:
    """Return the columns' names as text. Those with several levels are joined by `_`."""
    levels = (name if isinstance(name, tuple) else [name] for name in frame.columns)
    names = ["_".join(filter(None, map(str, parts))) for parts in levels]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"The data has several columns called {quoted(repeated)}.")
    return names


def _is_odd(dtype: Any) -> bool:
    """Return whether a column may hold what Parquet cannot, or not in a form that is read."""
    inner = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
    return dtype == np.dtype(object) or isinstance(
        inner, pd.SparseDtype | pd.PeriodDtype | pd.IntervalDtype
    )


def _storable(column: pd.Series) -> Any:
    """Return a sparse column as dense, periods as their starts, and intervals as labels."""
    if isinstance(column.dtype, pd.SparseDtype):
        return np.asarray(column)
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.start_time.array
    if column.dtype != object:
        return column.astype(str).where(column.notna()).array
    if np.ndim(column.iloc[0]) > 1:  # Arrow takes arrays of one axis, and lists of any depth.
        return column.map(lambda cell: np.asarray(cell).tolist()).array
    return column.array
