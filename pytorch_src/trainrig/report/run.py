"""What goes into the report of a training and of an inference."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trainrig.config.files import to_yaml
from trainrig.data import Source
from trainrig.data.windows import WindowSource
from trainrig.predictor.evaluation import Evaluation
from trainrig.report import anomaly, condensation, figures, recordings
from trainrig.report.figures import worst_errors
from trainrig.report.importance import importance_chart
from trainrig.report.kinds import kinds_section, with_kinds
from trainrig.report.page import Page, Section
from trainrig.report.summary import (
    baseline_name,
    records_scored,
    score_table,
    summary,
    with_planted,
)
from trainrig.runs.folder import REPORT, Folder
from trainrig.runs.inventory import in_words
from trainrig.tasks import Anomaly, Chart, Curves, Listing, Outputs, Task
from trainrig.tasks.condensation.task import ObjectCondensation
from trainrig.tasks.energy import EnergyAndForces
from trainrig.tasks.head import heads_of
from trainrig.tasks.hooks import unit_of
from trainrig.tasks.scores import score_name
from trainrig.tasks.segmentation import Segmentation


def report_on(
    folder: Folder,
    task: Task,
    source: Source,
    evaluations: Mapping[str, Evaluation],
    warnings: Sequence[str],
    suspects: Evaluation | None = None,
    sections: Sequence[Section] = (),
) -> None:
    """Write a run's or an inference's report. The first of `evaluations` is drawn."""
    record = folder.record
    split, shown = next(iter(evaluations.items()))
    is_training, synthetic = record["kind"] == "training", record["data"]["synthetic"]
    lead, *findings = summary(task, record, split, shown, source)
    tables = {
        f"Scores on {records_scored(name, len(found.ids), source)}": score_table(
            task, record, name, found.scores()
        )
        for name, found in evaluations.items()
    }
    outputs = shown.outputs
    if isinstance(task, Anomaly | Curves):
        outputs = with_kinds(with_planted(source, shown.ids, outputs))
        sections = [*sections, *kinds_section(task.inspection, source, shown.ids, outputs)]

    def charts() -> list[Chart | Listing]:
        curves = _learning_curves(folder, task, evaluations.get("val")) if is_training else []
        own = [
            *task.details(source, shown.ids, shown.outputs),
            *task.charts(shown.ids, shown.outputs),
            *predictions_drawn(task, source, shown.ids, outputs),
        ]
        if suspects and isinstance(task, Anomaly | Curves):
            own.insert(0, anomaly.suspect_list(task.inspection, source, suspects, task.columns))
        if importance := record.get("importance"):
            own.append(importance_chart(importance, _axis_label(task, importance["metric"])))
        return [*own, *curves, *worst_errors(task, shown.ids, shown.outputs)]

    Page(
        title=f"Training: {record['config']['name']}" if is_training else "Inference",
        lead=lead,
        synthetic=synthetic,
        findings=findings,
        warnings=warnings,
        tables=tables,
        charts=charts,
        facts=_facts(record),
        config=to_yaml(record["config"]),
        sections=sections,
    ).write(folder.path / REPORT)


def predictions_drawn(
    task: Task, source: Source, ids: Sequence[Any], outputs: Outputs
) -> Sequence[Chart | Listing]:
    """Return the figures for each built-in task, and for its subclasses."""
    if isinstance(task, Anomaly) and isinstance(source, WindowSource):
        return recordings.charts(task, source, outputs)
    if isinstance(task, Anomaly):
        return anomaly.verdicts(task.inspection, source, ids, outputs, task.columns)
    if isinstance(task, Curves):
        return anomaly.curve_charts(task, source, ids, outputs)
    if isinstance(task, EnergyAndForces):
        return figures.energy_charts(outputs)
    if isinstance(task, ObjectCondensation):
        return condensation.charts(task, ids, outputs)
    if isinstance(task, Segmentation):
        return figures.segmentation_charts(ids, outputs, task.names)
    return [chart for head in heads_of(task) for chart in figures.head_charts(head, outputs)]


def _learning_curves(run: Folder, task: Task, validation: Evaluation | None) -> list[Chart]:
    history, metric = run.history, task.score
    if not (history and history[-1]["step"]):
        return []
    charts = [figures.loss_curves(history, run.record["best"]["epoch"])]
    if validation:
        scored = validation.baselines.items()
        baselines = {baseline_name(key): own[metric] for key, own in scored if metric in own}
        has_trees = run.record["config"]["model"]["type"] == "TabMWithTrees"
        model = "TabM, before trees are added" if has_trees else "model"
        label = _axis_label(task, metric)
        charts.append(figures.score_curve(history, metric, label, model, baselines))
    return charts


def _axis_label(task: Task, metric: str) -> str:
    return figures.with_unit(score_name(task, metric), unit_of(task, metric))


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
