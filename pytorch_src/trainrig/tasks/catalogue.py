"""The known records that a detector keeps, so that it can name those most like a flagged one.

Two measures of likeness serve two questions. The nearest normal record is the one that *looks*
most like the flagged one. The nearest fault is the one that departs from normal in the same way,
however strongly, which is its *signature*. Neither has any part in a score.
"""

import base64
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from trainrig.data.batch import Position, to_numpy
from trainrig.models.detector.base import Verdict
from trainrig.models.detector.features import Measured, stretches

MOST_RECORDS, FEWEST_RECORDS, MOST_VALUES = 4096, 256, 2**18
"""Each of the two lists of records stays within `MOST_VALUES`, unless that leaves too few."""
LOOK_VALUES, FEWEST_POINTS = 64, 4
DIRECTIONS = 127
"""A signature with more values is projected on so many random directions, which keeps angles."""
WEIGHT_OF_VIEWS, WEIGHT_OF_SIDE = 0.5, 0.6
"""Beside the symptoms, of weight 1, count two things that are the same wherever a bump lies.

They are which views object to the record, and whether its curve strays upwards or downwards.
"""
WEIGHT_OF_STRENGTH = 0.1
HALF_MAX, HALF_ROUNDING = 6e4, 1e-3
"""The range and the relative error of the 16 bits in which a record is kept."""
SAME_RECORD = 0.05
"""A record with an entry's id is that entry up to this gap, which another device may cause."""


def signatures(verdict: Verdict) -> np.ndarray:
    """Return (records, values): a direction of length 1, and last the strength of the departure."""
    assert verdict.symptoms
    # One huge value must not hide the others, and a long curve must not outweigh a short list.
    parts = (part.flatten(1).float().nan_to_num().asinh() for part in verdict.symptoms)
    symptoms = torch.cat([part / part.shape[1] ** 0.5 for part in parts], dim=1)
    direction = normalize(symptoms)
    if (along := verdict.symptoms[0].float().nan_to_num()).shape[1] > 1:
        high, low = along.amax(dim=1), along.amin(dim=1)
        side = (high + low) / high.maximum(-low).norm(dim=1, keepdim=True).clamp(min=1e-12)
        direction = torch.cat([direction, WEIGHT_OF_SIDE * side.nan_to_num()], dim=1)
    if verdict.distances is not None:
        objections = (verdict.distances.flatten(1).nan_to_num() - 1).clamp(0, HALF_MAX)
        direction = torch.cat([WEIGHT_OF_VIEWS * normalize(objections), direction], dim=1)
    if direction.shape[1] > DIRECTIONS:
        direction = direction @ _projection(direction.shape[1]).to(direction.device)
    strength = WEIGHT_OF_STRENGTH * symptoms.norm(dim=1, keepdim=True).log1p()
    return to_numpy(torch.cat([normalize(direction), strength], dim=1))


@lru_cache(maxsize=2)
def _projection(width: int) -> Tensor:
    """Stored models depend on these numbers, and NumPy promises never to change them."""
    return torch.from_numpy(np.random.RandomState(0).randn(width, DIRECTIONS)).float()


def looks(measured: Measured) -> np.ndarray:
    """Return (records, values) in the data's units: the downsampled curves, then single numbers.

    Those are each channel's spread, the logarithm of the duration, and the process parameters.
    """
    curves = measured.curves.double()
    rows = torch.from_numpy(_stretches(*curves.shape[1:])).to(curves.device)
    parts = [curves[:, rows].mean(dim=2).flatten(1)]
    if curves.shape[1] > 1:
        parts.append(curves.std(dim=1))
    if measured.extent is not None:
        parts.append(measured.extent[:, 1:].diff().abs().clamp(min=1e-30).log())
    if measured.parameters is not None:
        parts.append(measured.parameters)
    return to_numpy(torch.cat([part.double() for part in parts], dim=1))


