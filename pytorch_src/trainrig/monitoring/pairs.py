"""Two models on the same records: how far their scores differ, and where their answers do."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainrig.data.field import is_missing
from trainrig.formatting import SHARES, counted, listed, measured, percent, share_of
from trainrig.monitoring.review import RATES, is_favoured
from trainrig.predictor.evaluation import added
from trainrig.runs.comparison import ABSENT, Table
from trainrig.tasks.base import Outputs, Tally, Task
from trainrig.tasks.hooks import metrics_of, unit_of
from trainrig.tasks.inspection import FAULT, KNOWN, NORMAL
from trainrig.tasks.scores import score_name, score_text

CONFIDENCE = 0.95
FEWEST_ALIKE = 6
"""Fewer differences than this all fall one way by chance more often than 1 in 20."""
NOT_COMPARED = ("precision", "recall", "coverage", "interval_width")
"""These follow each run's own options, such as its positive class."""
FLAG, SHOWN_IDS = "is_anomaly", 5

Metrics = dict[str, float]


@dataclass(frozen=True)
class Scored:
    """One model's outputs for the records `ids`, and its tally of each group of them."""

    name: str
    task: Task
    ids: np.ndarray
    outputs: Outputs
    tallies: Sequence[Tally]

    def metrics(self, groups: Iterable[int]) -> Metrics:
        tally = added(self.tallies[group] for group in groups)
        return metrics_of(self.task, tally) if tally else {}

    @cached_property
    def whole(self) -> Metrics:
        return self.metrics(range(len(self.tallies)))

    @cached_property
    def of_each(self) -> list[Metrics]:
        return [self.metrics([group]) for group in range(len(self.tallies))]

    @cached_property
    def without_each(self) -> list[Metrics]:
        """The metrics with each group left out in turn."""
        groups = range(len(self.tallies))
        return [self.metrics(group for group in groups if group != out) for out in groups]


@dataclass(frozen=True)
class Difference:
    """A metric of two models, and an interval for new less old if there are records enough."""

    metric: str
    old: float
    new: float
    interval: tuple[float, float] | None
    better: str | None
    """The name of the better model, unless the difference may be chance."""


