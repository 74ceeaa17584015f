"""What trainrig says while it works: log lines, progress bars and tables."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger("trainrig")


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Keep each distinct warning logged in the block, for `run.json` and the report."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage() not in messages:
                messages.append(record.getMessage())

    collector = Collector(logging.WARNING)
    log.addHandler(collector)
    try:
        yield messages
    finally:
        log.removeHandler(collector)


def is_interactive() -> bool:
    return sys.stdout.isatty() and log.isEnabledFor(logging.INFO)


@contextmanager
def progress_bar(
    label: str, total: int, *, shown: bool | None = None
) -> Iterator[Callable[..., None]]:
    """Yield `update(completed, note="")`. By default the bar shows on a terminal only."""
    if not (is_interactive() if shown is None else shown):
        yield lambda completed, note="": None
        return
    from rich import progress

    with progress.Progress(
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda completed, note="": bar.update(task, completed=completed, description=note)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row))
    # Piped output is not wrapped, so that it can be searched.
    width = None if sys.stdout.isatty() else 1000
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)
