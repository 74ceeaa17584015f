"""Models that suit any format."""

from trainrig.models.equivariant import EquivariantPotential
from trainrig.models.fcn import FCN
from trainrig.models.mlp import MLP
from trainrig.models.residual_unet import ResidualUNet
from trainrig.models.rocket import Rocket
from trainrig.models.tabm import TabM

__all__ = ["FCN", "MLP", "EquivariantPotential", "ResidualUNet", "Rocket", "TabM"]
