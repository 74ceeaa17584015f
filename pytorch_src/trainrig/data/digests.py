"""A digest of each row of a table's columns. It shows change, and is no defence against forgery."""

from collections.abc import Sequence

import numpy as np

from trainrig.data.field import dates_as_seconds
from trainrig.data.reader import digest_of

DIGEST_VERSION = 2
_CHARACTERS_AT_ONCE = 2**20


def row_digests(columns: Sequence[np.ndarray], rows: np.ndarray, version: int) -> np.ndarray:
    """Return a uint64 for each of `rows`. Equal values give equal digests, whatever their dtype.

    Version 1, which stored runs hold, takes a SHA-256 of each row and is far slower.
    """
    if version == 1:
        return from_hex([digest_of(column[row] for column in columns) for row in rows.tolist()])
    digests = np.ones(len(rows), np.uint64)
    for column in columns:
        values = dates_as_seconds(column[rows])
        digests ^= _of_texts(values) if values.dtype.kind in "UO" else _of_numbers(values)
        _mix(digests)
    return digests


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
    weights = _mix(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    parts = np.array_split(points, 1 + points.size // _CHARACTERS_AT_ONCE)
    return np.concatenate([part @ weights for part in parts])


def _mix(state: np.ndarray) -> np.ndarray:
    """Scramble in place with SplitMix64's output function, which loses no information."""
    state += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state
