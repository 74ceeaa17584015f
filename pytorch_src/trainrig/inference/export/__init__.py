"""A Predictor as an ONNX file: raw records in, the columns of `predictions.csv` out."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainrig.data import Record
from trainrig.errors import RunError
from trainrig.inference.export.checking import check, example_feed
from trainrig.inference.export.describing import describe
from trainrig.inference.export.graph import Graph, trace
from trainrig.inference.export.inputs import Interface
from trainrig.io.files import write_bytes
from trainrig.predictor import Predictor
from trainrig.tasks.base import Task


def export(
    predictor: Predictor, path: Path, records: Sequence[Record] = (), *, raw: bool = True
) -> dict[str, Any]:
    """Write the graph once onnxruntime agrees with `predictor`, and return its description.

    The check uses the raw `records` and random ones. Without `raw`, the graph takes prepared
    inputs, and has no optional ones.
    """
    task = predictor.task
    if type(task).graph_outputs is Task.graph_outputs:
        raise RunError(f"A model with the task {type(task).__name__} cannot be exported to ONNX.")
    graph = _graph(predictor, raw)
    model = trace(graph, example_feed(predictor, graph.interface))
    description = describe(predictor, graph.interface, [entry.name for entry in model.graph.output])
    model.metadata_props.add(key="trainrig", value=json.dumps(description))
    content = model.SerializeToString()
    agreement = check(content, predictor, graph.interface, records)
    write_bytes(path, content)
    return description | agreement


def _graph(predictor: Predictor, raw: bool) -> Graph:
    """It takes the measured targets too, if the task has further outputs for them."""
    graph, targets = Graph(predictor, Interface.of(predictor, raw=raw)), predictor.recipe.targets
    if not raw or not targets or graph.has_nodes or any(map(predictor.scaling.categories, targets)):
        return graph
    predicted = graph.output_names(example_feed(predictor, graph.interface))
    scoring = Graph(predictor, Interface.of(predictor, targets), predicted)
    scored = scoring.output_names(example_feed(predictor, scoring.interface))
    return graph if scored == predicted else scoring
