"""A zip member as a seekable file that reads no more of the archive than it must."""

import bz2
import io
import struct
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from zlib_ng import zlib_ng  # Inflating is most of the time, and this is quicker at it than zlib.

from trainrig.datasets.croissant.members import LOOSE, Member
from trainrig.errors import DamagedRecordError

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
    """Read in place."""

    def _fill(self, target: memoryview) -> None:
        self.file.seek(self.start + self.position)
        while target:
            count = self.file.readinto(target)
            if not count:
                raise DamagedRecordError("it is cut short.")
            target = target[count:]


class _Deflated(_MemberFile):
    """Inflated only as far as reads have gone. What is behind is kept, since HDF5 seeks back."""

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
