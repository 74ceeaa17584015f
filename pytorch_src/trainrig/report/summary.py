"""Scores in words and as a table, for the terminal and for reports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainrig.data import Source
from trainrig.formatting import counted, listed, one_line, quoted
from trainrig.predictor.evaluation import Evaluation
from trainrig.runs.comparison import Table
from trainrig.tasks import Classification, Curves, Outputs, Task
from trainrig.tasks.events import event_findings
from trainrig.tasks.hooks import Explains
from trainrig.tasks.inspection import FAULT, KNOWN, NORMAL, PLANTED
from trainrig.tasks.scores import score_name, score_text, stated
from trainrig.tasks.threshold import SPLIT_NAMES

Scores = Mapping[str, Any]
"""The content of `metrics.json`."""
TIE = 0.02
"""Two errors are level if they differ by no more than this share."""
PER_SETTING = "mean_curve_per_setting"
BASELINE_NAMES = {
    "mean_curve": "overall mean curve",
    PER_SETTING: "mean curve per process setting",
    "dbscan": "DBSCAN",
}
ASKED_FOR = ("faults_caught", "false_alarms")
"""The metrics that head a table of scores, before the task's own score."""


def summary(
    task: Task, record: Mapping[str, Any], split: str, found: Evaluation, source: Source
) -> list[str]:
    """Return the lines that end a run or an inference, and that open its report.

    The first answers what the user asked: for a task that raises alarms, its own first finding,
    and for any other, the score. `record` is the folder's `run.json`.
    """
    scores, outputs = found.scores(), with_planted(source, found.ids, found.outputs)
    own = task.findings(outputs) if isinstance(task, Explains) else []
    own = [*event_findings(found.metrics), *own]
    has_alarms = "is_anomaly" in outputs or (
        isinstance(task, Classification) and task.operating_point.is_chosen
    )
    leading = 1 if has_alarms else 0
    return [
        *own[:leading],
        _score(task, split, scores, source),
        *_tie(task, scores),
        *_gain(task, record, split, scores),
        *_contest(task, scores, record.get("rival")),
        *own[leading:],
        *_leaks(task, record.get("leaks", {}), split),
    ]


def with_planted(source: Source, ids: Sequence[Any], outputs: Outputs) -> Outputs:
    """Add to a detector's `outputs` which faults were planted in synthetic data, if any were."""
    if not (source.planted_faults and "is_anomaly" in outputs):
        return outputs
    planted = np.array([source.planted_faults.get(id, "") for id in ids])
    return outputs | {PLANTED: planted, KNOWN: np.where(planted != "", FAULT, NORMAL)}


def records_scored(split: str, count: int, source: Source) -> str:
    """Return words such as `72 synthetic test records`."""
    kinds = ["synthetic"] * source.synthetic + [SPLIT_NAMES.get(split, split)] * (split != "all")
    return counted(count, " ".join([*kinds, source.noun]))


def baseline_name(key: str) -> str:
    return BASELINE_NAMES.get(key, key.replace("_", " "))


def _score(task: Task, split: str, scores: Scores, source: Source) -> str:
    """Return the main score beside that of each baseline, the strongest first."""
    records, key = records_scored(split, scores["records"], source), task.score
    if key not in scores["metrics"] and scores["metrics"].keys() - {"loss"}:
        return f"Score: no {score_name(task, key)} on {records}. It needs records of two kinds."
    if key not in scores["metrics"] and source.record_table.amendment:
        return f"Predicted for {records}."
    if key not in scores["metrics"]:
        lacks = "targets" if task.needs_target else "known faults"
        return f"Predicted for {records}. The data has no {lacks} to score against."
    sentence = f"Score: {stated(task, key, scores['metrics'][key])} on {records}"
    others = {other: found[key] for other, found in scores["baselines"].items() if key in found}
    ranked = sorted(others, key=others.__getitem__, reverse=key in task.maximised)
    each = [(score_text(task, key, others[other]), baseline_name(other)) for other in ranked]
    if len(each) > 1:
        sentence += ", against baselines of " + " and ".join(f"{v} ({name})" for v, name in each)
    elif each:
        sentence += f", against {each[0][0]} for the baseline ({each[0][1]})"
    return f"{sentence}."


