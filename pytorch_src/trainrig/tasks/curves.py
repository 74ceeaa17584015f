"""Predicting the curve that a record should show, and scoring its departure from it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor

from trainrig.config import Spec
from trainrig.data import Batch, Source
from trainrig.data.batch import to_numpy, valid_of
from trainrig.errors import ConfigError
from trainrig.tasks.anomaly.detector import Detector, records_needed
from trainrig.tasks.anomaly.inspection import Inspection, Measured, flagged, too_few
from trainrig.tasks.base import Chart, Outputs, Problem
from trainrig.tasks.hooks import Listing
from trainrig.tasks.regression import Regression

SPREAD_FLOOR = 0.05
"""As a share of the channel's median spread: a row that never varied must not decide the score."""


class Curves(Regression):
    """Regression of a (rows, channels) curve, with an anomaly score for each measured one.

    With `detector="distances"` the detector of `Anomaly` judges the residual curve. With `residual`
    each residual is divided by the spread of the training residuals at its row and channel, and
    the score is the root mean square of that over the worst channel: near 1 for an ordinary
    record. `is_anomaly` is true above the score that `false_alarm_rate` of ordinary records
    exceed. `group_by` names the columns whose combinations have a mean curve each, as a baseline.
    """

    def __init__(
        self,
        false_alarm_rate: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.01,
        group_by: Sequence[str] = (),
        detector: Literal["residual", "distances"] = "residual",
        loss: Spec | None = None,
    ) -> None:
        super().__init__(loss)
        self.false_alarm_rate = false_alarm_rate
        self.columns = list(group_by)
        self.detector = Detector() if detector == "distances" else None
        if self.detector:
            self.adjustable = ("false_alarm_rate",)  # type: ignore[misc]
        self.spread: Tensor
        self.group_means: Tensor
        self.register_buffer("spread", torch.zeros(0))
        self.register_buffer("group_means", torch.zeros(0))

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.target = self.only_target()
        if self.target.level != "row" or len(self.target.shape) > 2:
            raise ConfigError(
                f"'{self.target.name}' is not a curve. Try task=regression.",
                "data_loader.args.target",
            )

    def fit(self, batches: Iterable[Batch]) -> None:
        sums: dict[tuple[Any, ...], np.ndarray] = {}

        def summed_by_group() -> Iterator[Batch]:
            for batch in batches:
                curves = self.measured(self.target, batch).astype(float)
                for group, curve in zip(self._groups(batch), curves, strict=False):
                    sums[group] = sums.get(group, 0) + np.stack(
                        [np.nan_to_num(curve), curve == curve]
                    )
                yield batch

        super().fit(summed_by_group())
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

    def calibrate(
        self, passes: Mapping[str, Callable[[], Iterable[Outputs]]], sizes: Mapping[str, int]
    ) -> None:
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
            self._fit_detector(self.detector, passes)
            return
        # Unseen records give an honest threshold. Training records only fill in for too few.
        wanted = records_needed(self.false_alarm_rate)
        splits = ["val"] if sizes.get("val", 0) >= wanted else list(passes)
        scores = np.sort(np.concatenate([self._scores(o) for s in splits for o in passes[s]()]))
        rank = math.ceil((len(scores) + 1) * (1 - self.false_alarm_rate))
        self.fitted |= {
            "threshold": float(scores[min(rank, len(scores)) - 1]),
            "threshold_records": len(scores),
            "threshold_splits": splits,
        }

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        outputs = super().decode(output, batch)
        if "target" not in outputs:
            return outputs
        if self.detector and self.target.extent:
            outputs["extent"] = to_numpy(batch[self.target.extent])
        if inspection := self._inspection:
            outputs |= inspection.outputs(inspection.tensors(self._from_outputs(outputs)))
        elif "threshold" in self.fitted:
            scores = self._scores(outputs)
            outputs |= {"anomaly_score": scores, "is_anomaly": scores > self.fitted["threshold"]}
            if self.target.channels:
                worst = self._channel_scores(outputs).argmax(axis=1)
                outputs["worst_channel"] = np.array(self.target.channels)[worst]
        return outputs

    def graph_outputs(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        outputs, target = super().graph_outputs(output, batch), self.target
        if (inspection := self._inspection) and target.name in batch:
            extent = batch[target.extent] if target.extent else None
            valid = valid_of(target, batch)
            outputs |= inspection.tensors(
                _measured(batch[target.name], outputs["prediction"], valid, extent)
            )
        elif "threshold" in self.fitted and target.name in batch:
            outputs |= self._residual_verdicts(batch, outputs["prediction"])
        return outputs

    def graph_labels(self) -> dict[str, Sequence[Any]]:
        return {"worst_channel": self.target.channel_names}

    def keep(self, outputs: Outputs, batch: Batch) -> Outputs:
        if (inspection := self._inspection) and "target" in outputs:
            return outputs | inspection.drawings(self._from_outputs(outputs))
        return outputs

    def cautions(self) -> list[str]:
        if inspection := self._inspection:
            return inspection.cautions()
        records = self.fitted.get("threshold_records")
        return too_few(records, self.false_alarm_rate) if records and not self.detector else []

    def findings(self, outputs: Outputs) -> list[str]:
        found = super().findings(outputs)
        if "is_anomaly" not in outputs:
            return found
        if inspection := self._inspection:
            return [*found, inspection.finding(outputs)]
        threshold, *rest = (self.fitted[f"threshold{key}"] for key in ("", "_records", "_splits"))
        return [*found, flagged(outputs["is_anomaly"], threshold, self.false_alarm_rate, *rest)]

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        from trainrig.tasks import curve_figures
        from trainrig.tasks.anomaly import figures

        spread = to_numpy(self.spread)
        if "anomaly_score" not in outputs:
            return [curve_figures.expected_curves(ids, outputs["prediction"], spread, self.target)]
        if self.detector:
            return super().charts(ids, outputs)
        worst = self._channel_scores(outputs).argmax(axis=1)
        return [
            curve_figures.most_anomalous(ids, outputs, worst, spread, self.target),
            figures.scores(ids, outputs, self.fitted["threshold"], when=None),
            *super().charts(ids, outputs),
        ]

    def details(
        self, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> list[Chart | Listing]:
        from trainrig.tasks.anomaly.report import details

        if (inspection := self._inspection) and "anomaly_score" in outputs:
            return details(inspection, source, ids, outputs)
        return []

    @property
    def _inspection(self) -> Inspection | None:
        """None with the residual score, and until training has ended."""
        if not (self.detector and self.detector.is_fitted):
            return None
        return Inspection.of(self.detector, self.target, self.false_alarm_rate, self.problem)

    def _fit_detector(
        self, detector: Detector, passes: Mapping[str, Callable[[], Iterable[Outputs]]]
    ) -> None:
        detector.reset()  # The passes would score with it while it is refitted.
        detector.fit((self._from_outputs(o).features(), None) for o in passes["train"]())
        if "val" in passes:
            detector.calibrate(outputs["anomaly_score"] for outputs in passes["val"]())

    def _from_outputs(self, outputs: Outputs) -> Measured:
        target, predicted, extent = (
            torch.from_numpy(outputs[key]).to(self.mean.device) if key in outputs else None
            for key in ("target", "prediction", "extent")
        )
        assert target is not None
        assert predicted is not None
        return _measured(target, predicted, ~target.isnan(), extent)

    def _channel_scores(self, outputs: Outputs) -> np.ndarray:
        """The root mean square of the standardised residuals, as (records, channels)."""
        standard = (outputs["target"] - outputs["prediction"]) / to_numpy(self.spread)
        return np.sqrt(np.nanmean(np.square(np.atleast_3d(standard)), axis=1))

    def _residual_verdicts(self, batch: Batch, predicted: Tensor) -> dict[str, Tensor]:
        """What `decode` makes of `_channel_scores`, in tensor operations."""
        squares = ((batch[self.target.name] - predicted) / self.spread).square()
        valid = valid_of(self.target, batch)
        weights = torch.ones_like(squares) if valid is None else valid.to(squares.dtype)
        by_channel = ((squares * weights).sum(dim=1) / weights.sum(dim=1)).sqrt()
        scores = by_channel.amax(dim=1) if by_channel.ndim > 1 else by_channel
        found = {"anomaly_score": scores, "is_anomaly": scores > self.fitted["threshold"]}
        return found | ({"worst_channel": by_channel.argmax(dim=1)} if self.target.channels else {})

    def _scores(self, outputs: Outputs) -> np.ndarray:
        return self._channel_scores(outputs).max(axis=1)

    def _groups(self, batch: Batch) -> list[tuple[Any, ...]]:
        """Each record's values of `group_by`. Empty if the batch lacks one of those columns."""
        if not all(name in batch for name in self.columns):
            return []
        return list(zip(*(to_numpy(batch[name]).tolist() for name in self.columns), strict=True))


def _measured(
    target: Tensor, predicted: Tensor, valid: Tensor | None, extent: Tensor | None
) -> Measured:
    """A masked value counts as just what was predicted."""
    target, predicted = target.float(), predicted.float()
    target = target if valid is None else target.where(valid, predicted)
    if target.ndim == 2:
        target, predicted = target[..., None], predicted[..., None]
    return Measured(target, extent, None, predicted)
