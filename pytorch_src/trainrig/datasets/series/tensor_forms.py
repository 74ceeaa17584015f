"""`EvenSteps` on batches of tensors, for an ONNX graph."""

import torch
from torch import Tensor

from trainrig.data import tensor_ops as ops
from trainrig.datasets.series.steps import EVEN_ENOUGH


def even_steps(
    values: Tensor, times: Tensor | None, repeated_times: str, missing: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the curves, their extents, and the number of rows that each uses.

    `values` is (batch, samples, channels), and `times` is (batch, samples).
    """
    count, is_timed = ops.rows_in_use({}, values), times is not None
    if times is None:
        times = ops.row_numbers(values).double().expand(values.shape[0], -1)
        is_valid = count[:, 0] > 1
    else:
        has_times = ops.for_all(times.isfinite())
        times, values, distinct = _in_order(
            times.where(times.isfinite(), 0), values, repeated_times
        )
        is_valid = has_times & (distinct[:, 0] > 1)
        if repeated_times == "error":
            is_valid = is_valid & (distinct == count)[:, 0]
        count = distinct
    if missing == "interpolate":
        channels = [_filled(times, channel, count) for channel in values.unbind(dim=2)]
        values = torch.stack(channels, dim=2)
    if missing != "keep":
        is_valid = is_valid & ops.for_all(values.isfinite())
    if is_timed:
        values = _at_even_times(times, values, count)
    extent = torch.cat([count.double(), times[:, :1], times[:, -1:]], dim=1)
    # The extent shows the damage even if a later step fills in NaN.
    return ops.nan_unless(is_valid, values).float(), ops.nan_unless(is_valid, extent), count


def _in_order(times: Tensor, values: Tensor, repeated_times: str) -> tuple[Tensor, Tensor, Tensor]:
    """Sort by time, and merge the samples of one time. Returns the number of times too."""
    times, order = times.sort(dim=1)
    is_first, groups = ops.groups_of(times)
    times, count = ops.kept_rows(times, is_first)
    values = ops.take_rows(values, order)
    counted = values.isfinite()
    if repeated_times == "last":
        logged = order[..., None].where(counted, -1)
        places = groups[..., None].expand_as(values)
        latest = torch.full_like(logged, -1).scatter_reduce(1, places, logged, "amax")
        counted = counted & (logged == latest.gather(1, places))
    merged = ops.group_means(values, groups, counted)
    return times, ops.take_rows(merged, ops.row_numbers(values).minimum(count - 1)), count


def _filled(times: Tensor, channel: Tensor, count: Tensor) -> Tensor:
    is_given = channel.isfinite() & (ops.row_numbers(channel) < count)
    given, given_count = ops.kept_rows(torch.stack([times, channel], dim=2), is_given)
    return ops.interpolate(times, given[..., 0], given[..., 1], given_count)


def _at_even_times(times: Tensor, values: Tensor, count: Tensor) -> Tensor:
    rows, last = ops.row_numbers(times), (count - 1).clamp(min=1)
    mean_step = (times[:, -1:] - times[:, :1]) / last.double()
    steps = (times.gather(1, (rows + 1).minimum(count - 1)) - times).where(rows < last, mean_step)
    is_uneven = steps.amax(dim=1) - steps.amin(dim=1) > EVEN_ENOUGH * mean_step[:, 0]
    even = (rows.double() * mean_step + times[:, :1]).where(rows < last, times[:, -1:])
    return ops.interpolate(even, times, values, count).where(is_uneven[:, None, None], values)
