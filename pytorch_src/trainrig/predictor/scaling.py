"""The scalers of inputs and targets, and warnings about data far outside the training range."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.data import Batch, Field
from trainrig.data.batch import offsets_of, to_numpy, valid_of
from trainrig.data.field import TEXT
from trainrig.data.recipe import Recipe
from trainrig.data.windows import BASELINE
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, measured, suggestion
from trainrig.scalers import CategoryScaler, OpenCategoryScaler, Scaler, samples_of

SCALED = "scaled:"
SHARED_ENTRIES = ("default", "target", "text_inputs")
CATEGORY_TYPES = ("CategoryScaler", "OpenCategoryScaler")
SHORT_NAMES = {
    "standard": "StandardScaler",
    "minmax": "MinMaxScaler",
    "robust": "RobustScaler",
    "none": "NoScaler",
    "category": "CategoryScaler",
    "open_category": "OpenCategoryScaler",
}


def choose_scalers(
    config: Mapping[str, Any], recipe: Recipe, has_class_targets: bool
) -> dict[str, Spec]:
    """Choose each field's scaler: by its own entry, else by that for its kind, else `default`."""
    names = [*recipe.inputs, *recipe.targets]
    if unknown := config.keys() - {*SHARED_ENTRIES, *names}:
        name = min(unknown, key=str)
        advice = suggestion(name, [*SHARED_ENTRIES, *names])
        raise ConfigError(f"this is neither an input nor a target. {advice}", f"scaling.{name}")
    specs = {}
    for name in names:
        is_target, is_text = name in recipe.targets, recipe.fields[name].dtype == TEXT
        has_categories = is_text or (is_target and has_class_targets)
        kind = "target" if is_target else "text_inputs" if is_text else "default"
        keys = [key for key in (name, kind) if key in config]
        if name in SHARED_ENTRIES and has_categories and keys[:1] == [name]:
            # A column may be called `default`, and the entry for numbers is then not its own.
            keys = (
                keys if _spec(config[name], f"scaling.{name}").type in CATEGORY_TYPES else keys[1:]
            )
        key = keys[0] if keys else "default"
        specs[name] = _spec(config.get(key, "standard"), f"scaling.{key}")
        if specs[name].type == "OpenCategoryScaler":
            if is_target or key not in (name, "text_inputs"):
                raise ConfigError("open_category is for an input, by its name.", f"scaling.{key}")
        elif has_categories:
            is_shared = key in ("default", "target")
            if not is_shared and specs[name].type != "CategoryScaler":
                raise ConfigError("it holds categories, not numbers.", f"scaling.{key}")
            specs[name] = _spec("category", "")
    return specs


def _spec(written: Any, key: str) -> Spec:
    if isinstance(written, Mapping):
        return Spec.parse({"module": "trainrig.scalers", **written}, key)
    short = str(written).casefold()
    if short not in SHORT_NAMES:
        raise ConfigError(f"there is no scaler '{written}'. {suggestion(short, SHORT_NAMES)}", key)
    return Spec(module="trainrig.scalers", type=SHORT_NAMES[short])


