"""Flags and blame for windows, the events that runs of them form, and how those match labels."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Source
from trainrig.data.batch import Rows
from trainrig.data.dependence import blocks_of
from trainrig.data.field import is_missing
from trainrig.data.record_table import matching_rows
from trainrig.data.windows import END, RECORDING, START, TIMES, Runs, WindowSource
from trainrig.formatting import counted, fraction, inert, measured, percent, share_of
from trainrig.io.files import write_csv
from trainrig.models.detector import reference
from trainrig.models.detector.recordings import LeftOut
from trainrig.tasks.base import Outputs
from trainrig.tasks.inspection import (
    FAULT,
    KNOWN,
    NORMAL_SCORES,
    PER_SECOND,
    Inspection,
    threshold_name,
)
from trainrig.tasks.threshold import WindowThreshold, block_tail, overlap_in

FILE = "events.csv"
IS_NORMAL, IS_FAULT = 1, 2
"""What `sample_labels` gives. Unknown is 0."""


def events_in(outputs: Outputs, stride: int) -> Outputs:
    """Return the columns of events.csv, from a detector's outputs for windows in time order.

    An event lasts from the start of its first window to the end of its last one.
    """
    flagged = np.flatnonzero(outputs["is_anomaly"])
    recordings, ends = outputs[RECORDING][flagged], outputs[END][flagged]
    is_first = np.ones(len(flagged), bool)
    is_first[1:] = (recordings[1:] != recordings[:-1]) | (np.diff(ends) != stride)
    firsts, lasts = flagged[is_first], flagged[np.roll(is_first, -1)]
    # NaN sorts last, so a score that is no number is its event's peak.
    by_score = flagged[np.lexsort((outputs["anomaly_score"][flagged], is_first.cumsum()))]
    peaks = by_score[np.roll(is_first, -1)]
    taken = {RECORDING: firsts, START: firsts, END: lasts, "anomaly_score": peaks}
    taken |= {"worst_channel": peaks, TIMES[0]: firsts, TIMES[1]: lasts}
    return {
        name.replace("anomaly", "peak"): outputs[name][windows]
        for name, windows in taken.items()
        if name in outputs
    }


def write_events(folder: Path, source: Source, outputs: Outputs) -> None:
    """Write events.csv, if the `outputs` are a detector's verdicts on windows."""
    if not (source.windowing and "is_anomaly" in outputs):
        return
    events = events_in(outputs, source.windowing.stride)
    as_text: dict[str, Any] = {"U": inert, "O": inert, "M": datetime.isoformat}
    columns = [map(as_text.get(own.dtype.kind, str), own.tolist()) for own in events.values()]
    write_csv(folder / FILE, [list(events), *zip(*columns, strict=True)])


def by_recording(outputs: Outputs) -> Iterator[tuple[str, slice]]:
    """Yield the name of each recording, and its rows among `outputs` that are in time order."""
    names = outputs[RECORDING]
    firsts = np.flatnonzero(np.append(len(names) > 0, names[1:] != names[:-1])).tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(names)], strict=False):
        yield str(names[first]), slice(first, stop)


def sample_labels(
    source: WindowSource, recording: str, normal: Mapping[str, Any]
) -> np.ndarray | None:
    """Return what each sample is known as, by the conditions `normal`. None if none is known."""
    labels = np.full(len(source.samples(recording)), IS_NORMAL, np.int8)
    is_given = np.ones(len(labels), bool)
    for column, condition in normal.items():
        if (values := source.per_sample(recording, column)) is None:
            return None
        runs = Runs.of(values)
        lengths = np.diff(runs.starts, append=len(labels))
        holds = matching_rows(
            {column: condition}, {column: runs.values}, len(lengths), strict=False
        )
        labels[~holds.repeat(lengths)] = IS_FAULT
        is_given &= ~is_missing(runs.values).repeat(lengths)
    return labels * is_given if normal and is_given.any() else None


