"""What a potential takes from its training structures: elements, reference energies and scales."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy, valid_of
from trainrig.data.field import ELEMENTS
from trainrig.errors import DataError
from trainrig.formatting import listed
from trainrig.scalers.base import Scaler

SMALLEST_SCALE = 1e-6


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
