"""Windows of long recordings, real and synthetic, with default options, against their targets.

Each figure is computed here, from the predictions and the raw files, and not by trainrig's metrics.
"""

import argparse
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import trainrig
from anomaly_quality import header, row
from measure import describe_machine
from training_runs import predictions, train

RATE = 0.01
BASELINE = 400


def trained(run: Path, data: Path, *options: str) -> Path:
    train(run, f"data={data}", *options, "report=false")
    return run


def per_sample(folder: Path, windows: pd.DataFrame) -> pd.DataFrame:
    """Return each labelled sample after the baseline, with the latest ended window's verdict."""
    parts = []
    for file in sorted(folder.glob("*/[0-9]*.csv")):
        own = windows[windows["recording"].isin([file.stem, f"{file.parent.name}/{file.stem}"])]
        faults = pd.read_csv(file, sep=";")["anomaly"][BASELINE:] > 0
        latest = own["end"].searchsorted(faults.index, "right") - 1
        assert len(own), f"{file} has no window."
        # After a gap in time at the baseline's end, no window has ended yet, so there is no alarm.
        flags = own["is_anomaly"].to_numpy()[latest] & (latest >= 0)
        parts.append(pd.DataFrame({"fault": faults, "flag": flags, "odd": int(file.stem) % 2 == 1}))
    return pd.concat(parts)


def pump(data: Path, scratch: Path) -> bool:
    """The detector was designed on the even-numbered files, so the odd ones are the fair test."""
    data, options = data / "pump", ("window=auto", f"baseline={BASELINE}")
    header("Pump: known to be normal", "Scored on", "F1", "False alarms", "Target: 0.80 at 13.6%")

    def scored(known: str, files: str, samples: pd.DataFrame, has_target: bool) -> bool:
        fault, flag = samples["fault"], samples["flag"]
        f1, false = 2 * (fault & flag).sum() / (fault.sum() + flag.sum()), flag[~fault].mean()
        cells = known, files, f"{f1:.3f}", f"{false:.1%}"
        return row(*cells, met=f1 >= 0.8 and false <= 0.136) if has_target else row(*cells, "")

    met, normal = [], "normal={anomaly:0}"
    for number, (known, more) in enumerate([("The baselines", ()), (f"`{normal}`", (normal,))]):
        run = trained(scratch / f"pump{number}", data, *options, *more)
        samples = per_sample(data, windows := predictions(run, f"data={data}"))
        met.append(scored(known, "All 34 files", samples, True))
        scored(known, "The even files", samples[~samples["odd"]], False)
        scored(known, "The odd files", samples[samples["odd"]], False)
        free = windows["is_anomaly"][windows["recording"].str.contains("free")].mean()
        row(known, "The recording without faults", "", f"{free:.1%}", "")

    # Above, the labels of most scored files took part in the threshold. Here none does.
    halves = []
    for is_odd, others in (False, "*[13579].csv"), (True, "*[02468].csv"):
        half = shutil.copytree(
            data, scratch / f"half{is_odd}", ignore=shutil.ignore_patterns(others)
        )
        run = trained(scratch / f"pump{is_odd}", half, *options, normal)
        samples = per_sample(data, predictions(run, f"data={data}"))
        halves.append(samples[samples["odd"] != is_odd])
    scored(f"`{normal}` in the other half", "All 34 files", pd.concat(halves), False)
    return all(met)


def bearing_faults(data: Path, scratch: Path) -> bool:
    run = trained(
        scratch / "healthy", data / "bearings", "window=auto", "normal={recording:Normal_0}"
    )
    header("Bearings: a detector of the healthy one", "Windows", "Flagged", "Target")
    met = []
    for name, own in predictions(run).groupby("recording"):
        share, is_healthy = own["is_anomaly"].mean(), name == "Normal_0"
        what = f"{name}, from sample {own['start'].min():,}"
        met.append(
            row(what, len(own), f"{share:.1%}", met=share <= 0.03 if is_healthy else share >= 0.99)
        )
    return all(met)


def bearing_classes(data: Path, scratch: Path) -> bool:
    run = trained(scratch / "states", data / "bearings", "window=auto", "target=recording")
    found = predictions(run)
    header("Bearings: three states", "Windows", "Accuracy", "Target: 99%")
    what = f"Each recording, from sample {found['start'].min():,} or later"
    accuracy = (found["prediction"] == found["recording"]).mean()
    return row(what, len(found), f"{accuracy:.1%}", met=accuracy >= 0.99)


def turbofan(data: Path, scratch: Path) -> bool:
    """The engines are simulated. The true life comes from the published file, capped at 125."""
    options = "window=30", "remaining_life=125", "task.args.coverage=0.9"
    found = predictions(trained(scratch / "engines", data / "turbofan", *options))
    engine = found["recording"].str.rpartition("/")[2].astype(int)
    cycles = np.bincount(np.loadtxt(data / "turbofan/test_FD001.txt", usecols=0, dtype=int))[engine]
    later = cycles - 1 - found["end"]
    true = (np.loadtxt(data / "turbofan/RUL_FD001.txt")[engine - 1] + later).clip(upper=125)
    is_inside = true.between(found["prediction_low"], found["prediction_high"])
    header("Turbofan: the test engines", "Windows", "RMSE", "90% intervals cover", "Target")
    met = []
    for what, at, limit in ("Each one's last window", later == 0, 12), ("All", later >= 0, np.inf):
        rmse, covered = ((found["prediction"] - true)[at] ** 2).mean() ** 0.5, is_inside[at].mean()
        cells = what, f"{at.sum():,}", f"{rmse:.2f}", f"{covered:.1%}"
        met.append(row(*cells, met=rmse <= limit and 0.85 <= covered <= 0.95))
    return all(met)


