"""Turning a table's columns into what a network can use."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.models.base import Examples

QUANTILE_SAMPLE = 100_000


class Columns(nn.Module):
    """Numbers as ramps between their training quantiles, and categories as rows of one table.

    Categories with fewer than `least_count` training records, or beyond a column's
    `most_categories` commonest, share the row of those that training never saw.
    """

    def __init__(
        self, columns: Sequence[int], bins: int, most_categories: int, least_count: int = 2
    ) -> None:
        super().__init__()
        sizes = torch.tensor(columns, dtype=torch.long)
        self.number_count = int((sizes == 0).sum())
        self.sizes, self.least_count = sizes[sizes > 0].tolist(), least_count
        self.rows_each = [min(size, most_categories) + 1 for size in self.sizes]
        first_codes = torch.tensor([0, *self.sizes]).add(1).cumsum(0)  # Each has a -1 before it.

        self.numbers_at: Tensor
        self.categories_at: Tensor
        self.first_code: Tensor
        self.register_buffer("numbers_at", (sizes == 0).nonzero()[:, 0], persistent=False)
        self.register_buffer("categories_at", (sizes > 0).nonzero()[:, 0], persistent=False)
        self.register_buffer("first_code", first_codes[:-1].clone(), persistent=False)
        self.row_of_code: Tensor
        self.median: Tensor
        self.centres: Tensor
        self.slopes: Tensor
        self.register_buffer("row_of_code", torch.zeros(int(first_codes[-1]) - 1, dtype=torch.long))
        self.register_buffer("median", torch.zeros(self.number_count))
        self.register_buffer("centres", torch.zeros(self.number_count, bins))
        self.register_buffer("slopes", torch.zeros(self.number_count, bins))

    @property
    def row_count(self) -> int:
        return sum(self.rows_each)

    def fit(self, examples: Examples) -> None:
        """Fit what is not fitted yet. Weights taken over from another run go with their bins."""
        batches = examples.inputs(np.arange(examples.count))
        self.fit_to((table for *_, table in batches), examples.count)

    def fit_to(self, tables: Iterable[Tensor], count: int) -> None:
        """Do as `fit` does, for `tables` that have `count` rows in all."""
        counts, numbers = torch.zeros_like(self.row_of_code), []
        share = QUANTILE_SAMPLE / count
        for table in tables:
            codes = self._codes(table).flatten()
            counts.index_add_(0, codes, torch.ones_like(codes))
            numbers.append(table[torch.rand(len(table)) < share][:, self.numbers_at])
        if not self.slopes.any():
            for column, values in enumerate(torch.cat(numbers).T.cpu().numpy()):
                self._fit_number(column, values[~np.isnan(values)])
        if not self.row_of_code.any():
            self._fit_categories(counts)

    def _fit_categories(self, counts: Tensor) -> None:
        first_row = 0
        for first, size, rows in zip(self.first_code, self.sizes, self.rows_each, strict=True):
            own = counts[first : first + size]
            commonest = own.argsort(descending=True, stable=True)[: rows - 1]
            commonest = commonest[own[commonest] >= self.least_count]
            self.row_of_code[first - 1 : first + size] = first_row
            self.row_of_code[first + commonest] = first_row + 1 + torch.arange(len(commonest))
            first_row += rows

    def numbers(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers, with the training median in empty cells, and 1 for each empty cell."""
        values = table.index_select(1, self.numbers_at)
        is_empty = values.isnan()
        return torch.where(is_empty, self.median, values), is_empty.to(values.dtype)

    def ramps(self, numbers: Tensor) -> Tensor:
        """(batch, numbers, bins): each goes from -1 to 1 across its bin. An unused bin gives 0."""
        return ((numbers[:, :, None] - self.centres) * self.slopes).clamp(-1, 1)

    def rows(self, table: Tensor) -> Tensor:
        """(batch, category columns): each category's row, below `row_count`."""
        return self.row_of_code[self._codes(table)]

    def ranks(self, table: Tensor) -> Tensor:
        """(batch, category columns): 1 for a column's commonest category, and 0 for a rare one."""
        return self.rows(table) - self.row_of_code[self.first_code - 1]

    def _codes(self, table: Tensor) -> Tensor:
        return table.index_select(1, self.categories_at).long() + self.first_code

    def _fit_number(self, column: int, values: np.ndarray) -> None:
        if not len(values):
            return
        shares = np.linspace(0, 1, self.centres.shape[1] + 1)
        edges = np.unique(values)
        if len(edges) > len(shares):
            edges = np.unique(np.quantile(values, shares, method="nearest"))
        # Edges that only rounding tells apart would turn it into a signal.
        edges = edges[np.diff(edges, prepend=-np.inf) > 1e-5 * np.abs(edges) + 1e-7]
        self.median[column] = float(np.median(values))
        self.centres[column, : len(edges) - 1] = torch.from_numpy((edges[1:] + edges[:-1]) / 2)
        self.slopes[column, : len(edges) - 1] = torch.from_numpy(2 / np.diff(edges))
