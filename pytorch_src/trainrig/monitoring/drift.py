"""Drift: whether new records differ from those that the model was trained on, and how."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from trainrig.data import Batch
from trainrig.data.dependence import Neighbours, window_positions
from trainrig.data.field import windowing_of
from trainrig.data.windows import RECORDING, START
from trainrig.formatting import counted, percent
from trainrig.monitoring.causes import Cause, Change, causes_of
from trainrig.monitoring.reference import FEWEST_RECORDS, SCORE, Aspect, Gauge, Histogram
from trainrig.predictor import Predictor
from trainrig.tasks import Outputs

FALSE_ALARMS = 0.01
"""The chance that any of all the tests finds a change in records that are as in training."""
SMALLEST = {"level": 0.3, "spread": 0.25, "share": 0.25}
"""The least change that matters, in standard deviations of the training records."""
SMALLEST_SHARE = 0.05
"""The least that the share of a category, or of empty cells, must also move by."""
FEW = 0.1
"""If a smaller share of the records stands out, they are single faults."""
FEWEST_LATEST = 50
"""The fewest of the latest records that are judged on their own."""
LARGE_SHIFT = 0.75
"""If a shift of so many standard deviations could go unseen, the verdict says so."""
MOST_NAMED = 3

Status = Literal[
    "shift", "some", "few", "stable", "unclear", "too_small", "no_summary", "nothing_to_judge",
    "off",
]  # fmt: skip
_FOUND = {"shift": True, "some": True, "few": False, "stable": False}


@dataclass(frozen=True)
class Track:
    """One quantity of dated records, oldest first, for a control chart. Arrays are (records,)."""

    histogram: Histogram
    aspect: Aspect
    numbers: np.ndarray
    times: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class Drift:
    """The verdict on a batch of records, with a `message` for people.

    Its `status` is `shift` if the records have changed as a whole, `some` if a part of them has,
    `few` if only single records stand out, and `stable` if none do. The others say why it was not
    judged.
    """

    status: Status
    message: str
    records: int
    causes: Sequence[Cause] = ()
    since: float | None = None
    """When the change began, in seconds since 1970, if earlier records are without it."""
    tracks: Sequence[Track] = ()

    @property
    def began(self) -> str | None:
        """`since` as a date and time."""
        return None if self.since is None else _moment(self.since)

    @property
    def found(self) -> bool | None:
        """Whether there is drift, or None if the records could not be judged."""
        return _FOUND.get(self.status)

    def to_json(self) -> dict[str, Any]:
        return {
            "found": self.found,
            "status": self.status,
            "message": self.message,
            "records": self.records,
            "since": self.began,
            "causes": [cause.to_json() for cause in self.causes],
        }


class Monitor:
    """Judges drift for a model: `measure` each batch as it is predicted, then `judge` the rows."""

    def __init__(self, predictor: Predictor) -> None:
        self._reference, self._gauge = predictor.reference, Gauge(predictor)
        windowing = windowing_of(predictor.recipe.raw.values())
        # With a target, windows come less their baseline's mean, and so can be compared.
        self._has_own_normal = windowing and windowing.baseline and not predictor.recipe.targets
        stored = () if self._has_own_normal else self._reference.get("histograms", ())
        self.histograms = list(map(Histogram.from_json, stored))
        self.width = len(self.histograms) + 1 if self.histograms else 0
        """The numbers in a row: one for each histogram, and the position of a window."""

    def measure(self, batch: Batch, outputs: Outputs) -> np.ndarray:
        """Return (records, `width`) for a batch of prepared records and the model's outputs."""
        rows = np.full((len(batch.ids), self.width), np.nan)
        if not self.width:
            return rows
        values = self._gauge.inputs(batch) | self._gauge.outputs(outputs)
        for place, histogram in enumerate(self.histograms):
            if histogram.quantity in values:
                rows[:, place] = histogram.numbers(values[histogram.quantity])
        if RECORDING in outputs and START in outputs:
            rows[:, -1] = window_positions(outputs[RECORDING], outputs[START])
        return rows

    def judge(self, rows: np.ndarray, times: np.ndarray | None = None) -> Drift:
        """Return the verdict on `rows` from `measure`. `times` are in seconds since 1970.

        With times, the latest half, quarter and so on are judged too, since a change that began
        lately is lost in the whole.
        """
        if obstacle := self._obstacle(len(rows)):
            return Drift(obstacle[0], f"Drift is not judged: {obstacle[1]}.", len(rows))
        firsts = [0]  # Where each stretch that is judged begins.
        if times is not None:
            order = np.argsort(times, kind="stable")
            rows, times = rows[order], times[order]
            sizes = len(rows) >> np.arange(1, len(rows).bit_length())
            firsts += np.unique(times.searchsorted(times[-sizes[sizes >= FEWEST_LATEST]])).tolist()
        firsts = sorted(set(firsts))
        tests = len(firsts) * sum(len(histogram.aspects) for histogram in self.histograms)
        positions = rows[:, -1] if np.isfinite(rows[:, -1]).all() else times
        whole = _Sample.of(self.histograms, rows, positions, FALSE_ALARMS / tests)

        samples = [whole, *map(whole.latest, firsts[1:])]
        clearest = max(samples, key=lambda s: max((c.evidence for c in s.changes), default=0))
        drift = _with_drift(whole, clearest, times) if clearest.changes else _without_drift(samples)
        if times is None or drift.found is None:
            return drift
        return replace(drift, tracks=_tracks(whole, drift.causes, times))

    def _obstacle(self, count: int) -> tuple[Status, str] | None:
        if not self._gauge.has_inputs:
            return "nothing_to_judge", "that takes columns or curves, and this model reads neither"
        if self._has_own_normal:
            return "nothing_to_judge", (
                "this model compares each recording with its own start, and not with training. "
                "A change within a recording shows in its scores and events"
            )
        if not self._reference:
            return "no_summary", (
                "the model has no summary of its training data, since an earlier release stored "
                "it. Training with resume=RUN adds one"
            )
        if not self.histograms:
            return "no_summary", "the model was trained on too few records to have a summary"
        if count < FEWEST_RECORDS:
            batch = f"a batch of {counted(count, 'record')}"
            return "too_small", f"{batch} is too small to judge, since it takes {FEWEST_RECORDS}"
        return None


