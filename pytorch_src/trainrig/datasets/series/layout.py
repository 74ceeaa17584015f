"""Which files hold the samples, what their paths say, and which file is the table of records."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.options import ARGS
from trainrig.data.record_table import SPLIT_SPELLINGS
from trainrig.datasets.series import demo, ucr
from trainrig.datasets.series.curves import LIFE, Reading
from trainrig.datasets.series.formats import READERS, suffix_of
from trainrig.datasets.series.recordings import read_recording
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed
from trainrig.io.tables import Table, canonical_id, folded, is_table, open_text
from trainrig.io.tables.log import log_files

FEW_FILES = 20
PLAIN_TEXT = (".txt", ".dat", ".asc")
"""The suffixes of files that are read as tables if there is nothing else to read."""
PROSE = re.compile(r"readme|licen[cs]e|copying|changelog|notes", re.IGNORECASE)
_PART = re.compile(r"\{(\w+)\}|(\*)")


@dataclass(frozen=True)
class Layout:
    """The files of a data set, by their role."""

    location: Path
    samples: Sequence[Path]
    table: Path | None
    ids: Mapping[Path, str] = field(default_factory=dict)
    """The id that each file of samples has if it is one record."""
    columns: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)
    """What the path of each file says of its records. Empty if no path says anything."""
    passed_over: Sequence[Path] = ()
    """Files that could hold samples, but do not fit the pattern or hold only metadata."""
    unnamed_folders: str | None = None
    """If several levels of folders could be the `label`, so that none is: a sentence on that."""
    life_files: Sequence[Path] = ()
    """Files such as `RUL.txt`, which say how long machines lived on after their recordings."""


def find_layout(
    data_dir: str | Path | None,
    samples: str | None,
    table: str | None,
    reading: Reading,
    pattern: str | None = None,
    nested: bool = True,
) -> Layout:
    """Find the files. `samples` and `table` are relative to `data_dir`, or to a file's folder."""
    location = given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo)
    if not location.exists():
        raise ConfigError(f"there is no file or folder {location}.", DATA_DIR_KEY)
    if logged := log_files(location):
        return Layout(location, list(logged.values()), None)
    folder = location if location.is_dir() else location.parent
    given = {key: folder / name for key, name in (("samples", samples), ("table", table)) if name}
    for key, path in given.items():
        if not path.exists():
            raise ConfigError(f"there is no file {path}.", f"{ARGS}.{key}")
    records, place = given.get("table"), given.get("samples", location)
    if place.is_dir() and not pattern and (archive := _archive_files(place)):
        return Layout(location, archive, records)

    everything = [path for path in _files_in(place) if path != records]
    lives = [path for path in everything if reading.is_long and _gives_life(path)]
    everything = [path for path in everything if path not in lives] or everything
    root = place.parent if everything == [place] else place
    beside = [path for path in _tables_in(location) if path not in (records, *lives)]
    readable = [path for path in everything if is_table(path) or suffix_of(path) in READERS]
    if pattern and (matched := _matching(pattern, everything, root)):
        files = list(matched)
    elif everything == [place]:
        files, matched = everything, {}
    elif pattern:
        found = listed((path.relative_to(root) for path in everything), 3)
        raise ConfigError(f"no file in {place} fits it. The files are: {found}.", f"{ARGS}.pattern")
    else:
        files = (
            _sample_files(everything, readable, reading)
            if nested
            else _top_tables(readable, root, reading)
        )
        matched = {}
    if not files:
        raise ConfigError(
            f"{place} holds no CSV, Parquet, .tsv or .ts file, and none of {listed(READERS)}.",
            DATA_DIR_KEY,
        )
    if records is None and location.is_dir():
        if outside := sorted(set(beside) - set(files)):
            records = _only([path for path in outside if _lists_records(path, reading)])
        elif not samples:
            records = _table_among(files, beside, reading)
    files = [path for path in files if path != records]
    parts, unnamed = {path: matched[path] for path in files if matched}, None
    if not matched:
        parts, unnamed = _folder_columns(files, root, nested)
        for path, split in _splits_in_names(files).items() if reading.is_long else ():
            parts[path].setdefault("split", split)
    ids = _unique_ids({path: parts[path].pop("id", "") or _stem(path) for path in files}, root)
    others = sorted(set(readable) - {*files, records})
    columns = parts if any(parts.values()) else {}
    return Layout(location, files, records, ids, columns, others, unnamed, lives)


