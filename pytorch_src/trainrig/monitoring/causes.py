"""A change that the tests have found, put into the user's words."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainrig.formatting import measured, one_line, percent
from trainrig.monitoring.reference import OF_CURVES, Aspect, Histogram, typical_of
from trainrig.transforms import EMPTY

SUBJECTS = {
    "amplitude": "the amplitude of {}",
    "step": "the step between samples of {}",
    "length": "the curve {}",
    "prediction": "the {}",
}
PLACES = {"mean": " on average", "peak": " at its peak", "minimum": " at its lowest"}
_ARBITRARY_ZERO = re.compile(
    r"°|\b(deg\w*|db\w?|celsius|fahrenheit|temp|temperatur\w*|latitude|longitude|year)\b"
)
"""Words in the name or the unit of a number of which a percentage means nothing."""
LARGEST_SIZE = 100.0


@dataclass(frozen=True)
class Change:
    """A difference between new records and the reference, in one aspect of one quantity."""

    histogram: Histogram
    aspect: Aspect
    numbers: np.ndarray
    """The new records' values of the quantity."""
    before: float
    now: float
    """The mean of the aspect's scores, in training and in the new records."""
    evidence: float
    """The difference in standard errors, without its sign."""
    share: float | None = None
    """The share of the records that have changed, if the others are as they were."""

    @property
    def effect(self) -> float:
        """The difference in standard deviations. For a share that is Cohen's h."""
        if self.aspect.kind == "share":
            return 2 * (math.asin(math.sqrt(self.now)) - math.asin(math.sqrt(self.before)))
        return self.now - self.before

    @property
    def typical(self) -> float:
        return typical_of(np.sort(self.numbers[np.isfinite(self.numbers)]))

    @property
    def size(self) -> float:
        """The `effect` without its sign or, if larger, the shift of the values themselves.

        The effect cannot grow once all values lie in an outer cell of the histogram.
        """
        size = abs(self.effect)
        if self.aspect.kind == "level" and self.share is None:
            size = max(size, abs(self.typical - self.histogram.typical) / self.histogram.spread)
        return min(size, LARGEST_SIZE)


@dataclass(frozen=True)
class Cause:
    """What has changed about one column, channel or output."""

    name: str
    direction: str
    """`lower`, `higher` or `other`."""
    size: float
    """In standard deviations of the training records."""
    text: str
    change: Change

    def to_json(self) -> dict[str, Any]:
        kind, share = self.change.aspect.kind, self.change.share
        return {
            "name": self.name,
            "direction": self.direction,
            "statistic": self.change.histogram.quantity.statistic if kind == "level" else kind,
            "size": round(self.size, 2),
            "share": 1.0 if share is None else round(share, 2),
            "text": self.text,
        }


def causes_of(changes: Sequence[Change]) -> list[Cause]:
    """Return one cause for each name: inputs before the model's outputs, the strongest first."""
    by_name: dict[tuple[bool, str], list[Change]] = {}
    for change in changes:
        quantity = change.histogram.quantity
        by_name.setdefault((quantity.is_output, quantity.name), []).append(change)
    causes = {key: _cause(same) for key, same in by_name.items()}
    return [causes[key] for key in sorted(causes, key=lambda key: (key[0], -causes[key].size))]


def _cause(changes: Sequence[Change]) -> Cause:
    """Describe one name's changes by the plainest large one, since a fault moves many at once."""

    def plainness(change: Change) -> tuple[bool, int, bool, float]:
        statistic, is_level = change.histogram.quantity.statistic, change.aspect.kind == "level"
        rank = OF_CURVES.index(statistic) if statistic in OF_CURVES else 0
        if statistic == "mean" and change.histogram.edges[-1] < 0:
            rank = len(OF_CURVES)  # A negative curve that grows would be called lower.
        return not is_level, rank, change.effect < 0, -change.size

    size = max(change.size for change in changes)
    told = min((change for change in changes if 2 * change.size >= size), key=plainness)
    direction = "other" if told.aspect.kind != "level" else "higher" if told.effect > 0 else "lower"
    words = {"level": _of_level, "spread": _of_spread, "share": _of_share}[told.aspect.kind]
    return Cause(told.histogram.quantity.name, direction, size, one_line(words(told)), told)


def subject_of(histogram: Histogram, aspect: Aspect) -> str:
    """Return words for what is compared, such as `torque at its peak` or `line is 'B'`."""
    name, statistic, _ = histogram.quantity
    if aspect.kind != "share":
        return SUBJECTS.get(statistic, "{}").format(name) + PLACES.get(statistic, "")
    cell, categories = aspect.cell, histogram.categories
    if cell < len(categories) and categories[cell] != EMPTY:
        return f"{name} is '{categories[cell]}'"
    is_other = histogram.quantity.is_category and cell == len(categories)
    return f"{name} is {'a rare or new category' if is_other else 'empty'}"


def _of_level(change: Change) -> str:
    histogram, is_higher = change.histogram, change.effect > 0
    name, statistic, unit = histogram.quantity
    subject, place = SUBJECTS.get(statistic, "{}").format(name), PLACES.get(statistic, "")
    way = "higher" if is_higher else "lower"
    if change.share is not None:
        side, edge = ("above", histogram.edges[-1]) if is_higher else ("below", histogram.edges[0])
        return (
            f"{subject} is {way}{place} in about {percent(change.share, 0)} of the records "
            f"({side} {measured(edge, unit)})"
        )
    before, now = histogram.typical, change.typical
    if now == before or (now > before) != is_higher:
        return f"{subject} is more often {way}{place}"
    amount = measured(abs(now - before), unit, 2)
    label = f"{name} {unit}".casefold().replace("_", " ")
    is_ratio = min(histogram.edges[0] + histogram.spread / 10, before, now) > 0
    if is_ratio and statistic != "score" and not _ARBITRARY_ZERO.search(label):
        amount = percent(abs(now / before - 1), 0)
    digits = max(3, 2 + math.ceil(math.log10(max(abs(before), abs(now)) / abs(now - before))))
    values = f"{measured(now, digits=digits)} against {measured(before, unit, digits)}"
    return f"{subject} is {amount} {way}{place} (typically {values})"


def _of_spread(change: Change) -> str:
    subject = subject_of(change.histogram, change.aspect)
    return f"{subject} has a {'wider' if change.effect > 0 else 'narrower'} spread"


def _of_share(change: Change) -> str:
    return (
        f"{subject_of(change.histogram, change.aspect)} in {percent(change.now, 0)} of the "
        f"records, against {percent(change.before, 0)} in training"
    )
