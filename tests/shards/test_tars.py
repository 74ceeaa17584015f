"""Tars as other tools write them, and damaged ones."""

import gzip
import tarfile
from pathlib import Path

import pytest

from shards.readings import Reading, numbers, readings, write_tar
from trainrig import DamagedRecordError
from trainrig.datasets.shards import Dataset

PATH = Path("x.tar")


def members(count, name="{}.msgpack"):
    return {name.format(n): sample.packed for n, sample in enumerate(readings(count))}


def read(path=PATH):
    return numbers(Dataset[Reading](path))


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("key", ["{}", "größe-{}", "v1.2/" + "deep/" * 25 + "{}"])
def test_ustar_gnu_and_pax_names_give_the_key(dialect, key):
    write_tar(PATH, members(3, f"./{key}.msgpack"), dialect)
    assert read() == [0, 1, 2]
    assert Dataset[Reading](PATH).get(key.format(1)).temperature == 1


def test_a_size_in_a_pax_header_overrules_the_member_s_own():
    content = readings(1)[0].packed
    member = tarfile.TarInfo("0.msgpack")
    member.pax_headers = {"size": str(len(content))}
    PATH.write_bytes(member.tobuf(tarfile.PAX_FORMAT) + content.ljust(512 + 1024, b"\0"))
    assert read() == [0]


def test_folders_and_the_leavings_of_macos_are_no_samples():
    junk = dict.fromkeys(["._0.msgpack", ".DS_Store", "__MACOSX/a/1.msgpack"], b"junk")
    write_tar(PATH, junk | members(2) | {"1.jpg": b"a further part of sample 1"})
    with tarfile.open(PATH, "a") as tar:
        tar.add(".", "folder", recursive=False)
    assert read() == [0, 1]


def test_a_shard_cut_anywhere_before_the_end_of_its_marker_is_damaged():
    whole = write_tar(PATH, members(3)).read_bytes()
    end = 3 * 2048 + 1024
    for length in [*range(0, end, 512), *range(1, end, 173), end - 1]:
        PATH.write_bytes(whole[:length])
        with pytest.raises(DamagedRecordError, match=rf"x\.tar is damaged: .* at {length:,} bytes"):
            len(Dataset[Reading](PATH))
    PATH.write_bytes(whole[:end])
    assert read() == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tar: tar[:3072] + b"9" + tar[3073:], "header at byte 3,072 is broken"),
        (lambda tar: tar[:2048] + bytes(1024) + tar[3072:], "data follows the end marker"),
        (lambda tar: tar + tar, "two joined tars"),
        (lambda tar: b"<html>Not found</html>" * 99, "does not start as a tar does"),
        (gzip.compress, "is compressed"),
        (lambda tar: tar.replace(b"13 mtime=1.5", b"00 size=1.55"), "PAX header at byte 512"),
    ],
)
def test_a_file_that_is_not_one_whole_tar_is_refused(change, cause):
    PATH.write_bytes(change(write_tar(PATH, members(3)).read_bytes()))
    with pytest.raises(DamagedRecordError, match=rf"x\.tar .*{cause}"):
        read()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../9.msgpack", "leads out"),
        ("/9.msgpack", "leads out"),
        ("9.jpg", "belongs to no typed sample"),
        ("9" * 256 + ".msgpack", "255 for its key"),
    ],
    ids=range(4),
)
def test_a_member_that_is_no_sample_is_named(name, cause):
    write_tar(PATH, members(2) | {name: readings(1)[0].packed})
    with pytest.raises(DamagedRecordError, match=cause) as caught:
        read()
    assert name[:100] in str(caught.value)


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_is_not_followed(kind):
    Path("outside").write_bytes(readings(1)[0].packed)
    member = tarfile.TarInfo("0.msgpack")
    member.type, member.linkname = kind, "outside"
    PATH.write_bytes(member.tobuf() + bytes(1024))
    with pytest.raises(DamagedRecordError, match="a link or a special file"):
        read()


@pytest.mark.parametrize(
    ("kind", "size", "cause"),
    [
        (tarfile.REGTYPE, 2**60, "cut short"),
        (tarfile.REGTYPE, 2**31, "2,147,483,648 bytes. The limits are 2,000,000,000"),
        (tarfile.XHDTYPE, 2**30, "header of 1,073,741,824 bytes, and the limit is 1,048,576"),
    ],
)
def test_a_huge_member_is_refused_unread(kind, size, cause):
    member = tarfile.TarInfo("0.msgpack")
    member.type, member.size = kind, size
    with PATH.open("wb") as file:
        file.write(member.tobuf(tarfile.GNU_FORMAT))
        file.truncate(2**32)  # A sparse file, which takes no room.
    with pytest.raises(DamagedRecordError, match=cause):
        read()


def test_a_damaged_sample_is_named_with_its_shard_and_the_others_stay_readable():
    write_tar(PATH, members(3) | {"1.msgpack": b"\x84\xa1"})
    assert numbers(Dataset[Reading](PATH).select([0, 2])) == [0, 2]
    with pytest.raises(DamagedRecordError, match=r"x\.tar, sample 1: its msgpack is broken"):
        read()


def test_head_does_not_open_later_shards_and_an_empty_shard_is_no_damage():
    write_tar(Path("0.tar"), {})
    write_tar(Path("1.tar"), members(3))
    assert read(".") == [0, 1, 2]
    Path("2.tar").write_bytes(b"cut")
    assert numbers(Dataset[Reading](".").head(3)) == [0, 1, 2]
