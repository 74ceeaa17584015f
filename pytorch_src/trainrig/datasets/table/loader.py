"""The loader for those who would write no Python."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainrig.data import Loader
from trainrig.data.location import DATA_DIR_KEY
from trainrig.data.options import ARGS, as_list
from trainrig.datasets.table.columns import (
    open_columns,
    settled_args,
    splitting_columns,
    warn_of_filled_cells,
)
from trainrig.datasets.table.source import TableSource
from trainrig.errors import ConfigError
from trainrig.formatting import listed
from trainrig.io.files import absolute
from trainrig.io.tables import Kind, ReadOptions, is_table, open_table
from trainrig.terminal import log


class TableDataLoader(Loader):
    """Batches from the table that `data_dir` names. A column may hold lists or name `.npy` files.

    `inputs` defaults to all columns but the target, the id, saved row numbers, those that split
    the data and `exclude`. The id is `id_column`, else a column called `id` or `index`, else the
    row's number from 0. `columns` gives the kind of any column that would be misjudged, such as
    labels written as numbers. With `fill_missing`, an empty cell of an input is no damage: a
    number is masked, and text becomes a category of its own. See docs/tables.md.
    """

    source: TableSource
    tied_to_data = ("exclude",)

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        id_column: str | None = None,
        columns: dict[str, Kind] | None = None,
        exclude: str | list[str] | None = None,
        fill_missing: bool = False,
        missing_values: list[str | int | float] | str | int | float | None = None,
        date_format: str | dict[str, str] | None = None,
        sheet: str | int | None = None,
        encoding: str = "utf-8",
        column_names: list[str] | None = None,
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
            None if id_column else named,
            options=ReadOptions.of(
                missing_values,
                date_format,
                sheet,
                table_rules,
                encoding=encoding,
                column_names=column_names,
            ),
        )
        source, options = open_columns(table, options, exclude, fill_missing)
        super().__init__(source, **options)

    def default_names(self) -> list[str]:
        return list(self.source.table.names)

    def args_for_other_data(self) -> dict[str, Any]:
        return settled_args(self, self.source.table)

    def warn_of_traps(self) -> None:
        keys = self.source.table.keys
        is_text = keys.dtype.kind == "U" and len(keys) > 1
        if is_text and not keys[-1].isdigit() and np.char.isdigit(keys[:-1]).all():
            log.warning(f"The last row's id is '{keys[-1]}'. If it is a row of totals, remove it.")
        warn_of_filled_cells(self, self.source)

    def warn_at_inference(self) -> None:
        self.warn_of_traps()


def _find_table(data_dir: str | Path | None) -> Path:
    """The file, the only table in the folder, or the folder if it holds one table's parts."""
    path = absolute("data" if data_dir is None else data_dir)
    if not path.exists():
        raise ConfigError(f"there is no file {path}.", DATA_DIR_KEY)
    if not path.is_dir():
        return path
    tables = [file for file in sorted(path.glob("[!.~_]*")) if file.is_file() and is_table(file)]
    # A workbook beside a CSV file is most likely what that was exported from.
    exported = [
        file for file in tables if file.suffix.lower() in (".csv", ".tsv", ".parquet", ".pq")
    ]
    if len(exported or tables) == 1:
        return (exported or tables)[0]
    if not is_table(path):
        found = listed(table.name for table in tables)
        raise ConfigError(f"name one table. Those in {path} are: {found}.", DATA_DIR_KEY)
    return path
