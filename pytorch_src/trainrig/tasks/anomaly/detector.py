"""The detector: four distances from normal records, on one scale, and a threshold."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainrig.tasks.anomaly.blame import unexplained, worst_stretch
from trainrig.tasks.anomaly.conditioning import Expectation
from trainrig.tasks.anomaly.distances import MOST_REFERENCES, Fitted, Mahalanobis, Neighbours
from trainrig.tasks.anomaly.features import Features

MOST_RECORDS = 8192
"""Of more training records than this, a random sample is used."""
MOST_SCORES = 20_000
FOLDS = 10
PRIOR_RECORDS = 10
"""With this many records, a distance's scale is half measured and half assumed."""
EXPECTED_ALARMS_FOR_A_GOOD_FIT = 5
FARTHEST = 1e6
"""In spreads. The squares of more could overflow."""

Sample = tuple[Features, Tensor | None]
"""The features of some records, and their scaled settings as (records, settings) if any."""


class Verdict(NamedTuple):
    """What the detector finds for each record of a batch."""

    score: Tensor
    channel: Tensor
    first: Tensor
    """The first point of the outline's worst stretch."""
    last: Tensor
    neighbours: Tensor
    """(records, neighbours, points, channels): the nearest normal outlines, at its settings."""
    durations: Tensor
    """(records, neighbours): of each neighbour, as a multiple of the record's own."""


class Normal(Fitted):
    """What normal records look like, as four distances from them."""

    channel_spread: Tensor
    spread: Tensor
    """Of each of `Features.flat`, in units of `channel_spread`."""
    sizes: Tensor
    """(references, 2): `Features.size`, less what was expected."""

    def __init__(self) -> None:
        super().__init__("channel_spread", "spread", "sizes")
        self.expectation = Expectation()
        self.by_outline, self.by_summary = Neighbours(), Neighbours()
        self.of_outline, self.of_texture = Mahalanobis(0.5), Mahalanobis(0.3)

    def fit(self, features: Features, settings: Tensor | None) -> None:
        self.expectation.fit(settings, features.flat())
        residuals = features.like(features.flat() - self.expectation(settings))
        spread, level = _rms(residuals.outline, 0, 1), _rms(features.outline, 0, 1)
        # A channel that never varied has only rounding errors for a spread.
        constant = 0.01 * level.where(level > 0, 1)
        self.channel_spread = spread.where(spread > 3e-7 * level, constant)

        scaled, _ = self._scaled(features, settings)
        outline, roughness, summary, texture, size = (_rms(part, 0)[None] for part in scaled)
        # The floors keep a feature that hardly varied from deciding the score.
        self.spread = Features(
            outline.clamp(min=0.5),
            roughness.maximum(roughness.mean(dim=1, keepdim=True)).clamp(min=1e-3),
            summary.clamp(min=0.02),
            texture.clamp(min=1e-3),
            size.clamp(min=0.01),
        ).flat()
        standard = self._standard(scaled)
        self.by_outline.fit(scaled.outline.flatten(1))
        self.by_summary.fit(_summary_and_size(standard))
        self.of_outline.fit(standard.outline.flatten(1))
        self.of_texture.fit(standard.texture.flatten(1))
        self.sizes = scaled.size[:MOST_REFERENCES].clone()

    def forward(self, features: Features, settings: Tensor | None) -> "_Comparison":
        scaled, expected = self._scaled(features, settings)
        standard = self._standard(scaled)
        outline, nearest = self.by_outline(scaled.outline.flatten(1))
        distances = [
            outline,
            self.by_summary(_summary_and_size(standard))[0],
            self.of_outline(standard.outline.flatten(1)),
            self.of_texture(standard.texture.flatten(1)),
        ]
        others = self.by_outline.references[nearest].unflatten(2, scaled.outline.shape[1:])
        level = (expected.outline / self.channel_spread)[:, None]
        return _Comparison(
            torch.stack(distances, dim=1),
            standard,
            scaled.outline + level[:, 0],
            others + level,
            (self.sizes[nearest][..., 1] - scaled.size[:, 1:]).exp(),
        )

    def from_mean(self, features: Features, settings: Tensor | None) -> Tensor:
        """The plain distance of each outline from the expected one, as a baseline."""
        return _rms(self._standard(self._scaled(features, settings)[0]).outline, 1, 2)

    def _scaled(self, features: Features, settings: Tensor | None) -> tuple[Features, Features]:
        """What departs from the expectation, in units of `channel_spread`; and the expectation."""
        flat = features.flat()
        expected = self.expectation(settings).expand_as(flat)
        *by_channel, size = features.like(flat - expected)
        scaled = ((part / self.channel_spread).clamp(-FARTHEST, FARTHEST) for part in by_channel)
        return Features._make([*scaled, size]), features.like(expected)

    def _standard(self, scaled: Features) -> Features:
        return scaled.like(scaled.flat() / self.spread)


class _Comparison(NamedTuple):
    distances: Tensor
    standard: Features
    outline: Tensor
    neighbours: Tensor
    """(records, neighbours, points, channels). Like `outline`, in units of `channel_spread`."""
    durations: Tensor


