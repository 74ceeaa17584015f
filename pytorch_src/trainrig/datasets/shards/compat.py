"""The reading interface of `atdata`, as a face on the engine: `Dataset` and its streams."""

import copy
import itertools
import operator
import os
import secrets
import sys
import typing
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import numpy as np

from trainrig.data.plan import SEEDS, EpochCounter, EpochPlan, current_worker, require_shared_seed
from trainrig.datasets.shards.index import Index, as_location, find_shards, list_shard
from trainrig.datasets.shards.samples import (
    DictSample,
    SampleTypeError,
    annotations_of,
    builder,
    convert,
    unpack,
    values_of,
)
from trainrig.errors import ConfigError, DamagedRecordError, DataError, TrainrigError, require_whole
from trainrig.formatting import counted

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Other = TypeVar("Other")


class SampleKeyError(TrainrigError, KeyError):
    """No sample has this key."""

    def __str__(self) -> str:
        return self.args[0]


class SampleIndexError(TrainrigError, IndexError):
    """No sample has this position."""


@dataclass(frozen=True)
class SampleLocation:
    """Where a sample is: its tar's name without `.tar`, its key, and its first byte in the tar."""

    shard: str
    key: str
    offset: int


class SampleBatch(Generic[T]):
    """A batch of samples with an attribute per field: arrays stacked, anything else as a list.

    `batch["name"]` gives the same, and also serves a field that is itself called `samples`.

    Example:
        >>> from trainrig.datasets import shards
        >>> data = shards.write_samples([{"worn": True}, {"worn": False}], "two.tar")
        >>> batch = next(iter(data.ordered(batch_size=2)))
        >>> batch.worn, len(batch.samples)
        ([True, False], 2)
    """

    def __init__(self, samples: Iterable[T]) -> None:
        self.samples = list(samples)
        self._joined: dict[str, Any] = {}

    @property
    def sample_type(self) -> Any:
        if declared := typing.get_args(vars(self).get("__orig_class__")):
            return declared[0]
        return type(self.samples[0]) if self.samples else None

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[T]:
        return iter(self.samples)

    def __getitem__(self, name: str) -> Any:
        if name not in self._joined:
            self._joined[name] = _joined(name, self._values(name))
        return self._joined[name]

    def __getattr__(self, name: str) -> Any:
        try:
            if name.startswith("__") or "_joined" not in vars(self):  # It is being unpickled.
                raise KeyError(name)
            return self[name]
        except KeyError:
            raise AttributeError(f"The samples have no field '{name}'.") from None

    def __repr__(self) -> str:
        return f"SampleBatch[{getattr(self.sample_type, '__name__', '')}]({len(self)} samples)"

    def _values(self, name: str) -> list[Any]:
        if self.samples and isinstance(self.samples[0], Mapping):
            return [sample[name] for sample in self.samples]  # type: ignore[index]
        try:
            return [getattr(sample, name) for sample in self.samples]
        except AttributeError:
            raise KeyError(name) from None


def _joined(name: str, values: list[Any]) -> Any:
    if not values or not isinstance(values[0], np.ndarray):
        return values
    for place, value in enumerate(values):
        if value is None or getattr(value, "shape", ()) != values[0].shape:
            found = f"shape {value.shape}" if isinstance(value, np.ndarray) else "no array"
            raise DataError(
                f"'{name}' cannot be stacked: it has shape {values[0].shape} in the batch's first "
                f"sample, but {found} in sample {place}. Take it from `batch.samples`."
            )
    return np.stack(values)


