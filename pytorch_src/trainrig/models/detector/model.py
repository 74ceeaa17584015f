"""The default detector, which looks at a record in several ways and learns from dirty data."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trainrig.data.threads import side_by_side, streamed
from trainrig.models.detector import suspects
from trainrig.models.detector.base import PRIOR_RECORDS, Detector, Screening, Verdict, random_sample
from trainrig.models.detector.blame import (
    in_channel,
    residual_spread,
    run_around_peak,
    unexplained,
    worst_stretch,
)
from trainrig.models.detector.distances import Fitted, in_order, rms
from trainrig.models.detector.features import Measured
from trainrig.models.detector.profile import Profile, frame_rows
from trainrig.models.detector.views import (
    MOST_REFERENCES,
    VIEWS,
    Aspects,
    Comparison,
    Departure,
    Normal,
    distances_for,
)

MOST_VALUES = 2**25
"""Of the profiles that a fit holds in memory."""
FENCE = 3.2
"""The score above which a training record stands out."""
ROUGH_RECORDS = 500
"""So many left-out records give scales that are good enough to find the suspects."""
QUICK_RECORDS = 2 * MOST_REFERENCES
"""So many distinct records fill the references of two fits that share none."""
LEAST_DISTANCE = 0.02
"""Less than this is rounding, which must not count where normal records are all alike."""
TAIL = {0.9: 1.0, 0.97: 1.6, 0.99: 2.1}
"""The most that a standardised distance may be at each of these quantiles."""
COLUMN_WIDTH, CATEGORY_WIDTH = 0.8, 4.5
"""The least widths for a table's columns, and for those of them that have two values.

In one dimension, the gaps in an ordinary tail would pass the fence. A category's distance is 0 or
huge, so its measured width jumps with whether a quantile happens to reach its records.
"""


class Scale(Fitted):
    """Turns (records, distances, channels) into one score for each record.

    Each distance is standardised by its values for normal records. A long tail widens its scale,
    so a distance that often cries wolf cannot set the threshold for the others. A soft maximum
    then combines them: one clear distance is enough, and several weaker ones add up.
    """

    median: Tensor
    width: Tensor
    ends: Tensor
    """The soft maximum of the median normal record, and how much more the ninth of ten has."""

    def __init__(self) -> None:
        super().__init__("median", "width", "ends")

    def fit(self, distances: Tensor, least: Tensor) -> None:
        """Fit to the left-out distances of normal records, with widths of `least` or more."""
        count = len(distances)
        measured = count / (count + PRIOR_RECORDS)
        distances = distances.clamp(min=LEAST_DISTANCE)
        self.median = _quantiles(distances, [0.5])[0]
        logarithms = (distances / self.median).log()
        shares = [share for share in TAIL if share == 0.9 or count * (1 - share) >= 3]
        tails = _quantiles(logarithms, shares)
        widths = torch.stack([tail / TAIL[s] for s, tail in zip(shares, tails, strict=True)])
        self.width = (measured * widths.amax(dim=0) + (1 - measured) * 0.4).maximum(least)
        middle, ninth = self._combined(distances).quantile(torch.tensor([0.5, 0.9]))
        step = measured * (ninth - middle) + (1 - measured)
        self.ends = torch.stack([middle, step.clamp(min=0.25)])

    def standard(self, distances: Tensor) -> Tensor:
        return (distances.clamp(min=LEAST_DISTANCE) / self.median).log() / self.width

    def forward(self, distances: Tensor) -> Tensor:
        return (self._combined(distances) - self.ends[0]) / self.ends[1]

    def _combined(self, distances: Tensor) -> Tensor:
        # The maximum over channels is the harder one, so that many quiet ones do not add up.
        return (3 * self.standard(distances).logsumexp(dim=1)).logsumexp(dim=1) / 3


@dataclass(frozen=True)
class _Sample:
    """The training records of a fit."""

    profile: Profile
    parameters: Tensor | None
    steady_columns: bool
    quick_fit: bool = False

    @cached_property
    def is_quick(self) -> bool:
        """Whether its fits are few, and each takes no more than `MOST_REFERENCES` records."""
        return self.quick_fit and len(self.first_copies.unique()) >= QUICK_RECORDS

    def take(self, records: Tensor) -> tuple[Profile, Tensor | None]:
        parameters = None if self.parameters is None else self.parameters[records]
        return self.profile.take(records), parameters

    def to_fit(self, is_wanted: Tensor) -> tuple[Profile, Tensor | None]:
        return self.take(is_wanted.nonzero()[: MOST_REFERENCES if self.is_quick else None, 0])

    @cached_property
    def departure(self) -> Aspects:
        """From all of them, faults included."""
        return Departure().fit(self.profile, self.parameters)

    @cached_property
    def compressed(self) -> Tensor:
        return suspects.compressed(self.departure)

    @cached_property
    def first_copies(self) -> Tensor:
        return suspects.first_copies(self.compressed)

    @property
    def marks(self) -> Tensor:
        """(records, values): what a machine's program fixes, which is the size and any category."""
        columns = self.profile.mean[:, 0] if "values" in self.departure else self.parameters
        if columns is None:
            return self.profile.size
        is_high = columns > columns.amin(dim=0)
        return torch.cat([self.profile.size, is_high[:, _is_binary(columns)]], dim=1)

    @cached_property
    def is_category(self) -> Tensor | None:
        """Which columns have just two values. None for curves, and without `steady_columns`."""
        if not (self.steady_columns and "values" in self.departure):
            return None
        columns = self.profile.mean[:, 0]
        return _is_binary(columns) & (columns != columns[0]).any(dim=0)

    @cached_property
    def least_widths(self) -> Tensor:
        """(distances, channels or 1), for a `Scale`."""
        used = distances_for(self.departure)
        least = torch.tensor([distance.least_width for distance in used])[:, None]
        if self.is_category is None:
            return least
        is_own = torch.tensor([distance.aspect == "values" for distance in used])[:, None]
        return torch.where(self.is_category, CATEGORY_WIDTH, COLUMN_WIDTH).where(is_own, least)

    @property
    def measurements(self) -> Aspects:
        """The departure without categories. One that was set aside whole could never come back."""
        if self.is_category is None:
            return self.departure
        return {name: part * ~self.is_category for name, part in self.departure.items()}


