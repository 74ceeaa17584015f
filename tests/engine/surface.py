"""What a program may rely on: a line for each public name, with its arguments and members.

When the surface has grown, save what this prints as the next tests/stored/surface-vN.txt.
"""

import inspect
import pkgutil
from importlib import import_module

import trainrig
from trainrig.config import presets, schema
from trainrig.data.options import LoaderOptions


def arguments_of(function):
    """Those that can be given by position have their place."""
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        if given.kind == given.POSITIONAL_OR_KEYWORD and given.name != "self":
            yield f"{place}:{given.name}="
        elif given.kind == given.KEYWORD_ONLY:
            yield f"{given.name}="


def parts_of(value):
    if inspect.isfunction(value):
        yield from arguments_of(value)
    for owner in getattr(value, "__mro__", ()):
        for member, held in vars(owner).items() if "trainrig" in owner.__module__ else ():
            if member == "__init__" and held is value.__init__:
                yield from arguments_of(held)
            elif not member.startswith("_"):
                yield member


def surface():
    modules = pkgutil.walk_packages(trainrig.__path__, "trainrig.")
    found = {f"{group}=": set(names) for group, names in presets.groups().items()}
    for name in ["trainrig", *(module.name for module in modules if "__" not in module.name)]:
        module = import_module(name)
        for public in getattr(module, "__all__", ()):
            found[f"{name}.{public}"] = set(parts_of(getattr(module, public)))
    for keys in (schema.TrainConfig, schema.TrainerConfig, schema.InferConfig, LoaderOptions):
        found[keys.__name__] = set(keys.model_fields)
    return found


if __name__ == "__main__":
    for name, parts in sorted(surface().items()):
        print(name, *sorted(parts))
