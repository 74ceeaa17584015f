"""Which format a file or folder is in, and how the files of a folder of curves belong together."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.config.compose import Finding
from trainrig.config.factory import parameters
from trainrig.config.formats import FORMATS
from trainrig.data.location import DATA_DIR_KEY
from trainrig.data.options import ARGS
from trainrig.datasets.series import SeriesDataLoader, ucr
from trainrig.datasets.series.formats import READERS, suffix_of
from trainrig.datasets.series.layout import PLAIN_TEXT, PROSE
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.io.tables import canonical_id, find_parts, folded, is_log, is_table, log_holds_curves
from trainrig.survey.rows import FEWEST_CURVES, FirstRows, Question, doubt, is_named_like_id
from trainrig.survey.tables import (
    AS_WINDOWS,
    ID,
    as_curves,
    as_records,
    id_found,
    series_found,
    survey_table,
    time_found,
)
from trainrig.terminal import short

LOADERS = {"series": SeriesDataLoader, "table": TableDataLoader}
"""The two loaders between which a file's name does not decide."""
OF_WINDOWS = ("window", "stride", "baseline", "remaining_life")
MOST_FILES = 5000
"""So many files of a folder are listed, the shallow ones first."""
MOST_LISTINGS = 8
ARCHIVES = (".zip", ".7z", ".rar")
EXPORTED = (".csv", ".tsv", ".parquet", ".pq")
_IMAGE = re.compile(r"sub-.*_([A-Za-z0-9]+)\.nii(\.gz)?")
_MASKS = ("dseg", "mask")


def survey_files(question: Question) -> list[Finding]:
    """Return the loader for the data, and the options that its files call for."""
    path, loader = question.path, question.loader
    if is_log(path):
        loader = loader or ("series" if log_holds_curves(path) else "table")
        needs_inputs = loader == "table" and question.detects
        of_table = as_records(FirstRows(path, question), question) if needs_inputs else []
        return [Finding("data_loader", loader, "the data is a server's log"), *of_table]
    files = list(islice(_files_in(path), MOST_FILES))
    found = [] if loader else _marked_format(path, files)
    if loader == "bids" or [finding.value for finding in found] == ["bids"]:
        return [*found, *_images(files, question)]
    if found or loader not in (None, "table", "series"):
        return found
    if not path.exists():
        beside = [entry.name for entry in path.parent.glob("[!.]*")]
        advice = suggestion(path.name, beside) if beside else ""
        raise ConfigError(f"there is no file or folder {path}. {advice}".strip(), DATA_DIR_KEY)
    if not loader and (found := _loader_by_arguments(question.args)):
        question = replace(question, loader=found[0].value)
    if any(question.args.get(key) for key in OF_WINDOWS):  # Their loader finds the rest itself.
        return [*found, Finding(f"{ARGS}.window", "auto", "the other options are for windows")]
    return [*found, *_tables_and_curves(files, question)]


def _loader_by_arguments(args: Mapping[str, Any]) -> list[Finding]:
    """Return the loader that the user's arguments imply, as `channels` implies curves."""
    for key, value in args.items():
        takers = [name for name, loader in LOADERS.items() if key in parameters(loader)]
        if len(takers) == 1 and value is not None:
            return [Finding("data_loader", takers[0], f"{key} is one of its options")]
    return []


def _tables_and_curves(files: Sequence[Path], question: Question) -> list[Finding]:
    path, loader = question.path, question.loader
    recordings = [file for file in files if suffix_of(file) in READERS]
    tables = [file for file in files if is_table(file)]
    if not tables and len(recordings) < 3:
        tables = [f for f in files if suffix_of(f) in PLAIN_TEXT and not PROSE.search(f.stem)]
    if files == [path] and path.suffix.lower() in ARCHIVES:
        raise ConfigError(f"{path} is an archive. Unpack it, and name its folder.", DATA_DIR_KEY)
    if files == [path] and not recordings:
        tables = [path]
    if len(tables) <= 2 and any(map(ucr.is_ucr, files[:MOST_LISTINGS])) and loader != "table":
        return [series_found("it is in the format of the UCR archive")]
    if table := _only_table(path, tables, recordings, loader):
        landmarks = [] if loader == "series" or question.has_feedback else question.labels
        return survey_table(FirstRows(table, question, landmarks), question)
    if loader == "table":
        return []
    if not tables and not recordings:
        kinds = listed(sorted({file.suffix or file.name for file in files}))
        raise ConfigError(
            f"{path} holds no table, curves, structures or scans. Its files are: {kinds}.",
            DATA_DIR_KEY,
        )
    return _folder_of_curves(tables, recordings, question)


