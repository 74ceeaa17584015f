import pickle
from pathlib import Path

import numpy as np
import pytest

import trainrig.datasets.rddac as rddac
from croissant.published import stored
from trainrig import DataError

FIRST_ROWS = {"force_data": lambda force: force[:5]}


def export(folder, **options):
    options.setdefault("transforms", FIRST_ROWS)
    return rddac.export_to_numpy("force-curve", "out", data_dir=folder, **options)


def adding(values):
    return lambda record: {"extra": values[record["_sim_id"]]}


def test_an_export_holds_the_parts_on_disk_under_their_own_ids(download):
    assert export(download) == {
        name: Path("out", f"{name}.npy") for name in FIRST_ROWS | {"sim_ids": 0}
    }
    ids = np.array([0, 500, 1500, 5000], np.int64)
    np.testing.assert_array_equal(np.load("out/sim_ids.npy"), ids, strict=True)
    expected = np.stack([stored(id)[:5] for id in ids.tolist()])
    np.testing.assert_array_equal(np.load("out/force_data.npy"), expected, strict=True)

    loaded = pickle.loads(pickle.dumps(rddac.load_export("out")))
    assert (len(loaded), loaded.fields) == (4, ("force_data",))
    np.testing.assert_array_equal([record["force_data"] for record in loaded], expected)
    np.testing.assert_array_equal(loaded.by_sim_id(500)["force_data"], expected[1])


@pytest.mark.parametrize("values", [["fine", "medium"], [1, 1.5], [[True, False], [2, 3]]])
def test_a_later_record_widens_the_type(download, values):
    export(download, sim_ids=[0, 500], record_transform=adding({0: values[0], 500: values[1]}))
    assert np.load("out/extra.npy").tolist() == values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": {}}, r"\(1140, 8\) in record 0, but \(690, 8\) in record 1500"),
        ({"sim_ids": []}, "Nothing to export"),
        ({"transforms": {"force_dta": abs}}, "Did you mean 'force_data'"),
        ({"record_transform": adding({0: 1, 500: "one"})}, "int64 in record 0, but <U3 in 500"),
        ({"record_transform": adding({0: None})}, "neither numbers nor text"),
        ({"record_transform": lambda record: {str(record["_sim_id"]): 1}}, "differ in keys"),
        ({"record_transform": lambda record: {"../x": 1}}, "cannot be the name of a file"),
        ({"record_transform": lambda record: {"sim_ids": 1}}, "cannot be a key"),
    ],
)
def test_a_failed_export_says_why_and_leaves_the_earlier_one(download, options, message):
    export(download, sim_ids=[500])
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(ValueError, match=message):
        export(download, **options)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_another_view_replaces_an_export_and_loses_nothing(download):
    export(download)
    rddac.export_to_numpy("pointcloud-op20", "out", data_dir=download)
    assert rddac.load_export("out").fields == ("pointcloud_op20_luminescence", "pointcloud_op20_z")
    (aside,) = Path("out/replaced").iterdir()
    np.testing.assert_array_equal(rddac.load_export(aside)[0]["force_data"], stored(0)[:5])


def test_an_array_of_the_users_own_stays_and_is_not_taken_for_a_field(download):
    export(download)
    np.save("out/mean.npy", np.zeros(8))
    export(download)
    with pytest.raises(DataError, match=r"mean\.npy has shape \(8,\)"):
        rddac.load_export("out")
    assert len(rddac.load_export("out", ["force_data"])) == 4


@pytest.mark.parametrize("compressed", [False, True])
def test_an_export_per_experiment_keeps_unequal_lengths(download, compressed):
    folder = rddac.export_to_numpy_per_sim(
        "force-curve", "out", data_dir=download, compressed=compressed
    )
    assert {path.name for path in folder.iterdir()} == {"0.npz", "500.npz", "1500.npz", "5000.npz"}
    with np.load(folder / "1500.npz") as arrays:
        assert list(arrays) == ["force_data"]
        np.testing.assert_array_equal(arrays["force_data"], stored(1500))


def test_an_export_refuses_what_it_does_not_hold(download):
    with pytest.raises(FileNotFoundError, match="not an export"):
        rddac.load_export(download)
    export(download)
    loaded = rddac.load_export("out")
    for position in (-1, 4):
        with pytest.raises(IndexError):
            loaded[position]
    with pytest.raises(KeyError):
        loaded.by_sim_id(1)
    with pytest.raises(ValueError, match="no field 'force'"):
        rddac.load_export("out", ["force"])


@pytest.mark.parametrize("harm", ["cut", "pickled"])
def test_a_damaged_export_is_named(download, harm):
    path = export(download)["force_data"]
    if harm == "cut":
        path.write_bytes(path.read_bytes()[:-1])
    else:
        np.save(path, np.array([{}] * 4))
    with pytest.raises(DataError, match=r"force_data\.npy is cut short, or holds pickled"):
        rddac.load_export("out")
