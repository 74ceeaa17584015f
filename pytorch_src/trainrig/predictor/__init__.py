"""The one object that turns a raw record into a prediction, in training and in inference."""

from trainrig.predictor.predictor import Predictor
from trainrig.predictor.storage import load_model

__all__ = ["Predictor", "load_model"]
