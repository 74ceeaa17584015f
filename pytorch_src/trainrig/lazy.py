"""Module attributes that import on first use, so that nobody waits for torch in vain."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(package: str, **homes: str) -> Callable[[str], Any]:
    """Make a module `__getattr__`. `homes` maps each name to the relative module that has it.

    A name whose home is the submodule of that name stands for the submodule.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(homes[name], package)
        return module if homes[name] == f".{name}" else getattr(module, name)

    return find
