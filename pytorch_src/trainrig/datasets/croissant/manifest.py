"""What a Croissant manifest says about the table, the HDF5 fields and the views.

A view says which part of which HDF5 dataset, or which column, each output name stands for."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, Self

from pydantic import NonNegativeInt, PositiveInt, StrictInt

from trainrig.config.schema import Settings
from trainrig.data.cache.folder import cached_file
from trainrig.data.cache.keys import SEAL_BYTES
from trainrig.data.location import require_inside
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import suggestion
from trainrig.io.files import read_json, read_text
from trainrig.io.tables import Kind

Index = int | list[int] | slice | None
"""A choice along axis 0. A whole number drops the axis."""
Span = tuple[NonNegativeInt, PositiveInt]


@dataclass(frozen=True)
class Grid:
    """A part of a flat, row-major image whose group has `x_shape` and `y_shape` attributes."""

    window: tuple[Span, Span] | None = None
    """Half-open ranges of rows and of columns."""
    stride: int = 1
    width: int | None = None
    """In place of `stride`: take the largest stride that leaves this many columns."""


@dataclass(frozen=True)
class ViewField:
    path: str | None = None
    column: str | None = None
    index: Index = None
    grid: Grid | None = None
    file_name: str | None = None
    """A regex whose group, in the name of a record's file, is the value."""
    number: bool = False

    def to_config(self) -> dict[str, Any]:
        """Return the form that `view_from_config` takes, which needs no manifest."""
        config: dict[str, Any] = {
            "path": self.path,
            "column": self.column,
            "index": to_json_path(self.index),
        }
        config |= {"file_name": self.file_name, "number": self.number or None}
        config |= asdict(self.grid) if self.grid else {}
        if self.grid and self.grid.window:
            config["window"] = [list(span) for span in self.grid.window]
        return {key: value for key, value in config.items() if value is not None}


View = dict[str, ViewField]


class _Entry(Settings):
    field: str | None = None
    path: str | None = None
    column: str | None = None
    file_name: str | None = None
    number: bool = False
    index: StrictInt | list[StrictInt] | str | None = None
    window: tuple[Span, Span] | None = None
    stride: PositiveInt | None = None
    width: PositiveInt | None = None


def needs_manifest(view: object) -> bool:
    return not isinstance(view, Mapping) or not all(
        isinstance(entry, Mapping) and "field" not in entry for entry in view.values()
    )


def view_from_config(entries: Mapping[str, Any], declared: Mapping[str, ViewField]) -> View:
    """Parse a config's own view. `declared` holds the manifest's fields, by bare and full name."""
    view = {}
    for name, written in entries.items():
        key = f"data_loader.args.view.{name}"
        if isinstance(written, str):
            written = {"field": written}
        elif isinstance(written, list | tuple) and len(written) == 2:
            written = {"field": written[0], "index": written[1]}
        entry = _Entry.parse(written, key)
        if [entry.field, entry.path, entry.column, entry.file_name].count(None) != 3:
            raise ConfigError("give one of field, path, column and file_name.", key)
        if entry.field is not None and entry.field not in declared:
            advice = suggestion(entry.field, declared)
            raise ConfigError(f"the manifest has no field '{entry.field}'. {advice}", key)
        own = ViewField(entry.path, entry.column, file_name=entry.file_name, number=entry.number)
        base = declared[entry.field] if entry.field else own
        index = from_json_path(entry.index, key) if isinstance(entry.index, str) else entry.index
        grid = Grid(entry.window, entry.stride or 1, entry.width)
        has_grid = bool(entry.window or entry.stride or entry.width)
        if index == [] or (has_grid and index is not None):
            raise ConfigError("an index cannot be empty, nor go with a window or stride.", key)
        if not base.path and (has_grid or index is not None):
            raise ConfigError("a column cannot be sliced.", key)
        view[name] = replace(base, index=index, grid=grid if has_grid else None)
    return view


