"""From a folder, a glob or a brace pattern to shards, and back."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainrig.errors import DataError
from trainrig.formatting import listed

MOST_SHARDS = 100_000
_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})")
_GLOB = re.compile(r"[*?[]")
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)


def as_location(source: str | os.PathLike[str]) -> Path:
    """Make `source` absolute. A link to a shard keeps its own name, as it does in a pattern."""
    text = os.fspath(source).removeprefix("file://")
    if re.match(r"[a-z][a-z0-9+]+://|pipe:", text):
        raise DataError(f"Shards are read from local files only. Download {text} first.")
    path = Path(text).expanduser()
    return path.resolve() if os.path.isdir(path) else path.parent.resolve() / path.name  # noqa: PTH112


def find_shards(location: Path) -> list[Path]:
    """The shards that `location` names. Those that braces spell out need not exist."""
    # What exists is no pattern, whatever characters its name has.
    home = next(path for path in (location, *location.parents) if _exists(path))
    found: list[Path] = []
    for pattern in _expand(str(location.relative_to(home))):
        path = home / pattern
        if _exists(path) and path.is_dir():
            found += _in_folder(path)
        elif _GLOB.search(pattern) and not _exists(path):
            matches = _in_order([match for match in home.glob(pattern) if match.is_file()])
            # `x-*` is meant for the shards, not for the manifests beside them.
            found += [match for match in matches if _TAR.search(match.name)] or matches
        else:
            found.append(path)
    if not any(map(_exists, found)):
        raise DataError(f"There is no shard at {location}.{_hint(location)}")
    return list(dict.fromkeys(found))


def brace_pattern(paths: Sequence[Path]) -> str:
    """Write paths as one pattern, such as `x-00000{0,1,2}.tar`."""
    names = [str(path) for path in paths]
    if len(names) == 1:
        return names[0]
    prefix = os.path.commonprefix(names)  # noqa: RUF071 (letter by letter is what is meant)
    rests = [name[len(prefix) :] for name in names]
    suffix = os.path.commonprefix([rest[::-1] for rest in rests])[::-1]  # noqa: RUF071
    return f"{prefix}{{{','.join(rest.removesuffix(suffix) for rest in rests)}}}{suffix}"


def _exists(path: Path) -> bool:
    return os.path.lexists(path)  # `Path.exists` raises for a long pattern, as too long a name.


def _expand(pattern: str) -> list[str]:
    parts = _BRACES.split(pattern)
    choices = [_choices(part) if place % 2 else [part] for place, part in enumerate(parts)]
    _limit(math.prod(map(len, choices)))
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _choices(braced: str) -> list[str]:
    if not (span := _RANGE.fullmatch(braced)):
        return [choice.strip() for choice in braced.split(",")]
    first, last = map(int, span.groups())
    _limit(abs(last - first) + 1)
    width = max((len(end) for end in span.groups() if end[0] == "0"), default=1)
    step = 1 if last >= first else -1
    return [f"{number:0{width}}" for number in range(first, last + step, step)]


def _limit(count: int) -> None:
    if count > MOST_SHARDS:
        raise DataError(f"The pattern names {count:,} shards, and the limit is {MOST_SHARDS:,}.")


def _in_folder(folder: Path) -> list[Path]:
    try:
        return _in_order([path for path in folder.iterdir() if _TAR.search(path.name)])
    except OSError as cause:
        raise DataError(f"Cannot read {folder}: {cause.strerror}.") from cause


def _in_order(paths: Sequence[Path]) -> list[Path]:
    """Sort paths with `x-2` before `x-10`, and drop hidden files."""

    def numbered(path: Path) -> tuple[list[int | str], Path]:
        parts = re.split(r"(\d+)", str(path))
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], path

    return sorted((path for path in paths if not path.name.startswith(".")), key=numbered)


def _hint(location: Path) -> str:
    if _exists(location) and (below := {path.parent.name for path in location.glob("*/*.tar")}):
        return (
            f" Its folders have some ({listed(sorted(below), 5)}): name one of them, or "
            f"{location}/*/*.tar."
        )
    return ""
