"""A network for tables: embedded columns, and an ensemble that shares most of its weights."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from trainrig.models.base import Examples, Model
from trainrig.models.columns import Columns
from trainrig.models.networks import Dropout

RAMP_GAIN = 0.125
"""Slows the learning of single bins, so that a column's effect starts smooth."""
CATEGORY_GAIN = 3.0
"""Speeds the learning of categories and of empty cells, which start with no effect."""
PRIME = 2**31 - 1
DROPOUT_MASKS = 1021


class TabM(Model):
    """An ensemble of perceptrons in one, after TabM (Gorishniy, Kotelnikov, Babenko 2025).

    Each column becomes `embedding` values: a number by a learned function that is linear within
    each of `bins` quantile bins, and a category by lookup. An empty number counts as the median
    and raises a flag. The `members` share their weight matrices, and have scales, biases and heads
    of their own. A training record goes through one member; a prediction is the mean of all.
    """

    def __init__(
        self,
        columns: Sequence[NonNegativeInt],
        out_features: PositiveInt,
        series: Sequence[Sequence[int]] = (),
        hidden: Sequence[PositiveInt] = (128, 128, 128),
        members: PositiveInt = 8,
        embedding: PositiveInt = 16,
        bins: PositiveInt = 32,
        dropout: Dropout = 0.1,
        most_categories: PositiveInt = 20_000,
    ) -> None:
        super().__init__()
        if series or not columns:
            raise ValueError("it takes table columns, and no series or images. Try model=auto.")
        self.columns = Columns(columns, bins, most_categories)
        # A number's last two features are its rank and its value. All else starts with no effect.
        numbers = torch.zeros(self.columns.number_count, bins + 3, embedding)
        numbers[:, -2:].uniform_(-1, 1)
        self.numbers = nn.Parameter(numbers)
        self.categories = nn.Parameter(torch.zeros(self.columns.row_count, embedding))

        widths = [len(columns) * embedding, *hidden]
        self.layers = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairwise(widths))
        scales = [torch.randn(members, widths[0]), *(torch.ones(members, w) for w in hidden)]
        self.scales = nn.ParameterList(scales[:-1])
        self.biases = nn.ParameterList(torch.zeros(members, width) for width in hidden)
        self.head = nn.Linear(widths[-1], members * out_features)
        self.members = members

        fixed = torch.Generator().manual_seed(0)
        kept = torch.rand(DROPOUT_MASKS, max(hidden, default=0), generator=fixed) >= dropout
        self.masks: Tensor
        self.multipliers: Tensor
        self.calls: Tensor
        self.register_buffer("masks", kept / (1 - dropout), persistent=False)
        multipliers = torch.randint(1, PRIME, (len(columns),), generator=fixed)
        self.register_buffer("multipliers", multipliers, persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def fit(self, examples: Examples) -> None:
        self.columns.fit(examples)

    def forward(self, table: Tensor) -> Tensor:
        """(batch, columns) to (batch, out_features)."""
        x = self._embedded(table)
        if self.training:
            return self._through_one_member(x, self._draw(table))
        for layer, scale, bias in zip(self.layers, self.scales, self.biases, strict=True):
            x = (layer(x * scale[:, None]) + bias[:, None]).relu()
        heads = self.head.weight.unflatten(0, (self.members, -1))
        return (x @ heads.mT).mean(dim=0) + self.head.bias.unflatten(0, (self.members, -1)).mean(0)

    def _embedded(self, table: Tensor) -> Tensor:
        parts = []
        if self.columns.number_count:
            numbers, is_empty = self.columns.numbers(table)
            ramps = self.columns.ramps(numbers)
            rank = 1.7 * ramps.sum(dim=2) / (self.columns.slopes > 0).sum(dim=1).clamp(min=1)
            bounded = numbers * (1 + numbers.square() / 9).rsqrt()  # Outliers stay within 3.
            whole = torch.stack([CATEGORY_GAIN * is_empty, rank, bounded], dim=2)
            features = torch.cat([RAMP_GAIN * ramps, whole], dim=2)
            parts.append((features.transpose(0, 1) @ self.numbers).transpose(0, 1))
        if self.columns.row_count:
            found = nn.functional.embedding(self.columns.rows(table), self.categories)
            parts.append(CATEGORY_GAIN * found)
        return torch.cat(parts, dim=1).flatten(1)

    def _through_one_member(self, x: Tensor, draws: Tensor) -> Tensor:
        member = nn.functional.one_hot(draws % self.members, self.members).to(x.dtype)
        layers = zip(self.layers, self.scales, self.biases, strict=True)
        for depth, (layer, scale, bias) in enumerate(layers):
            x = torch.addmm(layer(x * (member @ scale)), member, bias).relu()
            x = x * self.masks[:, : x.shape[1]].index_select(0, (draws + depth) % DROPOUT_MASKS)
        return (self.head(x).unflatten(1, (self.members, -1)) * member[:, :, None]).sum(dim=1)

    def _draw(self, table: Tensor) -> Tensor:
        """Return a random integer for each record, which picks its member and its dropout.

        It is a hash of the record's values and the number of calls, so that it does not depend on
        which rank has the record.
        """
        self.calls += 1
        bits = table.float().nan_to_num().contiguous().view(torch.int32).long()
        hashed = ((bits * self.multipliers % PRIME).sum(dim=1) + 48_271 * self.calls) % PRIME
        return (hashed * hashed % PRIME) * hashed % PRIME
