"""Stretches of a recording that are handed to `predict` or the server.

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

from trainrig.data import Field
from trainrig.data.field import Windowing, dates_as_seconds
from trainrig.data.windows import RECORDING, Recordings, Runs, WindowSource
from trainrig.datasets.series.curves import SIGNAL, Reading, split_unit
from trainrig.datasets.series.formats import Variable, variables_in
from trainrig.datasets.series.recordings import as_numbers, stated_rate
from trainrig.datasets.series.samples import require_units
from trainrig.datasets.series.times import read_times
from trainrig.datasets.series.windows import Cutting, Stretch, first_end
from trainrig.errors import DamagedRecordError
from trainrig.io.tables import ReadOptions, folded

STATE = "state"
LATEST_DATE = 1e11
"""In seconds since 1970. A time in milliseconds lies beyond it."""
_PLACE = Path("the stretch")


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
        name, unit = (header, "") if header in reading.curve else split_unit(header)
        parts[name] = Variable(name, values, unit)
    parts = reading.respelled(_PLACE, parts)
    if SIGNAL in record and SIGNAL not in signal.channels:
        array = _array(SIGNAL, record[SIGNAL])
        array = array[:, None] if array.ndim == 1 == signal.channel_count else array
        if array.shape[1:] != signal.shape[1:]:
            wanted = f"(samples, {signal.channel_count})"
            raise DamagedRecordError(f"'{SIGNAL}' has shape {array.shape}, not {wanted}.")
        parts |= {n: Variable(n, v) for n, v in zip(signal.channels, array.T, strict=True)}
    replace(reading, time=None).require_curve(_PLACE, parts, "channel")
    units = {name: signal.unit_of(number) for number, name in enumerate(signal.channels)}
    require_units(_PLACE, {name: part.unit for name, part in parts.items()}, units)

    given = {name: _array(name, parts[name].value) for name in reading.curve if name in parts}
    if len({values.shape for values in given.values()}) > 1 or given[signal.channels[0]].ndim > 1:
        shapes = ", ".join(f"{name} has {values.shape}" for name, values in given.items())
        raise DamagedRecordError(f"its channels are not lists of one length: {shapes}.")
    numbers = [as_numbers(_PLACE, n, Variable(n, given[n]), reading).value for n in signal.channels]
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
