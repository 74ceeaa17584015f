"""Which records an inference covers, and what it should say of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from trainrig.config.factory import build, parameters
from trainrig.config.overrides import lay_over
from trainrig.config.schema import InferConfig
from trainrig.data import Loader, Record, Source
from trainrig.data.field import dates_as_seconds, is_missing
from trainrig.data.loader import draw_splits, for_inference, for_training
from trainrig.data.location import DATA_DIR_KEY
from trainrig.data.record_table import matching_rows
from trainrig.data.selection import Selection, select
from trainrig.data.splits import Split
from trainrig.data.windows import WindowSource
from trainrig.errors import ConfigError, DamagedRecordError, DataError, TrainrigError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute
from trainrig.monitoring.feedback import Feedback
from trainrig.predictor import Predictor
from trainrig.runs.folder import Folder
from trainrig.runs.inventory import RecordInventory, find_ids
from trainrig.tasks import hooks
from trainrig.terminal import log

SET_BY_THE_MODEL = ("inputs", "target", "transforms", "length", "variable_length")
SETTLED = "training settled this, so inference cannot change it."
DRAW_A_SPLIT = (
    *("validation_split", "test_split", "split_seed", "split_by"),
    *("split_in_order", "stratify", "folds", "fold"),
)

MOST_RECORDS = 32


def open_loader(config: InferConfig, predictor: Predictor) -> Loader:
    """Open the data as training did, but for the inference's overrides. No record is read."""
    spec, overrides = predictor.specs["data_loader"], config.data_loader.args
    for key in (*SET_BY_THE_MODEL, *predictor.loader_class.settled_by_training):
        if overrides.get(key, spec.args.get(key)) != spec.args.get(key):
            raise ConfigError(SETTLED, f"data_loader.args.{key}")
    if config.data is not None:
        if "data_dir" not in parameters(predictor.loader_class):
            raise ConfigError(f"{spec.type} has no data_dir. Override its own args.", "data")
        tied = spec.args.keys() & set(predictor.loader_class.tied_to_data)
        spec = spec.with_args(**dict.fromkeys(tied) | {"data_dir": config.data})
    else:
        run = absolute(config.run)
        spec = spec.with_args(**Folder(run.parent if run.name == "model" else run).own_data)
    try:
        args = lay_over(spec.args, overrides) | {k: overrides[k] for k in overrides if k == "where"}
        loader = build(spec.model_copy(update={"args": args}), Loader, "data_loader")
    except ConfigError as error:
        if error.key != DATA_DIR_KEY or "data_dir" in overrides:
            raise
        if config.data is not None:
            raise ConfigError(str(error).removeprefix(f"{error.key}: "), "data") from error
        raise DataError(
            f"The training data is no longer at {spec.args['data_dir']}. Give data=PATH."
        ) from error
    if feedback := Feedback.of_inference(config, predictor):
        feedback.apply_to(loader)
    return loader


