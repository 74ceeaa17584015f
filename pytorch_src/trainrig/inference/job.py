"""An inference from beginning to end."""

import itertools
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainrig.compute import hardware
from trainrig.compute.device_batches import DeviceBatches
from trainrig.compute.ranks import Ranks, on_ranks
from trainrig.compute.signals import StopRequest, stoppable
from trainrig.config import factory
from trainrig.config.schema import InferConfig
from trainrig.data import Batch, Loader
from trainrig.data.records import ROW_HASH
from trainrig.errors import ConfigError, RunError
from trainrig.inference import choosing, ensemble
from trainrig.inference.writing import TABLE, write_predictions
from trainrig.io.allocation import usable_cores
from trainrig.io.files import absolute, write_json
from trainrig.predictor import Predictor, evaluation, saving
from trainrig.predictor.ranges import RangeWatch
from trainrig.report.scores import verdict
from trainrig.runs.folder import REPORT, START_AGAIN, Folder, now, software
from trainrig.runs.inventory import SPLITS_FILE, RecordInventory, account, warn_of_gaps
from trainrig.tasks import Outputs, Task
from trainrig.terminal import collected_warnings, log, progress_bar, short


def infer(config: InferConfig, row_hash: str = ROW_HASH) -> Folder:
    """Predict into a new folder. Another `row_hash` serves to repeat a stored inference."""
    return on_ranks(config.trainer.devices, partial(_infer, config, row_hash, sys.argv))


def load_predictor(config: InferConfig) -> Predictor:
    """Return the model of `config.run`, with the overrides of its task."""
    try:
        predictor = saving.load_model(config.run, trust=config.trust)
    except RunError as error:
        run = Folder(absolute(config.run))
        if runs := ensemble.runs_in(config.run):
            raise RunError(
                f"{run.path} is a sweep, which only infer.py applies as an ensemble. Give one of "
                f"its runs, such as {runs[0].path}."
            ) from error
        if run.has_checkpoint and (status := run.record["status"]) != "finished":
            cause = f"The run {run.path} is {status}, and has no model yet."
            raise RunError(cause if status == "running" else f"{cause} {run.way_on()}") from error
        raise
    task, overrides = predictor.specs["task"], config.task.args
    factory.complete(task.with_args(**overrides), Task, "task")
    for name, value in overrides.items():
        if name not in predictor.task.adjustable and value != task.args.get(name):
            raise ConfigError(choosing.SETTLED, f"task.args.{name}")
    return (
        saving.with_specs(predictor, task=task.with_args(**overrides)) if overrides else predictor
    )


def use_hardware(
    config: InferConfig, predictor: Predictor, device: torch.device, ranks: Ranks
) -> int:
    """Choose the kernels and the threads, and return the number of those."""
    if device.type == "cuda":
        hardware.use_deterministic_kernels(True)
    # With the run's own number of threads, its scores come out the same to the last digit.
    as_in_training = min(predictor.about["threads"], usable_cores())
    return hardware.use_threads(config.trainer.threads or as_in_training, ranks)


def _infer(config: InferConfig, row_hash: str, command: list[str], ranks: Ranks) -> Folder:
    with collected_warnings() as warnings, ExitStack() as stack:
        stop = stack.enter_context(stoppable(lambda: START_AGAIN, impatient=ranks.count == 1))
        started = now()
        if ranks.is_first:
            Folder.refuse_used(config.out, "inference")
        device = hardware.choose_device(config.trainer.accelerator, ranks)
        members, trained_on, home, identity = _open(config)
        predictor = members[0]
        opened = choosing.open_loader(config, predictor)
        split, loader = choosing.choose_records(config, predictor, opened, trained_on)
        threads = use_hardware(config, predictor, device, ranks)

        row_hash = trained_on.row_hash if trained_on else row_hash
        inventory, data = RecordInventory.of(loader, row_hash), account(loader)
        _warn_before(predictor, loader, data)
        if trained_on:
            scored = set(predictor.recipe.targets) <= loader.fields.keys()
            choosing.warn_of_overlap(inventory, trained_on, scored=scored, is_new=bool(config.data))

        folder = None
        if ranks.is_first:
            parent = Path(config.runs_dir or home, "inference")
            folder = Folder.create(config.out, parent, "inference")
            stack.enter_context(folder.locked())
            folder.begin(
                "inference",
                started=started,
                command=command,
                config=_as_stored(config, split, threads, ranks),
                model=identity | predictor.about,
                hardware=hardware.describe(device, ranks),
                **software(),
                data=data | {"fingerprint": inventory.fingerprint},
            )
            stack.enter_context(folder.running(warnings))
            stack.enter_context(stop.explained(folder.way_on))
            inventory.write(folder.path)
        folder = ranks.from_first(folder)
        found = _predict([member.to(device) for member in members], loader, folder, ranks, stop)
        if ranks.is_first:
            _write(folder, predictor, loader, found, split, warnings)
        return folder


