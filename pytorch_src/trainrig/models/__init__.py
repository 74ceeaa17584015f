"""Models that suit any format."""

from trainrig.models.fcn import FCN
from trainrig.models.mlp import MLP

__all__ = ["FCN", "MLP"]
