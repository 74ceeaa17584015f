"""The features that a record's settings lead one to expect."""

import torch
from torch import Tensor

from trainrig.tasks.anomaly.distances import Fitted, squared_distances

MOST_CENTRES = 128


class Expectation(Fitted):
    """Ridge regression from scaled settings, and bumps around some of them, to each feature.

    Without settings it is the mean. Each feature takes the penalty with the least generalised
    cross-validation error, so one that the settings do not explain stays near its mean.
    """

    centres: Tensor
    width: Tensor
    weights: Tensor
    offset: Tensor

    def __init__(self) -> None:
        super().__init__("centres", "width", "weights", "offset")

    def fit(self, settings: Tensor | None, features: Tensor) -> None:
        """(records, settings) and (records, features), in random order."""
        mean = features.double().mean(dim=0)
        if settings is None:
            self.offset = mean.float()
            return
        distinct = settings.unique(dim=0)
        self.centres = (distinct if len(distinct) <= MOST_CENTRES else settings)[:MOST_CENTRES]
        self.width = squared_distances(self.centres, self.centres).mean().clamp(min=1e-6) / 2
        basis, wanted = self._basis(settings).double(), features.double() - mean
        left, singular, right = torch.linalg.svd(basis - basis.mean(dim=0), full_matrices=False)
        along, squares = left.T @ wanted, singular.square()

        penalties = len(basis) * torch.logspace(-6, 2, 9, dtype=torch.float64)
        kept = squares / (squares + penalties[:, None])
        errors = wanted.square().sum(dim=0) - (kept * (2 - kept)) @ along.square()
        # Counting each degree of freedom 1.4 times is the usual guard against overfitting here.
        freedom = (len(basis) - 1 - 1.4 * kept.sum(dim=1, keepdim=True)).clamp(min=1e-6)
        best = penalties[(errors / freedom.square()).argmin(dim=0)]
        weights = right.T @ (singular[:, None] / (squares[:, None] + best) * along)
        self.weights, self.offset = weights.float(), (mean - basis.mean(dim=0) @ weights).float()

    def forward(self, settings: Tensor | None) -> Tensor:
        """(records, features), or (features,) without settings."""
        if settings is None:
            return self.offset
        # The weights of close centres cancel, which in 32 bits would depend on the batch's size.
        return (self._basis(settings).double() @ self.weights.double()).float() + self.offset

    def _basis(self, settings: Tensor) -> Tensor:
        squares = (settings[:, None] - self.centres).square().sum(dim=2)
        return torch.cat([settings, (-squares / self.width).exp()], dim=1)
