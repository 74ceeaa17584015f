"""Predicting one of several classes, and naming the classes that look misspelt."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainrig.config.schema import Spec
from trainrig.data import Batch, FieldBatch, Loader
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.field import is_missing
from trainrig.errors import ConfigError
from trainrig.formatting import counted, fraction, listed, percent
from trainrig.scalers import as_whole, warn_of_alike
from trainrig.tasks.base import Outputs, Problem, Tally
from trainrig.tasks.head import Head, require_width
from trainrig.tasks.hooks import Passes
from trainrig.tasks.threshold import (
    OperatingPoint,
    Share,
    find_class,
    fit_temperature,
    places_of,
    roc_auc,
    softmax,
)
from trainrig.terminal import log

MOST_LABELS_COMPARED = 40
_WORD = re.compile(r"[^\W\d_]+|-?\d+(?:\W\d+)*|^-|-$|[^\s_.,;:/'-]")
"""The parts of a label that tell it from others, which punctuation between words does not."""

MOST_NUMERIC_CLASSES = 1000
MOST_FRACTIONAL_CLASSES = 20
MOST_CLASSES = 10_000
LOPSIDED_SHARE = 0.8
SMALLEST_FLOAT32 = 1e-45
WEIGHTS_KEY = "task.args.class_weights"

Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class Classification(Head):
    """Cross-entropy, or `loss`, over the classes of the training records.

    A record of any other class counts as misclassified, and adds nothing to the loss or to
    ROC AUC. `class_weights` is `balanced`, which gives each class the same share of the loss, or
    maps classes to weights, 1 where not given. With weights, the score is balanced accuracy.
    `calibrated` divides the logits by a temperature that is fitted on validation records.

    Of two classes, `positive` is by default the rarer. It is predicted where its probability
    reaches `threshold`, or exceeds that of all but `false_alarm_rate` of the other's records.
    """

    score = "accuracy"
    maximised: ClassVar[Sequence[str]] = (
        "accuracy",
        "balanced_accuracy",
        "roc_auc",
        "precision",
        "recall",
    )
    has_class_targets = True
    adjustable = ("positive", "threshold", "false_alarm_rate")

    def __init__(
        self,
        class_weights: Literal["balanced"] | dict[Any, Weight] | None = None,
        loss: Spec | None = None,
        calibrated: bool = False,
        positive: bool | int | float | str | None = None,
        threshold: Annotated[float, pydantic.Field(ge=0, le=1)] | None = None,
        false_alarm_rate: Share | None = None,
    ) -> None:
        super().__init__(loss)
        self.class_weights, self.calibrated = class_weights, calibrated
        self.operating_point = OperatingPoint(positive, threshold, false_alarm_rate)
        self._weights: Tensor | None = None
        if class_weights:
            self.score = "balanced_accuracy"

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.target = self.only_target()
        self._require_fixed_size(self.target)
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
        self.operating_point.setup(self.classes.tolist(), self.fitted)
        if self.names_its_targets:
            self.score = self.named(self.score)
            self.maximised = tuple(map(self.named, self.maximised))  # type: ignore[misc]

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
        self.fitted.pop("temperature", None)
        self.operating_point.reset()

    def calibrate(self, passes: Passes, sizes: Mapping[str, int]) -> None:
        has_validation = "val" in passes
        wants_temperature = self.calibrated and has_validation
        # Leave-one-out predictions may have given tails, which those of training must not replace.
        lacks_tails = self.operating_point.rate and not self.fitted.get("alarm_tails")
        wants_tails = len(self.classes) == 2 and (has_validation or lacks_tails)
        if not (wants_temperature or wants_tails):
            return
        split, needed = "val" if has_validation else "train", self.named("target")
        found = [o for o in passes[split]() if o.keys() >= {needed, *self._probability_names}]
        parts = [(self.probabilities(outputs), self.codes_of(outputs[needed])) for outputs in found]
        if not any((codes >= 0).any() for _, codes in parts):
            return
        probabilities, codes = map(np.concatenate, zip(*parts, strict=True))
        places = {name: values[codes >= 0] for name, values in places_of(found).items()}
        probabilities, codes = probabilities[codes >= 0].astype(float), codes[codes >= 0]
        if wants_temperature:
            logits = np.log(np.maximum(probabilities, SMALLEST_FLOAT32))
            weights = self._weights_on(torch.device("cpu"))
            shares = np.ones(len(codes)) if weights is None else weights.numpy()[codes]
            self.fitted["temperature"] = temperature = fit_temperature(logits, codes, shares)
            probabilities = softmax(logits / temperature)
        if wants_tails:
            self.operating_point.calibrate(probabilities, codes, places, split)

    def loss(self, output: Tensor, batch: Batch) -> tuple[Tensor, float]:
        require_width(self, output)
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
        probabilities = to_numpy(self.graph_outputs(output, batch)[self.named("probabilities")])
        outputs = self.outputs_from(probabilities, self.operating_point.threshold)
        if self.target.name in batch:
            outputs = _with_second(outputs, self.named("target"), batch[self.target.name])
        return outputs

    def graph_outputs(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        require_width(self, output)
        logits = output.float()
        if temperature := self.fitted.get("temperature"):
            logits = logits / temperature
        return self._decided(logits.softmax(dim=1), self.operating_point.threshold)

    def graph_labels(self) -> dict[str, Sequence[Any]]:
        return {self.named("prediction"): self.classes.tolist()}

    def outputs_from(self, probabilities: np.ndarray, threshold: float | None = None) -> Outputs:
        """Return the outputs for (records, classes) `probabilities`, without the targets."""
        if threshold is None:
            codes = probabilities.argmax(axis=1)
        else:
            positive = self.operating_point.positive
            codes = np.where(probabilities[:, positive] >= threshold, positive, 1 - positive)
        by_class = dict(zip(self._probability_names, probabilities.T, strict=True))
        return {self.named("prediction"): self.classes[codes], **by_class}

    def averaged(self, members: Sequence[Head], outputs: Sequence[Outputs]) -> Outputs:
        """The mean probabilities and threshold. A class that a member never saw gets 0 from it."""
        means = [sum(own.get(name, 0) for own in outputs) for name in self._probability_names]
        found = self.outputs_from(np.stack(means, axis=1) / len(outputs), _mean_threshold(members))
        key = self.named("target")
        return _with_second(found, key, outputs[0][key]) if key in outputs[0] else found

    def averaged_in_graph(
        self, members: Sequence[Head], outputs: Sequence[Mapping[str, Tensor]]
    ) -> dict[str, Tensor]:
        placed = [
            own[self.named("probabilities")]
            @ torch.from_numpy(np.asarray(member.classes)[:, None] == self.classes).float()
            for member, own in zip(members, outputs, strict=True)
        ]
        return self._decided(torch.stack(placed).mean(dim=0), _mean_threshold(members))

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        codes, predicted = to_numpy(self._codes(batch)), outputs[self.named("prediction")]
        right = (codes >= 0) & (self.classes[codes] == predicted)
        valid = valid_of(self.target, batch)
        labelled = np.ones(len(codes), bool) if valid is None else to_numpy(valid)
        # Classes that training never saw share the first bin.
        bins, size = codes[labelled] + 1, len(self.classes) + 1
        ranked = labelled & (codes >= 0)
        recall = np.bincount(bins, right[labelled], size), np.bincount(bins, None, size)
        # An exact AUC needs every record's probabilities, and tuples add up by joining.
        ranking = (self.probabilities(outputs)[ranked],), (codes[ranked],)
        return {self.named("recall"): recall, self.named("ranking"): ranking}

    def summarise(self, tally: Tally) -> dict[str, float]:
        right, seen = tally[self.named("recall")]
        if not seen.any():
            return {}
        probabilities, codes = map(np.concatenate, tally[self.named("ranking")])
        areas = [roc_auc(probabilities[:, code], codes == code) for code in self.ranked(codes)]
        metrics = {
            "accuracy": right.sum() / seen.sum(),
            "balanced_accuracy": (right[seen > 0] / seen[seen > 0]).mean(),
            **({"roc_auc": np.mean(areas)} if areas else {}),
            **self.operating_point.metrics(right[1:], seen[1:]),
        }
        return {self.named(name): float(value) for name, value in metrics.items()}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        labels = np.full(len(batch.ids), self.classes[self.fitted["most_frequent"]])
        # It is as sure of one record as of another, so it ranks none above the rest.
        tied = dict.fromkeys(self._probability_names, np.zeros(len(batch.ids), bool))
        return {"most_frequent_class": {self.named("prediction"): labels, **tied}}

    def cautions(self) -> list[str]:
        return self.operating_point.cautions()

    def findings(self, outputs: Outputs) -> list[str]:
        """The operating point, or else how the rarest class fares if one outnumbers the rest."""
        predicted, true = outputs[self.named("prediction")], outputs.get(self.named("target"))
        codes = None if true is None else self.codes_of(true)
        if self.operating_point.is_chosen:
            return [self.operating_point.finding(self.target.name, self.codes_of(predicted), codes)]
        if codes is None:
            return []
        present, counts = np.unique(codes[codes >= 0], return_counts=True)
        if len(present) < 2 or counts.max() < LOPSIDED_SHARE * counts.sum():
            return []
        common, rare = present[counts.argmax()], present[counts.argmin()]
        called = (predicted == self.classes[rare]) & (codes >= 0)
        area = roc_auc(self.probabilities(outputs)[codes >= 0, rare], codes[codes >= 0] == rare)
        is_settled = self.class_weights or self.names_its_targets
        advice = "" if is_settled else f" To favour rare classes, set {WEIGHTS_KEY}=balanced."
        return [
            f"Accuracy misleads here: {self.target.name} is {self.classes[common]} in "
            f"{percent(counts.max() / counts.sum())} of the records. Of the {counts.min():,} "
            f"where it is {self.classes[rare]}, the model finds "
            f"{(called & (codes == rare)).sum():,}, with "
            f"{counted(int((called & (codes != rare)).sum()), 'false alarm')} and a ROC AUC of "
            f"{fraction(area)}.{advice}"
        ]

    def record_errors(self, outputs: Outputs) -> dict[str, dict[str, np.ndarray]]:
        if not outputs.keys() >= {self.named("target"), *self._probability_names}:
            return {}
        true, predicted = outputs[self.named("target")], outputs[self.named("prediction")]
        codes = self.codes_of(predicted)
        is_wrong = (codes != self.codes_of(true)) & ~is_missing(true)
        sureness = self.probabilities(outputs)[np.arange(len(codes)), codes]
        columns = {"true": true, "predicted": predicted}
        return {self.target.name: columns | {"probability": np.where(is_wrong, sureness, np.nan)}}

    def _decided(self, probabilities: Tensor, threshold: float | None) -> dict[str, Tensor]:
        """Return the probabilities and the predicted class's code, as outputs of a graph."""
        if threshold is None:
            codes = probabilities.argmax(dim=1)
        else:
            positive = self.operating_point.positive
            codes = (probabilities[:, positive] >= threshold).long()
            codes = codes if positive else 1 - codes
        return {self.named("probabilities"): probabilities, self.named("prediction"): codes}

    def named(self, stem: str) -> str:
        """Return the name of an output or a metric, with the target's if there are several."""
        return self.key(stem, self.target)

    @property
    def _probability_names(self) -> list[str]:
        return [f"{self.named('probability')}_{label}" for label in self.classes]

    def probabilities(self, outputs: Outputs) -> np.ndarray:
        """Return the outputs' probabilities as (records, classes)."""
        return np.stack([outputs[name] for name in self._probability_names], axis=1)

    def ranked(self, codes: np.ndarray) -> list[int]:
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

    def codes_of(self, labels: np.ndarray) -> np.ndarray:
        """Return each label's place among the classes, or -1."""
        return to_numpy(self._codes(FieldBatch(range(len(labels)), {self.target.name: labels})))

    def _codes(self, batch: Batch) -> Tensor:
        return self.problem.scales.scale(self.target.name, batch)


