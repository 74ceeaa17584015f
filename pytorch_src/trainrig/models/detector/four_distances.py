"""The simpler detector, which takes the mean of four distances from normal records."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from trainrig.models.detector.base import PRIOR_RECORDS, Detector, Screening, Verdict, random_sample
from trainrig.models.detector.blame import in_channel, residual_spread, unexplained, worst_stretch
from trainrig.models.detector.distances import (
    Expectation,
    Fitted,
    Mahalanobis,
    Neighbours,
    rms,
)
from trainrig.models.detector.features import FARTHEST, MOST_POINTS, Features, Measured

FOLDS = 10
MOST_REFERENCES = 2048
FEWEST_POINTS, MOST_VALUES = 16, 1024
"""An outline has as many points as keep it within `MOST_VALUES`, but not fewer than 16."""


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

    def fit(self, features: Features, parameters: Tensor | None) -> None:
        self.expectation.fit(parameters, features.flat())
        residuals = features.like(features.flat() - self.expectation(parameters))
        spread, level = rms(residuals.outline, 0, 1), rms(features.outline, 0, 1)
        # A channel that never varied has only rounding errors for a spread.
        constant = 0.01 * level.where(level > 0, 1)
        self.channel_spread = spread.where(spread > 3e-7 * level, constant)

        scaled, _ = self._scaled(features, parameters)
        outline, roughness, summary, texture, size = (rms(part, 0)[None] for part in scaled)
        # The floors keep a feature that hardly varied from deciding the score.
        self.spread = Features(
            outline.clamp(min=0.5),
            roughness.maximum(roughness.mean(dim=1, keepdim=True)).clamp(min=1e-3),
            summary.clamp(min=0.02),
            texture.clamp(min=1e-3),
            size.clamp(min=0.01),
        ).flat()
        standard = self._standard(scaled)
        self.by_outline.fit(scaled.outline.flatten(1), MOST_REFERENCES)
        self.by_summary.fit(_summary_and_size(standard), MOST_REFERENCES)
        self.of_outline.fit(standard.outline.flatten(1))
        self.of_texture.fit(standard.texture.flatten(1))
        self.sizes = scaled.size[:MOST_REFERENCES].clone()

    def forward(self, features: Features, parameters: Tensor | None) -> "_Comparison":
        scaled, expected = self._scaled(features, parameters)
        standard = self._standard(scaled)
        outline, nearest, others = self.by_outline(scaled.outline.flatten(1))
        distances = [
            outline,
            self.by_summary(_summary_and_size(standard))[0],
            self.of_outline(standard.outline.flatten(1)),
            self.of_texture(standard.texture.flatten(1)),
        ]
        others = others.unflatten(2, scaled.outline.shape[1:])
        level = (expected.outline / self.channel_spread)[:, None]
        return _Comparison(
            torch.stack(distances, dim=1),
            standard,
            scaled.outline + level[:, 0],
            others + level,
            (self.sizes[nearest][..., 1] - scaled.size[:, 1:]).exp(),
        )

    def from_mean(self, features: Features, parameters: Tensor | None) -> Tensor:
        """The plain distance of each outline from the expected one, as a baseline."""
        return rms(self._standard(self._scaled(features, parameters)[0]).outline, 1, 2)

    def _scaled(self, features: Features, parameters: Tensor | None) -> tuple[Features, Features]:
        """What departs from the expectation, in units of `channel_spread`; and the expectation."""
        flat = features.flat()
        expected = self.expectation(parameters).expand_as(flat)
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


class DistanceDetector(Detector):
    """Scores records by their distance from normal ones. Its size has a bound.

    Each distance is put on a scale where the median normal record has 0 and the ninth of ten has
    about 1, and the score is their mean. Those scales come from ten refits, each of which scores
    the training records that it left out.
    """

    centre: Tensor
    scale: Tensor
    residual_spread: Tensor
    """(points, channels): of a normal outline about the mean of its neighbours."""

    def __init__(self) -> None:
        super().__init__("centre", "scale", "residual_spread")
        self.normal = Normal()

    def _learn(self, batches: Iterable[Measured]) -> Screening:
        positions, (*parts, parameters) = random_sample(
            (*_features(batch), batch.parameters) for batch in batches
        )
        features = Features(*parts)

        def part(records: Tensor) -> tuple[Features, Tensor | None]:
            return features.take(records), None if parameters is None else parameters[records]

        fold = torch.arange(len(features.size)) % FOLDS
        distances, residuals = [], []
        for number in fold.unique():
            self.normal.fit(*part(fold != number if len(fold) > 1 else fold == number))
            compared = self.normal(*part(fold == number))
            distances.append(compared.distances)
            residuals.append(compared.outline - compared.neighbours.mean(dim=1))
        self.normal.fit(features, parameters)

        held_out = torch.cat(distances)
        self.centre, ninth = held_out.quantile(torch.tensor([0.5, 0.9]), dim=0)
        measured = len(fold) / (len(fold) + PRIOR_RECORDS)
        self.scale = (self.centre / 2).lerp(ninth - self.centre, measured).clamp(min=0.01)
        self.residual_spread = residual_spread(torch.cat(residuals))
        return Screening(positions[fold.argsort(stable=True)], self._score(held_out))

    def from_mean(self, measured: Measured) -> Tensor:
        return self.normal.from_mean(_features(measured), measured.parameters)

    def forward(self, measured: Measured) -> Verdict:
        features = _features(measured)
        distances, standard, outline, neighbours, durations = self.normal(
            features, measured.parameters
        )
        durations = torch.ones_like(durations) if measured.is_padded else durations
        residual = unexplained(outline, neighbours, durations) / self.residual_spread
        channel, first, last = worst_stretch(residual, standard.roughness, standard.size)
        curves = in_channel((neighbours * self.normal.channel_spread).flatten(1, 2), channel)
        curves = curves.unflatten(1, neighbours.shape[1:3])
        symptoms = [outline - neighbours.mean(dim=1), standard.texture, standard.size]
        score = self._score(distances)
        return Verdict(score, channel, first, last, curves, durations, symptoms=symptoms)

    def _score(self, distances: Tensor) -> Tensor:
        return ((distances - self.centre) / self.scale).mean(dim=1)


def _features(measured: Measured) -> Features:
    points = min(MOST_POINTS, max(FEWEST_POINTS, MOST_VALUES // measured.curves.shape[2]))
    return Features.of(measured.judged.float(), measured.extent, points)


def _summary_and_size(features: Features) -> Tensor:
    return torch.cat([features.summary.flatten(1), features.size], dim=1)
