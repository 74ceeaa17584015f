"""`model=auto` beside mace-torch on real DFT data. `make quality-atomic` runs it.

Both train on one thread, on the same structures, and are scored on the data's own test file. The
peer is given the processor time that our whole run took. Then ASE relaxes diamond silicon with our
model, and runs dynamics at constant energy. What `--runs` already holds is not trained again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS

from measure import describe_machine
from training_runs import (
    SHARED_DATA,
    metrics_on_test,
    print_header,
    print_row,
    print_targets,
    read_json,
    train,
)
from trainrig.datasets.atomic import Calculator

HERE = Path(__file__).parent
TARGETS = {"ethanol": 0.8, "silicon": 1.0}
"""The most that our force RMSE may be, as a share of the peer's."""
PEER_SETTINGS = {
    "ethanol": ["--channels=32", "--max-ell=2", "--batch=8", "--lr=0.02"],
    "silicon": ["--channels=16", "--max-l=0", "--max-ell=3", "--batch=1", "--lr=0.01"],
}
"""From a search on validation structures, which docs/formats/atomic.md describes."""
STEPS, KELVIN = 2000, 600


def train_ours(data: Path, run: Path) -> dict[str, Any]:
    settings = ["data_loader=atomic", "model=auto", f"data_loader.args.data_dir={data}"]
    seconds = train(run, *settings, "trainer.threads=1")
    epochs = len((run / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return metrics_on_test(run) | {"seconds": seconds, "epochs": epochs}


def train_peer(python: Path, data: Path, run: Path, seconds: float) -> dict[str, Any]:
    """On the splits of our `run`, whose ids are `<file>:<frame>`."""
    frames = {path.name: ase.io.read(path, ":") for path in data.glob("*.xyz")}
    splits = read_json(run / "splits.json")
    with tempfile.TemporaryDirectory() as folder:
        for split in ("train", "val", "test"):
            places = (id.split(":") for id in splits[split])
            ase.io.write(f"{folder}/{split}.xyz", [frames[name][int(at)] for name, at in places])
        command = [str(python), "-W", "ignore", str(HERE / "atomic_mace.py"), folder]
        command += [f"--seconds={seconds}", *PEER_SETTINGS[data.name]]
        printed = subprocess.check_output(command, text=True)
    return json.loads(printed.splitlines()[-1])


def saved(path: Path, work: Any, *arguments: Any) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(work(*arguments)), encoding="utf-8")
    return read_json(path)


def lattice_of_data(data: Path) -> float:
    """In Å: that of the cubic cell with the volume per atom of the lowest-energy structure."""
    frames = ase.io.read(data / "train.xyz", ":")
    lowest = min(frames, key=lambda atoms: atoms.get_potential_energy() / len(atoms))
    return (8 * lowest.get_volume() / len(lowest)) ** (1 / 3)


def relaxed_lattice(calculator: Calculator) -> float:
    atoms = bulk("Si", a=5.2, cubic=True)
    atoms.rattle(0.05, seed=0)
    atoms.calc = calculator
    if not BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=0.002, steps=200):
        raise SystemExit("The relaxation did not converge.")
    return atoms.get_volume() ** (1 / 3)


def drift(calculator: Calculator, lattice: float) -> float:
    """The farthest that the total energy of 64 atoms strays in steps of 1 fs, in eV per atom."""
    atoms = bulk("Si", a=lattice, cubic=True).repeat(2)
    atoms.calc = calculator
    # Half of the kinetic energy turns into potential energy.
    spread = np.sqrt(2 * KELVIN * units.kB * atoms.get_masses())[:, None]
    atoms.set_momenta(spread * np.random.RandomState(0).randn(len(atoms), 3))
    energies = [atoms.get_total_energy() for _ in VelocityVerlet(atoms, units.fs).irun(STEPS)]
    return np.abs(np.array(energies) - energies[0]).max() / len(atoms)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="a Python that has mace-torch")
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--runs", type=Path, help="keep the runs and their scores here")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that train.
    print(describe_machine("torch", "ase"), end="\n\n")
    print_header("Data", "Model", "Time", "Epochs", "Force RMSE", "Force MAE", "Energy MAE")
    checks = {}
    with tempfile.TemporaryDirectory() as scratch:
        runs = arguments.runs or Path(scratch)
        runs.mkdir(parents=True, exist_ok=True)
        for name, target in TARGETS.items():
            data, run = arguments.data / name, runs / name
            ours = saved(runs / f"{name}.json", train_ours, data, run)
            given = arguments.peer, data, run, ours["seconds"]
            peer = saved(runs / f"{name}-mace.json", train_peer, *given)
            for model, found in (("trainrig", ours), (f"mace-torch {peer['version']}", peer)):
                forces = [f"{1e3 * found[name]:.1f} meV/Å" for name in ("force_rmse", "force_mae")]
                spent = f"{found['seconds']:.0f} s", f"{found['epochs']:.0f}"
                print_row(name, model, *spent, *forces, f"{1e3 * found['energy_mae']:.2f} meV/atom")
            ratio = ours["force_rmse"] / peer["force_rmse"]
            checks[f"{name}: {ratio:.2f}x the peer's force RMSE, target {target}x"] = (
                ratio <= target
            )
        calculator = Calculator(runs / "silicon")
    found, true = relaxed_lattice(calculator), lattice_of_data(arguments.data / "silicon")
    is_close = abs(found / true - 1) <= 0.01
    checks[f"Diamond relaxes to {found:.4f} Å, and the data has {true:.4f} Å, target 1%"] = is_close
    strayed = 1e3 * drift(calculator, found)
    checks[f"{STEPS:,} NVE steps stray by {strayed:.3f} meV/atom, target 1"] = strayed < 1
    return print_targets(checks)


if __name__ == "__main__":
    sys.exit(main())
