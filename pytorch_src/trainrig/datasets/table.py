"""A table with a row for each record: its source, its loader and its synthetic demo data."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import csv

from trainrig.data import Field, Fields, Loader, Record, Source
from trainrig.data.field import is_missing
from trainrig.data.location import DATA_DIR_KEY, given_or_demo, is_demo, require_inside, start_demo
from trainrig.data.options import ARGS, LoaderOptions, as_list
from trainrig.data.recipe import Recipe
from trainrig.data.record_table import RecordTable
from trainrig.data.splits import all_indices
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import stamp_of
from trainrig.io.tables import (
    Kind,
    Mark,
    ReadOptions,
    Table,
    find_parts,
    is_log,
    is_table,
    open_table,
)
from trainrig.terminal import log
from trainrig.transforms import fills_for

MAX_ARRAY_BYTES = 2 * 2**30

DEMO_NAME = "table-synthetic-v1"
DEFAULT_RECORDS, FEWEST_RECORDS, MOST_RECORDS = 600, 10, 10**7
JOBS = {
    "Classification": ("target", "grade"),
    "Regression": ("target", "weight"),
    "Anomaly": ("normal", {"grade": "good"}),
}
"""The short key that says what each task learns from the demo data. The first is the default."""
FLOW_OF_MATERIAL = {"ABS": 0.0, "PC": -0.8, "PP": 0.8}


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


class TableDataLoader(Loader):
    """Batches from the table that `data_dir` names. A column may hold lists or name `.npy` files.

    `inputs` defaults to all columns but the target, the id, saved row numbers, those that split
    the data and `exclude`. The id is `id_column`, else a column called `id` or `index`, else the
    row's number from 0. `columns` gives the kind of any column that would be misjudged, such as
    labels written as numbers. With `fill_missing`, an empty cell of an input is no damage: a
    number is masked, and text becomes a category of its own. See docs/formats/tables.md.
    """

    source: TableSource
    tied_to_data = ("exclude",)

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        id_column: str | None = None,
        require_id: bool = True,
        columns: dict[str, Kind] | None = None,
        exclude: str | list[str] | None = None,
        fill_missing: bool = False,
        missing_values: list[str | int | float] | str | int | float | None = None,
        date_format: str | dict[str, str] | None = None,
        sheet: str | int | None = None,
        encoding: str = "utf-8",
        column_names: list[str] | None = None,
        decimal_mark: Mark | dict[str, Mark] | None = None,
        thousands_mark: Mark | dict[str, Mark] | None = None,
        table_rules: Literal[1, 2, 3] = 3,
        **options: Any,
    ) -> None:
        given, excluded = self.Options.parse(options, ARGS), as_list(exclude)
        splitting = splitting_columns(given)
        named = [*given.input_names, *given.target_names, *(columns or ()), *excluded, *splitting]
        table = open_table(
            _find_table(data_dir),
            [id_column] if id_column else ["id", "index"],
            columns,
            None if id_column and require_id else named,
            known=named,
            options=ReadOptions.of(
                missing_values,
                date_format,
                sheet,
                table_rules=table_rules,
                encoding=encoding,
                column_names=column_names,
                decimal_mark=decimal_mark,
                thousands_mark=thousands_mark,
            ),
        )
        source, options = open_columns(table, options, exclude, fill_missing)
        super().__init__(source, **options)

    @staticmethod
    def records_in(given: Any, raw: Fields, args: Mapping[str, Any]) -> Any:
        """Each row of a DataFrame is a record."""
        if not (hasattr(given, "groupby") and given.ndim == 2):
            return Loader.records_in(given, raw, args)
        return given.astype(object).where(given.notna(), None).to_dict("records")

    def default_names(self) -> list[str]:
        return list(self.source.table.names)

    def args_for_other_data(self) -> dict[str, Any]:
        return settled_args(self, self.source.table) | {"require_id": False}

    def warn_of_traps(self) -> None:
        keys = self.source.table.keys
        is_text = keys.dtype.kind == "U" and len(keys) > 1
        if is_text and not keys[-1].isdigit() and np.char.isdigit(keys[:-1]).all():
            log.warning(f"The last row's id is '{keys[-1]}'. If it is a row of totals, remove it.")
        warn_of_filled_cells(self, self.source)

    def warn_at_inference(self) -> None:
        self.warn_of_traps()


def _find_table(data_dir: str | Path | None) -> Path:
    """Return the file, the only table in the folder, or the folder if it holds a table's parts."""
    path = given_or_demo(data_dir, DEMO_NAME, write_demo)
    if not path.exists():
        raise ConfigError(f"there is no file {path}.", DATA_DIR_KEY)
    if not path.is_dir() or (path / "_delta_log").is_dir() or is_log(path):
        return path
    tables = [file for file in sorted(path.glob("[!.~_]*")) if file.is_file() and is_table(file)]
    # A workbook beside a CSV file is most likely what that was exported from.
    exported = [
        file for file in tables if file.suffix.lower() in (".csv", ".tsv", ".parquet", ".pq")
    ]
    if len(exported or tables) == 1:
        return (exported or tables)[0]
    if not is_table(path) or not {*exported} <= {*find_parts(path)}:
        found = listed(table.name for table in tables)
        raise ConfigError(f"name one table. Those in {path} are: {found}.", DATA_DIR_KEY)
    return path


