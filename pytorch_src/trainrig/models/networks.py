"""The plain networks: a perceptron for columns, and convolutions for curves, images and scans."""

from collections.abc import Sequence
from typing import Annotated, Literal

import pydantic
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from trainrig.errors import ConfigError

Dropout = Annotated[float, pydantic.Field(ge=0, lt=1)]
_THREE = pydantic.Field(min_length=3, max_length=3)
Stride = Annotated[list[Literal[1, 2]], _THREE]
Kernel = Annotated[list[Literal[1, 3, 5]], _THREE]


class MLP(nn.Module):
    """A multilayer perceptron over all of its inputs, flattened and joined."""

    def __init__(
        self,
        in_features: PositiveInt,
        out_features: PositiveInt,
        hidden: Sequence[PositiveInt] = (128, 128),
        dropout: Dropout = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in hidden:
            layers.append(nn.Linear(in_features, width))
            layers += [nn.BatchNorm1d(width)] if batch_norm else []
            layers.append(nn.SiLU())
            layers += [nn.Dropout(dropout)] if dropout else []
            in_features = width
        self.layers = nn.Sequential(*layers, nn.Linear(in_features, out_features))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Any number of (batch, ...) tensors to (batch, out_features)."""
        flat = [values.flatten(1) for values in inputs]
        return self.layers(flat[0] if len(flat) == 1 else torch.cat(flat, dim=1))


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