class ViewDetector(Detector):
    """Scores each channel of a record by level, shape, texture, timing, spectrum and relation.

    The score is about 0 for the median normal record, and about 1 for the ninth of ten. Training
    records that stand out are set aside as suspects. docs/reference/anomaly.md has the method.
    With `quick_fit` and thousands of records, its fits are fewer and smaller.
    """

    residual_spread: Tensor
    """(points, channels): of a normal outline about the mean of its neighbours."""
    allowance: Tensor
    """(references,): the median score of each one's trusted group, or empty without such groups.

    A small kind scores higher than a common one. So this is taken off the score of a record whose
    nearest references, in any aspect, are all of that kind.
    """

    steady_columns = False
    """The option of `task=anomaly`, which only a fit asks for."""

    def __init__(self, quick_fit: bool = False) -> None:
        super().__init__("residual_spread", "allowance")
        self.quick_fit = quick_fit
        self.normal, self.scale = Normal(), Scale()

    def forward(self, measured: Measured) -> Verdict:
        found = self.normal.forward(Profile.of(measured), measured.parameters)
        score, standard = self.scale(found.distances), self.scale.standard(found.distances)
        if self.allowance.shape[0]:
            each = [self.allowance[nearest].amin(dim=2) for nearest in found.nearest.values()]
            score = score - torch.cat(each).amax(dim=0)
        channel = standard.logsumexp(dim=1).argmax(dim=1)
        worst = in_channel(standard, channel).argmax(dim=1)
        used = distances_for(found.departure)
        view = worst.new_tensor([VIEWS.index(distance.view) for distance in used])[worst]
        if "joint" in found.differences:  # Its distances are the same for every channel.
            is_joint = worst.new_tensor([distance.aspect == "joint" for distance in used])[worst]
            farthest = found.differences["joint"].square().sum(dim=1).argmax(dim=1)
            channel = farthest.where(is_joint > 0, channel)
        symptoms = list(found.differences.values())
        if "values" in found.departure:  # A table has no stretch to blame, and no curve to draw.
            none = torch.zeros_like(channel)
            return Verdict(score, channel, none, none, none, none, view, None, symptoms, standard)
        band = _worst_band(found, channel) / frame_rows(measured.curves.shape[1])
        band = band.where(view[:, None] == VIEWS.index("spectrum"), torch.nan)
        stretch = self._worst_stretch(found, channel, measured)
        return Verdict(score, channel, *stretch, view, band, symptoms, standard)

    def from_mean(self, measured: Measured) -> Tensor:
        departure = self.normal.departure(Profile.of(measured), measured.parameters)
        return rms(departure["values" if "values" in departure else "outline"], 1, 2)

    def _learn(self, batches: Iterable[Measured]) -> Screening:
        parts = streamed(lambda part: (*Profile.of(part), part.parameters, part.trusted), batches)
        positions, (*profile, parameters, trusted) = random_sample(parts, MOST_VALUES)
        sample = _Sample(Profile(*profile), parameters, self.steady_columns, self.quick_fit)

        is_suspect, is_kind = self._set_aside(sample)
        # Only the first records become references, and a small kind needs all of its own.
        # A quick refit would leave them all out at once.
        order = (~is_kind).argsort(stable=True)
        positions, is_suspect, is_kind = positions[order], is_suspect[order], is_kind[order]
        sample = _Sample(*sample.take(order), self.steady_columns) if is_kind.any() else sample
        scores = self._left_out_scores(sample, ~is_suspect)
        # A suspect has to score well below the fence to be cleared, since it could hide its like.
        is_suspect = scores > torch.where(is_suspect, 0.8 * FENCE, FENCE)
        is_suspect &= scores > scores.quantile(1 - suspects.MOST_SUSPECTS)
        groups = suspects.groups_of(sample.compressed, is_suspect | is_kind)
        self.allowance = torch.zeros(0)
        if trusted is not None and trusted.any():
            trusted = trusted[order]
            good_groups = groups[trusted & (groups > 0)].unique()
            trusted = trusted | torch.isin(groups, good_groups)
            scores = self._left_out_scores(sample, ~is_suspect | trusted)
            is_suspect, allowance = is_suspect & ~trusted, scores * 0
            for group in good_groups:
                allowance[groups == group] = scores[groups == group].median().clamp(min=0)
            scores, self.allowance = scores - allowance, allowance[~is_suspect][:MOST_REFERENCES]
        self.normal.fit(*sample.to_fit(~is_suspect))
        return Screening(positions, scores, groups.where(is_suspect, -1), FENCE)

    def _set_aside(self, sample: _Sample) -> tuple[Tensor, Tensor]:
        """Find the records that are remote, and stay odd when the others alone are normal.

        Return which of them are suspects, and which are small but regular kinds.
        """
        is_suspect, is_alone = suspects.remote_records(sample.measurements)
        before, rough_scores = torch.zeros_like(is_suspect), self._rough_scorer(sample, is_suspect)
        for _ in range(3):  # Those that are let back in vouch for their own neighbours.
            if is_suspect.any() and not is_suspect.equal(before):
                before = is_suspect
                is_suspect = before & (rough_scores(~before) > FENCE)
        is_kind = suspects.regular_kinds(sample.departure, sample.marks, is_suspect)
        if is_suspect.float().mean() > suspects.MOST_FAULTS:  # So the data has many small kinds.
            is_kind = is_suspect & ~is_alone
        return is_suspect & ~is_kind, is_kind

    def _rough_scorer(self, sample: _Sample, is_remote: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that scores the records that are not normal, by few fits."""
        count, used = len(is_remote), distances_for(sample.departure)
        latest = torch.zeros(count, len(used), sample.profile.mean.shape[2])
        is_wanted = torch.ones_like(is_remote)

        def scores(is_normal: Tensor) -> Tensor:
            fold = (sample.first_copies % 4).where(is_normal, 0)
            is_scored = fold < math.ceil(4 * ROUGH_RECORDS / count)
            fold = fold.where(is_scored, -1)
            records, distances, _ = self._left_out(sample, is_normal, fold, is_wanted)
            latest[records] = distances
            if sample.is_quick:  # The distances of the others hardly change in a later round.
                is_wanted.copy_(is_remote)
            normal = is_scored & is_normal
            self.scale.fit(latest[normal if normal.any() else is_scored], sample.least_widths)
            return torch.zeros(count).masked_scatter(is_scored, self.scale(latest[is_scored]))

        return scores

    def _left_out_scores(self, sample: _Sample, is_normal: Tensor) -> Tensor:
        """Score each record by a fit without it and its copies, and fit the scales to that."""
        fold = sample.first_copies % (10 if len(is_normal) < 200 else 5)
        # Most records then meet the very references that the final fit will have.
        refit = (sample.first_copies < MOST_REFERENCES).long() if sample.is_quick else fold
        _, distances, residuals = self._left_out(sample, is_normal, refit)
        scores, least = torch.zeros(len(fold)), sample.least_widths

        def score(number: Tensor) -> None:
            scale = Scale()  # One that was fitted to a record would flatter it too.
            scale.fit(distances[_others(is_normal, fold, number)], least)
            scores[fold == number] = scale.forward(distances[fold == number])

        side_by_side(score, fold.unique())
        self.scale.fit(distances[is_normal], least)
        self.residual_spread = residual_spread(residuals[is_normal])
        return scores

    def _left_out(
        self, sample: _Sample, is_normal: Tensor, fold: Tensor, is_wanted: Tensor | bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compare the wanted records of each fold but -1 with the normal records of the others.

        Return those records in their order, their distances, and their outlines' residuals.
        """

        def compared(records: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            found = self.normal.forward(*sample.take(records))
            return records, found.distances, found.differences.get("outline", found.distances)

        parts = []
        for number in fold[fold >= 0].unique():
            self.normal.fit(*sample.to_fit(_others(is_normal, fold, number)))
            records = ((fold == number) & is_wanted).nonzero()[:, 0]
            parts += side_by_side(compared, records.split(128))
        records, distances, residuals = (torch.cat(part) for part in zip(*parts, strict=True))
        order = records.argsort()
        return records[order], distances[order], residuals[order]

    def _worst_stretch(
        self, found: Comparison, channel: Tensor, measured: Measured
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return `first`, `last`, `neighbours` and `durations` of a `Verdict`."""
        departure, normal = found.departure, self.normal
        nearest = in_channel(found.nearest["outline"].permute(1, 2, 0), channel)
        expected, origin, unit = normal.departure.expected_outline(departure, measured.parameters)
        expected = in_channel(expected.expand_as(departure["outline"]), channel)
        outline = expected + in_channel(departure["outline"], channel)
        others = expected[:, None] + normal.outlines[channel[:, None], nearest]

        size = departure["size"][..., 0]
        durations = (normal.sizes[nearest, 1] - size[:, 1:]) * normal.size_spread[1]
        durations = durations.clamp(-10, 10).exp()
        durations = torch.ones_like(durations) if measured.is_padded else durations
        residual = unexplained(outline[..., None], others[..., None], durations)
        residual = residual / self.residual_spread.T[channel][..., None]
        roughness = in_channel(departure["roughness"], channel)[..., None]
        _, first, last = worst_stretch(residual, roughness, size)
        curves = origin[channel, None, None] + unit[channel, None, None] * others
        return first, last, curves.to(measured.curves.dtype), durations


def _is_binary(columns: Tensor) -> Tensor:
    return ((columns == columns.amin(dim=0)) | (columns == columns.amax(dim=0))).all(dim=0)


def _quantiles(values: Tensor, shares: list[float]) -> Tensor:
    """What `quantile` gives over the records of (records, distances, channels), but faster."""
    ordered, ranks = in_order(values), torch.tensor(shares) * (len(values) - 1)
    below, above = ordered[ranks.long()], ordered[ranks.ceil().long()]
    return below.lerp(above, ranks.frac()[:, None, None])


def _others(is_normal: Tensor, fold: Tensor, number: Tensor) -> Tensor:
    """Return the normal records outside a fold. If all are in it, they have to judge themselves."""
    others = is_normal & (fold != number)
    return others if others.any() else is_normal


def _worst_band(found: Comparison, channel: Tensor) -> Tensor:
    """Return (records, 2): the edges of the most unusual frequencies, in cycles per frame."""
    first, last = run_around_peak(in_channel(found.differences["spectrum"], channel).square())
    return torch.stack([first + 0.5, last + 1.5], dim=1)
