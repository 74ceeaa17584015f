"""How far a row of features lies from those of normal records, and what is expected of it."""

import torch
from torch import Tensor, nn

MOST_NEIGHBOURS = 5
MOST_DIRECTIONS = 256


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """Return (..., rows, others) by one matrix product, which makes small distances inexact."""
    squares = rows.square().sum(dim=-1, keepdim=True) + others.square().sum(dim=-1)[..., None, :]
    return squares.sub_(2 * rows @ others.transpose(-1, -2)).clamp_(min=0)


def smallest_distances(rows: Tensor, others: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's `count` smallest squared distances to `others`, and their indices."""
    parts = (squared_distances(part, others) for part in rows.split(128, dim=-2))
    squares, nearest = zip(*(part.topk(count, largest=False) for part in parts), strict=True)
    return torch.cat(squares, dim=-2), torch.cat(nearest, dim=-2)


def rms(values: Tensor, *dims: int) -> Tensor:
    """Return the root mean square over `dims`, without overflow on the way."""
    return values.double().square().mean(dim=dims).sqrt().to(values.dtype)


class Fitted(nn.Module):
    """A module whose tensors are buffers, which take their shapes when it is fitted or loaded."""

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.zeros(0))


class Neighbours(Fitted):
    """The mean distance to the nearest of some normal rows, the references.

    Each distance is divided by that reference's own distance to its neighbours, its reach. A rare
    or loose kind of normal record then raises no more alarms than a common or tight one. Rows are
    (rows, features), or (channels, rows, features) to treat each channel alone.
    """

    references: Tensor
    reach: Tensor

    def __init__(self, least_reach: float = 1e-3) -> None:
        super().__init__("references", "reach")
        self.least_reach = least_reach

    def fit(self, rows: Tensor, most: int) -> None:
        """Keep the first `most` of the rows, which come in random order."""
        self.references = rows = rows[..., :most, :].contiguous().clone()
        nearest = min(self._count + 1, rows.shape[-2])  # The first is the row itself.
        own = smallest_distances(rows, rows, nearest)[0].sqrt().sum(dim=-1) / self._count
        # Twins have no distance, and would make every other row infinitely far.
        self.reach = own + own.mean(dim=-1, keepdim=True).clamp(min=self.least_reach)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distance, and the indices of the nearest references as (..., rows, count)."""
        relative = squared_distances(rows, self.references) / self.reach.square()[..., None, :]
        nearest = relative.topk(self._count, largest=False).indices
        # Measured again directly, a distance does not depend on the rounding of the product.
        exact = (rows[..., None, :] - self.take(self.references, nearest)).square().sum(dim=-1)
        return (exact.sqrt() / self.take(self.reach, nearest)).mean(dim=-1), nearest

    @staticmethod
    def take(values: Tensor, nearest: Tensor) -> Tensor:
        """Of `values`, which has an entry for each reference, return those of the `nearest`."""
        if nearest.ndim == 2:
            return values[nearest]
        return values[torch.arange(values.shape[0], device=values.device)[:, None, None], nearest]

    @property
    def _count(self) -> int:
        return min(MOST_NEIGHBOURS, max(1, round(self.references.shape[-2] ** 0.5 / 3)))


class Mahalanobis(Fitted):
    """The Mahalanobis distance of centred rows, with `shrinkage` mean variances on the diagonal.

    Only the `MOST_DIRECTIONS` widest directions of the covariance are kept. Rows are shaped as for
    `Neighbours`.
    """

    directions: Tensor
    damping: Tensor

    def __init__(self, shrinkage: float) -> None:
        super().__init__("directions", "damping")
        self.shrinkage = shrinkage

    def fit(self, rows: Tensor) -> None:
        rows, (count, features) = rows.double(), rows.shape[-2:]
        if count < features:
            _, singular, across = torch.linalg.svd(rows, full_matrices=False)
            variances, directions = singular.square() / count, across.mT
        else:
            variances, directions = torch.linalg.eigh(rows.mT @ rows / count)
            variances, directions = variances.flip(-1).clamp(min=0), directions.flip(-1)
        ridge = self.shrinkage * rows.square().mean(dim=(-2, -1)).clamp(min=1e-6)[..., None]
        self.directions = directions[..., :MOST_DIRECTIONS].float().contiguous()
        damping = 1 - (ridge / (variances + ridge)).sqrt()
        self.damping = damping[..., :MOST_DIRECTIONS].float().contiguous()

    def whiten(self, rows: Tensor) -> Tensor:
        """Shrink the rows along the directions in which normal rows vary most."""
        along = rows @ self.directions * self.damping[..., None, :]
        return rows - along @ self.directions.transpose(-1, -2)

    def forward(self, rows: Tensor) -> Tensor:
        return self.whiten(rows).square().mean(dim=-1).sqrt()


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
