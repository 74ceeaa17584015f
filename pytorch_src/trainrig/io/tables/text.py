"""Columns of text: their distinct cells, and their NumPy form."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.errors import DataError

_SPACES = r"[\x{00A0}\x{2000}-\x{200A}\x{202F}\x{205F}]"
_INVISIBLE = r"[\x{200B}\x{2060}\x{FEFF}]"
_ROWS_TO_JUDGE = 2000
_LONG_TEXT = 256


class CellError(DataError):
    """A cell does not hold what its column should."""


@dataclass(frozen=True)
class Cells:
    """A column of text. Rules run once on each of `values`, and `codes` spreads the result.

    Every value occurs in some row. The values need not be distinct.
    """

    name: str
    values: pa.Array
    codes: np.ndarray | None
    """Each row's place in `values`. None if there is a value for each row."""
    locate: Callable[[int], str]

    @classmethod
    def of(cls, name: str, column: pa.ChunkedArray, locate: Callable[[int], str]) -> Self:
        """From text, bytes or a dictionary of either. A null becomes empty text."""
        if pa.types.is_dictionary(column.type) and len(column):
            joined = column.unify_dictionaries().combine_chunks()
        else:
            joined = column.cast(pa.large_binary()).combine_chunks()
            if len(joined[:_ROWS_TO_JUDGE].unique()) == _ROWS_TO_JUDGE:
                return cls(name, _decoded(joined).fill_null(""), None, locate)
            joined = joined.dictionary_encode()
        values = pa.concat_arrays([_decoded(joined.dictionary), pa.array([""], pa.large_string())])
        codes = joined.indices.cast(pa.int32()).fill_null(len(values) - 1).to_numpy()
        used = np.bincount(codes, minlength=len(values)) > 0
        return cls(name, values.filter(used).fill_null(""), (used.cumsum() - 1)[codes], locate)

    def with_values(self, values: pa.Array) -> "Cells":
        return Cells(self.name, values, self.codes, self.locate)

    def tidied(self, trim: bool, plain_spaces: bool) -> "Cells":
        """With composed accents and no space around if `trim`; with one kind of space if asked."""
        values = self.values
        if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
            values = composed(values) if trim else values
            if plain_spaces:
                values = pc.replace_substring_regex(values, _SPACES, " ")
                values = pc.replace_substring_regex(values, _INVISIBLE, "")
        return self.with_values(pc.utf8_trim_whitespace(values) if trim else values)

    def spread(self, by_value: np.ndarray) -> np.ndarray:
        """One result for each row, from one for each of `values`."""
        return by_value if self.codes is None else by_value[self.codes]

    def count(self, chosen: np.ndarray) -> int:
        """The number of rows that hold one of the `chosen` values."""
        return int(self.spread(chosen).sum())

    def error(self, faulty: np.ndarray, cause: str) -> CellError:
        """An error about the first row that holds one of the `faulty` values."""
        row = int(self.spread(faulty).argmax())
        cell = self.values[row if self.codes is None else self.codes[row]].as_py()
        shown = cell if len(cell) <= 80 else f"{cell[:80]}..."
        return CellError(f"{self.locate(row)}: '{shown}' in column '{self.name}' {cause}")

    def as_numpy(self) -> np.ndarray:
        """NumPy pads all texts to the longest. Where that would waste much, they are objects."""
        lengths = self.spread(pc.utf8_length(self.values).to_numpy())
        longest = int(lengths.max(initial=0))
        padded = len(lengths) * longest
        wasteful = padded > 2**26 and (padded > 20 * lengths.sum() or longest > _LONG_TEXT)
        texts = self.values.to_numpy(zero_copy_only=False)
        return self.spread(texts if wasteful else texts.astype(f"U{max(1, longest)}"))


def matches(values: pa.Array, pattern: str) -> np.ndarray:
    """Which values match the whole of a regular expression, in any letter case."""
    found = pc.match_substring_regex(values, f"^(?:{pattern})$", ignore_case=True)
    return found.to_numpy(zero_copy_only=False)


def among(values: pa.Array, words: object) -> np.ndarray:
    return pc.is_in(values, pa.array(words, values.type)).to_numpy(zero_copy_only=False)


def composed(values: pa.Array) -> pa.Array:
    """Unicode's NFC. Arrow's own `utf8_normalize` decomposes, but does not compose again."""
    texts = [unicodedata.normalize("NFC", text) for text in values.to_pylist()]
    return pa.array(texts, values.type)


def _decoded(values: pa.Array) -> pa.Array:
    try:
        return values.cast(pa.large_string())
    except pa.ArrowInvalid:
        texts = [v and v.decode(errors="backslashreplace") for v in values.to_pylist()]
        return pa.array(texts, pa.large_string())
