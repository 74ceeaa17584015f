"""A task's metrics in words, with the target, channel or class that each is of."""

from trainrig.formatting import METRIC_NAMES, metric_name, metric_text
from trainrig.tasks.base import Task
from trainrig.tasks.hooks import unit_of
from trainrig.tasks.segmentation import Segmentation


def score_name(task: Task, key: str) -> str:
    """Return a metric in words: `mae_width` is `mean absolute error of width`."""
    stem, subject = _parts(task, key)
    return metric_name(stem) + (f" of {subject}" if subject else "")


def score_text(task: Task, key: str, value: float) -> str:
    """Return a metric's value: `95.6%`, `0.987` for an area under a curve, or `0.4836 kN`."""
    return metric_text(_parts(task, key)[0], value, unit_of(task, key))


def stated(task: Task, key: str, value: float) -> str:
    """Return a metric's name and value, such as `accuracy 95.6%` or `Dice 0.91 for liver`."""
    stem, subject = _parts(task, key)
    text = f"{metric_name(stem)} {score_text(task, key, value)}"
    return f"{text} for {subject}" if subject else text


def _parts(task: Task, key: str) -> tuple[str, str]:
    """Split a key into its metric, and the target, channel or class that it is of, if any."""
    subjects = {}
    for target in task.problem.targets:
        subjects[target.name] = target.name
        for channel in target.channels or ():
            subjects |= {channel: channel, f"{target.name}_{channel}": f"{target.name}: {channel}"}
    if isinstance(task, Segmentation):
        subjects = {str(label): name for label, name in task.names.items()}
    for stem in METRIC_NAMES:
        if key.startswith(f"{stem}_") and (subject := subjects.get(key[len(stem) + 1 :])):
            return stem, subject
    return key, ""
