"""Files that ASE reads, such as extended XYZ. A file is parsed whole, once, into the cache."""

import hashlib
import io
import json
import lzma
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import ase.io
import numpy as np
from ase.io.extxyz import key_val_str_to_dict
from ase.io.formats import open_with_compression

from trainrig.data import Field, Record
from trainrig.data.batch import pointers
from trainrig.data.cache.folder import cached_file
from trainrig.datasets.atomic.structures import (
    LABELS,
    Labelling,
    as_record,
    fields_of,
    names_in,
    with_stress,
)
from trainrig.errors import DamagedRecordError, DataError
from trainrig.io.files import absolute, stamp_of

PARSED_VERSION = 2
"""Part of the cache's key. It must rise when `_parse_file` would give other arrays."""
XYZ_SUFFIXES = (".xyz", ".extxyz")
SUFFIXES = (*XYZ_SUFFIXES, ".traj", ".db", ".cif")
"""What counts as a structure file in a folder. A file that is named may be of any format."""
COMPRESSED = (".gz", ".bz2", ".xz")
MOST_TEXT_BYTES = 2 * 2**30
_WEIGHTS = {name: f"config_{name}_weight" for name in LABELS} | {"virial": "config_virials_weight"}

GEOMETRY = {
    "atomic_numbers": Field("atomic_numbers", "int64", (None,), "node"),
    "positions": Field("positions", "float64", (None, 3), "node", units=("Å",)),
    "cell": Field("cell", "float64", (3, 3), units=("Å",)),
    "pbc": Field("pbc", "bool", (3,)),
}


def plain_name(path: Path) -> Path:
    """Return the file's name in lower case, without a suffix such as `.gz`."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSED else name


class StructureFile:
    """The structures (frames) of one file that ASE reads, numbered from 0."""

    synthetic = False

    def __init__(self, path: Path, labelling: Labelling, cache_gb: float) -> None:
        self.path, self.stamp = path, stamp_of(path)
        self._arrays = arrays = _parsed(path, self.stamp, labelling, cache_gb)
        notes = json.loads(arrays["notes"].tobytes())
        self.names: set[str] = set(notes["names"])
        """Everything that might be a label, for messages."""
        self._damage: dict[int, str] = dict(notes["damage"])
        self._starts = pointers(arrays["atoms"])
        self.numbers, self.is_isolated = np.arange(len(arrays["atoms"])), arrays["is_isolated"]
        self.columns = {name: arrays[f"column {at}"] for at, name in enumerate(notes["columns"])}
        self.labelled = {name: arrays[f"has {name}"] for name in LABELS if name in arrays}
        """For each label of the file, which frames have it."""
        self.fields = GEOMETRY | {name: LABELS[name] for name in self.labelled}
        self.is_valid = ~np.isin(self.numbers, list(self._damage))

    def locate(self, number: int) -> str:
        line = self._arrays["lines"][number]
        return f"{self.path}, frame {number}" + (f" (line {line})" if line else "")

    def read(self, numbers: np.ndarray, names: Collection[str]) -> list[Record]:
        return [self._frame(number) for number in numbers.tolist()]

    def _frame(self, number: int) -> Record:
        if number in self._damage:
            raise DamagedRecordError(self._damage[number])
        atoms = slice(self._starts[number], self._starts[number + 1])
        return {
            name: self._arrays[name][atoms if field.level == "node" else number]
            for name, field in self.fields.items()
            if name not in self.labelled or self.labelled[name][number]
        }


def _parsed(
    path: Path, stamp: object, labelling: Labelling, cache_gb: float
) -> dict[str, np.ndarray]:
    """Return the arrays of `_parse_file`, from the cache if they are there."""
    arrays: dict[str, Any] = {}

    def write(file: IO[bytes]) -> None:
        arrays.update(_parse_file(path, labelling))
        np.savez(file, **arrays)

    how = PARSED_VERSION, ase.__version__, labelling.keys, labelling.virials_key
    key = hashlib.sha256(
        repr([absolute(path), stamp, how, labelling.zero_weights]).encode()
    ).hexdigest()[:32]
    # The arrays take about half the bytes of their text, and twice those of it compressed.
    size = path.stat().st_size * (3 if path.suffix.lower() in COMPRESSED else 1) if stamp else 0
    entry = cached_file(f"structures-{key}", size, write, cache_gb) if stamp else None
    if arrays or entry is None:
        return arrays or _parse_file(path, labelling)
    with np.load(entry) as stored:
        return dict(stored)


def _parse_file(path: Path, labelling: Labelling) -> dict[str, np.ndarray]:
    """Parse all frames into one array for each field and column. A damaged frame has no atoms."""
    is_xyz = plain_name(path).suffix in XYZ_SUFFIXES
    if is_xyz or path.suffix.lower() in COMPRESSED:
        _require_readable(path)
    frames: list[Record] = []
    scalars: list[dict[str, Any]] = []
    lines, damage, names = [], [], set()
    for number, (line, atoms) in enumerate(_xyz_frames(path) if is_xyz else _frames(path)):
        frame, own = {}, {}
        try:
            frame = _as_frame(atoms, labelling)
        except DamagedRecordError as error:
            damage.append((number, str(error)))
        else:
            names |= names_in(atoms)
            own = {key: value for key, value in atoms.info.items() if np.isscalar(value)}
            own["num_atoms"] = len(atoms)
        frames.append(frame)
        scalars.append(own)
        lines.append(line or 0)
    if len(damage) == len(frames):
        cause = f": {damage[0][1]}" if damage else "."
        raise DataError(f"{path} holds no structure that can be read{cause}")

    counts = np.array([row.get("num_atoms", 0) for row in scalars])
    is_isolated = np.array([_is_isolated_atom(row) for row in scalars])
    arrays = {"atoms": counts, "lines": np.array(lines), "is_isolated": is_isolated}
    for name, field in (GEOMETRY | LABELS).items():
        if any(has := [name in frame for frame in frames]):
            arrays |= {name: _joined(field, frames, counts), f"has {name}": np.array(has)}
    columns = _shared_columns(scalars, is_isolated)
    notes = {"names": sorted(map(str, names)), "damage": damage, "columns": list(columns)}
    arrays["notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
    return arrays | {f"column {at}": values for at, values in enumerate(columns.values())}


def _as_frame(atoms: Any, labelling: Labelling) -> Record:
    if isinstance(atoms, DamagedRecordError):
        raise atoms
    keys = labelling.keys_among(names_in(atoms))
    # MACE's users write placeholders and give them the weight 0. A reference energy is none.
    if labelling.zero_weights and not _is_isolated_atom(atoms.info | {"num_atoms": len(atoms)}):
        zeros = {key for key, value in atoms.info.items() if np.isscalar(value) and value == 0}
        if "config_weight" in zeros:
            raise DamagedRecordError("its config_weight is 0, so it has no label to use.")
        keys = {name: key for name, key in keys.items() if _WEIGHTS[name] not in zeros}
    record = as_record(fields_of(atoms, keys))
    return with_stress(record) if "virial" in record else record


def _is_isolated_atom(scalars: Mapping[str, Any]) -> bool:
    """Return whether a frame is marked `IsolatedAtom` (MACE) or `isolated_atom` (GAP)."""
    kind = str(scalars.get("config_type")).replace("_", "").casefold()
    return kind == "isolatedatom" and scalars["num_atoms"] == 1


def _joined(field: Field, frames: list[Record], counts: np.ndarray) -> np.ndarray:
    """Join one field of all frames, with zeros for the frames that lack it."""
    per_atom = field.level == "node"
    has = np.array([field.name in frame for frame in frames])
    rows = has.repeat(counts) if per_atom else has
    joined = np.zeros((len(rows), *filter(None, field.shape)), field.dtype)
    values = [frame[field.name] for frame in frames if field.name in frame]
    joined[rows] = np.concatenate(values) if per_atom else values
    return joined


def _shared_columns(
    scalars: list[dict[str, Any]], is_isolated: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the scalars that all frames have, apart from damaged frames and isolated atoms.

    Those borrow what they lack from another frame, so that a filter does not hide them.
    """
    ordinary = [row for row, lone in zip(scalars, is_isolated, strict=True) if row and not lone]
    rows = ordinary or list(filter(None, scalars))
    columns = {
        name: np.array([row.get(name, stand_in) for row in scalars])
        for name, stand_in in rows[0].items()
        if all(name in row for row in rows)
    }
    return {name: v.astype(str) if v.dtype == object else v for name, v in columns.items()}


