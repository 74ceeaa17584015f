"""A record set: joined records, a function that plans what to read of each, and the epoch."""

import copy
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trainrig.data.plan import SEEDS, EpochCounter
from trainrig.datasets.bids.compat.lazy_tensor import Allocate, LazyTensor, Origin
from trainrig.datasets.bids.compat.region import PlanError
from trainrig.datasets.bids.compat.stacking import resolved, stacked
from trainrig.datasets.bids.entities import Value
from trainrig.datasets.bids.joining import Key
from trainrig.datasets.bids.nifti import Volume
from trainrig.datasets.bids.reference import BIDSReference, ReturnType
from trainrig.datasets.bids.tree import BIDSFile, fetched
from trainrig.errors import DamagedRecordError, require_whole
from trainrig.formatting import counted, suggestion

if TYPE_CHECKING:
    from trainrig.datasets.bids.compat.batches import RecordLoader


@dataclass(frozen=True)
class Entry:
    """What is known of a record without opening an image."""

    key: Key
    label: str
    files: dict[str, BIDSFile]
    fields: dict[str, Any]


class BIDSRecord(Mapping[str, Any]):
    """What a record function gets: each reference and each field, by name."""

    def __init__(self, records: "RecordSet", entry: Entry, seed: str) -> None:
        self._records, self._entry, self._seed = records, entry, seed
        self._values = dict(entry.fields)

    @property
    def key(self) -> dict[str, Value | None]:
        return dict(zip(self._records.key, self._entry.key, strict=True))

    @property
    def files(self) -> Mapping[str, BIDSFile]:
        return self._entry.files

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            if name not in self.files:
                raise KeyError(f"the record has no '{name}'. {suggestion(name, self)}")
            file, reference = self.files[name], self._records.references[name]
            self._values[name] = (
                LazyTensor(Origin(file, reference, self._records.cache_gb, self._seed))
                if reference.is_lazy
                else _whole_file(file, reference.return_type)
            )
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter((*self.files, *self._entry.fields))

    def __len__(self) -> int:
        return len(self.files) + len(self._entry.fields)


@dataclass(eq=False, repr=False)
class RecordSet:
    """Records in the order of their keys. Make one with `BIDSDataset.records`."""

    key: tuple[str, ...]
    """The entities that tell one record from another."""
    references: dict[str, BIDSReference]
    entries: Sequence[Entry]
    incomplete: Sequence[str]
    """What each dropped record lacks."""
    cache_gb: float
    functions: tuple[Callable[[Any], Any], ...] = ()
    seed: int | None = 0
    clock: EpochCounter = field(default_factory=EpochCounter)

    @property
    def keys(self) -> list[Key]:
        """Each record's values of `key`."""
        return [entry.key for entry in self.entries]

    @property
    def dropped(self) -> int:
        """How many incomplete records were left out."""
        return len(self.incomplete)

    @property
    def epoch(self) -> int:
        return self.clock.epoch

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Any:
        return self.read([index])[0]

    def __iter__(self) -> Iterator[Any]:
        # Without this, an IndexError in a record function would end a loop in silence.
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<RecordSet of {counted(len(self), 'record')} by {self.key}, {self.dropped} dropped>"
        )

    def select(self, fn: Callable[[Any], Any], seed: int | None = 0) -> Self:
        """A record set whose values are `fn(record)`. With `seed=None`, windows are never alike."""
        if seed is not None:
            require_whole(seed, "seed", below=SEEDS)
        return self._changed(functions=(*self.functions, fn), seed=seed)

    def subset(self, indices: Iterable[int]) -> Self:
        """Some of the records, each with the windows that it has here."""
        return self._changed(entries=[self._entry(index) for index in indices])

    def set_epoch(self, epoch: int) -> None:
        """Choose the windows, and the order of this record set's loaders."""
        self.clock.set(epoch)

    def read(self, indices: Iterable[int] | None = None, stack: bool = False) -> Any:
        """A list of the records' values as NumPy arrays or, with `stack`, one stacked value."""
        chosen = range(len(self)) if indices is None else indices
        return self.read_in_epoch(chosen, self.epoch, np.empty if stack else None)

    def loader(
        self,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        stack: bool = True,
        in_flight: int = 1,
        slots: int = 4,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "RecordLoader":
        """Whole batches of tensors, for `DataLoader(loader, batch_size=None)`.

        Each process reads up to `in_flight` batches at once, and reuses up to `slots` buffers for
        each image. Ranks, by default those of `torch.distributed`, share each batch.
        """
        from trainrig.datasets.bids.compat.batches import RecordLoader

        return RecordLoader(
            self, batch_size, shuffle, drop_last, stack, in_flight, slots, rank, world_size
        )

    def read_in_epoch(self, indices: Iterable[int], epoch: int, stack: Allocate | None) -> Any:
        """Read as `read` does, but in `epoch`. `stack` allocates the arrays for stacked images."""
        entries = [self._entry(index) for index in indices]
        planned = []
        for entry in entries:
            seed = secrets.randbits(128) if self.seed is None else self.seed
            value = BIDSRecord(self, entry, f"{seed} {epoch} {entry.label}")
            for function in self.functions:
                value = function(value)
            planned.append(value)
        if stack is None or not planned:
            return [resolved(value) for value in planned]
        return stacked(planned, [entry.label for entry in entries], stack)

    def _entry(self, index: int) -> Entry:
        try:
            return self.entries[operator.index(index)]
        except IndexError:
            raise PlanError(f"there is no record {index} among {len(self):,}.") from None

    def _changed(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes, clock=EpochCounter(self.epoch))
        return changed


def _whole_file(file: BIDSFile, kind: ReturnType) -> Any:
    import nibabel
    from nibabel.filebasedimages import ImageFileError

    path = fetched(file.path, DamagedRecordError)
    try:
        if kind == ReturnType.BYTES:
            return path.read_bytes()
        Volume(path)  # It names the cause where a header is damaged.
        return nibabel.load(path)
    except (OSError, EOFError, ImageFileError) as error:
        raise DamagedRecordError(f"{path} cannot be read ({error}).") from error
