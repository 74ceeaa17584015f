"""A folder of HDF5 files and its table, as a `Source`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from trainrig.data import Field, Record, Source
from trainrig.data.field import TEXT
from trainrig.data.hdf5 import MissingDatasetError, find_dataset
from trainrig.data.record_table import RecordTable
from trainrig.datasets.croissant import hdf5
from trainrig.datasets.croissant.hdf5 import Members, find_members, is_plain, visible_files
from trainrig.datasets.croissant.manifest import Manifest, View, ViewField, first_group
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import stamp_of
from trainrig.io.tables import Kind, ReadOptions, Table, read_table

DEFAULT_TABLE = "process_parameters.csv"
PROCESSED_MARKER = ".rddac-processed"
FILES_TO_DESCRIBE = 5


class CroissantSource(Source):
    """HDF5 files, of which `view` says what to read.

    The records are the table's rows in order or, where there is no table, the files in order of id.
    """

    def __init__(
        self,
        root: Path,
        view: View,
        manifest: Manifest | None = None,
        *,
        table: str | None = None,
        id_column: str | None = None,
        kinds: Mapping[str, Kind] | None = None,
        reading: ReadOptions | None = None,
    ) -> None:
        self.location, self.view, self.manifest = root, view, manifest
        self.id_column = id_column or (manifest and manifest.id_column) or "index"
        found, self.unreadable = find_members(root, manifest.archives if manifest else ())
        self.table = self._read_table(root, table, kinds or {}, reading or ReadOptions())
        names = sorted(found, key=lambda id: (type(id) is str, id))
        ids, files = np.array(names), [found[name] for name in names]
        records = RecordTable.of_files(ids, ids, files, table=self.table)
        assert records.file_numbers is not None
        self.members = Members([files[n] if n >= 0 else None for n in records.file_numbers])
        columns = records.columns
        # The view's names come before the table's.
        named = {name: values for name, values in columns.items() if name not in view} | {
            name: columns[str(part.column)] for name, part in view.items() if part.column in columns
        }
        named |= {n: self._from_names(part) for n, part in view.items() if part.file_name}
        numbers = np.where(self.members.present, np.arange(len(self.members)), -1)
        self.record_table = replace(
            records, columns=named, files=self.members, file_numbers=numbers
        )

    @cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        """The view's fields, as most of a few sample files have them, if any has."""
        present = np.flatnonzero(self.members.present)
        stride = max(1, len(present) // FILES_TO_DESCRIBE)
        votes: dict[str, Counter[Field]] = {n: Counter() for n, p in self.view.items() if p.path}
        opened, failure = 0, None
        for index in present[np.argsort(np.arange(len(present)) % stride, kind="stable")]:
            if opened >= FILES_TO_DESCRIBE and all(votes.values()):
                break
            try:
                with hdf5.open_hdf5(self.members[index]) as file:
                    for name in votes:
                        votes[name].update(self._descriptions(file, name))
                opened += 1
            except DamagedRecordError as error:
                failure = failure or f"{self.locate(index)}: {error}"
        if failure and not opened:
            raise DamagedRecordError(failure)
        return {
            name: max(counts, key=lambda field: (counts[field], len(field.channels)))
            for name, counts in votes.items()
            if counts
        }

    @cached_property
    def synthetic(self) -> bool:  # type: ignore[override]
        """Whether the files are marked as synthetic. The mark is in them, so copies keep it."""
        for index in np.flatnonzero(self.members.present)[:FILES_TO_DESCRIBE]:
            try:
                with hdf5.open_hdf5(self.members[index]) as file:
                    return bool(file.attrs.get("synthetic", False))
            except DamagedRecordError:
                continue
        return False

    def read(self, index: int, names: Collection[str]) -> Record:
        with hdf5.open_hdf5(self.members[index]) as file:
            return {name: self._read_field(file, name) for name in names}

    def read_as_stored(self, index: int) -> Record:
        """Return the whole view of one record, with channels in the file's own order."""
        record: Record = {}
        try:
            with hdf5.open_hdf5(self.members[index]) as file:
                for name, part in self.view.items():
                    if part.path:
                        record[name] = hdf5.read_values(find_dataset(file, part.path), part)
                    else:
                        cell = self.columns[name][index]
                        record[name] = str(cell) if isinstance(cell, str) else cell
        except DamagedRecordError as error:
            raise type(error)(f"{self.locate(index)}: {error}") from error
        return record

    def check_deeply(self, index: int) -> None:
        with hdf5.open_hdf5(self.members[index], whole=True):
            pass

    def stamps(self, indices: Sequence[int]) -> list[object]:
        # A CRC alone would not notice that a damaged zip has been fetched again.
        stamp = cache(stamp_of)
        members = [self.members[index] for index in indices if self.members.present[index]]
        return [(member.name, member.crc, stamp(member.path)) for member in members]

    def identity(self) -> Any:
        return self.view

    def locate(self, index: int, name: str | None = None) -> str:
        return super().locate(index, self.view[name].column if name in self.view else name)

    def explain_missing(self, name: str) -> str | None:
        if name in self.view and self.view[name].path:
            return f"No HDF5 file in {self.location} has '{self.view[name].path}', for '{name}'."
        if self.table is None:
            return f"{self.location} has no CSV table to take '{name}' from."
        if name in self.view and (column := self.view[name].column) != name:
            advice = suggestion(column, self.table.columns)
            return f"{self.table.path} has no column '{column}', for '{name}'. {advice}"
        return None

    def describe(self, name: str, dataset: h5py.Dataset) -> Field:
        return hdf5.describe(name, dataset, self.view[name])

    def _from_names(self, part: ViewField) -> np.ndarray:
        """Return what a regex finds in each file's name. A record without a file has nothing."""
        names = [PurePosixPath(member.name).name for member in self.members]
        found = np.array([name and first_group(str(part.file_name), name) for name in names])
        try:
            return np.where(found == "", "nan", found).astype(float) if part.number else found
        except ValueError as error:
            raise DataError(
                f"'{part.file_name}' finds no number in a file's name: {error}."
            ) from None

    def _descriptions(self, file: h5py.File, name: str) -> list[Field]:
        try:
            return [self.describe(name, find_dataset(file, self.view[name].path or ""))]
        except MissingDatasetError:
            return []

    def _read_field(self, file: h5py.File, name: str) -> np.ndarray:
        part, field = self.view[name], self.fields[name]
        dataset = find_dataset(file, part.path or "")
        if is_plain(dataset.dtype):
            values = hdf5.read_values(dataset, part)
        else:
            values = hdf5.read_real(dataset, part)[0]
        if (values.dtype.kind in "SO") != (field.dtype == TEXT):
            raise DamagedRecordError(f"'{part.path}' holds {values.dtype}, not {field.dtype}.")
        if field.dtype == TEXT:
            return np.char.decode(values.astype(bytes), "utf-8")
        if not field.channels:
            return values
        found = self.describe(name, dataset)
        if missing := [channel for channel in field.channels if channel not in found.channels]:
            raise DamagedRecordError(f"'{part.path}' has no channel {listed(missing)}.")
        order = found.find_channels(field.channels)
        for place, channel in enumerate(field.channels):
            units = found.unit_of(order[place]), field.unit_of(place)
            if all(units) and units[0] != units[1]:
                raise DamagedRecordError(f"'{channel}' is in {units[0]}, elsewhere in {units[1]}.")
        return values if found.channels == field.channels else values[..., order]

    def _read_table(
        self, root: Path, name: str | None, kinds: Mapping[str, Kind], reading: ReadOptions
    ) -> Table | None:
        declared = self.manifest.kinds if self.manifest else {}
        path = root / name if name else find_table(home_of(root), self.manifest)
        if path is None:
            return None
        table = read_table(path, [self.id_column, "id"], {**declared, **kinds}, options=reading)
        table.require(declared.keys() - {"split"}, "The manifest")
        return table


def home_of(root: Path) -> Path:
    """Return the folder of the manifest and the table. For processed files it is the parent."""
    has_own = any(path.suffix.lower() in (".csv", ".json") for path in visible_files(root))
    return root.parent if (root / PROCESSED_MARKER).exists() and not has_own else root


def find_table(folder: Path, manifest: Manifest | None) -> Path | None:
    named = folder / ((manifest and manifest.table) or DEFAULT_TABLE)
    if named.is_file():
        return named
    tables = [path for path in visible_files(folder) if path.suffix.lower() in (".csv", ".tsv")]
    if len(tables) > 1:
        raise DataError(
            f"{folder} holds several tables ({listed(path.name for path in tables)}). "
            "Choose one with data_loader.args.table=NAME."
        )
    return next(iter(tables), None)
