"""A detector's verdicts in the data's own terms, and set against what is known of the records."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Field
from trainrig.data.batch import to_numpy
from trainrig.errors import DataError
from trainrig.formatting import counted
from trainrig.models.detector.features import Measured, stretches
from trainrig.models.detector.model import Verdict
from trainrig.tasks.base import Outputs, Problem
from trainrig.tasks.threshold import Threshold, roc_auc, tail_of

DRAWN_ROWS = 512
DRAWN_NEIGHBOURS = 3
DRAWINGS = ("worst_curve", "worst_curve_span", "nearest_curves", "nearest_curves_span")
"""The outputs that are there to be drawn. They show training records, so `predict` omits them."""
MOST_SCORES = 20_000
NORMAL_SCORES = "normal_scores"
THRESHOLD_NAME = "The threshold of is_anomaly, for a false-alarm rate of {:g},"


class Inspection:
    """Turns a detector's output for a `field` of (rows, channels) into flags and blame.

    It keeps the scores of normal records in the task's `fitted`, so that an inference can choose
    another false-alarm rate.
    """

    def __init__(self, field: Field, rate: float, problem: Problem, fitted: dict[str, Any]) -> None:
        recipe = problem.recipe
        self.field, self.rate, self._fitted = field, rate, fitted
        self.extent = recipe.fields[field.extent] if recipe and field.extent else None
        self.padded = bool(recipe and recipe.padded)
        self._find_threshold()

    def reset(self) -> None:
        """Forget the scores that another fit of the detector gave."""
        self._fitted.pop(NORMAL_SCORES, None)
        self._find_threshold()

    def calibrate(self, split: str, scores: np.ndarray) -> None:
        """Keep the scores of a split's normal records: at most `MOST_SCORES`, evenly by rank."""
        if not np.isfinite(scores).all():
            raise DataError(
                f"The {split} records hold values too large to score, so no threshold can be set. "
                "If those stand for an overload, name them in data_loader.args.missing_values."
            )
        ranks = torch.linspace(0, len(scores) - 1, min(len(scores), MOST_SCORES)).round().long()
        tail = tail_of(np.sort(scores)[ranks.numpy()], whole=True)
        self._fitted[NORMAL_SCORES] = self._fitted.get(NORMAL_SCORES, {}) | {split: tail}
        self._find_threshold()

    def cautions(self) -> list[str]:
        return self.threshold.cautions(THRESHOLD_NAME.format(self.rate)) if self.threshold else []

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

    def tensors(self, found: Verdict | Tensor, batch: Measured) -> dict[str, Tensor]:
        """Return the columns of predictions.csv, with `worst_channel` as an index.

        A model that gives a bare score for each record gets no blame.
        """
        score = found.score if isinstance(found, Verdict) else found.flatten()
        columns = {"anomaly_score": score}
        if self.threshold:
            columns["is_anomaly"] = is_above(score, self.threshold.value)
        if isinstance(found, Verdict):
            columns["worst_channel"] = found.channel
            if self.has_axis:
                rows = self._stretches(batch)
                columns["worst_from"] = self._position(rows[:, 0][found.first], batch)
                columns["worst_to"] = self._position(rows[:, -1][found.last], batch)
        return columns

    def outputs(self, found: Verdict | Tensor, batch: Measured) -> Outputs:
        """Return those columns as arrays, with channels by name, and what a report draws."""
        outputs = {name: to_numpy(values) for name, values in self.tensors(found, batch).items()}
        if not isinstance(found, Verdict):
            return outputs
        outputs["worst_channel"] = np.array(self.field.channel_names)[outputs["worst_channel"]]
        return outputs | (self._drawings(found, batch) if self.has_axis else {})

    def _find_threshold(self) -> None:
        tails = self._fitted.get(NORMAL_SCORES)
        self.threshold = Threshold.of(tails, self.rate) if tails else None

    def _drawings(self, verdict: Verdict, batch: Measured) -> Outputs:
        """Each record's worst channel and that of its nearest normal records, thinned for a plot.

        `worst_curve` is (records, rows) and `nearest_curves` (records, neighbours, points). The
        `_span` of each holds the position of its first and its last value.
        """
        rows = self._stretches(batch)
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


def is_above(scores: Any, threshold: float) -> Any:
    """Flag the scores, arrays or tensors, that exceed `threshold`. NaN is never normal."""
    return ~(scores <= threshold)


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


KNOWN, NORMAL, FAULT = "known_as", "normal", "fault"
"""The output that says what a record is known to be, and its values. Unknown is empty."""


def known(outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """Which records are known to be normal, and which to be faulty."""
    labels = outputs.get(KNOWN, np.full(len(outputs["anomaly_score"]), ""))
    return labels == NORMAL, labels == FAULT


def detection_metrics(outputs: Outputs) -> dict[str, float]:
    """Those that the records allow. `faults_caught` and `false_alarms` are shares."""
    (normal, fault), found = known(outputs), {}
    if normal.any() and fault.any():
        found["roc_auc"] = roc_auc(outputs["anomaly_score"][normal | fault], fault[normal | fault])
    if (flags := outputs.get("is_anomaly")) is None:
        return found
    groups = {"faults_caught": fault, "false_alarms": normal}
    return found | {name: float(flags[of].mean()) for name, of in groups.items() if of.any()}


def detection_counts(outputs: Outputs) -> dict[str, int]:
    (normal, fault), flags = known(outputs), outputs["is_anomaly"]
    groups = {"flagged": flags}
    if KNOWN in outputs:
        groups |= {"faults": fault, "faults_caught": fault & flags}
        groups |= {"normal": normal, "false_alarms": normal & flags}
    return {name: int(group.sum()) for name, group in groups.items()}


def detection_findings(outputs: Outputs) -> list[str]:
    (normal, fault), flags = known(outputs), outputs["is_anomaly"]
    groups = ("Faults caught", "known fault", fault), ("False alarms", "normal record", normal)
    sentences = [
        f"{title}: {flags[of].sum():,} of {counted(int(of.sum()), noun)} ({flags[of].mean():.1%})."
        for title, noun, of in groups
        if of.any()
    ]
    return [" ".join(sentences)] if sentences else []