Plant = Callable[[np.random.Generator, int], np.ndarray]
"""It gives a recording of (samples, channels). Its wiring is the same for every generator."""


def noise(random: np.random.Generator, count: int, memories: list[float]) -> np.ndarray:
    """Return AR(1) noise of variance 1, with a channel for each coefficient."""
    each = [
        lfilter([np.sqrt(1 - a * a)], [1, -a], random.normal(size=count + 3000)) for a in memories
    ]
    return np.stack(each, axis=1)[3000:]


def walks(random: np.random.Generator, count: int) -> np.ndarray:
    """Six channels follow two random walks."""
    wiring = np.random.default_rng(0).normal(size=(2, 6))
    return random.normal(size=(count, 2)).cumsum(axis=0) @ wiring + random.normal(size=(count, 6))


def process(random: np.random.Generator, count: int) -> np.ndarray:
    """52 channels follow 12 slow states. Some are valves that copy a sensor, and some are held."""
    fixed = np.random.default_rng(0)
    wiring = fixed.normal(size=(12, 52)) * (fixed.random((12, 52)) < 0.3)
    states = noise(random, count, list(1 - 10 ** fixed.uniform(-2.5, -0.5, 12)))
    own = noise(random, count, list(fixed.choice([0, 0, 0.5, 0.9], 52)))
    samples = states @ wiring + own * 10 ** fixed.uniform(-1.3, 0.5, 52)
    samples[:, -4:] = 3 * samples[:, 1:5] + 0.01 * random.normal(size=(count, 4))
    samples[:, 22:41] = samples[np.arange(count) // 3 * 3, 22:41]
    return samples


def days(random: np.random.Generator, count: int) -> np.ndarray:
    """Six channels follow a cycle of 288 samples, whose height drifts."""
    phases = np.random.default_rng(0).random(6) + random.random()
    cycles = np.sin(2 * np.pi * (np.arange(count)[:, None] / 288 + phases))
    return cycles * (1 + 0.2 * noise(random, count, [0.998])) + 0.2 * noise(
        random, count, [0.7] * 6
    )


def coarse(random: np.random.Generator, count: int) -> np.ndarray:
    """Four sensors whose resolution is coarser than their noise, and a constant."""
    values = noise(random, count, [0, 0.9, 0.99, 0.5]) * [0.6, 0.6, 0.6, 0.25] + 0.2
    return np.column_stack([values.round(), np.full(count, 0.1)])


PLANTS: dict[str, Plant] = {
    "AR(1), 0.9": lambda random, count: noise(random, count, [0.9] * 5),
    "AR(1), 0.99": lambda random, count: noise(random, count, [0.99] * 5),
    "Random walks": walks,
    "52 related channels": process,
    "Daily cycles": days,
    "Coarse sensors": coarse,
    "Drift under noise": lambda r, n: noise(r, n, [0] * 5) + 0.5 * noise(r, n, [0.998] * 5),
    "Heavy tails": lambda r, n: lfilter([1], [1, -0.6], r.standard_t(3, (n, 5)), axis=0),
}
TRAININGS = {"500 samples": (1, 500, 0), "5,000": (1, 5000, 0), "8 baselines": (8, 500, BASELINE)}
"""The number of recordings, their length and the baseline."""
SEEDS, NEW_RECORDINGS, NEW_SAMPLES, SHIFT = 4, 4, 1500, 6


def plants(data: Path, scratch: Path) -> bool:
    """The false alarms on new recordings, and how much of a shift in one channel is flagged."""
    logging.getLogger("trainrig").setLevel(logging.ERROR)

    def table(recordings: list[np.ndarray]) -> pd.DataFrame:
        parts = (
            pd.DataFrame(own).add_prefix("sensor").assign(id=n) for n, own in enumerate(recordings)
        )
        return pd.concat(parts)

    header(f"Synthetic: false alarms (a shift of {SHIFT} deviations)", *TRAININGS, "Target: 2%")
    met = []
    for name, plant in PLANTS.items():
        cells, worst = [], 0.0
        for count, length, baseline in TRAININGS.values():
            shares = []
            for random in map(np.random.default_rng, range(100, 100 + SEEDS)):
                normal = [plant(random, length) for _ in range(count)]
                options = {"window": "auto", "stride": 1, "id_column": "id"}
                run = trainrig.train(
                    data=table(normal),
                    data_loader={"args": options | ({"baseline": baseline} if baseline else {})},
                    run_dir=tempfile.mkdtemp(dir=scratch),
                    report=False,
                    verbose=False,
                )
                new = [plant(random, NEW_SAMPLES) for _ in range(NEW_RECORDINGS + 1)]
                new[0][1000:, 0] += SHIFT * normal[0][:, 0].std()
                found = run.predict(table(new))
                is_shifted, flags = found["recording"].astype(int) == 0, found["is_anomaly"]
                shares.append(
                    [flags[~is_shifted].mean(), flags[is_shifted & (found["start"] >= 1000)].mean()]
                )
            false, caught = np.mean(shares, axis=0)
            cells.append(f"{false:.1%} ({caught:.0%})")
            worst = max(worst, false)
        has_target = name.startswith("AR(1)")
        met.append(
            row(name, *cells, met=worst <= 2 * RATE) if has_target else row(name, *cells, "")
        )
    return all(met)


PARTS: dict[str, Callable[[Path, Path], bool]] = {
    "pump": pump,
    "bearing_faults": bearing_faults,
    "bearing_classes": bearing_classes,
    "turbofan": turbofan,
    "plants": plants,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds pump, bearings and turbofan")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    given = parser.parse_args()
    print(describe_machine("torch"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINRIG_CACHE"] = str(Path(scratch, "cache"))
        met = [PARTS[name](given.data.resolve(), Path(scratch)) for name in given.parts]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
