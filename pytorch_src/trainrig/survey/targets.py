"""What to learn from data that has been opened: the task that suits its target, and the inputs."""

import re
from collections.abc import Container
from typing import Any

import numpy as np

from trainrig.config.compose import Finding
from trainrig.data import Loader, Source
from trainrig.data.field import is_missing
from trainrig.data.loader import draft_pipeline
from trainrig.data.options import ARGS
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, measured
from trainrig.survey.question import doubt, words_of

INPUTS, TARGET = f"{ARGS}.inputs", f"{ARGS}.target"
NO_TARGET = Finding("task", "anomaly", "there is no target, so it learns what is normal")
MOST_CLASSES, MOST_NAMED_CLASSES = 20, 200
"""Whole numbers with more values than this are amounts; the latter if they are named as classes."""
_CLASS_WORD = re.compile(
    r"label|class|klasse|category|type|kind|code|id|species|digit|state|status|mode|fault|result"
)
_AMOUNT_WORD = re.compile(r"count|n|num|total|amount|quantity|qty|age|price|life|rul|days|cycles")


def task_for(loader: Loader, targets: list[str]) -> list[Finding]:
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


def fields_for(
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
