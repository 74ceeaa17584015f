"""The loader of atomic structures, and the synthetic ones that it reads when given no data."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from ase.data import chemical_symbols
from pydantic import PositiveFloat

from trainrig.config.schema import Spec
from trainrig.data import Batch, Loader, Ragged
from trainrig.data.batch import Gathered, collate_fields, graph_of_each_node, joined_edges
from trainrig.data.loader import draft_pipeline
from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.options import ARGS
from trainrig.data.plan import in_batches
from trainrig.data.records import Reader
from trainrig.data.selection import Selection
from trainrig.datasets.atomic.neighbors import Neighbors, find_neighbors
from trainrig.datasets.atomic.source import AtomicSource
from trainrig.datasets.atomic.structures import (
    KNOWN,
    LABELS,
    NEIGHBORS,
    Labelling,
    as_record,
    with_masks,
)
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed
from trainrig.terminal import log, progress_bar

LISTS_CHECKED = 64
_WEIGHT = re.compile(r"config_(\w+_)?weight")

DEMO_NAME = "atomic-synthetic-v1"
LATTICES = {"Cu": 3.59, "Al": 3.99, "Ni": 3.49, "Au": 4.06}
"""In Å, where EMT has its minimum."""
REPEATS = ((1, 1, 1), (2, 1, 1), (3, 1, 1), (2, 2, 1), (3, 2, 1), (2, 2, 2))
RATTLE = (0.03, 0.15)
STRAIN = 0.02
DEMO_CUTOFF = 5.0
MOST_RECORDS = 100_000


class AtomicDataLoader(Loader):
    """Batches of the structures in `data_dir`: a store, a file that ASE reads, or a folder.

    Beside the data's own fields it offers `edges`, `edge_vectors` and `cutoff`: the pairs within
    `cutoff` Å, which it builds or takes from the `stored` lists. Stored lists are checked even if
    unused, unless `check_neighbors` is off. Without `data_dir` it reads `./data`, or else synthetic
    demo data.

    The `_key` arguments are the labels' names in the data. With `partial_labels`, a structure needs
    only one of the targets; it never needs a stress. With `isolated_atoms`, frames that are marked
    as such give the reference energies and do not train. `Labelling` explains the last two
    arguments.
    """

    settled_by_training = ("cutoff", "neighbors")
    source: AtomicSource

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        cutoff: PositiveFloat = 5.0,
        neighbors: Literal["build", "stored"] = "build",
        check_neighbors: bool = True,
        energy_key: str = "energy",
        forces_key: str = "forces",
        stress_key: str = "stress",
        virials_key: str | None = None,
        partial_labels: bool = False,
        isolated_atoms: bool = False,
        obey_zero_weights: bool = True,
        allow_missing_chunks: bool = False,
        **options: Any,
    ) -> None:
        given = self.Options.parse(options, ARGS)
        labels = [name for name in given.target_names if name in LABELS]
        keys = {"energy": energy_key, "forces": forces_key}
        if "virial" in stress_key.casefold():
            raise ConfigError(
                "a virial is no stress. Name it in virials_key.", f"{ARGS}.stress_key"
            )
        if "stress" in labels:
            keys["stress"] = stress_key
        optional = [name for name in labels if partial_labels or name == "stress"]
        labelling = Labelling(
            keys, virials_key, optional, isolated_atoms, obey_zero_weights, allow_missing_chunks
        )
        source = AtomicSource(_find(data_dir), labelling, check_neighbors, given.usable_cache_gb)
        super().__init__(source, **options)
        self._stored_cutoff = cutoff if neighbors == "stored" and check_neighbors else None
        args = {"cutoff": cutoff, "stored": neighbors == "stored"}
        added = [Spec(module="datasets.atomic", type="Neighbors", args=args)]
        changes: dict[str, Any] = {}
        if "stress" in labels and given.inputs:
            added.insert(0, Spec(module="trainrig.datasets.atomic.neighbors", type="Volume"))
            changes["inputs"] = list(dict.fromkeys([*given.input_names, "volume"]))
        changes["transforms"] = [*given.transforms, *added]
        self.options = self.options.model_copy(update=changes)

    @cached_property
    def selection(self) -> Selection:
        """The usable structures. Training needs each target in at least one of them."""
        optional = self.source.labelling.optional
        if absent := [name for name in optional if not self.source.labelled(name).any()]:
            raise DataError(str(self.source.explain_missing(absent[0])))
        return super().selection

    def args_for_other_data(self) -> dict[str, Any]:
        """Have an inference predict for isolated atoms as for any other structure."""
        return {"isolated_atoms": False} if self.source.labelling.isolated_atoms else {}

    @staticmethod
    def collate(ids: Sequence[int | str], gathered: Gathered) -> Batch:
        """Join structures into one graph. `batch_idx` gives the structure of each atom."""
        gathered = dict(gathered)
        per_atom = (v for n, v in gathered.items() if n in KNOWN and KNOWN[n].level == "atom")
        atoms = next(per_atom, None)
        for name in gathered.keys() & {"edges", NEIGHBORS}:
            pairs = gathered[name]
            if not isinstance(atoms, Ragged) or not isinstance(pairs, Ragged):
                raise ConfigError(
                    f"with '{name}', name atomic_numbers too.", "data_loader.args.inputs"
                )
            gathered[name] = Ragged(joined_edges(pairs, atoms.offsets), pairs.offsets)
        if isinstance(atoms, Ragged):
            gathered["batch_idx"] = graph_of_each_node(atoms.offsets)
        return collate_fields(ids, gathered)

    @staticmethod
    def as_record(given: Any) -> Mapping[str, Any]:
        record = as_record(given)
        has_atoms = np.ndim(record.get("atomic_numbers", 0)) == 1
        return with_masks(record, record.keys() & LABELS.keys()) if has_atoms else record

    def graph_sizes(self, most: int = 64) -> np.ndarray:
        """Return (n, 2) for some training structures: their atoms, and most edges at an atom."""
        training = self.assigned["train"]
        read = Reader(self.source, draft_pipeline(self, ["atomic_numbers", "edges"]))
        sample = training[:: -(-len(training) // most) or 1].tolist()
        graphs = [prepared.values for prepared in read(sample) if not prepared.damage]
        sizes = [
            (len(g["atomic_numbers"]), np.bincount(g["edges"][:, 0], minlength=1).max())
            for g in graphs
        ]
        return np.array(sizes or [(1, 0)])

    def warn_at_inference(self) -> None:
        self._count_labels(self.indices, "structures")
        if self._stored_cutoff:
            self._require_whole_lists(self._stored_cutoff)

    def warn_of_traps(self) -> None:
        """Count missing labels, and refuse an element that only held-out structures have."""
        self._count_labels(self.splits["train"], "training structures")
        if weights := sorted(filter(_WEIGHT.fullmatch, self.source.names)):
            log.warning(f"Weights other than 0 are not used: {listed(weights)}.")
        if self._stored_cutoff:
            self._require_whole_lists(self._stored_cutoff)
        if self.records.recipe.fields or "atomic_numbers" not in self.options.input_names:
            return
        known = set(self._elements("train"))
        for split in ("val", "test"):
            if unseen := {z: id for z, id in self._elements(split).items() if z not in known}:
                names = listed(
                    f"{chemical_symbols[z]} (structure {id})" for z, id in unseen.items()
                )
                raise DataError(
                    f"The {split} split has elements that no training structure has: {names}. Add "
                    "such structures to training, or try another data_loader.args.split_seed."
                )

    def _count_labels(self, indices: np.ndarray, noun: str) -> None:
        for name in self.source.labelling.optional:
            if name in self.fields and (lacking := (~self.source.labelled(name)[indices]).sum()):
                log.warning(f"{lacking:,} of {len(indices):,} {noun} have no {name}.")

    def _require_whole_lists(self, cutoff: float) -> None:
        """Refuse stored lists that lack pairs, which the ASE calculator would then find."""
        reach = cutoff - 1e-3  # Rounding may have decided a pair at the cutoff itself.
        listed_pairs, all_pairs = Neighbors(reach, stored=True), Neighbors(reach)
        names = {*listed_pairs.reads, *all_pairs.reads}
        for index in self.indices[:: len(self.indices) // LISTS_CHECKED + 1].tolist():
            record = self.source.read(index, names)
            have, need = (len(step(record, {})["edges"]) for step in (listed_pairs, all_pairs))
            if have < need:
                raise DataError(
                    f"{self.source.locate(index)}: its stored list has {have:,} of the {need:,} "
                    f"ordered pairs within {cutoff:g} Å. Train with {ARGS}.neighbors=build, or "
                    "with the cutoff that the lists were made for."
                )

    def _elements(self, split: str) -> dict[int, Any]:
        """Map each atomic number in a split to the id of a structure that has it."""
        found: dict[int, Any] = {}
        for indices in in_batches(self.splits[split], 256):
            for index, record in zip(indices, self.records.read(indices), strict=True):
                found |= dict.fromkeys(record["atomic_numbers"].tolist(), self.source.ids[index])
        return found


def _find(data_dir: str | Path | None) -> Path:
    path = given_or_demo(data_dir, DEMO_NAME, write_demo)
    if not path.exists():
        raise ConfigError(f"there is no file or folder {path}.", DATA_DIR_KEY)
    return path


def write_demo(folder: Path, records: int = 1000, seed: int = 0) -> None:
    """Write synthetic fcc cells of four metals, labelled by ASE's effective medium theory (EMT).

    A tenth of `records` each goes to `val.zarr` and `test.zarr`, and the rest to `train.zarr`.
    """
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

    pairs, steps = find_neighbors(atoms.positions, atoms.cell.array, atoms.pbc, DEMO_CUTOFF)
    shifts = (steps @ atoms.cell.array).astype(np.float32)
    return AtomicData.from_atoms(atoms).replace(
        neighbor_list=pairs, neighbor_list_shifts=steps, shifts=shifts, stress=None
    )
