"""What a view takes from an HDF5 file."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import series_args, write_signal
from trainrig import ConfigError, DamagedRecordError, DataError
from trainrig.datasets.croissant import CroissantDataLoader

SIGNAL = np.arange(32, dtype="f4").reshape(16, 2)
IMAGE = np.arange(12 * 20, dtype="f4").reshape(12, 20)


def first_batch(folder, **args):
    return next(iter(CroissantDataLoader(**series_args(folder, shuffle=False, **args))))


def test_big_endian_values_are_the_true_values(series):
    write_signal(series / "0.h5", SIGNAL.astype(">f4"))
    np.testing.assert_array_equal(first_batch(series)["signal"][0], SIGNAL)


def test_channels_in_another_order_are_matched_by_name(series):
    write_signal(series / "0.h5", SIGNAL[:, ::-1], ("b", "a"), ("mm", "kN"))
    np.testing.assert_array_equal(first_batch(series)["signal"][0], SIGNAL)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [({"channels": ("a", "c")}, "no channel b"), ({"units": ("N", "mm")}, "in N, elsewhere in kN")],
)
def test_a_file_with_other_channels_or_units_is_damaged(series, labels, cause):
    write_signal(series / "0.h5", SIGNAL, **labels)
    with pytest.raises(DamagedRecordError, match=rf"0\.h5.*{cause}"):
        first_batch(series)


@pytest.mark.parametrize(
    ("index", "rows"),
    [(-1, -1), ([2], [2]), ([2, 0, 2], [2, 0, 2]), ("$[0:2]", [0, 1]), ("$[3]", 3)],
)
def test_an_index_picks_rows_also_after_it_is_saved_with_a_model(series, index, rows):
    write_signal(series / "0.h5", SIGNAL)
    args = series_args(series, view={"signal": {"path": "signal/data", "index": index}})
    for view in (args["view"], CroissantDataLoader(**args).args_for_other_data()["view"]):
        np.testing.assert_array_equal(first_batch(series, view=view)["signal"][0], SIGNAL[rows])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"path": "signal/data", "index": []}, "cannot be empty"),
        ({"path": "signal/data", "index": True}, "view.signal.index"),
        ({"path": "signal/data", "index": "$..x"}, "cannot follow the index"),
        ({"path": "signal/data", "index": 16}, "has 16 rows, so it has no index 16"),
        ({"path": "signal/data", "stride": 2}, "is not an image"),
        ({"path": "signal/dta"}, "No HDF5 file .* has 'signal/dta'"),
        ({"path": "signal"}, "No HDF5 file .* has 'signal'"),
        ({"pth": "signal/data"}, "Did you mean 'path'"),
        ({"column": "height", "index": 0}, "cannot be sliced"),
        ({"column": "heigth"}, "column 'heigth'.* Did you mean 'height'"),
        ("signal_data", "no metadata.json"),
    ],
)
def test_a_wrong_view_is_refused_with_its_cause(series, entry, cause):
    with pytest.raises((ConfigError, DataError), match=cause):
        first_batch(series, view={"signal": entry})


def test_a_field_is_not_hidden_by_a_column_of_its_name(series):
    batch = first_batch(series, view={"colour": {"path": "signal/data"}}, inputs=["colour"])
    assert batch["colour"].shape == (32, 16, 2)


def test_text_and_scalars_come_from_files_too(tmp_path):
    for id, word in enumerate(["grün", "b"]):
        with h5py.File(tmp_path / f"{id}.h5", "w") as file:
            file["word"], file["count"] = word, id + 5
    view = {name: {"path": name} for name in ("word", "count")}
    batch = next(iter(CroissantDataLoader(tmp_path, view, shuffle=False, validation_split=0)))
    assert (batch["word"].tolist(), batch["count"].tolist()) == (["grün", "b"], [5, 6])


@pytest.fixture(params=["flat", "two axes"])
def read_image(request, tmp_path):
    with h5py.File(tmp_path / "0.h5", "w") as file:
        values = IMAGE.ravel() if request.param == "flat" else IMAGE
        file.create_dataset("scan/z", data=values, compression="gzip")
        file["scan"].attrs.update(y_shape=12, x_shape=20)

    def read(**part):
        source = CroissantDataLoader(tmp_path, {"z": {"path": "scan/z", **part}}).source
        return source.read(0, ["z"])["z"][..., 0]

    return read


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)


@given(spans(12), spans(20), st.integers(1, 13))
def test_a_window_and_a_stride_are_slices_of_the_image(read_image, rows, columns, stride):
    expected = IMAGE[slice(*rows, stride), slice(*columns, stride)]
    np.testing.assert_array_equal(read_image(window=[rows, columns], stride=stride), expected)


def test_width_chooses_the_stride(read_image):
    np.testing.assert_array_equal(read_image(width=5), IMAGE[::4, ::4])


def test_a_window_outside_the_image_is_refused(read_image):
    with pytest.raises(DamagedRecordError, match="outside 12 x 20"):
        read_image(window=[[0, 13], [0, 5]])
