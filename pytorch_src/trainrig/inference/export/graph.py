"""The Predictor, its transforms included, as one module on plain tensors, and its trace."""

import logging
import warnings
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainrig.data import Field, FieldBatch
from trainrig.data.tensor_ops import for_all, spread
from trainrig.errors import RunError
from trainrig.inference.export import editing
from trainrig.inference.export.inputs import GRAPH_OF_NODE, Interface, Route
from trainrig.predictor import Predictor
from trainrig.predictor.scaling import SCALED

VERDICT = "is_anomaly"


class Graph(nn.Module):
    """Takes a tensor for each input of `interface`, and gives the task's `graph_outputs`.

    A graph cannot refuse a record. For one that `infer.py` would call damaged, numbers come out as
    NaN, text as empty, and the verdict as an anomaly. The outputs in `predicted` need no target.
    """

    def __init__(
        self, predictor: Predictor, interface: Interface, predicted: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.predictor, self.interface, self.predicted = predictor, interface, predicted
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(dict(zip(self.interface.inputs, tensors, strict=True))).values())

    def outputs(self, fed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = {GRAPH_OF_NODE.name: fed[GRAPH_OF_NODE.name]} if self.has_nodes else {}
        of_inputs: list[Tensor] = []
        of_targets: list[Tensor] = []
        for route in self.interface.routes:
            field, prepared = route.field, self._prepare(route, fed)
            if self.predictor.scaling.categories(field.name):
                prepared[SCALED + field.name] = prepared.pop(field.name)
            elif not self.has_nodes:
                is_target = field.name in self.predictor.recipe.targets
                (of_targets if is_target else of_inputs).append(_is_valid(field, prepared))
                # NaN must not reach a sort or an index.
                for name in filter(None, (field.name, field.extent)):
                    prepared[name] = prepared[name].where(prepared[name].isfinite(), 1)
            values |= prepared
        batch = FieldBatch((), values)
        outputs = self.predictor.task.graph_outputs(self.predictor(batch), batch)
        return {
            name: self._guarded(name, output, of_inputs + of_targets * (name not in self.predicted))
            for name, output in outputs.items()
        }

    @property
    def has_nodes(self) -> bool:
        return any(entry.field is GRAPH_OF_NODE for entry in self.interface.inputs.values())

    def output_names(self, feed: Mapping[str, np.ndarray]) -> list[str]:
        with torch.no_grad():
            return list(self.outputs(_tensors(feed)))

    def _prepare(self, route: Route, fed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The route's field, with its mask and extent."""
        field = route.field
        values = {name: fed[source] for name, source in route.sources.items()}
        for transform, fields in route.steps:
            values |= transform.in_graph(values, fields)
        prepared = {name: values[name] for name in (field.name, field.mask, field.extent) if name}
        if route.steps and field.dtype.startswith("float"):
            prepared[field.name] = prepared[field.name].to(getattr(torch, field.dtype))
        if route.prepared:
            is_given = ~for_all(fed[route.prepared[field.name]].isnan())
            for name, source in route.prepared.items():
                prepared[name] = _choose(
                    is_given, fed[source], prepared[name].to(fed[source].dtype)
                )
        return prepared

    def _guarded(self, name: str, output: Tensor, conditions: list[Tensor]) -> Tensor:
        if not conditions:
            return output
        valid = reduce(torch.logical_and, conditions)
        if name == VERDICT:
            return output | ~valid
        if output.is_floating_point():
            return _choose(valid, output, torch.full_like(output, torch.nan))
        labels = self.predictor.task.graph_labels().get(name)
        return output.where(valid, len(labels)) if labels and isinstance(labels[0], str) else output


def trace(graph: Graph, feed: Mapping[str, np.ndarray]) -> Any:
    """Return the ONNX model, with its optional inputs and its labels."""
    inputs, example = list(graph.interface.inputs.values()), _tensors(feed)
    outputs = graph.output_names(feed)
    labels = {k: v for k, v in graph.predictor.task.graph_labels().items() if k in outputs}
    axes = [{n: s for n, s in enumerate(entry.shape) if isinstance(s, str)} for entry in inputs]
    for package in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(package).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                tuple(example[entry.name] for entry in inputs),
                input_names=[editing.inner_name(entry) for entry in inputs],
                output_names=[name + editing.CODE * (name in labels) for name in outputs],
                dynamic_shapes=(tuple(axes),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        name = type(graph.predictor.model).__name__
        raise RunError(f"PyTorch cannot export {name} to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    editing.make_optional(model, inputs)
    editing.look_up_labels(model, labels)
    editing.drop_source_notes(model)
    return model


def _tensors(feed: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in feed.items()}


def _is_valid(field: Field, prepared: Mapping[str, Tensor]) -> Tensor:
    """Whether each record's values are finite wherever they are not masked: (batch,)."""
    finite = prepared[field.name].isfinite()
    is_valid = for_all(finite | ~spread(prepared[field.mask], finite) if field.mask else finite)
    return is_valid & for_all(prepared[field.extent].isfinite()) if field.extent else is_valid


def _choose(by_record: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    condition = spread(by_record, chosen)
    if chosen.dtype == torch.bool:  # onnxruntime's Where takes no booleans.
        return (condition & chosen) | (~condition & other)
    return chosen.where(condition, other)
