"""Ridge regression in closed form, with the penalty chosen by leave-one-out error.

Targets are centred, as (records, values), and features have a total variance of about 1. The
intercept is not penalised. The solving is done in float64.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PENALTIES = [10 ** (power / 2) for power in range(-8, 7)]
INTERCEPT_VARIANCE = 1e4
"""So far above any penalty that the intercept is as good as free."""
STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class Solution:
    weight: Tensor
    """(features, values)"""
    bias: Tensor
    residuals: Tensor
    """(records, values): each record's error under the solution fitted to all the others."""

    @property
    def error(self) -> float:
        return float(self.residuals.square().mean())


def choose_kernel(kernels: Iterable[Tensor], targets: Tensor) -> tuple[int, float]:
    """Return the position of the best of some Gram matrices, and its best penalty.

    The first is the default. Another must beat it by `STANDARD_ERRORS`, since among few records
    some candidate would win by chance.
    """
    results = [_best_penalty(kernel, targets - targets.mean(dim=0)) for kernel in kernels]
    gains = torch.stack([results[0][1] - errors for _, errors in results])
    doubt = gains.std(dim=1, correction=0) / math.sqrt(len(targets))
    best = int((gains.mean(dim=1) - STANDARD_ERRORS * doubt).argmax())
    return best, results[best][0]


def solve(features: Tensor, targets: Tensor, penalties: Sequence[float]) -> Solution:
    """Solve in the space of the records, which suits fewer records than features."""
    mean = features.mean(dim=0)
    centred = features - mean
    kernel = (centred @ centred.T).double() + INTERCEPT_VARIANCE / len(features)
    solutions = []
    for penalty in penalties:
        inverse = torch.cholesky_inverse(_factor(kernel, penalty))
        dual = inverse @ targets
        weight = torch.cat([part.double().T @ dual for part in centred.split(1024, dim=1)])
        residuals = dual / inverse.diagonal()[:, None]
        solutions.append(Solution(weight, -mean.double() @ weight, residuals))
    return min(solutions, key=lambda solution: solution.error)


def solve_in_parts(parts: Iterable[tuple[Tensor, Tensor]], penalties: Sequence[float]) -> Solution:
    """Solve from (features, targets) part by part, in memory that does not grow with the records.

    The residuals are those of the first part.
    """
    parts = iter(parts)
    first, targets = next(parts)
    count, total = len(first), first.sum(dim=0).double()
    products, moments = (first.T @ first).double(), first.T.double() @ targets
    for features, values in parts:
        count, total = count + len(features), total + features.sum(dim=0)
        products += features.T @ features
        moments += features.T.double() @ values
    mean = total / count
    products.addr_(mean, mean, alpha=-count)
    centred, solutions = first - mean, []
    for penalty in penalties:
        factor = _factor(products, penalty)
        weight = torch.cholesky_solve(moments, factor)
        leverage = torch.linalg.solve_triangular(factor, centred.T, upper=False).square().sum(dim=0)
        residuals = (targets - centred @ weight) / (1 - 1 / count - leverage)[:, None]
        solutions.append(Solution(weight, -mean @ weight, residuals))
    return min(solutions, key=lambda solution: solution.error)


def _best_penalty(kernel: Tensor, targets: Tensor) -> tuple[float, Tensor]:
    """Return the best of `PENALTIES`, and each record's squared leave-one-out error with it."""
    kernel = kernel.double()
    means = kernel.mean(dim=0)
    centred = kernel - means - means[:, None] + means.mean() + INTERCEPT_VARIANCE / len(kernel)
    values, vectors = torch.linalg.eigh(centred)
    projected, squares, errors = vectors.T @ targets, vectors.square(), []
    for penalty in PENALTIES:
        inverse = 1 / (values.clamp(min=0) + penalty)
        residuals = vectors @ (inverse[:, None] * projected) / (squares @ inverse)[:, None]
        errors.append(residuals.square().sum(dim=1))
    best = int(torch.stack(errors).mean(dim=1).argmin())
    return PENALTIES[best], errors[best]


def _factor(products: Tensor, penalty: float) -> Tensor:
    """The products were summed in float32, so the penalty is kept above their rounding error."""
    penalised = products.clone()
    penalised.diagonal().add_(max(penalty, 1e-7 * float(products.trace() - INTERCEPT_VARIANCE)))
    return torch.linalg.cholesky(penalised)
