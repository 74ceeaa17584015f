"""Test Dice and processor time of `model=auto` and of the preset, on real hippocampus scans."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import describe_machine

DATA = Path(__file__).resolve().parents[2] / "shared/data/hippocampus"
LEAST_DICE, MOST_MINUTES = 0.885, 25


def train(run: Path, settings: list[str]) -> tuple[float, float]:
    """Print a run's row, and return its test Dice and its minutes of processor time."""
    before = os.times()
    command = [sys.executable, "-m", "trainrig", "train", *settings, f"run_dir={run}"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    after = os.times()
    seconds = after.children_user + after.children_system
    minutes = (seconds - before.children_user - before.children_system) / 60
    scores = json.loads((run / "run.json").read_text(encoding="utf-8"))["scores"]
    val, test = (scores[split]["metrics"] for split in ("val", "test"))
    each = ", ".join(f"{test[name]:.3f}" for name in test if name.startswith("dice_"))
    cells = [run.name, f"{minutes:.1f} min", f"{val['dice']:.3f}", f"{test['dice']:.4f}", each]
    print(f"| {' | '.join(cells)} |", flush=True)
    return test["dice"], minutes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("settings", nargs="*", help="further settings for both runs")
    given = parser.parse_args()
    shared = ["data_loader=bids", f"data_loader.args.data_dir={given.data}", "trainer.threads=1"]
    print(f"{describe_machine('torch', 'monai')}\n")
    print("| Model | Processor time | Validation Dice | Test Dice | By label |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch, "preset"), [*shared, *given.settings])
        dice, minutes = train(Path(scratch, "auto"), [*shared, "model=auto", *given.settings])
    is_met = dice >= LEAST_DICE and minutes <= MOST_MINUTES
    print(f"\nTarget: {LEAST_DICE} within {MOST_MINUTES} min{'' if is_met else ', MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
