"""Laying one set of nested settings over another, and telling two sets apart."""

from collections.abc import Mapping
from typing import Any

from trainrig.config.overrides import DELETE
from trainrig.errors import ConfigError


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


def flatten(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into dotted keys: `{"a": {"b": 1}}` gives `{"a.b": 1}`."""
    if not isinstance(settings, Mapping):
        return {prefix: settings}
    return {
        key: value
        for name, inner in settings.items()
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
