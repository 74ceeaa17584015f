"""Energies, with forces and stress as their derivatives."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from trainrig.data import Batch, Field
from trainrig.data.batch import to_numpy, valid_of
from trainrig.errors import ConfigError
from trainrig.scalers import ForceScale, ReferenceEnergies
from trainrig.tasks.base import Outputs, Problem, Tally, Task, one_each
from trainrig.tasks.hooks import means_of

INPUTS = ("atomic_numbers", "edges", "edge_vectors", "cutoff")
QUANTITIES = {
    "energy": Field("energy", units=("eV/atom",)),
    "force": Field("force component", units=("eV/Å",)),
    "stress": Field("stress component", units=("eV/Å³",)),
}
ROUNDING = 0.01
"""In units of the force scale: below it, an absolute error is rounded off to a square."""


class EnergyAndForces(Task):
    """Absolute errors of the energy per atom, the forces and the virial per atom.

    The model is called with (V,) atomic numbers, (E, 2) edges and their (E, 3) vectors in units of
    the cutoff, and returns (V,) energies. Further arrays follow those three. A structure's
    energy is its reference energy plus the force scale times their sum. Each structure weighs the
    same. A force's error is taken over its `components`, or as the `length` of the difference.
    """

    score = "force_mae"

    def __init__(
        self,
        energy_weight: NonNegativeFloat = 0.8,
        force_weight: NonNegativeFloat = 1.0,
        stress_weight: NonNegativeFloat = 0.25,
        force_error: Literal["components", "length"] = "components",
    ) -> None:
        super().__init__()
        self.energy_weight, self.force_weight = energy_weight, force_weight
        self.stress_weight, self.force_error = stress_weight, force_error

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self._targets = {target.name: target for target in problem.targets}
        targets, scalers = self._targets.keys(), problem.scales.by_name
        if "energy" not in targets or targets - {"energy", "forces", "stress"}:
            raise ConfigError(
                "give [energy, forces], [energy, forces, stress], or energy alone.",
                "data_loader.args.target",
            )
        if tuple(scalers)[: len(INPUTS)] != INPUTS:
            raise ConfigError(
                f"they must start with {', '.join(INPUTS)}.", "data_loader.args.inputs"
            )
        for name, kind in (("energy", ReferenceEnergies), ("forces", ForceScale)):
            if name in targets and not isinstance(scalers[name], kind):
                raise ConfigError(
                    f"'{name}' needs {kind.__name__}, as in scaling=atomic.", "scaling"
                )
        self.has_forces, self.has_stress = "forces" in targets, "stress" in targets
        if not self.has_forces:
            self.score = "energy_mae"

    @property
    def out_features(self) -> int:
        return 1

    def fit(self, batches: Iterable[Batch]) -> None:
        """Refuse what would be ignored. That is not done in `setup`, so a stored model opens."""
        further = self.problem.inputs[len(INPUTS) :]
        if scalars := [f.name for f in further if not f.shape and f.name != "volume"]:
            raise ConfigError(
                f"a potential takes no value per structure, such as '{scalars[0]}'.",
                "data_loader.args.inputs",
            )

    def call(self, model: Callable[..., Tensor], inputs: Sequence[Tensor], batch: Batch) -> Any:
        """Return the (structures,) energies above the references and the (V, 3) forces, scaled.

        With stress, the (structures, 3, 3) derivatives of those energies by strain follow.
        """
        numbers, edges, further = inputs[0], batch["edges"], inputs[len(INPUTS) :]
        learns, owners = torch.is_grad_enabled(), batch["batch_idx"]
        with torch.enable_grad():
            vectors = batch["edge_vectors"].detach().requires_grad_()
            relative = vectors / batch["cutoff"][0]
            per_atom = model(numbers, edges, relative, *further)
            if not isinstance(per_atom, Tensor) or per_atom.numel() != len(numbers):
                raise ConfigError("it must return one energy for each atom.", "model")
            per_atom = per_atom.reshape(-1).to(vectors.dtype)
            if (binding := self.problem.scales.by_name["energy"].binding()) is not None:
                bound = _how_bound(edges, relative, len(numbers))
                per_atom = (per_atom + binding[numbers] / self._scale) * bound
            energies = per_atom.new_zeros(len(batch.ids)).index_add(0, owners, per_atom)
            if learns and not (self.has_forces or self.has_stress):
                return energies, None
            (pull,) = torch.autograd.grad(per_atom.sum(), vectors, create_graph=learns)
        energies = energies if learns else energies.detach()
        # An edge's vector is its second atom's position less its first's, which gives the signs.
        forces = pull.new_zeros(len(numbers), 3).index_add(0, edges[:, 0], pull)
        forces = forces.index_add(0, edges[:, 1], pull, alpha=-1)
        if not self.has_stress:
            return energies, forces
        outer = vectors.detach()[:, :, None] * pull[:, None, :]
        strain = outer.new_zeros(len(batch.ids), 3, 3).index_add(0, owners[edges[:, 0]], outer)
        return energies, forces, (strain + strain.mT) / 2

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, float]:
        (energies, forces), scales = output[:2], self.problem.scales
        atoms = batch["atomic_numbers_offsets"].diff()
        misses = _miss(energies / atoms, scales.scale("energy", batch) / self._scale / atoms)
        total = self.energy_weight * self._sum("energy", misses, batch)
        if self.has_forces:
            true = scales.scale("forces", batch)
            if self.force_error == "length":
                misses = ((forces - true).square().mean(dim=1) + ROUNDING**2).sqrt() - ROUNDING
            else:
                misses = _miss(forces, true).mean(dim=1)
            misses = misses / atoms[batch["batch_idx"]]
            total = total + self.force_weight * self._sum("forces", misses, batch)
        if self.has_stress:
            true = (batch["stress"] * (batch["volume"] / self._scale)[:, None, None]).float()
            misses = _miss(*(values / atoms[:, None, None] for values in (output[2], true)))
            total = total + self.stress_weight * self._sum("stress", misses.mean((1, 2)), batch)
        return total, len(batch.ids)

    def decode(self, output: Any, batch: Batch) -> Outputs:
        """Energies in eV per structure, forces in eV/Å, and (3, 3) stresses in eV/Å³.

        A label that a structure lacks is NaN, and so is the stress of one that is not periodic.
        """
        (energies, forces), references = output[:2], self._references(batch)
        outputs = {"prediction": references + to_numpy(energies.double() * self._scale)}
        if "energy" in batch:
            outputs["target"] = self._labels("energy", batch)
        outputs["atoms"] = np.diff(to_numpy(batch["atomic_numbers_offsets"]))
        outputs["reference_energy"] = references
        outputs["prediction_forces"] = _by_structure(forces * self._scale, batch)
        if "forces" in batch:
            outputs["target_forces"] = _by_structure(self._labels("forces", batch), batch)
        if self.has_stress:
            volumes = batch["volume"].where(batch["volume"] > 0, math.nan)[:, None, None]
            outputs["prediction_stress"] = to_numpy(output[2] * self._scale / volumes)
            if "stress" in batch:
                outputs["target_stress"] = self._labels("stress", batch)
        return outputs

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        tally, atoms = {}, np.diff(to_numpy(batch["atomic_numbers_offsets"]))
        for quantity, (name, predicted) in quantities(outputs).items():
            if name in self._targets:
                errors = predicted - to_numpy(batch[name])
                errors = errors / atoms if name == "energy" else errors
                known = self._known(name, batch)
                errors = np.abs(errors if known is None else errors[to_numpy(known)])
                tally[f"{quantity}_mae"] = float(errors.sum()), errors.size
                tally[f"{quantity}_rmse"] = float((errors**2).sum()), errors.size
        return tally

    def summarise(self, tally: Tally) -> dict[str, float]:
        means = means_of(tally)
        return {name: math.sqrt(v) if name.endswith("rmse") else v for name, v in means.items()}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        baselines = {"reference_energies": {"prediction": self._references(batch)}}
        if self.has_forces:
            zeros = _by_structure(torch.zeros_like(batch["forces"]), batch)
            baselines["zero_forces"] = {"prediction_forces": zeros}
        if self.has_stress:
            baselines["zero_stress"] = {"prediction_stress": np.zeros((len(batch.ids), 3, 3))}
        return baselines

    def unit_of(self, metric: str) -> str:
        quantity = QUANTITIES.get(metric.partition("_")[0])
        return quantity.unit if quantity else ""

    def cautions(self) -> list[str]:
        untrained = "The model was trained on energies alone, so its forces are untested."
        return [] if self.has_forces else [untrained]

    @property
    def _scale(self) -> Tensor:
        """The eV for which the model's output of 1 stands."""
        return self.problem.scales.by_name["forces" if self.has_forces else "energy"].scale

    def _references(self, batch: Batch) -> np.ndarray:
        return to_numpy(self.problem.scales.by_name["energy"].of(batch))

    def _known(self, name: str, batch: Batch) -> Tensor | None:
        """Which rows of a label count, or None if all do."""
        valid = valid_of(self._targets.get(name, Field(name)), batch)
        known = None if valid is None else valid.flatten()
        if name != "stress":
            return known
        return batch["volume"] > 0 if known is None else known & (batch["volume"] > 0)

    def _sum(self, name: str, misses: Tensor, batch: Batch) -> Tensor:
        known = self._known(name, batch)
        return (misses if known is None else misses * known).sum()

    def _labels(self, name: str, batch: Batch) -> np.ndarray:
        labels, known = to_numpy(batch[name]).copy(), self._known(name, batch)
        if known is not None:
            labels[~to_numpy(known)] = np.nan
        return labels


