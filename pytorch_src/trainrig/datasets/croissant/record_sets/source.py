"""A record set's fields and images, as a `Source`."""

import io
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from trainrig.data import Field, Record
from trainrig.data.options import ARGS
from trainrig.datasets.croissant.manifest import MANIFEST_NAME, kind_of
from trainrig.datasets.croissant.record_sets.extracting import as_text
from trainrig.datasets.croissant.record_sets.joining import RecordSet
from trainrig.datasets.table.source import TableSource
from trainrig.errors import DamagedRecordError, DataError
from trainrig.io.files import stamp_of
from trainrig.io.tables import Kind, ReadOptions, Table
from trainrig.io.tables.text import matches
from trainrig.terminal import log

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
    """Images are brought to `shapes`, or else to the size that most of the first few have."""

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
    """Whether most of the distinct values are numbers, and some of them have a fraction."""
    distinct = as_text(column).unique()
    numbers, fractions = (matches(distinct, rf"[-+]?\d*{end}") for end in (r"\.?\d+", r"\.\d+"))
    return bool(fractions.any() and numbers.mean() > 0.5)
