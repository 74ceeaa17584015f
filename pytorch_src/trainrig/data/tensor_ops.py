"""Operations on batches of curves that export to ONNX, for the transforms' `in_graph`.

Curves are (batch, rows, ...). No size may depend on the values, so a step that drops rows moves
the others to the front, repeats the last, and gives each record's number under the key `ROWS`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

ROWS = "rows in use"
REACH, REACHES = 16, 6
"""ONNX has no running maximum. Six passes over 16 rows each give one for 16 million rows."""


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
    """Whether all of each record's flags are true: (batch,)."""
    return flags.flatten(1).all(dim=1) if flags.ndim > 1 else flags


def nan_unless(is_valid: Tensor, values: Tensor) -> Tensor:
    """A graph cannot raise `DamagedRecordError`, so a damaged record becomes NaN."""
    return values.where(spread(is_valid, values), torch.nan)


def take_rows(values: Tensor, places: Tensor) -> Tensor:
    """Each record's rows at its own `places`, which are (batch, count)."""
    return values.gather(1, spread(places, values).expand(-1, -1, *values.shape[2:]))


def kept_rows(values: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `kept` rows in order and followed by copies of the last, and their number."""
    rows, count = row_numbers(values), kept.sum(dim=1, keepdim=True)
    order = rows.where(kept, rows + 2**40).argsort(dim=1)
    return take_rows(values, order.gather(1, rows.minimum(count - 1).clamp(min=0))), count


def running_max(values: Tensor) -> Tensor:
    steps = torch.arange(REACH, device=values.device)
    for power in range(REACHES):
        earlier = row_numbers(values)[:, None] - steps * REACH**power
        values = values[:, earlier.clamp(min=0)].amax(dim=2)
    return values


def median(values: Tensor, counted: Tensor, dim: int) -> Tensor:
    """Of the finite values where `counted` is true. The axis `dim` stays, with size 1."""
    counted = counted & values.isfinite()
    ordered, count = values.where(counted, torch.inf).sort(dim=dim).values, counted.sum(dim, True)
    low, high = (count - 1).clamp(min=0) // 2, count // 2
    return (ordered.gather(dim, low) + ordered.gather(dim, high)) / 2


def groups_of(keys: Tensor) -> tuple[Tensor, Tensor]:
    """For ascending `keys`: whether each row is the first with its key, and its key's number."""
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
    # Sorted in among the keys, each point finds how many lie before it.
    order = torch.cat([at, keys], dim=1).argsort(dim=1)
    passed = (order >= at.shape[1]).long().cumsum(dim=1)
    after = torch.zeros_like(order).scatter(1, order, passed)[:, : at.shape[1]]
    above, below = after.minimum(count - 1).clamp(min=0), (after - 1).clamp(min=0)
    start, gap = keys.gather(1, below), keys.gather(1, above) - keys.gather(1, below)
    share = spread(((at - start) / gap).where(gap > 0, 0), values)
    low, high = take_rows(values, below), take_rows(values, above)
    return low.where(share == 0, high.where(share == 1, low + share * (high - low)))


def fit_length(
    values: Tensor, mask: Tensor | None, count: Tensor, length: int, padded: bool, linear: bool
) -> tuple[Tensor, Tensor | None]:
    """`FitLength`: the first `count` rows of the values and of their mask, brought to `length`."""
    rows, last = torch.arange(length, device=values.device), (count - 1).clamp(min=0)
    if padded:
        places, is_inside = rows.minimum(last), rows < count
        values = take_rows(values, places).where(spread(is_inside, values), 0)
        return values, is_inside if mask is None else take_rows(mask, places) & spread(
            is_inside, mask
        )
    # In NumPy's order of operations, so that both take the same points for whole.
    at = rows.double() * (last.double() / max(1, length - 1))
    at = at.where((rows < length - 1) | (rows == 0), last.double())
    below = at.long()
    above = below + (at > below).long()
    if linear:
        share = spread(at - below, values)
        low, high = take_rows(values, below).double(), take_rows(values, above).double()
        fitted = (low * (1 - share) + high * share).to(values.dtype)
    else:
        fitted = take_rows(values, at.round().long())
    return fitted, None if mask is None else take_rows(mask, below) & take_rows(mask, above)
