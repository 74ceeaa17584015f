"""Several runs scored on the same records, each later one against the first."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from trainrig.compute.hardware import choose_device
from trainrig.compute.ranks import Ranks
from trainrig.config.schema import InferConfig, Overrides
from trainrig.data import Loader
from trainrig.data.field import windowing_of
from trainrig.data.plan import in_batches
from trainrig.data.windows import RECORDING, START
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, share_of
from trainrig.inference import records
from trainrig.inference.run import load_predictor, use_hardware, write_columns
from trainrig.io.files import write_json
from trainrig.monitoring.pairs import Pair, Scored, answers_of, table_of
from trainrig.predictor import Predictor, evaluation
from trainrig.runs.folder import RECORD, REPORT, Folder
from trainrig.runs.inventory import RecordInventory, account, find_ids, warn_of_gaps
from trainrig.terminal import collected_warnings, log, print_table, short

MOST_GROUPS, FEWEST_GROUPS = 200, 10
"""The records are put in groups, and each is left out in turn to see how a difference varies."""
MOSTLY_DISTINCT = 0.9
DISAGREEMENTS, SUMMARY = "disagreements.csv", "comparison.json"


def compare_on_data(
    runs: Sequence[Folder],
    names: Sequence[str],
    config: InferConfig,
    new_folder: Callable[[], Folder] | None,
) -> None:
    """Say how the runs do on `config.data`. Given a `new_folder`, also write it there."""
    with collected_warnings() as warnings, _said_once():
        configs = [config.model_copy(update={"run": str(run.path)}) for run in runs]
        predictors = _alike(configs, names)
        loaders = [_loader(*own) for own in zip(configs, predictors, strict=True)]
        ids, left_out = _fair_records(runs, names, loaders)
        groups = _groups(loaders[0], ids)
        scored = [
            _scored(*own, ids, groups)
            for own in zip(names, configs, predictors, loaders, strict=True)
        ]
    pairs = [Pair(scored[0], later) for later in scored[1:]]
    table = table_of(pairs)
    verdicts = [pair.verdict() for pair in pairs]
    findings = [*left_out, *(sentence for pair in pairs for sentence in pair.disagreements())]
    if table.rows:
        print_table(table.header, table.rows)
    for sentence in (*findings, *verdicts):
        log.info(sentence)
    if new_folder is None:
        return

    out, disputed = new_folder().path, answers_of(pairs)
    write_columns(out / DISAGREEMENTS, disputed)
    summary = [
        {"old": pair.old.name, "new": pair.new.name, "verdict": verdict}
        | {"metrics": {found.metric: asdict(found) for found in pair.differences}}
        for pair, verdict in zip(pairs, verdicts, strict=True)
    ]
    write_json(out / SUMMARY, {"records": len(ids), "pairs": summary})
    log.info(f"Disagreements: {short(out / DISAGREEMENTS)}")
    if config.report:
        from trainrig.report.comparison import report_on_pairs

        report_on_pairs(verdicts, findings, warnings, table, disputed, out / REPORT)
        log.info(f"Report: {short(out / REPORT)}")


@contextmanager
def _said_once() -> Iterator[None]:
    """Each model opens the data for itself, and would repeat what the others have said of it."""
    said = Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
        said[record.getMessage()] += 1
        return said[record.getMessage()] == 1

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _alike(configs: Sequence[InferConfig], names: Sequence[str]) -> list[Predictor]:
    """Load the models, which must solve one problem. Detectors get one rule for what is normal."""
    predictors = list(map(load_predictor, configs))
    problems = list(map(_problem_of, predictors))
    if len(set(problems)) > 1:
        found = listed(f"{name} does {own}" for name, own in zip(names, problems, strict=True))
        raise ConfigError(f"The runs cannot be scored alike: {found}.")
    rules = [predictor.specs["task"].args.get("normal") for predictor in predictors]
    normal = next(filter(None, rules), None)
    for place, config in enumerate(configs):
        if normal and rules[place] != normal:
            task = Overrides(args=config.task.args | {"normal": normal})
            predictors[place] = load_predictor(config.model_copy(update={"task": task}))
    return predictors


def _problem_of(predictor: Predictor) -> str:
    """Say what a model does. Windows of two sizes that have one id end at different samples."""
    recipe = predictor.recipe
    targets = f" of {listed(recipe.targets)}" if recipe.targets else ""
    cut = windowing_of(recipe.raw.values())
    return type(predictor.task).__name__ + targets + (f" on windows of {cut.size}" if cut else "")


def _loader(config: InferConfig, predictor: Predictor) -> Loader:
    opened = records.open_loader(config, predictor)
    loader = records.choose_records(config, predictor, opened, None)[1]
    evaluation.refuse_unseen_inputs(predictor, loader, loader.indices)
    warn_of_gaps(account(loader), absent=False)
    return loader


def _fair_records(
    runs: Sequence[Folder], names: Sequence[str], loaders: Sequence[Loader]
) -> tuple[np.ndarray, list[str]]:
    """Return the ids that every model reads and none has learned from, and what was left out."""
    ids = loaders[0].source.ids[loaders[0].indices]
    is_read, is_seen, sentences = np.ones(len(ids), bool), np.zeros(len(ids), bool), []
    for run, name, loader in zip(runs, names, loaders, strict=True):
        own = loader.source.ids[loader.indices]
        is_read &= find_ids(ids, own) >= 0
        seen = own[np.any([_learned_from(origin, loader) for origin in _lineage(run)], axis=0)]
        is_seen |= find_ids(ids, seen) >= 0
        if len(seen):
            share = share_of(len(seen), len(own), "record")
            sentences.append(f"Left out, since {name} has learned from them: {share}.")
    if unread := max(len(loader.indices) for loader in loaders) - int(is_read.sum()):
        sentences.append(f"Left out, since not every run read them: {counted(unread, 'record')}.")
    if not (is_read & ~is_seen).any():
        raise DataError(f"No record is left to compare the runs on. {' '.join(sentences)}")
    return ids[is_read & ~is_seen], sentences


def _lineage(run: Folder) -> Iterator[Folder]:
    """Yield a run, the run that it started from with `init_from`, and so on."""
    visited = set()
    while run.path not in visited:
        yield run
        visited.add(run.path)
        if not (origin := (run.record.get("model") or {}).get("location")):
            return
        if not (Path(origin).parent / RECORD).is_file():
            log.warning(
                f"{short(run.path)} started from {origin}, whose run is not there. The records "
                "that it trained on cannot be left out."
            )
            return
        run = Folder.open(Path(origin).parent, "training")


def _learned_from(run: Folder, loader: Loader) -> np.ndarray:
    """Return which of a loader's records a run trained or validated on.

    New parts may reuse old ids, so records are known by their values. Where those recur, as in a
    table of a few categories, the id must be the same too.
    """
    trained = RecordInventory.read(run)
    here, used = RecordInventory.of(loader, trained.row_hash), ~trained.in_split("test")
    part = 0 if trained.digests[:, 0].any() else 1
    known, values = trained.digests[used, part].view(np.int64), here.digests[:, part].view(np.int64)
    places = find_ids(here.ids, trained.ids[used])
    # A log grows in one place, and feedback may since have changed a label.
    is_same_data = run.record["data"]["location"] == str(loader.source.location)
    has_own_ids = not np.array_equal(loader.source.ids, np.arange(len(loader.source)))
    is_seen = (places >= 0) & ((is_same_data and has_own_ids) | (known[places] == values))
    if len(np.unique(known)) >= MOSTLY_DISTINCT * len(known):
        is_seen |= find_ids(values, known) >= 0
    return _with_overlaps(is_seen, loader)


def _with_overlaps(is_seen: np.ndarray, loader: Loader) -> np.ndarray:
    """Return a mask of the records that are seen, or are windows that share samples with one."""
    source = loader.source
    if not source.windowing or not is_seen.any():
        return is_seen
    recordings, starts = (source.columns[name][loader.indices] for name in (RECORDING, START))
    size = source.windowing.size
    positions = np.unique(recordings, return_inverse=True)[1] * (starts.max() + size) + starts
    seen = np.sort(positions[is_seen])
    return seen.searchsorted(positions + size) > seen.searchsorted(positions - size, "right")


def _groups(loader: Loader, ids: np.ndarray) -> list[np.ndarray]:
    """Divide the places of `ids` into groups that vary independently of each other.

    Records that training would keep together, such as those of one patient, share a group.
    """
    source, places = loader.source, np.arange(len(ids))
    units, is_windows = places, source.windowing is not None
    if (name := RECORDING if is_windows else loader.options.split_by) in source.columns:
        values = source.columns[str(name)][find_ids(ids, source.ids)]
        units = np.unique(values, return_inverse=True)[1]
    if is_windows and units.max() + 1 < FEWEST_GROUPS:
        units = places * FEWEST_GROUPS // len(ids)  # Long stretches of the few recordings.
    units = units % MOST_GROUPS
    return [places[units == unit] for unit in np.unique(units)]


def _scored(
    name: str,
    config: InferConfig,
    predictor: Predictor,
    loader: Loader,
    ids: np.ndarray,
    groups: Sequence[np.ndarray],
) -> Scored:
    """Apply one model to the records `ids`, group by group."""
    device = choose_device(config.trainer.accelerator, Ranks())
    use_hardware(config, predictor, device, Ranks())
    predictor, indices = predictor.to(device), find_ids(ids, loader.source.ids)
    batch_size = len(loader.plan()[0])
    plans = [in_batches(indices[group], batch_size) for group in groups]
    batches = loader.batches([batch for plan in plans for batch in plan])
    results = iter(evaluation.apply(predictor, batches, full=True))
    by_group = [[next(results) for _ in plan] for plan in plans]
    whole = evaluation.combine(predictor.task, [r for group in by_group for r in group])
    order = np.argsort(np.concatenate(groups))
    outputs = {key: values[order] for key, values in whole.outputs.items()}
    tallies = [evaluation.added(result.tally for result in group) for group in by_group]
    return Scored(name, predictor.task, ids, outputs, tallies)
