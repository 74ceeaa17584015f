"""Collate functions for a torch `DataLoader` over records whose tables differ in length.

Bind their other arguments with `functools.partial`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trainrig.data.batch import collate_fields, require_one_shape
from trainrig.data.recipe import pad, resample
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import quoted, suggestion

__all__ = ["pad_collate", "resample_collate"]

Records = Sequence[Mapping[str, Any]]


def resample_collate(
    records: Records, length: int = 1000, fields: Collection[str] | None = None
) -> dict[str, Any]:
    """Tensors by key, with each table interpolated to (batch, length, ...).

    The tables are `fields`, or else all values with two or more axes.
    """
    columns = _by_key(records)
    for name in _tables(columns, fields):
        if not all(map(len, columns[name])):
            raise DataError(f"A record's '{name}' has no rows to resample.")
        columns[name] = [resample(values, length) for values in columns[name]]
    return _as_tensors(columns)


def pad_collate(
    records: Records, length: int | None = None, fields: Collection[str] | None = None
) -> dict[str, Any]:
    """Tensors by key, with each table cut or padded with zeros to (batch, length, ...).

    `<key>_mask`, of shape (batch, length), is False on the padding. `length` defaults to the
    batch's longest record. The tables are `fields`, or else all values with two or more axes.
    """
    columns = _by_key(records)
    for name in _tables(columns, fields):
        rows = length or max(map(len, columns[name]))
        columns[f"{name}_mask"] = [np.arange(rows) < len(values) for values in columns[name]]
        columns[name] = [pad(values, rows) for values in columns[name]]
    return _as_tensors(columns)


def _by_key(records: Records) -> dict[str, list[np.ndarray]]:
    return {name: [np.asarray(record[name]) for record in records] for name in records[0]}


def _tables(columns: Mapping[str, list[np.ndarray]], fields: Collection[str] | None) -> list[str]:
    if fields is None:
        return [name for name, values in columns.items() if values[0].ndim > 1]
    if missing := sorted(set(fields) - columns.keys()):
        advice = suggestion(missing[0], columns)
        raise ConfigError(f"the records have no {quoted(missing)}. {advice}", "fields")
    return list(fields)


def _as_tensors(columns: Mapping[str, list[np.ndarray]]) -> dict[str, Any]:
    for name, values in columns.items():
        places = [f"{place} of the batch" for place in range(len(values))]
        advice = "Name it in `fields` to even out axis 0; other axes must agree."
        require_one_shape(name, [array.shape for array in values], places, advice)
    return dict(collate_fields([], {name: np.stack(v) for name, v in columns.items()}).items())
