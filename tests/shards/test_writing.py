"""Writing shards and manifests."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from shards.readings import Reading, members_of, numbers, readings
from trainrig import RunError, TrainrigError
from trainrig.datasets.shards import Dataset, DictSample, packable, write_samples

SIZE = len(readings(1)[0].packed)


def names(folder="."):
    return sorted(str(path) for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("path", "limits", "counts"),
    [
        ("x.tar", {}, {"x.tar": 5}),
        ("x%d.tar", {}, {"x%d.tar": 5}),
        ("x.tar", {"maxcount": 5}, {"x-000000.tar": 5}),
        ("a/b/x.tar", {"maxcount": 3}, {"a/b/x-000000.tar": 3, "a/b/x-000001.tar": 2}),
        ("x%02d.tar", {"maxsize": 3 * SIZE}, {"x00.tar": 3, "x01.tar": 2}),
        ("x%d.tar", {"maxsize": 3 * SIZE + 1}, {"x0.tar": 4, "x1.tar": 1}),
        ("x%d.tar", {"maxsize": 3 * SIZE, "maxcount": 2}, {"x0.tar": 2, "x1.tar": 2, "x2.tar": 1}),
    ],
)
def test_a_shard_closes_at_either_limit_and_is_named_by_the_path(path, limits, counts):
    found = write_samples(iter(readings(5)), path, **limits)
    assert {name: len(members_of(name)) for name in names()} == counts
    assert [packed for name in counts for packed in members_of(name).values()] == [
        sample.packed for sample in readings(5)
    ]
    assert numbers(found) == numbers(Dataset[Reading](found.url)) == [0, 1, 2, 3, 4]


def test_the_bytes_are_those_that_tarfile_writes_for_the_same_members():
    write_samples(readings(12), "ours.tar")
    with tarfile.open("ours.tar") as ours, tarfile.open("theirs.tar", "w") as theirs:
        for member in ours:
            plain = tarfile.TarInfo(member.name)
            plain.size, plain.mtime, plain.mode = member.size, member.mtime, 0o444
            theirs.addfile(plain, ours.extractfile(member))
    assert Path("ours.tar").read_bytes() == Path("theirs.tar").read_bytes()


def test_a_shard_appears_only_when_it_is_whole():
    def samples():
        for number, sample in enumerate(readings(7)):
            shown = sorted(Path().glob("*.tar"))
            assert [len(members_of(path)) for path in shown] == [3] * (number // 3)
            yield sample

    assert len(write_samples(samples(), "x.tar", maxcount=3)) == 7


@pytest.mark.parametrize("error", [KeyboardInterrupt, FileNotFoundError])
def test_a_failing_iterable_keeps_its_error_the_whole_shards_and_the_earlier_file(error):
    def samples():
        yield from readings(4)
        raise error

    write_samples(readings(2, start=50), "x-000001.tar", manifest=True)
    with pytest.raises(error):
        write_samples(samples(), "x.tar", maxcount=3)
    assert numbers(Dataset[Reading](".")) == [0, 1, 2, 50, 51]
    assert len(names()) == 4


@pytest.mark.parametrize(
    ("samples", "path", "limits", "kind", "cause"),
    [
        ([], "a/x.tar", {}, ValueError, "no samples"),
        ([np.zeros(2)], "x.tar", {}, TypeError, "@packable class or a dict, not ndarray"),
        ([*readings(1), {"a": 1}], "x.tar", {}, TypeError, "a dict is among them"),
        (readings(1), "x.tar", {"maxcount": 0}, ValueError, "maxcount: got 0"),
        (readings(1), "x.tar", {"maxsize": "1GB"}, ValueError, "maxsize: got '1GB'"),
        (readings(1), "x.tar.gz", {}, ValueError, "plain tars"),
        (readings(1), ".", {}, ValueError, "is a folder"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_file(samples, path, limits, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        write_samples(samples, path, **limits)
    assert isinstance(caught.value, TrainrigError)
    assert names() == []


def test_a_folder_that_cannot_be_made_is_named():
    Path("file").touch()
    with pytest.raises(RunError, match=r"Cannot write in .*file"):
        write_samples(readings(1), "file/x.tar")


def test_dicts_are_written_as_the_typed_samples_would_be():
    found = write_samples(
        [vars(sample) for sample in readings(3)], "x.tar", content_metadata={"a": 1}
    )
    assert list(members_of("x.tar").values()) == [sample.packed for sample in readings(3)]
    assert (found.sample_type, found.content_metadata, names()) == (DictSample, {"a": 1}, ["x.tar"])


def test_writing_again_drops_stale_manifests_and_moves_surplus_shards_aside(caplog):
    write_samples(readings(4), "x.tar", maxcount=2, manifest=True)
    assert len(write_samples(readings(1), "x.tar", maxcount=2)) == 1
    assert [name for name in names() if "000000" in name] == ["x-000000.tar"]
    assert len(Dataset(".")) == 1
    (kept,) = Path("replaced").glob("*/x-000001.tar")
    assert len(Dataset(kept)) == 2 and str(kept.parent) in caplog.text


def read_parquet(path):
    return pd.read_parquet(path, engine="pyarrow")


def strict_json(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def test_each_manifest_describes_its_own_shard_the_last_one_too():
    write_samples(readings(10), "x.tar", maxcount=4, manifest=True)
    for number, held in enumerate([range(4), range(4, 8), range(8, 10)]):
        stem = f"x-{number:06}"
        summary = strict_json(f"{stem}.manifest.json")
        assert summary | {"created_at": None} == {
            "manifest_version": "1.0.0",
            "schema_version": "1.0.0",
            "shard_id": stem,
            "schema_type": "Reading",
            "num_samples": len(held),
            "size_bytes": SIZE * len(held),
            "created_at": None,
            "aggregates": {
                "sensor_id": {
                    "type": "categorical",
                    "cardinality": len(held),
                    "value_counts": {f"s{n % 5}": 1 for n in held},
                },
                "temperature": {
                    "type": "numeric",
                    "min": held[0],
                    "max": held[-1],
                    "mean": np.mean(held),
                    "count": len(held),
                },
                "anomaly": {
                    "type": "categorical",
                    "cardinality": 2,
                    "value_counts": {"True": 1, "False": len(held) - 1},
                },
            },
        }
        table = read_parquet(f"{stem}.manifest.parquet")
        with tarfile.open(f"{stem}.tar") as tar:
            assert table.to_numpy().tolist() == [
                [member.name[:36], member.offset_data, member.size, f"s{n % 5}", n, n % 4 == 0]
                for n, member in zip(held, tar, strict=True)
            ]


@packable
class Sparse:
    tags: list[str]
    level: float
    checked: bool | None
    unused: int | None = None
    raw: bytes = b""


def test_a_manifest_copes_with_lists_none_and_nan():
    samples = [Sparse(["b", "a"], np.nan, None), Sparse(("c", "a"), 2.0, True)]
    write_samples(samples, "x.tar", manifest=True)
    assert strict_json("x.manifest.json")["aggregates"] == {
        "tags": {"type": "set", "all_values": ["a", "b", "c"]},
        "level": {"type": "numeric", "min": 2, "max": 2, "mean": 2, "count": 1},
        "checked": {"type": "categorical", "cardinality": 1, "value_counts": {"True": 1}},
        "unused": {"type": "numeric", "min": None, "max": None, "mean": None, "count": 0},
    }
    table = read_parquet("x.manifest.parquet")
    assert list(map(json.loads, table["tags"])) == [["b", "a"], ["c", "a"]]
    assert table["checked"].isna().tolist() == [True, False]
