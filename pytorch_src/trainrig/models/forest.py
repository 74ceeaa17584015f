"""Gradient-boosted trees: grown by scikit-learn, and then kept and applied as plain tensors.

So a stored model holds no pickle, needs no particular scikit-learn, and can be traced to ONNX.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

LARGEST = float(np.finfo(np.float32).max)
BINS = 255
MOST_DEPTH = 12
LEAVES = (4, 12, 36, 108)
"""The sizes of tree that are tried, if there are `RECORDS_A_LEAF`."""
RECORDS_A_LEAF = 150
TRIAL_RATE = 0.15
STUMP_RATE, MOST_STUMPS = 0.3, 1000
LEAF_COST, VALUE_COST = 5e-5, 5e-9
"""What a tree costs, in seconds of one core: for each leaf, and for each cell of the table."""
PAIRS = 2**17
"""Of a record and a tree: so many walk at a time, which a processor's cache holds."""
NEVER = -20.0
"""The logit of a class that no training record has."""


class Rows(NamedTuple):
    """Records to learn from, or to stop by."""

    table: np.ndarray
    """(records, columns): first any categories, as codes below `BINS`, then numbers or NaN."""
    targets: np.ndarray
    """(records, outputs): numbers and one-hot classes, with NaN where unknown."""
    weights: np.ndarray
    """(records, outputs): how much each target counts."""

    def at(self, records: np.ndarray | slice) -> "Rows":
        return Rows(*(part[records] for part in self))


class Layout(NamedTuple):
    """What the columns and the outputs are."""

    categorical: int
    """How many columns hold categories."""
    core: np.ndarray
    """The columns, with all those of categories, that may do better without the others."""
    classes: Sequence[slice]
    """The outputs of each target that has classes. Any other output is a number."""
    stumps_first: bool
    """Whether a number gets a second forest, which starts with trees of a single cut."""


class Tree(NamedTuple):
    output: int
    nodes: np.ndarray
    """As scikit-learn has them: each node is followed by its left child."""
    sets: np.ndarray
    """(nodes on a category, BINS + 1): the codes that go left."""


