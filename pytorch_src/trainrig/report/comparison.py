"""The report that sets runs side by side."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainrig.formatting import counted, measured
from trainrig.report import figures
from trainrig.report.page import Page
from trainrig.runs.comparison import Comparison, Table
from trainrig.runs.inventory import SYNTHETIC
from trainrig.tasks.base import Chart, Listing

COLOURS = 10
"""In Matplotlib's cycle. Further runs are drawn in grey."""
LABEL_WIDTH = 48
MOST_LISTED = 200


def report_on_comparison(comparison: Comparison, path: Path) -> None:
    synthetic = any(record["data"]["synthetic"] for record in comparison.records)
    Page(
        title="Comparison",
        lead=f"{counted(len(comparison.runs), 'run')}, best first where they can be ranked. Those "
        "that differ only in seed or fold share a row, as mean ± standard deviation.",
        synthetic=synthetic,
        warnings=[SYNTHETIC] * synthetic + comparison.cautions(),
        tables=comparison.tables(),
        charts=lambda: _learning_curves(comparison),
    ).write(path)


def report_on_pairs(
    verdicts: Sequence[str],
    findings: Sequence[str],
    warnings: Sequence[str],
    scores: Table,
    disputed: Mapping[str, np.ndarray],
    path: Path,
) -> None:
    """Write the report on runs that were scored on the same records."""
    columns = (values[:MOST_LISTED].tolist() for values in disputed.values())
    rows = [
        [measured(cell) if isinstance(cell, float) else cell for cell in row]
        for row in zip(*columns, strict=True)
    ]
    note = f"The first {len(rows):,} of {len(disputed['id']):,}. disagreements.csv has them all."
    Page(
        title="Comparison on the same records",
        lead=" ".join(verdicts),
        synthetic=SYNTHETIC in warnings,
        findings=findings,
        warnings=warnings,
        tables={"Scores": scores} if scores.rows else {},
        charts=lambda: [Listing("Where they disagree", note, list(disputed), rows)] if rows else [],
    ).write(path)


def _learning_curves(comparison: Comparison) -> list[Chart]:
    ranked = [
        (rank, place)
        for rank, places in zip(comparison.ranks, comparison.experiments, strict=True)
        for place in places
    ]
    histories = {
        # Matplotlib leaves a label that starts with an underscore out of the legend.
        "_" * (line >= COLOURS) + _label(comparison, rank, place): comparison.runs[place].history
        for line, (rank, place) in enumerate(ranked)
    }
    units = dict.fromkeys(("train/loss", "val/loss"), "scaled units")
    units = {f"val/{m.name}": m.unit for m in comparison.metrics if m.split == "val"} | units
    logged = {key for history in histories.values() for line in history for key in line}
    charts = [figures.overlaid(histories, key, units[key]) for key in units if key in logged]
    for chart in charts:
        for curve in chart.figure.axes[0].lines:
            if str(curve.get_label()).startswith("_"):
                curve.set(color="#d1d5db", linewidth=0.8, zorder=1.5)
    caption = f"A line for each run. The first {COLOURS} are in colour."
    return [replace(c, caption=caption) for c in charts] if len(ranked) > COLOURS else charts


def _label(comparison: Comparison, rank: str, place: int) -> str:
    """Such as `#1 fast: lr=0.01`."""
    values = " ".join(
        f"{key.rpartition('.')[2]}={shown[place]}" for key, shown in comparison.settings.items()
    )
    summary = textwrap.shorten(values, LABEL_WIDTH, placeholder=" ...")
    prefix = f"#{rank} " if len(comparison.groups) == 1 and rank.isdecimal() else ""
    return prefix + comparison.names[place] + (f": {summary}" if summary else "")
