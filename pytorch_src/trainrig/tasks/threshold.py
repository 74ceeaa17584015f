"""`Threshold`, where the line is drawn on a score, and the ROC curve of all such lines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import torch

from trainrig.data.dependence import effective_count, overlap_of
from trainrig.data.windows import END, RECORDING, START
from trainrig.formatting import counted, measured, percent
from trainrig.models.detector.suspects import MOST_FAULTS

Share = Annotated[float, pydantic.Field(gt=0, lt=1)]
Tail = dict[str, Any]
"""Scores as a model stores them: their `count`, and the `largest` in falling order.

Those are either all of the scores, or the ones at the ranks that `_ranks` gives.
"""

EXPECTED_FOR_A_GOOD_FIT = 5
SEEN = 3
"""A share of a block counts as measured if it holds so many windows side by side."""
MARGIN, MARGIN_ALONE = 0.5, 3
"""For windows, in standard errors. The second is for scores whose distribution is not known."""
NOT_CALIBRATED = (
    "this model holds no errors on validation records to set that by. Train it with this key; for "
    "a run of an earlier release, resume=RUN adds them without training."
)
SPLIT_NAMES = {"train": "training", "val": "validation"}


@dataclass(frozen=True)
class Threshold:
    """The value that the score of a new ordinary record exceeds with a chance of at most `rate`.

    It is a split conformal bound: a rank among the scores of `count` records of `splits`.
    """

    value: float
    rate: float
    count: int
    splits: Sequence[str]

    @classmethod
    def of(cls, tails: Mapping[str, Tail], rate: float, fence: float = math.inf) -> Self:
        """Find it among the scores of ordinary records, by split. With too few, it is the largest.

        Validation records may be of other groups or a later time, so they alone count if there are
        enough. Otherwise all splits are pooled, for which each tail must be whole.

        A few scores above `fence` may be those of faults. Since they may also be ordinary, they
        use up the rate, but the threshold lies below them, and an eighth of the rate is left.
        """
        if "val" in tails and tails["val"]["count"] >= records_needed(rate):
            tails = {"val": tails["val"]}
        count = sum(tail["count"] for tail in tails.values())
        largest = np.sort(np.concatenate([tail["largest"] for tail in tails.values()]))[::-1]
        rank = min(max(1, math.floor((count + 1) * rate + 1e-9)), count)
        suspects = int((largest > fence).sum())
        if suspects <= MOST_FAULTS * count:
            rank = max(rank, suspects + max(1, rank // 8))
        place = rank if len(largest) == count else _ranks(count).searchsorted(rank, "right")
        return cls(float(largest[place - 1]), rate, count, list(tails))

    def cautions(self, what: str, *, is_flattered: bool = False) -> list[str]:
        """Return a caution if it is unreliable. `what` names it, as the start of a sentence.

        It `is_flattered` if the model has seen the records whose scores it rests on.
        """
        if is_flattered:
            return [f"{what} rests on training records, which flatter it. Set a validation_split."]
        if self.count >= (needed := records_needed(self.rate)):
            return []
        kind = " and ".join(SPLIT_NAMES[split] for split in self.splits)
        records = counted(self.count, f"{kind} record")
        return [f"{what} rests on {records}, too few to fit it well: it needs about {needed:,}."]

    def finding(self, flags: np.ndarray) -> str:
        """Return a sentence on how many records are flagged as anomalies."""
        kind = " and ".join(SPLIT_NAMES[split] for split in self.splits)
        return (
            f"Anomalies: {flags.sum():,} of {counted(len(flags), 'record')} score above "
            f"{measured(self.value)}, the threshold for a false-alarm rate of "
            f"{percent(self.rate, 4)} on {self.count:,} {kind} records."
        )


@dataclass(frozen=True)
class WindowThreshold(Threshold):
    """A threshold for windows, which overlap and resemble their neighbours.

    Their scores are seldom worth enough independent ones to read the rate off a rank. So the tail
    of the median block of time is extended to the rate, and a margin is added that
    shrinks as `count`, the number of independent windows, grows.
    """

    @classmethod
    def of_blocks(cls, tails: Mapping[str, Tail], rate: float) -> Self:
        """Return the highest threshold that the `block_tail` of any split asks for."""

        def value_for(tail: Tail) -> float:
            rarity, asked = -np.log(tail["shares"]), -math.log(rate)
            comparisons = tail["comparisons"]
            # The rarity of a normal value grows as its square. Another tail may be exponential.
            power, margin = (2, MARGIN) if comparisons else (1, MARGIN_ALONE)
            scores = np.power(tail["scores"], power)
            # The last point is a single window's, and too rough to extend a line through.
            slope = (scores[-2] - scores[0]) / (rarity[-2] - rarity[0])
            extended = scores[-2] + slope * (asked - rarity[-2]) if asked > rarity[-2] else -np.inf
            value = max(np.interp(asked, rarity, scores), extended)
            if comparisons:
                value = max(value, NormalDist().inv_cdf(rate / 2 / comparisons) ** 2)
            value += margin * max(value - scores[0], 0) / tail["count"] ** 0.5
            return float(value ** (1 / power))

        count = round(max(tail["count"] for tail in tails.values()))
        return cls(max(map(value_for, tails.values())), rate, count, list(tails))

    def cautions(self, what: str, *, is_flattered: bool = False) -> list[str]:
        if is_flattered or self.count >= (needed := records_needed(self.rate)):
            return super().cautions(what, is_flattered=is_flattered)
        return [
            f"{what} rests on about {counted(self.count, 'independent window')}, too few to "
            f"measure that rate: it needs about {needed:,}. It is set to err towards fewer false "
            "alarms, but cannot allow for changes that are slower than the normal data is long."
        ]

    def finding(self, flags: np.ndarray) -> str:
        return (
            f"{flags.sum():,} of {counted(len(flags), 'window')} score above "
            f"{measured(self.value)}, the threshold for a false-alarm rate of "
            f"{percent(self.rate, 4)}."
        )


def places_of(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return where the windows of some batches' outputs lie, or nothing for other records."""
    names = [RECORDING, START, END] if parts and RECORDING in parts[0] else []
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def independent_tail(scores: np.ndarray, places: Mapping[str, np.ndarray]) -> Tail:
    """Return `tail_of` the scores, counted as the independent ones that they are worth.

    `places` is as `places_of` gives it. Scores of windows are thinned to evenly spaced quantiles.

    >>> starts = np.arange(91)
    >>> places = {"recording": np.full(91, "a"), "start": starts, "end": starts + 9}
    >>> independent_tail((-1.0) ** starts, places)["count"]
    10
    """
    is_known = np.isfinite(scores)
    if not places or not is_known.any():
        return tail_of(scores)
    overlap = overlap_in(places) * len(scores) / len(places[START])  # A window may have several.
    count = round(_independent(scores[is_known], overlap))
    return tail_of(np.quantile(scores[is_known], (np.arange(count) + 0.5) / count))