def _files_in(path: Path) -> Iterator[Path]:
    """Yield the files at any depth, other than hidden ones and those of trainrig's own runs."""
    pending = deque([path] if path.is_dir() and path.suffix != ".zarr" else [])
    if not pending:
        yield path
    for _ in range(MOST_FILES):  # Links may lead in a circle.
        if not pending:
            return
        try:
            entries = sorted(os.scandir(folder := pending.popleft()), key=lambda e: e.name)
        except OSError as error:
            raise DataError(f"Cannot read {folder}: {error.strerror}.") from error
        if folder != path and any(entry.name == "run.json" for entry in entries):
            continue
        for entry in (entry for entry in entries if entry.name[0] not in "._~"):
            if entry.is_dir() and not entry.name.endswith(".zarr"):
                pending.append(Path(entry))
            else:
                yield Path(entry)


def _marked_format(path: Path, files: Sequence[Path]) -> list[Finding]:
    """Return the format that a manifest names, or that most of the data's files are in."""
    for format in FORMATS.values():
        name, content = format.manifest or ("", "")
        if name and (path / name).is_file():
            with suppress(OSError), (path / name).open("rb") as file:
                if re.search(content.encode(), file.read(2**16), re.IGNORECASE):
                    return [Finding("data_loader", format.preset, f"its {name} says so")]
    for format in FORMATS.values():
        marked = [f for f in files if format.files and re.fullmatch(format.files, f.name.lower())]
        if not marked:
            continue
        stems = {file.name.partition(".")[0] for file in marked}
        others = [
            file
            for file in files
            if (is_table(file) or suffix_of(file) in set(READERS) - {".json"})
            and file.name.partition(".")[0] not in stems
        ]
        if len(marked) == len(others):
            cause = f"{path} holds both {marked[0].name} and {others[0].name}."
            by_file = {"data": str(short(others[0]))}, "reads that file alone"
            raise doubt(cause, ({"data_loader": format.preset}, f"reads {marked[0].name}"), by_file)
        if len(marked) > len(others):
            return [Finding("data_loader", format.preset, f"it has files such as {marked[0].name}")]
    return []


def _images(files: Sequence[Path], question: Question) -> list[Finding]:
    """Name the scans and the masks of a BIDS folder, where they are not the usual ones."""
    raw, masks = set[str](), set[str]()
    for file in files:
        if image := _IMAGE.fullmatch(file.name):
            is_derived = "derivatives" in file.relative_to(question.path).parts
            (masks if is_derived else raw).add(image[1])
    found = []
    for key, usual, kinds in (("inputs", "T1w", raw), ("target", "dseg", masks & {*_MASKS})):
        if key in question.args or "references" in question.args or not kinds:
            continue
        if usual not in kinds and len(kinds) > 1:
            answers = [({key: kind}, f"the {kind} images") for kind in sorted(kinds)]
            raise doubt(f"{question.path} has several kinds of scan.", *answers)
        kind = usual if usual in kinds else min(kinds)
        others = f"; there are also {listed(sorted(kinds - {kind}))}" * (len(kinds) > 1)
        reason = f"the {'scans' if key == 'inputs' else 'masks'}{others}"
        value = [kind] if key == "inputs" else kind
        found.append(Finding(f"{ARGS}.{key}", value, reason, is_default=kind == usual))
    return found


def _only_table(
    path: Path, tables: Sequence[Path], recordings: Sequence[Path], loader: str | None
) -> Path | None:
    """Return the one table that is all the data, as the loader for tables would find it."""
    if not path.is_dir():
        return path if tables or loader == "table" else None
    is_partitioned = any("=" in table.parent.name for table in tables if table.parent != path)
    if (loader == "table" or is_partitioned or (path / "_delta_log").is_dir()) and is_table(path):
        return path
    has_curves = len(recordings) > 2 or any(suffix_of(file) != ".json" for file in recordings)
    if has_curves and loader != "table":
        return None
    if loader == "table":
        tables = [table for table in tables if table.parent == path]
    # A workbook beside a CSV file is most likely what that was exported from.
    exported = [table for table in tables if table.suffix.lower() in EXPORTED]
    if len(exported) == 1 and (loader == "table" or {t.stem for t in tables} == {exported[0].stem}):
        tables = exported
    is_found = len(tables) == 1 and tables[0].parent == path and is_table(tables[0])
    return tables[0] if is_found else None


