"""A Predictor as an ONNX file: raw records in, the columns of `predictions.csv` out.

A file is written only once it has run in onnxruntime, and has agreed with the Predictor.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainrig.data import Batch, FieldBatch, Record, Transform
from trainrig.data.batch import to_numpy
from trainrig.data.field import windowing_of
from trainrig.data.recipe import FitLength
from trainrig.errors import DataError, RunError
from trainrig.inference.export.graph import Graph, trace
from trainrig.inference.export.inputs import GRAPH_OF_NODE, Input, Interface, Step
from trainrig.io.files import write_bytes
from trainrig.models.rocket import Rocket
from trainrig.predictor import Predictor
from trainrig.predictor.ensemble import members_of
from trainrig.tasks.hooks import Exportable

EXPORT_VERSION = 2
"""Of the description that the file carries in its metadata."""
# onnxruntime reports its use to its makers, unless this is set before `_run` loads it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Feed = dict[str, np.ndarray]

TOLERANCE, ROCKET_TOLERANCE = 1e-4, 1e-3
"""Of each output's largest value. Rocket magnifies rounding to tell nearly equal curves apart."""
MOST_TIES = 0.1
"""The share of records that may get another label or verdict, since rounding can decide a tie."""
PLACES = ("worst_from", "worst_to", "worst_band_from", "worst_band_to")
"""Numbers that are chosen, as a label is."""
NODES_OF_EXAMPLE = 11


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
    model = trace(graph, _example_feed(predictor, graph.interface))
    description = _describe(graph, [entry.name for entry in model.graph.output])
    model.metadata_props.add(key="trainrig", value=json.dumps(description))
    content = model.SerializeToString()
    agreement = _check(content, predictor, graph.interface, records)
    write_bytes(path, content)
    return description | agreement


def _graph(predictor: Predictor, raw: bool) -> Graph:
    """It takes the measured targets too, if the task has further outputs for them."""
    graph, targets = Graph(predictor, Interface.of(predictor, raw=raw)), predictor.recipe.targets
    if not raw or not targets or graph.has_nodes or any(map(predictor.scaling.categories, targets)):
        return graph
    predicted = graph.output_names(_example_feed(predictor, graph.interface))
    scoring = Graph(predictor, Interface.of(predictor, targets), predicted)
    scored = scoring.output_names(_example_feed(predictor, scoring.interface))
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


def _check(
    content: bytes, predictor: Predictor, interface: Interface, records: Sequence[Record]
) -> dict[str, Any]:
    """Raise `RunError` unless the graph gives what the Predictor does, for raw and random records.

    Returns the largest relative `difference`, and the numbers of `real_records` and of `ties`.
    """
    real = list(_real_cases(predictor, interface, records))
    cases = [*real, *_random_cases(predictor, interface)]
    found = _run(content, [feed for feed, _ in cases])
    expected = [_expected(predictor, batch) for _, batch in cases]
    has_rocket = any(isinstance(part, Rocket) for part in predictor.modules())
    difference, ties = 0.0, 0
    for name in found:
        places = [place for place, outputs in enumerate(expected) if name in outputs]
        if not places:
            raise RunError(f"No record is at hand on which to check {name}. Give data=PATH.")
        ours = np.concatenate([found[name][place] for place in places])
        errors = _errors(ours, np.concatenate([expected[place][name] for place in places]))
        is_off = ~(errors <= (ROCKET_TOLERANCE if has_rocket else TOLERANCE))
        is_choice = ours.dtype.kind != "f" or name in PLACES
        if is_off.mean() > MOST_TIES * is_choice:
            raise RunError(
                f"The ONNX graph's {name} differs from the model's by {errors.max():.2g}, so it is "
                "not written."
            )
        difference, ties = max(difference, errors[~is_off].max()), max(ties, is_off.sum())
    return {"difference": float(difference), "real_records": len(real), "ties": int(ties)}


def _example_feed(predictor: Predictor, interface: Interface, records: int = 3) -> Feed:
    """Random values for every input, within the training range where that is known."""
    random = np.random.RandomState(records)
    sizes: dict[int | str, int] = {"batch": records, "nodes": records * NODES_OF_EXAMPLE}
    # The tracer takes axes of equal size for one, and the model's own for fixed.
    spare = max([50, *predictor.recipe.lengths.values()]) + 7 * records
    feed = {}
    for name, entry in interface.inputs.items():
        shape = [
            sizes.setdefault(size, spare + len(sizes)) if isinstance(size, str) else size
            for size in entry.shape
        ]
        values: np.ndarray
        if entry.field is GRAPH_OF_NODE:
            values = np.sort(random.randint(records, size=shape))
        elif entry.categories:
            values = random.randint(len(entry.categories), size=records)
        elif entry.masks:
            values = random.rand(*shape) < 0.8
        else:
            low, high = _range_of(predictor, entry)
            values = random.uniform(low, high, shape)
            values = values if entry.field.dtype.startswith("float") else values.round()
        feed[name] = values.astype(entry.dtype)
    return feed


