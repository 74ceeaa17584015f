"""Finding samples by their scalars."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainrig.datasets.shards.index import Index
from trainrig.datasets.shards.samples import values_of


@dataclass(frozen=True)
class SampleLocation:
    """`shard` is the tar's name without `.tar`, and `offset` the sample's first byte in it."""

    shard: str
    key: str
    offset: int


def locate_matches(
    index: Index, samples: Iterable[tuple[int, Any]], where: Callable[[Any], Any]
) -> list[SampleLocation]:
    """Locate the (position, sample) pairs that `where`, given their scalars' table, selects."""
    import pandas as pd

    positions, rows = [], []
    for position, sample in samples:
        values = values_of(sample).items()
        rows.append({n: v for n, v in values if not isinstance(v, np.ndarray | bytes | dict)})
        positions.append(position)
    if not rows:
        return []
    table = pd.DataFrame(rows).assign(
        __key__=[index.key(position) for position in positions],
        __offset__=index.offsets[positions],
        __size__=index.sizes[positions],
    )
    return [
        SampleLocation(index.paths[index.shards[at]].stem, index.key(at), int(index.offsets[at]))
        for at in np.array(positions)[table.loc[where(table)].index]
    ]
