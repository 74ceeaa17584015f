"""Tasks that suit any format, and the base class for new ones."""

from trainrig.tasks.anomaly import Anomaly
from trainrig.tasks.base import Chart, Listing, Outputs, Task
from trainrig.tasks.classification import Classification
from trainrig.tasks.curves import Curves
from trainrig.tasks.multi import Multi
from trainrig.tasks.regression import Regression

__all__ = [
    "Anomaly",
    "Chart",
    "Classification",
    "Curves",
    "Listing",
    "Multi",
    "Outputs",
    "Regression",
    "Task",
]
