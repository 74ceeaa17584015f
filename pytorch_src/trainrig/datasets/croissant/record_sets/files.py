"""The files of a manifest's `FileObject` or `FileSet`: in the folder, or in a zip or a tar."""

import bz2
import fnmatch
import gzip
import hashlib
import lzma
import os
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from trainrig.data.cache.files import cached_file
from trainrig.data.location import require_inside
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.io.files import Stamp, stamp_of
from trainrig.io.tables.file import MOST_BYTES, MOST_ZIP_GROWTH, require_size

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class File:
    """A file by its `name` below the data folder or, in an archive, below the archive's root."""

    name: str
    on_disk: Path
    """The file itself, or the archive that holds it."""
    size: int | None = None
    """Set for a member of an archive."""
    in_tar: tuple[Path, int] | None = None
    """For a member of a tar: the tar without compression, and the member's offset in it."""

    def __str__(self) -> str:
        return str(self.on_disk) if self.size is None else f"{self.name} in {self.on_disk}"

    def read(self) -> bytes:
        size = self.on_disk.stat().st_size if self.size is None else self.size
        if size > MOST_BYTES:
            raise DamagedRecordError(f"{self} has {size:,} bytes; the limit is {MOST_BYTES:,}.")
        try:
            if self.size is not None and not self.in_tar:
                archive = _opened_zip(self.on_disk, stamp_of(self.on_disk), os.getpid())
                return archive.read(self.name)
            path, offset = self.in_tar or (self.on_disk, 0)
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except (*_BROKEN, RuntimeError) as error:
            raise DamagedRecordError(f"{self} is damaged ({error}).") from error

    @contextmanager
    def as_path(self) -> Iterator[Path]:
        """Yield a path to the content. Messages about a member's copy name the member."""
        if self.size is None:
            yield self.on_disk
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, PurePosixPath(self.name).name)
            copy.write_bytes(self.read())
            try:
                yield copy
            except DataError as error:
                raise DataError(str(error).replace(str(copy), str(self))) from error


@dataclass(frozen=True)
class Distribution:
    """A manifest's `FileObject`s and `FileSet`s by their ids, with the folder that holds them."""

    root: Path
    nodes: Mapping[str, Any]
    cache_gb: float

    def files_of(self, id: str) -> list[File]:
        """Return the files of one resource, sorted by name. Nothing is downloaded."""
        node = self.nodes[id]
        containers = [file for holder in node.contained_in or () for file in self._held(holder, id)]
        if hasattr(node, "includes"):
            found = _matching(containers if node.contained_in else _below(self.root), node)
            if not found:
                patterns = listed(node.includes or ())
                raise DataError(f"No file in {self.root} matches {patterns}, for '{id}'.")
            return sorted(found, key=lambda file: file.name)
        address = node.content_url or node.name
        if "://" in address:  # Its download would have one of these names.
            name = unquote(PurePosixPath(urlsplit(address).path).name)
            names = [f"{folder}{n}" for n in (name, node.name, id) for folder in ("", "data/")]
        else:
            names = [PurePosixPath(address).as_posix()]
        for name in names:
            require_inside(name, f"The manifest's entry '{id}'")
            if found := [file for file in containers if file.name == name]:
                return found[:1]
            if not node.contained_in and name and (self.root / name).exists():
                return [File(name, self.root / name)]
        if "git+https" in (node.encoding_formats or ()):  # The folder is a clone of it.
            return [File("", self.root)]
        raise DataError(
            f"The manifest's '{id}' ({address}) is not in {self.root}. trainrig downloads "
            f"nothing, so put it there as {names[0]}."
        )

    def _held(self, holder: Any, id: str) -> Iterator[File]:
        """Yield what the archives or folders of `holder`, a `containedIn` entry, contain."""
        if any(step.read_lines for step in getattr(holder, "transforms", ())):
            raise DataError(f"'{id}' takes its files from a list of names, which is not followed.")
        for file in self.files_of(holder if isinstance(holder, str) else holder.uuid):
            if file.size is not None:
                raise DataError(f"{file} is an archive in an archive. Unpack the outer one.")
            yield from (
                _below(file.on_disk) if file.on_disk.is_dir() else self._members(file.on_disk)
            )

    def _members(self, path: Path) -> list[File]:
        try:
            if path.suffix.lower() == ".zip" or (zipfile.is_zipfile(path) and not _is_tar(path)):
                entries = _opened_zip(path, stamp_of(path), os.getpid()).infolist()
                return [File(e.filename, path, e.file_size) for e in entries if not e.is_dir()]
            plain = self._without_compression(path)
            with tarfile.open(plain, "r:") as tar:
                members = [member for member in tar if member.isreg()]
                assert tar.fileobj is not None
                tar.fileobj.seek(tar.offset)
                if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise EOFError("its end is missing")
        except _BROKEN as error:
            raise DataError(f"{path} is damaged, or neither a zip nor a tar ({error}).") from error
        return [
            File(PurePosixPath(m.name).as_posix(), path, m.size, (plain, m.offset_data))
            for m in members
        ]

    def _without_compression(self, path: Path) -> Path:
        """Return a plain tar for random access. A compressed one is inflated into the cache."""
        with path.open("rb") as file:
            unpacker = _UNPACKERS.get(file.read(2))
        if unpacker is None or _is_tar(path):
            return path
        size = path.stat().st_size

        def write(target: IO[bytes]) -> None:
            with unpacker(path) as source:
                while block := source.read(2**22):
                    target.write(block)
                    require_size(path, target.tell(), size, "unpacks to at least", MOST_ZIP_GROWTH)

        key = hashlib.sha256(repr((path, stamp_of(path))).encode()).hexdigest()[:32]
        if plain := cached_file(key, size, write, self.cache_gb):
            return plain
        raise DataError(
            f"{path} is damaged, or has no room in the cache. Unpack it to a plain tar of the same "
            "name, or raise data_loader.args.cache_gb."
        )


def _is_tar(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(262)[257:] == b"ustar"


@lru_cache(maxsize=16)
def _opened_zip(path: Path, stamp: Stamp | None, process: int) -> zipfile.ZipFile:
    """Listing a zip takes far longer than reading a member. Processes must not share its offset."""
    return zipfile.ZipFile(path)


def _below(folder: Path) -> list[File]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [File(path.relative_to(folder).as_posix(), path) for path in paths]


def _matching(files: list[File], file_set: Any) -> list[File]:
    def pattern(globs: list[str]) -> re.Pattern[str]:
        # `*` crosses folders here, as in mlcroissant. `**/` may also stand for no folder.
        forms = (form for glob in globs for form in (glob, glob.replace("**/", "")))
        return re.compile("|".join(fnmatch.translate(form.removeprefix("./")) for form in forms))

    included = pattern(file_set.includes or ["*"])
    excluded = pattern([*(file_set.excludes or ()), ".*", "*/.*", "__MACOSX/*"])
    return [file for file in files if included.match(file.name) and not excluded.match(file.name)]
