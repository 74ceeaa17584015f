"""What the default detector measures of a record, for each way of looking at it."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainrig.data.threads import side_by_side
from trainrig.models.detector.features import Features, Measured, stretches

SHORTEST_FRAME, LONGEST_FRAME = 64, 512
"""A spectrum is the mean over frames of about a quarter of the curve, within these bounds."""
MOST_PARTNERS = 32
"""A channel is correlated with this many others, so that the work grows linearly."""


class Profile(NamedTuple):
    """A batch of records, each channel taken apart into its mean, its spread and its shape.

    The mean and the spread have 64 bits, so that neither 1e7 ± 0.1 nor 1e38 is lost. All else
    describes the shape, which is the curve with mean 0 and spread 1. Each part but `size` is
    (records, features, channels), and the five after `spread` are those of `Features`.
    """

    mean: Tensor
    spread: Tensor
    outline: Tensor
    roughness: Tensor
    summary: Tensor
    texture: Tensor
    size: Tensor
    timing: Tensor
    """Where the highs, lows, rises and falls lie: the centre and the width of each."""
    power: Tensor
    """The power at each frequency, from one cycle in a frame upwards."""
    correlation: Tensor

    @classmethod
    def of(cls, measured: Measured) -> Self:
        curves = measured.judged.double()
        # Measured from its first row, a constant curve is exactly zero.
        moved = curves - curves[:, :1]
        centre = moved.mean(dim=1, keepdim=True)
        mean = curves[:, :1] + centre
        spread = (moved - centre).square().mean(dim=1, keepdim=True).sqrt()
        is_flat = spread <= 1e-12 * mean.abs()
        shape = ((moved - centre) / spread).masked_fill(is_flat, 0).float()
        features = Features.of(shape, measured.extent)
        more = _timing(features.outline), _power(shape), _correlation(shape)
        return cls(mean, spread, *features, *more)

    def take(self, records: Tensor) -> Self:
        return type(self)(*side_by_side(lambda part: part[records], self))

    def aspects(self, mean: Tensor, spread: Tensor) -> dict[str, Tensor]:
        """Return what the views compare, given the `mean` and the `spread` in a common unit.

        Each aspect is (records, features, channels). A table has only `values` and `joint`.
        """
        if self.outline.shape[1] == 1:
            return {"values": mean} | ({"joint": mean} if mean.shape[2] > 1 else {})
        size = self.size[..., None].expand(-1, -1, mean.shape[2])
        ends = mean + spread * self.summary[:, [0, 1, 4, 5]]
        summary = torch.cat([ends, mean, spread], dim=1)
        found = {
            "outline": mean + spread * self.outline,
            "roughness": spread * self.roughness,
            "summary": summary,
            "size": size,
            "shape": self.outline,
            "grain": (self.texture.abs() + 1e-3).log(),
            "texture": (spread * self.texture.abs() + 1e-3).log(),
            "timing": torch.cat([self.timing, size], dim=1),
            # The cube root of a power is nearly normal, where its logarithm has a long lower tail.
            "spectrum": (spread.square() * self.power).clamp(min=1e-8) ** (1 / 3),
        }
        if mean.shape[2] == 1:
            return found
        joint = torch.cat([summary, size], dim=1)
        return found | {"joint": joint, "correlation": self.correlation}


def frame_rows(rows: int) -> int:
    """Return the length of the frames whose spectra are averaged, for curves of `rows`."""
    return min(rows, max(SHORTEST_FRAME, min(LONGEST_FRAME, rows // 4)))


def _power(shape: Tensor) -> Tensor:
    """Welch's method, with the Fourier transform as a matrix product, which every runtime has."""
    rows, frame = shape.shape[1], frame_rows(shape.shape[1])
    starts = np.linspace(0, rows - frame, math.ceil(2 * rows / frame) - 1).round().astype(np.int64)
    frames = shape.transpose(1, 2)[:, :, torch.from_numpy(starts[:, None] + np.arange(frame))]
    angles = 2 * np.pi / frame * np.outer(np.arange(frame), np.arange(1, max(1, frame // 2) + 1))
    waves = np.hanning(frame + 2)[1:-1, None] * np.hstack([np.cos(angles), np.sin(angles)])
    waves -= waves.mean(axis=0)  # As if each frame's own mean were taken out.
    squares = (frames @ torch.from_numpy(waves.astype(np.float32)).to(shape.device)).square()
    cosines, sines = squares.mean(dim=2).chunk(2, dim=2)
    return ((cosines + sines) / frame).transpose(1, 2)


def _timing(outline: Tensor) -> Tensor:
    coarse = outline[:, torch.from_numpy(stretches(outline.shape[1], 64))].mean(dim=2)
    slopes = coarse - torch.cat([coarse[:, :1], coarse[:, :-1]], dim=1)
    place = torch.linspace(0, 1, coarse.shape[1], device=outline.device)[:, None]
    # The constant spreads the weight evenly if a curve has no fall, say, but for rounding.
    weights = torch.stack([coarse, -coarse, slopes, -slopes], dim=1).clamp(min=0).square() + 1e-6
    weights = weights / weights.sum(dim=2, keepdim=True)
    centres = (weights * place).sum(dim=2)
    widths = (weights * (place - centres[:, :, None]).square()).sum(dim=2).sqrt()
    return torch.cat([centres, widths], dim=1)


def _correlation(shape: Tensor) -> Tensor:
    """Of each channel with the ones that follow it, starting again after the last."""
    rows, channels = shape.shape[1:]
    steps = np.arange(1, min(channels, MOST_PARTNERS + 1))
    partners = torch.from_numpy((np.arange(channels) + steps[:, None]) % channels)
    return (shape.transpose(1, 2) @ shape)[:, partners, torch.arange(channels)] / rows
