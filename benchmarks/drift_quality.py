"""How often drift is reported on real records, unchanged and changed, against its targets.

Each changed data set is written to files and read as an inference reads it, once. The batches are
then drawn from its measured rows.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from anomaly_quality import SCREW, header, row
from measure import describe_machine
from trainrig.config.schema import InferConfig
from trainrig.inference import records
from trainrig.monitoring.drift import Drift, Monitor
from trainrig.monitoring.reference import times_of
from trainrig.predictor import storage
from trainrig.runs.folder import Folder
from trainrig.runs.inventory import RecordInventory

BATCHES, SIZE, FAULTS = 100, 200, 6
MOST_FALSE, FEWEST_FOUND = 5, 95


@dataclass(frozen=True)
class Measured:
    """The rows that drift is judged by, with the records' ids and times."""

    monitor: Monitor
    ids: np.ndarray
    rows: np.ndarray
    times: np.ndarray | None

    def judge(self, at: np.ndarray) -> Drift:
        return self.monitor.judge(self.rows[at], None if self.times is None else self.times[at])

    def draws(self, among: Iterable[object], size: int = SIZE) -> list[np.ndarray]:
        random, pool = np.random.default_rng(0), np.flatnonzero(np.isin(self.ids, list(among)))
        return [random.choice(pool, size, replace=False) for _ in range(BATCHES)]


def train(run: Path, data: Path, split: str, *options: str) -> np.ndarray:
    """Train, and return the ids of `split`."""
    places = [f"data_loader.args.data_dir={data}", f"run_dir={run}", "report=false"]
    line = [sys.executable, "-m", "trainrig", "train", *options, *places]
    subprocess.run(line, check=True, capture_output=True)
    inventory = RecordInventory.read(Folder.open(run, "training"))
    return inventory.ids[inventory.in_split(split)]


def measured(run: Path, data: Path) -> Measured:
    config, predictor = InferConfig(run=str(run), data=str(data)), storage.load_model(run)
    opened, monitor = records.open_loader(config, predictor), Monitor(predictor)
    loader = records.choose_records(config, predictor, opened, None)[1]
    rows = [monitor.measure(batch, outputs) for batch, _, outputs in predictor.decoded(loader)]
    return Measured(monitor, np.array(loader.ids), np.concatenate(rows), times_of(loader))


def count(data: Measured, batches: Iterable[np.ndarray], test: Callable[[Drift], object]) -> int:
    return sum(bool(test(data.judge(batch))) for batch in batches)


def names(name: str, direction: str) -> Callable[[Drift], bool]:
    return lambda drift: [(c.name, c.direction) for c in drift.causes[:1]] == [(name, direction)]


def with_faults(data: Measured, good: Iterable[object], bad: Iterable[object]) -> list[np.ndarray]:
    pairs = zip(data.draws(good, SIZE - FAULTS), data.draws(bad, FAULTS), strict=True)
    return list(map(np.concatenate, pairs))


def screw(shared: Path, scratch: Path, split: str) -> list[bool]:
    run, source = scratch / "screw-run", shared / "screw"
    held_out = train(run, source, split, "data_loader=series", "task=anomaly", *SCREW)
    runs, curves = pd.read_csv(source / "runs.csv"), pd.read_parquet(source / "curves.parquet")
    good = runs["run"][runs["run"].isin(held_out) & (runs["result"] == "OK")]
    is_bad = (runs["result"] != "OK") & ((runs["split"] == "test") == (split == "test"))

    def with_gain(gain: float, ids: Iterable[int]) -> Measured:
        (folder := scratch / f"screw-{gain}").mkdir(exist_ok=True)
        runs[runs["run"].isin(ids)].to_csv(folder / "runs.csv", index=False)
        chosen = curves[curves["run"].isin(ids)]
        chosen.assign(torque=chosen["torque"] * gain).to_parquet(folder / "curves.parquet")
        return measured(run, folder)

    same, lower = with_gain(1, [*good, *runs["run"][is_bad]]), with_gain(0.96, list(good))
    false = count(same, same.draws(good), lambda drift: drift.found)
    unclear = count(same, same.draws(good), lambda drift: drift.found is None)
    undated = count(replace(same, times=None), same.draws(good), lambda drift: drift.found)
    found = count(lower, lower.draws(good), names("torque", "lower"))
    dirty = with_faults(same, good, runs["run"][is_bad])
    shifts = count(same, dirty, lambda drift: drift.found)
    few = count(same, dirty, lambda drift: drift.status == "few")
    in_order = np.flatnonzero(np.isin(same.ids, good))
    in_order = in_order[np.argsort(same.times[in_order], kind="stable")]
    firsts = np.linspace(0, len(good) - SIZE, BATCHES).astype(int)
    stretches = [in_order[n : n + SIZE] for n in firsts]
    in_a_row = count(same, stretches, lambda drift: drift.found)
    open_in_a_row = count(same, stretches, lambda drift: drift.found is None)
    header(f"Screws: {BATCHES} batches of {SIZE} {split} runs", "Batches", "Target")
    met = [
        row("Good runs: drift", false, met=false <= MOST_FALSE),
        row("Good runs: not judged", unclear, ""),
        row("Good runs without their dates: drift", undated, met=undated <= MOST_FALSE),
        row("Good runs in a row: drift", in_a_row, met=in_a_row <= MOST_FALSE),
        row("Good runs in a row: not judged", open_in_a_row, ""),
        row("Torque 4% lower: named first", found, met=found >= FEWEST_FOUND),
        row("3% real faults: drift", shifts, met=shifts <= MOST_FALSE),
        row("3% real faults: single records are said to stand out", few, ""),
    ]
    print(f"\n{lower.judge(lower.draws(good)[0]).message}")
    return met


