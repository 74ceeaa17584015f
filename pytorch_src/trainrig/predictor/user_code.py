"""The user's own modules, as a run keeps them in `model/code` and finds them again.

A run copies only the modules that its config names or asks to keep, since one that is merely
imported may hold a password. Of those others it notes the place and a digest, in `imported.txt`.
"""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainrig.config.factory import look_in_working_folder, untrusted_modules
from trainrig.config.imports import (
    digest_of_source,
    file_of,
    imported_files,
    is_installed,
    source_of,
)
from trainrig.errors import RunError
from trainrig.formatting import listed
from trainrig.io.files import read_text, write_bytes, write_text
from trainrig.terminal import log

CODE, IMPORTED = "code", "imported.txt"


@dataclass(frozen=True)
class _Module:
    """One of the user's modules, as it was in training."""

    relative: Path
    """Its path from the folder that it is imported from, such as `parts/sizes.py`."""
    digest: str
    file: Path
    """The run's copy, or else the user's file, which may since have changed or gone."""

    @property
    def name(self) -> str:
        parts = [*self.relative.parts[:-1], self.relative.name.partition(".")[0]]
        return ".".join(parts).removesuffix(".__init__")

    @property
    def is_edited(self) -> bool:
        """Whether an import finds other code now, or finds none and `file` has other code."""
        if found := file_of(self.name):
            return digest_of_source(source_of(self.name, found)) != self.digest
        return self.file.is_file() and not self.is_at_hand

    @property
    def is_at_hand(self) -> bool:
        return self.file.is_file() and digest_of_source(self.file.read_bytes()) == self.digest


def save_code(config: Mapping[str, Any], model: Path) -> None:
    """Copy the modules that `config` names or lists in `keep_modules`, and note their imports.

    Installed packages are left out, since they are the environment's to provide.
    """
    named, patterns = untrusted_modules(config), config.get("keep_modules", ())
    # What only a logger imports cannot change a result, and is the likeliest to hold a password.
    of_results = imported_files(untrusted_modules({**config, "logger": None}))
    lines = {}
    for name, file in imported_files(named).items():
        if is_installed(file) or name == "__main__":
            continue
        depth = name.count(".") + 1 + (file.stem == "__init__")
        relative, source = Path(*file.parts[-depth:]), source_of(name, file)
        is_asked = any(fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)
        if file.suffix == ".py" and (name in named or is_asked or not source.strip()):
            (model / CODE / relative).parent.mkdir(parents=True, exist_ok=True)
            write_bytes(model / CODE / relative, source)
        elif name in of_results:
            lines[name] = f"{relative.as_posix()} {digest_of_source(source)} {file.resolve()}\n"
    if lines:
        (model / CODE).mkdir(parents=True, exist_ok=True)
        write_text(model / CODE / IMPORTED, "".join(lines.values()))
        log.info(
            f"The run needs your modules {listed(lines)} as they are now, and has no copy of them. "
            "keep_modules=[NAME,...] would store them."
        )


def use_saved_code(model: Path, *, over_edits: bool = True) -> None:
    """Let the modules of training be imported where they are missing or, `over_edits`, edited.

    Raises `RunError` if an edited module would be used all the same.
    """
    modules = _modules_of(model)
    edited = [module for module in modules if module.is_edited] if over_edits else []
    if not edited:
        missing = [module for module in modules if not file_of(module.name)]
        if gone := [module.relative.as_posix() for module in missing if not module.file.is_file()]:
            log.warning(
                f"The run has no copy of your {listed(gone)}. Work in a folder that has your "
                "modules, or train with keep_modules=[NAME,...]."
            )
        if missing:
            sys.path.append(str(_folder_with(modules, model)))
        return
    changed = (
        f"The code of {listed(m.relative.as_posix() for m in edited)} has changed since training"
    )
    if lost := [module.relative.as_posix() for module in edited if not module.is_at_hand]:
        raise RunError(
            f"{changed}, and the run has no copy of {listed(lost)}. Undo the edit or, if it cannot "
            f"change a result, delete that file's line in {model / CODE / IMPORTED}."
        )
    if any(module.name.partition(".")[0] in sys.modules for module in edited):
        raise RunError(
            f"{changed}, and this process has already imported the new code. Load the model "
            "before that import, or in a new process."
        )
    log.warning(f"{changed}. The code of training is used, so the results are still the run's.")
    sys.path.insert(0, str(_folder_with(modules, model)))


def edited_files(model: Path) -> list[str]:
    """Return the files of the user's modules that are not as they were in training."""
    return [module.relative.as_posix() for module in _modules_of(model) if module.is_edited]


def _modules_of(model: Path) -> list[_Module]:
    code = model / CODE
    if not code.is_dir():
        return []
    look_in_working_folder()
    copies = {path.relative_to(code): path for path in sorted(code.rglob("*.py"))}
    modules = [
        _Module(at, digest_of_source(path.read_bytes()), path) for at, path in copies.items()
    ]
    lines = read_text(code / IMPORTED, RunError).splitlines() if (code / IMPORTED).exists() else []
    for line in filter(str.strip, lines):
        relative, digest, file = [*line.split(" ", 2), "", ""][:3]
        if not file or Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise RunError(f"{code / IMPORTED} is damaged, in the line '{line}'.")
        if Path(relative) not in copies:
            modules.append(_Module(Path(relative), digest, Path(file)))
    return modules


def _folder_with(modules: Sequence[_Module], model: Path) -> Path:
    """Return one folder that holds all `modules`, since a package cannot be spread over two."""
    if all(module.file.is_relative_to(model) for module in modules):
        return model / CODE
    folder = Path(tempfile.mkdtemp(prefix="trainrig-code-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for module in modules:
        file = module.file if module.is_at_hand else file_of(module.name) or module.file
        if file.is_file():
            (folder / module.relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / module.relative).symlink_to(file)
    return folder
