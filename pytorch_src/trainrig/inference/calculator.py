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
from trainrig.predictor.evaluation import decoded
from trainrig.tasks.energy import EnergyAndForces


class Calculator(calculator.Calculator):
    """Energy, forces and stress from the model of `run`: a run, or a model folder.

    Any potential gives a stress, whether or not it was trained on one. Further inputs of the model
    are taken by name from `atoms.info` and `atoms.arrays`. `trust` is as for `load_model`.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, run: str | Path, *, device: str = "cpu", trust: bool = False) -> None:
        super().__init__()
        self._predictor = predictor = load_model(run, trust=trust).to(device)
        if not isinstance(predictor.task, EnergyAndForces):
            raise ConfigError(f"{run} is no potential: its task is {predictor.specs['task'].type}.")
        predictor.task.has_stress = True
        self._needs = predictor.recipe.needs(predictor.recipe.inputs)

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results = {}
        record, predictor = self._record(self.atoms), self._predictor
        batch: Any = predictor.collate([predictor.prepare(record)])
        volume = torch.tensor([volume_of(record)], dtype=torch.float64)
        batch = FieldBatch(batch.ids, dict(batch.items()) | {"volume": volume})
        ((_, _, outputs),) = decoded(predictor, [batch])
        energy, forces = float(outputs["prediction"][0]), outputs["prediction_forces"][0]
        self.results = {"energy": energy, "free_energy": energy, "forces": forces.astype(float)}
        if volume > 0:  # Otherwise ASE says that there is no stress.
            self.results["stress"] = full_3x3_to_voigt_6_stress(outputs["prediction_stress"][0])

    def _record(self, atoms: Any) -> dict[str, Any]:
        further = {n: v for n, v in (atoms.info | atoms.arrays).items() if n in self._needs}
        record = further | as_record(atoms)
        if NEIGHBORS in self._needs:  # The run read stored lists, and moving atoms need new ones.
            cutoff = self._predictor.recipe.transforms[-1].args["cutoff"]
            positions = np.asarray(record["positions"])
            lists = find_neighbors(positions, record["cell"], record["pbc"], cutoff)
            record |= dict(zip((NEIGHBORS, STEPS), lists, strict=True))
        return record
