"""The settings in which runs really differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainrig.config.formats import MODULE_ALIASES
from trainrig.config.layers import flatten
from trainrig.config.schema import TrainerConfig

NOT_COMPARED = ("name", "runs_dir", "run_dir", "report", "trust", "format_version")
DATA_DIR, FINGERPRINT = "data_loader.args.data_dir", "data fingerprint"
ABSENT = "-"


def differing_settings(records: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return each run's value, as text, of each setting that differs. `records` are `run.json`s.

    These are no differences: a number or a module written another way, an empty or default value
    beside a key that an older run lacks, the arguments that only one of two classes has, and
    another path to the same data.
    """
    settings = [_settings_of(record) for record in records]
    shown = {}
    for key in dict.fromkeys(key for setting in settings for key in setting):
        holders = [setting for setting in settings if key in setting]
        block = _block_of(key)
        classes = {setting.get(f"{block}.type") for setting in holders}
        values: dict[str | None, set[str]] = {}
        for setting in settings:
            if (kind := setting.get(f"{block}.type")) in classes:
                # Two classes may share an argument, such as lr, but a module only goes with one.
                group = kind if key.endswith(".module") else None
                values.setdefault(group, set()).add(_comparable(setting.get(key)))
        if any(len(found) > 1 for found in values.values()):
            shown[key] = [_shown(setting.get(key, ABSENT)) for setting in settings]

    fingerprints = [record["data"]["fingerprint"][:12] for record in records]
    if len(set(fingerprints)) == 1:
        shown.pop(DATA_DIR, None)
    elif not any(key.startswith("data_loader.") for key in shown):
        shown[FINGERPRINT] = fingerprints
    return shown


def _block_of(key: str) -> str:
    """The `{module, type, args}` block whose class gives `key` its meaning."""
    if key.endswith(".type"):
        return _block_of(key.removesuffix(".type")) if ".args." in key else ""
    return key.rpartition(".args.")[0] or key.rpartition(".")[0]


def _settings_of(record: Mapping[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in record["config"].items() if key not in NOT_COMPARED}
    config["trainer"] = TrainerConfig().model_dump(mode="json") | config["trainer"]
    return {
        key: MODULE_ALIASES.get(value, value) if key.endswith(".module") else value
        for key, value in flatten(_numbered(config)).items()
        if value is not None
    }


def _numbered(value: Any) -> Any:
    """A list of blocks, such as transforms, becomes a mapping by position, as overrides name it."""
    if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
        value = dict(enumerate(value))
    return {k: _numbered(inner) for k, inner in value.items()} if isinstance(value, dict) else value


def _comparable(value: Any) -> str:
    if value is None or value is False or value == []:
        return ""
    if isinstance(value, list):
        return json.dumps([_comparable(entry) for entry in value])
    return _shown(int(value) if isinstance(value, float) and value.is_integer() else value)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
