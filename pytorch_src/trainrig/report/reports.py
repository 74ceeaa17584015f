"""What goes into the report of a training and of an inference."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trainrig.config.files import to_yaml
from trainrig.data import Source
from trainrig.predictor.evaluation import Evaluation
from trainrig.report import learning
from trainrig.report.importance import importance_chart
from trainrig.report.page import Page
from trainrig.report.scores import contest, gain, score_table, verdict
from trainrig.report.worst import worst_errors
from trainrig.runs.folder import REPORT, Folder
from trainrig.runs.inventory import in_words
from trainrig.tasks import Chart, Task
from trainrig.tasks.hooks import Listing


def report_on(
    folder: Folder,
    task: Task,
    source: Source,
    evaluations: Mapping[str, Evaluation],
    warnings: Sequence[str],
) -> None:
    """Write a run's or an inference's report. The first of `evaluations` is drawn."""
    record = folder.record
    scores = {split: evaluation.scores() for split, evaluation in evaluations.items()}
    split, shown = next(iter(evaluations.items()))
    is_training, synthetic = record["kind"] == "training", record["data"]["synthetic"]
    before, rival = record.get("scores_before", {}), record.get("rival")

    def charts() -> list[Chart | Listing]:
        curves = _learning_curves(folder, task, evaluations.get("val")) if is_training else []
        details = task.details(source, shown.ids, shown.outputs)
        own = [*details, *task.charts(shown.ids, shown.outputs)]
        if importance := record.get("importance"):
            own.append(importance_chart(importance, task.unit_of(importance["metric"])))
        return [*own, *curves, *worst_errors(task, shown.ids, shown.outputs)]

    Page(
        title=f"Training: {record['config']['name']}" if is_training else "Inference",
        lead=verdict(task, split, scores[split], source),
        synthetic=synthetic,
        findings=[
            *gain(task, record, split, scores[split]),
            *task.findings(shown.outputs),
            *contest(task, scores[split], rival),
        ],
        warnings=warnings,
        tables={"Scores": score_table(task, scores, before, rival)},
        charts=charts,
        facts=_facts(record),
        settings=to_yaml(record["config"]),
    ).write(folder.path / REPORT)


def _learning_curves(run: Folder, task: Task, validation: Evaluation | None) -> list[Chart]:
    history, metric = run.history, task.score
    if not history[-1]["step"]:
        return []
    charts = [learning.loss_curves(history, run.record["best"]["epoch"])]
    if validation:
        baselines = {name: m[metric] for name, m in validation.baselines.items() if metric in m}
        charts.append(learning.score_curve(history, metric, task.unit_of(metric), baselines))
    return charts


def _facts(record: Mapping[str, Any]) -> dict[str, object]:
    data, hardware, packages = record["data"], record["hardware"], record["packages"]
    facts = {
        "Command": shlex.join(record["command"]),
        "Started": record["started"],
        "Data": data["location"],
        "Records": in_words(data["records"]).removesuffix(" all"),
        "Left out": f"{data['absent']['total']:,} absent, {data['skipped']:,} damaged, "
        f"{data['filtered']:,} filtered",
        "Data fingerprint": data["fingerprint"],
        "Model": record.get("model", {}).get("location"),
        "Hardware": ", ".join(f"{name} {value}" for name, value in hardware.items()),
        "Software": ", ".join(f"{n} {packages[n]}" for n in ("trainrig", "torch", "python")),
    }
    return {name: value for name, value in facts.items() if value}