def _open(
    config: InferConfig,
) -> tuple[list[Predictor], RecordInventory | None, Path, dict[str, Any]]:
    """Return the model or a sweep's models, their records, their folder, and their identity."""
    if runs := ensemble.runs_in(config.run):
        members = [load_predictor(config.model_copy(update={"run": str(r.path)})) for r in runs]
        identity = ensemble.identify(config.run, runs)
        return ensemble.checked(members), ensemble.joint_inventory(runs), Path(config.run), identity
    predictor, run = load_predictor(config), _run_of(config)
    trained_on = RecordInventory.read(run) if run else None
    return [predictor], trained_on, run.path if run else Path("runs"), saving.identify(config.run)


def _warn_before(predictor: Predictor, loader: Loader, data: dict[str, Any]) -> None:
    evaluation.refuse_unseen_inputs(predictor, loader, loader.indices)
    warn_of_gaps(data, absent=False)
    if predictor.about["synthetic"] and not data["synthetic"]:
        log.warning("The model was trained on synthetic data, and knows nothing of real data.")
    for caution in predictor.task.cautions():
        log.warning(caution)


def _predict(
    members: Sequence[Predictor], loader: Loader, folder: Folder, ranks: Ranks, stop: StopRequest
) -> evaluation.Evaluation:
    """Ranks take whole batches in turn, so that their number changes nothing."""
    predictor, *others = members
    plan, watch = ranks.my_turns(loader.plan()), RangeWatch(predictor.ranges, loader.fields)
    done = itertools.count(1)

    def on_batch(batch: Batch, outputs: Outputs) -> None:
        predictor.task.write_batch(folder.path, loader.source, batch, outputs)
        update(next(done))
        stop.check()

    with progress_bar("Predicting", len(plan)) as update:
        batches = watch.over(DeviceBatches(loader, predictor).batches(plan))
        if others:
            loaders = (ensemble.loader_for(member, predictor, loader) for member in others)
            theirs = [own.batches(plan) for own in loaders]
            mine = ensemble.apply(members, [batches, *theirs], on_batch)
        else:
            mine = evaluation.apply(predictor, batches, full=True, on_batch=on_batch)
    results, watches = zip(*ranks.gather((mine, watch)), strict=True)
    for other in watches[1:]:
        watches[0].merge(other)
    for warning in watches[0].warnings():
        log.warning(warning)
    return evaluation.combine(predictor.task, evaluation.interleave(results))


def _write(
    folder: Folder,
    predictor: Predictor,
    loader: Loader,
    found: evaluation.Evaluation,
    split: str,
    warnings: Sequence[str],
) -> None:
    record, task = folder.record, predictor.task
    synthetic = record["data"]["synthetic"]
    write_predictions(folder.path, found.ids, found.outputs)
    more = task.write_summary(folder.path, loader.source, found.ids, found.outputs)
    write_json(folder.path / "metrics.json", more | found.scores() | {"synthetic": synthetic})
    if record["config"]["report"]:
        from trainrig.report.reports import report_on

        report_on(folder, task, loader.source, {split: found}, warnings)
    for finding in task.findings(found.outputs):
        log.info(finding)
    sentence = verdict(task, split, found.scores(), loader.source)
    log.info(f"Score: {sentence}" if found.metrics else sentence)
    log.info(f"Predictions: {short(folder.path / TABLE)}")
    if record["config"]["report"]:
        log.info(f"Report: {short(folder.path / REPORT)}")


def _run_of(config: InferConfig) -> Folder | None:
    """The run that the model lies in, unless it has been taken out of it."""
    model = saving.find_model(config.run)
    is_in_run = model.name == "model" and (model.parent / SPLITS_FILE).is_file()
    return Folder.open(model.parent, "training") if is_in_run else None


def _as_stored(config: InferConfig, split: str, threads: int, ranks: Ranks) -> dict[str, Any]:
    stored = config.model_dump(mode="json", exclude={"trust", "out", "runs_dir"})
    stored["trainer"] |= {"threads": threads, "devices": ranks.count}
    for holder, key in (
        (stored, "run"),
        (stored, "data"),
        (stored["data_loader"]["args"], "data_dir"),
    ):
        if holder.get(key):
            holder[key] = str(absolute(holder[key]))
    return stored | {"split": split}
