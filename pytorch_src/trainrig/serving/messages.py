"""The JSON that the server takes and gives: answers to requests, and a description of the model."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from trainrig.data import Field
from trainrig.data.field import TEXT, windowing_of
from trainrig.data.windows import RECORDING, START
from trainrig.datasets.series.requests import STATE
from trainrig.errors import DataError
from trainrig.formatting import counted, listed
from trainrig.predictor import Predictor
from trainrig.predictor.cells import as_cell
from trainrig.predictor.predictor import predict_raw, predict_stretches
from trainrig.scalers import OpenCategoryScaler

ID = "id"
SYNTHETIC = "The model was trained on synthetic data, and knows nothing of real data."
OFFER_FILE = "To send a table or a curve as its file, post it to /predict?file=NAME."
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

    def answer(
        self, records: Sequence[dict[str, Any]], on_batch: Callable[..., None] | None = None
    ) -> dict[str, Any]:
        """Return the answer as JSON values. `on_batch` is shown each batch and its outputs."""
        predictor, more = self.predictor, {}
        if windowing_of(predictor.recipe.raw.values()):
            outputs, warnings, more["states"] = predict_stretches(predictor, records, 64, on_batch)
            places = zip(outputs.get(RECORDING, ()), outputs.get(START, ()), strict=True)
            ids = [f"{recording}:{start}" for recording, start in places]
        else:
            outputs, warnings = predict_raw(predictor, records, on_batch=on_batch)
            ids = [record.get(ID, place) for place, record in enumerate(records)]
            # A mistyped name of an optional field would otherwise just leave its outputs away.
            if unused := sorted({ID}.union(*records) - {ID, *predictor.recipe.raw}):
                warnings = [*warnings, f"The model does not use {listed(n[:80] for n in unused)}."]
        columns = {ID: ids} | {name: _as_json(values) for name, values in outputs.items()}
        rows = zip(*columns.values(), strict=True)
        predictions = [dict(zip(columns, row, strict=True)) for row in rows]
        return {"predictions": predictions, "warnings": [*self.cautions, *warnings], **more}

    def records_in(self, body: bytes) -> list[dict[str, Any]]:
        """Return the records in the body of a request. Raises `Refusal`."""
        try:
            request = json.loads(body)
        except RecursionError:
            raise Refusal(400, "The body is nested too deeply.") from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}. {OFFER_FILE}") from None
        records = request.get("records") if isinstance(request, dict) else None
        if not isinstance(records, list) or len(request) > 1:
            form = 'The body must be {"records": [{...}, ...]}, with no other key.'
            raise Refusal(422, f"{form} {OFFER_FILE}")
        if len(records) > self.max_records:
            found = counted(len(records), "record")
            raise Refusal(413, f"The request has {found}, and the limit is {self.max_records:,}.")
        for place, record in enumerate(records):
            if not isinstance(record, dict):
                raise Refusal(422, f"Record {place}: it must be an object with a key per field.")
            if not isinstance(record.get(ID, place), str | int):
                raise Refusal(422, f"Record {place}: '{ID}' must be text or a whole number.")
        return records


def as_read(predictor: Predictor, records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the records with each field as the model reads it, which predicts the same.

    A curve becomes an array of (samples, channels), and text the number or the date that it spells.
    """
    raw, args = predictor.recipe.raw, predictor.specs["data_loader"].args
    read = []
    for place, record in enumerate(records):
        try:
            given = predictor.loader_class.as_trained(record, raw, args)
            read.append(record | {n: as_cell(given[n], raw[n], args) for n in raw if n in given})
        except DataError as error:
            raise DataError(f"Record {place}: {error}") from error
    return read


def _as_json(values: np.ndarray) -> list[Any]:
    """Return each record's value, with the digits of predictions.csv. An empty cell is null."""
    if values.dtype == object:
        return [_as_json(own) if isinstance(own, np.ndarray) else own for own in values]
    if values.dtype.kind == "M":
        return np.datetime_as_string(values).tolist()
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
        **({"windows": asdict(cut)} if (cut := windowing_of(recipe.raw.values())) else {}),
        "fields": {
            name: {
                "required": name in required,
                "type": "date" if field.is_date else field.dtype,
                "shape": list(_sent_shape(field)),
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


def example_exchange(answerer: Answerer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a request made up from the training ranges, and its answer.

    Both are empty for fields such as graphs. Raises `DataError` if the model gives no answer.
    """
    predictor = answerer.predictor
    recipe = predictor.recipe
    required = recipe.needs(recipe.inputs)
    fields = [field for name, field in recipe.raw.items() if name in required]
    if any(field.level not in ("record", "row") or len(field.shape) > 2 for field in fields):
        return {}, {}
    record = {field.name: _example(predictor, field) for field in fields}
    answer = answerer.answer([record])
    if answer["predictions"][0].get("anomaly_score", 0) is None:
        raise DataError("Its anomaly_score is NaN or infinite.")
    return {"records": [record]} if len(json.dumps(record)) <= LONGEST_EXAMPLE else {}, answer


def request_schema(predictor: Predictor, max_records: int) -> dict[str, Any]:
    """Return the JSON Schema of a request to `/predict`."""
    recipe = predictor.recipe
    properties = {name: _field_schema(predictor, field) for name, field in recipe.raw.items()}
    label = {"type": ["string", "integer"], "description": "Comes back with the prediction."}
    if windowing_of(recipe.raw.values()):
        advice = "null begins a recording. Each later piece sends what `states` last gave for it."
        properties[STATE] = {"type": ["string", "null"], "description": advice}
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
    lists |= {"states": {"type": "string"}} if RECORDING in example else {}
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
        name: _array(kind, _sent_shape(field)[:-1], field.unit_of(place))
        for place, name in enumerate(field.channels)
    }
    return _object(channels, list(channels))


def _sent_shape(field: Field) -> tuple[int | None, ...]:
    """A model on windows takes a stretch of any length, and cuts it itself."""
    return (None, *field.shape[1:]) if field.windowing else field.shape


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
    if field.windowing:
        rows = max(field.windowing.size, field.windowing.baseline)
    shape = [size or rows for size in _sent_shape(field)[: -1 if field.channels else None]]

    def values(channel: str) -> Any:
        low, high = ends.get(channel, (0, 1))
        steps = np.linspace(low, high, int(np.prod(shape)) + 2)[1:-1]
        return np.array([float(f"{step:.4g}") for step in steps]).reshape(shape).tolist()

    return {name: values(name) for name in field.channels} or values(field.name)
