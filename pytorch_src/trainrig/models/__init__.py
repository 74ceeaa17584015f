"""Models that suit any format."""

from trainrig.models.fcn import FCN
from trainrig.models.mlp import MLP
from trainrig.models.residual_unet import ResidualUNet

__all__ = ["FCN", "MLP", "ResidualUNet"]
