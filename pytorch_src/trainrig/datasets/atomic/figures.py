"""Parity plots of energies and forces, beside their baselines."""

import numpy as np

from trainrig.data import Field
from trainrig.formatting import measured
from trainrig.tasks.base import Chart, Outputs
from trainrig.tasks.figures import BLUE, GREY, MOST_POINTS, RED, histogram, new_axes

ENERGY, FORCE = Field("energy", units=("eV/atom",)), Field("force component", units=("eV/Å",))


def charts(outputs: Outputs) -> list[Chart]:
    energies = outputs["prediction"] / outputs["atoms"]
    forces = np.concatenate(outputs["prediction_forces"].tolist()).ravel()
    if "target" not in outputs:
        return [histogram(energies, ENERGY), histogram(forces, FORCE)]
    true, references = (outputs[name] / outputs["atoms"] for name in ("target", "reference_energy"))
    drawn = [
        _parity("Energy per atom", ENERGY, true, energies, "reference energies alone", references)
    ]
    if "target_forces" in outputs:
        true = np.concatenate(outputs["target_forces"].tolist()).ravel()
        drawn.append(_parity("Forces", FORCE, true, forces, "zero forces", np.zeros_like(true)))
    return drawn


def _parity(
    title: str,
    field: Field,
    true: np.ndarray,
    predicted: np.ndarray,
    rival: str,
    baseline: np.ndarray,
) -> Chart:
    shown = np.random.RandomState(0).permutation(len(true))[:MOST_POINTS]
    figure, axes = new_axes()
    axes.axline((true[0], true[0]), slope=1, color=GREY, lw=0.8, zorder=0)
    for name, values, colour in ((rival, baseline, RED), ("model", predicted, BLUE)):
        label = f"{name}: MAE {measured(np.abs(values - true).mean(), field.unit)}"
        axes.scatter(true[shown], values[shown], s=9, alpha=0.6, color=colour, lw=0, label=label)
    axes.set_xlabel(f"true {field.name} ({field.unit})")
    axes.set_ylabel(f"predicted {field.name} ({field.unit})")
    axes.legend(loc="upper left", fontsize="small", markerscale=2)
    sample = f" {len(shown):,} of {len(true):,} values are drawn." if len(shown) < len(true) else ""
    return Chart(title, f"A perfect model lies on the line.{sample}", figure)