def spans_of(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run of true values starts, and where it stops.

    >>> spans_of(np.array([True, False, True, True]))
    (array([0, 2]), array([1, 4]))
    """
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def event_metrics(
    source: WindowSource, normal: Mapping[str, Any], outputs: Outputs
) -> dict[str, float]:
    """Set the verdicts against the labels of the samples. It gives the metrics that these allow.

    A sample takes the verdict of the latest window that has ended. So a fault counts as caught only
    from the moment at which a live system would know, and there is no "point adjustment".
    """
    total: Counter[str] = Counter()
    delays = []
    for recording, rows in by_recording(outputs) if KNOWN in outputs else ():
        if (labels := sample_labels(source, recording, normal)) is not None:
            own = {name: values[rows] for name, values in outputs.items()}
            counts, own_delays = _compared(source, labels, own)
            total.update(counts)
            delays += own_delays.tolist()

    hits, faults, false, normals = (total[key] for key in ("hits", "faults", "false", "normals"))
    windowing, found = source.windowing, dict[str, float]()
    seconds = (windowing.period or 0) / PER_SECOND.get(windowing.unit, np.inf)
    if known := total["known"]:
        found |= {"known_events": known, "events_caught": len(delays) / known}
    if delays:
        found["event_delay"] = float(np.median(delays))
        found |= {"event_delay_seconds": found["event_delay"] * seconds} if seconds else {}
    if faults:
        found["faults_caught_per_sample"] = hits / faults
    if normals:
        found |= {"false_alarms_per_sample": false / normals, "false_events": total["false events"]}
    if normals and seconds:
        found["false_events_per_hour"] = total["false events"] * 3600 / (normals * seconds)
    if faults and normals:
        found["f1_per_sample"] = 2 * hits / (hits + false + faults)
    return found


def _compared(
    source: WindowSource, labels: np.ndarray, outputs: Outputs
) -> tuple[dict[str, int], np.ndarray]:
    """Return the counts of one recording, and the delay in samples of each fault that is caught."""
    size, stride, baseline = (getattr(source.windowing, n) for n in ("size", "stride", "baseline"))
    ends, flags = outputs[END], outputs["is_anomaly"]
    # A verdict lasts until the next, but not through a part of the recording that is not scored.
    steps = np.diff(ends, append=len(labels))
    is_last = np.append(steps[:-1] >= size + stride, True)
    lengths = np.where(is_last, np.minimum(steps, stride), steps)

    def samples_of(windows: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(labels), bool)
        mask[Rows(ends[windows], lengths[windows]).index] = True
        mask[:baseline] = False
        return mask

    is_normal, is_fault = labels == IS_NORMAL, labels == IS_FAULT
    scored, flagged = samples_of(np.ones_like(flags)), samples_of(flags)
    firsts, stops = spans_of(is_fault & scored)
    alarms = np.append(np.flatnonzero(flagged & is_fault), len(labels))
    raised = alarms[alarms.searchsorted(firsts)]

    # A training run tests on every known fault, also on those cut out of recordings that trained.
    # The normal samples around such a fault are missing, so its own would flatter the F1.
    stretch = np.append(0, is_last[:-1].cumsum())
    is_uncut = (outputs[KNOWN] != FAULT) | (ends < max(baseline, size) + stride - 1)
    counted_in = samples_of((np.bincount(stretch, is_uncut) > 0)[stretch])

    events = events_in(outputs, stride)
    spans = events[START], events[END] + 1
    is_false = ~_any_within(is_fault, *spans) & _any_within(is_normal, *spans)
    counts = {
        "known": len(firsts),
        "false events": is_false.sum(),
        "hits": (counted_in & is_fault & flagged).sum(),
        "faults": (counted_in & is_fault).sum(),
        "false": (counted_in & is_normal & flagged).sum(),
        "normals": (counted_in & is_normal).sum(),
    }
    return {name: int(count) for name, count in counts.items()}, (raised - firsts)[raised < stops]


def _any_within(mask: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    begins, ends = spans_of(mask)
    return begins.searchsorted(stops) > ends.searchsorted(firsts, "right")


def event_findings(metrics: Mapping[str, float]) -> list[str]:
    """Return `event_metrics` in words: a line on events, and one on samples."""
    events, samples = [], []
    if known := int(metrics.get("known_events", 0)):
        caught = share_of(round(metrics["events_caught"] * known), known, "known fault")
        delay = ""
        if "event_delay" in metrics:
            delay = f", with a median delay of {counted(round(metrics['event_delay']), 'sample')}"
        if "event_delay_seconds" in metrics:
            delay += f" ({measured(metrics['event_delay_seconds'], 's', 3)})"
        events.append(f"Faults caught: {caught}{delay}.")
    if "false_events" in metrics:
        hourly = metrics.get("false_events_per_hour")
        rate = f" ({measured(hourly, digits=2)} per hour)" if hourly else ""
        events.append(f"False events: {metrics['false_events']:,.0f}{rate}.")
    if "f1_per_sample" in metrics:
        samples.append(f"F1 {fraction(metrics['f1_per_sample'])}")
    for name in ("faults caught", "false alarms"):
        if (key := f"{name.replace(' ', '_')}_per_sample") in metrics:
            samples.append(f"{name} {percent(metrics[key])}")
    lines = " ".join(events), f"Per sample: {', '.join(samples)}." if samples else ""
    return [line for line in lines if line]


BLOCK_TAILS = "normal_blocks"
"""The key of a task's `fitted` that holds each split's `block_tail`."""
MANY_ABOVE = 3
"""If so many times the rate of the normal windows lie above the threshold, a caution says so."""


class WindowInspection(Inspection):
    """An `Inspection` whose threshold is a `WindowThreshold`.

    It blames no stretch and keeps no drawing of a window, since the report draws whole recordings.
    """

    def reset(self) -> None:
        self._fitted.pop(BLOCK_TAILS, None)
        super().reset()

    def note(self, split: str, found: LeftOut) -> None:
        """Keep the scores of a split's normal windows."""
        self.calibrate(split, found.scores)
        tail = block_tail(*found)
        self._fitted[BLOCK_TAILS] = self._fitted.get(BLOCK_TAILS, {}) | {split: tail}
        self._find_threshold()

    def calibrate_on(self, split: str, scores: np.ndarray, places: Outputs) -> None:
        """Keep the scores that any finished model gives a split's windows, at `places`."""
        overlap = overlap_in(places)
        self.note(split, LeftOut(scores, blocks_of(places[RECORDING], overlap), overlap, 0))

    def cautions(self) -> list[str]:
        if not self.threshold:
            return []
        is_flattered = "val" not in self._fitted[BLOCK_TAILS] and not self._is_own_detector
        cautions = self.threshold.cautions(threshold_name(self.rate), is_flattered=is_flattered)
        scores = np.concatenate([tail["largest"] for tail in self._fitted[NORMAL_SCORES].values()])
        if (above := float(np.mean(scores > self.threshold.value))) > MANY_ABOVE * self.rate:
            cautions.append(
                f"{percent(above)} of the windows said to be normal score above the threshold when "
                "they are left out of the fit. They are taken for faults, since most of the data "
                "has none like them. If they are normal, expect that many false alarms."
            )
        return cautions

    @property
    def has_axis(self) -> bool:
        return False

    @property
    def labels(self) -> dict[str, Sequence[str]]:
        views = {"worst_view": reference.VIEWS} if self._is_own_detector else {}
        return super().labels | views

    @property
    def _is_own_detector(self) -> bool:
        """Whether the model is the `WindowDetector`, which alone scores left-out windows."""
        return bool(self._fitted.get(BLOCK_TAILS, {}).get("train", {}).get("comparisons"))

    def _find_threshold(self) -> None:
        tails = self._fitted.get(BLOCK_TAILS)
        self.threshold = WindowThreshold.of_blocks(tails, self.rate) if tails else None
