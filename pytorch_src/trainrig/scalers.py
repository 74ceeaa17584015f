"""Scalers: fitted in one pass over the training records, per channel, in float64."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.field import ELEMENTS, TEXT, as_text
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed
from trainrig.terminal import log

ROBUST_SAMPLE_VALUES = 4_000_000
ROUNDING = 64 * np.finfo(float).eps
"""The relative error that arithmetic leaves in a value such as `0.1 + 0.2`."""
_ZERO_DECIMALS = re.compile(r"^(-?\d+)[.,]00?$")
SMALLEST_SCALE = 1e-6


class Scaler(nn.Module, ABC):
    """The base of a scaler, which brings one field to a range that suits a model.

    Training calls `observe` for each batch of training records, and then `finish`. What it learns
    goes into buffers, which may take any shape, and into `fitted`, as JSON values. Both are saved
    with the model. It may read other fields of the batch.

    Example:
        >>> import torch
        >>> from trainrig.data import Field
        >>> from trainrig.scalers import Scaler
        >>> class Decades(Scaler):
        ...     def forward(self, batch):
        ...         return batch[self.field.name].log10().float()
        ...     def inverse(self, values):
        ...         return 10**values
        >>> scaler = Decades()
        >>> scaler.field = Field("cycles")  # In a run, trainrig sets this.
        >>> scaler({"cycles": torch.tensor([10, 1000])})
        tensor([1., 3.])
    """

    field: Field
    """The field that it scales."""
    has_range = True
    """Whether inference should warn of values far outside those of training."""

    def __init__(self) -> None:
        super().__init__()
        self.fitted: dict[str, Any] = {}

    def observe(self, batch: Batch) -> None:
        """Take in one batch of training records."""

    def finish(self) -> None:
        """Settle the statistics, after the last batch."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return the scaled values, in the field's shape."""

    def inverse(self, values: Tensor) -> Tensor:
        """Return scaled values in the data's units. Only a target's scaler needs this."""
        raise NotImplementedError


class Unscaled(Scaler):
    """Passes values on in their own type. It is for labels, indices and other non-quantities."""

    has_range = False

    def forward(self, batch: Batch) -> Tensor:
        return batch[self.field.name]


def samples_of(field: Field, batch: Batch, per_row: bool = False) -> np.ndarray:
    """Return a field as float64 (samples, channels) or (samples, rows, channels), NaN if masked."""
    values, valid = to_numpy(batch[field.name]).astype(float), valid_of(field, batch)
    if valid is not None:
        values = np.where(to_numpy(valid), values, np.nan)
    if per_row:
        return values
    return values.reshape(-1, values.shape[-1]) if field.has_channel_axis else values.ravel()


def is_constant(low: Any, high: Any) -> np.ndarray:
    """Return where a range is one value, but for rounding or a trip through float32."""
    low, high = np.asarray(low, float), np.asarray(high, float)
    with np.errstate(over="ignore", invalid="ignore"):
        is_narrowed = (low == high.astype(np.float32)) | (high == low.astype(np.float32))
        # Beyond 2**24, float32 would merge whole numbers, such as the seconds of a date.
        is_narrowed &= np.abs(high) < 2**24
        error = np.where(is_narrowed, np.finfo(np.float32).eps, ROUNDING)
        return high - low <= error * np.abs(high)


