"""The loader for any data in this layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from trainrig.data import Loader
from trainrig.data.location import DATA_DIR_KEY
from trainrig.datasets.croissant.manifest import MANIFEST_NAME, Manifest, read_manifest
from trainrig.datasets.croissant.source import CroissantSource, home_of
from trainrig.datasets.croissant.view import View, needs_manifest, view_from_config
from trainrig.errors import ConfigError
from trainrig.io.files import absolute
from trainrig.io.tables import Kind, ReadOptions


class CroissantDataLoader(Loader):
    """Batches from HDF5 files, loose or zipped, and the table that lists them.

    `view` is a view of the manifest, or a mapping that defines one; unset, it holds every
    dataset that the manifest declares. `table`, `id_column` and `columns` (name to kind) stand
    in for what a manifest would say. `missing_values`, `date_format` and `sheet` are as in
    docs/tables.md. The other arguments are those of `Loader`.
    """

    source: CroissantSource
    source_class = CroissantSource

    def __init__(
        self,
        data_dir: str | Path | None = None,
        view: str | dict[str, Any] | None = None,
        *,
        table: str | None = None,
        id_column: str | None = None,
        columns: dict[str, Kind] | None = None,
        missing_values: list[str | int | float] | str | int | float | None = None,
        date_format: str | dict[str, str] | None = None,
        sheet: str | int | None = None,
        table_rules: Literal[1, 2] = 2,
        **options: Any,
    ) -> None:
        root = self.find_data(data_dir)
        manifest = self._read_manifest(root, view, columns)
        source = self.source_class(
            root, self.find_view(view, manifest), manifest, table=table, id_column=id_column,
            kinds=columns, reading=ReadOptions.of(missing_values, date_format, sheet, table_rules),
        )  # fmt: skip
        super().__init__(source, **options)

    def find_data(self, data_dir: str | Path | None) -> Path:
        root = absolute("data" if data_dir is None else data_dir)
        if root.is_file():
            advice = "For a CSV or Parquet file, choose data_loader=table."
            raise ConfigError(
                f"{root} is a file, but this loader reads a folder. {advice}", DATA_DIR_KEY
            )
        if not root.is_dir():
            unset = "it is unset, and " if data_dir is None else ""
            raise ConfigError(f"{unset}there is no folder {root}.", DATA_DIR_KEY)
        return root

    def find_view(self, view: str | Mapping[str, Any] | None, manifest: Manifest | None) -> View:
        if isinstance(view, Mapping):
            if manifest or not needs_manifest(view):
                return view_from_config(view, manifest.declared if manifest else {})
        elif manifest:
            everything = {n: f for n, f in manifest.declared.items() if f.path and "/" not in n}
            return everything if view is None else manifest.view(view)
        raise ConfigError(
            f"the data folder has no {MANIFEST_NAME} to look the view up in. Without one, define "
            "the view in the config, such as {signal: {path: signal/data}}.",
            "data_loader.args.view",
        )

    def default_names(self) -> list[str]:
        return list(self.source.view)

    def args_for_other_data(self) -> dict[str, Any]:
        raw, view = self.records.raw, self.source.view
        names = [(view[name].column if name in view else name) or "" for name in raw]
        return {
            "view": {name: part.to_config() for name, part in view.items() if name in raw},
            "id_column": self.source.id_column,
            "columns": self.source.table.kinds_of(names) if self.source.table else {},
        }

    @staticmethod
    def _read_manifest(root: Path, view: object, columns: object) -> Manifest | None:
        """A saved model says all that a manifest would, so inference does not wait for one."""
        path = home_of(root) / MANIFEST_NAME
        if not path.is_file() or (columns is not None and not needs_manifest(view)):
            return None
        return read_manifest(path)
