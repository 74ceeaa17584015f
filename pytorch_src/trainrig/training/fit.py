"""All that is fitted in one pass: scalers, baselines, a `Model`, and at last the calibration."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrig.config.factory import find_class
from trainrig.config.schema import TrainConfig
from trainrig.data import Batch, FieldBatch, Loader
from trainrig.data.batch import valid_of
from trainrig.data.field import has_volumes
from trainrig.data.plan import in_batches
from trainrig.data.windows import RECORDING, START, places_in
from trainrig.models.base import Model
from trainrig.models.detector.base import Screening
from trainrig.models.detector.recordings import LeftOut
from trainrig.predictor import Predictor
from trainrig.predictor.scaling import choose_scalers, widen
from trainrig.scalers import Scaler
from trainrig.tasks import Anomaly, Classification, Multi, Outputs, Regression, Task
from trainrig.tasks.events import WindowInspection
from trainrig.tasks.head import loss_terms
from trainrig.tasks.hooks import Calibrated, has_class_targets, metrics_of
from trainrig.tasks.scores import stated
from trainrig.terminal import log

FITTING_BYTES = 2**23
RECORDINGS_FOR_FOLDS, WINDOWS_A_BLOCK = 10, 8
"""With fewer recordings, the groups of windows are blocks of time that hold that many."""


def new_predictor(
    config: TrainConfig, loader: Loader, device: torch.device | None = None
) -> Predictor:
    """Return a predictor that has learned all that it can without a gradient step."""
    predictor = unfitted_predictor(config, loader)
    fit_scalers(predictor, loader, list(predictor.scaling.by_name.values()))
    predictor.assemble(config.model)
    fit_task(predictor, loader)
    fit_model(predictor, loader, device)
    return predictor


def unfitted_predictor(config: TrainConfig, loader: Loader) -> Predictor:
    """Return a predictor with scalers and a task. Its model can be built once those are fitted."""
    torch.manual_seed(config.seed)
    has_classes = has_class_targets(find_class(config.task, Task, "task"))
    scalers = choose_scalers(config.scaling, loader.recipe, has_classes)
    loader_spec = config.data_loader.with_args(**loader.args_for_other_data())
    return Predictor(loader.recipe, loader_spec, scalers, config.task)


def fit_scalers(predictor: Predictor, loader: Loader, scalers: Sequence[Scaler]) -> None:
    """Fit `scalers` to the training records, and widen the predictor's ranges to hold those."""
    numeric = [scaler.field for scaler in predictor.scaling.by_name.values() if scaler.has_range]
    for batch in _fitting_batches(loader):
        for scaler in scalers:
            scaler.observe(batch)
        widen(predictor.ranges, numeric, batch)
    for scaler in scalers:
        scaler.finish()


def fit_task(predictor: Predictor, loader: Loader) -> None:
    predictor.task.fit(_fitting_batches(loader))


@torch.no_grad()
def fit_model(predictor: Predictor, loader: Loader, device: torch.device | None = None) -> None:
    if isinstance(predictor.model, Model):
        predictor.model.fit(TrainingExamples(predictor, loader, device=device))


@torch.no_grad()
def adapt_model(predictor: Predictor, loader: Loader) -> None:
    """Let a trained model that takes no steps learn from these training records."""
    if isinstance(predictor.model, Model) and not predictor.takes_steps:
        predictor.model.adapt(TrainingExamples(predictor, loader))


@torch.no_grad()
def finish_model(predictor: Predictor, loader: Loader, seed: int) -> None:
    """Let a model that has taken its steps fit the rest. A resumed run draws the same numbers."""
    if isinstance(predictor.model, Model):
        torch.manual_seed(seed)
        predictor.model.eval().finish(TrainingExamples(predictor, loader))


def calibrate(predictor: Predictor, loader: Loader) -> None:
    """Fit the task's thresholds, intervals and temperature to the finished model."""

    def outputs_of(subset: Loader) -> Iterable[Outputs]:
        return (outputs for _, _, outputs in predictor.decoded(subset))

    if isinstance(predictor.task, Calibrated):
        subsets = splits_of(loader, "train", "val")
        passes = {split: partial(outputs_of, subset) for split, subset in subsets.items()}
        predictor.task.calibrate(passes, {split: len(s.indices) for split, s in subsets.items()})


