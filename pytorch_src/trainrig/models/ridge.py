"""Ridge regression in closed form, with the penalty chosen by leave-one-out error.

Targets are centred, as (records, values), and features have a total variance of about 1. The
intercept is not penalised. The solving is done in float64.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trainrig.data.threads import side_by_side

PENALTIES = [10 ** (power / 2) for power in range(-8, 7)]
INTERCEPT_VARIANCE = 1e4
"""So far above any penalty that the intercept is as good as free."""
STANDARD_ERRORS = 2.0
FOLDS = 4
RECORDS_FOR_A_MEAN, RECORDS_FOR_A_COVARIANCE = 15, 10
"""With this many records in a class, `discriminant` trusts them as much as its assumptions."""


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


class _Spectrum:
    """A Gram matrix's eigenvectors, with which a solution for any penalty is cheap."""

    def __init__(self, kernel: Tensor, targets: Tensor) -> None:
        values, self.vectors = torch.linalg.eigh(kernel)
        self.values, self.projected = values.clamp(min=0), self.vectors.T @ targets
        self.squares = self.vectors.square()

    def dual(self, penalty: float) -> Tensor:
        return self.vectors @ ((1 / (self.values + penalty))[:, None] * self.projected)

    def residuals(self, penalty: float) -> Tensor:
        return self.dual(penalty) / (self.squares @ (1 / (self.values + penalty)))[:, None]


def choose_kernel(kernels: Iterable[Tensor], targets: Tensor) -> tuple[int, float]:
    """Return the position of the best of some Gram matrices, and its best penalty.

    The first is the default. Another must beat it by `STANDARD_ERRORS`, since among few records
    some candidate would win by chance.
    """
    results = side_by_side(partial(_best_penalty, targets=targets - targets.mean(dim=0)), kernels)
    gains = torch.stack([results[0][1] - errors for _, errors in results])
    doubt = gains.std(dim=1, correction=0) / math.sqrt(len(targets))
    best = int((gains.mean(dim=1) - STANDARD_ERRORS * doubt).argmax())
    return best, results[best][0]


def relevance(features: Tensor, targets: Tensor) -> Tensor:
    """Return a factor for each feature, by how much of it the targets explain.

    Its square is Fisher's F ratio, raised by what chance would give. So a feature that tells
    nothing alone is damped but not dropped. The factors keep the total variance.
    """
    basis, sizes, _ = torch.linalg.svd(targets - targets.mean(dim=0), full_matrices=False)
    basis = basis[:, sizes > 1e-6 * sizes[0]].float()
    centred = features - features.mean(dim=0)
    total = torch.einsum("rf,rf->f", centred, centred)
    explained = ((basis.T @ centred).square().sum(dim=0) / (total + 1e-12)).clamp(max=1)
    chance = max(basis.shape[1], 1) / len(features)
    ratio = (explained + chance) / (1.02 - explained + chance)
    return (ratio * (total.sum() + 1e-12) / (ratio @ total + 1e-12)).sqrt()


def solve_by_relevance(features: Tensor, targets: Tensor, *, prefer_small: bool) -> Solution:
    """Solve for features times their `relevance`. The weights are for the features as given.

    Relevance would flatter the records that it was found on. So there is a solution for each fold,
    with the relevance that the other folds give, and it gives that fold's residuals. The result is
    their mean. With `prefer_small`, the penalty is the smallest whose error is within a standard
    error of the best. That suits classes, which shrinking moves toward the commonest.
    """
    mean, count = features.mean(dim=0), len(features)
    centred, folds = features - mean, min(FOLDS, count)
    fold = torch.arange(count) % folds

    def prepared(number: int) -> tuple[Tensor, _Spectrum]:
        others = (fold != number) | (count == 1)
        factors = relevance(centred[others], targets[others])
        kernel = _gram(centred * factors).double() + INTERCEPT_VARIANCE / count
        return factors, _Spectrum(kernel, targets)

    factors, spectra = zip(*side_by_side(prepared, range(folds)), strict=True)

    def residuals(penalty: float) -> Tensor:
        return torch.stack([each.residuals(penalty) for each in spectra])[fold, torch.arange(count)]

    errors = torch.stack([residuals(penalty).square().sum(dim=1) for penalty in PENALTIES])
    excess = errors - errors[errors.mean(dim=1).argmin()]
    doubt = prefer_small * excess.std(dim=1, correction=0) / math.sqrt(count)
    penalty = PENALTIES[int((excess.mean(dim=1) <= doubt).int().argmax())]
    weight = torch.zeros(len(mean), targets.shape[1], dtype=torch.float64)
    for factor, spectrum in zip(factors, spectra, strict=True):
        weight += _weights(centred, spectrum.dual(penalty)) * factor[:, None] ** 2 / folds
    return Solution(weight, -mean.double() @ weight, residuals(penalty))


def solve(
    features: Tensor,
    targets: Tensor,
    penalties: Sequence[float],
    judges: int | None = None,
    in_blocks: bool = True,
) -> Solution:
    """Solve in the space of the records, which suits fewer records than features.

    The residuals, which choose the penalty, are those of the first `judges` records or of all.
    """
    mean = features.mean(dim=0)
    centred = features - mean
    kernel = _gram(centred, in_blocks).double() + INTERCEPT_VARIANCE / len(features)
    solutions = []
    for penalty in penalties:
        factor = _factor(kernel, penalty)
        if judges is None:
            inverse = torch.cholesky_inverse(factor)
            dual, diagonal = inverse @ targets, inverse.diagonal()
        else:  # A fraction of the work.
            some = torch.eye(len(factor), judges, dtype=factor.dtype)
            diagonal = torch.linalg.solve_triangular(factor, some, upper=False).square().sum(dim=0)
            dual = torch.cholesky_solve(targets, factor)
        weight = _weights(centred, dual)
        residuals = dual[:judges] / diagonal[:, None]
        solutions.append(Solution(weight, -mean.double() @ weight, residuals))
    return min(solutions, key=lambda solution: solution.error)


