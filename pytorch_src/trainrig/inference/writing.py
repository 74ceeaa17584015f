"""`predictions.csv`, and `predictions.npz` for what is not a scalar."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.formatting import inert
from trainrig.io.files import atomic_file, write_csv
from trainrig.tasks import Outputs

TABLE, ARRAYS = "predictions.csv", "predictions.npz"


def write_predictions(folder: Path, ids: Sequence[int | str], outputs: Outputs) -> None:
    scalars = {name: v for name, v in outputs.items() if v.ndim == 1 and v.dtype != object}
    cells = zip(*(map(_cell, values) for values in (ids, *scalars.values())), strict=True)
    write_csv(folder / TABLE, [list(map(inert, ["id", *scalars])), *cells])

    arrays: dict[str, Any] = {}
    for name, values in outputs.items():
        if values.dtype == object:
            arrays[name] = np.concatenate(values.tolist())
            arrays[f"{name}_offsets"] = np.cumsum([0, *map(len, values)])
        elif name not in scalars:
            arrays[name] = values
    if arrays:
        with atomic_file(folder / ARRAYS) as file:
            np.savez(file, id=np.array(ids), **arrays)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return inert(value)
    # NumPy prints the fewest digits that read back as the same number.
    return "" if math.isnan(value) else str(value)
