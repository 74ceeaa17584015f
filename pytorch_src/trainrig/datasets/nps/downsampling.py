"""Thinning out the noise hits of training events."""

import numpy as np

from trainrig.data import Augmentation, Fields, Record


class DownsampleNoise(Augmentation):
    """Keeps at most `int((signal hits + 1) * mask_scale)` random noise hits of an event."""

    def __init__(self, mask_scale: float = 1.0, noise_idx: int = -1) -> None:
        if not 0 <= mask_scale < np.inf:
            raise ValueError(f"mask_scale is {mask_scale}, but should be 0 or more.")
        self.mask_scale, self.noise_idx = mask_scale, noise_idx

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        is_kept = record["y"].ravel() != self.noise_idx
        noise, most = np.flatnonzero(~is_kept), int((is_kept.sum() + 1) * self.mask_scale)
        if len(noise) <= most:
            return {}
        is_kept[random.choice(noise, most, replace=False)] = True
        thinned = {name: record[name][is_kept] for name, f in fields.items() if f.level == "node"}
        if "edge_index" in record:
            is_whole = is_kept[record["edge_index"]].all(axis=1)
            thinned |= {n: record[n][is_whole] for n, f in fields.items() if f.level == "edge"}
            thinned["edge_index"] = (is_kept.cumsum() - 1)[thinned["edge_index"]]
        return thinned
