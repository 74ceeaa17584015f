"""Learning what normal records look like, and flagging those that differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from torch import Tensor

from trainrig.data import Batch, Field, Source
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.field import is_missing, windowing_of
from trainrig.data.record_table import BAD, GOOD, VERDICT, matching_rows
from trainrig.data.windows import BASELINE, END, RECORDING, START, WindowSource, baselines_in
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed
from trainrig.models.detector.base import Detector
from trainrig.models.detector.features import Measured, Places
from trainrig.models.detector.model import ViewDetector
from trainrig.models.detector.recordings import WindowDetector
from trainrig.scalers import AffineScaler
from trainrig.tasks.base import Outputs, Problem, Tally, Task
from trainrig.tasks.events import WindowInspection, event_metrics, events_in
from trainrig.tasks.hooks import Exportable, Passes
from trainrig.tasks.inspection import (
    FAULT,
    KNOWN,
    NORMAL,
    Inspection,
    detection_counts,
    detection_findings,
    detection_metrics,
    trusted_in,
)
from trainrig.tasks.threshold import Threshold, places_of

INPUTS_KEY = "data_loader.args.inputs"
CALIBRATING = ("anomaly_score", RECORDING, START, END)


class Anomaly(Task, Exportable):
    """Flags the records that the model, a detector, scores unlike normal ones. It needs no target.

    `normal` holds conditions as `where` does. The other records are known faults, which never
    train and are always tested. Curves among the inputs are judged, and columns are process
    parameters that decide what is normal. Without a curve, the columns themselves are judged.
    `is_anomaly` is true above the score that `false_alarm_rate` of normal records exceed.
    `trusted` names the ids of good records, so that they and their groups are no suspects.
    `steady_columns` keeps a table's ordinary tails and rare categories from passing as faults.
    """

    score = "roc_auc"
    maximised = ("roc_auc", "faults_caught")
    needs_target = False
    adjustable = ("false_alarm_rate", "normal")

    def __init__(
        self,
        normal: dict[str, Any] | None = None,
        false_alarm_rate: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.01,
        trusted: Sequence[int | str] = (),
        steady_columns: bool = True,
    ) -> None:
        super().__init__()
        self.normal, self.false_alarm_rate = normal or {}, false_alarm_rate
        self.columns, self.trusted, self.steady_columns = self.normal, trusted, steady_columns

    def held_out(self, source: Source) -> np.ndarray | None:
        return not_normal(self.normal, source)

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        if columns := [field.name for field in problem.targets if field.level != "row"]:
            raise ConfigError(
                f"task=anomaly needs no target. To tell normal records from known faults, set "
                f"'{NORMAL_KEY}={{{columns[0]}: VALUE}}'.",
                "data_loader.args.target",
            )
        fields = [*problem.inputs, *problem.targets]
        self.curves = [f for f in fields if f.level == "row" and len(f.shape) <= 2]
        self.scalars = [field for field in fields if not field.shape]
        if others := [f.name for f in fields if f not in (*self.curves, *self.scalars)]:
            raise ConfigError(f"it takes curves and columns, not {listed(others)}.", "task")
        if labels := [field.name for field in self.scalars if field.name in self.normal]:
            raise ConfigError(f"'{labels[0]}' gives the answer away ({NORMAL_KEY}).", INPUTS_KEY)
        if len({field.shape[0] for field in self.curves}) > 1:
            raise ConfigError("the curves need one length. Set it.", "data_loader.args.length")
        self.windowing = windowing_of(self.curves)
        kind = WindowInspection if self.windowing else Inspection
        self.inspection = kind(self._judged(), self.false_alarm_rate, problem, self.fitted)

    @property
    def out_features(self) -> None:
        """A network would have nothing to learn from, so one that needs sizes is refused."""
        return None

    def fit(self, batches: Iterable[Batch]) -> None:
        self.inspection.reset()
        if isinstance(self.problem.model, ViewDetector):
            self.problem.model.steady_columns = self.steady_columns

    def calibrate(self, passes: Passes, sizes: Mapping[str, int]) -> None:
        """Training records count by their left-out scores, if the model has given those."""
        for split, outputs in passes.items():
            if split == "val" or not (self.inspection.threshold or "val" in passes):
                parts = [{n: part[n] for n in CALIBRATING if n in part} for part in outputs()]
                scores = np.concatenate([part["anomaly_score"] for part in parts])
                if isinstance(self.inspection, WindowInspection):
                    self.inspection.calibrate_on(split, scores, places_of(parts))
                else:
                    self.inspection.calibrate(split, scores)

    def model_inputs(self, batch: Batch) -> list[Measured]:
        measured = self._measured(batch)
        is_fitted = self.inspection.threshold  # Only a fit asks who is trusted.
        if not is_fitted and (trusted := trusted_in(batch, self.trusted)) is not None:
            measured = measured._replace(trusted=torch.tensor(trusted))
        return [measured]

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, float]:
        """There is none, since nothing is trained by steps."""
        return torch.zeros(()), 0

    def graph_outputs(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        return self.inspection.tensors(output, self._measured(batch))

    def graph_labels(self) -> dict[str, Sequence[Any]]:
        return self.inspection.labels

    def decode(self, output: Any, batch: Batch) -> Outputs:
        outputs = self.inspection.outputs(output, self._measured(batch), batch.ids)
        return outputs | known_as(self.normal, batch)

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        # An exact AUROC needs every record's score, and tuples add up by joining.
        verdicts = {
            name: outputs[name] for name in ("anomaly_score", "is_anomaly") if name in outputs
        }
        return {"verdicts": ((verdicts | known_as(self.normal, batch),), 0)}

    def summarise(self, tally: Tally) -> dict[str, float]:
        parts = tally["verdicts"][0]
        return detection_metrics({n: np.concatenate([p[n] for p in parts]) for n in parts[0]})

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        if not isinstance(detector := self.problem.model, Detector):
            return {}
        distance = detector.from_mean(self._measured(batch))
        return {"distance_from_the_mean": {"anomaly_score": to_numpy(distance)}}

    def cautions(self) -> list[str]:
        return self.inspection.cautions()

    def metrics_per_sample(self, source: Source, outputs: Outputs) -> dict[str, float]:
        return (
            event_metrics(source, self.normal, outputs) if isinstance(source, WindowSource) else {}
        )

    def findings(self, outputs: Outputs) -> list[str]:
        if self.windowing:
            recordings = events_in(outputs, self.windowing.stride)[RECORDING]
            every = counted(len(np.unique(outputs[RECORDING])), "recording")
            events = f"Events: {len(recordings):,}, in {len(np.unique(recordings)):,} of {every}."
            return [f"{events} {self._threshold.finding(outputs['is_anomaly'])}"]
        return [*detection_findings(outputs), self._threshold.finding(outputs["is_anomaly"])]

    def write_summary(
        self, folder: Path, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> dict[str, Any]:
        point = {"false_alarm_rate": self.false_alarm_rate, "threshold": self._threshold.value}
        return point | {"counts": detection_counts(outputs)}

    @property
    def _threshold(self) -> Threshold:
        assert self.inspection.threshold, "A saved model is calibrated."
        return self.inspection.threshold

    def _judged(self) -> Field:
        """All that is judged, as one field of (rows, channels)."""
        names: list[str] = []
        units: list[str] = []
        for field in self.curves or self.scalars:
            prefix = f"{field.name}." if len(self.curves) > 1 and field.channels else ""
            repeats = len(self.problem.scales.categories(field.name) or [0])
            names += [prefix + name for name in field.channel_names] * repeats
            units += [field.unit_of(channel) for channel in range(field.channel_count)] * repeats
        first = self.curves[0] if self.curves else Field("", shape=(1,), level="row")
        shape = (first.shape[0], len(names))
        return replace(first, shape=shape, channels=tuple(names), units=tuple(units))

    def _measured(self, batch: Batch) -> Measured:
        table = [self._as_columns(field, batch).to(self._dtype) for field in self.scalars]
        parameters = torch.cat(table, dim=1) if table else None
        if not self.curves:
            return Measured(torch.cat(table, dim=1)[:, None])
        curves = []
        for field in self.curves:
            values, valid = batch[field.name].to(self._dtype), valid_of(field, batch)
            values = values if valid is None else values.where(valid, 0)
            curves.append(values if field.has_channel_axis else values[..., None])
        extent = batch[name] if (name := self.curves[0].extent) else None
        found = Measured(torch.cat(curves, dim=2), extent, parameters, None, self.inspection.padded)
        return self._placed(found, batch) if self.windowing and RECORDING in batch else found

    def _placed(self, measured: Measured, batch: Batch) -> Measured:
        """Add where the windows lie. Another detector gets them less their baseline's mean."""
        places = Places(*(to_numpy(batch[n]) for n in (RECORDING, START, BASELINE) if n in batch))
        if BASELINE not in batch or isinstance(self.problem.model, WindowDetector):
            return measured._replace(places=places)
        baselines, owners = baselines_in(batch)
        levels = np.stack([baseline.mean(axis=0, dtype=float) for baseline in baselines])[owners]
        curves = measured.curves - torch.from_numpy(levels[:, None]).to(measured.curves)
        return measured._replace(curves=curves, places=places)

    @property
    def _dtype(self) -> torch.dtype:
        is_exact = isinstance(self.problem.model, ViewDetector | WindowDetector)
        return torch.float64 if is_exact else torch.float32

    def _as_columns(self, field: Field, batch: Batch) -> Tensor:
        """Return (records, 1) for a number, or (records, categories) of booleans."""
        scales = self.problem.scales
        scaler = scales.by_name[field.name]
        if isinstance(self.problem.model, ViewDetector) and isinstance(scaler, AffineScaler):
            # It finds robust scales itself, where one wild value in training spoils a scaler's.
            values, valid = batch[field.name].double(), valid_of(field, batch)
            return (values if valid is None else values.where(valid, scaler.offset))[:, None]
        scaled = scales.scale(field.name, batch)[:, None]
        if categories := scales.categories(field.name):
            return scaled == torch.arange(len(categories), device=scaled.device)
        return scaled


