"""Module attributes that import on first use, so that nobody waits for torch in vain."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

is_command = False
"""Whether the process is ours, and so its garbage collector."""


@contextmanager
def importing_torch() -> Iterator[None]:
    """Keep a command's garbage collector from ever walking over what the block imports."""
    if not is_command or "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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
