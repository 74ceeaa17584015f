"""What held-out records tell of a trained model: conformal bounds, and a temperature."""

import math
from typing import Annotated, Any

import numpy as np
import pydantic

from trainrig.formatting import counted

Share = Annotated[float, pydantic.Field(gt=0, lt=1)]
Tail = dict[str, Any]
"""The `count` of some scores, and the `largest` of them at the ranks that `_ranks` gives."""

EXPECTED_FOR_A_GOOD_FIT = 5
LOG_TEMPERATURE_SPREAD = 1.5
MOST_LOGITS = 200_000
NOT_CALIBRATED = (
    "this model holds no errors on validation records to set that by. Train it with this key; for "
    "a run of an earlier release, resume=RUN adds them without training."
)


def tail_of(scores: np.ndarray) -> Tail:
    """Summarise `scores` in a few hundred JSON numbers, however many there are."""
    falling = np.sort(scores[np.isfinite(scores)])[::-1]
    return {"count": len(falling), "largest": falling[_ranks(len(falling)) - 1].tolist()}


def bound(tail: Tail, share: float) -> float:
    """Return the value that at most `share` of further scores exceed, as in split conformal.

    With too few scores to tell, it is the largest of them.
    """
    rank = max(1, math.floor((tail["count"] + 1) * share + 1e-9))
    return tail["largest"][_ranks(tail["count"]).searchsorted(rank, "right") - 1]


def doubts(what: str, tail: Tail, share: float, split: str) -> list[str]:
    """Return a caution if `what`, a `bound` found on the records of `split`, is unreliable."""
    if split != "val":
        return [f"{what} rests on training records, which flatter it. Set a validation_split."]
    wanted = math.ceil(EXPECTED_FOR_A_GOOD_FIT / share - 1e-9)
    if tail["count"] < wanted:
        records = counted(tail["count"], "validation record")
        return [f"{what} rests on {records}, too few to fit it well: it needs about {wanted:,}."]
    return []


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


def _ranks(count: int) -> np.ndarray:
    """Every rank up to 100, and then ranks 2% apart. Stored models depend on these."""
    ranks, rank = [], 1
    while rank <= count:
        ranks.append(rank)
        rank += max(1, rank // 50)
    return np.array(ranks, int)
