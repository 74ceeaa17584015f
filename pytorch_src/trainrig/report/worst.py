"""The records on which a model errs most."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainrig.tasks import Outputs, Task
from trainrig.tasks.head import heads_of
from trainrig.tasks.hooks import Listing

MOST_ROWS, MOST_TABLES = 10, 8


def worst_errors(task: Task, ids: Sequence[Any], outputs: Outputs) -> list[Listing]:
    """Return a table for each scalar target that has errors."""
    found = [entry for head in heads_of(task) for entry in head.record_errors(outputs).items()]
    tables = []
    for target, columns in found[:MOST_TABLES]:
        sizes = list(columns.values())[-1]
        worst = np.argsort(-sizes, kind="stable")[:MOST_ROWS]  # NaN comes last.
        rows = [
            [str(ids[place]), *(_cell(values[place]) for values in columns.values())]
            for place in worst[sizes[worst] > 0]
        ]
        if rows:
            note = f"Of {len(ids):,} records, worst first. A wrong label often shows up here."
            tables.append(Listing(f"Worst errors: {target}", note, ["id", *columns], rows))
    return tables


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)
