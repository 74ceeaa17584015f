"""The fields that atomic data is known to have: their levels, types and shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainrig.errors import DataError

LEVELS = ("atom", "edge", "system")
REQUIRED = ("atomic_numbers", "positions")
NEIGHBORS = "neighbor_list"

_KINDS = {"f": "floats", "iu": "integers", "b": "booleans", "fiu": "numbers"}


@dataclass(frozen=True)
class Known:
    level: str
    width: tuple[int | None, ...] = ()
    """The shape after axis 0, with None where any size will do."""
    kinds: str = "f"
    """NumPy's letters for the types that it may have."""
    unit: str = ""


KNOWN = {
    "atomic_numbers": Known("atom", (), "iu"),
    "positions": Known("atom", (3,), unit="Å"),
    "atomic_masses": Known("atom", unit="u"),
    "atom_categories": Known("atom", (), "iu"),
    "charges": Known("atom"),
    "forces": Known("atom", (3,), unit="eV/Å"),
    "velocities": Known("atom", (3,)),
    "momenta": Known("atom", (3,)),
    "kinetic_energies": Known("atom", (1,)),
    "node_attrs": Known("atom", (None,)),
    "node_embeddings": Known("atom", (None,)),
    "node_alpha_spins": Known("atom", (1,)),
    "node_beta_spins": Known("atom", (1,)),
    "neighbor_matrix": Known("atom", (None,), "iu"),
    "neighbor_matrix_shifts": Known("atom", (None, 3), "fiu"),
    "num_neighbors": Known("atom", (), "iu"),
    NEIGHBORS: Known("edge", (2,), "iu"),
    "neighbor_list_shifts": Known("edge", (3,), "fiu"),
    "shifts": Known("edge", (3,), unit="Å"),
    "edge_embeddings": Known("edge", (None,)),
    "energy": Known("system", (1,), unit="eV"),
    "charge": Known("system", (1,)),
    "spin": Known("system", (1,)),
    "graph_alpha_spins": Known("system", (1,)),
    "graph_embeddings": Known("system", (None,)),
    "cell": Known("system", (3, 3), unit="Å"),
    "stress": Known("system", (3, 3)),
    "virial": Known("system", (3, 3)),
    "dipole": Known("system", (3,)),
    "pbc": Known("system", (3,), "b"),
}


def check_layout(name: str, shape: Sequence[int], kind: str) -> None:
    """Refuse a known field of the wrong rank, width or type. `kind` is NumPy's letter."""
    known = KNOWN.get(name)
    if known is None:
        return
    width = tuple(shape[1:])
    fits = width == known.width or (
        len(width) == len(known.width)
        and all(wanted in (None, size) for wanted, size in zip(known.width, width, strict=True))
    )
    if not shape or not fits:
        wanted = ", ".join([f"{known.level}s", *(str(size or "n") for size in known.width)])
        raise DataError(f"'{name}' has shape {tuple(shape)}, but must have ({wanted}).")
    if kind not in known.kinds:
        raise DataError(f"'{name}' must hold {_KINDS[known.kinds]}.")


def check_level(name: str, level: object) -> None:
    if level not in LEVELS:
        raise DataError(f"'{name}' has the level {level!r}, not atom, edge or system.")
    if name in KNOWN and level != KNOWN[name].level:
        raise DataError(f"'{name}' has the level {level!r}, not {KNOWN[name].level!r}.")
