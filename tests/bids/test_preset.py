"""`data_loader=bids` from the command line, on synthetic phantoms."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import safetensors.numpy

import trainrig
from bids.studies import mask_path, scan_path, whole
from support import Command, read_json, read_rows, run
from trainrig.datasets.bids import BIDSDataset, BIDSReference

TINY = ["data_loader=bids", "model=unet", "model.args.channels=[8,8]", "data_loader.args.repeats=4"]
TINY += ["lr_scheduler=none", "optimizer.args.lr=0.03", "trainer.threads=1"]


def weights(folder):
    return safetensors.numpy.load_file(Path(folder, "model/weights.safetensors"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Five phantoms in `demo`, and in `run` two epochs on three of them."""
    home = tmp_path_factory.mktemp("bids")
    run("demo", "bids", home / "demo", "--records", 5).ok()
    train(home, "trainer.epochs=2", to=home / "run")
    return home


def train(home, *more, to):
    return run(
        "train", *TINY, f"data_loader.args.data_dir={home}/demo", *more, f"run_dir={to}"
    ).ok()


@pytest.fixture(scope="module")
def inferred(home):
    """The model alone, on three subjects: as in training, turned, and without a mask."""
    new = shutil.copytree(home / "demo", home / "new", ignore=shutil.ignore_patterns("sub-0[45]"))
    shutil.rmtree(new / "derivatives/labels/sub-03")
    turn = nibabel.orientations.axcodes2ornt("SLP")
    for path_of in (scan_path, mask_path):
        nibabel.save(nibabel.load(path_of(new, 2)).as_reoriented(turn), path_of(new, 1))
    model = shutil.copytree(home / "run/model", home / "alone")
    run("infer", f"run={model}", f"data={new}", f"out={home / 'out'}").ok()
    masks = BIDSDataset.open(home / "out").images(BIDSReference("dseg", scope="trainrig"))
    return {int(mask.entities["subject"]): mask for mask in masks}


def test_a_run_follows_the_datas_split_and_reports_each_class_beside_the_baseline(home):
    assert read_json(home / "run/splits.json") == {
        "train": ["sub-01", "sub-04", "sub-05"],
        "val": ["sub-02"],
        "test": ["sub-03"],
    }
    record = read_json(home / "run/run.json")
    assert record["data"]["synthetic"]
    baseline = record["scores"]["test"]["baselines"]["intensity_threshold"]
    assert baseline["dice_3"] < 0.5 < baseline["dice_2"]
    page = (home / "run/report.html").read_text(encoding="utf-8")
    for words in ("sub-03: the lowest Dice", "Dice per class", "intensity threshold", "lesion"):
        assert words in page


def test_each_mask_is_a_derivative_on_its_scans_grid(home, inferred):
    assert list(inferred) == [1, 2, 3]
    for number, mask in inferred.items():
        scan, written = nibabel.load(scan_path(home / "new", number)), nibabel.load(mask.path)
        assert (written.shape, written.get_data_dtype()) == (scan.shape, np.uint8)
        np.testing.assert_array_equal(written.affine, scan.affine)
        assert written.header["qform_code"] == scan.header["qform_code"]
        source = scan_path("", number).as_posix()
        assert mask.metadata["Sources"] == [f"bids:source:{source}"]
        assert "3\tlesion" in mask.nearest(".tsv").read_text()
    description = read_json(home / "out/derivatives/trainrig/dataset_description.json")
    assert description["DatasetType"] == "derivative"


def test_a_turned_scan_and_predict_give_the_same_labels(home, inferred):
    expected = whole(inferred[2].path)
    assert len(np.unique(expected)) > 1
    turned_back = nibabel.as_closest_canonical(nibabel.load(inferred[1].path))
    np.testing.assert_array_equal(turned_back.dataobj, expected)
    scans = [{"T1w": whole(scan_path(home / "demo", number))} for number in (2, 3)]
    predicted = trainrig.load_model(home / "alone").predict(scans)["prediction"]
    np.testing.assert_array_equal(predicted[0], expected)
    np.testing.assert_array_equal(predicted[1], whole(inferred[3].path))


