"""Getting a loader's batches onto the device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from trainrig.data import Batch, FieldBatch, Loader
from trainrig.data.batch import collate_fields
from trainrig.data.plan import in_batches
from trainrig.data.records import Records
from trainrig.models.base import Model
from trainrig.predictor import Predictor

RECORDS_AT_ONCE = 2**15
"""Scaling a large table in one piece would need room for it several times over."""


class DeviceBatches:
    """Batches of one split on the predictor's device.

    Records that fit in `resident_gb` are scaled once and stay on the device, so that a batch is
    one lookup per tensor. Scaling treats each record by itself, so the values are the same.
    """

    def __init__(self, loader: Loader, predictor: Predictor, resident_gb: float = 0) -> None:
        self.loader, self.device = loader, predictor.device
        self._resident: dict[str, Any] | None = None
        if _resident_bytes(loader, predictor) <= resident_gb * 1e9:
            self._resident = _scaled_once(loader, predictor)
            self._row = np.full(len(loader.source), -1)
            self._row[loader.indices] = np.arange(len(loader.indices))

    def batches(self, plan: Sequence[np.ndarray]) -> Iterator[Batch]:
        """Yield a batch for each array of record indices in `plan`."""
        if self._resident is not None:
            records = self.loader.records
            return (_Rows(self._resident, records, at, self._row[at], self.device) for at in plan)
        batches = self.loader.batches(plan)
        return _copied_ahead(batches, self.device) if self.device.type == "cuda" else batches


class _Rows:
    """A batch that looks each value up when it is first asked for: training needs few of them."""

    def __init__(
        self,
        whole: dict[str, Any],
        records: Records,
        indices: np.ndarray,
        rows: np.ndarray,
        device: torch.device,
    ) -> None:
        self._whole, self._records, self._indices, self._rows = whole, records, indices, rows
        self._rows_on_device = torch.from_numpy(rows).to(device)
        self._found: dict[str, Any] = {}

    @property
    def ids(self) -> Sequence[int | str]:
        return self._records.source.ids[self._indices].tolist()

    def __contains__(self, name: str) -> bool:
        return name in self._whole or name in self._records.columns

    def __getitem__(self, name: str) -> Any:
        if name not in self._found and name not in self._whole:
            batch = collate_fields((), {name: self._records.columns[name][self._indices]})
            self._found[name] = batch.to(self._rows_on_device.device)[name]
        elif name not in self._found:
            values = self._whole[name]
            if isinstance(values, np.ndarray):
                self._found[name] = values[self._rows]
            elif values.dtype == torch.uint64:  # torch cannot select among these.
                signed = values.view(torch.int64).index_select(0, self._rows_on_device)
                self._found[name] = signed.view(torch.uint64)
            else:
                self._found[name] = values.index_select(0, self._rows_on_device)
        return self._found[name]

    def to(self, device: Any, non_blocking: bool = False) -> "_Rows":
        return self


def _scaled_once(loader: Loader, predictor: Predictor) -> dict[str, Any]:
    """Return the split as one batch, less the raw input columns, which the table still holds."""
    left_out = loader.records.columns.keys() & set(predictor.recipe.inputs)
    whole: dict[str, Any] = {}
    plan, start = in_batches(loader.indices, RECORDS_AT_ONCE), 0
    for batch in loader.batches(plan):
        batch = batch.to(predictor.device)
        assert isinstance(batch, FieldBatch)
        part = {n: v for n, v in batch.items() if n not in left_out} | predictor.in_advance(batch)
        if len(plan) == 1:
            return part
        for name, values in part.items():
            if isinstance(values, np.ndarray):  # Text, whose width may grow.
                whole[name] = np.concatenate([whole.get(name, values[:0]), values])
                continue
            if not start:
                whole[name] = values.new_empty((len(loader.indices), *values.shape[1:]))
            whole[name][start : start + len(values)] = values
        start += len(batch.ids)
    return whole


def _resident_bytes(loader: Loader, predictor: Predictor) -> float:
    """Return the bytes needed to keep the split on the device, or infinity if it cannot stay."""
    fields = loader.fields.values()
    # A format's own way of making batches may depend on which records share one.
    is_plain = loader.collate is Loader.collate and type(loader).batches is Loader.batches
    if loader.options.augment or loader.options.num_workers or not is_plain:
        return math.inf
    if any(field.level in ("node", "edge") or None in field.shape for field in fields):
        return math.inf
    raw_and_scaled, sizes = 8 + 4, [math.prod(size or 0 for size in f.shape) for f in fields]
    if isinstance(model := predictor.model, Model):
        if not predictor.takes_steps:
            return math.inf  # With no step to take, encoding in advance would be wasted.
        return len(loader.indices) * (raw_and_scaled * sum(sizes) + 4 * model.encoded_size)
    if loader.source.windowing:
        return math.inf  # Copies of windows would take many times the room of their recordings.
    one_hot = [len(predictor.scaling.categories(name) or ()) for name in predictor.recipe.inputs]
    return raw_and_scaled * len(loader.indices) * (sum(sizes) + sum(one_hot))


def _copied_ahead(batches: Iterable[Any], device: torch.device) -> Iterator[Batch]:
    """Copy each batch from pinned memory on a second stream, while the one before is in use."""
    compute, copy = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    ready = None
    for batch in batches:
        pinned = batch.pin_memory() if hasattr(batch, "pin_memory") else batch
        compute.wait_stream(copy)
        copy.wait_stream(compute)  # The memory of a batch that is done with may now be reused.
        with torch.cuda.stream(copy):
            coming = pinned.to(device, non_blocking=True)
        if ready is not None:
            yield ready
        ready = coming
    compute.wait_stream(copy)
    if ready is not None:
        yield ready
