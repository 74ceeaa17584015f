"""Augmented 32^3 windows of a scan and its mask, from synthetic volumes, after the first epoch.

Both sides give shuffled batches of 8, in one process and on one thread. A window lies anywhere,
and is flipped on one axis half of the time. A share is rotated by up to 15 degrees about each axis
and scaled by up to 15%, with linear interpolation for the scan and the nearest voxel for the mask.
Gamma, contrast, shift and Gaussian noise each have a chance of 0.2.
"""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import monai
import nibabel
import numpy as np
import torch
from monai import transforms

from measure import Row, compare, describe_machine, print_rows
from trainrig import build_loader
from trainrig.datasets.bids.demo import phantom

WINDOW, BATCH, REPEATS = 32, 8, 8
DEGREES, SCALING, CHANCE = 15, 0.15, 0.2
KEYS = ["T1w", "dseg"]


def write_study(root: Path, count: int, side: int) -> list[dict[str, Path]]:
    volumes, records = phantom(np.random.RandomState(0), (side,) * 3), []
    for subject in (f"sub-{number:02}" for number in range(count)):
        homes = zip(KEYS, (root, root / "derivatives/labels"), strict=True)
        records.append({k: home / subject / f"anat/{subject}_{k}.nii" for k, home in homes})
        for path, values in zip(records[-1].values(), volumes, strict=True):
            path.parent.mkdir(parents=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path)
    return records


def drain(batches: Iterable[Any]) -> None:
    for batch in batches:
        assert batch["T1w"].numel() == batch["dseg"].numel() == BATCH * WINDOW**3


def ours(root: Path, warped: float) -> Callable[[], None]:
    intensity = {"fields": "T1w", "chance": CHANCE}
    args = {"data_dir": str(root), "inputs": "T1w", "target": "dseg", "validation_split": 0}
    args |= {"window": WINDOW, "foreground": 0, "repeats": REPEATS, "batch_size": BATCH}
    args |= {"mirror": [0], "rotation": DEGREES, "scaling": SCALING, "warped": warped}
    args["augment"] = [{"module": "datasets.bids", "type": "RandomIntensity", "args": intensity}]
    loader = build_loader({"module": "datasets.bids", "type": "BIDSDataLoader", "args": args})

    def epoch() -> None:
        loader.set_epoch(loader.epoch + 1)
        drain(loader)

    return epoch


def peers(records: list[dict[str, Path]], warped: float) -> list[Callable[[], None]]:
    """`CacheDataset` with plain tensors and no copy, in two settings.

    Each crops before it warps, and warps only the window. That is its quickest way, although it
    fills the window's corners from its edge where trainrig reads the scan. The second setting
    skips `RandAffined` for the windows that are not warped.
    """

    def warp(prob: float) -> Any:
        return transforms.RandAffined(
            KEYS,
            (WINDOW,) * 3,
            prob,
            rotate_range=[math.radians(DEGREES)] * 3,
            scale_range=[SCALING] * 3,
            mode=["bilinear", "nearest"],
            padding_mode="border",
            cache_grid=True,
        )

    def setting(step: Any) -> Callable[[], None]:
        steps = [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            transforms.EnsureTyped(KEYS, track_meta=False),
            transforms.Lambdad(KEYS, torch.Tensor.contiguous, track_meta=False),
            transforms.RandSpatialCropd(KEYS, WINDOW),
            step,
            transforms.RandFlipd(KEYS, 0.5, 0),
            transforms.RandAdjustContrastd("T1w", CHANCE, (0.7, 1.3)),
            transforms.RandScaleIntensityFixedMeand("T1w", 0.25, prob=CHANCE),
            transforms.RandStdShiftIntensityd("T1w", 0.25, CHANCE),
            transforms.RandGaussianNoised("T1w", CHANCE),
        ]
        monai.data.set_track_meta(True)
        cached = monai.data.CacheDataset(records, steps, copy_cache=False, progress=False)
        monai.data.set_track_meta(False)
        repeated = torch.utils.data.ConcatDataset([cached] * REPEATS)
        loader = torch.utils.data.DataLoader(repeated, BATCH, shuffle=True)
        return lambda: drain(loader)

    skipping = transforms.OneOf([warp(1), transforms.Identityd(KEYS)], [warped, 1 - warped])
    return [setting(warp(warped)), setting(skipping)]


def row(root: Path, records: list[dict[str, Path]], warped: float, turns: int) -> Row:
    contenders = [ours(root, warped), *peers(records, warped)]
    work = f"An augmented window, {warped:.0%} of them warped"
    return compare(work, *contenders, target=2, per=len(records) * REPEATS, repeats=turns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=16)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--turns", type=int, default=15)
    given = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINRIG_CACHE"] = f"{scratch}/cache"
        records = write_study(root := Path(scratch, "study"), given.volumes, given.side)
        print(f"Synthetic data. {describe_machine('torch', 'monai')}\n")
        rows = (row(root, records, warped, given.turns) for warped in (0.3, 1))
        return 0 if print_rows(rows, "`CacheDataset`, tuned") else 1


if __name__ == "__main__":
    sys.exit(main())
