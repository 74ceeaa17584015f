"""What could flatter a run's score, and the score without it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainrig.compute.ranks import Ranks
from trainrig.config.schema import TrainConfig
from trainrig.data import Loader
from trainrig.data.field import dates_as_seconds
from trainrig.data.leaks import giveaways, time_column
from trainrig.data.splits import DEFAULT_TEST_SHARE, all_indices, draw_at_random, draw_latest
from trainrig.errors import DataError, TrainrigError
from trainrig.predictor import Predictor, storage
from trainrig.predictor.evaluation import evaluate
from trainrig.tasks.hooks import held_out
from trainrig.terminal import log
from trainrig.training import fit
from trainrig.training.loop import Loop, choose_monitor

FEWEST_RECORDS = 20
REFIT_SHARE, REFIT_RECORDS, REFIT_VALUES = 0.2, 2000, 10**6
"""A refit takes this share of the records, or so many records or values if that is more."""
MOST_REFIT_RECORDS = 25_000
DATE_WORDS = ("date", "time", "day")


def find_leaks(
    config: TrainConfig,
    predictor: Predictor,
    loader: Loader,
    split: str,
    on_loop: Callable[[Loop], None],
) -> dict[str, Any]:
    """Return the `leaks` of `run.json` for a model that is scored on `split`. Clean data has none.

    `on_loop` is told of the loop of a refit before it runs, so that a signal can stop it.
    """
    found = {
        "copies": _copies(predictor, loader, split),
        "giveaways": _giveaways(predictor, loader),
        "latest": _latest(config, predictor, loader, split, on_loop),
    }
    return {name: finding for name, finding in found.items() if finding}


def _copies(predictor: Predictor, loader: Loader, split: str) -> dict[str, Any]:
    """Count the copies, and score the model on the records that have none in training."""
    numbers, scored = loader.copies, loader.splits[split]
    used = numbers[all_indices(loader.splits)]
    if not (repeats := len(used) - np.count_nonzero(np.bincount(used))):
        return {}
    is_trained = np.isin(numbers[scored], numbers[loader.splits["train"]]) & (split != "train")
    found = {"repeats": int(repeats), "of": len(used), "in_training": int(is_trained.sum())}
    if is_trained.any() and (
        others := loader.with_splits({split: scored[~is_trained]}).subset(split)
    ):
        return found | {"without": evaluate(predictor, others).scores()}
    return found


def _giveaways(predictor: Predictor, loader: Loader) -> dict[str, list[str]]:
    """Return, for each target that has any, the input columns that alone give it away."""
    columns, rows = loader.records.columns, loader.splits["train"]
    inputs = {name: columns[name] for name in predictor.recipe.inputs if name in columns}
    # A copy would be predicted from its original by any input.
    rows = rows[np.unique(loader.copies[rows], return_index=True)[1]]
    found = {
        name: giveaways(
            inputs, columns[name], rows, has_classes=bool(predictor.scaling.categories(name))
        )
        for name in predictor.recipe.targets
        if name in columns
    }
    return {target: names for target, names in found.items() if names}


def _latest(
    config: TrainConfig,
    predictor: Predictor,
    loader: Loader,
    split: str,
    on_loop: Callable[[Loop], None],
) -> dict[str, Any]:
    """Score the latest records by a model that is fitted anew to earlier ones."""
    name = time_column(_columns(loader), predictor.recipe.inputs)
    if name is None or loader.options.split_in_order or loader.source.windowing:
        return {}
    times = dates_as_seconds(loader.source.columns[name]).astype(float)
    if times[loader.splits[split]].min() > times[loader.splits["train"]].max():
        return {}  # The run's own score is that of the latest records.
    splits = _in_time(loader, times, held_out(predictor.task, loader.source))
    if min(len(splits["train"]), 2 * len(splits["test"])) < FEWEST_RECORDS:
        return {}
    if config.init_from:
        return {"column": name, "failure": "the model of init_from may have seen them"}
    was_disabled, log.disabled = log.disabled, True  # The run itself has said all of it.
    try:
        return {"column": name} | _refit(
            config, loader.with_splits(splits), predictor.device, on_loop
        )
    except TrainrigError as error:
        return {"column": name, "failure": str(error).rstrip(".")}
    finally:
        log.disabled = was_disabled


def _columns(loader: Loader) -> dict[str, np.ndarray]:
    """Return the columns, but no target. A table's unread ones are read if they may hold dates."""
    source, columns = loader.source, {}
    known = source.column_fields()
    for name in source.columns:
        if name in known or any(word in name.casefold() for word in DATE_WORDS):
            with suppress(DataError):  # The run does not use this column, so it may hold anything.
                columns[name] = source.columns[name]
    return {name: v for name, v in columns.items() if name not in loader.recipe.targets}


