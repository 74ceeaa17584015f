"""Choosing the columns of a table that a model uses."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainrig.data import Loader
from trainrig.data.options import ARGS, LoaderOptions, as_list
from trainrig.data.recipe import Recipe
from trainrig.data.splits import all_indices
from trainrig.datasets.table.source import TableSource
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion
from trainrig.io.tables import Table
from trainrig.terminal import log
from trainrig.transforms import fills_for

_SAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)*|\.\.\.1")
"""What pandas and R call the row numbers of a file that they have saved and read again."""


def open_columns(
    table: Table,
    options: Mapping[str, Any],
    exclude: str | list[str] | None,
    fill_missing: bool,
    make_source: Callable[..., TableSource] = TableSource,
    arrays: Sequence[str] = (),
) -> tuple[TableSource, dict[str, Any]]:
    """Read the columns in use. Returns the source, and a loader's `options` with inputs settled.

    `arrays` are the fields that `make_source` offers beside the table's columns.
    """
    options = dict(options)
    given = LoaderOptions.parse(
        {k: options[k] for k in options if k in LoaderOptions.model_fields}, ARGS
    )
    excluded, names = as_list(exclude), [*table.names, *arrays]
    if unknown := sorted(set(excluded) - set(names)):
        advice = suggestion(unknown[0], names)
        raise ConfigError(f"there is no column '{unknown[0]}'. {advice}", f"{ARGS}.exclude")
    inputs = given.input_names
    if given.target_names and (given.inputs is None or (table.options.version == 1 and not inputs)):
        inputs = [
            *_default_inputs(table, given),
            *(n for n in arrays if n not in given.target_names),
        ]
    options["inputs"] = inputs = [name for name in inputs if name not in excluded]

    used = Recipe(inputs, given.target_names, given.transforms).needs(
        [*inputs, *given.target_names]
    )
    uses_all = not used or callable(given.where)
    source = make_source(table, names if uses_all else [*used, *splitting_columns(given), "split"])
    if fill_missing:
        options["transforms"] = [*given.transforms, *fills_for(source, inputs)]
    return source, options


def settled_args(loader: Loader, table: Table) -> dict[str, Any]:
    """Return the inputs and the columns' kinds, by which other data must be read."""
    where = loader.options.where
    names = [*loader.records.raw, *loader.records.carried]
    names += where if isinstance(where, Mapping) else []
    return {"inputs": loader.options.input_names, "columns": table.kinds_of(names)}


def warn_of_filled_cells(loader: Loader, source: TableSource) -> None:
    """Count the empty cells that `fill_missing` or a transform has filled."""
    used, recipe = all_indices(loader.splits), loader.records.recipe
    if filled := source.empty_cells(recipe.needs(recipe.inputs), used):
        log.warning(f"Empty cells were filled in: {filled}.")


def splitting_columns(options: LoaderOptions) -> list[str]:
    """The columns by which records are filtered and split."""
    names = [options.split_by, options.split_in_order, options.stratify]
    names += options.where if isinstance(options.where, Mapping) else []
    return [name for name in names if isinstance(name, str) and name != "auto"]


def _default_inputs(table: Table, options: LoaderOptions) -> list[str]:
    others = {*options.target_names, table.id_column, "split"}
    others |= {options.split_by, options.split_in_order}
    if table.options.version > 1 and (saved := list(filter(_SAVED_INDEX.fullmatch, table.names))):
        table.load(saved)
        others |= {name for name in saved if table.kinds[name] == "integer"}
    return [name for name in table.names if name not in others]