@dataclass(frozen=True)
class _Sample:
    """New records beside the reference. `chance` is that of a false alarm in each single test."""

    histograms: Sequence[Histogram]
    numbers: np.ndarray
    cells: np.ndarray
    """Both are (histograms, records)."""
    positions: np.ndarray | None
    chance: float

    @classmethod
    def of(
        cls, histograms: list[Histogram], rows: np.ndarray, positions: Any, chance: float
    ) -> "_Sample":
        numbers = np.ascontiguousarray(rows[:, :-1].T)
        cells = np.array([h.cells(own) for h, own in zip(histograms, numbers, strict=True)])
        return cls(histograms, numbers, cells, positions, chance)

    def latest(self, first: int) -> "_Sample":
        positions = None if self.positions is None else self.positions[first:]
        numbers, cells = self.numbers[:, first:], self.cells[:, first:]
        return replace(self, numbers=numbers, cells=cells, positions=positions)

    @cached_property
    def tests(self) -> list["_Test"]:
        """One for each histogram."""
        neighbours = None
        if self.positions is not None and any(h.correlations for h in self.histograms):
            neighbours = Neighbours(self.positions)
        return [
            _Test(
                histogram,
                numbers,
                np.bincount(cells, minlength=len(histogram.counts)),
                neighbours.design_effect(np.array(histogram.correlations)) if neighbours else 1,
                histogram.design_effect,
                self.chance,
            )
            for histogram, numbers, cells in zip(
                self.histograms, self.numbers, self.cells, strict=True
            )
        ]

    @cached_property
    def changes(self) -> list[Change]:
        return [change for test in self.tests for change in test.changes()]

    @cached_property
    def causes(self) -> list[Cause]:
        """The changes in words. For a channel that has one, its other statistics count too."""
        names = {change.histogram.quantity.name for change in self.changes}
        tests = [test.at_face_value for test in self.tests if test.histogram.quantity.name in names]
        return causes_of([*self.changes, *(change for test in tests for change in test.changes())])


