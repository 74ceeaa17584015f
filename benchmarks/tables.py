"""Whole commands on a large synthetic table, in processor time and peak memory.

The table has 17 columns of floats, two of 10 labels each, and a target. `train.py` runs one epoch
of the MLP at batch 1,024 and writes its report. The peer is `tables_bare.py`. Each figure is the
median of the turns, in which the contenders alternate.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from measure import describe_machine

ROOT = Path(__file__).parents[1]
MOST_TIMES_THE_PEER, MOST_GB, MOST_GROWTH = 2, 1.2, 12


@dataclass(frozen=True)
class Cost:
    seconds: float
    gb: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gb:.2f} GB"


def write_table(path: Path, rows: int, labels: int = 10) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    random = np.random.default_rng(0)
    columns = {f"x{number}": random.normal(size=rows) for number in range(17)}
    site, tool = random.integers(10, size=rows), random.permutation(rows) % labels
    columns["y"] = columns["x0"] * columns["x1"] + site / 10 + random.normal(0, 0.1, rows)
    columns["site"], columns["tool"] = (np.char.add("s", c.astype(str)) for c in (site, tool))
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(pa.table(columns), path)


def table(path: Path, rows: int, labels: int = 10) -> Path:
    """A child's peak memory starts from its parent's, so this process must stay small."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_table, path, rows, labels).result()
    return path


def cost_of(command: list[object]) -> Cost:
    with tempfile.TemporaryFile("w+") as output:
        words = [sys.executable, *map(str, command)]
        child = subprocess.Popen(words, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(words)} failed:\n{output.read()}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e9)


def costs(commands: dict[str, list[object]], scratch: Path, turns: int) -> dict[str, Cost]:
    found: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(turns):
        shutil.rmtree(scratch / "out", ignore_errors=True)
        for name, command in commands.items():
            found[name].append(cost_of(command))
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    print(describe_machine("torch", "pandas", "pyarrow"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TRAINRIG_CACHE": f"{scratch}/cache", "OMP_NUM_THREADS": "1"}
        parts = [part(Path(scratch), given.rows, given.turns) for part in (beside_the_peer, growth)]
    return 0 if all(parts) else 1


if __name__ == "__main__":
    sys.exit(main())
