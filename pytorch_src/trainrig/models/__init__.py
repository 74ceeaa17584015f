"""Models that suit any format, and the base class of those that are fitted in one call."""

from trainrig.models.base import Examples, Model
from trainrig.models.detector.four_distances import DistanceDetector
from trainrig.models.detector.model import ViewDetector
from trainrig.models.equivariant import EquivariantPotential
from trainrig.models.fcn import FCN
from trainrig.models.mlp import MLP
from trainrig.models.residual_unet import ResidualUNet
from trainrig.models.rocket import Rocket
from trainrig.models.tabm import TabM

__all__ = [
    "FCN",
    "MLP",
    "DistanceDetector",
    "EquivariantPotential",
    "Examples",
    "Model",
    "ResidualUNet",
    "Rocket",
    "TabM",
    "ViewDetector",
]
