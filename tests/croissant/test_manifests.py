"""A manifest and its table, on the GunPoint recordings."""

import io
import json
import shutil
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from support import read_json, read_rows, series_args, shared_data, write_rows
from trainrig import DataError
from trainrig.datasets.croissant import CroissantDataLoader
from trainrig.datasets.croissant.manifest import read_manifest


@pytest.fixture
def gunpoint(tmp_path):
    return shutil.copytree(
        shared_data("gunpoint"), tmp_path / "data", copy_function=shutil.copyfile
    )


def loader(folder, view="series"):
    return CroissantDataLoader(folder, view, inputs="signal", target="label", validation_split=0)


def replace_in(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.parametrize("view", ["series", {"signal": "field-map/signal"}])
def test_batches_hold_each_recording_with_its_label(view):
    folder = shared_data("gunpoint")
    training = loader(folder, view)
    assert (len(training.ids), len(training.split_test().ids)) == (50, 150)
    batch, rows = next(iter(training)), read_rows(folder / "process_parameters.csv")
    assert batch["label"].tolist() == [rows[id]["label"] for id in batch.ids]
    with zipfile.ZipFile(folder / "h5" / "series.zip") as archive:
        file = h5py.File(io.BytesIO(archive.read(f"{batch.ids[0]:04d}.h5")))
    np.testing.assert_array_equal(batch["signal"][0], file["signal/data"])


@pytest.mark.parametrize("name", ["rddac", "ddacs", "gunpoint"])
def test_a_cached_manifest_is_the_one_that_was_read(name):
    path = shared_data(name) / "metadata.json"
    read, cached = read_manifest(path), read_manifest(path, cache_gb=1)
    assert read.views and repr(cached) == repr(read)


def test_a_manifest_is_validated_again_only_once_it_changes(gunpoint):
    loader(gunpoint)
    program = (
        "import sys; from trainrig.datasets.croissant import CroissantDataLoader\n"
        "assert len(CroissantDataLoader(sys.argv[1], 'series').source) == 200\n"
        "assert 'mlcroissant' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, gunpoint], check=True)
    replace_in(gunpoint / "metadata.json", '"regex": "signal/data"', '"regex": "signal/gone"')
    assert loader(gunpoint).source.view["signal"].path == "signal/gone"


def test_a_manifest_with_a_bom_and_crlf_reads_the_same(gunpoint):
    path = gunpoint / "metadata.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert len(loader(gunpoint).source) == 200


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"column": "label"', '"column": "lable"', "column 'lable'.*Did you mean 'label'"),
        ('"@id": "field-map/signal"\n', '"@id": "field-map/gone"\n', "field-map/gone"),
        ('"regex": "signal/data"', '"regex": "signal/gone"', "No HDF5 file .* 'signal/gone'"),
        ('"h5/series.zip"', '"../series.zip"', "'../series.zip', which lies outside"),
        ('"contentUrl": "process', '"contentUrl": "/etc/process', "lies outside the data folder"),
        ('"recordSet": [', '"recordSet": [[', "metadata.json, line .* broken or cut short"),
    ],
)
def test_a_wrong_entry_of_the_manifest_is_named(gunpoint, old, new, message):
    replace_in(gunpoint / "metadata.json", old, new)
    with pytest.raises(DataError, match=message):
        len(loader(gunpoint))


def test_a_manifest_that_is_cut_short_is_named(gunpoint):
    path = gunpoint / "metadata.json"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DataError, match=r"metadata\.json, line \d+: .*cut short"):
        loader(gunpoint)


def test_a_context_in_another_document_is_not_fetched(gunpoint):
    path = gunpoint / "metadata.json"
    path.write_text(json.dumps(read_json(path) | {"@context": (gunpoint / "c.json").as_uri()}))
    with pytest.raises(DataError, match="@context"):
        loader(gunpoint)


def test_a_split_is_read_in_any_case_but_not_misspelt(series):
    replace_in(series / "table.csv", "train", "Train ")
    assert len(CroissantDataLoader(**series_args(series)).ids) == 32
    replace_in(series / "table.csv", "blue,0,Train ", "blue,0,trian")
    with pytest.raises(DataError, match=r"table\.csv, line 4.*'trian'"):
        len(CroissantDataLoader(**series_args(series)))


def test_ids_that_match_no_file_are_shown_in_both_forms(series):
    rows = read_rows(series / "table.csv")
    write_rows(series / "table.csv", [row | {"index": f"part-{row['index']}"} for row in rows])
    with pytest.raises(DataError, match=r"\(part-0, .*\(0, .*such as .*0\.h5"):
        CroissantDataLoader(**series_args(series))


def test_text_in_a_column_of_numbers_is_refused_only_if_it_is_used(series):
    rows = read_rows(series / "table.csv")
    rows[3]["height"] = "12 mm"
    write_rows(series / "table.csv", rows)
    assert len(CroissantDataLoader(**series_args(series, target="label")).ids) == 32
    with pytest.raises(DataError, match=r"line 5: '12 mm' in column 'height'"):
        len(CroissantDataLoader(**series_args(series)))
