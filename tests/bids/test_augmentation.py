"""Flips, rotation, scaling and intensity changes of the training windows."""

import numpy as np
import pytest

from bids.studies import loader_for, mask_path, save, scan_path
from trainrig import ConfigError

SIZE = np.array([1.0, 1, 2])
INTENSITY = {"module": "datasets.bids", "type": "RandomIntensity", "args": {"fields": "T1w"}}


def monai(name, **args):
    return {"module": "monai.transforms", "type": name, "args": args}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """Scans whose three channels hold each voxel's place, and masks that spell it as a number."""
    root, voxels = tmp_path_factory.mktemp("places"), np.moveaxis(np.indices((20,) * 3), 0, -1)
    for number in (1, 2, 3):
        save(scan_path(root, number), voxels.astype("f4"), np.diag([*SIZE, 1]))
        save(mask_path(root, number), (voxels @ [400, 20, 1]).astype("i2"), np.diag([*SIZE, 1]))
    return root


def windows(root, epoch=0, **args):
    """By id, the scans' windows and the masks'."""
    loader = loader_for(root, **{"window": 6, "repeats": 12, "shuffle": False} | args)
    loader.set_epoch(epoch)
    found = {}
    for batch in loader:
        for id, *pair in zip(batch.ids, batch["T1w"].numpy(), batch["dseg"].numpy(), strict=True):
            found.setdefault(id, []).append(pair)
    return found


def each(found):
    return [pair for pairs in found.values() for pair in pairs]


def assert_the_mask_follows(image, mask):
    spelled = np.stack([mask // 400, mask // 20 % 20, mask % 20], axis=-1)
    assert np.abs(spelled - image).max() <= 0.5001


def test_a_window_is_rotated_and_scaled_in_millimetres_and_its_mask_with_it(places):
    settings = {"rotation": [0, 20, 0], "scaling": 0.2, "warped": 1, "voxel_size": SIZE.tolist()}
    angles, scales = [], []
    for image, mask in each(windows(places, **settings)):
        assert_the_mask_follows(image, mask)
        steps = np.stack([image[3, 2, 2], image[2, 3, 2], image[2, 2, 3]]) - image[2, 2, 2]
        in_mm = steps * SIZE / SIZE[:, None]
        scales.append(1 / in_mm[1, 1])
        angles.append(np.degrees(np.arctan2(in_mm[0, 2], in_mm[0, 0])))
        np.testing.assert_allclose(in_mm @ in_mm.T * scales[-1] ** 2, np.eye(3), atol=1e-4)
    assert -20 <= min(angles) < -10 < 10 < max(angles) <= 20
    assert 0.8 <= min(scales) < 0.9 < 1.1 < max(scales) <= 1.2


def test_only_the_axes_in_mirror_are_flipped(places):
    directions = set()
    for image, mask in each(windows(places, mirror=[0, 2])):
        assert_the_mask_follows(image, mask)
        directions.add(tuple(image[1, 1, 1] - image[0, 0, 0]))
    assert directions == {(i, 1, k) for i in (-1, 1) for k in (-1, 1)}


@pytest.mark.parametrize("change", ["gamma", "contrast", "shift", "noise"])
def test_each_intensity_change_keeps_to_its_limit_and_leaves_the_mask(places, change):
    args = {"fields": "T1w", "chance": 1, "gamma": 0, "contrast": 0, "shift": 0, "noise": 0}
    changed = windows(places, augment=[INTENSITY | {"args": args | {change: 0.2}}])
    sizes = []
    for (image, mask), (plain, its_mask) in zip(each(changed), each(windows(places)), strict=True):
        np.testing.assert_array_equal(mask, its_mask)
        new, old = image[..., 0], plain[..., 0]
        sizes.append(
            {
                "gamma": np.log((new[2, 0, 0] - old.min()) / 5) / np.log(2 / 5) - 1
                if change == "gamma"
                else None,
                "contrast": new.std() / old.std() - 1,
                "shift": (new - old).mean() / old.std(),
                "noise": (new - old).std() / old.std(),
            }[change]
        )
    assert 0.15 < np.abs(sizes).max() < 0.23


@pytest.mark.parametrize(
    "settings",
    [
        {"mirror": [0], "rotation": 15, "scaling": 0.1, "augment": [INTENSITY]},
        {"augment": [monai("RandGaussianNoised", keys=["T1w"], prob=1.0)]},
    ],
)
def test_the_draws_follow_from_seed_epoch_and_id_alone(places, settings):
    settings = settings | {"repeats": 3}
    expected = windows(places, **settings)["sub-02"]
    elsewhere = {"where": {"subject": ["02", "03"]}, "batch_size": 2, "num_workers": 2}
    np.testing.assert_equal(windows(places, **settings | elsewhere)["sub-02"], expected)
    for other in (windows(places, 1, **settings), windows(places, seed=1, **settings)):
        assert not np.array_equal(other["sub-02"][0][0], expected[0][0])


def test_monais_transforms_move_scan_and_mask_together(places):
    keys = ["T1w", "dseg"]
    steps = [
        monai("RandSpatialCropSamplesd", keys=keys, roi_size=5, num_samples=1),
        monai("RandRotate90d", keys=keys, prob=0.5),
    ]
    pairs = each(windows(places, window=None, repeats=4, augment=steps))
    for image, mask in pairs:
        assert (image.shape, mask.dtype) == ((5, 5, 5, 3), np.int16)
        assert_the_mask_follows(image, mask)
    assert len({tuple(image[1, 0, 0] - image[0, 0, 0]) for image, _ in pairs}) > 1


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (monai("RandFlipd", keys=["T1W"]), "Did you mean 'T1w'"),
        (monai("RandFlip"), "not a subclass of MapTransform"),
        (monai("RandRotated", keys=["dseg"], range_x=1.0, prob=1.0), "mode nearest"),
        (monai("RandSpatialCropSamplesd", keys=["T1w"], roi_size=2, num_samples=2), "2 windows"),
    ],
)
def test_a_monai_transform_that_does_not_fit_gets_advice(places, step, advice):
    with pytest.raises(ConfigError, match=advice):
        windows(places, augment=[step])
