"""Set runs side by side: the settings that differ, the scores, and the learning curves.

A folder of runs, such as a sweep's, stands for all of them. out=DIR says where the report goes,
and report=false skips it.
"""

from collections.abc import Sequence
from pathlib import Path

from trainrig.cli.arguments import Parser, names_for
from trainrig.config.overrides import as_switch, parse_overrides, take
from trainrig.io.files import absolute
from trainrig.runs.comparison import Comparison
from trainrig.runs.folder import RECORD, REPORT, Folder
from trainrig.terminal import log, print_table, short


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    given = parser.parse_args(arguments).runs
    settings = [word for word in given if word.startswith(("out=", "report="))]
    overrides = parse_overrides(settings)
    out, report = take(overrides, "out"), take(overrides, "report")
    paths = [path for word in given if word not in settings for path in _runs_in(absolute(word))]
    if not paths:
        parser.error("name the runs to compare")
    runs = [Folder.open(path, "training") for path in dict.fromkeys(paths)]
    wanted = report is None or as_switch(report, "report")
    show(runs, Folder.create(out, Path("runs", "comparisons")).path if wanted else None)
    return 0


def show(
    runs: Sequence[Folder],
    report_folder: Path | None,
    *,
    is_sweep: bool = False,
    by_loss: bool = False,
) -> None:
    """Print the ranking and the settings that differ, and write the report if it has a folder."""
    comparison = Comparison(runs, names_for([run.path for run in runs]), by_loss)
    for table in comparison.tables(is_sweep).values():
        if table.rows:
            print_table(table.header, table.rows)
    for caution in comparison.cautions():
        log.warning(caution)
    if report_folder:
        from trainrig.report.comparison import report_on_comparison

        report_on_comparison(comparison, report_folder / REPORT)
        log.info(f"Report: {short(report_folder / REPORT)}")


def _runs_in(folder: Path) -> list[Path]:
    """Return the runs in a sweep's folder, or else the folder itself."""
    inside = sorted(path.parent for path in folder.glob(f"*/{RECORD}"))
    return [folder] if (folder / RECORD).exists() or not inside else inside
