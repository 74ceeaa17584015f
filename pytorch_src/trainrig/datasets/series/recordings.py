"""From the variables of a file that is one record to channels on one time axis, and columns."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.datasets.series.curves import NUMBER, TIME, Reading, Rows, split_unit
from trainrig.datasets.series.formats import READERS, Variable, suffix_of, text_of
from trainrig.datasets.series.times import SECOND, read_times, time_names
from trainrig.errors import DamagedRecordError, DataError, TrainrigError
from trainrig.formatting import listed
from trainrig.io.tables import folded
from trainrig.io.tables.file import require_size

_RATE_NAME = re.compile(
    r"(fs|sr|rate(?=_k?hz)|sampl(e|ing)_?(rate|freq(uency)?))(_?(?P<unit>k?hz))?"
)
_RATE = re.compile(r"(?P<number>\d+(\.\d*)?(e[-+]?\d+)?) ?(?P<unit>k?hz|k?s/s)?")
MOST_CHANNELS = 4096
SHORT = 20
"""An array this many times shorter than the longest, and without times, is no default channel."""


def read_recording(path: Path, reading: Reading) -> Rows:
    """Read a file in one of the formats of `READERS`."""
    return rows_of(path, variables_of(path, reading), reading)


def variables_of(
    path: Path, reading: Reading, read: Callable[..., Iterator[Variable]] | None = None
) -> list[Variable]:
    """Return what `read`, or else the format's own reader, finds. Any failure is a `DataError`."""
    try:
        return list((read or READERS[suffix_of(path)])(path, reading.options))
    except DamagedRecordError as error:
        raise DataError(f"{path}: {error}") from error
    except (TrainrigError, ModuleNotFoundError):
        raise
    except Exception as error:  # Each library has its own, and none lists them.
        kind = suffix_of(path)[1:].upper()
        raise DataError(f"{path} is damaged or no {kind} file ({error}).") from error


def rows_of(path: Path, variables: Sequence[Variable], reading: Reading) -> Rows:
    """Return the arrays as channels of one length, and the scalars as metadata."""
    scalars: dict[str, dict[str, Any]] = {}
    for variable in variables:
        if np.size(variable.value) == 1 and variable.times is None:
            value = np.ravel(variable.value)[0]
            value = value.item() if np.asarray(value).dtype.kind in "biuf" else value
            scalars.setdefault(variable.group, {})[variable.name] = value
    parts = [part for whole in variables for part in _channels_of(path, whole)]
    splits = {
        group: reading.split_units(part.name for part in parts if part.group == group)
        for group in {part.group for part in parts}
    }
    rules = reading.options.table_rules
    found = [
        _described(p, *splits[p.group][p.name] if rules > 2 else split_unit(p.name, rules), scalars)
        for p in parts
    ]
    for ids in (array for array in found if folded(array.name) in map(folded, reading.id_names)):
        if 1 < len(distinct := np.unique(ids.value)) < len(ids.value):  # Else it counts the rows.
            raise DataError(f"{path} holds several records ({listed(distinct, 3)}), and not one.")
        found = [array for array in found if array is not ids]
    arrays = _by_name(path, found, reading)
    attributes = {f"{v.group}/{v.name}".lstrip("/") for v in variables}
    metadata = {
        name: value
        for group in sorted(scalars.keys() - attributes, reverse=True)
        for name, value in scalars[group].items()
    }
    return replace(_on_one_axis(path, arrays, reading), metadata=metadata)


def stated_rate(scalars: Mapping[str, Any]) -> float | None:
    """Return the rate in Hz that a scalar such as `fs` or `Sample rate (kHz)` gives."""
    for key, value in scalars.items():
        name = _RATE_NAME.fullmatch(folded("_".join(split_unit(key, table_rules=2))).strip("_"))
        if name and (rate := _RATE.fullmatch(text_of(value).casefold())):
            is_kilo = (rate["unit"] or name["unit"] or "").startswith("k")
            return float(rate["number"]) * (1000 if is_kilo else 1) or None
    return None