def regex_of(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise DataError(f"The regex '{pattern}' is broken: {error}.") from error


def first_group(regex: str, text: str) -> str:
    """Return the first group that matched. Text that does not match stays, as in mlcroissant."""
    match = regex_of(regex).search(text)
    return next(filter(None, match.groups()), match[0]) if match else text


def from_json_path(text: str | None, owner: str) -> Index:
    """Parse an index: `$[2]` drops the axis, while `$[2,3]`, `$[0:2]` and `$[2:3]` keep it."""
    if text is None:
        return None
    compact = text.replace(" ", "")
    if match := re.fullmatch(r"\$\[(-?\d+(?:,-?\d+)*)\]", compact):
        positions = [int(position) for position in match[1].split(",")]
        return positions if len(positions) > 1 else positions[0]
    if match := re.fullmatch(r"\$\[(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?\]", compact):
        return slice(*(None if bound is None else int(bound) for bound in match.groups()))
    raise DataError(f"{owner}: cannot follow the index '{text}'. Write $[2], $[2,3] or $[0:2].")


def to_json_path(index: Index) -> str | None:
    if isinstance(index, list) and len(index) == 1:
        index = slice(index[0], index[0] + 1 or None)  # `$[2]` would drop the axis.
    if isinstance(index, slice):
        bounds = (index.start, index.stop, index.step) if index.step else (index.start, index.stop)
        return f"$[{':'.join('' if bound is None else str(bound) for bound in bounds)}]"
    if isinstance(index, list):
        return f"$[{','.join(map(str, index))}]"
    return None if index is None else f"$[{index}]"


MANIFEST_NAME = "metadata.json"
_KINDS: dict[str, Kind] = {
    r"U?Int(eger|\d+)": "integer",
    r"Float\d*|Number": "number",
    "Boolean": "boolean",
    "Date|DateTime|Time": "date",
    "Text|URL": "text",
}


def has_type(node: Any, pattern: str) -> bool:
    """Return whether a field or record set has a `dataType` whose last part matches `pattern`."""
    return any(re.search(f"[/:#]({pattern})$", str(type)) for type in node.data_types or ())


def kind_of(field: Any) -> Kind | None:
    return next((kind for pattern, kind in _KINDS.items() if has_type(field, pattern)), None)


def read_manifest(path: Path, cache_gb: float = 0) -> "Manifest":
    """Summarise a manifest. Importing mlcroissant is slow, so the summary may go in the cache."""
    text = read_text(path, DataError)

    def write(file: IO[bytes]) -> None:
        summary = vars(Manifest.of(read_dataset(path)))
        file.write(json.dumps(summary, default=ViewField.to_config).encode())

    reader = Path(__file__).read_bytes(), version("mlcroissant")
    key = hashlib.sha256(repr((text, reader)).encode()).hexdigest()[:32]
    if not (entry := cached_file(f"manifest-{key}", len(text), write, cache_gb)):
        return Manifest.of(read_dataset(path))
    summary = json.loads(entry.read_bytes()[:-SEAL_BYTES])
    views = {name: view_from_config(view, {}) for name, view in summary.pop("views").items()}
    return Manifest(declared=view_from_config(summary.pop("declared"), {}), views=views, **summary)


def read_dataset(path: Path) -> Any:
    """Read and validate a manifest. That is slow, so the result is kept until the file changes."""
    return _validated(path, read_text(path, DataError))


@lru_cache(maxsize=8)
def _validated(path: Path, text: str) -> Any:
    content = read_json(path, DataError)
    if isinstance(context := content.get("@context"), dict):
        # JSON-LD drops a term that the context lacks, and the usual one lacks these.
        terms = ["excludes", "isArray", "arrayShape", "readLines", "unArchive"]
        terms += ["containedIn"] if "croissant/1.1" in str(content.get("conformsTo")) else []
        content["@context"] = {t: f"http://mlcommons.org/croissant/{t}" for t in terms} | context
    return load_dataset(content, path=path)


def load_dataset(
    manifest: Path | dict[str, Any], dataset_class: type | None = None, path: object = None
) -> Any:
    """Return a file or its content as an `mlcroissant.Dataset`, without going online."""
    import mlcroissant

    path = path or (manifest if isinstance(manifest, Path) else "The changed manifest")
    content = read_json(manifest, DataError) if isinstance(manifest, Path) else manifest
    if _has_remote_context(content):
        raise DataError(f"{path} takes its @context from the network. Write it into the file.")
    # mlcroissant warns of every recommended property that is missing.
    chatter = logging.getLogger("absl")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        return (dataset_class or mlcroissant.Dataset)(content)
    except Exception as error:  # It has no one error type for a malformed manifest.
        findings = [line.strip(" -") for line in str(error).splitlines() if line.startswith("  -")]
        cause = " ".join(findings[:3]) or f"{type(error).__name__}: {error}"
        raise DataError(f"{path} is not a valid Croissant manifest. {cause}") from error
    finally:
        chatter.setLevel(level)


@dataclass(frozen=True)
class Manifest:
    """What a manifest says about HDF5 files and the table that lists them."""

    version: str
    table: str | None
    """The CSV's path below the data folder."""
    id_column: str | None
    kinds: dict[str, Kind]
    archives: list[str]
    """Paths below the data folder. Archives with only a web address are not among them."""
    declared: dict[str, ViewField]
    """Columns and HDF5 datasets, each by its bare name and by its full @id."""
    views: dict[str, View]

    @classmethod
    def of(cls, dataset: Any) -> Self:
        """Summarise an `mlcroissant.Dataset`. A field's source shows if it is a column or HDF5."""
        metadata = dataset.metadata
        files = {file.uuid: file for file in metadata.file_objects}
        fields = [field for record_set in metadata.record_sets for field in record_set.fields]
        sourced = [field for field in fields if field.source]
        columns = [f for f in sourced if f.source.extract.column and f.source.file_object in files]
        columns = [f for f in columns if f.source.file_object == columns[0].source.file_object]
        by_id = {f.uuid: ViewField(column=f.source.extract.column) for f in columns}
        by_id |= {
            f.uuid: _by_regex(f)
            for f in sourced
            if f.source.file_set and f.source.transforms and f.source.transforms[0].regex
        }
        keys = [key for record_set in metadata.record_sets for key in record_set.key or ()]
        return cls(
            version=str(metadata.version or ""),
            table=_local_path(files[columns[0].source.file_object], True) if columns else None,
            id_column=next((f.source.extract.column for f in columns if f.uuid in keys), None),
            kinds={f.source.extract.column: kind_of(f) or "text" for f in columns},
            archives=[
                path
                for file in files.values()
                if (path := _local_path(file, False)) and path.lower().endswith(".zip")
            ],
            declared={f.name.rpartition("/")[2]: by_id[f.uuid] for f in sourced if f.uuid in by_id}
            | by_id,
            views={
                record_set.uuid: {f.name: _view_field(f, by_id) for f in record_set.fields}
                for record_set in metadata.record_sets
                if record_set.fields
                and all(f.source and f.source.field in by_id for f in record_set.fields)
            },
        )

    def view(self, name: str) -> View:
        if name not in self.views:
            advice = suggestion(name, self.views)
            raise ConfigError(f"view '{name}' not found. {advice}", "data_loader.args.view")
        return self.views[name]


def _by_regex(field: Any) -> ViewField:
    """Read a regex as an HDF5 path if it is on a file's content, and else as one on its name."""
    regex, of = field.source.transforms[0].regex, field.source.extract.file_property
    if getattr(of, "name", "") in ("filename", "fullpath", "filepath"):
        return ViewField(file_name=regex, number=kind_of(field) in ("integer", "number"))
    return ViewField(path=regex)


def _view_field(field: Any, by_id: dict[str, ViewField]) -> ViewField:
    base = by_id[field.source.field]
    json_path = field.source.transforms[0].json_path if field.source.transforms else None
    if json_path and not base.path:
        raise DataError(f"The manifest's field '{field.uuid}' slices a column.")
    return replace(base, index=from_json_path(json_path, f"Field '{field.uuid}'"))


def _local_path(file: Any, or_name: bool) -> str | None:
    url = file.content_url or ""
    path = url if url and "://" not in url else file.name if or_name else None
    if path:
        require_inside(path, f"The manifest's entry '{file.uuid}'")
    return path


def _has_remote_context(content: Any) -> bool:
    nodes = [content]
    for node in nodes:  # It grows on the way, since recursion would end at a deep manifest.
        if isinstance(node, dict):
            context = node.get("@context")
            contexts = context if isinstance(context, list) else [context]
            if "@import" in node or any(isinstance(entry, str) for entry in contexts):
                return True
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return False
