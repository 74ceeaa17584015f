"""Synthetic events in the `npy` layout."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainrig.data.location import SYNTHETIC_MARK
from trainrig.datasets.nps.simulation import simulate_event
from trainrig.errors import ConfigError
from trainrig.terminal import progress_bar

__all__ = ["write_demo", "write_event"]

CACHED_NAME = "nps-synthetic-v1"
DEFAULT_RECORDS = 6000
MOST_RECORDS = 1_000_000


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
