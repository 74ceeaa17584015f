"""Zips and HDF5 files: whole, partial, damaged and hostile."""

import io
import multiprocessing
import os
import resource
import stat
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from croissant.published import write_zip
from support import series_args, write_rows, write_signal
from trainrig import DamagedRecordError, DataError
from trainrig.data.selection import count_by_split
from trainrig.datasets.croissant import CroissantDataLoader
from trainrig.datasets.croissant.hdf5 import Member, Members, find_members, open_member

STORED, DEFLATED = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
SIGNAL = np.arange(32, dtype="f4").reshape(16, 2) + 0.5
BALLAST = np.random.RandomState(0).bytes(2_000_000)
both_methods = pytest.mark.parametrize("method", [STORED, DEFLATED])


def loader(folder, **args):
    return CroissantDataLoader(**series_args(folder, shuffle=False, **args))


def first_signal(folder, **args):
    return next(iter(loader(folder, **args)))["signal"][0]


def pack(folder, name, ids, method=STORED):
    """Move loose files into a zip."""
    paths = [folder / f"{id}.h5" for id in ids]
    archive = write_zip(folder / name, {path.name: path.read_bytes() for path in paths}, method)
    for path in paths:
        path.unlink()
    return archive


def pack_large(folder, method):
    """Record 0, with 2 MB that no view reads after its signal."""
    write_signal(folder / "0.h5", SIGNAL)
    with h5py.File(folder / "0.h5", "r+") as file:
        file["ballast"] = np.frombuffer(BALLAST, "u1")
    return pack(folder, "large.zip", [0], method)


def flip(path, beside):
    content = bytearray(path.read_bytes())
    content[content.index(beside)] ^= 1
    path.write_bytes(content)


def assert_damaged(folder, cause):
    """Record 0 is an error that names it and the cause or, on request, left out and listed."""
    with pytest.raises(DamagedRecordError, match=rf"0\.h5.*{cause}.*on_error=skip"):
        len(loader(folder))
    skipping = loader(folder, on_error="skip")
    assert skipping.ids[:2] == [1, 2] and list(skipping.records.damage) == [0]


