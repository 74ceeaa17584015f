"""A Predictor as an ONNX file: raw records in, the columns of `predictions.csv` out."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trainrig.data import Record, Transform
from trainrig.data.field import windowing_of
from trainrig.data.recipe import FitLength
from trainrig.errors import RunError
from trainrig.inference.export.agreement import check, example_feed
from trainrig.inference.export.graph import Graph, trace
from trainrig.inference.export.inputs import Interface, Step
from trainrig.io.files import write_bytes
from trainrig.predictor import Predictor
from trainrig.tasks.hooks import Exportable

EXPORT_VERSION = 2
"""Of the description that the file carries in its metadata."""


def export(
    predictor: Predictor, path: Path, records: Sequence[Record] = (), *, raw: bool = True
) -> dict[str, Any]:
    """Write the graph once onnxruntime agrees with `predictor`, and return its description.

    The check uses the raw `records` and random ones. Without `raw`, the graph takes prepared
    inputs, and has no optional ones.
    """
    task = predictor.task
    if not isinstance(task, Exportable):
        raise RunError(f"A model with the task {type(task).__name__} cannot be exported to ONNX.")
    if (windowing := windowing_of(predictor.recipe.raw.values())) and windowing.baseline:
        raise RunError(
            "A model with data_loader.args.baseline cannot be exported to ONNX, since a graph sees "
            "one window and not the start of its recording. Serve it, or train it without one."
        )
    graph = _graph(predictor, raw)
    model = trace(graph, example_feed(predictor, graph.interface))
    description = _describe(graph, [entry.name for entry in model.graph.output])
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


def _describe(graph: Graph, outputs: list[str]) -> dict[str, Any]:
    predictor, interface = graph.predictor, graph.interface
    inputs, scaling = interface.inputs, predictor.scaling
    coded = [name for name, entry in inputs.items() if entry.categories]
    return {
        "format_version": EXPORT_VERSION,
        "synthetic": predictor.about["synthetic"],
        "inputs": {
            name: {
                "shape": entry.shape,
                "dtype": entry.dtype,
                "channels": entry.field.channels,
                "units": entry.field.units,
                "categories": entry.categories,
                "raw": entry.is_raw,
                "optional": entry.optional,
            }
            for name, entry in inputs.items()
        },
        "outputs": outputs,
        "classes": next(filter(None, map(scaling.categories, predictor.recipe.targets)), None),
        "inside": _in_words(step for route in interface.routes for step in route.steps),
        "outside": [
            *_in_words(interface.outside),
            *(f"Coding '{name}' by its place in the categories" for name in coded),
            *graph.task.outside_the_graph,
        ],
    }


def _in_words(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(_phrase(transform) for transform, _ in steps))


def _phrase(transform: Transform) -> str:
    if not isinstance(transform, FitLength):
        return f"The transform {type(transform).__name__}"
    fitting = "Padding, with a mask, of" if transform.padded else "Resampling of"
    return f"{fitting} '{transform.name}' to {transform.length} rows"
