"""Prepared windows, and their split by whole recordings or else by blocks of time.

Windows are cut from their recordings for each batch, and never cached.

Whatever is drawn, windows of different splits end up at least a window's length apart.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainrig.data import splits
from trainrig.data.batch import Gathered
from trainrig.data.cache.store import Store
from trainrig.data.field import Field, dates_as_seconds, is_missing
from trainrig.data.options import ARGS, LoaderOptions
from trainrig.data.recipe import FitLength, Pipeline
from trainrig.data.records import Records, mix
from trainrig.data.windows import BASELINE, END, PLACES, WindowSource, unload
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted

VALUES_AT_ONCE = 2**20


class WindowRecords(Records):
    """The records of a `WindowSource`. A batch is one gather, unless it has to be transformed.

    Batches also carry where each window lies and, for a model without a target, its baseline.
    """

    source: WindowSource

    def shapes(self, name: str, indices: np.ndarray) -> np.ndarray:
        """All windows are alike, so the first shows what the transforms make of them."""
        return np.tile(self.read(indices[:1])[0][name].shape, (len(indices), 1))

    def carry(self, names: Collection[str]) -> None:
        super().carry([*names, *PLACES])
        source = self.source
        if isinstance(names, Mapping):
            deciding = source.deciding(names)
            self.columns |= {n: dates_as_seconds(deciding[n]) for n in self.carried & set(names)}
        if source.windowing.baseline and not source.is_centred:
            self.columns[BASELINE] = self._baselines()[source.owners]
            self.fields[BASELINE] = Field(BASELINE, "object")
            self.carried.add(BASELINE)

    def gather(self, indices: np.ndarray) -> Gathered:
        name = self.source.signal.name
        if self._stored != [name] or self._is_transformed:
            return super().gather(indices)
        windows = self.source.gather(indices)
        return {n: column[indices] for n, column in self.columns.items()} | {name: windows}

    def _load(self, indices: np.ndarray) -> None:
        self._store = Store({}, np.zeros(0, "S16"), {}, has_values=False)

    def _digests_of_fields(self, indices: np.ndarray) -> np.ndarray:
        return self._window_digests[indices]

    @cached_property
    def _window_digests(self) -> np.ndarray:
        return digests_of_windows(self.source)

    @property
    def _is_transformed(self) -> bool:
        size = self.source.windowing.size
        return not all(
            isinstance(step, FitLength) and step.length == size and not step.padded
            for step, _ in self._reader.pipeline.steps
        )

    def _baselines(self) -> np.ndarray:
        """Return an array of objects: each recording's baseline, transformed as its windows are."""
        source, name = self.source, self.source.signal.name
        baselines = np.fromiter(source.baselines, object)
        if name in self.fields and self._is_transformed:
            unfitted = Pipeline(self.recipe.unfitted, self._available, [name])
            for owner in np.unique(source.owners).tolist():
                baselines[owner] = unfitted({name: baselines[owner]})[name]
        return baselines


