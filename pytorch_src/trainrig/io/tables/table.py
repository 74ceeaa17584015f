"""A table whose columns are read when they are first needed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainrig.errors import DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.tables.cells import Cells, find_duplicate, matches, parse_ids
from trainrig.io.tables.columns import Column, Converter, as_numbers, as_written, kind_of, plain
from trainrig.io.tables.file import Kind, ReadOptions, TableFile
from trainrig.io.tables.header import folded
from trainrig.io.tables.numbers import (
    DECIMAL,
    PLAIN_NUMBER,
    THOUSANDS,
    are_booleans,
    as_plain_integers,
)

_SAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)*|\.\.\.1")
"""What pandas and R call the row numbers of a file that they have saved and read again."""


class Table:
    """The columns of one file, each read when it is first needed. Make one with `open_table`."""

    converter_class = Converter

    def __init__(
        self,
        file: TableFile,
        id_names: Sequence[str],
        kinds: Mapping[str, Kind],
        landmarks: Sequence[str],
        unique_ids: bool,
        options: ReadOptions,
    ) -> None:
        self.path, self.options = file.path, options
        self._file, self._declared, self._unique_ids = file, dict(kinds), unique_ids
        self._converter = self.converter_class(file, options)
        self._places = self._find_places(id_names, [*landmarks, *kinds])
        self.id_column = id_names[0] if id_names and id_names[0] in self._places else None
        """`id_names[0]`, whichever of them the file has. None if the rows are just numbered."""
        self.names = sorted(self._places, key=lambda name: name != self.id_column)
        self.metadata = dict(file.metadata)
        """The text of each `key,value` line above the header, by its key."""
        units = dict(enumerate(file.units))
        self.units = {
            name: units[place] for name, place in self._places.items() if units.get(place)
        }
        """What a row of units below the header says, for each column that has a unit."""
        self.loaded: dict[str, np.ndarray] = {}
        """The columns that have been read so far."""
        self.kinds: dict[str, Kind] = {}
        """The kind of each column that has been read."""
        self.doubts: dict[str, str] = {}
        """Why a column that was not declared may have been taken for the wrong kind."""
        self._notations: dict[str, Mapping[str, str]] = {}
        self._keys: np.ndarray | None = None

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """The values by name: text, `datetime64[us]`, int64, or float64 with NaN for no value."""
        return LazyColumns(self, self.names)

    def columns_except(self, names: Iterable[str]) -> Mapping[str, np.ndarray]:
        left_out = set(names)
        return LazyColumns(self, [name for name in self.names if name not in left_out])

    @property
    def files(self) -> Sequence[Path]:
        return self._file.parts or [self.path]

    @property
    def ids(self) -> np.ndarray:
        """Whole numbers, or text as written. Without an id column, the rows' numbers from 0."""
        return self.keys if self.id_column is None else self.columns[self.id_column]

    @property
    def keys(self) -> np.ndarray:
        """The ids as `canonical_id` has them; as text, unless all are whole numbers."""
        if self._keys is None:
            self.load([self.id_column or self.names[0]])
        assert self._keys is not None
        return self._keys

    def __len__(self) -> int:
        return len(self.keys)

    def __bool__(self) -> bool:
        return True  # `if table` asks whether there is one, even if it has no rows.

    def load(self, names: Iterable[str]) -> None:
        """Read the id and those of `names` that the file has, in one pass over it."""
        wanted = {*names, self.id_column} - self.loaded.keys()
        new = [name for name in self.names if name in wanted]
        if not new:
            return
        numeric = [
            self._places[name]
            for name in new
            if name != self.id_column and self._declared.get(name) in (None, "integer", "number")
        ]
        raw = self._file.read([self._places[name] for name in new], numeric)
        if self._keys is not None and len(raw[0]) != len(self._keys):
            raise DataError(f"{self.path} changed while it was being read.")
        if self.id_column is None:
            self._keys = np.arange(len(raw[0]))
        for name in new:
            if name == self.id_column:
                self._take_ids(name, raw.pop(0))
            else:
                self._take(name, raw.pop(0))
            if len(self) > 100_000:  # Arrow would keep the memory for itself.
                pa.default_memory_pool().release_unused()

    def kinds_of(self, names: Iterable[str]) -> dict[str, Kind]:
        """Return the kinds of those of `names` that have been read, other than the id."""
        known = self.kinds.keys() - {self.id_column}
        return {name: self.kinds[name] for name in names if name in known}

    def notation_of(self, names: Collection[str]) -> dict[str, Any]:
        """Return the `decimal_mark`, `thousands_mark` and `date_format` for a model to store.

        Each is the user's option, with what the cells of the columns `names` have shown.
        """
        args = {}
        for option in (DECIMAL, THOUSANDS, "date_format"):
            shown = {
                n: of[option] for n, of in self._notations.items() if option in of and n in names
            }
            given = getattr(self.options, option)
            args[option] = given if isinstance(given, str) else {**shown, **(given or {})} or None
        return args

    def bookkeeping_columns(self) -> list[str]:
        """Return the columns that describe no record: saved row numbers, and a log's own."""
        saved = list(filter(_SAVED_INDEX.fullmatch, self.names))
        self.load(saved)
        return [*(name for name in saved if self.kinds[name] == "integer"), *self._file.bookkeeping]

    def is_list(self, name: str) -> bool:
        """Return whether the column holds an array in each row."""
        return self._file.is_list(self._places[name]) and self._declared.get(name) != "text"

    def locate(self, row: int) -> str:
        """Name the file and the line or row, for messages."""
        return self._file.locate(row)

    def require(self, names: Iterable[str], owner: str) -> None:
        """Refuse a table that lacks one of `names`. `owner` says who named them."""
        if missing := sorted(set(names) - self._places.keys()):
            quoted = listed(f"'{name}'" for name in missing)
            raise DataError(
                f"{owner} names the column{'s' * (len(missing) > 1)} {quoted}, which {self.path} "
                f"lacks. {suggestion(missing[0], self.names)}"
            )

    def refuse_doubts(self, name: str) -> None:
        """Refuse a column that is text only because some cells are not what the others are."""
        self.load([name])
        if name in self.doubts:
            raise DataError(
                f"{self.doubts[name]} If the column holds labels, say so with "
                f"data_loader.args.columns.{name}=text."
            )

    def refuse_totals(self) -> None:
        """Refuse a last row that totals the others, in the columns that have been read."""
        keys, names = self.keys, totalled_columns(self.loaded)
        is_labelled = keys.dtype.kind == "U" and len(keys) > 1 and _LABEL.fullmatch(keys[-1])
        # Below numbered rows the label is enough, since rows that it sums may have been deleted.
        if names or (is_labelled and np.char.isdigit(keys[:-1]).all()):
            evidence = f"in {listed(names, 5)}" if names else f"as its id '{keys[-1]}' says"
            raise DataError(
                f"{self.locate(len(self) - 1)}: the last row totals the others, {evidence}. "
                "Remove it. If it is a record after all, move it up."
            )

    def _take(self, name: str, raw: pa.ChunkedArray) -> None:
        column = self._converter.convert(name, self._places[name], raw, self._declared.get(name))
        self.loaded[name], self.kinds[name] = column.values, column.kind
        self._notations[name] = column.notation
        if column.doubt:
            self.doubts[name] = column.doubt

    def _take_ids(self, name: str, raw: pa.ChunkedArray) -> None:
        ids, keys = self._parse_ids(name, raw)
        if self._unique_ids and (rows := find_duplicate(keys)):
            earlier = self.locate(rows[1]).removeprefix(f"{self.path}, ")
            raise DataError(
                f"{self.locate(rows[0])}: duplicate id {ids[rows[0]]}; it is also on {earlier}."
            )
        self.loaded[name], self._keys = ids, keys
        self.kinds[name] = "integer" if ids.dtype.kind == "i" else "text"

    def _parse_ids(self, name: str, raw: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids as written, and in the form by which they are matched."""
        place = self._places[name]
        is_plain = not raw.null_count and self._declared.get(name) != "text"
        if is_plain and raw.type == "string" and not self._file.is_typed(place):
            raw = as_plain_integers(raw)
        if is_plain and pa.types.is_signed_integer(raw.type):
            ids = raw.to_numpy().astype(np.int64)
            return ids, ids
        cells = self._converter.cells(name, place, raw)
        return parse_ids(cells, whole=self._declared.get(name) == "integer")

    def _find_places(self, id_names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
        return places_of(self._file, self._file.header, id_names, known, folded)


class LazyColumns(Mapping[str, np.ndarray]):
    """The columns `names` of a table. Only asking for a column's values reads it."""

    def __init__(self, table: Table, names: Iterable[str]) -> None:
        self._table, self._names = table, dict.fromkeys(names)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._table.loaded:
            self._table.load([name])
        return self._table.loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def places_of(
    file: TableFile,
    header: Sequence[str],
    id_names: Sequence[str],
    known: Sequence[str],
    fold: Callable[[str], str],
) -> dict[str, int]:
    """Return each named column's place in `header`.

    A column goes by its spelling in `known` or `id_names`, where `fold` makes the two equal.
    """
    header = [unicodedata.normalize("NFC", name) for name in header]
    is_typed = any(map(file.is_typed, range(len(header))))
    spelled = {"split": "split"} | {fold(name): name for name in known}
    present = set(map(fold, header))
    if id_name := next((name for name in id_names if fold(name) in present), None):
        spelled[fold(id_name)] = id_names[0]
    exact = set(header) if is_typed else set()
    names = [spelled.get(fold(name), name) for name in header]
    # Two names that differ only in letter case stay apart, where that is plainly meant.
    names = [
        old if new in exact or (old in known and new not in id_names[:1]) else new
        for old, new in zip(header, names, strict=True)
    ]
    if repeated := sorted(name for name, count in Counter(names).items() if name and count > 1):
        raise DataError(f"{file.header_place}: the header has {listed(repeated)} twice.")
    if not any(names):
        raise DataError(f"{file.path} has no columns.")
    return {name: place for place, name in enumerate(names) if name}


_LABEL = re.compile(
    r"\W*(grand |overall |sub-?)?(totals?|totale?|totaal|sum|summe|suma|somme|gesamt\w*|average|"
    r"mean|mittelwert|all|σ|合计|合計|итого)\b.*",  # noqa: RUF001
    re.IGNORECASE,
)
FEWEST_TERMS = 5
"""With fewer values above it, and no label, a last value may well be their sum by chance."""


def totalled_columns(columns: Mapping[str, np.ndarray]) -> list[str]:
    """Return the columns whose last value sums or averages the others, unless it may be chance."""
    sums, means, evident, numbers, is_labelled = [], [], False, 0, False
    for name, values in columns.items():
        if len(values) < 3:
            return []
        last = values[-1]
        if isinstance(last, str):
            is_labelled |= bool(_LABEL.fullmatch(last)) and not (values[:-1] == last).any()
        elif values.dtype.kind in "fiu" and np.isfinite(last):
            numbers += 1
            terms = values[:-1][np.isfinite(values[:-1]) & (values[:-1] != 0)].astype(float)
            total, sizes = terms.sum(), np.abs(terms)
            # A sheet sums values before it rounds them for display.
            slack = 1e-3 * abs(total) + 1e-3 * np.sqrt(np.square(terms).sum())
            if len(terms) > 1 and abs(last - total) <= slack:
                sums.append(name)
                evident |= len(terms) >= FEWEST_TERMS and abs(last) > 1.5 * sizes.max()
            elif np.ptp(values) and abs(last * np.isfinite(values[:-1]).sum() - total) <= slack:
                means.append(name)
    if is_labelled:
        return sums + means
    return sums if evident and 2 * len(sums + means) >= numbers else []


class _FirstConverter(Converter):
    """Reads the cells of a `FirstRulesTable`."""

    def convert(self, name: str, place: int, raw: pa.ChunkedArray, kind: Kind | None) -> Column:
        is_date = kind_of(plain(raw).type) == "date"
        return super().convert(name, place, raw, kind or ("text" if is_date else None))

    def cells(self, name: str, place: int, raw: pa.ChunkedArray) -> Cells:
        """Keep no-break spaces, spell a whole float as `1.0`, and a day with its midnight."""
        raw = plain(raw)
        if pa.types.is_floating(raw.type):
            values = as_numbers(raw)
            raw = pa.chunked_array([np.where(np.isnan(values), "", values.astype(str))])
        elif pa.types.is_date(raw.type):
            raw = raw.cast(pa.timestamp("s"))
        cells = Cells.of(name, as_written(raw), self.file.locate)
        return cells.tidied(trim=not self.file.is_typed(place), plain_spaces=False)

    def infer(self, cells: Cells, given: np.ndarray, is_typed: bool) -> Kind:
        """Take `038` for a number, and dates and `14 044` for text."""
        if is_typed:
            return "text"
        if are_booleans(cells, given):
            return "boolean"
        plain_numbers = cells.count(matches(cells.values, PLAIN_NUMBER))
        return "integer" if 2 * plain_numbers > cells.count(given) else "text"

    def settle(self, cells: Cells, mark: str) -> str | None:
        has_commas = self.file.separator == ";" and "," in self._decimal_marks | {mark}
        return DECIMAL if (mark == ",") == has_commas else None


class FirstRulesTable(Table):
    """A table read by `table_rules=1`: `0042` is the id 42, and totals and row numbers are data.

    A run that resumes must meet the same ids, labels and columns as it did, or its splits and
    digests would change. All that differs from today's rules is overridden here.
    """

    converter_class = _FirstConverter

    def refuse_totals(self) -> None:
        pass

    def bookkeeping_columns(self) -> list[str]:
        return []

    def _parse_ids(self, name: str, raw: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        place, is_plain = self._places[name], self._declared.get(name) != "text"
        if is_plain and pa.types.is_floating(raw.type) and not raw.null_count:
            ids = as_numbers(raw)
        elif self._file.is_typed(place) and not pa.types.is_integer(raw.type):
            ids = self._converter.cells(name, place, raw).as_numpy()
        else:
            _, ids = super()._parse_ids(name, raw)
        return ids, ids

    def _find_places(self, id_names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
        """Match a Parquet file's names exactly, and pass over a pandas index called `index`."""
        file = self._file
        header = ["" if n == "index" and n in file.index_names else n for n in file.header]
        is_typed = any(map(file.is_typed, range(len(header))))
        return places_of(file, header, id_names, known, str if is_typed else folded)
