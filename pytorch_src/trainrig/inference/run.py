"""An inference from beginning to end, and its `predictions.csv` and `predictions.npz`."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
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
from trainrig.formatting import inert
from trainrig.inference import records
from trainrig.io.allocation import usable_cores
from trainrig.io.files import absolute, atomic_file, write_csv, write_json
from trainrig.monitoring.drift import Drift, Monitor
from trainrig.monitoring.reference import times_of, without_classes
from trainrig.monitoring.review import review
from trainrig.predictor import Predictor, evaluation, storage
from trainrig.predictor.ensemble import Ensemble, members_of
from trainrig.predictor.scaling import RangeWatch
from trainrig.report.summary import summary
from trainrig.runs.folder import REPORT, START_AGAIN, Folder, now, software
from trainrig.runs.inventory import SPLITS_FILE, RecordInventory, account, warn_of_gaps
from trainrig.tasks import Outputs, Task, hooks
from trainrig.tasks.condensation.task import ObjectCondensation
from trainrig.tasks.events import write_events
from trainrig.tasks.inspection import SIGNATURE
from trainrig.terminal import collected_warnings, log, progress_bar, short


def infer(config: InferConfig, row_hash: str = ROW_HASH) -> Folder:
    """Predict into a new folder. Another `row_hash` serves to repeat a stored inference."""
    return on_ranks(config.trainer.devices, partial(_infer, config, row_hash, sys.argv))


def load_predictor(config: InferConfig) -> Predictor:
    """Return the model or the ensemble of `config.run`, with the overrides of its task."""
    try:
        predictor = storage.load_model(config.run, trust=config.trust)
    except RunError as error:
        run = Folder(absolute(config.run))
        if run.has_checkpoint and (status := run.record["status"]) != "finished":
            cause = f"The run {run.path} is {status}, and has no model yet."
            raise RunError(cause if status == "running" else f"{cause} {run.way_on()}") from error
        raise
    if not config.task.args:
        return predictor
    members = [_adjusted(member, config.task.args) for member in members_of(predictor)]
    return Ensemble(members).eval() if isinstance(predictor, Ensemble) else members[0]


def _adjusted(predictor: Predictor, overrides: Mapping[str, Any]) -> Predictor:
    task = predictor.specs["task"]
    adjustable = predictor.task.adjustable if isinstance(predictor.task, hooks.Adjustable) else ()
    factory.complete(task.with_args(**overrides), Task, "task")
    for name, value in overrides.items():
        if name not in adjustable and value != task.args.get(name):
            raise ConfigError(records.SETTLED, f"task.args.{name}")
    adjusted = storage.with_specs(predictor, task=task.with_args(**overrides))
    adjusted.reference = without_classes(adjusted.reference)
    return adjusted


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
        predictor = load_predictor(config)
        trained_on, home = training_of(config)
        opened = records.open_loader(config, predictor)
        split, loader = records.choose_records(config, predictor, opened, trained_on)
        threads = use_hardware(config, predictor, device, ranks)

        row_hash = trained_on.row_hash if trained_on else row_hash
        inventory, data = RecordInventory.of(loader, row_hash), account(loader)
        warn_before(predictor, loader, data)
        if trained_on:
            scored = set(predictor.recipe.targets) <= loader.fields.keys()
            records.warn_of_overlap(inventory, trained_on, scored=scored, is_new=bool(config.data))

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
                model=storage.identify(config.run) | predictor.about,
                hardware=hardware.describe(device, ranks),
                **software(),
                data=data | {"fingerprint": inventory.fingerprint},
            )
            stack.enter_context(folder.running(warnings))
            stack.enter_context(stop.explained(folder.way_on))
            inventory.write(folder.path)
        folder = ranks.from_first(folder)
        found, drift = predict_all(config, predictor.to(device), loader, folder, ranks, stop)
        if ranks.is_first:
            _write(folder, predictor, loader, found, drift, split, warnings)
        return folder


def training_of(config: InferConfig) -> tuple[RecordInventory | None, Path]:
    """Return the records of the run or the sweep, and the folder that its inferences go into.

    A model that has been taken out of its run does not know its records.
    """
    if runs := storage.runs_of_sweep(config.run):
        folders = [Folder.open(run, "training") for run in runs]
        return records.joint_inventory(folders), Path(config.run)
    model = storage.find_model(config.run)
    if model.name == "model" and (model.parent / SPLITS_FILE).is_file():
        return RecordInventory.read(Folder.open(model.parent, "training")), model.parent
    return None, Path("runs")


def warn_before(predictor: Predictor, loader: Loader, data: dict[str, Any]) -> None:
    evaluation.refuse_unseen_inputs(predictor, loader, loader.indices)
    warn_of_gaps(data, absent=False)
    if predictor.about["synthetic"] and not data["synthetic"]:
        log.warning("The model was trained on synthetic data, and knows nothing of real data.")
    for caution in predictor.cautions():
        log.warning(caution)


def predict_all(
    config: InferConfig,
    predictor: Predictor,
    loader: Loader,
    folder: Folder | None,
    ranks: Ranks,
    stop: StopRequest,
) -> tuple[evaluation.Evaluation, Drift | None]:
    """Return the predictions with their scores and, for new data, the verdict on drift.

    Ranks take whole batches in turn, so that their number changes nothing.
    """
    plan, watch = ranks.my_turns(loader.plan()), RangeWatch(predictor.ranges, loader.fields)
    monitor = Monitor(predictor) if config.drift and config.data is not None else None
    done, rows = itertools.count(1), []

    def on_batch(batch: Batch, outputs: Outputs) -> None:
        if folder and isinstance(predictor.task, hooks.WritesRecords):
            predictor.task.write_batch(folder.path, loader.source, batch, outputs)
        if monitor:
            rows.append(monitor.measure(batch, outputs))
        update(next(done))
        stop.check()

    with progress_bar("Predicting", len(plan)) as update:
        if isinstance(predictor, Ensemble):
            batches = predictor.batches(loader, plan)
        else:
            batches = DeviceBatches(loader, predictor).batches(plan)
        mine = evaluation.apply(predictor, watch.over(batches), full=True, on_batch=on_batch)
    results, watches, measured = zip(*ranks.gather((mine, watch, rows)), strict=True)
    for other in watches[1:]:
        watches[0].merge(other)
    for warning in watches[0].warnings():
        log.warning(warning)
    found = evaluation.combine(predictor.task, evaluation.interleave(results))
    found = evaluation.with_sample_metrics(predictor.task, loader.source, found)
    if not (monitor and ranks.is_first):
        return found, None
    times = times_of(loader) if monitor.width else None
    return found, monitor.judge(np.concatenate(evaluation.interleave(measured)), times)


def _write(
    folder: Folder,
    predictor: Predictor,
    loader: Loader,
    found: evaluation.Evaluation,
    drift: Drift | None,
    split: str,
    warnings: Sequence[str],
) -> None:
    record, task = folder.record, predictor.task
    synthetic = record["data"]["synthetic"]
    if reviewed := review(found, loader):
        found = reviewed.found
    write_predictions(folder.path, found.ids, found.outputs)
    write_events(folder.path, loader.source, found.outputs)
    more = {}
    if isinstance(task, hooks.WritesSummary):
        more = task.write_summary(folder.path, loader.source, found.ids, found.outputs)
    if isinstance(task, ObjectCondensation) and task.figures:
        from trainrig.report.condensation import write_figures

        write_figures(task, folder.path / "figures", found.ids, found.outputs, synthetic)
    more |= found.scores() | {"synthetic": synthetic}
    more |= {"feedback": reviewed.facts} if reviewed else {}
    write_json(folder.path / "metrics.json", more | ({"drift": drift.to_json()} if drift else {}))
    shown, remarks = (reviewed.shown, reviewed.sentences) if reviewed else (found, [])
    if record["config"]["report"]:
        from trainrig.report.drift import drift_section
        from trainrig.report.page import Section
        from trainrig.report.run import report_on

        sections = [Section("Feedback", remarks)] if remarks else []
        sections += [drift_section(drift)] if drift else []
        report_on(folder, task, loader.source, {split: shown}, warnings, sections=sections)
    for line in (*summary(task, record, split, shown, loader.source), *remarks):
        log.info(line)
    if drift:
        log.info(drift.message)
    log.info(f"Predictions: {short(folder.path / TABLE)}")
    if record["config"]["report"]:
        log.info(f"Report: {short(folder.path / REPORT)}")


def _as_stored(config: InferConfig, split: str, threads: int, ranks: Ranks) -> dict[str, Any]:
    stored = config.model_dump(mode="json", exclude={"trust", "out", "runs_dir"})
    stored["trainer"] |= {"threads": threads, "devices": ranks.count}
    for holder, key in (
        (stored, "run"),
        (stored, "data"),
        (stored, "feedback"),
        (stored["data_loader"]["args"], "data_dir"),
    ):
        if holder.get(key):
            holder[key] = str(absolute(holder[key]))
    return stored | {"split": split}


TABLE, ARRAYS = "predictions.csv", "predictions.npz"
CELLS_AT_ONCE = 2**17


def columns_of(ids: Sequence[int | str], outputs: Outputs) -> dict[str, np.ndarray]:
    """Return the columns of `predictions.csv`: the id, and each output with one value a record."""
    scalars = {name: v for name, v in outputs.items() if v.ndim == 1 and v.dtype != object}
    return {"id": np.array(ids)} | scalars


def write_predictions(folder: Path, ids: Sequence[int | str], outputs: Outputs) -> None:
    scalars = columns_of(ids, outputs)
    write_columns(folder / TABLE, scalars)

    arrays: dict[str, Any] = {}
    for name, values in outputs.items():
        if values.dtype == object:
            arrays[name] = np.concatenate(values.tolist())
            arrays[f"{name}_offsets"] = np.cumsum([0, *map(len, values)])
        elif name not in scalars and name != SIGNATURE:
            arrays[name] = values
    if arrays:
        with atomic_file(folder / ARRAYS) as file:
            np.savez(file, id=np.array(ids), **arrays)


def write_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write a CSV file in which no text is taken for a formula."""
    header = list(map(inert, columns))
    write_csv(path, itertools.chain([header], _rows(list(map(_coarsest, columns.values())))))


def _coarsest(values: np.ndarray) -> np.ndarray:
    """Return dates in whole seconds if all are, so that a column is written in one form."""
    is_whole = values.dtype.kind == "M" and (values == values.astype("M8[s]")).all()
    return values.astype("M8[s]") if is_whole else values


def _rows(columns: Sequence[np.ndarray]) -> Iterator[tuple[str, ...]]:
    step = 1 + CELLS_AT_ONCE // len(columns)
    for start in range(0, len(columns[0]), step):
        yield from zip(*(_cells(values[start : start + step]) for values in columns), strict=True)


def _cells(values: np.ndarray) -> list[str]:
    """Return a column as text. A number has the fewest digits that read back as the same."""
    if values.dtype.kind == "U":
        distinct, places = np.unique(values, return_inverse=True)
        return np.array(list(map(inert, distinct.tolist())), object)[places].tolist()
    if values.dtype.kind == "M":
        return values.astype(str).tolist()
    is_narrow = values.dtype.kind == "f" and values.itemsize < 8  # Python would widen these.
    cells = list(map(str, values if is_narrow else values.tolist()))
    for place in np.flatnonzero(values != values):
        cells[place] = ""
    return cells
