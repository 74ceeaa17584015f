"""What the commands' parsers have in common."""

import argparse
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.types import Override

from trainrig.config import presets
from trainrig.config.overrides import as_layers, lay_over
from trainrig.config.schema import InferConfig
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion
from trainrig.io.files import absolute


class Parser(argparse.ArgumentParser):
    """A command's parser, whose mistakes are `ConfigError`s like any other."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            f"trainrig {command}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def take_settings(self) -> None:
        """Accept `key=value` arguments and `-c FILE`."""
        self.add_argument("overrides", nargs="*", metavar="key=value", help="settings, as in Hydra")
        self.add_argument(
            "-c", "--config", type=absolute, metavar="FILE", help="a YAML or JSON file of settings"
        )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


class PresetParser(Parser):
    """A parser whose help ends with a list of the presets."""

    def format_help(self) -> str:
        lines = ["presets, chosen as group=name:"]
        for group, files in presets.groups().items():
            lines.append(f"  {group}")
            lines += [f"    {name:<20} {presets.summary(path)}" for name, path in files.items()]
        return "\n".join([super().format_help(), *lines, ""])


def names_for(paths: Sequence[Path]) -> list[str]:
    """Return the shortest endings of `paths` that tell them apart."""
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        names = [str(Path(*path.parts[-length:])) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names


def model_settings(run: str, overrides: Sequence[Override], *keys: str) -> InferConfig:
    """Return the options for opening the model `run` as `infer.py` does. Only `keys` may be set."""
    for override in overrides:
        if not f"{override.key_or_group}.".startswith(tuple(f"{key}." for key in keys)):
            advice = suggestion(override.key_or_group, keys)
            raise ConfigError(f"unknown key. {advice}", override.key_or_group)
    settings = reduce(lay_over, as_layers(overrides), {"run": run.removeprefix("run=")})
    return InferConfig.parse(settings)
