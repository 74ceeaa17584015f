"""A file of long recordings: which columns are the id, time, labels and channels, and its rows.

The rows come in pieces, so that a recording need not fit into memory."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data.field import is_missing
from trainrig.data.options import ARGS
from trainrig.datasets.series.curves import LABEL_WORDS, LIFE, SIGNAL, Reading, Rows
from trainrig.datasets.series.formats import READERS, Variable, is_hdf5, read_hdf5, suffix_of
from trainrig.datasets.series.recordings import at_rate, rows_of, stated_rate, variables_of
from trainrig.datasets.series.sheets import is_long_table, read_sheet, rows_of_long_table
from trainrig.datasets.series.times import time_names
from trainrig.errors import DataError
from trainrig.formatting import listed
from trainrig.io.tables import folded, headerless_width, open_pieces

CELLS_AT_ONCE = 2**21
SHORT = 2**13
"""An array with no more rows is never cut. No piece has fewer, so rows outnumber its channels."""


def read_pieces(path: Path, reading: Reading, is_alone: bool) -> Iterator[Rows]:
    """Yield a file's rows in its own order, with all of its columns.

    Long tables in text or Parquet, and HDF5 files, are read piece by piece. Any other file is read
    whole, and so is one that must be resampled, since a filter needs a sample's neighbours.
    """
    is_table = suffix_of(path) not in READERS
    pieces = _table_pieces(path, reading, is_alone) if is_table else _array_pieces(path, reading)
    first, rate = next(pieces), reading.sample_rate
    is_timed = reading.time or first.time or first.ids is not None
    if is_timed or not first.rate or not isinstance(rate, int | float) or first.rate == rate:
        yield from itertools.chain([first], pieces)
        return
    parts = [first.columns, *(piece.columns for piece in pieces)]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in first.columns}
    yield at_rate(replace(first, columns=columns), rate, reading.named)


def _table_pieces(path: Path, reading: Reading, is_alone: bool) -> Iterator[Rows]:
    options = reading.options
    tables = open_pieces(path, reading.id_names, reading.kinds, options, CELLS_AT_ONCE)
    first = next(tables)
    if not is_long_table(first, reading):
        rows = read_sheet(path, reading, True, is_alone)
        yield replace(rows, rate=stated_rate(rows.metadata))
        return
    for table in itertools.chain([first], tables):
        yield replace(rows_of_long_table(table, reading, True), rate=stated_rate(table.metadata))


def _array_pieces(path: Path, reading: Reading) -> Iterator[Rows]:
    """Arrays are cut only if those that are long have one length and one clock."""
    whole = [] if is_hdf5(path) else variables_of(path, reading)
    shapes: set[tuple[int, ...]] = set()

    def variables(rows: slice) -> list[Variable]:
        def cut(array: Any) -> Any:
            shape = np.shape(array)
            shapes.add(shape)
            if not shape or max(shape) <= SHORT:
                return array[()] if hasattr(array, "shape") else array
            return array[(slice(None),) * int(np.argmax(shape)) + (rows,)]

        if whole:
            return [replace(variable, value=cut(variable.value)) for variable in whole]
        return variables_of(path, reading, partial(read_hdf5, cut=cut))

    clocks = {(v.rate, v.times is None) for v in variables(slice(SHORT)) if np.size(v.value) > 1}
    long = [shape for shape in shapes if shape and max(shape) > SHORT]
    lengths, is_alike = set(map(max, long)), len(clocks) == 1 and clocks.pop()[1]
    if len(lengths) != 1 or not is_alike:
        yield rows_of(path, variables(slice(None)), reading)
        return
    length = lengths.pop()
    count = max(1, length // max(SHORT, CELLS_AT_ONCE // 8))
    for start, stop in itertools.pairwise(np.linspace(0, length, count + 1).astype(int).tolist()):
        yield rows_of(path, variables(slice(start, stop)), reading)


MOST_CLASSES = 50
_MORE_LABEL_WORDS = {"changepoint", "failure", "attack", "outlier", "anomalous", "faulty", "normal"}
_ID_NAME = re.compile(
    r"(recording|machine|unit|engine|asset|device|(simulation_)?run)(_(id|name|number|nr|no))?"
)
_NUMBERED_PREFIX = re.compile(r"[A-Za-z]*\d{2,}_")


def with_roles(path: Path, reading: Reading, is_alone: bool) -> Reading:
    """Return `reading` with all that it left open settled by the start of one file.

    That is the names of columns without a header, the id, the time, the channels and the labels.
    """
    is_table = suffix_of(path) not in READERS
    if is_table and not reading.options.column_names and reading.layout in ("auto", "long"):
        names = [f"column_{n + 1}" for n in range(headerless_width(path, reading.options))]
        reading = replace(reading, options=replace(reading.options, column_names=tuple(names)))
    rows = next(read_pieces(path, reading, is_alone))
    time = reading.time or rows.time or (_clock(rows, reading) if reading.finds_time else None)
    lacks_id = is_table and rows.ids is None and len(reading.id_names) > 1
    if lacks_id and (id := _id_among(rows, time, reading, is_alone)):
        reading = replace(reading, id_names=[id])
        rows = next(read_pieces(path, reading, is_alone))
        time = time or (_clock(rows, reading) if reading.finds_time else None)

    others = [name for name in rows.columns if name not in (time, *reading.channels)]
    labels = [*reading.named, *(name for name in others if is_label(name, rows.columns[name]))]
    numbers = [n for n in rows.channels or others if rows.columns[n].dtype.kind in "biuf"]
    channels = reading.channels or [name for name in numbers if name not in labels]
    if not channels:
        raise DataError(
            f"{path} has no column of numbers for the field '{SIGNAL}'. Its columns are: "
            f"{listed(rows.columns)}. {ARGS}.channels names them."
        )
    if not is_table and not reading.channels and (patterns := _without_prefix(channels)):
        reading, channels = replace(reading, patterns=patterns), list(patterns)
    rate = rows.rate if reading.sample_rate == "auto" else reading.sample_rate
    notation = {name: found for name, found in rows.other_data.items() if name != "layout"}
    return replace(
        reading,
        channels=channels,
        time=time,
        finds_time=False,
        sample_rate=None if time else rate,
        named=list(dict.fromkeys(labels)),
        options=replace(reading.options, **notation),
    )


def is_label(name: str, values: np.ndarray) -> bool:
    """Return whether a column plainly is a label: by its name, and by having few whole values.

    >>> is_label("fault_code", np.array([0, 0, 3])), is_label("y", np.array([0.2, -0.1, 0.4]))
    (True, False)
    """
    spelled = _spelled(name)
    if LIFE.fullmatch(spelled) or spelled == "split":
        return True
    words = {word.removesuffix("s") for word in spelled.split("_")} | {*spelled.split("_")}
    words |= {spelled.replace("_", "")}
    if not words & (LABEL_WORDS | _MORE_LABEL_WORDS) or values.dtype.kind not in "biuf":
        return False
    given = values[~is_missing(values)]
    is_steady = 2 * np.count_nonzero(given[1:] != given[:-1]) <= len(given)
    is_axis = "y" in words and not is_steady  # A coarse sensor has few values too, but jitters.
    return not is_axis and not (given % 1).any() and len(np.unique(given)) <= MOST_CLASSES


def _clock(rows: Rows, reading: Reading) -> str | None:
    """Return the column of times: by its name, or one of dates, or else one that counts up."""
    free = {n: v for n, v in rows.columns.items() if n not in (*reading.channels, *reading.named)}
    order = slice(None) if rows.keys is None else rows.keys.argsort(kind="stable")
    is_inside = True if rows.keys is None else rows.keys[order][1:] == rows.keys[order][:-1]
    dates = [name for name, values in free.items() if values.dtype.kind == "M"]
    for name in (*(n for n in time_names(rows.units) if n in free), *dates):
        values = free[name][order]
        varies = len(rows) < 2 or ((values[1:] != values[:-1]) & is_inside).any()
        if values.dtype.kind in "iufM" and varies:
            return name
    for name, values in free.items():
        steps = np.diff(values[order]) if values.dtype.kind in "iuf" else np.zeros(0)
        if 10 * np.count_nonzero(steps == 1) > 9 * len(rows):
            return name
    return None


def _id_among(rows: Rows, time: str | None, reading: Reading, is_alone: bool) -> str | None:
    """Return the column that tells the recordings of a table apart, though it is not called `id`.

    It is named for a machine or a run, or takes a new value exactly where the time starts again,
    or it is text that tells apart the rows of each time.
    """
    free = {
        name: values
        for name, values in rows.columns.items()
        if name not in (time, *reading.channels, *reading.named)
        and not is_missing(values).any()
        and (values.dtype.kind in "iUO" or (values.dtype.kind == "f" and not (values % 1).any()))
    }
    changes = {name: np.flatnonzero(values[1:] != values[:-1]) for name, values in free.items()}
    for name in free:
        if _ID_NAME.fullmatch(_spelled(name)) and (is_alone or len(changes[name])):
            return name
    if not time:
        return None
    times = rows.columns[time]
    restarts, moments = (
        np.flatnonzero(times[1:] < times[:-1]),
        np.unique(times, return_inverse=True)[1],
    )
    for name, values in free.items():
        kinds, codes = np.unique(values, return_inverse=True)
        in_turn = len(kinds) == len(restarts) + 1 and np.array_equal(changes[name], restarts)
        is_text = values.dtype.kind in "UO" and 2 * moments.max() < len(rows) + 1
        side_by_side = is_text and len(np.unique(moments * len(kinds) + codes)) == len(rows)
        if 1 < len(kinds) < len(rows) / 4 and (in_turn or side_by_side):
            return name
    return None


def _spelled(name: str) -> str:
    """Return a name's words in lower case, joined by underscores: `faultCode` is `fault_code`."""
    return folded(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name))


def _without_prefix(channels: Sequence[str]) -> dict[str, str]:
    """Return a pattern for each channel, if all start with one number, as a recorder's runs do.

    So `run017_speed` is the channel `speed`, which the next file calls `run018_speed`.
    """
    match = _NUMBERED_PREFIX.match(channels[0])
    if not match or not all(name.startswith(match[0]) for name in channels):
        return {}
    return {name[match.end() :]: f"*_{name[match.end() :]}" for name in channels}
