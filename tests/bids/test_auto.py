"""`model=auto` on scans: what it plans, and what the planned model does."""

import nibabel
import numpy as np
import pytest
import torch
import yaml

import trainrig
from bids.studies import mask_path, save, scan_path, whole
from support import read_json, read_rows, run
from trainrig.config.schema import SchedulerSpec, TrainConfig
from trainrig.data.volumes import strays
from trainrig.models import ResidualUNet
from trainrig.training.optimizer import Monitor, Schedule
from trainrig.training.rules import Facts, choose


def write_balls(root, sizes, length=(24, 24, 24), balls=((1, (0, 0, 0)),), air=0):
    """A scan of `length` mm for each voxel size, with (label, centre) balls of 4 mm radius."""
    random = np.random.default_rng(0)
    for number, size in enumerate(sizes, 1):
        axes = [np.arange(s / 2, mm, s) - mm / 2 for s, mm in zip(size, length, strict=True)]
        places = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1) + random.uniform(-1, 1, 3)
        mask = np.zeros(places.shape[:3], "u1")
        for label, centre in balls:
            mask[np.linalg.norm(places - centre, axis=-1) < 4] = label
        scan = np.where(mask, 100, air) + random.integers(10, size=mask.shape)
        save(scan_path(root, number, ".nii"), scan.astype("i2"), np.diag([*size, 1]))
        save(mask_path(root, number), mask, np.diag([*size, 1]))
    return root


def plan_for(root, trained=None, **given):
    args = {"data_dir": str(root), "inputs": ["T1w"], "target": "dseg", "validation_split": 0}
    loader = {"module": "datasets.bids", "type": "BIDSDataLoader", "args": args | given}
    config = TrainConfig.parse(
        {
            "data_loader": loader,
            "model": {"module": "trainrig.models", "type": "Auto"},
            "task": {"module": "trainrig.tasks", "type": "Segmentation"},
            "optimizer": {"module": "torch.optim", "type": "AdamW"},
        }
    )
    by_user = {f"data_loader.args.{key}" for key in given}
    settings = choose(Facts(config, by_user, trainrig.build_loader(loader), trained)).settings
    return settings["data_loader.args"] | settings["model"]["args"] | settings


def test_voxel_size_window_and_depth_follow_the_median_scan(tmp_path):
    write_balls(tmp_path, [(1, 1, 1), (1, 1, 1), (2, 2, 2)], length=(36, 20, 10))
    plan = plan_for(tmp_path)
    assert (plan["voxel_size"], plan["window"]) == ([1, 1, 1], [32, 20, 10])
    assert plan["strides"] == [[2, 2, 2], [2, 2, 1], [2, 1, 1]]
    assert [step["type"] for step in plan["transforms"]] == ["NormaliseIntensity"]
    assert plan_for(tmp_path, window=8)["strides"] == [[2, 2, 2]]
    assert plan_for(tmp_path, voxel_size=[2, 2, 2])["window"] == [16, 10, 5]


def test_thick_slices_are_neither_halved_nor_tilted_and_a_large_scan_is_cut(tmp_path):
    plan = plan_for(write_balls(tmp_path, [(1, 1, 4)], length=(128, 128, 96)))
    assert plan["strides"][:3] == [[2, 2, 1], [2, 2, 1], [2, 2, 2]]
    assert plan["kernels"][:3] == [[3, 3, 1], [3, 3, 1], [3, 3, 3]]
    assert (plan["rotation"], plan["window"]) == ([0, 0, 15], [80, 80, 20])


def test_ct_is_clipped_to_the_range_of_its_labels(tmp_path):
    (step,) = plan_for(write_balls(tmp_path, [(1, 1, 1)], air=-1000))["transforms"]
    assert (step["type"], step["args"]["low"], step["args"]["high"]) == ("ClipIntensity", 100, 109)


@pytest.mark.parametrize(
    ("balls", "mirror", "one_piece"),
    [
        ([(1, (0, -6, 0)), (2, (0, 6, 0))], [0], [1, 2]),
        ([(1, (-6, 0, 0)), (2, (6, 0, 0))], [], [1, 2]),
        ([(1, (-6, 0, 0)), (1, (6, 0, 0))], [0], []),
    ],
)
def test_flips_and_single_pieces_are_planned_where_masks_allow(tmp_path, balls, mirror, one_piece):
    plan = plan_for(write_balls(tmp_path, [(1, 1, 1)] * 3, balls=balls))
    assert (plan["mirror"], plan["task.args.one_piece"]) == (mirror, one_piece)


