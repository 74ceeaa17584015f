"""HDF5 files, one per record, with a CSV table and a Croissant manifest."""

from trainrig.datasets.croissant.loader import CroissantDataLoader

__all__ = ["CroissantDataLoader"]