def quantities(outputs: Outputs, side: str = "prediction") -> dict[str, tuple[str, np.ndarray]]:
    """For each quantity in `outputs`, its label's name and all its values as one array."""
    names = {"energy": "energy", "force": "forces", "stress": "stress"}
    found = {}
    for quantity, name in names.items():
        if (values := outputs.get(side if name == "energy" else f"{side}_{name}")) is not None:
            found[quantity] = name, np.concatenate(values.tolist()) if name == "forces" else values
    return found


def _how_bound(edges: Tensor, vectors: Tensor, atoms: int) -> Tensor:
    """(V,) smooth weights: 0 for an atom without neighbours, and nearly 1 with a close one."""
    closeness = (1 - vectors.norm(dim=1).clamp(max=1) ** 3) ** 3
    return torch.tanh(4 * closeness.new_zeros(atoms).index_add(0, edges[:, 0], closeness))


def _miss(predicted: Tensor, true: Tensor) -> Tensor:
    """The absolute error, rounded off near 0. Squared, a few close pairs would rule the fit."""
    return torch.nn.functional.smooth_l1_loss(predicted, true, reduction="none", beta=ROUNDING)


def _by_structure(values: Tensor | np.ndarray, batch: Batch) -> np.ndarray:
    return one_each(np.split(to_numpy(values), to_numpy(batch["atomic_numbers_offsets"])[1:-1]))
