"""Test Dice and processor time of `model=auto` and of `model=unet`, on real hippocampus scans."""

import argparse
import sys
import tempfile
from pathlib import Path

from measure import describe_machine
from training_runs import SHARED_DATA, print_header, print_row, print_targets, read_json, train

LEAST_DICE, MOST_MINUTES = 0.885, 25


def show(run: Path, *settings: str) -> tuple[float, float]:
    """Train, print the run's row, and return its test Dice and its minutes of processor time."""
    minutes = train(run, *settings) / 60
    scores = read_json(run / "run.json")["scores"]
    val, test = (scores[split]["metrics"] for split in ("val", "test"))
    each = ", ".join(f"{test[name]:.3f}" for name in test if name.startswith("dice_"))
    print_row(run.name, f"{minutes:.1f} min", f"{val['dice']:.3f}", f"{test['dice']:.4f}", each)
    return test["dice"], minutes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED_DATA / "hippocampus")
    parser.add_argument("settings", nargs="*", help="further settings for both runs")
    given = parser.parse_args()
    shared = ["data_loader=bids", f"data_loader.args.data_dir={given.data}", "trainer.threads=1"]
    print(f"{describe_machine('torch', 'monai')}\n")
    print_header("Model", "Processor time", "Validation Dice", "Test Dice", "By label")
    with tempfile.TemporaryDirectory() as scratch:
        show(Path(scratch, "unet"), *shared, "model=unet", *given.settings)
        dice, minutes = show(Path(scratch, "auto"), *shared, "model=auto", *given.settings)
    is_met = dice >= LEAST_DICE and minutes <= MOST_MINUTES
    return print_targets({f"A Dice of {LEAST_DICE} within {MOST_MINUTES} min": is_met})


if __name__ == "__main__":
    sys.exit(main())
