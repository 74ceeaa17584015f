"""RDDAC, 9,000 measured deep-drawing experiments."""

from trainrig.datasets.rddac.force import AlignOnDepth, Tare
from trainrig.datasets.rddac.loader import RDDACDataLoader

__all__ = ["AlignOnDepth", "RDDACDataLoader", "Tare"]
