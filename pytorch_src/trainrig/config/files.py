"""Config files as people type them, in YAML or JSON."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from trainrig.errors import ConfigError
from trainrig.io.files import read_text
from trainrig.migrations import upgrade_config

MAX_BYTES = 10_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """YAML with JSON's scalars: `0042`, `no` and `12:30` stay text, and `1e-3` is a number."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's own registry)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key '{key.value}' is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_settings(path: Path) -> dict[str, Any]:
    """Return the mapping in a `.json` or YAML file. A stored config comes in today's form."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit for a config, {MAX_BYTES:,} bytes.")
    text = read_text(path, ConfigError)
    try:
        options = _parse_json(text) if path.suffix.lower() == ".json" else _parse_yaml(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}{line}: {error.problem}.{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path}: {error}.") from None
    except RecursionError:
        raise ConfigError(f"{path}: options are nested over {MAX_DEPTH} deep.") from None
    if not isinstance(options, dict | None):
        raise ConfigError(f"{path} should hold keys and values, such as 'seed: 1'.")
    if options and "format_version" in options:
        upgrade_config(options, path)
    return options or {}


def read_block(text: str) -> Any:
    """Return the list or mapping in `text`, or None. Unlike Hydra, this takes `{Maß (mm):ok}`."""
    spaced = re.sub(r"""("[^"]*"|'[^']*')|:(?=[^\s/])""", lambda found: found[1] or ": ", text)
    try:
        return _parse_yaml(spaced if text.startswith("{") else text)
    except (yaml.YAMLError, ValueError, RecursionError):
        return None


def _depth_of(value: object) -> int:
    """Return how deeply lists and mappings are nested in `value`."""
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth_of, value.values() if isinstance(value, dict) else value), default=0)


def to_yaml(options: object) -> str:
    """Return text that `read_settings`, and any other YAML reader, reads back as `options`."""

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
            # Only double quotes keep each kind of line break as it is.
            return super().represent_scalar(tag, value, style if value.isprintable() else '"')

    # Text that only our reader would take for a number has to be quoted too.
    for tag, pattern in _Loader.yaml_implicit_resolvers[None]:
        Dumper.add_implicit_resolver(tag, pattern, None)
    return yaml.dump(options, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _parse_json(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f"the key '{key}' is given twice")
            mapping[key] = value
        return mapping

    options = json.loads(text, object_pairs_hook=without_repeats)
    if _depth_of(options) > MAX_DEPTH:
        raise RecursionError
    return options


def _parse_yaml(text: str) -> Any:
    too_many = ValueError(f"it expands to over {MAX_VALUES:,} values")
    if len(text) > MAX_VALUES and any(islice(yaml.parse(text, _Loader), 2 * MAX_VALUES, None)):
        raise too_many
    # Aliases are measured on the node graph, before anything is built from them.
    pending = [(yaml.compose(text, _Loader), 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return yaml.load(text, _Loader)
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
    raise too_many
