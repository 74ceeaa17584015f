"""The shards that a folder or pattern names, and an index for random access to their samples."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgpack
import numpy as np

from trainrig.data import Field
from trainrig.data.cache.keys import CacheKey
from trainrig.data.cache.lookup import Filling, open_store
from trainrig.data.options import CACHE_GB, LoaderOptions
from trainrig.data.recipe import Prepared
from trainrig.datasets.shards.tars import list_samples
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.io.files import Stamp, stamp_of

MOST_SHARDS = 100_000
_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})")
_GLOB = re.compile(r"[*?[]")
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)

INDEX_VERSION = 2
BYTES_WORTH_CACHING = 2**24
RUN_BYTES, RUN_SAMPLES = 2**22, 1024

Listing = dict[str, Any]
"""What a scan finds in one shard, as msgpack values. It has `keys`, `offsets` and `sizes`."""


def as_location(source: str | os.PathLike[str]) -> Path:
    """Make `source` absolute. A link to a shard keeps its own name, as it does in a pattern."""
    text = os.fspath(source).removeprefix("file://")
    if re.match(r"[a-z][a-z0-9+]+://|pipe:", text):
        raise DataError(f"Shards are read from local files only. Download {text} first.")
    path = Path(text).expanduser()
    return path.resolve() if os.path.isdir(path) else path.parent.resolve() / path.name  # noqa: PTH112


def find_shards(location: Path) -> list[Path]:
    """Return the shards that `location` names. Those that braces spell out need not exist."""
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


def list_shard(path: Path) -> Listing:
    stamp = stamp_of(path)
    keys, offsets, sizes = list_samples(path)
    return {"stamp": stamp, "keys": keys, "offsets": offsets, "sizes": sizes}


def scan_once(
    scan: Callable[[Path], Listing], paths: Sequence[Path], options: LoaderOptions
) -> Iterator[Listing | DamagedRecordError]:
    """Yield `scan` of each shard. The cache keeps a result until its shard changes."""
    stamps = [stamp_of(path) for path in paths]
    store = None
    if options.cache and sum(stamp[0] for stamp in stamps if stamp) >= BYTES_WORTH_CACHING:
        home = paths[0].parent
        parts = [INDEX_VERSION, scan.__name__, home]
        key = CacheKey.of(parts, f"an index of the shards in {home}", paths, stamps)
        # An index is small, and most needed when the samples are beyond the budget.
        budget = max(options.cache_gb, CACHE_GB)
        filling = Filling(
            partial(_scan_for_store, scan, paths),
            range(len(paths)),
            {"listing": Field("listing", "uint8", (None,), "node")},
            options.model_copy(update={"on_error": "skip", "cache_gb": budget}),
        )
        store = open_store(filling, key)
    row = 0
    for place, path in enumerate(paths):
        if store and store.has_values and place not in store.damage:
            yield msgpack.unpackb(store.columns["listing"].record(row).data)
            row += 1
            continue
        try:
            yield scan(path)
        except DamagedRecordError as damage:
            yield damage


def _scan_for_store(
    scan: Callable[[Path], Listing], paths: Sequence[Path], places: Sequence[int]
) -> list[Prepared]:
    scanned = []
    for place in places:
        try:
            listing = np.frombuffer(msgpack.packb(scan(paths[place])), np.uint8)
            scanned.append(Prepared({"listing": listing}))
        except DamagedRecordError as damage:
            scanned.append(Prepared({}, damage=str(damage)))
    return scanned


@dataclass(frozen=True, eq=False)
class Index:
    """The file, offset and size of every sample. A position counts samples across all shards."""

    paths: Sequence[Path]
    stamps: Sequence[Stamp]
    shards: np.ndarray
    """For each position, its place in `paths`."""
    keys: np.ndarray
    """As bytes."""
    offsets: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_shard(cls, path: Path, listing: Listing) -> Self:
        return cls(
            [path],
            [tuple(listing["stamp"])],
            np.zeros(len(listing["keys"]), np.int32),
            np.array(listing["keys"], bytes),
            np.array(listing["offsets"], np.int64),
            np.array(listing["sizes"], np.int64),
        )

    @classmethod
    def joined(cls, parts: Sequence["Index"]) -> Self:
        """Join the indexes of single shards into one."""
        return cls(
            [part.paths[0] for part in parts],
            [part.stamps[0] for part in parts],
            np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts]),
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.offsets for part in parts]),
            np.concatenate([part.sizes for part in parts]),
        )

    @classmethod
    def of(cls, paths: Sequence[Path]) -> Self:
        """Index the shards at `paths`. Raises `DamagedRecordError` unless each is whole."""
        parts = []
        in_this_process = LoaderOptions(num_workers=1)
        for path, listing in zip(paths, scan_once(list_shard, paths, in_this_process), strict=True):
            if isinstance(listing, DamagedRecordError):
                raise listing
            parts.append(cls.of_shard(path, listing))
        return cls.joined(parts)

    def __len__(self) -> int:
        return len(self.keys)

    def key(self, position: int) -> str:
        return self.keys[position].decode(errors="backslashreplace")

    def locate(self, position: int) -> str:
        return f"{self.paths[self.shards[position]]}, sample {self.key(position)}"

    def find(self, key: str) -> int | None:
        """Return the first position that has `key`, or None."""
        order, keys = self._by_key
        wanted = key.encode()
        # Longer text than any key would have NumPy widen them all.
        place = keys.searchsorted(wanted[: keys.itemsize])
        return int(order[place]) if place < len(keys) and keys[place] == wanted else None

    def repeated(self) -> tuple[int, int] | None:
        """Return two positions that share a key, or None."""
        order = np.argsort(self.keys, kind="stable")
        for place in np.flatnonzero(self.keys[order[1:]] == self.keys[order[:-1]])[:1]:
            return int(order[place]), int(order[place + 1])
        return None

    def read(self, positions: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Yield each position and its bytes in the order given, holding only a few MB at a time."""
        start = 0
        while start < len(positions):
            run = positions[start : start + RUN_SAMPLES]
            run = run[: max(1, int(self.sizes[run].cumsum().searchsorted(RUN_BYTES)))]
            yield from zip(run.tolist(), self._read_run(run), strict=True)
            start += len(run)

    @cached_property
    def _by_key(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.keys, kind="stable")
        return order, self.keys[order]

    def _read_run(self, run: np.ndarray) -> list[bytes]:
        """Read some samples, opening each shard once and going from front to back."""
        found = [b""] * len(run)
        places = np.argsort(run, kind="stable")
        for in_shard in np.split(places, np.flatnonzero(np.diff(self.shards[run[places]])) + 1):
            at = run[in_shard]
            spans = in_shard.tolist(), self.offsets[at].tolist(), self.sizes[at].tolist()
            with self._open(self.shards[at[0]]) as file:
                for place, offset, size in zip(*spans, strict=True):
                    file.seek(offset)
                    found[place] = file.read(size)
        return found

    def _open(self, shard: int) -> BinaryIO:
        path = self.paths[shard]
        try:
            file = path.open("rb", buffering=0)
        except OSError as cause:
            raise DataError(f"Cannot read the shard {path}: {cause.strerror}.") from cause
        # A new owner or link alters the change time, and must not end an epoch.
        if (stamp_of(file.fileno()) or ())[:2] != self.stamps[shard][:2]:
            file.close()
            raise DataError(f"The shard {path} has changed since it was indexed. Open it anew.")
        return file
