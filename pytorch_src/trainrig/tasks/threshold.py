"""`Threshold`, where the line is drawn on a score, and the ROC curve of all such lines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from trainrig.formatting import counted, measured, percent
from trainrig.models.detector.suspects import MOST_FAULTS

Share = Annotated[float, pydantic.Field(gt=0, lt=1)]
Tail = dict[str, Any]
"""Scores as a model stores them: their `count`, and the `largest` in falling order.

Those are either all of the scores, or the ones at the ranks that `_ranks` gives.
"""

EXPECTED_FOR_A_GOOD_FIT = 5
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