class Scaling(nn.Module):
    def __init__(self, recipe: Recipe, specs: Mapping[str, Spec]) -> None:
        super().__init__()
        self.specs = specs
        self.inputs = [recipe.fields[name] for name in recipe.inputs]
        self.is_coded = False
        """Whether the model takes its inputs as a `Model` does."""
        self.by_name: dict[str, Scaler] = {}
        for position, (name, spec) in enumerate(specs.items()):
            scaler = build(spec, Scaler, f"scaling.{name}")
            scaler.field = recipe.fields[name]
            self.by_name[name] = scaler
            self.add_module(str(position), scaler)  # A field's name need not be a module's.

    def scale(self, name: str, batch: Batch) -> Tensor:
        """The scaled field, with 0 where it is masked."""
        if (key := f"{SCALED}{name}") in batch:
            return batch[key]
        scaler = self.by_name[name]
        scaled, valid = scaler.forward(batch), valid_of(scaler.field, batch)
        if valid is None or isinstance(scaler, CategoryScaler):
            return scaled
        return scaled.where(valid, 0)

    def unscale(self, name: str, values: Tensor) -> Tensor:
        return self.by_name[name].inverse(values)

    def categories(self, name: str) -> Sequence[Any] | None:
        scaler = self.by_name[name]
        return scaler.categories if isinstance(scaler, CategoryScaler) else None

    def unseen(self, name: str, values: np.ndarray) -> np.ndarray:
        """Which of a field's values are categories that training did not see, if that matters."""
        scaler = self.by_name[name]
        if isinstance(scaler, OpenCategoryScaler) or not isinstance(scaler, CategoryScaler):
            return np.zeros(0, bool)
        return scaler.codes(values) < 0

    def refuse_unseen(self, name: str, values: np.ndarray, ids: Sequence[Any]) -> None:
        if (unseen := self.unseen(name, values)).any():
            place = int(unseen.argmax())
            raise DataError(
                f"Record {ids[place]} has {name} '{values[place]}', which no training record "
                f"had. The model knows: {listed(self.categories(name) or ())}."
            )

    def unseen_warnings(self, columns: Mapping[str, np.ndarray]) -> list[str]:
        """Name the categories that a `Model` takes without knowing them."""
        warnings = []
        for name, values in columns.items() if self.is_coded else ():
            scaler = self.by_name.get(name)
            if isinstance(scaler, OpenCategoryScaler) and (new := scaler.codes(values) < 0).any():
                warnings.append(
                    f"In {counted(int(new.sum()), 'record')}, '{name}' is a category that training "
                    f"never saw ({listed(np.unique(values[new]), 5)}). It counts as a rare one."
                )
        return warnings

    def model_inputs(self, batch: Batch) -> list[Tensor]:
        """The scaled inputs in order: series channels first, and scalars joined as one table."""
        if self.is_coded:
            return self._coded_inputs(batch)
        inputs: list[Any] = []
        table: list[Tensor] = []
        for field in self.inputs:
            scaled = self.scale(field.name, batch)
            if field.level in ("row", "voxel"):
                inputs.append(_channels_first(field, scaled))
            elif field.shape:
                inputs.append(scaled)
            else:
                inputs += [] if table else [table]
                table.append(self._as_columns(field, scaled, batch))
        return [torch.cat(table, dim=1) if part is table else part for part in inputs]

    def scaled_targets(self, batch: Batch) -> dict[str, Tensor]:
        """The scaled targets, under the keys by which `scale` finds them in a batch."""
        inputs = {field.name for field in self.inputs}
        return {f"{SCALED}{n}": self.scale(n, batch) for n in self.by_name if n not in inputs}

    def series_mask(self, batch: Batch) -> Tensor | None:
        """Where any series input has a measurement: (batch, *positions). None if everywhere."""
        masks = [batch[f.mask] if f.mask else None for f in self.inputs if f.level == "row"]
        if not masks or any(mask is None or mask.shape != masks[0].shape for mask in masks):  # type: ignore[union-attr]
            return None
        return torch.stack(masks).any(dim=0)  # type: ignore[arg-type]

    def input_sizes(self, series_apart: bool) -> dict[str, int]:
        """Return the sizes offered to a model. With `series_apart`, `in_features` omits series."""
        series = [field for field in self.inputs if field.level in ("row", "voxel")]
        return {
            "in_channels": sum(field.channel_count for field in series),
            "in_features": sum(
                len(self.categories(field.name) or ()) or math.prod(n or 1 for n in field.shape)
                for field in self.inputs
                if not (series_apart and field in series)
            ),
            "dims": max((len(f.shape) - f.has_channel_axis for f in series), default=1),
        }

    def coded_sizes(self) -> dict[str, list[Any]]:
        """The `series` and `columns` that a `Model` is built with."""
        series, columns = [], []
        for field in self.inputs:
            if field.level != "record":
                steps = field.shape[: len(field.shape) - field.has_channel_axis]
                series.append([field.channel_count, *steps])
                columns += [0, 0] if field.extent and field.level == "row" else []
            else:
                values = math.prod(size or 1 for size in field.shape)
                columns += [len(self.categories(field.name) or ())] * values
        return {"series": series, "columns": columns}

    def _coded_inputs(self, batch: Batch) -> list[Tensor]:
        """Resampling hides how long a curve was, so its samples and its span become columns."""
        series, columns = [], []
        for field in self.inputs:
            scaled, valid = self.scale(field.name, batch), valid_of(field, batch)
            if field.level != "record":
                series.append(_channels_first(field, scaled))
                if field.extent and field.level == "row":
                    samples, first, last = batch[field.extent].unbind(dim=1)
                    columns.append(torch.stack([samples, last - first], dim=1).float())
                continue
            if self.categories(field.name) is not None:
                self._require_seen(field, scaled, batch)
            elif valid is not None:
                scaled = scaled.where(valid, torch.nan)
            columns.append((scaled.flatten(1) if field.shape else scaled[:, None]).float())
        return [*series, torch.cat(columns, dim=1)] if columns else series

    def _require_seen(self, field: Field, codes: Tensor, batch: Batch) -> None:
        is_open = isinstance(self.by_name[field.name], OpenCategoryScaler)
        if not (is_open or torch.compiler.is_exporting()) and (codes < 0).any():
            self.refuse_unseen(field.name, to_numpy(batch[field.name]), batch.ids)

    def _as_columns(self, field: Field, scaled: Tensor, batch: Batch) -> Tensor:
        categories = self.categories(field.name)
        if categories is None:
            return scaled[:, None]
        self._require_seen(field, scaled, batch)
        return (scaled[:, None] == torch.arange(len(categories), device=scaled.device)).float()


