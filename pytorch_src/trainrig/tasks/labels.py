"""Which records are known faults: by the conditions of `task.args.normal`, and by feedback."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainrig.data import Batch, Source
from trainrig.data.batch import to_numpy
from trainrig.data.field import is_missing
from trainrig.data.record_table import BAD, GOOD, VERDICT, matching_rows
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.tasks.base import Outputs
from trainrig.tasks.inspection import FAULT, KNOWN, NORMAL

NORMAL_KEY = "task.args.normal"


def not_normal(normal: Mapping[str, Any], source: Source) -> np.ndarray | None:
    """Return a mask of the records that must not train a detector, or None if nothing says."""
    if VERDICT not in source.columns:
        return _failing(normal, source) if normal else None
    # Data that has feedback needs no labels of its own.
    verdicts = source.columns[VERDICT]
    if normal and all(name in source.columns for name in normal):
        return np.where(verdicts == 0, _failing(normal, source), verdicts == BAD)
    return verdicts == BAD


def known_as(normal: Mapping[str, Any], batch: Batch) -> Outputs:
    """Return the output `KNOWN`, by each record's feedback or else its labels, if there are any."""
    known = _labelled(normal, batch)
    if VERDICT in batch:
        verdicts, others = to_numpy(batch[VERDICT]), "" if known is None else known
        known = np.where(verdicts == GOOD, NORMAL, np.where(verdicts == BAD, FAULT, others))
    return {} if known is None else {KNOWN: known}


def _failing(normal: Mapping[str, Any], source: Source) -> np.ndarray:
    absent = [name for name in normal if name not in source.columns]
    if absent and (cause := source.explain_missing(absent[0])):
        raise ConfigError(cause, NORMAL_KEY)
    columns = source.deciding(normal)
    is_normal = matching_rows(normal, columns, len(source), key=NORMAL_KEY)
    if not is_normal.any():
        raise ConfigError(f"none of {counted(len(source), source.noun)} meets it.", NORMAL_KEY)
    if source.windowing:  # Recordings of ordinary operation often come without labels.
        is_normal |= np.all([is_missing(columns[name]) for name in normal], axis=0)
    return ~is_normal


def _labelled(normal: Mapping[str, Any], batch: Batch) -> np.ndarray | None:
    """A record with an empty cell is unknown."""
    if not normal or not all(name in batch for name in normal):
        return None
    columns = {name: to_numpy(batch[name]) for name in normal}
    known = np.full(len(batch.ids), "", f"U{len(NORMAL)}")
    is_given = ~np.any([is_missing(values) for values in columns.values()], axis=0)
    if is_given.any():
        passes = matching_rows(normal, columns, len(known), key=NORMAL_KEY, strict=False)
        known[is_given] = np.where(passes, NORMAL, FAULT)[is_given]
    return known
