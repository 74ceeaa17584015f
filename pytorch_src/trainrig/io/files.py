"""Reading text, and writing files that are either whole or absent."""

import csv
import errno
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import platformdirs

from trainrig.errors import RunError, TrainrigError

Stamp = tuple[int, int, int]
"""Size, modification time and change time. The last shows an edit that put the others back."""


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def cache_root() -> Path:
    return absolute(os.environ.get("TRAINRIG_CACHE") or platformdirs.user_cache_dir("trainrig"))


def stamp_of(file: str | Path | int) -> Stamp | None:
    """Return a value that changes when a file does, or None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it takes a descriptor too, and is quicker)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_text(path: Path, error: type[TrainrigError]) -> str:
    """Return the text of a UTF-8 file. Whatever goes wrong is raised as `error`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        advice = "Save this file as UTF-8 (in Excel: CSV UTF-8)."
        raise error(f"{path} is not UTF-8 text. {advice}") from None
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from cause


def read_json(path: Path, error: type[TrainrigError]) -> dict[str, Any]:
    text = read_text(path, error)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as cause:
        raise error(
            f"{path}, line {cause.lineno}: the JSON is broken or cut short ({cause.msg})."
        ) from cause
    except ValueError as cause:
        raise error(f"{path} holds a number with too many digits.") from cause
    except RecursionError:
        raise error(f"{path} is nested too deeply.") from None
    if not isinstance(content, dict):
        raise error(f"{path} should hold a JSON object.")
    return content


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as cause:
        raise RunError(f"Cannot write {path}: {cause.strerror}.") from cause
    finally:
        partial.unlink(missing_ok=True)


def is_disk_full(error: BaseException) -> bool:
    """Return whether a write failed for want of room: on the disk, in a quota or in the file."""
    cause = error.__cause__ if isinstance(error, RunError) else error
    full = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return isinstance(cause, OSError) and cause.errno in full


def describe_full_disk(error: Any) -> str:
    return f"Cannot write {error.filename or 'a file'}: {error.strerror}."


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_file(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_csv(path: Path, rows: Iterable[Sequence[object]], delimiter: str = ",") -> None:
    """Write rows that end in a line feed. A cell with any kind of line break is quoted."""
    lines: list[str] = []
    # Before Python 3.13, csv quotes a carriage return only if lines end in one.
    writer, rows = csv.writer(SimpleNamespace(write=lines.append), delimiter=delimiter), iter(rows)
    with atomic_file(path) as file:
        while True:
            writer.writerows(itertools.islice(rows, 10_000))
            if not lines:
                break
            file.write("".join([f"{line[:-2]}\n" for line in lines]).encode())
            lines.clear()


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