def _channels_first(field: Field, scaled: Tensor) -> Tensor:
    series = scaled.movedim(-1, 1) if field.has_channel_axis else scaled[:, None]
    return series.clone(memory_format=torch.contiguous_format)


Ranges = dict[str, dict[str, list[float]]]
"""By field and channel: the lowest value, the highest, and the least of the records' peaks."""

TOO_SMALL = 100
"""A peak this many times below every training record's is likely in a larger unit."""


def widen(ranges: Ranges, fields: Iterable[Field], batch: Batch) -> None:
    """Take one batch of training records into `ranges`."""
    for described in fields:
        low, high, peak = _extremes(described, batch)
        old = ranges.get(described.name, dict.fromkeys(("low", "high", "peak"), np.nan))
        ranges[described.name] = {
            "low": np.fmin(old["low"], np.fmin.reduce(low)).tolist(),
            "high": np.fmax(old["high"], np.fmax.reduce(high)).tolist(),
            "peak": np.fmin(old["peak"], np.fmin.reduce(peak)).tolist(),
        }


@dataclass
class RangeWatch:
    """Collects records that lie more than the training range's own width outside it."""

    ranges: Ranges
    fields: Mapping[str, Field]
    outliers: dict[tuple[str, int], list[tuple[Any, float]]] = dataclasses.field(
        default_factory=dict
    )

    def over(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield each batch, having observed it."""
        for batch in batches:
            self.observe(batch)
            yield batch

    def observe(self, batch: Batch) -> None:
        for name, trained in self.ranges.items():
            if name not in batch:
                continue
            if self.fields[name].windowing and BASELINE in batch:
                continue  # Its recording's own start says what is normal, in whatever unit.
            low, high, peak = _extremes(self.fields[name], batch)
            least, most = np.array(trained["low"]), np.array(trained["high"])
            margin = np.maximum(most - least, 0.5 * np.abs(most) * (most == least))
            is_far = (low < least - margin) | (high > most + margin)
            is_far |= _is_too_small(self.fields[name], trained, peak)
            extreme = np.where(low < least - margin, low, high)
            for record, channel in np.argwhere(is_far).tolist():
                found = batch.ids[record], float(extreme[record, channel])
                self.outliers.setdefault((name, channel), []).append(found)

    def merge(self, other: "RangeWatch") -> None:
        for key, found in other.outliers.items():
            self.outliers.setdefault(key, []).extend(found)

    def warnings(self) -> list[str]:
        return [self._warning(*key, found) for key, found in sorted(self.outliers.items())]

    def _warning(self, name: str, channel: int, found: list[tuple[Any, float]]) -> str:
        described, trained = self.fields[name], self.ranges[name]
        unit, channel_name = described.unit_of(channel), described.channel_names[channel]
        what = f"'{name}'" if channel_name == name else f"'{name}', channel '{channel_name}',"
        if described.is_date:
            seconds = [found[0][1], trained["low"][channel], trained["high"][channel]]
            reached, first, last = np.array(seconds).astype("datetime64[s]")
            return (
                f"{what} lies far outside the training period in {counted(len(found), 'record')} "
                f"({listed((id for id, _ in found), 5)}): it reaches {reached}, against {first} "
                f"to {last} in training."
            )
        return (
            f"{what} lies far outside the training range in {counted(len(found), 'record')} "
            f"({listed((id for id, _ in found), 5)}): it reaches {found[0][1]:g}, against "
            f"{measured(trained['low'][channel])} to {measured(trained['high'][channel], unit)} "
            "in training. Check its unit."
        )


def _is_too_small(
    described: Field, trained: dict[str, list[float]], peak: np.ndarray
) -> np.ndarray:
    """Return which peaks, of shape (records, channels), suggest a larger unit than training's."""
    low, high = np.array(trained["low"]), np.array(trained["high"])
    is_small = peak * TOO_SMALL < np.array(trained["peak"])
    if described.shape:
        return is_small & ((peak > 0) | (low != 0))
    # 0 is the same in every unit, and a single value may well fall near a 0 within its range.
    return is_small & (peak > 0) & (low * high > 0)


def _extremes(described: Field, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each record's lowest and highest value and its peak, as (records, channels)."""
    values, channels = samples_of(described, batch), described.channel_count
    if described.level in ("node", "edge"):
        offsets = offsets_of(described, batch)
        filled = np.diff(offsets) > 0
        starts = offsets[:-1][filled] * (values.size // channels // max(1, offsets[-1]))
        low, high = np.full((2, len(batch.ids), channels), np.nan)
        low[filled] = np.fmin.reduceat(values.reshape(-1, channels), starts)
        high[filled] = np.fmax.reduceat(values.reshape(-1, channels), starts)
    else:
        values = values.reshape(len(batch.ids), -1, channels)
        low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    return low, high, np.fmax(np.abs(low), np.abs(high))
