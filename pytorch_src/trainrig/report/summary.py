"""Scores in words and as a table, for the terminal and for reports."""

from collections.abc import Mapping
from typing import Any

from trainrig.data import Source
from trainrig.formatting import counted, measured, one_line, quoted
from trainrig.predictor.evaluation import Evaluation
from trainrig.runs.comparison import Table
from trainrig.tasks import Task
from trainrig.tasks.hooks import Explains, unit_of

Scores = Mapping[str, Any]
"""The content of `metrics.json`."""
MOST_COLUMNS = 8


def verdict(task: Task, split: str, scores: Scores, source: Source) -> str:
    """The main score beside that of the strongest baseline."""
    kinds = ["synthetic"] * source.synthetic + [split] * (split != "all")
    records = counted(scores["records"], " ".join([*kinds, source.noun]))
    name, unit = task.score, unit_of(task, task.score)
    if name not in scores["metrics"] and scores["metrics"].keys() - {"loss"}:
        return f"Predicted for {records}. They give no {name}, which needs records of two kinds."
    if name not in scores["metrics"]:
        return f"Predicted for {records}. The data has no targets to score against."
    sentence = f"{name} {measured(scores['metrics'][name], unit)} on {records}"
    others = {other: found[name] for other, found in scores["baselines"].items() if name in found}
    if not others:
        return f"{sentence}."
    best = (max if name in task.maximised else min)(others, key=others.__getitem__)
    return f"{sentence}, against {measured(others[best], unit)} for the baseline ({_words(best)})."


def findings(task: Task, record: Mapping[str, Any], split: str, found: Evaluation) -> list[str]:
    """Return the sentences that go with the score. `record` is the folder's `run.json`."""
    return [
        *gain(task, record, split, found.scores()),
        *(task.findings(found.outputs) if isinstance(task, Explains) else ()),
        *contest(task, found.scores(), record.get("rival")),
        *leaks(task, record.get("leaks", {}), split),
    ]


def leaks(task: Task, found: Mapping[str, Any], split: str) -> list[str]:
    """Return one line on what may flatter the score, if `training.leaks` has `found` anything."""

    def score(scores: Scores) -> str:
        name = task.score if task.score in scores["metrics"] else next(iter(scores["metrics"]), "")
        value = name and measured(scores["metrics"][name], unit_of(task, name))
        return f"{name} is {value}" if name else "there is no score"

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


def gain(task: Task, record: Mapping[str, Any], split: str, scores: Scores) -> list[str]:
    """Return a sentence on what fine-tuning changed, if the run's `record` has a score before."""
    before = record.get("scores_before", {}).get(split, {})
    name, unit = task.score, unit_of(task, task.score)
    if name not in before or name not in scores["metrics"]:
        return []
    old, new = (measured(found[name], unit) for found in (before, scores["metrics"]))
    return [f"Fine-tuning took {name} from {old} to {new}."]


def contest(task: Task, scores: Scores, rival: Mapping[str, Any] | None) -> list[str]:
    """Return a sentence on how the scikit-learn `rival` did on the same records, if it ran."""
    shared = rival["metrics"].keys() & scores["metrics"].keys() if rival else set()
    common = [metric for metric in (task.score, "roc_auc") if metric in shared]
    if not (rival and common):
        return []
    name, unit = common[0], unit_of(task, common[0])
    theirs, ours = rival["metrics"][name], scores["metrics"][name]
    wins = theirs > ours if name in task.maximised else theirs < ours
    outcome = "beats" if wins else "ties with" if theirs == ours else "is behind"
    fitted_on, records = rival["fitted_on"], rival["of"]
    part = f", fitted on {fitted_on:,} of {records:,} records," if fitted_on < records else ""
    return [
        f"Rival: scikit-learn's {rival['name']}{part} {outcome} this model, with {name} "
        f"{measured(theirs, unit)} against {measured(ours, unit)}."
    ]


def score_table(
    task: Task, by_split: Mapping[str, Scores], before: Scores, rival: Mapping[str, Any] | None
) -> Table:
    """Return a row each for the model, its state `before` fine-tuning, `rival` and baselines.

    With more than `MOST_COLUMNS` scores, each score has a row instead.
    """
    columns = [
        (split, metric)
        for split, scores in by_split.items()
        for metric in scores["metrics"]
        if metric.partition("_")[0] != "loss" or metric == task.score
    ]
    header = [
        ("" if split == "all" else f"{split} ") + metric + (f" ({unit})" if unit else "")
        for split, metric in columns
        for unit in [unit_of(task, metric)]
    ]
    found = {
        split: {"model": scores["metrics"]}
        | ({"before fine-tuning": before[split]} if split in before else {})
        | (
            {f"rival: {rival['name']}": rival["metrics"]}
            if rival and rival["split"] == split
            else {}
        )
        | {f"baseline: {_words(name)}": metrics for name, metrics in scores["baselines"].items()}
        for split, scores in by_split.items()
    }
    rows = [
        [method, *(_cell(found[split].get(method, {}), metric) for split, metric in columns)]
        for method in dict.fromkeys(method for methods in found.values() for method in methods)
    ]
    if len(columns) > MOST_COLUMNS:
        top, *turned = map(list, zip(["score", *header], *rows, strict=True))
        return Table(top, turned)
    return Table(["method", *header], rows if columns else [])


def _cell(metrics: Mapping[str, float], name: str) -> str:
    return measured(metrics[name]) if name in metrics else "-"


def _words(name: str) -> str:
    return name.replace("_", " ")
