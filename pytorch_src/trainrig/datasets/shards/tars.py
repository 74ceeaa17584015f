"""Tar headers: where the samples of a shard lie, and the header to write before a new one.

`tarfile` spends ten times as long on a member as it takes to decode the sample, and it takes a
tar that was cut between two members for a shorter one. So headers are handled here.
"""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainrig.errors import DamagedRecordError

BLOCK = 512
END_MARKER = bytes(2 * BLOCK)
RECORD = 20 * BLOCK
SUFFIX = "msgpack"
MOST_SAMPLE_BYTES = 2 * 10**9
MOST_EXTENSION_BYTES = 2**20
MOST_KEY_BYTES = 255

_FILE_KINDS, _FOLDER, _PAX, _LONG_NAME, _EXTENSIONS = (
    b"0\x007",
    ord("5"),
    ord("x"),
    ord("L"),
    b"xgLK",
)
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_ADLER_MODULUS = 65521
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")


class Member(NamedTuple):
    name: bytes
    offset: int
    """Of its content in the file."""
    size: int


def list_samples(path: Path) -> tuple[list[bytes], list[int], list[int]]:
    """Return the keys, offsets and sizes of a shard's samples. Raises `DamagedRecordError`."""
    keys, offsets, sizes, others = [], [], [], {}
    suffix = SUFFIX.encode()
    try:
        with path.open("rb") as file:
            for name, offset, size in _members(file):
                if (split := _split_name(name)) is None:
                    continue
                key, extension = split
                if extension != suffix:
                    others[key] = name
                    continue
                if size > MOST_SAMPLE_BYTES or len(key) > MOST_KEY_BYTES:
                    raise DamagedRecordError(
                        f"holds {_shown(name)} of {size:,} bytes. The limits are "
                        f"{MOST_SAMPLE_BYTES:,} bytes for a sample and {MOST_KEY_BYTES} for its key"
                    )
                keys.append(key)
                offsets.append(offset)
                sizes.append(size)
        # WebDataset lets a sample have more members, but each typed one has its msgpack.
        if strays := others.keys() - keys:
            stray = _shown(others[min(strays)])
            raise DamagedRecordError(
                f"holds {stray}, which belongs to no typed sample (<key>.{SUFFIX})"
            )
    except OSError as cause:
        raise DamagedRecordError(f"Cannot read the shard {path}: {cause.strerror}.") from cause
    except DamagedRecordError as damage:
        raise DamagedRecordError(f"The shard {path} {damage}.") from None
    return keys, offsets, sizes


def header_for(key: str, size: int, mtime: int) -> bytes:
    """Return a sample's ustar header. With whole seconds it needs no PAX header of 1,024 bytes."""
    name = f"{key}.{SUFFIX}".encode().ljust(100, b"\0")
    start = b"%b0000444\x000000000\x000000000\0%011o\0%011o\0" % (name, size, mtime)
    checksum = zlib.adler32(start + b" " * 8 + _AFTER_CHECKSUM, 0) & 0xFFFF
    return b"%b%06o\0 %b" % (start, checksum, _AFTER_CHECKSUM)


def _split_name(name: bytes) -> tuple[bytes, bytes] | None:
    """Split a member's name into key and extension. Returns None for the likes of `.DS_Store`."""
    folder, slash, base = name.removeprefix(b"./").rpartition(b"/")
    if slash and (not folder.split(b"/")[0] or b".." in folder.split(b"/")):
        raise DamagedRecordError(f"holds {_shown(name)}, a path that leads out of it")
    if base.startswith(b".") or (slash and b"__MACOSX" in folder.split(b"/")):
        return None
    stem, _, extension = base.partition(b".")
    return folder + slash + stem, extension


def _members(file: BinaryIO) -> Iterator[Member]:
    """Yield the plain files of a ustar, PAX or GNU tar."""
    length, at = os.fstat(file.fileno()).st_size, 0
    extended: dict[bytes, bytes] = {}
    while True:
        file.seek(at)
        header = file.read(BLOCK)
        size = _checked_size(header)
        if size is None:
            _require_end(file, header, at, length)
            return
        kind, start = header[156], at + BLOCK
        if kind not in _EXTENSIONS and b"size" in extended:
            size = int(extended[b"size"])
        at = start + -(-size // BLOCK) * BLOCK
        if at > length:
            raise DamagedRecordError(
                f"is damaged: it is cut short at {length:,} bytes, inside a member that runs to "
                f"{at:,}"
            )
        if kind in _EXTENSIONS:
            if size > MOST_EXTENSION_BYTES:
                raise DamagedRecordError(
                    f"is damaged: it has a header of {size:,} bytes, and the limit is "
                    f"{MOST_EXTENSION_BYTES:,}"
                )
            content = file.read(size)
            if kind == _LONG_NAME:
                extended[b"path"] = content.rstrip(b"\0")
            elif kind == _PAX and (b" path=" in content or b"size=" in content):
                extended |= _pax_records(content, start)
            continue
        name = extended.get(b"path") or _name(header)
        if kind in _FILE_KINDS and not (extended and b"GNU.sparse.realsize" in extended):
            yield Member(name, start, size)
        elif kind != _FOLDER:
            raise DamagedRecordError(f"holds {_shown(name)}, which is a link or a special file")
        extended = {}


def _checked_size(header: bytes) -> int | None:
    """Return the size that a header gives, or None if its checksum shows that it is no header."""
    try:
        written = header[148:156]
        # The low half of Adler-32 is the sum of the bytes, and far quicker than `sum`.
        total = (zlib.adler32(header, 8 * ord(" ")) & 0xFFFF) - sum(written)
        if len(header) < BLOCK or (total - int(written.strip(b"\0 "), 8)) % _ADLER_MODULUS:
            return None
        if header[124] == 0x80:
            return int.from_bytes(header[125:136])
        size = int(header[124:136].strip(b"\0 ") or b"0", 8)
    except ValueError:
        return None
    return size if size >= 0 else None


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax_records(content: bytes, at: int) -> dict[bytes, bytes]:
    """Parse PAX records, each of the form `<its length> <keyword>=<value>\\n`."""
    records = {}
    while content:
        digits = content[:20].partition(b" ")[0]
        length = int(digits) if digits.isdigit() else 0
        keyword, equals, value = content[len(digits) + 1 : max(length - 1, 0)].partition(b"=")
        if not equals or (keyword == b"size" and not (value.isdigit() and len(value) < 20)):
            raise DamagedRecordError(f"is damaged: the PAX header at byte {at:,} is broken")
        records[keyword], content = value, content[length:]
    return records


def _require_end(file: BinaryIO, block: bytes, at: int, length: int) -> None:
    """Require the tar's end marker here, with nothing but padding after it."""
    if at == 0 and block.startswith(_COMPRESSED):
        raise DamagedRecordError("is compressed. Random access needs a plain tar: decompress it")
    if any(block) and len(block) == BLOCK:
        cause = f"the header at byte {at:,} is broken" if at else "it does not start as a tar does"
        raise DamagedRecordError(f"is damaged: {cause}")
    if length < at + len(END_MARKER):
        raise DamagedRecordError(
            f"is damaged: it is cut short at {length:,} bytes, and has no end marker"
        )
    while rest := file.read(2**20):
        if rest.count(0) < len(rest):
            raise DamagedRecordError(
                f"is damaged: data follows the end marker at byte {at:,}, as in two joined tars"
            )


def _shown(name: bytes) -> str:
    return repr(name[:200].decode(errors="replace"))
