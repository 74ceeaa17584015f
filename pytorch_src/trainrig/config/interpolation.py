"""`${a.b}` in settings. OmegaConf resolves it, once it is known to come to an end."""

import re
from functools import cache
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainrig.errors import ConfigError

MOST_REFERENCES = 10_000
MOST_CHARACTERS = 20_000_000
_REFERENCE = re.compile(r"\$\{\s*(\.*)([^\s${}:]+)\s*\}")

Place = tuple[str, ...]


def resolved(settings: dict[str, Any]) -> dict[str, Any]:
    if "${" not in repr(settings):
        return settings
    setup_globals()  # Hydra's `${now:...}`.
    try:
        _require_small(settings)
        found: Any = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{str(error).splitlines()[0]}.", error.full_key or None) from None
    except RecursionError:
        raise ConfigError("Settings refer to each other in a circle, through ${...}.") from None
    return found


def _require_small(settings: dict[str, Any]) -> None:
    """Ten keys that each name the one before nine times would take OmegaConf days."""
    values, begun = _by_place(settings, ()), set()

    @cache
    def size(place: Place) -> tuple[int, int]:
        """The references followed, and the characters written, to resolve a place."""
        key, value = ".".join(place), values.get(place, "")
        if place in begun:
            raise ConfigError("it refers to itself in a circle, through ${...}.", key)
        begun.add(place)
        if isinstance(value, dict):
            references, characters, parts = 0, 0, [(*place, name) for name in value]
        else:
            parts = [_target(place, *found) for found in _REFERENCE.findall(str(value))]
            references, characters = len(parts), len(str(value)) + 1
        for part in parts:
            references, characters = references + size(part)[0], characters + size(part)[1]
        if references > MOST_REFERENCES or characters > MOST_CHARACTERS:
            raise ConfigError(
                f"its ${{...}} expand to {references:,} references and {characters:,} characters. "
                f"The limits are {MOST_REFERENCES:,} and {MOST_CHARACTERS:,}.",
                key or None,
            )
        return references, characters

    size(())


def _by_place(value: Any, place: Place) -> dict[Place, Any]:
    """Every value, with each list or mapping as a dict whose keys are text."""
    if not isinstance(value, dict | list):
        return {place: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    inner = {str(name): part for name, part in pairs}
    found = {place: inner}
    for name, part in inner.items():
        found |= _by_place(part, (*place, name))
    return found


def _target(place: Place, dots: str, path: str) -> Place:
    """Resolve `path` from `place`: each leading dot goes a level up, and none means the top."""
    return (*(place[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", path))
