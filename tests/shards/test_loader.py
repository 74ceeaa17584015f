"""`ShardDataLoader`: fields without a class, splits, damage and the cache."""

import pickle
import shutil
from pathlib import Path

import msgpack
import numpy as np
import pytest

import trainrig
from shards.readings import members_of, readings, write_tar
from support import read_json, shared_data
from trainrig import ConfigError, DamagedRecordError, DataError
from trainrig.datasets.shards import DictSample, write_samples
from trainrig.runs.inventory import account


def loader(data_dir="x", **args):
    args = {"data_dir": str(data_dir), "validation_split": 0, "shuffle": False} | args
    return trainrig.build_loader(
        {"module": "datasets.shards", "type": "ShardDataLoader", "args": args}
    )


def values(batches, name="temperature"):
    return [value for batch in batches for value in batch[name].tolist()]


@pytest.fixture
def forty():
    return write_samples(readings(40), "x/x.tar", maxcount=15)


def test_atdata_s_shards_are_read_without_a_class_and_keys_are_the_ids():
    folder = shared_data("shards") / "readings"
    expected = read_json(folder / "expected.json")["samples"]
    (batch,) = loader(folder, batch_size=64)
    assert [f"{id}.msgpack" for id in batch.ids] == [known["member"] for known in expected]
    assert batch["waveform"][:, :3].tolist() == [known["waveform_first3"] for known in expected]
    for name in ("sensor_id", "temperature", "anomaly"):
        assert batch[name].tolist() == [known[name] for known in expected]


@pytest.mark.parametrize(
    ("data_dir", "count"),
    [("x", 40), ("x/*[12].tar", 25), ("x/x-{000000..000001}.tar", 30), ("x/x-000002.tar", 10)],
)
def test_data_dir_is_a_folder_a_glob_a_brace_pattern_or_a_shard(forty, data_dir, count):
    assert len(set(values(loader(data_dir)))) == count


def test_absent_shards_are_counted_and_none_at_all_is_an_error(forty, caplog):
    assert len(values(loader("x/x-{000001..000004}.tar"))) == 25
    assert "absent from disk: 2 of 4 shards (x-000003.tar, x-000004.tar)" in caplog.text
    absent = account(loader("x/x-{000002..000003}.tar"))["absent_files"]
    assert absent == [str(Path("x/x-000003.tar").resolve())]
    with pytest.raises(ConfigError, match=r"data_dir: There is no shard at .*x/y-\{1,2\}"):
        loader("x/y-{1,2}.tar")


def test_where_and_split_by_work_on_scalar_fields(forty):
    where = {"anomaly": False, "sensor_id": ["s0", "s1"], "temperature": {"max": 15}}
    assert values(loader(where=where)) == [1, 5, 6, 10, 11, 15]
    grouped = loader(split_by="sensor_id", validation_split=0.4)
    sides = [set(values(side, "sensor_id")) for side in (grouped, grouped.split_validation())]
    assert (len(sides[0]), len(sides[1]), sides[0] & sides[1]) == (3, 2, set())


@pytest.mark.parametrize(
    ("split", "trained"), [(["train", "Val ", "test"], [0]), ([1, 2, 3], [0, 1, 2])]
)
def test_a_text_field_called_split_is_the_data_s_own_split(split, trained):
    write_samples([{"n": n, "split": mark} for n, mark in enumerate(split)], "x/x.tar")
    assert values(loader(validation_split=None), "n") == trained


def test_the_shuffle_is_the_same_for_any_sharding_workers_or_cache(forty):
    write_samples(readings(40), "one/x.tar")
    expected = np.random.RandomState([5, 1]).permutation(40)
    waveforms = [readings(40)[n].waveform.tolist() for n in expected]
    for args in ({}, {"cache_gb": 0}, {"data_dir": "one", "num_workers": 2, "cache": False}):
        shuffled = loader(shuffle=True, seed=5, batch_size=7, **args)
        shuffled.set_epoch(1)
        assert values(shuffled, "waveform") == waveforms
    assert values(pickle.loads(pickle.dumps(shuffled))) == expected.tolist()


