"""A config-driven PyTorch training harness with pluggable data loaders."""

from typing import TYPE_CHECKING

from trainrig.errors import ConfigError, DamagedRecordError, DataError, RunError, TrainrigError
from trainrig.lazy import lazy_names

if TYPE_CHECKING:
    from trainrig.api import Run, train
    from trainrig.data import build_loader
    from trainrig.predictor import load_model

__all__ = [
    "ConfigError",
    "DamagedRecordError",
    "DataError",
    "Run",
    "RunError",
    "TrainrigError",
    "build_loader",
    "load_model",
    "train",
]
__version__ = "0.1.0"
__getattr__ = lazy_names(
    __name__,
    Run=".api",
    train=".api",
    build_loader=".data",
    load_model=".predictor",
    sklearn=".sklearn",
)
