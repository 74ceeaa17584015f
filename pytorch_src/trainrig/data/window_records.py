"""Prepared windows. They are cut from their recordings for each batch, and never cached."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from trainrig.data.batch import Gathered
from trainrig.data.cache.store import Store
from trainrig.data.field import Field, dates_as_seconds
from trainrig.data.recipe import FitLength, Pipeline
from trainrig.data.records import Records, mix
from trainrig.data.windows import BASELINE, PLACES, WindowSource, unload

VALUES_AT_ONCE = 2**20


class WindowRecords(Records):
    """The records of a `WindowSource`. A batch is one gather, unless it has to be transformed.

    Batches also carry where each window lies and, for a model without a target, its baseline.
    """

    source: WindowSource

    def shapes(self, name: str, indices: np.ndarray) -> np.ndarray:
        """All windows are alike, so the first shows what the transforms make of them."""
        return np.tile(self.read(indices[:1])[0][name].shape, (len(indices), 1))

    def carry(self, names: Collection[str]) -> None:
        super().carry([*names, *PLACES])
        source = self.source
        if isinstance(names, Mapping):
            deciding = source.deciding(names)
            self.columns |= {n: dates_as_seconds(deciding[n]) for n in self.carried & set(names)}
        if source.windowing.baseline and not source.is_centred:
            self.columns[BASELINE] = self._baselines()[source.owners]
            self.fields[BASELINE] = Field(BASELINE, "object")
            self.carried.add(BASELINE)

    def gather(self, indices: np.ndarray) -> Gathered:
        name = self.source.signal.name
        if self._stored != [name] or self._is_transformed:
            return super().gather(indices)
        windows = self.source.gather(indices)
        return {n: column[indices] for n, column in self.columns.items()} | {name: windows}

    def _load(self, indices: np.ndarray) -> None:
        self._store = Store({}, np.zeros(0, "S16"), {}, has_values=False)

    def _digests_of_fields(self, indices: np.ndarray) -> np.ndarray:
        return self._window_digests[indices]

    @cached_property
    def _window_digests(self) -> np.ndarray:
        return digests_of_windows(self.source)

    @property
    def _is_transformed(self) -> bool:
        size = self.source.windowing.size
        return not all(
            isinstance(step, FitLength) and step.length == size and not step.padded
            for step, _ in self._reader.pipeline.steps
        )

    def _baselines(self) -> np.ndarray:
        """Return an array of objects: each recording's baseline, transformed as its windows are."""
        source, name = self.source, self.source.signal.name
        baselines = np.fromiter(source.baselines, object)
        if name in self.fields and self._is_transformed:
            unfitted = Pipeline(self.recipe.unfitted, self._available, [name])
            for owner in np.unique(source.owners).tolist():
                baselines[owner] = unfitted({name: baselines[owner]})[name]
        return baselines


def digests_of_windows(source: WindowSource) -> np.ndarray:
    """Return a uint64 for each window, which equal windows share. Overlap costs nothing.

    Each sample is hashed together with the one before it, so that their order counts. A window's
    digest is the sum of those hashes, which is a difference of two running totals.
    """
    samples, lasts = source.recordings.samples, source.last_rows
    firsts = lasts - source.windowing.size + 1
    weights = mix(np.arange(1, samples.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    digests, total = np.zeros(len(lasts), np.uint64), np.zeros(1, np.uint64)
    step = VALUES_AT_ONCE // samples.shape[1] + 1
    for start in range(0, len(samples) - 1, step):
        piece = np.ascontiguousarray(samples[start : start + step + 1])
        hashes = mix(piece.view(f"u{piece.itemsize}").astype(np.uint64) @ weights)
        totals = np.append(total, mix(hashes[1:] + hashes[:-1] * np.uint64(3))).cumsum()
        for rows, add in ((lasts, np.add), (firsts, np.subtract)):
            inside = slice(*rows.searchsorted([start + 1, start + step + 1]))
            digests[inside] = add(digests[inside], totals[rows[inside] - start])
        total = totals[-1:]
        unload(samples)
    return digests
