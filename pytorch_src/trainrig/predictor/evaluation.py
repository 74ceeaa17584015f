"""Applying a predictor to a loader's records. Validation and inference both come through here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trainrig.data import Batch, Loader
from trainrig.data.field import TEXT
from trainrig.errors import ConfigError, TrainrigError
from trainrig.formatting import listed
from trainrig.tasks.base import Outputs, Tally, Task
from trainrig.tasks.losses import loss_terms
from trainrig.terminal import log

if TYPE_CHECKING:
    from trainrig.predictor.predictor import Predictor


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


def decoded(
    predictor: "Predictor", batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Any, Outputs]]:
    """Yield each batch on the predictor's device, the model's output, and that decoded."""
    if predictor.training:
        predictor.eval()
    device = predictor.device
    for batch in batches:
        batch = batch if device.type == "cpu" else batch.to(device)
        with torch.no_grad(), _seeded(device):
            output = predictor(batch)
            outputs = predictor.task.decode(output, batch)
        yield batch, output, outputs


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Let a model that draws random numbers give the same answer each time."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(0)
    try:
        yield
    finally:
        generator.set_state(state)


def apply(
    predictor: "Predictor",
    batches: Iterable[Batch],
    *,
    full: bool,
    on_batch: Callable[[Batch, Outputs], None] | None = None,
) -> list[BatchResult]:
    """The sums of each batch. `full` adds the baselines' sums and keeps the outputs."""
    task, results = predictor.task, []
    for batch, output, outputs in decoded(predictor, batches):
        result = BatchResult(batch.ids, outputs=task.keep(outputs, batch) if full else {})
        if all(name in batch for name in predictor.recipe.targets):
            with torch.no_grad():
                terms, count = loss_terms(task, output, batch)
            result.loss = {name: (float(total), count) for name, total in terms.items()}
            result.tally = task.tally(outputs, batch)
            for name, predicted in task.baselines(batch).items() if full else ():
                result.baselines[name] = task.tally(predicted, batch)
        if on_batch:
            on_batch(batch, outputs)
        results.append(result)
    return results


def combine(task: Task, results: Sequence[BatchResult]) -> Evaluation:
    """Add up the batches in order, so that it makes no difference which process ran which."""
    tally = _added(result.tally for result in results)
    losses = _added(result.loss for result in results)
    count = losses["loss"][1] if losses else 0
    return Evaluation(
        ids=[id for result in results for id in result.ids],
        metrics=(task.summarise(tally) if tally else {})
        | {name: total / count for name, (total, _) in losses.items() if count},
        baselines={
            name: task.summarise(_added(result.baselines[name] for result in results))
            for name in results[0].baselines
        },
        outputs=join_outputs([result.outputs for result in results]),
    )


def join_outputs(parts: Sequence[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def evaluate(predictor: "Predictor", loader: Loader) -> Evaluation:
    return combine(predictor.task, apply(predictor, loader, full=True))


def try_out(predictor: "Predictor", batches: Iterable[Batch]) -> Evaluation:
    """Evaluate a first batch. A failure here is that of a config whose parts do not fit."""
    try:
        return combine(predictor.task, apply(predictor, batches, full=False))
    except TrainrigError:
        raise
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        model, task = (predictor.specs[key].type for key in ("model", "task"))
        raise ConfigError(
            f"The model {model} and the task {task} fail on a first batch of "
            f"{listed(predictor.recipe.inputs)}: {error}\nTRAINRIG_TRACEBACK=1 shows where."
        ) from error


def interleave(by_rank: Sequence[Sequence[BatchResult]]) -> list[BatchResult]:
    """Put back in order the batches that ranks took in turn."""
    count = sum(map(len, by_rank))
    return [by_rank[n % len(by_rank)][n // len(by_rank)] for n in range(count)]


def unseen_inputs(predictor: "Predictor", loader: Loader, indices: np.ndarray) -> dict[str, int]:
    """Map each input column with an unknown category to the first of `indices` that has one."""
    columns = loader.records.columns
    return {
        name: indices[place]
        for name in predictor.recipe.inputs
        if name in columns
        for place in np.flatnonzero(predictor.scaling.unseen(name, columns[name][indices]))[:1]
    }


def refuse_unseen_inputs(predictor: "Predictor", loader: Loader, indices: np.ndarray) -> None:
    """Find an unknown category in the table now, and not after the work is done."""
    for name, index in unseen_inputs(predictor, loader, indices).items():
        values, ids = loader.records.columns[name][[index]], loader.source.ids[[index]]
        predictor.scaling.refuse_unseen(name, values, ids.tolist())
    columns = loader.records.columns
    texts = {name: columns[name][indices] for name in columns if loader.fields[name].dtype == TEXT}
    for warning in predictor.scaling.unseen_warnings(texts):
        log.warning(warning)


def _added(tallies: Iterable[Tally]) -> Tally:
    added: Tally = {}
    for tally in tallies:
        for name, (total, count) in tally.items():
            so_far = added.get(name)
            added[name] = (so_far[0] + total, so_far[1] + count) if so_far else (total, count)
    return added
