"""Building a part from its `{module, type, args}`, with checks of the class and its arguments."""

import inspect
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import pydantic

from trainrig.config.credentials import restored
from trainrig.config.formats import MODULE_ALIASES, missing_extra
from trainrig.config.imports import digest_of_source, file_of, source_of
from trainrig.config.schema import Settings, Spec, explain
from trainrig.errors import ConfigError, TrainrigError
from trainrig.formatting import listed, suggestion

T = TypeVar("T")
S = TypeVar("S", bound=Spec)

TRUSTED_PACKAGES = {"trainrig", "torch", "lightning_fabric"}


def build(
    spec: Spec,
    base: type[T],
    key: str,
    *positional: Any,
    offered: Mapping[str, Any] | None = None,
    stand_ins: Mapping[type, type[T]] | None = None,
) -> T:
    """Construct the subclass of `base` that `spec`, found at `key`, names.

    Each of `offered` is passed on if the constructor names it and `spec.args` does not.
    `stand_ins` maps classes to subclasses that are constructed in their place.
    """
    cls = find_class(spec, base, key)
    known = parameters(cls)
    spec = spec.with_args(
        **{
            name: restored(value, f"{key}.args.{name}", in_parts=False)
            for name, value in spec.args.items()
        }
    )
    args = {name: value for name, value in (offered or {}).items() if name in known}
    args |= _checked_args(cls, spec, key, supplied=[*args, *list(known)[: len(positional)]])
    try:
        return (stand_ins or {}).get(cls, cls)(*positional, **args)
    except TrainrigError:
        raise
    except (TypeError, ValueError, ImportError) as cause:
        message = missing_extra(cause) or f"{spec.type} cannot be built: {cause}"
        raise ConfigError(message, f"{key}.args") from cause


def complete(spec: S, base: type, key: str, *, supplied: Collection[str] = ()) -> S:
    """Check `spec` without building it, and spell out the defaults of trainrig's own classes.

    A stored config then means the same even if a later release changes a default.
    """
    cls: type = find_class(spec, base, key)
    _checked_args(cls, spec, key, supplied)
    defaults = {
        name: list(parameter.default) if type(parameter.default) is tuple else parameter.default
        for name, parameter in parameters(cls).items()
        if _is_ours(cls)
        and name not in supplied
        and isinstance(parameter.default, bool | int | float | str | tuple | list | None)
    }
    return spec.model_copy(update={"args": defaults | spec.args})


def find_class(spec: Spec, base: type[T], key: str) -> type[T]:
    """Import the class that `spec`, found at `key`, names. It must derive from `base`."""
    module = _import(MODULE_ALIASES.get(spec.module, spec.module), key)
    found = getattr(module, spec.type, None)
    if found is None:
        classes = [name for name, value in vars(module).items() if _is_subclass(value, base)]
        advice = suggestion(spec.type, getattr(module, "__all__", classes))
        raise ConfigError(f"{spec.module} has no '{spec.type}'. {advice}", f"{key}.type")
    if not _is_subclass(found, base):
        raise ConfigError(
            f"{spec.module}.{spec.type} is not a subclass of {base.__name__}.", f"{key}.type"
        )
    return found


def untrusted_modules(options: object) -> list[str]:
    """Return the modules that `options` name outside trainrig and its dependencies."""
    return sorted(
        module
        for module in set(_modules_named(options))
        if MODULE_ALIASES.get(module, module).split(".")[0] not in TRUSTED_PACKAGES
        or "__main__" in module
    )


def code_of(options: object) -> dict[str, str]:
    """Return a digest of the file of each outside module that trusted `options` name."""
    digests = {}
    for name in untrusted_modules(options):
        look_in_working_folder(name)
        if file := file_of(name):
            digests[name] = digest_of_source(source_of(name, file))
    return digests


