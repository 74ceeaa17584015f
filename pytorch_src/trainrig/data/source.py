"""Random access to one data format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from trainrig.data.batch import Batch, Gathered, collate_fields
from trainrig.data.field import Field, Fields, Record, describe_missing
from trainrig.errors import DataError

SPLIT_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Accounting:
    """What a source knows of absent and damaged records, and how messages name them."""

    ids: np.ndarray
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
        return np.ones(len(self.ids), bool)

    def locate(self, index: int, name: str | None = None) -> str:
        """Say where a record, or one value of it, is to be found: for messages."""
        return f"record {self.ids[index]}"

    def explain_missing(self, name: str) -> str | None:
        """Say why there is no field or column `name`, if there is more to say than that."""
        return None

    def explain_empty(self, name: str) -> str:
        """Say that a record has no value in the column `name`."""
        return describe_missing(name)

    def check_deeply(self, index: int) -> None:
        """Raise `DamagedRecordError` for damage in parts of a record that `read` passes over."""


class Columns(Accounting):
    """Scalars that are known without reading a record, by which records are filtered and split."""

    columns: Mapping[str, np.ndarray] = MappingProxyType({})
    """An array with a value for each record, by name. `split` holds the data's own split."""
    column_units: Mapping[str, str] = MappingProxyType({})

    def column(self, name: str) -> np.ndarray:
        """Return a column for a model to use. Override it to refuse one that is unfit."""
        return self.columns[name]

    def column_fields(self) -> dict[str, Field]:
        return {
            name: Field.of_column(name, values, self.column_units.get(name, ""))
            for name, values in self.columns.items()
        }

    def own_split(self) -> np.ndarray | None:
        """Return `train`, `val` or `test` for each record, if the data says so."""
        return split_marks(self, "split") if "split" in self.columns else None

    def split_order(self) -> np.ndarray:
        """Return the indices in the format's own order, over which a random split is drawn."""
        return np.arange(len(self.ids))


class Caching:
    """How the cache tells that a record has changed."""

    def stamps(self, indices: Sequence[int]) -> Sequence[object] | None:
        """Return a cheap value per record that changes when it does. None turns the cache off."""
        return None

    def identity(self) -> Any:
        """Return whatever else decides what `read` gives, such as a view. Its `repr` is the key."""
        return None


class LoaderHooks:
    """What a format's loader may override."""

    source: "Source"
    tied_to_data: ClassVar[Sequence[str]] = ("table",)
    """Arguments that pick out the training data, and are unset when other data is given."""
    settled_by_training: ClassVar[Sequence[str]] = ()
    """The format's own arguments that shape what a model sees, which inference cannot change."""

    @staticmethod
    def collate(ids: Sequence[int | str], gathered: Gathered) -> Batch:
        """Turn gathered NumPy arrays into a batch of tensors."""
        return collate_fields(ids, gathered)

    @staticmethod
    def as_record(given: Any) -> Mapping[str, Any]:
        """Make a raw record from what a user hands to `predict`, such as the format's objects."""
        return given

    def gains_from_workers(self) -> bool:
        """Whether `num_workers` should make the batches. They fill the cache in any case."""
        return True

    def default_names(self) -> list[str]:
        """Return what batches hold when neither `inputs` nor `target` is given."""
        return list(self.source.fields)

    def places(self) -> dict[str, Any]:
        """Return the arguments that say where the data is, as absolute paths, to store."""
        return {"data_dir": str(self.source.location)} if self.source.location else {}

    def args_for_other_data(self) -> dict[str, Any]:
        """Return arguments to store with a model, so that other data is read as this data was."""
        return {}

    def warn_of_traps(self) -> None:
        """Log whatever someone who trains on this data should know."""

    def warn_at_inference(self) -> None:
        """Log whatever someone who predicts for these records should know."""


def split_marks(
    source: Columns, name: str, meanings: Mapping[str, str] = SPLIT_SPELLINGS
) -> np.ndarray:
    """Read the column `name` as splits. `meanings` come before the usual spellings."""
    written, inverse = np.unique(source.columns[name], return_inverse=True)
    marks = np.array(
        [
            meanings.get(mark) or SPLIT_SPELLINGS.get(mark.casefold(), "")
            for mark in map(str, written)
        ]
    )
    if len(unknown := np.flatnonzero((marks == "")[inverse])):
        raise DataError(
            f"{source.locate(int(unknown[0]), name)}: the split '{written[inverse[unknown[0]]]}' "
            "is none of train, val and test."
        )
    return marks[inverse]


SPLITS = ("train", "val", "test")


class Source(Columns, Caching, ABC):
    """The records of one data set, in NumPy. It knows nothing of epochs, ranks or scaling.

    A subclass sets `ids` and `fields` and defines `read`; its bases have the optional rest. It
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
