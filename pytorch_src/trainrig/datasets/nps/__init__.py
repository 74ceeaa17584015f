"""Events of the NPS calorimeter as graphs, and object condensation to cluster their hits.

Torch, PyG and scikit-learn are imported only by the names that need them.
"""

from typing import TYPE_CHECKING

from trainrig.datasets.nps.detector import NCOLS, NROWS, NTIME
from trainrig.lazy import lazy_names

if TYPE_CHECKING:
    from trainrig.datasets.nps.batches import TorchGraphBatch
    from trainrig.datasets.nps.clustering import cluster_hits
    from trainrig.datasets.nps.dataset import NPSDataset
    from trainrig.datasets.nps.downsampling import DownsampleNoise
    from trainrig.datasets.nps.loader import NPSDataLoader
    from trainrig.datasets.nps.loss import condensation_terms
    from trainrig.datasets.nps.scaling import HitScaler, LabelScaler
    from trainrig.datasets.nps.task import ObjectCondensation
    from trainrig.models.gravnet import HitGnnOcModel

__all__ = [
    "NCOLS",
    "NROWS",
    "NTIME",
    "DownsampleNoise",
    "HitGnnOcModel",
    "HitScaler",
    "LabelScaler",
    "NPSDataLoader",
    "NPSDataset",
    "ObjectCondensation",
    "TorchGraphBatch",
    "cluster_hits",
    "condensation_terms",
]

__getattr__ = lazy_names(
    __name__,
    DownsampleNoise=".downsampling",
    HitGnnOcModel="trainrig.models.gravnet",
    HitScaler=".scaling",
    LabelScaler=".scaling",
    NPSDataLoader=".loader",
    NPSDataset=".dataset",
    ObjectCondensation=".task",
    TorchGraphBatch=".batches",
    cluster_hits=".clustering",
    condensation_terms=".loss",
)
