"""Doing the work again, on the data as it is now, in a folder that is thrown away."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainrig.config.factory import require_trust
from trainrig.config.layers import differences
from trainrig.config.reading import read_settings
from trainrig.config.schema import InferConfig, TrainConfig
from trainrig.data.recipe import Recipe
from trainrig.errors import DataError, RunError
from trainrig.predictor import saving
from trainrig.predictor.user_code import edited_files, use_saved_code
from trainrig.runs import provenance
from trainrig.runs.folder import CONFIG, Folder
from trainrig.runs.inventory import RecordInventory
from trainrig.terminal import is_log_shown, log, show_log
from trainrig.verify.results import differing_results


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
        now = again.record if again else provenance.software()
        if again:
            findings.differences += differing_results(folder, again)
    findings.circumstances += _other_circumstances(record, now)
    return findings


def _repeat_training(run: Folder, scratch: Path, findings: Findings, trust: bool) -> Folder | None:
    from trainrig.training import preparing
    from trainrig.training.job import train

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
    config = TrainConfig.parse(settings | here)

    uncached = config.data_loader.with_args(**_no_cache(config.data_loader.args))
    _, opened = preparing.open_loader(config.model_copy(update={"data_loader": uncached}))
    recipe = None
    if config.init_from:
        described = saving.read_description(run.path)
        if not trust:
            require_trust(described, run.path)
        recipe = Recipe.from_json(described["recipe"])
    loader = preparing.training_data(config, opened, recipe)
    stored = RecordInventory.read(run)
    if not _same_data(stored, RecordInventory.of(loader, stored.digest_version), findings):
        return None
    log.info("The records are the same. Training again...")
    with _quiet_and_cold(scratch):
        return train(config)


def _repeat_inference(
    folder: Folder, scratch: Path, findings: Findings, trust: bool
) -> Folder | None:
    from trainrig.inference.job import infer

    here = {"out": str(scratch / "inference"), "report": False, "trust": trust}
    settings = folder.record["config"] | here
    model = Path(settings["run"], *folder.record["model"].get("members", [])[:1])
    stored = saving.read_description(model)["data_loader"]["args"]
    settings["data_loader"]["args"] |= _no_cache(stored)
    inventory = RecordInventory.read(folder)
    with _quiet_and_cold(None):
        again = infer(InferConfig.parse(settings), inventory.digest_version)
    _same_data(inventory, RecordInventory.read(again), findings)
    return again


def _no_cache(args: dict[str, Any]) -> dict[str, Any]:
    """Return the argument that turns the cache off, so that every file is read again."""
    return {"cache": False} if "cache" in args else {}


def _same_data(stored: RecordInventory, now: RecordInventory, findings: Findings) -> bool:
    changes = stored.changes_in(now)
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
