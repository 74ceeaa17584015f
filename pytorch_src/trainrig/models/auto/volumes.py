"""The rule of `model=auto` for scans.

It follows nnU-Net's planning, cut down to a fixed amount of work that a CPU can do.
"""

from typing import Any

import numpy as np

from trainrig.data.volumes import ScanFacts, rounded, window_shape
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.models.auto.facts import Facts, Plan

MOST_WINDOW_VOXELS = 2**17
TRAINING_VOXELS = 330_000_000
"""The voxels in all training windows of a run."""
MOST_PASSES = 200
"""The most passes over the training scans, which bounds the work where they are few and small."""
EPOCHS, BATCH_SIZE = 8, 2
THICK_SLICES = 3
"""Slices count as thick when they are this many times the finest voxel size."""


def volumes(facts: Facts) -> Plan:
    """Plan a segmentation. A voxel size or window from the user or `init_from` shapes the rest."""
    if not hasattr(facts.loader, "measure_scans") or "one_piece" not in facts.task.adjustable:
        raise ConfigError("for scans, auto has a rule for segmentation only.", "model")
    args = facts.config.data_loader.args
    given = {key: args[key] for key in args if f"data_loader.args.{key}" in facts.set_by_user}
    if facts.trained:
        kept = facts.trained["data_loader"]["args"]
        given = {key: kept.get(key) for key in ("orientation", "voxel_size", "transforms")} | given
    scans: ScanFacts = facts.loader.measure_scans(given.get("orientation"))

    voxel_size = np.array(given.get("voxel_size") or _voxel_size(scans.voxel_sizes))
    shape = np.median(scans.lengths, axis=0) / voxel_size
    window = np.array(window_shape(given.get("window") or _window(shape, voxel_size)))
    strides, kernels = _levels(window, voxel_size)
    if not given.get("window"):
        window -= window % np.prod([[1, 1, 1], *strides], axis=0)
    in_a_pass = max(shape.prod() / window.prod(), 1)
    per_scan = min(TRAINING_VOXELS / window.prod() / facts.records(), MOST_PASSES * in_a_pass)
    is_thick = voxel_size >= THICK_SLICES * voxel_size.min()

    loader = {
        "orientation": scans.orientation,
        "voxel_size": voxel_size.tolist(),
        "resample": True,
        "transforms": given.get("transforms", _normalisation(scans)),
        "window": window.tolist(),
        "mirror": list(scans.mirror),
        # Tilting thick slices would smear them, so they are only turned within their plane.
        "rotation": [15 if thick or not is_thick.any() else 0 for thick in is_thick],
        "scaling": 0.15,
        "augment": [_step("RandomIntensity", fields=[field.name for field in facts.inputs])],
        "repeats": max(round(float(per_scan) / EPOCHS), 1),
        "batch_size": BATCH_SIZE,
    }
    channels = [min(16 * 2**level, 128) for level in range(len(kernels))]
    network = {"channels": channels, "strides": strides, "kernels": kernels}
    median = " x ".join(f"{length:.3g}" for length in np.median(scans.lengths, axis=0))
    # The Dice of a few scans swings between epochs, so the best one is often a lucky early one.
    needs_validation = any(
        key in facts.set_by_user for key in ("trainer.early_stopping", "lr_scheduler")
    )
    return Plan(
        f"{counted(facts.records(), 'training scan')} of about {median} mm",
        {
            "model": {"module": "trainrig.models", "type": "ResidualUNet", "args": network},
            "data_loader.args": loader,
            "task.args.mirror": "${data_loader.args.mirror}",
            "task.args.one_piece": list(scans.one_piece),
            "optimizer.args": {"lr": 4e-3, "weight_decay": 0.05},
            "lr_scheduler.args.pct_start": 0.1,
            "trainer.epochs": int(np.clip(round(per_scan), 1, EPOCHS)),
            "trainer.monitor": "dice" if needs_validation else "train/loss",
        },
    )


def _step(name: str, **args: Any) -> dict[str, Any]:
    return {"module": "datasets.bids", "type": name, "args": args}


def _normalisation(scans: ScanFacts) -> list[dict[str, Any]]:
    """The transforms that clip CT, and remove the gain and offset of any other image."""
    steps = [
        _step("ClipIntensity", field=name, low=found[0], high=found[1])
        for name, found in scans.ranges.items()
        if found
    ]
    others = [name for name, found in scans.ranges.items() if found is None]
    return [_step("NormaliseIntensity", fields=others), *steps] if others else steps


def _voxel_size(sizes: np.ndarray) -> list[float]:
    """The median voxel size, but the 10th percentile across thick slices, to lose less."""
    median = np.median(sizes, axis=0)
    is_thick = median >= THICK_SLICES * median.min()
    return rounded(np.where(is_thick, np.percentile(sizes, 10, axis=0), median))


def _window(shape: np.ndarray, voxel_size: np.ndarray) -> list[int]:
    """The median `shape`, cut on its longest side in mm until it is small enough."""
    window = np.maximum(np.rint(shape), 1).astype(int)
    while window.prod() > MOST_WINDOW_VOXELS:
        window[np.argmax(window * voxel_size * (window > 1))] -= 1
    return window.tolist()


def _levels(window: np.ndarray, voxel_size: np.ndarray) -> tuple[list[Any], list[Any]]:
    """Strides and kernels. An axis joins in once its voxels are under twice the finest."""
    strides: list[list[int]] = []
    kernels: list[list[int]] = []
    while True:
        is_fine = voxel_size < 2 * voxel_size.min()
        kernels.append(np.where(is_fine, 3, 1).tolist())
        has_room = window >= 8
        if not has_room.any():
            return strides, kernels
        stride = 1 + (has_room & (voxel_size < 2 * voxel_size[has_room].min()))
        strides.append(stride.tolist())
        window, voxel_size = window // stride, voxel_size * stride
