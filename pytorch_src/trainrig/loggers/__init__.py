"""Loggers beyond those of Lightning Fabric."""

from trainrig.loggers.mlflow import MLflowLogger

__all__ = ["MLflowLogger"]
