"""A detector that puts four distances from normal records on one scale."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainrig.models.base import Examples, Model
from trainrig.models.detector.blame import unexplained, worst_stretch
from trainrig.models.detector.distances import (
    MOST_REFERENCES,
    Expectation,
    Fitted,
    Mahalanobis,
    Neighbours,
)
from trainrig.models.detector.features import Features, Measured

MOST_RECORDS = 8192
"""Of more training records than this, a random sample is used."""
FOLDS = 10
PRIOR_RECORDS = 10
"""With this many records, a distance's scale is half measured and half assumed."""
FARTHEST = 1e6
"""In spreads. The squares of more could overflow."""

Sample = tuple[Features, Tensor | None]
"""The features of some records, and their scaled parameters as (records, parameters) if any."""


class Verdict(NamedTuple):
    """What the detector finds for each record of a batch."""

    score: Tensor
    channel: Tensor
    first: Tensor
    """The first point of the outline's worst stretch."""
    last: Tensor
    neighbours: Tensor
    """(records, neighbours, points, channels): the nearest normal outlines, at its parameters."""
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

    def fit(self, features: Features, parameters: Tensor | None) -> None:
        self.expectation.fit(parameters, features.flat())
        residuals = features.like(features.flat() - self.expectation(parameters))
        spread, level = _rms(residuals.outline, 0, 1), _rms(features.outline, 0, 1)
        # A channel that never varied has only rounding errors for a spread.
        constant = 0.01 * level.where(level > 0, 1)
        self.channel_spread = spread.where(spread > 3e-7 * level, constant)

        scaled, _ = self._scaled(features, parameters)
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

    def forward(self, features: Features, parameters: Tensor | None) -> "_Comparison":
        scaled, expected = self._scaled(features, parameters)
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

    def from_mean(self, features: Features, parameters: Tensor | None) -> Tensor:
        """The plain distance of each outline from the expected one, as a baseline."""
        return _rms(self._standard(self._scaled(features, parameters)[0]).outline, 1, 2)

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


class DistanceDetector(Fitted, Model):
    """Scores records by their distance from normal ones. Its size has a bound.

    Each distance is put on a scale where the median normal record has 0 and the ninth of ten has
    about 1, and the score is their mean. Those scales come from ten refits, each of which scores
    the training records that it left out.
    """

    holds_records = True

    centre: Tensor
    scale: Tensor
    residual_spread: Tensor
    """(points, channels): of a normal outline about the mean of its neighbours."""

    def __init__(self) -> None:
        super().__init__("centre", "scale", "residual_spread")
        self.normal = Normal()

    def fit(self, examples: Examples) -> None:
        batches = (measured for (measured,) in examples.inputs(np.arange(examples.count)))
        examples.note_left_out(*self.learn(batches))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *more: Any) -> None:
        # A run may start from the weights of one that had no detector.
        if not any(name.startswith(prefix) for name in state):
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *more)

    @torch.no_grad()
    def learn(self, batches: Iterable[Measured]) -> tuple[np.ndarray, Tensor]:
        """Fit to normal records. Return the positions of those used, and their left-out scores."""
        device = self.centre.device
        positions, features, parameters = _random_sample(batches)
        self.cpu()

        def part(records: Tensor) -> Sample:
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
        spread = _rms(torch.cat(residuals), 0)
        self.residual_spread = spread.maximum(0.5 * _rms(spread, 0)).clamp(min=0.01)
        scores = self._score(held_out)
        self.to(device)
        return positions[fold.argsort(stable=True)].numpy(), scores

    def forward(self, measured: Measured) -> Verdict:
        features = measured.features()
        distances, standard, outline, neighbours, durations = self.normal(
            features, measured.parameters
        )
        durations = torch.ones_like(durations) if measured.is_padded else durations
        residual = unexplained(outline, neighbours, durations) / self.residual_spread
        stretch = worst_stretch(residual, standard.roughness, standard.size)
        neighbours = neighbours * self.normal.channel_spread
        return Verdict(self._score(distances), *stretch, neighbours, durations)

    def _score(self, distances: Tensor) -> Tensor:
        return ((distances - self.centre) / self.scale).mean(dim=1)


def _random_sample(batches: Iterable[Measured]) -> tuple[Tensor, Features, Tensor | None]:
    """Draw at most `MOST_RECORDS` in random order: their positions, features and parameters.

    No more than twice as many are in memory.
    """
    random = torch.Generator().manual_seed(0)
    held: list[list[Tensor]] = []

    def best() -> list[Tensor]:
        lots, *parts = (torch.cat(column) for column in zip(*held, strict=True))
        kept = lots.argsort()[:MOST_RECORDS]
        return [part[kept] for part in (lots, *parts)]

    count = seen = 0
    for batch in batches:
        lots = torch.rand(len(batch.curves), generator=random, dtype=torch.float64)
        positions = torch.arange(seen, seen := seen + len(lots))
        own = (lots, positions, *batch.features(), batch.parameters)
        held.append([part.cpu() for part in own if part is not None])
        if (count := count + len(lots)) > 2 * MOST_RECORDS:
            held, count = [best()], MOST_RECORDS
    _, positions, *parts = best()
    parameters = parts.pop() if len(parts) > len(Features._fields) else None
    return positions, Features._make(parts), parameters


def _summary_and_size(features: Features) -> Tensor:
    return torch.cat([features.summary.flatten(1), features.size], dim=1)


def _rms(values: Tensor, *dims: int) -> Tensor:
    return values.double().square().mean(dim=dims).sqrt().float()
