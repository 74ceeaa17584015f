"""Reading: the walk-through, atdata's own shards, random access, shuffling and patterns."""

import hashlib
import resource
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from shards.readings import Reading, members_of, numbers, readings
from support import read_json, shared_data
from trainrig import ConfigError, DataError
from trainrig.datasets import shards
from trainrig.datasets.shards import Dataset, DictSample, SampleKeyError, packable, write_samples


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """50 readings in shards of 12, 12, 12, 12 and 2."""
    return write_samples(readings(50), tmp_path_factory.mktemp("x") / "x.tar", maxcount=12)


def test_the_walk_through_gives_the_published_values(tmp_path):
    random = np.random.default_rng(42)
    samples = [
        Reading(
            random.standard_normal(512).astype(np.float32),
            f"sensor_{n % 8:02d}",
            20.0 + random.normal(0, 3),
            random.random() < 0.05,
        )
        for n in range(2000)
    ]
    assert len(samples[0].packed) == 2124
    assert type(Reading.from_bytes(samples[0].packed).temperature) is float
    found = shards.write_samples(samples, tmp_path / "readings.tar", maxcount=500, manifest=True)
    assert found.url == f"{tmp_path}/readings-00000{{0,1,2,3}}.tar"
    assert (found.sample_type, len(found.list_shards())) == (Reading, 4)
    batch = next(iter(found.ordered(batch_size=64)))
    assert (batch.waveform.shape, batch.waveform.dtype) == ((64, 512), np.float32)
    assert batch.sensor_id[:3] == ["sensor_00", "sensor_01", "sensor_02"]
    assert [round(value, 1) for value in batch.temperature[:3]] == [20.3, 13.5, 19.2]
    assert batch.anomaly[:3] == [True, False, False]
    assert len(set(next(iter(found.shuffled(batch_size=128, seed=0))).sensor_id)) == 8


def test_the_shards_that_atdata_wrote_read_as_expected_despite_their_manifests():
    folder = shared_data("shards") / "readings"
    expected = read_json(folder / "expected.json")
    found = Dataset[Reading](f"{folder}/{expected['url_basename']}")
    assert len(found) == expected["num_samples"]
    assert [len(b.samples) for b in found.ordered(16)] == expected["batch_sizes_ordered_16"]
    places = found.query(lambda table: table["__size__"] == 2124)
    for sample, place, known in zip(found, places, expected["samples"], strict=True):
        assert hashlib.sha256(sample.waveform).hexdigest() == known["waveform_sha256"]
        assert sample.waveform.dtype.str == expected["waveform"]["dtype"]
        for name in ("sensor_id", "temperature", "anomaly"):
            assert getattr(sample, name) == getattr(found.get(place.key), name) == known[name]
        assert (f"{place.shard}.tar", f"{place.key}.msgpack", place.offset) == (
            known["shard"],
            known["member"],
            known["data_offset"],
        )
        assert sample.packed == members_of(folder / known["shard"])[known["member"]]
    assert len(found.query(lambda table: table["anomaly"])) == expected["num_anomalies"]


def test_batches_run_across_shards_and_keep_the_short_last_one(dataset):
    batches = dataset.ordered(batch_size=16)
    assert [numbers(b.samples) for b in batches] == [
        list(range(start, min(start + 16, 50))) for start in (0, 16, 32, 48)
    ]
    assert len(batches) == len(list(batches)) == 4


def test_select_and_get_find_a_sample_by_position_and_by_key(dataset):
    assert numbers(dataset.select([49, 3, 3, np.int64(12)])) == [49, 3, 3, 12]
    assert dataset.select([]) == []
    key = list(members_of(dataset.list_shards()[2]))[1].removesuffix(".msgpack")
    assert dataset.get(key).temperature == 25
    for wrong in (key + "0", key[:-1], "", "zzz"):
        with pytest.raises(KeyError, match=f"has the key '{wrong}'") as caught:
            dataset.get(wrong)
        assert caught.type is SampleKeyError
    for position in (50, -1):
        with pytest.raises(IndexError, match=f"no {position} among 50 samples"):
            dataset.select([position])


def test_once_indexed_random_access_opens_only_the_shard_that_it_needs():
    found = write_samples(readings(30), "x.tar", maxcount=10)
    key = found.query(lambda table: table["temperature"] == 15)[0].key
    Path("x-000000.tar").unlink()
    Path("x-000002.tar").unlink()
    assert (len(found), numbers([found.get(key), *found.select([11])])) == (30, [15, 11])
    assert numbers(found.map(lambda sample: sample).select([12])) == [12]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it counts bytes as Linux does")
