"""Banks of convolution kernels, and the features that they pool from a series.

A `KernelBank` has short random kernels. A `ShapeletBank` has stretches of training records, and
measures how close a series comes to each.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

TAPS = 9
GROUP_SIZE, SHAPELETS_OF_A_KIND = 64, 32
SMALL_GROUP_SIZE = 8
"""For the few kernels on levels, which in large groups would miss some of many channels."""
MOST_CHANNELS = 3
"""How many channels, or mixtures of channels, one kernel spans."""
RAMP_SHARE = 0.02
"""The share of a kernel's responses that lie on its threshold's ramp."""
MOST_NEAR = 0.2
"""At most this share of a record's windows count as near a shapelet."""
BLUR = 0.3
"""Noise in a shapelet, beside its own spread. So the model holds no record's true values."""
WHITE_NOISE = 0.01
"""Whitening takes this share of the windows' mean variance for noise, and stretches no further."""
CHUNK_VALUES, GPU_CHUNK_VALUES = 2**19, 2**24
"""Responses computed at a time: few enough for a processor's cache, or enough to busy a GPU."""
FEW_POSITIONS = 100
"""Rows shorter than this would leave a processor's vector units half empty."""

Kind = Literal["shape", "swing", "level"]
"""What a kernel sees of a window: its form alone, that and its size, or its values as they are."""
KINDS: tuple[Kind, ...] = get_args(Kind)
STATISTICS = ("share", "peak", "place")
SHAPELET_STATISTICS = ("distance", "closeness")


