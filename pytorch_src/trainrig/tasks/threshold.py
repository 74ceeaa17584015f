"""Where the line is drawn on a score or a probability, and the ROC curve of all such lines."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import torch

from trainrig.data.dependence import effective_count, overlap_of
from trainrig.data.windows import END, RECORDING, START
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, measured, percent, suggestion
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


RATE_KEY = "task.args.false_alarm_rate"
LOG_TEMPERATURE_SPREAD = 1.5
MOST_LOGITS = 200_000
ROUNDING = 1e-6
"""A probability that ties with the bound must stay below the threshold, despite rounding."""


class OperatingPoint:
    """The positive class, and the probability from which it is predicted.

    It keeps the tail of each class's probability among the other's validation records in the
    task's `fitted`, so that inference can choose any false-alarm rate and either class.
    """

    def __init__(self, positive: Any, threshold: float | None, rate: float | None) -> None:
        self._named, self._given, self.rate = positive, threshold, rate
        arguments = {"positive": positive, "threshold": threshold, "false_alarm_rate": rate}
        self._chosen = [name for name, value in arguments.items() if value is not None]
        self.is_chosen = bool(self._chosen)

    def setup(self, classes: Sequence[Any], fitted: dict[str, Any]) -> None:
        self.classes, self.fitted = classes, fitted
        if self._chosen and len(classes) != 2:
            raise ConfigError(
                f"this is for two classes, and the target has {len(classes)}: {listed(classes)}.",
                f"task.args.{self._chosen[0]}",
            )
        if self._given is not None and self.rate:
            # The one that an inference adds takes over from the one that training had.
            if not (trained := fitted.get("decided_by")):
                raise ConfigError("set this or task.args.threshold, but not both.", RATE_KEY)
            self._given, self.rate = (
                (None, self.rate) if trained == "threshold" else (self._given, None)
            )
        self._code = None
        if self._named is not None:
            self._code = find_class(self._named, classes, "task.args.positive")

    def reset(self) -> None:
        """Forget what was found for other weights."""
        decided_by = "rate" if self.rate else None if self._given is None else "threshold"
        self.fitted |= {"decided_by": decided_by, "alarm_tails": []}

    def calibrate(
        self,
        probabilities: np.ndarray,
        codes: np.ndarray,
        places: Mapping[str, np.ndarray],
        split: str,
    ) -> None:
        """Take in the (records, 2) probabilities of `split`, the true codes and any `places`."""
        tails = [
            independent_tail(probabilities[at, code], {name: v[at] for name, v in places.items()})
            for code, at in enumerate([codes != 0, codes != 1])
        ]
        self.fitted |= {"alarm_tails": tails, "calibrated_on": split}

    @property
    def positive(self) -> int:
        return 1 - self.fitted["most_frequent"] if self._code is None else self._code

    @property
    def threshold(self) -> float | None:
        """None where the likelier class is predicted, as it is until a rate is calibrated."""
        if for_rate := self._for_rate:
            return for_rate.value * (1 + ROUNDING) + np.finfo("f4").tiny.item()
        return self._given

    def metrics(self, right: np.ndarray, seen: np.ndarray) -> dict[str, float]:
        """Return scores of the positive class, from each class's records and hits."""
        if not self.is_chosen:
            return {}
        hits, others = right[self.positive], seen[1 - self.positive]
        false_alarms = others - right[1 - self.positive]
        metrics = {"precision": hits / max(hits + false_alarms, 1)}
        if seen[self.positive]:
            metrics["recall"] = hits / seen[self.positive]
        return metrics | ({"false_alarms": false_alarms / others} if others else {})

    def cautions(self) -> list[str]:
        if not self.rate:
            return []
        if not self.fitted.get("alarm_tails"):
            raise ConfigError(NOT_CALIBRATED, RATE_KEY)
        what = f"The threshold for a false-alarm rate of {percent(self.rate, 4)}"
        if not (for_rate := self._for_rate):
            other = self.classes[1 - self.positive]
            return [f"{what} needs validation records of '{other}'. The likelier class is given."]
        return for_rate.cautions(what, is_flattered="train" in for_rate.splits)

    def finding(self, target: str, predicted: np.ndarray, true: np.ndarray | None) -> str:
        """Return a sentence on the alarms, from the codes of the predicted and the true classes."""
        alarms = predicted == self.positive
        reason = f" (for a false-alarm rate of {percent(self.rate, 4)})" if self.rate else ""
        sentence = (
            f"{target} is called {self.classes[self.positive]} from a probability of "
            f"{percent(0.5 if self.threshold is None else self.threshold)}{reason}: in "
            f"{alarms.sum():,} of {counted(len(alarms), 'record')}."
        )
        if true is None:
            return sentence
        positives, negatives = alarms[true == self.positive], alarms[true == 1 - self.positive]
        return (
            f"{sentence} That finds {positives.sum():,} of {len(positives):,}, with "
            f"{counted(int(negatives.sum()), 'false alarm')} among {len(negatives):,} others."
        )

    @property
    def _for_rate(self) -> Threshold | None:
        tails = self.fitted.get("alarm_tails")
        if not (self.rate and tails and tails[self.positive]["count"]):
            return None
        return Threshold.of({self.fitted["calibrated_on"]: tails[self.positive]}, self.rate)


def find_class(written: Any, classes: Sequence[Any], key: str) -> int:
    """Return the code of a class that a config names, where `true` and `1` both name True."""
    name, spellings = str(written), [str(label) for label in classes]
    if name in spellings:
        return spellings.index(name)
    if len(alike := [n for n, s in enumerate(spellings) if s.casefold() == name.casefold()]) == 1:
        return alike[0]
    with suppress(ValueError):
        return classes.index(float({"true": "1", "false": "0"}.get(name.casefold(), name)))
    advice = suggestion(name, spellings)
    raise ConfigError(f"no training record has the class '{name}'. {advice}", key)


def fit_temperature(logits: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> float:
    """Return the divisor of (records, classes) `logits` that best explains the true `codes`.

    A few records that are all right would call for 0. So, as in Platt scaling, the labels are
    softened by one imagined error, and a weak prior draws the temperature toward 1.
    """
    taken = slice(None, None, math.ceil(logits.size / MOST_LOGITS))
    logits, codes, weights = logits[taken], codes[taken], weights[taken]
    doubt = 1 / (len(codes) + 2)
    aimed = (1 - doubt) * logits[np.arange(len(codes)), codes] + doubt * logits.mean(axis=1)
    low, high = -6.0, 6.0
    for _ in range(16):  # Bisection on the slope of the loss by the temperature's logarithm.
        middle = (low + high) / 2
        expected = (softmax(logits / math.exp(middle)) * logits).sum(axis=1)
        slope = (weights * (aimed - expected)).sum() / math.exp(middle)
        is_rising = slope + middle / LOG_TEMPERATURE_SPREAD**2 > 0
        low, high = (low, middle) if is_rising else (middle, high)
    return math.exp((low + high) / 2)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
