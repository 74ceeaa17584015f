"""Training as a user does, in a process of its own, for the benchmarks of quality."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def train(run: Path, *settings: str) -> float:
    """Train into `run` with a cold cache. Return the processor seconds, start-up included."""
    before = os.times()
    command = [sys.executable, "-m", "trainrig", "train", *settings, f"run_dir={run}"]
    environment = os.environ | {"TRAINRIG_CACHE": f"{run}.cache"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return sum(os.times()[2:4]) - sum(before[2:4])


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
