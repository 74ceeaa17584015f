"""Units, affines and voxel sizes, as other tools write them."""

import nibabel
import numpy as np
import pytest
from nibabel.eulerangles import euler2mat

from bids.studies import OBLIQUE, loader_for, mask_path, save, scan_path, whole, write_study
from support import ROOT, run
from trainrig import ConfigError, DataError


def write_pair(root, scan_affine, mask_affine, units=("mm", "mm"), qform_only=False):
    values = np.arange(120, dtype="i2").reshape(4, 5, 6) % 3
    paths = scan_path(root, 1), mask_path(root, 1)
    for path, affine, unit in zip(paths, (scan_affine, mask_affine), units, strict=True):
        image = nibabel.Nifti1Image(values, affine)
        image.header.set_xyzt_units(unit, "sec")
        if qform_only and path == paths[1]:
            image.set_qform(affine, "scanner")
            image.set_sform(None, 0)
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(image, path)
    return root


def grid(unit=1.0, shift=0.0, angles=(0.3, 0.2, 0.1)):
    """Voxels of 1 x 2 x 5 mm, in a unit of `unit` mm."""
    matrix = euler2mat(*angles) * [1, 2, 5]
    return nibabel.affines.from_matvec(matrix / unit, (np.array([-90, 120, 70]) + shift) / unit)


def test_a_mask_that_nibabel_saved_as_uint8_with_a_slope_has_its_labels(tmp_path):
    labels = np.resize([0.0, 2, 12], (4, 5, 6))
    write_pair(tmp_path, np.eye(4), np.eye(4))
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4), dtype="u1"), mask_path(tmp_path, 1))
    assert np.abs(whole(mask_path(tmp_path, 1)) - labels).max() > 0.02
    np.testing.assert_array_equal(next(iter(loader_for(tmp_path)))["dseg"][0], labels)


@pytest.mark.parametrize("values", [[0, 0.3, 1], [0, 300, 1035]])
def test_probabilities_and_labels_that_a_slope_has_lost_are_no_mask(tmp_path, values):
    write_pair(tmp_path, np.eye(4), np.eye(4))
    image = nibabel.Nifti1Image(
        np.resize(np.array(values, float), (4, 5, 6)), np.eye(4), dtype="u1"
    )
    nibabel.save(image, mask_path(tmp_path, 1))
    with pytest.raises(DataError, match="is not a mask"):
        len(loader_for(tmp_path))


@pytest.mark.parametrize(("name", "unit"), [("meter", 1e3), ("micron", 1e-3)])
def test_sizes_and_tolerances_are_in_millimetres_whatever_the_unit(tmp_path, name, unit):
    for mask, its_unit in ((grid(unit, 5e-4), name), (grid(), "mm"), (grid(unit), "unknown")):
        loader = loader_for(write_pair(tmp_path, grid(unit), mask, (name, its_unit)))
        assert loader.args_for_other_data()["voxel_size"] == [1, 2, 5]
    with pytest.raises(DataError, match=r"differ by up to 0\.5 mm"):
        len(loader_for(write_pair(tmp_path, grid(unit), grid(unit, 0.5), (name, name))))


def test_a_mask_with_only_a_qform_fits_its_oblique_scan(tmp_path):
    worst = 0
    for short_of_half_a_turn in (1e-4, 5e-4, 1e-3, 2e-3, 0.01, 1):
        affine = grid(angles=(np.pi - short_of_half_a_turn, 0.2, 0))
        assert len(loader_for(write_pair(tmp_path, affine, affine, qform_only=True))) == 1
        worst = max(worst, np.abs(nibabel.load(mask_path(tmp_path, 1)).affine - affine).max())
    assert worst > 1e-3
    write_pair(tmp_path, grid(), grid(angles=(0.301, 0.2, 0.1)), qform_only=True)
    with pytest.raises(DataError, match="different grids"):
        len(loader_for(tmp_path))


@pytest.mark.parametrize("size", [(1, 1, 1), (0.5, 2, 1), (1.5, 0.8, 3)])
def test_training_windows_have_the_models_voxel_size(tmp_path, size):
    """The scan's value is x + 10 y + 100 z in mm, so a window's steps show its voxel size."""
    x, y, z = np.meshgrid(*(np.arange(0, 24, step) for step in size), indexing="ij")
    save(scan_path(tmp_path, 1), (x + 10 * y + 100 * z).astype("f4"), np.diag([*size, 1]))
    save(mask_path(tmp_path, 1), (x > 12).astype("u1"), np.diag([*size, 1]))
    loader = loader_for(tmp_path, window=4, voxel_size=[2, 2, 3], resample=True, repeats=4)
    windows = next(iter(loader))["T1w"].numpy()
    for axis, step in enumerate([2, 20, 300], 1):
        np.testing.assert_allclose(np.diff(windows, axis=axis), step, rtol=1e-3)


def test_a_header_whose_sizes_cannot_be_meant_is_refused(tmp_path):
    settings = {"window": 4, "voxel_size": [1, 2, 5], "resample": True}
    with pytest.raises(DataError, match=r"1e\+03 x 2e\+03 x 5e\+03 mm.*unit in its header"):
        len(loader_for(write_pair(tmp_path, grid(), grid(), ("meter", "meter")), **settings))
    write_pair(tmp_path, grid(), grid(), ("micron", "micron"))
    with pytest.raises(DataError, match=r"0\.001 x 0\.002 x 0\.005 mm in 1 scan \(sub-01\)"):
        loader_for(tmp_path, **settings).warn_of_traps()
    with pytest.raises(ConfigError, match="voxel_size: resample needs one"):
        loader_for(tmp_path, window=4, resample=True)


def test_training_on_several_voxel_sizes_needs_resampling(tmp_path):
    write_study(tmp_path, 3)
    for path in (scan_path(tmp_path, 3), mask_path(tmp_path, 3)):
        save(path, whole(path), OBLIQUE * [1, 1, 1.2, 1])
    with pytest.raises(DataError, match=r"1 scan \(sub-03\).*resample=true"):
        loader_for(tmp_path).warn_of_traps()


def test_a_stored_model_takes_a_scan_of_another_voxel_size_only_if_it_is_resampled():
    model = f"run={ROOT / 'tests/stored/formats-v1/bids/run'}"
    save("coarse.nii", np.arange(960, dtype="i2").reshape(8, 10, 12), np.diag([3.0, 3, 3, 1]))
    arguments = ("infer", model, "data=coarse.nii", "out=out", "report=false")
    run(*arguments).refused("3 x 3 x 3 mm in 1 scan", "resample=true")
    run(*arguments, "data_loader.args.resample=true").ok()
    assert whole("out/derivatives/trainrig/coarse_dseg.nii.gz").shape == (8, 10, 12)


def test_a_loose_file_named_as_another_contrast_is_refused(tmp_path):
    def ids(name, **args):
        path = save(tmp_path / name, np.ones((2, 2, 2), "i2"))
        return loader_for(path, target=None, split_by=None, **args).ids

    assert ids("sub-01_stripped.nii") == ["sub-01"]
    assert ids("sub-02_FLAIR.nii", references={"T1w": {"suffix": "FLAIR"}}) == ["sub-02"]
    with pytest.raises(DataError, match="named as a FLAIR, but the model takes a T1w"):
        ids("sub-02_FLAIR.nii")
