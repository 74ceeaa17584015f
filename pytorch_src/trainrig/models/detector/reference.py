"""`Reference`: what normal windows look like, and how far a new one may depart from them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from trainrig.data.dependence import effective_count, folds_in_time
from trainrig.models.detector.distances import Fitted, rms
from trainrig.models.window_features import STEPS_PER_BAND, spectrum, trend

VIEWS = ("level", "relation", "trend", "noise", "spike", "spectrum")
"""What each feature of a channel measures. The spectrum has a feature for each of its bands."""
LEVEL, RELATION, TREND, NOISE, SPIKE, BANDS = range(6)

FAR = 6
"""A feature that lies this many robust spreads from its median is not learned from."""
DRIFT, FEW_SWINGS = 40, 11
"""A slow feature that has swung back fewer times than this may leave its range, see `drift`."""
PENALTIES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
LOOSEST_RELATION = 0.35
"""The most of a channel's variance that the others may leave unexplained, for a relation."""


class Summary(NamedTuple):
    """Windows, each reduced to a few numbers for each channel."""

    features: Tensor
    """(windows, channels, features), as `VIEWS` names them. The relation is still 0."""
    last: Tensor
    """(windows, channels): the last sample, less the level."""
    stillness: Tensor
    """(windows, channels): the share of steps in which the value stands still."""

    @classmethod
    def of(cls, windows: Tensor) -> Self:
        """Summarise (windows, channels, steps)."""
        windows = windows.double()
        # Measured from its first sample, a constant window is exactly zero.
        moved = windows - windows[..., :1]
        steps = (moved[..., 1:] - moved[..., :-1]).abs()
        middle, largest = moved.mean(dim=2), steps.amax(dim=2)
        # The cube root of a power is nearly normal, where its logarithm has a long lower tail.
        parts = [
            windows[..., 0] + middle,
            torch.zeros_like(middle),
            trend(moved)[..., 0],
            steps.square().mean(dim=2) ** (1 / 3),
            largest ** (1 / 3),
        ]
        features = torch.stack(parts, dim=2)
        if windows.shape[2] >= 2 * STEPS_PER_BAND:
            features = torch.cat([features, spectrum(moved) ** (2 / 3)], dim=2)
        stillness = (steps <= 0.03 * largest[..., None]).double().mean(dim=2)
        return cls(features, moved[..., -1] - middle, stillness)

    @classmethod
    def joined(cls, parts: "list[Summary]") -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def take(self, windows: Tensor) -> Self:
        return type(self)(*(part[windows] for part in self))


