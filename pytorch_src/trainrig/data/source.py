"""Random access to one data format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from trainrig.data.field import Fields, Record
from trainrig.data.hooks import Caching, Columns

SPLITS = ("train", "val", "test")


class Source(Columns, Caching, ABC):
    """The records of one data set, in NumPy. It knows nothing of epochs, ranks or scaling.

    A subclass sets `ids` and `fields` and defines `read`; `data.hooks` has the optional rest. It
    opens files only while it reads, so that it can be pickled and sent to workers.
    """

    ids: np.ndarray
    """A stable, unique whole number or text for each record."""
    fields: Fields
    """The values that `read` returns."""

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def read(self, index: int, names: Collection[str]) -> Record:
        """Return at least the fields `names` of one record. Raises `DamagedRecordError`."""

    def read_many(
        self, indices: Sequence[int], names: Collection[str] | None = None
    ) -> list[Record]:
        """Return several records, in order. Override it where reads can be joined."""
        return [self.read(index, self.fields if names is None else names) for index in indices]
