"""Finding the columns that flatter a score: one that tells the time, or gives the target away."""

from collections.abc import Collection, Mapping

import numpy as np

from trainrig.data.field import dates_as_seconds, is_missing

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
