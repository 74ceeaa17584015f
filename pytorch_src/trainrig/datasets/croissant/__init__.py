"""Croissant data sets: any record set on disk, or HDF5 files with a table."""

from trainrig.datasets.croissant.loader import CroissantDataLoader

__all__ = ["CroissantDataLoader"]
