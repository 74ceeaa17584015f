"""Scalers: fitted in one pass over the training records, per channel, in float64."""

from trainrig.scalers.affine import (
    AffineScaler,
    FixedScaler,
    MinMaxScaler,
    NoScaler,
    RobustScaler,
    StandardScaler,
)
from trainrig.scalers.base import Scaler
from trainrig.scalers.categories import CategoryScaler, OpenCategoryScaler

__all__ = [
    "AffineScaler",
    "CategoryScaler",
    "FixedScaler",
    "MinMaxScaler",
    "NoScaler",
    "OpenCategoryScaler",
    "RobustScaler",
    "Scaler",
    "StandardScaler",
]
