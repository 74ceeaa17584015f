"""Lazy tensors against nibabel's whole arrays."""

import itertools
import shutil

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from bids.studies import OBLIQUE, crop, mask_path, save, scan_path, whole
from support import read_json, shared_data
from trainrig import ConfigError, DataError
from trainrig.datasets.bids import BIDSDataset, BIDSReference, Codes, ReturnType
from trainrig.datasets.bids.demo import write_demo

SHAPE = (7, 6, 5, 3)
KINDS = [
    (".nii", ">i2", None, SHAPE[:3], nibabel.Nifti1Image),
    (".nii", "<i2", (0.25, -3), SHAPE, nibabel.Nifti2Image),
    (".nii.gz", ">f4", (0, 7), SHAPE, nibabel.Nifti1Image),
    (".nii.gz", "<u2", (np.nan, 7), SHAPE[:3], nibabel.Nifti1Image),
    (".nii.gz", ">i4", (-1.5, 2), (*SHAPE, 2), nibabel.Nifti2Image),
]


def lazy(records, index=0):
    """A record, taken out of its function so that a test can work on it."""
    taken = []
    records.select(taken.append).read([index])
    return taken[0]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Images of each kind whose voxels all differ, each with a mask of two voxels."""
    root = tmp_path_factory.mktemp("numbered")
    mask = np.zeros(SHAPE[:3], "u1")
    mask[1, 4, 1] = mask[5, 2, 3] = 1
    for number, (extension, dtype, scale, shape, kind) in enumerate(KINDS):
        values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
        save(scan_path(root, number, extension), values, scale=scale, kind=kind)
        save(mask_path(root, number), mask)
    references = BIDSReference("T1w"), BIDSReference("dseg", scope="derivatives")
    return [BIDSDataset.open(root, cache_gb=gb).records(*references) for gb in (1, 0)]


@settings(max_examples=200)
@given(st.data())
def test_any_chain_of_lazy_operations_equals_numpy_on_the_whole_array(numbered, data):
    record = lazy(data.draw(st.sampled_from(numbered)), data.draw(st.integers(0, len(KINDS) - 1)))
    tensor, expected = record["T1w"], whole(record.files["T1w"].path)
    # Indexed alongside: each voxel's place in the file, and which file axis each axis is.
    places = list(np.indices(expected.shape))
    axes = list(range(expected.ndim))
    for _ in range(data.draw(st.integers(1, 4))):
        step = data.draw(st.sampled_from(["index", "index", "window", "bound"]))
        if step == "index" or not expected.size:
            index = data.draw(basic_indices(expected.shape, allow_newaxis=True))
            tensor, axes = tensor[index], axes_after(axes, index)
        elif step == "window":
            sizes = {
                "ijkt"[axis]: data.draw(st.integers(1, size))
                for axis, size in zip(axes, expected.shape, strict=True)
                if axis in range(4) and data.draw(st.booleans())
            }
            tensor = tensor.random_window(**sizes)
            corner = np.argwhere(expected == tensor.read().flat[0])[0]
            lengths = [sizes.get(dict(enumerate("ijkt")).get(axis)) for axis in axes]
            index = tuple(slice(a, n and a + n) for a, n in zip(corner, lengths, strict=True))
            assert all(n in (None, m) for n, m in zip(lengths, tensor.shape, strict=True))
        else:
            margin = data.draw(st.integers(0, 1))
            tensor, index = tensor.bound_to_mask(record["dseg"], margin), ()
            for position, axis in enumerate(axes):
                low, high = {0: (1, 5), 1: (2, 4), 2: (1, 3)}.get(axis, (-9, 99))
                along = np.moveaxis(places[axis or 0], position, 0)
                along = along.reshape(len(along), -1)[:, 0]
                inside = np.flatnonzero((low - margin <= along) & (along <= high + margin))
                index += (slice(inside[0], inside[-1] + 1) if len(inside) else slice(0),)
        expected, *places = (np.asarray(array[index]) for array in (expected, *places))

    found = tensor.read()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(found, expected)
    assert found.flags.writeable
    if expected.size:
        last = [size - 1 for axis, size in zip(axes, found.shape, strict=True) if axis in (0, 1, 2)]
        in_file = [place.flat[-1] for place in places[:3]]
        world = tensor.affine @ [*[*last, 0, 0, 0][:3], 1]
        np.testing.assert_allclose(world, OBLIQUE @ [*in_file, 1], atol=1e-5)


def axes_after(axes, index):
    """NumPy itself says which axes survive: axis n is given a stride of its own."""
    parts = index if isinstance(index, tuple) else (index,)
    plain = [slice(None) if isinstance(p, slice) else 0 if isinstance(p, int) else p for p in parts]
    sizes = np.broadcast_to(0, [2 + n for n in range(len(axes))])[tuple(plain)].shape
    return [None if size == 1 else axes[size - 2] for size in sizes]


@pytest.mark.parametrize("cache_gb", [1, 0])
@pytest.mark.parametrize("name", ["anatomical.nii", "functional.nii", "example4d.nii.gz"])
def test_real_files_give_their_expected_windows(tmp_path, name, cache_gb):
    folder = shared_data("bids") / "nifti"
    expected = read_json(folder / "expected.json")[name]
    path = scan_path(tmp_path, 1, name[name.index(".") :])
    path.parent.mkdir(parents=True)
    shutil.copy(folder / name, path)
    record = lazy(
        BIDSDataset.open(tmp_path, cache_gb=cache_gb).records(
            BIDSReference("T1w"),
            BIDSReference("T1w", name="stored", port="stored"),
            BIDSReference("T1w", name="codes", dequantize="attach"),
        )
    )
    index = tuple(itertools.starmap(slice, expected["window_ijk"]))
    assert list(record["T1w"].shape) == expected["shape"]
    np.testing.assert_allclose(record["T1w"].affine, expected["affine"])
    assert record["stored"].read().sum() == expected["stored_sum"]
    assert record["stored"][index].read().sum() == expected["window_stored_sum"]
    assert record["T1w"][index].read().sum() == pytest.approx(expected["window_scaled_sum"], 1e-12)
    codes = record["codes"][index].read()
    assert codes.codes.dtype == np.int16
    assert (codes.scale, codes.offset) == (expected["slope"], expected["inter"])
    assert codes.dequantize().sum() == pytest.approx(expected["window_scaled_sum"], 1e-12)


def test_the_interface_pages_examples_run(tmp_path, capsys):
    write_demo(tmp_path / "demo", records=3)
    ds = BIDSDataset.open(tmp_path / "demo")
    print(ds.records(BIDSReference(suffix="T1w")).key)

    def crop(record):
        return record["T1w"].random_window(i=32, j=32, k=32)

    windows = ds.records(BIDSReference(suffix="T1w")).select(crop, seed=0)
    first, again = windows.read([0]), windows.read([0])
    windows.set_epoch(1)
    print((first[0] == again[0]).all(), (first[0] == windows.read([0])[0]).all())
    assert capsys.readouterr().out == "('subject',)\nTrue False\n"


def test_planning_reads_no_voxel():
    dataset = BIDSDataset.open(shared_data("bids") / "bids_synthetic")  # Headers without voxels.
    record = lazy(dataset.records(*(BIDSReference(s, scope="fmriprep") for s in ("bold", "mask"))))
    window = record["bold"][..., 0].random_window(i=8, j=8, k=8)
    bounded = window.bound_to_mask(record["mask"])[1:].random_window(i=2)
    assert window.shape == (8, 8, 8)
    with pytest.raises(DataError, match=r"mask.nii is cut short"):
        bounded.read()


def test_windows_follow_from_seed_epoch_record_and_reference_name(study):
    twice = BIDSDataset.open(study).records(BIDSReference("T1w"), BIDSReference("T1w", name="b"))

    def corners(records, name="T1w", seed=0, epoch=0):
        windows = records.select(lambda r: r[name].random_window(2, 2, 2).affine[:3, 3], seed)
        windows.set_epoch(epoch)
        return [tuple(corner) for corner in windows.read()]

    usual = corners(twice)
    assert len(set(usual)) == 6
    assert corners(twice.subset([4, 2])) == [usual[4], usual[2]]
    others = [{"name": "b"}, {"seed": 1}, {"epoch": 1}, {"seed": None}, {"seed": None}]
    assert len({str(usual), *(str(corners(twice, **other)) for other in others)}) == 6


def test_every_place_of_a_window_is_about_as_likely(pairs):
    scan = lazy(pairs)["T1w"]  # (11, 12, 10), counting up from 10,000.
    corners = [scan.random_window(9, 11, 9).read().flat[0] - 10_000 for _ in range(1200)]
    places, counts = np.unique(corners, return_counts=True)
    assert places.tolist() == [120 * i + 10 * j + k for i, j, k in np.ndindex(3, 2, 2)]
    assert 65 < counts.min() <= counts.max() < 135


def test_an_image_and_its_mask_share_a_window(study, pairs):
    for number, found in enumerate(pairs.select(crop).read(), start=1):
        inside = np.isin(whole(scan_path(study, number)), found["image"])
        assert found["mask"].ravel().tolist() == whole(mask_path(study, number))[inside].tolist()


def test_windows_that_cannot_be_cut_are_refused(study, pairs):
    save(mask_path(study, 2), whole(mask_path(study, 2)), OBLIQUE + np.eye(4, k=3))
    save(mask_path(study, 3), 0 * whole(mask_path(study, 3)))
    for index, function, cause in [
        (1, crop, "different grids: their affines differ by up to 1 mm"),
        (2, lambda r: r["T1w"].bound_to_mask(r["dseg"]), "sub-03_dseg.nii.gz is empty"),
        (0, lambda r: r["T1w"].random_window(j=13), r"j=13 .*sub-01_T1w.*\(11, 12, 10\)"),
        (0, lambda r: r["T1w"].random_window(t=1), "no axis t"),
        (0, lambda r: r["T1w"][11], "outside an axis of size 11"),
        (0, lambda r: r["T1w"][[0, 1]], r"call .read\(\) first"),
    ]:
        with pytest.raises((ConfigError, DataError), match=cause):
            pairs.select(function).read([index])


def test_tensors_and_codes_are_stacked_but_objects_and_bytes_are_not(tmp_path):
    values = np.arange(24, dtype="i2").reshape(2, 3, 4)
    paths = [save(scan_path(tmp_path, n), values, scale=(n, -n)) for n in (1, 2)]
    batch = (
        BIDSDataset.open(tmp_path)
        .records(
            BIDSReference("T1w", dtype="float32"),
            BIDSReference("T1w", name="codes", dequantize="attach"),
            BIDSReference("T1w", name="image", return_type=ReturnType.OBJECT),
            BIDSReference("T1w", name="file", return_type="BYTES"),
        )
        .read(stack=True)
    )
    expected = np.stack([values - 1, 2 * values - 2]).astype("f4")
    np.testing.assert_array_equal(batch["T1w"], expected, strict=True)
    assert isinstance(batch["codes"], Codes)
    np.testing.assert_array_equal(batch["codes"].dequantize(), expected)
    np.testing.assert_array_equal([image.get_fdata() for image in batch["image"]], expected)
    assert batch["file"] == [path.read_bytes() for path in paths]


def test_a_loop_over_records_does_not_take_a_bad_index_for_its_end(pairs):
    with pytest.raises(IndexError, match="outside an axis of size 9"):
        list(pairs.select(lambda record: record["T1w"][..., 9]))


def test_an_optional_entity_is_stacked_as_a_list():
    records = BIDSDataset.open(shared_data("bids") / "bids_synthetic").records(
        BIDSReference("bold")
    )
    assert records.select(lambda record: record.key).read(range(3), stack=True)["run"] == [
        1,
        2,
        None,
    ]


def test_unequal_shapes_are_named_when_stacked(pairs):
    with pytest.raises(DataError, match=r"\(11, 12, 10\) in record sub-01, but \(12, 12, 9\) in"):
        pairs.read(stack=True)