@dataclass(frozen=True)
class _Test:
    """Compares the `counts` of new records in each cell of a histogram with those of training."""

    histogram: Histogram
    numbers: np.ndarray
    counts: np.ndarray
    design_effect: float
    trained_effect: float
    """The design effects of the new records and of the reference."""
    chance: float

    def changes(self) -> Iterator[Change]:
        """Yield the differences that are both significant and large enough to matter."""
        has_moved = False
        for aspect in self.histogram.aspects:
            change = self.difference(aspect)
            # A change of level also takes records away from the old middle.
            if (
                change is None
                or not self._matters(change)
                or (has_moved and aspect.kind == "spread")
            ):
                continue
            if aspect.kind != "level":
                yield change
                continue
            has_moved, share = True, self._share_that_changed(change)
            if share is None or share >= FEW:
                yield replace(change, share=share)

    @property
    def least_visible(self) -> float:
        """The smallest shift that is significant, in standard deviations."""
        return self.critical * math.sqrt(self.design_effect / len(self.numbers) + 1 / self._worth)

    @cached_property
    def at_face_value(self) -> "_Test":
        """The same test with no allowance for dependence: whether these very records differ."""
        return replace(self, design_effect=1, trained_effect=1)

    def _matters(self, change: Change) -> bool:
        kind = change.aspect.kind
        if abs(change.effect) < SMALLEST[kind]:
            return False
        if kind == "share" and abs(change.now - change.before) < SMALLEST_SHARE:
            return False
        if self.histogram.quantity == SCORE and change.effect < 0:
            return False  # Records that the detector was fitted to score low, which is no harm.
        return change.evidence >= self.critical or (kind == "level" and self._is_far_out())

    def difference(self, aspect: Aspect) -> Change | None:
        """Return the difference of the mean scores, or None if too few records have one."""
        count, now, variance = _moments(self.counts, aspect.scores)
        if count < FEWEST_RECORDS:
            return None
        before = _moments(self.histogram.counts, aspect.scores)[1]
        evidence = abs(now - before) / self.standard_error(aspect, count, variance)
        return Change(self.histogram, aspect, self.numbers, before, now, evidence)

    def standard_error(self, aspect: Aspect, count: float, variance: float = 0) -> float:
        """Return the standard error of a difference, from `count` new records and training's."""
        trained, _, before = _moments(self.histogram.counts, aspect.scores)
        before = max(before * self._worth / (self._worth - 1), 1 / trained)
        # With the larger variance, two records of a rare category are no evidence.
        new = max(before, variance) * self.design_effect / count
        return math.sqrt(new + before * self.trained_effect / trained)

    @cached_property
    def critical(self) -> float:
        """The standard errors that a difference needs."""
        from scipy.special import stdtrit

        return -float(stdtrit(self._worth - 1, self.chance / 2))

    @cached_property
    def _worth(self) -> float:
        """How many independent records the reference is worth."""
        return max(2, sum(self.histogram.counts) / self.trained_effect)

    def _is_far_out(self) -> bool:
        """Whether most values lie where training had none, which no dependence explains."""
        low, high = self.histogram.edges[0], self.histogram.edges[-1]
        return bool(abs(np.nanmedian(self.numbers) - (low + high) / 2) > high - low)

    def _share_that_changed(self, change: Change) -> float | None:
        """Return the share that has moved past the outer edge, if the rest is as in training."""
        tail = len(self.counts) - 2 if change.effect > 0 else 0
        scores = change.aspect.scores.copy()
        scores[tail] = np.nan
        (rest, now, _), (_, before, _) = (
            _moments(counts, scores) for counts in (self.counts, self.histogram.counts)
        )
        if rest < FEWEST_RECORDS or (now - before) / change.effect > 0.25:
            return None
        then = self.histogram.counts[tail] / sum(self.histogram.counts[:-1])
        share = float(self.counts[tail] / self.counts[:-1].sum() - then) / (1 - then)
        return share if share <= 1 - FEW else None


def _moments(counts: Any, scores: np.ndarray) -> tuple[float, float, float]:
    """Return the number of records that have a score, its mean and its variance."""
    has_score = ~np.isnan(scores)
    counts, scores = np.asarray(counts)[has_score], scores[has_score]
    count = float(counts.sum())
    mean = float(counts @ scores) / max(count, 1)
    return count, mean, float(counts @ np.square(scores - mean)) / max(count, 1)


def _onset(change: Change, whole: _Sample, times: np.ndarray) -> int:
    """Return the place of the first record that has changed: the likeliest start of a step."""
    cells = whole.cells[whole.histograms.index(change.histogram)]
    moved = np.nan_to_num(change.aspect.scores[cells] - change.before) * np.sign(change.effect)
    sums, after = np.cumsum(moved[::-1])[::-1], np.arange(len(moved), 0, -1)
    may_start = (np.diff(times, prepend=-np.inf) > 0) & (after >= FEWEST_RECORDS)
    first = int(np.where(may_start, sums / np.sqrt(after), -np.inf).argmax())
    # A few early records that happen to look as of old do not date a change.
    is_step = first >= FEWEST_RECORDS and 2 * moved[:first].mean() < moved[first:].mean()
    return first if is_step else 0


def _with_drift(whole: _Sample, clearest: _Sample, times: np.ndarray | None) -> Drift:
    """Return the verdict, told from the records since the change, lest earlier ones dilute it."""
    causes, since = clearest.causes, None
    if times is not None and (first := _onset(causes[0].change, whole, times)):
        causes, since = whole.latest(first).causes or causes, float(times[first])
    elif whole.changes:
        causes = whole.causes
    status: Status = "shift" if causes[0].change.share is None else "some"
    return Drift(status, _in_words(causes, since), whole.numbers.shape[1], causes, since)


