"""Set runs side by side: the options that differ, the scores, and the learning curves.

trainrig compare RUN RUN ... [out=DIR] [report=false]
trainrig compare OLD NEW ... data=PATH [feedback=FILE]

A folder of runs, such as a sweep's, stands for all of them. With data=, all runs are scored on
those of its records that none has trained on, and each later run is set against the first. Then,
as for infer.py: split, trust, data_loader.args.KEY, task.args.KEY and trainer.threads.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from trainrig.cli.arguments import Parser, model_settings, names_for
from trainrig.config.overrides import as_switch, parse_overrides, peek, take
from trainrig.errors import ConfigError
from trainrig.io.files import absolute
from trainrig.runs.comparison import Comparison
from trainrig.runs.folder import RECORD, REPORT, Folder
from trainrig.terminal import log, print_table, short

DATA_KEYS = (
    *("data", "feedback", "split", "trust", "data_loader.args", "task.args"),
    *("trainer.threads", "trainer.accelerator"),
)


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    given = parser.parse_args(arguments).runs
    options = [word for word in given if re.match(r"[\w.]+=", word) and not Path(word).is_dir()]
    overrides = parse_overrides(options)
    out, report = take(overrides, "out"), take(overrides, "report")
    paths = [path for word in given if word not in options for path in _runs_in(absolute(word))]
    if not paths:
        parser.error("name the runs to compare")
    runs = [Folder.open(path, "training") for path in dict.fromkeys(paths)]
    wanted = report is None or as_switch(report, "report")
    config = model_settings(str(paths[0]), overrides, *DATA_KEYS)
    new_folder = partial(Folder.create, out, Path("runs", "comparisons"))
    if not overrides:
        show(runs, new_folder().path if wanted else None)
        return 0
    if peek(overrides, "data") is None:
        raise ConfigError("it needs data=PATH.", overrides[0].key_or_group)
    if len(runs) < 2:
        parser.error("with data=, name two different runs or more")
    Folder.refuse_used(out)
    from trainrig.inference.comparison import compare_on_data

    names, config = (
        names_for([run.path for run in runs]),
        config.model_copy(update={"report": wanted}),
    )
    compare_on_data(runs, names, config, new_folder if wanted or out else None)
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