def at_rate(rows: Rows, rate: float, labels: Collection[str] = ()) -> Rows:
    """Return one record's rows at another rate. `labels` take the value of the nearest row."""
    if not rows.rate or abs(rows.rate / rate - 1) < 1e-6:
        return rows
    from scipy.signal import resample_poly  # It filters out what the lower rate cannot hold.

    up, down = Fraction(rate / rows.rate).limit_denominator(1000).as_integer_ratio()
    if not 0 < up <= 1000 * down:
        raise DataError(f"A file is sampled at {rows.rate:g} Hz, and the curves at {rate:g} Hz.")
    count = (len(rows) - 1) * up // down + 1
    nearest = np.rint(np.arange(count) * down / up).astype(int)
    columns = {name: values[nearest] for name, values in rows.columns.items()}
    for name in columns.keys() - {*time_names(rows.units), *labels}:
        if (values := rows.columns[name]).dtype.kind in "iuf" and np.ptp(values):
            level = values.mean()  # The filter's ripple would otherwise grow with an offset.
            columns[name] = level + resample_poly(values - level, up, down, padtype="line")[:count]
    return replace(rows, columns=columns, rate=rate)


def _channels_of(path: Path, variable: Variable) -> Iterator[Variable]:
    """Yield the variable's arrays of one axis. Of two axes, the longer one counts the samples."""
    values = np.squeeze(variable.value)
    if values.dtype.names:
        for name in values.dtype.names:
            group = f"{variable.group}/{variable.name}".lstrip("/")
            yield from _channels_of(
                path, replace(variable, name=name, value=values[name], group=group)
            )
    elif values.dtype.kind == "c" and values.ndim:
        for part in ("real", "imag"):
            name = f"{variable.name}_{part}"
            yield from _channels_of(path, replace(variable, name=name, value=getattr(values, part)))
    elif values.ndim == 1 and len(values):
        yield replace(variable, value=values)
    elif values.ndim == 2 and min(values.shape) <= MOST_CHANNELS:
        for place, channel in enumerate(values.T if len(values) >= values.shape[1] else values):
            yield replace(variable, name=f"{variable.name}_{place}", value=channel)


def _described(
    channel: Variable, name: str, unit: str, scalars: Mapping[str, Mapping[str, Any]]
) -> Variable:
    """Give a channel the `unit` of its header, or the unit and rate of the nearest scalars."""
    if channel.unit or unit.isdigit():  # `wheel[2]` is an element of an array.
        name, unit = channel.name, ""
    keys = [*filter(None, channel.group.split("/")), channel.name]
    around = [scalars.get("/".join(keys[:n]), {}) for n in range(len(keys), -1, -1)]
    # Beside named channels at a file's top, `unit` may well be the machine.
    beside = around[1] if channel.group or folded(name) in ("value", "values", "data") else {}
    own = {folded(key): value for key, value in {**beside, **around[0]}.items()}
    named = {folded(key): value for near in reversed(around) for key, value in near.items()}
    units = [
        *(channel.unit, unit, own.get("unit"), own.get("units")),
        named.get(f"{folded(name).removesuffix('_values')}_unit"),
        scalars.get("units", {}).get(name),
    ]
    rates = [channel.rate, *map(stated_rate, around)]
    unit, rate = text_of(next(filter(None, units), "")), next(filter(None, rates), None)
    return replace(channel, name=name.rstrip("_") or name, unit=unit, rate=rate)


def _by_name(path: Path, arrays: Sequence[Variable], reading: Reading) -> dict[str, Variable]:
    """Name each array as the config does, or else by its own name, with its group if need be."""
    counts = Counter(array.name for array in arrays)
    paths = [folded(name) for name in (*reading.curve, *reading.patterns.values()) if "/" in name]
    named = {}
    for array in arrays:
        whole = f"{array.group}/{array.name}".lstrip("/")
        is_whole = counts[array.name] > 1 or any(fnmatchcase(folded(whole), p) for p in paths)
        named[whole if is_whole else array.name] = array
    return reading.respelled(path, named)