def open_columns(
    table: Table,
    options: Mapping[str, Any],
    exclude: str | list[str] | None,
    fill_missing: bool,
    make_source: Callable[..., TableSource] = TableSource,
    arrays: Sequence[str] = (),
) -> tuple[TableSource, dict[str, Any]]:
    """Read the columns in use. Return the source, and `options` with their `inputs` filled in.

    `arrays` are the fields that `make_source` offers beside the table's columns.
    """
    options = dict(options)
    given = LoaderOptions.parse(
        {k: options[k] for k in options if k in LoaderOptions.model_fields}, ARGS
    )
    excluded, names = as_list(exclude), [*table.names, *arrays]
    if unknown := sorted(set(excluded) - set(names)):
        advice = suggestion(unknown[0], names)
        raise ConfigError(f"there is no column '{unknown[0]}'. {advice}", f"{ARGS}.exclude")
    inputs = given.input_names
    if given.target_names and given.inputs is None:
        inputs = [
            *_default_inputs(table, given),
            *(n for n in arrays if n not in given.target_names),
        ]
    options["inputs"] = inputs = [name for name in inputs if name not in excluded]

    used = Recipe(inputs, given.target_names, given.transforms).needs(
        [*inputs, *given.target_names]
    )
    uses_all = not used or callable(given.where)
    source = make_source(table, names if uses_all else [*used, *splitting_columns(given), "split"])
    if fill_missing:
        options["transforms"] = [*given.transforms, *fills_for(source, inputs)]
    return source, options


def settled_args(loader: Loader, table: Table) -> dict[str, Any]:
    """Return the inputs and each column's kind and notation, by which other data must be read."""
    where = loader.options.where
    names = [*loader.records.raw, *loader.records.carried]
    names += where if isinstance(where, Mapping) else []
    args = {"inputs": loader.options.input_names, "columns": table.kinds_of(names)}
    return args | table.notation_of(names)


def warn_of_filled_cells(loader: Loader, source: TableSource) -> None:
    """Count the empty cells that `fill_missing` or a transform has filled."""
    used, recipe = all_indices(loader.splits), loader.records.recipe
    if filled := source.empty_cells(recipe.needs(recipe.inputs), used):
        log.warning(f"Empty cells were filled in: {filled}.")


def splitting_columns(options: LoaderOptions) -> list[str]:
    """Return the columns by which records are filtered and split."""
    names = [options.split_by, options.split_in_order, options.stratify]
    names += options.where if isinstance(options.where, Mapping) else []
    return [name for name in names if isinstance(name, str) and name != "auto"]


def _default_inputs(table: Table, options: LoaderOptions) -> list[str]:
    others = {*options.target_names, table.id_column, "split"}
    others |= {options.split_by, options.split_in_order, *table.bookkeeping_columns()}
    return [name for name in table.names if name not in others]


def write_demo(folder: Path, records: int = DEFAULT_RECORDS, seed: int = 0) -> None:
    """Write a synthetic `parts.csv`, with the class `grade` and the number `weight` to predict."""
    about = (
        "A synthetic table of injection-moulded parts.\n"
        "Melt that flows too little gives a short shot, and melt that flows too well gives flash."
    )
    start_demo(folder, about, records, FEWEST_RECORDS, MOST_RECORDS)
    random = np.random.RandomState(seed)
    heat, pressure, cooling, chance, scatter = random.normal(size=(5, records))
    material = random.randint(len(FLOW_OF_MATERIAL), size=records)
    flow = np.array([*FLOW_OF_MATERIAL.values()])[material] + 0.1 * chance
    flow += np.tanh(heat) + 0.8 * pressure + 0.3 * heat * pressure
    columns = {
        "id": np.arange(1, records + 1),
        "machine": random.choice(["M1", "M2", "M3"], records),
        "material": np.array([*FLOW_OF_MATERIAL])[material],
        "melt_temperature": np.round(235 + 10 * heat, 1),
        "pressure": np.round(900 + 80 * pressure),
        "cooling_time": np.round(18 + 2 * cooling, 1),
        "weight": np.round(42 + 0.3 * flow + 0.1 * cooling + 0.1 * scatter, 2),
        "grade": np.array(["short_shot", "good", "flash"])[np.digitize(flow, [-1, 1])],
    }
    with (folder / "parts.csv").open("wb") as file:
        file.write(f"{','.join(columns)}\n".encode())  # Arrow would quote the header.
        plain = csv.WriteOptions(include_header=False, quoting_style="none")
        csv.write_csv(pa.table(columns), file, plain)
