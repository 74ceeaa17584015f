"""A few raw records of a model's data, to try something out on."""

from contextlib import suppress

import numpy as np

from trainrig.config.schema import InferConfig
from trainrig.data import Record
from trainrig.data.field import dates_as_seconds
from trainrig.errors import DamagedRecordError, TrainrigError
from trainrig.inference.choosing import open_loader
from trainrig.predictor import Predictor

MOST_RECORDS = 32


def sample_records(predictor: Predictor, config: InferConfig) -> list[Record]:
    """Return records spread evenly over `config.data`, or over the training data if at hand."""
    try:
        source = open_loader(config, predictor).source
        present = np.flatnonzero(source.present())
    except (TrainrigError, ModuleNotFoundError):
        if config.data is not None:
            raise
        return []
    columns = [name for name in predictor.recipe.raw if name in source.columns]
    fields = [
        name for name in predictor.recipe.raw if name in source.fields and name not in columns
    ]
    records = []
    places = np.linspace(0, len(present) - 1, min(MOST_RECORDS, len(present))).astype(int)
    for index in present[places].tolist():
        with suppress(DamagedRecordError):
            record = source.read(index, fields) if fields else {}
            records.append(
                record | {name: dates_as_seconds(source.columns[name][index]) for name in columns}
            )
    return records
