"""BIDS entities: their names and order by the schema, and file names made of them."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from trainrig.errors import ConfigError
from trainrig.formatting import suggestion

Value = str | int
"""A label is text, such as `01`. An index, such as a run, is a whole number."""

NOT_ENTITIES = ("datatype", "suffix", "extension")
"""Parts of a file name that can be searched for, but are never in a record's key."""

_PAIR = re.compile(r"([a-zA-Z]+)-([a-zA-Z0-9+]+)")
_SUFFIX = re.compile(r"[a-zA-Z0-9]+")


@dataclass(frozen=True)
class Schema:
    short: dict[str, str]
    """Each entity's form in file names, by its long name, in the order of file names."""
    long: dict[str, str]
    indices: frozenset[str]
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
        version=loaded.bids_version,
    )


def parse_name(name: str) -> dict[str, Value] | None:
    """A file name's entities by long name, with `suffix` and `extension`. None if it is not BIDS.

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
    """An entity's long name, such as `description` for `desc`."""
    return schema().long.get(name, name)


def require_known(names: Iterable[str], in_files: Collection[str], key: str) -> None:
    if unknown := [name for name in names if name not in schema().short and name not in in_files]:
        advice = suggestion(unknown[0], [*in_files, *schema().short])
        raise ConfigError(f"'{unknown[0]}' is not a BIDS entity. {advice}", key)


def in_schema_order(names: Iterable[str]) -> tuple[str, ...]:
    place = {name: position for position, name in enumerate(schema().short)}
    return tuple(sorted(names, key=lambda name: (place.get(name, len(place)), name)))


def spelled(entities: Mapping[str, Value | None]) -> str:
    """The entities as a file name spells them, such as `sub-01_ses-a_run-1`."""
    given = [name for name, value in entities.items() if value is not None]
    names = in_schema_order(name for name in given if name not in NOT_ENTITIES)
    return "_".join(f"{schema().short.get(name, name)}-{entities[name]}" for name in names)
