"""A JSON Lines file: an object on each line."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import json as arrow_json

from trainrig.errors import DataError
from trainrig.io.tables.file import (
    TableFile,
    open_bytes,
    open_text,
    require_size,
    require_unpacked_size,
)
from trainrig.io.tables.typed import flattened, is_list, why_unreadable

SUFFIXES = (".jsonl", ".ndjson")


class JsonLinesFile(TableFile):
    """Any line may bring a new key, so the whole file is parsed to learn its columns.

    Text is read as in a CSV file, and so is a key with several types, such as numbers and `"?"`.
    """

    def __init__(self, path: Path, encoding: str = "utf-8") -> None:
        require_unpacked_size(path)
        self._encoding = encoding
        self.path, self.header_place = path, str(path)
        try:
            self._table = flattened(self._parse())
            self._table.validate(full=True)
        except (pa.ArrowException, OSError, UnicodeError):
            self._table = self._read_by_line()
        self.header = self._table.column_names

    def read(self, places: Sequence[int], numeric: Collection[int]) -> list[pa.ChunkedArray]:
        for place in places:
            if cause := why_unreadable(self._table[place].type):
                raise DataError(f"{self.path}: the column '{self.header[place]}' {cause}")
        return [self._table[place] for place in places]

    def locate(self, row: int) -> str:
        return f"{self.path}, line {self._lines[min(row, len(self._lines) - 1)]}"

    def is_list(self, place: int) -> bool:
        return is_list(self._table[place].type)

    @cached_property
    def _lines(self) -> list[int]:
        with open_text(self.path, self._encoding) as file:
            return [number for number, line in enumerate(file, start=1) if line.strip()]

    def _parse(self, schema: pa.Schema | None = None) -> pa.Table:
        with open_bytes(self.path) as file:
            table = arrow_json.read_json(
                pa.transcoding_input_stream(file, self._encoding, "utf-8"),
                arrow_json.ReadOptions(use_threads=False),
                arrow_json.ParseOptions(explicit_schema=schema),
            )
        # Arrow takes some text for timestamps, which loses its spelling.
        if dates := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
            as_text = self._parse(pa.schema(dict.fromkeys(dates, pa.string())))
            return as_text.select(table.column_names)
        return table

    def _read_by_line(self) -> pa.Table:
        with open_text(self.path, self._encoding) as file:
            rows = [self._row(n, line) for n, line in enumerate(file, start=1) if line.strip()]
        names = dict.fromkeys(name for row in rows for name in row)
        if not names:
            raise DataError(f"{self.path} has no line with a JSON object.")
        size, what = 8 * len(rows) * len(names), f"has {len(names):,} keys, which take"
        require_size(self.path, size, self.path.stat().st_size, what)
        columns = {}
        for name in names:
            values = [row.get(name) for row in rows]
            try:
                columns[name] = pa.array(values)
            except (pa.ArrowException, OverflowError):
                columns[name] = pa.array(["" if v is None else str(v) for v in values])
        return pa.table(columns)

    def _row(self, number: int, line: str) -> dict[str, Any]:
        try:
            row = json.loads(line)
            if isinstance(row, dict):
                json.dumps(row, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
                return dict(_flat_items(row))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise DataError(
                f"{self.path}, line {number}: the JSON is broken or cut short ({cause})."
            ) from error
        raise DataError(f"{self.path}, line {number}: each line should hold one JSON object.")


def _flat_items(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flat_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
