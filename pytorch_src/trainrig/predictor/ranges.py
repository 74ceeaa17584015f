"""The range of each channel in training, and warnings about data far outside it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainrig.data import Batch, Field
from trainrig.data.batch import offsets_of
from trainrig.data.windows import BASELINE
from trainrig.formatting import counted, listed, measured
from trainrig.scalers import samples_of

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
    outliers: dict[tuple[str, int], list[tuple[Any, float]]] = field(default_factory=dict)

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
