"""Random access to one data format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from trainrig.data.field import Field, Fields, Record, Windowing, describe_missing
from trainrig.data.record_table import RecordTable, Where

SPLITS = ("train", "val", "test")


class Source(ABC):
    """Reads the records of one data set by their position, as NumPy arrays.

    A subclass sets `ids` and `fields` and defines `read`. All else is optional. One whose records
    are a table's rows, or are matched to files, sets `record_table` in place of `ids`. A source
    knows nothing of epochs, splits or scaling. It opens files only while it reads, so that it can
    be pickled and sent to workers.

    Example:
        >>> import numpy as np
        >>> from trainrig.data import Field, Source
        >>> class Ramps(Source):
        ...     ids = np.array(["a", "b"])
        ...     columns = {"slope": np.array([1.0, 2.0])}
        ...     fields = {"force": Field("force", shape=(3,), level="row", units=("kN",))}
        ...     def read(self, index, names):
        ...         return {"force": np.float32([0, 1, 2]) * (index + 1)}
        >>> Ramps().read(1, ["force"])
        {'force': array([0., 2., 4.], dtype=float32)}
    """

    ids: np.ndarray
    """A stable, unique whole number or text for each record."""
    fields: Fields
    """The values that `read` returns."""

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def read(self, index: int, names: Collection[str]) -> Record:
        """Return the record at `index`, with at least the fields `names`.

        Raises:
            DamagedRecordError: The record is present, but cannot be read.
        """

    def read_many(
        self, indices: Sequence[int], names: Collection[str] | None = None
    ) -> list[Record]:
        """Return several records, in order. Override it where reads can be joined."""
        return [self.read(index, self.fields if names is None else names) for index in indices]

    # Columns: scalars that are known without reading a record. They filter and split the records.

    columns: Mapping[str, np.ndarray] = MappingProxyType({})
    """An array with a value for each record, by name. `split` holds the data's own split."""
    column_units: Mapping[str, str] = MappingProxyType({})
    _record_table: RecordTable | None = None

    @property
    def record_table(self) -> RecordTable:
        """The ids and the columns. Assigning it sets `ids`, `columns` and `unlisted`."""
        return self._record_table or RecordTable(self.ids, self.columns)

    @record_table.setter
    def record_table(self, records: RecordTable) -> None:
        self._record_table = records
        self.ids, self.columns, self.unlisted = records.ids, records.columns, records.unlisted

    def column(self, name: str) -> np.ndarray:
        """Return a column for a model to use. Override it to refuse one that is unfit."""
        return self.record_table.column(name)

    def column_fields(self) -> dict[str, Field]:
        """Return a description of each column."""
        return {
            name: Field.of_column(name, values, self.column_units.get(name, ""))
            for name, values in self.columns.items()
        }

    def own_split(self) -> np.ndarray | None:
        """Return `train`, `val` or `test` for each record, if the data says so."""
        if "split" not in self.columns:
            return None
        return self.record_table.split_marks("split", self.locate)

    def split_order(self) -> np.ndarray:
        """Return the indices in the format's own order, over which a random split is drawn."""
        return self.record_table.split_order()

    # Where records are windows of long recordings, as in `WindowSource`.

    windowing: Windowing | None = None

    def deciding(self, where: Where | None) -> Mapping[str, np.ndarray]:
        """Return the columns to test the conditions `where` on."""
        return self.columns

    def predictable(self) -> np.ndarray:
        """Return whether each record can be given a prediction. The others can only train."""
        return np.ones(len(self), bool)

    # Absent and damaged records, and how messages name them.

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
    unlisted_noun: str = "file"

    def present(self) -> np.ndarray:
        """Return whether each record's file is on disk."""
        return self.record_table.present()

    def locate(self, index: int, name: str | None = None) -> str:
        """Say where a record, or one value of it, is to be found: for messages."""
        return self.record_table.locate(index, name)

    def explain_missing(self, name: str) -> str | None:
        """Say why there is no field or column `name`, if there is more to say than that."""
        return None

    def explain_empty(self, name: str) -> str:
        """Say that a record has no value in the column `name`."""
        return describe_missing(name)

    def check_deeply(self, index: int) -> None:  # noqa: B027 (optional)
        """Raise `DamagedRecordError` for damage in parts of a record that `read` passes over."""

    # How the cache tells that a record has changed.

    def stamps(self, indices: Sequence[int]) -> Sequence[object] | None:
        """Return a cheap value per record that changes when it does. None turns the cache off."""
        return None

    def identity(self) -> Any:
        """Return whatever else decides what `read` gives, such as a view. Its `repr` is the key."""
        return None
