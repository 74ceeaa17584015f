"""How the time and memory of classifying curves grow with their length and number.

Each row is a whole command on a cold cache, with `report=false`. The curves are synthetic: noise in
two channels, one of which holds a bump or a dip somewhere.
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from measure import describe_machine
from training_runs import cost_of, metrics_on_test, print_header, print_row, print_targets

GROWTH = {
    "Ten times the length": [(500, 300), (500, 3000), (500, 30_000)],
    "Ten times the records": [(1000, 100), (10_000, 100), (100_000, 100)],
}
"""(records, steps)"""
MOST_GROWTH = 11


def write_curves(folder: Path, records: int, steps: int) -> None:
    random, ids = np.random.RandomState(0), np.arange(records)
    kind, centre = random.randint(2, size=(records, 1)), random.uniform(0.2, 0.8, (records, 1))
    a, b = random.randn(2, records, steps).astype(np.float32)
    b += (4 * kind - 2) * np.exp(-(((np.linspace(0, 1, steps) - centre) / 0.03) ** 2))
    folder.mkdir()
    samples = pd.DataFrame({"id": ids.repeat(steps), "a": a.ravel(), "b": b.ravel()})
    samples.to_parquet(folder / "samples.parquet")
    table = {"id": ids, "kind": np.where(kind[:, 0], "bump", "dip")}
    table["split"] = np.where(ids % 5, "train", "test")
    pd.DataFrame(table).to_csv(folder / "records.csv", index=False)


def measure(records: int, steps: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            writer.submit(write_curves, data, records, steps).result()
        command = ["-m", "trainrig", "train", f"data={data}", "target=kind", "report=false"]
        seconds, peak = cost_of(*command, f"run_dir={run}", TRAINRIG_CACHE=f"{run}.cache")
        accuracy = metrics_on_test(run)["accuracy"]
    print_row(
        f"{records:,}", f"{steps:,}", f"{seconds:.0f} s", f"{peak / 1e9:.2f} GB", f"{accuracy:.3f}"
    )
    return seconds, peak


def main() -> int:
    print(f"{describe_machine('torch')}\n")
    print_header("Records", "Steps", "Processor time", "Peak memory", "Accuracy (synthetic)")
    targets = {}
    for name, sizes in GROWTH.items():
        costs = np.array([measure(*size) for size in sizes])
        most = (costs[1:] / costs[:-1]).max()
        targets[f"{name}: at most {most:.1f} times the time or memory"] = most <= MOST_GROWTH
    return print_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
