"""What a report shows of long recordings: each with its score, the threshold and its events."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter, date2num
from matplotlib.figure import Figure

from trainrig.data.windows import END, RECORDING, START, TIMES, WindowSource, as_dates
from trainrig.formatting import counted, measured, percent
from trainrig.report.anomaly import AMBER, trade_off
from trainrig.report.figures import BLUE, GREY, RED, downsampled, with_unit
from trainrig.tasks import Anomaly
from trainrig.tasks.base import Chart, Listing, Outputs, Sketch
from trainrig.tasks.events import IS_FAULT, by_recording, events_in, sample_labels, spans_of
from trainrig.tasks.inspection import known

MOST_DRAWN, MOST_SKETCHED, MOST_EVENTS = 8, 2000, 500
COLUMNS = 1000
"""A line is drawn by the extremes of at most this many stretches, so that a spike stays."""


def charts(task: Anomaly, source: WindowSource, outputs: Outputs) -> list[Chart | Listing]:
    """Draw the recordings with the highest scores, and list all recordings and the events."""
    assert task.inspection.threshold
    threshold, stride = task.inspection.threshold.value, source.windowing.stride
    shown = {name: values for name, values in outputs.items() if values.ndim == 1}
    each = [
        (name, {column: values[rows] for column, values in shown.items()})
        for name, rows in by_recording(outputs)
    ]
    each.sort(key=lambda entry: -np.nan_to_num(entry[1]["anomaly_score"].max(), nan=np.inf))
    parts: list[Chart | Listing] = [
        _recording(task, source, name, own, threshold) for name, own in each[:MOST_DRAWN]
    ]
    if all(kind.any() for kind in known(outputs)):
        parts.append(trade_off(outputs))
    if len(each) > MOST_DRAWN:
        parts.append(_recording_list(each, threshold, stride))
    events = events_in(outputs, stride)
    return [*parts, _event_list(events)] if len(events[START]) else parts


def _recording(
    task: Anomaly, source: WindowSource, name: str, outputs: Outputs, threshold: float
) -> Chart:
    """Draw the channel that is most often to blame, above the score."""
    windowing, times, samples = source.windowing, source.times(name), source.samples(name)
    scores, flags = outputs["anomaly_score"], outputs["is_anomaly"]
    figure = Figure((10.5, 3.4), layout="constrained")
    above, below = figure.subplots(2, 1, sharex=True)

    def x(at: np.ndarray) -> np.ndarray:
        if times is None:
            return at
        return date2num(as_dates(times[at])) if windowing.is_dated else times[at]

    def shade(axes: Axes, mask: np.ndarray, **style: Any) -> None:
        """Shade where `mask` is true, in at most `COLUMNS` spans."""
        edges = np.linspace(0, len(mask), min(len(mask), COLUMNS) + 1).astype(int)
        firsts, stops = spans_of(np.logical_or.reduceat(mask, edges[:-1]))
        left, right = x(edges[firsts]), x(edges[stops] - 1)
        if len(left):
            spans = np.stack([left, right - left], axis=1).tolist()
            axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), **style)

    channels = source.signal.channel_names
    blamed = outputs.get("worst_channel", np.full(len(flags), channels[0]))
    names, counts = np.unique(blamed[flags] if flags.any() else blamed, return_counts=True)
    worst = str(names[counts.argmax()])
    channel = channels.index(worst) if worst in channels else 0
    at, values = downsampled(np.arange(len(samples)), samples[:, channel], COLUMNS)
    above.plot(x(at), values, color=GREY, lw=0.6)
    above.set_ylabel(with_unit(channels[channel][:24], source.signal.unit_of(channel)))
    if windowing.baseline:
        ends = x(np.array([0, windowing.baseline - 1]))
        above.axvspan(*ends, color=BLUE, alpha=0.1, lw=0, label="baseline period")
    if (labels := sample_labels(source, name, task.normal)) is not None:
        shade(above, labels == IS_FAULT, color=RED, alpha=0.15, lw=0.5, label="known fault")

    at, values = downsampled(outputs[END], scores, COLUMNS)
    is_after_gap = np.diff(at, prepend=at[0]) > len(samples) / 100 + 2 * windowing.stride
    below.plot(x(at), np.where(is_after_gap, np.nan, values), color=BLUE, lw=0.7, label="score")
    below.axhline(threshold, color="black", lw=1, ls="--", label=f"threshold {measured(threshold)}")
    events = events_in(outputs, windowing.stride)
    changes = np.zeros(len(samples) + 1, np.int8)
    np.add.at(changes, events[START], 1)
    np.add.at(changes, events[END] + 1, -1)
    is_event = changes[:-1].cumsum(dtype=np.int8) != 0
    shade(below, is_event, color=AMBER, alpha=0.4, lw=0.5, label="event")
    if np.nanmax(values, initial=0) > 5 * max(threshold, 1):
        below.set_yscale("symlog", linthresh=max(threshold, 1), linscale=1)
        below.yaxis.set_major_formatter(lambda value, _: measured(value))
    below.set_ylabel("anomaly score")
    if windowing.is_dated:
        below.xaxis_date()
        below.xaxis.set_major_formatter(ConciseDateFormatter(below.xaxis.get_major_locator()))
    else:
        below.set_xlabel("sample" if times is None else with_unit("time", windowing.unit))
    figure.legend(loc="outside upper left", ncols=5)
    caption = (
        f"{counted(len(events[START]), 'event')}; {percent(flags.mean())} of its "
        f"{counted(len(flags), 'scored window')} are flagged. A score is drawn at its window's end."
    )
    return Chart(f"Recording {name}", caption, figure)


def _recording_list(each: list[tuple[str, Outputs]], threshold: float, stride: int) -> Listing:
    rows = []
    for name, own in each[:MOST_SKETCHED]:
        events, scores = events_in(own, stride), own["anomaly_score"]
        line = np.stack(downsampled(own[END], np.fmin(scores, 3 * abs(threshold)), 80))
        limit = np.stack([line[0, [0, -1]], [threshold, threshold]])
        marked, blamed = (line[0, 0],) * 2, ""
        if count := len(events[START]):
            top = events["peak_score"].argmax()
            marked = max(events[START][top], line[0, 0]), events[END][top]
            blamed = events["worst_channel"][top] if "worst_channel" in events else ""
        flagged, peak = percent(own["is_anomaly"].mean()), measured(scores.max())
        rows.append([name, f"{count:,}", flagged, peak, blamed, Sketch(line, [limit], marked)])
    note = f"{counted(len(each), 'recording')}, highest score first. Each sketch shows the score "
    note += "up to three times the threshold, and marks the strongest event."
    if len(each) > MOST_SKETCHED:
        note += f" The first {MOST_SKETCHED:,} are listed."
    header = [
        "recording",
        "events",
        "flagged",
        "peak score",
        "worst channel",
        "score and threshold",
    ]
    return Listing("Recordings", note, header, rows)


def _event_list(events: Outputs) -> Listing:
    count = len(events[RECORDING])
    shown = np.argsort(events["peak_score"], kind="stable")[::-1][:MOST_EVENTS]
    cells = {name: values[shown].tolist() for name, values in events.items()}
    cells["peak_score"] = list(map(measured, cells["peak_score"]))
    for name in cells.keys() & TIMES if events.get(TIMES[0], shown).dtype.kind == "f" else ():
        cells[name] = [measured(time, digits=7) for time in cells[name]]
    note = f"{counted(count, 'run')} of flagged windows, highest score first."
    if count > MOST_EVENTS:
        note += f" The first {MOST_EVENTS:,} are listed; events.csv has all."
    header = [name.replace("_", " ") for name in cells]
    return Listing("Events", note, header, list(zip(*cells.values(), strict=True)))
