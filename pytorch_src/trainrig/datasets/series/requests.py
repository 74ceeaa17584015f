"""Curves and stretches of a recording that are handed to `predict` or to the server.

Both are read by the rules for a file.

What a stretch leaves is its `state`: a text that the caller keeps, and sends with the next one. So
a model holds nothing of any caller, and a recording in pieces has the windows of the whole.
"""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainrig.data import Field, Fields
from trainrig.data.field import Windowing, dates_as_seconds
from trainrig.data.windows import RECORDING, Recordings, Runs, WindowSource
from trainrig.datasets.series.curves import SIGNAL, Reading, split_unit
from trainrig.datasets.series.formats import Variable, variables_in
from trainrig.datasets.series.recordings import as_numbers, at_rate, rows_of, stated_rate
from trainrig.datasets.series.samples import one_curve, require_units
from trainrig.datasets.series.times import read_times
from trainrig.datasets.series.windows import Cutting, Stretch, first_end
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


STATE = "state"
LATEST_DATE = 1e11
"""In seconds since 1970. A time in milliseconds lies beyond it."""
_STRETCH = Path("the stretch")


@dataclass(frozen=True)
class State:
    """All that later windows need of a recording's samples so far. It does not grow with them."""

    count: int
    next_end: int
    """The sample at which the next window ends, unless a gap comes first."""
    tail: np.ndarray
    """The last samples: one fewer than a window, or all until the baseline is complete."""
    times: np.ndarray | None
    """Those of `tail`."""
    baseline: np.ndarray
    """Empty until it is complete."""

    def as_text(self, signal: Field) -> str:
        counts = np.array([self.count, self.next_end, self.times is not None], "<i8")
        times = np.zeros(0) if self.times is None else self.times
        samples = np.concatenate([self.tail, self.baseline]).astype(_stored(signal))
        content = counts.tobytes() + times.astype("<f8").tobytes() + samples.tobytes()
        return base64.b64encode(_checksum(content, signal) + content).decode()

    @classmethod
    def of_text(cls, text: Any, signal: Field, windowing: Windowing) -> Self:
        try:
            content = base64.b64decode(text, validate=True)
            count, next_end, is_timed = np.frombuffer(content, "<i8", 3, 4).tolist()
            is_due = 0 <= count <= next_end < count + windowing.size + windowing.stride < 2**53
            if content[:4] != _checksum(content[4:], signal) or not is_due:
                raise ValueError
            kept, first = _sizes(count, windowing)
            times = np.frombuffer(content, "<f8", kept * bool(is_timed), 28)
            samples = np.frombuffer(content, _stored(signal), offset=28 + times.nbytes)
            samples = samples.reshape(kept + first, signal.channel_count)
            if next_end - count + kept < windowing.size - 1:
                raise ValueError
        except (ValueError, TypeError):
            raise DamagedRecordError(
                f"its '{STATE}' is damaged, or is that of a model with other windows or channels. "
                "Give null to start the recording anew."
            ) from None
        return cls(count, next_end, samples[:kept], times if is_timed else None, samples[kept:])


def windows_in(
    given: Any, place: int, signal: Field, columns: Mapping[str, Any], args: Mapping[str, Any]
) -> tuple[WindowSource, str]:
    """Return the windows that end within a stretch, and the state for the next stretch.

    `signal` and `args` are those that the model stores. `columns` has a function for each further
    input, which converts one of its values. A stretch without the key `state` is a whole recording.
    """
    windowing = signal.windowing
    assert windowing
    record = as_mapping(given)
    new, times = _samples_and_times(record, signal, args)
    state = State(0, first_end(windowing), new[:0], times if times is None else times[:0], new[:0])
    if record.get(STATE) is not None:
        state = State.of_text(record[STATE], signal, windowing)
    if (times is None) != (state.times is None):
        raise DamagedRecordError(f"give '{args['time']}' in all stretches of a recording, or none.")

    seen, count = len(state.tail), state.count + len(new)
    samples, origin = np.concatenate([state.tail, new]), state.count - seen
    times = None if times is None else np.append(state.times, times)  # type: ignore[arg-type]
    stretch = Stretch(samples, times, signal.channels, origin, seen)
    names = ("window", "sample_period", "max_step", "fill_missing")
    cutting = Cutting(**{name: args[name] for name in names})
    ends, following, damage = stretch.windows(state.next_end - origin, windowing, cutting)
    if not damage and STATE not in record:
        damage = stretch.whole_windows(windowing, cutting)[1]
    kept, first = _sizes(count, windowing)
    baseline = state.baseline if len(state.baseline) else samples[:first]
    if damage or not np.isfinite(baseline).all():
        raise DamagedRecordError(f"it {damage or 'has a channel with no value in its baseline.'}")

    recordings = Recordings(
        names=np.array([_name_of(record, args, place)]),
        offsets=np.array([0, len(samples)]),
        samples=samples,
        described=signal,
        times=times,
        labels={name: _runs_of(record, name, len(new), seen, of) for name, of in columns.items()},
        origins=origin,
        baselines=[baseline],
    )
    # Times that the caller leaves out are not made up.
    windowing = replace(windowing, period=None) if args["time"] and times is None else windowing
    ends = ends[origin + ends >= windowing.baseline - 1]
    source = WindowSource(recordings, windowing, ends, is_centred=bool(args.get("target")))
    tail = slice(len(samples) - kept, None)
    left = State(
        count, origin + following, samples[tail], None if times is None else times[tail], baseline
    )
    return source, left.as_text(signal)


