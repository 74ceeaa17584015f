"""Energies, and forces as their gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy
from trainrig.errors import ConfigError
from trainrig.scalers.atomic import ForceScale, ReferenceEnergies
from trainrig.tasks.base import Chart, Outputs, Problem, Tally, Task, one_each

INPUTS = ("atomic_numbers", "edges", "edge_vectors", "cutoff")
ENERGY, FORCE = Field("energy", units=("eV/atom",)), Field("force component", units=("eV/Å",))


class EnergyAndForces(Task):
    """Absolute error of the energy per atom and of the force components, over the force scale.

    The model is called with (V,) atomic numbers, (E, 2) edges and their (E, 3) vectors in units of
    the cutoff, and returns (V,) energies. Any further inputs follow those three. A structure's
    energy is its reference energy plus the scale times their sum. Each structure weighs the same.
    """

    score = "force_mae"

    def __init__(
        self, energy_weight: NonNegativeFloat = 0.8, force_weight: NonNegativeFloat = 1.0
    ) -> None:
        super().__init__()
        self.energy_weight, self.force_weight = energy_weight, force_weight

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        targets, scalers = {target.name for target in problem.targets}, problem.scales.by_name
        if targets not in ({"energy"}, {"energy", "forces"}):
            raise ConfigError("give [energy, forces], or energy alone.", "data_loader.args.target")
        if tuple(scalers)[: len(INPUTS)] != INPUTS:
            raise ConfigError(
                f"they must start with {', '.join(INPUTS)}.", "data_loader.args.inputs"
            )
        for name, kind in (("energy", ReferenceEnergies), ("forces", ForceScale)):
            if name in targets and not isinstance(scalers[name], kind):
                raise ConfigError(
                    f"'{name}' needs {kind.__name__}, as in scaling=atomic.", "scaling"
                )
        self.has_forces = "forces" in targets
        if not self.has_forces:
            self.score = "energy_mae"

    @property
    def out_features(self) -> int:
        return 1

    def call(self, model: Callable[..., Tensor], inputs: Sequence[Tensor], batch: Batch) -> Any:
        """Scaled (structures,) energies above the references, and scaled (V, 3) forces."""
        numbers, edges, further = inputs[0], batch["edges"], inputs[len(INPUTS) :]
        learns = torch.is_grad_enabled()
        with torch.enable_grad():
            vectors = batch["edge_vectors"].detach().requires_grad_()
            per_atom = model(numbers, edges, vectors / batch["cutoff"][0], *further)
            if not isinstance(per_atom, Tensor) or per_atom.numel() != len(numbers):
                raise ConfigError("it must return one energy for each atom.", "model")
            per_atom = per_atom.reshape(-1).to(vectors.dtype)
            energies = per_atom.new_zeros(len(batch.ids)).index_add(0, batch["batch_idx"], per_atom)
            if learns and not self.has_forces:
                return energies, None
            (pull,) = torch.autograd.grad(per_atom.sum(), vectors, create_graph=learns)
        # An edge's vector is its second atom's position less its first's, which gives the signs.
        forces = pull.new_zeros(len(numbers), 3).index_add(0, edges[:, 0], pull)
        return energies if learns else energies.detach(), forces.index_add(
            0, edges[:, 1], pull, alpha=-1
        )

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, float]:
        (energies, forces), scales = output, self.problem.scales
        atoms = batch["atomic_numbers_offsets"].diff()
        per_atom = _miss(energies / atoms, scales.scale("energy", batch) / self._scale / atoms)
        total = self.energy_weight * per_atom.sum()
        if self.has_forces:
            misses = _miss(forces, scales.scale("forces", batch)).mean(dim=1)
            total = total + self.force_weight * (misses / atoms[batch["batch_idx"]]).sum()
        return total, len(batch.ids)

    def decode(self, output: Any, batch: Batch) -> Outputs:
        """Energies in eV per structure, and forces in eV/Å."""
        (energies, forces), references = output, self._references(batch)
        outputs = {"prediction": references + to_numpy(energies.double() * self._scale)}
        if "energy" in batch:
            outputs["target"] = to_numpy(batch["energy"])
        outputs["atoms"] = np.diff(to_numpy(batch["atomic_numbers_offsets"]))
        outputs["reference_energy"] = references
        outputs["prediction_forces"] = _by_structure(forces * self._scale, batch)
        if "forces" in batch:
            outputs["target_forces"] = _by_structure(batch["forces"], batch)
        return outputs

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        errors = {}
        if "prediction" in outputs:
            atoms = np.diff(to_numpy(batch["atomic_numbers_offsets"]))
            errors["energy"] = (outputs["prediction"] - to_numpy(batch["energy"])) / atoms
        if "prediction_forces" in outputs and self.has_forces:
            errors["force"] = np.concatenate(outputs["prediction_forces"].tolist()) - to_numpy(
                batch["forces"]
            )
        return {
            f"{name}_{metric}": (float((np.abs(values) ** power).sum()), values.size)
            for name, values in errors.items()
            for metric, power in (("mae", 1), ("rmse", 2))
        }

    def summarise(self, tally: Tally) -> dict[str, float]:
        means = super().summarise(tally)
        return {name: math.sqrt(v) if name.endswith("rmse") else v for name, v in means.items()}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        baselines = {"reference_energies": {"prediction": self._references(batch)}}
        if self.has_forces:
            zeros = _by_structure(torch.zeros_like(batch["forces"]), batch)
            baselines["zero_forces"] = {"prediction_forces": zeros}
        return baselines

    def unit_of(self, metric: str) -> str:
        return {"energy": "eV/atom", "force": "eV/Å"}.get(metric.partition("_")[0], "")

    def cautions(self) -> list[str]:
        untrained = "The model was trained on energies alone, so its forces are untested."
        return [] if self.has_forces else [untrained]

    def charts(self, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
        from trainrig.tasks.figures import histogram, parity

        atoms, forces = outputs["atoms"], np.concatenate(outputs["prediction_forces"].tolist())
        energies = outputs["prediction"] / atoms
        if "target" not in outputs:
            return [histogram(energies, ENERGY), histogram(forces, FORCE)]
        baseline = "reference energies alone", outputs["reference_energy"] / atoms
        drawn = [parity(outputs["target"] / atoms, energies, ENERGY, "Energy per atom", baseline)]
        if "target_forces" in outputs:
            true = np.concatenate(outputs["target_forces"].tolist())
            drawn.append(parity(true, forces, FORCE, "Forces", ("zero forces", 0 * forces)))
        return drawn

    @property
    def _scale(self) -> Tensor:
        """The eV for which the model's output of 1 stands."""
        return self.problem.scales.by_name["forces" if self.has_forces else "energy"].scale

    def _references(self, batch: Batch) -> np.ndarray:
        return to_numpy(self.problem.scales.by_name["energy"].of(batch))


def _miss(predicted: Tensor, true: Tensor) -> Tensor:
    """The absolute error, rounded off near 0. Squared, a few close pairs would rule the fit."""
    return torch.nn.functional.smooth_l1_loss(predicted, true, reduction="none", beta=0.01)


def _by_structure(values: Tensor, batch: Batch) -> np.ndarray:
    return one_each(np.split(to_numpy(values), to_numpy(batch["atomic_numbers_offsets"])[1:-1]))
