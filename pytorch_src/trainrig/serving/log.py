"""Writing the log of the records that a server has answered. `io.tables.log` reads it."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core
from filelock import FileLock, Timeout

from trainrig.data import Field
from trainrig.data.field import TEXT, windowing_of
from trainrig.datasets.series import SeriesDataLoader
from trainrig.datasets.series.curves import SIGNAL
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import ConfigError
from trainrig.formatting import in_bytes, listed
from trainrig.io.tables.log import FILE_NAME, as_moment, log_files
from trainrig.predictor import Predictor
from trainrig.runs.folder import SECONDS_FOR_A_KILLED_RUN_TO_END

LOCK = ".trainrig-log.lock"
FILES = 16
"""A full log has about so many files, so it loses this small a part when the oldest goes."""


class LogFormat:
    """Turns the records of one model, with their answers, into the JSON lines of a log.

    Values are written as the model read them, so that reading the log needs none of the options
    by which its training files were read.
    """

    def __init__(self, predictor: Predictor, digest: str) -> None:
        recipe, loader = predictor.recipe, predictor.specs["data_loader"]
        has_curves = predictor.loader_class is SeriesDataLoader
        if not has_curves and predictor.loader_class is not TableDataLoader:
            message = f"only tables and curves can be logged, and this model reads {loader.type}."
            raise ConfigError(message, "log")
        if has_curves and SIGNAL not in recipe.needs(recipe.inputs):
            raise ConfigError(f"a log of curves needs '{SIGNAL}' among the inputs.", "log")
        if windowing_of(recipe.fields.values()):
            # Read back, each stretch would pass for a whole recording, with a start of its own.
            raise ConfigError("stretches of long recordings cannot be logged.", "log")
        self._fields, self._digest = recipe.raw, digest
        units = {
            name: field.unit_of(place)
            for field in recipe.raw.values()
            for place, name in enumerate(field.channels or [field.name])
            if field.unit_of(place) and not field.is_date
        }
        stated = {"units": units, "sample_rate": loader.args.get("sample_rate")}
        self._stated = {key: value for key, value in stated.items() if value and value != "auto"}

    def lines(
        self, records: Sequence[Mapping[str, Any]], predictions: Sequence[Mapping[str, Any]]
    ) -> list[bytes]:
        """Return a line for each record, whose values `messages.as_read` has converted."""
        head = {"time": as_moment(time.time()), "model": self._digest}
        entries = (
            {"id": str(prediction["id"]), **head}
            | {"answer": {name: value for name, value in prediction.items() if name != "id"}}
            | {**self._stated, "record": self._values(record)}
            for record, prediction in zip(records, predictions, strict=True)
        )
        # It writes a curve's numbers several times as fast as `json` does.
        return [pydantic_core.to_json(entry, inf_nan_mode="null") + b"\n" for entry in entries]

    def _values(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return the model's fields, and any other single values, such as a date or a machine."""
        values = {}
        for name, value in record.items():
            if name in self._fields:
                values[name] = _of_field(value, self._fields[name])
            elif name != "id" and not isinstance(value, list | dict):
                values[_encodable(name)] = _encodable(value) if isinstance(value, str) else value
        return values


def _of_field(value: Any, field: Field) -> Any:
    if field.dtype == TEXT:
        return _encodable(str(value))
    numbers = np.asarray(value, float)
    if field.channels:
        return dict(zip(field.channels, numbers.T.tolist(), strict=True))
    if field.shape:
        return numbers.tolist()
    number = numbers.item()
    if field.is_date:
        return as_moment(number) if abs(number) < 2e11 else None  # Up to a year of four digits.
    if field.dtype == "bool" and number in (0, 1):
        return bool(number)
    return int(number) if field.dtype == "int64" and number.is_integer() else number


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


class Log:
    """A folder of at most `most_bytes`, to which lines are appended. Open one with `open_log`.

    No byte in it is ever changed, so that others can read it at any time. A file that may end in
    half a line is not written to again.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes = folder, most_bytes
        self._sizes: dict[Path, int] = {}
        """The size of each of its files, oldest first."""
        self._file: Path | None = None
        self._begin_file()

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def append(self, line: bytes) -> None:
        """Hand a line to the operating system, which keeps it if this process is killed.

        Raises `OSError` if the line is not in the log.
        """
        if len(line) > self.most_bytes:
            raise OSError(f"a record takes {in_bytes(len(line))}, which is more than log_mb")
        if not self._file or self._sizes[self._file] + len(line) > self.most_bytes / FILES:
            self._begin_file()
        while self.size + len(line) > self.most_bytes:
            oldest = next(iter(self._sizes))
            oldest.unlink(missing_ok=True)
            del self._sizes[oldest]
        assert self._file
        written = _append(self._file, line)
        self._sizes[self._file] += written
        if written < len(line):
            self._file = None
            raise OSError("there was room for only a part of a record")

    def _begin_file(self) -> None:
        """Go on in a new file, or in the newest if that is empty. The folder is listed anew."""
        files = log_files(self.folder)
        self._sizes = {file: file.stat().st_size for file in files.values()}
        self._file, number = None, max(files, default=0)
        is_empty = number in files and not self._sizes[files[number]]
        file = files[number] if is_empty else self.folder / FILE_NAME.format(number + 1)
        _append(file, b"")
        self._file, self._sizes[file] = file, 0


def _append(file: Path, content: bytes) -> int:
    """The file is opened each time, so that nothing is written to one that has been deleted."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        return os.write(descriptor, content)
    finally:
        os.close(descriptor)


@contextmanager
def open_log(folder: Path, most_bytes: int) -> Iterator[Log]:
    """Start a log in a new or empty folder, or go on with one. No other server may write there."""
    lock = FileLock(folder / LOCK, timeout=SECONDS_FOR_A_KILLED_RUN_TO_END, mode=0o600)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        others = [path.name for path in folder.glob("[!.]*") if path.name != "lost+found"]
        if others and not log_files(folder):
            # `data=` would read the log in their place from now on.
            advice = "Give a new or empty folder."
            raise ConfigError(f"{folder} holds other files ({listed(others, 3)}). {advice}", "log")
        with suppress(PermissionError):  # A mounted volume is not ours, but our files are.
            folder.chmod(0o700)
        lock.acquire()
        log = Log(folder, most_bytes)
    except Timeout:
        raise ConfigError(f"another server writes {folder}. Give each its own.", "log") from None
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}.", "log") from error
    try:
        if log.size > most_bytes:
            raise ConfigError(
                f"{folder} already holds {in_bytes(log.size)}, and the first request would delete "
                f"all but {in_bytes(most_bytes)}. Raise the limit, or remove the oldest files.",
                "log_mb",
            )
        yield log
    finally:
        lock.release()