def test_the_index_of_large_shards_is_found_in_the_cache_until_a_shard_changes(cache):
    url = write_samples(readings(1100, length=4096), "x.tar", maxcount=600).url
    costs = []
    for _ in range(2):
        before = bytes_read()
        assert len(Dataset[Reading](url)) == 1100
        costs.append(bytes_read() - before)
    assert costs[0] > 1100 * 512 > 5 * costs[1]  # The cached index is read for its checksum.
    write_samples(readings(501, length=4096, start=7), "x-000001.tar")
    assert numbers(Dataset[Reading](url).select([599, 600, 1100])) == [599, 7, 507]


def test_a_shard_that_changes_under_an_open_data_set_is_not_misread():
    found = write_samples(readings(5), "x.tar")
    assert len(found) == 5
    write_samples(readings(30), "x.tar")
    with pytest.raises(DataError, match=r"x\.tar has changed"):
        found.select([0])


def test_seed_and_epoch_decide_a_shuffle_that_mixes_all_shards(dataset):
    order = numbers(dataset.shuffled(buffer_shards=1, buffer_samples=1, seed=3, epoch=2))
    assert order == np.random.RandomState([3, 2]).permutation(50).tolist()
    stream = dataset.shuffled(seed=3)
    assert numbers(stream) == numbers(stream) != order
    stream.set_epoch(2)
    assert numbers(stream) == order


def test_without_a_seed_each_call_and_each_pass_has_a_new_order(dataset):
    stream = dataset.shuffled()
    orders = [numbers(passing) for passing in (stream, stream, dataset.shuffled())]
    assert len({tuple(order) for order in orders}) == 3
    assert all(sorted(order) == list(range(50)) for order in orders)


def test_shuffle_block_keeps_neighbours_together(dataset):
    order = np.array(numbers(dataset.shuffled(seed=0, shuffle_block=10))).reshape(5, 10)
    assert (order // 10 == order[:, :1] // 10).all()
    assert sorted(order.flat) == list(range(50)) != order.ravel().tolist()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("workers", "persistent"), [(2, True), (6, False)])
def test_under_workers_an_unseeded_epoch_neither_repeats_nor_omits(dataset, workers, persistent):
    stream = dataset.shuffled(batch_size=4)
    loader = DataLoader(stream, None, num_workers=workers, persistent_workers=persistent)
    first, second = ([n for batch in loader for n in numbers(batch.samples)] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(50))


def test_workers_do_not_change_a_seeded_order(dataset):
    stream = dataset.shuffled(batch_size=4, seed=1)
    loader = DataLoader(stream, batch_size=None, num_workers=2)
    assert [batch.temperature for batch in loader] == [batch.temperature for batch in stream]