class Pair:
    """An `old` and a `new` model of one task, which were given the same groups of records."""

    def __init__(self, old: Scored, new: Scored) -> None:
        self.old, self.new, self.task = old, new, old.task
        shared = [n for n in old.whole if n in new.whole and not n.startswith(NOT_COMPARED)]
        self.is_known, self.uneven = self._labels_at_hand()
        if self.uneven:  # Only the errors of predicted curves do not rest on the feedback.
            shared = [n for n in shared if KNOWN in old.outputs and n not in RATES]
        shared.sort(key=lambda name: name != self.task.score)
        self.differences = [
            self._difference(name)
            for name in shared
            if math.isfinite(old.whole[name] + new.whole[name])
        ]

    def verdict(self) -> str:
        """Say which model is better in what, and by how much."""
        old, new, count = self.old.name, self.new.name, len(self.is_known)
        if self.uneven:
            return self._by_count(*self.uneven)
        if not self.differences:
            return (
                f"Without labels, these {counted(count, 'record')} cannot show whether {new} is "
                f"better than {old}. feedback=FILE can give some."
            )
        gains, losses = (
            "; ".join(self._stated(found) for found in self.differences if found.better == name)
            for name in (new, old)
        )
        if gains:
            outcome = f"{new} is better than {old} in {gains}."
            outcome += f" But it is worse in {losses}." if losses else ""
        elif losses:
            outcome = f"{new} is worse than {old} in {losses}."
        else:
            score = self._stated(self.differences[0])
            outcome = f"{new} is not clearly better or worse than {old} in {score}."
        known = int(self.is_known.sum())
        records = counted(known, "record") + " whose outcome is known" * (known < count)
        return f"On {records}, {outcome}"

    def _by_count(self, answer: str, truth: str) -> str:
        """Decide without rates, by a sign test on the records that get different answers."""
        from scipy.special import bdtr

        old, new = self.old, self.new
        true = old.outputs[truth] == FAULT if answer == FLAG else old.outputs[truth]
        differs = old.outputs[answer] != new.outputs[answer]
        was, now = (
            int((m.outputs[answer] == true)[differs & self.is_known].sum()) for m in (old, new)
        )
        unchecked = int((differs & ~self.is_known).sum())
        behind = min(was, now) + unchecked
        is_clear = bdtr(behind, behind + max(was, now), 0.5) < (1 - CONFIDENCE) / 2
        leader = (new if now > was else old).name
        return (
            "Records with one answer were checked more often, so no rate holds for all. Where the "
            f"runs disagree, {new.name} is right on {counted(now, 'record')} and {old.name} on "
            f"{was:,}, with {unchecked:,} unchecked. So {leader if is_clear else 'neither'} is "
            "clearly right more often."
        )

    def _labels_at_hand(self) -> tuple[np.ndarray, tuple[str, str] | None]:
        """Return a mask of the checked records, and whether an answer made a check likelier.

        If one did, the second part names that output and its truth, and otherwise it is None.
        Operators check what the model in use has flagged. On those records any other model has
        fewer false alarms, since its own fall on records that nobody has looked at.
        """
        old, new = self.old.outputs, self.new.outputs
        labelled = [entry for entry in self.answers if entry[1] in old and old[entry[1]].ndim == 1]
        if not labelled:
            return np.ones(len(self.old.ids), bool), None
        answer, truth, is_label = labelled[0]
        is_known = ~is_missing(old[truth])
        labels = np.unique([old[answer], new[answer]]) if is_label and not is_known.all() else ()
        kinds = (of[answer] == label for of in (old, new) for label in labels)
        is_uneven = any(is_favoured(is_known, is_of_kind) for is_of_kind in kinds)
        return is_known, (answer, truth) if is_uneven else None

    def disagreements(self) -> Iterator[str]:
        """Yield sentences on the records that get different answers."""
        both, ids = f"{self.old.name} and {self.new.name}", self.old.ids
        for answer, truth, is_label in self.answers:
            gaps, of = self.gaps(answer, is_label), answer.removeprefix("prediction_")
            subject = "" if answer in (FLAG, "prediction") else f" of {of}"
            if not gaps.any():
                yield f"{both} give the same answer{subject} for every record."
            elif not is_label:
                unit = unit_of(self.task, answer.replace("prediction", "mae", 1))
                most = np.argsort(-gaps, kind="stable")[:SHOWN_IDS]
                yield (
                    f"The predictions{subject} of {both} differ by {measured(gaps.mean(), unit)} "
                    f"on average, and by up to {measured(gaps.max(), unit)} ({listed(ids[most])})."
                )
            else:
                share = share_of(int(gaps.sum()), len(ids), "record")
                differs = gaps > 0
                details = (
                    self._flags(differs) if answer == FLAG else self._labels(answer, truth, differs)
                )
                yield " ".join([f"{both} disagree on the answer{subject} for {share}.", *details])

    @cached_property
    def answers(self) -> list[tuple[str, str, bool]]:
        """The name of each output to compare and of its truth, and whether it is a label."""
        found = [(FLAG, KNOWN, True)]
        for target in self.task.problem.targets:
            is_label = self.task.problem.scales.categories(target.name) is not None
            found += [(f"prediction{s}", f"target{s}", is_label) for s in ("", f"_{target.name}")]
        old, new = self.old.outputs, self.new.outputs
        return [
            entry
            for entry in found
            if entry[0] in old.keys() & new.keys()
            and old[entry[0]].dtype != object
            and old[entry[0]].shape == new[entry[0]].shape
        ]

    def gaps(self, answer: str, is_label: bool) -> np.ndarray:
        """Return how far the models lie apart on each record. For a label that is 0 or 1."""
        old, new = self.old.outputs[answer], self.new.outputs[answer]
        apart = old != new if is_label else np.abs(old - new)
        return apart.reshape(len(old), -1).mean(axis=1)

    def change_text(self, found: Difference) -> str:
        """Spell new less old with its interval, as in `-12.5 points (-16.1 to -8.9)`."""
        if found.old == found.new and not found.interval:
            return "none on these records"
        unit = unit_of(self.task, found.metric)
        is_share = not unit and found.metric.startswith(tuple(SHARES))
        values = [found.new - found.old, *(found.interval or ())]
        change, *ends = (
            "+" * (value > 0) + measured(value * (100 if is_share else 1), digits=3)
            for value in values
        )
        interval = " to ".join(ends) or "too few records for an interval"
        return f"{change} {'points' if is_share else unit}".strip() + f" ({interval})"

    def _stated(self, found: Difference) -> str:
        old, new = (score_text(self.task, found.metric, v) for v in (found.old, found.new))
        return f"{score_name(self.task, found.metric)}, {new} against {old}"

    def _difference(self, metric: str) -> Difference:
        old, new = self.old.whole[metric], self.new.whole[metric]
        margin = self._margin(metric)
        if margin is None or (margin == 0 and old == new):  # Other records may well differ.
            return Difference(metric, old, new, None, None)
        is_new_better = (new > old) == metric.startswith(tuple(self.task.maximised))
        is_clear = abs(new - old) > margin
        better = (self.new if is_new_better else self.old).name if is_clear else None
        return Difference(metric, old, new, (new - old - margin, new - old + margin), better)

    def _margin(self, metric: str) -> float | None:
        """Return half the interval's width, by the jackknife over the groups of records."""
        from scipy.special import stdtrit

        def changes(old: Sequence[Metrics], new: Sequence[Metrics]) -> np.ndarray:
            return np.array(
                [
                    n.get(metric, np.nan) - o.get(metric, np.nan)
                    for o, n in zip(old, new, strict=True)
                ]
            )

        without = changes(self.old.without_each, self.new.without_each)
        if len(without) < FEWEST_ALIKE or np.isnan(without).any():
            return None
        count, squares, margin = len(without), np.square(without - without.mean()), 0.0
        if squares.any():
            # A variance that a few records make is itself uncertain, and widens the interval.
            freedom = min(count - 1, 1 / np.square(squares / squares.sum()).sum())
            error = math.sqrt((count - 1) * squares.mean())
            margin = error * float(stdtrit(freedom, (1 + CONFIDENCE) / 2))
        differing = np.count_nonzero(np.nan_to_num(changes(self.old.of_each, self.new.of_each)))
        if differing >= FEWEST_ALIKE or "roc_auc" in metric:  # One record has no area of its own.
            return margin
        return max(margin, abs(self.new.whole[metric] - self.old.whole[metric]))

    def _flags(self, differs: np.ndarray) -> Iterator[str]:
        known = self.old.outputs.get(KNOWN, np.full(len(differs), ""))
        for model in (self.old, self.new):
            if (only := differs & model.outputs[FLAG]).any():
                kinds = [
                    f"{count:,} known to be {word}"
                    for kind, word in ((NORMAL, "normal"), (FAULT, "faulty"))
                    if (count := int((known[only] == kind).sum()))
                ]
                which = f"{only.sum():,} ({listed(model.ids[only], SHOWN_IDS)})"
                yield f"Only {model.name} flags {which}{': ' * bool(kinds)}{', '.join(kinds)}."

    def _labels(self, answer: str, truth: str, differs: np.ndarray) -> Iterator[str]:
        old, new = self.old, self.new
        if old.outputs[answer].ndim > 1:
            return
        said = [model.outputs[answer][differs] for model in (old, new)]
        (was, now), count = Counter(zip(*said, strict=True)).most_common(1)[0]
        ids = old.ids[differs][(said[0] == was) & (said[1] == now)]
        yield (
            f"Most often {old.name} says {was} and {new.name} says {now}: "
            f"{counted(count, 'record')} ({listed(ids, SHOWN_IDS)})."
        )
        if truth in old.outputs and not is_missing(true := old.outputs[truth][differs]).all():
            first, second = (int((own == true).sum()) for own in said)
            yield f"{new.name} is right on {second:,}, and {old.name} on {first:,}."


