"""Time and memory to train a detector on one long recording, and to score all of its windows.

The recording is synthetic: 10 coupled, autocorrelated channels at 100 Hz. Both commands run as a
user runs them, with default options, a cold cache and their reports.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from measure import describe_machine
from training_runs import cost_of, print_header, print_row, print_targets, read_json

CHANNELS, ROWS_AT_ONCE = 10, 250_000
MOST_SECONDS, MOST_BYTES = 180, 1.5e9
START_UP_SAMPLES = 5000
"""What so few samples cost is the cost of starting two processes and drawing their reports."""


@dataclass(frozen=True)
class Cost:
    windows: int
    cpu_seconds: float
    wall_seconds: float
    peak_bytes: int


def write_recording(path: Path, samples: int) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet
    from scipy.signal import lfilter

    random = np.random.default_rng(0)
    mixing, state = random.normal(size=(CHANNELS, CHANNELS)), np.zeros((1, CHANNELS))
    names = ["time", *(f"sensor_{n}" for n in range(CHANNELS))]
    schema = pa.schema([(name, pa.float64()) for name in names])
    with (csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter)(path, schema) as file:
        for start in range(0, samples, ROWS_AT_ONCE):
            rows = np.arange(start, min(start + ROWS_AT_ONCE, samples))
            noise = random.normal(size=(len(rows), CHANNELS))
            values, state = lfilter([1], [1, -0.9], noise, axis=0, zi=state)
            file.write_table(pa.table([rows / 100, *(values @ mixing).round(4).T], schema=schema))


def measure(folder: Path, samples: int, suffix: str, options: list[str]) -> Cost:
    data, run, out = (folder / f"{samples}{end}" for end in (suffix, "-run", "-out"))
    # A child's peak memory starts at its parent's, so another process writes the file.
    subprocess.run([sys.executable, __file__, "--write", data, f"--samples={samples}"], check=True)
    training = ["data_loader=series", f"data_loader.args.data_dir={data}", "task=anomaly"]
    commands = [
        ["train", *training, "data_loader.args.window=auto", *options, f"run_dir={run}"],
        ["infer", f"run={run}", "split=all", f"out={out}"],
    ]
    started, cache = time.perf_counter(), str(folder / "cache")
    costs = [cost_of("-m", "trainrig", *command, TRAINRIG_CACHE=cache) for command in commands]
    seconds, peak = sum(cost[0] for cost in costs), max(cost[1] for cost in costs)
    data.unlink()
    windows = read_json(out / "metrics.json")["records"]
    return Cost(windows, seconds, time.perf_counter() - started, peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--write", type=Path, help="only write the recording, to this file")
    parser.add_argument("options", nargs="*", help="further options of the training")
    given = parser.parse_args()
    if given.write:
        write_recording(given.write, given.samples)
        return 0

    print(describe_machine("torch", "pyarrow"), end="\n\n")
    print_header("Samples", "Windows", "CPU seconds", "Wall seconds", "Peak memory (GB)")
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for samples in (START_UP_SAMPLES, given.samples // 10, given.samples):
            cost = measure(Path(folder), samples, f".{given.format}", given.options)
            seconds = (f"{cost.cpu_seconds:.0f}", f"{cost.wall_seconds:.0f}")
            print_row(f"{samples:,}", f"{cost.windows:,}", *seconds, f"{cost.peak_bytes / 1e9:.2f}")
            costs.append(cost)
    start_up, tenth, whole = (cost.cpu_seconds for cost in costs)
    share = (tenth - start_up) / (whole - start_up)
    print(f"\nA tenth takes {tenth / whole:.0%} of the time, or {share:.0%} after start-up.")
    return print_targets(
        {
            f"Under {MOST_SECONDS} CPU seconds": whole < MOST_SECONDS,
            f"Under {MOST_BYTES / 1e9} GB": costs[-1].peak_bytes < MOST_BYTES,
            "After start-up, a tenth of the samples takes 5% to 20% of the time": 0.05
            < share
            < 0.2,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
