"""Which channel and which stretch of a curve depart most from normal."""

import torch
from torch import Tensor

from trainrig.models.detector.distances import rms

SHARE_OF_PEAK = 0.25
"""A stretch extends as long as its squared departure averages more than this of the peak's."""
RUN_SHARE = 16
"""A departure that lasts a sixteenth of the curve counts twice as much as a lone point."""


def in_channel(values: Tensor, channel: Tensor) -> Tensor:
    """Of (records, features, channels), return each record's own `channel`."""
    return values.gather(2, channel[:, None, None].expand(-1, values.shape[1], 1))[..., 0]


def residual_spread(residuals: Tensor) -> Tensor:
    """Return the spread at each point of (records, points, channels), with a floor."""
    spread = rms(residuals, 0)
    return spread.maximum(0.5 * rms(spread, 0)).clamp(min=0.01)


def unexplained(outline: Tensor, neighbours: Tensor, durations: Tensor) -> Tensor:
    """Return how far each point of (records, points, channels) is from the neighbours' mean.

    Curves are compared both from end to end and in step from their start, and the nearer counts.
    So a curve that runs too long is blamed for its end, and not for all that resampling moved.
    """
    points = outline.shape[1]
    place = torch.arange(points, device=outline.device)
    at = ((place + 0.5) / durations[..., None] - 0.5).clamp(0, points - 1)[..., None]
    below, above = (
        neighbours.gather(2, index.long().expand_as(neighbours))
        for index in (at.floor(), at.ceil())
    )
    in_step = below + (above - below) * (at - at.floor())
    end_to_end = (outline - neighbours.mean(dim=1)).abs()
    nearer = end_to_end.minimum((outline - in_step.mean(dim=1)).abs())
    return nearer.where(place[:, None] < points - 1, end_to_end)


def worst_stretch(
    residual: Tensor, roughness: Tensor, size: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the channel, and the first and the last point. Arguments are in normal spreads.

    `residual` and `roughness` are (records, points, channels), and `size` is (records, 2).
    """
    points = residual.shape[1]
    place = torch.arange(points, device=residual.device)
    # Bends have a long tail even in normal records, so they count half.
    squares = residual.maximum(roughness / 2).square()
    # An unusual length shows where the curve ends.
    squares = squares + size.square().amax(dim=1)[:, None, None] * (place[:, None] == points - 1)
    near = ((place[:, None] - place).abs() <= points // (2 * RUN_SHARE)).to(squares.dtype)
    weight = squares + (near / near.sum(dim=1, keepdim=True)) @ squares
    channel = weight.amax(dim=1).argmax(dim=1)
    return channel, *run_around_peak(in_channel(weight, channel))


def run_around_peak(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ends of the run with the largest sum, once each point has paid its share."""
    place = torch.arange(weight.shape[1], device=weight.device)
    peak = weight.argmax(dim=1, keepdim=True)
    gain = weight / weight.amax(dim=1, keepdim=True).clamp(min=1e-30) - SHARE_OF_PEAK
    # A cumulative sum, but `cumsum` of floats is not deterministic on CUDA.
    through = (gain.double() @ (place[:, None] <= place).double()).to(gain.dtype)
    first = (through - gain).masked_fill(place > peak, torch.inf).argmin(dim=1)
    last = through.masked_fill(place < peak, -torch.inf).argmax(dim=1)
    return first, last
