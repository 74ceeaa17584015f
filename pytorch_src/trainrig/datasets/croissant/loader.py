"""The loader for Croissant data sets, and for HDF5 files with a table."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from trainrig.data import Loader
from trainrig.data.location import DATA_DIR_KEY
from trainrig.data.options import ARGS, as_list
from trainrig.datasets.croissant.hdf5 import find_members
from trainrig.datasets.croissant.manifest import (
    MANIFEST_NAME,
    Manifest,
    View,
    needs_manifest,
    read_dataset,
    read_manifest,
    view_from_config,
)
from trainrig.datasets.croissant.source import CroissantSource, home_of
from trainrig.datasets.table import TableSource, open_columns, settled_args, warn_of_filled_cells
from trainrig.errors import ConfigError
from trainrig.io.files import absolute
from trainrig.io.tables import Kind, Mark, ReadOptions
from trainrig.transforms import fills_for


class CroissantDataLoader(Loader):
    """Batches from a manifest's `record_set`, or from HDF5 files and the table that lists them.

    A record set is read as a table is, so `exclude` and `fill_missing` apply to it. Its images
    are resized to their `image_shapes`, as rows, columns and 1 or 3 channels.

    `view` is a view of the manifest, or a mapping that defines one; unset, it holds every
    dataset that the manifest declares. `table`, `id_column` and `columns` (name to kind) stand
    in for what a manifest would say. The arguments about cells, from `missing_values` on, are as in
    docs/formats/tables.md. The other arguments are those of `Loader`.
    """

    source: Any
    source_class = CroissantSource
    tied_to_data = ("table", "exclude")
    settled_by_training = ("image_shapes",)

    def __init__(
        self,
        data_dir: str | Path | None = None,
        view: str | dict[str, Any] | None = None,
        *,
        record_set: str | None = None,
        image_shapes: dict[str, tuple[PositiveInt, PositiveInt, Literal[1, 3]]] | None = None,
        exclude: str | list[str] | None = None,
        fill_missing: bool = False,
        table: str | None = None,
        id_column: str | None = None,
        columns: dict[str, Kind] | None = None,
        missing_values: list[str | int | float] | str | int | float | None = None,
        date_format: str | dict[str, str] | None = None,
        sheet: str | int | None = None,
        encoding: str = "utf-8",
        decimal_mark: Mark | dict[str, Mark] | None = None,
        thousands_mark: Mark | dict[str, Mark] | None = None,
        table_rules: Literal[1, 2, 3] = 3,
        **options: Any,
    ) -> None:
        given = self.Options.parse(options, ARGS)
        root = self.find_data(data_dir)
        reading = ReadOptions.of(
            missing_values,
            date_format,
            sheet,
            table_rules=table_rules,
            encoding=encoding,
            decimal_mark=decimal_mark,
            thousands_mark=thousands_mark,
        )
        path = home_of(root) / MANIFEST_NAME
        # The arguments that are stored with a model say all that the manifest would.
        is_needed = path.is_file() and (columns is None or needs_manifest(view))
        manifest = read_manifest(path, given.usable_cache_gb) if is_needed else None
        if record_set and (view is not None or not manifest):
            raise ConfigError(f"it needs a {MANIFEST_NAME}, and no view.", f"{ARGS}.record_set")
        is_open = view is None and table is None and table_rules > 1
        if manifest and (record_set or (is_open and not _has_hdf5(root, manifest))):
            from trainrig.datasets.croissant.record_sets import (
                RecordSets,
                RecordSetSource,
                as_table,
            )

            metadata = read_dataset(path).metadata
            record_sets = RecordSets(metadata, root, given.cache_gb, reading.encoding)
            records = record_sets.choose(record_set)
            inputs = records.header if given.inputs is None and given.target else given.input_names
            fields = as_table(records, id_column, columns or {}, inputs, reading)
            make_source = partial(RecordSetSource, records, image_shapes or {})
            source: Any
            source, options = open_columns(
                fields, options, exclude, fill_missing, make_source, records.images
            )
        else:
            source = self.source_class(
                root, self.find_view(view, manifest), manifest, table=table, id_column=id_column,
                kinds=columns, reading=reading,
            )  # fmt: skip
            options = _with_columns_settled(options, source, exclude, fill_missing)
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
            everything = {
                n: f for n, f in manifest.declared.items() if not f.column and "/" not in n
            }
            return everything if view is None else manifest.view(view)
        raise ConfigError(
            f"the data folder has no {MANIFEST_NAME} to look the view up in. Without one, define "
            "the view in the config, such as {signal: {path: signal/data}}.",
            "data_loader.args.view",
        )

    def default_names(self) -> list[str]:
        if isinstance(self.source, CroissantSource):
            return list(self.source.view)
        return list(self.source.records.fields)

    def args_for_other_data(self) -> dict[str, Any]:
        if not isinstance(self.source, CroissantSource):
            records, raw = self.source.records, self.records.raw
            return settled_args(self, self.source.table) | {
                "record_set": records.node.uuid,
                "image_shapes": {n: list(raw[n].shape) for n in records.images if n in raw},
            }
        raw, view = self.records.raw, self.source.view
        names = [(view[name].column if name in view else name) or "" for name in raw]
        notation = self.source.table.notation_of(names) if self.source.table else {}
        return notation | {
            "view": {name: part.to_config() for name, part in view.items() if name in raw},
            "id_column": self.source.id_column,
            "columns": self.source.table.kinds_of(names) if self.source.table else {},
        }

    def warn_of_traps(self) -> None:
        if isinstance(self.source, TableSource):
            warn_of_filled_cells(self, self.source)

    def warn_at_inference(self) -> None:
        CroissantDataLoader.warn_of_traps(self)


def _has_hdf5(root: Path, manifest: Manifest) -> bool:
    is_declared = any(field.path for field in manifest.declared.values())
    return is_declared or bool(find_members(root, manifest.archives)[0])


def _with_columns_settled(
    options: dict[str, Any], source: CroissantSource, exclude: Any, fill_missing: bool
) -> dict[str, Any]:
    """Apply `exclude` and `fill_missing` to the inputs, which HDF5 data must name."""
    if not (exclude or fill_missing):
        return options
    inputs = [name for name in as_list(options.get("inputs")) if name not in as_list(exclude)]
    fills = fills_for(source, inputs) if fill_missing else []
    return options | {"inputs": inputs, "transforms": [*options.get("transforms", ()), *fills]}
