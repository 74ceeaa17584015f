"""The fixed features of series, and of any table columns beside them."""

from collections.abc import Iterator, Mapping, Sequence
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.data.threads import side_by_side
from trainrig.models.base import Examples
from trainrig.models.columns import Columns
from trainrig.models.kernels import (
    KINDS,
    SHAPELET_STATISTICS,
    STATISTICS,
    Bank,
    Kind,
    kernel_banks,
    shapelet_banks,
    smoothed,
    with_changes,
)

KERNEL_SHARES: Mapping[Kind, float] = {"shape": 0.52, "swing": 0.36, "level": 0.12}
SAMPLE_RECORDS, SAMPLE_VALUES = 64, 2**23
MOST_VALUES = 512
REACH = 0.5
"""How far a feature may leave its training range, in widths of that. A distance has no limit of
its own, so a record unlike all others would get a wild prediction."""
SOFT_LIMIT = 2.0
"""In standard deviations. For classes, a kernel's far responses are squashed to within this, lest
one odd record decide its weight. A number needs them as they are."""
BINS, MOST_CATEGORIES = 8, 256
NOISE = {"share": 1e-3, "place": 1e-3, "peak": 0.05, "values": 1e-3, "table": 0.3}
NOISE |= dict.fromkeys(SHAPELET_STATISTICS, 0.03)
"""A feature that varies by less than this in training is damped, not stretched to variance 1."""