class Bank(nn.Module, ABC):
    """Groups of `width` kernels. A group shares its windows: their dilation and their channels.

    `numbers` says which of all the groups these are, so that they differ from another bank's.
    `level` is how often the series is `smoothed` for them. If `whitened`, half of the groups see
    their windows with all directions equally strong, where a curve's slope would drown its detail.
    """

    def __init__(
        self,
        dilations: list[int],
        numbers: list[int],
        *,
        width: int,
        taps: int,
        channels: int,
        steps: int,
        positions: int,
        level: int,
        whitened: bool,
    ) -> None:
        super().__init__()
        self.numbers, self.width, self.level = numbers, width, level
        self.span = min(channels, MOST_CHANNELS)
        # Both change the rounding, which runs that were stored without whitening must repeat.
        self.chunk_values = CHUNK_VALUES if whitened else CHUNK_VALUES // 2
        self.has_kernels_last = whitened and positions < FEW_POSITIONS
        self.whitening: Tensor | None
        unchanged = torch.eye(self.span * taps).repeat(len(numbers), 1, 1)
        self.register_buffer("whitening", unchanged if whitened else None)
        self.mixing: Tensor
        self.floor: Tensor
        self.register_buffer("mixing", torch.zeros(len(numbers), self.span, 2 * channels))
        self.register_buffer("floor", torch.ones(len(numbers), 1, 1))

        # Every other group keeps its windows inside the series. The rest read 0 beyond it.
        dilation, number = torch.tensor(dilations)[:, None], torch.tensor(numbers)[:, None]
        margin = (dilation * (taps // 2) * (number % 2)).clamp(max=3 * steps // 8)
        # Where positions are fewer than steps, each group reads other ones.
        sevenths = 7 * torch.arange(positions) + 3 * number % 7
        centres = margin + (steps - 2 * margin) * sevenths // (7 * positions)
        offsets = dilation * (torch.arange(taps) - taps // 2)
        self.centres: Tensor
        self.offsets: Tensor
        self.register_buffer("centres", centres[:, None], persistent=False)
        self.register_buffer("offsets", offsets[:, :, None], persistent=False)

    @property
    def kernel_count(self) -> int:
        return len(self.numbers) * self.width

    def forward(self, series: Tensor) -> Tensor:
        """(batch, 2 * channels, steps) to (batch, statistics, kernels)."""
        if torch.compiler.is_exporting():
            return self._pool(series, slice(None), None)
        per_group, count = self.width * self.centres.shape[-1], len(self.numbers)
        most = GPU_CHUNK_VALUES if series.is_cuda else self.chunk_values
        groups = max(1, min(count, most // per_group // 2))
        chunks = series.detach().split(max(1, most // (per_group * groups)))
        # Fresh memory for each chunk would cost more in page faults than all the arithmetic.
        room = series.new_empty(len(chunks[0]) * groups * per_group)
        parts = (slice(first, first + groups) for first in range(0, count, groups))
        found = [torch.cat([self._pool(chunk, at, room) for chunk in chunks]) for at in parts]
        return torch.cat(found, dim=2)

    @abstractmethod
    def fit(self, sample: Tensor) -> None:
        """Draw the kernels to suit `sample`, which is as `forward` takes it."""

    @abstractmethod
    def _pool(self, series: Tensor, at: slice, room: Tensor | None) -> Tensor:
        """The features of the groups `at`. Their responses may be put in `room`."""

    def _windows(self, series: Tensor, at: slice) -> Tensor:
        """(batch, groups, span, taps, positions)"""
        mixed = nn.functional.pad(self.mixing[at] @ series[:, None], (1, 1))
        steps = (self.centres[at] + self.offsets[at] + 1).clamp(0, series.shape[2] + 1)
        index = steps.flatten(1)[None, :, None].expand(mixed.shape[0], -1, mixed.shape[2], -1)
        return mixed.gather(3, index).unflatten(3, (self.offsets.shape[1], -1))

    def _swings(self, windows: Tensor, at: slice) -> Tensor:
        """Windows less their means, as (batch, groups, span * taps, positions)."""
        swings = (windows - windows.mean(dim=3, keepdim=True)).flatten(2, 3)
        return swings if self.whitening is None else self.whitening[at] @ swings

    def _responses(self, kernels: Tensor, windows: Tensor, room: Tensor | None) -> Tensor:
        """(batch, groups, kernels, positions), whichever of the last two is last in memory."""
        left, right = (windows.mT, kernels.mT) if self.has_kernels_last else (kernels, windows)
        if room is None:
            product = left @ right
        else:
            shape = torch.Size([*windows.shape[:2], left.shape[-2], right.shape[-1]])
            product = torch.matmul(left, right, out=room[: shape.numel()].view(shape))
        return product.mT if self.has_kernels_last else product

    def _draw_windows(self, sample: Tensor, group: int, of_changes: bool) -> None:
        """Choose a group's channels, and fit its whitening."""
        self._draw_channels(group, of_changes)
        number, at = self.numbers[group], slice(group, group + 1)
        if self.whitening is not None and (number + number // 4) % 2:
            self.whitening[group] = torch.eye(self.whitening.shape[1])
            swings = self._swings(self._windows(sample[:32], at), at)[:, 0]
            values, vectors = torch.linalg.eigh((swings @ swings.mT).double().mean(dim=0))
            shares = values.clamp(min=0) / values.mean().clamp(min=1e-12)
            self.whitening[group] = vectors * (shares + WHITE_NOISE).rsqrt() @ vectors.T

    def _draw_channels(self, group: int, of_changes: bool) -> None:
        """Where there are many channels, each row of a kernel reads a mixture."""
        channels = self.mixing.shape[2] // 2
        first = channels if of_changes else 0
        self.mixing[group] = 0
        rows = int(torch.randint(self.span, ())) + 1
        mixed = int(torch.randint(max(1, channels // 6), ())) + 1
        for row, chosen in enumerate(torch.randperm(channels)[: rows * mixed].split(mixed)):
            self.mixing[group, row, first + chosen] = torch.randint(2, chosen.shape) * 2.0 - 1

    def _fit_floor(self, group: int, sizes: Tensor) -> None:
        """Without a floor, the noise of a flat stretch would be blown up to a shape's full size."""
        typical = sizes.median().clamp(min=1e-4 * float(sizes.mean()))
        self.floor[group] = (0.01 * typical).clamp(min=1e-7)


class KernelBank(Bank):
    """Random kernels of one `kind`. Half of the groups look at the changes from step to step.

    Each kernel gives the `STATISTICS` of its responses: the share above a threshold, the largest,
    and the share weighted by a wave along the series. The threshold is a short ramp and not a
    step, so that rounding cannot flip a feature.
    """

    def __init__(self, kind: Kind, dilations: list[int], numbers: list[int], **layout: Any) -> None:
        super().__init__(dilations, numbers, taps=TAPS, **layout)
        self.kind, groups, positions = kind, len(numbers), self.centres.shape[-1]
        self.weight: Tensor
        self.bias: Tensor
        self.register_buffer("weight", torch.zeros(groups, self.width, self.span * TAPS))
        self.register_buffer("bias", torch.zeros(groups, self.width, 1))
        along = (torch.arange(positions) + 0.5) / positions
        wave = torch.cos(math.pi * along * (torch.tensor(numbers)[:, None] % 3 + 1))
        self.pooling: Tensor
        pooling = torch.stack([torch.ones_like(wave), wave], dim=1) / positions
        self.register_buffer("pooling", pooling, persistent=False)

    def fit(self, sample: Tensor) -> None:
        for group, number in enumerate(self.numbers):
            self._draw_windows(sample, group, self.kind != "level" and number // 2 % 2 == 1)
            windows = self._seen(sample, slice(group, group + 1))[:, 0]
            if self.kind == "shape":
                sizes = windows.square().sum(dim=1, keepdim=True)
                self._fit_floor(group, sizes)
                windows = windows * (sizes + self.floor[group]).rsqrt()
            self._draw_kernels(group, windows)

    def _pool(self, series: Tensor, at: slice, room: Tensor | None) -> Tensor:
        windows = self._seen(series, at)
        if self.kind == "shape":
            windows = windows * (windows.square().sum(2, keepdim=True) + self.floor[at]).rsqrt()
        responses = self._responses(self.weight[at], windows, room)
        peak = responses.amax(dim=3)
        above = responses.add_(self.bias[at]).clamp_(0, 1)
        share, place = (self.pooling[at] @ above.mT).unbind(dim=2)
        return torch.stack([share, peak, place], dim=1).flatten(2)

    def _seen(self, series: Tensor, at: slice) -> Tensor:
        """(batch, groups, span * taps, positions)"""
        windows = self._windows(series, at)
        return windows.flatten(2, 3) if self.kind == "level" else self._swings(windows, at)

    def _draw_kernels(self, group: int, windows: Tensor) -> None:
        """Each threshold is a random quantile of its kernel's responses to one random record."""
        count, _, positions = windows.shape
        each = torch.arange(self.width)
        weight = torch.randn_like(self.weight[group])
        if self.kind == "shape":  # Half are windows of the data, as shapelets are.
            found = windows[
                torch.randint(count, each.shape), :, torch.randint(positions, each.shape)
            ]
            weight[::2] = 0.01 * weight[::2] + found[::2]
        elif self.kind == "level":
            weight += 2 * torch.randn(self.width, self.span).repeat_interleave(TAPS, 1)
        responses = (weight[:, None] @ windows[torch.randint(count, each.shape)])[:, 0]
        ordered = responses.sort(dim=1).values
        shares = torch.rand(self.width) + RAMP_SHARE * torch.tensor([-0.5, 0, 0.5])[:, None]
        low, middle, high = ordered[each, (shares.clamp(0, 1) * (positions - 1)).round().long()]
        spread = (weight @ windows[:16]).std(dim=(0, 2), correction=0)
        width = (high - low).maximum(1e-3 * spread).clamp(min=1e-4)
        self.weight[group] = weight / width[:, None]
        self.bias[group, :, 0] = 0.5 - middle / width


class ShapeletBank(Bank):
    """Windows of training records, of each kind. A third of the groups look at the changes.

    Each shapelet gives its `distance` from the series' nearest window, and the `closeness` of all
    windows: how far, on average, they lie within a radius. Both are roots, raised by a floor since
    a root would magnify rounding near 0.
    """

    def __init__(self, dilations: list[int], numbers: list[int], **layout: Any) -> None:
        super().__init__(dilations, numbers, width=SHAPELETS_OF_A_KIND, **layout)
        each = len(KINDS), len(numbers), self.width
        self.shapelets: Tensor
        self.radii: Tensor
        self.units: Tensor
        self.register_buffer("shapelets", torch.zeros(*each, self.span * self.offsets.shape[1]))
        self.register_buffer("radii", torch.zeros(*each))
        self.register_buffer("units", torch.ones(len(SHAPELET_STATISTICS), *each))

    def fit(self, sample: Tensor) -> None:
        """Draw the shapelets from `sample`. A radius takes in a few windows of one record."""
        each = torch.arange(self.width)
        for group, number in enumerate(self.numbers):
            at = slice(group, group + 1)
            self._draw_windows(sample, group, of_changes=number % 3 == 2)
            raw = self._windows(sample, at)
            swings = self._swings(raw, at).unflatten(2, (self.span, -1))
            self._fit_floor(group, swings.square().sum(dim=(2, 3)))
            for kind, (windows, sizes) in enumerate(self._seen(raw, at)):
                count, _, _, positions = windows.shape
                record, other = torch.randint(count, (2, self.width))
                found = windows[record, 0, :, torch.randint(positions, each.shape)]
                rows = found.unflatten(1, (self.span, -1))
                found += (BLUR * rows.std(2, keepdim=True) * torch.randn_like(rows)).flatten(1)
                size = found.square().sum(dim=1, keepdim=True)
                squares = size + (sizes[other, 0] - 2 * found[:, None] @ windows[other, 0])[:, 0]
                rank = (MOST_NEAR * torch.rand(self.width) * (positions - 1)).round().long()
                self.shapelets[kind, group] = found
                self.radii[kind, group] = squares.sort(dim=1).values[each, rank]
                typical = self._measure(windows[:16], sizes[:16], kind, at, None).mean(dim=0)[:, 0]
                self.units[:, kind, group] = (0.01 * typical).maximum(1e-4 * size.T + 1e-9)

    def _pool(self, series: Tensor, at: slice, room: Tensor | None) -> Tensor:
        seen = enumerate(self._seen(self._windows(series, at), at))
        found = torch.stack([self._measure(*windows, kind, at, room) for kind, windows in seen], 2)
        return (1 + found / self.units[:, :, at]).sqrt().flatten(3).flatten(1, 2)

    def _seen(self, raw: Tensor, at: slice) -> list[tuple[Tensor, Tensor]]:
        """Each kind's windows, as (batch, groups, span * taps, positions), and squared sizes."""
        means = raw.mean(dim=3, keepdim=True)
        swings = (raw - means).flatten(2, 3)
        sizes = swings.square().sum(dim=2, keepdim=True)
        level = raw.flatten(2, 3), sizes + raw.shape[3] * means.square().sum(dim=2)
        if self.whitening is not None:
            swings = self.whitening[at] @ swings
            sizes = swings.square().sum(dim=2, keepdim=True)
        floored = sizes + self.floor[at]
        return [(swings * floored.rsqrt(), sizes / floored), (swings, sizes), level]

    def _measure(
        self, windows: Tensor, sizes: Tensor, kind: int, at: slice, room: Tensor | None
    ) -> Tensor:
        """(batch, statistics, groups, shapelets), in squared distances."""
        shapelets, radii = self.shapelets[kind, at], self.radii[kind, at]
        within = self._responses(2 * shapelets, windows, room).sub_(sizes)
        within = within.add_((radii - shapelets.square().sum(dim=2))[..., None])
        distance = (radii - within.amax(dim=3)).clamp(min=0)
        return torch.stack([distance, within.clamp_(min=0).mean(dim=3)], dim=1)


def smoothed(series: Tensor, level: int) -> Tensor:
    """Average each step with those `2**level` away. Level by level, this halves the bandwidth."""
    steps = torch.arange(series.shape[2], device=series.device)
    before, after = ((steps + by).clamp(0, len(steps) - 1) for by in (-(2**level), 2**level))
    return 0.5 * series + 0.25 * (series.index_select(2, before) + series.index_select(2, after))


def with_changes(series: Tensor) -> Tensor:
    """Add to (batch, channels, steps) each channel's change from the step before."""
    changes = series[:, :, 1:] - series[:, :, :-1]
    return torch.cat([series, torch.cat([changes[:, :, :1], changes], dim=2)], dim=1)


def kernel_banks(
    kind: Kind, kernels: int, channels: int, steps: int, most_positions: int, whitened: bool
) -> list[KernelBank]:
    """Banks with about that many kernels in all.

    Whitening would stretch the noise between the taps, so with it the series is smoothed. Without,
    a wider kernel is merely read at fewer positions. Those strides are odd, so as not to keep
    meeting one phase of a signal that alternates.
    """
    is_spread = whitened and kind == "level" and channels > MOST_CHANNELS
    width = SMALL_GROUP_SIZE if is_spread else GROUP_SIZE
    dilations = _dilations(kernels / width, TAPS, steps)
    bank = partial(KernelBank, kind, width=width, channels=channels, steps=steps)
    if whitened:
        positions = partial(_positions, steps, 128, most_positions)
        return [
            bank(own, numbers, level=level, positions=positions(level), whitened=kind != "level")
            for level, own, numbers in _by_level(dilations, above=0)
        ]
    by_positions: dict[int, list[int]] = {}
    for dilation in dilations:
        stride = 1 if dilation < 8 else 3 if dilation < 32 else 7
        count = min(max(steps // stride, min(steps, 128)), most_positions)
        by_positions.setdefault(count, []).append(dilation)
    return [
        bank(own, list(range(len(own))), level=0, positions=count, whitened=False)
        for count, own in by_positions.items()
    ]


def shapelet_banks(
    shapelets: int, taps: int, channels: int, steps: int, most_positions: int, whitened: bool
) -> list[ShapeletBank]:
    """Banks with about that many shapelets in all."""
    dilations = _dilations(shapelets / (len(KINDS) * SHAPELETS_OF_A_KIND), taps, steps)
    bank = partial(ShapeletBank, taps=taps, channels=channels, steps=steps, whitened=whitened)
    return [
        bank(own, numbers, level=level, positions=_positions(steps, 64, most_positions, level))
        for level, own, numbers in _by_level(dilations, above=1)
    ]


def _by_level(dilations: list[int], above: int) -> Iterator[tuple[int, list[int], list[int]]]:
    """Yield how often a series is `smoothed`, with the dilations and numbers of the groups for it.

    That is about as far as their taps are apart, so that what lies between the taps is not missed
    and does not pass for a shape. It is one of three levels, up to `above` beyond their dilation's.
    """
    by_level: dict[int, list[int]] = {}
    for number, dilation in enumerate(dilations):
        level = int(math.log2(dilation)) + above - 2 + (number + number // 3) % 3
        by_level.setdefault(max(0, level), []).append(number)
    for level, numbers in sorted(by_level.items()):
        yield level, [dilations[number] for number in numbers], numbers


def _positions(steps: int, fewest: int, most: int, level: int) -> int:
    """A smoother series is read at fewer positions."""
    return min(max(steps >> max(level - 1, 0), min(steps, fewest)), most)


def _dilations(groups: float, taps: int, steps: int) -> list[int]:
    """They go evenly, on a log scale, from 1 to what spans the whole series."""
    count, widest = max(2, round(groups)), max((steps - 1) / (taps - 1), 1)
    return [int(widest ** (group / (count - 1)) + 1e-6) for group in range(count)]
