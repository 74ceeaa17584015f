"""Predicting numbers: scalars or arrays, one target or several, each with its interval."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from trainrig.config.schema import Spec
from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy, valid_of
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, measured, percent
from trainrig.models.columns import Columns
from trainrig.tasks.base import Outputs, Problem, Tally
from trainrig.tasks.head import Head, require_width
from trainrig.tasks.hooks import Passes, means_of
from trainrig.tasks.threshold import NOT_CALIBRATED, Share, Threshold, independent_tail, places_of
from trainrig.terminal import log

FEWEST_RECORDS, MOST_RECORDS, MOST_INPUTS = 300, 20_000, 64
BINS, MOST_CATEGORIES, FOLDS, STEPS = 8, 16, 5, 12
PENALTIES = ((1e6, 1e6), *((10.0, on_inputs) for on_inputs in (1e6, 3000, 300, 30)))
"""Pairs for the prediction's weights and the inputs'. The first makes all spreads the same."""
LARGEST_RATIO = 8
"""An error counts as at most this many spreads, so that one wild target widens nothing."""
FARTHEST = 2.0
"""A limit on the logarithm of a spread, whose mean is about 1."""


class Spread(nn.Module):
    """Maps (batch, columns), a prediction and then the record's inputs, to a factor near 1.

    The factor's logarithm is a sum of one broken line for each column. It has no steps, so
    rounding in the prediction cannot make an interval jump.
    """

    weight: Tensor

    def __init__(self, input_columns: Sequence[int]) -> None:
        super().__init__()
        self.columns = Columns([0, *input_columns], BINS, MOST_CATEGORIES)
        width = self.columns.number_count * BINS + self.columns.row_count + 1
        self.register_buffer("weight", torch.zeros(width))

    def forward(self, table: Tensor) -> Tensor:
        return _factor((self._features(table) * self.weight).sum(dim=1))

    def fit(self, table: np.ndarray, errors: np.ndarray) -> np.ndarray | None:
        """Fit a gamma regression of the absolute `errors`, and return each record's factor.

        That comes from a fit to the other stretches of records, as a new record's does.
        Returns None if they tell no more than one width for all would.
        """
        known = np.flatnonzero(np.isfinite(errors) & np.isfinite(table).all(axis=1))
        if len(known) < FEWEST_RECORDS or not errors[known].any():
            return None
        places, every_row = np.arange(len(table)), torch.from_numpy(table)
        known = known[:: len(known) // MOST_RECORDS + 1]
        rows, errors = every_row[known], errors[known].astype(float)
        self.columns.fit_to([rows], len(rows))
        typical = errors.clip(max=np.quantile(errors, 0.99) or np.inf).mean()
        features, sizes = self._features(rows).double(), torch.from_numpy(errors / typical)
        every_fold = torch.from_numpy(np.searchsorted(known, places) * FOLDS // (len(known) + 1))
        fold = every_fold[known]

        def weights_for(penalties: tuple[float, float]) -> Tensor:
            others = (fold != left_out for left_out in range(FOLDS))
            return torch.stack([_solve(features[at], sizes[at], *penalties) for at in others])

        weights = [weights_for(penalties) for penalties in PENALTIES]
        factors = [_factor((features * by_fold[fold]).sum(dim=1)) for by_fold in weights]
        losses = [(f.log() + (sizes / f).clamp(max=LARGEST_RATIO)).mean() for f in factors]
        if not (best := int(torch.stack(losses).argmin())):
            return None
        self.weight.copy_(_solve(features, sizes, *PENALTIES[best]))
        parts = (self._features(part) @ weights[best].float().T for part in every_row.split(4096))
        return _factor(torch.cat([*parts]).gather(1, every_fold[:, None]))[:, 0].numpy()

    def _features(self, table: Tensor) -> Tensor:
        """The prediction's ramps come first, and a constant last."""
        parts = [self.columns.ramps(table.index_select(1, self.columns.numbers_at)).flatten(1)]
        if self.columns.row_count:
            one_hot = table.new_zeros(table.shape[0], self.columns.row_count)
            parts.append(one_hot.scatter(1, self.columns.rows(table), 2.0))
        return torch.cat([*parts, torch.ones_like(table[:, :1])], dim=1)


