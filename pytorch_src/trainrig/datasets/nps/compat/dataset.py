"""`NPSDataset`: events one at a time."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Record, Source
from trainrig.datasets.nps import graphs
from trainrig.datasets.nps.batches import TorchGraphBatch, has_pyg
from trainrig.datasets.nps.source import FEATURES, Events, NoEventsError, NpyEvents, TorchEvents
from trainrig.errors import ConfigError, DamagedRecordError
from trainrig.formatting import counted, suggestion
from trainrig.tasks.condensation.detector import NCOLS, NROWS, NTIME
from trainrig.terminal import log

GRAPH_FIELDS = ("x", "pos", "y", "cluster_type", "edge_index", "edge_attr")


class NPSDataset:
    """The valid events of `paths` or `data_dir`, each as a PyG `Data`, with unscaled values.

    `source` is `npy` or `torch`. For `npy`, `feature_mode` chooses whether `x` holds a `waveform`
    (N, 110) or a `hit` (N, 2), and `labelled=False` reads events that have no truth files. Each
    key of `metadata` becomes an attribute, with `_` appended. Without PyG, an event is a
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
    """Any sequence of graphs, such as a `Subset` of a dataset. They are read anew each epoch."""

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
