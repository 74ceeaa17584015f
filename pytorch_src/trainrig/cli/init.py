"""Write the config that the short command would train, as commented YAML to edit.

trainrig init parts.csv target=grade out=mine.yaml
trainrig train -c mine.yaml

It takes the options of `trainrig train`. A file that exists is replaced only with overwrite=true.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Override

from trainrig.cli.arguments import Parser
from trainrig.config.compose import Composition, Finding, asks_for_plan, chooses_preset
from trainrig.config.files import to_yaml
from trainrig.config.overrides import (
    PATH_KEYS,
    as_literal,
    as_overrides,
    as_switch,
    flatten,
    lay_over,
    nested,
    parse_overrides,
    take,
)
from trainrig.errors import ConfigError, RunError
from trainrig.io.files import absolute, write_text
from trainrig.terminal import command_to_type, log, short
from trainrig.training.launch import composed

DEFAULT_NAME = "experiment.yaml"
ON_AUTO = "# model=auto chooses the model and its training from the data. What you set here wins."


def main(arguments: Sequence[str]) -> int:
    parser = Parser("init", __doc__)
    parser.add_argument("path", metavar="PATH", help="the file or folder to train on")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="options, as for train")
    given = parser.parse_intermixed_args(arguments)
    first, *rest = _path_first([given.path, *given.overrides])
    overrides = [*as_overrides({"data": first}), *parse_overrides(rest)]
    out = absolute(str(take(overrides, "out") or DEFAULT_NAME))
    _require_free(out, as_switch(take(overrides, "overwrite"), "overwrite"))
    for override in filter(Override.is_delete, overrides):
        raise ConfigError("a file cannot remove a key. Set it to null.", override.key_or_group)

    composition = composed(None, overrides)
    from trainrig.training.preparation import opened

    with composition.naming_files():
        composition, _ = opened(composition)
    try:
        write_text(out, _as_text(composition, overrides))
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror}.") from error
    log.info(f"Wrote {short(out)}")
    log.info(f"Next: {command_to_type('train', '-c', str(short(out)))}")
    return 0


def _path_first(arguments: Sequence[str]) -> list[str]:
    """Put the data's path first. It may also be typed as for `train`, as `data=PATH`."""
    for place, argument in enumerate(arguments):
        if argument.startswith("data=") and not Path(argument).exists():
            return [argument.removeprefix("data="), *arguments[:place], *arguments[place + 1 :]]
    return list(arguments)


def _require_free(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"the config is YAML, so name a .yaml file, not {out.name}.", "out")
    if (out.exists() or out.is_symlink()) and not overwrite:
        raise ConfigError(f"{out} exists. Name another file, or add overwrite=true.", "out")


def _as_text(composition: Composition, typed: Sequence[Override]) -> str:
    """Return what the user typed and what was found, in long keys and with absolute paths."""
    found = [finding for finding in composition.findings if not finding.is_default]
    presets = {f.key: f.value for f in found if "." not in f.key}
    presets |= {o.key_or_group: o.value() for o in typed if chooses_preset(o)}
    layers = [layer for _, layer in composition.layers[composition.preset_count :]]
    options: dict[str, Any] = reduce(lay_over, layers, {})
    settings = composition.settings()
    places = [
        nested(key, as_literal(absolute(str(value))))
        for key, value in flatten(settings).items()
        if value and key in flatten(options) and key.rpartition(".")[2] in PATH_KEYS
    ]
    defaults = [{group: name} for group, name in presets.items()]
    text = to_yaml({"defaults": defaults} | reduce(lay_over, places, options))
    lines = _commented(text, {finding.key: finding.reason for finding in found})
    shown = [_as_comment(finding) for finding in composition.findings if finding.is_default]
    if shown:
        lines += ["", "# The loader finds these by itself:", *shown]
    lines += ["", ON_AUTO] if asks_for_plan(settings) else []
    return "\n".join(["# Written by trainrig init. Train with: trainrig train -c FILE", *lines, ""])


def _commented(text: str, reasons: Mapping[str, str]) -> list[str]:
    """Return the lines of a YAML text, with a comment above each dotted key that has a reason."""
    lines, numbers = text.splitlines(), dict(_line_numbers(yaml.compose(text)))
    keys = {key: key if "." in key else f"defaults.{key}" for key, why in reasons.items() if why}
    for number, key in sorted(((numbers[keys[key]], key) for key in keys), reverse=True):
        indent = " " * (len(lines[number]) - len(lines[number].lstrip()))
        lines.insert(number, f"{indent}# {_inert(reasons[key])}")
    return lines


def _line_numbers(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each dotted key below a node with its line. The entries of a list share its key."""
    for entry in node.value if isinstance(node, yaml.SequenceNode) else ():
        yield from _line_numbers(entry, prefix)
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{key.value}", key.start_mark.line
        yield from _line_numbers(value, f"{prefix}{key.value}.")


def _as_comment(finding: Finding) -> str:
    value = finding.value
    return f"#   {finding.key}: {_inert(', '.join(value) if isinstance(value, list) else value)}"


def _inert(text: str) -> str:
    """Spell out each character at which YAML would end a comment, or which it would refuse."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
