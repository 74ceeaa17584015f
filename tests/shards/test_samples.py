"""Sample types and their bytes."""

import dataclasses
import io
import pickle
import struct
import typing
import uuid
from pathlib import Path
from typing import Annotated, Optional

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.typing import NDArray

from shards.readings import Reading, readings
from trainrig import DamagedRecordError, TrainrigError
from trainrig.datasets.shards import Dataset, DictSample, SampleBatch, packable, write_samples


@packable
class Anything:
    array: NDArray
    maybe: NDArray | None = None
    raw: bytes = b""
    text: str | None = None
    nested: object = None


DTYPES = [
    np.dtype(code).newbyteorder(order)
    for code in [*"?bBhHiIqQefdgFDG", "S3", "U2", "V5", "M8[ms]", "m8[D]", "i2,f4", "(2,)f4,S1"]
    for order in "<>"
]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def filled(dtype, shape, seed):
    """Random bits, so that NaNs, signed zeros and subnormals occur."""
    count = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.RandomState(seed).randint(2 if dtype.kind == "b" else 256, size=count)
    return np.ndarray(shape, dtype, bits.astype("u1").tobytes())


def assert_same_array(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()
    assert found.flags.writeable


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=6)
@given(shape=SHAPES, seed=st.integers(0, 99), turned=st.booleans())
def test_arrays_of_every_dtype_byte_order_and_shape_come_back_bit_for_bit(
    dtype, shape, seed, turned
):
    for array in (filled(dtype, size, seed) for size in (shape, (), (0,), (2, 0))):
        array = array.T if turned else array
        assert_same_array(Anything.from_bytes(Anything(array).packed).array, array)


@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(DTYPES),
            SHAPES,
            st.booleans(),
            st.binary(),
            st.none() | st.text(),
            PLAIN,
        ),
        min_size=1,
        max_size=4,
    ),
    maxcount=st.none() | st.integers(1, 3),
    manifest=st.booleans(),
)
def test_optional_bytes_text_and_nested_fields_come_back_from_shards(
    tmp_path_factory, rows, maxcount, manifest
):
    samples = [
        Anything(filled(dtype, shape, 0), filled(dtype, shape, 1) if both else None, *rest)
        for dtype, shape, both, *rest in rows
    ]
    path = tmp_path_factory.mktemp("shards") / "x.tar"
    url = write_samples(samples, path, maxcount=maxcount, manifest=manifest).url
    for found, sample in zip(Dataset[Anything](url), samples, strict=True):
        assert_same_array(found.array, sample.array)
        assert (found.maybe is None) == (sample.maybe is None)
        if sample.maybe is not None:
            assert_same_array(found.maybe, sample.maybe)
        assert repr((found.raw, found.text, found.nested)) == repr(
            (sample.raw, sample.text, sample.nested)
        )


def test_a_sample_is_a_map_in_declaration_order_with_a_13_byte_array_header():
    waveform = np.arange(512, dtype="<f4")
    packed = Reading(waveform, "sensor_00", np.float32(20.5), np.True_).packed
    assert packed == b"".join(
        [
            b"\x84\xa8waveform\xc5\x08\x0d\x03<f4\x01"
            + struct.pack("<q", 512)
            + waveform.tobytes(),
            b"\xa9sensor_id\xa9sensor_00\xabtemperature\xcb" + struct.pack(">d", 20.5),
            b"\xa7anomaly\xc3",
        ]
    )
    assert len(packed) == 2124


Wave = typing.NewType("Wave", np.ndarray)


@pytest.mark.parametrize(
    "annotation",
    [
        *(NDArray, NDArray[np.float32], np.ndarray, NDArray[np.float32] | None, Wave),
        *(Optional[NDArray], Optional["NDArray"], Annotated[np.ndarray, "volts"]),  # noqa: UP045
        *("NDArray", "np.ndarray | None", "Optional[NDArray[np.float32]]", "Wave"),
        *("unimported.NDArray[Unknown]", "None | unimported.ndarray"),
    ],
    ids=str,
)
def test_every_spelling_of_an_array_annotation_reads_back_as_an_array(annotation):
    annotations = {"values": annotation, "other": "Unknown | None"}
    kind = packable(type("Kind", (), {"__annotations__": annotations, "__module__": __name__}))
    values = np.arange(3, dtype="f4")
    assert_same_array(kind.from_bytes(kind(values, None).packed).values, values)


