"""`train.py -m`: Hydra's sweeper and launcher choose and start the jobs."""

import math
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from trainrig.cli import explain
from trainrig.cli.arguments import take
from trainrig.cli.compare import show
from trainrig.cli.train import train_once
from trainrig.compute.ranks import joined
from trainrig.config import presets
from trainrig.config.compose import chooses_preset, compose_training
from trainrig.config.overrides import parse_overrides
from trainrig.errors import ConfigError, Stopped, TrainrigError
from trainrig.formatting import counted
from trainrig.io.files import absolute, write_text
from trainrig.runs.folder import RECORD, Folder, new_folder
from trainrig.terminal import log, short

FAILED = "{}.failed"
"""Jobs may run in other processes, so each that fails leaves its cause in the sweep's folder."""


def sweep(file: Path | None, overrides: list[Override]) -> int:
    if take(overrides, "resume"):
        raise ConfigError("resume the runs of a sweep one by one, without -m.", "resume")
    fixed = [o for o in overrides if not o.is_sweep_override() and not o.is_hydra_override()]
    settings = compose_training(file, fixed).settings()
    with joined() as ranks:
        folder = ranks.from_first(_new_home(settings) if ranks.is_first else None)
    swept = [o for o in overrides if o.is_sweep_override() or o.is_hydra_override()]
    job = partial(_job, file, [str(o.input_line) for o in fixed], folder)
    try:
        _hydra().multirun("train", job, [*map(_for_hydra, swept), *_housekeeping(folder)], False)
    except HydraException as error:
        raise ConfigError(str(error).split("\n\n")[0].replace("\n", " ")) from error
    finally:
        GlobalHydra.instance().clear()
        (folder / "multirun.yaml").unlink(missing_ok=True)  # Hydra saw only the swept settings.

    failures = sorted(folder.glob(FAILED.format("*")), key=lambda path: int(path.stem))
    runs = sorted((path.parent for path in folder.glob(f"*/{RECORD}")), key=lambda p: int(p.name))
    if ranks.is_first and runs:
        log.info(f"\nSweep: {short(folder)}")
        show([Folder(path) for path in runs], folder if settings.get("report", True) else None)
    for path in failures:
        log.warning(f"Job {path.stem} failed: {path.read_text(encoding='utf-8').strip()}")
    if failures:
        log.warning(f"{counted(len(failures), 'job')} failed.")
    return 1 if failures else 0


def _job(file: Path | None, fixed: Sequence[str], folder: Path, _: object) -> float:
    """Train once. Returns the score on validation records, for sweepers that optimise it."""
    hydra = HydraConfig.get()
    own = [line.removeprefix("++") for line in hydra.overrides.task]
    name = " ".join(own)
    log.info(f"\nJob {hydra.job.num}: {name}")
    try:
        run_dir = f"run_dir={folder / str(hydra.job.num)}"
        record = train_once(file, parse_overrides([*fixed, *own, run_dir])).record
    except Stopped as stop:
        raise SystemExit(explain(stop)) from None  # Hydra would go on to the next job.
    except Exception as error:
        if isinstance(error, TrainrigError):
            explain(error)
        else:
            traceback.print_exc()
        write_text(folder / FAILED.format(hydra.job.num), f"{name}: {error}\n")
        return math.nan
    scores = record["scores"]
    split = "val" if "val" in scores else next(iter(scores))
    return scores[split]["metrics"].get(record["score"]["name"], math.nan)


def _new_home(settings: dict[str, object]) -> Path:
    if settings.get("run_dir"):
        return Folder.create(str(settings["run_dir"]), Path()).path
    return new_folder(
        absolute(str(settings.get("runs_dir", "runs"))) / str(settings["name"]), "sweep_"
    )


def _hydra() -> Hydra:
    version.setbase("1.3")
    hydra = Hydra("train", presets.hydra_loader())
    GlobalHydra.instance().initialize(hydra)
    return hydra


def _for_hydra(override: Override) -> str:
    """Hydra composes each job too, if only to check it, and wants `++` before a new key."""
    line = str(override.input_line)
    is_plain = chooses_preset(override) or override.is_hydra_override()
    return line if is_plain else f"++{line.lstrip('+')}"


def _housekeeping(folder: Path) -> list[str]:
    (where,) = parse_overrides([f"run_dir={folder}"])
    return [
        f"hydra.sweep.dir={where.get_value_element_as_str()}",
        "hydra.sweep.subdir=''",
        "hydra.output_subdir=null",
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
    ]
