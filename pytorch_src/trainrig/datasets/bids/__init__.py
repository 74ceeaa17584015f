"""BIDS folders of NIfTI images: joined records, lazy windows, and a segmentation preset.

Torch and MONAI are imported only by the names that need them.
"""

from typing import TYPE_CHECKING

from trainrig.datasets.bids.compat.lazy_tensor import LazyTensor
from trainrig.datasets.bids.compat.records import BIDSDataset, BIDSRecord, RecordSet
from trainrig.datasets.bids.index import BIDSReference, Codes, ReturnType
from trainrig.datasets.bids.loader import BIDSDataLoader
from trainrig.datasets.bids.transforms import (
    ClipIntensity,
    NormaliseIntensity,
    RandomIntensity,
    RandomWindow,
)
from trainrig.datasets.bids.tree import BIDSFile
from trainrig.lazy import lazy_names

if TYPE_CHECKING:
    from trainrig.datasets.bids.compat.monai_data import MONAIDataset

__all__ = [
    "BIDSDataLoader",
    "BIDSDataset",
    "BIDSFile",
    "BIDSRecord",
    "BIDSReference",
    "ClipIntensity",
    "Codes",
    "LazyTensor",
    "MONAIDataset",
    "NormaliseIntensity",
    "RandomIntensity",
    "RandomWindow",
    "RecordSet",
    "ReturnType",
]

__getattr__ = lazy_names(
    __name__,
    MONAIDataset=".compat.monai_data",
)
