"""How large a record's error is likely to be, so that its interval can follow it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.models.columns import Columns

FEWEST_RECORDS, MOST_RECORDS, MOST_INPUTS = 300, 20_000, 64
BINS, MOST_CATEGORIES, FOLDS, STEPS = 8, 16, 5, 12
PENALTIES = ((1e6, 1e6), *((10.0, on_inputs) for on_inputs in (1e6, 3000, 300, 30)))
"""Pairs for the prediction's weights and the inputs'. The first makes all spreads the same."""
LARGEST_RATIO = 8
"""An error counts as at most this many spreads, so that one wild target widens nothing."""
FARTHEST = 2.0
"""A limit on the logarithm of a spread, whose mean is about 1."""


class Spread(nn.Module):
    """Maps (batch, columns), a prediction and then the record's inputs, to a factor near 1.

    The factor's logarithm is a sum of one broken line for each column. It has no steps, so
    rounding in the prediction cannot make an interval jump.
    """

    weight: Tensor

    def __init__(self, input_columns: Sequence[int]) -> None:
        super().__init__()
        self.columns = Columns([0, *input_columns], BINS, MOST_CATEGORIES)
        width = self.columns.number_count * BINS + self.columns.row_count + 1
        self.register_buffer("weight", torch.zeros(width))

    def forward(self, table: Tensor) -> Tensor:
        return _factor((self._features(table) * self.weight).sum(dim=1))

    def fit(self, table: np.ndarray, errors: np.ndarray) -> np.ndarray | None:
        """Fit a gamma regression of the absolute `errors`, and return each record's factor.

        That comes from a fit to the other stretches of records, as a new record's does.
        Returns None if they tell no more than one width for all would.
        """
        known = np.flatnonzero(np.isfinite(errors) & np.isfinite(table).all(axis=1))
        if len(known) < FEWEST_RECORDS or not errors[known].any():
            return None
        places, every_row = np.arange(len(table)), torch.from_numpy(table)
        known = known[:: len(known) // MOST_RECORDS + 1]
        rows, errors = every_row[known], errors[known].astype(float)
        self.columns.fit_to([rows], len(rows))
        typical = errors.clip(max=np.quantile(errors, 0.99) or np.inf).mean()
        features, sizes = self._features(rows).double(), torch.from_numpy(errors / typical)
        every_fold = torch.from_numpy(np.searchsorted(known, places) * FOLDS // (len(known) + 1))
        fold = every_fold[known]

        def weights_for(penalties: tuple[float, float]) -> Tensor:
            others = (fold != left_out for left_out in range(FOLDS))
            return torch.stack([_solve(features[at], sizes[at], *penalties) for at in others])

        weights = [weights_for(penalties) for penalties in PENALTIES]
        factors = [_factor((features * by_fold[fold]).sum(dim=1)) for by_fold in weights]
        losses = [(f.log() + (sizes / f).clamp(max=LARGEST_RATIO)).mean() for f in factors]
        if not (best := int(torch.stack(losses).argmin())):
            return None
        self.weight.copy_(_solve(features, sizes, *PENALTIES[best]))
        parts = (self._features(part) @ weights[best].float().T for part in every_row.split(4096))
        return _factor(torch.cat([*parts]).gather(1, every_fold[:, None]))[:, 0].numpy()

    def _features(self, table: Tensor) -> Tensor:
        """The prediction's ramps come first, and a constant last."""
        parts = [self.columns.ramps(table.index_select(1, self.columns.numbers_at)).flatten(1)]
        if self.columns.row_count:
            one_hot = table.new_zeros(table.shape[0], self.columns.row_count)
            parts.append(one_hot.scatter(1, self.columns.rows(table), 2.0))
        return torch.cat([*parts, torch.ones_like(table[:, :1])], dim=1)


def _factor(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(-FARTHEST, FARTHEST).exp()


def _solve(features: Tensor, sizes: Tensor, on_prediction: float, on_inputs: float) -> Tensor:
    """Fisher scoring, whose matrix for this model is the same at every step."""
    penalty = torch.full_like(features[0], on_inputs)
    penalty[:BINS], penalty[-1] = on_prediction, 0
    factor = torch.linalg.cholesky(features.T @ features + penalty.diag())
    weight = torch.zeros_like(penalty)
    for _ in range(STEPS):
        ratios = (sizes / _factor(features @ weight)).clamp(max=LARGEST_RATIO)
        slope = features.T @ (ratios - 1) - penalty * weight
        weight += 0.7 * torch.cholesky_solve(slope[:, None], factor)[:, 0]
    return weight
