"""The level, the trend and the spectrum of a window, for each of its channels.

None of them depends on where in a cycle the window happens to start. Each function takes windows
as (batch, channels, steps), and returns (batch, channels, features).
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

MOST_BANDS = 24
STEPS_PER_BAND = 16
"""A window has a band for this many of its steps, since the power of a narrow band is noisy."""


def level(windows: Tensor) -> Tensor:
    """Return the mean, the standard deviation, the lowest, the highest and the last value."""
    mean = windows.mean(dim=2)
    deviation = (windows - mean[..., None]).square().mean(dim=2).sqrt()
    parts = [mean, deviation, windows.amin(dim=2), windows.amax(dim=2), windows[..., -1]]
    return torch.stack(parts, dim=2)


def trend(windows: Tensor) -> Tensor:
    """Return the rise of the best straight line over the window, and its value at the end."""
    rise = _rise(windows)
    return torch.stack([rise, windows.mean(dim=2) + rise / 2], dim=2)


def spectrum(windows: Tensor, steps_per_band: int = STEPS_PER_BAND) -> Tensor:
    """Return the amplitude in each of `band_edges`, of what the straight line leaves.

    White noise gives about its standard deviation in every band.
    """
    steps = windows.shape[2]
    along = _along(windows)
    rest = windows - windows.mean(dim=2, keepdim=True) - _rise(windows)[..., None] * along
    taper = torch.cos(torch.pi * along * (steps - 1) / steps).square()
    tapered = rest * taper * taper.square().sum().rsqrt()
    powers = torch.view_as_real(torch.fft.rfft(tapered)).square().sum(dim=3)
    edges = band_edges(steps, steps_per_band)
    return torch.stack([powers[..., a:b].mean(dim=2) for a, b in pairwise(edges)], dim=2).sqrt()


def band_edges(steps: int, steps_per_band: int = STEPS_PER_BAND) -> list[int]:
    """Return where the bands meet, in cycles per window. Higher bands are wider."""
    bands, lowest = int(np.clip(steps // steps_per_band, 1, MOST_BANDS)), min(1, steps // 2)
    edges = lowest + (steps // 2 + 1 - lowest) * np.linspace(0, 1, bands + 1) ** 2
    return np.unique(np.ceil(edges - 1e-9).astype(int)).tolist()


def _along(windows: Tensor) -> Tensor:
    """Each step's place in the window, from -0.5 to 0.5."""
    return torch.linspace(-0.5, 0.5, windows.shape[2], dtype=windows.dtype, device=windows.device)


def _rise(windows: Tensor) -> Tensor:
    along = _along(windows)
    return ((windows - windows[..., :1]) * along).sum(dim=2) / along.square().sum()
