"""Joining the files of several references into records, on the entities of a key."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainrig.datasets.bids.entities import NOT_ENTITIES, Value, in_schema_order, spelled
from trainrig.datasets.bids.tree import BIDSFile
from trainrig.errors import DataError
from trainrig.formatting import counted, listed

Files = Mapping[str, Sequence[BIDSFile]]
"""What each reference selects, by its name."""
Key = tuple[Value | None, ...]


@dataclass(frozen=True)
class Joined:
    records: list[tuple[Key, dict[str, BIDSFile]]]
    """Sorted by key, None first."""
    incomplete: list[str]
    """A sentence for each record that lacks a file."""


def entities_of(files: Sequence[BIDSFile]) -> set[str]:
    return {name for file in files for name in file.entities} - set(NOT_ENTITIES)


def derive_key(selected: Files) -> tuple[str, ...]:
    """The subject, and each entity that varies within a reference. Absence is a value too."""
    return in_schema_order(
        {
            name
            for files in selected.values()
            for name in entities_of(files)
            if name == "subject" or len({file.entities.get(name) for file in files}) > 1
        }
    )


def join(selected: Files, key: Sequence[str]) -> Joined:
    """Join the files into records. A reference is shared across the entities that it lacks."""
    rows: list[tuple[dict[str, Value | None], dict[str, BIDSFile]]] = [({}, {})]
    bound: set[str] = set()
    indexed = {name: _by_key(name, files, key) for name, files in selected.items()}
    for name, entries in indexed.items():
        own = list(entries[0][0])
        common = [entity for entity in own if entity in bound]
        matching = defaultdict(list)
        for values, file in entries:
            matching[tuple(values[entity] for entity in common)].append((values, file))
        rows = [
            (known | values, files | {name: file})
            for known, files in rows
            for values, file in matching.get(tuple(known[entity] for entity in common), ())
        ]
        bound.update(own)

    records = [(tuple(known.get(entity) for entity in key), files) for known, files in rows]
    records.sort(key=lambda record: [(value is not None, value) for value in record[0]])
    used = {(name, file.path) for _, files in records for name, file in files.items()}
    left: dict[str, dict[str, BIDSFile]] = defaultdict(dict)
    for name, entries in indexed.items():
        for values, file in entries:
            if (name, file.path) not in used:
                left[spelled(values)][name] = file
    incomplete = [
        f"{label} has {listed(file.path.name for file in files.values())}, but no matching "
        + " or ".join(name for name in selected if name not in files)
        for label, files in sorted(left.items())
    ]
    return Joined(records, incomplete)


def describe_incomplete(sentences: Sequence[str], most: int = 5) -> str:
    rest = [f"and {len(sentences) - most:,} more"] if len(sentences) > most else []
    return (
        f"{counted(len(sentences), 'incomplete record')}: {'; '.join([*sentences[:most], *rest])}."
    )


def _by_key(
    name: str, files: Sequence[BIDSFile], key: Sequence[str]
) -> list[tuple[dict[str, Value | None], BIDSFile]]:
    present = entities_of(files)
    own = [entity for entity in key if entity in present]
    groups = defaultdict(list)
    for file in files:
        groups[tuple(file.entities.get(entity) for entity in own)].append(file)
    entries = [(dict(zip(own, values, strict=True)), group) for values, group in groups.items()]
    for values, group in entries:
        if len(group) > 1:
            raise DataError(
                f"'{name}' is ambiguous for {spelled(values) or 'the data set'}: it could be "
                f"{listed((file.path for file in group), 10)}. Narrow the reference, or add to "
                "the key."
            )
    return [(values, group[0]) for values, group in entries]
