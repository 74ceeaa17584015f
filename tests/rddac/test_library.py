"""Selecting and reading experiments, and the layouts that they come in."""

import pickle
import subprocess
import sys
import warnings
import zipfile

import h5py
import mlcroissant
import numpy as np
import pytest

import trainrig.datasets.rddac as rddac
from croissant.published import (
    DDACS_IDS,
    part_bytes,
    stored,
    write_ddacs,
    write_parts,
    write_rddac,
    write_zip,
)
from trainrig import DamagedRecordError, DataError
from trainrig.datasets.rddac.demo import write_manifest

ON_DISK = [0, 500, 1500, 5000]


def ids_of(folder, view="force-curve", **options):
    return [record["_sim_id"] for record in rddac.iter_view(view, data_dir=folder, **options)]


@pytest.fixture(scope="module")
def manifest(sample):
    """Loading takes a while, so tests that only add the view `own` share one."""
    return rddac.load(data_dir=sample)


def own_view(folder, manifest, **fields):
    rddac.add_view(manifest, "own", fields)
    return next(rddac.iter_view("own", data_dir=folder, dataset=manifest))


def test_records_are_the_stored_arrays_in_the_order_of_the_table(download, caplog):
    records = list(rddac.RDDACDataset("force-curve", data_dir=download))
    for record, id in zip(records, ON_DISK, strict=True):
        assert record.keys() == {"force_data"}
        np.testing.assert_array_equal(record["force_data"], stored(id), strict=True)
    assert "Left out 2 of 6 experiments" in caplog.text


@pytest.mark.parametrize(
    "place", ["0000.h5", "h5/0000.h5", "renamed.zip:0000.h5", "h5/a.zip:x/0000.h5", "a.zip:./0.h5"]
)
def test_a_file_is_found_loose_or_in_any_zip(tmp_path, place):
    folder = write_rddac(tmp_path / "data", on_disk=[], listed=[0, 1])
    (folder / "h5").mkdir()
    path, _, member = place.partition(":")
    if member:
        write_zip(folder / path, {member: part_bytes(0)}, zipfile.ZIP_DEFLATED)
    else:
        (folder / path).write_bytes(part_bytes(0))
    assert len(list(rddac.RDDACDataset("force-curve"))) == 1
    with rddac.open_h5(0) as file:
        assert file.mode == "r"
        np.testing.assert_array_equal(file["force/data"], stored(0))


def test_a_loose_file_wins_over_a_zipped_one_from_the_moment_it_is_there(download):
    assert rddac.open_h5(500, data_dir=download).attrs["id"] == 500
    (download / "h5" / "0500.h5").write_bytes(part_bytes(1500))
    assert rddac.open_h5(500, data_dir=download).attrs["id"] == 1500
    (record,) = rddac.iter_view("force-curve", data_dir=download, sim_ids=[500])
    np.testing.assert_array_equal(record["force_data"], stored(1500))


@pytest.mark.parametrize("parent", ["download", "elsewhere"])
def test_processed_files_are_read_with_their_parents_table_or_without_one(download, parent):
    processed = download.parent / parent / "processed"
    processed.mkdir(parents=True)
    (processed / ".rddac-processed").touch()
    with h5py.File(processed / "0500.h5", "w") as file:
        file["force/data"] = np.ones((600, 8), "f4")
    assert ids_of(processed) == [500]
    batch = next(iter(rddac.RDDACDataLoader(processed, validation_split=0)))
    assert batch["force_data"].shape == (1, 600, 8)
    with pytest.raises(KeyError, match=r"Record 500 .* 'sheet_thickness/data'"):
        ids_of(processed, "sheet-thickness")
    if parent == "download":
        assert ids_of(processed, where=lambda row: row.oil_type == "fine") == [500]
    else:
        with pytest.raises(ValueError, match="`where` needs the CSV"):
            ids_of(processed, where=lambda row: True)


def test_ddacs_gives_timesteps_from_inside_a_full_download(download):
    folder = write_ddacs(download / "simulation")
    with rddac.open_h5(258864, data_dir=folder) as file:
        steps = file["OP10/blank/node_displacement"][()]
    *_, last = rddac.DDACSDataset("springback-minimal", data_dir=folder)
    np.testing.assert_array_equal(last["op10_blank_node_displacement_forming"], steps[2])
    np.testing.assert_array_equal(last["op10_blank_node_displacement_springback"], steps[3])
    batch = next(iter(rddac.RDDACDataLoader(folder, "forming-snapshot", shuffle=False)))
    assert batch.ids == DDACS_IDS
    np.testing.assert_array_equal(batch["op10_blank_node_displacement"][2], steps[2])
    assert ids_of(download) == ON_DISK


