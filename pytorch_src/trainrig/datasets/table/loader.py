"""The loader for a table with a row per record, and its choice of columns."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainrig.data import Fields, Loader
from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.options import ARGS, LoaderOptions, as_list
from trainrig.data.recipe import Recipe
from trainrig.data.splits import all_indices
from trainrig.datasets.table import demo
from trainrig.datasets.table.source import TableSource
from trainrig.errors import ConfigError
from trainrig.formatting import listed, suggestion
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
        table_rules: Literal[1, 2] = 2,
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
                first_rules=table_rules == 1,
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
    path = given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo)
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
    """Read the columns in use. Returns the source, and a loader's `options` with inputs settled.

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
    others |= {options.split_by, options.split_in_order, *table.row_number_columns()}
    return [name for name in table.names if name not in others]