class Forest(nn.Module):
    """Maps (batch, columns) to (batch, outputs): each output is the sum of its trees' leaves.

    The nodes of all trees are numbered in one sequence. A record goes from a node to the next one
    if its number is at most the node's threshold, or its category is in the node's set. Else it
    goes to `right`, which for a leaf is the leaf itself.
    """

    column: Tensor
    threshold: Tensor
    set_of: Tensor
    sets: Tensor
    """(sets, codes): which categories each set holds. That of a node on a number holds none."""
    right: Tensor
    value: Tensor
    roots: Tensor
    outputs: Tensor
    """(trees, outputs): 1 where a tree adds to an output."""
    start: Tensor
    levels: Tensor
    """The nodes at each depth. Only its length is used, which a traced graph can know."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("column", "set_of", "right", "roots", "levels"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int32))
        for name in ("threshold", "value", "outputs", "start"):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("sets", torch.zeros(0, dtype=torch.bool))

    @property
    def tree_count(self) -> int:
        return len(self.roots)

    def forward(self, table: Tensor) -> Tensor:
        # Each column comes twice: for the nodes that send an empty cell left, and for the others.
        is_empty, table = table.isnan(), table.clamp(-LARGEST, LARGEST)
        both = torch.cat([table.where(~is_empty, fill) for fill in (-LARGEST, torch.inf)], dim=1)
        if torch.compiler.is_exporting():
            leaves = self._leaves(both, self.roots)
        else:
            most = self.tree_count if both.is_cuda else PAIRS // max(len(both), 1) + 1
            leaves = torch.cat([self._leaves(both, some) for some in self.roots.split(most)], dim=1)
        return leaves @ self.outputs + self.start

    def _leaves(self, table: Tensor, roots: Tensor) -> Tensor:
        """(batch, trees): the value of the leaf that each record reaches from each root."""
        count, width = table.shape
        rows = torch.arange(count, dtype=torch.int32, device=table.device) * width
        row = rows[:, None].expand(-1, len(roots)).flatten()
        node, cells = roots.expand(count, -1).flatten(), table.flatten()
        for _ in range(len(self.levels) - 1):
            cell = cells.index_select(0, row + self.column.index_select(0, node))
            goes_left = cell <= self.threshold.index_select(0, node)
            if len(self.sets) > 1:
                codes = self.sets.shape[1]
                place = self.set_of.index_select(0, node) * codes + cell.clamp(0, codes - 1).int()
                goes_left = goes_left | self.sets.flatten().index_select(0, place)
            before, node = node, torch.where(goes_left, node + 1, self.right.index_select(0, node))
            if not torch.compiler.is_exporting() and node.equal(before):
                break
        return self.value.index_select(0, node).reshape(-1, len(roots))

    def grow(self, training: Rows, validation: Rows, layout: Layout, budget: float) -> None:
        """Boost trees for each target, until the loss on `validation` stalls.

        `budget` is in seconds of one core, as the costs above estimate them. No clock is read.
        """
        from threadpoolctl import threadpool_limits

        categorical, classes = layout.categorical, layout.classes
        edges = np.array([_edges(values) for values in training.table.T])
        edges[:categorical] = np.arange(BINS)
        training, validation = (_binned(rows, edges) for rows in (training, validation))
        start, trees = np.zeros(training.targets.shape[1]), []
        numbers = np.setdiff1d(np.arange(len(start)), np.r_[(*classes, slice(0))])
        budget /= len(numbers) + sum(_trees_for(at.stop - at.start) for at in classes)
        for at in [*classes, *(slice(number, number + 1) for number in numbers)]:
            booster = _Booster(training, validation, layout, at, at in classes, budget)
            # Threads would wait for each other more than they would work on trees this small.
            with threadpool_limits(1, "openmp"):
                start[at], grown = booster.trees()
            trees += grown
        if trees:
            self._keep(start, trees, edges, int(training.table[:, :categorical].max(initial=0)) + 1)

    def _keep(self, start: np.ndarray, trees: list[Tree], edges: np.ndarray, codes: int) -> None:
        sizes = np.array([len(tree.nodes) for tree in trees])
        roots, nodes = sizes.cumsum() - sizes, np.concatenate([tree.nodes for tree in trees])
        is_leaf, has_set = nodes["is_leaf"] == 1, _has_set(nodes)
        bins = nodes["num_threshold"].clip(0, BINS - 1).astype(int)
        # The last code stands for any that is higher than training's.
        sets = np.concatenate([tree.sets for tree in trees])[:, [*range(codes), BINS]]
        found = {
            "column": nodes["feature_idx"] + len(edges) * (nodes["missing_go_to_left"] == 0),
            "threshold": np.where(is_leaf | has_set, -np.inf, edges[nodes["feature_idx"], bins]),
            "set_of": has_set.cumsum() * has_set,
            "sets": np.pad(sets, ((1, 0), (0, 0))),
            "right": np.where(is_leaf, np.arange(len(nodes)), nodes["right"] + roots.repeat(sizes)),
            "value": nodes["value"] * is_leaf,
            "roots": roots,
            "outputs": np.eye(len(start))[[tree.output for tree in trees]],
            "start": start,
            "levels": np.bincount(nodes["depth"]),
        }
        for name, values in found.items():
            setattr(self, name, torch.from_numpy(values).to(self.get_buffer(name)).contiguous())


def _edges(values: np.ndarray) -> np.ndarray:
    """Return the upper edge of each of a column's `BINS`. Each lies midway between two values.

    A common value gets one bin, so that an amount that is mostly 0 has all the others.
    """
    distinct, counts = np.unique(values[np.isfinite(values)].astype(float), return_counts=True)
    last = np.arange(len(distinct) - 1)
    if len(distinct) > BINS:
        for _ in range(4):
            counts = np.minimum(counts, counts.sum() / BINS)
        ends = counts.cumsum().searchsorted(np.arange(1, BINS) * counts.sum() / BINS)
        last = np.unique(ends.clip(max=len(distinct) - 2))
    edges = (distinct[last] + distinct[last + 1]) / 2
    return np.pad(edges, (0, BINS - len(edges)), constant_values=LARGEST).astype(np.float32)


def _binned(rows: Rows, edges: np.ndarray) -> Rows:
    bins = [own.searchsorted(values) for own, values in zip(edges, rows.table.T, strict=True)]
    table = np.where(np.isnan(rows.table), np.nan, np.stack(bins, axis=1).clip(max=BINS - 1))
    return rows._replace(table=table)


def _has_set(nodes: np.ndarray) -> np.ndarray:
    return (nodes["is_categorical"] == 1) & (nodes["is_leaf"] == 0)


def _trees_for(classes: int) -> int:
    """Of two classes, only the second needs a logit."""
    return 1 if classes == 2 else classes


class _Shape(NamedTuple):
    leaves: int
    leaf_records: int
    """The fewest records in a leaf."""
    columns: np.ndarray


@dataclass(frozen=True)
class _Booster:
    """Grows the trees of one target, the outputs `at`. Each tree of a round has `budget`."""

    training: Rows
    validation: Rows
    layout: Layout
    at: slice
    has_classes: bool
    budget: float

    def trees(self) -> tuple[np.ndarray, list[Tree]]:
        """Return each output's starting value, and the trees."""
        table, target, weights = self._known(self.training)
        outputs = np.unique(target) if self.has_classes else np.zeros(1, int)
        start = np.full(self.at.stop - self.at.start, NEVER * self.has_classes)
        start[outputs] = 0
        if len(outputs) < 1 + self.has_classes or not len(target):
            return start, []
        data = {"X": table, "y": target, "sample_weight": weights}
        table, target, weights = self._known(self.validation)
        usable = np.isin(target, outputs) | (not self.has_classes)
        if usable.any():
            data |= {"X_val": table[usable], "y_val": target[usable]}
            data["sample_weight_val"] = weights[usable]
        shapes = self._shapes(*data["X"].shape)
        designs = [(shapes, None)]
        if self.layout.stumps_first and "X_val" in data and not self.has_classes:
            # Stumps learn each column's own effect from all records, where a larger tree learns it
            # anew in each branch. Which does better is too close for validation records to tell.
            stumps = self._fit(data, shapes[0]._replace(leaves=2), None, STUMP_RATE, share=0.08)
            designs.append((shapes[1:3] or shapes, stumps))
        outputs, grown = outputs[-_trees_for(len(outputs)) :], []
        seen = [np.unique(codes).astype(int) for codes in data["X"].T[: self.layout.categorical]]
        for shapes, stumps in designs:
            shape = self._best_shape(data, shapes, stumps)
            fitted = self._fit(data, shape, stumps, rate=0.05, share=0.7 / len(designs))
            # scikit-learn has no public way to its trees. A test holds ours to its predictions.
            rounds = fitted._predictors
            if fitted.do_early_stopping_:
                rounds = rounds[: max(1, int(fitted.validation_score_.argmax()))]
            start[outputs] = fitted._baseline_prediction[0]
            for trees in rounds:
                for output, tree in zip(outputs, trees, strict=True):
                    tree.nodes["value"] /= len(designs)
                    grown.append(_tree(tree, self.at.start + output, shape.columns, seen))
        return start, grown

    def _known(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        targets, weights = rows.targets[:, self.at], rows.weights[:, self.at.start]
        known = ~np.isnan(targets[:, 0]) & (weights > 0)
        target = targets[known].argmax(axis=1) if self.has_classes else targets[known, 0]
        return rows.table if known.all() else rows.table[known], target, weights[known]

    def _shapes(self, records: int, columns: int) -> list[_Shape]:
        """Small trees find effects that add up, and large ones interactions.

        Full leaves and few columns help where records repeat each other, as overlapping windows do.
        """
        least = int(np.clip(records // 50, 1, 20))
        shapes = [
            _Shape(leaves, least, np.arange(columns))
            for leaves in LEAVES
            if leaves == LEAVES[0] or records >= leaves * RECORDS_A_LEAF
        ]
        if len(self.layout.core) < columns:
            fuller = [
                shape._replace(leaf_records=int(np.clip(records // 100, least, 150)))
                for shape in shapes
            ]
            shapes = [shapes[0], *fuller[:3]]
            shapes += [shape._replace(columns=self.layout.core) for shape in fuller[:2]]
        return shapes

    def _best_shape(self, data: dict[str, np.ndarray], shapes: list[_Shape], stumps: Any) -> _Shape:
        """Try the shapes in fast fits, and return the one that does best on validation records."""

        def loss(shape: _Shape) -> float:
            return -self._fit(data, shape, stumps, TRIAL_RATE, share=0.08).validation_score_.max()

        return min(shapes, key=loss) if shapes[1:] and "X_val" in data else shapes[0]

    def _fit(
        self, data: dict[str, np.ndarray], shape: _Shape, stumps: Any, rate: float, share: float
    ) -> Any:
        """Boost, going on from any fitted `stumps`.

        Where `share` of the budget allows few rounds, each takes a larger step than `rate`.
        """
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        data = data | {key: data[key][:, shape.columns] for key in data if key.startswith("X")}
        records, columns = data["X"].shape
        cost = LEAF_COST * shape.leaves + VALUE_COST * records * columns
        most = MOST_STUMPS if shape.leaves == 2 else 2000 if "X_val" in data else 100
        rounds = int(np.clip(share * self.budget / cost, 20, most))
        rate = min(max(rate, 15 / rounds), 0.4)
        kind = HistGradientBoostingClassifier if self.has_classes else HistGradientBoostingRegressor
        return (
            (deepcopy(stumps) if stumps else kind())
            .set_params(
                warm_start=bool(stumps),
                learning_rate=rate,
                max_iter=rounds + (stumps.n_iter_ if stumps else 0),
                max_leaf_nodes=shape.leaves,
                max_depth=MOST_DEPTH,
                min_samples_leaf=shape.leaf_records,
                l2_regularization=1.0,
                max_features=1.0
                if shape.leaves == 2
                else float(np.clip(2 / columns**0.5, 0.2, 0.6)),
                categorical_features=np.arange(columns) < self.layout.categorical,
                early_stopping="X_val" in data,
                n_iter_no_change=round(2.5 / rate),
                tol=1e-5,
                random_state=int(torch.randint(2**31, ())),
            )
            .fit(**data)
        )


def _tree(tree: Any, output: int, columns: np.ndarray, seen: Sequence[np.ndarray]) -> Tree:
    """scikit-learn numbers the codes that it has `seen`, and takes any other for an empty cell."""
    nodes = tree.nodes[_has_set(tree.nodes)]
    words = tree.raw_left_cat_bitsets[nodes["bitset_idx"]].astype("<u4")
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    sets = nodes["missing_go_to_left"][:, None].repeat(BINS + 1, axis=1)
    for column in np.unique(nodes["feature_idx"]):
        at = np.flatnonzero(nodes["feature_idx"] == column)
        sets[np.ix_(at, seen[column])] = bits[at, : len(seen[column])]
    tree.nodes["feature_idx"] = columns[tree.nodes["feature_idx"]]
    return Tree(output, tree.nodes, sets.astype(bool))
