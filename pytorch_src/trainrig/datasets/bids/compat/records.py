"""`BIDSDataset`, and the record sets that it joins from images and table columns."""

import copy
import operator
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from trainrig.data.batch import require_one_shape
from trainrig.data.options import CACHE_GB, as_list
from trainrig.data.plan import SEEDS, EpochCounter
from trainrig.datasets.bids.compat.lazy_tensor import (
    Allocate,
    LazyTensor,
    Origin,
    PlanError,
    mapped,
    read_stacked,
    rebuilt,
)
from trainrig.datasets.bids.index import (
    BIDSIndex,
    BIDSReference,
    Codes,
    Key,
    ReturnType,
    derive_key,
    describe_incomplete,
    join,
)
from trainrig.datasets.bids.nifti import Volume
from trainrig.datasets.bids.relations import ID_COLUMNS, Relation, find_field
from trainrig.datasets.bids.tree import (
    BIDSFile,
    Value,
    entities_of,
    fetched,
    long_name,
    require_known,
    spelled,
)
from trainrig.errors import ConfigError, DamagedRecordError, DataError, require_whole
from trainrig.formatting import counted, listed, suggestion
from trainrig.terminal import log

if TYPE_CHECKING:
    from trainrig.datasets.bids.compat.batches import RecordLoader

_ADVICE = "Cut windows of one size, or pass stack=False."


@dataclass(frozen=True)
class Entry:
    """The key, files and table values of one record, which are known without opening an image."""

    key: Key
    label: str
    files: dict[str, BIDSFile]
    fields: dict[str, Any]


