"""The files that a user's plug-in imports, found by reading its source and without running it."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_sources: dict[str, tuple[object, bytes]] = {}
"""For each module that is imported: its spec, which a reload replaces, and its source."""


def imported_files(names: Iterable[str]) -> dict[str, Path]:
    """Return the file of each of the modules `names`, and of all that they import, by name.

    Imports are followed through the user's modules, also those inside functions. Of an installed
    package only the top module is listed. The standard library and trainrig are left out.
    """
    found: dict[str, Path | None] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        if name in found or not top or top == "trainrig" or top in sys.stdlib_module_names:
            continue
        if name != top and (file := file_of(top)) and is_installed(file):
            pending.append(top)
            continue
        found[name] = file = file_of(name)
        pending.append(name.rpartition(".")[0])  # Its package runs first.
        if file and file.suffix == ".py" and not is_installed(file):
            pending += _imports_of(name, file)
    return {name: file for name, file in sorted(found.items()) if file}


def file_of(name: str) -> Path | None:
    """Return the file that a module was imported from, or else would be."""
    origin = _locate(name)[0]
    return Path(origin) if origin and Path(origin).is_file() else None


def is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def source_of(name: str, file: Path) -> bytes:
    """Return the code of a module. One that is imported stays as it was first seen here.

    An edit in the middle of a sweep or a notebook does not change the code that runs.
    """
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return file.read_bytes()
    if name not in _sources or _sources[name][0] is not spec:
        _sources[name] = spec, file.read_bytes()
    return _sources[name][1]


def digest_of_source(source: bytes) -> str:
    """Return 16 hexadecimal digits, in which the kind of line ending does not count."""
    return hashlib.sha256(b"\n".join(source.splitlines())).hexdigest()[:16]


def _locate(name: str) -> tuple[str | None, list[str]]:
    """Return a module's file and, for a package, the folders of its modules."""
    if module := sys.modules.get(name):
        return getattr(module, "__file__", None), list(getattr(module, "__path__", ()))
    package, _, last = name.rpartition(".")
    # With a dotted name, `find_spec` would import the package.
    spec = PathFinder.find_spec(last, _locate(package)[1]) if package else find_spec(name)
    return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])


def _imports_of(name: str, file: Path) -> Iterator[str]:
    """Yield each name that may be a module which `file` imports."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    for written in _written_imports(source_of(name, file)):
        with suppress(ImportError):  # A relative import outside a package.
            parent, _, last = (absolute := resolve_name(written, package)).rpartition(".")
            if last == "*":
                folders = _locate(parent)[1] if parent else [str(file.parent)]
                modules = (path.stem for folder in folders for path in Path(folder).glob("*.py"))
                yield from (f"{parent}.{m}".lstrip(".") for m in modules if m != "__init__")
                yield parent
            else:
                yield absolute


@lru_cache(1024)
def _written_imports(source: bytes) -> list[str]:
    """Return the dotted names in a file's imports. `*` stands for any module in a folder."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # It fails by itself if it is ever imported.
        return []
    names = []
    for node in nodes:
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                start = "." * node.level + (f"{node.module}." if node.module else "")
                names += [start + alias.name for alias in node.names]
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"),
                [module, *_],
            ):
                names += [str(module.value)] if isinstance(module, ast.Constant) else ["*", ".*"]
    return names