NORMAL_KEY = "task.args.normal"


def not_normal(normal: Mapping[str, Any], source: Source) -> np.ndarray | None:
    """Return a mask of the records that must not train a detector, or None if nothing says."""
    if VERDICT not in source.columns:
        return _failing(normal, source) if normal else None
    # Data that has feedback needs no labels of its own.
    verdicts = source.columns[VERDICT]
    if normal and all(name in source.columns for name in normal):
        return np.where(verdicts == 0, _failing(normal, source), verdicts == BAD)
    return verdicts == BAD


def known_as(normal: Mapping[str, Any], batch: Batch) -> Outputs:
    """Return the output `KNOWN`, by each record's feedback or else its labels, if there are any."""
    known = _labelled(normal, batch)
    if VERDICT in batch:
        verdicts, others = to_numpy(batch[VERDICT]), "" if known is None else known
        known = np.where(verdicts == GOOD, NORMAL, np.where(verdicts == BAD, FAULT, others))
    return {} if known is None else {KNOWN: known}


def _failing(normal: Mapping[str, Any], source: Source) -> np.ndarray:
    absent = [name for name in normal if name not in source.columns]
    if absent and (cause := source.explain_missing(absent[0])):
        raise ConfigError(cause, NORMAL_KEY)
    columns = source.deciding(normal)
    is_normal = matching_rows(normal, columns, len(source), key=NORMAL_KEY)
    if not is_normal.any():
        raise ConfigError(f"none of {counted(len(source), source.noun)} meets it.", NORMAL_KEY)
    if source.windowing:  # Recordings of ordinary operation often come without labels.
        is_normal |= np.all([is_missing(columns[name]) for name in normal], axis=0)
    return ~is_normal


def _labelled(normal: Mapping[str, Any], batch: Batch) -> np.ndarray | None:
    """A record with an empty cell is unknown."""
    if not normal or not all(name in batch for name in normal):
        return None
    columns = {name: to_numpy(batch[name]) for name in normal}
    known = np.full(len(batch.ids), "", f"U{len(NORMAL)}")
    is_given = ~np.any([is_missing(values) for values in columns.values()], axis=0)
    if is_given.any():
        passes = matching_rows(normal, columns, len(known), key=NORMAL_KEY, strict=False)
        known[is_given] = np.where(passes, NORMAL, FAULT)[is_given]
    return known
