"""A model that looks only at how strong each frequency is."""

import torch
from torch import Tensor, nn


class SpectrumNet(nn.Module):
    """trainrig fills in `in_channels` and `out_features`, since the constructor names them."""

    def __init__(self, in_channels: int, out_features: int, bands: int = 16) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool1d(bands)
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(in_channels * bands, 32),
            nn.ReLU(),
            nn.Linear(32, out_features),
        )

    def forward(self, series: Tensor) -> Tensor:
        """(batch, channels, length), already scaled, to (batch, classes)."""
        return self.head(self.pool(torch.fft.rfft(series).abs().log1p()))
