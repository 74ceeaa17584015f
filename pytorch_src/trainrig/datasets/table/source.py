"""A table's rows, and the arrays that its cells name, as a `Source`."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Field, Record, Source
from trainrig.data.field import is_missing
from trainrig.data.location import require_inside
from trainrig.data.options import ARGS
from trainrig.data.table import Kind, Table, read_table
from trainrig.datasets.table.parquet import read_parquet
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.io.files import stamp_of

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *PARQUET)
MAX_ARRAY_BYTES = 2 * 2**30


class TableSource(Source):
    """`named` are columns that the config mentions, by which the header is recognised."""

    location: Path

    def __init__(
        self, path: Path, id_column: str | None, kinds: Mapping[str, Kind], named: Sequence[str]
    ) -> None:
        id_names = [id_column] if id_column else ["id", "index"]
        self.table: Table = (
            read_parquet(path, id_names, kinds)
            if path.suffix.lower() in PARQUET
            else read_table(path, id_names, kinds, landmarks=None if id_column else named)
        )
        self.table.require([id_column] if id_column else [], "id_column")
        self.location, self.id_column = path, id_names[0]
        self.ids, self.names = np.array(self.table.ids), list(self.table.columns)
        self.files = {n: cells for n, cells in self.table.columns.items() if _names_arrays(cells)}
        self.columns = {n: c for n, c in self.table.columns.items() if n not in self.files}
        for cells in self.files.values():
            for index, cell in enumerate(cells.tolist()):
                require_inside(cell, self.locate(index))

    @cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        """As the first valid file of each column has it. Axis 0 counts rows."""
        return {name: self._describe(name) for name in self.files}

    def present(self) -> np.ndarray:
        paths = ([self._path(name, index) for name in self.files] for index in range(len(self)))
        return np.array([all(path.is_file() for path in row) for row in paths], bool)

    def read(self, index: int, names: Collection[str]) -> Record:
        arrays = {name: _mapped(self._path(name, index)) for name in names}
        return {name: np.array(a, a.dtype.newbyteorder("=")) for name, a in arrays.items()}

    def stamps(self, indices: Sequence[int]) -> list[object]:
        paths = [self._path(name, index) for index in indices for name in self.files]
        return [(path, stamp_of(path)) for path in paths]

    def split_order(self) -> np.ndarray:
        return np.argsort(self.ids, kind="stable")

    def locate(self, index: int, name: str | None = None) -> str:
        return f"Record {self.ids[index]} ({self.table.locate(index)})"

    def column(self, name: str) -> np.ndarray:
        self.table.refuse_doubts(name)
        return self.columns[name]

    def explain_empty(self, name: str) -> str:
        return (
            f"'{name}' is empty, NaN or infinite. The table's empty cells are in: {self._gaps}. In "
            f"training, {ARGS}.fill_missing=true fills those of the inputs, and "
            f"{ARGS}.exclude=[...] leaves columns out."
        )

    def empty_cells(self, names: Collection[str], rows: np.ndarray) -> str:
        """`weight (3), site (2)`, or nothing if there are none."""
        counts = {
            n: is_missing(cells[rows]).sum() for n, cells in self.columns.items() if n in names
        }
        found = [f"{name} ({count:,})" for name, count in counts.items() if count]
        return listed(found) if found else ""

    @cached_property
    def _gaps(self) -> str:
        return self.empty_cells(self.columns, np.arange(len(self)))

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
            shape: Any = (None, *array.shape[1:]) if array.ndim else ()
            dtype = "float64" if array.dtype.itemsize > 4 else "float32"
            return Field(name, dtype, shape, "row" if array.ndim else "record")
        raise DataError(f"The column '{name}' names arrays, but {failure}")


def _names_arrays(cells: np.ndarray) -> bool:
    given = cells[cells != ""] if cells.dtype.kind == "U" else cells[:0]
    return len(given) > 0 and bool(np.char.endswith(np.char.lower(given), ".npy").all())


def _mapped(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise DamagedRecordError(f"{path} is cut short, pickled or not .npy ({error}).") from error
    if array.dtype.kind not in "fiub":
        raise DamagedRecordError(f"{path} holds {array.dtype}, not real numbers.")
    if array.nbytes > MAX_ARRAY_BYTES:
        raise DamagedRecordError(
            f"{path} holds {array.nbytes:,} bytes; the limit is {MAX_ARRAY_BYTES:,}."
        )
    return array