def overlap_in(places: Mapping[str, np.ndarray]) -> float:
    """Return in how many of these windows a sample lies on average."""
    return overlap_of(places[RECORDING], places[START], places[END][0] - places[START][0] + 1)


def block_tail(
    scores: np.ndarray, blocks: list[np.ndarray], overlap: float, comparisons: int
) -> Tail:
    """Summarise the scores of normal windows in time order, for `WindowThreshold`.

    It holds the `scores` that some `shares` of the windows exceed in the median block of time, so
    a fault that slipped in moves nothing. If each score is the largest of some `comparisons` in
    standard deviations, the threshold is never below that for a normal distribution.
    """
    one = min(overlap / np.median([len(block) for block in blocks]), 0.2 / SEEN)
    shares = np.append(np.geomspace(0.5, SEEN * one, 12), one / 2)
    typical = np.median([np.quantile(scores[block], 1 - shares) for block in blocks], axis=0)
    tail = {"shares": shares.tolist(), "scores": typical.tolist(), "comparisons": comparisons}
    return tail | {"count": _independent(scores, overlap)}


def _independent(values: np.ndarray, overlap: float) -> float:
    """Ranks stand in for the values, so that a few huge ones do not decide."""
    ranks = np.sort(values).searchsorted(values)
    return max(float(effective_count(torch.from_numpy(ranks).double(), overlap)), 1)


def tail_of(scores: np.ndarray, *, whole: bool = False) -> Tail:
    """Summarise the finite `scores` in a few hundred JSON numbers, or keep them `whole`."""
    falling = np.sort(scores[np.isfinite(scores)])[::-1]
    largest = falling if whole else falling[_ranks(len(falling)) - 1]
    return {"count": len(falling), "largest": largest.tolist()}


def records_needed(rate: float) -> int:
    """Return how many ordinary records it takes to fit the threshold for `rate` well."""
    return math.ceil(EXPECTED_FOR_A_GOOD_FIT / rate - 1e-9)


def _ranks(count: int) -> np.ndarray:
    """Every rank up to 100, and then ranks 2% apart. Stored models depend on these."""
    ranks, rank = [], 1
    while rank <= count:
        ranks.append(rank)
        rank += max(1, rank // 50)
    return np.array(ranks, int)


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """(2, points): the negatives and the positives that score at least each value, from (0, 0)."""
    distinct, places = np.unique(scores, return_inverse=True)
    counts = [
        np.bincount(places[side], None, len(distinct)) for side in (~is_positive, is_positive)
    ]
    return np.pad(np.array(counts)[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))


def roc_auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The share of (positive, negative) pairs that are in the right order. Ties count half."""
    return area_under(roc_curve(scores, is_positive))


def area_under(curve: np.ndarray) -> float:
    false, true = curve
    return float(np.diff(false) @ (true[1:] + true[:-1]) / (2 * false[-1] * true[-1]))