def _on_one_axis(path: Path, arrays: Mapping[str, Variable], reading: Reading) -> Rows:
    """Choose the channels, and give them one set of rows."""
    clocks = _clocks(path, arrays, reading)
    names = list(reading.channels) or _default_channels(path, arrays, clocks)
    between = _held if reading.is_long else np.interp
    replace(reading, time=None).require_curve(path, arrays, "channel")
    channels = {name: as_numbers(path, name, arrays[name], reading) for name in names}
    labels = [n for n in reading.named if reading.is_long and n in arrays and n not in clocks]
    channels |= {name: _as_label(arrays[name]) for name in labels}
    used = {name: _clock_of(channel, clocks, reading.time) for name, channel in channels.items()}
    if not any(channel.rate or channel.times is not None for channel in channels.values()):
        # The config may name several groups' times at once, by their own name.
        reading.require_curve(
            path, [*arrays, *(clock.name for clock in clocks.values())], "channel"
        )
    columns = {name: channel.value for name, channel in channels.items()}
    units = {name: channel.unit for name, channel in channels.items()}

    kinds = {(len(c.value), used[name], c.rate, c.times is None) for name, c in channels.items()}
    _, clock, rate, is_unstamped = next(iter(kinds))
    if len(kinds) == 1 and is_unstamped and (clock or not reading.time):  # As in a table.
        if clock:
            time = reading.time or clock
            columns[time], units[time] = clocks[clock].value, clocks[clock].unit
        return Rows(columns, units, channels=names, rate=rate)

    stamps = {name: _times_of(channels[name], clocks.get(used[name])) for name in channels}
    if any(len(times) != len(columns[name]) for name, times in stamps.items()):
        sizes = listed(f"{n} has {len(arrays[n].value):,}" for n in (*channels, *clocks))
        raise DataError(
            f"the channels of {path} differ in length: {sizes}. It does not give the rate or the "
            "times of each."
        )
    if reading.time or any(used.values()) or not all(kind[3] for kind in kinds):
        time, axis = reading.time or TIME, _common_times(list(stamps.values()))
        unit = next((clocks[name].unit for name in used.values() if name), "s")
        columns = _interpolated(columns, stamps, axis, between) | {time: axis}
        return Rows(columns, units | {time: unit}, channels=names, time=time)
    rate = max(channel.rate or 0 for channel in channels.values())
    count = round(max(times[-1] for times in stamps.values()) * rate) + 1
    require_size(path, 8 * count * len(names), 0, "would take, at one rate,")
    columns = _interpolated(columns, stamps, np.arange(count) / rate, between)
    return Rows(columns, units, channels=names, rate=rate)


