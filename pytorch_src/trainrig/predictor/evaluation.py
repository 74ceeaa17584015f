"""Applying a predictor to a loader's records. Validation and inference both come through here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from trainrig.data import Batch, Loader, Source
from trainrig.data.field import TEXT
from trainrig.errors import ConfigError, TrainrigError
from trainrig.formatting import listed
from trainrig.predictor.predictor import Predictor, join_outputs, require_numbers
from trainrig.tasks.base import Outputs, Tally, Task
from trainrig.tasks.hooks import Reduces, ScoresSamples, metrics_of
from trainrig.terminal import log

T = TypeVar("T")


@dataclass
class BatchResult:
    ids: Sequence[int | str]
    loss: Tally = field(default_factory=dict)
    tally: Tally = field(default_factory=dict)
    baselines: dict[str, Tally] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    ids: list[int | str]
    metrics: dict[str, float]
    """With `loss` and its named terms. Empty if the data has no targets."""
    baselines: dict[str, dict[str, float]]
    outputs: Outputs

    def scores(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return {"records": len(self.ids), "metrics": self.metrics, "baselines": self.baselines}


def apply(
    predictor: Predictor,
    batches: Iterable[Batch],
    *,
    full: bool,
    on_batch: Callable[[Batch, Outputs], None] | None = None,
) -> list[BatchResult]:
    """Return the sums of each batch. With `full`, also the baselines' sums and the outputs."""
    task, results = predictor.task, []
    for batch, output, outputs in predictor.decoded(batches):
        result = BatchResult(batch.ids)
        if full:
            require_numbers(batch.ids, outputs)
            result.outputs = task.keep(outputs, batch) if isinstance(task, Reduces) else outputs
        if all(name in batch for name in predictor.recipe.targets):
            with torch.no_grad():
                result.loss = predictor.losses(output, batch)
            result.tally = task.tally(outputs, batch)
            for name, predicted in task.baselines(batch).items() if full else ():
                result.baselines[name] = task.tally(predicted, batch)
        if on_batch:
            on_batch(batch, outputs)
        results.append(result)
    return results


def combine(task: Task, results: Sequence[BatchResult]) -> Evaluation:
    """Add up the batches in order, so that it makes no difference which process ran which."""
    tally = added(result.tally for result in results)
    losses = added(result.loss for result in results)
    count = losses["loss"][1] if losses else 0
    return Evaluation(
        ids=[id for result in results for id in result.ids],
        metrics=(metrics_of(task, tally) if tally else {})
        | {name: total / count for name, (total, _) in losses.items() if count},
        baselines={
            name: metrics_of(task, added(result.baselines[name] for result in results))
            for name in results[0].baselines
        },
        outputs=join_outputs([result.outputs for result in results]),
    )


def evaluate(predictor: Predictor, loader: Loader) -> Evaluation:
    found = combine(predictor.task, apply(predictor, loader, full=True))
    return with_sample_metrics(predictor.task, loader.source, found)


def with_sample_metrics(task: Task, source: Source, found: Evaluation) -> Evaluation:
    """Add the metrics that no batch can give, since they need whole recordings."""
    if not isinstance(task, ScoresSamples):
        return found
    return replace(found, metrics=found.metrics | task.metrics_per_sample(source, found.outputs))


def try_out(predictor: Predictor, batches: Iterable[Batch]) -> Evaluation:
    """Evaluate a first batch. A failure here is that of a config whose parts do not fit."""
    try:
        return combine(predictor.task, apply(predictor, batches, full=False))
    except TrainrigError:
        raise
    except (RuntimeError, AttributeError, IndexError, TypeError, ValueError) as error:
        model, task = (predictor.specs[key].type for key in ("model", "task"))
        raise ConfigError(
            f"The model {model} and the task {task} fail on a first batch of "
            f"{listed(predictor.recipe.inputs)}: {error}\nTRAINRIG_TRACEBACK=1 shows where."
        ) from error


def interleave(by_rank: Sequence[Sequence[T]]) -> list[T]:
    """Put back in order the batches that ranks took in turn."""
    count = sum(map(len, by_rank))
    return [by_rank[n % len(by_rank)][n // len(by_rank)] for n in range(count)]


def unseen_inputs(predictor: Predictor, loader: Loader, indices: np.ndarray) -> dict[str, int]:
    """Map each input column with an unknown category to the first of `indices` that has one."""
    columns = loader.records.columns
    return {
        name: indices[place]
        for name in predictor.recipe.inputs
        if name in columns
        for place in np.flatnonzero(predictor.scaling.unseen(name, columns[name][indices]))[:1]
    }


def refuse_unseen_inputs(predictor: Predictor, loader: Loader, indices: np.ndarray) -> None:
    """Find an unknown category in the table now, and not after the work is done."""
    for name, index in unseen_inputs(predictor, loader, indices).items():
        values, ids = loader.records.columns[name][[index]], loader.source.ids[[index]]
        predictor.scaling.refuse_unseen(name, values, ids.tolist())
    columns = loader.records.columns
    texts = {name: columns[name][indices] for name in columns if loader.fields[name].dtype == TEXT}
    for warning in predictor.scaling.unseen_warnings(texts):
        log.warning(warning)


def added(tallies: Iterable[Tally]) -> Tally:
    sums: Tally = {}
    for tally in tallies:
        for name, (total, count) in tally.items():
            so_far = sums.get(name)
            sums[name] = (so_far[0] + total, so_far[1] + count) if so_far else (total, count)
    return sums
