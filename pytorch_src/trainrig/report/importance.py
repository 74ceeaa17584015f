"""Permutation importance: how much the score suffers when one column or channel is shuffled."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np

from trainrig.data import Field, FieldBatch, Loader
from trainrig.data.plan import in_batches
from trainrig.predictor import Predictor, evaluation
from trainrig.report.figures import BLUE, new_axes
from trainrig.tasks import Chart, Multi
from trainrig.tasks.curves import for_metrics_only
from trainrig.tasks.head import heads_of

FEWEST_RECORDS, MOST_RECORDS, MOST_VALUES = 20, 2000, 2**23
MOST_PARTS, MOST_REPEATS, MOST_BARS = 100, 5, 20
SHARE_OF_TRAINING = 0.25
"""The model is applied to about this share of the records that it saw in training."""
ALWAYS_ALLOWED = {"table": 20_000, "series": 500}
"""And to this many in any case. A series can take a model a hundred times as long as a row."""
BATCH_VALUES = 2**16


def permutation_importance(
    predictor: Predictor, scored: Loader, seen: int
) -> dict[str, Any] | None:
    """Return what each input or channel is worth, most first, or None where that has no meaning.

    `seen` counts the training records once for each epoch, and bounds the work.
    """
    task, inputs = predictor.task, predictor.scaling.inputs
    parts = list(_parts(inputs))
    is_dense = all(f.level in ("record", "row") and None not in f.shape for f in inputs)
    if not (heads_of(task) and is_dense and 1 < len(parts) <= MOST_PARTS):
        return None
    width = sum(math.prod(size or 1 for size in f.shape) for f in scored.fields.values())
    kind = "series" if any(field.level == "row" for field in inputs) else "table"
    allowed = max(ALWAYS_ALLOWED[kind], int(SHARE_OF_TRAINING * seen)) // len(parts)
    count = min(len(scored.indices), allowed, MOST_RECORDS, MOST_VALUES // width)
    if count < max(2, min(FEWEST_RECORDS, len(scored.indices))):
        return None
    random = np.random.RandomState(0)
    sample = np.sort(random.permutation(scored.indices)[:count])
    whole = next(scored.batches([sample]))
    if type(whole) is not FieldBatch or any(len(values) != count for _, values in whole.items()):
        return None
    metric = "loss" if isinstance(task, Multi) else task.score
    plan = in_batches(np.arange(count), max(scored.options.batch_size, BATCH_VALUES // width))

    def badness(changed: dict[str, Any]) -> float:
        values = dict(whole.items()) | changed
        batches = (
            FieldBatch(
                scored.source.ids[sample[rows]].tolist(), {n: v[rows] for n, v in values.items()}
            )
            for rows in plan
        )
        with for_metrics_only(task):
            found = evaluation.combine(task, evaluation.apply(predictor, batches, full=False))
        return found.metrics.get(metric, math.nan) * (-1 if metric in task.maximised else 1)

    repeats = min(MOST_REPEATS, max(1, min(allowed, MOST_RECORDS) // count))
    orders, before = [random.permutation(count) for _ in range(repeats)], badness({})
    costs = {
        name: fmean(badness(_shuffled(whole, field, channel, order)) - before for order in orders)
        for name, field, channel in parts
    }
    if not all(map(math.isfinite, costs.values())):
        return None
    ranked = dict(sorted(costs.items(), key=lambda entry: -entry[1]))
    return {"metric": metric, "split": scored.split, "records": count, "costs": ranked}


def importance_chart(importance: dict[str, Any], label: str) -> Chart:
    """Draw what `permutation_importance` found. `label` is its metric in words, with the unit."""
    shown = list(importance["costs"].items())[:MOST_BARS][::-1]
    figure, axes = new_axes(height=max(2.2, 1 + 0.22 * len(shown)))
    names = [name[:30] for name, _ in shown]
    axes.barh(range(len(shown)), [cost for _, cost in shown], color=BLUE, tick_label=names)
    axes.set_xlabel(f"worsening of {label}")
    caption = (
        f"Each input in turn is shuffled among {importance['records']:,} {importance['split']} "
        "records. This shows what the model leans on, not what causes the target."
    )
    return Chart("Permutation importance", caption, figure)


def _parts(inputs: list[Field]) -> Iterator[tuple[str, Field, int | None]]:
    """Yield the name, field and channel of each input, or of each channel of a series."""
    for field in inputs:
        if field.channel_count > 1 and (field.level == "row" or field.channels):
            for channel, name in enumerate(field.channel_names):
                yield f"{field.name}: {name}" if field.channels else name, field, channel
        else:
            yield field.name, field, None


def _shuffled(
    whole: FieldBatch, field: Field, channel: int | None, order: np.ndarray
) -> dict[str, Any]:
    if channel is None:
        names = (field.name, field.mask, field.extent)
        return {name: whole[name][order] for name in names if name and name in whole}
    values = whole[field.name].clone()
    values[..., channel] = whole[field.name][order][..., channel]
    return {field.name: values}
