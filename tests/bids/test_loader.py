"""`BIDSDataLoader`: what reaches a model."""

import shutil

import nibabel
import numpy as np
import pytest

from bids.studies import OBLIQUE, loader_for, mask_path, save, scan_path, whole, write
from trainrig import ConfigError, DataError
from trainrig.tasks.segmentation import class_of_each_bin, dice_by_label


def windows(loader, epoch=0):
    loader.set_epoch(epoch)
    return [(batch.ids, batch["T1w"].tolist(), batch["dseg"].tolist()) for batch in loader]


def test_training_gets_matching_windows_and_validation_whole_volumes(study):
    loader = loader_for(study, window=[4, 6, 2], repeats=3, batch_size=5, validation_split=2)
    seen = set()
    for batch in loader:
        for id, image, mask in zip(batch.ids, batch["T1w"], batch["dseg"], strict=True):
            inside = np.isin(whole(scan_path(study, int(id[4:]))), image)
            assert image.shape == (4, 6, 2)
            assert mask.ravel().tolist() == whole(mask_path(study, int(id[4:])))[inside].tolist()
            seen.add(image[0, 0, 0].item())
    assert (len(loader), len(seen)) == (3, 12)
    for batch in loader.split_validation():
        (id,) = batch.ids
        np.testing.assert_array_equal(batch["T1w"][0], whole(scan_path(study, int(id[4:]))))


def test_windows_change_with_the_epoch_but_not_with_workers_or_cache(study, caplog):
    expected = windows(loader_for(study, window=4, repeats=2))
    assert windows(loader_for(study, window=4, repeats=2), 1) != expected
    assert windows(loader_for(study, window=4, repeats=2, num_workers=2)) == expected
    uncached = loader_for(study, window=4, repeats=2, cache_gb=0)
    assert windows(uncached) == expected
    uncached.warn_of_traps()
    assert "not in the cache" in caplog.text


def test_foreground_windows_hold_a_label_and_small_volumes_are_padded(study):
    labelled = [
        np.mean([mask.any() for batch in loader for mask in batch["dseg"]])
        for loader in (loader_for(study, window=2, repeats=9, foreground=f) for f in (1, 0))
    ]
    assert labelled[0] == 1
    assert labelled[1] < 0.5
    assert next(iter(loader_for(study, window=16)))["T1w"].shape == (6, 16, 16, 16)


def test_a_subjects_scans_stay_on_one_side_and_tables_filter_them(tmp_path):
    for sub, ses in np.ndindex(6, 3):
        stem = f"sub-{sub}/ses-{ses}/anat/sub-{sub}_ses-{ses}"
        save(tmp_path / f"{stem}_T1w.nii", np.ones((2, 2, 2), "i2"))
        save(tmp_path / f"derivatives/a/{stem}_dseg.nii", np.ones((2, 2, 2), "u1"))
    rows = "".join(f"sub-{n}\t{age}\n" for n, age in enumerate([20, "n/a", 30, 40, 50, 10]))
    write(tmp_path, "participants.tsv", f"participant_id\tage\n{rows}")
    loader = loader_for(tmp_path, validation_split=0.5, where={"age": {"min": 18}})
    sides = [{id[:5] for id in part.ids} for part in (loader, loader.split_validation())]
    assert sorted([*sides[0], *sides[1]]) == ["sub-0", "sub-2", "sub-3", "sub-4"]
    assert len(loader.ids) == 6


def test_scans_in_another_orientation_are_turned_to_the_first_ones(study):
    turn = nibabel.orientations.axcodes2ornt("ILA")
    expected = whole(scan_path(study, 2)), whole(mask_path(study, 2))
    for path in (scan_path(study, 2), mask_path(study, 2)):
        nibabel.save(nibabel.load(path).as_reoriented(turn), path)
    batch = list(loader_for(study, shuffle=False))[1]
    np.testing.assert_array_equal((batch["T1w"][0], batch["dseg"][0]), expected)


def test_a_gain_and_an_offset_make_no_difference_after_normalising(study):
    shutil.copy(mask_path(study, 1), mask_path(study, 2))
    save(scan_path(study, 2), whole(scan_path(study, 1)), scale=(37, -500))
    step = {"module": "datasets.bids", "type": "NormaliseIntensity", "args": {"fields": "T1w"}}
    first, second, *_ = (b["T1w"] for b in loader_for(study, transforms=[step], shuffle=False))
    np.testing.assert_allclose(first, second, atol=1e-4)
    brighter_half = first.ravel()[660:].numpy()
    np.testing.assert_allclose([brighter_half.mean(), brighter_half.std()], [0, 1], atol=1e-4)


