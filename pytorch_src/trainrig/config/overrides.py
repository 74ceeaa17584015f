"""`key=value` arguments, and how one layer of options overrides another.

The grammar is Hydra's, without its need for quotes and `+`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from pathlib import PurePath
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString, ValueType
from hydra.errors import HydraException

from trainrig.config.credentials import set_aside
from trainrig.config.files import MAX_DEPTH, read_block
from trainrig.errors import ConfigError
from trainrig.formatting import without_credentials

PATH_KEYS = {"data_dir", "run_dir", "runs_dir", "run", "data", "out", "resume", "init_from"}
_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w/.-]*", re.IGNORECASE | re.ASCII)
"""Text that needs no quotes."""
DELETE = object()
"""The value that `~key` gives its key. It removes the key from the layers below."""


def parse_overrides(arguments: Iterable[str], *, sweep: bool = False) -> list[Override]:
    """Parse `key=value` arguments. Only in a `sweep` may one give several values, as `a,b`."""
    overrides = [_parse(argument, sweep) for argument in arguments]
    for override in overrides:
        if override.is_sweep_override() and not sweep:
            raise ConfigError(
                f"'{override.input_line}' gives several values. Add -m to train with each, or "
                "write a list as [a,b]."
            )
    return overrides


def as_layers(overrides: Iterable[Override]) -> list[dict[str, Any]]:
    """Turn each override into nested options. `~key` sets its key to `DELETE`.

    A new `type` drops its block's args, so types come first, whatever the order typed.
    """
    return [
        nested(override.key_or_group, DELETE if override.is_delete() else override.value())
        for override in sorted(overrides, key=lambda o: not o.key_or_group.endswith(".type"))
    ]


def nested(key: str, value: Any) -> dict[str, Any]:
    """Turn a dotted key into nested options: `a.b` and 1 give `{"a": {"b": 1}}`."""
    return reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)


def as_overrides(options: Mapping[str, Any]) -> list[Override]:
    """Turn Python values into overrides, by their dotted keys. No text in them is parsed."""
    return [
        Override(OverrideType.CHANGE, key, ValueType.ELEMENT, as_literal(value), input_line=key)
        for key, value in options.items()
    ]


def as_literal(value: Any) -> Any:
    """Return `value` in plain types, with each `${` escaped so that it refers to no other key."""
    if isinstance(value, Mapping):
        return {name: as_literal(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_literal(inner) for inner in value]
    if isinstance(value, str | PurePath):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return value


def take(overrides: list[Override], key: str) -> Any:
    """Remove `key` from `overrides`, and return its last value, or None."""
    value = peek(overrides, key)
    overrides[:] = [override for override in overrides if override.key_or_group != key]
    return value


def peek(overrides: Sequence[Override], key: str) -> Any:
    """Return the last value that `overrides` give `key`, or None."""
    values = [override.value() for override in overrides if override.key_or_group == key]
    return values[-1] if values else None


def as_switch(value: object, key: str) -> bool:
    """Return an option that must be true or false. One that is not given is false."""
    if not isinstance(value, bool | None):
        raise ConfigError(f"got {value!r}, but expected true or false.", key)
    return bool(value)


def with_credentials_aside(override: Override) -> Override:
    """Return `override` with the credentials of its URLs hidden, since Hydra stores overrides."""
    line = str(override.input_line)
    if without_credentials(line) == line or "${" in line:  # A reference has yet to be resolved.
        return override
    key = line.partition("=")[0]
    choices = [override]
    if override.is_sweep_override():
        choices = parse_overrides(f"{key}={text}" for text in override.sweep_string_iterator())
    values = set_aside([choice.value() for choice in choices])
    return _parse(f"{key}={','.join(map(_as_typed, values))}", sweep=True)


def as_argument(key: str, value: Any) -> str:
    """Return `key=value` as one would type it, before any quoting for the shell."""
    return f"{key}={_as_typed(value)}"


def _as_typed(value: Any) -> str:
    """Write a value in Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_as_typed(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, str) and not _WORD.fullmatch(value):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)


def _parse(argument: str, sweep: bool) -> Override:
    parser = OverridesParser.create()
    key, _, value = argument.partition("=")
    as_text = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    is_plain = not value.startswith(("'", '"', "[", "{")) and value != "null"
    is_plain |= key.endswith(".pattern") and value.startswith("{")  # As in {label}/{id}.csv.
    is_name = key.split(".")[-1].lstrip("+") in PATH_KEYS and not (sweep and "," in value)
    is_name |= key.lstrip("+") == "target" and "," not in value  # A column may be called 2024.
    if "=" not in argument and not argument.startswith("~"):
        raise ConfigError(f"'{argument}' is not of the form key=value. A file needs -c before it.")
    nesting = accumulate((letter in "[{") - (letter in "]}") for letter in value)
    if key.count(".") + max(nesting, default=0) > MAX_DEPTH:
        raise ConfigError(
            f"'{without_credentials(argument)[:40]}...' is nested over {MAX_DEPTH} deep."
        )
    try:
        return parser.parse_overrides([as_text if is_name and is_plain else argument])[0]
    except HydraException as error:
        if is_plain and value and argument != as_text:
            return _parse(as_text, sweep)
        if value.startswith(("[", "{")) and (block := read_block(value)) is not None:
            return replace(_parse(f"{key}=[]", sweep), _value=block, input_line=argument)
        reason = str(error).splitlines()[0]
        advice = ' In a list, quote names as in [a,"b (kg)"].' if value.startswith("[") else ""
        raise ConfigError(f"Cannot understand '{argument}': {reason}.{advice}") from None


def lay_over(lower: Any, upper: Any, key: str = "") -> Any:
    """Merge mappings key by key. Naming another `type` drops the block's lower `args`."""
    if isinstance(lower, list) and isinstance(upper, dict):
        return _lay_over_list(lower, upper, key)
    if not isinstance(upper, dict):
        return upper
    merged = dict(lower) if isinstance(lower, dict) else {}
    is_plug_in = "type" in merged and bool(merged.keys() & {"module", "args"})
    if is_plug_in and upper.get("type", merged["type"]) != merged["type"]:
        merged = {name: merged[name] for name in ("module", "groups") if name in merged}
    for name, value in upper.items():
        if value is DELETE:
            merged.pop(name, None)
        elif not (name == "args" and value is None):
            merged[name] = lay_over(merged.get(name), value, f"{key}.{name}".lstrip("."))
    return merged


def flatten(options: Any, prefix: str = "") -> dict[str, Any]:
    """Turn nested options into dotted keys: `{"a": {"b": 1}}` gives `{"a.b": 1}`."""
    if not isinstance(options, Mapping):
        return {prefix: options}
    return {
        key: value
        for name, inner in options.items()
        for key, value in flatten(inner, f"{prefix}.{name}".lstrip(".")).items()
    }


def differences(before: Any, after: Any) -> dict[str, tuple[Any, Any]]:
    """Return the dotted keys whose values differ, each with both values."""
    old, new = flatten(before), flatten(after)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _lay_over_list(lower: list[Any], upper: dict[Any, Any], key: str) -> Any:
    """Change a list's entries by position, as in `transforms.1.args.points=61`, or replace it."""
    if not all(str(position).isdecimal() for position in upper):
        return lay_over({}, upper, key)
    merged = list(lower)
    for position, value in upper.items():
        if int(position) >= len(lower):
            raise ConfigError(f"the list has {len(lower)} entries.", f"{key}.{position}")
        merged[int(position)] = lay_over(lower[int(position)], value, f"{key}.{position}")
    return [entry for entry in merged if entry is not DELETE]
