"""The Predictor as one module on plain tensors, its trace, and what PyTorch cannot export.

That is optional inputs and text, which are added to the ONNX model afterwards.
"""

import logging
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor, nn

from trainrig.data import Field, FieldBatch
from trainrig.data.tensor_ops import for_all, spread
from trainrig.errors import RunError
from trainrig.inference.export.inputs import GRAPH_OF_NODE, Input, Interface, Route
from trainrig.predictor import Predictor
from trainrig.predictor.cells import missing_numbers
from trainrig.predictor.ensemble import MemberBatches
from trainrig.predictor.predictor import PREDICTIONS
from trainrig.predictor.scaling import SCALED
from trainrig.tasks.hooks import Exportable

VERDICT = "is_anomaly"

CODE = "/code"
"""Ends the name of a traced output that is a place in a list of labels."""
ROWS_OF_A_STAND_IN = 2


class Graph(nn.Module):
    """Takes a tensor for each input of `interface`, and gives the task's `graph_outputs`.

    A graph cannot refuse a record. For one that `infer.py` would refuse, numbers come out as NaN,
    text as empty, and the verdict as an anomaly. The outputs in `predicted` need no target.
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
        of_inputs: list[Tensor] = []
        of_targets: list[Tensor] = []
        batches = []
        for interface in self.interface.of_members or [self.interface]:
            values = {GRAPH_OF_NODE.name: fed[GRAPH_OF_NODE.name]} if self.has_nodes else {}
            for route in interface.routes:
                field, prepared = route.field, self._prepare(route, fed)
                if self.predictor.scaling.categories(field.name):
                    codes, name = prepared.pop(field.name), route.sources[field.name]
                    prepared[SCALED + field.name] = _recoded(
                        codes, self.interface.inputs[name], interface.inputs[name]
                    )
                elif not self.has_nodes:
                    is_target = field.name in self.predictor.recipe.targets
                    (of_targets if is_target else of_inputs).append(_is_valid(field, prepared))
                    # NaN must not reach a sort or an index.
                    for name in filter(None, (field.name, field.extent)):
                        prepared[name] = prepared[name].where(prepared[name].isfinite(), 1)
                values |= prepared
            batches.append(FieldBatch((), values))
        batch = MemberBatches(batches) if self.interface.of_members else batches[0]
        outputs = self.predictor.graph_outputs(self.predictor(batch), batch)
        predictions = [v for name, v in outputs.items() if name.startswith(PREDICTIONS)]
        of_inputs += [for_all(v.isfinite()) for v in predictions if v.is_floating_point()]
        return {
            name: self._guarded(name, output, of_inputs + of_targets * (name not in self.predicted))
            for name, output in outputs.items()
        }

    @property
    def task(self) -> Exportable:
        assert isinstance(self.predictor.task, Exportable)
        return self.predictor.task

    @property
    def has_nodes(self) -> bool:
        return any(entry.field is GRAPH_OF_NODE for entry in self.interface.inputs.values())

    def output_names(self, feed: Mapping[str, np.ndarray]) -> list[str]:
        with torch.no_grad():
            return list(self.outputs(_tensors(feed)))

    def _prepare(self, route: Route, fed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The route's field, with its mask and extent."""
        field = route.field
        values = {name: self._given(source, fed) for name, source in route.sources.items()}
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

    def _given(self, name: str, fed: Mapping[str, Tensor]) -> Tensor:
        """Return an input, with NaN for the numbers that stand for an empty cell."""
        entry, values = self.interface.inputs[name], fed[name]
        missing = missing_numbers(entry.field, self.predictor.specs["data_loader"].args)
        if not (missing and entry.is_raw and values.is_floating_point()):
            return values
        is_missing = (values[..., None] == torch.tensor(missing, dtype=values.dtype)).any(dim=-1)
        return values.masked_fill(is_missing, torch.nan)

    def _guarded(self, name: str, output: Tensor, conditions: list[Tensor]) -> Tensor:
        if not conditions:
            return output
        valid = reduce(torch.logical_and, conditions)
        if name == VERDICT:
            return output | ~valid
        if output.is_floating_point():
            return _choose(valid, output, torch.full_like(output, torch.nan))
        labels = self.task.graph_labels().get(name)
        return output.where(valid, len(labels)) if labels and isinstance(labels[0], str) else output


