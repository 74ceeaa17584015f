"""Comparing the files of two runs, or of two inferences."""

import csv
import io
from pathlib import Path

import numpy as np
import safetensors.torch

from trainrig.errors import RunError
from trainrig.formatting import counted, listed
from trainrig.inference.writing import ARRAYS, TABLE
from trainrig.io.files import read_json, read_text
from trainrig.predictor.saving import DESCRIPTION, WEIGHTS
from trainrig.runs.folder import LOCK, METRICS, RECORD, Folder
from trainrig.runs.inventory import DIGESTS_FILE, SPLITS_FILE


def differing_results(stored: Folder, again: Folder) -> list[str]:
    """A sentence for each result that is not the same to the byte."""
    if stored.record["kind"] == "training":
        names = [Path("model", WEIGHTS), Path(METRICS)]
    else:
        files = (path for path in sorted(again.path.rglob("*")) if path.is_file())
        not_results = (RECORD, LOCK, SPLITS_FILE, DIGESTS_FILE)
        names = [path.relative_to(again.path) for path in files if path.name not in not_results]
    found = [
        f"Result: {name} {how}."
        for name in names
        if (how := _difference(stored.path / name, again.path / name))
    ]
    if not found and stored.record.get("scores") != again.record.get("scores"):
        found.append(f"Result: the scores in {RECORD} differ.")
    if not found and stored.record["kind"] == "training":
        found += _description_differences(stored.path / "model", again.path / "model")
    return found


def _difference(old: Path, new: Path) -> str | None:
    if not old.is_file():
        return "is missing"
    if old.read_bytes() == new.read_bytes():
        return None
    detail = {WEIGHTS: _of_weights, ARRAYS: _of_arrays, TABLE: _of_rows, METRICS: _of_lines}
    try:
        return f"differs {detail[old.name](old, new)}"
    except (KeyError, ValueError, OSError, RuntimeError, safetensors.SafetensorError):
        return "differs"


def _of_weights(old: Path, new: Path) -> str:
    before, now = safetensors.torch.load_file(old), safetensors.torch.load_file(new)
    gaps = [(now[n].double() - t.double()).abs().max() for n, t in before.items() if t.numel()]
    return f"by up to {max(gaps):.3g}"


def _of_arrays(old: Path, new: Path) -> str:
    with np.load(old) as before, np.load(new) as now:
        numeric = [name for name in before if before[name].dtype.kind == "f"]
        return f"by up to {max(np.nanmax(np.abs(before[n] - now[n])) for n in numeric):.3g}"


def _of_rows(old: Path, new: Path) -> str:
    before, now = (
        {row[0]: row for row in csv.reader(io.StringIO(read_text(path, RunError))) if row}
        for path in (old, new)
    )
    ids = [id for id in before | now if before.get(id) != now.get(id)]
    return f"in {counted(len(ids), 'row')} ({listed(ids)})"


def _of_lines(old: Path, new: Path) -> str:
    before, now = old.read_bytes().splitlines(), new.read_bytes().splitlines()
    same = [a == b for a, b in zip(before, now, strict=False)]
    return f"from epoch {[*same, False].index(False) + 1} on"


def _description_differences(old: Path, new: Path) -> list[str]:
    """What was fitted. The rest of `model.json` holds settings, which a resume may change."""
    before, now = (read_json(folder / DESCRIPTION, RunError) for folder in (old, new))
    # A later release may fit more than the one that stored the run.
    now["task_fitted"] = {name: now["task_fitted"].get(name) for name in before["task_fitted"]}
    keys = [key for key in ("task_fitted", "scaling") if before.get(key) != now[key]]
    return [f"Result: {key} in model/{DESCRIPTION} differs." for key in keys]
