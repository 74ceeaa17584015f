"""Verdicts set against what is known: faults caught, misses and false alarms."""

import numpy as np

from trainrig.formatting import counted
from trainrig.tasks.hooks import Outputs
from trainrig.tasks.roc import roc_auc

KNOWN, NORMAL, FAULT = "known_as", "normal", "fault"
"""The output that says what a record is known to be, and its values. Unknown is empty."""


def known(outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """Which records are known to be normal, and which to be faulty."""
    labels = outputs.get(KNOWN, np.full(len(outputs["anomaly_score"]), ""))
    return labels == NORMAL, labels == FAULT


def metrics(outputs: Outputs) -> dict[str, float]:
    """Those that the records allow. `faults_caught` and `false_alarms` are shares."""
    (normal, fault), found = known(outputs), {}
    if normal.any() and fault.any():
        found["roc_auc"] = roc_auc(outputs["anomaly_score"][normal | fault], fault[normal | fault])
    if (flags := outputs.get("is_anomaly")) is None:
        return found
    groups = {"faults_caught": fault, "false_alarms": normal}
    return found | {name: float(flags[of].mean()) for name, of in groups.items() if of.any()}


def counts(outputs: Outputs) -> dict[str, int]:
    (normal, fault), flags = known(outputs), outputs["is_anomaly"]
    groups = {"flagged": flags}
    if KNOWN in outputs:
        groups |= {"faults": fault, "faults_caught": fault & flags}
        groups |= {"normal": normal, "false_alarms": normal & flags}
    return {name: int(group.sum()) for name, group in groups.items()}


def findings(outputs: Outputs) -> list[str]:
    (normal, fault), flags = known(outputs), outputs["is_anomaly"]
    groups = ("Faults caught", "known fault", fault), ("False alarms", "normal record", normal)
    sentences = [
        f"{title}: {flags[of].sum():,} of {counted(int(of.sum()), noun)} ({flags[of].mean():.1%})."
        for title, noun, of in groups
        if of.any()
    ]
    return [" ".join(sentences)] if sentences else []
