"""What a potential takes from its training structures: elements, reference energies and scales."""

from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from trainrig.data import Batch
from trainrig.data.batch import to_numpy
from trainrig.data.elements import ELEMENTS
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
        self.fitted["elements"] = [chemical_symbols[z] for z in np.flatnonzero(self.seen.numpy())]

    def forward(self, batch: Batch) -> Tensor:
        numbers = batch[self.field.name]
        if not (known := self.seen[numbers]).all():
            structure = int(batch["batch_idx"][~known][0])
            unseen = numbers[~known & (batch["batch_idx"] == structure)].unique().tolist()
            names = listed(chemical_symbols[z] for z in unseen)
            raise DataError(
                f"Structure {batch.ids[structure]} has {names}, which no training structure had. "
                f"The model knows: {listed(self.fitted['elements'], ELEMENTS)}."
            )
        return numbers


class ReferenceEnergies(Scaler):
    """The energy above the sum of one reference energy per atom, in eV.

    The references are a least-squares fit of energy per atom to composition. Where compositions
    cannot tell elements apart, it is the fit of least norm. `scale` is the RMS of what is left.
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
        self._factor = np.linalg.qr(np.vstack([self._factor, rows / atoms]), mode="r")
        self._count += len(rows)

    def finish(self) -> None:
        seen = np.flatnonzero(self._factor[:, :-1].any(axis=0))
        shares, energies = self._factor[:, seen], self._factor[:, -1]
        fit = np.linalg.lstsq(shares, energies, rcond=1e-10)[0]
        self.references[seen] = torch.from_numpy(fit)
        self.scale.fill_(_usable(np.linalg.norm(shares @ fit - energies) / self._count**0.5))
        self.fitted["eV"] = {chemical_symbols[z]: float(e) for z, e in zip(seen, fit, strict=True)}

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
        forces = to_numpy(batch[self.field.name])
        self._squares += float(np.square(forces, dtype=float).sum())
        self._count += forces.size

    def finish(self) -> None:
        self.scale.fill_(_usable((self._squares / self._count) ** 0.5))

    def forward(self, batch: Batch) -> Tensor:
        return (batch[self.field.name] / self.scale).float()

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.scale


def _usable(scale: float) -> float:
    return float(scale) if scale > SMALLEST_SCALE else 1.0
