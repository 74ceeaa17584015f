"""`WindowDetector`, the detector for windows of long recordings."""

import math
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from trainrig.data.dependence import blocks_of, folds_in_time, overlap_of
from trainrig.errors import ConfigError
from trainrig.models.base import Examples, Model
from trainrig.models.detector.base import Verdict
from trainrig.models.detector.distances import Fitted
from trainrig.models.detector.features import Measured, Places
from trainrig.models.detector.reference import BANDS, LEVEL, RELATION, Reference, Summary
from trainrig.models.window_features import MOST_BANDS, band_edges

MOST_WINDOWS, MOST_VALUES = 2**15, 2**22
"""A fit takes windows at even distances, and holds no more of them or of their features."""
MOST_BASELINES, ENOUGH_BASELINES = 64, 4
"""One baseline says little about what drifts. With enough of them, their median is trusted."""
FOLDS = 6
"""Of a baseline. Fewer would lie farther from their reference, but leave that too little."""
ENOUGH_LATER = 30
"""With so many normal windows side by side after the baselines, those set the threshold."""
OLDEST = 30
"""Drift is allowed to grow for this many baselines."""
DOUBT = 20
"""A level or a relation that rests on so few independent values has its variance doubled."""
CREEP = 0.6
"""The variance that any level gains with each baseline's length, for up to four of them.

It stands for drift that is too slow and too small to show in one baseline.
"""
WILD = 10
"""A training window that departs by more than this is no guide to the normal ones."""
BURSTS = 1.3
"""Widens all features but level and relation, since the noise of real sensors comes in bursts."""
TOLERANCE = 1.15
"""A feature is widened only by what its tail exceeds this, since a tail is measured roughly."""


_Departures = tuple[Tensor, np.ndarray, float]
"""Those of left-out windows, the recording of each, and their overlap."""


class LeftOut(NamedTuple):
    """The scores of normal windows in time order, each by a reference that had not seen it."""

    scores: np.ndarray
    blocks: list[np.ndarray]
    """The positions in each block of time, but for windows that are too wild to be a guide."""
    overlap: float
    """In how many of these windows a sample lies."""
    comparisons: int
    """A score is the largest of this many departures."""


