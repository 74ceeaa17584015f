"""The ids of a table's rows: as written, and in the form by which they are matched."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.errors import DataError
from trainrig.io.tables.text import Cells, matches

_WHOLE = r"([-+]?\d{1,18})([.,]0*)?"


def canonical_id(written: str) -> int | str:
    """The form by which ids are matched: `0042`, `42.0` and `42` are one id."""
    whole = re.fullmatch(_WHOLE, written, re.ASCII)
    return int(whole[1]) if whole else written


def parse_ids(cells: Cells, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids as written, and their canonical forms. Each is int64 where that loses nothing."""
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
    """The first row whose key an earlier row has, and that earlier row."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    repeats = order[1:][ordered[1:] == ordered[:-1]]
    if not len(repeats):
        return None
    return int(repeats.min()), int((keys == keys[repeats.min()]).argmax())