def _held(axis: np.ndarray, times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the latest of `values` at each time of `axis`, as a live system would know it."""
    slack = 1e-6 * np.ptp(times) / len(times)  # Times that are computed from rates are inexact.
    return values[(times.searchsorted(axis + slack, "right") - 1).clip(min=0)]


def _interpolated(
    columns: Mapping[str, np.ndarray],
    stamps: Mapping[str, np.ndarray],
    axis: np.ndarray,
    between: Callable[..., np.ndarray],
) -> dict[str, np.ndarray]:
    """Return each column at the times `axis`. Beyond its own `stamps` it keeps its end values."""
    found = dict(columns)
    for name, times in stamps.items():
        if not np.array_equal(times, axis):
            order = np.argsort(times, kind="stable")
            found[name] = between(axis, times[order], columns[name][order])
    return found


def _clocks(path: Path, arrays: Mapping[str, Variable], reading: Reading) -> dict[str, Variable]:
    """Return the arrays that hold times. Those named like `time_fast` must also be ascending."""
    clocks = {}
    for name, array in arrays.items():
        if name in reading.channels or array.times is not None:
            continue
        words = folded(array.name).split("_")
        is_named = name == reading.time or bool(time_names({array.name: array.unit}))
        if is_named or (len(words) > 1 and {"t", "time"} & set(words)):
            times, unit = read_times(array.value, array.unit, reading.options.format_of(name))
            if times is None and name == reading.time:
                raise DataError(f"{path}: '{name}' does not hold numbers, dates or durations.")
            if times is not None and (is_named or (times[1:] > times[:-1]).all()):
                clocks[name] = replace(array, value=times, unit=unit)
    return clocks


def _clock_of(channel: Variable, clocks: Mapping[str, Variable], named: str | None) -> str:
    """Return the name of the times that go with a channel: as many, and best of its group."""
    fitting = [name for name, clock in clocks.items() if len(clock.value) == len(channel.value)]
    return max(
        fitting if channel.times is None else [],
        key=lambda name: (name == named, clocks[name].group == channel.group, channel.name in name),
        default="",
    )


def _times_of(channel: Variable, clock: Variable | None) -> np.ndarray:
    """Return the time of each of a channel's samples, or no time at all if that is unknown."""
    if clock:
        is_date = clock.value.dtype.kind == "M"
        return (clock.value - np.datetime64(0, "us")) / SECOND if is_date else clock.value
    if channel.times is not None:
        return channel.times
    return np.arange(len(channel.value)) / channel.rate if channel.rate else np.zeros(0)


def _common_times(stamps: Sequence[np.ndarray]) -> np.ndarray:
    """Return the times of the longest channel, and those of others that lie well beyond."""
    axis = max(stamps, key=len)
    for times in stamps:
        slack = 2 * np.ptp(times) / max(1, len(times) - 1)
        before, after = times[times < axis.min() - slack], times[times > axis.max() + slack]
        axis = np.concatenate([before, axis, after])
    return axis


def _default_channels(
    path: Path, arrays: Mapping[str, Variable], clocks: Mapping[str, Variable]
) -> list[str]:
    """Return the arrays that hold numbers, even if with stray text, other than short lists."""
    numeric = {
        name: array
        for name, array in arrays.items()
        if name not in clocks
        and (array.value.dtype.kind in "biuf" or _is_mostly_numbers(array.value))
    }
    if not numeric:
        raise DataError(f"{path} holds no list of numbers, so no field 'signal'.")
    longest = max(len(array.value) for array in numeric.values())
    timed = {len(clock.value) for clock in clocks.values()}
    return [
        name
        for name, array in numeric.items()
        if len(array.value) > max(2, longest / SHORT)
        or len(array.value) in (longest, *timed)
        or array.times is not None
    ]


def _is_mostly_numbers(values: np.ndarray) -> bool:
    first: list[str] = values[:20].tolist() if values.dtype.kind == "U" else []
    return 2 * sum(bool(NUMBER.fullmatch(text)) for text in first) > len(first)


def _as_label(array: Variable) -> Variable:
    """HDF5 gives text as bytes, and MATLAB pads it with spaces."""
    if array.value.dtype.kind not in "SUO":
        return array
    written, places = np.unique(array.value, return_inverse=True)
    return replace(array, value=np.array(list(map(text_of, written)))[places])


def as_numbers(path: Path, name: str, channel: Variable, reading: Reading) -> Variable:
    values, options = channel.value, reading.options
    if values.dtype.kind == "U":
        values = np.where(np.isin(values, ["", "None", *options.missing_texts]), "nan", values)
    try:
        values = values.astype(float)
    except (ValueError, TypeError) as error:
        raise DataError(f"{path}: '{name}' does not hold numbers alone ({error}).") from None
    if options.missing_values:
        values[np.isin(values, options.missing_numbers)] = np.nan
    return replace(channel, value=values)