def test_set_epoch_reaches_persistent_workers(dataset):
    stream = dataset.shuffled(seed=1)
    loader = DataLoader(stream, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in range(2):
        stream.set_epoch(epoch)
        assert numbers(loader) == numbers(dataset.shuffled(seed=1, epoch=epoch))


def test_filter_and_map_apply_to_batches_and_to_random_access(dataset):
    def warmed(sample):
        return Reading(sample.waveform, sample.sensor_id, sample.temperature + 100, sample.anomaly)

    view = dataset.filter(lambda s: s.anomaly).map(warmed).filter(lambda s: s.temperature > 110)
    expected = list(range(112, 150, 4))
    assert [b.temperature for b in view.ordered(batch_size=6)] == [expected[:6], expected[6:]]
    assert sorted(n for b in view.shuffled(batch_size=3) for n in b.temperature) == expected
    assert (len(view), numbers(view.select([1])), numbers(view.head(2))) == (10, [116], [112, 116])
    assert len(view.filter(lambda sample: False)) == 0 < len(dataset) == 50
    with pytest.raises(SampleKeyError):
        view.get(dataset.query(lambda table: table["temperature"] == 13)[0].key)


@packable
class Brief:
    waveform: NDArray
    anomaly: bool
    note: str = "none"


def test_as_type_takes_the_fields_that_the_other_type_declares(dataset):
    untyped = Dataset[DictSample](dataset.url)
    for source in (dataset, untyped, Dataset(url=dataset.url)):
        view = source.as_type(Brief)
        batch = next(iter(view.ordered(2)))
        assert (view.sample_type, batch.sample_type, batch.note) == (Brief, Brief, ["none"] * 2)
        assert np.array_equal(batch.waveform[1], readings(2)[1].waveform)
    assert type(untyped.head(1)[0].waveform) is bytes
    with pytest.raises(TypeError, match=r"x-000000\.tar, sample .* do not fit Brief.*sensor_id"):
        Dataset[Brief](dataset.url).head()


def test_a_data_set_describes_itself_and_becomes_a_table(dataset):
    names = ["waveform", "sensor_id", "temperature", "anomaly"]
    assert dataset.column_names == Dataset(dataset.url).column_names == names
    assert dataset.schema == dict(zip(names, [NDArray, str, float, bool], strict=True))
    assert dataset.batch_type == shards.SampleBatch[Reading]
    assert (dataset.describe()["sample_type"], dataset.describe()["num_shards"]) == ("Reading", 5)
    assert dataset.to_dict(limit=3)["sensor_id"] == ["s0", "s1", "s2"]
    table = dataset.to_pandas()
    assert (table.shape, table["anomaly"].sum(), table["waveform"][0].shape) == ((50, 4), 13, (16,))


@pytest.mark.parametrize("settings", [{"batch_size": 0}, {"batch_size": 2.5}, {"seed": -1}])
def test_a_wrong_setting_is_named(dataset, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        dataset.shuffled(**settings)


@pytest.mark.parametrize(
    ("pattern", "first_of_each"),
    [
        ("", range(12)),
        ("*", range(12)),
        ("x-1?.tar", [10, 11]),
        ("x-{9..11}.tar", [9, 10, 11]),
        ("x-{2..0}.tar", [2, 1, 0]),
        ("x-{1,}{0, 1}.tar", [10, 11, 0, 1]),
        ("x-7.tar", [7]),
    ],
)
def test_a_folder_glob_or_brace_pattern_names_shards_whatever_the_folder_is_called(
    pattern, first_of_each
):
    folder = Path("größe [1] {a,b} 5%")
    write_samples(readings(12), folder / "x-%d.tar", maxcount=1)
    for stray in ("._x-0.tar", ".DS_Store", "x-0.manifest.json"):
        (folder / stray).write_text("not a shard")
    assert numbers(Dataset[Reading](folder / pattern)) == list(first_of_each)


def test_a_padded_range_and_a_url_longer_than_a_file_name_are_read():
    url = write_samples(readings(120), "x.tar", maxcount=1).url
    assert len(Path(url).name) > 255
    assert numbers(Dataset[Reading](url)) == list(range(120))
    assert numbers(Dataset[Reading]("x-{000008..000010}.tar")) == [8, 9, 10]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("nowhere", "no shard at .*nowhere"),
        ("*.tar", "no shard at"),
        (".", r"Its folders have some \(train\)"),
        ("train/x-00000{0,1}.tar", r"x-000001\.tar: No such file"),
        ("x-{0..999999999999}.tar", "1,000,000,000,000 shards, and the limit is 100,000"),
        ("{0..999}{0..999}.tar", "1,000,000 shards"),
        ("s3://bucket/x.tar", "local files only"),
    ],
)
def test_a_source_that_names_no_shards_or_too_many_is_refused(pattern, cause):
    write_samples(readings(1), "train/x.tar", maxcount=5)
    with pytest.raises(DataError, match=cause):
        len(Dataset[Reading](pattern))


def test_more_shards_than_open_files_are_shuffled():
    write_samples(readings(1), "x/0.tar")
    for number in range(1, 400):
        shutil.copy("x/0.tar", f"x/{number}.tar")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(list(Dataset[Reading]("x").shuffled())) == 400
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_writing_and_shuffling_hold_a_small_part_of_the_data():
    samples = (Reading(np.full(2**15, n, "f4"), "", 0.0, False) for n in range(500))
    tracemalloc.start()
    try:
        found = write_samples(samples, "x.tar")
        total = sum(batch.waveform.nbytes for batch in found.shuffled(batch_size=4))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < total / 6
    assert total == 500 * 2**17


def test_the_library_does_not_import_torch(dataset):
    script = (
        "import sys; from trainrig.datasets import shards;"
        "print(len(list(shards.Dataset(sys.argv[1]).shuffled())), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, dataset.url], text=True)
    assert printed == "50 False\n"


def test_ranks_divide_a_stream_and_take_the_same_steps(dataset):
    streams = [dataset.shuffled(batch_size=4, seed=1, rank=r, world_size=3) for r in range(3)]
    assert [len(list(stream)) for stream in streams] == [len(streams[0])] * 3 == [5] * 3
    shares = [numbers(dataset.ordered(rank=rank, world_size=2)) for rank in range(2)]
    assert shares == [list(range(0, 50, 2)), list(range(1, 50, 2))]
    with pytest.raises(ConfigError, match="seed"):
        dataset.shuffled(rank=0, world_size=2)
