"""The scores of an inference with feedback, where only some records may have been checked."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainrig.data import Loader
from trainrig.data.field import is_missing
from trainrig.data.record_table import VERDICT
from trainrig.formatting import counted, percent, share_of
from trainrig.monitoring.drift import chance_of_more
from trainrig.predictor.evaluation import Evaluation
from trainrig.tasks.inspection import KNOWN, detection_metrics, known

RATES = ("roc_auc", "faults_caught", "false_alarms")
UNEVEN = 1.5
"""If one kind of record is checked this many times as often as another, the checked ones are no
fair sample."""


@dataclass(frozen=True)
class Review:
    """An inference with feedback. `found` lacks the scores that an uneven check would bias."""

    found: Evaluation
    facts: dict[str, Any]
    """The entry `feedback` of `metrics.json`."""
    sentences: list[str]
    is_fair: bool = True
    """Whether the records of known outcome can stand for all."""

    @property
    def shown(self) -> Evaluation:
        """`found` for a report: without outcomes, if it would work out biased rates from them."""
        if self.is_fair:
            return self.found
        outputs = {name: values for name, values in self.found.outputs.items() if name != KNOWN}
        metrics = {name: value for name, value in self.found.metrics.items() if name not in RATES}
        return replace(self.found, metrics=metrics, outputs=outputs)


def review(found: Evaluation, loader: Loader) -> Review | None:
    """Set the predictions for a loader's records against its feedback, if it has any."""
    if not (amendment := loader.source.record_table.amendment):
        return None
    facts = {key: amendment.account[key] for key in ("unknown_ids", "contradictions")}
    if VERDICT not in amendment.columns:
        columns = [column[loader.indices] for column in amendment.columns.values()]
        return _of_targets(found, np.any([~is_missing(c) for c in columns], axis=0), facts)
    if "is_anomaly" not in found.outputs:
        return Review(found, facts, ["The feedback is not used, since no record has a score."])
    # A model of curves scores its predictions, and has no rates of its own.
    metrics = detection_metrics(found.outputs) | found.metrics
    return _of_alarms(replace(found, metrics=metrics), facts)


def _of_targets(found: Evaluation, is_known: np.ndarray, facts: dict[str, Any]) -> Review:
    facts = {"checked": int(is_known.sum()), "unchecked": int((~is_known).sum())} | facts
    if is_known.all():
        return Review(found, facts, [])
    checked = share_of(facts["checked"], len(is_known), "record")
    sentence = f"The scores are those of the {checked} whose outcome is known."
    predicted = found.outputs.get("prediction", np.zeros(0))
    if predicted.ndim == 1 and predicted.dtype.kind != "f":
        for label in np.unique(predicted):
            if is_favoured(is_known, predicted == label):
                sentence += f" Those predicted as '{label}' were checked more often than others,"
                return Review(found, facts, [f"{sentence} so the scores do not hold for all."])
    return Review(found, facts, [f"{sentence} They hold for all if those were picked at random."])


def _of_alarms(found: Evaluation, facts: dict[str, Any]) -> Review:
    (good, fault), flags = known(found.outputs), found.outputs["is_anomaly"]
    is_known = good | fault
    flagged, passed = int(flags.sum()), int((~flags).sum())
    right, false, missed = (int(of.sum()) for of in (fault & flags, good & flags, fault & ~flags))
    facts = {
        "checked": int(is_known.sum()),
        "unchecked": int((~is_known).sum()),
        "flagged_checked": right + false,
        "right_alarms": right / (right + false) if right + false else None,
        "is_fair_sample": not (is_favoured(is_known, flags) or is_favoured(is_known, ~flags)),
    } | facts
    if is_known.all():
        return Review(found, facts, [])
    sentences = [
        f"The outcome is known for {right + false:,} of {counted(flagged, 'flagged record')}, and "
        f"for {(is_known & ~flags).sum():,} of the {passed:,} others."
    ]
    if facts["is_fair_sample"]:
        sentences[0] += " The rates are of those, and hold for all if they were picked at random."
        return Review(found, facts, sentences)

    # Operators check what was flagged. Among those records alone, both rates would be 100%.
    metrics = {}
    if right + false:
        faults = flagged * facts["right_alarms"]
        sentences.append(f"Real faults: {share_of(right, right + false, 'checked alarm')}.")
        if all_good := flagged - faults + passed - missed:
            metrics["false_alarms"] = rate = (flagged - faults) / all_good
            sentences[-1] += (
                f" False alarms: about {percent(rate)} of the good records, if the unchecked "
                "alarms are like the checked ones and the other unchecked records are good."
            )
        if missed:
            facts["faults_caught_at_most"] = most = faults / (faults + missed)
            sentences.append(
                f"Faults caught: at most about {percent(most)}. Known to be missed: {missed:,}."
            )
    if "faults_caught_at_most" not in facts:
        sentences.append(
            "The share of faults caught is unknown. That takes a check of all records."
        )
    metrics = {name: value for name, value in found.metrics.items() if name not in RATES} | metrics
    baselines = {
        name: scores for name, scores in found.baselines.items() if "roc_auc" not in scores
    }
    return Review(replace(found, metrics=metrics, baselines=baselines), facts, sentences, False)


def is_favoured(is_checked: np.ndarray, is_of_kind: np.ndarray) -> bool:
    """Return whether records of a kind were checked more often than the rest, beyond chance."""
    own, others = is_checked[is_of_kind], is_checked[~is_of_kind]
    if not (own.any() and len(others)) or own.mean() <= UNEVEN * others.mean():
        return False
    chance = chance_of_more(own.sum(), len(own), others.sum(), len(others))
    return bool(not others.any() or chance < 0.01)
