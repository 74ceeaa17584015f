"""Which of a source's records are used, and an account of all the others."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from trainrig.data.cache.lookup import refuse_damage
from trainrig.data.options import LoaderOptions
from trainrig.data.record_table import Where, matching_rows
from trainrig.data.source import SPLITS, Source
from trainrig.errors import DataError
from trainrig.formatting import counted
from trainrig.terminal import log


@runtime_checkable
class PartlyMeasured(Protocol):
    """A source that knows, without reading them, which records lack some of its fields."""

    def leave_out_unmeasured(
        self, indices: np.ndarray, names: Collection[str]
    ) -> tuple[np.ndarray, list[str]]:
        """Return those of `indices` that have `names`, and sentences that count the others."""


@dataclass(frozen=True)
class Selection:
    """Boolean masks over a source's records."""

    wanted: np.ndarray
    """Whether each passes `where`, and is not known to lack a measurement that is needed."""
    usable: np.ndarray
    """Whether each is wanted and on disk."""

    @property
    def absent(self) -> np.ndarray:
        return self.wanted & ~self.usable


def select(
    source: Source, where: Where | None, needed: Collection[str], options: LoaderOptions
) -> Selection:
    """Filter the records. One without a file is absent only if a `needed` value is in files."""
    if source.unreadable and options.on_error == "raise":
        raise refuse_damage(source.unreadable[0])
    wanted = matching_rows(where, source.deciding(where), len(source))
    if amendment := source.record_table.amendment:
        wanted &= ~amendment.withheld
    wanted[list(source.damaged)] = True  # Nobody can tell whether they would pass.
    needs_files = not set(needed) <= source.columns.keys()
    usable = wanted & source.present() if needs_files else wanted
    if not usable.any():
        place = source.location or "the data"
        if not len(source):
            raise DataError(f"There is no {source.noun} in {place}, as this loader reads it.")
        if not wanted.any():
            raise DataError(
                f"None of the {counted(len(source), 'record')} in {place} passes `where`."
            )
        raise DataError(
            f"None of the {counted(int(wanted.sum()), 'record')} of {place} is on disk."
        )
    if not isinstance(source, PartlyMeasured):
        return Selection(wanted, usable)
    kept, omissions = source.leave_out_unmeasured(np.flatnonzero(usable), needed)
    if not len(kept):
        raise DataError(f"No record is left. {' '.join(omissions)}")
    for omission in omissions:
        log.warning(omission)
    unmeasured = usable & ~np.isin(np.arange(len(source)), kept)
    return Selection(wanted & ~unmeasured, usable & ~unmeasured)


def count_by_split(source: Source, mask: np.ndarray) -> dict[str, Any]:
    """Count the records in `mask` by the data's own split, and in `total`."""
    marks = source.own_split()
    counts = {} if marks is None else {s: int((marks[mask] == s).sum()) for s in SPLITS}
    return counts | {"total": int(mask.sum())}
