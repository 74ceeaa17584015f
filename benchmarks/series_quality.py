"""Test accuracy and processor time of `data_loader=series`, beside the best known methods."""

import argparse
import sys
import tempfile
from pathlib import Path

import aeon
import numpy as np
import pandas as pd
from aeon.classification.convolution_based import MiniRocketClassifier
from aeon.datasets import load_from_ts_file

from measure import describe_machine
from training_runs import (
    SHARED_DATA,
    metrics_on_test,
    print_header,
    print_row,
    print_targets,
    seconds_of,
    train,
)

ARCHIVE = Path(aeon.__file__).parent / "datasets" / "data"
UCR = SHARED_DATA / "ucr"
OTHER_SETS = [
    *("ACSF1", "ArrowHead", "BasicMotions", "GunPoint", "ItalyPowerDemand", "JapaneseVowels"),
    *("OSULeaf", "PickupGestureWiimoteZ", "UnitTest", "screw"),
]
"""All the UCR and UEA classification sets that ship with aeon, and the screw runs."""
LEAST_MEAN, MOST_BEHIND, MOST_IMPORTS, TURNS = 0.907, 0.03, 2, 7
HYDRA = """
import sys, numpy as np
from aeon.classification.convolution_based import MultiRocketHydraClassifier
training, test = map(np.loadtxt, sys.argv[1:])
MultiRocketHydraClassifier(random_state=0).fit(training[:, None, 1:], training[:, 0])
"""
"""The peer's whole script. It does less than our command, which also predicts the test records."""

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


def minirocket(training: Split, test: Split) -> float:
    """Return its accuracy. Unequal curves are padded or resampled, as suits it best."""
    lengths = {curve.shape[1] for curve in training[0] + test[0]}
    scores = []
    for fit_length in (padded, resampled)[: len(lengths)]:
        seen, new = (
            np.stack([fit_length(c, max(lengths)) for c in s[0]]) for s in (training, test)
        )
        scores.append(
            MiniRocketClassifier(random_state=0).fit(seen, training[1]).score(new, test[1])
        )
    return max(scores)


def ours(scratch: Path, args: list[str], seed: int) -> tuple[float, float]:
    """Return the test accuracy and the processor seconds of a whole command."""
    run = Path(tempfile.mkdtemp(dir=scratch), "run")
    options = ["data_loader=series", "task=classification", "report=false", f"seed={seed}"]
    seconds = train(run, *options, *(f"data_loader.args.{argument}" for argument in args))
    return metrics_on_test(run)["accuracy"], seconds


def hydra_seconds(name: str) -> float:
    """One thread costs it the least processor time."""
    files = (str(UCR / name / f"{name}_{split}.tsv") for split in ("TRAIN", "TEST"))
    return seconds_of("-c", HYDRA, *files, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def ucr(scratch: Path, seed: int) -> dict[str, bool]:
    def on(name: str) -> tuple[float, float]:
        return ours(scratch, [f"data_dir={UCR / name}", "target=label"], seed)

    published = pd.read_csv(UCR / "published.csv", index_col="set")
    table = published[["hive_cote_2", "multirocket_hydra", "minirocket"]].copy()
    smallest = min(table.index, key=lambda n: sum(f.stat().st_size for f in (UCR / n).iterdir()))
    hydra_seconds(smallest)  # Numba compiles now, and keeps the result.

    def show(name: str, row: pd.Series) -> None:
        scores = (f"{score:.3f}" for score in (row["ours"], *row.iloc[:3]))
        print_row(name, *scores, f"{row['seconds']:.1f} s", f"{row['peer']:.1f} s")

    titles = ("HIVE-COTE 2", "MultiRocket-Hydra", "MiniRocket")
    print_header("Set", "trainrig", *titles, "trainrig's time", "MultiRocket-Hydra's")
    for name in table.index:
        table.loc[name, ["ours", "seconds", "peer"]] = [*on(name), hydra_seconds(name)]
        show(name, table.loc[name])
    show("Mean", means := table.mean())

    turns = [(on(smallest)[1], seconds_of("-c", "import torch")) for _ in range(TURNS)]
    command, imported = np.median(turns, axis=0)
    print(f"\n{smallest} takes {command:.2f} s, {command / imported:.2f} times torch's import.\n")
    behind = (table["minirocket"] - table["ours"]).max()
    return {
        f"A mean accuracy of at least {LEAST_MEAN}": means["ours"] >= LEAST_MEAN,
        "No set more than 3 points behind MiniRocket": behind <= MOST_BEHIND,
        "On average no slower than MultiRocket-Hydra": means["seconds"] <= means["peer"],
        "The smallest set in twice the import of torch": command <= MOST_IMPORTS * imported,
    }


def others(scratch: Path, seed: int) -> dict[str, bool]:
    print_header("Set", "Channels", "trainrig", "MiniRocket")
    scores = []
    for name in OTHER_SETS:
        args, training, test = screw_set() if name == "screw" else archive_set(name, scratch)
        scores.append((ours(scratch, args, seed)[0], minirocket(training, test)))
        print_row(name, len(training[0][0]), *(f"{score:.3f}" for score in scores[-1]))
    print_row("Mean", "", *(f"{score:.3f}" for score in np.mean(scores, axis=0)))
    return {"No other set more than 3 points behind": np.diff(scores).max() <= MOST_BEHIND}


def main() -> int:
    parts = {"ucr": ucr, "others": others}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    given, targets = parser.parse_args(), {}
    print(f"{describe_machine('torch', 'aeon')}\n")
    with tempfile.TemporaryDirectory() as folder:
        for name in [given.only] if given.only else parts:
            targets |= parts[name](Path(folder), given.seed)
    return print_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