def test_a_zip_without_its_last_bytes_is_named(download):
    archive = write_parts(download / "convex.zip", [8999])
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(DamagedRecordError, match=r"convex\.zip"):
        ids_of(download)
    with pytest.raises(DamagedRecordError, match=r"convex\.zip"):
        rddac.open_h5(8999, data_dir=download)


def test_what_is_not_on_disk_is_an_error_and_never_a_download(download):
    manifest = download / "metadata.json"
    for call in (
        lambda: rddac.load(data_dir="dta"),
        lambda: rddac.RDDACDataset("force-curve", data_dir="dta"),
        lambda: rddac.RDDACDataset("force-curve", manifest, "dta"),
        lambda: rddac.open_h5(0, data_dir="dta"),
    ):
        with pytest.raises(FileNotFoundError, match=r"no folder .*dta.*rddac download"):
            call()
    with pytest.raises(FileNotFoundError, match="Experiment 1 has no file"):
        rddac.open_h5(1, data_dir=download)
    with pytest.raises(DataError, match="web address"):
        rddac.load("file://metadata.json")
    (download / "h5" / "sample.zip").unlink()
    with pytest.raises(FileNotFoundError, match="download holds no HDF5 file"):
        ids_of(download)


def test_iter_view_raises_at_the_first_record(download):
    records = rddac.iter_view("force-curv", data_dir=download)
    with pytest.raises(ValueError, match="Did you mean 'force-curve'"):
        next(records)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sim_ids": np.array([1500, 0, 0])}, [0, 1500]),
        ({"sim_ids": [], "where": lambda row: True}, []),
        ({"where": lambda row: int(row["index"] == 500)}, [500]),
        (
            {"sim_ids": [0, 500], "where": lambda row: 500 // (1500 - row["index"]) or row.name},
            [500],
        ),
        ({"where": {"blankholder_force": {"min": 300}}}, [1500]),
    ],
)
def test_sim_ids_select_and_then_where_does_without_a_warning(download, options, expected):
    with warnings.catch_warnings(action="error", category=rddac.MissingDataWarning):
        assert ids_of(download, **options) == expected


@pytest.mark.parametrize(("id", "cause"), [(1, "having no file"), (77, "not being in")])
def test_an_id_that_was_asked_for_and_is_missing_is_named(download, id, cause):
    with pytest.warns(rddac.streaming.MissingDataWarning, match=f"{cause} .*: {id}"):
        assert ids_of(download, sim_ids=[0, id]) == [0]


def test_a_part_without_oil_is_named_up_front_and_left_out(download):
    with pytest.warns(rddac.MissingDataWarning, match=r"1 part without oil.*5000"):
        dataset = rddac.RDDACDataset("thickness", data_dir=download)
    assert len(list(dataset)) == 3


def test_a_dataset_with_a_lambda_can_be_pickled(download):
    dataset = rddac.RDDACDataset("force-curve", data_dir=download, where=lambda row: row.has_oil)
    assert len(list(pickle.loads(pickle.dumps(dataset)))) == 3


@pytest.mark.parametrize(
    ("id", "rows", "warned"),
    [(4500, 720, True), (4500, 1140, False), (5000, 700, True), (0, 720, False)],
)
def test_release_1_is_warned_of_and_not_trained_on(tmp_path, caplog, id, rows, warned):
    """The manifest here is release 1.0's, which counts only while part 4500 cannot tell."""
    folder = write_rddac(tmp_path / "data", on_disk=[], listed=[id])
    with h5py.File(folder / f"{id}.h5", "w") as file:
        file["force/data"] = np.zeros((rows, 8), "f4")
    assert ids_of(folder) == [id]
    assert ("release 1.0" in caplog.text) == warned
    caplog.clear()
    is_proven = (id, rows) == (4500, 720)
    rddac.RDDACDataLoader(folder, validation_split=0, allow_release_1=is_proven).warn_of_traps()
    assert ("release 1.0" in caplog.text) == warned
    loader = rddac.RDDACDataLoader(folder, validation_split=0)
    for check in (loader.warn_of_traps, loader.warn_at_inference) if is_proven else ():
        with pytest.raises(ValueError, match=r"release 1\.0.*allow_release_1"):
            check()


