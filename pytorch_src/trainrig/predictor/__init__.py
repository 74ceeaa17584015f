"""The one object that turns a raw record into a prediction, in training and in inference."""

from trainrig.predictor.predictor import Predictor
from trainrig.predictor.saving import load_model
from trainrig.predictor.scalers import (
    CategoryScaler,
    FixedScaler,
    MinMaxScaler,
    NoScaler,
    RobustScaler,
    Scaler,
    StandardScaler,
)

__all__ = [
    "CategoryScaler",
    "FixedScaler",
    "MinMaxScaler",
    "NoScaler",
    "Predictor",
    "RobustScaler",
    "Scaler",
    "StandardScaler",
    "load_model",
]
