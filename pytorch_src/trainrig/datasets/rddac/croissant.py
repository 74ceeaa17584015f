"""The Croissant manifest as an `mlcroissant.Dataset`, and the views that users add to it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlcroissant

from trainrig.datasets.croissant.manifest import Manifest, load_dataset, to_json_path
from trainrig.datasets.croissant.source import find_table, home_of
from trainrig.datasets.rddac import streaming
from trainrig.datasets.rddac.experiments import (
    DEFAULT_DATA_DIR,
    HOW_TO_DOWNLOAD,
    MissingFileError,
    PathLike,
    find_folder,
    find_manifest,
)
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import suggestion
from trainrig.io.files import absolute, read_json
from trainrig.io.tables import ReadOptions, read_table

__all__ = ["add_view", "field_map", "load"]

FIELD_MAP = "field-map"
TERMS = {term: f"cr:{term}" for term in ("jsonPath", "references", "transform")}
"""What a view is written in. JSON-LD passes over a term that the manifest does not define."""
FieldSpec = str | tuple[str, int | list[int] | None]


class LocalDataset(mlcroissant.Dataset):
    """A dataset whose records come from `data_dir`, whatever addresses its manifest gives."""

    data_dir: PathLike

    def records(self, record_set: str, filters: Any = None) -> Iterable[dict[str, Any]]:
        """Return the records as mlcroissant does: dicts by field @id, with text as bytes."""
        fields = {entry.uuid: entry.fields for entry in self.metadata.record_sets}.get(record_set)
        if not fields or not any(field.source for field in fields):
            return super().records(record_set, filters)  # Unknown, or written into the manifest.
        if filters:
            raise ConfigError("filters is not supported. Use iter_view(..., where=...).")
        if all(field.source.extract.column for field in fields):
            return self._rows(fields)
        return self._view(record_set, fields)

    def _rows(self, fields: list[Any]) -> list[dict[str, Any]]:
        manifest, folder = Manifest.of(self), home_of(find_folder(self.data_dir))
        path = find_table(folder, manifest)
        if path is None:
            raise MissingFileError(f"{folder} has no {manifest.table}. {HOW_TO_DOWNLOAD}")
        table = read_table(
            path,
            [manifest.id_column or "index"],
            manifest.kinds,
            options=ReadOptions(table_rules=1),
        )
        columns = {field.uuid: field.source.extract.column for field in fields}
        table.require(columns.values(), "The manifest")
        cells = [map(_encoded, table.columns[column].tolist()) for column in columns.values()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]

    def _view(self, view: str, fields: list[Any]) -> Iterator[dict[str, Any]]:
        for record in streaming.iter_view(view, data_dir=self.data_dir, dataset=self):
            yield {field.uuid: _encoded(record[field.name]) for field in fields}


def load(source: PathLike | None = None, data_dir: PathLike | None = DEFAULT_DATA_DIR) -> Any:
    """Load the manifest `source`, or else the one in `data_dir`, as an `mlcroissant.Dataset`.

    Its `records()` read the local files.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> manifest = rddac.load(data_dir="rddac")
        >>> "force-curve" in [view.id for view in manifest.metadata.record_sets]
        True
    """
    dataset = load_dataset(find_manifest(source, data_dir), LocalDataset)
    dataset.data_dir = absolute(DEFAULT_DATA_DIR if data_dir is None else data_dir)
    return dataset


def field_map(ds: Any) -> dict[str, Any]:
    """The manifest's HDF5 fields by name."""
    record_sets = [entry for entry in ds.metadata.record_sets if entry.uuid == FIELD_MAP]
    return {field.name: field for entry in record_sets for field in entry.fields}


def add_view(ds: Any, name: str, fields: Mapping[str, FieldSpec]) -> Any:
    """Add the view `name` to `ds`, in place of any view of that name, and return `ds`.

    Each of `fields` is an HDF5 field's name, `process-parameters/<column>`, or a pair of an
    HDF5 field and an index into axis 0. A whole number drops that axis; a list keeps it.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> manifest = rddac.load(data_dir="rddac")
        >>> manifest = rddac.add_view(manifest, "end", {"row": ("force_data", -1)})
        >>> next(rddac.iter_view("end", data_dir="rddac", dataset=manifest))["row"].shape
        (8,)
    """
    # `to_json` would lose constants of 0, which DDACS's manifest has.
    content = ds.jsonld if isinstance(ds.jsonld, dict) else read_json(Path(ds.jsonld), DataError)
    manifest, record_sets = Manifest.of(ds), _as_list(content.get("recordSet", []))
    others = [entry for entry in record_sets if entry.get("@id") != name]
    if len(others) < len(record_sets) and name not in manifest.views:
        raise ConfigError(f"'{name}' is a part of the manifest that is no view. Use another name.")
    if not fields:
        raise ConfigError(f"The view '{name}' needs a field.")
    known = {f.get("@id"): f for entry in others for f in _as_list(entry.get("field", []))}
    known = {id: field for id, field in known.items() if id in manifest.declared}
    entries = [_entry(name, key, spec, known, manifest) for key, spec in fields.items()]
    _declare_join(entries, manifest)
    view = {"@type": "cr:RecordSet", "@id": name, "name": name, "field": entries}
    context = [TERMS, *_as_list(content["@context"])]
    merged = {term: meaning for part in context for term, meaning in part.items()}
    changed = load_dataset(content | {"@context": merged, "recordSet": [*others, view]})
    ds.jsonld, ds.metadata, ds.operations = changed.jsonld, changed.metadata, changed.operations
    return ds


def _entry(
    view: str, key: str, spec: FieldSpec, known: Mapping[str, Any], manifest: Manifest
) -> dict[str, Any]:
    pair = (spec, None) if isinstance(spec, str) else spec
    if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(f"'{key}' is {spec!r}, but must be a name or a (name, index) tuple.")
    name, index = pair
    positions = [] if index is None else _as_list(index)
    if any(type(position) is not int for position in positions):
        raise TypeError(f"The index of '{key}' is {index!r}, not an int, a list of ints or None.")
    if index == []:
        raise ConfigError(f"The index of '{key}' is empty. None stands for the whole field.")
    id = name if "/" in name else f"{FIELD_MAP}/{name}"
    if id not in known:
        raise mlcroissant.ValidationError(
            f"The manifest has no field '{id}', for '{key}'. {suggestion(id, known)}"
        )
    source: dict[str, Any] = {"field": {"@id": id}}
    if index is not None:
        if manifest.declared[id].column:
            raise ConfigError(f"'{key}' is a column, which cannot be sliced.")
        source["transform"] = [{"jsonPath": to_json_path(index)}]
    naming = {"@type": "cr:Field", "@id": f"{view}/{key}", "name": key}
    return naming | {"dataType": known[id].get("dataType", "sc:Float"), "source": source}


def _declare_join(entries: list[dict[str, Any]], manifest: Manifest) -> None:
    """Link a view's table columns to its HDF5 fields, which Croissant requires of two sources."""
    by_kind = {
        bool(manifest.declared[entry["source"]["field"]["@id"]].column): entry for entry in entries
    }
    if len(by_kind) == 2:
        by_kind[True]["references"] = {"field": by_kind[False]["source"]["field"]}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _encoded(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value
