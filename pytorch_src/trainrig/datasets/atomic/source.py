"""The source of atomic structures: a store, a file that ASE reads, or a folder of either."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from trainrig.data import Field, Record, Source
from trainrig.data.batch import pointers
from trainrig.data.record_table import SPLIT_SPELLINGS
from trainrig.datasets.atomic.store import AtomicStore
from trainrig.datasets.atomic.structure_files import (
    GEOMETRY,
    SUFFIXES,
    StructureFile,
    plain_name,
)
from trainrig.datasets.atomic.structures import (
    KNOWN,
    LABELS,
    MASKS,
    NEIGHBORS,
    REQUIRED,
    STEPS,
    Labelling,
    as_record,
    masked,
    require_labels,
    with_masks,
    with_stress,
)
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import counted, listed

_LEVELS: dict[str, Any] = {"atom": "node", "edge": "edge", "system": "record"}
SAME_ENERGY = 1e-3
"""In eV: how far two energies of one isolated atom may differ."""


class StoredStructures:
    """The structures of one store, numbered by physical index so that a `delete` changes no id."""

    def __init__(self, path: Path, labelling: Labelling, check_neighbors: bool) -> None:
        self.path, self._store = path, AtomicStore(path)
        store, keys = self._store, labelling.keys
        self.numbers, self.stamp, self.names = store.live, store.stamp, set(store.levels)
        self.synthetic = store.mark.get("synthetic") is True
        self._keys = labelling.keys_among(self.names)
        needed = [*REQUIRED, *self._keys.values()]
        gaps = [name for name in needed if store.arrays[name].key in store.missing_chunks]
        if gaps and not labelling.missing_chunks:
            raise DataError(
                f"{path} lacks chunk files of {listed(gaps)}, so its copy may be incomplete. If "
                "they were left out for being all zero, set "
                "data_loader.args.allow_missing_chunks=true."
            )
        store.warn_of_gaps()
        self.is_valid, self.is_isolated = (np.full(len(store.live), v) for v in (True, False))
        self.labelled = {{"virial": "stress"}.get(n, n): self.is_valid for n in self._keys}
        self._always = {"atomic_numbers", "positions", "cell", "pbc"} | (
            {NEIGHBORS} if check_neighbors else set()
        )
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
        self.fields |= GEOMETRY | {name: LABELS[name] for name in self.labelled}
        if NEIGHBORS in self.fields:
            self.fields["shifts"] = Field("shifts", "float64", (None, 3), "edge", units=("Å",))

    def locate(self, number: int) -> str:
        return f"{self.path}, sample {number}"

    def read(self, numbers: np.ndarray, names: Collection[str]) -> list[Record]:
        has_virial = "stress" in names and "virial" in self._keys
        wanted = {self._keys.get(name, name) for name in names} | self._always
        wanted |= {self._keys["virial"]} if has_virial else set()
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
        return list(map(with_stress, records)) if has_virial else records


class AtomicSource(Source):
    """The structures at `location` as records.

    An id is a structure's number in its store or file. In a folder it is `<name>:<number>`.
    """

    noun = "structure"

    def __init__(
        self, location: Path, labelling: Labelling, check_neighbors: bool, cache_gb: float
    ) -> None:
        self.location, self.labelling, self._check_neighbors = location, labelling, check_neighbors
        is_folder = location.is_dir() and not _is_store(location)
        self._parts: list[StoredStructures | StructureFile] = []
        self.unreadable: list[str] = []
        for path in _members(location) if is_folder else [location]:
            try:
                self._parts.append(
                    StoredStructures(path, labelling, check_neighbors)
                    if path.is_dir()
                    else StructureFile(path, labelling, cache_gb)
                )
            except DataError as error:
                self.unreadable.append(str(error))
        parts = self._parts
        if not any(len(part.numbers) for part in parts):
            raise DataError(self.unreadable[0] if self.unreadable else f"{location} is empty.")
        sizes = np.array([len(part.numbers) for part in parts])
        self._starts = pointers(sizes)
        self._numbers = self.ids = np.concatenate([part.numbers for part in parts])
        self.names: set[str] = set().union(*(part.names for part in parts))
        self.synthetic = any(part.synthetic for part in parts)
        self._is_isolated = np.concatenate([part.is_isolated for part in parts])
        self._is_valid = np.concatenate([part.is_valid for part in parts])
        self.fields = {name: field for part in parts for name, field in part.fields.items()}
        self.fields |= self._masked_labels()
        if labelling.isolated_atoms and self._is_isolated.any() and self.labelled("energy").any():
            energy = replace(self.fields["energy"], constants=self._isolated_energies())
            self.fields |= {"energy": energy}

        # A file that holds only isolated atoms has no say in the columns or in the split.
        ordinary = [part for part in parts if not part.is_isolated.all()] or parts
        taken = {*self.fields, *KNOWN, *labelling.keys.values()}
        columns = {
            name: np.concatenate([p.columns.get(name, v[:1].repeat(len(p.numbers))) for p in parts])
            for name, v in ordinary[0].columns.items()
            if name not in taken and all(name in part.columns for part in ordinary)
        }
        if is_folder:
            columns["file"] = np.repeat([part.path.name for part in parts], sizes)
            self.ids = np.char.add(np.char.add(columns["file"], ":"), self._numbers.astype(str))
            stems = [plain_name(p.path).stem if p in ordinary else "train" for p in parts]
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
        labels = self.labelling
        return labels.keys, labels.virials_key, labels.zero_weights, self._check_neighbors

    def labelled(self, name: str) -> np.ndarray:
        """Return, for each structure, whether it has the label `name`."""
        absent = (np.zeros(len(part.numbers), bool) for part in self._parts)
        return np.concatenate(
            [p.labelled.get(name, a) for p, a in zip(self._parts, absent, strict=True)]
        )

    def leave_out_unmeasured(
        self, indices: np.ndarray, names: Collection[str]
    ) -> tuple[np.ndarray, list[str]]:
        """Leave out the isolated atoms, if they give the reference energies."""
        is_isolated = self._is_isolated[indices]
        if not self.labelling.isolated_atoms or not is_isolated.any():
            return indices, []
        frames = counted(int(is_isolated.sum()), "isolated atom")
        return indices[~is_isolated], [f"Used as reference energies, and not to train: {frames}."]

    def locate(self, index: int, name: str | None = None) -> str:
        return self._parts[int(self._owners(np.array(index)))].locate(int(self._numbers[index]))

    def explain_missing(self, name: str) -> str | None:
        if name in self.labelling.keys:
            other = {
                "forces": ", or set data_loader.args.target=energy",
                "stress": " or .virials_key",
            }
            return (
                f"{self.location} has no '{self.labelling.keys[name]}'. It has: "
                f"{listed(sorted(self.names), 30)}. Name the right one in "
                f"data_loader.args.{name}_key{other.get(name, '')}."
            )
        if name in (NEIGHBORS, "shifts"):
            return f"{self.location} has no neighbour lists, which neighbors=stored needs."
        return None

    def check_deeply(self, index: int) -> None:
        part = self._parts[int(self._owners(np.array(index)))]
        part.read(self._numbers[[index]], [*part.fields, *part.names])

    def _owners(self, indices: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(indices, side="right") - 1

    def _masked_labels(self) -> dict[str, Field]:
        """Return a field and a mask for each optional label that some structure lacks."""
        fields: dict[str, Field] = {}
        is_used = self._is_valid & ~(self._is_isolated & self.labelling.isolated_atoms)
        has_any = any(name in self.fields for name in self.labelling.keys)
        for name in self.labelling.optional:
            if has_any and not self.labelled(name)[is_used].all():
                fields |= masked(name)
        return fields

    def _isolated_energies(self) -> tuple[tuple[str, float], ...]:
        """Return the chemical symbol and the energy in eV of each isolated atom."""
        found: dict[str, tuple[float, int]] = {}
        for index in np.flatnonzero(self._is_isolated).tolist():
            part = self._parts[int(self._owners(np.array(index)))]
            (frame,) = part.read(self._numbers[[index]], ())
            symbol, energy = (
                chemical_symbols[frame["atomic_numbers"][0]],
                frame.get("energy", np.nan),
            )
            if not np.isfinite(energy):
                key = self.labelling.keys["energy"]
                raise DataError(f"{self.locate(index)}: an isolated atom needs a finite '{key}'.")
            first, where = found.setdefault(symbol, (float(energy), index))
            if abs(first - energy) > SAME_ENERGY:
                raise DataError(
                    f"An isolated {symbol} atom has {first} eV in {self.locate(where)}, but "
                    f"{energy} eV in {self.locate(index)}. Keep one of them."
                )
        return tuple((symbol, energy) for symbol, (energy, _) in found.items())

    def _chosen(self, record: Record, names: Collection[str]) -> Record:
        """Check and return the fields `names`, cast so that a digest is the same in any format."""
        labels = [name for name in self.labelling.keys if name in names]
        require_labels(record, labels, self.labelling)
        if maskable := [name for name, mask in MASKS.items() if mask.name in names]:
            record = with_masks(record, maskable)
        if lacking := [name for name in names if name not in record]:
            raise DamagedRecordError(f"it has no {listed(map(repr, lacking))}.")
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