def test_beyond_the_budget_nothing_is_cached_and_shuffle_block_keeps_reads_in_one_shard(cache):
    write_samples(readings(40, length=1000), "x/x.tar", maxcount=10)
    batches = loader(shuffle=True, shuffle_block=10, batch_size=10, cache_gb=1e-5)
    held = [sorted(batch["temperature"].tolist()) for batch in batches]
    assert sorted(held) == np.arange(40).reshape(4, 10).tolist() != held
    assert sum(path.stat().st_size for path in cache.rglob("*.bin")) == 0


@pytest.mark.parametrize("length", [16, 110_000], ids=["small", "with a cached survey"])
def test_a_rewritten_shard_is_read_anew_and_nothing_is_written_beside_it(cache, length):
    for start in (0, 100):
        written = readings(40, length, start)
        write_samples(written, "x/x.tar")
        for _ in range(2):
            (batch,) = loader(batch_size=40)
            assert batch["temperature"].tolist() == list(range(start, start + 40))
            assert np.array_equal(batch["waveform"][39], written[39].waveform)
    assert list(Path("x").iterdir()) == [Path("x/x.tar")]


def test_any_numeric_field_gives_its_true_values():
    rows = [
        {
            "swapped": np.array([n, 0.5], ">f4"),
            "counts": np.array([n, 65535], "u2"),
            "widening": np.array([n / 2] if n else [0]),
            "listed": [[n, 1], [2, 3]],
            "label": np.array(n),
            "optional": n or None,
            "caption": "long " * 99 * n,
            "raw": b"\xff\xd8",
        }
        for n in range(2)
    ]
    write_samples(rows, "x/x.tar", maxcount=1)
    (batch,) = loader(where={"label": [0, 1]})
    for name in ("swapped", "counts", "widening", "listed", "label", "caption"):
        assert batch[name].tolist() == [np.asarray(row[name]).tolist() for row in rows]
    assert np.array_equal(batch["optional"], [np.nan, 1], equal_nan=True)
    assert "raw" not in batch


def test_a_field_that_only_some_shards_have_is_empty_in_the_others():
    for number, row in enumerate([{"n": 0}, {"n": 1, "late": 5}, {"n": 2}]):
        write_samples([row], f"x/{number}.tar")
    assert values(loader(where={"late": 5}), "n") == [1]


def test_series_of_unequal_length_are_resampled_padded_or_refused():
    write_samples([{"a": np.array([1.0, 3.0])}, {"a": np.array([1.0, 1.0, 1.0])}], "x/x.tar")
    assert values(loader(), "a") == [[1, 2, 3], [1, 1, 1]]
    assert values(loader(variable_length="pad"), "a") == [[1, 3, 0], [1, 1, 1]]
    for args in ({"variable_length": "error"}, {"vectors": ["a"]}):
        with pytest.raises(DataError, match=r"shape \(2,\) in record .* \(3,\) in record"):
            list(loader(**args))


@pytest.mark.parametrize(
    ("axis", "expected"), [(0, [[1, 3], [2, 4]]), (None, [[[1], [2]], [[3], [4]]])]
)
def test_channel_axis_moves_or_adds_the_channels(axis, expected):
    write_samples([{"a": np.array([[1, 2], [3, 4]])}], "x/x.tar")
    step = {
        "module": "datasets.shards",
        "type": "ChannelAxis",
        "args": {"field": "a", "axis": axis},
    }
    assert values(loader(transforms=[step]), "a") == [expected]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"inputs": "wavefrom"}, "Did you mean 'waveform'"),
        ({"inputs": "raw"}, "'raw' holds bytes"),
        ({"inputs": "phase"}, "'phase' holds arrays that are not of real numbers"),
        ({"inputs": "never"}, "'never' holds only None"),
        ({"target": "label"}, r"'label' holds numbers \(as in sample .*\) and text \(as in"),
        ({"where": {"label": 1}}, "where: 'label' holds numbers"),
        ({"split_by": "waveform"}, "split_by: 'waveform' holds arrays"),
        ({"vectors": ["wave"]}, "vectors: there is no array 'wave'"),
    ],
)
def test_a_field_that_cannot_serve_is_explained(args, cause):
    row = {"waveform": np.ones(2), "raw": b"\xff\xd8", "phase": np.ones(2, complex), "never": None}
    write_samples([row | {"label": 1}, row | {"label": "1"}], "x/x.tar")
    with pytest.raises(trainrig.TrainrigError, match=cause):
        list(loader(**args))


