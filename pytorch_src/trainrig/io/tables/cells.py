"""A column of text, and the ids that such a column holds."""

import re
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
    """A column of text, held so that a text which many rows share is parsed only once.

    Row n holds `values[codes[n]]`. Every value occurs in some row, but may occur twice in `values`.
    """

    name: str
    values: pa.Array
    codes: np.ndarray | None
    """Each row's index in `values`. None if there is a value for each row."""
    locate: Callable[[int], str]

    @classmethod
    def of(cls, name: str, column: pa.ChunkedArray, locate: Callable[[int], str]) -> Self:
        """Take a column of text or bytes, which may be a dictionary. A null becomes empty text."""
        if pa.types.is_dictionary(column.type) and len(column):
            joined = column.unify_dictionaries().combine_chunks()
        else:
            joined = column.cast(pa.large_binary() if _is_bytes(column) else pa.large_string())
            joined = joined.combine_chunks()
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
        """Clean the text. `trim` strips it and composes accents; `plain_spaces` unifies spaces."""
        values = self.values
        if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
            values = composed(values) if trim else values
            if plain_spaces:
                values = pc.replace_substring_regex(values, _SPACES, " ")
                values = pc.replace_substring_regex(values, _INVISIBLE, "")
        return self.with_values(pc.utf8_trim_whitespace(values) if trim else values)

    def spread(self, by_value: np.ndarray) -> np.ndarray:
        """Expand an array with an entry for each of `values` to one with an entry for each row."""
        return by_value if self.codes is None else by_value[self.codes]

    def count(self, chosen: np.ndarray) -> int:
        """Return the number of rows that hold one of the `chosen` values."""
        return int(self.spread(chosen).sum())

    def error(self, faulty: np.ndarray, cause: str) -> CellError:
        """Return an error about the first row that holds one of the `faulty` values."""
        row = int(self.spread(faulty).argmax())
        cell = self.values[row if self.codes is None else self.codes[row]].as_py()
        shown = cell if len(cell) <= 80 else f"{cell[:80]}..."
        return CellError(f"{self.locate(row)}: '{shown}' in column '{self.name}' {cause}")

    def as_numpy(self) -> np.ndarray:
        """Return each row's text, as objects if padding all to the longest would waste memory."""
        lengths = self.spread(pc.utf8_length(self.values).to_numpy())
        longest = int(lengths.max(initial=0))
        padded = len(lengths) * longest
        wasteful = padded > 2**26 and (padded > 20 * lengths.sum() or longest > _LONG_TEXT)
        texts = self.values.to_numpy(zero_copy_only=False)
        return self.spread(texts if wasteful else texts.astype(f"U{max(1, longest)}"))


def matches(values: pa.Array, pattern: str) -> np.ndarray:
    """Return which values match the whole of a regular expression, in any letter case."""
    found = pc.match_substring_regex(values, f"^(?:{pattern})$", ignore_case=True)
    return found.to_numpy(zero_copy_only=False)


def among(values: pa.Array, words: object) -> np.ndarray:
    return pc.is_in(values, pa.array(words, values.type)).to_numpy(zero_copy_only=False)


def composed(values: pa.Array) -> pa.Array:
    """Normalise to NFC. Arrow's own `utf8_normalize` decomposes, but does not compose again."""
    texts = [unicodedata.normalize("NFC", text) for text in values.to_pylist()]
    return pa.array(texts, values.type)


def _is_bytes(values: pa.Array | pa.ChunkedArray) -> bool:
    return "binary" in str(values.type)


def _decoded(values: pa.Array) -> pa.Array:
    """Return text. In a column of bytes, such as hashes, a byte may come out as `\\xff`."""
    if not _is_bytes(values):
        return values.cast(pa.large_string())
    cells = values.to_numpy(zero_copy_only=False)
    return pa.array([v and v.decode(errors="backslashreplace") for v in cells], pa.large_string())


_WHOLE = r"([-+]?\d{1,18})([.,]0*)?"


def canonical_id(written: str) -> int | str:
    """Return the form by which ids are matched: `0042`, `42.0` and `42` are one id."""
    whole = re.fullmatch(_WHOLE, written, re.ASCII)
    return int(whole[1]) if whole else written


def parse_ids(cells: Cells, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids as written and in canonical form, each as int64 where that loses nothing."""
    values, is_whole = cells.values, matches(cells.values, _WHOLE)
    if (faulty := ~is_whole if whole else matches(values, "")).any():
        row = int(cells.spread(faulty).argmax())
        raise DataError(f"{cells.locate(row)}: '{cells.as_numpy()[row]}' is not a usable id.")
    digits = pc.if_else(is_whole, values, "0")
    if not pc.all(pc.ascii_is_decimal(digits), min_count=0).as_py():
        digits = pc.replace_substring_regex(digits, r"^\+|[.,]0*$", "")
    numbers = digits.cast(pa.int64())
    if is_whole.all():
        keys = cells.spread(numbers.to_numpy(zero_copy_only=False, writable=True))
        is_padded = not whole and matches(values, r"[-+]?0\d.*").any()
        return (cells.as_numpy() if is_padded else keys), keys
    written = cells.as_numpy()
    if written.dtype == object:
        lengths = cells.spread(pc.utf8_length(values).to_numpy())
        place, length = cells.locate(int(lengths.argmax())), lengths.max()
        raise DataError(f"{place}: an id of {length:,} characters is not usable.")
    if not is_whole.any():
        return written, written
    canonical = pc.if_else(is_whole, numbers.cast(values.type), values)
    return written, cells.with_values(canonical).as_numpy()


def find_duplicate(keys: np.ndarray) -> tuple[int, int] | None:
    """Return the first row whose key an earlier row has, and that earlier row."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    repeats = order[1:][ordered[1:] == ordered[:-1]]
    if not len(repeats):
        return None
    return int(repeats.min()), int((keys == keys[repeats.min()]).argmax())
