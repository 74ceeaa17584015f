"""A trained potential as an ASE calculator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from trainrig.data.batch import FieldBatch
from trainrig.datasets.atomic.neighbors import find_neighbors
from trainrig.datasets.atomic.structures import NEIGHBORS, STEPS, as_record, volume_of
from trainrig.errors import ConfigError
from trainrig.predictor import load_model
from trainrig.tasks.energy import EnergyAndForces


class Calculator(calculator.Calculator):
    """An ASE calculator that gives energy, forces and stress from a trained potential.

    Any potential gives a stress for a periodic structure, whether or not it was trained on one.
    Further inputs of the model are taken by name from `atoms.info` and `atoms.arrays`.

    Args:
        run: A run, or its `model/` folder.
        device: Where the model computes.
        trust: As for `load_model`.

    Example:
        >>> from ase.build import bulk
        >>> from trainrig.datasets.atomic import Calculator
        >>> atoms = bulk("Cu", cubic=True)
        >>> atoms.calc = Calculator("runs/cells")
        >>> atoms.get_forces().shape, atoms.get_stress().shape
        ((4, 3), (6,))
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, run: str | Path, *, device: str = "cpu", trust: bool = False) -> None:
        super().__init__()
        self._predictor = predictor = load_model(run, trust=trust).to(device)
        if not isinstance(predictor.task, EnergyAndForces):
            raise ConfigError(f"{run} is no potential: its task is {predictor.specs['task'].type}.")
        predictor.task.has_stress = True
        self._needs = predictor.recipe.needs(predictor.recipe.inputs)
        self._last_further: dict[str, np.ndarray] = {}

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """List what has changed. ASE looks at the geometry, and not at the further inputs."""
        now, last = self._further(atoms), self._last_further
        changed = [n for n in now | last if not np.array_equal(now.get(n, ()), last.get(n, ()))]
        return [*super().check_state(atoms, tol), *changed]

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results, self._last_further = {}, self._further(self.atoms)
        record, predictor = self._record(self.atoms), self._predictor
        batch: Any = predictor.collate([predictor.prepare(record)])
        volume = torch.tensor([volume_of(record)], dtype=torch.float64)
        batch = FieldBatch(batch.ids, dict(batch.items()) | {"volume": volume})
        ((_, _, outputs),) = predictor.decoded([batch])
        energy, forces = float(outputs["prediction"][0]), outputs["prediction_forces"][0]
        self.results = {"energy": energy, "free_energy": energy, "forces": forces.astype(float)}
        if volume > 0:  # Otherwise ASE says that there is no stress.
            self.results["stress"] = full_3x3_to_voigt_6_stress(outputs["prediction_stress"][0])

    def _further(self, atoms: Any) -> dict[str, np.ndarray]:
        """Return copies of the model's inputs in `info` and `arrays`, which may change in place."""
        return {n: np.array(v) for n, v in (atoms.info | atoms.arrays).items() if n in self._needs}

    def _record(self, atoms: Any) -> dict[str, Any]:
        record = self._further(atoms) | as_record(atoms)
        if NEIGHBORS in self._needs:  # The run read stored lists, and moving atoms need new ones.
            cutoff = self._predictor.recipe.transforms[-1].args["cutoff"]
            positions = np.asarray(record["positions"])
            lists = find_neighbors(positions, record["cell"], record["pbc"], cutoff)
            record |= dict(zip((NEIGHBORS, STEPS), lists, strict=True))
        return record
