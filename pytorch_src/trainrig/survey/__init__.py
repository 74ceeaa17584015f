"""The options that follow from the data, for a config that uses a short key such as `data=`.

`before_opening` looks at the names of the files and at the first rows of a few tables, to choose
the loader. `after_opening` looks at the data as that loader has read it, to choose the task.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from trainrig.config.compose import Composition, Finding, UserSettings
from trainrig.config.factory import complete, parameters
from trainrig.config.formats import FORMATS
from trainrig.config.overrides import as_argument
from trainrig.config.schema import SHORT_KEYS, Spec, TrainConfig
from trainrig.data import Loader, Source
from trainrig.data.field import is_missing
from trainrig.data.loader import draft_pipeline
from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.options import ARGS, as_list
from trainrig.datasets.series import SeriesDataLoader
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, measured, one_line
from trainrig.io.files import absolute
from trainrig.survey.folders import LOADERS, survey_files
from trainrig.survey.rows import Question, doubt, words_of
from trainrig.terminal import log

__all__ = ["after_opening", "before_opening", "show"]

NORMAL = SHORT_KEYS["normal"]
WITHOUT_JOB = ("table", "series", "croissant")
"""The formats whose preset does not say what to learn."""
WITH_ANY_FIELDS = ("croissant", "shards")
MOST_NAMES_SHOWN = 8
INPUTS, TARGET = f"{ARGS}.inputs", f"{ARGS}.target"
NO_TARGET = Finding("task", "anomaly", "there is no target, so it learns what is normal")
MOST_CLASSES, MOST_NAMED_CLASSES = 20, 200
"""Whole numbers with more distinct values are amounts. The second holds for names like `label`."""
_CLASS_WORD = re.compile(
    r"label|class|klasse|category|type|kind|code|id|species|digit|state|status|mode|fault|result"
)
_AMOUNT_WORD = re.compile(r"count|n|num|total|amount|quantity|qty|age|price|life|rul|days|cycles")


def before_opening(composition: Composition) -> Composition:
    """Return `composition` with the loader that its data calls for, and with that one's options."""
    config, users = TrainConfig.parse(composition.settings()), UserSettings(composition)
    format = _format_of(config.data_loader)
    is_named = not format or not {"data_loader", "experiment"}.isdisjoint(composition.chosen_groups)
    location = config.data_loader.args.get("data_dir")
    path = absolute("data" if location is None else str(location))
    is_demo = location is None and not path.exists()
    if is_demo and composition.follows_data and not is_named:
        raise ConfigError("name the file or folder to train on, as in data=parts.csv.", "data")
    if not format or not (format in LOADERS if is_demo else composition.follows_data):
        return composition

    args = {k: v for k, v in config.data_loader.args.items() if f"{ARGS}.{k}" in users}
    _check_arguments(config.data_loader if is_named else None, args)
    given = {TARGET: args.get("target"), NORMAL: config.task.args.get("normal")}
    is_open, found = _is_task_open(config, users), []
    if is_demo:
        demo = import_module(str(FORMATS[format].demo))
        path = given_or_demo(None, demo.CACHED_NAME, demo.write_demo)
        job = next(iter(demo.JOBS.values())) if is_open else demo.JOBS.get(config.task.type)
        if job and not any(given.values()):
            found.append(Finding(SHORT_KEYS[job[0]], job[1], "the job of this demo data"))
    elif args.get("remaining_life") and not any(given.values()):
        found.append(Finding(TARGET, "remaining_life", "no other target is named"))
    given |= {finding.key: finding.value for finding in found}
    targets, normal = as_list(given[TARGET]), given[NORMAL] or {}
    if not isinstance(normal, dict):
        raise ConfigError(f"name the column too, as in 'normal={{COLUMN:{normal}}}'.", NORMAL)

    detects = not targets if is_open else config.task.type == "Anomaly"
    loader = format if is_named else None
    question = Question(path, loader, args, targets, normal, detects, bool(config.feedback))
    found += survey_files(question)
    if not is_named:
        format = next(finding.value for finding in found if finding.key == "data_loader")
    if is_open and normal:
        found.append(Finding("task", "anomaly", "the records that are not normal are known faults"))
        found += [] if format in WITHOUT_JOB else [Finding(TARGET, None)]
    elif is_open and not targets and format in WITHOUT_JOB:
        found.append(NO_TARGET)
    return _with(composition, found, users, settled=["data_loader"] * is_named)


