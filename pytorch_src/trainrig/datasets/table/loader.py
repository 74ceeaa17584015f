"""The loader for those who would write no Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.config import Spec
from trainrig.data import Loader
from trainrig.data.location import DATA_DIR_KEY
from trainrig.data.options import ARGS, as_list
from trainrig.data.splits import all_indices
from trainrig.data.table import Kind, kind_of
from trainrig.datasets.table.source import SUFFIXES, TableSource
from trainrig.errors import ConfigError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import absolute
from trainrig.terminal import log

EMPTY = "(empty)"


class TableDataLoader(Loader):
    """Batches from the table that `data_dir` names. A column may name `.npy` files.

    `inputs` defaults to all columns but the target, the id, `split`, `split_by` and `exclude`.
    The id is `id_column`, else a column called `id` or `index`, else the row's number from 0.
    `columns` gives the kind of any column that would be misjudged, such as labels written as
    numbers. With `fill_missing`, an empty cell of an input is no damage: a number is masked, and
    text becomes a category of its own.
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
        **options: Any,
    ) -> None:
        given = self.Options.parse(options, ARGS)
        excluded = set(as_list(exclude))
        named = [*given.input_names, *given.target_names, *(columns or ()), *sorted(excluded)]
        named += [given.split_by] if given.split_by else []
        named += given.where if isinstance(given.where, Mapping) else []
        source = TableSource(_find_table(data_dir), id_column, columns or {}, named)
        for name in sorted(excluded - set(source.names)):
            advice = suggestion(name, source.names)
            raise ConfigError(f"there is no column '{name}'. {advice}", f"{ARGS}.exclude")
        inputs = given.input_names
        if given.target_names and not inputs:
            others = {*given.target_names, source.id_column, "split", given.split_by}
            inputs = [name for name in source.names if name not in others]
        options["inputs"] = inputs = [name for name in inputs if name not in excluded]
        if fill_missing:
            fills = [_fill(name, source.column(name)) for name in inputs if name in source.columns]
            options["transforms"] = [*given.transforms, *fills]
        super().__init__(source, **options)

    def default_names(self) -> list[str]:
        return list(self.source.names)

    def args_for_other_data(self) -> dict[str, Any]:
        raw, columns = self.records.raw, self.source.columns
        kinds = {name: kind_of(field) if name in columns else "text" for name, field in raw.items()}
        return {"inputs": self.options.input_names, "columns": kinds}

    def warn_of_traps(self) -> None:
        *others, last = self.source.table.ids
        if isinstance(last, str) and {*map(type, others)} == {int}:
            log.warning(f"The last row's id is '{last}'. If it is a row of totals, remove it.")
        # Empty cells that are no damage have been filled, by `fill_missing` or a transform.
        used, recipe = all_indices(self.splits), self.records.recipe
        if filled := self.source.empty_cells(recipe.needs(recipe.inputs), used):
            log.warning(f"Empty cells were filled in: {filled}.")

    def warn_at_inference(self) -> None:
        self.warn_of_traps()


def _fill(name: str, column: np.ndarray) -> Spec:
    if column.dtype.kind in "UO":
        args = {"field": name, "value": EMPTY}
        return Spec(module="trainrig.transforms", type="FillMissing", args=args)
    return Spec(module="trainrig.transforms", type="MaskMissing", args={"field": name})


def _find_table(data_dir: str | Path | None) -> Path:
    path = absolute("data" if data_dir is None else data_dir)
    if path.is_dir():
        tables = [p for p in sorted(path.glob("[!.~]*")) if p.suffix.lower() in SUFFIXES]
        if len(tables) != 1:
            found = listed(table.name for table in tables)
            raise ConfigError(
                f"name one CSV or Parquet file. Those in {path} are: {found}.", DATA_DIR_KEY
            )
        return tables[0]
    if not path.is_file():
        raise ConfigError(f"there is no file {path}.", DATA_DIR_KEY)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ConfigError(f"{path} is a workbook. Save its sheet as CSV UTF-8.", DATA_DIR_KEY)
    return path
