"""The ways in which the default detector looks at a record, and what is normal in each."""

from functools import cache
from typing import Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.data.threads import side_by_side
from trainrig.models.detector.distances import (
    ROWS_AT_ONCE,
    Expectation,
    Fitted,
    Mahalanobis,
    Neighbours,
    by_columns,
    in_order,
    rms,
)
from trainrig.models.detector.features import FARTHEST
from trainrig.models.detector.profile import Profile

MOST_REFERENCES, FEWEST_REFERENCES = 2048, 256
"""The normal records that are kept for each channel. With many channels they are fewer."""
QUANTILE_RECORDS = 256
"""So many records are enough for a rough quantile. The last ones come in random order."""
Aspects = dict[str, Tensor]
"""What `Profile.aspects` returns, or the departure of that from what is expected."""


class Distance(NamedTuple):
    """One number that says how far a channel of a record is from normal, in one `view`."""

    view: str
    aspect: str
    method: Literal["neighbours", "whitened neighbours", "centre", "peak"]
    """`centre` is the Mahalanobis distance, and `peak` the most unusual stretch once whitened."""
    least_width: float = 0.02
    """The least change of its logarithm that may count as one step of the score."""


DISTANCES = (
    Distance("level", "values", "centre"),
    Distance("level", "values", "neighbours"),
    # A good curve that is shifted a little more than any before is far from all, point by point.
    Distance("level", "outline", "neighbours", least_width=0.5),
    Distance("level", "outline", "centre"),
    Distance("level", "outline", "peak"),
    Distance("level", "summary", "whitened neighbours"),
    Distance("shape", "shape", "whitened neighbours", least_width=0.5),
    Distance("shape", "grain", "whitened neighbours"),
    Distance("texture", "texture", "neighbours"),
    Distance("texture", "texture", "centre"),
    Distance("timing", "timing", "whitened neighbours"),
    Distance("spectrum", "spectrum", "neighbours"),
    Distance("spectrum", "spectrum", "peak"),
    Distance("relation", "correlation", "whitened neighbours"),
    Distance("relation", "joint", "whitened neighbours"),
    Distance("relation", "joint", "centre"),
    Distance("parameters", "changed", "centre"),
)
VIEWS = tuple(dict.fromkeys(distance.view for distance in DISTANCES))
ASPECTS = tuple(dict.fromkeys(distance.aspect for distance in DISTANCES))
LEAST_SPREAD = dict.fromkeys(["values", "summary", "joint", "texture", "grain", "changed"], 0.02)
LEAST_SPREAD |= {"size": 0.01, "timing": 0.005, "correlation": 0.005, "spectrum": 1e-3}
"""These floors keep a feature that hardly varied from deciding the score.

The other aspects run along the curve, and all their points share one spread.
"""
SHRINKAGE = {"outline": 0.5, "spectrum": 0.5, "joint": 0.03}


class Units(Fitted):
    """The usual value and the spread of each channel or column, in 64 bits."""

    origin: Tensor
    unit: Tensor

    def __init__(self) -> None:
        super().__init__("origin", "unit")
        self.double()

    def fit(self, values: Tensor, spreads: Tensor) -> None:
        """Both have a row for each record. `spreads` are those within the records."""
        self.origin = values.median(dim=0).values
        unit = robust_spread(values - self.origin).hypot(robust_spread(spreads))
        # Any change of what never varied is a large one, unless it is only a rounding to 32 bits.
        self.unit = unit.where(unit > 1e-12 * self.origin.abs(), 1e-5 * self.origin.abs() + 1e-30)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.origin) / self.unit).clamp(-FARTHEST, FARTHEST).float()


