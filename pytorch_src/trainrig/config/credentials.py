"""Keeps the credentials of URLs out of configs, and so out of all that is made from a config.

As a config is composed, `postgresql://me:pw@host/db` becomes `postgresql://***@host/db`. Only the
constructor that takes the argument gets the whole URL back. Meanwhile it waits in the environment,
which the ranks and the jobs of a sweep inherit, and which no file of a run holds.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from trainrig.errors import ConfigError
from trainrig.formatting import HIDDEN, without_credentials

VARIABLE = "TRAINRIG_HIDDEN_URLS"
"""A JSON object that maps each URL as a config shows it to the URL as it was given."""


def set_aside(options: Any) -> Any:
    """Return nested `options` with their credentials hidden, and remember those for `restored`."""
    found: dict[str, str] = {}

    def hide(url: str, key: str) -> str:
        shown = without_credentials(url)
        if shown != url and found.setdefault(shown, url) != url:
            raise ConfigError(
                f"another key has {shown} with other credentials, and a stored run could not tell "
                "the two apart. Spell one of them differently, for example with its port.",
                key,
            )
        return shown

    hidden = _map_urls(options, hide)
    if found:
        os.environ[VARIABLE] = json.dumps(_remembered() | found)
    return hidden


def restored(options: Any, key: str = "", *, in_parts: bool = True) -> Any:
    """Return nested `options`, which stand at the dotted `key`, with their credentials put back.

    They come from `set_aside`, or else from any environment variable that holds the same URL.
    Without `in_parts`, a nested `{module, type, args}` stays hidden until it is built itself.
    """

    def restore(shown: str, key: str) -> str:
        if f"{HIDDEN}@" not in shown and f"={HIDDEN}" not in shown:
            return shown
        for url in (*_remembered().values(), *os.environ.values()):
            if url != shown and without_credentials(url) == shown:
                return url
        raise ConfigError(
            f"a run does not store the credentials of {shown}. Give the whole URL again, with "
            "this key or in any environment variable.",
            key,
        )

    return _map_urls(options, restore, key, in_parts)


def redacted(content: Any) -> Any:
    """Return nested JSON values with their credentials hidden for good."""
    return _map_urls(content, lambda text, _: without_credentials(text))


def _remembered() -> dict[str, str]:
    return json.loads(os.environ.get(VARIABLE, "{}"))


def _map_urls(
    value: Any, change: Callable[[str, str], str], key: str = "", in_parts: bool = True
) -> Any:
    """Call `change(text, dotted key)` for each text that may hold a URL, if only in a path."""
    if isinstance(value, str):
        return change(value, key) if ":/" in value else value
    if type(value) is dict and (in_parts or not value.keys() >= {"module", "type"}):
        return {
            name: _map_urls(inner, change, f"{key}.{name}".lstrip("."), in_parts)
            for name, inner in value.items()
        }
    if type(value) in (list, tuple):
        parts = (_map_urls(inner, change, f"{key}.{n}", in_parts) for n, inner in enumerate(value))
        return type(value)(parts)
    return value