def _sizes(count: int, windowing: Windowing) -> tuple[int, int]:
    """Return the samples in the tail and in the baseline of a state, after `count` of them."""
    if count < windowing.baseline:
        return count, 0
    return min(count, windowing.size - 1), windowing.baseline


def _stored(signal: Field) -> np.dtype:
    return np.dtype(signal.dtype).newbyteorder("<")


def _checksum(content: bytes, signal: Field) -> bytes:
    """It leaves out what a model has learned, so that a state outlives a reload of the model."""
    cut = signal.windowing
    assert cut
    shape = repr([signal.channels, signal.dtype, cut.size, cut.stride, cut.baseline])
    return zlib.crc32(content, zlib.crc32(shape.encode())).to_bytes(4)


def as_mapping(given: Any) -> dict[str, Any]:
    """Return a stretch's parts by name: channels, or else `signal` as an array, and any others."""
    if isinstance(given, str | Path):
        raise DamagedRecordError("give a recording's values, not its path. infer.py reads files.")
    if hasattr(given, "groupby") and given.ndim == 2:
        if given.index.name or given.index.dtype.kind in "mM":
            given = given.reset_index(names=given.index.name or "time", allow_duplicates=True)
        return {str(name): column.to_numpy() for name, column in given.items()}
    if isinstance(given, list) and given and isinstance(given[0], dict):
        return {cells.name: cells.value for cells in variables_in({"": given})}
    if not isinstance(given, Mapping):
        return {SIGNAL: given}
    record = {str(name): value for name, value in given.items()}
    return as_mapping(record.pop(SIGNAL)) | record if SIGNAL in record else record


def _samples_and_times(
    record: Mapping[str, Any], signal: Field, args: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (samples, channels) of a stretch, and its times if it and the model have any."""
    channels, time = args["channels"], args["time"]
    patterns = channels if isinstance(channels, Mapping) else {}
    reading = Reading((), signal.channels, patterns, time, options=ReadOptions.among(args))
    rate, trained = stated_rate(record), args["sample_rate"]
    if rate and trained and abs(rate / trained - 1) > 1e-6:
        raise DamagedRecordError(f"it is sampled at {rate:g} Hz, and the model at {trained:g} Hz.")

    parts = {}
    for header, values in record.items():
        name, unit = split_unit(header, reading.options.table_rules)
        name, unit = (header, "") if header in reading.curve else (name, unit)
        parts[name] = Variable(name, values, unit)
    parts = reading.respelled(_STRETCH, parts)
    if SIGNAL in record and SIGNAL not in signal.channels:
        array = _array(SIGNAL, record[SIGNAL])
        array = array[:, None] if array.ndim == 1 == signal.channel_count else array
        if array.shape[1:] != signal.shape[1:]:
            wanted = f"(samples, {signal.channel_count})"
            raise DamagedRecordError(f"'{SIGNAL}' has shape {array.shape}, not {wanted}.")
        parts |= {n: Variable(n, v) for n, v in zip(signal.channels, array.T, strict=True)}
    replace(reading, time=None).require_curve(_STRETCH, parts, "channel")
    units = {name: signal.unit_of(number) for number, name in enumerate(signal.channels)}
    require_units(_STRETCH, {name: part.unit for name, part in parts.items()}, units)

    given = {name: _array(name, parts[name].value) for name in reading.curve if name in parts}
    if len({values.shape for values in given.values()}) > 1 or given[signal.channels[0]].ndim > 1:
        shapes = ", ".join(f"{name} has {values.shape}" for name, values in given.items())
        raise DamagedRecordError(f"its channels are not lists of one length: {shapes}.")
    numbers = [
        as_numbers(_STRETCH, n, Variable(n, given[n]), reading).value for n in signal.channels
    ]
    with np.errstate(over="ignore"):
        samples = np.stack(numbers, axis=1, dtype=signal.dtype)
    if time not in given:
        return samples, None
    times = read_times(given[time], "", reading.options.format_of(time))[0]
    if times is None:
        raise DamagedRecordError(f"'{time}' does not hold numbers, dates or durations.")
    times = dates_as_seconds(times).astype(float)
    if signal.windowing and signal.windowing.is_dated and (np.abs(times) > LATEST_DATE).any():
        raise DamagedRecordError(f"'{time}' holds neither dates nor seconds since 1970.")
    return samples, times


def _array(name: str, values: Any) -> np.ndarray:
    """Return values as an array. One value is a list of one, and None is empty text."""
    try:
        array = np.atleast_1d(values)
    except ValueError:
        raise DamagedRecordError(f"'{name}' holds lists that differ in length.") from None
    return array.astype(str) if array.dtype == object else array


def _name_of(record: Mapping[str, Any], args: Mapping[str, Any], place: int) -> str:
    by_folded = {folded(name): value for name, value in record.items()}
    names = [folded(name) for name in (RECORDING, args["id_column"] or "id", "id")]
    given = np.asarray(next((by_folded[n] for n in names if n in by_folded), place), object)
    return str(next(given.flat, place))  # A table has the name in every row.


def _runs_of(record: Mapping[str, Any], name: str, count: int, seen: int, convert: Any) -> Runs:
    """Return an input that is given once, or for each of the `count` samples that are new."""
    if name not in record:
        raise DamagedRecordError(f"it lacks {name}.")
    values = np.atleast_1d(np.asarray(record[name], object))
    if values.shape not in ((1,), (count or 1,)):
        raise DamagedRecordError(f"give '{name}' once, or for each sample.")
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    return Runs(starts + seen, np.array([convert(value) for value in values[starts]]))