@pytest.mark.parametrize("method", [STORED, DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zipped_record_is_the_same_as_a_loose_one(series, method):
    write_signal(series / "0.h5", SIGNAL)
    pack(series, "h5/a.zip", [0, 1], method)
    np.testing.assert_array_equal(first_signal(series), SIGNAL)


@both_methods
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs the kernel's count of reads")
def test_only_the_bytes_of_the_view_are_read(series, method):
    pack_large(series, method)
    source = loader(series).source
    source.read(0, ["signal"])
    before = int(Path("/proc/self/io").read_text().split()[1])
    np.testing.assert_array_equal(source.read(0, ["signal"])["signal"], SIGNAL)
    assert int(Path("/proc/self/io").read_text().split()[1]) - before < 0.02 * len(BALLAST)


@both_methods
def test_a_member_reads_like_its_bytes_in_any_order(tmp_path, method):
    content = BALLAST[:300_000] + bytes(900_000) + BALLAST[:1000]
    write_zip(tmp_path / "a.zip", {"1.h5": b"before", "0.h5": content, "2.h5": b"after"}, method)
    member = find_members(tmp_path)[0][0]

    @given(st.lists(st.tuples(st.integers(0, 1_300_000), st.integers(0, 700_000)), min_size=1))
    def check(reads):
        with open_member(member) as stream:
            for start, size in reads[:5]:
                stream.seek(start)
                assert stream.read(size) == content[start : start + size]

    check()


@both_methods
def test_a_member_beyond_4_gb_is_read_through_zip64(series, method):
    write_signal(series / "0.h5", SIGNAL)
    with (series / "big.zip").open("wb") as file:
        file.seek(5 * 2**30)  # A hole, which takes no room on disk.
        with (
            zipfile.ZipFile(file, "w", method) as archive,
            archive.open("0.h5", "w", force_zip64=True) as member,
        ):
            member.write((series / "0.h5").read_bytes())
    (series / "0.h5").unlink()
    np.testing.assert_array_equal(first_signal(series), SIGNAL)


def test_the_records_of_absent_zips_are_counted_by_split_until_none_is_left(series):
    archives = [pack(series, f"{n}.zip", range(4 * n, 4 * n + 4)) for n in range(10)]
    for archive in archives[3:6]:
        archive.unlink()
    partial = loader(series)
    absent = count_by_split(partial.source, partial.selection.absent)
    assert absent == {"train": 8, "val": 2, "test": 2, "total": 12}
    assert partial.ids == [*range(12), *range(24, 36)]
    for archive in archives:
        archive.unlink(missing_ok=True)
    with pytest.raises(DataError, match=r"None of the 40 records of .*series is on disk"):
        len(loader(series))


def test_what_macos_adds_to_a_zip_or_a_folder_is_passed_over(series):
    litter = dict.fromkeys(["__MACOSX/1.h5", "__MACOSX/._1.h5", "x/._1.h5", ".DS_Store"], b"junk")
    write_zip(series / "a.zip", litter | {"x/1.h5": (series / "1.h5").read_bytes()})
    (series / "1.h5").rename(series / "._2.h5")
    cluttered = loader(series)
    assert len(cluttered.ids) == 32 and not cluttered.source.unlisted


def test_two_files_with_one_id_are_refused_unless_they_are_copies(series):
    content = (series / "1.h5").read_bytes()
    pack(series, "a.zip", [1])
    write_zip(series / "b.zip", {"1.h5": content})
    assert len(loader(series).ids) == 32
    write_zip(series / "b.zip", {"01.h5": (series / "2.h5").read_bytes()})
    with pytest.raises(DataError, match=r"1\.h5 in .*a\.zip and 01\.h5 in .*b\.zip"):
        loader(series)


def test_a_zip_that_is_cut_short_is_damaged(series):
    archive = pack(series, "a.zip", [0, 1])
    os.truncate(archive, archive.stat().st_size - 100)
    with pytest.raises(DamagedRecordError, match=r"a\.zip is damaged or cut short"):
        len(loader(series))
    skipping = loader(series, on_error="skip")
    assert skipping.ids[0] == 2 and "a.zip" in skipping.source.unreadable[0]


def test_a_loose_file_that_is_cut_short_is_damaged(series):
    os.truncate(series / "0.h5", 3000)
    assert_damaged(series, "damaged or not HDF5")


def test_a_file_without_the_field_is_damaged(series):
    with h5py.File(series / "0.h5", "w") as file:
        file["other"] = SIGNAL
    assert_damaged(series, "no dataset 'signal/data'")


def test_a_flipped_bit_in_a_member_that_is_read_whole_is_damage(series):
    write_signal(series / "0.h5", SIGNAL)
    flip(pack(series, "a.zip", [0]), SIGNAL.tobytes())
    assert_damaged(series, "CRC")


@both_methods
def test_a_flipped_bit_in_a_part_that_is_not_read_is_found_by_the_deep_check(series, method):
    flip(pack_large(series, method), BALLAST[1_000_000:][:16])
    np.testing.assert_array_equal(first_signal(series), SIGNAL)
    with pytest.raises(DamagedRecordError, match="CRC"):
        loader(series).source.check_deeply(0)


def test_a_deflated_member_that_ends_early_is_damaged(series):
    archive = pack_large(series, DEFLATED)
    content = bytearray(archive.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 20, 150)  # Its packed size.
    archive.write_bytes(content)
    assert_damaged(series, "cut short")


def test_a_deflated_member_that_cannot_be_inflated_is_damaged(series):
    archive = pack_large(series, DEFLATED)
    content = bytearray(archive.read_bytes())
    content[content.index(b"0.h5") + 4] = 0b111  # A last block, of the reserved type.
    archive.write_bytes(content)
    assert_damaged(series, "invalid block type")


@pytest.mark.parametrize("name", ["../0.h5", "/tmp/0.h5", "C:\\0.h5", "link"])
def test_a_member_that_leads_out_of_the_folder_is_refused(series, name):
    entry = zipfile.ZipInfo("0.h5" if name == "link" else name)
    entry.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    write_zip(series / "a.zip", {entry: b"../secret.h5"})
    with pytest.raises(DataError, match=r"a\.zip.*(outside the data folder|is a link)"):
        loader(series)


def test_a_member_that_unpacks_past_the_limit_is_refused_unread(series):
    entry = zipfile.ZipInfo("0.h5")
    with zipfile.ZipFile(series / "a.zip", "w") as archive:
        archive.writestr(entry, (series / "0.h5").read_bytes(), DEFLATED)
        entry.file_size = 2**40
    (series / "0.h5").unlink()
    assert_damaged(series, "unpacks to 1,099,511,627,776 bytes; the limit is 4,294,967,296")


@pytest.mark.parametrize("trick", ["link", "soft link", "group", "storage", "virtual"])
def test_values_in_another_file_are_not_read(series, tmp_path, trick):
    outside = str(tmp_path / "outside.h5")
    with h5py.File(series / "0.h5", "w") as file:
        if trick == "group":
            file["signal"] = h5py.ExternalLink(outside, "signal")
        elif trick == "storage":
            file.create_dataset("signal/data", (16, 2), "f4", external=[(outside, 0, 128)])
        elif trick == "virtual":
            layout = h5py.VirtualLayout((16, 2), "f4")
            layout[:] = h5py.VirtualSource(outside, "signal/data", (16, 2))
            file.create_virtual_dataset("signal/data", layout)
        else:
            file["away"] = link = h5py.ExternalLink(outside, "signal/data")
            file["signal/data"] = link if trick == "link" else h5py.SoftLink("/away")
    os.mkfifo(outside)  # Opening it would hang.
    assert_damaged(series, "external")


@pytest.mark.parametrize(
    "sizes",
    [
        {"shape": (10**10, 2), "chunks": (16, 2)},
        {"shape": (16, 2), "chunks": (400_000_000, 2), "maxshape": (None, 2)},
    ],
)
def test_a_tiny_file_that_declares_a_huge_array_is_refused_unread(series, sizes):
    with h5py.File(series / "0.h5", "w") as file:
        file.create_dataset("signal/data", dtype="f4", compression="gzip", **sizes)
    assert_damaged(series, "declares [0-9,]+ bytes; the limit is 2,147,483,648")


def private_kilobytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))


def look_up(members):
    before = private_kilobytes()
    assert all(members[id].name == f"{id}.h5" for id in range(0, 500_000, 10))
    assert private_kilobytes() - before < 5000


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="needs Linux")
@pytest.mark.slow
def test_a_forked_worker_does_not_come_to_copy_the_index_of_500_000_files():
    members = Members([Member("a.zip", f"{id}.h5", STORED, id * 1000) for id in range(500_000)])
    assert forked(look_up, members) == 0


def forked(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join(100)
    process.kill()
    return process.exitcode


def read_with_few_files(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    assert len(loader(folder, validation_split=0, cache=False).ids) == 2000


@pytest.mark.slow
def test_2000_zips_are_read_with_256_open_files_allowed(tmp_path):
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file["signal/data"] = SIGNAL
    for id in range(2000):
        write_zip(tmp_path / f"{id}.zip", {f"{id}.h5": content.getvalue()})
    write_rows(tmp_path / "table.csv", [{"index": id, "height": 1} for id in range(2000)])
    assert forked(read_with_few_files, tmp_path) == 0
