"""Row filters. In a config a filter is data; in Python it may be a function of the row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trainrig.errors import ConfigError
from trainrig.formatting import suggestion

Where = Mapping[str, Any] | Callable[[Any], Any]

_BOUNDS = {"min": np.greater_equal, "max": np.less_equal}
_SWITCH_WORDS = {"yes": True, "true": True, "no": False, "false": False}


def matching_rows(
    where: Where | None,
    columns: Mapping[str, np.ndarray],
    rows: int,
    among: np.ndarray | None = None,
) -> np.ndarray:
    """Which rows pass. A condition is a value, a list of values, or `{min, max}`, inclusive.

    With `among`, only those rows can pass, and a function sees no others.
    """
    passing = np.ones(rows, bool) if among is None else np.isin(np.arange(rows), among)
    if callable(where):
        import pandas as pd

        if passing.any():
            table = pd.DataFrame(dict(columns), index=range(rows))[passing].astype(object)
            passing[table.index] = table.apply(lambda row: bool(where(row)), axis=1)
        return passing
    for name, condition in (where or {}).items():
        key = f"data_loader.args.where.{name}"
        if name not in columns:
            raise ConfigError(f"there is no such column. {suggestion(name, columns)}", key)
        passing &= _meets(columns[name], condition, key)
    return passing


def _meets(values: np.ndarray, condition: Any, key: str) -> np.ndarray:
    if isinstance(condition, Mapping):
        passing = np.ones(len(values), bool)
        for bound, limit in condition.items():
            if bound not in _BOUNDS:
                raise ConfigError(f"unknown bound '{bound}'. {suggestion(bound, _BOUNDS)}", key)
            passing &= _BOUNDS[bound](values, _like(values, limit, key))
        return passing
    listed = condition if isinstance(condition, list | tuple | set) else [condition]
    wanted = [_like(values, value, key) for value in listed]
    if values.dtype.kind in "UO":
        for value in np.setdiff1d(np.array(wanted, str), values):
            raise ConfigError(f"no row has '{value}'. {suggestion(value, np.unique(values))}", key)
    return np.isin(values, wanted)


def _like(values: np.ndarray, value: Any, key: str) -> Any:
    """`value` in the type of the column, so that a comparison means what it says."""
    if values.dtype.kind in "UO":
        return str(value)
    try:
        return float(_SWITCH_WORDS.get(str(value).casefold(), value))
    except (TypeError, ValueError):
        raise ConfigError(f"the column does not hold text such as {value!r}.", key) from None
