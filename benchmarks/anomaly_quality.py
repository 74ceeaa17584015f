"""task=anomaly on real and synthetic curves, with default options, against its targets.

The tightening and unscrewing runs go through the commands. The other parts need hundreds of fits
or arrays that are made here, so they call the same detector in this process.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.io import loadmat
from scipy.spatial.distance import cdist
from sklearn.covariance import LedoitWolf
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from measure import describe_machine
from trainrig.datasets.series import SeriesDataLoader
from trainrig.models import ViewDetector
from trainrig.models.detector.features import Measured
from trainrig.tasks.threshold import Threshold, tail_of

RATE = 0.01
SCREW = ["task.args.normal={result:OK}", "data_loader.args.id_column=run"]
SCREW += ["data_loader.args.channels=[angle,torque]"]
PIECE = 2048

Scorer = Callable[[np.ndarray], np.ndarray]


def row(*cells: object, met: bool | None = None) -> bool:
    """Print a row of a Markdown table, and return whether its target is met, if it has one."""
    verdict = [] if met is None else ["met" if met else "MISSED"]
    print(f"| {' | '.join(map(str, [*cells, *verdict]))} |", flush=True)
    return met is None or bool(met)


def header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def share(flags: pd.Series) -> str:
    return f"{flags.sum()} of {len(flags)} ({flags.mean():.1%})"


def tested(data: Path, run: Path, *options: str) -> tuple[pd.DataFrame, float]:
    """Train with a cold cache. Return the test predictions, and the training's processor time."""
    env = os.environ | {"TRAINRIG_CACHE": f"{run}-cache"}

    def command(*arguments: str) -> None:
        line = [sys.executable, "-m", "trainrig", *arguments]
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL, env=env)

    before, folder = sum(os.times()[2:4]), f"data_loader.args.data_dir={data}"
    command("train", "data_loader=series", "task=anomaly", folder, *options, f"run_dir={run}")
    seconds = sum(os.times()[2:4]) - before
    command("infer", f"run={run}", f"out={run / 'tested'}", "report=false")
    return pd.read_csv(run / "tested" / "predictions.csv", index_col="id"), seconds