def _mean_threshold(members: Sequence[Head]) -> float | None:
    points = [m.operating_point for m in members if isinstance(m, Classification)]
    thresholds = [point.threshold for point in points if point.threshold is not None]
    return float(np.mean(thresholds)) if thresholds else None


def _with_second(outputs: Outputs, name: str, values: Any) -> Outputs:
    """Put `values` beside the prediction, where a reader of `predictions.csv` looks for them."""
    first, *rest = outputs.items()
    return dict([first, (name, to_numpy(values)), *rest])


def _named_weights(given: Mapping[Any, float], classes: Sequence[Any]) -> Tensor:
    weights = torch.ones(len(classes))
    for name, weight in given.items():
        weights[find_class(name, classes, WEIGHTS_KEY)] = weight
    if not weights.any():
        raise ConfigError(f"all classes ({listed(classes)}) have the weight 0.", WEIGHTS_KEY)
    return weights


def warn_of_labels(loader: Loader, normal: Any, *, is_training: bool) -> None:
    """Warn of misspelt text in the targets, and in the columns that the condition `normal` names.

    Training leaves a target's letter case to its scaler, which warns of it later.
    """
    columns, targets = loader.source.columns, loader.options.target_names
    for name in dict.fromkeys([*targets, *(normal if isinstance(normal, Mapping) else ())]):
        if name in columns and columns[name].dtype.kind in "UO":
            counts = Counter(columns[name][loader.selection.usable].tolist())
            if not (is_training and name in targets):
                warn_of_alike(name, sorted(n for n in counts if as_whole(n) == n))
            warn_of_misspelt(name, counts)


