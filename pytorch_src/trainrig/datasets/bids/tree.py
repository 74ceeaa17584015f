"""The files of one BIDS data set: the entities in their names, and their inherited metadata."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.io.files import read_json
from trainrig.terminal import log

Value = str | int
"""A label is text, such as `01`. An index, such as a run, is a whole number."""

NOT_ENTITIES = ("datatype", "suffix", "extension")
"""Parts of a file name that can be searched for, but are never in a record's key."""

_PAIR = re.compile(r"([a-zA-Z]+)-([a-zA-Z0-9+]+)")
_SUFFIX = re.compile(r"[a-zA-Z0-9]+")

IMAGE_EXTENSIONS = (".nii", ".nii.gz")


@dataclass(frozen=True)
class Schema:
    """What the BIDS schema says about entities, the `key-value` parts of a file name."""

    short: dict[str, str]
    """Each entity's form in file names, by its long name, in the order of file names."""
    long: dict[str, str]
    indices: frozenset[str]
    suffixes: frozenset[str]
    version: str


@cache
def schema() -> Schema:
    from bidsschematools.schema import load_schema

    loaded = load_schema()
    entities = {name: loaded.objects.entities[name] for name in loaded.rules.entities}
    return Schema(
        short={name: entity["name"] for name, entity in entities.items()},
        long={entity["name"]: name for name, entity in entities.items()},
        indices=frozenset(name for name, entity in entities.items() if entity["format"] == "index"),
        suffixes=frozenset(suffix["value"] for suffix in loaded.objects.suffixes.values()),
        version=loaded.bids_version,
    )


def parse_name(name: str) -> dict[str, Value] | None:
    """Return a file name's entities by long name, with `suffix` and `extension`, or None.

    An entity that the schema does not know keeps the name that it has in the file.
    """
    stem, dot, extension = name.partition(".")
    *pairs, suffix = stem.split("_")
    parsed: dict[str, Value] = {}
    for pair in pairs:
        if not (match := _PAIR.fullmatch(pair)):
            return None
        entity, value = schema().long.get(match[1], match[1]), match[2]
        is_index = entity in schema().indices
        if entity in parsed or (is_index and not value.isdecimal()):
            return None
        parsed[entity] = int(value) if is_index else value
    if not _SUFFIX.fullmatch(suffix):
        return None
    return parsed | {"suffix": suffix, "extension": dot + extension}


def long_name(name: str) -> str:
    """Return an entity's long name, such as `description` for `desc`."""
    return schema().long.get(name, name)


def require_known(names: Iterable[str], in_files: Collection[str], key: str) -> None:
    if unknown := [name for name in names if name not in schema().short and name not in in_files]:
        advice = suggestion(unknown[0], [*in_files, *schema().short])
        raise ConfigError(f"'{unknown[0]}' is not a BIDS entity. {advice}", key)


def in_schema_order(names: Iterable[str]) -> tuple[str, ...]:
    place = {name: position for position, name in enumerate(schema().short)}
    return tuple(sorted(names, key=lambda name: (place.get(name, len(place)), name)))


def spelled(entities: Mapping[str, Value | None]) -> str:
    """Write the entities as a file name does, such as `sub-01_ses-a_run-1`."""
    given = [name for name, value in entities.items() if value is not None]
    names = in_schema_order(name for name in given if name not in NOT_ENTITIES)
    return "_".join(f"{schema().short.get(name, name)}-{entities[name]}" for name in names)


