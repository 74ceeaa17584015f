"""Curves that are handed to `predict` or to the server, read by the rules for a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Field, Fields
from trainrig.datasets.series.curves import SIGNAL, Reading, split_unit
from trainrig.datasets.series.formats import variables_in
from trainrig.datasets.series.recordings import at_rate, rows_of
from trainrig.datasets.series.samples import one_curve
from trainrig.errors import DamagedRecordError
from trainrig.io.tables import ReadOptions, folded

_PLACE = Path(f"'{SIGNAL}'")
"""What messages call the curve, where they would name a file."""


def records_in(given: Any, raw: Fields, args: Mapping[str, Any]) -> Any:
    """Return the records in a DataFrame, one for each id, or in an array that is one curve."""
    if hasattr(given, "groupby") and given.ndim == 2:
        if SIGNAL in given or SIGNAL not in raw or not _has_channels(given, raw[SIGNAL], args):
            return given.to_dict("records")
        ids = [name for name in given if folded(str(name)) == folded(args.get("id_column") or "id")]
        return (
            [part for _, part in given.groupby(ids, sort=False, dropna=False)] if ids else [given]
        )
    if SIGNAL in raw and hasattr(given, "ndim"):
        is_one = given.ndim == 1 and given.dtype != object
        return [given] if is_one or given.shape[1:] == raw[SIGNAL].shape[1:] else given
    return [given] if isinstance(given, Mapping | str | Path) else given


def with_signal(given: Any, raw: Fields, args: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a record whose curve is an array of (samples, channels), as the model's source gave.

    The curve is under `signal`, or is the record itself. It is an array, a DataFrame, a dict of
    channels or a list of row objects.
    """
    if isinstance(given, str | Path):
        raise DamagedRecordError("give a curve's values, not its path. infer.py reads files.")
    if SIGNAL not in raw:
        return given
    field = raw[SIGNAL]
    if not hasattr(given, "keys") or getattr(given, "ndim", 2) == 1:
        given = {SIGNAL: given}
    if SIGNAL not in given and not _has_channels(given, field, args):
        return given
    record = {name: given[name] for name in raw if name in given}
    curve = record.get(SIGNAL, given)
    if hasattr(curve, "groupby") and curve.ndim == 2:
        for name in raw.keys() & set(curve):  # A table repeats a record's values in every row.
            if curve is given or name not in record:
                record[name] = _only_value(name, curve[name])
        if curve.index.name or curve.index.dtype.kind in "mM":
            curve = curve.reset_index(names=curve.index.name or "time", allow_duplicates=True)
        curve = {name: column.to_numpy() for name, column in curve.items()}
    is_rows = isinstance(curve, list) and curve and isinstance(curve[0], dict)
    if is_rows or isinstance(curve, Mapping):
        curve = _as_samples(curve, field, args)
    elif field.channel_count == 1 and _is_flat(curve):
        curve = np.reshape(curve, (-1, 1))
    return record | {SIGNAL: curve}


def _is_flat(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(value is None or np.isscalar(value) for value in values)
    return getattr(values, "ndim", 0) == 1


def _has_channels(given: Any, field: Field, args: Mapping[str, Any]) -> bool:
    names = [part for name in map(str, given) for part in (name, split_unit(name)[0])]
    return bool(_reading(field, args).spellings(_PLACE, list(dict.fromkeys(names))))


def _only_value(name: str, values: Any) -> Any:
    if len(distinct := set(map(str, values))) != 1:
        raise DamagedRecordError(f"'{name}' has {len(distinct)} values in one record's rows.")
    return next(iter(values))


def _reading(field: Field, args: Mapping[str, Any]) -> Reading:
    """Return how training read its files, from the arguments that the model stores."""
    time, channels = args.get("time"), args.get("channels")
    time = time if time in field.channels else None
    return Reading(
        id_names=[args.get("id_column") or "id"],
        channels=[name for name in field.channels if name != time],
        patterns=channels if isinstance(channels, Mapping) else {},
        time=time,
        finds_time=args.get("time") == "auto",
        options=ReadOptions.among(args),
    )


def _as_samples(curve: Any, field: Field, args: Mapping[str, Any]) -> Any:
    """Return a dict of channels or a list of row objects as (samples, channels)."""
    tree = {str(name): curve[name] for name in curve} if isinstance(curve, Mapping) else {"": curve}
    variables = list(variables_in(tree))
    if not any(np.size(variable.value) > 1 for variable in variables):
        raise DamagedRecordError(
            f"a curve needs at least 2 samples. Give a list for each channel, or all of a record's "
            f"row objects as one list under '{SIGNAL}'."
        )
    reading = _reading(field, args)
    rows = rows_of(_PLACE, variables, reading)
    if not reading.time and isinstance(rate := args.get("sample_rate"), int | float):
        rows = at_rate(rows, rate)
    units = {name: field.unit_of(place) for place, name in enumerate(field.channels)}
    return one_curve(_PLACE, rows, reading, units)
