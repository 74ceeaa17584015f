"""The built-in models, and the base class of those that are fitted in one call."""

from typing import TYPE_CHECKING

from trainrig.lazy import lazy_names
from trainrig.models.base import Examples, Model
from trainrig.models.detector.four_distances import DistanceDetector
from trainrig.models.detector.model import ViewDetector
from trainrig.models.detector.recordings import WindowDetector
from trainrig.models.equivariant import EquivariantPotential
from trainrig.models.networks import FCN, MLP, ResidualUNet
from trainrig.models.rocket import Rocket
from trainrig.models.tabm import TabM
from trainrig.models.trees import TabMWithTrees, Trees

if TYPE_CHECKING:
    from trainrig.models.potential import Potential
    from trainrig.models.unet import UNet

__all__ = [
    "FCN",
    "MLP",
    "DistanceDetector",
    "EquivariantPotential",
    "Examples",
    "Model",
    "Potential",
    "ResidualUNet",
    "Rocket",
    "TabM",
    "TabMWithTrees",
    "Trees",
    "UNet",
    "ViewDetector",
    "WindowDetector",
]

# These two need the packages of an extra.
__getattr__ = lazy_names(__name__, Potential=".potential", UNet=".unet")