def after_opening(composition: Composition, loader: Loader) -> Composition:
    """Return `composition` with the task and the inputs that suit the opened data."""
    config, users = TrainConfig.parse(composition.settings()), UserSettings(composition)
    format, is_open, found = _format_of(config.data_loader), _is_task_open(config, users), []
    if format in WITH_ANY_FIELDS:
        found += _fields_for(loader, config.task.args.get("normal") or {}, users)
    elif isinstance(loader, TableDataLoader):
        inputs = loader.options.input_names
        found.append(Finding(INPUTS, inputs, "all other columns", is_default=True))
    elif isinstance(loader, SeriesDataLoader):  # It prints these itself.
        for key in ("channels", "time"):
            if value := getattr(loader.series.curves, key):
                found.append(Finding(f"{ARGS}.{key}", value, is_default=True))
    if is_open and TARGET in users and (targets := loader.options.target_names):
        tasks = _task_for(loader, targets)
        # A preset's own task of that kind, such as one that weighs rare classes, is kept.
        if format in WITHOUT_JOB or [task.value for task in tasks] != [config.task.type.lower()]:
            found += tasks
    return _with(composition, found, users, settled=["task"] * (not is_open))


def show(findings: Sequence[Finding]) -> None:
    """Print a line for each finding: the option as it would be typed, and the reason for it."""
    for finding in filter(lambda finding: finding.reason, findings):
        typed = as_argument(finding.key, finding.value)
        if isinstance(finding.value, list) and len(finding.value) > MOST_NAMES_SHOWN:
            typed = f"{finding.key}=[{listed(finding.value, MOST_NAMES_SHOWN)}]"
        log.info(one_line(f"Chose {typed}: {finding.reason}."))


def _is_task_open(config: TrainConfig, users: UserSettings) -> bool:
    return "task.type" not in users and not config.init_from


def _with(
    composition: Composition, found: Iterable[Finding], users: UserSettings, settled: Sequence[str]
) -> Composition:
    """Add the first finding for each option, unless the user set it or its group is `settled`."""
    kept: dict[str, Finding] = {}
    for finding in found:
        if finding.key not in settled and not ("." in finding.key and finding.key in users):
            kept.setdefault(finding.key, finding)
    return composition.with_findings(list(kept.values()))


def _format_of(spec: Spec) -> str | None:
    """Return the name of a built-in loader's format, or None for a loader of the user's."""
    names = (name for name, entry in FORMATS.items() if entry.loader == spec.type)
    return next((name for name in names if spec.module.endswith(f"datasets.{name}")), None)


def _check_arguments(named: Spec | None, args: Mapping[str, Any]) -> None:
    """Refuse a wrong option before a file is read by it, also while the loader is unknown."""
    if not isinstance(args.get("data_dir"), str | int | None):
        raise ConfigError("name one file or folder.", DATA_DIR_KEY)
    if named:
        complete(named, Loader, "data_loader")
        return
    for name, cls in LOADERS.items():
        # The window of a scan has three sizes.
        own = {key: args[key] for key in args if key in parameters(cls) and key != "window"}
        spec = Spec(module=f"datasets.{name}", type=cls.__name__, args=own)
        complete(spec, Loader, "data_loader")


