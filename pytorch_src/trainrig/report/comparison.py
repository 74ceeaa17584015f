"""The report that sets runs side by side."""

from collections.abc import Sequence
from pathlib import Path

from trainrig.formatting import counted
from trainrig.report import learning
from trainrig.report.page import Page
from trainrig.runs import ranking
from trainrig.runs.folder import Folder
from trainrig.runs.inventory import SYNTHETIC


def report_on_comparison(runs: Sequence[Folder], names: Sequence[str], path: Path) -> None:
    records = [run.record for run in runs]
    histories = {name: run.history for name, run in zip(names, runs, strict=True)}
    units = dict.fromkeys(("train/loss", "val/loss"), "scaled units")
    units |= {f"val/{r['score']['name']}": r["score"]["unit"] for r in records}
    logged = {key for history in histories.values() for line in history[:1] for key in line}
    synthetic = any(record["data"]["synthetic"] for record in records)
    Page(
        title="Comparison",
        lead=f"{counted(len(runs), 'run')}, best first. Those that differ only in seed or fold "
        "share a row, as mean ± standard deviation.",
        synthetic=synthetic,
        warnings=[SYNTHETIC] * synthetic,
        tables={
            "Scores": ranking.ranked(runs, names),
            "Settings that differ": ranking.differences(runs, names),
        },
        charts=lambda: [learning.overlaid(histories, k, units[k]) for k in units if k in logged],
    ).write(path)
