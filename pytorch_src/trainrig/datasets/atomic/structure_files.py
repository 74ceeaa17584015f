"""Files that ASE reads, such as extended XYZ. A file is parsed whole when it is opened."""

import io
import lzma
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase.io.formats import open_with_compression

from trainrig.data import Field, Record
from trainrig.datasets.atomic.structures import as_record, fields_of
from trainrig.errors import DamagedRecordError, DataError
from trainrig.io.files import stamp_of

XYZ_SUFFIXES = (".xyz", ".extxyz")
SUFFIXES = (*XYZ_SUFFIXES, ".traj", ".db", ".cif")
"""What counts as a structure file in a folder. A file that is named may be of any format."""
COMPRESSED = (".gz", ".bz2", ".xz")
MOST_TEXT_BYTES = 2 * 2**30

GEOMETRY = {
    "atomic_numbers": Field("atomic_numbers", "int64", (None,), "node"),
    "positions": Field("positions", "float64", (None, 3), "node", units=("Å",)),
    "cell": Field("cell", "float64", (3, 3), units=("Å",)),
    "pbc": Field("pbc", "bool", (3,)),
}
LABELS = {
    "energy": Field("energy", "float64", units=("eV",)),
    "forces": Field("forces", "float64", (None, 3), "node", units=("eV/Å",)),
}


def plain_name(path: Path) -> Path:
    """The file's name in lower case, without the suffix of its compression."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSED else name


class StructureFile:
    """A file's frames, by their number from 0. `keys` names its `energy` and its `forces`."""

    synthetic = False

    def __init__(self, path: Path, keys: Mapping[str, str]) -> None:
        self.path, self.stamp = path, stamp_of(path)
        self.names: set[str] = set()
        """Everything that might be a label, for messages."""
        self._frames: list[Record | DamagedRecordError] = []
        self._lines: list[int | None] = []
        scalars: list[dict[str, Any] | None] = []
        is_xyz = plain_name(path).suffix in XYZ_SUFFIXES
        if is_xyz or path.suffix.lower() in COMPRESSED:
            _require_readable(path)
        for line, atoms in _xyz_frames(path) if is_xyz else _frames(path):
            self._lines.append(line)
            try:
                if isinstance(atoms, DamagedRecordError):
                    raise atoms
                self._frames.append(as_record(fields_of(atoms, keys)))
            except DamagedRecordError as damage:
                self._frames.append(damage)
                scalars.append(None)
                continue
            self.names.update(atoms.info, atoms.arrays, getattr(atoms.calc, "results", ()))
            own = {key: value for key, value in atoms.info.items() if np.isscalar(value)}
            scalars.append(own | {"num_atoms": len(atoms)})
        valid = [frame for frame in self._frames if isinstance(frame, dict)]
        if not valid:
            cause = f": {self._frames[0]}" if self._frames else "."
            raise DataError(f"{path} holds no structure that can be read{cause}")
        self.numbers = np.arange(len(self._frames))
        self.fields = GEOMETRY | {n: f for n, f in LABELS.items() if any(n in s for s in valid)}
        # A damaged frame borrows a valid one's values, so that it is reported as damaged.
        stand_in = next(row for row in scalars if row)
        rows = [row or stand_in for row in scalars]
        shared = [name for name in stand_in if all(name in row for row in rows)]
        self.columns = {name: np.array([row[name] for row in rows]) for name in shared}

    def locate(self, number: int) -> str:
        line = self._lines[number]
        return f"{self.path}, frame {number}" + (f" (line {line})" if line else "")

    def read(self, numbers: np.ndarray, names: Collection[str]) -> list[Record]:
        records = []
        for frame in (self._frames[number] for number in numbers):
            if isinstance(frame, DamagedRecordError):
                raise DamagedRecordError(*frame.args)
            records.append(frame)
        return records


def _frames(path: Path) -> Iterator[tuple[None, Any]]:
    try:
        for atoms in ase.io.iread(path, ":", do_not_split_by_at_sign=True, parallel=False):
            yield None, atoms
    except Exception as error:  # Each of ASE's readers raises its own kinds.
        raise DataError(f"ASE cannot read {path} ({type(error).__name__}: {error}).") from error


def _xyz_frames(path: Path) -> Iterator[tuple[int, Any]]:
    """Each frame's first line, and its atoms or its damage.

    Frames are cut apart here, since ASE takes the first blank line for the end of the file.
    """
    lines, at = _text(path).split("\n"), 0
    while at < len(lines):
        head = lines[at].strip()
        if not head:
            at += 1
            continue
        if not head.isdecimal() or len(head) > 12:
            raise DataError(
                f"{path}, line {at + 1}: expected a frame's number of atoms, but found "
                f"{head[:40]!r}. Does the frame before it have as many atoms as it says?"
            )
        frame = lines[at : at + int(head) + 2]
        yield at + 1, _parse(frame, int(head))
        at += len(frame)


def _parse(lines: list[str], atoms: int) -> Any:
    if (found := sum(bool(line.strip()) for line in lines[2:])) < atoms:
        return DamagedRecordError(f"it has lines for {found:,} of its {atoms:,} atoms.")
    try:
        return ase.io.read(io.StringIO("\n".join(lines) + "\n"), format="extxyz", parallel=False)
    except Exception as error:  # ASE's parser raises many kinds.
        return DamagedRecordError(f"it is not valid XYZ ({type(error).__name__}: {error}).")


def _text(path: Path) -> str:
    try:
        with open_with_compression(str(path), "rb") as file:
            text = io.TextIOWrapper(file, "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text. Save this file as UTF-8.")
    return text


def _require_readable(path: Path) -> None:
    """Measure a file that is read as a whole, without holding any of it."""
    try:
        with open_with_compression(str(path), "rb") as file:
            file.seek(MOST_TEXT_BYTES)
            is_too_long = bool(file.read(1))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error
    if is_too_long:
        raise DataError(f"{path} holds over 2 GiB of text, the limit. Write it to a store.")
