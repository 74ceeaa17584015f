"""A file of samples as pieces of its rows, so that a long recording need not fit into memory."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.datasets.series.curves import Reading, Rows
from trainrig.datasets.series.formats import READERS, Variable, is_hdf5, read_hdf5, suffix_of
from trainrig.datasets.series.recordings import at_rate, rows_of, stated_rate, variables_of
from trainrig.datasets.series.sheets import is_long_table, read_sheet, rows_of_long_table
from trainrig.io.tables import open_pieces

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
