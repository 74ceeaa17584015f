"""From the body of a request to the body of its answer. No HTTP is spoken here."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainrig.errors import DataError
from trainrig.formatting import counted, listed
from trainrig.predictor import Predictor
from trainrig.predictor.predictor import predict_raw

ID = "id"
SYNTHETIC = "The model was trained on synthetic data, and knows nothing of real data."


class Refusal(Exception):
    """A request that gets an HTTP `status` and a message, and no prediction."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Answerer:
    """Predicts for the records of a request, as `Predictor.predict` and `infer.py` do."""

    def __init__(self, predictor: Predictor, max_records: int) -> None:
        self.predictor, self.max_records = predictor, max_records
        self.cautions = [SYNTHETIC] * predictor.about["synthetic"] + predictor.cautions()

    def __call__(self, body: bytes) -> bytes:
        records = self._records_in(body)
        try:
            answer = self.answer(records)
        except DataError as error:
            raise Refusal(422, str(error)) from None
        return json.dumps(answer, allow_nan=False).encode()

    def answer(self, records: Sequence[dict[str, Any]]) -> dict[str, Any]:
        outputs, warnings = predict_raw(self.predictor, records)
        columns = {ID: [record.get(ID, place) for place, record in enumerate(records)]}
        columns |= {name: _as_json(values) for name, values in outputs.items()}
        # A mistyped name of an optional field would otherwise just leave its outputs away.
        if unused := sorted({ID}.union(*records) - {ID, *self.predictor.recipe.raw}):
            warnings = [*warnings, f"The model does not use {listed(n[:80] for n in unused)}."]
        rows = zip(*columns.values(), strict=True)
        predictions = [dict(zip(columns, row, strict=True)) for row in rows]
        return {"predictions": predictions, "warnings": [*self.cautions, *warnings]}

    def _records_in(self, body: bytes) -> list[dict[str, Any]]:
        try:
            request = json.loads(body)
        except RecursionError:
            raise Refusal(400, "The body is nested too deeply.") from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}.") from None
        records = request.get("records") if isinstance(request, dict) else None
        if not isinstance(records, list) or len(request) > 1:
            raise Refusal(422, 'The body must be {"records": [{...}, ...]}, with no other key.')
        if len(records) > self.max_records:
            found = counted(len(records), "record")
            raise Refusal(413, f"The request has {found}, and the limit is {self.max_records:,}.")
        for place, record in enumerate(records):
            if not isinstance(record, dict):
                raise Refusal(422, f"Record {place}: it must be an object with a key per field.")
            if not isinstance(record.get(ID, place), str | int):
                raise Refusal(422, f"Record {place}: '{ID}' must be text or a whole number.")
        return records


def _as_json(values: np.ndarray) -> list[Any]:
    """A value for each record. NaN becomes null, and a scalar has the digits of predictions.csv."""
    if values.dtype == object:
        return [_as_json(own) if isinstance(own, np.ndarray) else own for own in values]
    if values.dtype.kind != "f":
        return values.tolist()
    if values.ndim == 1:
        return [float(str(value)) if math.isfinite(value) else None for value in values]
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
