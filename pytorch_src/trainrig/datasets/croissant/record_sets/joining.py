"""A manifest's record set as a table: its fields extracted, transformed and joined."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trainrig.data.options import ARGS
from trainrig.datasets.croissant.manifest import has_type, kind_of
from trainrig.datasets.croissant.record_sets import extracting
from trainrig.datasets.croissant.record_sets.extracting import (
    FILE_NUMBER,
    Extract,
    Resource,
    as_text,
)
from trainrig.datasets.croissant.record_sets.files import Distribution, File
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.tables.file import TableFile

ROW = "index"
"""The only column of a record set that has nothing but images."""
_SPLIT_TERMS = {"TrainingSplit": "train", "ValidationSplit": "val", "TestSplit": "test"}


class RecordSets:
    """The record sets of an `mlcroissant.Metadata`, whose files lie below `root`."""

    def __init__(self, metadata: Any, root: Path, cache_gb: float) -> None:
        self.root = root
        self.files = Distribution(root, {n.uuid: n for n in metadata.distribution}, cache_gb)
        self.by_id = {node.uuid: RecordSet(node, self) for node in metadata.record_sets}
        self.owner = {f.uuid: owner for owner in self.by_id.values() for f in owner.fields.values()}

    def choose(self, name: str | None) -> "RecordSet":
        """Return the record set `name`, or else the only one that no other refers to."""
        if name is None:
            referred = {origin for owner in self.by_id.values() for origin in owner.origins}
            if len(free := self.by_id.keys() - referred) != 1:
                raise ConfigError(f"choose one of: {listed(self.by_id)}.", f"{ARGS}.record_set")
            name = free.pop()
        if name not in self.by_id:
            advice = suggestion(name, self.by_id)
            raise ConfigError(f"the manifest has no '{name}'. {advice}", f"{ARGS}.record_set")
        return self.by_id[name]


class RecordSet(TableFile):
    """Each field's values come from an origin: a resource or another record set.

    The records are the rows of the origin that no field refers to. The others are joined to it
    from the left, along `references`. Sub-fields count as fields.
    """

    def __init__(self, node: Any, others: RecordSets) -> None:
        self.node, self._others = node, others
        self.path, self.header_place = others.root, f"The record set '{node.uuid}'"
        leaves = list(_leaves(node.fields))
        counts = Counter(_short(field.uuid) for field in leaves)
        self.fields = {
            _short(f.uuid) if counts[_short(f.uuid)] == 1 else f.uuid.partition("/")[2]: f
            for f in leaves
        }
        self.images = [name for name, f in self.fields.items() if has_type(f, "ImageObject")]
        self.scalars = [name for name in self.fields if name not in self.images]
        self.header = self.scalars or [ROW]
        self._resources: dict[str, Resource] = {}
        self._rows: dict[str, pa.ChunkedArray | None] = {}

    def __len__(self) -> int:
        return len(self.node.data) if self.node.data else len(self._opened(self._main))

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        if not self.scalars:
            return [pa.chunked_array([range(len(self))])]
        fields = [self.fields[self.header[place]] for place in places]
        floats = [self.fields[self.header[place]] for place in numeric]
        for origin in {self._origin(field.source) for field in fields if field.source}:
            if isinstance(resource := self._opened(origin), Resource):
                resource.load(self._extracts(fields, origin), self._plain(floats, origin))
                self.separator = resource.separator if resource.first_cells else self.separator
        return [self.column(field) for field in fields]

    def locate(self, row: int) -> str:
        if self.node.data:
            return f"{self.header_place}, record {row + 1}"
        return self._opened(self._main).locate(row)

    def first_cells(self) -> list[str]:
        return [cell for resource in self._resources.values() for cell in resource.first_cells]

    def is_list(self, place: int) -> bool:
        field = self.fields.get(self.header[place])
        return bool(field and (field.repeated or field.is_array) and kind_of(field) != "text")

    def column(self, field: Any) -> pa.ChunkedArray:
        """Return a field's value in each record. An image is its bytes, or its file's number."""
        if self.node.data:
            cells = (row.get(field.uuid, row.get(_short(field.uuid))) for row in self.node.data)
            return extracting.as_column([v.decode() if isinstance(v, bytes) else v for v in cells])
        if not field.source:
            return pa.chunked_array([pa.repeat(field.value, len(self))])
        rows = self._rows_in(self._origin(field.source))
        values = self._at_origin(field.source, field)
        return values if rows is None else values.take(rows)

    def resource_of(self, field: Any) -> Resource:
        origin = self._opened(self._origin(field.source))
        return (
            origin
            if isinstance(origin, Resource)
            else origin.resource_of(self._field(field.source))
        )

    def opened_files(self) -> Iterator[File]:
        """Yield the files of all resources that have been used so far, by any record set."""
        for record_set in self._others.by_id.values():
            for resource in record_set._resources.values():
                yield from resource.files

    @property
    def key(self) -> str | None:
        """The field that identifies a record, if a single one does."""
        if not self.scalars:
            return ROW
        keys = [n for n, f in self.fields.items() if {n, f.uuid} & set(self.node.key or ())]
        return keys[0] if len(keys) == len(self.node.key or ()) == 1 else None

    @cached_property
    def origins(self) -> list[str]:
        sources = (s for f in self.fields.values() for s in (f.source, f.references) if s)
        return list(dict.fromkeys(map(self._origin, sources)))

    def split_marks(self) -> tuple[str | None, dict[str, str]]:
        """Return the field that holds the split, and what the manifest says its values mean."""
        for name, field in self.fields.items():
            splits = self._others.owner.get(field.references.field) if field.references else None
            if splits and has_type(splits.node, "Split"):
                names = as_text(splits.column(self._field(field.references))).to_pylist()
                rows = zip(names, splits.node.data or (), strict=False)
                return name, {
                    value: split
                    for value, row in rows
                    for term, split in _SPLIT_TERMS.items()
                    if term.casefold() in str(row).replace("_", "").casefold()
                }
            if name.casefold() == "split" or has_type(field, "Split"):
                return name, {}
        return None, {}

    @cached_property
    def _main(self) -> str:
        sources = [self._origin(field.source) for field in self.fields.values() if field.source]
        referred = {self._origin(f.references) for f in self.fields.values() if f.references}
        sources = [origin for origin in sources if origin != self.node.uuid]
        if not sources:
            raise DataError(f"{self.header_place} has no data, and no field with a source.")
        return next((origin for origin in sources if origin not in referred), sources[0])

    def _rows_in(self, origin: str) -> pa.ChunkedArray | None:
        """Return each record's row in `origin`, null without a match. None if that is its own."""
        if origin in (self._main, self.node.uuid):
            return None
        if origin not in self._rows:
            links = (f for f in self.fields.values() if f.references and f.source)
            links = (f for f in links if self._origin(f.source) != origin)
            link = next((f for f in links if self._origin(f.references) == origin), None)
            if link is None:
                raise DataError(f"{self.header_place} has no `references` that joins '{origin}'.")
            keys = as_text(self._at_origin(link.references, None)).combine_chunks()
            counts = keys.drop_null().value_counts()
            if len(repeated := counts.filter(pc.greater(counts.field("counts"), 1))):
                raise DataError(
                    f"'{link.uuid}' refers to '{origin}', which has '{repeated[0]['values']}' more "
                    "than once. A record can be joined to one row only."
                )
            self._rows[origin] = pc.index_in(as_text(self.column(link)), keys, skip_nulls=True)
        return self._rows[origin]

    def _at_origin(self, source: Any, field: Any) -> pa.ChunkedArray:
        origin = self._opened(self._origin(source))
        if isinstance(origin, Resource):
            extract = self._extract(source, field)
            values = origin.column(extract)
            if extract != extracting.extract_of(source):
                return values
        else:
            values = origin.column(self._field(source))
        return extracting.transformed(values, source, is_date=field and kind_of(field) == "date")

    def _origin(self, source: Any) -> str:
        owner = self._others.owner.get(source.uuid)
        return owner.node.uuid if owner else source.uuid

    def _field(self, source: Any) -> Any:
        fields = self._others.owner[source.uuid].fields.values()
        return next(field for field in fields if field.uuid == source.uuid)

    def _opened(self, origin: str) -> "Resource | RecordSet":
        if origin in self._others.by_id:
            return self._others.by_id[origin]
        if origin not in self._resources:
            files, fields = self._others.files, list(self.fields.values())
            referred = [
                f.references for f in fields if f.references and f.references.uuid == origin
            ]
            extracts = [*self._extracts(fields, origin), *map(extracting.extract_of, referred)]
            formats = " ".join(files.nodes[origin].encoding_formats or ())
            self._resources[origin] = Resource(files.files_of(origin), formats, extracts)
        return self._resources[origin]

    def _extracts(self, fields: Sequence[Any], origin: str) -> list[Extract]:
        return [self._extract(f.source, f) for f in fields if f.source and f.source.uuid == origin]

    def _plain(self, fields: Sequence[Any], origin: str) -> list[Extract]:
        """Return the extracts of those `fields` that are numbers as they stand."""
        numbers = [f for f in fields if kind_of(f) == "number" and f.source and not f.references]
        return self._extracts([f for f in numbers if not f.source.transforms], origin)

    @staticmethod
    def _extract(source: Any, field: Any) -> Extract:
        kind, name = extracting.extract_of(source)
        if field and has_type(field, "ImageObject") and (kind, name) == ("property", "content"):
            return FILE_NUMBER
        paths = [step.json_path for step in source.transforms]
        is_struct = kind == "column" and len(paths) == 1 and (paths[0] or "").isidentifier()
        return (kind, f"{name}.{paths[0]}") if is_struct else (kind, name)


def _leaves(fields: Sequence[Any]) -> Iterator[Any]:
    for field in fields:
        yield from _leaves(field.sub_fields) if field.sub_fields else [field]


def _short(id: str) -> str:
    return id.rpartition("/")[2]
