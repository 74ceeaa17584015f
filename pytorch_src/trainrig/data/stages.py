"""The way of a record: source, split, prepared records, batches.

Each stage returns a new value. Training fits the recipe and inference reads it from the model;
after that both go the same way.
"""

from collections.abc import Sequence

import numpy as np

from trainrig.data.loader import Loader
from trainrig.data.recipe import Recipe
from trainrig.data.records import prepare
from trainrig.data.splits import Split, split_records


def for_training(
    opened: Loader,
    recipe: Recipe | None = None,
    columns: Sequence[str] = (),
    held_out: np.ndarray | None = None,
) -> Loader:
    """Split and prepare the source of `opened`, and return a loader over the training records.

    `recipe` is that of a trained model, if there is one. Batches also carry the table's `columns`.
    The records that the mask `held_out` marks are only tested on.
    """
    source, options, selection = opened.source, opened.options, opened.selection
    if held_out is None:
        split = Split(selection, opened.assigned)
    else:
        split = Split(selection, split_records(source, selection.usable, options, held_out))
    recipe = recipe or opened.draft_recipe
    return opened._over(split, prepare(source, split, recipe, opened.names, options, columns))


def for_inference(
    opened: Loader, split: Split, recipe: Recipe, targets: Sequence[str], columns: Sequence[str]
) -> Loader:
    """Return a loader over the split `all`, in order and prepared by `recipe` as it is."""
    names = [*recipe.inputs, *targets]
    records = prepare(opened.source, split, recipe, names, opened.options, columns, targets)
    return opened._over(split, records)._in_order("all")
