"""From raw records to predictions, with the checks and the warnings of an inference."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrig.data import Record
from trainrig.data.field import TEXT, has_volumes
from trainrig.data.plan import in_batches
from trainrig.errors import DataError
from trainrig.predictor.evaluation import decoded, join_outputs
from trainrig.predictor.ranges import RangeWatch
from trainrig.tasks.base import Outputs

if TYPE_CHECKING:
    from trainrig.predictor.predictor import Predictor


def predict_raw(
    predictor: "Predictor", records: Any, batch_size: int = 64
) -> tuple[Outputs, list[str]]:
    """Return the predictions for one raw record or several, and the warnings about their values."""
    prepared = _prepared(predictor, records)
    fields = predictor.recipe.fields
    plan = in_batches(list(range(len(prepared))), 1 if has_volumes(fields) else batch_size)
    batches = (predictor.collate([prepared[place] for place in ids], ids) for ids in plan)
    watch = RangeWatch(predictor.ranges, fields)
    parts = [outputs for _, _, outputs in decoded(predictor, watch.over(batches))]
    names = [name for name in predictor.recipe.inputs if fields[name].dtype == TEXT]
    texts = {name: np.array([str(record[name]) for record in prepared]) for name in names}
    return join_outputs(parts), [*watch.warnings(), *predictor.scaling.unseen_warnings(texts)]


def _prepared(predictor: "Predictor", records: Any) -> list[Record]:
    if isinstance(records, Mapping) or is_dataclass(records):
        records = [records]
    prepared = []
    for position, record in enumerate(records):
        try:
            prepared.append(predictor.prepare(record))
        except DataError as error:
            raise type(error)(f"Record {position}: {error}") from error
    if not prepared:
        raise DataError("There is no record to predict for.")
    if any(record.keys() != prepared[0].keys() for record in prepared):
        raise DataError("Some records have targets and some do not. Predict for them apart.")
    return prepared
