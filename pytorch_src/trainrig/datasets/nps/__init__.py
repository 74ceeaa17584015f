"""Events of the NPS calorimeter as graphs, and object condensation to cluster their hits.

PyG is imported only by the names that need them.
"""

from typing import TYPE_CHECKING

from trainrig.lazy import lazy_names
from trainrig.tasks.condensation import NCOLS, NROWS, NTIME

if TYPE_CHECKING:
    from trainrig.datasets.nps.graphs import DownsampleNoise, HitScaler, TorchGraphBatch
    from trainrig.datasets.nps.loader import NPSDataLoader, NPSDataset
    from trainrig.models.gravnet import HitGnnOcModel
    from trainrig.tasks.condensation.task import cluster_hits, condensation_terms

__all__ = [
    "NCOLS",
    "NROWS",
    "NTIME",
    "DownsampleNoise",
    "HitGnnOcModel",
    "HitScaler",
    "NPSDataLoader",
    "NPSDataset",
    "TorchGraphBatch",
    "cluster_hits",
    "condensation_terms",
]

__getattr__ = lazy_names(
    __name__,
    DownsampleNoise=".graphs",
    HitGnnOcModel="trainrig.models.gravnet",
    HitScaler=".graphs",
    NPSDataLoader=".loader",
    NPSDataset=".loader",
    TorchGraphBatch=".graphs",
    cluster_hits="trainrig.tasks.condensation.task",
    condensation_terms="trainrig.tasks.condensation.task",
)