def require_trust(options: object, origin: Path) -> None:
    """Refuse stored options that name a module whose import would run untrusted code."""
    if untrusted := untrusted_modules(options):
        raise ConfigError(
            f"{origin} names code outside trainrig ({listed(untrusted)}), and importing it runs "
            "it. If you trust it, add trust=true (in Python: trust=True)."
        )


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the named arguments of `cls`, with those that its `**kwargs` hands on to its bases."""
    return dict(_signature(cls)[0])


@cache  # A wide table has a transform for each column, and each is built many times.
def _signature(cls: type) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the named arguments, and whether any other name is taken too."""
    found: dict[str, inspect.Parameter] = {}
    open_ended = False
    for owner in cls.__mro__[:-1]:
        if "__init__" not in vars(owner):
            continue
        own = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        for parameter in own:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                # A base's required argument is for the subclass to supply, not for the config.
                inherited = open_ended and parameter.default is parameter.empty
                if not inherited:
                    found.setdefault(parameter.name, parameter)
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own)
        if not open_ended:
            break
        if "Options" in vars(owner):  # A `Settings` class that checks the rest itself.
            options = {
                name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
                for name, field in cls.Options.model_fields.items()  # type: ignore[attr-defined]
            }
            return found | {name: options[name] for name in options if name not in found}, False
    return found, open_ended


def _checked_args(cls: type, spec: Spec, key: str, supplied: Collection[str]) -> dict[str, Any]:
    known, open_ended = _signature(cls)
    for name in spec.args:
        if name not in known and not open_ended:
            raise ConfigError(
                f"{spec.type} has no such argument. {suggestion(name, known)}", f"{key}.args.{name}"
            )
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in {*spec.args, *supplied}:
            raise ConfigError(f"{spec.type} needs this argument.", f"{key}.args.{name}")
    # A loader's constructor may read or write its data before it checks the shared options.
    if _is_subclass(options := getattr(cls, "Options", None), Settings) and options:
        own = () if _is_ours(cls) else inspect.signature(cls).parameters
        shared = {n: v for n, v in spec.args.items() if n in options.model_fields and n not in own}
        options.parse(shared, f"{key}.args").check_plug_ins()
    return {
        name: _converted(value, _expected_type(cls, known.get(name), value), f"{key}.args.{name}")
        for name, value in spec.args.items()
    }


def _expected_type(cls: type, parameter: inspect.Parameter | None, value: Any) -> Any:
    """Return the type to check against. Outside trainrig, only the default's type is trusted."""
    if parameter is None:
        return Any
    is_annotated = parameter.annotation is not parameter.empty
    if _is_ours(cls) and is_annotated and not isinstance(parameter.annotation, str):
        return parameter.annotation
    if type(parameter.default) is float and isinstance(value, str | None):
        return float
    return bool if isinstance(parameter.default, bool) else Any


def _converted(value: Any, expected: Any, key: str) -> Any:
    if expected is Any:
        return value
    try:
        converted = _checker(expected, repr(expected)).validate_python(value)
    except pydantic.ValidationError as error:
        raise explain(error, key) from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise ConfigError(f"got {value}, but this is not a switch.", key)
    return converted


@cache
def _checker(expected: Any, spelled: str) -> pydantic.TypeAdapter[Any]:
    """Return a type's validator. `spelled` keeps `int | str` and `str | int` cached apart."""
    return pydantic.TypeAdapter(expected, config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def look_in_working_folder(name: str = "") -> None:
    """Put the working folder on `sys.path`, unless the module `name` is of a trusted package."""
    if name.split(".")[0] not in TRUSTED_PACKAGES and str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def _import(name: str, key: str) -> ModuleType:
    look_in_working_folder(name)
    try:
        return import_module(name)
    except (ImportError, TypeError, ValueError) as cause:
        message = missing_extra(cause) or f"cannot import '{name}': {cause}."
        raise ConfigError(message, f"{key}.module") from cause


def _modules_named(options: object) -> Iterable[str]:
    if isinstance(options, dict):
        if "module" in options and "type" in options:
            yield str(options["module"])
        options = list(options.values())
    for item in options if isinstance(options, list) else ():
        yield from _modules_named(item)


def _is_subclass(value: object, base: type) -> bool:
    return inspect.isclass(value) and issubclass(value, base)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("trainrig.")
