"""A model for series: fixed features from random kernels and shapelets, and a linear head."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from trainrig.data.threads import idle_cores, side_by_side
from trainrig.errors import ConfigError
from trainrig.models import ridge
from trainrig.models.base import Examples, Model
from trainrig.models.series_features import SeriesFeatures
from trainrig.terminal import progress_bar

MOST_IN_MEMORY = 5000
"""Up to this many records, all their features are held at once."""
PART_SIZE = 2000
MOST_FOR_CHOOSING = 800
FEWEST_FOR_THREADS = 16
Taps = Annotated[int, Field(ge=3)]

USUAL_SHARES: Mapping[str, float] = {
    "shape share": 3.0,
    "shape peak": 2.5,
    "shape place": 0.25,
    "swing share": 2.5,
    "swing peak": 0.1,
    "swing place": 0.25,
    "level share": 0.5,
    "level peak": 0.25,
    "level place": 0.25,
    "shape distance": 3.0,
    "swing distance": 1.5,
    "level distance": 0.7,
    "shape closeness": 4.0,
    "swing closeness": 3.5,
    "level closeness": 1.0,
    "values": 0.1,
    "table": 1.0,
    "products": 0.25,
}
"""Each family's share of the features' variance, and so of what the head can use cheaply."""
EMPHASES = (
    ("shape share", "shape peak", "swing share"),
    *(("shape share", "shape peak"), ("shape peak",), ("swing share", "swing peak")),
    *(("level share", "level peak", "level place"), ("shape place", "swing place", "level place")),
    *(("values",), ("table",), ("products",), ("table", "values", "level share", "level peak")),
    *(("shape distance", "shape closeness"), ("level share", "level distance", "level closeness")),
)
"""Families that get most of the variance instead, where that clearly predicts better."""


class Rocket(Model):
    """Random convolution kernels and a ridge head, after ROCKET (Dempster, Petitjean, Webb 2020).

    `fit` draws about that many `kernels` and `shapelets` (by default as many), each read at up to
    `positions` places, and solves for the head. The shapelets have each of `shapelet_taps` in equal
    numbers. `whitened`, half of both weigh a window's detail as much as its slope.

    `by_relevance`, features that tell more of the target weigh more. `bounded` keeps them near
    their training range, and for classes `squashed` damps their far values. A `discriminant` turns
    the outputs for three or more classes into logits, which are scaled so that leave-one-out
    probabilities are calibrated. With `train_head`, the optimizer goes on from there with the
    task's own loss; without, no step is taken.
    """

    def __init__(
        self,
        series: Sequence[Sequence[PositiveInt]],
        out_features: PositiveInt,
        columns: Sequence[NonNegativeInt] = (),
        kernels: PositiveInt = 2048,
        positions: PositiveInt = 1024,
        train_head: bool = False,
        shapelets: NonNegativeInt | None = None,
        by_relevance: bool = True,
        bounded: bool = True,
        shapelet_taps: Annotated[Sequence[Taps], Field(min_length=1)] = (21, 9),
        whitened: bool = True,
        squashed: bool = True,
        discriminant: bool = True,
    ) -> None:
        super().__init__()
        if not series or any(len(shape) != 2 for shape in series):
            raise ValueError("it needs series, and no images, as inputs. Try model=auto.")
        self.features = SeriesFeatures(
            series,
            columns,
            kernels=kernels,
            shapelets=kernels if shapelets is None else shapelets,
            shapelet_taps=shapelet_taps,
            positions=positions,
            whitened=whitened,
            squashed=squashed,
            bounded=bounded,
        )
        self.by_relevance = by_relevance
        self.encoded_size, self.trains_head = self.features.count, train_head
        self.head = nn.Linear(self.features.count, out_features).requires_grad_(train_head)
        self.gain: Tensor
        self.offset: Tensor
        self.register_buffer("gain", torch.ones(out_features))
        self.register_buffer("offset", torch.zeros(out_features))
        self.discriminant: Tensor | None
        unchanged = torch.eye(out_features + 1, out_features)
        self.register_buffer("discriminant", unchanged if discriminant else None)

    def encode(self, *inputs: Tensor) -> list[Tensor]:
        # Thresholds this fine would not survive 16 bits.
        with torch.autocast(inputs[0].device.type, enabled=False):
            is_traced = torch.compiler.is_compiling()
            if is_traced or inputs[0].is_cuda or len(inputs[0]) < FEWEST_FOR_THREADS:
                return [self.features(*inputs)]
            with idle_cores():
                return [self.features(*inputs)]

    def forward(self, features: Tensor) -> Tensor:
        """(batch, features), as `encode` gives them, to (batch, out_features)."""
        outputs = self.head(features)
        if self.discriminant is not None:
            outputs = outputs @ self.discriminant[:-1] + self.discriminant[-1]
        return outputs * self.gain + self.offset

    @idle_cores()
    def fit(self, examples: Examples) -> None:
        order = torch.randperm(examples.count).numpy()
        for parameter in self.head.parameters():
            parameter.zero_()
        self.features.draw(examples, order)
        parts = self._parts(examples, order)
        classes = sum(at.stop - at.start for at in examples.class_outputs)
        first = self.features.standardise(next(parts), for_classes=classes == len(self.gain))
        targets = self._targets(examples, order)
        shares, penalty = USUAL_SHARES, 1.0
        if targets is not None:
            shares, penalty = self._choose_shares(first, targets)
        first *= self.features.weigh(self.features.factors(shares))
        if targets is None:
            return
        if self.by_relevance:
            solution = self._solve_by_relevance(examples, first, parts, _centred(targets), penalty)
        else:
            solution = _solve(first, parts, _centred(targets), penalty)
        left_out = self._add_to_head(solution, targets)
        if self.discriminant is not None:
            for at in examples.class_outputs:
                if at.stop - at.start > 2:  # Between two classes, `offset` does as much.
                    rule, left_out[:, at] = ridge.discriminant(left_out[:, at], targets[:, at])
                    self.discriminant[at, at], self.discriminant[-1, at] = rule[:-1], rule[-1]
        self._calibrate(examples, order[: len(left_out)], left_out)
        examples.note_left_out(order[: len(left_out)], left_out * self.gain + self.offset)

    def adapt(self, examples: Examples) -> None:
        """Keep the kernels, and add to the head a ridge solution for what it gets wrong."""
        order = np.random.RandomState(0).permutation(examples.count)
        if (targets := self._targets(examples, order)) is None:
            return
        errors = targets - torch.cat([self.head(part) for part in self._parts(examples, order)])
        parts = self._parts(examples, order)
        first = next(parts)
        some = first[:MOST_FOR_CHOOSING]
        _, penalty = ridge.choose_kernel([some @ some.T], _centred(errors)[: len(some)])
        self._add_to_head(_solve(first, parts, _centred(errors), penalty), errors)

    def _parts(self, examples: Examples, order: np.ndarray) -> Iterator[Tensor]:
        """The features of the records `order`: all at once, or in parts if they are many."""
        size = MOST_IN_MEMORY if len(order) <= MOST_IN_MEMORY else PART_SIZE
        for start in range(0, len(order), size):
            found: list[Tensor] = []
            self.features.to(examples.device)
            with progress_bar("Finding features", len(order)) as update:
                for inputs in examples.inputs(order[start : start + size]):
                    found.append(self.encode(*(x.to(examples.device) for x in inputs))[0].cpu())
                    update(start + sum(map(len, found)))
            self.features.cpu()
            yield torch.cat(found)

    def _targets(self, examples: Examples, order: np.ndarray) -> Tensor | None:
        """None if the task wants other outputs than its targets, so that only steps can help."""
        targets = examples.targets(order)
        if targets.shape[1] == self.head.out_features:
            return targets.double()
        if not self.trains_head:
            raise ConfigError("this task needs it to be true.", "model.args.train_head")
        return None

    def _choose_shares(
        self, features: Tensor, targets: Tensor
    ) -> tuple[Mapping[str, float], float]:
        families = self.features.families(features[:MOST_FOR_CHOOSING])
        families = {name: values for name, values in families.items() if values.any()}
        grams = side_by_side(lambda values: values @ values.T, families.values())
        kernels = dict(zip(families, grams, strict=True))
        if not kernels:
            return USUAL_SHARES, 1.0
        total = sum(USUAL_SHARES[name] for name in kernels)
        usual = {name: USUAL_SHARES[name] / total for name in kernels}
        candidates = [usual] + [
            {name: 0.1 * usual[name] + 0.9 * (name in names) / len(names) for name in usual}
            for names in EMPHASES
            if kernels.keys() >= set(names)
        ]
        mixed = (torch.stack([c[n] * kernels[n] for n in c]).sum(dim=0) for c in candidates)
        best, penalty = ridge.choose_kernel(mixed, _centred(targets)[:MOST_FOR_CHOOSING])
        return candidates[best], penalty

    def _solve_by_relevance(
        self,
        examples: Examples,
        first: Tensor,
        rest: Iterator[Tensor],
        targets: Tensor,
        penalty: float,
    ) -> ridge.Solution:
        if len(targets) <= MOST_FOR_CHOOSING:
            has_classes = bool(examples.class_outputs)
            return ridge.solve_by_relevance(first, targets, prefer_small=has_classes)
        # One fold is then enough to judge by.
        judges = len(first) // ridge.FOLDS
        first *= self.features.weigh(ridge.relevance(first[judges:], targets[judges : len(first)]))
        return _solve(first, rest, targets, penalty, judges)

    def _add_to_head(self, solution: ridge.Solution, targets: Tensor) -> Tensor:
        """Return the leave-one-out outputs, for as many records as the solution has residuals."""
        mean = targets.nanmean(dim=0).nan_to_num()
        self.head.weight.add_(solution.weight.T.float())
        self.head.bias.add_((solution.bias + mean).float())
        return (_centred(targets)[: len(solution.residuals)] - solution.residuals + mean).float()

    def _calibrate(self, examples: Examples, at: np.ndarray, left_out: Tensor) -> None:
        """Fit a gain for each target's logits, and an offset for each class, by the task's loss.

        Priors on both keep a few records that are all classified rightly from claiming certainty.
        """
        if not examples.class_outputs:
            return
        members = torch.zeros(len(examples.class_outputs), self.head.out_features)
        for target, outputs in enumerate(examples.class_outputs):
            members[target, outputs] = 1
        log_gains = torch.zeros(len(members), requires_grad=True)
        offsets = torch.zeros(self.head.out_features, requires_grad=True)
        loss = examples.loss(at)

        def settle() -> Tensor:
            self.gain = ((log_gains + math.log(5)) @ members).exp()
            self.offset = offsets * members.sum(dim=0)
            prior = 2 * log_gains.square().sum() + 5 * offsets.square().sum()
            total = (loss(left_out * self.gain + self.offset) + prior) / len(at)
            log_gains.grad, offsets.grad = torch.autograd.grad(total, [log_gains, offsets])
            self.gain, self.offset = self.gain.detach(), self.offset.detach()
            return total.detach()

        with torch.enable_grad():
            search = _LBFGS([log_gains, offsets], max_iter=50, line_search_fn="strong_wolfe")
            search.step(settle)
            settle()


class _LBFGS(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As PyTorch's, which would import its compiler and so take longer than a small fit."""
        self.param_groups.append(self.defaults | param_group)


def _solve(
    first: Tensor,
    rest: Iterator[Tensor],
    targets: Tensor,
    penalty: float,
    judges: int | None = None,
) -> ridge.Solution:
    """`penalty` was chosen on few records, and without relevance, so its neighbours are tried."""
    powers = range(-3, 2) if judges else range(-1, 2) if len(targets) > MOST_FOR_CHOOSING else [0]
    penalties = [penalty * 4**power for power in powers]
    # Blocks round otherwise, so a fit without relevance, which stored runs repeat, takes none.
    in_blocks = judges is not None
    if len(first) == len(targets):
        return ridge.solve(first, targets, penalties, judges, in_blocks)
    parts = zip(chain([first], rest), targets.split(len(first)), strict=True)
    return ridge.solve_in_parts(parts, penalties, judges, in_blocks)


def _centred(targets: Tensor) -> Tensor:
    """Unknown targets become 0. The known ones are stretched, so that the fit is not shrunk."""
    known = (~targets.isnan()).double().mean(dim=0)
    return ((targets - targets.nanmean(dim=0)) / known).nan_to_num()
