"""Operations on batches of curves, from which the transforms are built. All export to ONNX.

Curves are (batch, rows, ...). No size may depend on the values, so a step that drops rows moves
the others to the front, repeats the last, and gives each record's number under the key `ROWS`.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROWS = "rows in use"
MOST_KEPT_PLACES = 4096
REACH, REACHES = 16, 6
"""ONNX has no running maximum. Six passes over 16 rows each give one for 16 million rows."""


def as_batch(values: np.ndarray) -> Tensor:
    """Return a copy of one record's numbers as a batch of one."""
    array = np.asarray(values)
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # PyTorch hardly has these.
    dtype = np.int64 if is_wide_unsigned else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(array[None], dtype, order="C"))


def may_hold(flags: Tensor) -> bool:
    """Return whether any flag is true, to skip needless work. A graph must do all the work."""
    return torch.compiler.is_exporting() or bool(flags.any())


def may_exceed(values: Tensor, rows: int) -> bool:
    """Return whether the curves may have more than so many rows."""
    return torch.compiler.is_exporting() or values.shape[1] > rows


def may_have_gaps(values: Tensor) -> bool:
    """Return whether any value may be NaN or infinite, which their sum tells most quickly."""
    return torch.compiler.is_exporting() or not math.isfinite(values.sum())


def row_numbers(values: Tensor) -> Tensor:
    return torch.arange(values.shape[1], device=values.device)


def rows_in_use(record: Mapping[str, Tensor], values: Tensor) -> Tensor:
    """Return the number of rows that each record really has, as (batch, 1)."""
    if ROWS in record:
        return record[ROWS]
    return values.new_full((values.shape[0], 1), values.shape[1], dtype=torch.int64)


def spread(leading: Tensor, like: Tensor) -> Tensor:
    """Add axes to `leading`, so that it broadcasts against the first axes of `like`."""
    return leading[(..., *[None] * (like.ndim - leading.ndim))]


def for_all(flags: Tensor) -> Tensor:
    """Return whether all of each record's flags are true, as (batch,)."""
    return flags.flatten(1).all(dim=1) if flags.ndim > 1 else flags


def nan_unless(is_valid: Tensor, values: Tensor) -> Tensor:
    """Set the records that are not valid to NaN, since a graph cannot raise an error."""
    return values.where(spread(is_valid, values), torch.nan)


def take_rows(values: Tensor, places: Tensor) -> Tensor:
    """Return each record's rows at its own `places`, which are (batch, count)."""
    if not torch.compiler.is_exporting() and values.shape[0] == 1:  # This is quicker.
        return values.index_select(1, places[0])
    return values.gather(1, spread(places, values).expand(-1, -1, *values.shape[2:]))