class Reference(Fitted):
    """The centre and the spread of each feature in normal windows, each as (channels, features)."""

    centre: Tensor
    spread: Tensor
    count: Tensor
    """How many independent values of each feature it has seen."""
    drift: Tensor
    """By how many variances a feature may yet wander. It is about 0 for most features.

    It is large if the feature is slow, and has not been seen to return often. The range of a
    random walk or of a warming sensor says little about where it will be later.
    """
    weights: Tensor
    """(channels, channels): column n turns levels into what the others leave unexplained of n."""
    freedom: Tensor
    """The degrees of freedom of a spread."""

    def __init__(self) -> None:
        super().__init__("centre", "spread", "count", "drift", "weights", "freedom")

    def fit(self, summary: Summary, size: int, overlap: float) -> Self:
        """Fit to windows of `size` in time order, of which `overlap` hold each sample."""
        floor = _least_spread(summary, size, overlap)
        features, is_far = _tamed(summary.features, floor)
        last = summary.last.masked_fill(is_far[..., [LEVEL, NOISE, SPIKE]].any(dim=2), 0)
        levels = features[..., LEVEL] - features[..., LEVEL].mean(dim=0)
        unit = rms(levels + last, 0).maximum(floor[:, LEVEL])
        is_plain = ~is_far[..., LEVEL].any(dim=1)
        weights, residuals = _relations(levels / unit, last / unit, is_plain, overlap)
        self.weights = weights / unit[:, None]
        floor[:, RELATION] += (floor[:, LEVEL].square() @ self.weights.square()).sqrt()
        features[..., RELATION] = _tamed(residuals[..., None], floor[:, RELATION, None])[0][..., 0]

        self.centre = features.mean(dim=0)
        self.centre[:, RELATION] = 0
        side_by_side = len(features) / overlap
        self.spread = (rms(features - self.centre, 0) * (1 + 1 / side_by_side) ** 0.5).maximum(
            floor
        )
        self.freedom = self.spread.new_tensor(min(max(1.5 * side_by_side, 3), 200))
        standard = (features - self.centre) / self.spread
        self.count = effective_count(standard, overlap)

        # How slow a level is shows within a window, and how slow the others are between two.
        lag, variance = min(round(overlap), len(features) // 2), standard.var(dim=0, correction=0)
        fast = rms(standard[lag:] - standard[: len(features) - lag], 0).square() / 2
        slowness = (variance - fast).clamp(min=0)
        for feature, within in (LEVEL, last), (RELATION, last @ self.weights):
            fast = (rms(within, 0) / self.spread[:, feature]).square()
            slowness[:, feature] = variance[:, feature] / (1 + fast)
        self.drift = DRIFT * slowness**4 / (1 + (self.count / FEW_SWINGS) ** 6)
        return self

    def forward(self, summary: Summary, allowance: Tensor) -> Tensor:
        """Return each feature's signed departure, as (windows, channels, features).

        Its unit is the standard deviation of a normal distribution, which it about follows in
        normal windows. `allowance` is a factor on the variances, and broadcasts to the result.
        """
        departure = summary.features - self.centre
        levels = departure[..., LEVEL]
        # A relation is less certain where the channels that it rests on are beyond their range.
        others = (self.weights * self.spread[:, LEVEL, None]).square()
        others = others * (1 - torch.eye(others.shape[0], device=others.device))
        others = others / others.sum(dim=0).clamp(min=1e-30)
        beyond = ((levels / self.spread[:, LEVEL]).square() - 1).clamp(min=0)
        relation = levels @ self.weights / (1 + beyond / self.count[:, LEVEL] @ others).sqrt()

        feature = torch.arange(departure.shape[2], device=departure.device)
        departure = torch.where(feature == RELATION, relation[..., None], departure)
        departure = torch.where(feature == SPIKE, departure.clamp(min=0), departure)
        t = departure / (self.spread * allowance.sqrt())
        # From Student's t to the normal value of the same tail, by Wallace's approximation.
        return t.sign() * (self.freedom * (t.square() / self.freedom).log1p()).sqrt()


def _least_spread(summary: Summary, size: int, overlap: float) -> Tensor:
    """Return (channels, features): the spread that each feature has at least.

    A coarse sensor may stand still for long, and then flicker by one step of its resolution. One
    that changes only once has no known resolution, so any change in it stands out.
    """
    features = summary.features
    moves = features[..., SPIKE] > 0
    step = features[..., SPIKE].where(moves, torch.nan).nanmedian(dim=0).values ** 3
    step = step.where(moves.sum(dim=0) > 1.5 * overlap, 0)
    coarseness = 0.35 * (4 * summary.stillness.mean(dim=0) - 0.4).clamp(0, 1)
    usual = features.median(dim=0).values

    floor = (coarseness * step ** (2 / 3))[:, None].repeat(1, features.shape[2])
    floor[:, LEVEL] = 0.3 * step * (1 - moves.double().mean(dim=0))
    floor[:, RELATION] = 0
    # Normal noise scatters by at least this much from one window to the next.
    floor[:, TREND] = (2 * coarseness * step).maximum(usual[:, NOISE] ** 1.5 / size**0.5)
    floor[:, NOISE] = (0.7 * floor[:, NOISE]).maximum(0.55 * usual[:, NOISE] / size**0.5)
    floor[:, SPIKE] = (coarseness * step ** (1 / 3)).maximum(0.1 * usual[:, SPIKE])
    # A constant must stay the same constant when it has passed through 32 bits.
    is_constant = features[..., LEVEL].sub(usual[:, LEVEL]).abs().median(dim=0).values == 0
    floor[:, LEVEL] += 1e-7 * usual[:, LEVEL].abs() * (is_constant & (step == 0))
    return floor + 1e-30


def _tamed(features: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Put the median in place of the wild values of (windows, channels, features), and say where.

    An amount of noise is wild only if it is too large.
    """
    ranks = [round(share * (len(features) - 1)) for share in (0.1, 0.5, 0.9)]
    low, median, high = features.sort(dim=0).values[ranks]
    departure = features - median
    departure[..., NOISE:].clamp_(min=0)
    is_far = departure.abs() > FAR * ((high - low) / 2.56).maximum(floor)
    return features.where(~is_far, median), is_far


def _relations(
    levels: Tensor, last: Tensor, is_plain: Tensor, overlap: float
) -> tuple[Tensor, Tensor]:
    """Predict each channel's level from those of the others, by ridge regression.

    Return `Reference.weights`, and each window's residuals by a fit that left its block of time
    out. Those choose the penalty, since drifting channels seem related by chance. A channel with
    no relation gets zeros. Only windows that are `is_plain` are learned from, if most are.
    """
    count, channels = levels.shape
    is_plain = is_plain | (is_plain.double().mean() < 0.5)

    def fitted(windows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean, and the weights for each penalty, which a precision matrix holds."""
        windows = windows[is_plain[windows]] if is_plain[windows].any() else windows
        mean = levels[windows].mean(dim=0)
        # What moves within windows steadies the fit where the channels outnumber the windows.
        rows = torch.cat([levels[windows] - mean, last[windows] / 2])
        variances, directions = torch.linalg.eigh(rows.T @ rows / len(windows))
        precision = directions / (variances + levels.new_tensor(PENALTIES)[:, None, None])
        precision = precision @ directions.T
        return mean, precision / precision.diagonal(dim1=1, dim2=2)[:, None]

    residuals = levels.new_zeros(len(PENALTIES), count, channels)
    for block, others in folds_in_time(count, 4, overlap):
        mean, weights = fitted(others)
        residuals[:, block] = (levels[block] - mean) @ weights
    errors, best = residuals[:, is_plain].square().mean(dim=1).min(dim=0)
    is_related = errors < LOOSEST_RELATION * levels[is_plain].square().mean(dim=0)
    each = torch.arange(channels)
    weights = fitted(torch.arange(count))[1][best, :, each].T
    return weights * is_related, residuals[best, :, each].T * is_related