def test_bytes_that_look_like_an_array_stay_bytes_in_a_bytes_field():
    raw = b"\x03|u1\x01" + struct.pack("<q", 1) + b"\x07"
    assert Anything.from_bytes(Anything(np.zeros(1), raw=raw).packed).raw == raw


def test_tuples_return_as_lists_and_numpy_scalars_as_python_ones():
    sample = Anything(np.zeros(1), nested={"a": (np.int8(1), np.float32(0.5), np.str_("x"))})
    assert repr(Anything.from_bytes(sample.packed).nested) == "{'a': [1, 0.5, 'x']}"


def test_a_tensor_is_stored_as_an_array():
    import torch

    found = Anything.from_bytes(Anything(torch.arange(3)).packed)
    assert_same_array(found.array, np.arange(3))


def self_containing():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"nested": {1, 2}}, "nested holds a set"),
        ({"nested": readings(1)[0]}, "nested holds a Reading"),
        ({"nested": [np.zeros(2)]}, "nested holds an array"),
        ({"raw": np.zeros(2)}, "raw holds an array"),
        ({"nested": [{1: "a"}]}, "keys are not all text"),
        ({"nested": 2**64}, "beyond 64 bits"),
        ({"nested": self_containing()}, "nested more than 100 deep"),
        ({"text": "\ud800"}, "cannot be stored"),
        ({"maybe": np.array([{}])}, "maybe holds Python objects"),
        ({"maybe": np.zeros(1, [("a", object)])}, "maybe holds Python objects"),
        ({"maybe": np.ma.masked_less([1, 2], 2)}, "lose its mask"),
        ({"maybe": b"text"}, "would be read as an array"),
    ],
)
def test_a_value_that_would_not_come_back_is_refused_by_name(fields, cause):
    with pytest.raises(TypeError, match=cause) as caught:
        Anything(np.zeros(1), **fields).packed  # noqa: B018
    assert isinstance(caught.value, TrainrigError)


def test_a_dict_with_numbers_as_keys_from_another_writer_is_read():
    packed = msgpack.packb({"array": None, "nested": {1: "a"}})
    assert Anything.from_bytes(packed).nested == {1: "a"}


def as_npy(array, **settings):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **settings)
    return file.getvalue()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_whole_npy_file_is_read_for_any_array(version):
    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    assert_same_array(Anything.from_data({"array": as_npy(array, version=version)}).array, array)


def test_only_a_structured_array_is_written_as_npy():
    array = np.ones(2, "i2,f4")
    assert msgpack.unpackb(Anything(array).packed)["array"] == as_npy(array)


class Marker:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def compact(dtype, shape, elements):
    return (
        bytes([len(dtype)]) + dtype + struct.pack(f"<B{len(shape)}q", len(shape), *shape) + elements
    )


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (as_npy(np.array([Marker()]), allow_pickle=True), "Nothing is ever unpickled"),
        (compact(b"|O", [1], bytes(8)), "Nothing is ever unpickled"),
        (pickle.dumps(Marker()), "not an array"),
        (compact(b"<f4", [3], bytes(8)), "declares 12 bytes .* holds 8"),
        (compact(b"<f4", [1], bytes(8)), "declares 4 bytes .* holds 8"),
        (compact(b"<f8", [10**9, 10**9], b""), "declares 8,000,000,000,000,000,000 bytes"),
        (compact(b"<f8", [0, 2**62, 2**62], b""), "not a valid array"),
        (compact(b"<f4", [-1, -2], bytes(8)), "impossible"),
        (compact(b"|V0", [10**18], b""), "impossible"),
        (compact(b"<f3", [1], bytes(3)), "not an array"),
        (compact(b"<f4", [1, 1], b"")[:-3], "cut short"),
        (b"", "not an array"),
        (as_npy(np.zeros(9))[:-1], "declares 72 bytes .* holds 71"),
        (as_npy(np.zeros(9))[:40], "broken .npy header"),
        (
            as_npy(np.zeros(9)).replace(b"(9,), }" + b" " * 12, b"(9000000000000,), }"),
            "declares 72,",
        ),
    ],
    ids=range(15),
)
def test_a_damaged_or_pickled_array_is_refused_and_nothing_runs(stored, cause):
    with pytest.raises(DamagedRecordError, match=f"'array' .*{cause}"):
        Anything.from_bytes(msgpack.packb({"array": stored}))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    "packed", [b"", b"\xc1", b"\x81\xa1a", b"\x90", b"\x80\x80", b"\x91" * 9999]
)
def test_bytes_that_are_no_map_are_damage(packed):
    with pytest.raises(DamagedRecordError, match=r"msgpack is broken|not a map"):
        Anything.from_bytes(packed)


