"""Test accuracy and processor time of `data_loader=series` and of aeon's MiniRocket."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import aeon
import numpy as np
import pandas as pd
from aeon.classification.convolution_based import MiniRocketClassifier
from aeon.datasets import load_from_ts_file
from threadpoolctl import threadpool_limits

from measure import describe_machine
from training_runs import (
    SHARED_DATA,
    metrics_on_test,
    print_header,
    print_row,
    print_targets,
    train,
)

ARCHIVE = Path(aeon.__file__).parent / "datasets" / "data"
SETS = [
    *("ACSF1", "ArrowHead", "BasicMotions", "GunPoint", "ItalyPowerDemand", "JapaneseVowels"),
    *("OSULeaf", "PickupGestureWiimoteZ", "UnitTest", "screw"),
]
"""All the UCR and UEA classification sets that ship with aeon, and the screw runs."""
MOST_BEHIND, MOST_SECONDS, MOST_TIMED_RECORDS = 0.03, 60, 2000

Split = tuple[list[np.ndarray], np.ndarray]
"""Each record's (channels, steps), and the labels."""


def archive_set(name: str, scratch: Path) -> tuple[list[str], Split, Split]:
    """Return our loader's arguments, and the training and test records for the peer."""
    folder = scratch / f"{name}.data"  # aeon's folder also holds other forms of the same records.
    folder.mkdir()
    splits = []
    for file in (f"{name}_TRAIN.ts", f"{name}_TEST.ts"):
        (folder / file).write_bytes((ARCHIVE / name / file).read_bytes())
        curves, labels = load_from_ts_file(str(folder / file))
        splits.append((list(curves), labels))
    return [f"data_dir={folder}", "target=label"], *splits


def screw_set() -> tuple[list[str], Split, Split]:
    folder = SHARED_DATA / "screw"
    runs, samples = pd.read_csv(folder / "runs.csv"), pd.read_parquet(folder / "curves.parquet")
    curves = {run: rows[["angle", "torque"]].to_numpy().T for run, rows in samples.groupby("run")}
    parts = (runs[runs.split == split] for split in ("train", "test"))
    splits = [([curves[run] for run in part.run], part.result.to_numpy(str)) for part in parts]
    args = [f"data_dir={folder}", "id_column=run", "channels=[angle,torque]", "target=result"]
    return args, *splits


def padded(curve: np.ndarray, steps: int) -> np.ndarray:
    return np.pad(curve, [(0, 0), (0, steps - curve.shape[1])])


def resampled(curve: np.ndarray, steps: int) -> np.ndarray:
    at = np.linspace(0, curve.shape[1] - 1, steps)
    return np.stack([np.interp(at, np.arange(curve.shape[1]), channel) for channel in curve])


def minirocket(training: Split, test: Split) -> tuple[float, float]:
    """Return its accuracy and seconds. Unequal curves are padded or resampled, as suits it best."""
    lengths = {curve.shape[1] for curve in training[0] + test[0]}
    results = []
    for fit_length in (padded, resampled)[: len(lengths)]:
        seen, new = (
            np.stack([fit_length(c, max(lengths)) for c in s[0]]) for s in (training, test)
        )
        started = time.process_time()
        accuracy = MiniRocketClassifier(random_state=0).fit(seen, training[1]).score(new, test[1])
        results.append((accuracy, time.process_time() - started))
    return max(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help=f"some of {', '.join(SETS)}")
    names = parser.parse_args().sets or SETS
    threadpool_limits(1)
    for channels in (1, 2):  # Numba compiles now, so that the peer's times are of its work alone.
        split = list(np.random.RandomState(0).randn(4, channels, 20)), np.arange(4) % 2
        minirocket(split, split)

    print(f"{describe_machine('torch', 'aeon')}\n")
    print_header("Set", "Training records", "trainrig", "MiniRocket", "trainrig's time", "Its time")
    ours, peers, times = [], [], [0.0]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            run = Path(folder, name)
            args, training, test = screw_set() if name == "screw" else archive_set(name, run.parent)
            settings = [f"data_loader.args.{argument}" for argument in args]
            seconds = train(run, "data_loader=series", "task=classification", *settings)
            peer, peer_seconds = minirocket(training, test)
            ours.append(metrics_on_test(run)["accuracy"])
            peers.append(peer)
            times += [seconds] if len(training[1]) <= MOST_TIMED_RECORDS else []
            cells = [f"{ours[-1]:.3f}", f"{peer:.3f}", f"{seconds:.0f} s", f"{peer_seconds:.1f} s"]
            print_row(name, f"{len(training[1]):,}", *cells)
    print_row("Mean", "", f"{np.mean(ours):.3f}", f"{np.mean(peers):.3f}", "", "")
    return print_targets(
        {
            "A mean accuracy of at least MiniRocket's": bool(np.mean(ours) >= np.mean(peers)),
            "No set more than 3 points behind": max(np.subtract(peers, ours)) <= MOST_BEHIND,
            "Up to 2,000 records in under a minute": max(times) < MOST_SECONDS,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
