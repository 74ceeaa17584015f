"""The loader that configs name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ase.data import chemical_symbols
from pydantic import PositiveFloat

from trainrig.config.schema import Spec
from trainrig.data import Batch, Loader, Ragged
from trainrig.data.batch import Gathered, collate_fields
from trainrig.data.graphs import graph_of_each_node, joined_edges
from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.plan import in_batches
from trainrig.datasets.atomic.demo import DEMO_NAME, write_demo
from trainrig.datasets.atomic.schema import KNOWN, NEIGHBORS
from trainrig.datasets.atomic.source import AtomicSource
from trainrig.datasets.atomic.structures import as_record
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed


class AtomicDataLoader(Loader):
    """Structures from `data_dir`: a store, a file that ASE reads, or a folder of either.

    Beside the data's own fields it offers `edges`, `edge_vectors` and `cutoff`: the pairs within
    `cutoff` Å, which it builds or takes from the `stored` lists. `energy_key` and `forces_key` are
    the labels' names in the data. Stored lists are checked even if unused, unless
    `check_neighbors` is off. Without `data_dir` it reads `./data`, or else synthetic demo data.
    """

    settled_by_training = ("cutoff", "neighbors")

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        cutoff: PositiveFloat = 5.0,
        neighbors: Literal["build", "stored"] = "build",
        check_neighbors: bool = True,
        energy_key: str = "energy",
        forces_key: str = "forces",
        **options: Any,
    ) -> None:
        keys = {"energy": energy_key, "forces": forces_key}
        super().__init__(AtomicSource(_find(data_dir), keys, check_neighbors), **options)
        args = {"cutoff": cutoff, "stored": neighbors == "stored"}
        graph = Spec(module="datasets.atomic", type="Neighbors", args=args)
        self.options = self.options.model_copy(
            update={"transforms": [*self.options.transforms, graph]}
        )

    @staticmethod
    def collate(ids: Sequence[int | str], gathered: Gathered) -> Batch:
        """Edges count atoms from the batch's first, and `batch_idx` is each atom's structure."""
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
        return as_record(given)

    def warn_of_traps(self) -> None:
        """An element that only the held-out structures have is refused now, not after training."""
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

    def _elements(self, split: str) -> dict[int, Any]:
        """For each atomic number in a split, the id of a structure that has it."""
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
