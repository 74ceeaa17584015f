"""Random access to one data format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from trainrig.data.field import Field, Fields, Record, describe_missing
from trainrig.errors import DataError

SPLITS = ("train", "val", "test")
SPLIT_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Source(ABC):
    """The records of one data set, in NumPy. It knows nothing of epochs, ranks or scaling.

    A subclass sets `ids` and `fields` and defines `read`; the rest is optional. It opens files
    only while it reads, so that it can be pickled and sent to workers.
    """

    ids: np.ndarray
    """A stable, unique whole number or text for each record."""
    fields: Fields
    """The values that `read` returns."""
    columns: Mapping[str, np.ndarray] = MappingProxyType({})
    """Scalars that are known without reading a record. `split` holds the data's own split."""
    column_units: Mapping[str, str] = MappingProxyType({})
    noun: str = "record"
    """What its users call a record."""
    location: Path | None = None
    synthetic: bool = False
    planted_faults: Mapping[int | str, str] = MappingProxyType({})
    """In synthetic data, what was made wrong with each faulty record, by id."""
    unreadable: Sequence[str] = ()
    """What is wrong with each container, such as a zip, whose records cannot even be listed."""
    damaged: Mapping[int, str] = MappingProxyType({})
    """What is wrong with each record whose columns could not be read, by index."""
    absent_files: Sequence[str] = ()
    """Containers, such as shards, that are named but not on disk. Their records are unknown."""
    unlisted: Sequence[str] = ()
    """Files that belong to no record."""

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def read(self, index: int, names: Collection[str]) -> Record:
        """At least the fields `names` of one record. Raises `DamagedRecordError`."""

    def read_many(
        self, indices: Sequence[int], names: Collection[str] | None = None
    ) -> list[Record]:
        """Several records, in order. Override it where reads can be joined."""
        return [self.read(index, self.fields if names is None else names) for index in indices]

    def stamps(self, indices: Sequence[int]) -> Sequence[object] | None:
        """A cheap value per record that changes when the record does. None turns the cache off."""
        return None

    def identity(self) -> Any:
        """Whatever else decides what `read` returns, such as a view. Its `repr` keys the cache."""
        return None

    def present(self) -> np.ndarray:
        """Whether each record's file is on disk."""
        return np.ones(len(self), bool)

    def split_order(self) -> np.ndarray:
        """The indices in the format's own order, over which a random split is drawn."""
        return np.arange(len(self))

    def locate(self, index: int, name: str | None = None) -> str:
        """Where a record, or one value of it, is to be found: for messages."""
        return f"record {self.ids[index]}"

    def explain_missing(self, name: str) -> str | None:
        """Why there is no field or column `name`, if there is more to say than that."""
        return None

    def explain_empty(self, name: str) -> str:
        """What to say of a record that has no value in the column `name`."""
        return describe_missing(name)

    def check_deeply(self, index: int) -> None:  # noqa: B027
        """Raise `DamagedRecordError` for damage in parts of a record that `read` passes over."""

    def column(self, name: str) -> np.ndarray:
        """A column for a model to use. Override it to refuse one that is not fit for that."""
        return self.columns[name]

    def column_fields(self) -> dict[str, Field]:
        return {
            name: Field.of_column(name, values, self.column_units.get(name, ""))
            for name, values in self.columns.items()
        }

    def own_split(self) -> np.ndarray | None:
        """`train`, `val` or `test` for each record, if the data says so."""
        if "split" not in self.columns:
            return None
        written, inverse = np.unique(self.columns["split"], return_inverse=True)
        marks = np.array([SPLIT_SPELLINGS.get(str(mark).casefold(), "") for mark in written])
        for index in np.flatnonzero((marks == "")[inverse])[:1]:
            raise DataError(
                f"{self.locate(int(index), 'split')}: the split '{written[inverse[index]]}' is "
                "none of train, val and test."
            )
        return marks[inverse]
