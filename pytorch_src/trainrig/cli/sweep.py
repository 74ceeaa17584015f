"""`train.py -m`: a sweeper chooses the jobs, and Hydra's launcher starts them."""

import gc
import math
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override

from trainrig.cli.compare import show
from trainrig.compute.ranks import joined
from trainrig.compute.signals import refuse_after_stop
from trainrig.config import presets
from trainrig.config.compose import UserSettings, chooses_preset, compose_training
from trainrig.config.overrides import parse_overrides, peek, take, with_credentials_aside
from trainrig.config.presets import multirun
from trainrig.config.schema import SHORT_KEYS
from trainrig.errors import ConfigError, Stopped, TrainrigError
from trainrig.formatting import counted, without_credentials
from trainrig.io.files import absolute, write_text
from trainrig.runs.comparison import Metric
from trainrig.runs.folder import RECORD, Folder, new_folder
from trainrig.terminal import command_to_type, explain, log, short, show_log
from trainrig.training.launch import launch

FAILED = "{}.failed"
"""Jobs may run in other processes, so each that fails leaves its cause in the sweep's folder."""


def sweep(file: Path | None, overrides: list[Override]) -> int:
    """Train each job that `overrides` stand for, and return the exit status."""
    if take(overrides, "resume"):
        raise ConfigError("resume the runs of a sweep one by one, without -m.", "resume")
    overrides = [with_credentials_aside(override) for override in overrides]
    fixed = [o for o in overrides if not o.is_sweep_override() and not o.is_hydra_override()]
    swept = [o for o in overrides if o.is_sweep_override() or o.is_hydra_override()]
    settings = _shared_settings(file, fixed, swept)
    is_tuning = peek(swept, "hydra/sweeper") == "optuna"
    if is_tuning:
        from trainrig.cli import optuna_sweeper
    with joined() as ranks:
        if is_tuning and ranks.count > 1:
            raise ConfigError("Tune from one process. trainer.devices=N gives a trial N ranks.")
        folder = ranks.from_first(_new_home(settings) if ranks.is_first else None)
    by_loss = peek(fixed, "trainer.monitor") is not None
    job = partial(_job, file, [str(o.input_line) for o in fixed], folder, by_loss)
    best = None
    try:
        typed = [*map(_for_hydra, swept), *_housekeeping(folder)]
        with multirun(presets.folders(), typed, job) as hydra:
            if is_tuning:
                best = optuna_sweeper.tune(hydra, swept, folder, by_loss)
            else:
                hydra.run_sweeper()
    finally:
        (folder / "multirun.yaml").unlink(missing_ok=True)  # Hydra saw only the swept settings.
    # submitit has pickled the presets as they are written, with any credentials in them.
    for path in folder.glob(".submitit/**/*.pkl"):
        path.unlink(missing_ok=True)

    failures = sorted(folder.glob(FAILED.format("*")), key=lambda path: int(path.stem))
    paths = sorted((path.parent for path in folder.glob(f"*/{RECORD}")), key=lambda p: int(p.name))
    if ranks.is_first and paths:
        log.info(f"\nSweep: {short(folder)}")
        report_folder = folder if settings.get("report", True) else None
        show([Folder(path) for path in paths], report_folder, is_sweep=True, by_loss=by_loss)
    for path in failures:
        log.warning(f"Job {path.stem} failed: {path.read_text(encoding='utf-8').strip()}")
    if failures:
        log.warning(f"{counted(len(failures), 'job')} failed.")
    if best:
        log.info(best)
        arguments = ["-c", str(short(folder / optuna_sweeper.BEST))]
        log.info(f"Train with its settings: {command_to_type('train', *arguments)}")
    has_failed = best is None if is_tuning else bool(failures)
    return int(has_failed)


def _job(file: Path | None, fixed: Sequence[str], folder: Path, by_loss: bool, _: object) -> float:
    """Train once. Returns the score on validation records, for sweepers that optimise it."""
    if not log.handlers:  # A launcher has started this process.
        show_log()
    hydra = HydraConfig.get()
    own = [line.removeprefix("++") for line in hydra.overrides.task]
    name = " ".join(own)
    try:
        refuse_after_stop(f"The sweep ends before job {hydra.job.num}.")
        log.info(f"\nJob {hydra.job.num}: {name}")
        run = Folder(folder / str(hydra.job.num))
        if run.has_checkpoint:  # A scheduler has requeued this job, so the run is its own.
            record = launch(None, parse_overrides([f"resume={run.path}", "trust=true"])).record
        else:
            record = launch(file, parse_overrides([*fixed, *own, f"run_dir={run.path}"])).record
    except Stopped as stop:
        raise SystemExit(explain(stop)) from None  # Hydra would go on to the next job.
    except Exception as error:
        if isinstance(error, TrainrigError):
            explain(error)
        else:
            traceback.print_exc()
        write_text(folder / FAILED.format(hydra.job.num), without_credentials(f"{name}: {error}\n"))
        return math.nan
    finally:
        gc.collect()  # The next job needs the memory of this one's model and batches.
    return Metric.objective(record, by_loss).value(record)


def _shared_settings(
    file: Path | None, fixed: Sequence[Override], swept: Sequence[Override]
) -> dict[str, Any]:
    """Return the options of all jobs. Where their data chooses the loader, it names the sweep."""
    composition = compose_training(file, fixed)
    settings = composition.settings()
    is_open = composition.follows_data or any(o.key_or_group in SHORT_KEYS for o in swept)
    is_named = "name" in UserSettings(composition) or "data_loader" in composition.chosen_groups
    if is_open and not is_named:
        settings["name"] = Path(str(settings["data_loader"]["args"].get("data_dir") or "data")).stem
    return settings


def _new_home(settings: dict[str, object]) -> Path:
    """Create the sweep's folder."""
    if settings.get("run_dir"):
        return Folder.create(str(settings["run_dir"]), Path()).path
    return new_folder(
        absolute(str(settings.get("runs_dir", "runs"))) / str(settings["name"]), "sweep_"
    )


def _for_hydra(override: Override) -> str:
    """Return the argument for Hydra, which checks each job and wants `++` before a new key."""
    line = str(override.input_line)
    is_plain = chooses_preset(override) or override.is_hydra_override()
    return line if is_plain else f"++{line.lstrip('+')}"


def _housekeeping(folder: Path) -> list[str]:
    """Return the arguments that point Hydra at `folder`, and turn off its own logs and files."""
    (where,) = parse_overrides([f"run_dir={folder}"])
    return [
        f"hydra.sweep.dir={where.get_value_element_as_str()}",
        "hydra.sweep.subdir=''",
        "hydra.output_subdir=null",
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
    ]
