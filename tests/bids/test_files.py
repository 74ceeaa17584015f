"""Damaged files, and the cache of inflated ones."""

import gzip
import multiprocessing
import os
import resource
import struct
import time

import numpy as np
import pytest

from bids.studies import save, scan_path, whole
from trainrig import DamagedRecordError
from trainrig.datasets.bids import BIDSDataset, BIDSReference

NOISE = np.random.RandomState(0).randint(0, 1000, (20, 20, 25)).astype("i2")  # 20,000 bytes.


def read(root, indices=None, **settings):
    records = BIDSDataset.open(root, **settings).records(BIDSReference("T1w"))
    return records.select(lambda record: record["T1w"]).read(indices)


def inflated(cache):
    return sorted((cache / "unpacked").glob("*.bin"))


def in_processes(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * len(jobs)


def with_shape(content, *shape):
    content = gzip.decompress(content)
    return gzip.compress(content[:42] + struct.pack("<3h", *shape) + content[48:])


@pytest.mark.parametrize("cache_gb", [1, 0])
@pytest.mark.parametrize(
    ("extension", "damage", "cause"),
    [
        (".nii", lambda b: b[:-1], "is cut short"),
        (".nii", lambda b: b[:200], "is cut short"),
        (".nii", lambda b: b"", "is empty"),
        (".nii", lambda b: b"<html>" * 100, "is not a NIfTI file"),
        (".nii", lambda b: b[:70] + b"\x63\x00" + b[72:], "is damaged"),
        (".nii.gz", lambda b: b[:-3], "is cut short"),
        (".nii.gz", lambda b: b[: len(b) // 2], "is cut short"),
        (".nii.gz", lambda b: b[:-6] + bytes([b[-6] ^ 1]) + b[-5:], r"is damaged \(CRC"),
        (".nii.gz", lambda b: with_shape(b, 2000, 2000, 2000), "is cut short.* 16,000,000,000"),
        (".nii.gz", lambda b: with_shape(b, 30000, 30000, 30000), "is too large.*limit is 32,0"),
        (".nii.gz", lambda b: b + gzip.compress(bytes(2**22)), "unpacks to far more"),
    ],
)
def test_damage_is_named_with_its_file(tmp_path, cache, extension, damage, cause, cache_gb):
    path = save(scan_path(tmp_path, 1, extension), NOISE)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedRecordError, match=f"{path.name} {cause}"):
        read(tmp_path, cache_gb=cache_gb)
    assert not [path for path in cache.glob("unpacked/*") if path.suffix != ".lock"]


def test_a_link_without_content_is_listed_and_says_so_when_read(study):
    scan_path(study, 2).unlink()
    scan_path(study, 2).symlink_to("../../.git/annex/objects/absent.nii.gz")
    assert len(read(study, [0, 5])) == 2
    with pytest.raises(DamagedRecordError, match="content is not fetched"):
        read(study, [1])


def test_only_what_is_read_is_inflated_and_only_once(study, cache):
    files = sorted(study.rglob("*"))

    def job():
        np.testing.assert_array_equal(read(study, [2])[0], whole(scan_path(study, 3)))

    in_processes(job, job)
    (path,) = inflated(cache)
    before = path.stat().st_ino
    job()
    assert [path.stat().st_ino for path in inflated(cache)] == [before]
    assert sorted(study.rglob("*")) == files


def test_a_changed_file_and_a_cut_cache_are_inflated_again(tmp_path, cache):
    save(scan_path(tmp_path, 1), NOISE)
    in_processes(lambda: read(tmp_path))
    os.truncate(inflated(cache)[0], 100)
    np.testing.assert_array_equal(read(tmp_path)[0], NOISE)
    save(scan_path(tmp_path, 1), NOISE[::-1] // 2)
    np.testing.assert_array_equal(read(tmp_path)[0], NOISE[::-1] // 2)


def test_a_flipped_bit_in_an_inflated_file_is_a_warning(tmp_path, cache, caplog):
    save(scan_path(tmp_path, 1), NOISE)
    in_processes(lambda: read(tmp_path))
    content = bytearray(inflated(cache)[0].read_bytes())
    content[1000] ^= 1
    inflated(cache)[0].write_bytes(content)
    np.testing.assert_array_equal(read(tmp_path)[0], NOISE)
    assert "is damaged" in caplog.text


def test_over_budget_it_goes_on_and_makes_room_only_from_earlier_runs(tmp_path, cache, caplog):
    for study, number in np.ndindex(2, 4):
        save(scan_path(tmp_path / str(study), number), NOISE + number)
    in_processes(lambda: read(tmp_path / "0", cache_gb=50e-6))
    first = inflated(cache)
    assert len(first) == 2
    os.utime(first[0], (time.time() - 86400,) * 2)
    expected = [NOISE + number for number in range(4)]
    np.testing.assert_array_equal(read(tmp_path / "1", cache_gb=50e-6), expected)
    assert caplog.text.count("inflated at every read") == 1
    assert len(inflated(cache)) == 2
    assert set(inflated(cache)) & set(first) == {first[1]}


def test_a_cache_that_cannot_be_written_is_done_without(study, cache):
    cache.write_text("A file is in the way.")
    np.testing.assert_array_equal(read(study, [0])[0], whole(scan_path(study, 1)))


def test_more_images_than_a_process_may_open_can_all_stay_mapped(tmp_path):
    for number in range(300):
        save(scan_path(tmp_path, number, ".nii"), np.full((2, 2, 2), number, "i2"))

    def job():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        assert sorted(values.max() for values in read(tmp_path)) == list(range(300))

    in_processes(job)
