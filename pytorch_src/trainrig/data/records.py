"""Prepared records: read directly, or gathered from the cache, with the same result and digest."""

import hashlib
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainrig.config.imports import (
    digest_of_source,
    file_of,
    imported_files,
    is_installed,
    source_of,
)
from trainrig.data.batch import Gathered, require_one_shape, stack
from trainrig.data.cache.keys import CacheKey
from trainrig.data.cache.lookup import Filling, Read, open_store, refuse_damage
from trainrig.data.cache.store import Store
from trainrig.data.field import TEXT, Field, Fields, Record, dates_as_seconds, is_missing
from trainrig.data.options import LoaderOptions
from trainrig.data.recipe import DIGEST_BYTES, FAR, FitLength, Pipeline, Prepared, Recipe
from trainrig.data.record_table import VERDICT
from trainrig.data.source import Source
from trainrig.data.splits import Split, all_indices
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import counted, suggestion
from trainrig.io.files import Stamp, stamp_of


def digest_of(values: Iterable[object]) -> str:
    """Return a digest of `values`, in which a scalar's type and the byte order do not count."""
    digest = hashlib.sha256()
    for value in values:
        array = np.asarray(value)
        if array.dtype.kind in "UO":
            digest.update(repr(array.tolist()).encode())
        else:
            dtype = array.dtype.newbyteorder("<") if array.ndim else np.dtype("<f8")
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[: 2 * DIGEST_BYTES]


@dataclass(frozen=True)
class Reader:
    """Prepares a source's records through a pipeline. It can be sent to a worker."""

    source: Source
    pipeline: Pipeline

    def __call__(self, indices: Sequence[int]) -> list[Prepared]:
        try:
            names = [name for name in self.pipeline.raw if name not in self.source.columns]
            raw = self.source.read_many(indices, names) if names else [{} for _ in indices]
        except DamagedRecordError as damage:
            if len(indices) > 1:
                return [prepared for index in indices for prepared in self([index])]
            return [Prepared({}, damage=f"{self.source.locate(indices[0])}: {damage}")]
        columns = {n: self.source.columns[n] for n in self.pipeline.raw if n not in names}
        pairs = list(zip(indices, raw, strict=True))
        made = self.pipeline.on_many(
            [read | {name: values[at] for name, values in columns.items()} for at, read in pairs]
        )
        return [self._prepared(*p, values, names) for p, values in zip(pairs, made, strict=True)]

    def cache_key(self, indices: Sequence[int]) -> CacheKey | None:
        """Return what names these records in the cache, or None if a change would not show."""
        source, pipeline = self.source, self.pipeline
        stamps = source.stamps(indices)
        code = _code_digests([source, *(transform for transform, _ in pipeline.steps)])
        if stamps is None or code is None:
            return None
        if len(stamps) != len(indices):  # They cannot be told apart, so each record gets them all.
            stamps = [digest_of([repr(list(stamps))])] * len(indices)
        columns = [source.columns[name][indices] for name in pipeline.raw if name in source.columns]
        if columns:
            stamps = list(zip(stamps, *(column.tolist() for column in columns), strict=True))
        settings = [
            [source.location, source.identity()],
            [pipeline.raw, pipeline.fields, pipeline.signature],
            [code, _named_files([spec.args for spec in pipeline.recipe.transforms])],
        ]
        about = f"{', '.join(pipeline.fields)} of {source.location or type(source).__name__}"
        return CacheKey.of(settings, about, source.ids[indices].tolist(), stamps)

    def _prepared(
        self, index: int, raw: Record, values: Record | DamagedRecordError, names: list[str]
    ) -> Prepared:
        if isinstance(values, DamagedRecordError):
            return Prepared({}, damage=f"{self.source.locate(index)}: {values}")
        read = [raw[name] for name in sorted(names)]
        return Prepared(values, digest_of(read) if any(map(np.size, read)) else "")


def _code_digests(parts: Iterable[object]) -> dict[str, object] | None:
    """Return a digest of each module that `parts` may run: their classes' and all those import.

    Returns None if a class has no file, as in a notebook, since an edit to it would not show.
    """
    names = {cls.__module__ for part in parts for cls in type(part).__mro__}
    defining = {name: file_of(name) for name in sorted(names - sys.stdlib_module_names)}
    digests: dict[str, object] = {}
    for name, file in (imported_files(defining) | defining).items():
        if file is None:
            return None
        is_library = name not in defining and is_installed(
            file
        )  # Its file's time shows an upgrade.
        digests[name] = (
            file.stat().st_mtime if is_library else digest_of_source(source_of(name, file))
        )
    return digests


