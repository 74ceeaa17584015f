"""RDDAC, 9,000 measured deep-drawing experiments, and its simulated sibling DDACS.

Beside the loader and its transforms, this package has the reading functions of the `rddac`
package, under the same names. Torch and mlcroissant are imported only by those that need them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainrig.datasets.rddac.loader import RDDACDataLoader
from trainrig.lazy import lazy_names

if TYPE_CHECKING:
    from trainrig.datasets.rddac import croissant, pytorch, streaming
    from trainrig.datasets.rddac.croissant import add_view, load
    from trainrig.datasets.rddac.experiments import inspect_h5, open_h5, scan_to_pointcloud
    from trainrig.datasets.rddac.pytorch import (
        DDACSDataset,
        RDDACDataset,
        pad_collate,
        resample_collate,
    )
    from trainrig.datasets.rddac.streaming import (
        MissingDataWarning,
        export_to_numpy,
        export_to_numpy_per_sim,
        iter_view,
        load_export,
    )
    from trainrig.datasets.rddac.transforms import (
        AlignOnDepth,
        CleanForce,
        CleanOil,
        CleanSheet,
        Tare,
    )

__all__ = [
    "AlignOnDepth",
    "CleanForce",
    "CleanOil",
    "CleanSheet",
    "DDACSDataset",
    "MissingDataWarning",
    "RDDACDataLoader",
    "RDDACDataset",
    "Tare",
    "add_view",
    "croissant",
    "export_to_numpy",
    "export_to_numpy_per_sim",
    "inspect_h5",
    "iter_view",
    "load",
    "load_export",
    "open_h5",
    "pad_collate",
    "pytorch",
    "resample_collate",
    "scan_to_pointcloud",
    "streaming",
]

_find = lazy_names(
    __name__,
    AlignOnDepth=".transforms",
    CleanForce=".transforms",
    CleanOil=".transforms",
    CleanSheet=".transforms",
    DDACSDataset=".pytorch",
    MissingDataWarning=".streaming",
    RDDACDataset=".pytorch",
    Tare=".transforms",
    add_view=".croissant",
    export_to_numpy=".streaming",
    export_to_numpy_per_sim=".streaming",
    inspect_h5=".experiments",
    iter_view=".streaming",
    load=".croissant",
    load_export=".streaming",
    open_h5=".experiments",
    pad_collate=".pytorch",
    resample_collate=".pytorch",
    scan_to_pointcloud=".experiments",
)


def __getattr__(name: str) -> Any:
    is_module = name in ("croissant", "pytorch", "streaming")
    return import_module(f".{name}", __name__) if is_module else _find(name)
