"""Scalers: fitted in one pass over the training records, per channel, in float64."""

from trainrig.scalers.affine import (
    AffineScaler,
    FixedScaler,
    MinMaxScaler,
    NoScaler,
    RobustScaler,
    StandardScaler,
)
from trainrig.scalers.atomic import Elements, ForceScale, ReferenceEnergies
from trainrig.scalers.base import Scaler, Unscaled
from trainrig.scalers.categories import CategoryScaler, OpenCategoryScaler

__all__ = [
    "AffineScaler",
    "CategoryScaler",
    "Elements",
    "FixedScaler",
    "ForceScale",
    "MinMaxScaler",
    "NoScaler",
    "OpenCategoryScaler",
    "ReferenceEnergies",
    "RobustScaler",
    "Scaler",
    "StandardScaler",
    "Unscaled",
]
