"""A value that is handed to `predict`, read as the same cell of a table would be in `infer.py`."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from trainrig.data import Field
from trainrig.data.field import TEXT, dates_as_seconds

_EMPTY = ("None", "nan", "<NA>", "NaT")
"""What `str` makes of the empty values of Python, NumPy and pandas."""


def as_cell(value: Any, field: Field, loader_args: Mapping[str, Any]) -> Any:
    """Return text as the number or date that it spells, and an empty value as NaN or empty text.

    `loader_args` are those that the model stores: they hold each column's kind and notation, and
    the `missing_values`. A date becomes seconds since 1970. An array keeps its form.
    """
    if field.shape:
        return _without_missing(value, field, missing_numbers(field, loader_args))
    if isinstance(value, list | tuple | Mapping) or np.ndim(value):
        return value
    is_number = isinstance(value, int | float | np.number | np.bool_)
    if not isinstance(value, str) and str(value) in _EMPTY:
        return "" if field.dtype == TEXT else math.nan
    if is_number and field.dtype != TEXT:
        missing = () if isinstance(value, bool | np.bool_) else missing_numbers(field, loader_args)
        return math.nan if value in missing else value
    from trainrig.io.tables import Kind, ReadOptions, read_cell

    options = ReadOptions.among(loader_args)
    if field.dtype == TEXT:
        return "" if str(value).strip() in ("", *options.missing_texts) else value
    if not (isinstance(value, str) or field.is_date):
        return value
    kind: Kind = "date" if field.is_date else "number"
    kind = (loader_args.get("columns") or {}).get(field.name) or kind
    return dates_as_seconds(read_cell(str(value), field.name, kind, options))


def missing_numbers(field: Field, loader_args: Mapping[str, Any]) -> list[float]:
    """Return the numbers that stand for an empty cell in a raw field."""
    # Arrays come from cells only for a loader whose `channels` are the columns of a table.
    is_cell = "channels" in loader_args if field.shape else field.dtype != "bool"
    if not is_cell or loader_args.get("missing_values") is None:
        return []
    from trainrig.io.tables import ReadOptions

    return ReadOptions.among(loader_args).missing_numbers


def _without_missing(values: Any, field: Field, missing: list[float]) -> Any:
    """Put NaN for the `missing` numbers in an array, or in each of its channels by name."""
    if missing and hasattr(values, "keys"):
        given = [name for name in field.channels if name in values]
        return {name: _without_missing(values[name], field, missing) for name in given}
    with suppress(TypeError, ValueError, OverflowError):  # The caller says what is wrong with them.
        if missing and (found := np.isin(np.asarray(values, float), missing)).any():
            return np.where(found, np.nan, np.asarray(values, float))
    return values
