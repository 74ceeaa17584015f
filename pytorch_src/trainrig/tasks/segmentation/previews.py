"""Small slices of a scan and its labels, which stay in memory for the report."""

import numpy as np

from trainrig.data.volumes import UNLABELLED

SIDE = 96
WHITE = 255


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