def _folder_of_curves(
    tables: Sequence[Path], recordings: Sequence[Path], question: Question
) -> list[Finding]:
    """Find the table of records, if there is one, and how the other files hold their curves."""
    path, patterns = question.path, Counter(map(_pattern, tables))
    listings = [file for file in tables if file.parent == path and patterns[_pattern(file)] == 1]
    if len(listings) > MOST_LISTINGS:  # The curves' files are named by serial numbers.
        listings = [file for file in listings if "0" not in _pattern(file)]
    for listing in sorted(listings, key=_size)[:MOST_LISTINGS]:
        others = [file for file in (*tables, *recordings) if file != listing]
        if others and (found := _joined_by(listing, others, question)):
            return found

    files = max(tables, recordings, key=len)
    looked_at = _first_rows(tables if files is tables else [], question)
    if looked_at and (found := _several_in_each(looked_at, question)):
        return found
    label = next(filter(None, (rows.varying_label() for rows in looked_at)), None)
    # Parquet files that are named alike may be the parts of one table.
    if looked_at and not question.loader and is_table(path) and {*tables} <= {*find_parts(path)}:
        is_curve = looked_at[0].clock() and looked_at[0].is_smooth()
        if label or not is_curve:
            return survey_table(FirstRows(path, question), question)
    if not question.loader and files == [path]:
        cause = (
            f"{path} would be a single record. Name a folder of such files, or a table in CSV, "
            "Parquet, JSON Lines or a workbook."
        )
        raise doubt(cause, (AS_WINDOWS[0], "it is a long recording, to cut into windows"))
    if not question.loader and (label or len(files) < FEWEST_CURVES):
        cause = f"{label} within one" if label else "there are so few of them"
        alone = [({"data": str(short(f))}, "reads that file alone") for f in tables[:FEWEST_CURVES]]
        cause = f"The files in {path} are hardly a record each, since {cause}."
        raise doubt(cause, (AS_WINDOWS[0], "each is a long recording, to cut into windows"), *alone)
    return [series_found(f"{_each_file(files)} is a record"), *_times(looked_at)]


def _several_in_each(looked_at: Sequence[FirstRows], question: Question) -> list[Finding]:
    """Return how to read files that each hold several curves, or nothing if each is one."""
    first, last = looked_at[0], looked_at[-1]
    # What all files repeat, such as the steps of a process, tells no records apart.
    own = [
        found
        for found in first.groupings()
        if first is last
        or found.name not in last.columns
        or np.isin(first.columns[found.name], last.columns[found.name]).mean() < 0.5
    ]
    ids = [f for f in own if f.count > 1 and (f.restarts or is_named_like_id(f.name))]
    if ids or (not first.times and first.curve_in_each_row()):
        return as_curves(first, replace(question, loader="series"), ids)
    return []


def _joined_by(listing: Path, others: Sequence[Path], question: Question) -> list[Finding]:
    """Return the column by which the rows of `listing` name the curves in the `others`."""
    try:
        records = FirstRows(listing, question)
    except DataError:  # If it matters, the loader says what is wrong with it.
        return []
    unique = [name for name in records.keys if records.is_nearly_unique(name)]
    tables = [file for file in others if suffix_of(file) not in READERS]
    looked_at = _first_rows([max(tables, key=_size)] if tables and unique else [], question)
    repeated = {folded(n) for rows in looked_at for n in rows.keys if not rows.is_nearly_unique(n)}
    shared = [name for name in unique if folded(name) in repeated]
    stems = {_as_id(file.name) for file in others}
    naming = [
        name
        for name in unique
        if 2 * len(stems & {*map(_as_id, records.columns[name].astype(str))})
        >= max(min(len(stems), len(records)), 2)
    ]
    # A curve and its row may also share the name of a measurement.
    shared = list(filter(is_named_like_id, shared)) or ([] if naming else shared)
    if not (names := shared or sorted(naming, key=is_named_like_id, reverse=True)):
        return []
    if len(names) > 1 and shared and "id_column" not in question.args:
        answers = [({ID: name}, f"such as {records.columns[name][0]}") for name in names]
        raise doubt(f"Several columns of {listing} could name its curves.", *answers)
    samples = f"{others[0].name} the samples" if len(others) == 1 else "the other files the samples"
    found = [series_found(f"{listing.name} has a row for each record, and {samples}")]
    if not shared:
        return [*found, id_found(names[0], "its values are the files' names"), *_times(looked_at)]
    groupings = [g for g in looked_at[0].groupings() if folded(g.name) == folded(names[0])]
    clock = groupings[0].clock if groupings else None
    return [
        *found,
        id_found(names[0], "it is the column that they share"),
        *time_found(looked_at[0], clock),
    ]


def _first_rows(tables: Sequence[Path], question: Question) -> list[FirstRows]:
    """Look into the first, the middle and the last of `tables`. One may be a damaged record."""
    found, failures = [], []
    for table in dict.fromkeys([*tables[:1], *tables[len(tables) // 2 :][:1], *tables[-1:]]):
        try:
            found.append(FirstRows(table, question))
        except DataError as error:
            failures.append(error)
    if failures and not found and not question.loader:
        raise failures[0]
    return found


def _times(looked_at: Sequence[FirstRows]) -> list[Finding]:
    clocks = {rows.clock() for rows in looked_at}
    return time_found(looked_at[0], clocks.pop()) if len(clocks) == 1 else []


def _each_file(files: Sequence[Path]) -> str:
    if len(files) == 1:
        return files[0].name
    return "each file" if len(files) > MOST_FILES / 2 else f"each of {counted(len(files), 'file')}"


def _as_id(file: str) -> int | str:
    """Return the id that a file's name or path gives, with or without its suffix."""
    return canonical_id(re.sub(r".*/|\.[a-z]\w*(\.gz)?$", "", file, flags=re.IGNORECASE))


def _pattern(path: Path) -> str:
    """Return a file's name with 0 for each number, which the files of a series have in common."""
    return re.sub(r"\d+", "0", path.name)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # A link may lead nowhere.