class Departure(Fitted):
    """Turns a profile into its departure from the expected one, in spreads of normal records."""

    spread: Tensor
    never_varied: Tensor
    """1 for each process parameter that did not vary in training, and else 0."""

    def __init__(self) -> None:
        super().__init__("spread", "never_varied")
        self.channels, self.columns, self.expectation = Units(), Units(), Expectation()

    def fit(self, profile: Profile, parameters: Tensor | None) -> Aspects:
        """Fit to these records, and return their departure."""
        self.channels.fit(profile.mean, profile.spread)
        if parameters is not None:
            self.columns.fit(parameters.double(), torch.zeros_like(parameters).double())
            self.never_varied = (self.columns(parameters).abs() < 0.01).all(dim=0).float()
        aspects = self._aspects(profile, parameters)
        flat = _flat(aspects)
        if parameters is None:  # Only the mean is wanted, which needs no copy of all the records.
            tamed = by_columns(lambda part: _tamed(part).double().mean(dim=0, keepdim=True), flat)
        else:
            tamed = _tamed(flat)
        self.expectation.fit(self._scaled(parameters), tamed)
        residuals = flat.sub_(self.expectation(self._scaled(parameters)))
        spreads = _like(aspects, by_columns(robust_spread, residuals)[None])
        for name, own in spreads.items():
            shared = rms(own, 1)[:, None].expand_as(own)
            spread = own.maximum(shared) if name == "roughness" else shared
            spreads[name] = (own if name in LEAST_SPREAD else spread).clamp(
                min=LEAST_SPREAD.get(name, 1e-3)
            )
        self.spread = _flat(spreads)
        return _like(aspects, residuals.div_(self.spread).clamp_(-FARTHEST, FARTHEST))

    def forward(self, profile: Profile, parameters: Tensor | None) -> Aspects:
        aspects = self._aspects(profile, parameters)
        departure = (_flat(aspects) - self.expectation(self._scaled(parameters))) / self.spread
        return _like(aspects, departure.clamp(-FARTHEST, FARTHEST))

    def expected_outline(
        self, like: Aspects, parameters: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the expected outlines in spreads, and each channel's origin and spread."""
        expected = self.expectation(self._scaled(parameters)) / self.spread
        unit = self.channels.unit[0] * _like(like, self.spread)["outline"][0, 0]
        return _like(like, expected)["outline"], self.channels.origin[0], unit

    def _aspects(self, profile: Profile, parameters: Tensor | None) -> Aspects:
        mean = self.channels(profile.mean)
        spread = (profile.spread / self.channels.unit).clamp(max=FARTHEST).float()
        aspects = profile.aspects(mean, spread)
        if parameters is not None:
            changed = (self.columns(parameters) * self.never_varied).abs().amax(dim=1)
            aspects["changed"] = changed[:, None, None].expand_as(mean)
        return aspects

    def _scaled(self, parameters: Tensor | None) -> Tensor | None:
        return None if parameters is None else self.columns(parameters).clamp(-30, 30)


class Cloud(Fitted):
    """The normal records in one aspect, and the distances from them.

    Rows are (channels, records, features). The aspect `joint` has all channels in one.
    """

    stretch_spread: Tensor

    def __init__(self, aspect: str) -> None:
        super().__init__("stretch_spread")
        self.methods = [distance.method for distance in DISTANCES if distance.aspect == aspect]
        self.covariance = Mahalanobis(SHRINKAGE.get(aspect, 0.3))
        self.neighbours = Neighbours(least_reach=0.05)

    def fit(self, rows: Tensor) -> None:
        self.covariance.fit(rows)
        whitened = self.covariance.whiten(rows)
        most = min(MOST_REFERENCES, max(FEWEST_REFERENCES, 2 * MOST_REFERENCES // len(rows)))
        self.neighbours.fit(rows if "neighbours" in self.methods else whitened, most)
        if "peak" in self.methods:
            sums = (_stretch_sums(part).double() for part in whitened.split(ROWS_AT_ONCE, dim=1))
            squares = torch.stack([part.square_().sum(dim=1, keepdim=True) for part in sums])
            spread = (squares.sum(dim=0) / rows.shape[1]).sqrt().float()
            self.stretch_spread = spread.maximum(rms(spread, 2)[..., None]).clamp(min=0.01)

    def forward(self, rows: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the distances, the nearest references, and each row less their mean."""
        whitened = self.covariance.whiten(rows)
        compared = rows if "neighbours" in self.methods else whitened
        distance, nearest, others = self.neighbours(compared)
        found = dict.fromkeys(self.methods, distance)
        if "centre" in found:
            found["centre"] = whitened.square().mean(dim=2).sqrt()
        if "peak" in found:
            found["peak"] = (_stretch_sums(whitened) / self.stretch_spread).abs().amax(dim=2)
        return list(found.values()), nearest, compared - others.mean(dim=2)


class Comparison(NamedTuple):
    """How a batch of records differs from the normal ones."""

    distances: Tensor
    """(records, distances, channels), for those of `DISTANCES` that the records have."""
    departure: Aspects
    differences: Aspects
    """From the mean of the nearest normal records."""
    nearest: dict[str, Tensor]
    """Their indices in each aspect, as (channels, records, neighbours)."""


class Normal(Fitted):
    """What normal records look like in every aspect."""

    sizes: Tensor
    """(references, 2): the departure of each reference's size, in `size_spread`."""
    size_spread: Tensor

    def __init__(self) -> None:
        super().__init__("sizes", "size_spread")
        self.departure = Departure()
        self.clouds = nn.ModuleList(Cloud(aspect) for aspect in ASPECTS)

    def fit(self, profile: Profile, parameters: Tensor | None) -> None:
        departure = self.departure.fit(profile, parameters)
        clouds = self._clouds_for(departure)
        side_by_side(lambda aspect: clouds[aspect].fit(rows_of(departure, aspect)), clouds)
        if "size" in departure:
            self.sizes = departure["size"][:MOST_REFERENCES, :, 0].contiguous().clone()
            self.size_spread = _like(departure, self.departure.spread)["size"][0, :, 0].clone()

    @property
    def outlines(self) -> Tensor:
        """(channels, references, points): the departures of the references' outlines."""
        return self.get_buffer(f"clouds.{ASPECTS.index('outline')}.neighbours.references")

    def forward(self, profile: Profile, parameters: Tensor | None) -> Comparison:
        departure = self.departure(profile, parameters)
        distances, differences, nearest = [], {}, {}
        clouds = self._clouds_for(departure)
        results = side_by_side(lambda aspect: clouds[aspect](rows_of(departure, aspect)), clouds)
        for aspect, result in zip(clouds, results, strict=True):
            found, nearest[aspect], difference = result
            distances += [each.T.expand(-1, profile.mean.shape[2]) for each in found]
            differences[aspect] = difference.permute(1, 2, 0).reshape_as(departure[aspect])
        return Comparison(torch.stack(distances, dim=1), departure, differences, nearest)

    def _clouds_for(self, departure: Aspects) -> dict[str, Cloud]:
        pairs = zip(ASPECTS, self.clouds, strict=True)
        return {aspect: cast(Cloud, cloud) for aspect, cloud in pairs if aspect in departure}


def distances_for(departure: Aspects) -> list[Distance]:
    """Return the distances that records with these aspects have, in the order of a `Comparison`."""
    return [distance for distance in DISTANCES if distance.aspect in departure]


def rows_of(departure: Aspects, aspect: str) -> Tensor:
    """Return an aspect as `Cloud` takes it."""
    values = departure[aspect]
    return values.flatten(1)[None] if aspect == "joint" else values.permute(2, 0, 1)


def robust_spread(departures: Tensor) -> Tensor:
    """Return the root mean square over the records, in which no outlier counts for much."""
    sizes = departures.abs()
    some = sizes[-QUANTILE_RECORDS:]
    usual = in_order(some)[max(1, len(some) * 9 // 10) - 1]
    return rms(sizes.minimum((5 * usual).where(usual > 0, torch.inf)), 0)


def _tamed(values: Tensor) -> Tensor:
    """One wild value must not move the mean of a column."""
    some = values[-QUANTILE_RECORDS:]
    middle = in_order(some)[(len(some) - 1) // 2]
    reach = 30 * robust_spread(some - middle)
    return values.clamp(middle - reach, middle + reach)


def _stretch_sums(rows: Tensor) -> Tensor:
    """Sum stretches of 1, 2, 4 and more features, each overlapping the last by three quarters."""
    return rows @ torch.from_numpy(_stretch_weights(int(rows.shape[2]))).to(rows.device)


@cache
def _stretch_weights(features: int) -> np.ndarray:
    place, windows = np.arange(features), []
    for width in (2**power for power in range(max(1, len(place) // 2).bit_length())):
        starts = np.arange(0, len(place) - width + 1, max(1, width // 4))[:, None]
        windows.append(((starts <= place) & (place < starts + width)) / np.sqrt(width))
    return np.concatenate(windows, dtype=np.float32).T


def _flat(aspects: Aspects) -> Tensor:
    return torch.cat(list(aspects.values()), dim=1).flatten(1)


def _like(aspects: Aspects, flat: Tensor) -> Aspects:
    """The inverse of `_flat`, for aspects of these shapes."""
    sizes = [part.shape[1] for part in aspects.values()]
    channels = next(iter(aspects.values())).shape[2]
    parts = flat.reshape(-1, sum(sizes), channels).split(sizes, dim=1)
    return dict(zip(aspects, parts, strict=True))
