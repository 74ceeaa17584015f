"""Predicting one of several classes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Batch
from trainrig.errors import ConfigError
from trainrig.tasks.base import Chart, Outputs, Problem, Tally, Task, to_numpy, valid_of

MOST_NUMERIC_CLASSES = 1000


class Classification(Task):
    """Cross-entropy over the classes of the training records.

    A record of any other class counts as misclassified, and adds nothing to the loss.
    """

    score = "accuracy"
    maximised = ("accuracy", "balanced_accuracy")
    has_class_targets = True

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.target = self.only_target()
        self.classes = np.array(problem.scales.categories(self.target.name))
        key = "data_loader.args.target"
        if len(self.classes) < 2:
            raise ConfigError(f"the training records all have the class '{self.classes[0]}'.", key)
        if self.classes.dtype.kind != "U" and len(self.classes) > MOST_NUMERIC_CLASSES:
            raise ConfigError(f"it takes {len(self.classes):,} values. Try task=regression.", key)

    @property
    def out_features(self) -> int:
        return len(self.classes)

    def fit(self, batches: Iterable[Batch]) -> None:
        codes = np.concatenate([to_numpy(self._codes(batch)) for batch in batches])
        self.fitted["most_frequent"] = int(np.bincount(codes).argmax())

    def loss(self, output: Tensor, batch: Batch) -> tuple[Tensor, float]:
        self.require_width(output)
        codes = self._codes(batch)
        total = torch.nn.functional.cross_entropy(output, codes, ignore_index=-1, reduction="sum")
        return total, float((codes >= 0).sum())

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        self.require_width(output)
        probabilities = to_numpy(output.float().softmax(dim=1))
        outputs = {"prediction": self.classes[probabilities.argmax(axis=1)]}
        if self.target.name in batch:
            outputs["target"] = to_numpy(batch[self.target.name])
        names = (f"probability_{label}" for label in self.classes)
        return outputs | dict(zip(names, probabilities.T, strict=True))

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        codes = to_numpy(self._codes(batch))
        right = (codes >= 0) & (self.classes[codes] == outputs["prediction"])
        valid = valid_of(self.target, batch)
        labelled = np.ones(len(codes), bool) if valid is None else to_numpy(valid)
        # Classes that training never saw share the first bin.
        bins, size = codes[labelled] + 1, len(self.classes) + 1
        return {"recall": (np.bincount(bins, right[labelled], size), np.bincount(bins, None, size))}

    def summarise(self, tally: Tally) -> dict[str, float]:
        right, seen = tally["recall"]
        if not seen.any():
            return {}
        return {
            "accuracy": float(right.sum() / seen.sum()),
            "balanced_accuracy": float((right[seen > 0] / seen[seen > 0]).mean()),
        }

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        label = self.classes[self.fitted["most_frequent"]]
        return {"most_frequent_class": {"prediction": np.full(len(batch.ids), label)}}

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        from trainrig.tasks import figures

        if "target" not in outputs:
            return [figures.class_counts(outputs["prediction"], self.target)]
        return [figures.confusion_matrix(outputs["target"], outputs["prediction"], self.target)]

    def _codes(self, batch: Batch) -> Tensor:
        return self.problem.scales.scale(self.target.name, batch)
