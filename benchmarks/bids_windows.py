"""32^3 windows from synthetic 1 mm volumes (200^3, int16, .nii.gz), after the first epoch.

Every contender gives the same thing: shuffled float32 batches of shape (8, 1, 32, 32, 32), with
one random window from each volume, through a torch DataLoader in one process.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
from torch.utils.data import DataLoader

from measure import Row, describe_machine, duration, median_seconds, print_rows
from trainrig.datasets.bids import BIDSDataset, BIDSRecord, BIDSReference, LazyTensor
from trainrig.datasets.bids.demo import phantom

SIDE, WINDOW, BATCH = 200, 32, 8
TIMED, FEW, MANY = 24, 8, 80
EPOCHS = 20
MOST_GROWTH_MB = 16
"""Less than one volume, for 72 more of them."""


def write_volumes(root: Path) -> list[Path]:
    """Copies of one phantom. Each file is read, inflated and kept by itself."""
    paths = [root / f"sub-{n:02}/anat/sub-{n:02}_T1w.nii.gz" for n in range(MANY)]
    for path in (path for path in paths if not path.exists()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path == paths[0]:
            scan, _ = phantom(np.random.RandomState(0), (SIDE,) * 3)
            nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), path)
        else:
            shutil.copy(paths[0], path)
    return paths


def crop(record: BIDSRecord) -> LazyTensor:
    return record["T1w"].random_window(i=WINDOW, j=WINDOW, k=WINDOW)[None]


def ours(root: Path, count: int, kind: str = "tensor") -> DataLoader:
    reference = BIDSReference("T1w", dtype="float32", return_type=kind)
    records = BIDSDataset.open(root).records(reference)
    return DataLoader(records.subset(range(count)).select(crop).loader(BATCH, shuffle=True), None)


class EachFile:
    """nibabel inflates only as far as the window reaches, which is quicker than `get_fdata`."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths, self.random = paths, np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        starts = self.random.integers(SIDE - WINDOW + 1, size=3)
        window = nibabel.load(self.paths[index]).dataobj[tuple(map(slice, starts, starts + WINDOW))]
        return window[None].astype(np.float32)


def cache_dataset(paths: list[Path], tuned: bool) -> DataLoader:
    """Tuned, it caches plain tensors and neither copies them nor tracks what was done to them."""
    import monai
    from monai import transforms

    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.EnsureType(track_meta=not tuned),
        transforms.RandSpatialCrop(WINDOW),
    ]
    monai.data.set_track_meta(True)
    dataset = monai.data.CacheDataset(paths, steps, copy_cache=False, progress=False)
    return (DataLoader if tuned else monai.data.DataLoader)(dataset, batch_size=BATCH, shuffle=True)


def run_epochs(loader: DataLoader, count: int) -> None:
    for _ in range(count):
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(loader.dataset.records.epoch + 1)
        for batch in loader:
            assert batch.shape == (BATCH, 1, WINDOW, WINDOW, WINDOW)
            assert batch.is_contiguous()


def private_mb() -> float:
    """Anonymous memory. Pages of mapped files belong to the system, which shares and frees them."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1000


def memory_taken(root: Path, count: int, peer: bool) -> float:
    if peer:
        import monai  # noqa: F401 (what the import takes is not counted)
    paths, before = write_volumes(root)[:count], private_mb()
    loader = cache_dataset(paths, tuned=True) if peer else ours(root, count)
    run_epochs(loader, EPOCHS)
    return private_mb() - before


def time_windows(root: Path, paths: list[Path]) -> bool:
    from monai.data import set_track_meta

    started = time.perf_counter()
    run_epochs(own := ours(root, TIMED), 1)
    print(f"First epoch: {duration((time.perf_counter() - started) / TIMED)} a volume\n")
    usual, tuned = cache_dataset(paths, tuned=False), cache_dataset(paths, tuned=True)
    with_affines = ours(root, TIMED, "metatensor")
    files = DataLoader(EachFile(paths), BATCH, shuffle=True)
    seconds = median_seconds(
        {
            "ours": lambda: run_epochs(own, EPOCHS),
            "affines": lambda: (set_track_meta(True), run_epochs(with_affines, EPOCHS)),
            "files": lambda: run_epochs(files, 1),
            "usual": lambda: (set_track_meta(True), run_epochs(usual, EPOCHS)),
            "tuned": lambda: (set_track_meta(False), run_epochs(tuned, EPOCHS)),
        },
        repeats=15,
    )
    each = {
        name: taken / TIMED / (1 if name == "files" else EPOCHS) for name, taken in seconds.items()
    }
    return print_rows(
        [
            Row("A window; nibabel from each file", each["ours"], each["files"], 100),
            Row("A window; `CacheDataset`, tuned", each["ours"], each["tuned"], 2),
            Row("A `MetaTensor` window; `CacheDataset`", each["affines"], each["usual"], 2),
        ]
    )


def weigh_memory(root: Path) -> bool:
    print(f"\n| Private memory taken | {FEW} volumes | {MANY} volumes |\n|---|---|---|")
    found = {}
    for name, peer in (("trainrig", False), ("`CacheDataset`", True)):
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            found[peer] = list(pool.map(memory_taken, [root] * 2, (FEW, MANY), [peer] * 2))
        print(f"| {name} | {found[peer][0]:,.1f} MB | {found[peer][1]:,.1f} MB |", flush=True)
    return found[False][1] - found[False][0] < MOST_GROWTH_MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder to keep the volumes in between runs")
    parser.add_argument("--only", choices=["time", "memory"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINRIG_CACHE"] = f"{scratch}/cache"
        root = given.data or Path(scratch, "study")
        paths = write_volumes(root)
        print(f"Synthetic data. {describe_machine('torch', 'monai', 'nibabel')}\n")
        is_fast = given.only == "memory" or time_windows(root, paths[:TIMED])
        is_level = given.only == "time" or weigh_memory(root)
    return 0 if is_fast and is_level else 1


if __name__ == "__main__":
    sys.exit(main())