def housing(shared: Path, scratch: Path, split: str) -> list[bool]:
    run, file, target = (
        scratch / "housing-run",
        shared / "housing/housing.csv",
        "median_house_value",
    )
    options = [f"data_loader.args.target={target}", "data_loader.args.fill_missing=true"]
    options += ["data_loader.args.validation_split=0.2", "model=mlp", "trainer.epochs=3"]
    held_out = train(run, file, split, "data_loader=table", *options)
    table = pd.read_csv(file).iloc[held_out].drop(columns=[target, "split"])
    ids = range(len(table))

    def of(changed: pd.DataFrame) -> Measured:
        changed.to_csv(scratch / "changed.csv", index=False)
        return measured(run, scratch / "changed.csv")

    same = of(table)
    false = count(same, same.draws(ids), lambda drift: drift.found)
    header(f"Housing: {BATCHES} batches of {SIZE} {split} rows", "Batches", "Target")
    met = [row("Unchanged: drift", false, met=false <= MOST_FALSE)]
    for name in table.select_dtypes("number"):
        found, whole = [], 0
        for direction, sign in (("lower", -1), ("higher", 1)):
            data = of(table.assign(**{name: table[name] + sign * table[name].std() / 2}))
            found.append(count(data, data.draws(ids), names(name, direction)))
            whole += count(data, data.draws(ids), lambda drift: drift.status == "shift")
        cells = f"{found[0]} lower, {found[1]} higher; {whole} of both as a shift of all"
        met.append(row(f"`{name}` shifted: named first", cells, met=min(found) >= FEWEST_FOUND))
    # Housing has no faults, so some rows get a value ten times too large.
    wild = of(pd.concat([table, table.assign(median_income=10 * table["median_income"])]))
    dirty = with_faults(wild, ids, range(len(table), 2 * len(table)))
    shifts = count(wild, dirty, lambda drift: drift.found)
    return [*met, row("3% of rows with a wild value: drift", shifts, met=shifts <= MOST_FALSE)]


def unscrewing(shared: Path, scratch: Path, split: str) -> list[bool]:
    """Its training covers four days, which is too few to know how days differ."""
    run, source, size = scratch / "unscrewing-run", shared / "unscrewing", 150
    train(run, source, split, "normal={label:loesbar}")
    files = (source / ("test" if split == "test" else "train") / "loesbar").iterdir()
    texts = {file.name: file.read_text(encoding="latin-1") for file in files}

    def verdicts(gain: float) -> list[Drift]:
        (folder := scratch / f"unscrewing-{gain}").mkdir()
        for name, text in texts.items():
            record = json.loads(text)
            for graph in (step["graph"] for step in record["tightening steps"]):
                graph["torque values"] = [gain * value for value in graph["torque values"]]
            (folder / name).write_text(json.dumps(record))
        data = measured(run, folder)
        return [data.judge(batch) for batch in data.draws(data.ids, size)]

    false = sum(drift.found is not False for drift in verdicts(1))
    header(f"Unscrewing: {BATCHES} batches of {size} {split} runs", "Batches", "Target")
    met = [row("Good runs: drift, or not judged", false, met=false <= MOST_FALSE)]
    higher = verdicts(1.5)
    named = sum(map(names("torque_values", "higher"), higher))
    cells = f"{named}, with {sum(drift.status == 'unclear' for drift in higher)} unclear"
    row("Torque times 1.2: no drift", sum(drift.found is False for drift in verdicts(1.2)), "")
    return [*met, row("Torque times 1.5: named first", cells, met=named >= FEWEST_FOUND)]


PARTS = {"screw": screw, "housing": housing, "unscrewing": unscrewing}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds screw, housing and unscrewing")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--split", choices=["val", "test"], default="test", help="val, to design")
    given = parser.parse_args()
    print(describe_machine("torch"))
    torch.set_num_threads(1)
    logging.getLogger("trainrig").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["TRAINRIG_CACHE"] = str(scratch / "cache")
        met = [PARTS[name](given.data.resolve(), scratch, given.split) for name in given.parts]
    return int(not all(map(all, met)))


if __name__ == "__main__":
    sys.exit(main())
