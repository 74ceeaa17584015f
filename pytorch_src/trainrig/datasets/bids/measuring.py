"""Measuring the training scans, for `model=auto` to plan by."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trainrig.data import Record
from trainrig.data.volumes import UNLABELLED, ScanFacts, strays
from trainrig.datasets.bids.source import BIDSSource
from trainrig.errors import DamagedRecordError, DataError

MOST_SCANS_READ = 50
AIR_HOUNSFIELD = (-3100, -900)
"""Where the lowest value of a CT scan lies: air, or the scanner's filling outside its view."""


def measure_scans(source: BIDSSource, training: np.ndarray) -> ScanFacts:
    """Read up to 50 of the `training` scans, evenly spread. Damaged ones are passed over."""
    chosen = training[np.unique(np.linspace(0, len(training) - 1, MOST_SCANS_READ).astype(int))]
    images = source.images
    read, shapes, damage = [], [], None
    lowest, labelled = defaultdict(list), defaultdict(list)
    positions, broken = defaultdict(list), set()
    across = source.orientation.replace("L", "R").index("R")
    for index in chosen.tolist():
        try:
            record = source.read(index, [*images, *source.masks[:1]])
        except DamagedRecordError as error:
            damage = error
        else:
            mask = _mask_of(record, source)
            read.append(index)
            shapes.append(mask.shape)
            for name in images:
                lowest[name].append(record[name].min())
                values = record[name][mask > 0].ravel()
                labelled[name].append(values[:: len(values) // 10_000 + 1])
            for label, (position, is_whole) in _measure_labels(mask, across).items():
                positions[label].append(position)
                broken |= set() if is_whole else {label}
    if not read:
        raise DataError(f"No training scan can be read. {damage}")
    sizes = source.voxel_sizes(read)
    has_sides = any(_keeps_to_a_side(np.array(found)) for found in positions.values())
    return ScanFacts(
        orientation=source.orientation,
        voxel_sizes=sizes,
        lengths=sizes * shapes,
        ranges={name: _ct_range(lowest[name], labelled[name]) for name in images},
        one_piece=sorted(positions.keys() - broken),
        mirror=[] if has_sides else [across],
    )


def _mask_of(record: Record, source: BIDSSource) -> np.ndarray:
    if source.masks:
        return record[source.masks[0]]
    return np.full(record[source.first].shape[:3], UNLABELLED)


def _measure_labels(mask: np.ndarray, axis: int) -> dict[int, tuple[list[float], bool]]:
    """Each label's mean position and variance along `axis`, and whether it is one piece.

    Positions are shares of the volume's width, counted from its middle.
    """
    from scipy import ndimage

    found = {}
    for label, box in enumerate(ndimage.find_objects(np.maximum(mask, 0)), 1):
        if box is not None:
            inside = mask[box] == label
            at = (inside.nonzero()[axis] + box[axis].start + 0.5) / mask.shape[axis] - 0.5
            # A tracing often leaves a few stray voxels, which are no second piece.
            found[label] = [at.mean(), at.var()], strays(inside).sum() <= 0.01 * len(at)
    return found


def _keeps_to_a_side(positions: np.ndarray) -> bool:
    """Whether a label lies further off the middle than it spreads, within and between scans."""
    means, variances = positions.T
    return bool(abs(means.mean()) > math.sqrt(means.var() + variances.mean()))


def _ct_range(
    lowest: Sequence[float], labelled: Sequence[np.ndarray]
) -> tuple[float, float] | None:
    values = np.concatenate(labelled)
    values = values[np.isfinite(values)]
    if not (AIR_HOUNSFIELD[0] <= np.median(lowest) <= AIR_HOUNSFIELD[1] and len(values)):
        return None
    low, high = np.percentile(values, [0.5, 99.5]).round(1).tolist()
    return (low, high) if low < high else None
