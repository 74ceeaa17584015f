"""Scalers that turn categories into codes."""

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


class CategoryScaler(Scaler):
    """Each value's place in the sorted training vocabulary, or -1. Models get inputs one-hot."""

    has_range = False

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()
        self._vocabulary: np.ndarray | None = None
        self.anchor: Tensor
        self.register_buffer("anchor", torch.zeros(0), persistent=False)  # Tells the device.

    @property
    def categories(self) -> list[Any]:
        return self.fitted["categories"]

    def observe(self, batch: Batch) -> None:
        if self.field.shape and self.field.level != "voxel":
            raise ConfigError(f"'{self.field.name}' is an array, so it cannot be a category.")
        self._seen.update(np.unique(to_numpy(batch[self.field.name])).tolist())

    def finish(self) -> None:
        self.fitted["categories"] = sorted(self._seen)
        folded = [str(category).casefold() for category in self.categories]
        if len(set(folded)) < len(folded):
            alike = [c for c, f in zip(self.categories, folded, strict=True) if folded.count(f) > 1]
            log.warning(
                f"In '{self.field.name}', {listed(map(repr, alike))} differ only in letter case, "
                "and are taken as different categories."
            )

    def codes(self, values: np.ndarray) -> np.ndarray:
        """A value in another letter case counts, if only one category can be meant."""
        if self._vocabulary is None:
            is_text = self.field.dtype == TEXT
            self._vocabulary = as_text(self.categories) if is_text else np.array(self.categories)
        codes = np.minimum(self._vocabulary.searchsorted(values), len(self._vocabulary) - 1)
        for place in np.flatnonzero(self._vocabulary[codes] != values):
            folded = str(values[place]).casefold()
            alike = [
                n for n, known in enumerate(self.categories) if str(known).casefold() == folded
            ]
            codes[place] = alike[0] if len(alike) == 1 else -1
        return codes

    def forward(self, batch: Batch) -> Tensor:
        return torch.from_numpy(self.codes(to_numpy(batch[self.field.name]))).to(self.anchor.device)


class OpenCategoryScaler(CategoryScaler):
    """For an input with rare values. One that training never saw is all zeros, and no error."""
