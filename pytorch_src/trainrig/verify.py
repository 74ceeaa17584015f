"""Repeating a run or an inference from its own record, and saying what has changed."""

import csv
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from trainrig.config.factory import require_trust
from trainrig.config.files import read_settings
from trainrig.config.overrides import differences, lay_over
from trainrig.config.schema import InferConfig, TrainConfig
from trainrig.data.recipe import Recipe
from trainrig.errors import DataError, RunError
from trainrig.formatting import counted, listed
from trainrig.inference.run import ARRAYS, TABLE
from trainrig.io.files import read_text
from trainrig.predictor import storage
from trainrig.predictor.storage import DESCRIPTION, WEIGHTS, edited_files, use_saved_code
from trainrig.runs.folder import CONFIG, LOCK, METRICS, RECORD, Folder, software
from trainrig.runs.inventory import (
    DIGESTS_FILE,
    SPLITS_FILE,
    RecordInventory,
    account,
    changed_feedback,
)
from trainrig.terminal import is_log_shown, log, show_log


def differing_results(stored: Folder, again: Folder) -> list[str]:
    """A sentence for each result that is not the same to the byte."""
    if stored.record["kind"] == "training":
        names = [Path("model", WEIGHTS), *([Path(METRICS)] if again.history else [])]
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
        how = detail[old.name](old, new)
        return how and f"differs {how}"
    except (KeyError, ValueError, OSError, RuntimeError, safetensors.SafetensorError):
        return "differs"


def _of_weights(old: Path, new: Path) -> str | None:
    """Return None if the files differ only by the names that an earlier release gave tensors."""
    before, now = (storage.upgraded(file.parent, file.read_bytes())[1] for file in (old, new))
    if safetensors.torch.save(before) == new.read_bytes():
        return None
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
    before, now = (storage.upgraded(f, (f / WEIGHTS).read_bytes())[0] for f in (old, new))
    # A later release may fit more than the one that stored the run.
    now["task_fitted"] = {name: now["task_fitted"].get(name) for name in before["task_fitted"]}
    fitted = ["task_fitted", "scaling", *before.keys() & {"reference"}]
    keys = [key for key in fitted if before.get(key) != now.get(key)]
    return [f"Result: {key} in model/{DESCRIPTION} differs." for key in keys]


@dataclass
class Findings:
    differences: list[str] = field(default_factory=list)
    """In the data or in the results. With none, the repeat is exact."""
    circumstances: list[str] = field(default_factory=list)
    """What else has changed, and may be the cause."""


def verify(folder: Folder, *, trust: bool) -> Findings:
    record = folder.record
    if record["status"] != "finished":
        raise RunError(f"{folder.path} is {record['status']}, so there is no result to verify.")
    findings = Findings()
    repeat = _repeat_training if record["kind"] == "training" else _repeat_inference
    with tempfile.TemporaryDirectory() as scratch:
        try:
            again = repeat(folder, Path(scratch), findings, trust)
        except DataError as error:
            again = None
            findings.differences.append(f"The data can no longer be used. {error}")
        now = again.record if again else software()
        if again:
            findings.differences += differing_results(folder, again)
    findings.circumstances += _other_circumstances(record, now)
    return findings


def _repeat_training(run: Folder, scratch: Path, findings: Findings, trust: bool) -> Folder | None:
    from trainrig.training import preparation
    from trainrig.training.run import train

    settings = read_settings(run.path / CONFIG)
    if not trust:
        require_trust(settings, run.path / CONFIG)
    else:
        edited = edited_files(run.path / "model")
        findings.circumstances += [f"The file {name} has been edited." for name in edited]
        use_saved_code(run.path / "model", over_edits=False)
    findings.circumstances += _changes("Config key", run.record["config"], settings)
    for resume in run.record["resumes"]:
        changes = _changes(
            "Config key", *({k: v[n] for k, v in resume["changed"].items()} for n in (0, 1))
        )
        if resume.get("stretched"):
            changes.append("That stretched the learning-rate schedule, unlike in an unbroken run.")
        findings.circumstances += [f"At a resume at step {resume['step']}: {c}" for c in changes]
    here = {"run_dir": str(scratch / "run"), "report": False, "logger": None, "trust": trust}
    config = TrainConfig.parse(lay_over(settings | here, {"data_loader": {"args": run.own_data}}))

    uncached = config.data_loader.with_args(**_no_cache(config.data_loader.args))
    _, opened = preparation.open_loader(config.model_copy(update={"data_loader": uncached}))
    recipe = None
    if config.init_from:
        described = storage.read_description(run.path)
        if not trust:
            require_trust(described, run.path)
        recipe = Recipe.from_json(described["recipe"])
    loader = preparation.split(config, opened, recipe)
    stored = RecordInventory.read(run)
    if not _same_data(run, RecordInventory.of(loader, stored.row_hash), account(loader), findings):
        return None
    log.info("The records are the same. Training again...")
    with _quiet_and_cold(scratch):
        return train(config)


def _repeat_inference(
    folder: Folder, scratch: Path, findings: Findings, trust: bool
) -> Folder | None:
    from trainrig.inference.run import infer

    here = {"out": str(scratch / "inference"), "report": False, "trust": trust}
    # An inference that does not name `drift` was made before there was any.
    settings = {"drift": False} | folder.record["config"] | here
    model = Path(settings["run"], *folder.record["model"].get("members", [])[:1])
    stored = storage.read_description(model)["data_loader"]["args"]
    settings["data_loader"]["args"] |= _no_cache(stored)
    inventory = RecordInventory.read(folder)
    with _quiet_and_cold(None):
        again = infer(InferConfig.parse(settings), inventory.row_hash)
    _same_data(folder, RecordInventory.read(again), again.record["data"], findings)
    return again


def _no_cache(args: dict[str, Any]) -> dict[str, Any]:
    """Return the argument that turns the cache off, so that every file is read again."""
    return {"cache": False} if "cache" in args else {}


def _same_data(
    stored: Folder, now: RecordInventory, data: dict[str, Any], findings: Findings
) -> bool:
    changes = changed_feedback(stored.record["data"], data)
    changes += RecordInventory.read(stored).changes_in(now)
    findings.differences += [f"Data: {change}." for change in changes]
    return not changes


@contextmanager
def _quiet_and_cold(scratch: Path | None) -> Iterator[None]:
    """Print nothing and, given `scratch`, start with an empty cache there."""
    shown, before = is_log_shown(), dict(os.environ)
    show_log(False)
    if scratch:
        os.environ["TRAINRIG_CACHE"] = str(scratch / "cache")
    try:
        yield
    finally:
        show_log(shown)
        os.environ.clear()
        os.environ.update(before)


def _other_circumstances(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    imported = before["packages"].keys() & now["packages"].keys()
    versions = ({name: record["packages"][name] for name in imported} for record in (before, now))
    changes = _changes("Package", *versions)
    for key, title in {"hardware": "Hardware", "git": "Git", "model": "Model"}.items():
        if before.get(key) and now.get(key):
            changes += _changes(title, before[key], now[key])
    return changes


def _changes(title: str, before: Any, now: Any) -> list[str]:
    return [
        f"{title} {key} was {old}, and is {new}."
        for key, (old, new) in sorted(differences(before, now).items())
    ]
