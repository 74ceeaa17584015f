"""How long each machine went on after its recording's last sample."""

import re
from pathlib import Path

import numpy as np

from trainrig.data.options import ARGS
from trainrig.data.record_table import SPLIT_SPELLINGS
from trainrig.data.windows import Recordings
from trainrig.datasets.series.layout import split_in_name
from trainrig.datasets.series.source import SeriesSource
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted
from trainrig.io.tables import open_text

LIFE_COLUMN, KEY = "remaining_life", f"{ARGS}.life_left"


def life_left_of(
    series: SeriesSource, recordings: Recordings, given: float | str | None
) -> np.ndarray:
    """Return the samples from each recording's end to its failure, or NaN where that is unknown.

    `given` is a number for all, a column, or a file with a number on each line. With `auto`, the
    recordings ran to failure, but not those that the data sets aside for testing: a benchmark stops
    these early. With None, as for new data, none is known to have failed.
    """
    count = len(recordings.names)
    if isinstance(given, int | float):
        return np.full(count, float(given))
    if given is not None and given in recordings.columns:
        if recordings.columns[given].dtype.kind not in "iuf":
            raise ConfigError(f"the column '{given}' does not hold numbers.", KEY)
        return recordings.columns[given].astype(float)

    marks = recordings.columns.get("split", np.full(count, "")).astype(str).tolist()
    is_tested = np.array([SPLIT_SPELLINGS.get(mark.casefold()) == "test" for mark in marks])
    # One file of test recordings has no column `split`, but is no more likely to end in failures.
    is_cut_short = is_tested | [split_in_name(file) == "test" for file in series.curves.files]
    life = np.where(is_cut_short | (given is None), np.nan, 0.0)
    files = series.layout.life_files
    if given and given != "auto":
        place = series.layout.location
        folder = place if place.is_dir() else place.parent
        if not (files := [folder / given])[0].is_file():
            raise ConfigError(f"'{given}' is neither a number, a column nor a file.", KEY)
    if files:
        told = np.flatnonzero(is_tested) if is_tested.any() else np.arange(count)
        ends = np.concatenate([_numbers_in(file) for file in files])
        if len(ends) != len(told):
            raise DataError(
                f"{files[0]} gives the life left of {counted(len(ends), 'recording')}, but there "
                f"are {len(told):,}{' to test on' * bool(is_tested.any())}."
            )
        life[sorted(told, key=lambda number: _place(recordings.names[number]))] = ends
    return life


def _place(name: str) -> list[str]:
    """Return what puts `test/9` before `test/10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _numbers_in(path: Path) -> np.ndarray:
    """Return the number on each line, below a header if there is one."""
    with open_text(path) as file:
        lines = [line.strip() for line in file if line.strip()]
    lines = lines[1:] if lines and lines[0][0].isalpha() else lines
    try:
        return np.array(lines, float)
    except ValueError as error:
        raise DataError(f"{path} should have one number on each line ({error}).") from None
