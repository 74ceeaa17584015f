"""Predicting one of several classes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainrig.config.schema import Spec
from trainrig.data import Batch, FieldBatch
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.field import is_missing
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, measured, suggestion
from trainrig.tasks.base import Chart, Outputs, Problem, Tally, Task
from trainrig.tasks.losses import ChosenLoss
from trainrig.tasks.roc import area_under, roc_auc, roc_curve

MOST_NUMERIC_CLASSES = 1000
MOST_FRACTIONAL_CLASSES = 20
MOST_CLASSES = 10_000
MOST_CURVES = 8
LOPSIDED_SHARE = 0.8
WEIGHTS_KEY = "task.args.class_weights"

Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class Classification(Task):
    """Cross-entropy, or `loss`, over the classes of the training records.

    A record of any other class counts as misclassified, and adds nothing to the loss or to
    ROC AUC. `class_weights` is `balanced`, which gives each class the same share of the loss, or
    maps classes to weights, 1 where not given. With weights, the score is balanced accuracy.
    """

    score = "accuracy"
    maximised = ("accuracy", "balanced_accuracy", "roc_auc")
    has_class_targets = True

    def __init__(
        self,
        class_weights: Literal["balanced"] | dict[Any, Weight] | None = None,
        loss: Spec | None = None,
    ) -> None:
        super().__init__()
        self.chosen_loss = ChosenLoss(loss) if loss else None
        self.class_weights = class_weights
        self._weights: Tensor | None = None
        if class_weights:
            self.score = "balanced_accuracy"

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.target = self.only_target()
        self.require_fixed_size(self.target)
        self.classes = np.array(problem.scales.categories(self.target.name))
        key = "data_loader.args.target"
        if len(self.classes) < 2:
            raise ConfigError(f"the training records all have the class '{self.classes[0]}'.", key)
        has_fractions = self.classes.dtype.kind == "f" and (self.classes % 1).any()
        most = MOST_FRACTIONAL_CLASSES if has_fractions else MOST_NUMERIC_CLASSES
        if self.classes.dtype.kind != "U" and len(self.classes) > most:
            raise ConfigError(f"it takes {len(self.classes):,} values. Try task=regression.", key)
        if isinstance(self.class_weights, Mapping):
            self._weights = _named_weights(self.class_weights, self.classes.tolist())

    @property
    def out_features(self) -> int:
        return len(self.classes)

    def fit(self, batches: Iterable[Batch]) -> None:
        codes = np.concatenate([to_numpy(self._codes(batch)) for batch in batches])
        counts = np.bincount(codes[codes >= 0], minlength=len(self.classes))
        # Checked here and not in `setup`, so that a stored model always opens.
        is_like_ids = len(counts) > MOST_NUMERIC_CLASSES and 2 * len(counts) > len(codes)
        if is_like_ids or len(counts) > MOST_CLASSES:
            raise ConfigError(
                f"it takes {len(counts):,} values in {len(codes):,} training records, which is too "
                "many for classes. Is it an id, or free text?",
                "data_loader.args.target",
            )
        self.fitted |= {"most_frequent": int(counts.argmax()), "class_counts": counts.tolist()}
        if self.class_weights == "balanced":
            self._weights = None

    def loss(self, output: Tensor, batch: Batch) -> tuple[Tensor, float]:
        self.require_width(output)
        codes, weights = self._codes(batch), self._weights_on(output.device)
        known = codes >= 0
        shares = known if weights is None else weights[codes] * known
        if self.chosen_loss is None:
            total = cross_entropy(output.float(), codes, weights, ignore_index=-1, reduction="sum")
        elif known.any():
            total = (self.chosen_loss(output[known].float(), codes[known]) * shares[known]).sum()
        else:
            total = output.sum() * 0
        return total, float(shares.sum())

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        probabilities = to_numpy(self.graph_outputs(output, batch)["probabilities"])
        outputs = {"prediction": self.classes[probabilities.argmax(axis=1)]}
        if self.target.name in batch:
            outputs["target"] = to_numpy(batch[self.target.name])
        return outputs | dict(zip(self._probability_names, probabilities.T, strict=True))

    def graph_outputs(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        self.require_width(output)
        return {"probabilities": output.float().softmax(dim=1)}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        codes = to_numpy(self._codes(batch))
        right = (codes >= 0) & (self.classes[codes] == outputs["prediction"])
        valid = valid_of(self.target, batch)
        labelled = np.ones(len(codes), bool) if valid is None else to_numpy(valid)
        # Classes that training never saw share the first bin.
        bins, size = codes[labelled] + 1, len(self.classes) + 1
        ranked = labelled & (codes >= 0)
        return {
            "recall": (np.bincount(bins, right[labelled], size), np.bincount(bins, None, size)),
            # An exact AUC needs every record's probabilities, and tuples add up by joining.
            "ranking": ((self._probabilities(outputs)[ranked],), (codes[ranked],)),
        }

    def summarise(self, tally: Tally) -> dict[str, float]:
        right, seen = tally["recall"]
        if not seen.any():
            return {}
        probabilities, codes = map(np.concatenate, tally["ranking"])
        areas = [roc_auc(probabilities[:, code], codes == code) for code in self._ranked(codes)]
        return {
            "accuracy": float(right.sum() / seen.sum()),
            "balanced_accuracy": float((right[seen > 0] / seen[seen > 0]).mean()),
        } | ({"roc_auc": float(np.mean(areas))} if areas else {})

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        label = self.classes[self.fitted["most_frequent"]]
        # It is as sure of one record as of another, so it ranks none above the rest.
        tied = dict.fromkeys(self._probability_names, np.zeros(len(batch.ids), bool))
        return {"most_frequent_class": {"prediction": np.full(len(batch.ids), label), **tied}}

    def findings(self, outputs: Outputs) -> list[str]:
        """Where one class outnumbers the rest, how the rarest one fares."""
        if "target" not in outputs:
            return []
        codes = self._codes_of(outputs["target"])
        present, counts = np.unique(codes[codes >= 0], return_counts=True)
        if len(present) < 2 or counts.max() < LOPSIDED_SHARE * counts.sum():
            return []
        common, rare = present[counts.argmax()], present[counts.argmin()]
        called = (outputs["prediction"] == self.classes[rare]) & (codes >= 0)
        area = roc_auc(self._probabilities(outputs)[codes >= 0, rare], codes[codes >= 0] == rare)
        advice = (
            "" if self.class_weights else f" To favour rare classes, set {WEIGHTS_KEY}=balanced."
        )
        return [
            f"Accuracy misleads here: {self.target.name} is {self.classes[common]} in "
            f"{counts.max() / counts.sum():.1%} of the records. Of the {counts.min():,} where it "
            f"is {self.classes[rare]}, the model finds {(called & (codes == rare)).sum():,}, with "
            f"{counted(int((called & (codes != rare)).sum()), 'false alarm')} and a ROC AUC of "
            f"{measured(area)}.{advice}"
        ]

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        from trainrig.tasks import figures

        if "target" not in outputs or is_missing(outputs["target"]).all():
            return [figures.class_counts(outputs["prediction"], self.target)]
        charts = [figures.confusion_matrix(outputs["target"], outputs["prediction"], self.target)]
        codes = self._codes_of(outputs["target"])
        probabilities, codes = self._probabilities(outputs)[codes >= 0], codes[codes >= 0]
        ranked = sorted(self._ranked(codes), key=np.bincount(codes).__getitem__)
        curves = []
        for code in sorted(ranked[:MOST_CURVES]):
            curve = roc_curve(probabilities[:, code], codes == code)
            curves.append((self.classes[code], curve / curve[:, -1:], area_under(curve)))
        return charts + ([figures.roc_curves(curves, len(ranked), self.target)] if curves else [])

    @property
    def _probability_names(self) -> list[str]:
        return [f"probability_{label}" for label in self.classes]

    def _probabilities(self, outputs: Outputs) -> np.ndarray:
        """(records, classes)"""
        return np.stack([outputs[name] for name in self._probability_names], axis=1)

    def _ranked(self, codes: np.ndarray) -> list[int]:
        """The classes that have a ROC curve. Of two, the first's only mirrors the second's."""
        present = np.unique(codes).tolist()
        return [] if len(present) < 2 else [1] if len(self.classes) == 2 else present

    def _weights_on(self, device: torch.device) -> Tensor | None:
        if self._weights is None and self.class_weights == "balanced":
            counts = np.array(self.fitted["class_counts"])
            shares = np.maximum(counts, 1) * np.count_nonzero(counts) / counts.sum()
            self._weights = torch.tensor(1 / shares, dtype=torch.float32)
        if self._weights is not None:
            self._weights = self._weights.to(device)
        return self._weights

    def _codes_of(self, labels: np.ndarray) -> np.ndarray:
        return to_numpy(self._codes(FieldBatch(range(len(labels)), {self.target.name: labels})))

    def _codes(self, batch: Batch) -> Tensor:
        return self.problem.scales.scale(self.target.name, batch)


def _named_weights(given: Mapping[Any, float], classes: Sequence[Any]) -> Tensor:
    weights = torch.ones(len(classes))
    for name, weight in given.items():
        weights[_find_class(str(name), classes)] = weight
    if not weights.any():
        raise ConfigError(f"all classes ({listed(classes)}) have the weight 0.", WEIGHTS_KEY)
    return weights


def _find_class(name: str, classes: Sequence[Any]) -> int:
    """A config's keys may have become text on the way, so `true` and `1` both name True."""
    spellings = [str(label) for label in classes]
    if name in spellings:
        return spellings.index(name)
    if len(alike := [n for n, s in enumerate(spellings) if s.casefold() == name.casefold()]) == 1:
        return alike[0]
    with suppress(ValueError):
        return classes.index(float({"true": "1", "false": "0"}.get(name.casefold(), name)))
    advice = suggestion(name, spellings)
    raise ConfigError(f"no training record has the class '{name}'. {advice}", WEIGHTS_KEY)