def splits_of(loader: Loader, *names: str) -> dict[str, Loader]:
    """Return a loader over each of the splits `names` that has records."""
    return {split: subset for split in names if (subset := loader.subset(split))}


class TrainingExamples:
    """The `Examples` that a `Model` is fitted to: the training records of `loader`, unaugmented."""

    def __init__(
        self,
        predictor: Predictor,
        loader: Loader,
        split: str = "train",
        device: torch.device | None = None,
    ) -> None:
        self.device = device or predictor.device
        self._predictor, self._loader = predictor, _plain(loader, split)
        self._batch_size = _fitting_size(loader)
        self.count = len(self._loader.indices)
        self.class_outputs: list[slice] = []
        start, recipe = 0, predictor.recipe
        for name in recipe.targets:
            classes = len(predictor.scaling.categories(name) or ())
            self.class_outputs += [slice(start, start + classes)] if classes else []
            start += classes or int(np.prod(recipe.fields[name].shape))  # type: ignore[arg-type]

    @property
    def validation(self) -> "TrainingExamples | None":
        if self._loader.split == "val" or not len(self._loader.splits["val"]):
            return None
        return TrainingExamples(self._predictor, self._loader, "val", self.device)

    def groups(self) -> np.ndarray:
        loader, source = self._loader, self._loader.source
        if not source.windowing:
            return np.unique(loader.copies[loader.indices], return_inverse=True)[1]
        recording = np.unique(source.columns[RECORDING][loader.indices], return_inverse=True)[1]
        if recording.max() + 1 >= RECORDINGS_FOR_FOLDS:
            return recording
        block = source.columns[START][loader.indices] // (WINDOWS_A_BLOCK * source.windowing.size)
        return np.unique(recording * (block.max() + 1) + block, return_inverse=True)[1]

    def inputs(self, at: np.ndarray) -> Iterator[list[Any]]:
        return map(self._predictor.model_inputs, self._batches(at))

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

    def note_left_out(self, at: np.ndarray, outputs: Any, *, by_groups: bool = False) -> None:
        task = self._predictor.task
        if isinstance(task, Anomaly) and isinstance(task.inspection, WindowInspection):
            if isinstance(outputs, LeftOut):  # Any other fit has seen each window's neighbours.
                task.inspection.note("train", outputs)
        elif isinstance(task, Anomaly):
            is_screened = isinstance(outputs, Screening)
            task.inspection.screen(outputs if is_screened else Screening(torch.tensor(at), outputs))
        if isinstance(task, Anomaly) or len(self._loader.splits["val"]):
            return
        windowing = self._loader.source.windowing
        if windowing and not by_groups:
            return
        if not (by_groups or self._loader.options.allow_leaks):
            # A record whose copy stayed in the fit was not left out.
            copies = self._loader.copies[self._loader.indices]
            is_single = np.bincount(copies)[copies[at]] == 1
            at, outputs = at[is_single], outputs[torch.from_numpy(is_single)]
        if not len(at):
            return
        batch = self._without_inputs(at)
        decoded = task.decode(outputs, batch)
        metrics = metrics_of(task, task.tally(decoded, batch))
        if not self._predictor.takes_steps and type(task) in (Classification, Regression, Multi):
            assert isinstance(task, Calibrated)
            places = places_in(batch, windowing) if windowing else {}
            task.calibrate(
                {"val": lambda: [task.decode(outputs, batch) | places]}, {"val": len(at)}
            )
        if task.score not in metrics:
            return
        score = stated(task, task.score, metrics[task.score])
        method = "cross-validation" if by_groups else "leave-one-out"
        if len(self._loader.splits["test"]):
            log.info(f"{method.capitalize()} on the training records: {score}.")
        else:
            log.warning(
                "No record is held out, so the run's score is that of records the model has seen. "
                f"Go by {method} instead: {score}."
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


def _fitting_batches(loader: Loader) -> Iterator[Batch]:
    """The training records in order and unaugmented, in batches that no setting can change."""
    plain = _plain(loader)
    return plain.batches(in_batches(plain.indices, _fitting_size(loader)))


def _plain(loader: Loader, split: str = "train") -> Loader:
    plain = loader.subset(split)
    assert plain is not None
    return plain


def _fitting_size(loader: Loader) -> int:
    values = sum(np.prod([size or 100 for size in f.shape]) for f in loader.fields.values())
    most = 1 if has_volumes(loader.fields) else 1024
    return int(np.clip(FITTING_BYTES // (8 * values), 1, most))
