"""Whole commands on a large synthetic table, in processor time and peak memory.

The table has 17 columns of floats, two of 10 labels each, and a target. `train.py` runs one epoch
of the MLP at batch 1,024 and writes its report. The peer is `tables_bare.py`. Each figure is the
median of the turns, in which the contenders alternate.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import describe_machine
from training_runs import cost_of

ROOT = Path(__file__).parents[1]
MOST_TIMES_THE_PEER, MOST_GB, MOST_GROWTH = 2, 1.2, 12
MOST_ADDED = dict.fromkeys(("clean", "copies", "dates"), 0.15)
"""What the leak checks may add to a run. With dates, they train a second model."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    gb: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gb:.2f} GB"


def write_table(path: Path, rows: int, labels: int = 10, kind: str = "clean") -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    random = np.random.default_rng(0)
    columns = {f"x{number}": random.normal(size=rows) for number in range(17)}
    site, tool = random.integers(10, size=rows), random.permutation(rows) % labels
    columns["y"] = columns["x0"] * columns["x1"] + site / 10 + random.normal(0, 0.1, rows)
    columns["site"], columns["tool"] = (np.char.add("s", c.astype(str)) for c in (site, tool))
    if kind == "copies":
        for values in columns.values():
            values[1::100] = values[:-1:100]
    if kind == "dates":
        columns["made"] = np.datetime64("2024-01-01T00:00:00") + 30 * np.arange(rows)
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(pa.table(columns), path)


def table(path: Path, rows: int, labels: int = 10, kind: str = "clean") -> Path:
    """A child's peak memory starts from its parent's, so this process must stay small."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_table, path, rows, labels, kind).result()
    return path


def costs(commands: dict[str, list[object]], scratch: Path, turns: int) -> dict[str, Cost]:
    found: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(turns):
        shutil.rmtree(scratch / "out", ignore_errors=True)
        for name, command in commands.items():
            seconds, peak = cost_of(*map(str, command))
            found[name].append(Cost(seconds, peak / 1e9))
    return {
        name: Cost(statistics.median(c.seconds for c in each), max(c.gb for c in each))
        for name, each in found.items()
    }


def training(data: Path, run: Path, *settings: str) -> list[object]:
    return [
        *(ROOT / "train.py", "data_loader=table", "model=mlp", "trainer.epochs=1"),
        *(f"data_loader.args.data_dir={data}", "data_loader.args.target=y"),
        *("data_loader.args.batch_size=1024", f"run_dir={run}", *settings),
    ]


def beside_the_peer(scratch: Path, rows: int, turns: int) -> bool:
    print("| Command | trainrig | Bare training script | Times as long | Target |")
    print("|---|---|---|---|---|")
    all_met, run = True, scratch / "out" / "run"
    for suffix in ("parquet", "csv"):
        data = table(scratch / f"table.{suffix}", rows)
        commands = {
            "bare": [ROOT / "benchmarks" / "tables_bare.py", data, scratch / "bare.pt"],
            "train.py": training(data, run),
            "infer.py": [ROOT / "infer.py", f"run={run}", "split=all", f"out={run}-inferred"],
        }
        found = costs(commands, scratch, turns)
        peer = found.pop("bare")
        for name, ours in found.items():
            ratio = ours.seconds / peer.seconds
            is_met = ratio <= MOST_TIMES_THE_PEER and ours.gb < MOST_GB
            target = f"{MOST_TIMES_THE_PEER}, {MOST_GB} GB{'' if is_met else ', MISSED'}"
            print(f"| `{name}`, {suffix} | {ours} | {peer} | {ratio:.2f} | {target} |", flush=True)
            all_met &= is_met
    return all_met


def growth(scratch: Path, rows: int, turns: int) -> bool:
    print("\n| `train.py`, parquet | A tenth | All | Times as long | Target |")
    print("|---|---|---|---|---|")
    few, all_met = rows // 20, True
    cases = {
        f"{rows:,} rows": [(rows // 10, 10), (rows, 10)],
        f"{few // 5:,} categories in {few:,} rows": [(few, few // 50), (few, few // 5)],
    }
    for case, sizes in cases.items():
        commands = {
            str(n): training(
                table(scratch / f"{n}.parquet", *size),
                scratch / "out" / str(n),
                "scaling.tool=open_category",
            )
            for n, size in enumerate(sizes)
        }
        small, large = costs(commands, scratch, turns).values()
        ratio = large.seconds / small.seconds
        is_met = max(ratio, large.gb / small.gb) <= MOST_GROWTH
        target = f"{MOST_GROWTH}{'' if is_met else ', MISSED'}"
        print(f"| {case} | {small} | {large} | {ratio:.2f} | {target} |", flush=True)
        all_met &= is_met
    return all_met


def seconds_of_checks(arguments: list[str]) -> tuple[float, float]:
    """Train in this process. Return the processor time of the leak checks, and that of the rest."""
    from trainrig import cli
    from trainrig.data import loader
    from trainrig.training import run

    spent = []

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any) -> Any:
            started, found = time.process_time(), check(*given)
            spent.append(time.process_time() - started)
            return found

        return call

    loader.find_copies, run.find_leaks = timed(loader.find_copies), timed(run.find_leaks)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if cli.main(["train", *arguments]) or len(spent) != 2:
        sys.exit("The training failed, or did not make both checks.")
    return sum(spent), time.process_time() - sum(spent)


def leak_checks(scratch: Path, rows: int, turns: int) -> bool:
    print("\n| `train.py`, parquet | Leak checks | The rest | Added | Target |")
    print("|---|---|---|---|---|")
    titles = {"clean": "No finding", "copies": "1% copies", "dates": "A column of dates"}
    all_met = True
    for kind, most in MOST_ADDED.items():
        data, found = table(scratch / "table.parquet", rows, kind=kind), []
        for turn in range(turns):
            arguments = training(data, scratch / "out" / f"{kind}{turn}")[1:]
            with ProcessPoolExecutor(1) as pool:
                found.append(pool.submit(seconds_of_checks, [*map(str, arguments)]).result())
        checks, rest = map(statistics.median, zip(*found, strict=True))
        target = f"{most:.0%}{'' if checks / rest < most else ', MISSED'}"
        cells = [titles[kind], f"{checks:.1f} s", f"{rest:.1f} s", f"{checks / rest:.0%}", target]
        print(f"| {' | '.join(cells)} |", flush=True)
        all_met &= checks / rest < most
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=3)
    parts = {part.__name__: part for part in (beside_the_peer, growth, leak_checks)}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    print(describe_machine("torch", "pandas", "pyarrow"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TRAINRIG_CACHE": f"{scratch}/cache", "OMP_NUM_THREADS": "1"}
        met = [parts[name](Path(scratch), given.rows, given.turns) for name in given.parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
