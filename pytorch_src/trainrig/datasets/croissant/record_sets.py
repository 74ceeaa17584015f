"""A manifest's record set as a table of joined fields, and as a `Source` with its images."""

import io
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageOps

from trainrig.data import Field, Record
from trainrig.data.options import ARGS
from trainrig.datasets.croissant.manifest import MANIFEST_NAME, has_type, kind_of
from trainrig.datasets.croissant.resources import (
    FILE_NUMBER,
    Distribution,
    Extract,
    File,
    Resource,
    as_column,
    as_text,
    extract_of,
    transformed,
)
from trainrig.datasets.table import TableSource
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import stamp_of
from trainrig.io.tables import Kind, ReadOptions, Table
from trainrig.io.tables.cells import matches
from trainrig.io.tables.file import TableFile
from trainrig.terminal import log

ROW = "index"
"""The only column of a record set that has nothing but images."""
_SPLIT_TERMS = {"TrainingSplit": "train", "ValidationSplit": "val", "TestSplit": "test"}


class RecordSets:
    """The record sets of an `mlcroissant.Metadata`, whose files lie below `root`."""

    def __init__(self, metadata: Any, root: Path, cache_gb: float, encoding: str) -> None:
        self.root, self.encoding = root, encoding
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
    """One record set, which the table reader takes for a file.

    Each field's values come from an origin, which is a resource or another record set. The records
    are the rows of the origin that no field refers to. The others are joined to it from the left,
    along `references`. Sub-fields count as fields.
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
            return as_column([v.decode() if isinstance(v, bytes) else v for v in cells])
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
            if extract != extract_of(source):
                return values
        else:
            values = origin.column(self._field(source))
        return transformed(values, source, is_date=field and kind_of(field) == "date")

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
            extracts = [*self._extracts(fields, origin), *map(extract_of, referred)]
            formats = " ".join(files.nodes[origin].encoding_formats or ())
            self._resources[origin] = Resource(
                files.files_of(origin), formats, extracts, self._others.encoding
            )
        return self._resources[origin]

    def _extracts(self, fields: Sequence[Any], origin: str) -> list[Extract]:
        return [self._extract(f.source, f) for f in fields if f.source and f.source.uuid == origin]

    def _plain(self, fields: Sequence[Any], origin: str) -> list[Extract]:
        """Return the extracts of those `fields` that are numbers as they stand."""
        numbers = [f for f in fields if kind_of(f) == "number" and f.source and not f.references]
        return self._extracts([f for f in numbers if not f.source.transforms], origin)

    @staticmethod
    def _extract(source: Any, field: Any) -> Extract:
        kind, name = extract_of(source)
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


IMAGES_TO_DESCRIBE = 32
Shape = tuple[int, int, int]
"""Rows, columns and channels."""


def as_table(
    records: RecordSet,
    id_column: str | None,
    kinds: Mapping[str, Kind],
    inputs: Collection[str],
    options: ReadOptions,
) -> Table:
    """Return the record set as a table, with `kinds` over the manifest's."""
    declared = {name: kind_of(records.fields[name]) for name in records.scalars}
    for name in sorted(declared.keys() & set(inputs) - kinds.keys()):
        if declared[name] == "text" and _are_measurements(records.column(records.fields[name])):
            declared[name] = "number"
            log.info(
                f"The manifest calls '{name}' text, but it holds decimal numbers and is read as "
                f"such. {ARGS}.columns.{name}=text keeps them as labels."
            )
    known = {name: kind for name, kind in declared.items() if kind} | dict(kinds)
    key = id_column or records.key
    table = Table(records, [key] if key else [], known, (), True, options)
    table.require([id_column] if id_column else [], "id_column")
    return table


class RecordSetSource(TableSource):
    """A record set's columns, and its images resized to `shapes` or to the commonest size."""

    def __init__(
        self, records: RecordSet, shapes: Mapping[str, Shape], table: Table, used: Collection[str]
    ) -> None:
        self.records, self._shapes = records, shapes
        self._split = records.split_marks()
        super().__init__(table, [*used, self._split[0] or "split"])
        images = [name for name in records.images if name in used]
        self._images = {name: records.column(records.fields[name]) for name in images}

    @cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        return super().fields | {name: self._describe_image(name) for name in self._images}

    def present(self) -> np.ndarray:
        found = [column.is_valid().to_numpy() for column in self._images.values()]
        return np.all([super().present(), *found], axis=0)

    def read(self, index: int, names: Collection[str]) -> Record:
        images = {n: self._pixels(n, index, self.fields[n]) for n in names if n in self._images}
        return super().read(index, names) | images

    def stamps(self, indices: Sequence[int]) -> list[object]:
        # Any file may decide which image or list a record has.
        files = {file.on_disk for file in self.records.opened_files()}
        whole = hash(tuple(map(stamp_of, sorted({*files, self.location / MANIFEST_NAME}))))
        return [(whole, index) for index in indices]

    def own_split(self) -> np.ndarray | None:
        name, meanings = self._split
        return None if name is None else self.record_table.split_marks(name, self.locate, meanings)

    def explain_missing(self, name: str) -> str:
        explanation = super().explain_missing(name).removeprefix(f"{self.location} has no column")
        return f"{self.records.header_place} has no field{explanation}"

    def _image(self, name: str, index: int) -> Image.Image:
        cell = self._images[name][index]
        if pa.types.is_integer(cell.type):
            file = self.records.resource_of(self.records.fields[name]).files[cell.as_py()]
            content, place = file.read(), str(file)
        else:
            content, place = cell.as_py(), f"'{name}'"
        try:
            return ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
            raise DamagedRecordError(f"{place} is damaged or no image ({error}).") from error

    def _pixels(self, name: str, index: int, field: Field) -> np.ndarray:
        rows, columns, channels = (size or 1 for size in field.shape)
        image = self._image(name, index).convert("RGB" if channels == 3 else "F")
        return np.atleast_3d(np.array(image.resize((columns, rows), Image.Resampling.BILINEAR)))

    def _describe_image(self, name: str) -> Field:
        if name not in self._shapes:
            present, sizes, is_grey = np.flatnonzero(self.present()), Counter[Any](), True
            for index in present[:: max(1, len(present) // IMAGES_TO_DESCRIBE)].tolist():
                with suppress(DamagedRecordError):
                    image = self._image(name, index)
                    sizes[image.height, image.width] += 1
                    is_grey &= Image.getmodebase(image.mode) == "L"
            if not sizes:
                raise DataError(f"None of the images of '{name}' that were tried can be read.")
            shape = (*sizes.most_common(1)[0][0], 1 if is_grey else 3)
            if len(sizes) > 1:
                log.warning(
                    f"The images of '{name}' differ in size, and are all resized to {shape[0]} x "
                    f"{shape[1]}. {ARGS}.image_shapes.{name}=[ROWS,COLUMNS,{shape[2]}] sets it."
                )
        else:
            shape = tuple(self._shapes[name])
        return Field(name, "uint8" if shape[2] == 3 else "float32", shape, "row")


def _are_measurements(column: pa.ChunkedArray) -> bool:
    """Return whether most of the distinct values are numbers, and some of them have a fraction."""
    distinct = as_text(column).unique()
    numbers, fractions = (matches(distinct, rf"[-+]?\d*{end}") for end in (r"\.?\d+", r"\.\d+"))
    return bool(fractions.any() and numbers.mean() > 0.5)
