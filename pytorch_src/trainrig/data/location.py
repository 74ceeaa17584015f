"""Where a loader's data is: in `data_dir`, else in `./data`, else synthetic and in the cache."""

from collections.abc import Callable
from pathlib import Path

from trainrig.data.cache.folder import cached_folder
from trainrig.data.options import ARGS
from trainrig.errors import ConfigError, DataError
from trainrig.io.files import absolute, cache_root
from trainrig.terminal import log

SYNTHETIC_MARK = "SYNTHETIC.txt"
"""The file that demo data holds, to say what it is."""
_NOT_MEASURED = "Nothing here was measured."
DATA_DIR_KEY = f"{ARGS}.data_dir"
"""Inference knows by this key that an error is about the place of the data."""


def given_or_demo(
    data_dir: str | Path | None, demo_name: str, write_demo: Callable[[Path], None]
) -> Path:
    """Return the path to read, which need not exist if given. `demo_name` carries a version."""
    demo = cache_root() / "demo" / demo_name
    given = absolute("data" if data_dir is None else data_dir)
    # A run stores the demo's path, and must go on working after the cache is deleted.
    if given != demo and (data_dir is not None or given.exists()):
        return given

    def write(partial: Path) -> None:
        log.info(f"Writing synthetic demo data to {demo}")
        write_demo(partial)

    try:
        cached_folder(demo, write)
    except OSError as error:
        raise ConfigError(
            f"it is unset, and demo data cannot be written to {demo} ({error.strerror}). "
            "TRAINRIG_CACHE sets another folder.",
            DATA_DIR_KEY,
        ) from error
    return demo


def start_demo(folder: Path, about: str, records: int, fewest: int, most: int) -> None:
    """Check the number of `records`, and make the folder with its note `about` the data."""
    if not fewest <= records <= most:
        raise ConfigError(f"This demo data has {fewest} to {most:,} records, not {records:,}.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SYNTHETIC_MARK).write_text(f"{about} {_NOT_MEASURED}\n", encoding="utf-8")


def is_demo(location: Path) -> bool:
    """Return whether a folder, or the folder of a file, holds the note of `start_demo`."""
    note = (location if location.is_dir() else location.parent) / SYNTHETIC_MARK
    return note.is_file() and _NOT_MEASURED.encode() in note.read_bytes()


def require_inside(path: str, owner: str) -> None:
    """Refuse a path, written in a file of the data, that leads out of the data's folder."""
    if (
        path.startswith(("/", "\\"))
        or ".." in path.replace("\\", "/").split("/")
        or path[1:2] == ":"
    ):
        raise DataError(f"{owner} names '{path}', which lies outside the data folder.")
