"""What flatters a score: copies of records, and columns that tell the time or the target.

A model that has trained on one copy knows the others by heart, so they must not judge it. Equal
values alone make no copy: parts share their process parameters, and a few categories allow only
so many rows. Records are copies if they are more alike than chance explains.

Groups are arrays with a number for each record: the place of the first record of its group.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from trainrig.data.field import TEXT, Field, dates_as_seconds, is_missing
from trainrig.data.plan import in_batches
from trainrig.data.records import ROW_HASH, ROW_HASHES, Records

FALSE_SHARE = 0.05
"""The share of the groups found that chance may account for."""
FEWEST_LEVELS = 20
"""A column with fewer distinct numbers holds codes or steps. Near copies agree in it exactly."""
MOST_DISTANCE = 0.2
"""Between near copies, where that between two records picked at random is 1."""
LEAST_GAP, CLEAR_GAP, PLENTY = 2.5, 10, 0.25
"""How many times farther than its near copies the next record is. The least gap will do only
where that share of the records has near copies."""
MOST_NEAR_COPIES = 50
"""Of one record. A larger crowd is a kind of record."""
LEAF_SIZE, TRIAL_LEAVES, TREES = 512, 32, 3
SAMPLE, SKETCH_SIZE, MOST_COLUMNS, MOST_VALUES = 4096, 64, 256, 2**16


def find_copies(records: Records, indices: np.ndarray) -> np.ndarray:
    """Return the groups of copies among the undamaged records `indices`, as places in `indices`.

    Rows and curves are searched for near copies too. All else is compared by its digest. A loader
    that names no inputs serves no model, and its records are not compared.
    """
    recipe, fields = records.recipe, records.fields
    if len(indices) < 2 or not recipe.inputs:
        return np.arange(len(indices))
    values = {
        name: column[indices]
        for name, column in records.columns.items()
        if name in recipe.targets or not _tells_copies_apart(fields[name], column)
    }
    stored = [field for name, field in fields.items() if name not in records.columns]
    if stored and all(
        field.level == "record" and np.prod([n or np.inf for n in field.shape]) <= MOST_COLUMNS
        for field in stored
    ):
        rows, stored = records.read(indices), []
        values |= {n: np.array([row[n] for row in rows]) for n in fields.keys() - records.columns}
    columns, targets = (
        [part for n in names if n in values for part in values[n].reshape(len(indices), -1).T]
        for names in (recipe.inputs, recipe.targets)
    )
    if not stored:
        return copies_of_rows(columns, targets) if columns else np.arange(len(indices))

    digests = records.digests(indices)[:, 0]
    digests = np.where(digests == 0, np.arange(len(indices), dtype=np.uint64), digests)
    codes = _hashed(columns, len(indices))
    groups = _first_equal(digests ^ codes)
    if curves := [
        field.name for field in stored if field.name in recipe.inputs and _is_curve(field)
    ]:
        steps = _hashed([column for column in columns if not _is_measured(column)], len(indices))
        pairs = _near_copies(_sketches(records, indices, curves), np.unique(groups), steps)
        if pairs.size and _differ_in_length(records, indices, curves):
            pairs = pairs[:, _share_noise(records, indices[pairs], curves[0])]
        groups = _joined(groups, pairs)
    return _unless_kinds(groups, targets)


def copies_of_rows(inputs: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> np.ndarray:
    """Return the groups of copies among the rows of a table, given as columns.

    Rows that are alike count only if their targets are too. Otherwise they are repeated trials.
    """
    count = len(inputs[0])
    alone = np.arange(count)
    equal = _first_equal(_hashed(inputs, count))
    groups = _unless_coincidence(equal, inputs)
    if not _share_targets(groups, targets):
        groups = alone
    is_measured = [_is_measured(column) for column in inputs]
    if sum(is_measured) > 1:
        measured = [column for column, yes in zip(inputs, is_measured, strict=True) if yes]
        steps = [column for column, yes in zip(inputs, is_measured, strict=True) if not yes]
        pairs = _near_copies(_points(measured), alone[equal == alone], _hashed(steps, count))
        near = _joined(groups, pairs)
        groups = near if _share_targets(near, targets) else groups
    return _unless_kinds(groups, targets)


def _hashed(columns: Sequence[np.ndarray], count: int) -> np.ndarray:
    return ROW_HASHES[ROW_HASH](columns, np.arange(count))


def _first_equal(keys: np.ndarray) -> np.ndarray:
    """Return the groups of equal `keys`."""
    ranked, groups = np.sort(keys), np.arange(len(keys))
    # Few keys repeat as a rule, and sorting values is far quicker than sorting their places.
    if len(repeated := ranked[1:][ranked[1:] == ranked[:-1]]):
        at = np.flatnonzero(repeated.take(repeated.searchsorted(keys), mode="clip") == keys)
        _, firsts, inverse = np.unique(keys[at], return_index=True, return_inverse=True)
        groups[at] = at[firsts][inverse]
    return groups


def _sample(values: np.ndarray) -> np.ndarray:
    return values[:: 1 + len(values) // SAMPLE]


def _tells_copies_apart(field: Field, column: np.ndarray) -> bool:
    """Return whether this is a date, a serial number or a name, of which each copy has its own."""
    if field.dtype == TEXT:
        return len(np.unique(sample := _sample(column))) == len(sample)
    return field.is_date or counts_rows(column)


def _is_curve(field: Field) -> bool:
    has_one_width = len(field.shape) <= 2 and None not in field.shape[1:]
    return field.level == "row" and has_one_width and field.dtype != TEXT


def _is_measured(column: np.ndarray) -> bool:
    """Return whether the column holds measurements, and not codes or a few steps."""
    return column.dtype.kind in "fiu" and len(np.unique(_sample(column))) >= FEWEST_LEVELS


def _beyond_chance(chances: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return which events are too many for chance, by the rule of Benjamini and Hochberg.

    `trials` is the number of events as unlikely as each that chance alone would bring.
    """
    order = np.argsort(chances, kind="stable")
    found = np.arange(1, len(order) + 1)
    # One or two events say little, so they must be far less likely.
    allowed = FALSE_SHARE * found * np.minimum(found / 10, 1) ** 2
    return chances <= chances[order][trials[order] <= allowed].max(initial=-1)


