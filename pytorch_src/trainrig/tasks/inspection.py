"""A detector's verdicts in the data's own terms, and set against what is known of the records."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy
from trainrig.data.record_table import GOOD, VERDICT
from trainrig.errors import DataError
from trainrig.formatting import percent, share_of
from trainrig.models.detector.base import Screening, Verdict
from trainrig.models.detector.blame import in_channel
from trainrig.models.detector.features import Measured, stretches
from trainrig.models.detector.suspects import MOST_FAULTS
from trainrig.models.detector.views import VIEWS
from trainrig.tasks.base import Outputs, Problem
from trainrig.tasks.catalogue import Catalogue, looks, signatures
from trainrig.tasks.threshold import Threshold, roc_auc, tail_of

DRAWN_ROWS = 512
DRAWN_NEIGHBOURS = 3
LOOK, SIGNATURE = "record_look", "record_signature"
"""The outputs by which records are compared with each other. No file gets them."""
DRAWINGS = ("worst_curve", "worst_curve_span", "nearest_curves", "nearest_curves_span", SIGNATURE)
"""The outputs that are there to be drawn. They show training records, so `predict` omits them."""
NEAREST = ("nearest_normal", "nearest_fault")
MOST_SCORES = 20_000
NORMAL_SCORES, FENCE, SUSPECTS, CATALOGUE = "normal_scores", "fence", "suspects", "known_records"
"""Keys of a task's `fitted`."""
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "µs": 1e6, "min": 1 / 60, "h": 1 / 3600}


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
        self._catalogue = Catalogue(fitted[CATALOGUE]) if CATALOGUE in fitted else None
        self._gives_looks = False
        self.screening: Screening | None = None
        """Of the last fit in this process. It is not stored."""
        self._find_threshold()

    def reset(self) -> None:
        """Forget the scores that another fit of the detector gave."""
        for key in (NORMAL_SCORES, FENCE, SUSPECTS, CATALOGUE):
            self._fitted.pop(key, None)
        self._catalogue = None
        self._find_threshold()

    def screen(self, found: Screening) -> None:
        """Keep what a fit found out about the training records."""
        self.screening = found
        if found.groups is not None:
            chosen = found.groups >= 0
            pairs = torch.stack([found.positions[chosen], found.groups[chosen]], dim=1)
            self._fitted |= {FENCE: found.fence, SUSPECTS: {"train": pairs.tolist()}}
        self.calibrate("train", to_numpy(found.scores))

    @property
    def suspects(self) -> dict[str, list[list[int]]] | None:
        """By split, each suspect's position in it and its group. None if none were looked for."""
        return self._fitted.get(SUSPECTS)

    def calibrate(self, split: str, scores: np.ndarray) -> None:
        """Keep the scores of a split's normal records: at most `MOST_SCORES`, evenly by rank."""
        if not np.isfinite(scores).all():
            raise DataError(
                f"The {split} records hold values too large to score, so no threshold can be set. "
                "If those stand for an overload, name them in data_loader.args.missing_values."
            )
        if split == "val" and self.suspects is not None:
            beyond = np.flatnonzero(scores > self._fitted[FENCE]).tolist()
            beyond = beyond if len(beyond) <= max(1, MOST_FAULTS * len(scores)) else []
            self._fitted[SUSPECTS] = self.suspects | {"val": [[at, 0] for at in beyond]}
        ranks = torch.linspace(0, len(scores) - 1, min(len(scores), MOST_SCORES)).round().long()
        tail = tail_of(np.sort(scores)[ranks.numpy()], whole=True)
        self._fitted[NORMAL_SCORES] = self._fitted.get(NORMAL_SCORES, {}) | {split: tail}
        self._find_threshold()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Add `LOOK` to the outputs for a while. It is too large to keep for every record."""
        self._catalogue, self._gives_looks = None, True
        try:
            yield
        finally:
            self._gives_looks = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Have no threshold for a while, so that a model of curves does not run its detector."""
        self.threshold: Threshold | None = None
        try:
            yield
        finally:
            self._find_threshold()

    def keep(
        self, normal: tuple[Sequence[Any], np.ndarray], faults: tuple[Sequence[Any], np.ndarray]
    ) -> None:
        """Keep known records to name as the nearest: (ids, `LOOK`) and (ids, `SIGNATURE`)."""
        shape = self.field.shape[0] or 1, self.field.channel_count
        self._catalogue = Catalogue.of(normal, faults, shape)
        self._fitted[CATALOGUE] = self._catalogue.stored

    def cautions(self) -> list[str]:
        return self.threshold.cautions(threshold_name(self.rate)) if self.threshold else []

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
    def band_unit(self) -> str:
        """The unit of `worst_band_from` and `worst_band_to`."""
        name, unit = self.axis
        return "Hz" if unit in PER_SECOND else f"cycles per {unit or name}"

    @property
    def labels(self) -> dict[str, Sequence[str]]:
        """The texts that each index among `tensors` stands for."""
        return {"worst_channel": self.field.channel_names, "worst_view": VIEWS}

    def tensors(self, found: Verdict | Tensor, batch: Measured) -> dict[str, Tensor]:
        """Return the columns of predictions.csv, with indices in place of `labels`.

        A model that gives a bare score for each record gets no blame.
        """
        score = found.score if isinstance(found, Verdict) else found.flatten()
        columns = {"anomaly_score": score}
        if self.threshold:
            columns["is_anomaly"] = is_above(score, self.threshold.value)
        if not isinstance(found, Verdict):
            return columns
        columns["worst_channel"] = found.channel
        if found.view is not None:
            columns["worst_view"] = found.view
        if self.has_axis:
            rows = self._stretches(found, batch)
            columns["worst_from"] = self._position(rows[:, 0][found.first], batch)
            columns["worst_to"] = self._position(rows[:, -1][found.last], batch)
        if found.band is not None:
            rows_per_unit = (batch.curves.shape[1] - 1) / self._span(found, batch).diff(dim=1).abs()
            band = found.band * rows_per_unit * PER_SECOND.get(self.axis[1], 1)
            columns["worst_band_from"], columns["worst_band_to"] = band.unbind(dim=1)
        return columns

    def outputs(self, found: Verdict | Tensor, batch: Measured, ids: Sequence[Any]) -> Outputs:
        """Return those columns as arrays, the nearest known records, and what a report draws."""
        outputs = {name: to_numpy(values) for name, values in self.tensors(found, batch).items()}
        if not isinstance(found, Verdict):
            return outputs
        for name in self.labels.keys() & outputs.keys():
            outputs[name] = np.array(self.labels[name])[outputs[name]]
        if found.symptoms and self.threshold:
            outputs |= self._likeness(found, batch, ids, np.flatnonzero(outputs["is_anomaly"]))
        return outputs | (self._drawings(found, batch) if self.has_axis else {})

    def _likeness(
        self, verdict: Verdict, batch: Measured, ids: Sequence[Any], flagged: np.ndarray
    ) -> Outputs:
        """Each record's signature and, for the `flagged` ones, the nearest known records."""
        signature = signatures(verdict)
        outputs = {SIGNATURE: signature.astype(np.float16)}
        if self._gives_looks:
            outputs[LOOK] = looks(batch)
        if not self._catalogue:
            return outputs
        nearest = np.full((2, len(ids)), "", object)
        if len(flagged):
            own = [ids[record] for record in flagged], looks(batch)[flagged], signature[flagged]
            nearest[:, flagged] = self._catalogue.nearest(*own)
        return outputs | dict(zip(NEAREST, nearest.astype(str), strict=True))

    def _find_threshold(self) -> None:
        tails, fence = self._fitted.get(NORMAL_SCORES), self._fitted.get(FENCE, math.inf)
        self.threshold = Threshold.of(tails, self.rate, fence) if tails else None

    def _drawings(self, verdict: Verdict, batch: Measured) -> Outputs:
        """Each record's worst channel and that of its nearest normal records, thinned for a plot.

        `worst_curve` is (records, rows) and `nearest_curves` (records, neighbours, points). The
        `_span` of each holds the position of its first and its last value.
        """
        rows, span = self._stretches(verdict, batch), self._span(verdict, batch)
        outlines = verdict.neighbours[:, :DRAWN_NEIGHBOURS]
        if batch.predicted is not None:
            predicted = in_channel(batch.predicted, verdict.channel)
            outlines = outlines + predicted[:, rows].mean(dim=2)[:, None]
        width = (span[:, 1:] - span[:, :1]) * verdict.durations[:, :DRAWN_NEIGHBOURS]
        middles = rows[[0, -1]].to(width).mean(dim=1) / max(1, batch.curves.shape[1] - 1)
        drawn = {
            "worst_curve": _thinned(in_channel(batch.curves, verdict.channel)),
            "worst_curve_span": span,
            "nearest_curves": outlines,
            "nearest_curves_span": span[:, None, :1] + width[..., None] * middles,
        }
        return {name: to_numpy(values) for name, values in drawn.items()}

    def _stretches(self, verdict: Verdict, batch: Measured) -> Tensor:
        rows = stretches(batch.curves.shape[1], verdict.neighbours.shape[2])
        return torch.from_numpy(rows).to(batch.curves.device)

    def _span(self, verdict: Verdict, batch: Measured) -> Tensor:
        """(records, 2): where on its own axis each record has its first and its last row."""
        ends = [torch.full_like(verdict.first, row) for row in (0, batch.curves.shape[1] - 1)]
        return torch.stack([self._position(row, batch, clamped=False) for row in ends], dim=1)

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


def threshold_name(rate: float) -> str:
    return f"The threshold of is_anomaly, for a false-alarm rate of {percent(rate, 4)},"


def is_trusted(ids: Sequence[int | str], trusted: Sequence[int | str]) -> np.ndarray:
    """Return which `ids` are among the `trusted` ones. A config may give an id as a number."""
    return np.isin(list(map(str, ids)), list(map(str, trusted)))


def trusted_in(batch: Batch, trusted: Sequence[int | str]) -> np.ndarray | None:
    """Return which records are `trusted` or good by their feedback, or None if none can be."""
    if VERDICT not in batch:
        return is_trusted(batch.ids, trusted) if trusted else None
    return is_trusted(batch.ids, trusted) | (to_numpy(batch[VERDICT]) == GOOD)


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
PLANTED = "planted"
"""What a summary adds to the outputs for synthetic data: each record's planted fault, or empty."""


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
    faulty = "planted fault" if PLANTED in outputs else "known fault"
    groups = ("Faults caught", faulty, fault), ("False alarms", "normal record", normal)
    sentences = [
        f"{title}: {share_of(int(flags[of].sum()), int(of.sum()), noun)}."
        for title, noun, of in groups
        if of.any()
    ]
    return [" ".join(sentences)] if sentences else []
