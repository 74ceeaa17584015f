"""Atomic structures: nvalchemi's Zarr stores and data classes, and a potential to train on them.

Each name imports only what it needs, so reading a store does not wait for torch_geometric.
"""

from typing import TYPE_CHECKING

from trainrig.lazy import lazy_names

if TYPE_CHECKING:
    from trainrig.datasets.atomic.batch import Batch
    from trainrig.datasets.atomic.data import AtomicData
    from trainrig.datasets.atomic.dataloader import DataLoader
    from trainrig.datasets.atomic.datasets import Dataset, InMemoryDataset
    from trainrig.datasets.atomic.layout import ZarrArrayConfig, ZarrWriteConfig
    from trainrig.datasets.atomic.loader import AtomicDataLoader
    from trainrig.datasets.atomic.multi import MultiDataset
    from trainrig.datasets.atomic.neighbors import Neighbors
    from trainrig.datasets.atomic.potential import Potential
    from trainrig.datasets.atomic.prefetching import BatchDatasetProtocol
    from trainrig.datasets.atomic.reader import AtomicDataZarrReader, Reader, ReaderProtocol
    from trainrig.datasets.atomic.scalers import Elements, ForceScale, ReferenceEnergies, Unscaled
    from trainrig.datasets.atomic.task import EnergyAndForces
    from trainrig.datasets.atomic.writer import AtomicDataZarrWriter

__all__ = [
    "AtomicData",
    "AtomicDataLoader",
    "AtomicDataZarrReader",
    "AtomicDataZarrWriter",
    "Batch",
    "BatchDatasetProtocol",
    "DataLoader",
    "Dataset",
    "Elements",
    "EnergyAndForces",
    "ForceScale",
    "InMemoryDataset",
    "MultiDataset",
    "Neighbors",
    "Potential",
    "Reader",
    "ReaderProtocol",
    "ReferenceEnergies",
    "Unscaled",
    "ZarrArrayConfig",
    "ZarrWriteConfig",
]

__getattr__ = lazy_names(
    __name__,
    AtomicData=".data",
    AtomicDataLoader=".loader",
    AtomicDataZarrReader=".reader",
    AtomicDataZarrWriter=".writer",
    Batch=".batch",
    BatchDatasetProtocol=".prefetching",
    DataLoader=".dataloader",
    Dataset=".datasets",
    Elements=".scalers",
    EnergyAndForces=".task",
    ForceScale=".scalers",
    InMemoryDataset=".datasets",
    MultiDataset=".multi",
    Neighbors=".neighbors",
    Potential=".potential",
    Reader=".reader",
    ReaderProtocol=".reader",
    ReferenceEnergies=".scalers",
    Unscaled=".scalers",
    ZarrArrayConfig=".layout",
    ZarrWriteConfig=".layout",
)
