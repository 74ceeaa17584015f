"""Transforms that suit any format."""

from trainrig.data.recipe import PickChannels
from trainrig.transforms.values import AddNoise, FillMissing, MaskMissing, Peak

__all__ = ["AddNoise", "FillMissing", "MaskMissing", "Peak", "PickChannels"]
