"""A detector's verdicts in the data's own terms: channels by name, stretches by time or sample."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Field
from trainrig.data.batch import to_numpy
from trainrig.formatting import counted, measured
from trainrig.tasks.anomaly.detector import Detector, Verdict, records_needed
from trainrig.tasks.anomaly.features import Features, stretches
from trainrig.tasks.base import Problem
from trainrig.tasks.hooks import Outputs

DRAWN_ROWS = 512
DRAWN_NEIGHBOURS = 3


class Measured(NamedTuple):
    """A batch as the detector takes it."""

    curves: Tensor
    """(records, rows, channels), in the data's units."""
    extent: Tensor | None = None
    """(records, 3): the samples as measured, and the first and the last one's position."""
    settings: Tensor | None = None
    predicted: Tensor | None = None
    """What a model expects of `curves`. The detector then judges the difference."""

    def features(self) -> Features:
        judged = self.curves if self.predicted is None else self.curves - self.predicted
        return Features.of(judged, self.extent)


@dataclass(frozen=True)
class Inspection:
    """Applies `detector`, at a false-alarm rate, to a `field` of (rows, channels)."""

    detector: Detector
    field: Field
    rate: float
    extent: Field | None = None
    padded: bool = False

    @classmethod
    def of(cls, detector: Detector, field: Field, rate: float, problem: Problem) -> Self:
        recipe = problem.recipe
        extent = recipe.fields[field.extent] if recipe and field.extent else None
        return cls(detector, field, rate, extent, padded=bool(recipe and recipe.padded))

    @property
    def has_axis(self) -> bool:
        """False for the rows of a table, which are curves of one point."""
        return self.field.shape[0] != 1

    @property
    def axis(self) -> tuple[str, str]:
        """The name and the unit of what `worst_from` and `worst_to` count."""
        if self.extent:
            return self.extent.channels[1].removeprefix("first "), self.extent.unit_of(1)
        return (self.field.axis.name, self.field.axis.unit) if self.field.axis else ("row", "")

    @property
    def threshold(self) -> float:
        return float(self.detector.threshold(self.rate))

    def tensors(self, batch: Measured) -> dict[str, Tensor]:
        """The columns of predictions.csv, with `worst_channel` as an index."""
        verdict = self._verdict(batch)
        found = {
            "anomaly_score": verdict.score,
            "is_anomaly": verdict.score > self.detector.threshold(self.rate),
            "worst_channel": verdict.channel,
        }
        if self.has_axis:
            rows = self._stretches(batch)
            found["worst_from"] = self._position(rows[:, 0][verdict.first], batch)
            found["worst_to"] = self._position(rows[:, -1][verdict.last], batch)
        return found

    def outputs(self, tensors: dict[str, Tensor]) -> Outputs:
        outputs = {name: to_numpy(values) for name, values in tensors.items()}
        names = np.array(self.field.channel_names)
        return outputs | {"worst_channel": names[outputs["worst_channel"]]}

    def drawings(self, batch: Measured) -> Outputs:
        """Each record's worst channel and that of its nearest normal records, thinned for a plot.

        `worst_curve` is (records, rows) and `nearest_curves` (records, neighbours, points). The
        `_span` of each holds the position of its first and its last value.
        """
        verdict, rows = self._verdict(batch), self._stretches(batch)
        records, outlines = (
            torch.arange(len(batch.curves)),
            verdict.neighbours[:, :DRAWN_NEIGHBOURS],
        )
        if batch.predicted is not None:
            outlines = outlines + batch.predicted[:, rows].mean(dim=2)[:, None]

        ends = [torch.full_like(verdict.first, row) for row in (0, batch.curves.shape[1] - 1)]
        span = torch.stack([self._position(row, batch, clamped=False) for row in ends], dim=1)
        width = (span[:, 1:] - span[:, :1]) * verdict.durations[:, :DRAWN_NEIGHBOURS]
        middles = rows[[0, -1]].to(width).mean(dim=1) / max(1, batch.curves.shape[1] - 1)
        drawn = {
            "worst_curve": _thinned(batch.curves[records, :, verdict.channel]),
            "worst_curve_span": span,
            "nearest_curves": outlines[records, :, :, verdict.channel],
            "nearest_curves_span": span[:, None, :1] + width[..., None] * middles,
        }
        return {name: to_numpy(values) for name, values in drawn.items()}

    def cautions(self) -> list[str]:
        if not self.detector.is_fitted:
            return []
        return too_few(len(self.detector.calibration(self.rate)[0]), self.rate)

    def finding(self, outputs: Outputs) -> str:
        scores, splits = self.detector.calibration(self.rate)
        return flagged(outputs["is_anomaly"], self.threshold, self.rate, len(scores), splits)

    def _verdict(self, batch: Measured) -> Verdict:
        return self.detector(batch.features(), batch.settings, resampled=not self.padded)

    def _stretches(self, batch: Measured) -> Tensor:
        return torch.from_numpy(stretches(*batch.curves.shape[1:])).to(batch.curves.device)

    def _position(self, rows: Tensor, batch: Measured, clamped: bool = True) -> Tensor:
        """Where on its own axis each record has the prepared row `rows`."""
        steps = max(1, batch.curves.shape[1] - 1)
        if batch.extent is None:
            axis = self.field.axis
            start, stop = (axis.start, axis.stop) if axis else (0, steps)
            return start + rows.float() * ((stop - start) / steps)
        samples, first, last = batch.extent.unbind(dim=1)
        # Positions snap to the measured samples, so that sample numbers stay whole.
        sample = rows.to(samples) if self.padded else (rows * (samples - 1) / steps).round()
        sample = sample.minimum(samples - 1) if clamped else sample
        return first + sample * (last - first) / (samples - 1).clamp(min=1)


def too_few(records: int, rate: float) -> list[str]:
    """A caution if a threshold rests on too few records."""
    if records >= records_needed(rate):
        return []
    return [
        f"The threshold for is_anomaly rests on {counted(records, 'record')}, too few to fit "
        f"it well: a false-alarm rate of {rate:g} needs about {records_needed(rate):,}."
    ]


def flagged(flags: np.ndarray, threshold: float, rate: float, count: int, splits: list[str]) -> str:
    return (
        f"Anomalies: {flags.sum():,} of {counted(len(flags), 'record')} score above "
        f"{measured(threshold)}, the threshold for a false-alarm rate of {rate:g} on {count:,} "
        f"{' and '.join(splits)} records."
    )


def _thinned(curves: Tensor) -> Tensor:
    """At most `DRAWN_ROWS` of (records, rows): both extremes of each stretch, so spikes stay."""
    length, pairs = curves.shape[1], DRAWN_ROWS // 2
    if length <= DRAWN_ROWS:
        return curves
    width = -(-length // pairs)
    starts = torch.linspace(0, length - width, pairs).round().long()
    parts = curves[:, starts[:, None] + torch.arange(width)]
    in_order = torch.stack([parts.argmin(dim=2), parts.argmax(dim=2)], dim=2).sort().values
    return parts.gather(2, in_order).flatten(1)