def _tie(task: Task, scores: Scores) -> list[str]:
    """Return the reason why a model of curves is level with the mean per setting, if it is."""
    if not isinstance(task, Curves) or task.score not in scores["baselines"].get(PER_SETTING, {}):
        return []
    scatter = scores["baselines"][PER_SETTING][task.score]
    if not abs(scores["metrics"][task.score] - scatter) <= TIE * scatter:
        return []
    return [
        f"Why a tie: records with the same process setting ({listed(task.group_by)}) scatter by "
        f"{score_text(task, task.score, scatter)} around their mean curve. The model found no "
        "input that explains this scatter, and without one, that mean is about the best possible."
    ]


def _leaks(task: Task, found: Mapping[str, Any], split: str) -> list[str]:
    """Return one line on what may flatter the score, if `training.leaks` has `found` anything."""

    def score(scores: Scores) -> str:
        name = task.score if task.score in scores["metrics"] else next(iter(scores["metrics"]), "")
        value = name and score_text(task, name, scores["metrics"][name])
        return f"{score_name(task, name)} is {value}" if name else "there is no score"

    parts = []
    if copies := found.get("copies"):
        parts.append(f"Copies of other records: {copies['repeats']:,} of {copies['of']:,}.")
        if trained := copies["in_training"]:
            parts.append(f"Training has a copy of {counted(trained, f'{split} record')}.")
            if others := copies.get("without"):
                parts.append(f"On the other {others['records']:,}, {score(others)}.")
        elif split != "train":
            parts.append(f"No {split} record has one in training.")
    for target, names in found.get("giveaways", {}).items():
        alone = "alone gives" if len(names) == 1 else "each give"
        parts.append(f"{quoted(names)} {alone} '{target}' away.")
    if (latest := found.get("latest")) and (latest.get("metrics") or "failure" in latest):
        records = f"the latest records by '{latest['column']}'"
        parts.append(
            f"There is no score on {records}: {latest['failure']}."
            if "failure" in latest
            else f"On {latest['records']:,} of {records}, {score(latest)}, for a model fitted "
            f"anew to {latest['fitted_on']:,} earlier ones."
        )
    return [one_line(f"Leak checks: {' '.join(parts)}")] if parts else []


def _gain(task: Task, record: Mapping[str, Any], split: str, scores: Scores) -> list[str]:
    """Return a sentence on what fine-tuning changed, if the run's `record` has a score before."""
    before, key = record.get("scores_before", {}).get(split, {}), task.score
    if key not in before or key not in scores["metrics"]:
        return []
    old, new = (score_text(task, key, found[key]) for found in (before, scores["metrics"]))
    return [f"Fine-tuning took the {score_name(task, key)} from {old} to {new}."]


def _contest(task: Task, scores: Scores, learned: Mapping[str, Any] | None) -> list[str]:
    """Return a sentence on how the `learned` baseline did on the same records, if it ran."""
    shared = learned["metrics"].keys() & scores["metrics"].keys() if learned else set()
    common = [metric for metric in (task.score, "roc_auc") if metric in shared]
    if not (learned and common):
        return []
    key = common[0]
    theirs, ours = learned["metrics"][key], scores["metrics"][key]
    shown = [score_text(task, key, value) for value in (theirs, ours)]
    wins = theirs > ours if key in task.maximised else theirs < ours
    outcome = "ties with" if shown[0] == shown[1] else "beats" if wins else "is behind"
    fitted_on, records = learned["fitted_on"], learned["of"]
    part = f", fitted on {fitted_on:,} of {records:,} records," if fitted_on < records else ""
    return [
        f"Baseline: scikit-learn's {learned['name']}{part} {outcome} this model, with "
        f"{score_name(task, key)} {shown[0]} against {shown[1]}."
    ]


def score_table(task: Task, record: Mapping[str, Any], split: str, scores: Scores) -> Table:
    """Return a row for each of a split's scores, and a column for the model and each baseline.

    Methods are few, and scores may be hundreds, so the table grows down the page.
    """
    metrics, learned = scores["metrics"], record.get("rival")
    methods = {"model": metrics}
    if before := record.get("scores_before", {}).get(split):
        methods["before fine-tuning"] = before
    if learned and learned["split"] == split:
        methods[f"baseline: {learned['name']}"] = learned["metrics"]
    methods |= {f"baseline: {baseline_name(key)}": own for key, own in scores["baselines"].items()}
    methods = {method: own for method, own in methods.items() if own}

    leading = [key for key in (*ASKED_FOR, task.score) if key in metrics]
    others = [key for key in metrics if key.partition("_")[0] != "loss"]
    rows = [
        [
            score_name(task, key),
            *(score_text(task, key, own[key]) if key in own else "-" for own in methods.values()),
        ]
        for key in dict.fromkeys([*leading, *others])
    ]
    return Table(["score", *methods], rows)