def test_scores_are_those_of_the_written_masks_and_leave_out_scans_without_one(home, inferred):
    predicted, true = whole(inferred[2].path), whole(mask_path(home / "demo", 2))
    dice = [
        2 * ((predicted == n) & (true == n)).sum() / ((predicted == n).sum() + (true == n).sum())
        for n in (1, 2, 3)
    ]
    metrics, rows = read_json(home / "out/metrics.json"), read_rows(home / "out/predictions.csv")
    assert [metrics["metrics"][f"dice_{n}"] for n in (1, 2, 3)] == pytest.approx(dice)
    in_training = read_json(home / "run/run.json")["scores"]["val"]["metrics"]["dice"]
    assert metrics["metrics"]["dice"] == in_training == pytest.approx(np.mean(dice))
    assert [(row["id"], bool(row["dice"])) for row in rows] == [
        ("sub-01", True),
        ("sub-02", True),
        ("sub-03", False),
    ]
    assert int(rows[1]["voxels_2"]) == (predicted == 2).sum()


def test_a_loose_file_gets_the_mask_that_it_gets_in_its_folder(home, inferred):
    shutil.copy(scan_path(home / "new", 1), "my scan.v2.nii.gz")
    run("infer", f"run={home / 'run'}", "data=my scan.v2.nii.gz", "out=out", "report=false").ok()
    written = Path("out/derivatives/trainrig/my scan.v2_dseg.nii.gz")
    assert written.read_bytes() == inferred[1].path.read_bytes()
    sidecar = read_json("out/derivatives/trainrig/my scan.v2_dseg.json")
    assert sidecar["Sources"] == ["bids:source:my%20scan.v2.nii.gz"]
    assert [row["id"] for row in read_rows("out/predictions.csv")] == ["my scan.v2"]


def test_a_resumed_run_equals_an_unbroken_one(home):
    train(home, "trainer.epochs=1", "report=false", to="run")
    run("train", "resume=run", "trainer.epochs=2").ok()
    for name in ("model/weights.safetensors", "metrics.jsonl"):
        assert Path("run", name).read_bytes() == (home / "run" / name).read_bytes()


@pytest.mark.slow
def test_data_without_masks_is_segmented_and_the_inference_verifies(home):
    shutil.copytree(home / "demo", "raw", ignore=shutil.ignore_patterns("derivatives", "*.tsv"))
    run("infer", f"run={home / 'run'}", "data=raw", "out=out", "task.args.overlap=0").ok()
    assert read_json("out/metrics.json")["metrics"] == {}
    assert len(list(Path("out").rglob("*_dseg.nii.gz"))) == 5
    run("verify", "out").ok()


@pytest.mark.slow
def test_a_window_that_the_model_cannot_halve_is_refused(home):
    settings = [f"data_loader.args.data_dir={home}/demo", "data_loader.args.window=30"]
    run("train", "data_loader=bids", "model=unet", *settings).refused(
        "data_loader.args.window", "multiples of 4"
    )


@pytest.mark.slow
def test_two_ranks_train_as_one_does(home):
    for ranks in (1, 2):
        train(home, "optimizer=sgd", "trainer.epochs=1", f"trainer.devices={ranks}", to=ranks)
    for name, expected in weights("1").items():
        np.testing.assert_allclose(weights("2")[name], expected, atol=1e-5)


@pytest.mark.slow
def test_the_preset_segments_unseen_phantoms_with_a_dice_of_0_9():
    Command("train", "data_loader=bids", "model=unet", "run_dir=run").finish(1100).ok()
    scores = read_json("run/run.json")["scores"]["test"]
    assert scores["metrics"]["dice"] >= 0.9
    assert scores["baselines"]["intensity_threshold"]["dice"] < 0.75
