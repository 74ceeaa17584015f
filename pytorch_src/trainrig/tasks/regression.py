"""Predicting numbers: scalars or arrays, one target or several."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from trainrig.config.schema import Spec
from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy, valid_of
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, measured
from trainrig.tasks.base import Chart, Outputs, Problem, Tally, Task
from trainrig.tasks.losses import ChosenLoss
from trainrig.terminal import log

FEW_VALUES = 10


class Regression(Task):
    """Squared error, or `loss`, on the scaled targets. Metrics are in the data's units.

    With several targets, outputs and metrics carry each one's name, as in `mae_width`; plain
    `mae` is that of the first.
    """

    score = "mae"

    def __init__(self, loss: Spec | None = None) -> None:
        super().__init__()
        self.chosen_loss = ChosenLoss(loss) if loss else None

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.targets = problem.targets
        for target in self.targets:
            self.require_fixed_size(target)
            if problem.scales.categories(target.name) is not None:
                raise ConfigError(
                    f"'{target.name}' holds categories. Try task=classification.",
                    "data_loader.args.target",
                )
        self.shapes = [tuple(size or 0 for size in target.shape) for target in self.targets]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.mean: Tensor
        self.register_buffer("mean", torch.zeros(sum(self.sizes), dtype=torch.float64))

    @property
    def out_features(self) -> int:
        return sum(self.sizes)

    def fit(self, batches: Iterable[Batch]) -> None:
        totals, counts = np.zeros((2, self.out_features))
        labels: set[float] = set()
        for batch in batches:
            values = np.hstack(
                [self.measured(t, batch).reshape(len(batch.ids), -1) for t in self.targets]
            )
            if self._may_be_classes and len(labels) <= FEW_VALUES:
                labels.update(values.ravel().tolist())
            totals += np.nansum(values, axis=0, dtype=float)
            counts += (~np.isnan(values)).sum(axis=0)
        self.mean = torch.from_numpy(totals / np.maximum(counts, 1))
        if 0 < len(labels) <= min(FEW_VALUES, counts[0] / 4):
            log.warning(
                f"'{self.targets[0].name}' takes only {counted(len(labels), 'whole value')}. If "
                "those are classes, set task=classification."
            )

    def loss(self, output: Tensor, batch: Batch) -> tuple[Tensor, float]:
        totals, count = [], 0.0
        for target, size, predicted in zip(
            self.targets, self.sizes, self._flat(output), strict=True
        ):
            scaled, valid = self.problem.scales.scale(target.name, batch), valid_of(target, batch)
            if valid is not None:  # The scaled target is 0 there too.
                predicted = predicted * valid.expand_as(scaled).reshape(-1, size)
            if self.chosen_loss is None:
                totals.append(mse_loss(predicted, scaled.reshape(-1, size), reduction="sum") / size)
            else:
                totals.append(self.chosen_loss(predicted, scaled.reshape(-1, size)).sum())
            count += scaled.shape[0] if valid is None else float(valid.sum()) / valid[0].numel()
        return sum(totals[1:], totals[0]), count

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        predicted, outputs = self.graph_outputs(output, batch), {}
        for target in self.targets:
            key = self._key("prediction", target)
            outputs[key] = to_numpy(predicted[key])
            if target.name in batch:
                outputs[self._key("target", target)] = self.measured(target, batch)
        return outputs

    def graph_outputs(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {
            self._key("prediction", target): self.problem.scales.unscale(target.name, scaled)
            for target, scaled in zip(self.targets, self._split(output), strict=True)
        }

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        tally: Tally = {}
        for target in self.targets:
            errors = outputs[self._key("prediction", target)] - self.measured(target, batch)
            if (valid := valid_of(target, batch)) is not None:
                errors = errors[np.broadcast_to(to_numpy(valid), errors.shape)]
            for metric, operation in (("mae", np.abs), ("rmse", np.square)):
                total = operation(errors, out=errors).sum()
                tally[self._key(metric, target)] = (float(total), errors.size)
        return {name: tally[self._key(name, self.targets[0])] for name in ("mae", "rmse")} | tally

    def summarise(self, tally: Tally) -> dict[str, float]:
        means = super().summarise(tally)
        return {k: math.sqrt(v) if k.startswith("rmse") else v for k, v in means.items()}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        means = self._split(self.mean.expand(len(batch.ids), -1))
        keys = (self._key("prediction", target) for target in self.targets)
        return {"mean": dict(zip(keys, map(to_numpy, means), strict=True))}

    def unit_of(self, metric: str) -> str:
        named = [target for target in self.targets if metric.partition("_")[2] == target.name]
        return (named or self.targets)[0].unit if metric.startswith(("mae", "rmse")) else ""

    def findings(self, outputs: Outputs) -> list[str]:
        if len(self.targets) == 1 or self._key("target", self.targets[0]) not in outputs:
            return []
        each = []
        for target in self.targets:
            errors = outputs[self._key("prediction", target)] - outputs[self._key("target", target)]
            if len(known := np.abs(errors[~np.isnan(errors)])):
                each.append(f"{target.name} {measured(known.mean(), target.unit)}")
        first = self.targets[0].name
        return [f"mae by target: {listed(each)}. The score is that of {first}."] if each else []

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        from trainrig.tasks import figures

        return [
            figures.parity(outputs[key], outputs[self._key("prediction", target)], target)
            if (key := self._key("target", target)) in outputs
            else figures.histogram(outputs[self._key("prediction", target)], target)
            for target in self.targets
        ]

    @staticmethod
    def measured(target: Field, batch: Batch) -> np.ndarray:
        """The target's values, with NaN where they are masked."""
        values, valid = to_numpy(batch[target.name]), valid_of(target, batch)
        return values if valid is None else np.where(to_numpy(valid), values, np.nan)

    @property
    def _may_be_classes(self) -> bool:
        return self.shapes == [()] and np.dtype(self.targets[0].dtype).kind in "biu"

    def _key(self, stem: str, target: Field) -> str:
        return stem if len(self.targets) == 1 else f"{stem}_{target.name}"

    def _flat(self, output: Tensor) -> Sequence[Tensor]:
        """The model's output as (batch, size) for each target. A series may come channels first."""
        self.require_width(output)
        if output.ndim > 2:
            output = output.movedim(1, -1).flatten(1)
        elif output.ndim == 1:
            output = output[:, None]
        return [output] if len(self.sizes) == 1 else output.split(self.sizes, dim=1)

    def _split(self, output: Tensor) -> list[Tensor]:
        parts = zip(self._flat(output), self.shapes, strict=True)
        return [part.reshape(-1, *shape) for part, shape in parts]
