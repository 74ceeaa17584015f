"""The description that an ONNX file carries in its metadata."""

from collections.abc import Iterable
from typing import Any

from trainrig.data import Transform
from trainrig.data.recipe import FitLength
from trainrig.inference.export.inputs import Interface, Step
from trainrig.predictor import Predictor

EXPORT_VERSION = 2
"""Version 2 adds `inside`, and each input's `dtype`, `raw` and `optional`. An axis of any size has
a name in place of its size."""


def describe(predictor: Predictor, interface: Interface, outputs: list[str]) -> dict[str, Any]:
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
            *predictor.task.outside_the_graph,
        ],
    }


def _in_words(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(_phrase(transform) for transform, _ in steps))


def _phrase(transform: Transform) -> str:
    if not isinstance(transform, FitLength):
        return f"The transform {type(transform).__name__}"
    fitting = "Padding, with a mask, of" if transform.padded else "Resampling of"
    return f"{fitting} '{transform.name}' to {transform.length} rows"
