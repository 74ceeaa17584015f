"""MONAI's UNet, sized by the data."""

import math
from collections.abc import Sequence
from typing import Literal

from monai.networks import nets
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from trainrig.errors import ConfigError
from trainrig.models.networks import Dropout


class UNet(nn.Module):
    """A 3-D UNet, which halves the window between each two of `channels`."""

    def __init__(
        self,
        in_channels: PositiveInt,
        out_features: PositiveInt,
        channels: Sequence[PositiveInt] = (32, 48, 64),
        num_res_units: NonNegativeInt = 0,
        norm: Literal["instance", "batch"] | None = None,
        dropout: Dropout = 0.0,
    ) -> None:
        super().__init__()
        strides = [2] * (len(channels) - 1)
        self.reduction = math.prod(strides)
        self.net = nets.UNet(
            spatial_dims=3,
            in_channels=in_channels,
            out_channels=out_features,
            channels=channels,
            strides=strides,
            num_res_units=num_res_units,
            norm=norm,
            dropout=dropout,
        )

    def forward(self, images: Tensor) -> Tensor:
        """(batch, in_channels, i, j, k) to logits of shape (batch, out_features, i, j, k)."""
        if any(size % self.reduction for size in images.shape[2:]):
            raise ConfigError(
                f"this UNet needs multiples of {self.reduction}, not {tuple(images.shape[2:])}.",
                "data_loader.args.window",
            )
        return self.net(images)
