"""Which files hold the samples, and which one is the table of records."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainrig.data.location import DATA_DIR_KEY
from trainrig.data.options import ARGS
from trainrig.datasets.series import ucr
from trainrig.datasets.series.curves import Reading
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed
from trainrig.io.files import absolute
from trainrig.io.tables import Table, is_table

FEW_FILES = 20


@dataclass(frozen=True)
class Layout:
    location: Path
    samples: Sequence[Path]
    table: Path | None


def find_layout(
    data_dir: str | Path | None, samples: str | None, table: str | None, reading: Reading
) -> Layout:
    """`samples` and `table` are relative to `data_dir`, or to its folder if it is a file."""
    location = absolute("data" if data_dir is None else data_dir)
    if not location.exists():
        raise ConfigError(f"there is no file or folder {location}.", DATA_DIR_KEY)
    folder = location if location.is_dir() else location.parent
    given = {key: folder / name for key, name in (("samples", samples), ("table", table)) if name}
    for key, path in given.items():
        if not path.exists():
            raise ConfigError(f"there is no file {path}.", f"{ARGS}.{key}")
    records, place = given.get("table"), given.get("samples", location)
    if place.is_dir() and (archive := _archive_files(place)):
        return Layout(location, archive, records)

    beside = [path for path in _tables_in(location) if path != records]
    files = [path for path in _tables_in(place) if path != records]
    if not samples and len(files) < 2 and location.is_dir() and files != [location]:
        inner = [
            found for path in _visible(location) if path.is_dir() and (found := _tables_in(path))
        ]
        # A folder of curves goes with the table beside it, but not with a long table.
        if len(inner) == 1 and (not files or _lists_records(files[0], reading)):
            files = inner[0]
    if not files:
        raise ConfigError(f"{place} holds no CSV, Parquet, .tsv or .ts file.", DATA_DIR_KEY)
    if records is None and location.is_dir():
        if outside := [path for path in beside if path not in files]:
            records = _only([path for path in outside if _lists_records(path, reading)])
        elif not samples:
            records = _table_among(files, reading)
    return Layout(location, [path for path in files if path != records], records)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] not in "._~")


def _tables_in(place: Path) -> list[Path]:
    """A file, or a Parquet data set in `key=value` folders, is one table."""
    if not place.is_dir():
        return [place]
    paths = _visible(place)
    if any("=" in path.name and path.is_dir() for path in paths) and is_table(place):
        return [place]
    return [path for path in paths if not path.is_dir() and is_table(path)]


def _archive_files(folder: Path) -> list[Path]:
    """The training and the test file of a UCR data set, or the folder's only `.ts`."""
    paths = _visible(folder)
    sets: dict[str, dict[str, list[Path]]] = {}
    for path in reversed(paths):
        if (match := ucr.SPLIT_FILE.fullmatch(path.name)) and ucr.is_ucr(path):
            sets.setdefault(match[1], {}).setdefault(match[2].upper(), []).append(path)
    if len(sets) > 1 and folder.name not in sets:
        raise ConfigError(f"{folder} holds several data sets: {listed(sets)}.", DATA_DIR_KEY)
    if sets:
        by_split = sets[folder.name if folder.name in sets else min(sets)]
        return [min(files) for files in by_split.values()]
    found = [path for path in paths if path.suffix.lower() == ".ts"]
    if len(found) > 1:
        raise ConfigError(f"name one of {listed(path.name for path in found)}.", DATA_DIR_KEY)
    return found


def _table_among(files: Sequence[Path], reading: Reading) -> Path | None:
    """The file that has ids, about one row for each, and a header unlike the others'."""
    if len(files) < 2:
        return None
    if len(files) > FEW_FILES:
        # The curves' files are named alike, and two of a kind are enough to show their header.
        kinds: dict[str, list[Path]] = {}
        for path in files:
            kinds.setdefault(_pattern(path), []).append(path)
        files = [path for kind in kinds.values() for path in kind[:2]]
    opened: dict[Path, Table] = {}
    for path in files:
        try:
            opened[path] = reading.open(path)
        except DataError:
            if len(files) == 2:  # Among more, it is one damaged record.
                raise
    headers = Counter(frozenset(table.names) for table in opened.values())
    odd = [path for path, table in opened.items() if headers[frozenset(table.names)] == 1]
    nameless = [path for path in odd if not opened[path].id_column]
    key, lacked = f"{ARGS}.id_column", f"the column '{reading.id_names[0]}'"
    if len(files) == len(nameless) == 2 and (shared := frozenset.intersection(*headers)):
        names = " nor ".join(path.name for path in odd)
        raise ConfigError(
            f"neither {names} has {lacked}. They share: {listed(sorted(shared))}.", key
        )
    if len(odd) == 1 and nameless and [*map(_pattern, files)].count(_pattern(odd[0])) == 1:
        names = listed(opened[odd[0]].names)
        raise ConfigError(f"{odd[0].name}, unlike the curves, has {names}, but not {lacked}.", key)
    return _only([path for path in odd if _lists_records(path, reading)])


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _lists_records(path: Path, reading: Reading) -> bool:
    """A stray duplicate does not make a table one of samples: it is refused when that is read."""
    table = reading.open(path)
    return table.id_column is not None and 2 * len(np.unique(table.keys)) > len(table)


def _only(tables: Sequence[Path]) -> Path | None:
    if len(tables) > 1:
        names = listed(path.name for path in tables)
        raise ConfigError(f"say which of these lists the records: {names}.", f"{ARGS}.table")
    return tables[0] if tables else None
