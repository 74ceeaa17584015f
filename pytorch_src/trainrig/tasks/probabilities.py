"""From probabilities to a decision: their temperature, and the line between two classes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, percent, suggestion
from trainrig.tasks.threshold import NOT_CALIBRATED, Threshold, independent_tail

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