def trace(graph: Graph, feed: Mapping[str, np.ndarray]) -> Any:
    """Return the ONNX model, with its optional inputs and its labels."""
    inputs, example = list(graph.interface.inputs.values()), _tensors(feed)
    outputs = graph.output_names(feed)
    labels = {k: v for k, v in graph.task.graph_labels().items() if k in outputs}
    axes = [{n: s for n, s in enumerate(entry.shape) if isinstance(s, str)} for entry in inputs]
    for package in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(package).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                tuple(example[entry.name] for entry in inputs),
                input_names=[inner_name(entry) for entry in inputs],
                output_names=[name + CODE * (name in labels) for name in outputs],
                dynamic_shapes=(tuple(axes),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        name = type(graph.predictor.model).__name__
        raise RunError(f"PyTorch cannot export {name} to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    make_optional(model, inputs)
    look_up_labels(model, labels)
    drop_source_notes(model)
    return model


def _tensors(feed: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in feed.items()}


def _recoded(codes: Tensor, fed: Input, own: Input) -> Tensor:
    """Turn places among the graph's categories into those among one member's, or -1."""
    if fed.categories == own.categories:
        return codes
    places = {category: place for place, category in enumerate(own.categories or ())}
    return torch.tensor([-1, *(places.get(c, -1) for c in fed.categories or ())])[codes + 1]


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


def inner_name(entry: Input) -> str:
    """The name under which the traced graph takes an input."""
    return f"{entry.name}/value" if entry.optional else entry.name


def make_optional(model: ModelProto, inputs: Sequence[Input]) -> None:
    """Put NaN in place of an optional input that is left out or has no records; true for a mask."""
    optional = sorted((entry for entry in inputs if entry.optional), key=lambda e: bool(e.masks))
    if not optional:
        return
    graph, by_name = model.graph, {entry.name: entry for entry in inputs}
    declared = {entry.name: entry for entry in graph.input}
    present = [entry for entry in inputs if entry.optional or entry.name in declared]
    nodes = [node for entry in optional for node in _unwrapping(entry)]
    for entry in present:
        fed = f"{entry.name}/fed" if entry.optional else entry.name
        nodes.append(helper.make_node("Shape", [fed], [f"{entry.name}/records"], end=1))
    nodes.append(helper.make_node("Max", [f"{e.name}/records" for e in present], ["/records"]))
    for entry in optional:
        nodes += _defaulting(entry, by_name[entry.masks] if entry.masks else None)

    rest = list(graph.node)
    del graph.node[:], graph.input[:]
    graph.node.extend([*nodes, *rest])
    for entry in present:
        tensor = helper.make_tensor_type_proto(_type_of(entry), entry.shape)
        kind = helper.make_optional_type_proto(tensor) if entry.optional else tensor
        graph.input.append(helper.make_value_info(entry.name, kind))


def look_up_labels(model: ModelProto, labels: Mapping[str, Sequence[Any]]) -> None:
    """Turn each output `<name>/code` into `<name>`. One code past the last is empty text."""
    for output in model.graph.output:
        if (name := output.name.removesuffix(CODE)) in labels:
            is_text = isinstance(labels[name][0], str)
            values = np.array([*labels[name], ""], object) if is_text else np.array(labels[name])
            table = numpy_helper.from_array(values, f"{name}/labels")
            model.graph.initializer.append(table)
            model.graph.node.append(helper.make_node("Gather", [table.name, output.name], [name]))
            output.name, output.type.tensor_type.elem_type = name, table.data_type


def drop_source_notes(model: ModelProto) -> None:
    """The exporter notes a stack trace, with the paths of this machine, on every node."""
    for node in model.graph.node:
        del node.metadata_props[:]


def _unwrapping(entry: Input) -> list[NodeProto]:
    """Nodes that make `<name>/fed`: the input, or a tensor without records."""
    name = entry.name
    empty = np.zeros([0, *_sizes(entry)], entry.dtype)
    return [
        helper.make_node("OptionalHasElement", [name], [f"{name}/has"]),
        _either(
            entry,
            f"{name}/has",
            [helper.make_node("OptionalGetElement", [name], [f"{name}/element"])],
            [_constant(f"{name}/empty", empty)],
            f"{name}/fed",
        ),
    ]


def _defaulting(entry: Input, owner: Input | None) -> list[NodeProto]:
    """Nodes that make `<name>/value`. A mask takes the shape of its `owner`."""
    name, shape = entry.name, f"{entry.name}/shape"
    if owner:
        sizing = [helper.make_node("Shape", [inner_name(owner)], [shape], end=len(entry.shape))]
    else:
        sizing = [
            _constant(f"{name}/sizes", np.array(_sizes(entry), np.int64)),
            helper.make_node("Concat", ["/records", f"{name}/sizes"], [shape], axis=0),
        ]
    filler = numpy_helper.from_array(np.array([True if owner else np.nan], entry.dtype))
    filling = helper.make_node("ConstantOfShape", [shape], [f"{name}/default"], value=filler)
    return [
        _constant(f"{name}/none", np.zeros(1, np.int64)),
        helper.make_node("Greater", [f"{name}/records", f"{name}/none"], [f"{name}/given"]),
        _either(
            entry,
            f"{name}/given",
            [helper.make_node("Identity", [f"{name}/fed"], [f"{name}/own"])],
            [*sizing, filling],
            inner_name(entry),
        ),
    ]


def _either(
    entry: Input, condition: str, then: list[NodeProto], otherwise: list[NodeProto], output: str
) -> NodeProto:
    """An If, whose result is that of the last node of either branch."""

    def branch(nodes: list[NodeProto]) -> Any:
        name, shape = nodes[-1].output[0], [None] * len(entry.shape)
        result = helper.make_tensor_value_info(name, _type_of(entry), shape)
        return helper.make_graph(nodes, name, [], [result])

    branches = {"then_branch": branch(then), "else_branch": branch(otherwise)}
    return helper.make_node("If", [condition], [output], **branches)


def _constant(name: str, values: np.ndarray) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))


def _sizes(entry: Input) -> list[int]:
    return [size or ROWS_OF_A_STAND_IN for size in entry.field.shape]


def _type_of(entry: Input) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(entry.dtype))
