"""What PyTorch's exporter cannot express, added to its ONNX model: optional inputs, and text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from trainrig.inference.export.inputs import Input

CODE = "/code"
"""Ends the name of a traced output that is a place in a list of labels."""
ROWS_OF_A_STAND_IN = 2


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
