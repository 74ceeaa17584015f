"""Training as a user does, in a process of its own, for the benchmarks of quality."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def cost_of(*arguments: str, **environment: str) -> tuple[float, int]:
    """Run Python with `arguments`. Return its processor seconds and peak bytes, start-up included.

    A child's peak starts at its parent's, so the caller should hold little.
    """
    command = [sys.executable, *arguments]
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen(command, stdout=said, stderr=said, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            said.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{said.read()}")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit


def seconds_of(*arguments: str, **environment: str) -> float:
    return cost_of(*arguments, **environment)[0]


def train(run: Path, *options: str) -> float:
    """Train into `run` with a cold cache. Return the processor seconds, start-up included."""
    command = ["-m", "trainrig", "train", *options, f"run_dir={run}"]
    return seconds_of(*command, TRAINRIG_CACHE=f"{run}.cache")


def predictions(run: Path, *options: str) -> pd.DataFrame:
    """Return what `infer` predicts with `options`. Without any, that is for the test split."""
    out = Path(tempfile.mkdtemp(dir=run))
    command = ["-m", "trainrig", "infer", f"run={run}", *options, f"out={out}", "report=false"]
    seconds_of(*command, TRAINRIG_CACHE=f"{run}.cache")
    return pd.read_csv(out / "predictions.csv", dtype={"recording": str})


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def metrics_on_test(run: Path) -> dict[str, float]:
    return read_json(run / "run.json")["scores"]["test"]["metrics"]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_targets(targets: dict[str, bool]) -> int:
    """Print whether each target is met, and return the exit status."""
    print()
    for target, is_met in targets.items():
        print(f"{target}: {'met' if is_met else 'MISSED'}")
    return 0 if all(targets.values()) else 1
