"""The names of metrics in words, and their values as a person writes them."""

from trainrig.formatting import fraction, measured, percent
from trainrig.tasks.base import Task
from trainrig.tasks.hooks import unit_of
from trainrig.tasks.segmentation import Segmentation

SHARES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "precision": "precision",
    "recall": "recall",
    "faults_caught": "faults caught",
    "false_alarms": "false alarms",
    "events_caught": "events caught",
    "faults_caught_per_sample": "faults caught per sample",
    "false_alarms_per_sample": "false alarms per sample",
    "coverage": "coverage",
    "pairwise_precision": "pairwise precision",
    "pairwise_recall": "pairwise recall",
    "trigger_accuracy": "trigger accuracy",
}
"""The metrics that are written in percent."""
FRACTIONS = {
    "roc_auc": "ROC AUC",
    "dice": "Dice",
    "f1": "F1",
    "f1_per_sample": "F1 per sample",
    "pairwise_f1": "pairwise F1",
    "trigger_roc_auc": "trigger ROC AUC",
}
"""Those that lie between 0 and 1 too, but that their fields do not write in percent."""
AMOUNTS = {
    "mae": "mean absolute error",
    "rmse": "root mean square error",
    "event_delay": "median delay in samples",
    "event_delay_seconds": "median delay in seconds",
    "interval_width": "interval width",
    "energy_mae": "mean absolute error of energies",
    "energy_rmse": "root mean square error of energies",
    "force_mae": "mean absolute error of forces",
    "force_rmse": "root mean square error of forces",
    "stress_mae": "mean absolute error of stresses",
    "stress_rmse": "root mean square error of stresses",
}
NAMES = SHARES | FRACTIONS | AMOUNTS


def score_name(task: Task, key: str) -> str:
    """Return a metric in words: `mae_width` is `mean absolute error of width`.

    A metric of a user's own task keeps its key, with spaces for underscores.
    """
    stem, subject = _parts(task, key)
    return NAMES.get(stem, stem.replace("_", " ")) + (f" of {subject}" if subject else "")


def score_text(task: Task, key: str, value: float) -> str:
    """Return a metric's value: `95.6%`, `0.987` for an area under a curve, or `0.4836 kN`."""
    stem, unit = _parts(task, key)[0], unit_of(task, key)
    if unit or not 0 <= value <= 1 or stem not in SHARES | FRACTIONS:
        return measured(value, unit)
    return percent(value) if stem in SHARES else fraction(value)


def stated(task: Task, key: str, value: float) -> str:
    """Return a metric's name and value, such as `accuracy 95.6%`."""
    return f"{score_name(task, key)} {score_text(task, key, value)}"


def _parts(task: Task, key: str) -> tuple[str, str]:
    """Split a key into its metric, and the target, channel or class that it is of, if any."""
    subjects = {}
    for target in task.problem.targets:
        subjects[target.name] = target.name
        for channel in target.channels or ():
            subjects |= {channel: channel, f"{target.name}_{channel}": f"{target.name}: {channel}"}
    if isinstance(task, Segmentation):
        subjects = {str(label): name for label, name in task.names.items()}
    for stem in NAMES:
        if key.startswith(f"{stem}_") and (subject := subjects.get(key[len(stem) + 1 :])):
            return stem, subject
    return key, ""