def choose_records(
    config: InferConfig, predictor: Predictor, opened: Loader, run: RecordInventory | None
) -> tuple[str, Loader]:
    """Return the name of the chosen split, and a loader over its records."""
    source, recipe, where = opened.source, predictor.recipe, opened.options.where
    is_new, lifted = config.data is not None, {}
    if is_new and isinstance(where, Mapping) and "where" not in config.data_loader.args:
        lifted = _as_far_as_it_applies(where, source)
        # A filter on training must not hide new faults. Unknown categories cannot be scored.
        where = {
            name: lifted.pop(name)
            for name in recipe.inputs
            if name in lifted and predictor.scaling.categories(name)
        }
    has_targets = not is_new or _has_all(source, recipe.needs(recipe.targets))
    targets = list(recipe.targets) if has_targets else []
    selection = select(source, where, recipe.needs([*recipe.inputs, *targets]), opened.options)

    is_drawn_anew = bool(config.data_loader.args.keys() & set(DRAW_A_SPLIT))
    if is_drawn_anew:
        held_out = hooks.held_out(predictor.task, source)
        if is_new:
            drawn = draw_splits(source, selection.usable, opened.options, held_out)
        else:  # As a training with these options would, which keeps copies together.
            drawn = for_training(opened, recipe, held_out=held_out).assigned
        run = RecordInventory.of_splits(source, drawn)
    split = config.split or "all"
    if config.split is None and run and (is_drawn_anew or not is_new):
        split = next((name for name in ("test", "val") if run.sizes[name]), "all")
    chosen = np.ones(len(source), bool) if split == "all" else _in_split(source, split, run, is_new)
    if run and not is_new and not is_drawn_anew:
        _warn_of_changes(source, selection, run, split, [n for n in targets if n in source.columns])
    chosen &= source.predictable()
    if not (chosen & selection.usable).any():
        raise DataError(f"There is no {split} record to predict for.")

    available = counted(int(selection.usable.sum()), source.noun)
    log.info(f"Split {split}: {(chosen & selection.usable).sum():,} of {available}")
    selection = Selection(selection.wanted | ~chosen, selection.usable | ~chosen)
    served = Split(selection, {"all": np.flatnonzero(chosen & selection.usable)})
    loader = for_inference(opened, served, recipe, targets, hooks.columns_for(predictor.task))
    if not len(loader.indices):
        raise DataError(f"Every record is damaged. {next(iter(loader.records.damage.values()))}")
    if is_new and selection.absent.any():
        rows = source.ids[selection.absent].tolist()
        log.warning(
            f"The table has {counted(len(rows), 'row')} without a file: {listed(rows)}."
            if source.columns
            else f"Absent from disk: {counted(len(rows), source.noun)} ({listed(rows)})."
        )
    if is_new and where and (filtered := int((~selection.wanted).sum())):
        log.warning(f"Filtered out: {counted(filtered, source.noun)} (where={where}).")
    if len(outside := _outside(lifted, source, loader.indices)):
        log.warning(
            f"Scored, though training's filter (where={lifted}) would leave them out: "
            f"{counted(len(outside), source.noun)} ({listed(source.ids[outside], 5)}). To filter "
            "this data too, give data_loader.args.where."
        )
    loader.warn_at_inference()
    return split, loader


def _outside(where: Mapping[str, Any], source: Source, indices: np.ndarray) -> np.ndarray:
    return indices[~matching_rows(where, source.columns, len(source))[indices]]


def warn_of_overlap(
    here: RecordInventory, run: RecordInventory, *, scored: bool, is_new: bool
) -> None:
    """Records are compared by content, since new parts may well reuse old ids."""
    # Where there are files, they identify a record. Columns alone recur among parts.
    part = 0 if run.digests[:, 0].any() or not scored else 1
    trained, content = run.digests[run.in_split("train"), part], here.digests[:, part]
    is_seen = find_ids(content.view(np.int64), trained[trained != 0].view(np.int64)) >= 0
    is_held_out = (find_ids(here.ids, run.ids[run.in_split("train")]) < 0) & (not is_new)
    if len(twins := here.ids[is_seen & is_held_out]):
        log.warning(
            f"Held out, but with the same values as a training record: {len(twins):,} of "
            f"{counted(len(here.ids), 'record')} ({listed(twins, 5)}). If they are copies, the "
            "model looks better on them than it is."
        )
    if len(seen := here.ids[is_seen & ~is_held_out]):
        log.warning(
            f"{len(seen):,} of {counted(len(here.ids), 'record')} were used in training "
            f"({listed(seen, 5)}), so the model looks better on them than it is."
        )
    if not is_new and len(changed := here.changed_in(run)):
        log.warning(
            f"Changed since the run: {counted(len(changed), 'record')} ({listed(changed)})."
        )


def _has_all(source: Source, names: set[str]) -> bool:
    if source.windowing and any(
        is_missing(source.columns[n]).all() for n in names & {*source.columns}
    ):
        return False  # Such as the remaining life of machines that are still running.
    in_files = names - source.columns.keys()
    return not in_files or (bool(source.present().any()) and in_files <= source.fields.keys())