def _run(content: bytes, feeds: Sequence[Feed]) -> dict[str, list[np.ndarray]]:
    """Return each output's values for each feed."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        taken = {entry.name for entry in session.get_inputs()}
        results = [session.run(None, {n: feed[n] for n in taken & set(feed)}) for feed in feeds]
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise RunError(f"onnxruntime cannot run the graph: {error}") from error
    names = [output.name for output in session.get_outputs()]
    return {name: [result[place] for result in results] for place, name in enumerate(names)}


def _errors(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each value's error, as a share of the largest finite value. Another label counts as 1."""
    if wanted.dtype.kind != "f":
        return (found != wanted).astype(float)
    is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1
    with np.errstate(invalid="ignore"):
        return np.where(is_same, 0, np.abs(found - wanted) / largest)


def _range_of(predictor: Predictor, entry: Input) -> Any:
    known, prepared = predictor.ranges.get(entry.name), predictor.recipe.fields.get(entry.name)
    if known is None or prepared is None or prepared.shape[1:] != entry.field.shape[1:]:
        return 1, 100
    return np.nan_to_num([known["low"], known["high"]])


def _random_cases(predictor: Predictor, interface: Interface) -> Iterator[tuple[Feed, Batch]]:
    """Yield cases of prepared values; then of raw ones, if the transforms accept them."""
    prepared = Interface.of(members_of(predictor)[0], raw=False)
    needed = {name for name, entry in interface.inputs.items() if not entry.optional}
    has_extent = any(route.field.extent for route in interface.routes)
    takes_prepared = needed <= prepared.inputs.keys() and not (has_extent or interface.of_members)
    for count in (1, 7) if takes_prepared else ():
        feed = _example_feed(predictor, prepared, count)
        values: dict[str, Any] = {
            name: np.array(entry.categories)[feed[name]]
            if entry.categories
            else torch.from_numpy(feed[name])
            for name, entry in prepared.inputs.items()
        }
        yield feed, FieldBatch(range(count), values)
    takes_raw = interface.of_members or any(route.steps for route in interface.routes)
    for count in (1, 7) if takes_raw else ():
        feed = _example_feed(predictor, interface, count)
        given = {name: entry for name, entry in interface.inputs.items() if not entry.masks}
        records = [
            {
                entry.field.name: entry.categories[row] if entry.categories else row
                for name, entry in sorted(given.items(), key=lambda pair: pair[1].is_raw)
                for row in [feed[name][place]]
            }
            for place in range(count)
        ]
        with suppress(DataError):
            yield _case(predictor, interface, records)


def _real_cases(
    predictor: Predictor, interface: Interface, records: Sequence[Record]
) -> Iterator[tuple[Feed, Batch]]:
    """One record at a time, since their lengths differ. Damaged ones are passed over."""
    for record in records:
        with suppress(DataError):
            yield _case(predictor, interface, [record])


def _case(
    predictor: Predictor, interface: Interface, records: Sequence[Record]
) -> tuple[Feed, Batch]:
    """Raw records of one shape: as the graph takes them, and as the Predictor prepares them."""
    batch = predictor.collate([predictor.prepare(record) for record in records])
    stand_ins = {name for route in interface.routes for name in route.prepared.values()}
    feed = {}
    for name, entry in interface.inputs.items():
        own = entry.field.name
        if entry.categories:
            predictor.scaling.refuse_unseen(own, to_numpy(batch[own]), batch.ids)
            places = {category: place for place, category in enumerate(entry.categories)}
            feed[name] = np.array([places.get(c, -1) for c in to_numpy(batch[own]).tolist()])
        elif entry.field is GRAPH_OF_NODE or entry.field.level == "node":
            feed[name] = to_numpy(batch[own]).astype(entry.dtype)
        elif entry.is_raw and own in records[0]:
            feed[name] = np.array([record[own] for record in records], entry.dtype)
        elif not entry.is_raw and name not in stand_ins and own in batch:
            feed[name] = to_numpy(batch[own]).astype(entry.dtype)
    return feed, batch


def _expected(predictor: Predictor, batch: Any) -> Mapping[str, np.ndarray]:
    """What `infer.py` writes, and the task's own tensors for outputs that it does not write."""
    if any(field.level == "node" for field in predictor.scaling.inputs):
        with torch.no_grad():
            tensors = predictor.graph_outputs(predictor(batch), batch)
        return {name: to_numpy(values) for name, values in tensors.items()}
    ((_, output, written),) = predictor.decoded([batch])
    with torch.no_grad():
        tensors = predictor.graph_outputs(output, batch)
    return {name: to_numpy(values) for name, values in tensors.items()} | written
