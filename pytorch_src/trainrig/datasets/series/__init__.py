"""Curves as machines write them: in tables, in a file each, or in the UCR archive's formats."""

from trainrig.datasets.series.loader import SeriesDataLoader
from trainrig.datasets.series.steps import EvenSteps

__all__ = ["EvenSteps", "SeriesDataLoader"]
