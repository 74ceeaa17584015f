"""Scalers that turn categories into codes."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Batch
from trainrig.data.batch import to_numpy
from trainrig.data.field import TEXT, as_text
from trainrig.errors import ConfigError
from trainrig.formatting import listed
from trainrig.scalers.base import Scaler
from trainrig.terminal import log

_ZERO_DECIMALS = re.compile(r"^(-?\d+)[.,]00?$")


class CategoryScaler(Scaler):
    """Codes a value as its place among the sorted training categories, or -1 if it is none."""

    has_range = False

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()
        self._vocabulary: np.ndarray | None = None
        self._by_folded: dict[str, int] | None = None
        self.anchor: Tensor
        self.register_buffer("anchor", torch.zeros(0), persistent=False)  # Tells the device.

    @property
    def categories(self) -> list[Any]:
        return self.fitted["categories"]

    def observe(self, batch: Batch) -> None:
        if self.field.shape and self.field.level != "voxel":
            raise ConfigError(f"'{self.field.name}' is an array, so it cannot be a category.")
        values = to_numpy(batch[self.field.name]).ravel()
        self._seen.update((values if values.dtype.kind in "UO" else np.unique(values)).tolist())

    def finish(self) -> None:
        # Files that were joined may spell one code both ways.
        twins = {
            v
            for v in self._seen
            if isinstance(v, str) and (whole := _as_whole(v)) != v and whole in self._seen
        }
        self.fitted["categories"] = sorted(self._seen - twins)
        counts = Counter(map(_folded, self.categories))
        if alike := [category for category in self.categories if counts[_folded(category)] > 1]:
            log.warning(
                f"In '{self.field.name}', {listed(map(repr, alike))} differ only in letter case "
                "or spaces, and are taken as different categories."
            )

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Return each value's code. `Red ` finds `red` and `1.0` finds `1`, if no other fits."""
        if self._vocabulary is None:
            is_text = self.field.dtype == TEXT
            self._vocabulary = as_text(self.categories) if is_text else np.array(self.categories)
        codes = np.minimum(self._vocabulary.searchsorted(values), len(self._vocabulary) - 1)
        if (others := self._vocabulary[codes] != values).any():
            distinct, places = np.unique(values[others], return_inverse=True)
            codes[others] = np.array([self._nearest(value) for value in distinct.tolist()])[places]
        return codes

    def forward(self, batch: Batch) -> Tensor:
        return torch.from_numpy(self.codes(to_numpy(batch[self.field.name]))).to(self.anchor.device)

    def _nearest(self, value: Any) -> int:
        if self._by_folded is None:
            self._by_folded = {}
            for code, folded in enumerate(map(_folded, self.categories)):
                self._by_folded[folded] = -1 if folded in self._by_folded else code
        return self._by_folded.get(_folded(value), -1)


class OpenCategoryScaler(CategoryScaler):
    """Codes an input with rare values: one that training never saw is all zeros, and no error."""


def _folded(value: Any) -> str:
    return _as_whole(" ".join(unicodedata.normalize("NFC", str(value)).casefold().split()))


def _as_whole(text: str) -> str:
    """Drop the decimals of `1.0`, which pandas and spreadsheets add to whole numbers."""
    return _ZERO_DECIMALS.sub(r"\1", text)
