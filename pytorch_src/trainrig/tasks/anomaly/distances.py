"""Two ways to measure how far a row of features lies from the rows of normal records."""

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