def digests_of_windows(source: WindowSource) -> np.ndarray:
    """Return a uint64 for each window, which equal windows share. Overlap costs nothing.

    Each sample is hashed together with the one before it, so that their order counts. A window's
    digest is the sum of those hashes, which is a difference of two running totals.
    """
    samples, lasts = source.recordings.samples, source.last_rows
    firsts = lasts - source.windowing.size + 1
    weights = mix(np.arange(1, samples.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    digests, total = np.zeros(len(lasts), np.uint64), np.zeros(1, np.uint64)
    step = VALUES_AT_ONCE // samples.shape[1] + 1
    for start in range(0, len(samples) - 1, step):
        piece = np.ascontiguousarray(samples[start : start + step + 1])
        hashes = mix(piece.view(f"u{piece.itemsize}").astype(np.uint64) @ weights)
        totals = np.append(total, mix(hashes[1:] + hashes[:-1] * np.uint64(3))).cumsum()
        for rows, add in ((lasts, np.add), (firsts, np.subtract)):
            inside = slice(*rows.searchsorted([start + 1, start + step + 1]))
            digests[inside] = add(digests[inside], totals[rows[inside] - start])
        total = totals[-1:]
        unload(samples)
    return digests


FEWEST_RECORDINGS = 4
"""With fewer, holding one out would cost too much of the training data."""
SHARED_WINDOWS = 4
"""Two recordings that agree for so many windows' lengths do not do so by chance."""
VALIDATION_SHARE = 0.2
"""Twice that of other records, since overlapping windows are worth fewer independent ones."""


def split_windows(
    source: WindowSource,
    usable: np.ndarray,
    options: LoaderOptions,
    held_out: np.ndarray | None = None,
    copies: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Return the sorted indices of `train`, `val` and `test`, as `split_records` does.

    A window whose target is not known is in no split. With a baseline and nothing else that says
    what is normal, the baselines train and the rest is tested. A window that ends within its
    baseline never validates or tests.
    """
    for name in options.target_names:
        usable = usable & ~is_missing(source.columns[name]) if name in source.columns else usable
        if not usable.any():
            raise DataError(f"No window can be learned from: {source.explain_empty(name)}")
    own = source.own_split()
    marks = np.full(len(source), "") if own is None else own
    is_told = held_out is not None or own is not None or options.test_split or options.target_names
    if source.windowing.baseline and not is_told:
        is_baseline = usable & (source.columns[END] < source.windowing.baseline)
        later = _apart(source, np.flatnonzero(usable), np.flatnonzero(is_baseline))
        usable = is_baseline.copy()
        usable[later] = True
        marks = np.where(is_baseline, "", "test")
        options = options.model_copy(update={"validation_split": 0})
    held_out = np.zeros(len(source), bool) if held_out is None else held_out & usable

    if options.split_in_order:
        drawn = splits.split_records(source, usable & ~held_out, options)
    else:
        drawn = _Draw(source, options, copies).splits(np.flatnonzero(usable & ~held_out), marks)
    test = np.union1d(drawn["test"], np.flatnonzero(held_out))

    def with_copies(windows: np.ndarray) -> np.ndarray:
        return windows if copies is None else np.flatnonzero(np.isin(copies, copies[windows]))

    val = _apart(source, drawn["val"], with_copies(test))
    train = _apart(source, drawn["train"], with_copies(np.union1d(val, test)))
    if not len(train):
        raise ConfigError(
            f"no window of {counted(source.windowing.size, 'sample')} is left to train on, since "
            "each lies within that distance of one that validates or tests. Give a shorter window, "
            "or more data.",
            f"{ARGS}.window",
        )
    is_judged = source.predictable()
    return {"train": train, "val": val[is_judged[val]], "test": test[is_judged[test]]}


def copies_of_windows(source: WindowSource) -> np.ndarray:
    """Return a number for each window, which it shares only with its copies in other recordings.

    Overlapping windows are no copies. Nor are stray equal ones, as when two machines stand still:
    a copy is part of a stretch that both recordings have, as two exports of one log do.
    """
    own, owners, windowing = np.arange(len(source)), source.owners, source.windowing
    if len(source.recordings.names) < 2:
        return own
    _, firsts, kinds = np.unique(digests_of_windows(source), return_index=True, return_inverse=True)
    originals = firsts[kinds]
    # Along a shared stretch, each window lies equally far from its original.
    shifts = owners * len(source) + own - originals
    _, stretches, lengths = np.unique(shifts, return_inverse=True, return_counts=True)
    enough = SHARED_WINDOWS * max(windowing.size / windowing.stride, 1)
    is_shared = lengths[stretches] >= np.minimum(enough, np.bincount(owners)[owners] / 2)
    return np.where(is_shared & (owners[originals] != owners), originals, own)


def _apart(source: WindowSource, windows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return those of `windows` with at least a window's length between them and the `others`."""
    if not len(others):
        return windows
    reach = 2 * source.windowing.size
    places = source.last_rows + reach * source.owners  # Recordings lie that far apart, too.
    theirs = np.sort(places[others])
    within = [theirs.searchsorted(places[windows] + shift) for shift in (1 - reach, reach)]
    return windows[within[0] == within[1]]


@dataclass(frozen=True)
class _Draw:
    """Draws the test windows from a pool, and then the validation windows from the rest."""

    source: WindowSource
    options: LoaderOptions
    copies: np.ndarray | None

    def splits(self, pool: np.ndarray, marks: np.ndarray) -> dict[str, np.ndarray]:
        options, groups, classes = self.options, self._groups(), self._classes()
        test, pool = pool[marks[pool] == "test"], pool[marks[pool] != "test"]
        if len(test) and options.test_split:
            raise ConfigError("the data marks its own test records.", f"{ARGS}.test_split")
        if not len(test):
            tested = options.test_split or splits.DEFAULT_TEST_SHARE
            test, pool = self._take(pool, groups, classes, tested, "test_split")
        if options.split_by and not options.allow_leaks:
            pool = pool[~np.isin(groups[pool], groups[test])]

        share, is_marked = options.validation_split, marks[pool] == "val"
        if options.folds is not None or options.fold is not None:
            if not options.split_by and len(np.unique(groups[pool])) < (options.folds or 0):
                groups = np.zeros(len(self.source), int)
                groups[pool] = _progress(self.source.owners[pool]) * options.folds
            val, train = splits.take_fold(pool, groups, classes, options)
        elif share == "official" or (share is None and is_marked.any()):
            val, train = pool[is_marked], pool[~is_marked]
        else:
            share = VALIDATION_SHARE if share is None else share
            val, train = self._take(pool, groups, classes, share, "validation_split")
        return {"train": train, "val": val, "test": test}

    def _take(
        self, pool: np.ndarray, groups: np.ndarray, classes: np.ndarray, share: float, key: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return about `share` of the pool, and those of the other windows that lie apart."""
        options, source = self.options, self.source
        wanted = splits.count_of(share, pool, groups if options.split_by else None, options, key)
        if not wanted:
            return pool[:0], pool
        units, classes = np.unique(groups[pool], return_inverse=True)[1], classes[pool]
        owners, kinds = source.owners[pool], classes.max() + 1

        def latest(strata: np.ndarray) -> np.ndarray:
            return _progress(strata) >= 1 - wanted / len(pool)

        # The last resort, for a class that only comes late: the end of each class's own windows.
        choices = [latest(owners), latest(owners * kinds + classes)]
        units_by_class = np.bincount(np.unique(units * kinds + classes) % kinds)
        is_spread = np.median(units_by_class[units_by_class > 0]) >= 2
        if options.split_by or (units.max() + 1 >= FEWEST_RECORDINGS and is_spread):
            whole = splits.draw_by_class(units, classes, wanted, options.split_seed)
            choices = [whole] if options.split_by else [whole, *choices]
        for taken in choices:
            rest = _apart(source, pool[~taken], pool[taken])
            if np.isin(classes, classes[pool.searchsorted(rest)]).all():
                break
        return pool[taken], rest

    def _groups(self) -> np.ndarray:
        """Number what stays on one side: groups of `split_by`, or a recording with its copies."""
        source, owners = self.source, self.source.owners
        if self.options.split_by:
            return splits.codes_of(source, self.options.split_by, "split_by")
        groups = source.recordings.names.argsort(kind="stable").argsort()
        if self.copies is not None:
            shared = np.stack([owners, owners[self.copies]])
            pairs, counts = np.unique(shared, axis=1, return_counts=True)
            is_mostly = 2 * counts > np.bincount(owners)[pairs[0]]
            for later, earlier in pairs.T[is_mostly].tolist():
                groups[groups == groups[later]] = groups[earlier]
        return groups[owners]

    def _classes(self) -> np.ndarray:
        """Return each window's class, which is 0 throughout if the target has none."""
        source, options = self.source, self.options
        if isinstance(options.stratify, str) and options.stratify != "auto":
            return splits.codes_of(source, options.stratify, "stratify")
        classes = splits.target_classes(source, options)
        return np.zeros(len(source), int) if classes is None else classes


def _progress(strata: np.ndarray) -> np.ndarray:
    """Return how far along its stratum each entry lies, from 0 to just under 1."""
    order = strata.argsort(kind="stable")
    _, firsts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    progress = np.empty(len(strata))
    progress[order] = (np.arange(len(strata)) - firsts.repeat(counts)) / counts.repeat(counts)
    return progress
