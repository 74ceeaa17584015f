"""Train mace-torch for a given processor time, and print its test errors as JSON.

`atomic_quality.py` runs this in the peer's own environment. The model, loss and optimiser are
those of `mace_run_train`. Its schedules count epochs and would not have cooled down in so short a
run, so here the rate follows the processor's clock and reaches zero as the time ends.
"""

import argparse
import json
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ase.io
import mace  # noqa: F401 (it sets what e3nn needs in order to load its constants)
import numpy as np
import torch
from e3nn import o3
from mace import data, modules, tools
from mace.tools.scripts_utils import get_optimizer, get_params_options
from mace.tools.torch_geometric import DataLoader
from torch_ema import ExponentialMovingAverage

WARM_UP = 0.03
CHECKS = 10
"""How often the validation structures are scored, in the last third of the time."""


def read(path: Path) -> list[Any]:
    keys = data.KeySpecification({"energy": "REF_energy"}, {"forces": "REF_forces"})
    frames = ase.io.read(path, ":")
    for atoms in frames:
        atoms.info["REF_energy"] = atoms.get_potential_energy()
        atoms.arrays["REF_forces"] = atoms.get_forces()
    return [data.config_from_atoms(atoms, key_specification=keys) for atoms in frames]


def build_model(options: argparse.Namespace, table: Any, batches: Any) -> Any:
    references = np.zeros(len(table))
    mean, scale = modules.compute_mean_rms_energy_forces(batches, references)
    hidden = [f"{options.channels}x{kind}" for kind in ("0e", "1o")[: options.max_l + 1]]
    return modules.ScaleShiftMACE(
        r_max=options.cutoff,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=options.max_ell,
        interaction_cls_first=modules.interaction_classes["RealAgnosticInteractionBlock"],
        interaction_cls=modules.interaction_classes["RealAgnosticResidualInteractionBlock"],
        num_interactions=2,
        num_elements=len(table),
        hidden_irreps=o3.Irreps("+".join(hidden)),
        MLP_irreps=o3.Irreps("16x0e"),
        radial_MLP=[options.radial] * 3,
        atomic_energies=references,
        avg_num_neighbors=modules.compute_avg_num_neighbors(batches),
        atomic_numbers=table.zs,
        correlation=3,
        gate=torch.nn.functional.silu,
        atomic_inter_scale=scale,
        atomic_inter_shift=mean,
    )


def errors(model: Any, graphs: list[Any]) -> dict[str, float]:
    energies, forces = [], []
    for batch in DataLoader(graphs, batch_size=8):
        found = model(batch.to_dict(), training=False)
        energies.append((found["energy"].detach() - batch.energy) / batch.ptr.diff())
        forces.append((found["forces"].detach() - batch.forces).ravel())
    misses = {"energy": torch.cat(energies), "force": torch.cat(forces)}
    return {f"{name}_mae": float(miss.abs().mean()) for name, miss in misses.items()} | {
        f"{name}_rmse": float(miss.square().mean().sqrt()) for name, miss in misses.items()
    }


def train(model: Any, batches: Any, validation: list[Any], options: argparse.Namespace) -> int:
    """Leaves the averaged weights that did best on `validation`. Returns the number of steps."""
    defaults = tools.build_default_arg_parser().parse_args(["--name=peer", f"--lr={options.lr}"])
    optimizer = get_optimizer(defaults, get_params_options(defaults, model))
    loss = modules.WeightedEnergyForcesLoss(defaults.energy_weight, defaults.forces_weight)
    average = ExponentialMovingAverage(model.parameters(), decay=0.99)
    checks = list(np.linspace(2 / 3, 1, CHECKS))
    started, steps, best = time.process_time(), 0, (np.inf, {})
    while checks:
        for batch in batches:
            spent = (time.process_time() - started) / options.seconds
            if spent >= checks[0]:
                checks.pop(0)
                with average.average_parameters():
                    weights = {name: v.clone() for name, v in model.state_dict().items()}
                    score = errors(model, validation)["force_rmse"]
                best = min(best, (score, weights), key=lambda pair: pair[0])
                print(f"step {steps}: validation force RMSE {score:.4f}", flush=True)
                if not checks:
                    break
            for group in optimizer.param_groups:
                group["lr"] = options.lr * np.clip(min(spent / WARM_UP, 2 * (1 - spent)), 1e-3, 1)
            optimizer.zero_grad()
            loss(batch, model(batch.to_dict(), training=True)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), defaults.clip_grad)
            optimizer.step()
            average.update()
            steps += 1
    model.load_state_dict(best[1])
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train.xyz, val.xyz and test.xyz")
    parser.add_argument("--seconds", type=float, default=600, help="of training, without set-up")
    parser.add_argument("--cutoff", type=float, default=5.0)
    parser.add_argument("--channels", type=int, default=32)
    parser.add_argument("--max-l", type=int, default=1)
    parser.add_argument("--max-ell", type=int, default=2)
    parser.add_argument("--radial", type=int, default=32)
    parser.add_argument("--batch", type=int, default=5)
    parser.add_argument("--lr", type=float, default=0.02)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    splits = {name: read(options.folder / f"{name}.xyz") for name in ("train", "val", "test")}
    table = tools.get_atomic_number_table_from_zs(
        int(z) for frame in splits["train"] for z in frame.atomic_numbers
    )
    # Taken off in float64, so that the faster float32 keeps the meV.
    references = data.compute_average_E0s(splits["train"], table)
    for frame in (frame for frames in splits.values() for frame in frames):
        frame.properties["energy"] -= sum(references[z] for z in frame.atomic_numbers)
    graphs = {
        name: [data.AtomicData.from_config(frame, table, options.cutoff) for frame in frames]
        for name, frames in splits.items()
    }
    batches = DataLoader(graphs["train"], batch_size=options.batch, shuffle=True)
    model = build_model(options, table, batches)
    steps = train(model, batches, graphs["val"], options)
    result = {"epochs": steps / len(batches), "version": version("mace-torch")}
    print(json.dumps(errors(model, graphs["test"]) | result | {"seconds": time.process_time()}))


if __name__ == "__main__":
    main()