def _named_files(value: object) -> list[Stamp | None]:
    """Return the stamp of each file that a transform's arguments name, such as a lookup table."""
    if isinstance(value, dict | list | tuple):
        inner = value.values() if isinstance(value, dict) else value
        return [stamp for part in inner for stamp in _named_files(part)]
    if not isinstance(value, str | Path):
        return []
    path = os.path.expanduser(value)  # noqa: PTH111 (Path raises for text that is no path)
    return [stamp_of(path)] if os.path.isfile(path) else []  # noqa: PTH113


_CHARACTERS_AT_ONCE = 2**20


def _sha256_of_rows(columns: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    return from_hex([digest_of(column[row] for column in columns) for row in rows.tolist()])


def _splitmix_of_rows(columns: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    digests = np.ones(len(rows), np.uint64)
    for column in columns:
        values = dates_as_seconds(column[rows])
        digests ^= _of_texts(values) if values.dtype.kind in "UO" else _of_numbers(values)
        mix(digests)
    return digests


ROW_HASHES = {"splitmix64": _splitmix_of_rows, "sha256": _sha256_of_rows}
"""Functions that give a uint64 for each row of a table. Equal values give equal digests, whatever
their dtype. A run names its own. `sha256` takes a call for each row, and is far slower."""
ROW_HASH = "splitmix64"


def from_hex(digests: Sequence[str] | np.ndarray) -> np.ndarray:
    """Digests of 16 hexadecimal digits as uint64. An empty one is 0."""
    digits = np.asarray(digests, "S16").tobytes().replace(b"\0", b"0")
    return np.frombuffer(bytes.fromhex(digits.decode()), ">u8").astype(np.uint64)


def _of_numbers(values: np.ndarray) -> np.ndarray:
    numbers = np.add(values, 0.0, dtype=np.float64)  # The sum has no negative zero.
    numbers[np.isnan(numbers)] = np.nan
    return numbers.view(np.uint64)


def _of_texts(values: np.ndarray) -> np.ndarray:
    """A weighted sum of the code points, to which NumPy's padding with zeros adds nothing."""
    if values.dtype == object:
        texts = list(map(str, values))
        by_text = {text: _of_texts(np.array([text]))[0] for text in set(texts)}
        return np.array([by_text[text] for text in texts], np.uint64)
    width = values.dtype.itemsize // 4
    points = np.ascontiguousarray(values, f"<U{width}").view("<u4").reshape(len(values), width)
    weights = mix(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    parts = np.array_split(points, 1 + points.size // _CHARACTERS_AT_ONCE)
    return np.concatenate([part @ weights for part in parts])


def mix(state: np.ndarray) -> np.ndarray:
    """Scramble in place with SplitMix64's output function, which loses no information."""
    state += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state


def settle(records: "Records", split: Split, carried: Collection[str] = ()) -> "Records":
    """Bring the records of a split to their final shape, and return them.

    Lengths that the recipe leaves open are fitted to the training records. Those of the columns
    `carried` that the data has come along as they are.
    """
    used, recipe = np.sort(all_indices(split.indices)), records.recipe
    valid = records.valid(used)
    lengths = dict(recipe.lengths)
    if "train" in split.indices:
        training = records.valid(split.indices["train"])
        if not len(training):
            raise DataError(
                f"No record is left to train on: of {counted(len(used), 'record')} on disk, "
                f"{len(records.damage)} are damaged and the rest are for validation or test."
            )
        if not recipe.fields.keys() >= set(records.names):
            lengths |= _open_lengths(records, training)
    records.fit_lengths(lengths, valid)
    if len(valid):
        records.settle_shapes(valid)
    records.carry(carried)
    return records


class Records:
    """The values `names` of a source's records `indices`, prepared by `recipe`.

    Each record is read once up front, or found in the cache, so that damage is known before an
    epoch is planned. Table columns need no preparing and stay out of the cache, so choosing
    other columns reads no file again. A target column in `optional` may have empty cells.
    """

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        names: Sequence[str],
        indices: np.ndarray,
        options: LoaderOptions,
        optional: Collection[str] = (),
    ) -> None:
        self.source, self.recipe, self.names, self.options = source, recipe, names, options
        self._available = available_fields(source, recipe.needs(names))
        whole = Pipeline(recipe, self._available, names)
        self.raw, self.fields = whole.raw, whole.fields
        self.columns = self._prepare_columns(whole, names)
        self._stored = [name for name in names if name not in self.columns]
        # Records are cached at their own lengths first, which training and inference then share.
        self._reader = Reader(source, Pipeline(recipe.unfitted, self._available, self._stored))
        self._fitting: Sequence[FitLength] = ()
        """What is left to do to cached records, if there was no room to cache them fitted."""

        self.carried: set[str] = set()
        self.damage: dict[int, str] = {}
        for index in indices[np.isin(indices, np.array(list(source.damaged), int))].tolist():
            self._note_damage(index, f"{source.locate(index)}: {source.damaged[index]}")
        self._check_columns(indices, optional)
        self._load(indices)

    @property
    def is_packed(self) -> bool:
        """Whether batches come from the cache, and not from the source."""
        return self._store.has_values

    def valid(self, indices: np.ndarray) -> np.ndarray:
        """Return those of `indices` that are not damaged."""
        return indices[~np.isin(indices, list(self.damage))] if self.damage else indices

    def shapes(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Return a stored field's shapes as (records, axes), before `fit_lengths`."""
        return self._store.columns[name].shapes[self._row[indices]]

    def digests(self, indices: np.ndarray, row_hash: str = ROW_HASH) -> np.ndarray:
        """Return (records, 2) as uint64: digests of the fields, or 0, and of the columns."""
        columns = [self.source.columns[n] for n in sorted(self.raw) if n in self.source.columns]
        of_fields = (
            self._digests_of_fields(indices) if self._stored else np.zeros(len(indices), "u8")
        )
        return np.stack([of_fields, ROW_HASHES[row_hash](columns, indices)], axis=1)

    def fit_lengths(self, lengths: dict[str, int], indices: np.ndarray) -> None:
        """Bring the records to `lengths`, and note those in the recipe. Call it once."""
        before = self._reader.pipeline.fields
        changing = [
            FitLength(before[name], length, self.recipe.padded)
            for name, length in lengths.items()
            if name in before
            and (self.recipe.padded or (self.shapes(name, indices)[:, 0] != length).any())
        ]
        self.recipe = replace(self.recipe, lengths={**self.recipe.lengths, **lengths})
        pipeline = Pipeline(self.recipe, self._available, self._stored)
        self._reader = Reader(self.source, pipeline)
        self.fields = self.fields | pipeline.fields
        if changing and self._store.has_values:
            self._fitting = changing
            fitted = self._open(_Refit(self, self._digests), indices.tolist())
            if fitted.has_values:
                self._fitting = ()
                self._serve(fitted, indices.tolist())

    def settle_shapes(self, indices: np.ndarray) -> None:
        """Insist that records can be stacked, and write their common shape into the fields."""
        ids = self.source.ids[indices].tolist() if self._stored else []
        for name, field in self.fields.items():
            if field.shape and name in self._store.columns and field.level in ("record", "row"):
                shapes = self.shapes(name, indices).copy()
                if (self._fitting or not self.is_packed) and field.shape[0] is not None:
                    shapes[:, 0] = field.shape[0]
                require_one_shape(name, shapes, ids)
                self.fields[name] = replace(field, shape=tuple(shapes[0].tolist()))

    def carry(self, names: Collection[str]) -> None:
        """Add to each batch those of the columns `names` that the data has, and any feedback."""
        for name in (*names, VERDICT):
            if name in self.source.columns and name not in self.fields:
                self.columns[name] = dates_as_seconds(self.source.columns[name])
                self.fields[name] = self.source.column_fields()[name]
                self.carried.add(name)

    def read(self, indices: np.ndarray) -> list[Record]:
        """Return the records one by one. From the cache, their arrays are read-only views."""
        if self._store.has_values:
            stored = self._store.columns.items()
            records = [{n: c.record(row) for n, c in stored} for row in self._row[indices]]
            for step in self._fitting:
                records = [record | step(record, {}) for record in records]
        else:
            records = [_valid_values(prepared) for prepared in self._reader(indices.tolist())]
        return [
            record | {name: column[index] for name, column in self.columns.items()}
            for index, record in zip(indices, records, strict=True)
        ]

    def gather(self, indices: np.ndarray) -> Gathered:
        gathered: Gathered = {name: column[indices] for name, column in self.columns.items()}
        if self._store.has_values and not self._fitting:
            rows = self._row[indices]
            return gathered | {n: column.gather(rows) for n, column in self._store.columns.items()}
        if not self._stored:
            return gathered
        ids = self.source.ids[indices].tolist()
        return gathered | stack(self.read(indices), ids, self._reader.pipeline.fields)

    def _load(self, indices: np.ndarray) -> None:
        """Read the records, or find them in the cache."""
        to_read = indices.tolist() if self._stored else []
        self._serve(self._open(self._reader, to_read), to_read)
        self._digests = np.append(self._store.digests, b"")[self._row]

    def _digests_of_fields(self, indices: np.ndarray) -> np.ndarray:
        return from_hex(self._digests[indices])

    def _prepare_columns(self, whole: Pipeline, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Those of `names` that can be made from whole columns, with their masks."""
        source, steps = self.source, [transform for transform, _ in whole.steps]
        by_record = set(whole.raw) - source.columns.keys()
        for transform in steps:
            if not transform.takes_columns or by_record & set(transform.reads):
                by_record |= set(transform.writes)
        chosen = [name for name in names if name not in by_record and not whole.fields[name].shape]
        pipeline = Pipeline(self.recipe, self._available, chosen)
        columns = pipeline.transformed({name: source.column(name) for name in pipeline.raw})
        return {name: _as_column(columns[name], field) for name, field in pipeline.fields.items()}

    def _open(self, read: Read, indices: list[int]) -> Store:
        key = self._reader.cache_key(indices) if self._stored else None
        return open_store(Filling(read, indices, self._reader.pipeline.fields, self.options), key)

    def _serve(self, store: Store, indices: list[int]) -> None:
        for place, cause in store.damage.items():
            self._note_damage(indices[place], cause)
        kept = np.delete(np.array(indices, int), list(store.damage))
        self._store, self._row = store, np.full(len(self.source), -1)
        self._row[kept] = np.arange(len(kept))

    def _check_columns(self, indices: np.ndarray, optional: Collection[str]) -> None:
        for name in (*self.recipe.inputs, *self.recipe.targets):
            if name not in self.columns:
                continue
            missing = is_missing(self.columns[name])
            if name in optional and missing[indices].any():
                mask = f"{name}_mask"
                self.columns[mask] = ~missing
                self.fields |= {
                    name: replace(self.fields[name], mask=mask),
                    mask: Field(mask, "bool"),
                }
                continue
            for index in indices[missing[indices]].tolist():
                cause = self.source.explain_empty(name)
                if name in self.recipe.targets and not self.source.windowing:
                    cause = f"the target '{name}' is empty, NaN or infinite, so it teaches nothing."
                self._note_damage(index, f"{self.source.locate(index, name)}: {cause}")

    def _note_damage(self, index: int, cause: str) -> None:
        if self.options.on_error == "raise":
            raise refuse_damage(cause)
        self.damage.setdefault(index, cause)


def available_fields(source: Source, needed: Collection[str]) -> Fields:
    """A source's fields and columns. Files are not looked at if columns are all that is needed."""
    columns = source.column_fields()
    if set(needed) <= columns.keys():
        return columns
    available = {**source.fields, **columns}
    for name in sorted(set(needed) - available.keys()):
        if explanation := source.explain_missing(name):
            raise DataError(explanation)
    return available


def _open_lengths(records: Records, training: np.ndarray) -> dict[str, int]:
    """The rows of each table that the recipe has not settled: as given, or the most in training."""
    masks = {field.mask for field in records.fields.values()}
    tables = [n for n, f in records.fields.items() if f.level == "row" and n not in masks]
    given = records.options.length
    if not isinstance(given, Mapping):
        given = dict.fromkeys(tables, given) if given else {}
    if unknown := sorted(given.keys() - set(tables)):
        advice = suggestion(unknown[0], tables)
        raise ConfigError(f"no such table. {advice}", f"data_loader.args.length.{unknown[0]}")
    if records.options.variable_length == "error":
        if given:
            raise ConfigError("needs variable_length=resample or pad.", "data_loader.args.length")
        return {}
    return {
        name: given.get(name) or _longest(records, name, training)
        for name in tables
        if name not in records.recipe.fields
    }


def _longest(records: Records, name: str, training: np.ndarray) -> int:
    """Return the most rows in training. A stray giant is reduced, if that keeps its extremes."""
    rows = records.shapes(name, training)[:, 0]
    if records.fields[name].keeps_extremes and not records.recipe.padded:
        rows = rows[rows <= FAR * np.quantile(rows, 0.99, method="lower")]
    return int(rows.max())


@dataclass(frozen=True)
class _Refit:
    """Fits the lengths of cached records, so that their files are not read a second time."""

    records: Records
    digests: np.ndarray

    def __call__(self, indices: Sequence[int]) -> list[Prepared]:
        refitted = []
        for index, record in zip(indices, self.records.read(np.array(indices)), strict=True):
            values = {
                name: np.asarray(value)
                for name, value in record.items()
                if name not in self.records.columns
            }
            refitted.append(Prepared(values, self.digests[index].decode()))
        return refitted


def _as_column(values: np.ndarray, field: Field) -> np.ndarray:
    return values if field.dtype == TEXT else values.astype(field.dtype, copy=False)


def _valid_values(prepared: Prepared) -> Record:
    if prepared.damage:
        raise DamagedRecordError(f"{prepared.damage} It was valid when the run began.")
    return prepared.values
