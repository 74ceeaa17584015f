"""What trainrig says while it works: log lines, progress bars and tables."""

import logging
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trainrig.errors import Stopped, TrainrigError
from trainrig.formatting import one_line, printable, without_credentials

log = logging.getLogger("trainrig")


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, since a progress bar swaps them for its own.
        if record.levelno >= logging.WARNING:
            print_error(f"warning: {record.getMessage()}")
        else:
            print(printable(record.getMessage()), flush=True)


_printer = _Printer()


class _Discreet:
    """A stream that hides the credentials of URLs, which libraries and tracebacks print too."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(without_credentials(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def print_error(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_log(shown: bool = True) -> None:
    """Print news to stdout and warnings to stderr, or nothing at all."""
    log.setLevel(logging.INFO)
    log.propagate = False
    _printer.setLevel(logging.INFO if shown else logging.CRITICAL)
    log.addHandler(_printer)
    for name in ("stdout", "stderr"):
        if not isinstance(getattr(sys, name), _Discreet):
            setattr(sys, name, _Discreet(getattr(sys, name)))


class _Relay(logging.Handler):
    """Hands records to the calling program's logging, and prints the news that it leaves out."""

    def __init__(self) -> None:
        super().__init__()
        self._theirs = theirs = logging.Logger(log.name, log.getEffectiveLevel())
        theirs.parent, theirs.handlers = log.parent, log.handlers
        theirs.propagate, theirs.disabled = log.propagate, log.disabled
        self._wants_news = log.level < logging.WARNING

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = printable(without_credentials(record.getMessage())), ()
        is_news = record.levelno < logging.WARNING
        if self._theirs.isEnabledFor(record.levelno) and (
            self._theirs.hasHandlers() or not is_news
        ):
            self._theirs.handle(record)
        elif is_news and self._wants_news and is_log_shown():
            _printer.emit(record)


@contextmanager
def log_for_caller(verbose: bool) -> Iterator[None]:
    """Log by the calling program's configuration, and print news if `verbose`.

    The run hears its own warnings at whatever level the caller listens.
    """
    level, shown, others = log.level, _printer.level, (log.handlers, log.propagate, log.disabled)
    log.handlers, log.propagate, log.disabled = [_Relay()], False, False
    log.setLevel(logging.INFO)
    _printer.setLevel(logging.INFO if verbose else logging.CRITICAL)
    try:
        yield
    finally:
        log.handlers, log.propagate, log.disabled = others
        log.setLevel(level)
        _printer.setLevel(shown)


def is_log_shown() -> bool:
    """Return whether this process prints. Of several ranks, only the first does."""
    return _printer.level == logging.INFO


def explain(error: TrainrigError) -> int:
    """Print an error as its one message, and return the exit status that goes with it."""
    if not isinstance(error, Stopped):
        print_error(f"error: {error}")
    elif is_log_shown():  # All ranks stop together, and the first says so.
        print_error(str(error))
    return error.status


def short(path: Path) -> Path:
    """Return `path` from the working directory, if it lies below that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def command_to_type(command: str, *arguments: str) -> str:
    """Return the shell command that runs `train` or `infer` from here, in this environment."""
    python, on_path = Path(sys.executable), shutil.which("python")
    if on_path and Path(on_path).parent == python.parent:
        python = Path("python")
    if Path(f"{command}.py").is_file() and Path("pytorch_src", "trainrig").is_dir():
        return shlex.join([str(short(python)), f"{command}.py", *arguments])
    return shlex.join([str(short(python)), "-m", "trainrig", command, *arguments])


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Keep each distinct warning logged in the block, for `run.json` and the report."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (message := without_credentials(record.getMessage())) not in messages:
                messages.append(message)

    collector = Collector(logging.WARNING)
    log.addHandler(collector)
    try:
        yield messages
    finally:
        log.removeHandler(collector)


def is_interactive() -> bool:
    return sys.stdout.isatty() and is_log_shown()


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
        yield lambda completed, note="": bar.update(
            task, completed=completed, description=one_line(note)
        )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        *(Column(one_line(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD
    )
    for row in rows:
        table.add_row(*(one_line(str(cell)) for cell in row))
    # Piped output is not wrapped, so that it can be searched.
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))