def _frames(path: Path) -> Iterator[tuple[None, Any]]:
    try:
        # ASE ends a CIF's lines only at line feeds. Its few letters beyond ASCII are in remarks.
        is_cif = plain_name(path).suffix == ".cif"
        file, format = (io.StringIO(_text(path, "replace")), "cif") if is_cif else (path, None)
        for atoms in ase.io.iread(file, ":", format, do_not_split_by_at_sign=True, parallel=False):
            yield None, atoms
    except Exception as error:  # Each of ASE's readers raises its own kinds.
        raise DataError(f"ASE cannot read {path} ({type(error).__name__}: {error}).") from error


def _xyz_frames(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each frame's line number, with its `ase.Atoms` or the error that describes its damage.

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
    text = io.StringIO("\n".join(lines) + "\n")
    try:
        return ase.io.read(text, format="extxyz", parallel=False, properties_parser=_comment_keys)
    except Exception as error:  # ASE's parser raises many kinds.
        return DamagedRecordError(f"it is not valid XYZ ({type(error).__name__}: {error}).")


def _comment_keys(line: str) -> dict[str, Any]:
    """Parse a frame's comment line. ASE alone would ignore `lattice=` for its lower case."""
    found: dict[str, Any] = key_val_str_to_dict(line)
    for key, value in list(found.items()):
        if key.lower() == "lattice" and np.size(value) == 9:
            found.setdefault("Lattice", np.reshape(found.pop(key), (3, 3), order="F"))
        elif key.lower() == "properties" and "pos:R:3" in str(value):
            found.setdefault("Properties", found.pop(key))
        elif key.lower() == "pbc":
            found.setdefault("pbc", found.pop(key))
    return found


def _text(path: Path, errors: str = "strict") -> str:
    try:
        with open_with_compression(str(path), "rb") as file:
            return io.TextIOWrapper(file, "utf-8-sig", errors).read()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save this file as UTF-8.") from None


def _require_readable(path: Path) -> None:
    """Refuse a file that is damaged or unpacks to over 2 GiB, without holding it in memory."""
    try:
        with open_with_compression(str(path), "rb") as file:
            file.seek(MOST_TEXT_BYTES)
            is_too_long = bool(file.read(1))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error
    if is_too_long:
        raise DataError(f"{path} holds over 2 GiB of text, the limit. Write it to a store.")
