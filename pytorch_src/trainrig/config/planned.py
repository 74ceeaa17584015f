"""Where the settings that `model=auto` chooses lie: over trainrig's defaults, under the user's."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from trainrig.config import presets
from trainrig.config.compose import Composition
from trainrig.config.layers import flatten
from trainrig.config.reading import read_settings

AUTO = {"module": "trainrig.models", "type": "Auto"}
WHOLE_GROUPS = ("optimizer", "lr_scheduler", "callbacks")
"""A preset of one of these groups stands in for all that the plan has there."""


def asks_for_plan(settings: Mapping[str, Any]) -> bool:
    model = settings.get("model")
    return isinstance(model, Mapping) and all(model.get(key) == AUTO[key] for key in AUTO)


class UserSettings:
    """The part of a composition that the user wrote or chose.

    That is the command line, the `-c` file, an experiment, any preset of the user's own, and the
    presets that those choose. A loader's preset of ours, and what it chooses, are defaults.
    """

    def __init__(self, composition: Composition) -> None:
        self._composition = composition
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
        """Return the composition with the nested settings `plan` in their place."""
        kept = {k: v for k, v in plan.items() if not (k in WHOLE_GROUPS and k in self._groups)}
        layers = [*self._presets, (None, kept), *self._layers]
        return Composition(layers, self._composition.interpolate)

    @cached_property
    def _layers(self) -> list[tuple[Path | None, dict[str, Any]]]:
        chosen = [
            (path, layer)
            for path, layer in self._presets
            if path and (path.parent.name in self._groups or _is_written_by_user(path))
        ]
        written = self._composition.layers[len(self._presets) :]
        return [(path, _without_auto(layer)) for path, layer in [*chosen, *written]]


def _is_written_by_user(preset: Path) -> bool:
    """`train.yaml` lists defaults, whoever wrote it."""
    folders = presets.folders()
    is_ours = preset.is_relative_to(folders[-1])
    return preset.parent not in folders and (not is_ours or preset.parent.name == "experiment")


def _groups_chosen_in(preset: Path) -> set[str]:
    entries = read_settings(preset).get("defaults") or []
    names = [str(name) for entry in entries if isinstance(entry, dict) for name in entry]
    return {name.removeprefix("override ").strip(" /").split("@")[0] for name in names}


def _without_auto(layer: dict[str, Any]) -> dict[str, Any]:
    """The `args` of `model=auto` go to the model that is chosen."""
    model = layer.get("model")
    if not isinstance(model, dict):
        return layer
    return layer | {"model": {key: value for key, value in model.items() if key not in AUTO}}