def _task_for(loader: Loader, targets: list[str]) -> list[Finding]:
    """Return the task for `targets`. Nothing, if they are neither all columns nor one curve."""
    source = loader.source
    if not all(name in source.columns for name in targets):
        fields = draft_pipeline(loader, targets).fields  # It refuses a name that is unknown.
        is_curve = [fields[name].level for name in targets] == ["row"]
        return [Finding("task", "curves", f"'{targets[0]}' is a curve")] * is_curve
    kinds = {name: _kind_of(name, source, is_alone=len(targets) == 1) for name in targets}
    classes = [name for name, (has_classes, _) in kinds.items() if has_classes]
    reason = "; ".join(f"'{name}' holds {words}" for name, (_, words) in kinds.items())
    if not classes or len(targets) == 1:
        return [Finding("task", "classification" if classes else "regression", reason)]
    return [Finding("task", "multi", reason), Finding("task.args.classes", classes)]


def _kind_of(name: str, source: Source, is_alone: bool) -> tuple[bool, str]:
    """Return whether a column holds classes, and what it holds in words."""
    values = source.column(name)
    if amendment := source.record_table.amendment:
        values = values[~amendment.withheld]  # Those without feedback hold only a filler.
    values = values[~is_missing(values)]
    distinct = np.unique(values)
    as_classes = True, f"{len(distinct):,} classes: {listed(distinct.tolist(), 5)}"
    if len(distinct) < 2:
        found = f"only {distinct[0]}" if len(distinct) else "no value"
        raise ConfigError(f"'{name}' holds {found}, so there is nothing to learn.", "target")
    if values.dtype.kind == "M":
        return False, "dates"
    if values.dtype.kind in "UO" and len(distinct) == len(values) > MOST_CLASSES:
        raise ConfigError(f"no two records share a '{name}', so it holds no classes.", "target")
    if values.dtype.kind in "UOb":
        return as_classes
    span = f"from {measured(float(distinct[0]))} to {measured(float(distinct[-1]))}"
    if (distinct % 1).any():
        return False, f"numbers {span}"
    as_classes = True, f"{len(distinct):,} classes: {listed(map(int, distinct), 5)}"
    words, repeats = words_of(name), 2 * len(distinct) <= len(values)
    is_named = _CLASS_WORD.fullmatch(words[-1]) and repeats and len(distinct) <= MOST_NAMED_CLASSES
    # A label may be an amount too, but then its values seldom count up without a gap.
    is_dense = len(distinct) <= MOST_CLASSES or np.ptp(distinct) < len(distinct)
    if len(distinct) == 2 or (is_named and is_dense):
        return as_classes
    has_unit = name.endswith((")", "]")) or bool(source.column_units.get(name))
    is_amount = has_unit or any(map(_AMOUNT_WORD.fullmatch, (words[0], words[-1])))
    if is_amount or len(distinct) > MOST_CLASSES or not repeats:
        return False, f"whole numbers {span}"
    answers: list[tuple[dict[str, Any], str]] = [
        ({"task": "classification"}, "they are classes"),
        ({"task": "regression"}, "they are amounts"),
    ]
    if not is_alone:
        answers[0] = {"task": "multi", "task.args.classes": [name]}, "name all that are classes"
    count = counted(len(distinct), "whole number")
    raise doubt(f"'{name}' holds {count}: {listed(map(int, distinct), 10)}.", *answers)


def _fields_for(
    loader: Loader, normal: Container[str], set_by_user: Container[str]
) -> list[Finding]:
    """Return the inputs of a format with any fields, and drop a preset's target that it lacks."""
    source, options, found = loader.source, loader.options, []
    known, targets = [*source.fields, *source.columns], options.target_names
    if TARGET not in set_by_user and not set(targets) <= set(known):
        found += [Finding(TARGET, None), NO_TARGET]
        targets = []
    is_fit = options.input_names and set(options.input_names) <= set(known) - set(targets)
    if INPUTS in set_by_user or is_fit:
        return found
    others = {*targets, "split", options.split_by, options.split_in_order}
    arrays = [name for name in source.fields if name not in others]
    ids = source.record_table.table.id_column if source.record_table.table else None
    columns = [name for name in source.columns if name not in others | {ids} and name not in normal]
    reason = "all arrays" if arrays else "all other columns"
    return [*found, Finding(INPUTS, arrays or columns, reason)]
