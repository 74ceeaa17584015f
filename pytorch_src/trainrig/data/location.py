"""Where a loader's data is: in `data_dir`, else in `./data`, else synthetic and in the cache."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from trainrig.errors import ConfigError
from trainrig.files import absolute, cache_root
from trainrig.terminal import log

DATA_DIR_KEY = "data_loader.args.data_dir"
"""Inference knows by this key that an error is about the place of the data."""


def given_or_demo(
    data_dir: str | Path | None, demo_name: str, write_demo: Callable[[Path], None]
) -> Path:
    """The path to read, which need not exist if it was given. `demo_name` carries a version."""
    demo = cache_root() / "demo" / demo_name
    given = absolute("data" if data_dir is None else data_dir)
    # A run stores the demo's path, and must go on working after the cache is deleted.
    if given != demo and (data_dir is not None or given.exists()):
        return given
    try:
        demo.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{demo}.lock"):
            if not demo.exists():
                log.info(f"Writing synthetic demo data to {demo}")
                partial = Path(f"{demo}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                write_demo(partial)
                partial.rename(demo)
    except OSError as error:
        raise ConfigError(
            f"it is unset, and demo data cannot be written to {demo} ({error.strerror}). "
            "TRAINRIG_CACHE sets another folder.",
            DATA_DIR_KEY,
        ) from error
    return demo