def with_waveform(waveform):
    return lambda packed: DictSample(msgpack.unpackb(packed), waveform=waveform).packed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda packed: packed[:-9], "msgpack is broken"),
        (lambda packed: msgpack.packb({1: 2}), "not all named by text"),
        (lambda packed: packed.replace(b"<f4\x01\x10", b"<f4\x01\x11"), "declares 68 bytes"),
        (lambda packed: packed.replace(b"\x03<f4", b"\x03|O8"), "Nothing is ever unpickled"),
        (with_waveform(None), "'waveform' is None or absent"),
        (with_waveform("text"), "not an array of real numbers"),
        (with_waveform(np.full(16, np.nan)), "'waveform' is empty, NaN or infinite"),
        (with_waveform(np.zeros((16, 2))), r"has shape \(16, 2\)"),
    ],
)
def test_a_damaged_sample_is_named_or_skipped_and_counted(forty, change, cause):
    members = members_of("x/x-000001.tar")
    name = list(members)[2]
    write_tar(Path("x/x-000001.tar"), members | {name: change(members[name])})
    args = {"inputs": ["waveform", "temperature"], "target": "anomaly"}
    with pytest.raises(DamagedRecordError, match=rf"x-000001\.tar, sample {name[:36]}: .*{cause}"):
        list(loader(**args))
    skipping = loader(on_error="skip", **args)
    assert values(skipping) == [n for n in range(40) if n != 17]
    assert (list(skipping.records.damage), skipping.fields["anomaly"].dtype) == ([17], "bool")


def test_an_unreadable_sample_is_damage_even_if_only_scalars_are_used_or_filtered(forty):
    write_tar(Path("x/y.tar"), {"bad.msgpack": b"\xc1"})
    args = {"inputs": "temperature", "where": {"temperature": {"min": 38}}}
    with pytest.raises(DamagedRecordError, match=r"y\.tar, sample bad"):
        list(loader(**args))
    assert values(loader(on_error="skip", **args)) == [38, 39]


def test_a_shard_cut_between_members_is_damaged_and_can_be_skipped(forty):
    shard = Path("x/x-000001.tar")
    shard.write_bytes(shard.read_bytes()[: 5 * 1024])
    with pytest.raises(DamagedRecordError, match=r"x-000001\.tar is damaged.*on_error=skip"):
        loader()
    assert values(loader(on_error="skip")) == [*range(15), *range(30, 40)]
    with pytest.raises(DataError, match=r"holds no valid sample.* is damaged"):
        loader(shard, on_error="skip")


def test_a_copied_shard_is_refused_since_it_would_leak_across_the_split(forty):
    shutil.copy("x/x-000001.tar", "x/x-000001 (copy).tar")
    with pytest.raises(DataError, match=r"is in .*\(copy\)\.tar and again in .*x-000001\.tar"):
        loader()


def test_an_added_shard_leaves_the_cached_samples_of_the_others(cache):
    write_samples(readings(40, length=1000), "x/x.tar", maxcount=10)
    (last := max(Path("x").glob("*.tar"))).rename("aside")
    assert len(loader().ids) == 30
    Path("aside").rename(last)
    assert len(loader().ids) == 40
    assert sum(path.stat().st_size for path in cache.rglob("*.bin")) < 41 * 4000
