"""The folder of a run or of an inference."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from trainrig.config.factory import untrusted_modules
from trainrig.config.reading import to_yaml
from trainrig.errors import RunError, Stopped, TrainrigError
from trainrig.io.files import absolute, check_version, read_json, read_text, write_json, write_text
from trainrig.terminal import short

RUN_VERSION = 1
RECORD, CONFIG, METRICS, REPORT = "run.json", "config.yaml", "metrics.jsonl", "report.html"
STEPS, LOCK = "steps.jsonl", ".lock"
SECONDS_FOR_A_KILLED_RUN_TO_END = 2


@dataclass(frozen=True)
class Folder:
    """`run.json` gives the format version of all that is here, apart from `model/`."""

    path: Path

    @classmethod
    def create(cls, given: str | None, parent: Path) -> Self:
        """The folder `given`, or else a new one in `parent`, named by the time."""
        try:
            if given is None:
                return cls(new_folder(absolute(parent)))
            cls.refuse_used(given)
            absolute(given).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(f"Cannot create {error.filename}: {error.strerror}.") from error
        return cls(absolute(given))

    @staticmethod
    def refuse_used(given: str | Path | None) -> None:
        path = absolute(given or ".")
        if given and path.exists() and (path.is_file() or any(path.glob("[!.]*"))):
            advice = f", or go on with resume={given}" if (path / "checkpoints").is_dir() else ""
            raise RunError(f"{path} exists, and is never overwritten. Name a new folder{advice}.")

    @classmethod
    def open(cls, given: str | Path, kind: str | None = None) -> Self:
        """An existing folder. `kind` may insist on a `training` or an `inference`."""
        folder = cls(absolute(given))
        if not (folder.path / RECORD).is_file():
            raise RunError(f"{folder.path} is not a run: it has no {RECORD}.")
        if kind not in (None, found := folder.record.get("kind")):
            raise RunError(f"{folder.path} holds the results of {found}, not of {kind}.")
        return folder

    @property
    def record(self) -> dict[str, Any]:
        record = read_json(self.path / RECORD, RunError)
        check_version(record.get("format_version"), RUN_VERSION, self.path / RECORD)
        return record

    def note(self, **entries: Any) -> None:
        """Set entries of `run.json`."""
        before = self.record if (self.path / RECORD).exists() else {"format_version": RUN_VERSION}
        write_json(self.path / RECORD, before | entries)

    def as_argument(self, key: str) -> list[str]:
        """The arguments with which a command opens this run."""
        trust = ["trust=true"] if untrusted_modules(self.record["config"]) else []
        return [f"{key}={short(self.path)}", *trust]

    def write_config(self, settings: Mapping[str, Any]) -> None:
        """`run.json` keeps a copy, against which a later edit of `config.yaml` shows."""
        write_text(self.path / CONFIG, to_yaml(settings))
        self.note(config=settings)

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.read_lines(METRICS)

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        """The lines of a `.jsonl` file, less one that a kill has cut short."""
        lines = read_text(self.path / name, RunError).split("\n")[:-1]
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise RunError(f"{self.path / name} is damaged: {error}.") from error

    def write_history(self, lines: Sequence[Mapping[str, Any]], name: str = METRICS) -> None:
        write_text(self.path / name, "".join(json.dumps(line) + "\n" for line in lines))

    def add_to_history(self, line: Mapping[str, Any], name: str = METRICS) -> None:
        try:
            with (self.path / name).open("ab") as file:
                file.write(f"{json.dumps(line)}\n".encode())
        except OSError as error:
            raise RunError(f"Cannot write {self.path / name}: {error.strerror}.") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from writing here."""
        lock = FileLock(self.path / LOCK, timeout=SECONDS_FOR_A_KILLED_RUN_TO_END)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(f"Another process is writing {self.path}.") from None
        except OSError as error:
            raise RunError(f"Cannot write in {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def running(self, warnings: Sequence[str]) -> Iterator[None]:
        """Keep the status in `run.json` true to how the block ends."""
        self.note(status="running", error=None)
        try:
            yield
        except BaseException as error:
            stopped = isinstance(error, Stopped | KeyboardInterrupt)
            with suppress(TrainrigError):  # A full disk must not hide the first error.
                self.note(
                    status="stopped" if stopped else "failed", error=str(error), warnings=warnings
                )
            raise
        self.note(status="finished", finished=now(), warnings=warnings)


def new_folder(parent: Path, prefix: str = "") -> Path:
    """Make a folder named by the time. Of two made in one second, the second gets a number."""
    parent.mkdir(parents=True, exist_ok=True)
    name = f"{prefix}{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}_{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
