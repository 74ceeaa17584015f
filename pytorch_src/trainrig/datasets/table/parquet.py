"""A Parquet file, in the form that a CSV file is read into."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data.field import as_text
from trainrig.data.table import Kind, Table
from trainrig.errors import DataError

MOST_BYTES = 2 * 2**30
MOST_GROWTH = 1000


def read_parquet(path: Path, id_names: Sequence[str], kinds: Mapping[str, Kind]) -> Table:
    import fastparquet

    try:
        with path.open("rb") as file:
            parquet = fastparquet.ParquetFile(file)
            _require_size(path, parquet)
            frame = parquet.to_pandas()
    except DataError:
        raise
    except Exception as error:  # It has no one error type for a malformed file.
        raise DataError(f"{path} is damaged or not Parquet ({error}).") from error
    frame = frame.reset_index(drop=frame.index.name in (None, "index"))
    columns = {str(name): _as_column(frame[name], kinds.get(name)) for name in frame}
    id_name = next((name for name in id_names if name in columns), None)
    ids = list(range(len(frame)))
    if id_name is not None:
        columns = {id_names[0]: columns.pop(id_name), **columns}
        ids = columns[id_names[0]].tolist()
        for row in np.flatnonzero(frame[id_name].duplicated() | frame[id_name].isna())[:1]:
            raise DataError(f"{path}, row {row + 1}: the id '{ids[row]}' is empty or a duplicate.")
    return Table(path, ids, columns, np.arange(1, len(ids) + 1), {}, counts="row")  # type: ignore[arg-type]


def _require_size(path: Path, parquet: Any) -> None:
    rows, groups = parquet.count(), parquet.row_groups
    size = max(8 * rows * len(parquet.columns), sum(group.total_byte_size for group in groups))
    if size > max(MOST_BYTES, MOST_GROWTH * path.stat().st_size):
        raise DataError(
            f"{path} declares {rows:,} rows, or {size:,} bytes. The limit is {MOST_BYTES:,}, or "
            f"{MOST_GROWTH:,} times the file's size if that is more."
        )


def _as_column(series: Any, kind: Kind | None) -> np.ndarray:
    if kind == "text" or series.dtype.kind not in "fiub":
        return as_text(list(map(_as_cell, series.astype(object).where(series.notna(), ""))))
    if series.dtype.kind == "f" or series.isna().any():
        return series.to_numpy(float, na_value=np.nan)
    return series.to_numpy(bool if series.dtype.kind == "b" else np.int64)


def _as_cell(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