class BIDSRecord(Mapping[str, Any]):
    """One record as the function given to `select` sees it: its images and fields by name."""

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
    """Records in the order of their keys. Make one with `BIDSDataset.records`.

    `key` names the entities that tell them apart. Random windows follow from the seed, the epoch,
    the record's key and the reference's name.

    Example:
        >>> from trainrig.datasets.bids import BIDSDataset, BIDSReference
        >>> records = BIDSDataset.open("study").records(BIDSReference(suffix="T1w"))
        >>> corners = records.select(lambda record: record["T1w"][:8, :8, :8])
        >>> next(iter(corners.loader(batch_size=4))).shape
        torch.Size([4, 8, 8, 8])
    """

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
        """Return a record set whose values are `fn(record)`. With `seed=None`, no draw repeats.

        `fn` gets a mapping by name, which also has `key` and `files`. It returns any nesting of
        dicts, lists and tuples. Under `spawn` and `forkserver`, it must be importable by name.
        """
        if seed is not None:
            require_whole(seed, "seed", below=SEEDS)
        return self._changed(functions=(*self.functions, fn), seed=seed)

    def subset(self, indices: Iterable[int]) -> Self:
        """Return a record set of some of the records. Their random windows stay the same."""
        return self._changed(entries=[self._entry(index) for index in indices])

    def set_epoch(self, epoch: int) -> None:
        """Choose the windows, and the order of this record set's loaders."""
        self.clock.set(epoch)

    def read(self, indices: Iterable[int] | None = None, stack: bool = False) -> Any:
        """Read a list of the records' values as NumPy arrays or, with `stack`, one batch.

        In a batch, objects, bytes and text stay in lists.
        """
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
        """Return an iterable of whole batches, for `DataLoader(loader, batch_size=None)`.

        The batches hold tensors, and are the same for any workers and start method.

        Args:
            in_flight: How many batches a process reads at once, in threads. More helps with slow
                disks and uncached `.nii.gz` files.
            slots: How many buffers a process reuses for each image. One is reused only when no view
                of its batch is left, so a kept batch is never overwritten.
            rank: With `world_size`, by default from `torch.distributed`. Ranks share each batch,
                and one that a short batch leaves out repeats a record.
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


class BIDSDataset(BIDSIndex):
    """A BIDS folder whose images and tables can be joined into records.

    It indexes the file names below `root`, and warns of images whose names are not BIDS. A file
    has `path`, `entities`, its inherited `metadata`, and `nearest(".bval")` or
    `nearest(".tsv", "events")`. Inflated `.nii.gz` files may take up `cache_gb` of the cache.
    `pipelines` names the folders under `derivatives/`.

    Example:
        >>> from trainrig.datasets.bids import BIDSDataset
        >>> BIDSDataset.open("study").values("subject")
        ['01', '02', '03', '04']
    """

    def __init__(self, root: str | os.PathLike[str], *, cache_gb: float = CACHE_GB) -> None:
        if not cache_gb >= 0:
            raise ConfigError(f"got {cache_gb!r}, but expected 0 or more.", "cache_gb")
        super().__init__(root)
        self.cache_gb = cache_gb

    @classmethod
    def open(cls, root: str | os.PathLike[str], *, cache_gb: float = CACHE_GB) -> Self:
        """Index `root`. Inflated `.nii.gz` files may take up `cache_gb` of the shared cache."""
        return cls(root, cache_gb=cache_gb)

    def records(
        self,
        *references: BIDSReference | str,
        fields: str | Iterable[str] = (),
        key: str | Iterable[str] | None = None,
        missing: Literal["drop", "error"] = "drop",
        relations: str | Iterable[str] | None = None,
        as_text: str | Iterable[str] = (),
    ) -> RecordSet:
        """Join one image per reference and one value per field into a `RecordSet`, sorted by key.

        Two candidates for one file or value are always an error, which names them.

        Args:
            *references: A `BIDSReference` for each image. One that lacks an entity is shared: one
                T1w joins all tasks of its session. Fields may be given here too.
            fields: Columns, such as `age`, `participants.age`, or `bold:scans.acq_time` to say
                whose row is meant. A bare name must be in only one of `relations`.
            key: The entities that tell records apart. By default they are the subject and each
                entity that varies within a reference.
            missing: A record that lacks a file or a value (`n/a` or an empty cell) is dropped with
                a warning or, with `"error"`, refused. The record set's `dropped` counts such
                records, and its `incomplete` explains each.
            relations: The tables in which fields are looked for.
            as_text: Fields that are not read as numbers.
        """
        if missing not in ("drop", "error"):
            raise ConfigError(f"got {missing!r}, but expected 'drop' or 'error'.", "missing")
        images = [entry for entry in references if not isinstance(entry, str)]
        columns = [*(entry for entry in references if isinstance(entry, str)), *as_list(fields)]
        if not images:
            raise ConfigError("records needs a reference, such as BIDSReference(suffix='T1w').")
        names = [reference.name for reference in images]
        if twice := sorted({name for name in names if [*names, *columns].count(name) > 1}):
            quoted = listed(f"'{name}'" for name in twice)
            raise ConfigError(f"two values are named {quoted}. Give a reference another `name`.")

        selected = {reference.name: self.images(reference) for reference in images}
        if key is None:
            entities = derive_key(selected)
        else:
            entities = tuple(dict.fromkeys(map(long_name, as_list(key))))
            require_known(entities, entities_of([f for fs in selected.values() for f in fs]), "key")
        joined = join(selected, entities)

        tables, texts = self._relations(relations), as_list(as_text)
        found = {
            name: find_field(name, tables, names, any(_ends_in(name, text) for text in texts))
            for name in columns
        }
        entries, incomplete = [], list(joined.incomplete)
        for values, files in joined.records:
            label = spelled(dict(zip(entities, values, strict=True)))
            row = {name: field.value_for(files) for name, field in found.items()}
            if lacking := [name for name, value in row.items() if value is None]:
                incomplete.append(f"{label} has no value for {listed(lacking)}")
            else:
                entries.append(Entry(values, label, files, row))
        if incomplete and missing == "error":
            raise DataError(f"{self.root} has {describe_incomplete(incomplete)}")
        if incomplete:
            log.warning(f"Dropped {describe_incomplete(incomplete)}")
        by_name = dict(zip(names, images, strict=True))
        return RecordSet(entities, by_name, entries, incomplete, self.cache_gb)

    def __repr__(self) -> str:
        return f"<BIDSDataset {self.root}>"

    def _relations(self, names: str | Iterable[str] | None) -> dict[str, Relation]:
        chosen = list(self.relations) if names is None else as_list(names)
        if unknown := sorted(set(chosen) - self.relations.keys()):
            advice = suggestion(unknown[0], ID_COLUMNS)
            raise ConfigError(f"there is no '{unknown[0]}'. {advice}", "relations")
        return {name: self.relations[name] for name in chosen}


def _ends_in(field: str, column: str) -> bool:
    return field == column or field.endswith((f".{column}", f":{column}"))


def resolved(value: Any) -> Any:
    """Read every `LazyTensor` inside `value`."""
    return mapped(value, lambda part: part.read() if isinstance(part, LazyTensor) else part)


def stacked(
    values: Sequence[Any], labels: Sequence[str], allocate: Allocate, name: str = "result"
) -> Any:
    """Join the records' values into a batch: arrays and numbers are stacked, the rest listed."""
    first, kinds = values[0], list(map(_structure, values))
    if set(kinds) == {"a number", "an object"}:  # Such as a run that is None for some.
        return list(values)
    for kind, label in zip(kinds, labels, strict=True):
        if kind != kinds[0]:
            raise DataError(
                f"'{name}' is {kinds[0]} in record {labels[0]}, but {kind} in record {label}. "
                "Return the same for each record, or pass stack=False."
            )
    if isinstance(first, Mapping):
        return {key: stacked([v[key] for v in values], labels, allocate, key) for key in first}
    if isinstance(first, list | tuple):
        columns = zip(*values, strict=True)
        return rebuilt(first, [stacked(column, labels, allocate, name) for column in columns])
    if isinstance(first, Number | np.bool_):
        return np.array(values)
    if isinstance(first, str) or not hasattr(first, "__array__"):
        return list(values)

    shapes = [tuple(value.shape) for value in values]
    if len(set(shapes)) > 1:
        if len(set(map(len, shapes))) > 1:
            raise DataError(f"'{name}' differs in its number of axes: {set(shapes)}. {_ADVICE}")
        require_one_shape(name, shapes, labels, _ADVICE)
    if isinstance(first, np.ndarray):
        return np.stack(values)
    if not isinstance(first, LazyTensor) or first.reference.return_type == ReturnType.METATENSOR:
        from torch.utils.data import default_collate

        return default_collate([resolved(value) for value in values])

    batch = read_stacked(values, allocate)
    if first.reference.dequantize == "apply":
        return batch
    _, scales, offsets = zip(*(value.dressed(batch) for value in values), strict=True)
    return Codes(batch, np.array(scales), np.array(offsets))


def _structure(value: Any) -> str:
    if isinstance(value, LazyTensor):
        return "codes" if value.reference.dequantize == "attach" else value.reference.return_type
    if isinstance(value, Mapping):
        return f"a dict of {sorted(map(str, value))}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    if isinstance(value, Number | np.bool_):
        return "a number"
    return "an array" if hasattr(value, "__array__") and not isinstance(value, str) else "an object"