def _stretches(rows: int, channels: int) -> np.ndarray:
    return stretches(rows, max(FEWEST_POINTS, LOOK_VALUES // channels))


class Catalogue:
    """The ids and looks of some normal records, and the ids and signatures of some known faults.

    It is made from, and kept as, the JSON values that `stored` holds.
    """

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored
        self._origin, self._unit = np.array(stored["origin"]), np.array(stored["unit"])
        self._normal, self._faults = _Entries(**stored["normal"]), _Entries(**stored["faults"])
        self._range = self._normal.rows.min(axis=0), self._normal.rows.max(axis=0)

    @classmethod
    def of(
        cls,
        normal: tuple[Sequence[Any], np.ndarray],
        faults: tuple[Sequence[Any], np.ndarray],
        shape: tuple[int, int],
    ) -> Self:
        """Make it from (ids, looks) and (ids, signatures), which come in random order.

        `shape` is the (rows, channels) of a record. A whole channel counts as much as one number.
        """
        ids, values = normal
        origin, variance = values.mean(axis=0), values.var(axis=0)
        points, channels = len(_stretches(*shape)), shape[1]
        of_channel = variance[: points * channels].reshape(points, channels).sum(axis=0)
        variance[: points * channels] = np.tile(of_channel, points)
        unit = np.maximum(np.sqrt(variance), 1e-9 * np.abs(origin) + 1e-30)
        return cls(
            {
                "origin": origin.tolist(),
                "unit": unit.tolist(),
                "normal": _Entries.packed(ids, (values - origin) / unit),
                "faults": _Entries.packed(*faults),
            }
        )

    def nearest(
        self, ids: Sequence[Any], look: np.ndarray, signature: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the id of each record's nearest normal record and nearest fault, or empty text."""
        scaled = np.nan_to_num((look - self._origin) / self._unit).clip(-HALF_MAX, HALF_MAX)
        # Otherwise one wild value would pick the record that is most extreme in that value.
        tamed = scaled.clip(*self._range)
        normal = self._normal.nearest(ids, scaled, tamed)
        return normal, self._faults.nearest(ids, signature, signature)


class _Entries:
    """Records' `ids` as text, and a row of numbers for each, as 16-bit floats in base64."""

    def __init__(self, ids: list[str], rows: str) -> None:
        self.ids = np.array(ids, str)
        values = np.frombuffer(base64.b64decode(rows), "<f2")
        self.rows = values.reshape(len(ids), -1 if ids else 0).astype(float)
        self._squares = np.square(self.rows).sum(axis=1)
        self._places = {id: place for place, id in enumerate(ids)}

    @staticmethod
    def packed(ids: Sequence[Any], rows: np.ndarray) -> dict[str, Any]:
        most = max(FEWEST_RECORDS, MOST_VALUES // rows.shape[1])
        text = base64.b64encode(rows[:most].astype("<f2").tobytes()).decode()
        return {"ids": list(map(str, ids[:most])), "rows": text}

    def nearest(self, ids: Sequence[Any], exact: np.ndarray, sought: np.ndarray) -> np.ndarray:
        """Return the id of the entry nearest to each of `sought`, but never the record's own.

        New data may reuse ids, so an entry is the record itself only if it has its `exact` values
        too. A record that came without an id is taken for the first entry with its values.
        """
        if not len(self.ids):
            return np.full(len(ids), "")
        # NumPy's threads would spin after the product, on the cores that torch needs next.
        products = torch.from_numpy(sought).double() @ torch.from_numpy(self.rows).T
        squares = self._squares - 2 * products.numpy()
        records, lacks_id = np.arange(len(ids)), [isinstance(id, Position) for id in ids]
        namesakes = [self._places.get(str(id), -1) for id in ids]
        own = np.where(lacks_id, _first_least(squares), namesakes)
        gap, size = (np.linalg.norm(rows, axis=1) for rows in (exact - self.rows[own], exact))
        is_own = (own >= 0) & (gap <= np.where(lacks_id, HALF_ROUNDING, SAME_RECORD) * (1 + size))
        squares[records[is_own], own[is_own]] = np.inf
        nearest = _first_least(squares)
        return np.where(np.isinf(squares[records, nearest]), "", self.ids[nearest])


def _first_least(squares: np.ndarray) -> np.ndarray:
    """Of entries that tie, take the first, whatever the rounding of the matrix product."""
    return (squares <= squares.min(axis=1, keepdims=True) + 1e-9).argmax(axis=1)