def _factor(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(-FARTHEST, FARTHEST).exp()


def _solve(features: Tensor, sizes: Tensor, on_prediction: float, on_inputs: float) -> Tensor:
    """Fisher scoring, whose matrix for this model is the same at every step."""
    penalty = torch.full_like(features[0], on_inputs)
    penalty[:BINS], penalty[-1] = on_prediction, 0
    factor = torch.linalg.cholesky(features.T @ features + penalty.diag())
    weight = torch.zeros_like(penalty)
    for _ in range(STEPS):
        ratios = (sizes / _factor(features @ weight)).clamp(max=LARGEST_RATIO)
        slope = features.T @ (ratios - 1) - penalty * weight
        weight += 0.7 * torch.cholesky_solve(slope[:, None], factor)[:, 0]
    return weight


FEW_VALUES = 10
MOST_TARGETS_CALIBRATED_UNASKED = 8
MOST_CHANNELS_APART = 32
METRICS = ("mae", "rmse", "coverage", "interval_width")
SPREAD_TABLE = "spread_table"
"""An output only while calibrating: what a record's `Spread` is a function of."""
PREDICTED = ("prediction", "prediction_low", "prediction_high")


class Regression(Head):
    """Squared error, or `loss`, on the scaled targets. Metrics are in the data's units.

    With several targets, outputs and metrics carry each one's name, as in `mae_width`; plain
    `mae` is that of the first. So it is with channels in different units, unless `pool_units`
    averages over them. `coverage` adds `prediction_low` and `prediction_high`: a conformal
    interval that holds that share of the targets, from the errors on validation records. If it
    is `adaptive`, a scalar's interval is wider for the kinds of record that had larger errors.
    """

    score = "mae"
    adjustable: ClassVar[Sequence[str]] = ("coverage",)

    def __init__(
        self,
        loss: Spec | None = None,
        coverage: Share | None = None,
        pool_units: bool = False,
        adaptive: bool = True,
    ) -> None:
        super().__init__(loss)
        self.coverage, self.pool_units, self.adaptive = coverage, pool_units, adaptive
        self._is_calibrating = False

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.targets = problem.targets
        if self.names_its_targets:
            self.score = self.key("mae", self.targets[0])
        self._is_one_of_several = self.names_its_targets
        self.names_its_targets |= len(self.targets) > 1
        for target in self.targets:
            self._require_fixed_size(target)
            if problem.scales.categories(target.name) is not None:
                raise ConfigError(
                    f"'{target.name}' holds categories. Try task="
                    f"{'multi' if len(self.targets) > 1 else 'classification'} or a subclass.",
                    "data_loader.args.target",
                )
        self.shapes = [tuple(size or 0 for size in target.shape) for target in self.targets]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.mean: Tensor
        self.register_buffer("mean", torch.zeros(sum(self.sizes), dtype=torch.float64))
        scalars = [field for field in problem.inputs if not field.shape]
        self._spread_inputs = scalars if len(scalars) <= MOST_INPUTS else []
        self.spreads = nn.ModuleDict(
            {at: self._new_spread() for at in self.fitted.get("spreads", ())}
        )

    @property
    def out_features(self) -> int:
        return sum(self.sizes)

    def fit(self, batches: Iterable[Batch]) -> None:
        totals, counts = np.zeros((2, self.out_features))
        labels: set[float] = set()
        for batch in batches:
            values = np.hstack(
                [self.measured(t, batch).reshape(len(batch.ids), -1) for t in self.targets]
            )
            if self._may_be_classes and len(labels) <= FEW_VALUES:
                labels.update(values.ravel().tolist())
            totals += np.nansum(values, axis=0, dtype=float)
            counts += (~np.isnan(values)).sum(axis=0)
        self.mean = torch.from_numpy(totals / np.maximum(counts, 1))
        self.fitted["error_tails"] = {}
        self._keep_spreads({})
        if 0 < len(labels) <= min(FEW_VALUES, counts[0] / 4):
            name = self.targets[0].name
            advice = (
                f"task.args.classes=[{name}]" if self.names_its_targets else "task=classification"
            )
            log.warning(
                f"'{name}' takes only {counted(len(labels), 'whole value')}. If those are "
                f"classes, set {advice}."
            )

    def calibrate(self, passes: Passes, sizes: Mapping[str, int]) -> None:
        """Keep the sizes of the errors. For a few scalars that is cheap, so it is done unasked."""
        is_cheap = "val" in passes and self.out_features <= MOST_TARGETS_CALIBRATED_UNASKED
        # Leave-one-out predictions may have given tails, which those of training must not replace.
        if not (self.coverage or is_cheap) or ("val" not in passes and self._error_tails):
            return
        split = "val" if "val" in passes else "train"
        self._is_calibrating = self.adaptive and is_cheap
        parts = list(passes[split]())
        self._is_calibrating = False
        tails, spreads = {}, {}
        for at, target in enumerate(self.targets):
            found = [self._errors(outputs, target) for outputs in parts]
            if not (known := [np.abs(errors).ravel() for errors in found if errors is not None]):
                continue
            errors, key = np.concatenate(known), self.key(SPREAD_TABLE, target)
            if key in parts[0]:
                fitted = self._new_spread()
                factors = fitted.fit(np.concatenate([outputs[key] for outputs in parts]), errors)
                if factors is not None:
                    spreads[str(at)], errors = fitted.to(self.mean.device), errors / factors
            tails[target.name] = independent_tail(errors, places_of(parts))
        self._keep_spreads(spreads)
        self.fitted["error_tails"] = {name: tail for name, tail in tails.items() if tail["count"]}
        self.fitted["calibrated_on"] = split

    def loss(self, output: Tensor, batch: Batch) -> tuple[Tensor, float]:
        totals, count = [], 0.0
        for target, size, predicted in zip(
            self.targets, self.sizes, self._flat(output), strict=True
        ):
            scaled, valid = self.problem.scales.scale(target.name, batch), valid_of(target, batch)
            if valid is not None:  # The scaled target is 0 there too.
                predicted = predicted * valid.expand_as(scaled).reshape(-1, size)
            if self.chosen_loss is None:
                total = mse_loss(predicted, scaled.reshape(-1, size), reduction="sum")
                totals.append(total / size if size > 1 else total)
            else:
                totals.append(self.chosen_loss(predicted, scaled.reshape(-1, size)).sum())
            count += scaled.shape[0] if valid is None else float(valid.sum()) / valid[0].numel()
        return sum(totals[1:], totals[0]), count

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        predicted, outputs = self.graph_outputs(output, batch), {}
        for target in self.targets:
            for stem in PREDICTED:
                if (key := self.key(stem, target)) in predicted:
                    outputs[key] = to_numpy(predicted[key])
            if target.name in batch:
                outputs[self.key("target", target)] = self.measured(target, batch)
        if not self._is_calibrating:
            return outputs
        for target, scaled in zip(self.targets, self._split(output), strict=True):
            if not target.shape:
                outputs[self.key(SPREAD_TABLE, target)] = to_numpy(
                    self._spread_table(scaled, batch)
                )
        return outputs

    def graph_outputs(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        outputs = {}
        for at, (target, scaled) in enumerate(zip(self.targets, self._split(output), strict=True)):
            predicted = self.problem.scales.unscale(target.name, scaled)
            outputs[self.key("prediction", target)] = predicted
            if self.coverage and target.name in self._error_tails:
                margin = self._margin(target.name, self.coverage).value
                if str(at) in self.spreads:
                    margin = margin * self.spreads[str(at)](self._spread_table(scaled, batch))
                outputs[self.key("prediction_low", target)] = predicted - margin
                outputs[self.key("prediction_high", target)] = predicted + margin
        return outputs

    def averaged(self, members: Sequence[Head], outputs: Sequence[Mapping[str, Any]]) -> Any:
        """Return the means of the predictions and of their bounds, and the members' spread.

        The arithmetic serves arrays and tensors alike.
        """
        found = {}
        for target in self.targets:
            for stem in PREDICTED:
                key = self.key(stem, target)
                if all(key in own for own in outputs):
                    found[key] = sum(own[key] for own in outputs) / len(outputs)
            key = self.key("prediction", target)
            variance = sum((own[key] - found[key]) ** 2 for own in outputs) / len(outputs)
            found[self.key("prediction_std", target)] = variance**0.5
            if (key := self.key("target", target)) in outputs[0]:
                found[key] = outputs[0][key]
        return found

    averaged_in_graph = averaged

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        tally: Tally = {}
        for target in self.targets:
            true, valid = self.measured(target, batch), valid_of(target, batch)
            errors = outputs[self.key("prediction", target)] - true
            kept = ... if valid is None else np.broadcast_to(to_numpy(valid), errors.shape)
            errors = errors[kept]
            totals = {"mae": np.abs(errors, out=errors).sum()}
            totals["rmse"] = np.square(errors, out=errors).sum()
            if self.coverage and self.key("prediction_low", target) in outputs:
                low, high = (outputs[self.key(stem, target)] for stem in PREDICTED[1:])
                totals["coverage"] = ((low <= true) & (true <= high)).sum()
                totals["interval_width"] = (high - low)[kept].sum()
            for metric, total in totals.items():
                tally[self.key(metric, target)] = (float(total), errors.size)
            if _channels_apart(target) and not self.pool_units:
                tally |= self._by_channel(target, outputs[self.key("prediction", target)] - true)
        if len(self.targets) == 1:
            return tally
        return {name: tally[self.key(name, self.targets[0])] for name in ("mae", "rmse")} | tally

    def summarise(self, tally: Tally) -> dict[str, float]:
        if self._is_one_of_several:
            own = [self.key(metric, self.targets[0]) for metric in METRICS]
            tally = {name: tally[name] for name in own if name in tally}
        means = means_of(tally)
        return {k: math.sqrt(v) if k.startswith("rmse") else v for k, v in means.items()}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        means = self._split(self.mean.expand(len(batch.ids), -1))
        keys = (self.key("prediction", target) for target in self.targets)
        return {"mean": dict(zip(keys, map(to_numpy, means), strict=True))}

    def unit_of(self, metric: str) -> str:
        in_units = ("mae", "rmse", "interval_width")
        for target in self.targets:
            for channel, name in enumerate(_channels_apart(target)):
                if metric in [f"{self.key(stem, target)}_{name}" for stem in in_units]:
                    return target.unit_of(channel)
            if metric in [self.key(stem, target) for stem in in_units]:
                is_first_channel = _channels_apart(target) and not self.pool_units
                return target.unit_of(0) if is_first_channel else target.unit
        is_plain = metric.startswith(in_units) and not self._is_one_of_several
        return self.unit_of(self.key("mae", self.targets[0])) if is_plain else ""

    def cautions(self) -> list[str]:
        if not self.coverage:
            return []
        if not (tails := self._error_tails):
            raise ConfigError(NOT_CALIBRATED, "task.args.coverage")
        margin = self._margin(next(iter(tails)), self.coverage)
        what = f"The {percent(self.coverage, 4)} interval"
        return margin.cautions(what, is_flattered="train" in margin.splits)

    def findings(self, outputs: Outputs) -> list[str]:
        each, found = [], []
        for target in self.targets:
            errors = self._errors(outputs, target)
            if errors is None or not (known := ~np.isnan(errors)).any():
                continue
            parts = [(field, np.abs(v[~np.isnan(v)])) for field, v in by_unit(target, errors)]
            each += [f"{f.name} {measured(v.mean(), f.unit)}" for f, v in parts if len(v)]
            if (high := outputs.get(self.key("prediction_high", target))) is not None:
                margins = (high - outputs[self.key("prediction", target)])[known]
                low, true = (outputs[self.key(s, target)] for s in ("prediction_low", "target"))
                is_inside = (low <= true) & (true <= high)
                mean = " on average" * (str(self.targets.index(target)) in self.spreads)
                found.append(
                    f"Intervals of ±{measured(margins.mean(), target.unit)}{mean} cover "
                    f"{percent(is_inside[known].mean())} of the values of "
                    f"{target.name}, for a coverage of {percent(self.coverage or 0, 4)}."
                )
        if (len(self.targets) > 1 and each) or (len(each) > 1 and not self.pool_units):
            first = next(iter(_channels_apart(self.targets[0])), self.targets[0].name)
            kind = "target" if len(self.targets) > 1 else "channel"
            by_part = f"Mean absolute error by {kind}: {listed(each)}."
            found.insert(0, f"{by_part} The score is that of {first}.")
        return found

    def record_errors(self, outputs: Outputs) -> dict[str, dict[str, np.ndarray]]:
        return {
            f"{target.name} ({target.unit})" if target.unit else target.name: {
                "measured": outputs[self.key("target", target)],
                "predicted": outputs[self.key("prediction", target)],
                "absolute error": np.abs(errors),
            }
            for target in self.targets
            if not target.shape and (errors := self._errors(outputs, target)) is not None
        }

    @staticmethod
    def measured(target: Field, batch: Batch) -> np.ndarray:
        """The target's values, with NaN where they are masked."""
        values, valid = to_numpy(batch[target.name]), valid_of(target, batch)
        return values if valid is None else np.where(to_numpy(valid), values, np.nan)

    @property
    def _may_be_classes(self) -> bool:
        return self.shapes == [()] and np.dtype(self.targets[0].dtype).kind in "biu"

    @property
    def _error_tails(self) -> dict[str, Any]:
        return self.fitted.get("error_tails", {})

    def _margin(self, target: str, coverage: float) -> Threshold:
        """Return the absolute error that the share `coverage` of the targets stay within."""
        return Threshold.of({self.fitted["calibrated_on"]: self._error_tails[target]}, 1 - coverage)

    def _new_spread(self) -> Spread:
        categories = self.problem.scales.categories
        return Spread([len(categories(field.name) or ()) for field in self._spread_inputs])

    def _keep_spreads(self, spreads: Mapping[str, Spread]) -> None:
        """They are named by their target's place, since its name need not be a module's."""
        self.spreads = nn.ModuleDict(spreads)
        self.fitted.pop("spreads", None)
        self.fitted |= {"spreads": list(spreads)} if spreads else {}

    def _spread_table(self, scaled: Tensor, batch: Batch) -> Tensor:
        """Return (batch, columns): the scaled prediction, and the inputs that are scalars."""
        inputs = [self.problem.scales.scale(field.name, batch) for field in self._spread_inputs]
        return torch.stack([column.float() for column in (scaled, *inputs)], dim=1)

    def _errors(self, outputs: Outputs, target: Field) -> np.ndarray | None:
        """Return prediction less target, or None if the outputs lack either."""
        predicted, true = (outputs.get(self.key(s, target)) for s in ("prediction", "target"))
        if predicted is None or true is None or predicted.shape != true.shape:
            return None
        return predicted - true

    def _by_channel(self, target: Field, errors: np.ndarray) -> Tally:
        """A mean over different units says nothing, so the target's own figures are the first's."""
        tally: Tally = {}
        for field, values in by_unit(target, errors):
            known = values[~np.isnan(values)]
            for metric, total in (("mae", np.abs(known).sum()), ("rmse", np.square(known).sum())):
                for key in (self.key(metric, target), f"{self.key(metric, target)}_{field.name}"):
                    tally.setdefault(key, (float(total), known.size))
        return tally

    def _flat(self, output: Tensor) -> Sequence[Tensor]:
        """The model's output as (batch, size) for each target. A series may come channels first."""
        require_width(self, output)
        if output.ndim > 2:
            output = output.movedim(1, -1).flatten(1)
        elif output.ndim == 1:
            output = output[:, None]
        return [output] if len(self.sizes) == 1 else output.split(self.sizes, dim=1)

    def _split(self, output: Tensor) -> list[Tensor]:
        parts = zip(self._flat(output), self.shapes, strict=True)
        return [part.reshape(-1, *shape) for part, shape in parts]


def _channels_apart(target: Field) -> Sequence[str]:
    """The channels, if there are a few and their units are not known to be the same."""
    is_mixed = target.units and not target.unit and 1 < len(target.channels) <= MOST_CHANNELS_APART
    return target.channels if is_mixed else ()


def by_unit(target: Field, values: np.ndarray) -> list[tuple[Field, np.ndarray]]:
    """The target and its values, or each channel's if they must be kept apart."""
    return [
        (Field(name, units=(target.unit_of(channel),)), values[..., channel])
        for channel, name in enumerate(_channels_apart(target))
    ] or [(target, values)]
