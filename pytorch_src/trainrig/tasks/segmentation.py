"""Giving each voxel a label: the task, its Dice scores, and the slices that a report shows."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from trainrig.data import Batch, Source
from trainrig.data.batch import to_numpy
from trainrig.data.volumes import (
    LABEL_NAMES,
    UNLABELLED,
    ZOOM,
    Axis,
    MaskWriter,
    Window,
    strays,
    window_shape,
)
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import fraction, listed
from trainrig.tasks.base import Outputs, Problem, Tally, Task, one_each

MOST_CLASSES = 256

BINS = 256
SIDE = 96
WHITE = 255


class Segmentation(Task):
    """Dice loss plus `cross_entropy` times that loss, on windows. Label 0 is the background.

    Whole volumes are covered by windows that share `overlap` of their width, `windows_at_once`
    in each call of the model, and are blended towards their centres. The logits are averaged over
    the flips along the axes in `mirror`. A scan with a zoom is resampled for the model, and the
    logits are brought back to its own grid. Each label in `one_piece` keeps only its largest
    connected part. `dice_<label>` is the mean over the scans whose mask or prediction has that
    label; `dice` is the mean of those.
    """

    score = "dice"
    maximised = ("dice",)
    has_class_targets = True
    adjustable = ("window", "overlap", "windows_at_once", "mirror", "one_piece")
    columns = (LABEL_NAMES,)

    def __init__(
        self,
        window: Window = 32,
        overlap: Annotated[float, pydantic.Field(ge=0, le=0.9)] = 0.25,
        windows_at_once: PositiveInt = 4,
        cross_entropy: NonNegativeFloat = 1.0,
        mirror: list[Axis] | None = None,
        one_piece: list[PositiveInt] | None = None,
    ) -> None:
        # MONAI is an extra and slow to import, and every report imports this module.
        from monai.inferers import sliding_window_inference
        from monai.losses import DiceLoss

        super().__init__()
        self._in_windows = sliding_window_inference
        self.window, self.overlap = window_shape(window), overlap
        self.windows_at_once, self.cross_entropy = windows_at_once, cross_entropy
        self.one_piece = one_piece or []
        axes = sorted({axis + 2 for axis in mirror or ()})
        self.flips = [flip for n in (1, 2, 3) for flip in itertools.combinations(axes, n)]
        self.dice_loss = DiceLoss(to_onehot_y=True, softmax=True, reduction="none")

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        self.target, key = self.only_target(), "data_loader.args.target"
        fields = [scaler.field for scaler in problem.scales.by_name.values()]
        if others := [field.name for field in fields if field.level != "voxel"]:
            raise ConfigError(f"Segmentation takes only images, not {listed(others)}.", "task")
        self.image = fields[0]
        found = set(problem.scales.categories(self.target.name) or ()) - {UNLABELLED, 0}
        if not 0 < len(found) < MOST_CLASSES:
            raise ConfigError(
                f"the training masks have {len(found):,} labels besides 0. They need 1 to "
                f"{MOST_CLASSES - 1}.",
                key,
            )
        self.labels = np.array([0, *sorted(found)], np.int16)
        # Indexed by a label, also by UNLABELLED. One that training never saw is background.
        self._class_of = np.zeros(2**16, np.uint8)
        self._class_of[self.labels] = np.arange(len(self.labels))

    @property
    def out_features(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> dict[int, str]:
        """The name of each label but the background."""
        known = self.fitted.get("names", {})
        return {
            label: known.get(str(label)) or f"label {label}" for label in self.labels[1:].tolist()
        }

    def fit(self, batches: Iterable[Batch]) -> None:
        self.fitted = {}
        counts = np.zeros((len(self.labels), BINS), int)
        for batch in batches:
            if not self.fitted:
                image = self._intensities(batch)
                edges = np.linspace(float(image.min()), float(image.max()), BINS - 1)
                names = batch[LABEL_NAMES][0] if LABEL_NAMES in batch else "{}"
                self.fitted = {"edges": edges.tolist(), "names": json.loads(names)}
            mask = to_numpy(batch[self.target.name])
            cells = self._class_of[mask].astype(int) * BINS + self._bins(batch)
            counts += np.bincount(cells[mask != UNLABELLED], None, counts.size).reshape(
                counts.shape
            )
        self.fitted["label_of_bin"] = self.labels[class_of_each_bin(counts)].tolist()

    def call(self, model: Callable[..., Tensor], inputs: Sequence[Tensor], batch: Batch) -> Any:
        """Logits of shape (batch, classes, i, j, k)."""

        def checked(windows: Tensor) -> Tensor:
            logits, shape = model(windows), (len(windows), len(self.labels), *windows.shape[2:])
            if (found := tuple(getattr(logits, "shape", ()))) != shape:
                raise ConfigError(f"its output is {found}, but the task needs {shape}.", "model")
            return logits.float()

        images = torch.cat(list(inputs), dim=1)
        if self.training:
            return checked(images)

        def averaged(windows: Tensor) -> Tensor:
            flipped = (checked(windows.flip(flip)).flip(flip) for flip in self.flips)
            return sum(flipped, checked(windows)) / (1 + len(self.flips))

        shape = images.shape[2:]
        if ZOOM in batch:  # Whole volumes come one to a batch.
            zoom = to_numpy(batch[ZOOM])[0]
            if not (np.isfinite(zoom) & (zoom > 0)).all():
                raise DataError(f"'{ZOOM}' is {zoom.tolist()}, but should be above 0.")
            zoomed = np.rint(zoom * shape).clip(1).astype(int)
            images = _resized(images, zoomed.tolist())
        logits = self._in_windows(
            images,
            self.window,
            self.windows_at_once,
            averaged,
            overlap=self.overlap,
            mode="gaussian",
            padding_mode="replicate",
        )
        return _resized(logits, shape)

    def loss(self, output: Tensor, batch: Batch) -> tuple[Tensor, float]:
        mask = to_numpy(batch[self.target.name])
        classes = torch.from_numpy(self._class_of[mask]).to(output.device).long()
        losses = self.dice_loss(output, classes[:, None]).flatten(1).mean(dim=1)
        if self.cross_entropy:
            each = torch.nn.functional.cross_entropy(output, classes, reduction="none")
            losses = losses + self.cross_entropy * each.flatten(1).mean(dim=1)
        is_labelled = mask[:, 0, 0, 0] != UNLABELLED
        weights = torch.from_numpy(is_labelled).to(losses)
        return (losses * weights).sum(), float(is_labelled.sum())

    def decode(self, output: Tensor, batch: Batch) -> Outputs:
        """Return `prediction`, an (i, j, k) array of labels for each record."""
        # On the CPU, `max` finds the place along a middle axis many times faster than `argmax`.
        predicted = self.labels[to_numpy(output.max(dim=1).indices)]
        for volume, label in itertools.product(predicted, self.one_piece):
            volume[strays(volume == label)] = 0
        return {"prediction": one_each(predicted)}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        tally: Tally = {}
        for of_scan in self._dice(outputs["prediction"], batch):
            for label, dice in of_scan.items():
                total, count = tally.get(str(label), (0.0, 0))
                tally[str(label)] = (total + dice, count + 1)
        return tally

    def summarise(self, tally: Tally) -> dict[str, float]:
        each = {
            f"dice_{label}": tally[label][0] / tally[label][1] for label in sorted(tally, key=int)
        }
        return {"dice": float(np.mean(list(each.values()))), **each} if each else {}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        labels = np.array(self.fitted["label_of_bin"], np.int16)[self._bins(batch)]
        return {"intensity_threshold": {"prediction": one_each(labels)}}

    def write_batch(self, folder: Path, source: Source, batch: Batch, outputs: Outputs) -> None:
        if isinstance(source, MaskWriter):
            for id, labels in zip(batch.ids, outputs["prediction"], strict=True):
                source.write_mask(folder, id, labels)

    def keep(self, outputs: Outputs, batch: Batch) -> Outputs:
        """Each label's voxel count and Dice, and small slices for the report. No volume stays."""
        predicted, kept = outputs["prediction"], {}
        masks: Any = [None] * len(predicted)
        if self.target.name in batch:
            masks = to_numpy(batch[self.target.name])
            by_threshold = self.baselines(batch)["intensity_threshold"]["prediction"]
            for name, volumes in (("dice", predicted), ("threshold_dice", by_threshold)):
                dice = self._dice(volumes, batch)
                kept[name] = np.array([np.mean(list(s.values()) or np.nan) for s in dice])
                for label in self.names:
                    kept[f"{name}_{label}"] = np.array([s.get(label, np.nan) for s in dice])
        for label in self.names:
            kept[f"voxels_{label}"] = np.array([np.count_nonzero(v == label) for v in predicted])
        records = zip(to_numpy(self._intensities(batch)), predicted, masks, strict=True)
        return kept | {"slices": np.stack([slices_of(*record) for record in records])}

    def write_summary(
        self, folder: Path, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> dict[str, Any]:
        if isinstance(source, MaskWriter):
            source.describe_masks(folder, self.names)
        return {"labels": self.names}

    def findings(self, outputs: Outputs) -> list[str]:
        scored = by_label(outputs, "dice", self.names)
        each = (f"{fraction(dice.mean())} for {self.names[n]}" for n, dice in scored.items())
        return [f"Dice per class: {listed(each)}."] if scored else []

    def _intensities(self, batch: Batch) -> Tensor:
        """The first input's first channel, as it is prepared."""
        image = batch[self.image.name]
        return image[..., 0] if self.image.has_channel_axis else image

    def _bins(self, batch: Batch) -> np.ndarray:
        image = self._intensities(batch).contiguous()
        return to_numpy(torch.bucketize(image, image.new_tensor(self.fitted["edges"])))

    def _dice(self, predicted: np.ndarray, batch: Batch) -> list[dict[int, float]]:
        masks = to_numpy(batch[self.target.name])
        return [dice_by_label(*pair) for pair in zip(predicted, masks, strict=True)]


def _resized(volumes: Tensor, shape: Sequence[int]) -> Tensor:
    """(batch, channels, i, j, k) on a grid of `shape` that covers the same space."""
    if list(volumes.shape[2:]) == list(shape):
        return volumes
    return torch.nn.functional.interpolate(volumes, list(shape), mode="trilinear")


def dice_by_label(predicted: np.ndarray, mask: np.ndarray) -> dict[int, float]:
    """The Dice of each label above 0 that either volume has. Empty if the scan has no mask."""
    if mask.flat[0] == UNLABELLED:
        return {}
    size = int(max(predicted.max(), mask.max())) + 1
    both = np.bincount(predicted.ravel(), None, size) + np.bincount(mask.ravel(), None, size)
    agreed = np.bincount(mask[predicted == mask], None, size)
    return {n: float(2 * agreed[n] / both[n]) for n in np.flatnonzero(both).tolist() if n}


def by_label(
    outputs: Mapping[str, np.ndarray], name: str, labels: Iterable[int]
) -> dict[int, np.ndarray]:
    """The scans' values of `<name>_<label>`, for each label that has any."""
    found = {label: outputs.get(f"{name}_{label}", np.zeros(0)) for label in labels}
    return {label: v[~np.isnan(v)] for label, v in found.items() if not np.isnan(v).all()}


def class_of_each_bin(counts: np.ndarray) -> np.ndarray:
    """Assign a class to each intensity bin. `counts` is (classes, bins), background first.

    Each other class takes the run of bins that gives it the highest Dice. Where two runs overlap,
    a bin goes to the class that has more voxels in it.
    """
    claims = np.full(counts.shape, -1)
    in_runs_of_all = _in_runs(counts.sum(axis=0))
    for place in range(1, len(counts)):
        dice = 2 * _in_runs(counts[place]) / np.maximum(in_runs_of_all + counts[place].sum(), 1)
        start, stop = np.unravel_index(dice.argmax(), dice.shape)
        claims[place, start:stop] = counts[place, start:stop]
    return claims.argmax(axis=0)


def _in_runs(counts: np.ndarray) -> np.ndarray:
    """A table that holds the sum of `counts[start:stop]` at [start, stop]."""
    below = np.concatenate([[0], np.cumsum(counts)])
    return np.triu(below[None, :] - below[:, None])


def slices_of(image: np.ndarray, predicted: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Slices of grey values, prediction and mask: int16 (3 axes, 3 layers, SIDE, SIDE).

    Across each axis, the slice is the one with most of the scan's rarest label.
    """
    if mask is None:
        mask = np.broadcast_to(np.int16(UNLABELLED), image.shape)
    shown = predicted if mask.flat[0] == UNLABELLED else mask
    counts = np.bincount(shown.ravel())[1:]
    rarest = shown == 1 + np.where(counts, counts, np.inf).argmin() if counts.any() else None
    low, high = np.percentile(image[::2, ::2, ::2], [0.5, 99.9])
    slices = np.zeros((3, 3, SIDE, SIDE), np.int16)
    slices[:, 2] = min(mask.flat[0], 0)
    for axis, length in enumerate(image.shape):
        others = tuple(other for other in range(3) if other != axis)
        at = length // 2 if rarest is None else rarest.sum(axis=others).argmax()
        grey, *labels = (volume.take(at, axis) for volume in (image, predicted, mask))
        layers = np.stack([np.clip((grey - low) / (high - low or 1), 0, 1) * WHITE, *labels])
        step = max(grey.shape) / SIDE
        rows, columns = (np.arange(step / 2, size, step).astype(int) for size in grey.shape)
        top, left = (SIDE - len(rows)) // 2, (SIDE - len(columns)) // 2
        place = np.s_[top : top + len(rows), left : left + len(columns)]
        slices[axis, :, *place] = layers[:, rows][:, :, columns]
    return slices