def caught_and_false(found: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    is_fault = found["known_as"] == "fault"
    return found["is_anomaly"][is_fault], found["is_anomaly"][~is_fault]


def unscrewing(data: Path, scratch: Path) -> bool:
    options = ["task.args.normal={label:loesbar}", "report=false"]
    options += ["data_loader.args.channels=[angle_values,torque_values]"]
    caught, false = caught_and_false(tested(data / "unscrewing", scratch / "un", *options)[0])
    header("Data", "Faults caught", "False alarms", "95% at 2%")
    met = caught.mean() >= 0.95 and false.mean() <= 0.02
    return row("Unscrewing", share(caught), share(false), met=met)


def screw(data: Path, scratch: Path) -> bool:
    steps = pd.read_csv(data / "screw" / "runs.csv", index_col="run")["steps"]
    found, seconds = tested(data / "screw", scratch / "screw", *SCREW)
    caught, false = caught_and_false(found)
    hard = caught[steps[caught.index] == 4]
    header("Data", "Faults caught", "Of four steps", "False alarms", "Time", "95%, 85%, 1.5%, 30 s")
    met = caught.mean() >= 0.95 and hard.mean() >= 0.85 and false.mean() <= 0.015 and seconds < 30
    return row("Screw", share(caught), share(hard), share(false), f"{seconds:.0f} s", met=met)


def dirty(data: Path, scratch: Path) -> bool:
    """Relabel random faults of the training split as OK, and test on the other faults."""
    runs = pd.read_csv(data / "screw" / "runs.csv", index_col="run")
    training = runs[runs["split"] == "train"]
    good, faults = (training["result"] == "OK").sum(), training[training["result"] != "OK"]
    header("Dirt", "Other faults caught", "False alarms", "Dirt among suspects", "Target at 2.5%")
    met = True
    for seed, (dirt, target) in enumerate(
        [(0.003, 0.88), (0.01, 0.88), (0.02, 0.88), (0.03, 0.75)]
    ):
        (folder := scratch / f"dirty-{seed}").mkdir()
        (folder / "curves.parquet").symlink_to(data / "screw" / "curves.parquet")
        hidden = faults.sample(round(good * dirt / (1 - dirt)), random_state=seed).index
        labels = runs["result"].mask(runs.index.isin(hidden), "OK")
        runs.assign(result=labels).to_csv(folder / "runs.csv")
        run = scratch / f"dirty-run-{seed}"
        caught, false = caught_and_false(tested(folder, run, *SCREW, "report=false")[0])
        suspects = pd.read_csv(run / "suspects.csv")["id"]
        listed = f"{hidden.isin(suspects).sum()} of {len(hidden)}, in a list of {len(suspects)}"
        is_met = caught.mean() >= target and false.mean() <= 0.025
        met &= row(f"{dirt:.1%}", share(caught), share(false), listed, met=is_met)
    return met


def batches(curves: np.ndarray) -> Iterator[Measured]:
    return map(Measured, torch.from_numpy(np.atleast_3d(curves)).split(64))


def fitted(curves: np.ndarray) -> tuple[Scorer, float]:
    """Return the default detector's scores as a function, and its threshold for `RATE`."""
    detector = ViewDetector()
    found = detector.learn(batches(curves))
    tails = {"train": tail_of(found.scores.numpy(), whole=True)}

    def scores(new: np.ndarray) -> np.ndarray:
        return torch.cat([detector(batch).score for batch in batches(new)]).numpy()

    return scores, Threshold.of(tails, RATE, found.fence or np.inf).value


def bearings(data: Path, _: Path) -> bool:
    """The first two thirds of the healthy recording train. The rest is tested, alone and mixed."""

    def pieces(name: str) -> np.ndarray:
        file = loadmat(data / "bearings" / f"{name}_0.mat")
        [values] = [values.ravel() for key, values in file.items() if key.endswith("_FE_time")]
        return values[: len(values) // PIECE * PIECE].reshape(-1, PIECE)

    def band_distances(edges: np.ndarray, new: np.ndarray) -> np.ndarray:
        powers = (np.abs(np.fft.rfft(part)) ** 2 for part in (known, new))
        old_bands, new_bands = (np.log(np.add.reduceat(p, edges, axis=1)) for p in powers)
        return LedoitWolf().fit(old_bands).mahalanobis(new_bands)

    known, healthy = np.split(pieces("Normal"), [80])
    even = np.arange(32) * 32 + 1
    geometric = np.geomspace(1, 993, 33)[:-1].astype(int) + np.arange(32)
    scores, met = fitted(known)[0], True
    header("Bearing fault", "AUROC", "32 even bands", "32 geometric bands", "Within 0.02")
    for name in ("B007", "IR007"):
        fault = pieces(name)[-len(healthy) :]
        fault = fault * (healthy.std(axis=1) / fault.std(axis=1) / 5)[:, None]
        new, labels = np.concatenate([healthy, healthy + fault]), np.repeat([0, 1], len(healthy))
        each = scores(new), band_distances(even, new), band_distances(geometric, new)
        own, *peers = (roc_auc_score(labels, values) for values in each)
        met &= row(name, *(f"{a:.3f}" for a in (own, *peers)), met=own >= max(peers) - 0.02)
    return met


def simple_scores(known: np.ndarray, new: np.ndarray) -> Iterator[np.ndarray]:
    """The distances to the 1 and 5 nearest raw curves, self-normalised curves and spectra."""
    for form in (
        lambda x: x,
        lambda x: (x - x.mean(axis=1, keepdims=True)) / (x.std(axis=1, keepdims=True) + 1e-12),
        lambda x: np.abs(np.fft.rfft(x)),
        lambda x: np.log(np.abs(np.fft.rfft(x)) + 1e-3),
    ):
        distances = np.sort(cdist(form(new), form(known)), axis=1)
        yield from (distances[:, :count].mean(axis=1) for count in (1, 5))


def ucr(data: Path, _: Path) -> bool:
    """Each class in turn is normal. A set's best simple method is chosen on its test records."""
    header("UCR set", "AUROC", "Best simple method")
    table = []
    for folder in sorted(path for path in (data / "ucr").iterdir() if path.is_dir()):
        source = SeriesDataLoader(folder).source
        curves = np.stack([source.read(n, ["signal"])["signal"][:, 0] for n in range(len(source))])
        labels, is_training, areas = source.columns["label"], source.columns["split"] == "train", []
        for label in np.intersect1d(labels[is_training], labels[~is_training]):
            learns = is_training & (labels == label)
            known, new = curves[learns], curves[~learns]
            each = fitted(known)[0](new), *simple_scores(known, new)
            areas.append([roc_auc_score(labels[~learns] != label, scores) for scores in each])
        own, *peers = np.mean(areas, axis=0)
        table.append((own, max(peers)))
        row(folder.name, f"{own:.3f}", f"{max(peers):.3f}")
    own, best = np.mean(table, axis=0)
    header("UCR sets", "Mean AUROC", "Best simple method of each", "At least that")
    return row(len(table), f"{own:.3f}", f"{best:.3f}", met=own >= best)


def waves(records: int, rows: int, channels: int, seed: int = 0) -> np.ndarray:
    """Synthetic sines, which vary in phase and amplitude, with noise of spread 0.1."""
    random = np.random.RandomState(seed)
    phase, gain = random.randn(2, records, 1, channels)
    clean = np.sin(2 * np.pi * (np.linspace(0, 1, rows)[:, None] + 0.01 * phase)) * (1 + gain / 20)
    return (clean + 0.1 * random.randn(*clean.shape)).astype(np.float32)


def channels(*_: Path) -> bool:
    """A bump in one of 50 synthetic channels, with thresholds set on further normal records.

    For 50 detectors of one channel to have the rate together, each may have a fiftieth of it.
    """
    known, normal = waves(500, 100, 50), waves(1000, 100, 50, seed=1)
    together, alone = fitted(known)[0], fitted(known[..., 7])[0]
    limit = np.quantile(together(normal), 1 - RATE)
    # All channels are drawn alike, so each is a further normal record for the single detector.
    limits = np.quantile(alone(np.concatenate(normal.T.mT[:25])), [1 - RATE / 50, 1 - RATE])
    header("Bump", "Among 50 channels", "Alone, at 0.02%", "Alone, at 1%", "Within 10 points")
    met = True
    for height in (0.2, 0.3, 0.4):
        faults = waves(200, 100, 50, seed=2)
        faults[:, 45:55, 7] += height
        own, peers = (together(faults) > limit).mean(), (alone(faults[..., 7])[:, None] > limits)
        cells = (f"{caught:.0%}" for caught in (own, *peers.mean(axis=0)))
        met &= row(height, *cells, met=own >= peers[:, 0].mean() - 0.1)
    return met


def cost(shape: tuple[int, int, int]) -> tuple[float, float]:
    """Return the processor seconds and the further peak MB of fitting to and scoring `shape`."""
    torch.set_num_threads(1)
    before, started = peak_megabytes(), time.process_time()
    curves = waves(*shape)
    fitted(curves)[0](curves)
    return time.process_time() - started, peak_megabytes() - before


def peak_megabytes() -> float:
    """From Linux. `getrusage` would include the peak of the parent process."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def growth(*_: Path) -> bool:
    """Each size is measured in a process of its own, so that its peak memory is its own."""
    shapes = [(500, 1000, 2), (5000, 1000, 2), (500, 10_000, 2), (500, 1000, 20)]
    header("Records, samples, channels", "Time", "Memory", "At most 12 times the first")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        costs = np.array(list(pool.map(cost, shapes)))
    is_linear = (costs <= 12 * costs[0]).all(axis=1)
    for shape, (seconds, megabytes), met in zip(shapes, costs, is_linear, strict=True):
        row(shape, f"{seconds:.1f} s", f"{megabytes:.0f} MB", met=met)
    return bool(is_linear.all())


def similar(data: Path, scratch: Path) -> bool:
    """How often the nearest fault is of a flagged fault's own kind, and the report's kinds.

    The demo's kinds are planted. A screw's kind is the step in which its run stopped, and only
    the faults of its test split count. The peer compares the curves themselves.
    """

    def command(*arguments: object) -> None:
        line = [sys.executable, "-m", "trainrig", *map(str, arguments)]
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)

    def outlines(folder: Path, **options: object) -> pd.DataFrame:
        source, at = SeriesDataLoader(folder, **options).source, np.linspace(0, 1, 128)
        curves = (source.read(n, ["signal"])["signal"] for n in range(len(source)))
        rows = [curve[(at * (len(curve) - 1)).astype(int)].T.ravel() for curve in curves]
        return pd.DataFrame(rows, source.ids.astype(str))

    def judged(name: str, run: Path, known: pd.DataFrame, new: pd.DataFrame, *more: str) -> bool:
        """`known` and `new` hold each fault's outline and, last, its `kind`, by its id."""
        command("infer", f"run={run}", *more, f"out={run / 'out'}")
        found = pd.read_csv(run / "out" / "predictions.csv", dtype=str).set_index("id")
        new = new[found["is_anomaly"][new.index] == "True"]
        scale = known.iloc[:, :-1].std().replace(0, 1)
        distances = cdist(new.iloc[:, :-1] / scale, known.iloc[:, :-1] / scale)
        distances[distances == 0] = np.inf
        nearest = found["nearest_fault"][new.index], known.index[distances.argmin(axis=1)]
        ours, peer = (new["kind"] == known["kind"][ids].to_numpy() for ids in nearest)
        by_kind = (f"{same.groupby(new['kind']).mean().mean():.1%}" for same in (ours, peer))

        page = (run / "out" / "report.html").read_text(encoding="utf-8")
        listing = page.partition("<h2>Flagged records")[2].partition("</table>")[0]
        kinds = pd.Series(dict(re.findall(r"<tr><td>(\w+)<.*?<td>yes</td><td>(\d*)", listing)))
        agreement = adjusted_rand_score(new["kind"], kinds[new.index])
        cells = share(ours), share(peer), *by_kind, len(set(kinds) - {""}), f"{agreement:.2f}"
        return row(name, *cells, met=ours.mean() >= 0.9)

    header("Data", "Same kind", "Peer", "Mean over kinds", "Peer", "Kinds", "Rand index", "90%")
    train, faults = ["train", "data_loader=series", "task=anomaly", "report=false"], []
    for seed, records in enumerate((720, 2400)):
        command("demo", "series", scratch / f"demo-{seed}", "--records", records, "--seed", seed)
        kinds = pd.read_csv(scratch / f"demo-{seed}" / "parts.csv", index_col="id")["fault"]
        faults.append(outlines(scratch / f"demo-{seed}").assign(kind=kinds).query("kind != 'none'"))
    run, folder = scratch / "similar-demo", f"data_loader.args.data_dir={scratch / 'demo-0'}"
    command(*train, folder, SCREW[0], f"run_dir={run}")
    met = judged("Synthetic press fits", run, faults[0], faults[1], f"data={scratch / 'demo-1'}")

    run, folder = scratch / "similar-screw", f"data_loader.args.data_dir={data / 'screw'}"
    command(*train, folder, *SCREW, f"run_dir={run}")
    runs = pd.read_csv(data / "screw" / "runs.csv", dtype=str).set_index("run")
    curves = outlines(data / "screw", id_column="run", channels=["angle", "torque"])
    known = curves.assign(kind=runs["steps"]).loc[runs.index[runs["result"] != "OK"]]
    return judged("Screws", run, known, known[runs["split"][known.index] == "test"]) and met


PARTS = {
    part.__name__: part
    for part in (unscrewing, screw, dirty, bearings, ucr, channels, growth, similar)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds screw, unscrewing, bearings and ucr")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    given = parser.parse_args()
    print(describe_machine("torch", "scikit-learn"))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINRIG_CACHE"] = str(Path(scratch, "cache"))
        met = [PARTS[name](given.data.resolve(), Path(scratch)) for name in given.parts]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