def test_an_added_view_picks_rows_and_columns(download, manifest):
    record = own_view(
        download,
        manifest,
        whole="field-map/force_data",
        last=("force_data", -1),
        pair=("force_data", [2, 0]),
        one=("force_data", [2]),
        end=("force_data", [-1]),
        shape="process-parameters/geometry",
    )
    force = stored(0)
    expected = {"whole": force, "last": force[-1], "pair": force[[2, 0]], "one": force[2:3]}
    for name, values in (expected | {"end": force[-1:], "shape": "concave"}).items():
        np.testing.assert_array_equal(record[name], values, strict=True)


@pytest.mark.parametrize(
    ("spec", "error"),
    [
        (["force_data", 0], TypeError),
        *((("force_data", i), TypeError) for i in (True, slice(2), (0, 1), np.int64(0))),
        (("force_data", []), ValueError),
        (("process-parameters/geometry", 0), ValueError),
        ("forces", mlcroissant.ValidationError),
        (("force_data", 1140), IndexError),
        (("force_data", [1140]), IndexError),
    ],
)
def test_a_wrong_field_of_an_added_view_is_refused(download, manifest, spec, error):
    with pytest.raises(error):
        own_view(download, manifest, x=spec)


def test_a_view_of_rows_and_columns_can_be_added_to_the_demo_manifest(download):
    write_manifest(download / "metadata.json")
    demo = rddac.load(data_dir=download)
    record = own_view(download, demo, last=("force_data", -1), oil="process-parameters/oil_type")
    assert (record["last"].shape, record["oil"]) == ((8,), "coarse")


def test_a_view_replaces_one_of_its_name_but_no_other_record_set(download):
    manifest = rddac.load(data_dir=download)
    assert rddac.add_view(manifest, "thickness", {"a": "force_data"}) is manifest
    dataset = rddac.RDDACDataset("thickness", data_dir=download, dataset=manifest)
    assert dataset._field_specs == {"a": ("force/data", None)}
    with pytest.raises(ValueError, match="no view"):
        rddac.add_view(manifest, "field-map", {"a": "force_data"})
    rddac.add_view(manifest, "mixed", {"a": "force_data", "b": "process-parameters/split"})
    with pytest.raises(ValueError, match=r"'b' .* is a table column"):
        rddac.RDDACDataset("mixed", data_dir=download, dataset=manifest)


def test_the_manifests_records_come_from_the_local_files(download):
    manifest = rddac.load(data_dir=download)
    rows = list(manifest.records("process-parameters"))
    assert [row["process-parameters/index"] for row in rows] == [0, 1, 500, 1500, 5000, 8999]
    assert rows[2]["process-parameters/oil_type"] == b"fine"
    first = next(iter(manifest.records("force-curve")))
    np.testing.assert_array_equal(first["force-curve/force_data"], stored(0))
    assert len(rddac.croissant.field_map(manifest)) == 7


def test_a_scan_becomes_the_points_that_have_a_return():
    z, luminescence = np.array([5, 0, 7, 8, 9, 6]), np.array([1, 1, 1, 1, 0, 1])
    cloud = rddac.scan_to_pointcloud(z, luminescence, x_shape=3, y_shape=2)
    expected = np.array([[0, 0, 5], [2, 0, 7], [0, 1, 8], [2, 1, 6]], "f4")
    np.testing.assert_array_equal(cloud, expected, strict=True)
    assert rddac.scan_to_pointcloud(z, None, 3, 2, stride=2).tolist() == [[0, 0, 5], [2, 0, 7]]
    assert len(rddac.scan_to_pointcloud(z, None, 3, 2, drop_invalid=False)) == 6


def test_inspect_h5_prints_datasets_and_attributes(download, capsys):
    rddac.inspect_h5(rddac.open_h5(0, data_dir=download))
    printed = capsys.readouterr().out
    assert "  force/\n" in printed and "    data  (1140, 8) float32" in printed
    assert "@geometry = concave" in printed


def test_the_import_is_light_and_an_export_needs_no_torch(download):
    script = f"""
import sys
import trainrig.datasets.rddac as rddac
assert not {{"torch", "mlcroissant", "pandas"}} & set(sys.modules)
rddac.streaming.export_to_numpy("pointcloud-op10", "out", data_dir={str(download)!r})
assert len(rddac.load_export("out")) == 4 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
