"""Each record's HDF5 file, loose or in a zip, and parts of its datasets as arrays of real numbers.

A file is a stream that reads no more than it must. No pointer to another file is followed."""

import bz2
import io
import lzma
import math
import os
import re
import stat
import struct
import zipfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
from zlib_ng import zlib_ng  # Inflating is most of the time, and this is quicker at it than zlib.

from trainrig.data.field import TEXT, Field
from trainrig.data.location import require_inside
from trainrig.datasets.croissant.manifest import Grid, ViewField, to_json_path
from trainrig.errors import DamagedRecordError, DataError, TrainrigError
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


class Members(Sequence[Member]):
    """Each record's file, packed into arrays. A record that has none is not `present`.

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

    def __len__(self) -> int:
        return len(self.present)

    def __getitem__(self, index: int) -> Member:  # type: ignore[override]
        container, *numbers = self._numbers[index].tolist()
        return Member(self._containers[container], os.fsdecode(self._names[index]), *numbers)


def find_members(
    root: Path, declared_archives: Iterable[str] = ()
) -> tuple[dict[int | str, Member], list[str]]:
    """Return each id's file in `root` and `root/h5`, and what is wrong with unreadable zips."""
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
    """Return a cheap value that changes whenever the result of `find_members(root)` would."""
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


_HIDDEN = re.compile(r"(^|/)(\.[^/]|__MACOSX/)")


def _members_of(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as listing:
        entries = listing.infolist()
    for entry in entries:
        name = entry.filename.replace("\\", "/")
        if not name.lower().endswith(HDF5_SUFFIXES):
            continue
        require_inside(name, str(archive))
        if _HIDDEN.search(name):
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


MAX_UNPACKED_BYTES = 4 * 2**30
SMALL_BYTES = 2**18
"""A member up to this size is read whole, which is as quick and lets its CRC be checked."""
LEAST_PIECE, MOST_PIECE = 2**13, 2**18
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@contextmanager
def open_member(member: Member, *, whole: bool = False) -> Iterator[Path | IO[bytes]]:
    """Yield a path or stream for `h5py.File`. With `whole`, read it all and check its CRC."""
    if member.method == LOOSE:
        yield member.path
        return
    whole = whole or member.size <= SMALL_BYTES
    if member.size > MAX_UNPACKED_BYTES and (whole or member.method != zipfile.ZIP_STORED):
        raise DamagedRecordError(
            f"it unpacks to {member.size:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}."
        )
    if member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        yield io.BytesIO(_unpacked(member))
        return
    with member.path.open("rb", buffering=0) as file:
        kind = _Stored if member.method == zipfile.ZIP_STORED else _Deflated
        stream: Any = kind(file, member)
        if whole:
            content = stream.read(member.size)
            _check_crc(zlib_ng.crc32(content), member)
            stream = io.BytesIO(content)
        yield stream


def _unpacked(member: Member) -> bytes:
    """Unpack a bzip2 or LZMA member, which may hold far more than its headers say."""
    if member.method == zipfile.ZIP_BZIP2:  # Here zipfile would make gigabytes of one small read.
        with member.path.open("rb", buffering=0) as file:
            packed: Any = _Stored(file, member._replace(size=member.packed_size))
            content = bz2.BZ2File(packed).read(member.size)
        _check_crc(zlib_ng.crc32(content), member)
        return content
    with zipfile.ZipFile(member.container) as archive, archive.open(member.name) as stream:
        return b"".join(iter(partial(stream.read, LEAST_PIECE), b""))


class _MemberFile(io.RawIOBase):
    """A zip member as a file that can seek."""

    def __init__(self, file: io.FileIO, member: Member) -> None:
        file.seek(member.header_offset)
        header = file.read(_LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\3\4"):
            raise DamagedRecordError("its zip header is damaged.")
        _, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        self.start = file.seek(name_size + extra_size, io.SEEK_CUR)
        self.file, self.member, self.position = file, member, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.member.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self.member.size - self.position)]
        self._fill(target)
        self.position += len(target)
        return len(target)

    def _fill(self, target: memoryview) -> None:
        raise NotImplementedError


class _Stored(_MemberFile):
    """A member without compression, which is read in place."""

    def _fill(self, target: memoryview) -> None:
        self.file.seek(self.start + self.position)
        while target:
            count = self.file.readinto(target)
            if not count:
                raise DamagedRecordError("it is cut short.")
            target = target[count:]


