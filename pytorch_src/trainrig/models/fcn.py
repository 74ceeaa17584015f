from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from trainrig.errors import ConfigError
from trainrig.models.mlp import Dropout


class FCN(nn.Module):
    """Convolutions, each with batch normalisation, then the mean over all positions.

    This is the time-series baseline of Wang, Yan and Oates (2017). Several series are joined as
    channels, and table columns join the pooled features. With `dims=2` it takes images.
    """

    def __init__(
        self,
        in_channels: NonNegativeInt,
        out_features: PositiveInt,
        in_features: NonNegativeInt = 0,
        dims: Literal[1, 2] = 1,
        channels: Sequence[PositiveInt] = (64, 128, 64),
        kernels: Sequence[PositiveInt] = (9, 5, 3),
        dropout: Dropout = 0.0,
    ) -> None:
        super().__init__()
        if not in_channels:
            raise ValueError("it needs a series or an image among its inputs. Try model=mlp.")
        if not channels or len(channels) != len(kernels) or any(k % 2 == 0 for k in kernels):
            raise ValueError("give one odd size in `kernels` for each of `channels`.")
        convolution = nn.Conv1d if dims == 1 else nn.Conv2d
        self.convolutions = nn.ModuleList(
            convolution(before, after, kernel, padding=kernel // 2, bias=False)
            for before, after, kernel in zip(
                [in_channels, *channels], channels, kernels, strict=False
            )
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in channels)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(channels[-1] + in_features, out_features)

    def forward(self, *inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, channels, *positions) and (batch, features) to (batch, out_features).

        Positions where `mask`, of shape (batch, *positions), is False count for nothing.
        """
        series = [values for values in inputs if values.ndim > 2]
        if len({values.shape[2:] for values in series}) > 1:
            raise ConfigError("FCN needs series of one length.", "data_loader.args.length")
        x = torch.cat(series, dim=1)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = _normalised(norm, convolution(x), mask).relu()
        positions = x[0, 0].numel() if mask is None else mask.flatten(1).sum(1, True).clamp(min=1)
        pooled = self.dropout(x.flatten(2).sum(dim=2) / positions)
        return self.head(torch.cat([pooled, *(v for v in inputs if v.ndim == 2)], dim=1))


def _normalised(norm: nn.Module, x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return norm(x.flatten(2)).view(x.shape)
    if not norm.training:
        return norm(x.flatten(2)).view(x.shape) * mask[:, None]
    by_position = x.movedim(1, -1)
    normalised = torch.zeros_like(by_position)
    normalised[mask] = norm(by_position[mask])
    return normalised.movedim(-1, 1)
