"""How far a row of features lies from those of normal records, and what is expected of it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.data.threads import side_by_side

MOST_NEIGHBOURS = 5
MOST_DIRECTIONS = 256
ROWS_AT_ONCE = COLUMNS_AT_ONCE = 128


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """Return (..., rows, others) by one matrix product, which makes small distances inexact."""
    return _distances_to(others)(rows)


def _distances_to(others: Tensor) -> Callable[[Tensor], Tensor]:
    lengths = others.square().sum(dim=-1)[..., None, :]

    def squares_of(rows: Tensor) -> Tensor:
        squares = rows.square().sum(dim=-1, keepdim=True) + lengths
        return squares.sub_(2 * rows @ others.transpose(-1, -2)).clamp_(min=0)

    return squares_of


def smallest_distances(rows: Tensor, others: Tensor, count: int) -> Tensor:
    """Return each row's `count` smallest squared distances to `others`, in order. For the CPU."""

    def smallest(part: Tensor) -> Tensor:
        squares = squares_of(part).numpy()
        if count <= MOST_NEIGHBOURS + 1:
            return torch.from_numpy(_pop_smallest(squares, count)[0])
        squares.partition(count - 1)  # Several times as fast as `topk`.
        return torch.from_numpy(np.sort(squares[..., :count]))

    squares_of = _distances_to(others)
    return torch.cat(side_by_side(smallest, rows.split(ROWS_AT_ONCE, dim=-2)), dim=-2)


def _pop_smallest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the few smallest of each row, and their places. Infinity is left in those."""
    rows = values.reshape(-1, values.shape[-1])
    each, found, places = np.arange(len(rows)), [], []
    for _ in range(count):
        places.append(place := rows.argmin(axis=1))
        found.append(rows[each, place])
        rows[each, place] = np.inf
    shape = *values.shape[:-1], count
    return np.stack(found, axis=1).reshape(shape), np.stack(places, axis=1).reshape(shape)


def _places_of_smallest(values: Tensor, count: int) -> Tensor:
    """Return the indices that `topk` gives, in half its time if there are many values."""
    if torch.compiler.is_compiling() or not values.is_cpu or values.numel() < 2**16:
        return values.topk(count, largest=False).indices
    found, places = _pop_smallest(numbers := values.detach().numpy(), count + 1)
    if (is_tied := ~(found[..., :-1] < found[..., 1:]).all(axis=-1)).any():
        tied = numbers[is_tied]
        np.put_along_axis(tied, places[is_tied][:, ::-1], found[is_tied][:, ::-1], axis=1)
        places[is_tied, :count] = torch.from_numpy(tied).topk(count, largest=False).indices.numpy()
    return torch.from_numpy(places[..., :count])


def nearest_rows(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the squared distances to each row's `count` nearest rows, and their indices."""
    squares_of, parts = _distances_to(rows), rows.split(ROWS_AT_ONCE)
    found = side_by_side(lambda part: squares_of(part).topk(count, largest=False), parts)
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def by_columns(work: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Return `work(values)` for work that treats each column alone, with no large temporary."""
    return torch.cat(side_by_side(work, values.split(COLUMNS_AT_ONCE, dim=-1)), dim=-1)


def in_order(values: Tensor) -> Tensor:
    """Sort each column, on the CPU. PyTorch takes five times as long to find a single rank."""
    return torch.from_numpy(np.sort(values.numpy(), axis=0))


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
        own = smallest_distances(rows, rows, nearest).sqrt().sum(dim=-1) / self._count
        # Twins have no distance, and would make every other row infinitely far.
        self.reach = own + own.mean(dim=-1, keepdim=True).clamp(min=self.least_reach)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the distance, the nearest references' indices as (..., rows, count), and those."""
        relative = squared_distances(rows, self.references).div_(self.reach.square()[..., None, :])
        nearest = _places_of_smallest(relative, self._count)
        # Measured again directly, a distance does not depend on the rounding of the product.
        others = self._take(self.references, nearest)
        exact = (rows[..., None, :] - others).square_().sum(dim=-1)
        return (exact.sqrt() / self._take(self.reach, nearest)).mean(dim=-1), nearest, others

    @staticmethod
    def _take(values: Tensor, nearest: Tensor) -> Tensor:
        """Of `values`, which has an entry for each reference, return those of the `nearest`."""
        if nearest.ndim == 2:
            return values[nearest]
        firsts = values.shape[1] * torch.arange(values.shape[0], device=values.device)
        at = (nearest + firsts[:, None, None]).flatten()
        return values.flatten(0, 1).index_select(0, at).reshape(*nearest.shape, *values.shape[2:])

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
        ridge = self.shrinkage * (variances.sum(dim=-1, keepdim=True) / features).clamp(min=1e-6)
        self.directions = directions[..., :MOST_DIRECTIONS].float().contiguous()
        damping = 1 - (ridge / (variances + ridge)).sqrt()
        self.damping = damping[..., :MOST_DIRECTIONS].float().contiguous()

    def whiten(self, rows: Tensor) -> Tensor:
        """Shrink the rows along the directions in which normal rows vary most."""
        along = (rows @ self.directions).mul_(self.damping[..., None, :])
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