def solve_in_parts(
    parts: Iterable[tuple[Tensor, Tensor]],
    penalties: Sequence[float],
    judges: int | None = None,
    in_blocks: bool = True,
) -> Solution:
    """Solve from (features, targets) part by part, in memory that does not grow with the records.

    The residuals are those of the first `judges` records, or of the first part.
    """
    parts = iter(parts)
    first, targets = next(parts)
    count, total = len(first), first.sum(dim=0).double()
    products, moments = _gram(first.T, in_blocks).double(), first.T.double() @ targets
    for features, values in parts:
        count, total = count + len(features), total + features.sum(dim=0)
        products += _gram(features.T, in_blocks)
        moments += features.T.double() @ values
    mean = total / count
    products.addr_(mean, mean, alpha=-count)
    centred, targets, solutions = first[:judges] - mean, targets[:judges], []
    for penalty in penalties:
        factor = _factor(products, penalty)
        weight = torch.cholesky_solve(moments, factor)
        leverage = torch.linalg.solve_triangular(factor, centred.T, upper=False).square().sum(dim=0)
        residuals = (targets - centred @ weight) / (1 - 1 / count - leverage)[:, None]
        solutions.append(Solution(weight, -mean @ weight, residuals))
    return min(solutions, key=lambda solution: solution.error)


def discriminant(left_out: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit Fisher's linear discriminant to the leave-one-out outputs for one-hot `targets`.

    Least squares gives a rare class, or one that lies between two others, outputs that are too low
    to win. This undoes that. `left_out` is for the first of the records. Returns the weights, with
    the biases as a last row, and the outputs that they give, each found without its own fold.
    """
    classes, outputs = targets.nan_to_num(), left_out.double()
    counts, classes = classes.sum(dim=0), classes[: len(outputs)]
    known, fold = classes.any(dim=1), torch.arange(len(outputs)) % FOLDS
    with_one, found = torch.nn.functional.pad(outputs, (0, 1), value=1), torch.empty_like(outputs)
    for number in range(FOLDS):
        others = known & (fold != number)
        found[fold == number] = with_one[fold == number] @ _fisher(
            outputs[others], classes[others], counts
        )
    return _fisher(outputs[known], classes[known], counts).float(), found.float()


def _fisher(outputs: Tensor, classes: Tensor, counts: Tensor) -> Tensor:
    """Where records are few, assume that each class raises its own output alone, and all alike.

    The result keeps the outputs' scale, since few records that all fit would claim certainty.
    """
    records, size = classes.shape
    own, shares = torch.eye(size + 1, size, dtype=outputs.dtype), classes.mean(dim=0)
    centred = classes - shares
    rise = (outputs * centred).sum() / centred.square().sum()
    if not rise > 0.01:  # The outputs tell nothing, or there is one class or none.
        return own
    assumed = outputs.mean(dim=0) + rise * (own[:-1] - shares)
    means = classes.T @ outputs + RECORDS_FOR_A_MEAN * assumed
    means /= classes.sum(dim=0)[:, None] + RECORDS_FOR_A_MEAN
    errors = outputs - classes @ means
    variance = errors.square().mean() + 1e-12
    leaning = RECORDS_FOR_A_COVARIANCE * size + 1e-3 * records
    covariance = (errors.T @ errors + leaning * variance * own[:-1]) / (records + leaning)
    weight = torch.linalg.solve(covariance, means.T)
    bias = (counts + 1).log() - 0.5 * (means.T * weight).sum(dim=0)
    scale = rise / ((outputs @ weight * centred).sum() / centred.square().sum())
    return scale * torch.cat([weight, bias[None] - bias.mean()])


def _gram(rows: Tensor, in_blocks: bool = True) -> Tensor:
    """`rows @ rows.T`, in blocks of which symmetry spares nearly half."""
    if not in_blocks:
        return rows @ rows.T
    gram = rows.new_empty(len(rows), len(rows))
    size = max(128, len(rows) // 12)

    def fill(start: int) -> None:
        block = rows[start : start + size] @ rows[start:].T
        gram[start : start + size, start:], gram[start:, start : start + size] = block, block.T

    side_by_side(fill, range(0, len(rows), size))
    return gram


def _weights(features: Tensor, dual: Tensor) -> Tensor:
    return torch.cat([part.double().T @ dual for part in features.split(1024, dim=1)])


def _best_penalty(kernel: Tensor, targets: Tensor) -> tuple[float, Tensor]:
    """Return the best of `PENALTIES`, and each record's squared leave-one-out error with it."""
    kernel = kernel.double()
    means = kernel.mean(dim=0)
    centred = kernel - means - means[:, None] + means.mean() + INTERCEPT_VARIANCE / len(kernel)
    spectrum = _Spectrum(centred, targets)
    errors = [spectrum.residuals(penalty).square().sum(dim=1) for penalty in PENALTIES]
    best = int(torch.stack(errors).mean(dim=1).argmin())
    return PENALTIES[best], errors[best]


def _factor(products: Tensor, penalty: float) -> Tensor:
    """The products were summed in float32, so the penalty is kept above their rounding error."""
    penalised = products.clone()
    penalised.diagonal().add_(max(penalty, 1e-7 * float(products.trace() - INTERCEPT_VARIANCE)))
    return torch.linalg.cholesky(penalised)
