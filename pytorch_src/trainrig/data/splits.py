"""Dividing records into training, validation and test.

Records are drawn from a pool, in units that stay together: a group of `split_by`, a record with
its copies, or a single record. `units` holds the number of each record's unit, from 0, and a draw
returns a mask over the pool.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trainrig.data.field import is_missing
from trainrig.data.options import ARGS, LoaderOptions
from trainrig.data.selection import Selection
from trainrig.data.source import Source
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.terminal import log

DEFAULT_VALIDATION_SHARE = 0.1
DEFAULT_TEST_SHARE = 0.2
"""The share that is tested where a split needs test records: in order, or beside known faults."""
MOST_CLASSES_TO_STRATIFY = 50
JUDGES = ("val", "test")


@dataclass(frozen=True)
class Split:
    """Which of a source's records go into which split."""

    selection: Selection
    indices: dict[str, np.ndarray]
    """The source's indices in each split, sorted."""
    copies: np.ndarray | None = None
    """A number for each of the source's records, which it shares only with its copies. It is
    None where the records have not been compared, as in an inference."""


def split_records(
    source: Source,
    usable: np.ndarray,
    options: LoaderOptions,
    held_out: np.ndarray | None = None,
    copies: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Return the sorted indices of `train`, `val` and `test`, among the records that are `usable`.

    Those that the mask `held_out` marks take no part in the draw, and all go to `test`.
    Records with the same number in `copies` stay on one side of whatever is drawn.
    """
    held_out = np.zeros(len(source), bool) if held_out is None else held_out & usable
    order = source.split_order()
    pool = order[(usable & ~held_out)[order]]
    groups = codes_of(source, options.split_by, "split_by") if options.split_by else copies
    if options.split_in_order:
        splits = _split_in_order(source, pool, groups, options)
    else:
        splits = _split_by_marks_or_chance(source, pool, groups, options, bool(held_out.any()))
    if options.split_by:
        _refuse_shared_groups(splits, source.columns[options.split_by], options.split_by)
        if copies is not None:
            splits = _without_copies_of_drawn(splits, copies, source.own_split())
    splits["test"] = np.concatenate([splits["test"], np.flatnonzero(held_out)])
    return {name: np.sort(indices) for name, indices in splits.items()}


def all_indices(splits: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(splits.values()))


def _split_by_marks_or_chance(
    source: Source,
    pool: np.ndarray,
    groups: np.ndarray | None,
    options: LoaderOptions,
    needs_test: bool,
) -> dict[str, np.ndarray]:
    marks = source.own_split()
    marks = np.full(len(source), "") if marks is None else marks
    classes = _classes_to_stratify(source, options)

    def draw(share: float, key: str) -> tuple[np.ndarray, np.ndarray]:
        wanted, units = count_of(share, pool, groups, options, key), _units(pool, groups)
        taken = draw_at_random(units, wanted, options.split_seed)
        if classes is not None and (
            options.stratify != "auto" or _misses_a_class(classes[pool], taken)
        ):
            taken = draw_by_class(units, classes[pool], wanted, options.split_seed)
        return pool[taken], pool[~taken]

    if options.test_split and (marks == "test").any() and options.split_by is None:
        raise ConfigError("the data marks its own test records.", f"{ARGS}.test_split")
    test = pool[marks[pool] == "test"]
    if options.test_split or (needs_test and not len(test)):
        test, pool = draw(options.test_split or DEFAULT_TEST_SHARE, "test_split")
    pool = pool[marks[pool] != "test"]

    share = options.validation_split
    if share is None:
        share = "official" if (marks == "val").any() else DEFAULT_VALIDATION_SHARE
    has_folds = options.folds is not None or options.fold is not None
    if options.split_by and not options.allow_leaks:
        is_kept = (marks == "val") & (share == "official" and not has_folds)
        pool = _without_tested_groups(source, pool, test, is_kept, options.split_by)
    if has_folds:
        strata = target_classes(source, options) if classes is None else classes
        val, train = take_fold(pool, groups, strata, options)
    elif share == "official":
        if not (marks != "").any():
            raise ConfigError(
                "the data has no 'split' column. Give a fraction, a number of records, or 0.",
                f"{ARGS}.validation_split",
            )
        val, train = pool[marks[pool] == "val"], pool[marks[pool] == "train"]
    else:
        val, train = draw(share, "validation_split")
    return {"train": train, "val": val, "test": test}


def _split_in_order(
    source: Source, pool: np.ndarray, groups: np.ndarray | None, options: LoaderOptions
) -> dict[str, np.ndarray]:
    """Test on the latest records, and validate on those before. Ties and groups stay together."""
    name, key = str(options.split_in_order), f"{ARGS}.split_in_order"
    values = _column(source, name, "split_in_order")[pool]
    if values.dtype.kind in "UO":
        try:
            values = values.astype("datetime64[us]")
        except ValueError:
            raise ConfigError(f"'{name}' holds text, not dates or numbers.", key) from None
    if len(empty := pool[is_missing(values)]):
        raise DataError(f"{source.locate(empty[0], name)}: '{name}' is empty, so it has no place.")
    places = np.unique(values, return_inverse=True)[1]
    if groups is not None:
        last = np.zeros(groups.max() + 1, int)
        np.maximum.at(last, groups[pool], places)
        places = last[groups[pool]]
    moments = np.zeros(len(source), int)
    moments[pool] = places

    validation = options.validation_split
    if validation is None or validation == "official":
        validation = DEFAULT_VALIDATION_SHARE
    splits = {}
    for split, setting, share in (
        ("test", "test_split", options.test_split or DEFAULT_TEST_SHARE),
        ("val", "validation_split", validation),
    ):
        taken = draw_latest(_units(pool, moments), count_of(share, pool, moments, options, setting))
        splits[split], pool = pool[taken], pool[~taken]
    return {"train": pool, "val": splits["val"], "test": splits["test"]}


def _column(source: Source, name: str, key: str) -> np.ndarray:
    if name not in source.columns:
        advice = suggestion(name, source.columns)
        raise ConfigError(f"there is no column '{name}'. {advice}", f"{ARGS}.{key}")
    return source.columns[name]


def codes_of(source: Source, name: str, key: str) -> np.ndarray:
    """Number a column's distinct values from 0, and return each record's number."""
    return np.unique(_column(source, name, key), return_inverse=True)[1]


def _units(pool: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Number the units that move together (groups, or else single records) from 0, in order."""
    if groups is None:
        return np.arange(len(pool))
    return np.unique(groups[pool], return_inverse=True)[1]


def count_of(
    share: float, pool: np.ndarray, groups: np.ndarray | None, options: LoaderOptions, key: str
) -> int:
    """Return the number of records that `share` of the pool comes to, if some are left over."""
    wanted = share if isinstance(share, int) else int(len(pool) * share)
    if not wanted or not len(pool):
        if getattr(options, key) == share and share and len(pool):
            log.warning(f"{key}={share} of {counted(len(pool), 'record')} comes to none.")
        return 0
    if wanted >= len(pool) or (groups is not None and not np.ptp(groups[pool])):
        of = counted(len(pool), "record") + (" in one group" if wanted < len(pool) else "")
        raise ConfigError(f"{share} of {of} leaves nothing to train on.", f"{ARGS}.{key}")
    return wanted


def target_classes(source: Source, options: LoaderOptions) -> np.ndarray | None:
    """Return each record's class number, if the first target is a column of few values."""
    target = next(iter(options.target_names), "")
    if target not in source.columns:
        return None
    labels, classes = np.unique(source.columns[target], return_inverse=True)
    are_few = len(labels) <= min(MOST_CLASSES_TO_STRATIFY, len(source) / 2)
    return classes if are_few or labels.dtype.kind in "UOb" else None


def _classes_to_stratify(source: Source, options: LoaderOptions) -> np.ndarray | None:
    if not options.stratify:
        return None
    if isinstance(options.stratify, str) and options.stratify != "auto":
        return codes_of(source, options.stratify, "stratify")
    classes = target_classes(source, options)
    if classes is None and options.stratify != "auto":
        raise ConfigError(
            "the target is no column of classes. Name the column to go by, as in stratify=label.",
            f"{ARGS}.stratify",
        )
    return classes


def _misses_a_class(classes: np.ndarray, taken: np.ndarray) -> bool:
    """Return whether one side lacks a class that could be on both."""
    totals, drawn = np.bincount(classes), np.bincount(classes, taken)
    lacking = ((drawn == 0) & (totals > 1)) | ((drawn == totals) & (totals > 0))
    return bool(lacking.any()) and np.count_nonzero(totals > 1) <= taken.sum()


def take_fold(
    pool: np.ndarray, groups: np.ndarray | None, classes: np.ndarray | None, options: LoaderOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the records of the chosen fold, and those of the others."""
    folds, fold, units = options.folds, options.fold, _units(pool, groups)
    assert folds, "`LoaderOptions` refuses a fold without folds."
    if (count := units.max(initial=-1) + 1) < folds:
        available = counted(count, "record" if groups is None else "group")
        raise ConfigError(f"{available} cannot fill {folds} folds.", f"{ARGS}.folds")
    strata = np.zeros(len(pool), int) if classes is None else classes[pool]
    taken = fold_of_each(units, strata, folds, options.split_seed) == fold
    return pool[taken], pool[~taken]


def _refuse_shared_groups(splits: dict[str, np.ndarray], values: np.ndarray, column: str) -> None:
    """Refuse a group in both training and validation, which only the data's own marks can cause."""
    if len(shared := np.intersect1d(values[splits["train"]], values[splits["val"]])):
        raise ConfigError(
            f"the official split has {column} {listed(shared, 5)} on both sides. With split_by, "
            "give a fraction, a number of records, or folds.",
            f"{ARGS}.validation_split",
        )


def _without_tested_groups(
    source: Source, pool: np.ndarray, test: np.ndarray, is_kept: np.ndarray, column: str
) -> np.ndarray:
    """Return the pool less the records whose group is tested, but for those that `is_kept`."""
    values = source.columns[column]
    is_apart = ~np.isin(values[pool], values[test])
    if len(pool) and not (is_apart & ~is_kept[pool]).any():
        raise ConfigError(
            f"the data's own test records have every {column} that training has, so nothing is "
            "left to train on. Give a test_split, to test on whole groups.",
            f"{ARGS}.split_by",
        )
    return pool[is_apart | is_kept[pool]]


def _without_copies_of_drawn(
    splits: dict[str, np.ndarray], copies: np.ndarray, marks: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Take out of training the copies of the records that were drawn to judge it.

    To join their groups instead could chain all groups into one.
    """
    drawn = [splits[n] if marks is None else splits[n][marks[splits[n]] != n] for n in JUDGES]
    train = splits["train"][~np.isin(copies[splits["train"]], copies[np.concatenate(drawn)])]
    if not len(train):
        raise ConfigError(
            "every training record has a copy in a group that validates or tests. Remove the "
            "copies, or leave split_by out.",
            f"{ARGS}.split_by",
        )
    return splits | {"train": train}


def draw_at_random(units: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    return _draw_first(units, _shuffled(units, seed), wanted)


def draw_latest(units: np.ndarray, wanted: int) -> np.ndarray:
    """Draw the units with the highest numbers."""
    return _draw_first(units, np.arange(units.max(initial=-1), -1, -1), wanted)


def draw_by_class(units: np.ndarray, classes: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Draw the same share of each class, and put one that has two units on both sides.

    A unit with several classes counts as of its rarest.
    """
    if not wanted:
        return np.zeros(len(units), bool)
    rarity = np.bincount(classes).argsort(kind="stable").argsort()
    stratum = np.full(units.max() + 1, len(rarity))
    np.minimum.at(stratum, units, rarity[classes])
    order = _shuffled(units, seed)
    order = order[stratum[order].argsort(kind="stable")]
    _, firsts, counts = np.unique(stratum[order], return_index=True, return_counts=True)
    # Each unit's place within its class, from 0 to 1. The lowest places over all classes are drawn.
    number = np.arange(len(order)) - firsts.repeat(counts)
    is_last = number + 1 == counts.repeat(counts)
    is_due = (number == 0) & ~is_last
    place = np.where(is_due, 0, (number + 0.5) / counts.repeat(counts))
    candidates = order[place.argsort(kind="stable")]
    candidates = candidates[np.isin(candidates, order[~is_last])]
    if not len(candidates):
        return draw_at_random(units, wanted, seed)
    return _draw_first(units, candidates, max(wanted, np.bincount(units)[order[is_due]].sum()))


def fold_of_each(units: np.ndarray, classes: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Deal whole units out to the folds, largest first, each to where its classes are scarcest."""
    counts = np.zeros((units.max() + 1, classes.max() + 1), int)
    np.add.at(counts, (units, classes), 1)
    order = _shuffled(units, seed)
    order = order[np.argsort(-counts.sum(axis=1)[order], kind="stable")]
    filled = np.zeros((folds, counts.shape[1]), int)
    fold_of = np.empty(len(counts), int)
    for unit in order:
        fold_of[unit] = np.lexsort((filled.sum(axis=1), filled @ counts[unit]))[0]
        filled[fold_of[unit]] += counts[unit]
    return fold_of[units]


def _shuffled(units: np.ndarray, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(units.max(initial=-1) + 1)


def _draw_first(units: np.ndarray, order: np.ndarray, wanted: int) -> np.ndarray:
    """Draw the first units of `order` that come nearest to `wanted`: at least one, never all."""
    if not wanted:
        return np.zeros(len(units), bool)
    totals = np.cumsum(np.bincount(units)[order])
    count = np.abs(totals[totals < len(units)] - wanted).argmin() + 1
    return np.isin(units, order[:count])
