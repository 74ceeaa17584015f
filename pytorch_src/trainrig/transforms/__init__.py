"""Transforms that suit any format."""

from trainrig.data.recipe import PickChannels
from trainrig.transforms.values import AddNoise, FillMissing

__all__ = ["AddNoise", "FillMissing", "PickChannels"]
