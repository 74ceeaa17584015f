"""A 3-D U-Net whose strides and kernels can follow the shape of the voxels."""

from collections.abc import Sequence
from typing import Annotated, Literal

import pydantic
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from trainrig.errors import ConfigError

_THREE = pydantic.Field(min_length=3, max_length=3)
Stride = Annotated[list[Literal[1, 2]], _THREE]
Kernel = Annotated[list[Literal[1, 3, 5]], _THREE]


class ResidualUNet(nn.Module):
    """A U-Net with instance norm and added skips, for windows of any size.

    There is a level for each of `channels`. `strides` has one entry for each step down, and
    `kernels` one for each level; by default they are 2 and 3 on every axis. The first level
    costs most, so it has one convolution on either side where the others have a residual one too.
    """

    def __init__(
        self,
        in_channels: PositiveInt,
        out_features: PositiveInt,
        channels: Annotated[list[PositiveInt], pydantic.Field(min_length=1)] = [16, 32, 64, 128],  # noqa: B006
        strides: list[Stride] | None = None,
        kernels: list[Kernel] | None = None,
    ) -> None:
        super().__init__()
        levels = len(channels)
        strides = [[2, 2, 2]] * (levels - 1) if strides is None else strides
        kernels = [[3, 3, 3]] * levels if kernels is None else kernels
        if (len(strides), len(kernels)) != (levels - 1, levels):
            raise ConfigError(
                f"{levels} levels need {levels - 1} strides and {levels} kernels, not "
                f"{len(strides)} and {len(kernels)}.",
                "model.args.channels",
            )
        self.stem = _Convolution(in_channels, channels[0], kernels[0])
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, stride in enumerate(strides):
            narrow, wide, kernel = channels[level], channels[level + 1], kernels[level + 1]
            blocks = [_Residual(wide, wide, kernel) for _ in range(2 if level else 1)]
            self.down.append(nn.Sequential(_Convolution(narrow, wide, kernel, stride), *blocks))
            self.up.append(nn.ConvTranspose3d(wide, narrow, stride, stride, bias=False))  # type: ignore[arg-type]
            self.merge.append(_Convolution(narrow, narrow, kernels[level]))
        self.head = nn.Linear(channels[0], out_features)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, in_channels, i, j, k) to logits of shape (batch, out_features, i, j, k)."""
        skips = [self.stem(images)]
        for down in self.down:
            skips.append(down(skips[-1]))
        features = skips.pop()
        for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
            skip, features = skips.pop(), up(features)
            if features.shape != skip.shape:  # An odd size was rounded up on the way down.
                features = features[..., *map(slice, skip.shape[2:])]
            features = merge(features + skip)
        return self.head(features.movedim(1, -1)).movedim(-1, 1).contiguous()


class _Convolution(nn.Module):
    """Convolution, instance norm and leaky ReLU, with the channels last in memory."""

    def __init__(
        self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int] = (1, 1, 1)
    ) -> None:
        super().__init__()
        self.stride, self.padding = list(stride), [size // 2 for size in kernel]
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *kernel))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)
        self.gain, self.bias = nn.Parameter(torch.ones(outputs)), nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Tensor) -> Tensor:
        # The weight's layout picks the kernel, which is up to twice as fast with channels last.
        weight = self.weight.to(memory_format=torch.channels_last_3d)
        features = functional.conv3d(features, weight, None, self.stride, self.padding)
        # torch's own instance norm would undo that layout, and its batch norm keeps it.
        each = [
            functional.batch_norm(one, None, None, self.gain, self.bias, training=True)
            for one in features.split(1)
        ]
        return functional.leaky_relu_(torch.cat(each))


class _Residual(_Convolution):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)
