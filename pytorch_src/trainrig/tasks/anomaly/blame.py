"""Which channel and which stretch of a curve depart most from normal."""

import torch
from torch import Tensor

SHARE_OF_PEAK = 0.25
"""A stretch extends as long as its squared departure averages more than this of the peak's."""
RUN_SHARE = 16
"""A departure that lasts a sixteenth of the curve counts twice as much as a lone point."""


def worst_stretch(departures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The channel, and the first and last point, from (records, points, channels) in spreads."""
    squares, points = departures.square(), departures.shape[1]
    place = torch.arange(points, device=departures.device)
    near = ((place[:, None] - place).abs() <= points // (2 * RUN_SHARE)).to(squares.dtype)
    weight = squares + (near / near.sum(dim=1, keepdim=True)) @ squares
    channel = weight.amax(dim=1).argmax(dim=1)
    weight = weight.gather(2, channel[:, None, None].expand(-1, points, 1))[..., 0]

    # The run around the peak with the largest sum, once each point has paid its share.
    peak = weight.argmax(dim=1, keepdim=True)
    gain = weight / weight.amax(dim=1, keepdim=True).clamp(min=1e-30) - SHARE_OF_PEAK
    through = gain.cumsum(dim=1)
    first = (through - gain).masked_fill(place > peak, torch.inf).argmin(dim=1)
    last = through.masked_fill(place < peak, -torch.inf).argmax(dim=1)
    return channel, first, last
