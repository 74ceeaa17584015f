"""Views: which part of which HDF5 dataset, or which column, each output name stands for."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import NonNegativeInt, PositiveInt, StrictInt

from trainrig.config.schema import Settings
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import suggestion

Index = int | list[int] | slice | None
"""A choice along axis 0. A whole number drops the axis."""
Span = tuple[NonNegativeInt, PositiveInt]


@dataclass(frozen=True)
class Grid:
    """A part of a flat, row-major image whose group has `x_shape` and `y_shape` attributes."""

    window: tuple[Span, Span] | None = None
    """Half-open ranges of rows and of columns."""
    stride: int = 1
    width: int | None = None
    """In place of `stride`: take the largest stride that leaves this many columns."""


@dataclass(frozen=True)
class ViewField:
    path: str | None = None
    column: str | None = None
    index: Index = None
    grid: Grid | None = None
    file_name: str | None = None
    """A regex whose group, in the name of a record's file, is the value."""
    number: bool = False

    def to_config(self) -> dict[str, Any]:
        """Return the form that `view_from_config` takes, which needs no manifest."""
        config: dict[str, Any] = {
            "path": self.path,
            "column": self.column,
            "index": to_json_path(self.index),
        }
        config |= {"file_name": self.file_name, "number": self.number or None}
        config |= asdict(self.grid) if self.grid else {}
        if self.grid and self.grid.window:
            config["window"] = [list(span) for span in self.grid.window]
        return {key: value for key, value in config.items() if value is not None}


View = dict[str, ViewField]


class _Entry(Settings):
    field: str | None = None
    path: str | None = None
    column: str | None = None
    file_name: str | None = None
    number: bool = False
    index: StrictInt | list[StrictInt] | str | None = None
    window: tuple[Span, Span] | None = None
    stride: PositiveInt | None = None
    width: PositiveInt | None = None


def needs_manifest(view: object) -> bool:
    return not isinstance(view, Mapping) or not all(
        isinstance(entry, Mapping) and "field" not in entry for entry in view.values()
    )


def view_from_config(entries: Mapping[str, Any], declared: Mapping[str, ViewField]) -> View:
    """Parse a config's own view. `declared` holds the manifest's fields, by bare and full name."""
    view = {}
    for name, written in entries.items():
        key = f"data_loader.args.view.{name}"
        if isinstance(written, str):
            written = {"field": written}
        elif isinstance(written, list | tuple) and len(written) == 2:
            written = {"field": written[0], "index": written[1]}
        entry = _Entry.parse(written, key)
        if [entry.field, entry.path, entry.column, entry.file_name].count(None) != 3:
            raise ConfigError("give one of field, path, column and file_name.", key)
        if entry.field is not None and entry.field not in declared:
            advice = suggestion(entry.field, declared)
            raise ConfigError(f"the manifest has no field '{entry.field}'. {advice}", key)
        own = ViewField(entry.path, entry.column, file_name=entry.file_name, number=entry.number)
        base = declared[entry.field] if entry.field else own
        index = from_json_path(entry.index, key) if isinstance(entry.index, str) else entry.index
        grid = Grid(entry.window, entry.stride or 1, entry.width)
        has_grid = bool(entry.window or entry.stride or entry.width)
        if index == [] or (has_grid and index is not None):
            raise ConfigError("an index cannot be empty, nor go with a window or stride.", key)
        if not base.path and (has_grid or index is not None):
            raise ConfigError("a column cannot be sliced.", key)
        view[name] = replace(base, index=index, grid=grid if has_grid else None)
    return view


def regex_of(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise DataError(f"The regex '{pattern}' is broken: {error}.") from error


def first_group(regex: str, text: str) -> str:
    """Return the first group that matched. Text that does not match stays, as in mlcroissant."""
    match = regex_of(regex).search(text)
    return next(filter(None, match.groups()), match[0]) if match else text


def from_json_path(text: str | None, owner: str) -> Index:
    """Parse an index: `$[2]` drops the axis, while `$[2,3]`, `$[0:2]` and `$[2:3]` keep it."""
    if text is None:
        return None
    compact = text.replace(" ", "")
    if match := re.fullmatch(r"\$\[(-?\d+(?:,-?\d+)*)\]", compact):
        positions = [int(position) for position in match[1].split(",")]
        return positions if len(positions) > 1 else positions[0]
    if match := re.fullmatch(r"\$\[(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?\]", compact):
        return slice(*(None if bound is None else int(bound) for bound in match.groups()))
    raise DataError(f"{owner}: cannot follow the index '{text}'. Write $[2], $[2,3] or $[0:2].")


def to_json_path(index: Index) -> str | None:
    if isinstance(index, list) and len(index) == 1:
        index = slice(index[0], index[0] + 1 or None)  # `$[2]` would drop the axis.
    if isinstance(index, slice):
        bounds = (index.start, index.stop, index.step) if index.step else (index.start, index.stop)
        return f"$[{':'.join('' if bound is None else str(bound) for bound in bounds)}]"
    if isinstance(index, list):
        return f"$[{','.join(map(str, index))}]"
    return None if index is None else f"$[{index}]"
