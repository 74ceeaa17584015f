"""The preset folders, and Hydra's choice among their files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainrig.config.hydra_bridge import chosen_files
from trainrig.config.reading import read_settings
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion
from trainrig.io.files import read_text


def folders() -> list[Path]:
    """The user's `configs/`, if there is one, then ours: in the wheel, or in the checkout."""
    package = Path(__file__).parents[1]
    ours = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return [folder for folder in dict.fromkeys([Path.cwd() / "configs", ours]) if folder.is_dir()]


def groups() -> dict[str, dict[str, Path]]:
    """The file of each preset, by group and name."""
    found: dict[str, dict[str, Path]] = {}
    for folder in folders():
        for path in sorted(folder.glob("*/*.yaml")):
            found.setdefault(path.parent.name, {}).setdefault(path.stem, path)
    return found


def summary(preset: Path) -> str:
    """A preset's first comment."""
    lines = read_text(preset, ConfigError).splitlines()
    return next((line[2:] for line in lines if line[:2] == "# " and "@package" not in line), "")


def as_overrides(choices: Mapping[str, str | None]) -> list[str]:
    return [f"{group}={name}" if name else f"~{group}" for group, name in choices.items()]


def preset_layers(choices: Mapping[str, str | None]) -> Sequence[tuple[Path, dict[str, Any]]]:
    """The settings of `train.yaml` and the chosen presets, lowest first.

    Hydra works out which files apply, and in which order. They are merged by `lay_over`, since
    Hydra's own merge would hand one class's args to another.
    """
    available = groups()
    for group, name in choices.items():
        if name and name not in available[group]:
            elsewhere = [f"Did you mean {g}={name}?" for g in available if name in available[g]]
            advice = elsewhere[0] if elsewhere else suggestion(name, available[group])
            raise ConfigError(f"there is no preset '{name}'. {advice}", group)
        if name:
            read_settings(available[group][name])  # Our messages and limits come before Hydra's.
    layers = []
    for written, package in chosen_files(folders(), as_overrides(choices)):
        name = written.removesuffix(".yaml")
        if package.split(".")[0] == "hydra" or name.startswith("hydra/"):
            continue
        path = next(p for folder in folders() if (p := folder / f"{name}.yaml").is_file())
        settings = read_settings(path)
        layer: Any = {k: v for k, v in settings.items() if k not in ("defaults", "hydra")}
        for part in reversed(package.split(".") if package else []):
            layer = {part: layer}
        layers.append((path, layer))
    return layers