class AffineScaler(Scaler):
    """Scales by `(values - offset) / scale`. With `per_row`, each row has its own statistics."""

    is_ignored = False
    """Whether every value scales to 0, as for an input column that training saw constant."""
    _low: Any = np.nan
    _high: Any = np.nan

    def __init__(self, per_row: bool = False) -> None:
        super().__init__()
        self.per_row = per_row
        self.offset: Tensor
        self.scale: Tensor
        self.register_buffer("offset", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def forward(self, batch: Batch) -> Tensor:
        if self.is_ignored:
            return (batch[self.field.name].double() * 0).float()
        # In float32, values near 1e6 with a spread of 1 would be off by a few percent of that.
        return (batch[self.field.name].double() - self.offset).div_(self.scale).float()

    def inverse(self, values: Tensor) -> Tensor:
        dtype = torch.float32 if self.field.dtype == "float32" else torch.float64
        return torch.addcmul(self.offset.to(dtype), values.to(dtype), self.scale.to(dtype))

    def samples(self, batch: Batch) -> np.ndarray:
        """Return the batch as float64 (samples, *statistics' shape), NaN where masked."""
        return samples_of(self.field, batch, self.per_row)

    def settle(self, offset: Any, scale: Any) -> None:
        """Set the buffers. A channel that is constant but for rounding is not stretched."""
        offset, scale = np.nan_to_num(np.asarray(offset, float)), np.asarray(scale, float)
        resolution = np.finfo(np.float32 if self.field.dtype == "float32" else float).eps
        is_spread = scale > max(resolution, ROUNDING) * np.abs(offset)
        self.offset = torch.tensor(offset)
        self.scale = torch.tensor(
            np.where(is_spread & ~is_constant(self._low, self._high), scale, 1.0)
        )

    def _observed(self, batch: Batch) -> np.ndarray:
        """Return the batch's samples, and take them into the range that has been seen."""
        samples = self.samples(batch)
        self._low = np.fmin(self._low, np.fmin.reduce(samples, initial=np.nan))
        self._high = np.fmax(self._high, np.fmax.reduce(samples, initial=np.nan))
        return samples


class StandardScaler(AffineScaler):
    """Scales to mean 0 and standard deviation 1."""

    _count: Any = 0
    _mean: Any = 0.0
    _squares: Any = 0.0

    def observe(self, batch: Batch) -> None:
        # Sums about the running mean, merged as by Chan et al., so that a large mean costs nothing.
        samples = self._observed(batch)
        count = (~np.isnan(samples)).sum(axis=0)
        mean = np.nansum(samples, axis=0) / np.maximum(count, 1)
        share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
        self._squares += np.nansum((samples - mean) ** 2, axis=0) + shift**2 * self._count * share
        self._mean, self._count = self._mean + shift * share, self._count + count

    def finish(self) -> None:
        self.settle(self._mean, np.sqrt(self._squares / np.maximum(self._count, 1)))


class MinMaxScaler(AffineScaler):
    """Scales the training range to 0 to 1."""

    def observe(self, batch: Batch) -> None:
        self._observed(batch)

    def finish(self) -> None:
        self.settle(self._low, self._high - self._low)


class RobustScaler(AffineScaler):
    """Scales to median 0 and interquartile range 1, from a sample beyond 4 million values."""

    def __init__(self, per_row: bool = False) -> None:
        super().__init__(per_row)
        self._kept: list[np.ndarray] = []
        self._share = 1.0
        self._random = np.random.RandomState(0)

    def observe(self, batch: Batch) -> None:
        self._kept.append(self._thinned(self._observed(batch), self._share))
        while sum(part.size for part in self._kept) > ROBUST_SAMPLE_VALUES and self._rows() > 1000:
            self._kept, self._share = (
                [self._thinned(part, 0.5) for part in self._kept],
                self._share / 2,
            )

    def finish(self) -> None:
        samples, self._kept = np.concatenate(self._kept), []
        samples = np.where(np.isnan(samples).all(axis=0), 0, samples)
        low, median, high = np.nanquantile(samples, [0.25, 0.5, 0.75], axis=0)
        self.settle(median, high - low)

    def _rows(self) -> int:
        return sum(map(len, self._kept))

    def _thinned(self, samples: np.ndarray, share: float) -> np.ndarray:
        return samples[self._random.rand(len(samples)) < share]


class FixedScaler(AffineScaler):
    """Scales by a given `offset` and `scale`: one for all channels, or one for each."""

    def __init__(
        self, offset: float | Sequence[float] = 0.0, scale: float | Sequence[float] = 1.0
    ) -> None:
        super().__init__()
        self.offset = torch.tensor(offset, dtype=torch.float64)
        self.scale = torch.tensor(scale, dtype=torch.float64)
        if not self.scale.all():
            raise ValueError("scale cannot be 0.")

    def finish(self) -> None:
        channels = self.field.channel_count
        if {self.offset.numel(), self.scale.numel()} - {1, channels}:
            raise ConfigError(f"give one constant, or {channels}.", f"scaling.{self.field.name}")


class NoScaler(FixedScaler):
    """Leaves numbers as they are, but for making them float32."""

    def __init__(self) -> None:
        super().__init__()


class CategoryScaler(Scaler):
    """Codes a value as its place among the sorted training categories, or -1 if it is none."""

    has_range = False

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()
        self._vocabulary: np.ndarray | None = None
        self._by_folded: dict[str, int] | None = None
        self.anchor: Tensor
        self.register_buffer("anchor", torch.zeros(0), persistent=False)  # Tells the device.

    @property
    def categories(self) -> list[Any]:
        return self.fitted["categories"]

    def observe(self, batch: Batch) -> None:
        if self.field.shape and self.field.level != "voxel":
            raise ConfigError(f"'{self.field.name}' is an array, so it cannot be a category.")
        values = to_numpy(batch[self.field.name]).ravel()
        self._seen.update((values if values.dtype.kind in "UO" else np.unique(values)).tolist())

    def finish(self) -> None:
        # Files that were joined may spell one code both ways.
        twins = {
            v
            for v in self._seen
            if isinstance(v, str) and (whole := as_whole(v)) != v and whole in self._seen
        }
        self.fitted["categories"] = sorted(self._seen - twins)
        warn_of_alike(self.field.name, self.categories)

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Return each value's code. `Red ` finds `red` and `1.0` finds `1`, if no other fits."""
        if self._vocabulary is None:
            is_text = self.field.dtype == TEXT
            self._vocabulary = as_text(self.categories) if is_text else np.array(self.categories)
        codes = np.minimum(self._vocabulary.searchsorted(values), len(self._vocabulary) - 1)
        if (others := self._vocabulary[codes] != values).any():
            distinct, places = np.unique(values[others], return_inverse=True)
            codes[others] = np.array([self._nearest(value) for value in distinct.tolist()])[places]
        return codes

    def forward(self, batch: Batch) -> Tensor:
        return torch.from_numpy(self.codes(to_numpy(batch[self.field.name]))).to(self.anchor.device)

    def _nearest(self, value: Any) -> int:
        if self._by_folded is None:
            self._by_folded = {}
            for code, folded in enumerate(map(_folded, self.categories)):
                self._by_folded[folded] = -1 if folded in self._by_folded else code
        return self._by_folded.get(_folded(value), -1)


class OpenCategoryScaler(CategoryScaler):
    """Codes an input with rare values: one that training never saw is all zeros, and no error."""


def warn_of_alike(name: str, categories: Sequence[Any]) -> None:
    """Warn of those of a column's categories that may be one, spelled in several ways."""
    counts = Counter(map(_folded, categories))
    if alike := [category for category in categories if counts[_folded(category)] > 1]:
        log.warning(
            f"In '{name}', {listed(map(repr, alike))} differ only in letter case or spaces, and "
            "are taken as different categories."
        )


def _folded(value: Any) -> str:
    return as_whole(" ".join(unicodedata.normalize("NFC", str(value)).casefold().split()))


def as_whole(text: str) -> str:
    """Drop the decimals of `1.0`, which pandas and spreadsheets add to whole numbers."""
    return _ZERO_DECIMALS.sub(r"\1", text)


class Elements(Scaler):
    """Atomic numbers as they are. One that no training structure had is an error."""

    has_range = False

    def __init__(self) -> None:
        super().__init__()
        self.seen: Tensor
        self.register_buffer("seen", torch.zeros(ELEMENTS + 1, dtype=torch.bool))

    def observe(self, batch: Batch) -> None:
        self.seen[batch[self.field.name]] = True

    def finish(self) -> None:
        self.fitted["elements"] = _symbols(np.flatnonzero(self.seen.numpy()))

    def forward(self, batch: Batch) -> Tensor:
        numbers = batch[self.field.name]
        if not (known := self.seen[numbers]).all():
            structure = int(batch["batch_idx"][~known][0])
            unseen = numbers[~known & (batch["batch_idx"] == structure)].unique().tolist()
            names = listed(_symbols(unseen))
            raise DataError(
                f"Structure {batch.ids[structure]} has {names}, which no training structure had. "
                f"The model knows: {listed(self.fitted['elements'], ELEMENTS)}."
            )
        return numbers


class ReferenceEnergies(Scaler):
    """The energy above the sum of one reference energy per atom, in eV.

    An element's reference is the energy of its isolated atom, if the field's `constants` give it.
    The others are a least-squares fit of energy per atom to composition: that of least norm, where
    compositions cannot tell elements apart. `scale` is the RMS of what no such fit explains.
    """

    has_range = False

    def __init__(self) -> None:
        super().__init__()
        self.references: Tensor
        self.scale: Tensor
        self.register_buffer("references", torch.zeros(ELEMENTS + 1, dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))
        # The triangular factor of all rows so far: sums of squares would lose meV beside keV.
        self._factor: Any = np.zeros((0, ELEMENTS + 2))
        self._count = 0

    def observe(self, batch: Batch) -> None:
        rows = np.zeros((len(batch.ids), ELEMENTS + 2))
        np.add.at(rows, (to_numpy(batch["batch_idx"]), to_numpy(batch["atomic_numbers"])), 1)
        atoms = rows.sum(axis=1, keepdims=True)
        rows[:, -1] = to_numpy(batch[self.field.name])
        rows = _labelled(self.field, batch, rows / atoms)
        self._factor = np.linalg.qr(np.vstack([self._factor, rows]), mode="r")
        self._count += len(rows)

    def finish(self) -> None:
        seen = np.flatnonzero(self._factor[:, :-1].any(axis=0))
        shares, energies = self._factor[:, seen], self._factor[:, -1]
        symbols, isolated = _symbols(seen), dict(self.field.constants)
        fit = _least_squares(shares, energies)
        self.scale.fill_(
            _usable(np.linalg.norm(shares @ fit - energies) / max(self._count, 1) ** 0.5)
        )
        if isolated:
            fit = np.array([isolated.get(symbol, 0.0) for symbol in symbols])
            others = np.array([symbol not in isolated for symbol in symbols], bool)
            fit[others] = _least_squares(shares[:, others], energies - shares @ fit)
            binding = _least_squares(shares, energies - shares @ fit)
            self.fitted["binding eV"] = dict(zip(symbols, binding.tolist(), strict=True))
        self.fitted["eV"] = isolated | dict(zip(symbols, fit.tolist(), strict=True))
        self.references.copy_(_by_number(self.fitted["eV"]))

    def binding(self) -> Tensor | None:
        """By atomic number, a bound atom's mean energy above an isolated one's, if known."""
        means = self.fitted.get("binding eV")
        return None if means is None else _by_number(means).to(self.references.device)

    def of(self, batch: Batch) -> Tensor:
        """(structures,) sums of the references, in float64."""
        totals = self.references.new_zeros(len(batch.ids))
        return totals.index_add_(0, batch["batch_idx"], self.references[batch["atomic_numbers"]])

    def forward(self, batch: Batch) -> Tensor:
        return (batch[self.field.name] - self.of(batch)).float()


class ForceScale(Scaler):
    """Forces over their RMS in training. One scale for all axes keeps rotations exact."""

    has_range = False

    def __init__(self) -> None:
        super().__init__()
        self.scale: Tensor
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))
        self._squares, self._count = 0.0, 0

    def observe(self, batch: Batch) -> None:
        forces = _labelled(self.field, batch, to_numpy(batch[self.field.name]))
        self._squares += float(np.square(forces, dtype=float).sum())
        self._count += forces.size

    def finish(self) -> None:
        self.scale.fill_(_usable((self._squares / max(self._count, 1)) ** 0.5))

    def forward(self, batch: Batch) -> Tensor:
        return (batch[self.field.name] / self.scale).float()

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.scale


def _labelled(field: Field, batch: Batch, rows: np.ndarray) -> np.ndarray:
    """Those of `rows`, one for each row of the field, that its mask does not rule out."""
    valid = valid_of(field, batch)
    return rows if valid is None else rows[to_numpy(valid).ravel()]


def _least_squares(shares: np.ndarray, energies: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(shares, energies, rcond=1e-10)[0]


def _by_number(by_symbol: Mapping[str, float]) -> Tensor:
    from ase.data import atomic_numbers

    table = np.zeros(ELEMENTS + 1)
    table[[atomic_numbers[symbol] for symbol in by_symbol]] = list(by_symbol.values())
    return torch.from_numpy(table)


def _symbols(numbers: np.ndarray) -> list[str]:
    from ase.data import chemical_symbols  # A plain install has no ASE.

    return [chemical_symbols[number] for number in numbers]


def _usable(scale: float) -> float:
    return float(scale) if scale > SMALLEST_SCALE else 1.0