class _Deflated(_MemberFile):
    """A compressed member, inflated only as far as it is read. That is kept, as HDF5 seeks back."""

    def __init__(self, file: io.FileIO, member: Member) -> None:
        super().__init__(file, member)
        self.inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        self.unread, self.crc = member.packed_size, 0
        # Joining the pieces would copy each byte once more.
        self.pieces: list[bytes] = []
        self.bounds = [0]

    def _fill(self, target: memoryview) -> None:
        position = self.position
        while target and (missing := self.position + len(target) - self.bounds[-1]) > 0:
            self._inflate(min(max(missing, LEAST_PIECE), MOST_PIECE))
        while target:
            number = bisect_right(self.bounds, position) - 1
            piece = memoryview(self.pieces[number])[position - self.bounds[number] :][: len(target)]
            target[: len(piece)] = piece
            target, position = target[len(piece) :], position + len(piece)

    def _inflate(self, most: int) -> None:
        packed = self.inflater.unconsumed_tail
        if not packed:
            # Less than could fit, so that little is left over to be copied for the next turn.
            packed = self.file.read(min(self.unread, most * 3 // 4))
            self.unread -= len(packed)
        has_ended = self.inflater.eof
        piece = self.inflater.decompress(packed, min(most, self.member.size - self.bounds[-1]))
        if has_ended or not (packed or piece):
            raise DamagedRecordError("it is cut short.")
        self.pieces.append(piece)
        self.bounds.append(self.bounds[-1] + len(piece))
        self.crc = zlib_ng.crc32(piece, self.crc)
        if self.bounds[-1] == self.member.size:
            _check_crc(self.crc, self.member)


def _check_crc(crc: int, member: Member) -> None:
    if crc != member.crc:
        raise DamagedRecordError("its bytes do not match the zip's CRC.")


MAX_ARRAY_BYTES = 2 * 2**30


class ViewIndexError(DamagedRecordError, IndexError):
    """A view's index or window lies outside a dataset."""


@contextmanager
def open_hdf5(member: Member, *, whole: bool = False) -> Iterator[h5py.File]:
    """Open a member as HDF5. Any failure while it is open becomes `DamagedRecordError`."""
    with as_damage(), open_member(member, whole=whole) as stream, h5py.File(stream, "r") as file:
        yield file


@contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except TrainrigError:
        raise
    except (  # type: ignore[misc]
        *(OSError, EOFError, zlib_ng.error, lzma.LZMAError, zipfile.BadZipFile),
        # What h5py makes of the errors of the HDF5 library.
        *(KeyError, ValueError, TypeError, RuntimeError, OverflowError),
    ) as error:
        raise DamagedRecordError(f"it is damaged or not HDF5 ({error}).") from error


def read_values(dataset: h5py.Dataset, part: ViewField) -> np.ndarray:
    """Read the part of a dataset that the view chooses, in native byte order."""
    dtype = dataset.dtype
    # A chunk is inflated whole, and may be declared larger than its dataset.
    nbytes = max(math.prod(dataset.shape), math.prod(dataset.chunks or ())) * dtype.itemsize
    if nbytes > MAX_ARRAY_BYTES:
        raise DamagedRecordError(
            f"'{part.path}' declares {nbytes:,} bytes; the limit is {MAX_ARRAY_BYTES:,}."
        )
    if part.grid:
        values = _read_grid(dataset, part.grid)
    elif part.index is None and dtype.kind in "fiu":
        # Indexing would first set up a selector, which counts when the table is small.
        values = np.zeros(dataset.shape, dtype)
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    elif part.index is None:
        values = dataset[()]
    elif isinstance(part.index, slice):
        values = dataset[part.index]
        if not len(values):
            raise ViewIndexError(
                f"'{part.path}' has {len(dataset)} rows, so none is at {to_json_path(part.index)}."
            )
    else:
        rows, wanted = len(dataset), np.array(part.index)
        if ((wanted < -rows) | (wanted >= rows)).any():
            raise ViewIndexError(f"'{part.path}' has {rows} rows, so it has no index {part.index}.")
        distinct, places = np.unique(wanted % rows, return_inverse=True)
        values = dataset[distinct.tolist()][places.reshape(wanted.shape)]
    array = np.asarray(values)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def read_labels(dataset: h5py.Dataset, attribute: str) -> tuple[str, ...]:
    """Return the attribute `columns` or `units`, if it has an entry for each channel."""
    if len(dataset.shape) < 2:
        return ()
    for owner in (dataset.parent, dataset):
        if attribute in owner.attrs:
            labels = np.atleast_1d(owner.attrs[attribute]).tolist()
            if len(labels) == dataset.shape[-1]:
                return tuple(
                    (x.decode() if isinstance(x, bytes) else str(x)).strip() for x in labels
                )
    return ()


def describe(name: str, dataset: h5py.Dataset, part: ViewField) -> Field:
    """Describe a dataset as a field. Axis 0 counts rows, unless the view has picked from it."""
    dtype = TEXT if is_text(dataset.dtype) else dataset.dtype.newbyteorder("=").name
    if not is_plain(dataset.dtype):
        return _describe_converted(name, dataset, part)
    if part.grid:
        return Field(name, dtype, (None, None, 1), "row")
    shape: tuple[Any, ...] = dataset.shape[isinstance(part.index, int) :]
    channels, units = read_labels(dataset, "columns"), read_labels(dataset, "units")
    if len(set(channels)) < len(channels):
        channels = ()
    if not shape or (len(shape) == 1 and isinstance(part.index, int)):
        return Field(name, dtype, shape, "record", channels, units)
    return Field(name, dtype, (None, *shape[1:]), "row", channels, units)


def read_real(dataset: h5py.Dataset, part: ViewField) -> tuple[np.ndarray, tuple[str, ...]]:
    """Read a dataset that is not plain as real numbers, with the names of its channels."""
    values = read_values(dataset, part)
    return as_real(values[..., 0] if part.grid else values, dataset.dtype, str(part.path))


def _describe_converted(name: str, dataset: h5py.Dataset, part: ViewField) -> Field:
    values, channels = read_real(dataset, part)
    members, written = dataset.dtype.names or (), np.atleast_1d(dataset.attrs.get("units", ()))
    unit_of = dict(zip(members, written.astype(str).tolist(), strict=False))
    units = tuple(unit_of.get(c, "") for c in channels) if len(written) == len(members) else ()
    has_rows = values.ndim > bool(channels)
    shape = (None, *values.shape[1:]) if has_rows else values.shape
    level: Any = "row" if has_rows else "record"
    return Field(name, values.dtype.name, shape, level, channels, units if any(units) else ())


def _read_grid(dataset: h5py.Dataset, grid: Grid) -> np.ndarray:
    """Read a window of an image as (rows, columns, 1), inflating only the chunks it touches."""
    attributes = dataset.parent.attrs
    if len(dataset.shape) == 1 and "x_shape" in attributes and "y_shape" in attributes:
        height, width = int(attributes["y_shape"]), int(attributes["x_shape"])
    else:
        height, width = (*dataset.shape, 0, 0)[:2]
    if height * width != dataset.size or (len(dataset.shape) == 2 and width <= 3):
        raise DamagedRecordError(
            f"'{dataset.name}' of shape {dataset.shape} is not an image, nor y_shape by x_shape."
        )
    (top, bottom), (left, right) = grid.window or ((0, height), (0, width))
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise ViewIndexError(f"the window {grid.window} lies outside {height} x {width}.")
    stride = max(1, (right - left) // grid.width) if grid.width else grid.stride
    if len(dataset.shape) == 2:
        return dataset[top:bottom:stride, left:right][:, ::stride, None]
    rows = len(range(top, bottom, stride))
    blocks = h5py.MultiBlockSlice(top * width + left, width * stride, rows, right - left)
    return dataset[blocks].reshape(rows, -1)[:, ::stride, None]


def is_text(dtype: np.dtype) -> bool:
    return h5py.check_string_dtype(dtype) is not None


def is_plain(dtype: np.dtype) -> bool:
    """Return whether values of this type need no conversion."""
    return (dtype.kind in "fiub" and dtype.itemsize <= 8) or is_text(dtype)


def as_real(values: np.ndarray, dtype: np.dtype, path: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert `values` of a dataset of `dtype`, and name the channels that this adds.

    A compound's numeric members become channels, as do the two parts of a complex number.
    Variable-length rows are stacked, and a single one is a series.
    """
    if values.dtype == object:
        rows = list(values.ravel())
        if len({len(row) for row in rows}) != 1:
            raise DamagedRecordError(
                f"the rows of '{path}' differ in length. Choose one with the view's `index`."
            )
        values = rows[0] if len(rows) == 1 else np.stack(rows).reshape(*values.shape, -1)
    parts = dict(_parts(values, ""))
    if not parts:
        raise DamagedRecordError(f"'{path}' holds {dtype}, which has no numbers.")
    common = np.result_type(*parts.values())
    common = np.dtype(float) if common.itemsize > 8 else common.newbyteorder("=")
    if "" in parts:
        return parts[""].astype(common), ()
    return np.stack(list(parts.values()), axis=-1).astype(common), tuple(parts)


def _parts(values: np.ndarray, name: str) -> Iterator[tuple[str, np.ndarray]]:
    prefix = f"{name}." if name else ""
    for member in values.dtype.names or ():
        for inner in np.ndindex(values.dtype[member].shape):
            label = f"{prefix}{member}{list(inner) if inner else ''}"
            yield from _parts(values[member][(..., *inner)], label)
    if values.dtype.kind == "c":
        yield from ((f"{prefix}real", values.real), (f"{prefix}imaginary", values.imag))
    elif values.dtype.kind in "fiub":
        yield name, values
