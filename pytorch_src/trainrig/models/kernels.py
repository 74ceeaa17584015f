"""Banks of random convolution kernels, and the features that they pool from a series."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

TAPS = 9
GROUP_SIZE = 64
MOST_CHANNELS = 3
"""How many channels, or mixtures of channels, one kernel spans."""
RAMP_SHARE = 0.02
"""The share of a kernel's responses that lie on its threshold's ramp."""
CHUNK_VALUES = 2**18
"""Responses computed at a time, so that they stay in the processor's cache."""

Kind = Literal["shape", "swing", "level"]
"""What a kernel sees of a window: its form alone, that and its size, or its values as they are."""
STATISTICS = ("share", "peak", "place")


class KernelBank(nn.Module):
    """Groups of kernels of one `kind`. A group shares a dilation and its channels.

    Each kernel gives the `STATISTICS` of its responses: the share above a threshold, the largest,
    and the share weighted by a wave along the series. The threshold is a short ramp and not a
    step, so that rounding cannot flip a feature.
    """

    def __init__(
        self, kind: Kind, dilations: list[int], channels: int, steps: int, positions: int
    ) -> None:
        super().__init__()
        self.kind, groups, span = kind, len(dilations), min(channels, MOST_CHANNELS)
        self.mixing: Tensor
        self.weight: Tensor
        self.bias: Tensor
        self.floor: Tensor
        self.register_buffer("mixing", torch.zeros(groups, span, 2 * channels))
        self.register_buffer("weight", torch.zeros(groups, GROUP_SIZE, span * TAPS))
        self.register_buffer("bias", torch.zeros(groups, GROUP_SIZE, 1))
        self.register_buffer("floor", torch.ones(groups, 1, 1))

        # Every other group keeps its windows inside the series. The rest read 0 beyond it.
        reach = torch.tensor(dilations)[:, None] * (TAPS // 2)
        margin = (reach * (torch.arange(groups)[:, None] % 2)).clamp(max=3 * steps // 8)
        # Where positions are fewer than steps, each group reads other ones.
        sevenths = 7 * torch.arange(positions) + 3 * torch.arange(groups)[:, None] % 7
        centres = margin + (steps - 2 * margin) * sevenths // (7 * positions)
        offsets = torch.tensor(dilations)[:, None] * (torch.arange(TAPS) - TAPS // 2)
        self.centres: Tensor
        self.offsets: Tensor
        self.register_buffer("centres", centres[:, None], persistent=False)
        self.register_buffer("offsets", offsets[:, :, None], persistent=False)
        along = (torch.arange(positions) + 0.5) / positions
        wave = torch.cos(math.pi * along * (torch.arange(groups)[:, None] % 3 + 1))
        self.pooling: Tensor
        pooling = torch.stack([torch.ones_like(wave), wave], dim=1) / positions
        self.register_buffer("pooling", pooling, persistent=False)

    @property
    def kernel_count(self) -> int:
        return len(self.weight) * GROUP_SIZE

    def fit(self, sample: Tensor) -> None:
        """Draw the kernels, and set their thresholds by `sample`, as `with_changes` gives it."""
        for group in range(len(self.weight)):
            self._draw_channels(group)
            windows = self._windows(sample, slice(group, group + 1))[:, 0]
            if self.kind == "shape":
                sizes = windows.square().sum(dim=1, keepdim=True)
                # Without a floor, the noise of a flat stretch would be blown up to full size.
                typical = sizes.median().clamp(min=1e-4 * float(sizes.mean()))
                self.floor[group] = (0.01 * typical).clamp(min=1e-7)
                windows = windows * (sizes + self.floor[group]).rsqrt()
            self._draw_kernels(group, windows)

    def forward(self, series: Tensor) -> Tensor:
        """(batch, 2 * channels, steps) to (batch, statistics, kernels)."""
        if torch.compiler.is_exporting():
            return self._pool(series, slice(None))
        per_group = GROUP_SIZE * self.centres.shape[-1]
        groups = max(1, min(len(self.weight), CHUNK_VALUES // per_group // 2))
        chunks = series.detach().split(max(1, CHUNK_VALUES // (per_group * groups)))
        parts = (slice(first, first + groups) for first in range(0, len(self.weight), groups))
        # Fresh memory for each chunk would cost more in page faults than all the arithmetic.
        room = series.new_empty(len(chunks[0]) * groups * per_group)
        pooled = [torch.cat([self._pool(chunk, at, room) for chunk in chunks]) for at in parts]
        return torch.cat(pooled, dim=2)

    def _pool(self, series: Tensor, at: slice, room: Tensor | None = None) -> Tensor:
        windows = self._windows(series, at)
        if self.kind == "shape":
            windows = windows * (windows.square().sum(2, keepdim=True) + self.floor[at]).rsqrt()
        if room is None:
            responses = self.weight[at] @ windows
        else:
            shape = torch.Size([*windows.shape[:2], GROUP_SIZE, windows.shape[3]])
            responses = torch.matmul(
                self.weight[at], windows, out=room[: shape.numel()].view(shape)
            )
        peak = responses.amax(dim=3)
        above = responses.add_(self.bias[at]).clamp_(0, 1)
        share, place = (self.pooling[at] @ above.mT).unbind(dim=2)
        return torch.stack([share, peak, place], dim=1).flatten(2)

    def _windows(self, series: Tensor, at: slice) -> Tensor:
        """(batch, groups, span * taps, positions)"""
        mixed = nn.functional.pad(self.mixing[at] @ series[:, None], (1, 1))
        steps = (self.centres[at] + self.offsets[at] + 1).clamp(0, series.shape[2] + 1)
        index = steps.flatten(1)[None, :, None].expand(mixed.shape[0], -1, mixed.shape[2], -1)
        windows = mixed.gather(3, index).unflatten(3, (TAPS, -1))
        if self.kind != "level":
            windows = windows - windows.mean(dim=3, keepdim=True)
        return windows.flatten(2, 3)

    def _draw_channels(self, group: int) -> None:
        """Half of the groups look at the changes from step to step. Many channels are mixed."""
        span, channels = self.mixing.shape[1], self.mixing.shape[2] // 2
        first = channels if self.kind != "level" and group // 2 % 2 else 0
        self.mixing[group] = 0
        rows = int(torch.randint(span, ())) + 1
        mixed = int(torch.randint(max(1, channels // 6), ())) + 1
        for row, chosen in enumerate(torch.randperm(channels)[: rows * mixed].split(mixed)):
            self.mixing[group, row, first + chosen] = torch.randint(2, chosen.shape) * 2.0 - 1

    def _draw_kernels(self, group: int, windows: Tensor) -> None:
        """Each threshold is a random quantile of its kernel's responses to one random record."""
        count, _, positions = windows.shape
        each = torch.arange(GROUP_SIZE)
        weight = torch.randn_like(self.weight[group])
        if self.kind == "shape":  # Half are windows of the data, as shapelets are.
            found = windows[
                torch.randint(count, each.shape), :, torch.randint(positions, each.shape)
            ]
            weight[::2] = 0.01 * weight[::2] + found[::2]
        elif self.kind == "level":
            weight += 2 * torch.randn(GROUP_SIZE, self.mixing.shape[1]).repeat_interleave(TAPS, 1)
        responses = (weight[:, None] @ windows[torch.randint(count, each.shape)])[:, 0]
        ordered = responses.sort(dim=1).values
        shares = torch.rand(GROUP_SIZE) + RAMP_SHARE * torch.tensor([-0.5, 0, 0.5])[:, None]
        low, middle, high = ordered[each, (shares.clamp(0, 1) * (positions - 1)).round().long()]
        spread = (weight @ windows[:16]).std(dim=(0, 2), correction=0)
        width = (high - low).maximum(1e-3 * spread).clamp(min=1e-4)
        self.weight[group] = weight / width[:, None]
        self.bias[group, :, 0] = 0.5 - middle / width


def with_changes(series: Tensor) -> Tensor:
    """Add to (batch, channels, steps) each channel's change from the step before."""
    changes = series[:, :, 1:] - series[:, :, :-1]
    return torch.cat([series, torch.cat([changes[:, :, :1], changes], dim=2)], dim=1)


def kernel_banks(
    kind: Kind, kernels: int, channels: int, steps: int, most_positions: int
) -> list[KernelBank]:
    """Banks whose dilations go evenly, on a log scale, from 1 to the whole series.

    A wider kernel's response changes more slowly, so it is read at fewer positions. The strides
    are odd, so as not to keep meeting one phase of a signal that alternates.
    """
    groups, widest = max(2, round(kernels / GROUP_SIZE)), max((steps - 1) / (TAPS - 1), 1)
    by_positions: dict[int, list[int]] = {}
    for group in range(groups):
        dilation = int(widest ** (group / (groups - 1)) + 1e-6)
        stride = 1 if dilation < 8 else 3 if dilation < 32 else 7
        positions = min(max(steps // stride, min(steps, 128)), most_positions)
        by_positions.setdefault(positions, []).append(dilation)
    return [KernelBank(kind, d, channels, steps, count) for count, d in by_positions.items()]
