"""A view as a PyTorch `IterableDataset`, and collate functions for tables of unequal length."""

import multiprocessing
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from trainrig.data import Record
from trainrig.data.batch import collate_fields, require_one_shape
from trainrig.data.plan import SEEDS, EpochCounter, EpochPlan, current_rank, current_worker
from trainrig.data.recipe import pad, resample
from trainrig.data.record_table import Where
from trainrig.datasets.rddac.experiments import (
    DEFAULT_DATA_DIR,
    PathLike,
    select_experiments,
)
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, quoted, suggestion

__all__ = ["DDACSDataset", "RDDACDataset", "pad_collate", "resample_collate"]

SEEDS_APART = 1_000_003

Records = Sequence[Mapping[str, Any]]


class RDDACDataset(IterableDataset[Record]):
    """An `IterableDataset` that yields `{key: array}` for each experiment on disk, as recorded.

    Each worker of each rank takes its own share of the experiments. With `shuffle`, it shuffles
    within that share, by `seed` and the epoch. The other arguments are those of `iter_view`.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> convex = {"geometry": "convex"}
        >>> sum(1 for _ in rddac.RDDACDataset("force-curve", data_dir="rddac", where=convex))
        9
    """

    def __init__(
        self,
        view: str,
        source: PathLike | None = None,
        data_dir: PathLike | None = DEFAULT_DATA_DIR,
        dataset: Any = None,
        sim_ids: Iterable[int] | None = None,
        where: Where | None = None,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        self.view, self.source, self.data_dir, self.where = view, source, data_dir, where
        self.shuffle, self.seed = shuffle, seed
        self._experiments = select_experiments(view, source, data_dir, dataset, sim_ids, where)
        parts = self._experiments.source.view
        if columns := [name for name, part in parts.items() if not part.path]:
            raise ConfigError(
                f"{quoted(columns)} of the view '{view}' is a table column, and "
                f"{type(self).__name__} yields only HDF5 fields. iter_view and RDDACDataLoader "
                "yield both."
            )
        self._field_specs = {name: (part.path, part.index) for name, part in parts.items()}
        self._epochs = EpochCounter()
        self._epochs.share()
        self._ranks_by_process: dict[int | None, tuple[int, int]] = {}

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffled order of the next pass."""
        self._epochs.set(int(epoch) % SEEDS)

    def __iter__(self) -> Iterator[Record]:
        return map(self._experiments.source.read_as_stored, self._share().tolist())

    def __getstate__(self) -> dict[str, Any]:
        # `where` has done its work, and may be a lambda. A spawned worker is in no process
        # group, so it has to be told its parent's rank.
        return vars(self) | {"where": None, "_ranks_by_process": {os.getpid(): self._rank()}}

    @cached_property
    def _sim_ids(self) -> list[int]:
        """The selected ids, on disk or not."""
        return self._experiments.source.ids[self._experiments.selected].tolist()

    @cached_property
    def _h5_index(self) -> dict[int, str]:
        """The zip or loose file of each id on disk, selected or not."""
        source = self._experiments.source
        on_disk = np.flatnonzero(source.present()).tolist()
        return {source.ids[index].item(): str(source.members[index].path) for index in on_disk}

    def _rank(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        parent = multiprocessing.parent_process()
        return current_rank() or self._ranks_by_process.get(parent.pid if parent else 0, (0, 1))

    def _share(self) -> np.ndarray:
        readable = self._experiments.readable
        (rank, ranks), (worker, workers) = self._rank(), current_worker()
        if len(readable) % ranks and not worker:
            warnings.warn(
                f"{counted(len(readable), 'experiment')} do not divide among {ranks} ranks, so "
                "some ranks get one more. Train inside DistributedDataParallel's join(), or use "
                "RDDACDataLoader, which gives all ranks the same number of steps.",
                stacklevel=3,
            )
        # Shares are cut before the shuffle, so they are disjoint even if ranks differ in seed.
        share = readable[rank::ranks][worker::workers]
        seed = (self.seed + SEEDS_APART * (rank * workers + worker)) % SEEDS
        return share[
            EpochPlan(len(share), shuffle=self.shuffle).positions(seed, self._epochs.epoch)
        ]


class DDACSDataset(RDDACDataset):
    """`RDDACDataset` under the name that `ddacs` uses. Its manifest is in its `data_dir`."""


def resample_collate(
    records: Records, length: int = 1000, fields: Collection[str] | None = None
) -> dict[str, Any]:
    """Collate records into tensors by key, with each table interpolated to (batch, length, ...).

    The tables are `fields`, or else all values with two or more axes.

    Example:
        >>> import numpy as np, trainrig.datasets.rddac as rddac
        >>> records = [{"force": np.array([[0.0], [4.0]])}]
        >>> rddac.resample_collate(records, length=3)["force"].tolist()
        [[[0.0], [2.0], [4.0]]]
    """
    columns = _by_key(records)
    for name in _tables(columns, fields):
        if not all(map(len, columns[name])):
            raise DataError(f"A record's '{name}' has no rows to resample.")
        columns[name] = [resample(values, length) for values in columns[name]]
    return _as_tensors(columns)


def pad_collate(
    records: Records, length: int | None = None, fields: Collection[str] | None = None
) -> dict[str, Any]:
    """Collate records into tensors by key, each table cut or zero-padded to (batch, length, ...).

    `<key>_mask`, of shape (batch, length), is False on the padding. `length` defaults to the
    batch's longest record. The tables are `fields`, or else all values with two or more axes.

    Example:
        >>> import numpy as np, trainrig.datasets.rddac as rddac
        >>> batch = rddac.pad_collate([{"force": np.ones((2, 5))}, {"force": np.ones((3, 5))}])
        >>> batch["force_mask"].tolist()
        [[True, True, False], [True, True, True]]
    """
    columns = _by_key(records)
    for name in _tables(columns, fields):
        rows = length or max(map(len, columns[name]))
        columns[f"{name}_mask"] = [np.arange(rows) < len(values) for values in columns[name]]
        columns[name] = [pad(values, rows) for values in columns[name]]
    return _as_tensors(columns)


def _by_key(records: Records) -> dict[str, list[np.ndarray]]:
    return {name: [np.asarray(record[name]) for record in records] for name in records[0]}


def _tables(columns: Mapping[str, list[np.ndarray]], fields: Collection[str] | None) -> list[str]:
    if fields is None:
        return [name for name, values in columns.items() if values[0].ndim > 1]
    if missing := sorted(set(fields) - columns.keys()):
        advice = suggestion(missing[0], columns)
        raise ConfigError(f"the records have no {quoted(missing)}. {advice}", "fields")
    return list(fields)


def _as_tensors(columns: Mapping[str, list[np.ndarray]]) -> dict[str, Any]:
    for name, values in columns.items():
        places = [f"{place} of the batch" for place in range(len(values))]
        advice = "Name it in `fields` to even out axis 0; other axes must agree."
        require_one_shape(name, [array.shape for array in values], places, advice)
    return dict(collate_fields([], {name: np.stack(v) for name, v in columns.items()}).items())