class WindowDetector(Fitted, Model):
    """Scores each channel of a window by its level, relation, trend, noise, spikes and spectrum.

    The score is the largest departure from normal, in standard deviations. Normal is what the
    training windows show or, with `baseline`, the start of the window's own recording. Slow
    channels that may drift are given room to. docs/reference/events.md describes the method.

    `task=anomaly` picks it for windows.

    Example:
        >>> import numpy as np, pandas as pd, trainrig
        >>> noise = np.random.default_rng(0).normal(size=(600, 2))
        >>> normal = pd.DataFrame(noise, columns=["flow", "load"])
        >>> run = trainrig.train("window=16", data=normal, report=False, verbose=False)
        >>> last = run.predict(normal.assign(load=normal["load"] + 5)).iloc[-1]
        >>> print(last["is_anomaly"], last["worst_channel"], last["worst_view"])
        True load level
    """

    width: Tensor
    """(channels, features): how much longer than a normal tail that of each departure is."""
    drift: Tensor
    """With baselines, the median `Reference.drift` of those in training."""
    baselines_seen: Tensor

    def __init__(self) -> None:
        super().__init__("width", "drift", "baselines_seen")
        self.reference = Reference()
        self.double()  # Stored buffers are loaded in the type of these.
        self._latest: dict[int, Reference] = {}

    def forward(self, measured: Measured) -> Verdict:
        summary, size = Summary.of(measured.curves.transpose(1, 2)), measured.curves.shape[1]
        if measured.places and measured.places.baselines is not None:
            departures = self._from_baselines(summary, measured.places, size) / self.width
        else:
            departures = _from_training(self.reference, summary) / self.width
        # Unlike an index, the largest value passes on a NaN.
        sizes = departures.abs().flatten(1)
        score, worst = sizes.amax(dim=1), sizes.argmax(dim=1)
        channel, feature = worst // departures.shape[2], worst % departures.shape[2]
        band = None
        if departures.shape[2] > BANDS:
            edges = (score.new_tensor(band_edges(size)) - 0.5) / size
            band = edges[(feature - BANDS).clamp(min=0)[:, None] + torch.arange(2).to(feature)]
            band = band.where(feature[:, None] >= BANDS, torch.nan)
        none = torch.zeros_like(channel)
        return Verdict(score, channel, none, none, none, none, feature.clamp(max=BANDS), band)

    def fit(self, examples: Examples) -> None:
        device = self.width.device
        self.cpu()
        windows, places, size = _sample(examples)
        learn = self._fit_to_windows if places.baselines is None else self._fit_to_baselines
        departures, recordings, overlap = learn(windows, places, size)

        sizes, is_level = departures.abs(), _is_level(departures)
        largest = sizes.amax(dim=(1, 2)).numpy()
        tame = np.flatnonzero(largest <= max(np.median(largest), WILD))
        blocks = [tame[block] for block in blocks_of(recordings[tame], overlap)]
        self.width = _widths(sizes, blocks, overlap) * torch.where(is_level, 1, BURSTS)
        scores = (sizes / self.width).amax(dim=(1, 2)).numpy()
        # A feature that is widened for its bursts seldom gives the largest departure.
        comparisons = 1 + int(torch.where(is_level, 1, 0.1).mul(sizes.amax(dim=0) > 0).sum())
        self.to(device)
        examples.note_left_out(np.zeros(0, int), LeftOut(scores, blocks, overlap, comparisons))

    def _fit_to_windows(self, windows: Summary, places: Places, size: int) -> _Departures:
        """Fit the one reference. Each third of the windows is then judged by the other two."""
        overlap, parts = overlap_of(places.recordings, places.starts, size), []
        for block, others in folds_in_time(len(places.starts), 3, overlap):
            reference = Reference().fit(windows.take(others), size, overlap)
            parts.append(_from_training(reference, windows.take(block)))
        self.reference.fit(windows, size, overlap)
        return torch.cat(parts), places.recordings, overlap

    def _fit_to_baselines(self, windows: Summary, places: Places, size: int) -> _Departures:
        """Learn which features drift, and judge the normal windows after the baselines.

        If those are too few, each block of a baseline is judged by the rest of it instead.
        """
        recordings = places.by_baseline()
        recordings = recordings[:: math.ceil(len(recordings) / MOST_BASELINES)]
        cut = [_windows_of(baseline, size) for baseline, _ in recordings]
        drifts = [Reference().fit(own, size, overlap).drift for own, overlap in cut]
        self.drift = torch.stack(drifts).median(dim=0).values
        self.baselines_seen = self.drift.new_tensor(len(cut))

        at = _later(recordings, places.starts, size)
        later = places.take(at)
        if len(at) > ENOUGH_LATER * (overlap := overlap_of(later.recordings, later.starts, size)):
            departures = self._from_baselines(windows.take(torch.from_numpy(at)), later, size)
            return departures, later.recordings, overlap
        parts = []
        for own, overlap in cut:
            for block, others in folds_in_time(len(own.last), FOLDS, overlap):
                reference = Reference().fit(own.take(others), size, overlap)
                parts.append(self._from_baseline(reference, own.take(block), torch.zeros(1)))
        return torch.cat(parts), np.arange(len(cut)).repeat(len(own.last)), overlap

    def _from_baselines(self, summary: Summary, places: Places, size: int) -> Tensor:
        departures, references = torch.zeros_like(summary.features), {}
        for baseline, own in places.by_baseline():
            key = xxhash.xxh3_128_intdigest(np.ascontiguousarray(baseline).data)
            # A recording spans many batches, so the references of the latest batch are kept.
            if (reference := self._latest.get(key)) is None:
                windows, overlap = _windows_of(baseline, size)
                reference = Reference().fit(windows, size, overlap)
            references[key] = reference.to(departures.device)
            ages = torch.from_numpy((places.starts[own] + size) / len(baseline) - 1)
            at = torch.from_numpy(own)
            departures[at] = self._from_baseline(reference, summary.take(at), ages)
        self._latest = references
        return departures

    def _from_baseline(self, reference: Reference, summary: Summary, ages: Tensor) -> Tensor:
        """`ages` is the time since the baseline's end, in baselines."""
        ages = ages.to(self.drift).clamp(0, OLDEST)[:, None, None]
        allowance = _allowance(self.drift, ages)
        own = allowance.maximum(_allowance(reference.drift, ages)) + _doubt(reference)
        # Each baseline finds other relations, so those of training say little about its own.
        is_relation = torch.arange(own.shape[2], device=own.device) == RELATION
        allowance = own.where(is_relation | (self.baselines_seen < ENOUGH_BASELINES), allowance)
        allowance = allowance + CREEP * ages.clamp(max=4) * _is_level(reference.count)
        return reference.forward(summary, allowance)


def _from_training(reference: Reference, summary: Summary) -> Tensor:
    """New data is taken to lie twice as far from the training data as that is long."""
    return reference.forward(summary, _allowance(reference.drift, 2) + _doubt(reference))


