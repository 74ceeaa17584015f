"""The built-in tasks, and the base class for new ones."""

from trainrig.tasks.anomaly import Anomaly
from trainrig.tasks.base import Chart, Listing, Outputs, Task
from trainrig.tasks.classification import Classification
from trainrig.tasks.condensation.task import ObjectCondensation
from trainrig.tasks.curves import Curves
from trainrig.tasks.energy import EnergyAndForces
from trainrig.tasks.multi import Multi
from trainrig.tasks.regression import Regression
from trainrig.tasks.segmentation import Segmentation

__all__ = [
    "Anomaly",
    "Chart",
    "Classification",
    "Curves",
    "EnergyAndForces",
    "Listing",
    "Multi",
    "ObjectCondensation",
    "Outputs",
    "Regression",
    "Segmentation",
    "Task",
]
