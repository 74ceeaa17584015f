"""A scalar that is handed to `predict`, read as the table's cell would be."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainrig.data import Field
from trainrig.data.field import TEXT, dates_as_seconds


def as_cell(value: Any, field: Field, loader_args: Mapping[str, Any]) -> Any:
    """Return a date as seconds, and any spelling of "empty" as empty text or NaN."""
    if field.shape or isinstance(value, list | tuple | Mapping) or np.ndim(value):
        return value
    marks = loader_args.get("missing_values")
    marks = marks if isinstance(marks, list | tuple) else [] if marks is None else [marks]
    is_text = isinstance(value, str)
    is_empty = value == "" if is_text else str(value) in ("None", "nan", "<NA>", "NaT")
    if is_empty or any(_is_same(value, mark) for mark in marks):
        return "" if field.dtype == TEXT else math.nan
    if field.is_date and not isinstance(value, int | float | np.number):
        from trainrig.io.tables import ReadOptions, as_dates

        format = ReadOptions(date_format=loader_args.get("date_format")).format_of(field.name)
        return dates_as_seconds(as_dates([value], field.name, format))[0]
    if is_text and field.dtype != TEXT:
        return {"true": True, "false": False}.get(value.strip().casefold(), value)
    return value


def _is_same(value: Any, mark: Any) -> bool:
    try:
        return float(value) == float(mark)
    except (TypeError, ValueError, OverflowError):
        return str(value).strip() == str(mark)