def _unless_coincidence(groups: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
    """Dissolve the groups of equal rows that the columns' common values would form anyway."""
    alone, sizes = np.arange(len(groups)), np.bincount(groups)
    if sizes.max() == 1:
        return groups
    distinct = np.flatnonzero(sizes)
    chances = np.full(len(distinct), len(distinct) / 2)
    for column in columns:
        values = dates_as_seconds(column[distinct])
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        # Zeros and gaps go together, as in a category that is spread over columns of 0 and 1.
        is_blank = is_missing(values) | (values.dtype.kind not in "UO" and values == 0)
        chances *= np.where(is_blank, 1, counts[inverse] / len(distinct))
        if chances.sum() < FALSE_SHARE / 1000:  # No further column could change the verdict.
            return groups
    ranked, is_repeated = np.sort(chances), sizes[distinct] > 1
    expected = np.cumsum(ranked)[ranked.searchsorted(chances[is_repeated], "right") - 1]
    copied = distinct[is_repeated][_beyond_chance(chances[is_repeated], expected)]
    return np.where(np.isin(groups, copied), groups, alone)


def _share_targets(groups: np.ndarray, targets: Sequence[np.ndarray]) -> bool:
    """Whether the records of a group differ in a target far less often than any two records."""
    later = np.flatnonzero(groups != np.arange(len(groups)))
    if not (len(later) and targets):
        return True
    others = np.random.RandomState(0).randint(len(groups), size=max(len(later), SAMPLE))
    for target in targets:
        if _is_measured(target):
            spread = MOST_DISTANCE * np.nanstd(target)
            within = np.abs(target[later] - target[groups[later]]) > spread
            between = np.abs(np.resize(target[later], len(others)) - target[others]) > spread
        else:
            within = target[later] != target[groups[later]]
            between = np.resize(target[later], len(others)) != target[others]
        if within.mean() <= between.mean() / 4:
            return True
    return False


def _unless_kinds(groups: np.ndarray, targets: Sequence[np.ndarray]) -> np.ndarray:
    """Dissolve the groups if they are so few that they are the classes, or the kinds of part."""
    count = np.count_nonzero(np.bincount(groups))
    if count == len(groups):
        return groups
    classes = [len(np.unique(target)) for target in targets if target.dtype.kind != "f"]
    are_few = count**2 <= len(groups) or (count in classes and count < MOST_NEAR_COPIES)
    return np.arange(len(groups)) if are_few else groups


def _points(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return columns of numbers as (records, at most `SKETCH_SIZE`), each with the same weight."""
    points = np.zeros((min(len(columns), SKETCH_SIZE), len(columns[0])), np.float32)
    signs = np.random.RandomState(0).choice([-1, 1], len(columns))
    for place, column in enumerate(columns):
        levels = np.unique(_sample(column))
        low, middle, high = np.quantile(levels[np.isfinite(levels)], [0.16, 0.5, 0.84])
        scaled = ((column - middle) * (signs[place] / (high - low))).clip(-1e9, 1e9).astype("f4")
        scaled[np.isnan(scaled)] = 0
        # Far values are drawn in, or they alone would make all the others look close.
        points[place % SKETCH_SIZE] += scaled / np.sqrt(np.sqrt(1 + scaled * scaled))
    return points.T


def _sketches(records: Records, indices: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return each record's curves as `SKETCH_SIZE` sums with random signs, which keep distances."""

    def curves_of(chosen: np.ndarray) -> Iterator[list[np.ndarray]]:
        for batch in in_batches(chosen, 16):
            for record in records.read(batch):
                yield [record[n][:: 1 + record[n].size // MOST_VALUES].astype(float) for n in names]

    scales = []
    for sample in zip(*curves_of(indices[:: 1 + len(indices) // 32]), strict=True):
        rows = np.ma.masked_invalid(np.concatenate(sample))
        mean, spread = (np.ma.filled(value, 0) for value in (rows.mean(axis=0), rows.std(axis=0)))
        scales.append((mean, np.where(spread > 0, spread, 1)))
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (MOST_VALUES // SKETCH_SIZE, SKETCH_SIZE))
    sketches = np.zeros((len(indices), SKETCH_SIZE))
    for sketch, curves in zip(sketches, curves_of(indices), strict=True):
        parts = [((c - mean) / by).ravel() for c, (mean, by) in zip(curves, scales, strict=True)]
        values = np.concatenate([*parts, np.zeros(-sum(map(len, parts)) % SKETCH_SIZE)])
        values = np.where(np.isfinite(values), values, 0).reshape(-1, SKETCH_SIZE)
        sketch += (values * np.resize(signs[: len(values)], values.shape)).sum(axis=0)
    return sketches


def _differ_in_length(records: Records, indices: np.ndarray, names: Sequence[str]) -> bool:
    """Return whether the curves, as measured, have several lengths."""
    sample = records.read(indices[:: 1 + len(indices) // 64])
    extents = [extent for name in names if (extent := records.fields[name].extent)]
    return any(len({record[extent][0] for record in sample}) > 1 for extent in extents)


def _share_noise(records: Records, pairs: np.ndarray, name: str) -> np.ndarray:
    """Return which of the (2, n) `pairs` have the same small bends, in their noisiest channel.

    Resampling alone sets the curves of each length apart from all others, so among several
    lengths a huddle is no proof of copies.
    """
    shared = []
    for batch in in_batches(pairs.T, 16):
        for both in zip(*(records.read(side) for side in batch.T), strict=True):
            curves = np.atleast_3d([record[name] for record in both])
            bends = np.diff(np.nan_to_num(curves.astype(float)), n=2, axis=1)
            own, apart = np.median(np.abs([bends[0], bends[0] - bends[1]]), axis=1)
            noisiest = (own / (np.nanstd(curves[0], axis=0) + 1e-30)).argmax()
            shared.append(apart[noisiest] <= 0.7 * own[noisiest])  # Unrelated noise gives 1.4.
    return np.array(shared)


def _near_copies(points: np.ndarray, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return (2, pairs) of `rows` whose `points` huddle apart from all others, with equal `steps`.

    Neighbours are sought within the leaves of random trees, so the work grows as the records do.
    Where some leaves from all over the first tree hold no near copy, the search ends there.
    """
    sample = _sample(points)
    apart = np.linalg.norm(sample - np.random.RandomState(0).permutation(sample), axis=1)
    reach = MOST_DISTANCE * float(np.median(apart))
    if len(rows) < FEWEST_LEVELS or not reach:
        return np.zeros((2, 0), int)
    pairs = _near_pairs(points, _leaves(points, rows, 0, TRIAL_LEAVES), steps, reach)
    if pairs.size and len(rows) > LEAF_SIZE:
        leaves = [leaf for seed in range(TREES) for leaf in _leaves(points, rows, seed, len(rows))]
        pairs = _near_pairs(points, leaves, steps, reach)
    return pairs


def _leaves(points: np.ndarray, rows: np.ndarray, seed: int, most: int) -> list[np.ndarray]:
    """Halve `rows` across random directions, down to `LEAF_SIZE`, and keep at `most` parts."""
    random, leaves = np.random.RandomState(seed), [rows]
    while len(leaves[-1]) > LEAF_SIZE:
        heights = points @ random.randn(points.shape[1]).astype(points.dtype)
        ordered = (leaf[heights[leaf].argpartition(len(leaf) // 2)] for leaf in leaves)
        leaves = [half for leaf in ordered for half in np.split(leaf, [len(leaf) // 2])]
        leaves = leaves[1::2] if len(leaves) > most else leaves
    return [np.sort(leaf) for leaf in leaves]


def _near_pairs(
    points: np.ndarray, leaves: Sequence[np.ndarray], steps: np.ndarray, reach: float
) -> np.ndarray:
    """Return (2, pairs) that link each near copy in `leaves` to the first of its huddle."""
    found = [_huddles(points, leaf, reach) for leaf in leaves]
    rows, firsts, sizes, gaps, growth, horizons = map(np.concatenate, zip(*found, strict=True))
    # A leaf's edge can cut a few records off a crowd. The leaf that shows most of it counts.
    order = np.argsort(horizons, kind="stable")
    best = order[np.unique(rows[order], return_index=True)[1]]
    best = best[(gaps[best] > LEAST_GAP) & (steps[rows[best]] == steps[firsts[best]])]
    if not len(best):
        return np.zeros((2, 0), int)
    # Among points spread over d dimensions, a gap of g behind k neighbours has the chance g^(-kd).
    dimensions = min(np.log(4) / np.log(np.median(growth[best]) + 1e-9), points.shape[1], 8)
    searched = np.count_nonzero(np.bincount(np.concatenate(leaves)))
    chances = gaps[best] ** -(dimensions * sizes[best])
    is_near = _beyond_chance(chances, chances * searched)
    if is_near.sum() < PLENTY * searched:  # Real data has some small clusters, so ask for more.
        chances = gaps[best] ** -dimensions
        is_near = _beyond_chance(chances, chances * searched) & (gaps[best] > CLEAR_GAP)
    return np.stack([rows[best], firsts[best]])[:, is_near]


def _huddles(points: np.ndarray, leaf: np.ndarray, reach: float) -> tuple[np.ndarray, ...]:
    """Describe the surroundings of each record of `leaf` that has a neighbour within `reach`.

    Its huddle ends at the widest gap, a ratio of distances. Returns those records, the first of
    each one's huddle, the number of others in it, the gap, the factor by which the distance grows
    for four times the neighbours, and the distance to the farthest neighbour looked at.
    """
    local = points[leaf].astype(float)
    local -= np.median(local, axis=0)
    lengths = np.square(local).sum(axis=1)
    squares = lengths[:, None] + lengths - 2 * local @ local.T
    np.fill_diagonal(squares, np.inf)
    rows = np.flatnonzero(squares.min(axis=1) < reach**2)
    ranked = np.sort(squares[rows], axis=1)
    distances = np.sqrt(ranked.clip(min=1e-10 * reach**2))
    most, each = min(MOST_NEAR_COPIES, len(leaf) // 4), np.arange(len(rows))
    gaps = distances[:, 1 : most + 1] / distances[:, :most] * (distances[:, :most] < reach)
    sizes = gaps.argmax(axis=1) + 1
    outer = np.minimum(8 * (sizes + 1), len(leaf) - 2)
    growth = distances[each, outer] / distances[each, np.maximum(outer // 4, sizes)]
    firsts = (squares[rows] <= ranked[each, sizes - 1, None]).argmax(axis=1)
    return leaf[rows], leaf[firsts], sizes, gaps.max(axis=1), growth, distances[:, most].copy()


def _joined(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return `groups` with those of each of the (2, n) `pairs` of records made one."""
    if not pairs.size:
        return groups
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(pairs.shape[1], bool), tuple(groups[pairs])), (len(groups),) * 2)
    return _first_equal(csgraph.connected_components(links, directed=False)[1][groups])


FEWEST_RECORDS, MOST_RECORDS = 40, 10_000
MOST_ERROR = 0.05
"""The error that a giveaway leaves, as a share of that of guessing."""


def counts_rows(column: np.ndarray) -> bool:
    """Return whether the table is sorted by this column of numbers, or it numbers the rows."""
    if column.dtype.kind not in "fiu" or len(column) < FEWEST_RECORDS:
        return False
    before, after = column[:-1], column[1:]
    if (before <= after).all() or (before >= after).all():
        return bool(2 * np.count_nonzero(before != after) >= len(after))
    is_range = column.dtype.kind != "f" and int(column.max()) - int(column.min()) == len(after)
    return is_range and len(np.unique(column)) == len(column)


def time_column(columns: Mapping[str, np.ndarray], inputs: Collection[str]) -> str | None:
    """Return the name of the column that tells early records from late ones, if there is one.

    That is a column of dates, or else one of the `inputs` that counts the rows. Of several, it is
    the first that follows the order of the table.
    """
    names = [name for name, values in columns.items() if values.dtype.kind == "M"]
    names = [name for name in names if len(np.unique(columns[name][:: _stride(columns[name])])) > 2]
    names.sort(key=lambda name: not (np.diff(dates_as_seconds(columns[name])) >= 0).all())
    counters = (name for name in inputs if name in columns and counts_rows(columns[name]))
    return names[0] if names else next(counters, None)


def giveaways(
    inputs: Mapping[str, np.ndarray], target: np.ndarray, rows: np.ndarray, *, has_classes: bool
) -> list[str]:
    """Return the names of the columns `inputs` of which each alone tells the `target` of `rows`.

    Each half of the rows is predicted from those of the other half that are nearest in the input.
    """
    rows = np.random.RandomState(0).permutation(rows[:: _stride(rows)])
    rows = rows[~is_missing(target[rows])]
    _, codes, counts = np.unique(target[rows], return_inverse=True, return_counts=True)
    # With only a few records that differ from the rest, some input fits them by chance.
    if len(rows) < FEWEST_RECORDS or len(rows) - counts.max() < FEWEST_RECORDS // 8:
        return []
    if has_classes:
        answers, guessing = codes.astype(float), 1 - np.square(counts / len(rows)).sum()
    else:
        answers = (np.cumsum(counts) - counts / 2)[codes]  # Ranks, which no outlier dominates.
        guessing = answers.var() / 2

    def error(column: np.ndarray, neighbours: int) -> float:
        places = np.unique(column[rows], return_inverse=True)[1]
        misses = _from_other_half(places, answers, neighbours) - answers
        return float(np.mean(misses != 0 if has_classes else np.square(misses)))

    return [
        name
        for name, column in inputs.items()
        if min(error(column, 1), error(column, 5)) <= MOST_ERROR * guessing
    ]


def _from_other_half(places: np.ndarray, answers: np.ndarray, neighbours: int) -> np.ndarray:
    """Return for each record the median answer of its `neighbours` in the other half.

    Where most of them are of one class, the median of the class numbers is that class.
    """
    predicted, halves = np.empty(len(places)), np.array_split(np.arange(len(places)), 2)
    for known, asked in (halves, halves[::-1]):
        known = known[places[known].argsort(kind="stable")]
        first, last = (places[known].searchsorted(places[asked], s) for s in ("left", "right"))
        window = (first + last)[:, None] // 2 + np.arange(neighbours) - neighbours // 2
        predicted[asked] = np.median(answers[known[window.clip(0, len(known) - 1)]], axis=1)
    return predicted


def _stride(values: np.ndarray) -> int:
    return 1 + len(values) // MOST_RECORDS
