"""The training records, as a predictor hands them to a model that is fitted to them."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from trainrig.data import Batch, FieldBatch, Loader
from trainrig.data.batch import valid_of
from trainrig.data.plan import in_batches
from trainrig.formatting import measured
from trainrig.tasks import Classification, Multi, Regression
from trainrig.tasks.losses import loss_terms
from trainrig.terminal import log

if TYPE_CHECKING:
    from trainrig.predictor.predictor import Predictor


class TrainingExamples:
    """`models.fitted.Examples` over `loader`, which serves the training records unaugmented."""

    def __init__(self, predictor: "Predictor", loader: Loader, batch_size: int) -> None:
        self._predictor, self._loader, self._batch_size = predictor, loader, batch_size
        self.count = len(loader.indices)
        self.class_outputs: list[slice] = []
        start, recipe = 0, predictor.recipe
        for name in recipe.targets:
            classes = len(predictor.scaling.categories(name) or ())
            self.class_outputs += [slice(start, start + classes)] if classes else []
            start += classes or int(np.prod(recipe.fields[name].shape))  # type: ignore[arg-type]

    def inputs(self, at: np.ndarray) -> Iterator[list[Tensor]]:
        return map(self._predictor.scaling.model_inputs, self._batches(at))

    def targets(self, at: np.ndarray) -> Tensor:
        batch, scaling = self._without_inputs(at), self._predictor.scaling
        parts = [torch.zeros(len(at), 0, device=self._predictor.device)]
        for name in self._predictor.recipe.targets:
            values, known = scaling.scale(name, batch), valid_of(scaling.by_name[name].field, batch)
            if classes := scaling.categories(name):
                known = values[:, None] >= 0
                values = (
                    values[:, None] == torch.arange(len(classes), device=values.device)
                ).float()
            values = values if known is None else values.where(known, torch.nan)
            parts.append(values.reshape(len(at), -1))
        return torch.cat(parts, dim=1)

    def loss(self, at: np.ndarray) -> Callable[[Tensor], Tensor]:
        batch = self._without_inputs(at)
        return lambda outputs: loss_terms(self._predictor.task, outputs, batch)[0]["loss"]

    def note_left_out(self, at: np.ndarray, outputs: Tensor) -> None:
        if len(self._loader.splits["val"]):
            return
        task, batch = self._predictor.task, self._without_inputs(at)
        decoded = task.decode(outputs, batch)
        metrics = task.summarise(task.tally(decoded, batch))
        is_final = not any(parameter.requires_grad for parameter in self._predictor.parameters())
        if is_final and type(task) in (Classification, Regression, Multi):
            task.calibrate({"val": lambda: [decoded]}, {"val": len(at)})
        if task.score not in metrics:
            return
        score = f"{task.score} {measured(metrics[task.score], task.unit_of(task.score))}"
        if len(self._loader.splits["test"]):
            log.info(f"Leave-one-out on the training records: {score}.")
        else:
            log.warning(
                "No record is held out, so the run's score is that of records the model has seen. "
                f"Go by leave-one-out instead: {score}."
            )

    def _batches(self, at: np.ndarray) -> Iterator[Batch]:
        plan = in_batches(self._loader.indices[at], self._batch_size)
        return (batch.to(self._predictor.device) for batch in self._loader.batches(plan))

    def _without_inputs(self, at: np.ndarray) -> Batch:
        """One batch of all the records `at`. Their series would take too much memory."""
        inputs = [field for field in self._predictor.scaling.inputs if field.shape]
        names = self._loader.fields.keys() - {name for f in inputs for name in (f.name, f.mask)}
        parts = [{name: batch[name] for name in names} for batch in self._batches(at)]
        joined = {name: _joined([part[name] for part in parts]) for name in names}
        return FieldBatch(self._loader.source.ids[self._loader.indices[at]].tolist(), joined)


def _joined(parts: list[Tensor] | list[np.ndarray]) -> Tensor | np.ndarray:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)