@dataclass(frozen=True)
class BIDSFile:
    """One file. `entities` has long names, and also `suffix`, `extension` and `datatype`."""

    path: Path
    entities: Mapping[str, Value] = field(compare=False)
    tree: "Tree" = field(compare=False, repr=False)

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON sidecars that apply, merged from the root down."""
        merged: dict[str, Any] = {}
        for sidecar in self.tree.inherited(self, self.entities["suffix"], ".json"):
            merged |= read_json(fetched(sidecar), DataError)
        return merged

    def nearest(self, extension: str, suffix: str | None = None) -> Path | None:
        """The nearest file that applies: `nearest(".bval")`, or `nearest(".tsv", "events")`."""
        found = self.tree.inherited(self, suffix or self.entities["suffix"], extension)
        return found[-1] if found else None


class Tree:
    """An index of one raw or derived data set, made from file names without opening any file."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[BIDSFile] = []
        self.misnamed: list[Path] = []
        """Images whose names are not BIDS, or contradict their folders."""
        self._alike: dict[tuple[Path, Value, Value], list[BIDSFile]] = defaultdict(list)
        self._walk(root, {})
        if self.misnamed:
            names = (path.relative_to(root) for path in self.misnamed)
            log.warning(
                f"Left out of {root}, since the name is not BIDS or contradicts its folders: "
                f"{counted(len(self.misnamed), 'image')} ({listed(names, 5)})."
            )

    def inherited(self, file: BIDSFile, suffix: Value, extension: str) -> list[Path]:
        """Return the files of one kind that apply to `file` by BIDS inheritance, root first."""
        found = []
        for folder in reversed(file.path.relative_to(self.root).parents):
            applying = [
                other.path
                for other in self._alike.get((self.root / folder, suffix, extension), ())
                if all(
                    name in NOT_ENTITIES or file.entities.get(name) == value
                    for name, value in other.entities.items()
                )
            ]
            if len(applying) > 1:
                raise DataError(
                    f"In {self.root / folder}, {listed(path.name for path in applying)} all apply "
                    f"to {file.path.name}. BIDS allows one in each folder."
                )
            found += applying
        return found

    def _walk(self, folder: Path, place: dict[str, str]) -> None:
        """Index `folder`. `place` holds the subject, session and datatype of its path."""
        for entry in entries_of(folder):
            if not entry.is_dir():
                self._add(folder / entry.name, place)
            elif (deeper := _deeper(place, entry.name)) is not None:
                self._walk(folder / entry.name, deeper)

    def _add(self, path: Path, place: dict[str, str]) -> None:
        parsed = parse_name(path.name)
        if path.name.lower().endswith(IMAGE_EXTENSIONS) and (
            parsed is None
            or parsed["extension"] not in IMAGE_EXTENSIONS
            or any(parsed.get(name) != place[name] for name in place.keys() - {"datatype"})
        ):
            self.misnamed.append(path)
        elif parsed is not None:
            datatype = {name: value for name, value in place.items() if name == "datatype"}
            self.files.append(file := BIDSFile(path, parsed | datatype, self))
            self._alike[path.parent, parsed["suffix"], parsed["extension"]].append(file)


def entries_of(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder's entries by name, without those that start with a dot."""
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if e.name[0] != "."), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from error


def fetched(path: Path, error: type[DataError] = DataError) -> Path:
    """Return `path`, unless it is a git-annex link whose content has not been downloaded."""
    if path.is_symlink() and not path.exists():
        raise error(
            f"{path} is a link whose content is not fetched. Fetch it with `datalad get` or "
            "`git annex get`."
        )
    return path


def _deeper(place: dict[str, str], name: str) -> dict[str, str] | None:
    """Return `place` with what the subfolder `name` adds, or None for one such as `sourcedata`."""
    prefix, _, label = name.partition("-")
    if not place:
        entity = {"sub": "subject", "tpl": "template"}.get(prefix)
        return {entity: label} if entity and label else None
    if "datatype" in place:
        return None
    entity = {"ses": "session", "cohort": "cohort"}.get(prefix)
    return place | ({entity: label} if entity and entity not in place else {"datatype": name})


def entities_of(files: Sequence[BIDSFile]) -> set[str]:
    """Return the names of all entities that any of `files` has."""
    return {name for file in files for name in file.entities} - set(NOT_ENTITIES)