def warn_of_misspelt(name: str, counts: Counter[Any]) -> None:
    """Warn of each label that is one slip away from another, which is ten times as common."""
    words = {label: _words(str(label)) for label in counts}
    by_start = defaultdict(list)
    for common, _ in counts.most_common(MOST_LABELS_COMPARED):
        by_start["".join(words[common])[:1]].append(common)
    pairs = [
        f"{rare!r} ({count:,}) looks like {common!r} ({counts[common]:,})"
        for rare, count in counts.items()
        for common in by_start["".join(words[rare])[:1]]
        if counts[common] >= 10 * count
        and str(rare).casefold().split() != str(common).casefold().split()
        and _is_slip(words[rare], words[common], str(common).isupper())
    ]
    if pairs:
        log.warning(
            f"In '{name}', {listed(pairs, 5)}. They are taken as different labels, so correct the "
            "data if they are one."
        )


def _words(label: str) -> list[str]:
    return _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).casefold())


def _is_slip(words: Sequence[str], meant: Sequence[str], is_upper: bool) -> bool:
    """Return whether two labels differ only in punctuation, or by one letter of a longer word.

    Labels that are meant to differ do so in a number, a short word or an end of a word: `A1` and
    `A2`, `belt` and `bolt`, `LLG` and `LLLG`, `OK` and `NOK`, `ethane` and `ethanol`.
    """
    if "".join(words) == "".join(meant):
        return any(map(str.isalpha, words))
    changed = [(a, b) for a, b in zip(words, meant, strict=False) if a != b]
    if len(words) != len(meant) or len(changed) != 1:
        return False
    a, b = changed[0]
    is_word = (a + b).isalpha() and (a + b).islower() and (a + b).strip("ivx")
    if a[0] != b[0] or not is_word or len(b) < 4 + is_upper or abs(len(a) - len(b)) > 1:
        return False
    start = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))
    may_replace, start = len(b) > 5, min(start, len(b))
    a, b = a[start:], b[start:]
    is_replaced = may_replace and len(a) > 1 and a[1:] == b[1:]
    return is_replaced or a == b[1::-1] + b[2:] or a[1:] == b or a == b[1:]
