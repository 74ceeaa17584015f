"""Row filters. In a config a filter is data; in Python it may be a function of the row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trainrig.errors import ConfigError, DataError
from trainrig.formatting import suggestion

Where = Mapping[str, Any] | Callable[[Any], Any]

_BOUNDS = {"min": np.greater_equal, "max": np.less_equal}
_SWITCH_WORDS = {"yes": True, "true": True, "no": False, "false": False}


def matching_rows(
    where: Where | None,
    columns: Mapping[str, np.ndarray],
    rows: int,
    among: np.ndarray | None = None,
    *,
    key: str = "data_loader.args.where",
    strict: bool = True,
) -> np.ndarray:
    """Return which rows pass. A condition is a value, a list of them, or `{min, max}`, inclusive.

    With `among`, only those rows can pass, and a function sees no others. `key` names the setting
    in messages. If `strict`, a listed text that no row has is an error.
    """
    passing = np.ones(rows, bool) if among is None else np.isin(np.arange(rows), among)
    if callable(where):
        import pandas as pd

        if passing.any():
            table = pd.DataFrame(dict(columns), index=range(rows))[passing].astype(object)
            passing[table.index] = table.apply(lambda row: bool(where(row)), axis=1)
        return passing
    for name, condition in (where or {}).items():
        if name not in columns:
            advice = suggestion(name, columns)
            raise ConfigError(f"there is no such column. {advice}", f"{key}.{name}")
        passing &= _meets(columns[name], condition, f"{key}.{name}", strict)
    return passing


def _meets(values: np.ndarray, condition: Any, key: str, strict: bool) -> np.ndarray:
    if isinstance(condition, Mapping):
        if unknown := [bound for bound in condition if bound not in _BOUNDS]:
            advice = suggestion(unknown[0], _BOUNDS)
            raise ConfigError(f"unknown bound '{unknown[0]}'. {advice}", key)
        passing = np.ones(len(values), bool)
        for bound, limit in condition.items():
            passing &= _BOUNDS[bound](*_comparable(values, limit, key))
        return passing
    listed = condition if isinstance(condition, list | tuple | set) else [condition]
    if values.dtype.kind in "UO":
        return _among_texts(values, listed, key, strict)
    if values.dtype.kind == "M":
        equal = [np.equal(*_comparable(values, value, key)) for value in listed]
        return np.any([np.zeros(len(values), bool), *equal], axis=0)
    return np.isin(values, [_as_number(value, key) for value in listed])


def _among_texts(values: np.ndarray, listed: Any, key: str, strict: bool) -> np.ndarray:
    """A number that no row spells the same way matches codes of that value: 3 matches `03`."""
    texts, places = np.unique(values, return_inverse=True)
    chosen = np.isin(texts, np.array([str(value) for value in listed], str))
    found = set(texts[chosen].tolist())
    others = [value for value in listed if str(value) not in found]
    numbers = _codes_as_numbers(texts) if others else None
    for value in others:
        if numbers is not None and _is_number(value) and value in numbers:
            chosen |= numbers == value
        elif strict:
            raise ConfigError(f"no row has '{value}'. {suggestion(value, texts)}", key)
    return chosen[places]


def _comparable(values: np.ndarray, value: Any, key: str) -> tuple[np.ndarray, Any]:
    """The column and `value` in one type, so that a comparison means what it says."""
    if values.dtype.kind == "M":
        date = _as_date(value, key)
        return values.astype(date.dtype), date  # So a day covers all its times.
    if values.dtype.kind not in "UO":
        return values, _as_number(value, key)
    numbers = _codes_as_numbers(values) if _is_number(value) else None
    return (values, str(value)) if numbers is None else (numbers, value)


def _as_number(value: Any, key: str) -> float:
    try:
        return float(_SWITCH_WORDS.get(str(value).casefold(), value))
    except (TypeError, ValueError):
        raise ConfigError(f"the column does not hold text such as {value!r}.", key) from None


def _as_date(value: Any, key: str) -> np.datetime64:
    """A year, a month, a day or a moment, in the unit in which it is written."""
    from trainrig.io.tables import as_dates

    text = str(value).strip()
    try:
        date = as_dates([f"{text}-01" if len(text) == 4 else text], "where")[0]
    except DataError:
        date = np.datetime64("NaT", "us")
    if np.isnat(date):
        raise ConfigError(f"'{text}' is no clear date. Write it as in 2024-03-14.", key)
    unit = "us" if ":" in text else {4: "Y", 7: "M"}.get(len(text) * ("/" not in text), "D")
    return date.astype(f"datetime64[{unit}]")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _codes_as_numbers(texts: np.ndarray) -> np.ndarray | None:
    try:
        return np.where(texts == "", "nan", texts).astype(float)
    except ValueError:
        return None
