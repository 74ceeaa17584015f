"""The JSON that the server takes and gives: answers to requests, and a description of the model."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainrig.data import Field
from trainrig.data.field import TEXT
from trainrig.errors import DataError
from trainrig.formatting import counted, listed
from trainrig.predictor import Predictor
from trainrig.predictor.predictor import predict_raw
from trainrig.scalers import OpenCategoryScaler

ID = "id"
SYNTHETIC = "The model was trained on synthetic data, and knows nothing of real data."
EXAMPLE_ROWS, LONGEST_EXAMPLE = 4, 50_000
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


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
        """Turn the body of a request into that of its answer. Raises `Refusal`."""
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
    """Return each record's value, with the digits of predictions.csv. An empty cell is null."""
    if values.dtype == object:
        return [_as_json(own) if isinstance(own, np.ndarray) else own for own in values]
    if values.dtype.kind != "f":
        return values.tolist()
    if values.ndim == 1:
        return [float(str(value)) if math.isfinite(value) else None for value in values]
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]


def describe_model(predictor: Predictor, digest: str) -> dict[str, Any]:
    """Return the answer of `/model`: the raw fields that a record holds, and the targets."""
    recipe, scaling = predictor.recipe, predictor.scaling
    required = recipe.needs(recipe.inputs)
    return {
        "digest": digest,
        "model": predictor.specs["model"].type,
        "task": predictor.specs["task"].type,
        "synthetic": predictor.about["synthetic"],
        "fields": {
            name: {
                "required": name in required,
                "type": "date" if field.is_date else field.dtype,
                "shape": list(field.shape),
                "channels": list(field.channels),
                "units": [] if field.is_date else list(field.units),
                "categories": scaling.categories(name) if name in scaling.by_name else None,
            }
            for name, field in recipe.raw.items()
        },
        "targets": {
            name: {
                "shape": list(field.shape),
                "channels": list(field.channels),
                "units": list(field.units),
                "categories": scaling.categories(name),
            }
            for name in recipe.targets
            for field in [recipe.fields[name]]
        },
    }


def example_exchange(answerer: Answerer) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return a request made up from the training ranges and its answer, if the model takes it."""
    predictor = answerer.predictor
    recipe = predictor.recipe
    required = recipe.needs(recipe.inputs)
    fields = [field for name, field in recipe.raw.items() if name in required]
    if any(field.level not in ("record", "row") or len(field.shape) > 2 for field in fields):
        return None
    record = {field.name: _example(predictor, field) for field in fields}
    try:
        is_short = len(json.dumps(record)) <= LONGEST_EXAMPLE
        return {"records": [record]} if is_short else {}, answerer.answer([record])
    except DataError:
        return None


def request_schema(predictor: Predictor, max_records: int) -> dict[str, Any]:
    """Return the JSON Schema of a request to `/predict`."""
    recipe = predictor.recipe
    properties = {name: _field_schema(predictor, field) for name, field in recipe.raw.items()}
    label = {"type": ["string", "integer"], "description": "Comes back with the prediction."}
    record = _object({ID: label} | properties, sorted(recipe.needs(recipe.inputs)))
    records = {"type": "array", "items": record, "minItems": 1, "maxItems": max_records}
    return _object({"records": records}, ["records"])


def response_schema(example: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON Schema of an answer, from one prediction. Targets may add further outputs."""
    outputs = {
        name: {"type": JSON_TYPES[type(value)]} if value is not None and name != ID else {}
        for name, value in example.items()
    }
    predictions = _object(outputs, []) | {"description": "With the names of predictions.csv."}
    lists = {"predictions": predictions, "warnings": {"type": "string"}}
    return _object({k: {"type": "array", "items": v} for k, v in lists.items()}, list(lists))


def _field_schema(predictor: Predictor, field: Field) -> dict[str, Any]:
    scaler = predictor.scaling.by_name.get(field.name)
    if field.is_date:
        return {"type": "string", "description": "A date, such as 2024-03-14 or 2024-03-14T08:30."}
    kind = {TEXT: "string", "bool": "boolean"}.get(field.dtype, "number")
    if scaler and (categories := predictor.scaling.categories(field.name)) and not field.shape:
        key = "examples" if isinstance(scaler, OpenCategoryScaler) else "enum"
        return {"type": kind, key: list(categories)}
    if not field.channels:
        return _array(kind, field.shape, field.unit)
    channels = {
        name: _array(kind, field.shape[:-1], field.unit_of(place))
        for place, name in enumerate(field.channels)
    }
    return _object(channels, list(channels))


def _array(kind: str, shape: tuple[int | None, ...], unit: str) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": kind}
    for size in reversed(shape):
        sized = {"minItems": size, "maxItems": size} if size else {}
        schema = {"type": "array", "items": schema, **sized}
    return schema | ({"description": f"In {unit}."} if unit else {})


def _object(properties: Mapping[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": dict(properties), "required": required}


def _example(predictor: Predictor, field: Field) -> Any:
    if field.name in predictor.scaling.by_name and (
        known := predictor.scaling.categories(field.name)
    ):
        return known[0]
    if field.is_date:
        return "2024-03-14"
    if field.dtype in (TEXT, "bool"):
        filler = "text" if field.dtype == TEXT else True
        return np.full([size or EXAMPLE_ROWS for size in field.shape], filler).tolist()
    prepared = predictor.recipe.fields.get(field.name)
    trained = predictor.ranges.get(field.name)
    ends = {}
    if prepared and trained:
        pairs = np.nan_to_num([trained["low"], trained["high"]]).T
        ends = dict(zip(prepared.channel_names, pairs, strict=False))
    rows = EXAMPLE_ROWS
    if prepared and prepared.extent and (spans := predictor.recipe.spans.get(field.name)):
        # The model refuses a curve that is far shorter than those in training.
        axis = predictor.recipe.fields[prepared.extent].channels[1].removeprefix("first ")
        if axis in field.channels:
            ends[axis] = np.array([0, spans[0] * (rows + 1) / (rows - 1)])
        else:
            rate = predictor.specs["data_loader"].args.get("sample_rate") or 1
            rows = math.ceil(spans[0] * rate) + 1
    shape = [size or rows for size in field.shape[: -1 if field.channels else None]]

    def values(channel: str) -> Any:
        low, high = ends.get(channel, (0, 1))
        steps = np.linspace(low, high, int(np.prod(shape)) + 2)[1:-1]
        return np.array([float(f"{step:.4g}") for step in steps]).reshape(shape).tolist()

    return {name: values(name) for name in field.channels} or values(field.name)