@dataclass(eq=False)
class Stream:
    """An iterable of a data set's samples or batches, which allows any number of passes.

    DataLoader workers take batches in turn from one order, so each sample comes once. With
    `world_size` ranks, each takes its share, and `batch_size` is that of one rank.
    """

    read: Callable[[np.ndarray], Iterator[Any]]
    """The samples at some positions, less those that a filter drops."""
    count: int
    is_filtered: bool
    batch_size: int | None = None
    shuffle: bool = False
    seed: int | None = None
    shuffle_block: int | None = None
    epochs: EpochCounter = field(default_factory=EpochCounter)
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        size = 1 if self.batch_size is None else self.batch_size
        require_whole(size, "batch_size", 1)
        self._plan = EpochPlan(
            self.count, size * max(1, self.world_size), self.shuffle, self.shuffle_block,
            rank=self.rank, ranks=self.world_size,
        )  # fmt: skip
        require_shared_seed(self.seed, shuffle=self.shuffle, ranks=self.world_size)
        if self.seed is not None:
            require_whole(self.seed, "seed", below=SEEDS)
        self._entropy, self._passes = secrets.randbits(32), 0
        # Subclassing would make everyone wait for torch, which only DataLoader's users need.
        if torch_data := sys.modules.get("torch.utils.data"):
            torch_data.IterableDataset.register(Stream)
            if self.seed is not None:
                self.epochs.share()

    @property
    def epoch(self) -> int:
        return self.epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.epochs.set(epoch)

    def set_epoch(self, epoch: int) -> None:
        """With a seed, choose the order of the next pass, in persistent workers too."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data.get_worker_info() if torch_data else None
        self._passes += 1
        seed = self.seed
        if seed is None:
            # A worker counts passes in its own copy, but all share a base seed that is drawn anew.
            base = worker.seed - worker.id if worker else 0
            seed = zlib.crc32(repr((self._entropy, self._passes, base)).encode())
        samples = self.read(self._plan.positions(seed, self.epoch, current_worker()))
        return samples if self.batch_size is None else self._batches(samples)

    def __len__(self) -> int:
        if self.is_filtered:
            raise TypeError("A filtered stream has no length. Its Dataset has one.")
        return len(self._plan)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, position: object) -> NoReturn:
        raise TypeError(
            "A stream cannot be indexed: use Dataset.select. For a DataLoader, import torch "
            "before calling ordered() or shuffled()."
        )

    def _batches(self, samples: Iterator[Any]) -> Iterator[Any]:
        while batch := list(itertools.islice(samples, self.batch_size)):
            yield SampleBatch(batch)


class _Shards:
    """The files behind a data set and its views. They are found and indexed on first use."""

    def __init__(self, location: Path) -> None:
        self.location = location

    @cached_property
    def paths(self) -> list[Path]:
        return find_shards(self.location)

    @cached_property
    def index(self) -> Index:
        return Index.of(self.paths)


class Dataset(Generic[T]):
    """The samples in a shard, a folder, a glob or a brace pattern: `Dataset[T](source)`.

    Without a type, samples are `DictSample`s, whose arrays stay bytes. `url` is another name for
    `source`, and `metadata_url` is kept but never fetched. The first use, other than `head`, reads
    the headers of all tars. From 16 MiB of shards on, each one's index is cached until it changes.

    `filter`, `map` and `as_type` give lazy views. `len` and `select` of a filtered view cost one
    pass, once.

    `DataLoader(dataset.shuffled(batch_size=64), batch_size=None, num_workers=4)` divides an epoch
    among its workers, if torch was imported before `shuffled` was called. Given `rank` and
    `world_size`, and a `seed` if shuffled, `ordered` and `shuffled` divide it among ranks too.
    `batch_size` is then that of one rank, and a rank that the last batch leaves out repeats a
    sample, so that all take the same steps.

    Example:
        >>> from trainrig.datasets import shards
        >>> _ = shards.write_samples(({"n": n} for n in range(5)), "numbers.tar")
        >>> odd = shards.Dataset("numbers.tar").filter(lambda sample: sample.n % 2)
        >>> [batch.n for batch in odd.ordered(batch_size=8)]
        [[1, 3]]
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | None = None,
        metadata_url: str | None = None,
        *,
        url: str | os.PathLike[str] | None = None,
    ) -> None:
        given = [place for place in (source, url) if place is not None]
        if len(given) != 1:
            raise ConfigError("Give either `source` or `url`: where the shards are.")
        self._shards = _Shards(as_location(given[0]))
        self.url, self.metadata_url = str(self._shards.location), metadata_url
        self.content_metadata: Any = None
        self._steps: tuple[tuple[bool, Callable[[Any], Any]], ...] = ()
        """Whether each is a filter, and its function."""
        self._viewed_as: Any = None

    @classmethod
    def of_files(cls, sample_type: Any, url: str, paths: Sequence[Path]) -> "Dataset[Any]":
        """Open exactly `paths`, without reading their names as patterns."""
        dataset = cls[sample_type](url)  # type: ignore[index]
        dataset._shards.paths = list(paths)
        return dataset

    @property
    def sample_type(self) -> Any:
        return self._viewed_as or self._stored_type

    @property
    def batch_type(self) -> Any:
        return SampleBatch[self.sample_type]  # type: ignore[name-defined]

    @property
    def schema(self) -> dict[str, Any]:
        """Each field's annotation. Without a type, the classes of the first sample's values."""
        if self.sample_type is not DictSample:
            return dict(annotations_of(self.sample_type))
        return {n: type(v) for sample in self.head(1) for n, v in values_of(sample).items()}

    @property
    def column_names(self) -> list[str]:
        return list(self.schema)

    def list_shards(self) -> list[str]:
        return [str(path) for path in self._shards.paths]

    def describe(self) -> dict[str, Any]:
        shards = self.list_shards()
        return {
            "sample_type": self.sample_type.__name__,
            "fields": self.schema,
            "num_shards": len(shards),
            "shards": shards,
            "url": self.url,
            "metadata": None,
        }

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[T]:
        return iter(self.ordered())

    def __repr__(self) -> str:
        return f"Dataset[{self.sample_type.__name__}]({self.url!r})"

    def ordered(
        self, batch_size: int | None = None, *, rank: int = 0, world_size: int = 1
    ) -> Stream:
        """Return the samples, or batches of them, in written order. The last batch may be short."""
        return self._stream(batch_size=batch_size, rank=rank, world_size=world_size)

    def shuffled(
        self,
        buffer_shards: int = 100,
        buffer_samples: int = 10_000,
        batch_size: int | None = None,
        *,
        seed: int | None = None,
        epoch: int = 0,
        shuffle_block: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> Stream:
        """Return every sample once, in an order that `seed` and `epoch` decide.

        Without a seed, each call and each pass has a new order. With one, `set_epoch(n)` on the
        result changes it. The shuffle covers the whole data set, so the two buffer sizes have no
        effect. With `shuffle_block`, runs of that many neighbours stay together, for slow disks.
        """
        return self._stream(
            batch_size=batch_size,
            shuffle=True,
            seed=seed,
            shuffle_block=shuffle_block,
            epochs=EpochCounter(epoch),
            rank=rank,
            world_size=world_size,
        )

    def head(self, n: int = 5) -> list[T]:
        """The first `n` samples. Only the shards that hold them are opened."""
        indexes = (Index.of_shard(path, list_shard(path)) for path in self._shards.paths)
        if "index" in vars(self._shards):
            indexes = (index for index in [self._shards.index])
        found = (pair for index in indexes for pair in self._read(np.arange(len(index)), index))
        return [sample for _, sample in itertools.islice(found, n)]

    def get(self, key: str) -> T:
        position = self._shards.index.find(str(key))
        for sample in () if position is None else self._samples(np.array([position])):
            return sample
        raise SampleKeyError(f"No sample of {self.url} has the key '{key}'.")

    def select(self, indices: Iterable[int]) -> list[T]:
        wanted = [operator.index(index) for index in indices]
        for index in wanted:
            if not 0 <= index < len(self):
                raise SampleIndexError(f"There is no {index} among {counted(len(self), 'sample')}.")
        return list(self._samples(self._positions[np.array(wanted, int)]))

    def filter(self, predicate: Callable[[T], Any]) -> "Dataset[T]":
        return self._with_step(predicate, is_filter=True)

    def map(self, fn: Callable[[T], Any]) -> "Dataset[Any]":
        return self._with_step(fn, is_filter=False)

    def as_type(self, other: type[Other]) -> "Dataset[Other]":
        """View the samples as another type, which takes the fields that it declares."""
        builder(typing.cast(type, other))  # Refuses what is no sample type.
        view = self._with_step(partial(convert, other), is_filter=False)
        view._viewed_as = other
        return view

    def to_dict(self, limit: int | None = None) -> dict[str, list[Any]]:
        rows = [
            values_of(sample) for sample in (self.ordered() if limit is None else self.head(limit))
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names}

    def to_pandas(self, limit: int | None = None) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame({n: pd.Series(v) for n, v in self.to_dict(limit).items()})

    def query(self, where: Callable[["pd.DataFrame"], Any]) -> list[SampleLocation]:
        """Locate the samples for which `where`, given a DataFrame of their scalars, is true.

        The table is made from the shards, so manifests may be absent or wrong.
        """
        index = self._shards.index
        return _locate_matches(index, self._read(np.arange(len(index)), index), where)

    @property
    def _stored_type(self) -> Any:
        # `Dataset[T](...)` sets this attribute once `__init__` has returned.
        return next(iter(typing.get_args(vars(self).get("__orig_class__"))), DictSample)

    @property
    def _is_filtered(self) -> bool:
        return any(is_filter for is_filter, _ in self._steps)

    @cached_property
    def _positions(self) -> np.ndarray:
        """The positions of the samples that pass the filters. Finding them takes one pass."""
        index = self._shards.index
        every = np.arange(len(index))
        if not self._is_filtered:
            return every
        return np.fromiter((position for position, _ in self._read(every, index)), int)

    def _with_step(self, step: Callable[[Any], Any], *, is_filter: bool) -> "Dataset[Any]":
        view = copy.copy(self)
        vars(view).pop("_positions", None)
        view._steps = (*self._steps, (is_filter, step))
        return view

    def _stream(self, **options: Any) -> Stream:
        count = len(self._shards.index)  # Indexed here, so that no worker has to.
        return Stream(self._samples, count, self._is_filtered, **options)

    def _samples(self, positions: np.ndarray) -> Iterator[Any]:
        return map(operator.itemgetter(1), self._read(positions, self._shards.index))

    def _read(self, positions: np.ndarray, index: Index) -> Iterator[tuple[int, Any]]:
        build = builder(self._stored_type)
        for position, packed in index.read(positions):
            try:
                sample = build(unpack(packed))
            except (DamagedRecordError, SampleTypeError) as error:
                raise type(error)(f"{index.locate(position)}: {error}") from error
            for is_filter, step in self._steps:
                if not is_filter:
                    sample = step(sample)
                elif not step(sample):
                    break
            else:
                yield position, sample


def _locate_matches(
    index: Index, samples: Iterable[tuple[int, Any]], where: Callable[[Any], Any]
) -> list[SampleLocation]:
    """Locate the (position, sample) pairs that `where`, given their scalars' table, selects."""
    import pandas as pd

    positions, rows = [], []
    for position, sample in samples:
        values = values_of(sample).items()
        rows.append({n: v for n, v in values if not isinstance(v, np.ndarray | bytes | dict)})
        positions.append(position)
    if not rows:
        return []
    table = pd.DataFrame(rows).assign(
        __key__=[index.key(position) for position in positions],
        __offset__=index.offsets[positions],
        __size__=index.sizes[positions],
    )
    return [
        SampleLocation(index.paths[index.shards[at]].stem, index.key(at), int(index.offsets[at]))
        for at in np.array(positions)[table.loc[where(table)].index]
    ]
