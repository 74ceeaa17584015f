"""Synthetic data: rattled fcc cells of four metals, labelled by ASE's effective medium theory."""

from pathlib import Path
from typing import Any

import numpy as np

from trainrig.datasets.atomic.neighbors import find_neighbors
from trainrig.errors import ConfigError
from trainrig.terminal import progress_bar

DEMO_NAME = "atomic-synthetic-v1"
LATTICES = {"Cu": 3.59, "Al": 3.99, "Ni": 3.49, "Au": 4.06}
"""In Å, where EMT has its minimum."""
REPEATS = ((1, 1, 1), (2, 1, 1), (3, 1, 1), (2, 2, 1), (3, 2, 1), (2, 2, 2))
RATTLE = (0.03, 0.15)
STRAIN = 0.02
CUTOFF = 5.0
MOST_RECORDS = 100_000


def write_demo(folder: Path, records: int = 1000, seed: int = 0) -> None:
    """Write `train.zarr`, and a tenth of `records` each to `val.zarr` and `test.zarr`."""
    from ase.calculators.emt import EMT

    from trainrig.datasets.atomic.compat.writer import AtomicDataZarrWriter

    if not 10 <= records <= MOST_RECORDS:
        raise ConfigError(f"Atomic demo data has 10 to {MOST_RECORDS:,} records, not {records:,}.")
    samples = []
    with progress_bar("Writing synthetic data", records) as update:
        for number in range(records):
            atoms = rattled_cell(number, seed)
            atoms.calc = EMT()
            atoms.get_forces()
            samples.append(with_neighbors(atoms))
            update(number + 1)
    tenth = records // 10
    splits = {
        "train": samples[: -2 * tenth],
        "val": samples[-2 * tenth : -tenth],
        "test": samples[-tenth:],
    }
    for name, part in splits.items():
        AtomicDataZarrWriter(folder / f"{name}.zarr").write(part, synthetic=True)


def rattled_cell(number: int, seed: int = 0) -> Any:
    """Return an `ase.Atoms` of 4 to 32 atoms: a pure metal for an even `number`, else an alloy."""
    from ase.build import bulk

    random, metals = np.random.RandomState([seed, number]), list(LATTICES)
    atoms = bulk("Cu", "fcc", a=1.0, cubic=True).repeat(REPEATS[random.randint(len(REPEATS))])
    chosen = [metals[number // 2 % len(metals)]]
    if number % 2:
        chosen = random.choice(metals, random.randint(2, len(metals) + 1), replace=False).tolist()
    rest = random.choice(chosen, len(atoms) - len(chosen)).tolist()
    atoms.symbols = random.permutation(chosen + rest).tolist()
    lattice = np.mean([LATTICES[symbol] for symbol in atoms.symbols])
    atoms.set_cell(atoms.cell * lattice * random.uniform(1 - STRAIN, 1 + STRAIN), scale_atoms=True)
    atoms.positions += random.normal(0, random.uniform(*RATTLE), (len(atoms), 3))
    return atoms


def with_neighbors(atoms: Any) -> Any:
    """Return an `ase.Atoms` as `AtomicData`, with its neighbour list."""
    from trainrig.datasets.atomic.compat.data import AtomicData

    pairs, steps = find_neighbors(atoms.positions, atoms.cell.array, atoms.pbc, CUTOFF)
    shifts = (steps @ atoms.cell.array).astype(np.float32)
    return AtomicData.from_atoms(atoms).replace(
        neighbor_list=pairs, neighbor_list_shifts=steps, shifts=shifts, stress=None
    )