def test_several_inputs_are_joined_and_a_fourth_axis_holds_channels(study):
    for number in range(1, 7):
        scan = whole(scan_path(study, number))
        path = study / f"sub-0{number}/dwi/sub-0{number}_dwi.nii"
        save(path, np.stack([scan, -scan], axis=-1))
    loader = loader_for(study, inputs=["T1w", "b"], references={"b": {"suffix": "dwi"}}, window=4)
    batch = next(iter(loader))
    np.testing.assert_array_equal(batch["b"], np.stack([batch["T1w"], -batch["T1w"]], axis=-1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s, m: save(m, whole(m)[1:]), r"different grids.*\(12, 12, 9\) and \(11, 12, 9\)"),
        (
            lambda s, m: save(m, whole(m), OBLIQUE * [[-1], [1], [1], [1]]),
            "different grids.*affine",
        ),
        (lambda s, m: save(m, whole(m) / 4), "sub-02_dseg.nii.gz is not a mask"),
        (lambda s, m: save(s, whole(s) * np.nan), "'T1w' is empty, NaN or infinite"),
        (lambda s, m: save(s, np.stack([whole(s)] * 2, -1)), "has 2 volumes, but 'T1w' takes 1"),
        (lambda s, m: s.write_bytes(s.read_bytes()[:-20]), "sub-02_T1w.nii.gz is cut short"),
    ],
)
def test_a_damaged_scan_is_refused_or_skipped(study, change, cause):
    change(scan_path(study, 2), mask_path(study, 2))
    with pytest.raises(DataError, match=f"scan sub-02: .*{cause}"):
        len(loader_for(study))
    assert loader_for(study, on_error="skip").ids == [f"sub-0{n}" for n in (1, 3, 4, 5, 6)]


def test_all_that_is_left_out_or_odd_is_named(study, caplog):
    mask_path(study, 1).unlink()
    scan_path(study, 2).unlink()
    scan_path(study, 3).unlink()
    scan_path(study, 3).symlink_to("unfetched")
    for path in (scan_path(study, 6), mask_path(study, 6)):
        save(path, 7 * whole(path), OBLIQUE * [2, 1, 1, 1])
    write(
        study,
        "participants.tsv",
        "participant_id\tsplit\n"
        + "".join(f"sub-0{n}\t{'val' if n == 6 else 'train'}\n" for n in range(1, 7)),
    )
    loader = loader_for(study, validation_split="official", any_voxel_size=True)
    loader.warn_of_traps()
    assert loader.ids == ["sub-04", "sub-05"]
    assert loader.source.ids[loader.selection.absent].tolist() == ["sub-03"]
    assert "1 scan without a dseg: sub-01" in caplog.text
    assert "1 mask without a scan: sub-02_dseg" in caplog.text
    assert "val split has labels of 'dseg' that no training scan has: 7, 14" in caplog.text
    assert "mm in 1 scan (sub-06)." in caplog.text


def test_masks_from_two_pipelines_need_a_choice(study):
    shutil.copytree(study / "derivatives/labels", study / "derivatives/second")
    with pytest.raises(DataError, match=r"ambiguous for sub-01.*labels/.*second/"):
        loader_for(study)
    assert len(loader_for(study, references={"dseg": {"scope": "second"}}).ids) == 6


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ({"target": "mask"}, "values of suffix there are: dseg"),
        ({"inputs": ["FLAIR"]}, "values of suffix there are: T1w"),
        ({"references": {"dsge": {}}}, "Did you mean 'dseg'"),
        ({"orientation": "RAL"}, "one each of"),
        ({"window": [4, 4]}, "window"),
        ({"data_dir": "nowhere"}, "there is no folder"),
    ],
)
def test_a_wrong_argument_gets_advice(study, args, advice):
    with pytest.raises((ConfigError, DataError), match=advice):
        loader_for(study, **args)


def test_a_loose_file_is_one_scan_and_cannot_train(study):
    path = shutil.copy(scan_path(study, 2), study / "sub-02_ses-a_T1w.nii.gz")
    assert loader_for(path, target=None, split_by=None).ids == ["sub-02_ses-a"]
    with pytest.raises(ConfigError, match="Training needs a BIDS folder"):
        loader_for(path)
    with pytest.raises(DataError, match="one image, but the model needs T1w, FLAIR"):
        loader_for(path, inputs=["T1w", "FLAIR"], target=None)
    with pytest.raises(DataError, match="neither a BIDS folder nor"):
        loader_for(study / "participants.tsv", target=None)


def test_dice_and_thresholds_agree_with_a_count_by_hand():
    predicted, mask = np.array([1, 1, 1, 0, 2, 0]), np.array([1, 1, 0, 0, 0, 5])
    assert dice_by_label(predicted, mask) == {1: 4 / 5, 2: 0, 5: 0}
    # Class 2 is outnumbered in its bin, and still gains most from claiming it.
    counts = np.array([[90, 1, 0, 50, 6], [0, 20, 30, 1, 0], [0, 0, 0, 0, 4]])
    assert class_of_each_bin(counts).tolist() == [0, 1, 1, 0, 2]
