"""Predicting classes and numbers together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainrig.config.schema import Spec
from trainrig.data import Batch, FieldBatch, Source
from trainrig.data.field import is_missing
from trainrig.errors import ConfigError
from trainrig.formatting import listed, suggestion
from trainrig.tasks.base import Outputs, Problem, Tally, Task
from trainrig.tasks.classification import Classification, Weight
from trainrig.tasks.head import merged, require_width
from trainrig.tasks.hooks import Exportable, Passes, unit_of
from trainrig.tasks.regression import Regression
from trainrig.tasks.scores import stated
from trainrig.tasks.threshold import Share


class Multi(Task, Exportable):
    """A `Classification` or a `Regression` for each target, each on its part of the output.

    Text holds classes. So do the targets in `classes`: by default, booleans and columns of 0 and 1.
    The loss has a term for each target, times its entry in `weights`; `loss` is that of the
    numbers. Outputs and metrics carry the target's name, and the score is that of the first.
    """

    adjustable = ("coverage",)

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        weights: dict[str, Weight] | None = None,
        coverage: Share | None = None,
        calibrated: bool = False,
        loss: Spec | None = None,
        adaptive: bool = True,
    ) -> None:
        super().__init__()
        self.classes, self.weights = classes, weights or {}
        self.coverage, self.calibrated, self.number_loss = coverage, calibrated, loss
        self.adaptive = adaptive

    def class_targets(self, targets: Sequence[str], source: Source) -> list[str]:
        """Return the targets that need a category scaler. Text has one in any case."""
        _require_targets(self.classes or (), targets, "task.args.classes")
        if self.classes is not None:
            return list(self.classes)
        columns = {name: source.columns[name] for name in targets if name in source.columns}
        return [
            name
            for name, values in columns.items()
            if values.dtype.kind in "biu" and np.isin(values, (0, 1)).all()
        ]

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        _require_targets(self.weights, [t.name for t in problem.targets], "task.args.weights")
        self.by_target: dict[str, Classification | Regression] = {}
        for target in problem.targets:
            is_class = problem.scales.categories(target.name) is not None
            head = self.by_target[target.name] = (
                Classification(calibrated=self.calibrated)
                if is_class
                else Regression(self.number_loss, self.coverage, adaptive=self.adaptive)
            )
            head.names_its_targets = True
            head.fitted = self.fitted[target.name] = dict(self.fitted.get(target.name, {}))
            head.setup(replace(problem, targets=[target]))
        heads = list(self.by_target.values())
        self.heads = nn.ModuleList(heads)
        self.score = heads[0].score
        self.maximised = [name for head in heads for name in head.maximised]  # type: ignore[misc]

    def fit(self, batches: Iterable[Batch]) -> None:
        wanted = {n for t in self.problem.targets for n in (t.name, t.mask or f"{t.name}_mask")}
        targets = [FieldBatch(b.ids, {n: b[n] for n in wanted if n in b}) for b in batches]
        for head in self.by_target.values():
            head.fit(targets)

    def calibrate(self, passes: Passes, sizes: Mapping[str, int]) -> None:
        for head in self.by_target.values():
            head.calibrate(passes, sizes)

    def loss(self, output: Tensor, batch: Batch) -> tuple[dict[str, Tensor], float]:
        terms = {
            name: self.weights.get(name, 1) * head.loss(part, batch)[0]
            for name, (head, part) in zip(self.by_target, self._parts(output), strict=True)
        }
        return terms, len(output)

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        return merged(head.decode(part, batch) for head, part in self._parts(output))

    def graph_outputs(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        return merged(head.graph_outputs(part, batch) for head, part in self._parts(output))

    def graph_labels(self) -> dict[str, Sequence[Any]]:
        return merged(head.graph_labels() for head in self.by_target.values())

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        return merged(head.tally(outputs, batch) for head in self.by_target.values())

    def summarise(self, tally: Tally) -> dict[str, float]:
        return merged(head.summarise(tally) for head in self.by_target.values())

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        each = (found for h in self.by_target.values() for found in h.baselines(batch).values())
        return {"mean_or_most_frequent_class": merged(each)}

    def unit_of(self, metric: str) -> str:
        return next(filter(None, (unit_of(head, metric) for head in self.by_target.values())), "")

    def cautions(self) -> list[str]:
        return [caution for head in self.by_target.values() for caution in head.cautions()]

    def findings(self, outputs: Outputs) -> list[str]:
        scores = []
        for name, head in self.by_target.items():
            if (targets := outputs.get(f"target_{name}")) is not None:
                values = {name: targets, f"{name}_mask": ~is_missing(targets)}
                tally = head.tally(outputs, FieldBatch(range(len(targets)), values))
                if (score := head.summarise(tally).get(head.score)) is not None:
                    scores.append(stated(head, head.score, score))
        found = [finding for head in self.by_target.values() for finding in head.findings(outputs)]
        return [f"By target: {listed(scores)}."] * bool(scores) + found

    def _parts(self, output: Tensor) -> Iterator[tuple[Classification | Regression, Tensor]]:
        require_width(self, output)
        heads = self.by_target.values()
        parts = output.reshape(output.shape[0], -1).split([h.out_features for h in heads], dim=1)
        return zip(heads, parts, strict=True)


def _require_targets(names: Iterable[str], known: Sequence[str], key: str) -> None:
    if others := [name for name in names if name not in known]:
        raise ConfigError(f"not a target: {listed(others)}. {suggestion(others[0], known)}", key)
