"""An inference for a caller in Python: on a path or on data in memory, and with no folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainrig.compute import hardware
from trainrig.compute.ranks import Ranks
from trainrig.compute.signals import StopRequest
from trainrig.config.schema import InferConfig, Overrides
from trainrig.data import Loader
from trainrig.datasets.memory import MemoryTable, as_frame, called_the_data, holds_curves
from trainrig.datasets.series.curves import SIGNAL
from trainrig.datasets.series.loader import SeriesDataLoader
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import ConfigError, DataError
from trainrig.inference import records
from trainrig.inference.run import columns_of, predict_all, training_of, use_hardware, warn_before
from trainrig.monitoring.drift import Drift
from trainrig.predictor import Predictor
from trainrig.predictor.evaluation import Evaluation
from trainrig.runs.folder import DATA_FILE
from trainrig.runs.inventory import account
from trainrig.terminal import log


@dataclass(frozen=True)
class Inference:
    """What a predictor found for a loader's records."""

    predictor: Predictor
    loader: Loader
    found: Evaluation
    drift: Drift | None
    index: pd.Index | None
    """The labels of the caller's rows, if each record is a row of a DataFrame."""

    def as_frame(self) -> pd.DataFrame:
        """Return the columns of `predictions.csv`, in their own types, and any drift in `attrs`."""
        frame = pd.DataFrame(columns_of(self.found.ids, self.found.outputs), self.index)
        frame.attrs = {"drift": self.drift.to_json()} if self.drift else {}
        # pandas refuses to sort or merge by a name that is both a column's and the index's.
        return frame.rename_axis([None if name in frame else name for name in frame.index.names])


def infer_in_memory(
    predictor: Predictor, config: InferConfig, data: Any, scratch: Path
) -> Inference:
    """Predict for `data` as `infer.py` would. Data in memory is saved in `scratch` to be read."""
    for key in config.model_fields_set & {"out", "runs_dir", "report"}:
        raise ConfigError("predictions in Python are returned, and no folder is written.", key)
    trained_on = training_of(config)[0] if data is None or config.split else None
    table, args = None, config.data_loader.args
    if not isinstance(data, str | os.PathLike | None):
        table = _as_table(predictor, data[0] if _is_pair(data) else data, args)
        if _is_pair(data) and predictor.recipe.targets:
            table, _ = table.with_values(data[1], "target", predictor.recipe.targets)
        args = args | ({} if table.lengths is None else {"layout": "long"})
        data = scratch / DATA_FILE
        table.write(data)
    place = None if data is None else os.fspath(data)
    config = config.model_copy(update={"data": place, "data_loader": Overrides(args=args)})

    device = hardware.choose_device(config.trainer.accelerator, Ranks())
    with called_the_data(scratch / DATA_FILE):
        opened = records.open_loader(config, predictor)
        _, loader = records.choose_records(config, predictor, opened, trained_on)
    use_hardware(config, predictor, device, Ranks())
    warn_before(predictor, loader, account(loader))
    found, drift = predict_all(config, predictor.to(device), loader, None, Ranks(), StopRequest())
    if drift and drift.found:
        log.warning(drift.message)
    index = None
    if table is not None and isinstance(loader, TableDataLoader):
        index = table.frame.index[loader.indices]
    return Inference(predictor, loader, found, drift, index)


def _is_pair(data: Any) -> bool:
    return isinstance(data, tuple) and len(data) == 2


def _as_table(predictor: Predictor, data: Any, overrides: dict[str, Any]) -> MemoryTable:
    """Name an array's columns or channels as the model does."""
    recipe, args = predictor.recipe, predictor.specs["data_loader"].args | overrides
    if issubclass(predictor.loader_class, TableDataLoader):
        if holds_curves(data) and np.ndim(data[0]) > 1:
            raise DataError("The model takes a table, which is a 2-D array, and not curves.")
        return MemoryTable.of(np.array(data) if holds_curves(data) else data, recipe.inputs)
    if not issubclass(predictor.loader_class, SeriesDataLoader) or SIGNAL not in recipe.raw:
        raise DataError(
            f"{predictor.loader_class.__name__} reads files, so give their path. For records in "
            "memory, there is trainrig.load_model(run).predict."
        )
    channels = recipe.raw[SIGNAL].channels
    if as_frame(data) is None and not holds_curves(data):
        # It is one curve, unless each of its rows is a curve of the model's one channel.
        is_many = len(channels) == 1 and np.ndim(data) == 2 and np.shape(data)[1] > 1
        data = list(np.asarray(data)) if is_many else [np.asarray(data)]
    return MemoryTable.of(data, channels, args.get("id_column") or "id")