def test_fine_tuning_keeps_the_models_grid_and_normalisation(tmp_path):
    kept = {"orientation": "ASL", "voxel_size": [2, 2, 2], "transforms": []}
    write_balls(tmp_path, [(1, 1, 1)], length=(32, 16, 24))
    plan = plan_for(tmp_path, trained={"data_loader": {"args": kept}})
    assert {key: plan[key] for key in kept} == kept
    assert (plan["window"], plan["mirror"]) == ([8, 12, 16], [2])


def test_only_what_touches_the_largest_part_is_no_stray():
    inside = np.zeros((6, 6, 6), bool)
    inside[:2, :2, :2] = inside[2, 2, 2] = inside[5, 4:, 5] = True
    assert np.argwhere(strays(inside)).tolist() == [[5, 4, 5], [5, 5, 5]]


def test_the_network_takes_odd_sizes_and_normalises_each_window_by_itself():
    network, windows = ResidualUNet(2, 3, [4, 4, 4]), torch.randn(2, 2, 9, 6, 7)
    assert network(windows).shape == (2, 3, 9, 6, 7)
    torch.testing.assert_close(network(windows)[1:], network(windows[1:]), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """In `run`, a model of balls at 1.5 mm; two of the six scans have other voxel sizes."""
    home = tmp_path_factory.mktemp("auto")
    write_balls(home / "data", [(1.5,) * 3] * 4 + [(1, 1, 2), (2, 1, 1)], length=(18,) * 3)
    settings = [f"data_loader.args={{data_dir:{home}/data,validation_split:1,repeats:10}}"]
    settings += ["trainer.epochs=2", "optimizer.args.lr=0.03", "trainer.threads=1", "report=false"]
    run("train", "data_loader=bids", *settings, f"run_dir={home}/run").ok()
    return home


def test_a_scan_of_another_voxel_size_is_segmented_and_scored_on_its_own_grid(home):
    assert yaml.safe_load((home / "run/config.yaml").read_text())["task"]["args"]["mirror"] == [0]
    new = write_balls(home / "new", [(0.5, 0.75, 0.4)], length=(18,) * 3)
    run("infer", f"run={home}/run", f"data={new}", "out=out", "report=false").ok()
    written = nibabel.load("out/derivatives/trainrig/sub-01/anat/sub-01_dseg.nii.gz")
    predicted, true = np.asarray(written.dataobj), whole(mask_path(new, 1))
    np.testing.assert_array_equal(written.affine, nibabel.load(mask_path(new, 1)).affine)
    dice = 2 * (predicted & true).sum() / (predicted.sum() + true.sum())
    assert read_json("out/metrics.json")["metrics"]["dice"] == pytest.approx(dice)
    assert dice > 0.85
    assert int(read_rows("out/predictions.csv")[0]["voxels_1"]) == predicted.sum()
    record = {"T1w": whole(scan_path(new, 1, ".nii")), "zoom": np.array([0.5, 0.75, 0.4]) / 1.5}
    model = trainrig.load_model(home / "run")
    np.testing.assert_array_equal(model.predict(record)["prediction"][0], predicted)


def test_a_run_keeps_its_latest_weights_and_not_a_lucky_epochs(home):
    best = read_json(home / "run/run.json")["best"]
    assert (best["monitor"], best["epoch"]) == ("train/loss", 2)


def test_a_mirrored_scan_gets_the_mirrored_mask_in_one_piece(home):
    scan = np.random.default_rng(0).random((12, 12, 12))
    scan[3:9, 3:8, 3:8] += 10
    scan[:3, 9:, 9:] += 10
    model = trainrig.load_model(home / "run")
    plain, mirrored = model.predict([{"T1w": scan}, {"T1w": scan[::-1]}])["prediction"]
    np.testing.assert_array_equal(plain, mirrored[::-1])
    assert plain[5, 5, 5] == 1
    assert not plain[:3, 9:, 9:].any()
    model.task.one_piece = []
    assert model.predict({"T1w": scan})["prediction"][0][:3, 9:, 9:].any()


def test_the_planned_schedule_works_where_its_warm_up_is_one_step():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    args = {"max_lr": 1.0, "pct_start": 0.1}
    spec = SchedulerSpec(module="torch.optim.lr_scheduler", type="OneCycleLR", args=args)
    Schedule(spec, optimizer, Monitor("train/loss"), epochs=10, steps_per_epoch=1)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1 / 25)
