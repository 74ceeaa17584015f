"""One config from the presets, the `-c` file and the command line, in that order."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainrig.config import presets
from trainrig.config.credentials import restored, set_aside
from trainrig.config.factory import find_class, parameters, untrusted_modules
from trainrig.config.files import read_settings
from trainrig.config.formats import FORMATS
from trainrig.config.overrides import as_layers, as_overrides, flatten, lay_over, nested
from trainrig.config.schema import SHORT_KEYS, Spec
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion

MOST_REFERENCES = 10_000
MOST_CHARACTERS = 20_000_000
_REFERENCE = re.compile(r"\$\{\s*(\.*)([^\s${}:]+)\s*\}")

AUTO = {"module": "trainrig.models", "type": "Auto"}
WHOLE_GROUPS = ("optimizer", "lr_scheduler", "callbacks")
"""A preset of one of these groups replaces all that `model=auto` would choose there."""

Choices = dict[str, str | None]
"""The preset that is chosen in each group, or None for none."""
ConfigSource = Path | Mapping[str, Any] | None
"""A YAML or JSON file, or a mapping with the content of one."""


@dataclass(frozen=True)
class Finding:
    """An option that was inferred from the data. `key` is a dotted key or a group of presets."""

    key: str
    value: Any
    reason: str = ""
    is_default: bool = False
    """Whether the loader would choose the same value, so that it is shown but not set."""


@dataclass(frozen=True)
class Composition:
    """The layers of a config, kept apart so that an error can name the file of its key."""

    layers: Sequence[tuple[Path | None, dict[str, Any]]]
    """Each set of options with its file, lowest first. The command line has no file."""
    interpolate: bool = True
    preset_count: int = 0
    """How many of the layers, from the lowest, are presets."""
    chosen_groups: Collection[str] = ()
    """The groups whose preset the user named."""
    origin: tuple[ConfigSource, Sequence[Override]] = (None, ())
    """The config and the overrides as the user gave them."""
    follows_data: bool = False
    """Whether to infer the missing options from the data, as a short key like `data=` asks."""
    findings: Sequence[Finding] = ()

    def settings(self) -> dict[str, Any]:
        """Merge the layers. The credentials of URLs come out hidden, as `credentials` explains."""
        layers = [layer for _, layer in self.layers]
        if self.interpolate:  # A stored config is complete, and its modules may not be trusted.
            layers = _with_inherited_task_args(layers)
        merged: dict[str, Any] = reduce(lay_over, layers, {})
        hidden = set_aside(_resolved(merged) if self.interpolate else merged)
        restored(hidden)  # Credentials that are lacking should stop a resume before it begins.
        return hidden

    def with_findings(self, found: Sequence[Finding]) -> "Composition":
        """Compose again, as if the user had also typed what has been `found`."""
        findings, (config, overrides) = [*self.findings, *found], self.origin
        added = as_overrides({f.key: f.value for f in findings if not f.is_default})
        again = compose_training(config, [*added, *overrides]) if found else self
        return replace(again, origin=self.origin, follows_data=True, findings=findings)

    def with_defaults(self, options: dict[str, Any]) -> "Composition":
        """Lay `options` over the presets, except for groups whose preset the user named."""
        layer = {key: value for key, value in options.items() if key not in self.chosen_groups}
        count = self.preset_count
        layers = [*self.layers[:count], (None, layer), *self.layers[count:]]
        return replace(self, layers=layers, preset_count=count + 1)

    @contextmanager
    def naming_files(self) -> Iterator[None]:
        """Add to a `ConfigError` the user's file in which its key was last set."""
        try:
            yield
        except ConfigError as error:
            for path, layer in reversed(self.layers):
                if any(_overlaps(key, error.key) for key in flatten(layer)):
                    if path is not None and not path.is_relative_to(presets.folders()[-1]):
                        raise ConfigError(f"{path}: {error}") from error
                    break
            raise


def compose_training(config: ConfigSource, overrides: Sequence[Override]) -> Composition:
    """Gather the layers of a training. A run's own config is complete, and gets no presets."""
    typed, values = _split_choices(overrides)
    if isinstance(config, Path):
        file, options = config, _read(config, "train")
    else:
        file, options = None, deepcopy(dict(config or {}))
    # In the file and on the command line alike, the short keys lie below the long ones.
    written = [nested(long, options.pop(k)) for k, long in SHORT_KEYS.items() if k in options]
    short = [replace(o, key_or_group=long) for o in values if (long := _long_key(o.key_or_group))]
    values = [*short, *(o for o in values if not _long_key(o.key_or_group))]
    command_line = [(None, layer) for layer in as_layers(values)]
    if "format_version" in options:
        frozen = _frozen_layers(file, options, typed)
        return Composition([*frozen, *((file, layer) for layer in written), *command_line], False)

    choices = _take_choices(options, file) | typed
    if not choices.keys() & {"data_loader", "experiment"}:
        named = flatten(reduce(lay_over, [options, *as_layers(values)])).get("data_loader.type")
        if named:
            by_type = {format.loader: format.preset for format in FORMATS.values()}
            choices["data_loader"] = by_type.get(named)
    below = presets.preset_layers(choices)
    chosen = Composition(below, False).settings()
    for group in typed.keys() & options.keys():
        # `model=fcn` on the command line must not be undone by the file's other model.
        if _type_of(options[group]) not in (None, _type_of(chosen.get(group))):
            del options[group]
    return Composition(
        [*below, (file, reduce(lay_over, [*written, options])), *command_line],
        preset_count=len(below),
        chosen_groups=[*choices],
        origin=(config, overrides),
        follows_data=bool(written or short),
    )