class Detector(Fitted):
    """Scores records by their distance from normal ones. Its size has a bound.

    Each distance is put on a scale where the median normal record has 0 and the ninth of ten has
    about 1, and the score is their mean. Those scales come from ten refits, each of which scores
    the training records that it left out.
    """

    centre: Tensor
    scale: Tensor
    residual_spread: Tensor
    """(points, channels): of a normal outline about the mean of its neighbours."""
    training_scores: Tensor
    """Sorted, and each from a refit without that record."""
    validation_scores: Tensor

    def __init__(self) -> None:
        super().__init__(
            "centre", "scale", "residual_spread", "training_scores", "validation_scores"
        )
        self.normal = Normal()

    @property
    def is_fitted(self) -> bool:
        return self.training_scores.shape[0] > 0

    def reset(self) -> None:
        self.training_scores = self.training_scores[:0]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *more: Any) -> None:
        # A run may start from the weights of one that had no detector.
        if not any(name.startswith(prefix) for name in state):
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *more)

    @torch.no_grad()
    def fit(self, samples: Iterable[Sample]) -> None:
        device = self.centre.device
        features, settings = _random_sample(samples)
        self.cpu()

        def part(records: Tensor) -> Sample:
            return features.take(records), None if settings is None else settings[records]

        fold = torch.arange(len(features.size)) % FOLDS
        distances, residuals = [], []
        for number in fold.unique():
            self.normal.fit(*part(fold != number if len(fold) > 1 else fold == number))
            compared = self.normal(*part(fold == number))
            distances.append(compared.distances)
            residuals.append(compared.outline - compared.neighbours.mean(dim=1))
        self.normal.fit(features, settings)

        held_out = torch.cat(distances)
        self.centre, ninth = held_out.quantile(torch.tensor([0.5, 0.9]), dim=0)
        measured = len(fold) / (len(fold) + PRIOR_RECORDS)
        self.scale = (self.centre / 2).lerp(ninth - self.centre, measured).clamp(min=0.01)
        spread = _rms(torch.cat(residuals), 0)
        self.residual_spread = spread.maximum(0.5 * _rms(spread, 0)).clamp(min=0.01)
        self.training_scores = self._score(held_out).sort().values
        self.validation_scores = torch.zeros(0)
        self.to(device)

    def calibrate(self, batches: Iterable[np.ndarray]) -> None:
        """Keep the scores of the validation records: at most `MOST_SCORES`, evenly by rank."""
        scores = torch.from_numpy(np.concatenate(list(batches)))
        ranks = torch.linspace(0, len(scores) - 1, min(len(scores), MOST_SCORES)).round().long()
        self.validation_scores = scores.sort().values[ranks].to(self.centre)

    def forward(
        self, features: Features, settings: Tensor | None = None, resampled: bool = True
    ) -> Verdict:
        """`resampled` curves fill all rows whatever their duration, which padded ones do not."""
        distances, standard, outline, neighbours, durations = self.normal(features, settings)
        durations = durations if resampled else torch.ones_like(durations)
        residual = unexplained(outline, neighbours, durations) / self.residual_spread
        stretch = worst_stretch(residual, standard.roughness, standard.size)
        neighbours = neighbours * self.normal.channel_spread
        return Verdict(self._score(distances), *stretch, neighbours, durations)

    def calibration(self, rate: float) -> tuple[Tensor, list[str]]:
        """The normal scores that the threshold rests on, and their splits.

        Validation records may be of other groups or a later time, so they alone count if enough.
        """
        count = self.validation_scores.shape[0]
        if count >= records_needed(rate):
            return self.validation_scores, ["val"]
        scores = torch.cat([self.training_scores, self.validation_scores])
        return scores, ["train", "val"] if count else ["train"]

    def threshold(self, rate: float) -> Tensor:
        """The score that a new normal record exceeds with a chance of at most `rate`."""
        scores, _ = self.calibration(rate)
        above = max(1, math.floor((scores.shape[0] + 1) * rate + 1e-9))
        return scores.topk(min(above, scores.shape[0])).values[-1]

    def _score(self, distances: Tensor) -> Tensor:
        return ((distances - self.centre) / self.scale).mean(dim=1)


def records_needed(rate: float) -> int:
    """How many normal records fit the threshold for a false-alarm rate well."""
    return math.ceil(EXPECTED_ALARMS_FOR_A_GOOD_FIT / rate)


def _random_sample(samples: Iterable[Sample]) -> Sample:
    """At most `MOST_RECORDS` records in random order, with no more than twice that in memory."""
    random = torch.Generator().manual_seed(0)
    held: list[list[Tensor]] = []

    def best() -> list[Tensor]:
        lots, *parts = (torch.cat(column) for column in zip(*held, strict=True))
        kept = lots.argsort()[:MOST_RECORDS]
        return [part[kept] for part in (lots, *parts)]

    count = 0
    for features, settings in samples:
        lots = torch.rand(len(features.size), generator=random, dtype=torch.float64)
        held.append([part.cpu() for part in (lots, *features, settings) if part is not None])
        if (count := count + len(lots)) > 2 * MOST_RECORDS:
            held, count = [best()], MOST_RECORDS
    _, *parts = best()
    settings = parts.pop() if len(parts) > len(Features._fields) else None
    return Features._make(parts), settings


def _summary_and_size(features: Features) -> Tensor:
    return torch.cat([features.summary.flatten(1), features.size], dim=1)


def _rms(values: Tensor, *dims: int) -> Tensor:
    return values.double().square().mean(dim=dims).sqrt().float()
