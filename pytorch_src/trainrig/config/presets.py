"""The preset folders, and Hydra's choice among their files.

This is the only module that imports `hydra._internal`. The public API can neither list the files
that a choice of presets applies nor start a sweep, except from `sys.argv`. So pyproject.toml bounds
Hydra's version, and a slow test runs presets and sweeps with the oldest one allowed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainrig.config.files import read_settings
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion
from trainrig.io.files import read_text

PRIMARY = "train"


def folders() -> list[Path]:
    """Return the folders of presets: the user's `configs/`, if there is one, and then ours."""
    package = Path(__file__).parents[1]
    ours = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return [folder for folder in dict.fromkeys([Path.cwd() / "configs", ours]) if folder.is_dir()]


def groups() -> dict[str, dict[str, Path]]:
    """Return the file of each preset, by group and name."""
    found: dict[str, dict[str, Path]] = {}
    for folder in folders():
        for path in sorted(folder.glob("*/*.yaml")):
            found.setdefault(path.parent.name, {}).setdefault(path.stem, path)
    return found


def summary(preset: Path) -> str:
    """Return a preset's first comment, which says what it is for."""
    lines = read_text(preset, ConfigError).splitlines()
    return next((line[2:] for line in lines if line[:2] == "# " and "@package" not in line), "")


def preset_layers(choices: Mapping[str, str | None]) -> Sequence[tuple[Path, dict[str, Any]]]:
    """Return the file and the content of `train.yaml` and of each chosen preset, lowest first.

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
    overrides = sorted(
        f"{group}={name}" if name else f"~{group}" for group, name in choices.items()
    )
    return _layers(*overrides) if len(folders()) > 1 else deepcopy(_our_layers(*overrides))


def _layers(*overrides: str) -> list[tuple[Path, dict[str, Any]]]:
    layers = []
    for written, package in _chosen_files(list(overrides)):
        name = written.removesuffix(".yaml")
        if package.split(".")[0] == "hydra" or name.startswith("hydra/"):
            continue
        path = next(p for folder in folders() if (p := folder / f"{name}.yaml").is_file())
        options = read_settings(path)
        layer: Any = {k: v for k, v in options.items() if k not in ("defaults", "hydra")}
        for part in reversed(package.split(".") if package else []):
            layer = {part: layer}
        layers.append((path, layer))
    return layers


_our_layers = cache(_layers)
"""Hydra is slow, and without a folder of the user's the presets cannot change while we run."""


def _chosen_files(overrides: list[str]) -> list[tuple[str, str]]:
    """Return the name and the package of each config that `overrides` apply, lowest first."""
    with _explained():
        chosen = _loader(folders()).compute_defaults_list(PRIMARY, overrides, RunMode.RUN)
    return [(str(entry.config_path), entry.package or "") for entry in chosen.defaults]


class Multirun:
    """A sweep as Hydra has composed it. `job` is called once for each set of overrides."""

    def __init__(self, hydra: Hydra, overrides: list[str], job: Callable[[Any], float]) -> None:
        self._hydra, self._overrides, self._job = hydra, overrides, job
        self._config = hydra.compose_config(PRIMARY, overrides, RunMode.MULTIRUN)

    @property
    def sweeper_settings(self) -> Any:
        """The options under `hydra.sweeper`, as plain values."""
        return OmegaConf.to_container(self._config.hydra.sweeper, resolve=True)

    def run_sweeper(self) -> None:
        """Let Hydra's own sweeper, or a plug-in's, choose and launch the jobs."""
        self._hydra.multirun(PRIMARY, self._job, self._overrides, False)

    def launcher(self) -> Launcher:
        """Return Hydra's launcher, for a sweeper of our own to start its jobs with."""
        context = HydraContext(self._hydra.config_loader, Callbacks(self._config))
        return Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=self._job, config=self._config
        )


@contextmanager
def multirun(
    folders: Sequence[Path], overrides: list[str], job: Callable[[Any], float]
) -> Iterator[Multirun]:
    """Set Hydra up for a sweep over the presets in `folders`, for the length of the block."""
    version.setbase("1.3")
    hydra = Hydra(PRIMARY, _loader(folders))
    GlobalHydra.instance().initialize(hydra)
    try:
        with _explained():
            yield Multirun(hydra, overrides, job)
    finally:
        GlobalHydra.instance().clear()


def _loader(folders: Sequence[Path]) -> ConfigLoaderImpl:
    search_path = create_config_search_path(None)
    for folder in reversed(folders):
        search_path.prepend("main", f"file://{folder}")
    return ConfigLoaderImpl(search_path)


@contextmanager
def _explained() -> Iterator[None]:
    """Turn Hydra's errors into `ConfigError`s of one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(str(error).split("\n\n")[0].replace("\n", " ")) from error
