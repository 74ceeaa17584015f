"""Dividing records into training, validation and test."""

from collections.abc import Mapping

import numpy as np

from trainrig.data.options import ARGS, LoaderOptions
from trainrig.data.source import Source
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, suggestion
from trainrig.terminal import log

DEFAULT_VALIDATION_SHARE = 0.1
MOST_CLASSES_TO_STRATIFY = 50


def split_records(
    source: Source, usable: np.ndarray, options: LoaderOptions
) -> dict[str, np.ndarray]:
    """The sorted indices of `train`, `val` and `test`, among the records that are `usable`."""
    order = source.split_order()
    pool = order[usable[order]]
    marks = source.own_split()
    marks = np.full(len(source), "") if marks is None else marks
    groups = _groups(source, options.split_by)

    if options.test_split and (marks == "test").any() and options.split_by is None:
        raise ConfigError("the data marks its own test records.", f"{ARGS}.test_split")
    if options.test_split:
        test, pool = _draw(pool, groups, options.test_split, options.split_seed, "test_split")
    else:
        test = pool[marks[pool] == "test"]
    pool = pool[marks[pool] != "test"]

    share = options.validation_split
    if share is None:
        share = "official" if (marks == "val").any() else DEFAULT_VALIDATION_SHARE
    if options.folds is not None or options.fold is not None:
        val, train = _fold(pool, groups, _classes(source, options), options)
    elif share == "official":
        if not (marks != "").any():
            raise ConfigError(
                "the data has no 'split' column. Give a fraction, a number of records, or 0.",
                f"{ARGS}.validation_split",
            )
        val, train = pool[marks[pool] == "val"], pool[marks[pool] == "train"]
    else:
        chosen = options.validation_split is not None
        val, train = _draw(pool, groups, share, options.split_seed, "validation_split", chosen)

    splits = {"train": np.sort(train), "val": np.sort(val), "test": np.sort(test)}
    if options.split_by:
        _check_groups(splits, source.columns[options.split_by], options.split_by)
    return splits


def all_indices(splits: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(splits.values()))


def _groups(source: Source, column: str | None) -> np.ndarray | None:
    if column is None:
        return None
    if column not in source.columns:
        advice = suggestion(column, source.columns)
        raise ConfigError(f"there is no column '{column}'. {advice}", f"{ARGS}.split_by")
    return np.unique(source.columns[column], return_inverse=True)[1]


def _units(pool: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each record of the pool, the number of the unit that it moves with, from 0."""
    if groups is None:
        return np.arange(len(pool))
    return np.unique(groups[pool], return_inverse=True)[1]


def _draw(
    pool: np.ndarray,
    groups: np.ndarray | None,
    share: float,
    seed: int,
    key: str,
    must_draw: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Take `share` of the pool, or the whole groups that come nearest. Returns (taken, rest)."""
    wanted = share if isinstance(share, int) else int(len(pool) * share)
    if not wanted or not len(pool):
        if share and must_draw and len(pool):
            log.warning(f"{key}={share} of {counted(len(pool), 'record')} comes to none.")
        return pool[:0], pool
    units = _units(pool, groups)
    sizes = np.bincount(units)
    if wanted >= len(pool) or len(sizes) == 1:
        of = counted(len(pool), "record") + (" in one group" if wanted < len(pool) else "")
        raise ConfigError(f"{share} of {of} leaves nothing to train on.", f"{ARGS}.{key}")
    order = np.random.RandomState(seed).permutation(len(sizes))
    count = np.abs(np.cumsum(sizes[order])[:-1] - wanted).argmin() + 1
    taken = np.isin(units, order[:count])
    return pool[taken], pool[~taken]


def _classes(source: Source, options: LoaderOptions) -> np.ndarray:
    """Each record's class number if the target is a column of few values, else all zeros."""
    target = next(iter(options.target_names), "")
    if target in source.columns:
        labels, classes = np.unique(source.columns[target], return_inverse=True)
        if labels.dtype.kind in "UOb" or len(labels) <= min(
            MOST_CLASSES_TO_STRATIFY, len(source) / 2
        ):
            return classes
    return np.zeros(len(source), int)


def _fold(
    pool: np.ndarray, groups: np.ndarray | None, classes: np.ndarray, options: LoaderOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Deal whole groups out to the folds, largest first, each to where its classes are scarcest."""
    folds, fold = options.folds, options.fold
    if folds is None:
        raise ConfigError("fold needs folds, the number of folds.", f"{ARGS}.folds")
    if fold is None or fold >= folds:
        raise ConfigError(f"choose a fold from 0 to {folds - 1}.", f"{ARGS}.fold")
    units = _units(pool, groups)
    counts = np.zeros((units.max(initial=-1) + 1, classes.max() + 1), int)
    np.add.at(counts, (units, classes[pool]), 1)
    if len(counts) < folds:
        available = counted(len(counts), "record" if groups is None else "group")
        raise ConfigError(f"{available} cannot fill {folds} folds.", f"{ARGS}.folds")
    order = np.random.RandomState(options.split_seed).permutation(len(counts))
    order = order[np.argsort(-counts.sum(axis=1)[order], kind="stable")]
    filled = np.zeros((folds, counts.shape[1]), int)
    fold_of = np.empty(len(counts), int)
    for unit in order:
        fold_of[unit] = np.lexsort((filled.sum(axis=1), filled @ counts[unit]))[0]
        filled[fold_of[unit]] += counts[unit]
    return pool[fold_of[units] == fold], pool[fold_of[units] != fold]


def _check_groups(splits: dict[str, np.ndarray], values: np.ndarray, column: str) -> None:
    """Drawn splits keep groups whole. The data's own marks may not."""
    trained = values[splits["train"]]
    if len(shared := np.intersect1d(trained, values[splits["val"]])):
        raise ConfigError(
            f"the official split has {column} {listed(shared, 5)} on both sides. With split_by, "
            "give a fraction, a number of records, or folds.",
            f"{ARGS}.validation_split",
        )
    if len(shared := np.intersect1d(trained, values[splits["test"]])):
        log.warning(
            f"The data's own test records share {counted(len(shared), 'value')} of '{column}' "
            "with training. Set test_split to test on whole groups."
        )
