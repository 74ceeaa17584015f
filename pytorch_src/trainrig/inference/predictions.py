"""`predictions.csv`, and `predictions.npz` for what is not a scalar."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.formatting import inert
from trainrig.io.files import atomic_file, write_csv
from trainrig.tasks import Outputs
from trainrig.tasks.inspection import SIGNATURE

TABLE, ARRAYS = "predictions.csv", "predictions.npz"
CELLS_AT_ONCE = 2**17


def columns_of(ids: Sequence[int | str], outputs: Outputs) -> dict[str, np.ndarray]:
    """Return the columns of `predictions.csv`: the id, and each output with one value a record."""
    scalars = {name: v for name, v in outputs.items() if v.ndim == 1 and v.dtype != object}
    return {"id": np.array(ids)} | scalars


def write_predictions(folder: Path, ids: Sequence[int | str], outputs: Outputs) -> None:
    scalars = columns_of(ids, outputs)
    write_columns(folder / TABLE, scalars)

    arrays: dict[str, Any] = {}
    for name, values in outputs.items():
        if values.dtype == object:
            arrays[name] = np.concatenate(values.tolist())
            arrays[f"{name}_offsets"] = np.cumsum([0, *map(len, values)])
        elif name not in scalars and name != SIGNATURE:
            arrays[name] = values
    if arrays:
        with atomic_file(folder / ARRAYS) as file:
            np.savez(file, id=np.array(ids), **arrays)


def write_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write a CSV file in which no text is taken for a formula."""
    header = list(map(inert, columns))
    write_csv(path, itertools.chain([header], _rows(list(map(_coarsest, columns.values())))))


def _coarsest(values: np.ndarray) -> np.ndarray:
    """Return dates in whole seconds if all are, so that a column is written in one form."""
    is_whole = values.dtype.kind == "M" and (values == values.astype("M8[s]")).all()
    return values.astype("M8[s]") if is_whole else values


def _rows(columns: Sequence[np.ndarray]) -> Iterator[tuple[str, ...]]:
    step = 1 + CELLS_AT_ONCE // len(columns)
    for start in range(0, len(columns[0]), step):
        yield from zip(*(_cells(values[start : start + step]) for values in columns), strict=True)


def _cells(values: np.ndarray) -> list[str]:
    """Return a column as text. A number has the fewest digits that read back as the same."""
    if values.dtype.kind == "U":
        distinct, places = np.unique(values, return_inverse=True)
        return np.array(list(map(inert, distinct.tolist())), object)[places].tolist()
    if values.dtype.kind == "M":
        return values.astype(str).tolist()
    is_narrow = values.dtype.kind == "f" and values.itemsize < 8  # Python would widen these.
    cells = list(map(str, values if is_narrow else values.tolist()))
    for place in np.flatnonzero(values != values):
        cells[place] = ""
    return cells
