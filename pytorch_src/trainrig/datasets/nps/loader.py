"""`NPSDataLoader` and `NPSDataset`, with the arguments that they have in nps-sro-ml."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainrig.data import Batch, Loader, Record, Source
from trainrig.data.batch import Gathered
from trainrig.data.location import given_or_demo
from trainrig.datasets.nps import demo, graphs
from trainrig.datasets.nps.graphs import TorchGraphBatch, has_pyg, pyg_batch, torch_batch
from trainrig.datasets.nps.source import FEATURES, Events, NoEventsError, NpyEvents, TorchEvents
from trainrig.errors import ConfigError, DamagedRecordError
from trainrig.formatting import counted, listed, suggestion
from trainrig.tasks.condensation import NCOLS, NROWS, NTIME
from trainrig.terminal import log

GRAPH_FIELDS = ("x", "pos", "y", "cluster_type", "edge_index", "edge_attr")

_FOR_VALIDATION = ("batch_size", "shuffle", "num_workers", "use_torch_loader")


class NPSDataset:
    """A map-style dataset of the valid events in `paths` or `data_dir`, each an unscaled `Data`.

    `source` is `npy` or `torch`. For `npy`, `feature_mode` chooses whether `x` holds a `waveform`
    (N, 110) or a `hit` (N, 2), and `labelled=False` reads events that have no truth files. Each key
    of `metadata` becomes an attribute, with `_` appended. Without PyG, an event is a
    `TorchGraphBatch` of one.
    """

    NCOLS, NROWS, NTIME = NCOLS, NROWS, NTIME

    def __init__(
        self,
        source: str = "npy",
        paths: Sequence[str | Path] | None = None,
        data_dir: str | Path | None = None,
        logger: logging.Logger | None = None,
        max_files: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        feature_mode: str = "waveform",
        labelled: bool = True,
        **unused: Any,
    ) -> None:
        self.source, self.feature_mode, self.logger = source, feature_mode, logger or log
        _require_choice("source", source, ("npy", "torch"))
        _require_choice("feature_mode", feature_mode, FEATURES)
        if max_files is not None and max_files < 1:
            raise ConfigError(f"got {max_files}, but expected 1 or more.", _key("max_files"))
        where = [paths] if isinstance(paths, str | Path) else paths, data_dir, max_files
        self.events: Events = (
            NpyEvents(*where, feature_mode=feature_mode, labelled=labelled)
            if source == "npy"
            else TorchEvents(*where)
        )
        self._valid = np.flatnonzero(self.events.present())
        self.metadata = {"ncols": NCOLS, "nrows": NROWS, "nsamples": NTIME, **(metadata or {})}
        for key, value in self.metadata.items():
            setattr(self, f"{key.removesuffix('_')}_", value)
        self._warn(unused)

    @property
    def paths(self) -> list[Path]:
        return [Path(self.events.paths[index]) for index in self._valid]

    def __len__(self) -> int:
        return len(self._valid)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: int) -> Any:
        import torch

        index = int(self._valid[position])
        try:
            graph = self.events.graph(index)
        except DamagedRecordError as damage:
            raise DamagedRecordError(f"{self.events.locate(index)}: {damage}") from damage
        tensors: dict[str, Any] = {
            name: torch.from_numpy(values.T.copy() if name == "edge_index" else values)
            for name, values in graph.items()
        }
        if not has_pyg():
            return TorchGraphBatch(ids=[self.events.ids[index].item()], **tensors)
        from torch_geometric.data import Data

        return Data(**tensors)

    def _warn(self, unused: Collection[str]) -> None:
        for name in unused:
            self.logger.warning(f"The argument '{name}' has no effect on NPSDataset.")
        if lacking := self.events.lacking:
            self.logger.warning(
                f"Skipped {counted(len(lacking), 'incomplete event')}. The first: "
                f"{self.events.describe_lacking(min(lacking))}."
            )
        if self.source == "npy" and self.feature_mode == "waveform":
            self.logger.warning(
                "waveforms.npy names no blocks, so its rows may not be those of the labels, even "
                "where there are as many. With feature_mode=hit they are."
            )


class GivenGraphs(Source):
    """A source over any sequence of graphs, such as a `Subset`. They are read anew each epoch."""

    noun = "event"

    def __init__(self, dataset: Any) -> None:
        if not len(dataset):
            raise NoEventsError("The dataset holds no event.")
        self.dataset, self.ids = dataset, np.arange(len(dataset))
        self.fields = graphs.fields_like(self._arrays(0))
        if "x" not in self.fields:
            raise ConfigError("its items should be graphs that have `x`.", _key("dataset"))

    def read(self, index: int, names: Collection[str]) -> Record:
        return graphs.as_graph(self._arrays(index), self.fields, {})

    def _arrays(self, index: int) -> dict[str, np.ndarray]:
        graph = self.dataset[index]
        held = {name: getattr(graph, name, None) for name in GRAPH_FIELDS}
        return {name: np.asarray(values) for name, values in held.items() if values is not None}


def _require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(f"there is no {name} '{value}'. {suggestion(value, choices)}", _key(name))


def _key(name: str) -> str:
    return f"data_loader.args.{name}"


class SplitError(ConfigError, AssertionError):
    """The validation split is out of range. It is an `AssertionError` too, as in nps-sro-ml."""


class NPSDataLoader(Loader):
    """Gives batches of event graphs, unscaled. Each pass over it is a new epoch, in a new order.

    Args:
        dataset: An `NPSDataset`. Without one, the arguments from `source` to `labelled` build it.
        validation_split: A fraction or a count: the first of `RandomState(0).permutation(n)`.
        num_workers: The processes that pack events into the cache. They make batches only with
            `augment` or without the cache.
        use_torch_loader: Yield `TorchGraphBatch`, as without PyG, in place of PyG's `Batch`.
        source: `npy` for a folder for each event, or `torch` for `.pt` files.
        feature_mode: Whether `x` holds a `waveform` or a `hit`.
        paths: A list of events, in order. It wins over `data_dir`.
        data_dir: The folder of events.
        logger: Where warnings go.
        max_files: How many valid events to take. The default is all.
        metadata: Attributes for the dataset, each of which gets `_` appended.
        labelled: If false, an event needs only its features and `geometry.npy`.
        find_data: With no location, read `./data` if it exists, and else synthetic demo data.
        **options: The options of every loader, as are `shuffle` and `batch_size`.

    Example:
        >>> from trainrig.datasets.nps import NPSDataLoader
        >>> loader = NPSDataLoader(data_dir="events", feature_mode="hit", validation_split=0.2)
        >>> batch = next(iter(loader.split_validation(batch_size=256)))
        >>> len(batch.ids), batch.x.shape[1], batch.pos.shape[1]
        (4, 2, 2)
    """

    NCOLS, NROWS, NTIME = NCOLS, NROWS, NTIME
    tied_to_data = ("paths", "max_files")

    def __init__(
        self,
        dataset: Any = None,
        shuffle: bool = True,
        batch_size: int = 32,
        validation_split: Any = 0.0,
        num_workers: int = 1,
        use_torch_loader: bool = False,
        *,
        source: str = "npy",
        feature_mode: str = "waveform",
        paths: Sequence[str | Path] | None = None,
        data_dir: str | Path | None = None,
        logger: logging.Logger | None = None,
        max_files: int | None = None,
        metadata: dict[str, Any] | None = None,
        labelled: bool = True,
        find_data: bool = False,
        **options: Any,
    ) -> None:
        if dataset is None:
            if paths is None and (find_data or data_dir is not None):
                data_dir = given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo)
            reading: dict[str, Any] = {"feature_mode": feature_mode, "labelled": labelled}
            dataset = NPSDataset(source, paths, data_dir, logger, max_files, metadata, **reading)
        self.dataset, self._has_paths, self._has_run = dataset, paths is not None, False
        self._choose_collation(use_torch_loader)
        try:
            super().__init__(
                dataset.events if isinstance(dataset, NPSDataset) else GivenGraphs(dataset),
                shuffle=shuffle,
                batch_size=batch_size,
                validation_split=validation_split,
                num_workers=num_workers,
                **options,
            )
            # Upstream refuses a split at once. An inference may be of fewer events than it names.
            if not self.options.target_names:
                self.assigned  # noqa: B018
        except ConfigError as error:
            if str(error.key).endswith(".validation_split"):
                raise SplitError(str(error).partition(": ")[2], error.key) from None
            raise

    @staticmethod
    def collate(ids: Sequence[int | str], gathered: Gathered) -> Batch:
        return torch_batch(ids, gathered)

    def places(self) -> dict[str, Any]:
        return super().places() | self.args_for_other_data()

    def args_for_other_data(self) -> dict[str, Any]:
        return {"paths": list(self.dataset.events.paths)} if self._has_paths else {}

    def gains_from_workers(self) -> bool:
        """Use workers only where they save more than it costs to send a batch between processes."""
        return bool(self.options.augment) or not self.records.is_packed

    def __iter__(self) -> Iterator[Batch]:
        # Scripts written for a torch DataLoader never call `set_epoch`.
        self.epoch += self._has_run
        self._has_run = True
        return super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._has_run = False

    @property
    def batch_size(self) -> int:
        return self.options.batch_size

    def split_validation(self, **changes: Any) -> Self | None:
        """Return a loader over the validation events, or None. `changes` replace its arguments."""
        if others := sorted(changes.keys() - set(_FOR_VALIDATION)):
            raise ConfigError(
                f"split_validation takes {listed(_FOR_VALIDATION)}; not {listed(others)}."
            )
        if (loader := super().split_validation()) is None:
            return None
        loader._choose_collation(changes.pop("use_torch_loader", self.use_torch_loader))
        loader.options, loader._workers = self.Options.parse(dict(loader.options) | changes), None
        return loader

    def get_train_size(self) -> int:
        return len(self.splits["train"])

    def get_val_size(self) -> int:
        return len(self.splits["val"])

    def _choose_collation(self, use_torch_loader: bool) -> None:
        self.use_torch_loader = use_torch_loader
        is_plain = use_torch_loader or not has_pyg()
        self.collate = torch_batch if is_plain else pyg_batch  # type: ignore[method-assign]