def kept_rows(values: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `kept` rows in order and followed by copies of the last, and their number."""
    rows, count = row_numbers(values), kept.sum(dim=1, keepdim=True)
    order = rows.where(kept, rows + 2**40).argsort(dim=1)
    return take_rows(values, order.gather(1, rows.minimum(count - 1).clamp(min=0))), count


def running_max(values: Tensor) -> Tensor:
    """Return the largest value up to each row, for values of shape (batch, rows)."""
    if not torch.compiler.is_exporting():
        return values.cummax(dim=1).values
    steps = torch.arange(REACH, device=values.device)
    for power in range(REACHES):
        earlier = row_numbers(values)[:, None] - steps * REACH**power
        values = values[:, earlier.clamp(min=0)].amax(dim=2)
    return values


def median(values: Tensor, counted: Tensor, dim: int) -> Tensor:
    """Return the median of the finite values that are `counted`. `dim` stays, with size 1."""
    counted = counted & values.isfinite()
    ordered, count = values.where(counted, torch.inf).sort(dim=dim).values, counted.sum(dim, True)
    low, high = (count - 1).clamp(min=0) // 2, count // 2
    return (ordered.gather(dim, low) + ordered.gather(dim, high)) / 2


def groups_of(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each row is the first with its ascending key, and that key's number."""
    rows = row_numbers(keys)
    is_first = (keys > keys[:, (rows - 1).clamp(min=0)]) | (rows == 0)
    return is_first, is_first.long().cumsum(dim=1) - 1


def group_means(values: Tensor, groups: Tensor, counted: Tensor) -> Tensor:
    """Row g is the mean of the `counted` values of group g, or NaN if it has none."""
    places, zeros = spread(groups, values).expand_as(values), torch.zeros_like(values)
    weights = counted.expand_as(values).to(values.dtype)
    totals = zeros.scatter_add(1, places, values.where(counted, 0))
    return totals / zeros.scatter_add(1, places, weights)


def interpolate(at: Tensor, keys: Tensor, values: Tensor, count: Tensor) -> Tensor:
    """`np.interp` for each record, over the first `count` of its ascending, finite `keys`."""
    keys = keys.where(row_numbers(keys) < count, torch.inf)
    after = count_below(keys, at)
    above, below = after.minimum(count - 1).clamp(min=0), (after - 1).clamp(min=0)
    start, gap = keys.gather(1, below), keys.gather(1, above) - keys.gather(1, below)
    share = spread(((at - start) / gap).where(gap > 0, 0), values)
    low, high = take_rows(values, below), take_rows(values, above)
    return low.where(share == 0, high.where(share == 1, low + share * (high - low)))


def count_below(keys: Tensor, at: Tensor) -> Tensor:
    """Return how many of the ascending `keys` lie before each point of `at`."""
    if not torch.compiler.is_exporting():
        return torch.searchsorted(keys.contiguous(), at.contiguous())
    # ONNX cannot search. Sorted in among the keys, each point finds how many it has passed.
    order = torch.cat([at, keys], dim=1).argsort(dim=1)
    passed = (order >= at.shape[1]).long().cumsum(dim=1)
    return torch.zeros_like(order).scatter(1, order, passed)[:, : at.shape[1]]


def with_extremes(resampled: Tensor, values: Tensor, nearest: Tensor, counted: Tensor) -> Tensor:
    """Put back the peaks and dips of `values` that fell between the rows of `resampled`.

    `nearest` is (batch, rows of `values`): the new row that each old one is closest to. A new row
    takes the extreme of its `counted` old ones if that lies beyond both of its neighbours, so a
    stretch that only rises or only falls stays as it was interpolated.
    """
    rows, places = row_numbers(resampled), spread(nearest, values).expand_as(values)
    last = nearest.amax(dim=1, keepdim=True)
    # A row at either end has its one neighbour on both sides.
    before = take_rows(resampled, (rows - 1).abs().minimum(last))
    after = take_rows(resampled, (last - (last - rows - 1).abs()).clamp(min=0))
    counted = spread(counted, values) & values.isfinite()
    high = resampled.scatter_reduce(1, places, values.where(counted, -torch.inf), "amax")
    low = resampled.scatter_reduce(1, places, values.where(counted, torch.inf), "amin")
    above, below = high - before.maximum(after), before.minimum(after) - low
    return high.where((above > 0) & (above >= below), low.where(below > 0, resampled))


def padded_rows(values: Tensor, count: Tensor, length: int) -> Tensor:
    """Return the first `length` of the `count` rows in use, with zeros or False after them."""
    rows = torch.arange(length, device=values.device)
    taken = take_rows(values, rows.minimum((count - 1).clamp(min=0)))
    is_inside = spread(rows < count, taken)
    return taken & is_inside if values.dtype == torch.bool else taken.where(is_inside, 0)


class Grid(NamedTuple):
    """Evenly spaced places from each record's first row to its last. All are (batch, places)."""

    below: Tensor
    above: Tensor
    share: Tensor
    """How far each place lies from the row `below` it towards the row `above` it."""

    def interpolate(self, values: Tensor) -> Tensor:
        """Return the values at the places. A mask is true where it is on both sides."""
        if values.dtype == torch.bool:
            return take_rows(values, self.below) & take_rows(values, self.above)
        wide, share = values.double(), spread(self.share, values)
        low, high = take_rows(wide, self.below), take_rows(wide, self.above)
        return low.mul_(1 - share).add_(high.mul_(share)).to(values.dtype)

    def nearest(self, values: Tensor) -> Tensor:
        """Return the row that is closest to each place."""
        return take_rows(values, (self.below + self.share).round().long())


def even_grid(count: Tensor, length: int) -> Grid:
    """Return `length` places over the `count` rows of each record."""
    if not torch.compiler.is_exporting() and count.shape[0] == 1 and length <= MOST_KEPT_PLACES:
        return _kept_grid(int(count), length)
    return _grid(count, length)


@lru_cache(maxsize=512)
def _kept_grid(count: int, length: int) -> Grid:
    """Records are prepared one by one, and a grid takes longer to make than to use."""
    return _grid(torch.tensor([[count]]), length)


def _grid(count: Tensor, length: int) -> Grid:
    last = (count - 1).clamp(min=0).double()
    rows = torch.arange(length, dtype=torch.float64, device=count.device)
    places = rows * (last / max(1, length - 1))
    if length > 1:  # The product may miss the last row by a rounding error.
        places = torch.cat([places[:, :-1], last], dim=1)
    below = places.long()
    return Grid(below, places.ceil().long(), places - below)
