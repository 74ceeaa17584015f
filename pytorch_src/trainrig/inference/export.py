"""A Predictor as an ONNX graph, with its scaling inside."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from trainrig.data import Field, FieldBatch
from trainrig.data.batch import to_numpy
from trainrig.errors import RunError
from trainrig.io.files import write_bytes
from trainrig.predictor import Predictor
from trainrig.predictor.scaling import SCALED
from trainrig.tasks.base import Task

EXPORT_VERSION = 1
GRAPH_OF_NODE = Field("batch", "int64", (None,), "node")
"""Which record of the batch each node belongs to, counted from 0."""
NODES_OF_EXAMPLE = 11
TOLERANCE = 1e-4
"""Of each output's largest value."""


def export(predictor: Predictor, path: Path) -> dict[str, Any]:
    """Write the graph once onnxruntime agrees with `predictor`, and return its description."""
    graph, task = _Graph(predictor).eval(), predictor.task
    if type(task).graph_outputs is Task.graph_outputs:
        raise RunError(f"A model with the task {type(task).__name__} cannot be exported to ONNX.")
    example, _ = _example(predictor, graph.fields, records=3)
    with torch.no_grad():
        outputs = list(graph.outputs(*example.values()))
    model = _trace(graph, example, outputs)
    description = _describe(predictor, graph.fields, outputs)
    model.metadata_props.add(key="trainrig", value=json.dumps(description))
    content = model.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    used = [entry.name for entry in session.get_inputs()]
    worst = 0.0
    for records in (1, 7):
        inputs, batch = _example(predictor, graph.fields, records)
        with torch.no_grad():
            expected = task.graph_outputs(predictor(batch), batch)
        found = session.run(outputs, {name: inputs[name].numpy() for name in used})
        for values, reference in zip(found, map(to_numpy, expected.values()), strict=True):
            worst = np.max(
                [worst, np.abs(values - reference).max() / (np.abs(reference).max() or 1)]
            )
    if not worst <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the model by {worst:.2g}, so it is not written."
        )
    write_bytes(path, content)
    return description | {"difference": float(worst)}


class _Graph(nn.Module):
    """The Predictor's own forward pass, on plain tensors. A category comes as its code."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor
        recipe = predictor.recipe
        inputs = [recipe.fields[name] for name in recipe.inputs]
        self.fields = [*inputs, *(recipe.fields[field.mask] for field in inputs if field.mask)]
        if any(field.level == "node" for field in inputs):
            self.fields.append(GRAPH_OF_NODE)

    def outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        values = {
            (SCALED if _categories(self.predictor, field) else "") + field.name: tensor
            for field, tensor in zip(self.fields, tensors, strict=True)
        }
        batch = FieldBatch((), values)
        return self.predictor.task.graph_outputs(self.predictor(batch), batch)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*tensors).values())


def _trace(graph: _Graph, example: dict[str, Tensor], outputs: list[str]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                tuple(example.values()),
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=(
                    tuple(
                        {0: "nodes" if GRAPH_OF_NODE in graph.fields else "batch"} for _ in example
                    ),
                ),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        name = type(graph.predictor.model).__name__
        raise RunError(f"PyTorch cannot export {name} to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def _categories(predictor: Predictor, field: Field) -> Any:
    return field.name in predictor.recipe.inputs and predictor.scaling.categories(field.name)


def _example(
    predictor: Predictor, fields: list[Field], records: int
) -> tuple[dict[str, Tensor], FieldBatch]:
    """Random records within the training range: as the graph takes them, and as a batch."""
    random = np.random.RandomState(records)
    inputs: dict[str, np.ndarray] = {}
    raw = {}
    for field in fields:
        shape = (records, *(size or 1 for size in field.shape))
        if field.level == "node":
            shape = (records * NODES_OF_EXAMPLE, *shape[2:])
        if field is GRAPH_OF_NODE:
            inputs[field.name] = np.sort(random.randint(records, size=shape))
        elif categories := _categories(predictor, field):
            inputs[field.name] = random.randint(len(categories), size=records)
            raw[field.name] = np.array(categories)[inputs[field.name]]
        elif field.name in predictor.recipe.inputs:
            known = predictor.ranges.get(field.name, {"low": [0], "high": [1]})
            low, high = np.nan_to_num([known["low"], known["high"]])
            values = random.uniform(low, high, shape)
            inputs[field.name] = values.astype("f4" if field.dtype == "float32" else "f8")
        else:
            inputs[field.name] = random.rand(*shape) < 0.8
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    return tensors, FieldBatch(range(records), tensors | raw)


def _describe(predictor: Predictor, fields: list[Field], outputs: list[str]) -> dict[str, Any]:
    recipe = predictor.recipe
    needed = recipe.needs(recipe.inputs) | set(recipe.inputs)
    transforms = [type(t).__name__ for t in recipe.build_transforms() if needed & set(t.writes)]
    fitting = "Padding, with a mask, of" if recipe.padded else "Resampling of"
    return {
        "format_version": EXPORT_VERSION,
        "synthetic": predictor.about["synthetic"],
        "inputs": {
            field.name: {
                "shape": ["nodes", *field.shape[1:]]
                if field.level == "node"
                else ["batch", *field.shape],
                "channels": field.channels,
                "units": field.units,
                "categories": _categories(predictor, field) or None,
            }
            for field in fields
        },
        "outputs": outputs,
        "classes": next(filter(None, map(predictor.scaling.categories, recipe.targets)), None),
        "outside": [
            *(f"The transform {name}" for name in transforms),
            *(
                f"{fitting} '{n}' to {k} rows"
                for n, k in recipe.lengths.items()
                if n in recipe.inputs
            ),
            *(
                f"Coding '{f.name}' by its place in the categories"
                for f in fields
                if _categories(predictor, f)
            ),
            *predictor.task.outside_the_graph,
        ],
    }
