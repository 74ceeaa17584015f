"""An inference from beginning to end."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trainrig.compute import hardware
from trainrig.compute.feed import Feed
from trainrig.compute.launch import on_ranks
from trainrig.compute.ranks import Ranks
from trainrig.config.schema import InferConfig
from trainrig.data import Loader
from trainrig.files import absolute, write_json
from trainrig.inference import choosing
from trainrig.inference.writing import TABLE, write_predictions
from trainrig.predictor import Predictor, evaluation, saving
from trainrig.predictor.ranges import RangeWatch
from trainrig.report.scores import verdict
from trainrig.runs import provenance
from trainrig.runs.census import SPLITS_FILE, Census, account, warn_of_gaps
from trainrig.runs.folder import REPORT, Folder, now
from trainrig.terminal import collected_warnings, log, progress_bar, short


def infer(config: InferConfig) -> Folder:
    return on_ranks(config.trainer.devices, partial(_infer, config, sys.argv))


def prepare(config: InferConfig) -> tuple[Predictor, Loader, str]:
    """The model, a loader of the records to predict for, and the name of their split."""
    predictor = saving.load_model(config.run, trust=config.trust)
    loader = choosing.open_loader(config, predictor)
    return predictor, loader, choosing.choose_records(config, predictor, loader, _census(config))


def _infer(config: InferConfig, command: list[str], ranks: Ranks) -> Folder:
    with collected_warnings() as warnings:
        started = now()
        if ranks.is_first:
            Folder.refuse_used(config.out)
        device = hardware.choose_device(config.trainer.accelerator, ranks)
        predictor, loader, split = prepare(config)
        # With the run's own number of threads, its scores come out the same to the last digit.
        threads = hardware.use_threads(config.trainer.threads or predictor.about["threads"], ranks)
        if device.type == "cuda":
            hardware.use_deterministic_kernels(True)

        census, data = Census.of(loader), account(loader)
        _warn_before(config, predictor, loader, census, data)
        found = _predict(predictor.to(device), loader, ranks)
        folder = None
        if ranks.is_first:
            folder = Folder.create(config.out, _default_home(config))
            with folder.locked():
                Folder.refuse_used(folder.path)
                folder.note(
                    kind="inference",
                    started=started,
                    command=command,
                    config=_as_stored(config, split, threads, ranks),
                    model=saving.identify(config.run) | predictor.about,
                    hardware=hardware.describe(device, ranks),
                    **provenance.software(),
                    data=data | {"fingerprint": census.fingerprint},
                )
                with folder.running(warnings):
                    census.write(folder.path)
                    _write(folder, predictor, found, split, warnings)
        return ranks.from_first(folder)


def _warn_before(
    config: InferConfig, predictor: Predictor, loader: Loader, census: Census, data: dict[str, Any]
) -> None:
    is_new = config.data is not None
    evaluation.refuse_unseen_inputs(predictor, loader, loader.indices)
    warn_of_gaps(data, absent=False)
    if predictor.about["synthetic"] and not data["synthetic"]:
        log.warning("The model was trained on synthetic data, and knows nothing of real data.")
    if run := _census(config):
        scored = set(predictor.recipe.targets) <= loader.fields.keys()
        choosing.warn_of_overlap(census, run, scored=scored, is_new=is_new)
    for caution in predictor.task.cautions():
        log.warning(caution)


def _predict(predictor: Predictor, loader: Loader, ranks: Ranks) -> evaluation.Evaluation:
    """Ranks take whole batches in turn, so that their number changes nothing."""
    plan = ranks.my_turns(loader.plan())
    watch, mine = RangeWatch(predictor.ranges, loader.fields), []
    with progress_bar("Predicting", len(plan)) as update:
        for batch in Feed(loader, predictor).batches(plan):
            mine += evaluation.apply(predictor, [batch], full=True, watch=watch)
            update(len(mine))
    results, watches = zip(*ranks.gather((mine, watch)), strict=True)
    for other in watches[1:]:
        watches[0].merge(other)
    for warning in watches[0].warnings():
        log.warning(warning)
    return evaluation.combine(predictor.task, evaluation.interleave(results))


def _write(
    folder: Folder,
    predictor: Predictor,
    found: evaluation.Evaluation,
    split: str,
    warnings: Sequence[str],
) -> None:
    record, task = folder.record, predictor.task
    synthetic = record["data"]["synthetic"]
    write_predictions(folder.path, found.ids, found.outputs)
    write_json(folder.path / "metrics.json", found.scores() | {"synthetic": synthetic})
    if record["config"]["report"]:
        from trainrig.report.reports import report_on

        report_on(folder, task, {split: found}, warnings)
    for finding in task.findings(found.outputs):
        log.info(finding)
    log.info(
        f"{'Score: ' if found.metrics else ''}{verdict(task, split, found.scores(), synthetic)}"
    )
    log.info(f"Predictions: {short(folder.path / TABLE)}")
    if record["config"]["report"]:
        log.info(f"Report: {short(folder.path / REPORT)}")


def _run_of(config: InferConfig) -> Folder | None:
    """The run that the model lies in, unless it has been taken out of it."""
    model = saving.find_model(config.run)
    is_in_run = model.name == "model" and (model.parent / SPLITS_FILE).is_file()
    return Folder.open(model.parent, "training") if is_in_run else None


def _census(config: InferConfig) -> Census | None:
    run = _run_of(config)
    return run and Census.read(run)


def _default_home(config: InferConfig) -> Path:
    run = _run_of(config)
    return (run.path if run else Path("runs")) / "inference"


def _as_stored(config: InferConfig, split: str, threads: int, ranks: Ranks) -> dict[str, Any]:
    stored = config.model_dump(mode="json", exclude={"trust", "out"})
    stored["trainer"] |= {"threads": threads, "devices": ranks.count}
    for holder, key in (
        (stored, "run"),
        (stored, "data"),
        (stored["data_loader"]["args"], "data_dir"),
    ):
        if holder.get(key):
            holder[key] = str(absolute(holder[key]))
    return stored | {"split": split}