def table_of(pairs: Sequence[Pair]) -> Table:
    """Return a row for each metric of each later model, beside the first model's."""
    header = ["score", pairs[0].old.name, "run", "its score"]
    header += [f"difference ({percent(CONFIDENCE)} interval)", "better"]
    rows = [
        [
            score_name(pair.task, found.metric),
            score_text(pair.task, found.metric, found.old),
            pair.new.name,
            score_text(pair.task, found.metric, found.new),
            pair.change_text(found),
            found.better or ABSENT,
        ]
        for pair in pairs
        for found in pair.differences
    ]
    if len(pairs) == 1:  # One run's name can stand above its scores.
        header[3] = pairs[0].new.name
        return Table(header[:2] + header[3:], [row[:2] + row[3:] for row in rows])
    return Table(header, rows)


def answers_of(pairs: Sequence[Pair]) -> dict[str, np.ndarray]:
    """Return columns with each model's answers for the records on which any two disagree.

    Records with different labels come first, and then those whose numbers lie farthest apart.
    """
    first, models = pairs[0].old, [pairs[0].old, *(pair.new for pair in pairs)]
    columns, weight = {"id": first.ids}, np.zeros(len(first.ids))
    for pair in pairs:
        for answer, truth, is_label in pair.answers:
            gaps = pair.gaps(answer, is_label)
            weight = np.maximum(weight, gaps if is_label else gaps / (2 * gaps.max() or 1))
            columns |= {truth: first.outputs[truth]} if truth in first.outputs else {}
            for key in (answer, "anomaly_score") if answer == FLAG else (answer,):
                columns |= {f"{m.name}: {key}": m.outputs[key] for m in models if key in m.outputs}
    order = np.argsort(-weight, kind="stable")[: np.count_nonzero(weight)]
    return {name: values[order] for name, values in columns.items() if values.ndim == 1}
