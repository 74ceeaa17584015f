"""task=anomaly beside scikit-learn's detectors, on screw tightening and on one-class UCR tasks.

The peers learn from the same normal records, with the validation records added, and score the
same test records. Each gets the best of a grid of settings, chosen on those test records.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors

from measure import describe_machine
from trainrig import cli
from trainrig.datasets.series import SeriesDataLoader

UCR_SETS = ["ACSF1", "ArrowHead", "BasicMotions", "GunPoint", "ItalyPowerDemand"]
UCR_SETS += ["JapaneseVowels", "OSULeaf", "PickupGestureWiimoteZ"]
RATE = 0.01
PEERS = ["Nearest neighbours", "Local outlier factor", "Isolation forest"]


def curves_by_id(folder: Path, **args: object) -> dict[int, np.ndarray]:
    source = SeriesDataLoader(folder, **args).source
    return {id: source.read(n, ["signal"])["signal"] for n, id in enumerate(source.ids.tolist())}


def resampled(curves: list[np.ndarray], rows: int) -> np.ndarray:
    def one(curve: np.ndarray) -> list[np.ndarray]:
        at = np.linspace(0, len(curve) - 1, rows)
        return [np.interp(at, np.arange(len(curve)), channel) for channel in curve.T]

    return np.array([one(curve) for curve in curves])


def peer_scores(
    train: np.ndarray, test: np.ndarray, forest: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Each peer's scores for each setting. Both arrays are (records, channels, rows)."""
    for axes in ((0, 2), (0,)):  # Scaled by channel, and by channel and row.
        mean, spread = train.mean(axes, keepdims=True), train.std(axes, keepdims=True) + 1e-8
        known, new = (((part - mean) / spread).reshape(len(part), -1) for part in (train, test))
        distances, _ = NearestNeighbors().fit(known).kneighbors(new, min(20, len(known)))
        for count in (1, 5, 20):
            yield PEERS[0], distances[:, :count].mean(axis=1)
        for count in (5, 20):
            factor = LocalOutlierFactor(min(count, len(known) - 1), novelty=True).fit(known)
            yield PEERS[1], -factor.score_samples(new)
    if forest:  # Scaling changes nothing for it.
        for samples in {min(256, len(known)), len(known)}:
            trees = IsolationForest(n_estimators=200, max_samples=samples, random_state=0)
            yield PEERS[2], -trees.fit(known).score_samples(new)


def scored(run: Path) -> tuple[list[int], list[int], np.ndarray, np.ndarray, np.ndarray]:
    """The normal ids that were learned from; and the test ids, scores, flags and known faults."""
    splits = json.loads((run / "splits.json").read_text())
    quietly("infer", f"run={run}", f"out={run / 'tested'}", "report=false")
    with (run / "tested" / "predictions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return (
        splits["train"] + splits["val"],
        [int(row["id"]) for row in rows],
        np.array([float(row["anomaly_score"]) for row in rows]),
        np.array([row["is_anomaly"] == "True" for row in rows]),
        np.array([row["known_as"] == "fault" for row in rows]),
    )


def quietly(*arguments: str) -> None:
    with tempfile.TemporaryFile("w+") as said:
        with redirect_stdout(said), redirect_stderr(said):
            status = cli.main(list(arguments))
        said.seek(0)
        if status:
            sys.exit(said.read())


