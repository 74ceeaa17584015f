"""Boosted trees as a model: alone, and averaged with TabM."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.models.base import Examples, Model
from trainrig.models.columns import Columns
from trainrig.models.forest import BINS, Forest, Layout, Rows
from trainrig.models.tabm import TabM
from trainrig.models.window_features import level, spectrum, trend
from trainrig.terminal import log

MOST_CELLS = 2 * 10**7
"""The trees learn from a sample of the records if those have more features than this in all."""
MIXTURES = 4
RECORDS_FOR_MIXING = 1000
MOST_PAIRS, MOST_PAIRED_COLUMNS, LEAST_CORRELATION = 16, 512, 0.5
STEPS_PER_BAND = 4
"""Narrow bands are noisy, but a short window needs several to tell one tone from another."""
FOLDS, FEWEST_FOR_FOLDS = 5, 50


class Trees(Model):
    """Gradient-boosted trees on table columns, and on the level, trend and spectrum of series.

    A tree cuts along one column at a time. So it also gets the differences between correlated
    columns, and the main mixtures of a series' channels. Validation records choose the size and
    the number of the trees, within a `budget` of about that many seconds of one core.
    Without any, it is the mean of five forests, each of which stops by the fifth that it left out.
    With `stumps_first`, half of a forest for a number from a table starts with single cuts.
    """

    mixing: Tensor
    pairs: Tensor
    slopes: Tensor

    def __init__(
        self,
        out_features: PositiveInt,
        columns: Sequence[NonNegativeInt] = (),
        series: Sequence[Sequence[PositiveInt]] = (),
        budget: PositiveFloat = 30,
        stumps_first: bool = True,
    ) -> None:
        super().__init__()
        if any(len(shape) != 2 for shape in series):
            raise ValueError("it takes table columns and series, and no images. Try model=auto.")
        self.budget, self.out_features, self.series_count = budget, out_features, len(series)
        self.stumps_first = stumps_first and not series
        self.columns = Columns(columns, 1, BINS - 1) if columns else None
        self.forests = nn.ModuleList(Forest() for _ in range(FOLDS))
        channels = series[0][0] if series else 0
        mixtures = min(MIXTURES, channels // 2)
        self.register_buffer("mixing", torch.zeros(mixtures, channels, dtype=torch.float64))
        self.register_buffer("pairs", torch.zeros(0, dtype=torch.long))
        self.register_buffer("slopes", torch.zeros(0, dtype=torch.float64))

    @property
    def tree_count(self) -> int:
        return sum(forest.tree_count for forest in self._grown)

    @property
    def _grown(self) -> list[Forest]:
        return [f for f in self.forests if isinstance(f, Forest) and f.tree_count]

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each series and then the table, to (batch, out_features)."""
        if not self.tree_count:  # No target was known, or all had one class.
            return inputs[0].new_zeros(inputs[0].shape[0], self.out_features)
        with torch.autocast(inputs[0].device.type, enabled=False):
            features = self._features(inputs)
            return torch.stack([forest(features) for forest in self._grown]).mean(dim=0)

    def fit(self, examples: Examples) -> None:
        order = torch.randperm(examples.count).numpy()
        if examples.targets(order[:1]).shape[1] != self.out_features:
            raise ConfigError("trees predict classes and numbers. This task needs more.", "model")
        if self.columns:
            self.columns.fit(examples)
        some = next(examples.inputs(order[:RECORDS_FOR_MIXING]))
        self._fit_mixing(some[0])
        if self.columns and 1 < self.columns.number_count <= MOST_PAIRED_COLUMNS:
            self._fit_pairs(self.columns.numbers(some[-1])[0].double())
        widths = [part.shape[1] for part in self._parts(next(examples.inputs(order[:1])))]
        most, core = max(1000, MOST_CELLS // sum(widths)), np.arange(widths[0])
        categorical = len(self.columns.sizes) if self.columns else 0
        layout = Layout(categorical, core, examples.class_outputs, self.stumps_first)
        at = np.sort(order[:most])
        rows, groups = self._rows(examples, at), examples.groups()[at]
        forests = [Forest().to(self.mixing.device) for _ in range(FOLDS)]
        self.forests = nn.ModuleList(forests)
        if validation := examples.validation:
            held = np.sort(torch.randperm(validation.count)[: most // 4].numpy())
            forests[0].grow(rows, self._rows(validation, held), layout, self.budget)
        elif len(at) < FEWEST_FOR_FOLDS or len(np.unique(groups)) < FOLDS:
            forests[0].grow(rows, rows.at(slice(0)), layout, self.budget)
        else:
            fold = torch.randperm(examples.count).numpy()[groups]
            fold = np.unique(fold, return_inverse=True)[1] % FOLDS
            left_out = torch.zeros(len(at), self.out_features, device=self.mixing.device)
            for number, forest in enumerate(forests):
                is_held = fold == number
                forest.grow(rows.at(~is_held), rows.at(is_held), layout, self.budget / FOLDS)
                if forest.tree_count:
                    parts = torch.from_numpy(rows.table[is_held]).to(left_out).split(1024)
                    left_out[is_held] = torch.cat([forest(part) for part in parts])
            examples.note_left_out(at, left_out, by_groups=True)

    def _features(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat(self._parts(inputs), dim=1)

    def _parts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the columns with each channel's mean and trend, and then the noisier features.

        They are found in float64, lest the size of a batch round one across a threshold.
        """
        series = [values.double() for values in inputs[: self.series_count]]
        series += [self.mixing @ series[0]] if len(self.mixing) else []
        core, others = [], []
        if self.columns:
            table = inputs[-1]
            core += [self.columns.ranks(table), table.index_select(1, self.columns.numbers_at)]
        if len(self.slopes):
            first, second = (core[1].index_select(1, at).double() for at in self.pairs)
            core.append(first - self.slopes * second)
        for values in series:
            levels = level(values)
            core += [levels[..., 0], trend(values)]
            others += [levels[..., 1:], spectrum(values, STEPS_PER_BAND)]
        core, others = ([part.flatten(1).float() for part in parts] for parts in (core, others))
        return [torch.cat(core, dim=1), *others]

    def _fit_mixing(self, series: Tensor) -> None:
        """The principal components of the channels."""
        if len(self.mixing):
            vectors = torch.linalg.eigh(series.double().transpose(0, 1).flatten(1).cov())[1]
            self.mixing.copy_(vectors.T[-len(self.mixing) :])

    def _fit_pairs(self, numbers: Tensor) -> None:
        """The most correlated columns, and the slopes that take their common part away."""
        correlations = numbers.T.corrcoef().nan_to_num().triu(1).flatten()
        at = correlations.abs().argsort(descending=True, stable=True)
        at = at[: min(MOST_PAIRS, numbers.shape[1])]
        at = at[correlations[at].abs() >= LEAST_CORRELATION]
        self.pairs = torch.stack([at // numbers.shape[1], at % numbers.shape[1]])
        first, second = numbers.std(dim=0)[self.pairs]
        self.slopes = correlations[at].sign() * first / second

    def _rows(self, examples: Examples, at: np.ndarray) -> Rows:
        table = torch.cat([self._features(inputs) for inputs in examples.inputs(at)])
        targets = examples.targets(at)
        parts = table, targets, _class_weights(examples, at, targets)
        return Rows(*(part.cpu().numpy() for part in parts))


def _class_weights(examples: Examples, at: np.ndarray, targets: Tensor) -> Tensor:
    """Return (records, outputs): what the task's loss weighs each record by, read off its slope."""
    weights = torch.ones_like(targets)
    with torch.enable_grad():
        outputs = torch.zeros_like(targets).requires_grad_()
        slopes = torch.autograd.grad(examples.loss(at)(outputs), outputs)[0].abs()
    for classes in examples.class_outputs:
        sizes = slopes[:, classes].sum(dim=1, keepdim=True)
        weights[:, classes] = sizes / sizes.mean().clamp(min=1e-30)
    return weights


class TabMWithTrees(TabM):
    """A weighted mean of `TabM` and of `Trees`, whose arguments it takes.

    The steps train TabM alone. Then the trees are grown, and validation records choose their
    share: none, all, or some between. The two err in different ways, so that is mostly a half.
    """

    SHARES = (0, 0.25, 0.5, 0.75, 1)
    PULL = 8
    """Makes the share a half, unless the validation records give evidence for another."""
    share: Tensor

    def __init__(
        self,
        columns: Sequence[NonNegativeInt],
        out_features: PositiveInt,
        budget: PositiveFloat = 30,
        stumps_first: bool = True,
        **network: Any,
    ) -> None:
        super().__init__(columns, out_features, **network)
        self._new_trees = partial(
            Trees, out_features, columns, budget=budget, stumps_first=stumps_first
        )
        self.trees = self._new_trees()
        self.register_buffer("share", torch.zeros(()))

    def forward(self, table: Tensor) -> Tensor:
        if self.training:
            self.share.zero_()  # Trees from `init_from` have no say in which epoch is best.
        outputs = super().forward(table)
        if not self.trees.tree_count or (not torch.compiler.is_exporting() and not self.share):
            return outputs
        return outputs + self.share * (self.trees(table) - outputs)

    def finish(self, examples: Examples) -> None:
        validation = examples.validation
        if not validation:
            self.trees = self._new_trees().to(self.share.device)
            return
        grown = self._new_trees().to(self.share.device)
        grown.fit(examples)
        candidates = [grown, self.trees] if self.trees.tree_count else [grown]
        at = np.unique(np.linspace(0, validation.count - 1, 20_000).astype(int))
        tables, loss = [table for (table,) in validation.inputs(at)], validation.loss(at)
        network = torch.cat([TabM.forward(self, table) for table in tables])
        costs = {}
        for trees in candidates:
            difference = torch.cat([trees(table) for table in tables]) - network
            for share in self.SHARES:
                # The negative log-likelihood, but for a constant, if the errors were normal.
                fit = len(at) / 2 * math.log(float(loss(network + share * difference)) + 1e-30)
                costs[trees, share] = fit + self.PULL * (share - 0.5) ** 2
        trees, share = min(costs, key=costs.__getitem__)
        self.trees = trees if share else self._new_trees().to(self.share.device)
        self.share.fill_(share)
        trees_grown = counted(trees.tree_count, "boosted tree")
        log.info(f"Validation gives {trees_grown} a share of {share:.0%}, and TabM the rest.")