def _tracks(whole: _Sample, causes: Sequence[Cause], times: np.ndarray) -> list[Track]:
    """Return what to chart: the main causes or the input that differs most, and then an output."""
    changes = [cause.change for cause in causes]
    found = (test.difference(test.histogram.aspects[0]) for test in whole.tests)
    others = sorted(filter(None, found), key=lambda change: -abs(change.effect))
    inputs = [change for change in changes or others if not change.histogram.quantity.is_output]
    outputs = [change for change in (*changes, *others) if change.histogram.quantity.is_output]
    assert whole.positions is not None
    return [
        Track(c.histogram, c.aspect, whole.numbers[place], times, whole.positions)
        for c in (*inputs[: MOST_NAMED if causes else 1], *outputs[:1])
        for place in [whole.histograms.index(c.histogram)]
    ]


def _in_words(causes: Sequence[Cause], since: float | None) -> str:
    inputs = [cause.text for cause in causes if not cause.change.histogram.quantity.is_output]
    outputs = [cause.text for cause in causes[len(inputs) :]]
    start = "Drift" if since is None else f"Drift since {_moment(since)}"
    if not inputs:
        return f"{start}: {'; '.join(outputs[:MOST_NAMED])}, though no single input has changed."
    more = [f"{len(inputs) - MOST_NAMED:,} more have changed"] * (len(inputs) > MOST_NAMED)
    effect = f" With that, {'; '.join(outputs[:MOST_NAMED])}." if outputs else ""
    return f"{start}: {'; '.join([*inputs[:MOST_NAMED], *more])}.{effect}"


def _without_drift(samples: Sequence[_Sample]) -> Drift:
    """Return the verdict where no test fires. It is `unclear` if dependence hides a difference."""
    whole = samples[0]
    count = whole.numbers.shape[1]
    records = counted(count, "record")
    for sample in samples:
        blind = [test.at_face_value for test in sample.tests if test.least_visible > LARGE_SHIFT]
        # The last of several occasions always differs a little from their mixture.
        least = 0 if sample is whole else LARGE_SHIFT
        if causes := causes_of([c for t in blind for c in t.changes() if abs(c.effect) > least]):
            which = "these" if sample is whole else f"the latest {sample.numbers.shape[1]:,} of"
            message = (
                f"Drift cannot be judged: in {which} {records}, "
                f"{'; '.join(cause.text for cause in causes[:MOST_NAMED])}. But records that lie "
                "close together were alike in training, and there are too few separate "
                "occasions to tell a lasting change from a passing one."
            )
            return Drift("unclear", message, count, causes)
    numeric = [test for test in whole.tests if test.histogram.edges]
    if outliers := _outliers(numeric):
        return Drift("few", f"No drift: the {records} have not shifted, but {outliers}.", count)
    message = f"No drift: the {records} are like those of training."
    if (unseen := max(test.at_face_value.least_visible for test in whole.tests)) > LARGE_SHIFT:
        message += f" In this batch, a shift under {unseen:.1f} standard deviations can go unseen."
    return Drift("stable", message, count)


def _outliers(tests: Sequence[_Test]) -> str | None:
    """Name a quantity with more extreme values than chance explains. A detector's is its score."""
    tails = [(test, -2) for test in tests if test.histogram.quantity == SCORE]
    tails = tails or [(test, cell) for test in tests for cell in (0, -2)]
    found, least_effect = [], min((test.design_effect for test in tests), default=1)
    for test, cell in tails:
        trained, new = np.array(test.histogram.counts), test.counts
        before, now = (counts[cell] / max(counts[:-1].sum(), 1) for counts in (trained, new))
        if now > 2 * before:
            table = np.array([[c[cell], c[:-1].sum()] for c in (new, trained)]) / least_effect
            chance = chance_of_more(*table.round().astype(int).ravel()) * len(tails)
            found.append((chance, test.histogram.quantity.name, now, before))
    if not found or min(found)[0] > FALSE_ALARMS:
        return None
    _, name, now, before = min(found)
    return f"single ones stand out in {name}: {percent(now)}, against {percent(before)} in training"


def chance_of_more(hits: int, count: int, other_hits: int, other_count: int) -> float:
    """Return the chance that a group has so many of all the hits, or more: Fisher's exact test."""
    from scipy.special import gammaln

    total = hits + other_hits
    own = np.arange(max(0, total - other_count), min(count, total) + 1)
    cells = [own, count - own, total - own, other_count - total + own]
    logs = -gammaln(np.array(cells) + 1).sum(axis=0)
    weights = np.exp(logs - logs.max())
    return float(weights[own >= hits].sum() / weights.sum())


def _moment(seconds: float) -> str:
    return str(np.datetime64(math.floor(seconds), "s")).replace("T", " ")
