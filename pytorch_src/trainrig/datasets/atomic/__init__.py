"""Atomic structures: nvalchemi's Zarr stores and data classes, and a loader to train on them.

Each name imports only what it needs, so reading a store does not wait for torch_geometric.
"""

from typing import TYPE_CHECKING

from trainrig.lazy import lazy_names

if TYPE_CHECKING:
    from trainrig.datasets.atomic.compat.data import AtomicData, Batch
    from trainrig.datasets.atomic.compat.dataloader import BatchDatasetProtocol, DataLoader
    from trainrig.datasets.atomic.compat.datasets import Dataset, InMemoryDataset, MultiDataset
    from trainrig.datasets.atomic.compat.reader import AtomicDataZarrReader, Reader, ReaderProtocol
    from trainrig.datasets.atomic.compat.writer import (
        AtomicDataZarrWriter,
        ZarrArrayConfig,
        ZarrWriteConfig,
    )
    from trainrig.datasets.atomic.loader import AtomicDataLoader
    from trainrig.datasets.atomic.neighbors import Neighbors
    from trainrig.inference.calculator import Calculator

__all__ = [
    "AtomicData",
    "AtomicDataLoader",
    "AtomicDataZarrReader",
    "AtomicDataZarrWriter",
    "Batch",
    "BatchDatasetProtocol",
    "Calculator",
    "DataLoader",
    "Dataset",
    "InMemoryDataset",
    "MultiDataset",
    "Neighbors",
    "Reader",
    "ReaderProtocol",
    "ZarrArrayConfig",
    "ZarrWriteConfig",
]

__getattr__ = lazy_names(
    __name__,
    AtomicData=".compat.data",
    AtomicDataLoader=".loader",
    AtomicDataZarrReader=".compat.reader",
    AtomicDataZarrWriter=".compat.writer",
    Batch=".compat.data",
    BatchDatasetProtocol=".compat.dataloader",
    Calculator="trainrig.inference.calculator",
    DataLoader=".compat.dataloader",
    Dataset=".compat.datasets",
    InMemoryDataset=".compat.datasets",
    MultiDataset=".compat.datasets",
    Neighbors=".neighbors",
    Reader=".compat.reader",
    ReaderProtocol=".compat.reader",
    ZarrArrayConfig=".compat.writer",
    ZarrWriteConfig=".compat.writer",
)
