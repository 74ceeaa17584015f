"""Typed shards against atdata and webdataset, in both directions: `make oracle-shards`."""

import json
from pathlib import Path

import atdata
import fastparquet
import msgpack
import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from numpy.typing import NDArray

from shards.test_samples import DTYPES, PLAIN, SHAPES, filled
from trainrig.datasets import shards


def declare(package):
    @package.packable
    class Sample:
        array: NDArray
        label: str
        level: float
        count: int
        sound: bool
        tags: list[str]
        raw: bytes = b""
        nested: dict | None = None
        maybe: NDArray | None = None

    return Sample


OURS, THEIRS = declare(shards), declare(atdata)


def rows(count):
    return [
        {
            "array": filled(DTYPES[n % len(DTYPES)], (n % 3, 2)[: n % 4], n),
            "label": f"größe {n % 3}",
            "level": np.float32(n / 2),
            "count": np.int16(n),
            "sound": np.bool_(n % 2),
            "tags": ["a", f"t{n % 4}"],
            "raw": bytes(n),
            "nested": {"a": [n, {"b": None}]} if n % 2 else None,
            "maybe": np.arange(n) if n % 3 else None,
        }
        for n in range(count)
    ]


def plain(values):
    """Comparable whatever the package, to the bit."""
    return {
        name: (value.dtype, value.shape, value.tobytes())
        if isinstance(value, np.ndarray)
        else value
        for name, value in values.items()
    }


def read(samples):
    return [plain(vars(sample)) for sample in samples]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(shape=SHAPES, nested=st.dictionaries(st.text(), PLAIN, max_size=2), turned=st.booleans())
def test_both_pack_a_sample_to_the_same_bytes(dtype, shape, nested, turned):
    array = filled(dtype, shape, 0)
    row = rows(1)[0] | {"array": array.T if turned else array, "nested": nested}
    assert OURS(**row).packed == THEIRS(**row).packed


@pytest.mark.parametrize("limits", [{}, {"maxcount": 5}, {"maxsize": 1500}])
def test_each_reads_what_the_other_writes_into_shards_of_the_same_names(limits):
    expected = list(map(plain, rows(60)))
    ours = shards.write_samples([OURS(**row) for row in rows(60)], "ours/x.tar", **limits)
    theirs = atdata.write_samples([THEIRS(**row) for row in rows(60)], "theirs/x.tar", **limits)
    assert Path(ours.url).name == Path(theirs.url).name
    assert read(atdata.Dataset[THEIRS](ours.url)) == expected
    assert read(shards.Dataset[OURS](theirs.url)) == expected
    assert [len(shards.Dataset(path)) for path in ours.list_shards()] == [
        len(atdata.Dataset[THEIRS](path)) for path in theirs.list_shards()
    ]


def test_webdataset_reads_our_shards_and_we_read_what_it_writes_from_as_wds():
    samples = [OURS(**row) for row in rows(12)]
    ours = shards.write_samples(samples, "x.tar", maxcount=5)
    found = list(webdataset.WebDataset(ours.url, shardshuffle=False))
    assert [entry["msgpack"] for entry in found] == [sample.packed for sample in samples]
    assert msgpack.unpackb(found[7]["msgpack"])["count"] == ours.get(found[7]["__key__"]).count == 7
    with webdataset.TarWriter("y.tar") as writer:
        for sample in samples:
            writer.write(sample.as_wds)
    assert read(shards.Dataset[OURS]("y.tar")) == list(map(plain, rows(12)))


def test_the_manifests_of_one_shard_agree_but_for_keys_offsets_and_time():
    shards.write_samples([OURS(**row) for row in rows(9)], "ours/x.tar", manifest=True)
    atdata.write_samples([THEIRS(**row) for row in rows(9)], "theirs/x.tar", manifest=True)
    ours, theirs = (
        (
            json.loads(Path(side, "x.manifest.json").read_text()) | {"created_at": None},
            fastparquet.ParquetFile(f"{side}/x.manifest.parquet")
            .to_pandas()
            .drop(columns=["__key__", "__offset__"])
            .to_dict("list"),
        )
        for side in ("ours", "theirs")
    )
    assert ours == theirs


def test_atdata_s_query_finds_every_sample_through_our_manifests():
    def where(table):
        return table["sound"] & (table["level"] > 1)

    ours = shards.write_samples(
        [OURS(**row) for row in rows(12)], "x.tar", maxcount=4, manifest=True
    )
    found = atdata.Dataset[THEIRS](ours.url).query(where)
    assert [vars(place) for place in found] == [vars(place) for place in ours.query(where)]
    assert [ours.get(place.key).count for place in found] == [3, 5, 7, 9, 11]


def test_the_methods_give_what_atdata_s_do():
    samples = [
        THEIRS(**row | {"array": np.full(3, row["level"]), "maybe": None}) for row in rows(9)
    ]
    theirs = atdata.write_samples(samples, "x.tar", maxcount=4)
    ours = shards.Dataset[OURS](theirs.url)
    for method in ("describe", "list_shards", "__len__"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    assert (ours.schema, ours.column_names) == (theirs.schema, theirs.column_names)
    assert read(ours.select([8, 1, 1]) + ours.head()) == read(
        theirs.select([8, 1, 1]) + theirs.head()
    )
    assert repr(ours.to_dict(limit=6)) == repr(theirs.to_dict(limit=6))
    assert ours.to_pandas().to_string() == theirs.to_pandas().to_string()
    for batches in zip(ours.ordered(5), theirs.ordered(5), strict=True):
        first, second = (plain({n: getattr(b, n) for n in ours.column_names}) for b in batches)
        assert first == second
    assert [sample.to_dict() for sample in shards.Dataset[shards.DictSample](ours.url)] == [
        sample.to_dict() for sample in atdata.Dataset[atdata.DictSample](ours.url)
    ]
