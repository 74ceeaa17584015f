"""The transforms of `force.py` and `cleaning.py` on batches of tensors, for an ONNX graph.

`values` is (batch, rows, channels), and a channel is given by its place.
"""

import torch
from torch import Tensor

from trainrig.data import tensor_ops as ops
from trainrig.datasets.rddac import cleaning
from trainrig.datasets.rddac.layout import STROKE_MM


def tared(values: Tensor, position: int, columns: list[int]) -> Tensor:
    # Rows only count up to the first one in contact, which spares the running maximum.
    depth, _, is_whole = _depth(values[..., position])
    is_clear = (depth > 0).long().cumsum(dim=1) == 0
    is_resting = ops.row_numbers(values) < (is_clear.sum(dim=1, keepdim=True) + 1) // 2
    offsets = ops.median(values, is_resting[..., None], dim=1)
    return ops.nan_unless(is_whole, values - offsets.where(_among(columns, values), 0))


def aligned(values: Tensor, position: int, columns: list[int], points: int) -> Tensor:
    depth, in_stroke, is_whole = _depth(values[..., position])
    depth, forces = ops.running_max(depth), values[..., columns].double()
    is_first, groups = ops.groups_of(depth)
    depths, count = ops.kept_rows(depth, is_first)
    means = ops.group_means(forces, groups, in_stroke[..., None])
    grid = _grid(torch.arange(points), depth) * STROKE_MM / (points - 1)
    is_finite = ops.for_all(forces.isfinite() | ~in_stroke[..., None])
    return ops.nan_unless(is_whole & is_finite, ops.interpolate(grid, depths, means, count))


def clean_force(values: Tensor, channels: list[int]) -> tuple[Tensor, Tensor]:
    """Returns the number of rows in use too. `channels` are time, temperature, position, forces."""
    time, temperature, position, *forces = channels
    start, stop = cleaning.FORCE_WINDOW_S
    rows, count = ops.kept_rows(values, (values[..., time] > start) & (values[..., time] <= stop))
    columns = list(rows.double().unbind(dim=2))
    columns[time] = _rounded(columns[time] - columns[time][:, :1], 10_000)
    for force in forces:
        columns[force] = _rounded(columns[force] - columns[force].amin(1, keepdim=True), 100)
    columns[temperature] = _rounded(columns[temperature], 10)
    columns[position] = _rounded(columns[position], 2)
    return ops.nan_unless(count > 0, torch.stack(columns, dim=2)).to(values.dtype), count


def clean_sheet(values: Tensor, position: int, thickness: int) -> tuple[Tensor, Tensor]:
    """Returns the number of rows in use too."""
    is_late = ops.row_numbers(values) >= ops.rows_in_use({}, values) - cleaning.TRAVERSE_ROWS
    rows, count = ops.kept_rows(values, is_late)
    columns = list(rows.double().unbind(dim=2))
    columns[position] = columns[position] - columns[position][:, :1]
    columns[thickness] = columns[thickness].where(columns[thickness] >= 0, torch.nan)
    return _rounded(torch.stack(columns, dim=2), 100).to(values.dtype), count


def clean_oil(values: Tensor, position: int, oil: int) -> Tensor:
    places, film = values[..., position].double().round(), values[..., oil].double()
    kept = (places < cleaning.TRAVERSE_ROWS) & ~film.isnan()
    kept = kept & ~_are_outliers(places, film, kept) & (places >= 0)
    grid = _grid(torch.arange(cleaning.TRAVERSE_ROWS), film)
    is_at = kept[:, None] & (places[:, None] == grid[..., None])
    counts = is_at.sum(dim=2)
    means = film[:, None].where(is_at, 0).sum(dim=2) / counts.double()
    measured, count = ops.kept_rows(torch.stack([grid, means], dim=2), counts > 0)
    columns = {
        position: grid,
        oil: ops.interpolate(grid, measured[..., 0], measured[..., 1], count),
    }
    return torch.stack([columns[0], columns[1]], dim=2).to(values.dtype)


def _depth(position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's depth, whether it is in the loading stroke, and if the stroke is whole.

    The depth stays level before the stroke's highest point, and after its lowest.
    """
    is_finite, rows = position.isfinite(), ops.row_numbers(position)
    position = position.where(is_finite, 0)
    bottom = position.argmax(dim=1, keepdim=True)
    top = position.where(rows <= bottom, torch.inf).argmin(dim=1, keepdim=True)
    stroke = position.gather(1, rows.maximum(top).minimum(bottom)).double()
    depth = stroke - (stroke[:, -1:] - STROKE_MM)
    return depth, rows <= bottom, ops.for_all(is_finite) & (depth[:, 0] <= 0)


def _are_outliers(places: Tensor, film: Tensor, kept: Tensor) -> Tensor:
    """The Hampel filter, with a (batch, rows, rows) mask as its windows."""
    is_near = kept[:, None] & (
        (places[..., None] - places[:, None]).abs() <= cleaning.OUTLIER_REACH_MM
    )
    windows = film[:, None].where(is_near, torch.nan)
    median = ops.median(windows, is_near, dim=2)
    deviations = (windows - median).abs()
    typical = ops.median(deviations, is_near, dim=2)[..., 0]
    mean = deviations.where(is_near, 0).sum(dim=2) / is_near.sum(dim=2).double()
    least, of_median, of_mean = film.new_tensor([cleaning.LEAST_OIL_SCALE, 1.4826, 1.2533]).unbind()
    scale = (of_median * typical).where(typical > 0, (of_mean * mean).maximum(least))
    return (film - median[..., 0]).abs() > cleaning.OUTLIER_SCALES * scale


def _among(columns: list[int], values: Tensor) -> Tensor:
    return torch.tensor([column in columns for column in range(values.shape[2])])


def _grid(points: Tensor, like: Tensor) -> Tensor:
    return points.to(like.dtype).expand(like.shape[0], -1)


def _rounded(values: Tensor, steps_per_unit: int) -> Tensor:
    return (values * steps_per_unit).round() / steps_per_unit
