"""The folder of a run or of an inference."""

import itertools
import json
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from trainrig.config.credentials import redacted
from trainrig.config.factory import untrusted_modules
from trainrig.config.files import to_yaml
from trainrig.errors import RunError, Stopped, TrainrigError
from trainrig.io.files import (
    absolute,
    describe_full_disk,
    is_disk_full,
    read_json,
    read_text,
    write_json,
    write_text,
)
from trainrig.migrations import RUN_VERSION, upgrade_run
from trainrig.terminal import command_to_type, short

RECORD, CONFIG, METRICS, REPORT = "run.json", "config.yaml", "metrics.jsonl", "report.html"
STEPS, LOCK, CHECKPOINTS = "steps.jsonl", ".lock", "checkpoints"
DATA_COPY, DATA_FILE = "data_copy", "data.parquet"
"""The folder and the file in which `trainrig.train` saves data from memory, before a run begins."""
START_AGAIN = "The same command starts it again."
SECONDS_FOR_A_KILLED_RUN_TO_END = 2


@dataclass(frozen=True)
class Folder:
    """The folder of a training or an inference, with its record in `run.json` and its lock."""

    path: Path

    @classmethod
    def create(cls, given: str | None, parent: Path, kind: str | None = None) -> Self:
        """Make the folder `given`, or else a new one in `parent`, named by the time."""
        try:
            if given is None:
                return cls(new_folder(absolute(parent)))
            cls.refuse_used(given, kind)
            absolute(given).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(f"Cannot create {error.filename}: {error.strerror}.") from error
        return cls(absolute(given))

    @classmethod
    def refuse_used(cls, given: str | Path | None, kind: str | None = None) -> None:
        """Refuse a folder that holds anything but what a job of this `kind` left unfinished."""
        folder = cls(absolute(given or "."))
        if given and folder._is_used and not (kind and folder.has_no_result(kind)):
            raise folder._refusal()

    @classmethod
    def open(cls, given: str | Path, kind: str | None = None) -> Self:
        """Return an existing folder. `kind` may insist on a `training` or an `inference`."""
        folder = cls(absolute(given))
        if not (folder.path / RECORD).is_file():
            raise RunError(f"{folder.path} is not a run: it has no {RECORD}.")
        if kind not in (None, found := folder.record.get("kind")):
            raise RunError(f"{folder.path} holds the results of {found}, not of {kind}.")
        return folder

    @property
    def record(self) -> dict[str, Any]:
        """The content of `run.json`. A job that had no chance to note its end is `killed`."""
        record = self._read_record()
        if record.get("status") == "running" and not self._is_locked():
            record = self._read_record()  # It may have ended between the two looks.
            return record | {"status": "killed"} if record["status"] == "running" else record
        return record

    @property
    def has_checkpoint(self) -> bool:
        """Whether there is a checkpoint to resume from."""
        return any((self.path / CHECKPOINTS).glob("step-*.pt"))

    @property
    def own_data(self) -> dict[str, str]:
        """The loader's arguments for the run's copy of its data, which moves with it, or none."""
        file = self.path / DATA_COPY / DATA_FILE
        return {"data_dir": str(file)} if file.is_file() else {}

    def has_no_result(self, kind: str) -> bool:
        """Return whether this is an unfinished inference, or a training that has saved nothing."""
        with suppress(RunError):
            record = self._read_record()
            has_logged = (self.path / METRICS).exists() and self.history
            has_saved = (
                self.has_checkpoint or any(self.path.glob("model/*.safetensors")) or has_logged
            )
            is_unfinished = record.get("kind") == kind and record.get("status") != "finished"
            return is_unfinished and not has_saved
        return False

    def note(self, **entries: Any) -> None:
        """Set entries of `run.json`. Credentials in URLs are hidden, here and on reading."""
        exists = (self.path / RECORD).exists()
        before = self._read_record() if exists else {"format_version": RUN_VERSION}
        write_json(self.path / RECORD, before | redacted(entries))

    def begin(self, kind: str, **entries: Any) -> None:
        """Write a new `run.json` in this locked folder, which must hold no other job's results."""
        self.refuse_used(self.path, kind)  # Another process may have been quicker to the lock.
        record = {"format_version": RUN_VERSION, "kind": kind, "status": "running"}
        record |= redacted(entries)
        if kind == "inference" and self._is_used and _work_of(self.record) != _work_of(record):
            raise self._refusal()
        write_json(self.path / RECORD, record)

    def way_on(self) -> str:
        """Return a sentence that says how to finish this unfinished job."""
        if not self.has_checkpoint:
            return START_AGAIN
        return f"Go on with\n  {command_to_type('train', *self.as_argument('resume'))}"

    def as_argument(self, key: str) -> list[str]:
        """Return the arguments with which a command opens this run."""
        trust = ["trust=true"] if untrusted_modules(self.record["config"]) else []
        return [f"{key}={short(self.path)}", *trust]

    def write_config(self, settings: Mapping[str, Any]) -> None:
        """Write `config.yaml`, and a copy in `run.json` against which a later edit shows."""
        write_text(self.path / CONFIG, to_yaml(redacted(settings)))
        self.note(config=settings)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each epoch, from `metrics.jsonl`."""
        return self.read_lines(METRICS)

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        """Return the lines of a `.jsonl` file, less one that a kill has cut short."""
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
        try:
            self.note(status="running", error=None)
            yield
            self.note(status="finished", finished=now(), warnings=warnings)
        except BaseException as error:
            if not is_disk_full(error):
                self._note_end(error, warnings)
                raise
            cause = str(error) if isinstance(error, RunError) else describe_full_disk(error)
            explained = RunError(f"{cause} Free some space. {self.way_on()}")
            self._note_end(explained, warnings)
            raise explained from error

    def _note_end(self, error: BaseException, warnings: Sequence[str]) -> None:
        status = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
        try:
            self.note(status=status, error=str(error), warnings=warnings)
        except TrainrigError:
            # On a full disk, a word can still be overwritten by one that is no longer.
            running = b'\n "status": "running"'
            with suppress(OSError, ValueError), (self.path / RECORD).open("r+b") as file:
                file.seek(file.read().index(running))
                file.write(f'\n "status": "{status}"'.encode().ljust(len(running)))

    def _read_record(self) -> dict[str, Any]:
        record = read_json(self.path / RECORD, RunError)
        upgrade_run(record, self.path / RECORD)
        return redacted(record)

    def _is_locked(self) -> bool:
        if not (self.path / LOCK).exists():
            return False
        try:
            with FileLock(self.path / LOCK, timeout=0):
                return False
        except OSError:  # It is held, or the folder is another user's and there is no telling.
            return True

    @property
    def _is_used(self) -> bool:
        return self.path.is_file() or any(p.name != DATA_COPY for p in self.path.glob("[!.]*"))

    def _refusal(self) -> RunError:
        advice = "."
        with suppress(RunError, KeyError):
            if self.has_checkpoint:
                advice = (
                    f", or go on with\n  {command_to_type('train', *self.as_argument('resume'))}"
                )
        return RunError(f"{self.path} exists, and is never overwritten. Name a new folder{advice}")


def _work_of(record: Mapping[str, Any]) -> str:
    """Return what decides an inference's files. A repeat with the same may overwrite them."""
    settings = {key: value for key, value in record.get("config", {}).items() if key != "trainer"}
    return json.dumps([settings, record.get("model"), record.get("data", {}).get("fingerprint")])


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
    """Return the local time in ISO 8601, with its zone."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def software() -> dict[str, Any]:
    """Return what `run.json` notes of the code that ran."""
    return {"packages": packages(), "git": git_state()}


def packages() -> dict[str, str]:
    """Return the version of Python and of each package that this process has imported."""
    versions = {
        name: getattr(sys.modules[name], "__dict__", {}).get("__version__")
        for name in sorted(name for name in list(sys.modules) if "." not in name)
        if name[0] != "_" and name not in sys.stdlib_module_names
    }
    known = {name: str(version) for name, version in versions.items() if isinstance(version, str)}
    return {"python": platform.python_version()} | known


def git_state() -> dict[str, Any] | None:
    """Return the working directory's commit and whether tracked files differ, if it has one."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return {
        "commit": lines.split()[2].decode(),
        "modified": any(not line.startswith(b"#") for line in lines.splitlines()),
    }
