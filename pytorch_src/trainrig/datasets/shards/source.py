"""Shards as a source of records, without a sample class."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Record, Source
from trainrig.data.cache.keys import hashes
from trainrig.data.field import TEXT
from trainrig.data.location import SYNTHETIC_MARK
from trainrig.data.options import LoaderOptions
from trainrig.datasets.shards.arrays import looks_like_array
from trainrig.datasets.shards.index import Index, scan_once
from trainrig.datasets.shards.samples import decode_array, unpack
from trainrig.datasets.shards.schema_scan import SchemaScan, numbers_in, scan_shard_schema
from trainrig.errors import DamagedRecordError, DataError


class ShardSource(Source):
    """A sample's key is its id. Scalar fields are columns; arrays are series unless `vectors`."""

    noun = "sample"

    def __init__(
        self,
        location: Path,
        paths: Sequence[Path],
        vectors: Collection[str],
        options: LoaderOptions,
    ) -> None:
        self.location = location
        self.synthetic = any((home / SYNTHETIC_MARK).exists() for home in {p.parent for p in paths})
        schema, parts, unreadable = SchemaScan(), [], []
        for path, listing in zip(paths, scan_once(scan_shard_schema, paths, options), strict=True):
            if isinstance(listing, DamagedRecordError):
                unreadable.append(str(listing))
            else:
                schema.add(listing)
                parts.append(Index.of_shard(path, listing))
        if schema.count == len(schema.damage):
            causes = [*unreadable, *(f"In the first, {cause}" for cause in schema.damage.values())]
            raise DataError(" ".join([f"{location} holds no valid sample.", *causes[:1]]))

        self.index = Index.joined(parts)
        if pair := self.index.repeated():
            first, second = (self.index.paths[self.index.shards[position]] for position in pair)
            raise DataError(
                f"The key {self.index.key(pair[0])} is in {first} and again in {second}. "
                "Is one a copy of the other? Each sample needs a key of its own."
            )
        self.ids = np.char.decode(self.index.keys, "utf-8", "backslashreplace")
        self.unreadable, self.damaged = unreadable, schema.damage
        self.columns = columns = schema.columns()
        self._has_split = "split" in columns and columns["split"].dtype.kind == "U"
        if self._has_split:
            columns["split"] = np.char.strip(columns["split"])
        self.fields = {
            name: replace(field, level="record") if name in vectors else field
            for name, field in schema.fields().items()
        }
        self._contents = {name: schema.describe(name) for name in schema.kinds}
        self.not_scalar = {n for n, seen in schema.kinds.items() if seen and n not in self.columns}

    def read(self, index: int, names: Collection[str]) -> Record:
        return self.read_many([index], names)[0]

    def read_many(
        self, indices: Sequence[int], names: Collection[str] | None = None
    ) -> list[Record]:
        samples = (unpack(packed) for _, packed in self.index.read(np.array(indices, int)))
        wanted = self.fields if names is None else names
        return [
            {name: self._value(name, values.get(name)) for name in wanted} for values in samples
        ]

    def stamps(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        index = self.index
        shards = hashes(zip(index.paths, index.stamps, strict=True))
        places = shards[index.shards[indices]].tolist(), index.offsets[indices].tolist()
        return list(zip(*places, strict=True))

    def locate(self, index: int, name: str | None = None) -> str:
        return self.index.locate(index)

    def own_split(self) -> np.ndarray | None:
        """Return the splits that the `split` field marks, unless it holds numbers."""
        return super().own_split() if self._has_split else None

    def explain_missing(self, name: str) -> str | None:
        if name not in self._contents:
            return None
        return (
            f"'{name}' holds {self._contents[name]}. A model takes numbers, text or arrays of real "
            "numbers; `where` and `split_by` take numbers or short text."
        )

    def check_deeply(self, index: int) -> None:
        for _, packed in self.index.read(np.array([index])):
            for name, value in unpack(packed).items():
                if looks_like_array(value):
                    decode_array(name, value)

    def _value(self, name: str, stored: Any) -> Any:
        if self.fields[name].dtype == TEXT:
            if stored is None or isinstance(stored, str):
                return stored or ""
            raise DamagedRecordError(f"'{name}' is not text.")
        if stored is None:
            raise DamagedRecordError(f"'{name}' is None or absent.")
        array = numbers_in(stored) if isinstance(stored, list) else None
        if isinstance(stored, bytes):
            array = decode_array(name, stored)
        if array is None or array.dtype.kind not in "biuf":
            raise DamagedRecordError(f"'{name}' is not an array of real numbers.")
        # Transforms then see the dtype that the field declares, in this machine's byte order.
        return array.astype(self.fields[name].dtype, copy=False)
