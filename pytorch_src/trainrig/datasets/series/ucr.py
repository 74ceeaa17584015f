"""The UCR and UEA archives' `.tsv` and `.ts` files: a line for each record."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainrig.datasets.series.curves import TIME, VALUE, Curves
from trainrig.errors import DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import read_text
from trainrig.io.tables.file import open_text

LABEL = "label"
SPLIT_FILE = re.compile(r"(.+)_(TRAIN|TEST)\.(ts|tsv)", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|", re.IGNORECASE)
_STAMPED = re.compile(r"\(([^()]*),([^(),]*)\)")

Record = tuple[np.ndarray, str | None]
"""A curve as (samples, channels), and its label as written."""


def is_ucr(path: Path) -> bool:
    """Return whether a file is the archive's: a `.ts`, or a `.tsv` with numbers for a header."""
    if path.suffix.lower() != ".tsv":
        return path.suffix.lower() == ".ts"
    with open_text(path) as file:
        cells = next((line for line in file if line.strip()), "").strip().split("\t")
    numeric = [bool(_NUMBER.fullmatch(cell.strip())) for cell in cells]
    # Channels may be named by numbers, but then a name such as `time` comes first.
    is_label = numeric[0] or bool(SPLIT_FILE.fullmatch(path.name))
    return is_label and len(cells) > 2 and 2 * sum(numeric) > len(cells)


def read_ucr(files: Sequence[Path], channels: Sequence[str], text_labels: bool) -> Curves:
    """Read the files' records, numbered from 0. With two files, their names give the `split`."""
    read = [(_read_ts if path.suffix.lower() == ".ts" else _read_tsv)(path) for path in files]
    is_timed = read[0][1]
    found = [(path, *r) for path, (records, _) in zip(files, read, strict=True) for r in records]
    if not found:
        raise DataError(f"{files[0]} holds no records.")
    paths, curves, labels = zip(*found, strict=True)
    width = curves[0].shape[1]
    for index, curve in enumerate(curves):
        if curve.shape[1] != width:
            raise DataError(
                f"{paths[index]}: the record {index} has {curve.shape[1] - is_timed} channels, "
                f"and the first has {width - is_timed}."
            )
    names = [f"channel_{n}" for n in range(width - is_timed)]
    names = [TIME] * is_timed + (names if len(names) > 1 else [VALUE])
    kept = [TIME] * is_timed + list(channels) if channels else names
    if missing := [name for name in kept if name not in names]:
        raise DataError(
            f"{files[0]} has no channel {listed(missing)}, which the field 'signal' needs. "
            f"{suggestion(missing[0], names)}"
        )
    columns = {} if None in labels else {LABEL: _as_column(labels, text_labels)}
    if len(files) > 1:
        columns["split"] = np.array([path.stem.rpartition("_")[2].lower() for path in paths])
    ids, offsets = np.arange(len(curves)), np.cumsum([0, *map(len, curves)])
    values = np.concatenate(curves)[:, [names.index(name) for name in kept]]
    time = TIME if is_timed else None
    return Curves(ids, ids, paths, dict.fromkeys(kept, ""), time, values, offsets, columns)


def _as_column(labels: Sequence[str], as_text: bool) -> np.ndarray:
    if as_text or not all(_NUMBER.fullmatch(x) and not re.match(r"0\d", x) for x in labels):
        return np.array(labels)
    numbers = np.array([label or "nan" for label in labels], float)
    is_whole = (np.abs(numbers) < 2**53).all() and (numbers == numbers.round()).all()
    return numbers.astype(np.int64) if is_whole else numbers


def _lines(path: Path) -> list[tuple[str, str]]:
    """Return the place and the text of each line that is not empty or a comment."""
    lines = enumerate(read_text(path, DataError).split("\n"), start=1)
    return [
        (f"{path}, line {number}", line)
        for number, line in lines
        if line.strip() and not line.lstrip().startswith(("#", "%"))
    ]


def _numbers(cells: Sequence[str] | np.ndarray, place: str) -> np.ndarray:
    try:
        return np.array(cells, float)
    except ValueError as error:
        raise DataError(f"{place}: {error}.") from None


def _read_tsv(path: Path) -> tuple[list[Record], bool]:
    records: list[Record] = []
    width = None
    for place, line in _lines(path):
        label, *cells = line.rstrip().split("\t")
        if (width := width or len(cells)) != len(cells):
            raise DataError(
                f"{place} has {len(cells):,} values, and the first has {width:,}. The archive "
                "fills shorter curves up with NaN."
            )
        values = _numbers(cells, place)
        length = np.flatnonzero(~np.isnan(values)).max(initial=-1) + 1
        records.append((values[:length, None], label.strip()))
    return records, False


def _read_ts(path: Path) -> tuple[list[Record], bool]:
    """Return the records, and whether their first channel is the time."""
    lines, tags = iter(_lines(path)), {}
    for place, line in lines:
        tag, *words = line.split()
        if not tag.startswith("@"):
            raise DataError(f"{place}: a .ts file has only @ tags before the line @data.")
        if tag.lower() == "@data":
            break
        tags[tag.lower()] = words or [""]
    is_timed, has_classes, has_targets, is_equal = (
        tags.get(tag, [""])[0].lower() == "true"
        for tag in ("@timestamps", "@classlabel", "@targetlabel", "@equallength")
    )
    classes = {word.lower() for word in tags["@classlabel"][1:]} if has_classes else None
    records: list[Record] = []
    for place, line in lines:
        body, label = line.strip(), None
        if has_classes or has_targets:
            body, colon, label = (part.strip() for part in body.rpartition(":"))
            if not colon or (classes and label.lower() not in classes):
                raise DataError(f"{place} does not end in a colon and one of the file's labels.")
        body = body.replace("?", "nan")
        parts = re.split(r"(?<=\))\s*:", body) if is_timed else body.split(":")
        channels = [
            _stamped(p, place) if is_timed else _numbers(p.split(","), place) for p in parts
        ]
        if len({len(channel) for channel in channels}) > 1:
            raise DataError(f"{place}: the channels differ in length.")
        if is_timed:
            if any((channel[:, 0] != channels[0][:, 0]).any() for channel in channels):
                raise DataError(f"{place}: the channels differ in their time stamps.")
            channels = [channels[0][:, 0], *(channel[:, 1] for channel in channels)]
        if is_equal and records and len(channels[0]) != len(records[0][0]):
            raise DataError(f"{place} differs in length from the first, against @equalLength.")
        records.append((np.stack(channels, axis=1), label))
    return records, is_timed


def _stamped(text: str, place: str) -> np.ndarray:
    """Return times and values as (samples, 2). Dates become seconds from the earliest."""
    pairs = np.char.strip(np.array(_STAMPED.findall(text), str).reshape(-1, 2))
    if not len(pairs) or _STAMPED.sub("", text).strip(", "):
        raise DataError(f"{place}: with @timeStamps true, each value is a pair (time,value).")
    if _NUMBER.fullmatch(pairs[0, 0]):
        times = _numbers(pairs[:, 0], place)
    else:
        try:
            dates = pairs[:, 0].astype("M8[us]")
        except ValueError as error:
            raise DataError(f"{place}: {error}.") from None
        times = (dates - dates.min()) / np.timedelta64(1, "s")
    return np.stack([times, _numbers(pairs[:, 1], place)], axis=1)
