"""A Parquet file, or a folder of its parts."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainrig.errors import DataError
from trainrig.io.tables.file import TableFile, require_size
from trainrig.io.tables.typed import flattened, is_list, is_text, why_unreadable

SUFFIXES = (".parquet", ".pq")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DELTA_TEXT = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}


def find_parts(folder: Path) -> list[Path]:
    """The Parquet files in `folder` and its `key=value` folders, with part 2 before part 10."""
    parts = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if "=" in name]
        visible = (Path(parent, name) for name in files if name[0] not in "._~")
        parts += [path for path in visible if path.suffix.lower() in SUFFIXES]
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def is_one_table(folder: Path) -> bool:
    """Whether a folder's Parquet files are named as parts are, and not as `train` and `test`."""
    stems = {re.sub(r"[0-9a-f]{4,}|\d+", "", part.stem) for part in find_parts(folder)}
    return len(stems) == 1 or (bool(stems) and folder.suffix.lower() in SUFFIXES)


class ParquetFile(TableFile):
    """Its columns are a named pandas index, the stored columns and the folders' keys."""

    def __init__(self, path: Path, version: int) -> None:
        self.path, self.header_place = path, str(path)
        self.parts = find_parts(path) if path.is_dir() else [path]
        if not self.parts:
            raise DataError(f"There is no Parquet file in {path}.")
        with _opened(self.parts[0]) as file:
            self._types = _types_of(file.schema_arrow)
            index = _index_of(file)
            # fastparquet stores an index that has no name as `index`.
            no_name = version == 1 or (file.metadata.created_by or "").startswith("fastparquet")
        hidden = [n for n in index if n.startswith("__index_level_") or (no_name and n == "index")]
        self._keys = [key for key in self._keys_of(self.parts[0]) if key not in self._types]
        names = [*index, *(name for name in self._types if name not in index), *self._keys]
        self.header = [name for name in names if name not in hidden]
        self._ends = np.zeros(0, int)

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        names = [self.header[place] for place in places]
        for name in names:
            if name in self._types and (cause := why_unreadable(self._types[name])):
                raise DataError(f"{self.path}: the column '{name}' {cause}")
        budget = _Budget(self.path, sum(part.stat().st_size for part in self.parts))
        tables = [self._read_part(part, names, budget) for part in self.parts]
        self._ends = np.cumsum([len(table) for table in tables])
        try:
            return pa.concat_tables(tables, promote_options="permissive").columns
        except pa.ArrowException as error:
            raise DataError(f"The parts of {self.path} do not fit together ({error}).") from error

    def locate(self, row: int) -> str:
        part = int(self._ends.searchsorted(row, side="right"))
        return f"{self.parts[part]}, row {row - (self._ends[part - 1] if part else 0) + 1}"

    def is_typed(self, place: int) -> bool:
        return self.header[place] not in self._keys

    def is_list(self, place: int) -> bool:
        return is_list(self._types.get(self.header[place], pa.null()))

    def _keys_of(self, part: Path) -> dict[str, str]:
        pairs = (folder.partition("=") for folder in part.relative_to(self.path).parts[:-1])
        return {key: "" if value == _NO_PARTITION else unquote(value) for key, _, value in pairs}

    def _read_part(self, part: Path, names: Sequence[str], budget: "_Budget") -> pa.Table:
        columns, keys = {}, self._keys_of(part)
        with _opened(part) as file:
            rows, index = file.metadata.num_rows, _index_of(file)
            budget.spend(8 * rows * len(names), f"declares {rows:,} rows, or")
            stored, leaves = _types_of(file.schema_arrow), _leaves_of(file)
            for name in names:
                if name in stored:
                    column = _read_column(
                        part, file, pa.field(name, stored[name]), leaves[name], budget
                    )
                elif name in keys:
                    column = pa.repeat(keys[name], rows)
                elif (steps := index.get(name)) is not None:
                    column = pa.array(steps.start + steps.step * np.arange(rows))
                else:
                    raise DataError(f"{part} lacks the column '{name}' of {self.parts[0].name}.")
                if len(column) != rows:
                    raise DataError(
                        f"{part} is damaged: it declares {rows:,} rows, but '{name}' has "
                        f"{len(column):,}."
                    )
                columns[name] = column
        return pa.table(columns)