def _gives_life(path: Path) -> bool:
    """Return whether a file is named for the remaining life, and has one value on a line."""
    if not LIFE.fullmatch(folded(_stem(path))) or suffix_of(path) not in (".csv", *PLAIN_TEXT):
        return False
    with open_text(path) as file:
        return not re.search(r"[\s,;]", file.readline().strip())


def split_in_name(path: Path) -> str | None:
    """Return the split that a file is named for, as `test_1.txt` is."""
    words = set(re.split("[^a-z]+", _stem(path).casefold()))
    named = {SPLIT_SPELLINGS[word] for word in words & SPLIT_SPELLINGS.keys()}
    return named.pop() if len(named) == 1 else None


def _splits_in_names(files: Sequence[Path]) -> dict[Path, str]:
    """Return each file's split, if all are named for one, and some train and some do not."""
    splits = {path: split for path in files if (split := split_in_name(path))}
    return splits if len(splits) == len(files) and {"train"} < set(splits.values()) else {}


def _files_in(place: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at any depth, other than hidden ones and those of trainrig's own runs."""
    if _tables_in(place) == [place]:
        yield place
    elif (real := place.resolve()) not in above and not (above and (place / "run.json").exists()):
        for path in _visible(place):
            yield from _files_in(path, (*above, real)) if path.is_dir() else [path]


def _sample_files(
    everything: Sequence[Path], readable: Sequence[Path], reading: Reading
) -> list[Path]:
    """Return the files to read. JSON beside files of another format may be only their metadata."""
    texts = [p for p in everything if suffix_of(p) in PLAIN_TEXT and not PROSE.search(p.stem)]
    if len(texts) > len(readable) and all(
        PROSE.search(p.stem) or len(readable) < 3 for p in readable
    ):
        readable = sorted({*readable, *texts})
    kinds = Counter(map(suffix_of, readable))
    is_minor = 0 < 2 * kinds[".json"] <= len(readable) + 1 and len(kinds) > 1
    suspects = [
        path for path in readable if suffix_of(path) == ".json" and (is_minor or _is_about(path))
    ]
    left_out = {path for path in suspects if not _has_curve(path, reading)}
    return [path for path in readable if path not in left_out]


def _is_about(path: Path) -> bool:
    return bool(re.fullmatch(r"meta(data)?|manifest|config|info|dataset_description", path.stem))


def _has_curve(path: Path, reading: Reading) -> bool:
    """Return whether a JSON file holds samples. One that cannot be parsed may have held them."""
    try:
        return len(read_recording(path, reading)) > 2
    except DataError as error:
        return error.__cause__ is not None


def _top_tables(readable: Sequence[Path], root: Path, reading: Reading) -> list[Path]:
    """Return the folder's own tables, or those of the one subfolder beside a table of records."""
    tables = [path for path in readable if is_table(path)]
    own = [path for path in tables if path.parent == root]
    inner = [path for path in tables if path.parent.parent == root]
    is_beside = not own or (len(own) == 1 and bool(inner) and _lists_records(own[0], reading))
    found = inner if is_beside and len({path.parent for path in inner}) == 1 else own
    return found or [path for path in readable if path.parent == root]


def _matching(pattern: str, files: Sequence[Path], root: Path) -> dict[Path, dict[str, str]]:
    """Return the named parts of each path that fits. Data may lack the pattern's outer folders."""
    levels = pattern.split("/")
    for start in range(len(levels)):
        pieces = _PART.split("/".join(levels[start:]))
        regex = re.escape(pieces[0]) + "".join(
            (f"(?P<{name}>[^/]+?)" if name else "[^/]*") + re.escape(text)
            for name, text in zip(pieces[1::3], pieces[3::3], strict=True)
        )
        try:
            fits = re.compile(regex, re.IGNORECASE).fullmatch
        except re.error:
            raise ConfigError("give each part a word of its own.", f"{ARGS}.pattern") from None
        if found := {
            p: m.groupdict() for p in files if (m := fits(p.relative_to(root).as_posix()))
        }:
            return found
    return {}


def _folder_columns(
    files: Sequence[Path], root: Path, nested: bool
) -> tuple[dict[Path, dict[str, str]], str | None]:
    """Return each file's `split`, from a folder such as `train`, and its `label`, from another.

    Where several levels could be the label, none is, and a sentence says so.
    """
    columns: dict[Path, dict[str, str]] = {path: {} for path in files}
    others = {}
    for path in files if nested else ():
        folders = list(path.relative_to(root).parts[:-1])
        if splits := [name for name in folders if name.casefold() in SPLIT_SPELLINGS]:
            columns[path]["split"] = folders.pop(folders.index(splits[0]))
        others[path] = folders
    depth = max(map(len, others.values()), default=0)
    levels = [{p: "".join(names[n : n + 1]) for p, names in others.items()} for n in range(depth)]
    levels = [level for level in levels if len(set(level.values())) > 1] or levels[-1:]
    if len(levels) > 1:
        found = "; ".join(listed(sorted(set(level.values()) - {""}), 3) for level in levels)
        return columns, (
            f"Several levels of folders could be the 'label' ({found}), so none is. Name them, "
            f"as in {ARGS}.pattern={{line}}/{{label}}/{{id}}{suffix_of(files[0])}."
        )
    for path, label in levels[0].items() if levels else ():
        columns[path]["label"] = label
    return columns, None


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _unique_ids(names: Mapping[Path, str], root: Path) -> dict[Path, str]:
    """Where files in different folders have one name, their ids hold the folders too."""
    counts = Counter(map(canonical_id, names.values()))
    return {
        path: (path.parent.relative_to(root) / _stem(path)).as_posix()
        if counts[canonical_id(name)] > 1
        else name
        for path, name in names.items()
    }


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] not in "._~")