def _allowance(drift: Tensor, age: Tensor | int) -> Tensor:
    """A random walk's variance about its earlier mean grows like this."""
    return 1 + drift * (1 + 3 * age)


def _doubt(reference: Reference) -> Tensor:
    """The variance to add to a level or a relation for resting on few independent values.

    Where many channels drift, the others may follow something slow that has been quiet so far.
    """
    drifting = (reference.drift[:, LEVEL] > 1).double().mean()
    return DOUBT * (1 + 3 * drifting) / reference.count * _is_level(reference.count)


def _is_level(like: Tensor) -> Tensor:
    """Return which of the features on the last axis are a level or a relation."""
    feature = torch.arange(like.shape[-1], device=like.device)
    return (feature == LEVEL) | (feature == RELATION)


def _sample(examples: Examples) -> tuple[Summary, Places, int]:
    """Return the summaries and the places of training windows in time order, and their size."""
    (first,) = next(examples.inputs(np.arange(1)))
    if first.places is None:
        raise ConfigError("WindowDetector needs windows. Set it.", "data_loader.args.window")
    if first.parameters is not None:
        raise ConfigError(
            "WindowDetector judges channels only. Leave the columns out, or use model=detector.",
            "data_loader.args.inputs",
        )
    _, size, channels = first.curves.shape
    features = channels * (BANDS + min(MOST_BANDS, len(band_edges(size))))
    step = math.ceil(examples.count / min(MOST_WINDOWS, max(512, MOST_VALUES // features)))
    summaries, places = [], []
    for (measured,) in examples.inputs(np.arange(0, examples.count, step)):
        summaries.append(Summary.of(measured.curves.cpu().transpose(1, 2)))
        places.append(measured.places)
    joined = Places.joined(places)
    order = np.lexsort((joined.starts, joined.recordings))
    return Summary.joined(summaries).take(torch.from_numpy(order)), joined.take(order), size


def _windows_of(baseline: np.ndarray, size: int) -> tuple[Summary, float]:
    """Summarise the windows of (samples, channels), and return their overlap too."""
    if len(baseline) < 2 * size:
        raise ConfigError(
            f"a baseline of {len(baseline):,} samples is too short for windows of {size:,}. It "
            "needs at least 2 of them, and about 30 to be judged well.",
            "data_loader.args.baseline",
        )
    stride = max(size // 4, 1, len(baseline) // 2048)
    windows = torch.tensor(baseline).unfold(0, size, stride)
    parts = windows.split(max(1, 2**20 // windows[0].numel()))
    return Summary.joined(list(map(Summary.of, parts))), max(size / stride, 1)


def _later(
    recordings: list[tuple[np.ndarray, np.ndarray]], all_starts: np.ndarray, size: int
) -> np.ndarray:
    """Return which windows after the baselines show how normal recordings go on.

    A known fault leaves a gap among them, and the process is given as long again to recover. No
    recording gives over three times as many as the median one, since new ones will differ.
    """
    kept = []
    for baseline, own in recordings:
        starts = all_starts[own]
        steps = np.diff(starts, prepend=starts[0])
        gaps = np.where(steps > size + 2 * np.median(steps), steps, 0)
        is_settled = starts >= np.maximum.accumulate(starts + gaps)
        kept.append(own[is_settled & (starts >= len(baseline))])
    usual = np.median([len(own) for own in kept if len(own)] or [1])
    return np.concatenate([own[:: max(1, math.ceil(len(own) / (3 * usual)))] for own in kept])


def _widths(sizes: Tensor, blocks: list[np.ndarray], overlap: float) -> Tensor:
    """Return by how much to divide each of (windows, channels, features) to give it a normal tail.

    What counts is the median block of time. So a feature that often cries wolf cannot set the
    threshold for the others, while a fault that slipped into training blinds nothing.
    """
    rarest = overlap / np.median([len(block) for block in blocks])
    shares = sizes.new_tensor([0.25, np.clip(rarest, 0.002, 0.1)])
    each = [sizes[torch.from_numpy(block)].quantile(1 - shares, dim=0) for block in blocks]
    normal = torch.special.ndtri(1 - shares / 2)[:, None, None]
    common, rare = torch.stack(each).median(dim=0).values / normal
    # The tail of bursts and spikes goes on growing beyond what a block can show.
    growth = (rare / common.clamp(min=0.5)).clamp(min=1).where(~_is_level(sizes), 1)
    return (common.maximum(rare * growth) / TOLERANCE).clamp(min=1)