class _Budget:
    """Counts the bytes that the columns unpack to, before they are unpacked."""

    def __init__(self, path: Path, on_disk: int) -> None:
        self.path, self.on_disk, self.size = path, on_disk, 0

    def spend(self, size: int, what: str) -> None:
        self.size += size
        require_size(self.path, self.size, self.on_disk, what)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # In nanoseconds, Spark's timestamps would wrap around after the year 2262.
        with pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
            yield file
    except DataError:
        raise
    except PermissionError as error:
        raise DataError(f"Cannot read {path}: permission denied.") from error
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise DataError(f"{path} is damaged or not Parquet ({str(error).strip()}).") from error


def _types_of(fields: Iterable[pa.Field]) -> dict[str, pa.DataType]:
    """Each column's type, with a column `a.b` for each member `b` of a struct `a`."""
    types: dict[str, pa.DataType] = {}
    for field in fields:
        is_struct = pa.types.is_struct(field.type)
        types |= _types_of(field.flatten()) if is_struct else {field.name: field.type}
    return types


def _leaves_of(file: pq.ParquetFile) -> dict[str, int]:
    """Where each column's values are stored. A list's lie under a longer path."""
    paths = [file.schema.column(leaf).path for leaf in range(file.metadata.num_columns)]
    starts = {p[: dot.start()]: n for n, p in enumerate(paths) for dot in re.finditer(r"\.", p)}
    return starts | {path: leaf for leaf, path in enumerate(paths)}


def _index_of(file: pq.ParquetFile) -> dict[str, range | None]:
    """The columns of the pandas index. pandas stores one that counts as just its range."""
    index: dict[str, range | None] = {}
    for level in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(level, str):
            index[level] = None
        elif level["name"] is not None:
            index[str(level["name"])] = range(level["start"], level["stop"], level["step"])
    return index


def _read_column(
    path: Path, file: pq.ParquetFile, field: pa.Field, leaf: int, budget: _Budget
) -> pa.ChunkedArray:
    """One column, with text as a dictionary, so that a repeated value is held once."""
    name, footer = field.name, file.metadata
    what = f"holds, with the column '{name}', at least"
    chunks = [footer.row_group(group).column(leaf) for group in range(footer.num_row_groups)]
    width = max(8, footer.schema.column(leaf).length or 0)
    packed = [max(c.total_uncompressed_size, width * c.num_values, 1) for c in chunks]
    budget.spend(max(0, sum(packed) - 8 * footer.num_rows), what)
    if not is_text(field.type):
        return flattened(file.read([name], use_threads=False))[name]

    is_delta = any(_DELTA_TEXT & set(chunk.encodings) for chunk in chunks)
    # Arrow cannot read deltas as a dictionary. They come in batches that cannot be very large.
    rows = max(64, 2**28 // max(packed)) if is_delta else 2**30
    parts = []
    as_dictionary = None if is_delta else [name]
    with pq.ParquetFile(path, metadata=footer, read_dictionary=as_dictionary) as again:
        for group in range(footer.num_row_groups):
            for batch in again.iter_batches(rows, [group], [name], use_threads=False):
                for part in flattened(pa.table(batch))[name].chunks:
                    part = part if pa.types.is_dictionary(part.type) else part.dictionary_encode()
                    values = part.dictionary.cast(pa.large_binary())
                    lengths = pc.binary_length(values).take(part.indices)
                    budget.spend(pc.sum(lengths).as_py() or 0, what)
                    parts.append(pa.DictionaryArray.from_arrays(part.indices.cast("int32"), values))
    return pa.chunked_array(parts, pa.dictionary(pa.int32(), pa.large_binary()))