def compose_inference(file: Path | None, overrides: Sequence[Override]) -> Composition:
    """Gather the layers of an inference: `infer.yaml`, the file and the command line."""
    defaults = next(p for folder in presets.folders() if (p := folder / "infer.yaml").is_file())
    files = [(path, _read(path, "infer")) for path in (defaults, file) if path]
    return Composition([*files, *((None, layer) for layer in as_layers(overrides))])


def chooses_preset(override: Override) -> bool:
    """Return whether `override` names a preset, as `model=fcn` does, rather than a value."""
    is_block = not override.is_sweep_override() and isinstance(override.value(), dict)
    key = override.key_or_group
    return not is_block and "." not in key and key in presets.groups()  # The last reads folders.


def _long_key(key: str) -> str | None:
    """Return the dotted key for which a short one stands, or None if `key` is not short."""
    first, dot, rest = key.partition(".")
    return f"{SHORT_KEYS[first]}{dot}{rest}" if first in SHORT_KEYS else None


def _resolved(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with each `${...}` replaced by its value."""
    if "${" not in repr(options):
        return options
    setup_globals()  # Hydra's `${now:...}`.
    try:
        _require_small(options)
        found: Any = OmegaConf.to_container(OmegaConf.create(options), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{str(error).splitlines()[0]}.", error.full_key or None) from None
    except RecursionError:
        raise ConfigError("Keys refer to each other in a circle, through ${...}.") from None
    return found


def _require_small(options: dict[str, Any]) -> None:
    """Refuse `${...}` references that form a circle, or expand past the limits.

    OmegaConf has no limit: ten keys that each name the one before nine times take it days.
    """
    tree, begun = _keyed_by_text(options), set()

    @cache
    def size(*place: str) -> tuple[int, int]:
        """Count the references followed, and the characters written, to resolve a key."""
        if place in begun:
            raise ConfigError("it refers to itself in a circle, through ${...}.", ".".join(place))
        begun.add(place)
        value = tree
        for name in place:
            value = value.get(name, "") if isinstance(value, dict) else ""
        parts = [(*place, name) for name in value] if isinstance(value, dict) else []
        text = "" if parts else str(value)
        # Each leading dot goes a level up, and none means the top.
        named = [
            (*place[: -len(dots)], *re.findall(r"[^.\[\]]+", path))
            for dots, path in _REFERENCE.findall(text)
        ]
        sizes = [(len(named), len(text) + 1), *(size(*part) for part in [*parts, *named])]
        references, characters = map(sum, zip(*sizes, strict=True))
        if references > MOST_REFERENCES or characters > MOST_CHARACTERS:
            raise ConfigError(
                f"its ${{...}} expand to {references:,} references and {characters:,} characters. "
                f"The limits are {MOST_REFERENCES:,} and {MOST_CHARACTERS:,}.",
                ".".join(place) or None,
            )
        return references, characters

    size()


def _keyed_by_text(value: Any) -> Any:
    """Turn each list and mapping in `value` into a dict whose keys are text."""
    if not isinstance(value, dict | list):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {str(name): _keyed_by_text(part) for name, part in pairs}


def _with_inherited_task_args(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give a user's subclass of the task below it those of that task's `args` that it takes."""
    tasks = [merged.get("task") for merged in accumulate(layers, lay_over)]
    others = [place for place, task in enumerate(tasks) if _type_of(task) != _type_of(tasks[-1])]
    below = tasks[others[-1]] if others else None
    if not (isinstance(below, dict) and below.get("args") and untrusted_modules(tasks[-1])):
        return layers
    named = {key: tasks[-1][key] for key in ("module", "type")}
    if "${" in str(named):
        return layers
    chosen = find_class(Spec.parse(named, "task"), object, "task")
    if below.get("type") not in [base.__name__ for base in chosen.__mro__]:
        return layers
    args = {name: value for name, value in below["args"].items() if name in parameters(chosen)}
    place = others[-1] + 1
    return [*layers[:place], {"task": named | {"args": args}}, *layers[place:]]


def _read(file: Path, command: str) -> dict[str, Any]:
    """Read a user's config file, and translate it if it is in a format's own dialect."""
    if not (options := read_settings(file)):
        raise ConfigError(f"{file} holds no options.")
    for format in FORMATS.values():
        if format.dialect and options.keys() & set(format.dialect_keys):
            try:
                return import_module(format.dialect).translate(options, command)
            except ConfigError as error:
                raise ConfigError(f"{file}: {error}") from error
    return options


def _split_choices(overrides: Sequence[Override]) -> tuple[Choices, list[Override]]:
    """Separate the overrides that choose presets from those that set values."""
    choices: Choices = {}
    values = []
    for override in overrides:
        if chooses_preset(override):
            name = None if override.is_delete() else override.value()
            choices[override.key_or_group] = None if name is None else str(name)
        elif not override.is_hydra_override():
            values.append(override)
    return choices, values


def _take_choices(options: dict[str, Any], file: Path | None) -> Choices:
    """Remove and return a file's presets: `model: fcn`, or entries of a `defaults` list."""
    groups = presets.groups()
    choices: Choices = {}
    entries = options.pop("defaults", None) or []
    for entry in entries if isinstance(entries, list) else [entries]:
        if entry in ("_self_", "train", "/train"):
            continue
        if not isinstance(entry, dict):
            raise ConfigError(
                f"{file}: write each of `defaults` as 'group: preset', not {entry!r}."
            )
        for written, name in entry.items():
            group = str(written).removeprefix("override ").strip(" /").split("@")[0]
            if group not in groups:
                raise ConfigError(f"{file}: no group '{group}'. {suggestion(group, groups)}")
            choices[group] = name
    for group in groups:
        if isinstance(options.get(group), str):
            choices[group] = options.pop(group)
    for group, name in choices.items():
        if name and name not in groups[group]:
            advice = suggestion(name, groups[group])
            raise ConfigError(f"{file}: {group}: there is no preset '{name}'. {advice}")
    return choices


def _frozen_layers(
    file: Path | None, options: dict[str, Any], choices: Choices
) -> list[tuple[Path | None, dict[str, Any]]]:
    """Return a run's own config, with the blocks of any presets chosen on the command line."""
    if "experiment" in choices:
        raise ConfigError(f"{file} is a run's complete config, so no experiment lies under it.")
    chosen = Composition(presets.preset_layers(choices)).settings() if choices else {}
    kept = {key: value for key, value in options.items() if key not in {*choices, "run_dir"}}
    return [(file, kept), (None, {group: chosen.get(group) for group in choices})]


def _overlaps(written: str, blamed: str | None) -> bool:
    """Return whether one dotted key is the other, or lies inside it."""
    return blamed is not None and (
        f"{written}.".startswith(f"{blamed}.") or blamed.startswith(f"{written}.")
    )


def _type_of(block: object) -> object:
    return block.get("type") if isinstance(block, dict) else None


def asks_for_plan(options: Mapping[str, Any]) -> bool:
    """Return whether the model is `auto`, and so has yet to be chosen from the data."""
    model = options.get("model")
    return isinstance(model, Mapping) and all(model.get(key) == AUTO[key] for key in AUTO)


class UserSettings:
    """The part of a composition that the user wrote or chose.

    That is the command line, the `-c` file, an experiment, any preset of the user's own, and the
    presets that those choose. A loader's preset of ours, and what it chooses, are defaults.
    """

    def __init__(self, composition: Composition) -> None:
        self.composition = composition
        self._presets = composition.layers[: composition.preset_count]
        self._groups = set(composition.chosen_groups) - {"data_loader"}
        for path, _ in self._presets:
            if path and _is_written_by_user(path):
                self._groups |= _groups_chosen_in(path) - {"data_loader"}

    def __contains__(self, key: object) -> bool:
        """Whether the user set the dotted `key`, or anything below it."""
        written = (name for _, layer in self._layers for name in flatten(layer))
        return key in self._groups or any(f"{name}.".startswith(f"{key}.") for name in written)

    def over(self, plan: Mapping[str, Any]) -> Composition:
        """Return the composition with `plan` above the presets and below the user's own options."""
        kept = {k: v for k, v in plan.items() if not (k in WHOLE_GROUPS and k in self._groups)}
        layers = [*self._presets, (None, kept), *self._layers]
        return Composition(layers, self.composition.interpolate)

    @cached_property
    def _layers(self) -> list[tuple[Path | None, dict[str, Any]]]:
        chosen = [
            (path, layer)
            for path, layer in self._presets
            if path and (path.parent.name in self._groups or _is_written_by_user(path))
        ]
        written = self.composition.layers[len(self._presets) :]
        return [(path, _without_auto(layer)) for path, layer in [*chosen, *written]]


def _is_written_by_user(preset: Path) -> bool:
    """Return whether a preset counts as the user's choice. `train.yaml` only lists defaults."""
    folders = presets.folders()
    is_ours = preset.is_relative_to(folders[-1])
    return preset.parent not in folders and (not is_ours or preset.parent.name == "experiment")


def _groups_chosen_in(preset: Path) -> set[str]:
    entries = read_settings(preset).get("defaults") or []
    names = [str(name) for entry in entries if isinstance(entry, dict) for name in entry]
    return {name.removeprefix("override ").strip(" /").split("@")[0] for name in names}


def _without_auto(layer: dict[str, Any]) -> dict[str, Any]:
    """Drop the class `Auto` from a layer, so that its `args` go to the model that is chosen."""
    model = layer.get("model")
    if not isinstance(model, dict):
        return layer
    return layer | {
        "model": {key: value for key, value in model.items() if (key, value) not in AUTO.items()}
    }
