"""The source files of a user's own modules, kept in `model/code` so that a run opens anywhere."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from trainrig.config.factory import TRUSTED_PACKAGES, look_in_working_folder, untrusted_modules
from trainrig.formatting import listed
from trainrig.io.files import write_bytes
from trainrig.terminal import log

CODE = "code"
MOST_BYTES = 20 * 10**6


def save_code(settings: object, model: Path) -> None:
    """Copy the modules that `settings` name, and all that has been imported from beside them.

    Installed packages are left out, since they are the environment's to provide.
    """
    roots = {_root_of(name.partition(".")[0]) for name in untrusted_modules(settings)}
    files: dict[Path, Path] = {}
    for name in sys.modules.copy().keys() - TRUSTED_PACKAGES - {"__main__"} if roots else ():
        if "." not in name and (root := _root_of(name)) and root in roots:
            paths = [root / f"{name}.py", *(root / name).rglob("*.py")]
            files |= {path.relative_to(root): path for path in paths if path.is_file()}
    if sum(path.stat().st_size for path in files.values()) > MOST_BYTES:
        log.warning(f"Your modules pass {MOST_BYTES:,} bytes, so the run keeps no copy of them.")
        return
    for relative, path in files.items():
        (model / CODE / relative).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(model / CODE / relative, path.read_bytes())


def use_saved_code(model: Path, *, over_edits: bool = True) -> None:
    """Let the saved modules be imported where the user's are missing or, `over_edits`, edited."""
    code = model / CODE
    if not code.is_dir() or str(code) in sys.path:
        return
    edited = edited_files(model) if over_edits else []
    # A module that is already imported cannot be swapped for another version.
    if edited and not any(path.stem in sys.modules for path in code.iterdir()):
        log.warning(
            f"The code of {listed(edited)} has changed since training. The copy in {code} is "
            "used, so the results are still those of the run."
        )
        sys.path.insert(0, str(code))
    else:
        sys.path.append(str(code))


def edited_files(model: Path) -> list[str]:
    """Return the saved files that differ from those which an import would find elsewhere."""
    look_in_working_folder()
    edited = []
    for saved in sorted((model / CODE).rglob("*.py")):
        relative = saved.relative_to(model / CODE)
        root = _root_of(Path(relative.parts[0]).stem)
        if root and _lines(root / relative) != _lines(saved):
            edited.append(relative.as_posix())
    return edited


def _root_of(name: str) -> Path | None:
    """Return the folder that a top-level module is imported from, unless it is installed."""
    spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
    places = spec and [*(spec.submodule_search_locations or ()), spec.has_location and spec.origin]
    if not places or not places[0]:
        return None
    root = Path(str(places[0])).parent
    is_installed = root.name in ("site-packages", "dist-packages")
    return None if is_installed or name in sys.stdlib_module_names else root


def _lines(path: Path) -> list[bytes] | None:
    return path.read_bytes().splitlines() if path.is_file() else None  # Their endings may differ.
