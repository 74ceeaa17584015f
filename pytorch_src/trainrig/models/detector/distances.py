"""How far a row of features lies from those of normal records, and what is expected of it."""

import torch
from torch import Tensor, nn

MOST_NEIGHBOURS = 5
MOST_REFERENCES = 2048
MOST_DIRECTIONS = 256


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """(rows, others), by one matrix product. Small distances between large rows are inexact."""
    squares = rows.square().sum(dim=1, keepdim=True) + others.square().sum(dim=1)
    return (squares - 2 * rows @ others.T).clamp(min=0)


class Fitted(nn.Module):
    """A module whose tensors are buffers, which take their shapes when it is fitted or loaded."""

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.zeros(0))


class Neighbours(Fitted):
    """The mean distance to the nearest of at most `MOST_REFERENCES` normal rows.

    Each distance is divided by that reference's own distance to its neighbours. A rare or loose
    kind of normal record then raises no more alarms than a common or tight one.
    """

    references: Tensor
    reach: Tensor

    def __init__(self) -> None:
        super().__init__("references", "reach")

    def fit(self, rows: Tensor) -> None:
        """`rows` come in random order, since only the first are kept."""
        self.references = rows = rows[:MOST_REFERENCES].clone()
        squares = squared_distances(rows, rows).topk(min(self._count + 1, len(rows)), largest=False)
        own = squares.values.sqrt().sum(dim=1) / self._count  # The nearest is the row itself.
        # Twins have no distance, and would make every other row infinitely far.
        self.reach = own + own.mean().clamp(min=1e-3)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The distance, and the nearest references' indices as (rows, neighbours)."""
        relative = squared_distances(rows, self.references) / self.reach.square()
        nearest = relative.topk(self._count, largest=False).indices
        # Measured again directly, a distance does not depend on the rounding of the product.
        exact = (rows[:, None] - self.references[nearest]).square().sum(dim=2).sqrt()
        return (exact / self.reach[nearest]).mean(dim=1), nearest

    @property
    def _count(self) -> int:
        return min(MOST_NEIGHBOURS, max(1, round(self.references.shape[0] ** 0.5 / 3)))


class Mahalanobis(Fitted):
    """The Mahalanobis distance of centred rows, with `shrinkage` mean variances on the diagonal.

    Only the `MOST_DIRECTIONS` widest directions of the covariance are kept.
    """

    directions: Tensor
    damping: Tensor

    def __init__(self, shrinkage: float) -> None:
        super().__init__("directions", "damping")
        self.shrinkage = shrinkage

    def fit(self, rows: Tensor) -> None:
        rows = rows.double()
        if len(rows) < rows.shape[1]:
            _, singular, across = torch.linalg.svd(rows, full_matrices=False)
            variances, directions = singular.square() / len(rows), across.T
        else:
            variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
            variances, directions = variances.flip(0).clamp(min=0), directions.flip(1)
        ridge = self.shrinkage * rows.square().mean().clamp(min=1e-6)
        self.directions = directions[:, :MOST_DIRECTIONS].float().contiguous()
        self.damping = (1 - (ridge / (variances + ridge)).sqrt())[:MOST_DIRECTIONS].float()

    def forward(self, rows: Tensor) -> Tensor:
        whitened = rows - (rows @ self.directions * self.damping) @ self.directions.T
        return whitened.square().mean(dim=1).sqrt()


MOST_CENTRES = 128


class Expectation(Fitted):
    """Ridge regression from process parameters, and bumps around some of them, to each feature.

    Without parameters it is the mean. Each feature takes the penalty with the least generalised
    cross-validation error, so one that the parameters do not explain stays near its mean.
    """

    centres: Tensor
    width: Tensor
    weights: Tensor
    offset: Tensor

    def __init__(self) -> None:
        super().__init__("centres", "width", "weights", "offset")

    def fit(self, parameters: Tensor | None, features: Tensor) -> None:
        """(records, parameters) and (records, features), in random order."""
        mean = features.double().mean(dim=0)
        if parameters is None:
            self.offset = mean.float()
            return
        distinct = parameters.unique(dim=0)
        self.centres = (distinct if len(distinct) <= MOST_CENTRES else parameters)[:MOST_CENTRES]
        self.width = squared_distances(self.centres, self.centres).mean().clamp(min=1e-6) / 2
        basis, wanted = self._basis(parameters).double(), features.double() - mean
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

    def forward(self, parameters: Tensor | None) -> Tensor:
        """(records, features), or (features,) without parameters."""
        if parameters is None:
            return self.offset
        # The weights of close centres cancel, which in 32 bits would depend on the batch's size.
        return (self._basis(parameters).double() @ self.weights.double()).float() + self.offset

    def _basis(self, parameters: Tensor) -> Tensor:
        squares = (parameters[:, None] - self.centres).square().sum(dim=2)
        return torch.cat([parameters, (-squares / self.width).exp()], dim=1)