def screw(folder: Path, scratch: Path) -> bool:
    curves = curves_by_id(folder, id_column="run", channels=["angle", "torque"])
    with (folder / "runs.csv").open(newline="") as file:
        complete = {int(row["run"]) for row in csv.DictReader(file) if row["steps"] == "4"}
    met = True
    for name, extra in (("own", []), ("in_order", ["data_loader.args.split_in_order=date"])):
        command = ["data_loader=series", "task=anomaly", "task.args.normal={result:OK}", *extra]
        command += [f"data_loader.args.data_dir={folder}", "data_loader.args.id_column=run"]
        command += ["data_loader.args.channels=[angle,torque]", f"run_dir={scratch / name}"]
        before, cold = os.times(), {"TRAINRIG_CACHE": str(scratch / f"cache-{name}")}
        train = [sys.executable, "-m", "trainrig", "train", *command]
        subprocess.run(train, check=True, capture_output=True, env=os.environ | cold)
        seconds = sum(os.times()[2:4]) - sum(before[2:4])

        learned, ids, scores, flags, fault = scored(scratch / name)
        hard = fault & np.isin(ids, list(complete))
        print(
            f"\nScrew, {' '.join(extra) or 'own split'}: {seconds:.0f} s of processor time. At its "
            f"own threshold it flags {flags[fault].sum()} of {fault.sum()} faults, "
            f"{flags[hard].sum()} of the {hard.sum()} complete ones, and {flags[~fault].sum()} of "
            f"{(~fault).sum()} good runs.\n"
        )
        found = [("trainrig", scores)]
        for rows in (64, 256):
            parts = (resampled([curves[id] for id in part], rows) for part in (learned, ids))
            found += peer_scores(*parts, forest=True)
        print(f"| Method | AUROC | Faults at {RATE:.0%} false alarms | Complete faults |")
        print("|---|---|---|---|")
        for method in ["trainrig", *PEERS]:
            each = [_figures(values, fault, hard) for owner, values in found if owner == method]
            area, *caught = np.max(each, axis=0)
            print(f"| {method} | {area:.4f} | {caught[0]:.1%} | {caught[1]:.1%} |", flush=True)
        if not extra:
            met = flags[fault].mean() >= 0.9 and flags[hard].mean() >= 0.85
            met &= flags[~fault].mean() <= 0.02 and seconds < 120
    return bool(met)


def _figures(scores: np.ndarray, fault: np.ndarray, hard: np.ndarray) -> list[float]:
    flags = scores > np.quantile(scores[~fault], 1 - RATE, method="higher")
    return [roc_auc_score(fault, scores), flags[fault].mean(), flags[hard].mean()]


def ucr(data: Path, names: list[str], scratch: Path) -> bool:
    """Each class in turn is normal, and a set's figure is the mean over its classes."""
    print("\n| Set | Classes | trainrig | 1-NN | 5-NN | Best NN setting | Best LOF setting |")
    print("|---|---|---|---|---|---|---|")
    table = []
    for name in names:
        curves = curves_by_id(data / name)
        labels = np.unique(SeriesDataLoader(data / name).source.columns["label"])
        rows, areas = max(map(len, curves.values())), []
        for label, run in zip(
            labels, (scratch / f"{name}-{n}" for n in itertools.count()), strict=False
        ):
            command = ["data_loader=series", "task=anomaly", f"task.args.normal={{label:{label}}}"]
            command += [f"data_loader.args.data_dir={data / name}", "report=false"]
            quietly("train", *command, f"run_dir={run}")
            learned, ids, scores, _, fault = scored(run)
            parts = (resampled([curves[id] for id in part], rows) for part in (learned, ids))
            owners, values = zip(("", scores), *peer_scores(*parts, forest=False), strict=True)
            areas.append([roc_auc_score(fault, each) for each in values])
        means = np.mean(areas, axis=0)
        table.append([*means[:3], *(means[np.equal(owners, peer)].max() for peer in PEERS[:2])])
        print(
            f"| {name} | {len(labels)} | {' | '.join(f'{a:.3f}' for a in table[-1])} |", flush=True
        )
    print(f"| Mean | | {' | '.join(f'{area:.3f}' for area in np.mean(table, axis=0))} |")
    return sum(row[0] >= row[3] for row in table) >= min(3, len(names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screw", type=Path, help="the folder of the screw data")
    parser.add_argument("--ucr", type=Path, help="a folder with a folder for each UCR set")
    parser.add_argument("--sets", nargs="+", default=UCR_SETS)
    given = parser.parse_args()
    print(describe_machine("torch", "scikit-learn"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINRIG_CACHE"] = str(Path(scratch, "cache"))
        met = [screw(given.screw.resolve(), Path(scratch))] if given.screw else []
        met += [ucr(given.ucr.resolve(), given.sets, Path(scratch))] if given.ucr else []
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