def _as_far_as_it_applies(where: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """Training's filter, less the columns and the listed values that this data lacks."""
    kept = {name: condition for name, condition in where.items() if name in source.columns}
    for name, condition in kept.items():
        if not isinstance(condition, Mapping) and source.columns[name].dtype.kind in "UO":
            kept[name] = [
                value
                for value in (condition if isinstance(condition, list) else [condition])
                if matching_rows({name: value}, source.columns, len(source), strict=False).any()
            ]
    return kept


def _in_split(source: Source, split: str, run: RecordInventory | None, is_new: bool) -> np.ndarray:
    """Return a mask of the records in `split`: by the run's list, else by their own column."""
    marks = source.own_split() if is_new or run is None else None
    if marks is None and run is None:
        raise ConfigError(
            "a model alone does not know its run's splits, and the data marks none. Give the run.",
            "split",
        )
    chosen = np.zeros(len(source), bool) if marks is None else marks == split
    if run:
        places = find_ids(source.ids, run.ids)
        chosen[places >= 0] = run.in_split(split)[places[places >= 0]]
    return chosen


def _warn_of_changes(
    source: Source, selection: Selection, run: RecordInventory, split: str, targets: Sequence[str]
) -> None:
    is_gone = find_ids(run.ids, source.ids[~selection.absent]) < 0
    if len(gone := run.ids[is_gone & run.in_split(split)]):
        log.warning(f"Vanished since the run: {counted(len(gone), 'record')} ({listed(gone)}).")
    is_new = selection.usable & (find_ids(source.ids, run.ids) < 0)
    if isinstance(source, WindowSource):  # The windows between two splits were never in one.
        is_new &= ~np.isin(source.owners, source.owners[~is_new]) & source.predictable()
        is_new &= ~np.any([is_missing(source.columns[n]) for n in targets], axis=0)
    new = source.ids[is_new]
    if len(new := new[find_ids(new, np.array(list(run.passed_over))) < 0]):
        fate = "" if split == "all" else " They are in none of its splits; split=all includes them."
        log.warning(f"Appeared since the run: {counted(len(new), 'record')} ({listed(new)}).{fate}")


def sample_records(predictor: Predictor, config: InferConfig) -> list[Record]:
    """Return records spread evenly over `config.data`, or over the training data if at hand."""
    try:
        source = open_loader(config, predictor).source
        present = np.flatnonzero(source.present())
    except (TrainrigError, ModuleNotFoundError):
        if config.data is not None:
            raise
        return []
    records = []
    places = np.linspace(0, len(present) - 1, min(MOST_RECORDS, len(present))).astype(int)
    for index in present[places].tolist():
        with suppress(DamagedRecordError):
            records.append(raw_record(predictor, source, index))
    return records


def raw_record(predictor: Predictor, source: Source, index: int) -> Record:
    """Return the values of one record that the model reads, in the form that `predict` takes."""
    columns = [name for name in predictor.recipe.raw if name in source.columns]
    fields = [n for n in predictor.recipe.raw if n in source.fields and n not in columns]
    record = source.read(index, fields) if fields else {}
    return record | {name: dates_as_seconds(source.columns[name][index]) for name in columns}


def joint_inventory(runs: Sequence[Folder]) -> RecordInventory:
    """Put a record in `train` if any run trained on it, else in `val` if any validated on it."""
    each = [RecordInventory.read(run) for run in runs]
    parts = [(split, one, one.in_split(split)) for split in each[0].sizes for one in each]
    ids = np.concatenate([one.ids[mask] for _, one, mask in parts])
    digests = np.concatenate([one.digests[mask] for _, one, mask in parts])
    splits = np.concatenate([np.full(mask.sum(), split) for split, _, mask in parts])
    first = np.sort(np.unique(ids, return_index=True)[1])
    sizes = {split: int((splits[first] == split).sum()) for split in each[0].sizes}
    return replace(each[0], ids=ids[first], sizes=sizes, digests=digests[first])
