"""Structures for the engine: a store, a file that ASE reads, or a folder of either."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Field, Record, Source
from trainrig.data.hooks import SPLIT_SPELLINGS
from trainrig.data.rows import pointers
from trainrig.datasets.atomic.schema import KNOWN, NEIGHBORS
from trainrig.datasets.atomic.store import AtomicStore
from trainrig.datasets.atomic.structure_files import (
    GEOMETRY,
    LABELS,
    SUFFIXES,
    StructureFile,
    plain_name,
)
from trainrig.datasets.atomic.structures import STEPS, as_record
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed

_LEVELS: dict[str, Any] = {"atom": "node", "edge": "edge", "system": "record"}


class StoredStructures:
    """A store's samples, by physical index, which a later `delete` leaves as it is."""

    def __init__(self, path: Path, keys: Mapping[str, str], check_neighbors: bool) -> None:
        self.path, self._store = path, AtomicStore(path)
        store = self._store
        store.warn_of_gaps()
        self.numbers, self.stamp, self.names = store.live, store.stamp, set(store.levels)
        self.synthetic = store.mark.get("synthetic") is True
        self._keys = {name: key for name, key in keys.items() if key in store.levels}
        self._always = {"positions", "cell", "pbc"} | ({NEIGHBORS} if check_neighbors else set())
        self.columns = {"num_atoms": np.diff(store.ptr["atom"])[store.live]}
        self.fields: dict[str, Field] = {}
        for name, array in store.arrays.items():
            level = store.levels[name]
            if name in keys:
                continue
            if (
                level == "system"
                and name not in {*KNOWN, *keys.values()}
                and array.width in ((), (1,))
            ):
                self.columns[name] = array.decode(0, array.rows).ravel()[store.live]
                continue
            shape = array.width if level == "system" else (None, *array.width)
            units = (KNOWN[name].unit,) if name in KNOWN and KNOWN[name].unit else ()
            self.fields[name] = Field(name, array.dtype.name, shape, _LEVELS[level], units=units)
        self.fields |= GEOMETRY | {name: LABELS[name] for name in self._keys}
        if NEIGHBORS in self.fields:
            self.fields["shifts"] = Field("shifts", "float64", (None, 3), "edge", units=("Å",))

    def locate(self, number: int) -> str:
        return f"{self.path}, sample {number}"

    def read(self, numbers: np.ndarray, names: Collection[str]) -> list[Record]:
        wanted = {self._keys.get(name, name) for name in names} | self._always
        packed = self._store.read(
            numbers, wanted | ({STEPS, NEIGHBORS} if "shifts" in names else set())
        )
        if stray := packed.stray_neighbors():
            raise DamagedRecordError(
                f"{stray[1]} The append and defragment of nvalchemi 0.2.0 write such lists. "
                "With data_loader.args.check_neighbors=false, lists that are not used go unread."
            )
        records = []
        for sample in packed.samples():
            own = {n: v[0] if packed.levels[n] == "system" else v for n, v in sample.items()}
            records.append(as_record(own | {n: own[k] for n, k in self._keys.items() if k in own}))
        return records


class AtomicSource(Source):
    """An id is a structure's number in its store or file; in a folder, `<name>:<number>`."""

    noun = "structure"

    def __init__(self, location: Path, keys: Mapping[str, str], check_neighbors: bool) -> None:
        self.location, self._settings = location, (dict(keys), check_neighbors)
        is_folder = location.is_dir() and not _is_store(location)
        self._parts: list[StoredStructures | StructureFile] = []
        self.unreadable: list[str] = []
        for path in _members(location) if is_folder else [location]:
            try:
                self._parts.append(
                    StoredStructures(path, keys, check_neighbors)
                    if path.is_dir()
                    else StructureFile(path, keys)
                )
            except DataError as error:
                self.unreadable.append(str(error))
        parts = self._parts
        if not any(len(part.numbers) for part in parts):
            raise DataError(self.unreadable[0] if self.unreadable else f"{location} is empty.")
        sizes = np.array([len(part.numbers) for part in parts])
        self._starts = pointers(sizes)
        self._numbers = self.ids = np.concatenate([part.numbers for part in parts])
        self.synthetic = any(part.synthetic for part in parts)
        self.fields = {name: field for part in parts for name, field in part.fields.items()}

        taken = {*self.fields, *KNOWN, *keys.values()}
        shared = [
            n for n in parts[0].columns if n not in taken and all(n in p.columns for p in parts)
        ]
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in shared}
        if is_folder:
            columns["file"] = np.repeat([part.path.name for part in parts], sizes)
            self.ids = np.char.add(np.char.add(columns["file"], ":"), self._numbers.astype(str))
            stems = [plain_name(part.path).stem for part in parts]
            if set(stems) <= SPLIT_SPELLINGS.keys():
                columns.setdefault("split", np.repeat(stems, sizes))
        self.columns = columns

    def read(self, index: int, names: Collection[str]) -> Record:
        return self.read_many([index], names)[0]

    def read_many(
        self, indices: Sequence[int], names: Collection[str] | None = None
    ) -> list[Record]:
        wanted, names = np.asarray(indices, int), list(self.fields if names is None else names)
        owners = self._owners(wanted)
        records: dict[int, Record] = {}
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            found = self._parts[owner].read(self._numbers[wanted[places]], names)
            records |= dict(zip(places.tolist(), found, strict=True))
        return [self._chosen(records[place], names) for place in range(len(wanted))]

    def stamps(self, indices: Sequence[int]) -> Sequence[object]:
        return [self._parts[owner].stamp for owner in self._owners(np.asarray(indices, int))]

    def identity(self) -> Any:
        return self._settings

    def locate(self, index: int, name: str | None = None) -> str:
        return self._parts[int(self._owners(np.array(index)))].locate(int(self._numbers[index]))

    def explain_missing(self, name: str) -> str | None:
        if name in LABELS:
            names = sorted(set().union(*(part.names for part in self._parts)))
            return (
                f"{self.location} has no '{self._settings[0][name]}'. It has: {listed(names, 30)}. "
                f"Name the right one in data_loader.args.{name}_key"
                + (", or set data_loader.args.target=energy." if name == "forces" else ".")
            )
        if name in (NEIGHBORS, "shifts"):
            return f"{self.location} has no neighbour lists, which neighbors=stored needs."
        return None

    def check_deeply(self, index: int) -> None:
        part = self._parts[int(self._owners(np.array(index)))]
        part.read(self._numbers[[index]], [*part.fields, *part.names])

    def _owners(self, indices: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(indices, side="right") - 1

    def _chosen(self, record: Record, names: Collection[str]) -> Record:
        """In the declared types, so that a structure has one digest whatever file it is in."""
        for name in names:
            if name not in record:
                raise DamagedRecordError(f"it has no '{self._settings[0].get(name, name)}'.")
        if "forces" in names and record["forces"].shape != record["positions"].shape:
            raise DamagedRecordError("its forces are not three numbers for each atom.")
        return {name: np.asarray(record[name], self.fields[name].dtype) for name in names}


def _is_store(path: Path) -> bool:
    return path.is_dir() and (path.suffix == ".zarr" or (path / "zarr.json").exists())


def _members(folder: Path) -> list[Path]:
    visible = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    found = [
        p for p in visible if _is_store(p) or (p.is_file() and plain_name(p).suffix in SUFFIXES)
    ]
    if not found:
        raise DataError(
            f"{folder} is no Zarr store, and holds neither one nor a file that ends in "
            f"{listed(SUFFIXES)}. For another format, name the file itself."
        )
    return found