def test_an_unknown_or_missing_field_is_a_type_error_but_a_default_may_be_missing():
    with pytest.raises(TypeError, match="colour"):
        Anything.from_data({"array": None, "colour": 1})
    with pytest.raises(TypeError, match="'array'"):
        Anything.from_data({"text": "a"})
    assert Anything.from_data({"array": None, "text": 3}) == Anything(None, None, b"", 3, None)


def test_a_frozen_dataclass_a_subclass_and_a_computed_field_work():
    @packable
    @dataclasses.dataclass(frozen=True)
    class Base:
        values: NDArray
        serial: int = dataclasses.field(init=False, default=0)

    @packable
    @dataclasses.dataclass(frozen=True)
    class Labelled(Base):
        label: str = ""

    sample = Labelled(np.ones(1), "a")
    object.__setattr__(sample, "serial", 7)
    found = Labelled.from_bytes(sample.packed)
    assert (found.values.tolist(), found.serial, found.label) == ([1], 7, "a")


def test_a_field_may_not_hide_a_method():
    with pytest.raises(TypeError, match=r"Box\.packed"):
        packable(type("Box", (), {"__annotations__": {"packed": bool}}))


def test_as_wds_has_a_new_time_based_key_each_time():
    sample = readings(1)[0]
    first, second = sample.as_wds, sample.as_wds
    assert first == {"__key__": first["__key__"], "msgpack": sample.packed}
    assert first["__key__"] != second["__key__"]
    assert abs(uuid.UUID(first["__key__"]).time - uuid.uuid1(node=1).time) < 60e7


def test_a_dict_sample_leaves_arrays_as_bytes_and_packs_to_the_same():
    packed = readings(1)[0].packed
    sample = DictSample.from_bytes(packed)
    assert (sample.sensor_id, sample["anomaly"], sample.waveform[:4]) == ("s0", True, b"\x03<f4")
    assert pickle.loads(pickle.dumps(sample)).packed == packed
    assert not hasattr(sample, "colour")


def test_a_batch_stacks_arrays_and_lists_the_rest():
    samples = readings(3)
    batch = pickle.loads(pickle.dumps(SampleBatch[Reading](samples)))
    assert np.array_equal(batch.waveform, [sample.waveform for sample in samples])
    assert (batch.sensor_id, batch["anomaly"]) == (["s0", "s1", "s2"], [True, False, False])
    assert (batch.sample_type, len(batch.samples)) == (Reading, 3)
    assert not hasattr(batch, "colour")


def test_the_first_value_decides_whether_a_field_is_stacked():
    one, none = Anything(np.zeros(2), np.ones(1)), Anything(np.zeros(3))
    assert SampleBatch([none, one]).maybe == [None, np.ones(1)]
    with pytest.raises(ValueError, match=r"'maybe' .* no array in sample 1"):
        SampleBatch([one, none]).maybe  # noqa: B018
    with pytest.raises(ValueError, match=r"'array' .* \(2,\) .* \(3,\) in sample 1"):
        SampleBatch([one, none]).array  # noqa: B018