def _in_time(loader: Loader, times: np.ndarray, held: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return splits that test on the latest fifth of the records, and train on earlier ones.

    The earlier records leave out those that are `held` out, and the copies of tested ones.
    """
    pool, copies = np.sort(all_indices(loader.splits)), loader.copies
    pool = pool[np.isfinite(times[pool])]
    moments = np.unique(times[pool], return_inverse=True)[1]
    is_late = draw_latest(moments, int(DEFAULT_TEST_SHARE * len(pool)) if moments.any() else 0)
    late, early = pool[is_late], pool[~is_late]
    early = early[~np.isin(copies[early], copies[late])]
    early = early if held is None else early[~held[early]]

    # The size of a scan or a graph is open, and so counts as large.
    shapes = [field.shape for field in loader.fields.values()]
    values = sum(
        int(np.prod([size or REFIT_VALUES for size in shape], dtype=float)) for shape in shapes
    )
    most = max(int(REFIT_SHARE * len(loader.indices)), min(REFIT_RECORDS, REFIT_VALUES // values))
    most = min(most, MOST_REFIT_RECORDS)
    random = np.random.RandomState(loader.options.split_seed)
    late, early = (np.sort(random.permutation(part)[:most]) for part in (late, early))
    units = np.unique(copies[early], return_inverse=True)[1]
    share = len(loader.splits["val"]) / (len(loader.splits["val"]) + len(loader.indices))
    wanted = int(np.ceil(share * len(early))) if units.any() else 0
    validates = draw_at_random(units, wanted, loader.options.split_seed)
    return {"train": early[~validates], "val": early[validates], "test": late}


def _refit(
    config: TrainConfig, loader: Loader, device: torch.device, on_loop: Callable[[Loop], None]
) -> dict[str, Any]:
    """Train as the run did, but in this process alone and with no trace, and score the result."""
    predictor = fit.new_predictor(config, loader, device).to(device)
    splits = dict(loader.splits)
    for name in loader.records.columns.keys() & set(predictor.recipe.inputs):
        # The model would refuse a category that the earlier records lack.
        for split, at in splits.items():
            is_unseen = predictor.scaling.unseen(name, loader.records.columns[name][at])
            splits[split] = np.delete(at, np.flatnonzero(is_unseen))
    loader = loader.with_splits(splits)
    if not (latest := loader.subset("test")):
        return {"failure": "each has a category that no earlier record has"}
    if predictor.takes_steps:
        # The user's own callbacks may write files or send messages.
        ours = {k: v for k, v in config.callbacks.items() if v.module.startswith("trainrig")}
        monitor = choose_monitor(config.trainer.monitor, predictor, loader)
        loop = Loop(
            config.model_copy(update={"callbacks": ours}), predictor, loader, Ranks(), monitor
        )
        on_loop(loop)
        if loop.run(Path(), save=lambda: None):
            return {"failure": "a signal stopped the refit"}
        predictor = storage.restore(storage.describe(predictor), loop.best_tensors).to(device)
    fit.calibrate(predictor, loader)
    return {"fitted_on": len(loader.indices)} | evaluate(predictor, latest).scores()
