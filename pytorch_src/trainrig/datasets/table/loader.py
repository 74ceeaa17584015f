"""The loader for those who would write no Python."""

from pathlib import Path
from typing import Any

from trainrig.data import Loader
from trainrig.data.location import DATA_DIR_KEY
from trainrig.data.options import ARGS
from trainrig.data.table import Kind, kind_of
from trainrig.datasets.table.source import SUFFIXES, TableSource
from trainrig.errors import ConfigError
from trainrig.files import absolute
from trainrig.phrases import listed


class TableDataLoader(Loader):
    """Batches from the table that `data_dir` names. A column may name `.npy` files.

    `inputs` defaults to all columns but the target, the id, `split` and `split_by`. The id is
    `id_column`, else a column called `id` or `index`, else the row's number from 0. `columns`
    gives the kind of any column that would be misjudged, such as labels written as numbers.
    """

    source: TableSource

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        id_column: str | None = None,
        columns: dict[str, Kind] | None = None,
        **options: Any,
    ) -> None:
        given = self.Options.parse(options, ARGS)
        named = [*given.input_names, *given.target_names, *(columns or ())]
        source = TableSource(_find_table(data_dir), id_column, columns or {}, named)
        if given.target_names and not given.input_names:
            others = {*given.target_names, source.id_column, "split", given.split_by}
            options["inputs"] = [name for name in source.names if name not in others]
        super().__init__(source, **options)

    def default_names(self) -> list[str]:
        return list(self.source.names)

    def args_for_other_data(self) -> dict[str, Any]:
        raw, columns = self.records.raw, self.source.columns
        kinds = {name: kind_of(field) if name in columns else "text" for name, field in raw.items()}
        return {"inputs": self.options.input_names, "columns": kinds}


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
