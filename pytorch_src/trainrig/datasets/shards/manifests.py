"""The two files that describe a shard: totals as JSON, and a row per sample as Parquet."""

import io
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainrig.datasets.shards.samples import DictSample
from trainrig.datasets.shards.schema import annotations_of, array_fields, kinds_of
from trainrig.io.files import write_bytes, write_json

MANIFEST_VERSION = SCHEMA_VERSION = "1.0.0"
_PLACES = {"__key__": "string", "__offset__": "int64", "__size__": "int64"}
_KINDS = {str: "categorical", bool: "categorical", int: "numeric", float: "numeric", list: "set"}


def manifest_paths(shard: Path) -> tuple[Path, Path]:
    return shard.with_suffix(".manifest.json"), shard.with_suffix(".manifest.parquet")


class Manifest:
    """Collects the values of one shard's samples, other than arrays, bytes and dicts."""

    def __init__(self, sample_type: type) -> None:
        self.sample_type = sample_type
        self.places: list[tuple[str, int, int]] = []
        self.rows: list[dict[str, Any]] = []

    def add(self, key: str, offset: int, size: int, stored: Mapping[str, Any]) -> None:
        self.places.append((key, offset, size))
        self.rows.append(
            {n: v for n, v in stored.items() if isinstance(v, str | int | float | list)}
        )

    def write(self, shard: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        kinds = self._kinds()
        columns = {name: [row.get(name) for row in self.rows] for name in kinds}
        table = {
            name: pa.array([place[number] for place in self.places], type)
            for number, (name, type) in enumerate(_PLACES.items())
        }
        table |= {name: _as_column(kinds[name], values) for name, values in columns.items()}
        parquet = io.BytesIO()
        # Plain pages, which every Parquet reader takes.
        pq.write_table(pa.table(table), parquet, use_dictionary=False, store_schema=False)

        json_path, parquet_path = manifest_paths(shard)
        write_bytes(parquet_path, parquet.getvalue())
        summary = {
            "manifest_version": MANIFEST_VERSION,
            "shard_id": shard.stem,
            "schema_type": self.sample_type.__name__,
            "schema_version": SCHEMA_VERSION,
            "num_samples": len(self.places),
            "size_bytes": sum(size for _, _, size in self.places),
            "created_at": datetime.now(UTC).isoformat(),
            "aggregates": {name: _aggregate(kinds[name], columns[name]) for name in kinds},
        }
        write_json(json_path, summary)

    def _kinds(self) -> dict[str, str]:
        """Return each field's kind by its values, or by its annotation if they are all None."""
        is_typed = self.sample_type is not DictSample
        declared = annotations_of(self.sample_type) if is_typed else {}
        arrays = array_fields(self.sample_type) if is_typed else ()
        kinds = {}
        for name in declared or dict.fromkeys(name for row in self.rows for name in row):
            classes = {type(row[name]) for row in self.rows if name in row}
            found = {
                next((kind for base, kind in _KINDS.items() if _is_a(cls, base)), None)
                for cls in classes or kinds_of(declared[name])
            }
            if name not in arrays and found and None not in found:
                kinds[name] = str(found.pop()) if len(found) == 1 else "categorical"
        return kinds


def _is_a(cls: Any, base: type) -> bool:
    return isinstance(cls, type) and issubclass(cls, base)


def _as_column(kind: str, values: Sequence[Any]) -> Any:
    """Return the Arrow array. Lists are stored as JSON, which is how atdata's reader takes them."""
    import pyarrow as pa

    types = {type(value) for value in values}
    if kind == "set":
        texts = [None if value is None else json.dumps(_as_json(value)) for value in values]
        return pa.array(texts, pa.json_())
    if kind == "numeric":
        for whole in (pa.int64(), pa.uint64()) if types == {int} else ():
            with suppress(OverflowError):
                return pa.array(values, whole)
        return pa.array([None if v is None else float(v) for v in values], pa.float64())
    if types - {type(None)} == {bool}:
        return pa.array(values, pa.bool_())
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _aggregate(kind: str, values: Sequence[Any]) -> dict[str, Any]:
    given = [value for value in values if value is not None]
    if kind == "categorical":
        counts = Counter(map(str, given))
        return {"type": kind, "cardinality": len(counts), "value_counts": dict(counts)}
    if kind == "set":
        items = {json.dumps(item): item for value in given for item in _as_json(value)}
        return {"type": kind, "all_values": sorted(items.values(), key=str)}
    finite = [float(value) for value in given if math.isfinite(value)]  # JSON has no NaN.
    return {
        "type": kind,
        "min": min(finite, default=None),
        "max": max(finite, default=None),
        "mean": math.fsum(value / len(finite) for value in finite) if finite else None,
        "count": len(finite),
    }


def _as_json(value: Any) -> Any:
    """Bytes as hexadecimal text, and NaN and infinities as None."""
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return value.hex()
    return None if isinstance(value, float) and not math.isfinite(value) else value
