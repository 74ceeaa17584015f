"""The base class of callbacks, and the built-in ones."""

from trainrig.callbacks.base import Callback, Run
from trainrig.callbacks.ema import EMA

__all__ = ["EMA", "Callback", "Run"]
