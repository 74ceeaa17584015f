"""Synthetic events in the `npy` layout: showers, labelled by the trigger hardware's rule."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from trainrig.data.location import SYNTHETIC_MARK
from trainrig.errors import ConfigError
from trainrig.tasks.condensation import NCOLS, NROWS, NTIME, TRIGGER_MEV
from trainrig.terminal import progress_bar

CACHED_NAME = "nps-synthetic-v1"
DEFAULT_RECORDS = 6000
MOST_RECORDS = 1_000_000

SEED_MEV, LEAST_MEV, SATURATION_MEV = 150.0, 10.0, 8191.0
WINDOW_SAMPLES, DEAD_SAMPLES = 5, 8
SPOTS, REACH = 4096, 8
GRID = np.array([NCOLS, NROWS])


def write_demo(
    folder: str | Path,
    records: int = DEFAULT_RECORDS,
    seed: int = 0,
    *,
    crowded: bool = False,
    noise: bool = False,
) -> None:
    """Write `records` events, a folder each. `crowded` and `noise` are `simulate_event`'s."""
    if not 1 <= records <= MOST_RECORDS:
        raise ConfigError(f"NPS demo data has 1 to {MOST_RECORDS:,} events, not {records:,}.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, SYNTHETIC_MARK).write_text(
        "Synthetic events in the layout of the NPS calorimeter. Nothing here was measured.\n",
        encoding="utf-8",
    )
    with progress_bar("Writing synthetic events", records) as update:
        for number in range(records):
            random = np.random.default_rng([seed, number])
            event = simulate_event(random, crowded=crowded, noise=noise)
            write_event(Path(folder, str(number)), event)
            update(number + 1)


def write_event(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    folder.mkdir(parents=True)
    for stem, values in arrays.items():
        np.save(folder / f"{stem}.npy", values)


def simulate_event(
    random: np.random.Generator, *, crowded: bool = False, noise: bool = False
) -> dict[str, np.ndarray]:
    """Simulate an event's six arrays, by file stem, as the detector's writer lays them out.

    `crowded` puts most showers beside another at the same time. `noise` keeps the hits that are in
    no cluster, which the writer drops.
    """
    showers = _showers(random, crowded)
    hits = _as_read_out(np.concatenate([*showers, _scattered(random)]))
    return label(hits, noise=noise) | {"waveforms": _waveforms(hits)}


def shower_shape(centre: np.ndarray) -> np.ndarray:
    """Return the share of a shower's energy in each block around `centre`, as (columns, rows)."""
    side = 2 * REACH + 1
    blocks = np.rint(_spots() + (centre - np.rint(centre))).clip(-REACH, REACH).astype(int) + REACH
    return np.bincount(blocks @ [side, 1], minlength=side**2).reshape(side, side) / SPOTS


def label(hits: np.ndarray, *, noise: bool) -> dict[str, np.ndarray]:
    """Cluster `hits`, whose columns are energy, time, column and row. Each seed comes first."""
    energy = hits[:, 0]
    near = (np.abs(hits[:, None, 1:] - hits[:, 1:]) <= [WINDOW_SAMPLES, 1, 1]).all(axis=2)
    seeds = np.flatnonzero((energy >= SEED_MEV) & ~(near & (energy > energy[:, None])).any(axis=1))
    rows: list[int] = []
    clusters, types, edges = [], [], []
    for cluster, seed in enumerate(seeds):
        members = [seed, *(hit for hit in np.flatnonzero(near[seed]) if hit != seed)]
        edges += [(len(rows), len(rows) + place) for place in range(1, len(members))]
        rows += map(int, members)
        clusters += [cluster] * len(members)
        types += [int(energy[members].sum() >= TRIGGER_MEV)] * len(members)
    leftovers = np.flatnonzero(~near[seeds].any(axis=0)).tolist() if noise else []
    return {
        "hits": hits[rows + leftovers, :2],
        "geometry": hits[rows + leftovers, 2:],
        "cluster_index": np.array(clusters + [-1] * len(leftovers), np.int64),
        "cluster_type": np.array(types + [0] * len(leftovers), np.int64),
        "edge_index": np.array(edges, np.int64).reshape(2, -1),
    }


@cache
def _spots() -> np.ndarray:
    """Return points of equal energy around a shower's axis, in blocks: a core and a wide tail."""
    random = np.random.RandomState(0)
    radii = np.sort(random.gamma(2, np.where(np.arange(SPOTS) < 0.85 * SPOTS, 0.175, 0.63)))
    angles = np.arange(SPOTS) * np.pi * (3 - np.sqrt(5))
    return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _showers(random: np.random.Generator, crowded: bool) -> list[np.ndarray]:
    showers: list[np.ndarray] = []
    centre, time = np.zeros(2), 0.0
    for _ in range(random.integers(1, 7)):
        is_beside = bool(showers) and random.random() < (0.7 if crowded else 0.3)
        if is_beside:
            angle = random.uniform(0, 2 * np.pi)
            step = random.uniform(2, 3) * np.array([np.cos(angle), np.sin(angle)])
            centre = (centre + step).clip(-0.49, GRID - 0.51)
        else:
            centre = random.uniform(-0.5, GRID - 0.5)
        if not (is_beside and crowded):
            time = random.uniform(15, 93)
        deposits = shower_shape(centre) * 300 * 20 ** random.random()
        deposits *= random.normal(1, 0.03, deposits.shape)
        is_seen = deposits >= LEAST_MEV
        blocks = np.argwhere(is_seen) - REACH + np.rint(centre)
        hits = np.column_stack([deposits[is_seen], random.normal(time, 1, len(blocks)), blocks])
        showers.append(hits[((blocks >= 0) & (blocks < GRID)).all(axis=1)])
    return showers


def _scattered(random: np.random.Generator) -> np.ndarray:
    count = random.integers(0, 11)
    values = random.uniform([LEAST_MEV, 0], [100, NTIME - 1], (count, 2))
    return np.column_stack([values, random.integers(0, GRID, (count, 2))])


def _as_read_out(hits: np.ndarray) -> np.ndarray:
    """Round times to whole samples, and add a pulse that closely follows another to that one."""
    kept: list[list[float]] = []
    for energy, time, *block in hits[np.lexsort(hits.T[1:])].tolist():
        if kept and kept[-1][2:] == block and round(time) - kept[-1][1] < DEAD_SAMPLES:
            kept[-1][0] = min(kept[-1][0] + energy, SATURATION_MEV)
        else:
            kept.append([min(energy, SATURATION_MEV), round(time), *block])
    return np.array(kept, float).reshape(-1, 4)


def _waveforms(hits: np.ndarray) -> np.ndarray:
    """Simulate a waveform for each block that was hit, in block order and not the labels'."""
    blocks, row_of = np.unique(hits[:, 3] * NCOLS + hits[:, 2], return_inverse=True)
    since = (np.arange(NTIME) - hits[:, 1:2] + 1).clip(0)
    waveforms = np.zeros((len(blocks), NTIME))
    np.add.at(waveforms, row_of, hits[:, :1] * since * np.exp(-since / 1.5) / 1.5**2)
    return waveforms
