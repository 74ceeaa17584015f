"""Finding each record's HDF5 file, loose or in a zip."""

import os
import stat
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from trainrig.data.location import require_inside
from trainrig.errors import DataError
from trainrig.io.files import stamp_of
from trainrig.io.tables import canonical_id

HDF5_SUFFIXES = (".h5", ".hdf5")
LOOSE = -1


class Member(NamedTuple):
    """A file in a zip, or a loose file in a folder."""

    container: str
    name: str
    method: int = LOOSE
    """The zip's compression method."""
    header_offset: int = 0
    packed_size: int = 0
    size: int = 0
    crc: int = 0

    @property
    def path(self) -> Path:
        """The file on disk that holds it."""
        return Path(self.container, self.name) if self.method == LOOSE else Path(self.container)

    def __str__(self) -> str:
        return str(self.path) if self.method == LOOSE else f"{self.name} in {self.container}"


class Members:
    """A member or None for each record, packed into arrays.

    Forked workers share arrays for good, but would each come to copy a list of objects.
    """

    def __init__(self, members: Sequence[Member | None]) -> None:
        filled = [member or Member("", "") for member in members]
        places: dict[str, int] = {}
        rows = [(places.setdefault(m.container, len(places)), *m[2:]) for m in filled]
        self._containers = list(places)
        self._numbers = np.array(rows, np.int64)
        self._names = np.array([os.fsencode(member.name) for member in filled], bytes)
        self.present = self._names != b""

    def __getitem__(self, index: int) -> Member:
        container, *numbers = self._numbers[index].tolist()
        return Member(self._containers[container], os.fsdecode(self._names[index]), *numbers)


def find_members(
    root: Path, declared_archives: Iterable[str] = ()
) -> tuple[dict[int | str, Member], list[str]]:
    """The member for each id in `root` and `root/h5`, and what is wrong with unreadable zips."""
    files = [path for folder in (root, root / "h5") for path in visible_files(folder)]
    archives = [path for path in files if path.suffix.lower() == ".zip"]
    archives += [root / name for name in declared_archives if (root / name).is_file()]
    packed: list[Member] = []
    unreadable = []
    for archive in dict.fromkeys(archives):
        try:
            packed += _members_of(archive)
        except (zipfile.BadZipFile, OSError, NotImplementedError, UnicodeDecodeError) as error:
            unreadable.append(f"{archive} is damaged or cut short ({error}).")
    loose = [Member(str(p.parent), p.name) for p in files if p.suffix.lower() in HDF5_SUFFIXES]
    return _by_id(packed) | _by_id(loose), unreadable


def folder_stamp(root: Path) -> object:
    """A value that changes whenever `find_members(root)` would, and is quick to get."""
    return tuple(
        (entry.path, entry.name.lower().endswith(".zip") and stamp_of(entry.path))
        for folder in (root, root / "h5")
        if folder.is_dir()
        for entry in os.scandir(folder)
    )


def visible_files(folder: Path) -> list[Path]:
    """List a folder's files, without dot-files and the `~$` lock files of spreadsheets."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if not path.name.startswith((".", "~$"))]


def _members_of(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as listing:
        entries = listing.infolist()
    for entry in entries:
        name = entry.filename.replace("\\", "/")
        if not name.lower().endswith(HDF5_SUFFIXES):
            continue
        require_inside(name, str(archive))
        if any(part[0] == "." or part == "__MACOSX" for part in PurePosixPath(name).parts):
            continue
        if stat.S_ISLNK(entry.external_attr >> 16) or entry.flag_bits & 1:
            raise DataError(f"{name} in {archive} is a link or is encrypted, so it is not read.")
        sizes = entry.header_offset, entry.compress_size, entry.file_size
        yield Member(str(archive), entry.filename, entry.compress_type, *sizes, entry.CRC)


def _by_id(members: Iterable[Member]) -> dict[int | str, Member]:
    found: dict[int | str, Member] = {}
    for member in members:
        id = canonical_id(member.name.replace("\\", "/").rpartition("/")[2].rpartition(".")[0])
        first = found.setdefault(id, member)
        is_copy = first.method != LOOSE and (first.crc, first.size) == (member.crc, member.size)
        if first is not member and not is_copy:
            raise DataError(f"Two files have the id {id}: {first} and {member}. Remove one.")
    return found
