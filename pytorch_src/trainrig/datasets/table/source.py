"""A table's rows, and the arrays that its cells name, as a `Source`."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from trainrig.data import Field, Record, Source
from trainrig.data.field import is_missing
from trainrig.data.location import is_demo, require_inside
from trainrig.data.options import ARGS
from trainrig.data.record_table import RecordTable
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import stamp_of
from trainrig.io.tables import Table

MAX_ARRAY_BYTES = 2 * 2**30


class TableSource(Source):
    """A record for each row of a table. A column of lists or of `.npy` names is an array field.

    The columns `used` are read at once, and any other when it is first asked for.
    """

    location: Path

    def __init__(self, table: Table, used: Collection[str]) -> None:
        table.load(used)
        self.table, self.location = table, table.path
        self.synthetic = is_demo(table.path)
        self.lists = {name: cells for name, cells in table.loaded.items() if table.is_list(name)}
        self.files = {name: cells for name, cells in table.loaded.items() if _names_arrays(cells)}
        scalars = table.columns_except([*filter(table.is_list, table.names), *self.files])
        self.record_table = RecordTable.of_table(table, scalars)
        for cells in self.files.values():
            for index, cell in enumerate(cells.tolist()):
                require_inside(cell, self.locate(index))

    @cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        """The array fields, each shaped as its first valid array is. Axis 0 may vary."""
        lists = {name: _field(name, arrays[0]) for name, arrays in self.lists.items()}
        return lists | {name: self._describe(name) for name in self.files}

    def column_fields(self) -> dict[str, Field]:
        """Describe the columns that have been read, so that no other needs to be."""
        return {
            n: Field.of_column(n, self.columns[n], self.table.units.get(n, ""))
            for n in self.columns
            if n in self.table.loaded or n not in self.table.names
        }

    def present(self) -> np.ndarray:
        if not self.files:
            return super().present()
        paths = ([self._path(name, index) for name in self.files] for index in range(len(self)))
        return np.array([all(path.is_file() for path in row) for row in paths], bool)

    def read(self, index: int, names: Collection[str]) -> Record:
        arrays = {name: _mapped(self._path(name, index)) for name in names if name in self.files}
        record = {name: np.array(a, a.dtype.newbyteorder("=")) for name, a in arrays.items()}
        return record | {name: self.lists[name][index] for name in names if name in self.lists}

    def stamps(self, indices: Sequence[int]) -> list[object]:
        whole = hash(tuple(map(stamp_of, self.table.files)))
        paths = ([self._path(name, index) for name in self.files] for index in indices)
        return [
            [(path, stamp_of(path)) for path in row] + ([(whole, index)] if self.lists else [])
            for index, row in zip(indices, paths, strict=True)
        ]

    def explain_missing(self, name: str) -> str:
        return f"{self.location} has no column '{name}'. {suggestion(name, self.table.names)}"

    def explain_empty(self, name: str) -> str:
        return (
            f"'{name}' is empty, NaN or infinite. The table's empty cells are in: {self._gaps}. In "
            f"training, {ARGS}.fill_missing=true fills those of the inputs, and "
            f"{ARGS}.exclude=[...] leaves columns out."
        )

    def empty_cells(self, names: Collection[str], rows: np.ndarray) -> str:
        """Count empty cells by column, as in `weight (3), site (2)`. Empty if there are none."""
        counts = {n: is_missing(self.columns[n])[rows].sum() for n in self.columns if n in names}
        found = [f"{name} ({count:,})" for name, count in counts.items() if count]
        return listed(found) if found else ""

    @cached_property
    def _gaps(self) -> str:
        return self.empty_cells(self.table.loaded, np.arange(len(self)))

    def _path(self, name: str, index: int) -> Path:
        return self.location.parent / str(self.files[name][index]).replace("\\", "/")

    def _describe(self, name: str) -> Field:
        failure = "none of its files is on disk."
        for index in np.flatnonzero(self.present()).tolist():
            try:
                array = _mapped(self._path(name, index))
            except DamagedRecordError as error:
                failure = str(error)
                continue
            return _field(name, array)
        raise DataError(f"The column '{name}' names arrays, but {failure}")


def _field(name: str, array: np.ndarray) -> Field:
    shape: Any = (None, *array.shape[1:]) if array.ndim else ()
    dtype = "float64" if array.dtype.itemsize > 4 else "float32"
    return Field(name, dtype, shape, "row" if array.ndim else "record")


def _names_arrays(cells: np.ndarray) -> bool:
    if cells.dtype.kind != "U" or not (given := cells != "").any():
        return False
    return all(str(cell).lower().endswith(".npy") for cell in cells[given])


def _mapped(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read_header = getattr(np.lib.format, f"read_array_header_{2 - is_first_version}_0")
            shape, _, dtype = read_header(file)
        size = math.prod(shape) * dtype.itemsize
        array = np.lib.format.open_memmap(path, "r") if size <= MAX_ARRAY_BYTES else None
    except (OSError, ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise DamagedRecordError(f"{path} is cut short, pickled or not .npy ({error}).") from error
    if array is None:
        raise DamagedRecordError(
            f"{path} declares {size:,} bytes; the limit is {MAX_ARRAY_BYTES:,}."
        )
    if array.dtype.kind not in "fiub":
        raise DamagedRecordError(f"{path} holds {array.dtype}, not real numbers.")
    return array