class SeriesFeatures(nn.Module):
    """Maps a `Model`'s inputs to (batch, count), in named families.

    These are each statistic of each kind of kernel and of shapelet, the series' own `values`
    averaged over short stretches, the `table`, and `products` of a table feature with any other.
    """

    def __init__(
        self,
        series: Sequence[Sequence[int]],
        columns: Sequence[int],
        *,
        kernels: int,
        shapelets: int,
        shapelet_taps: Sequence[int],
        positions: int,
        whitened: bool,
        squashed: bool,
        bounded: bool,
    ) -> None:
        super().__init__()
        channels = sum(shape[0] for shape in series)
        self.steps = max(2, *(shape[1] for shape in series))
        self.stretch = -(-self.steps // min(64, max(1, MOST_VALUES // channels)))
        extent = channels, self.steps, positions
        by_kind: dict[str, Sequence[Bank]] = {
            kind: kernel_banks(kind, round(share * kernels), *extent, whitened)
            for kind, share in KERNEL_SHARES.items()
        }
        self.banks = nn.ModuleDict({kind: nn.ModuleList(own) for kind, own in by_kind.items()})
        self.sizes: dict[str, int] = {
            f"{kind} {statistic}": sum(bank.kernel_count for bank in banks)
            for kind, banks in by_kind.items()
            for statistic in STATISTICS
        }
        by_name = {
            f"{bank.level}_{number}" if number else str(bank.level): bank
            for number, taps in enumerate(shapelet_taps if shapelets else ())
            for bank in shapelet_banks(shapelets // len(shapelet_taps), taps, *extent, whitened)
        }
        self.shapelets = nn.ModuleDict(by_name)
        if count := sum(bank.kernel_count for bank in by_name.values()):
            self.sizes |= {f"{k} {stat}": count for stat in SHAPELET_STATISTICS for k in KINDS}
        self._in_order = [banks for banks in (*by_kind.values(), [*by_name.values()]) if banks]
        self.bank_features = sum(self.sizes.values())
        self.sizes["values"] = channels * (self.steps // self.stretch)
        self.columns = Columns(columns, BINS, MOST_CATEGORIES) if columns else None
        if self.columns:
            self.sizes["table"] = self.columns.number_count * (BINS + 2) + self.columns.row_count
            self.sizes["products"] = max(1, kernels // 4)
        self.count = sum(self.sizes.values())

        self.mean: Tensor
        self.scale: Tensor
        self.weights: Tensor
        self.pairs: Tensor
        products = self.sizes.get("products", 0)
        self.register_buffer("mean", torch.zeros(self.count - products))
        self.register_buffer("scale", torch.ones(self.count - products))
        self.register_buffer("weights", torch.ones(self.count))
        self.bounds: Tensor | None
        self.register_buffer("bounds", torch.zeros(2, len(self.mean)) if bounded else None)
        self.squashes: Tensor | None
        self.register_buffer("squashes", torch.tensor(False) if squashed else None)
        self.register_buffer("pairs", torch.zeros(2, products, dtype=torch.long))

    def forward(self, *inputs: Tensor) -> Tensor:
        series = self._joined(inputs)
        found: dict[Bank, Tensor] = {}
        for banks, smooth in self._smoothed(series):
            pooled = side_by_side(methodcaller("forward", smooth), banks)
            found.update(zip(banks, pooled, strict=True))
        parts = [torch.cat([found[b] for b in banks], dim=2).flatten(1) for banks in self._in_order]
        parts.append(nn.functional.avg_pool1d(series, self.stretch).flatten(1))
        if self.columns:
            numbers, is_empty = self.columns.numbers(inputs[-1])
            rows = self.columns.rows(inputs[-1])
            one_hot = series.new_zeros(series.shape[0], self.columns.row_count)
            parts += [3 * numbers, is_empty, self.columns.ramps(numbers).flatten(1)]
            parts += [one_hot.scatter(1, rows, 1.0)] if self.columns.row_count else []
        plain = torch.cat(parts, dim=1)
        if self.bounds is not None:
            plain.clamp_(self.bounds[0], self.bounds[1])
        return self._completed(plain).mul_(self.weights)

    def draw(self, examples: Examples, order: np.ndarray) -> None:
        """Fit the kernels to the first of the records `order`, and the columns to all."""
        if self.squashes is not None:
            self.squashes.fill_(False)
        self.mean.zero_()
        self.scale.fill_(1)
        self.weights.fill_(1)
        if self.bounds is not None:
            self.bounds[0], self.bounds[1] = -torch.inf, torch.inf
        values = self.steps * self.sizes["values"] // (self.steps // self.stretch)
        batches = examples.inputs(order[: int(np.clip(SAMPLE_VALUES // values, 4, SAMPLE_RECORDS))])
        series = torch.cat([self._joined(inputs) for inputs in batches])
        for banks, smooth in self._smoothed(series):
            for bank in banks:
                bank.fit(smooth)
        if self.columns:
            self.columns.fit(examples)

    def standardise(self, features: Tensor, *, for_classes: bool) -> Tensor:
        """Give each family a variance of 1 over `features`, and return them as they now are."""
        plain = features[:, : len(self.mean)]
        if self.bounds is not None:
            low, high = plain.aminmax(dim=0)
            self.bounds = torch.stack([low, high]) + REACH * torch.stack([low - high, high - low])
        noise = [torch.full((n,), NOISE[name.split()[-1]]) for name, n in self._plain_sizes()]
        deviation, self.mean = torch.std_mean(plain, dim=0, correction=0)
        self.scale = deviation / (deviation**2 + (torch.cat(noise) + 1e-4 * self.mean.abs()) ** 2)
        self.scale[deviation < 1e-2 * torch.cat(noise)] = 0
        if self.columns:
            variances = (deviation * self.scale) ** 2 + 1e-12
            chances = torch.cat(
                [v / v.sum() for v in variances.split([n for _, n in self._plain_sizes()])]
            )
            table = len(plain.T) - self.sizes["table"]
            self.pairs[0] = torch.multinomial(chances, self.pairs.shape[1], True)
            self.pairs[1] = table + torch.multinomial(chances[table:], self.pairs.shape[1], True)
        if self.squashes is not None:
            self.squashes.fill_(for_classes)
        features = self._completed(plain)
        totals = [part.var(dim=0, correction=0).sum() for part in self.families(features).values()]
        self.weights = self._per_feature([float(t**-0.5) if t > 1e-6 else 0.0 for t in totals])
        return features.mul_(self.weights)

    def factors(self, shares: Mapping[str, float]) -> Tensor:
        """Return the factor for each feature that multiplies its family's variance by its share."""
        return self._per_feature([shares.get(name, 0.0) ** 0.5 for name in self.sizes])

    def weigh(self, factors: Tensor) -> Tensor:
        """Multiply the features by `factors` from now on, and return those."""
        self.weights *= factors
        return factors

    def families(self, features: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.sizes, features.split([*self.sizes.values()], dim=1), strict=True))

    def _smoothed(self, series: Tensor) -> Iterator[tuple[list[Bank], Tensor]]:
        """The banks of each level, with the series as it reads them."""
        banks = [bank for banks in self._in_order for bank in banks]
        for level in range(1 + max(bank.level for bank in banks)):
            series = smoothed(series, level - 1) if level else series
            yield [bank for bank in banks if bank.level == level], with_changes(series)

    def _plain_sizes(self) -> list[tuple[str, int]]:
        return [(name, size) for name, size in self.sizes.items() if name != "products"]

    def _per_feature(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values).repeat_interleave(torch.tensor([*self.sizes.values()]))

    def _completed(self, features: Tensor) -> Tensor:
        """Standardise and squash plain features in place, and add their products."""
        features.sub_(self.mean).mul_(self.scale)
        if self.squashes is not None:
            some = features[:, : self.bank_features]
            some.copy_((SOFT_LIMIT * (some / SOFT_LIMIT).tanh_()).where(self.squashes, some))
        if not self.columns:
            return features
        left, right = (features.index_select(1, index) for index in self.pairs)
        return torch.cat([features, left * right], dim=1)

    def _joined(self, inputs: Sequence[Tensor]) -> Tensor:
        """All series as the channels of one, each stretched to the length of the longest."""
        stretched = [
            values
            if values.shape[2] == self.steps
            else nn.functional.interpolate(values, self.steps, mode="linear", align_corners=True)
            for values in inputs
            if values.ndim == 3
        ]
        return torch.cat(stretched, dim=1)
