"""Predicting the curve that a record should show, and scoring its departure from it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor

from trainrig.config import Spec
from trainrig.data import Batch, Source
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.threads import streamed
from trainrig.errors import ConfigError
from trainrig.models.detector.base import Detector
from trainrig.models.detector.features import Measured
from trainrig.models.detector.four_distances import DistanceDetector
from trainrig.models.detector.model import ViewDetector
from trainrig.tasks.anomaly import known_as, not_normal
from trainrig.tasks.base import Outputs, Problem, Task
from trainrig.tasks.catalogue import looks
from trainrig.tasks.hooks import Passes
from trainrig.tasks.inspection import (
    Inspection,
    detection_findings,
    is_above,
    threshold_name,
    trusted_in,
)
from trainrig.tasks.regression import Regression
from trainrig.tasks.threshold import Threshold, records_needed, tail_of

SPREAD_FLOOR = 0.05
"""As a share of the channel's median spread: a row that never varied must not decide the score."""
RESIDUAL_KEYS = ("threshold", "threshold_records", "threshold_splits")


class Curves(Regression):
    """Regression of a (rows, channels) curve, with an anomaly score for each measured one.

    By default the detector of `task=anomaly` judges the residual curve. `normal` and `trusted` are
    as there, and `distances` is the simpler detector. With `residual` each residual is divided by
    the spread of the training residuals at its row and channel, and the score is the root mean
    square of that over the worst channel: near 1 for an ordinary record. `is_anomaly` is true above
    the score that `false_alarm_rate` of ordinary records exceed. `group_by` names the columns whose
    combinations have a mean curve each, as a baseline. `quick_fit` is as for `ViewDetector`, and
    also spares the training records a second scoring.
    """

    def __init__(
        self,
        false_alarm_rate: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.01,
        group_by: Sequence[str] = (),
        detector: Literal["views", "distances", "residual"] = "views",
        loss: Spec | None = None,
        trusted: Sequence[int | str] = (),
        pool_units: bool = False,
        normal: dict[str, Any] | None = None,
        quick_fit: bool = True,
    ) -> None:
        super().__init__(loss, pool_units=pool_units)
        self.false_alarm_rate = false_alarm_rate
        self.group_by, self.normal, self.trusted = list(group_by), normal or {}, trusted
        self.columns = list(dict.fromkeys([*group_by, *self.normal]))
        self.quick_fit = quick_fit and detector == "views"
        self.detector: Detector | None = None
        if detector != "residual":
            self.detector = ViewDetector(quick_fit) if detector == "views" else DistanceDetector()
            self.adjustable = ("false_alarm_rate",)  # type: ignore[misc]
        self.spread: Tensor
        self.group_means: Tensor
        self.register_buffer("spread", torch.zeros(0))
        self.register_buffer("group_means", torch.zeros(0))

    def held_out(self, source: Source) -> np.ndarray | None:
        return not_normal(self.normal, source)

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.target = self.only_target()
        if self.target.level != "row" or len(self.target.shape) > 2:
            raise ConfigError(
                f"'{self.target.name}' is not a curve. Try task=regression.",
                "data_loader.args.target",
            )
        self.inspection = Inspection(self.target, self.false_alarm_rate, problem, self.fitted)

    def fit(self, batches: Iterable[Batch]) -> None:
        sums: dict[tuple[Any, ...], np.ndarray] = {}

        def summed_by_group() -> Iterator[Batch]:
            for batch in batches:
                curves = self.measured(self.target, batch).astype(float)
                counted = np.stack([np.nan_to_num(curves), curves == curves], axis=1)
                for group, own in zip(self._groups(batch), counted, strict=False):
                    sums[group] = sums.get(group, 0) + own
                yield batch

        super().fit(summed_by_group())
        self.inspection.reset()
        overall = self.mean.numpy().reshape(self.shapes[0])
        means = [np.where(n > 0, total / np.maximum(n, 1), overall) for total, n in sums.values()]
        self.fitted["groups"] = [list(group) for group in sums]
        self.group_means = torch.from_numpy(np.array([*means, overall], np.float32))

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        baselines = {"mean_curve": super().baselines(batch)["mean"]}
        if self.fitted["groups"] and (groups := self._groups(batch)):
            places = {tuple(group): place for place, group in enumerate(self.fitted["groups"])}
            means = to_numpy(self.group_means)[[places.get(group, -1) for group in groups]]
            baselines["mean_curve_per_setting"] = {"prediction": means}
        return baselines

    def calibrate(self, passes: Passes, sizes: Mapping[str, int]) -> None:
        self.fitted.pop("threshold", None)
        totals, counts = np.zeros((2, *self.shapes[0]))
        for outputs in passes["train"]():
            residuals = np.abs(outputs["target"] - outputs["prediction"])
            totals += np.nansum(residuals, axis=0, dtype=float)
            counts += (~np.isnan(residuals)).sum(axis=0)
        # The mean absolute residual, as a standard deviation: a few bad parts move it little.
        spread = math.sqrt(math.pi / 2) * totals / np.maximum(counts, 1)
        spread = np.maximum(spread, SPREAD_FLOOR * np.median(spread, axis=0) + 1e-12)
        self.spread = torch.from_numpy(spread).float().to(self.mean.device)

        if self.detector:
            self.inspection.reset()  # The passes would score with it while it is refitted.
            self.inspection.screen(self.detector.learn(map(self._from_outputs, passes["train"]())))
            if "val" in passes:
                with self.inspection.paused(), torch.no_grad():
                    measured = map(self._from_outputs, passes["val"]())
                    scores = [verdict.score for verdict in streamed(self.detector, measured)]
                self.inspection.calibrate("val", to_numpy(torch.cat(scores)))
            return
        # Unseen records give an honest threshold. Training records only fill in for too few.
        wanted, tails = records_needed(self.false_alarm_rate), {}
        for split in ["val"] if sizes.get("val", 0) >= wanted else passes:
            each = [self.channel_scores(outputs).max(axis=1) for outputs in passes[split]()]
            tails[split] = tail_of(np.concatenate(each), whole=True)
        found = Threshold.of(tails, self.false_alarm_rate)
        self.fitted |= dict(
            zip(RESIDUAL_KEYS, (found.value, found.count, found.splits), strict=True)
        )

    @property
    def threshold(self) -> Threshold | None:
        """The threshold of `is_anomaly`, or None until training has ended."""
        if self.detector or "threshold" not in self.fitted:
            return self.inspection.threshold if self.detector else None
        value, count, splits = (self.fitted[key] for key in RESIDUAL_KEYS)
        return Threshold(value, self.false_alarm_rate, count, splits)

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        predicted = super().graph_outputs(output, batch)["prediction"]
        outputs = {"prediction": to_numpy(predicted)}
        if self.target.name not in batch:
            return outputs
        outputs["target"] = self.measured(self.target, batch)
        if self.detector and self.target.extent:
            outputs["extent"] = to_numpy(batch[self.target.extent])
        if not (threshold := self.threshold):  # The detector has yet to be fitted to these.
            trusted = trusted_in(batch, self.trusted)
            return outputs if trusted is None else outputs | {"trusted": trusted}
        outputs |= known_as(self.normal, batch)
        if self.detector:
            measured = self._from_outputs(outputs)
            return outputs | self.inspection.outputs(self.detector(measured), measured, batch.ids)
        by_channel = self.channel_scores(outputs)
        scores = by_channel.max(axis=1)
        outputs |= {"anomaly_score": scores, "is_anomaly": is_above(scores, threshold.value)}
        if self.target.channels:
            outputs["worst_channel"] = np.array(self.target.channels)[by_channel.argmax(axis=1)]
        return outputs

    def graph_outputs(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        outputs, target = super().graph_outputs(output, batch), self.target
        if not (threshold := self.threshold) or target.name not in batch:
            return outputs
        predicted, valid = outputs["prediction"], valid_of(target, batch)
        if self.detector:
            extent = batch[target.extent] if target.extent else None
            measured = self._measured(batch[target.name], predicted, valid, extent)
            return outputs | self.inspection.tensors(self.detector(measured), measured)
        squares = ((batch[target.name] - predicted) / self.spread).square()
        weights = torch.ones_like(squares) if valid is None else valid.to(squares.dtype)
        by_channel = ((squares * weights).sum(dim=1) / weights.sum(dim=1)).sqrt()
        scores = by_channel.amax(dim=1) if by_channel.ndim > 1 else by_channel
        outputs |= {"anomaly_score": scores, "is_anomaly": is_above(scores, threshold.value)}
        return outputs | ({"worst_channel": by_channel.argmax(dim=1)} if target.channels else {})

    def graph_labels(self) -> dict[str, Sequence[Any]]:
        return self.inspection.labels

    def cautions(self) -> list[str]:
        what = threshold_name(self.false_alarm_rate)
        return threshold.cautions(what) if (threshold := self.threshold) else []

    def findings(self, outputs: Outputs) -> list[str]:
        found = super().findings(outputs)
        if "is_anomaly" in outputs and (threshold := self.threshold):
            return [*detection_findings(outputs), threshold.finding(outputs["is_anomaly"]), *found]
        return found

    def channel_scores(self, outputs: Outputs) -> np.ndarray:
        """Return the root mean square of the standardised residuals, as (records, channels)."""
        standard = (outputs["target"] - outputs["prediction"]) / to_numpy(self.spread)
        return np.sqrt(np.nanmean(np.square(np.atleast_3d(standard)), axis=1))

    def looks(self, outputs: Outputs) -> np.ndarray:
        """Return the `LOOK` of each record, for which the detector need not run."""
        return looks(self._from_outputs(outputs))

    def _from_outputs(self, outputs: Outputs) -> Measured:
        target, predicted, extent, trusted = (
            torch.from_numpy(outputs[key]).to(self.mean.device) if key in outputs else None
            for key in ("target", "prediction", "extent", "trusted")
        )
        assert target is not None
        assert predicted is not None
        return self._measured(target, predicted, ~target.isnan(), extent)._replace(trusted=trusted)

    def _measured(
        self, target: Tensor, predicted: Tensor, valid: Tensor | None, extent: Tensor | None
    ) -> Measured:
        """A masked value counts as just what was predicted."""
        if not isinstance(self.detector, ViewDetector):
            target, predicted = target.float(), predicted.float()
        target = target if valid is None else target.where(valid, predicted)
        if target.ndim == 2:
            target, predicted = target[..., None], predicted[..., None]
        return Measured(target, extent, None, predicted, self.inspection.padded)

    def _groups(self, batch: Batch) -> list[tuple[Any, ...]]:
        """Each record's values of `group_by`. Empty if the batch lacks one of those columns."""
        if not all(name in batch for name in self.group_by):
            return []
        return list(zip(*(to_numpy(batch[name]).tolist() for name in self.group_by), strict=True))


def for_metrics_only(task: Task) -> AbstractContextManager[None]:
    """Spare a model of curves its detector for a while, since no metric depends on that."""
    return task.inspection.paused() if type(task) is Curves else nullcontext()
