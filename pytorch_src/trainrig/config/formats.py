"""The one table, outside `datasets/` and `configs/`, that knows the built-in formats."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    loader: str
    """The class that configs name."""
    preset: str
    """The `data_loader` preset under a file that names this class and chooses no preset."""
    demo: str | None = None
    """The module whose `write_demo` makes synthetic data."""


FORMATS = {
    "croissant": Format("CroissantDataLoader", "croissant"),
    "rddac": Format("RDDACDataLoader", "rddac_force", demo="trainrig.datasets.rddac.demo"),
}

MODULE_ALIASES = {f"datasets.{name}": f"trainrig.datasets.{name}" for name in FORMATS}