def _tables_in(place: Path) -> list[Path]:
    """Return a folder's own tables. A file, or Parquet in `key=value` folders, is one table."""
    if not place.is_dir():
        return [place]
    paths = _visible(place)
    if any("=" in path.name and path.is_dir() for path in paths) and is_table(place):
        return [place]
    return [path for path in paths if not path.is_dir() and is_table(path)]


def _archive_files(folder: Path) -> list[Path]:
    """Return the training and the test file of a UCR data set, or the folder's only `.ts`."""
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


def _table_among(files: Sequence[Path], beside: Sequence[Path], reading: Reading) -> Path | None:
    """Return the one of `beside` with about one row for each id, and a header of its own."""
    tables = [path for path in files if suffix_of(path) not in READERS]
    if len(files) < 2 or not beside:
        return None
    if len(tables) == 1:  # Beside several recordings, one without ids is refused when it is read.
        is_listing = len(files) > 3 and reading.open(tables[0]).id_column is None
        return tables[0] if is_listing or _lists_records(tables[0], reading) else None
    files = tables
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
    # Long recordings need no ids, and may well differ in their labels.
    nameless = [path for path in odd if not opened[path].id_column and not reading.is_long]
    key, lacked = f"{ARGS}.id_column", f"the column '{reading.id_names[0]}'"
    if len(files) == len(nameless) == 2 and (shared := frozenset.intersection(*headers)):
        names = " nor ".join(path.name for path in odd)
        raise ConfigError(
            f"neither {names} has {lacked}. They share: {listed(sorted(shared))}.", key
        )
    if len(odd) == 1 and nameless and [*map(_pattern, files)].count(_pattern(odd[0])) == 1:
        names = listed(opened[odd[0]].names)
        raise ConfigError(f"{odd[0].name}, unlike the curves, has {names}, but not {lacked}.", key)
    # Of two files, the smaller is tried first, which saves reading the ids of all samples.
    odd = sorted(set(odd) & set(beside), key=lambda path: path.stat().st_size)
    if len(files) == 2:
        return next((path for path in odd if _lists_records(path, reading)), None)
    return _only([path for path in odd if _lists_records(path, reading)])


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _lists_records(path: Path, reading: Reading) -> bool:
    """Return whether most ids are distinct. A stray duplicate is refused when it is read."""
    table = reading.open(path)
    return table.id_column is not None and 2 * len(np.unique(table.keys)) > len(table)


def _only(tables: Sequence[Path]) -> Path | None:
    if len(tables) > 1:
        names = listed(path.name for path in tables)
        raise ConfigError(f"say which of these lists the records: {names}.", f"{ARGS}.table")
    return tables[0] if tables else None
