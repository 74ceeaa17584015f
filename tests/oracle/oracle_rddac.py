"""Comparisons with the `rddac` and `ddacs` packages. `make oracle-rddac` runs them."""

import zipfile

import ddacs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rddac._preprocess import force, oil, sheet

import rddac
import trainrig.datasets.rddac as ours
from croissant.published import SAMPLE_IDS, stored, write_ddacs, write_parts, write_rddac
from trainrig.data import Field
from trainrig.datasets.rddac import layout

RDDAC_VIEWS = "force-curve sheet-thickness oil-thickness thickness pointcloud-op10 pointcloud-op20"
DDACS_VIEWS = "springback-minimal springback-prediction forming-snapshot cutting-view"
OWN_VIEW = {
    "last": ("force_data", -1),
    "pair": ("force_data", [2, 0]),
    "scan": "field-map/pointcloud_op10_z",
    "geometry": "process-parameters/geometry",
    "holding": "process-parameters/blankholder_force",
    "warmth": "process-parameters/mean_punch_temp",
    "oiled": "process-parameters/has_oil",
}


@pytest.fixture(scope="module", params=[zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def measured(request, tmp_path_factory):
    folder = write_rddac(tmp_path_factory.mktemp("rddac"), on_disk=[], listed=range(9000))
    write_parts(folder / "h5" / "sample.zip", SAMPLE_IDS, request.param)
    return folder


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return write_ddacs(tmp_path_factory.mktemp("ddacs"))


def assert_same(found, expected, count):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected) == count
    for mine, theirs in zip(found, expected, strict=True):
        assert mine.keys() == theirs.keys()
        for key in theirs:
            assert type(mine[key]) is type(theirs[key]), key
            np.testing.assert_array_equal(mine[key], theirs[key], strict=True)


@pytest.mark.parametrize("view", RDDAC_VIEWS.split())
def test_rddac_views_give_the_same_records(measured, view):
    # One of the 18 parts has no oil, and the oracle would stop there.
    common = {"data_dir": measured, "where": lambda row: row["has_oil"]}
    mine, theirs = (lib.RDDACDataset(view, **common) for lib in (ours, rddac))
    assert_same(mine, theirs, 17)
    for name in ("_sim_ids", "_h5_index", "_field_specs"):
        assert getattr(mine, name) == getattr(theirs, name)
    assert_same(*(lib.streaming.iter_view(view, **common) for lib in (ours, rddac)), 17)


@pytest.mark.parametrize("view", DDACS_VIEWS.split())
def test_ddacs_views_give_the_same_records(simulated, view):
    mine, theirs = (lib.DDACSDataset(view, data_dir=simulated) for lib in (ours, ddacs))
    assert_same(mine, theirs, 3)
    assert mine._field_specs == theirs._field_specs
    assert_same(*(lib.streaming.iter_view(view, data_dir=simulated) for lib in (ours, ddacs)), 3)


def test_all_74_fields_of_ddacs_are_the_same(simulated):
    def records(lib):
        manifest = lib.load(data_dir=simulated)
        names = list(lib.croissant.field_map(manifest))
        assert len(names) == 74
        lib.add_view(manifest, "all", {name: name for name in names})
        return lib.streaming.iter_view("all", data_dir=simulated, dataset=manifest)

    assert_same(records(ours), records(ddacs), 3)


def own_view(lib, folder):
    manifest = lib.add_view(lib.load(data_dir=folder), "own", OWN_VIEW)
    return {"data_dir": folder, "dataset": manifest}


@pytest.mark.parametrize("maker", [ours, rddac])
def test_a_view_added_by_either_library_reads_the_same_in_both(measured, maker):
    common = own_view(maker, measured) | {"where": lambda row: row.blankholder_force > 100}
    assert_same(*(lib.streaming.iter_view("own", **common) for lib in (ours, rddac)), 12)


def test_exports_are_the_same_and_open_in_either_library(measured, tmp_path):
    # The parts on disk are named, since the oracle would add a row of zeros for each other one.
    options = {
        "sim_ids": SAMPLE_IDS,
        "transforms": {"pair": np.negative},
        "record_transform": lambda record: record | {"twice": 2 * record["_sim_id"]},
    }
    paths = [
        lib.streaming.export_to_numpy("own", tmp_path / name, **own_view(lib, measured), **options)
        for name, lib in {"ours": ours, "theirs": rddac}.items()
    ]
    assert paths[0].keys() == paths[1].keys()
    expected = rddac.streaming.load_export(tmp_path / "theirs")
    for export in (
        rddac.streaming.load_export(tmp_path / "ours"),
        ours.load_export(tmp_path / "theirs"),
        ours.load_export(tmp_path / "ours"),
    ):
        assert export.fields == expected.fields
        np.testing.assert_array_equal(export.sim_ids, expected.sim_ids, strict=True)
        assert_same(export, expected, 18)


@pytest.mark.parametrize("compressed", [False, True])
def test_exports_per_experiment_are_the_same(measured, tmp_path, compressed):
    def files(lib, name):
        folder = lib.streaming.export_to_numpy_per_sim(
            "own", tmp_path / name, compressed=compressed, **own_view(lib, measured)
        )
        return [dict(np.load(folder / f"{id}.npz")) for id in SAMPLE_IDS]

    assert_same(files(ours, "ours"), files(rddac, "theirs"), 18)


@pytest.mark.parametrize("options", [{}, {"stride": 3}, {"drop_invalid": False, "stride": 7}])
def test_point_clouds_are_the_same(measured, options):
    def cloud(lib):
        with lib.open_h5(500, data_dir=measured) as file:
            scans = [file["pointcloud/op20/z"][:], file["pointcloud/op10/luminescence"][:]]
        return lib.scan_to_pointcloud(*scans, x_shape=80, y_shape=50, **options)

    np.testing.assert_array_equal(cloud(ours), cloud(rddac), strict=True)


def assert_cleaned_alike(transform, oracle, path, table):
    field = Field("table", shape=(None, table.shape[1]), channels=tuple(layout.TABLES[path]))
    expected = oracle.process(table.copy())[0]
    np.testing.assert_array_equal(transform.apply(table, field), expected, strict=True)


@pytest.mark.parametrize("id", range(0, 9000, 146))
def test_cleaning_is_the_same(id):
    forces = stored(id)
    # The oracle doubles a negative minimum; every force is lifted so that there is none.
    forces[:, [1, 2, 3, 4, 7]] += 3
    assert_cleaned_alike(ours.CleanForce(), force, "force/data", forces)
    for transform, oracle, path in [
        (ours.CleanSheet(), sheet, "sheet_thickness/data"),
        (ours.CleanOil(), oil, "oil_thickness/data"),
    ]:
        assert_cleaned_alike(transform, oracle, path, stored(id, path))


@settings(max_examples=300)
@given(st.integers(0, 2**31), st.integers(8, 450), st.sampled_from([0, 1, 2, 6]))
def test_cleaning_of_irregular_traverses_is_the_same(seed, rows, decimals):
    random = np.random.RandomState(seed)
    position = np.sort(random.uniform(-2, 215, rows)).round(1)
    values = (1 + 0.3 * random.standard_t(2, rows)).round(decimals)
    values[1:][random.rand(rows - 1) < 0.1] = np.nan
    table = np.column_stack([position, values]).astype("f4")
    assert_cleaned_alike(ours.CleanOil(), oil, "oil_thickness/data", table)
    assert_cleaned_alike(ours.CleanSheet(), sheet, "sheet_thickness/data", table)
