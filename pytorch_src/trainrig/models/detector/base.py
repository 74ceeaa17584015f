"""`Detector`: what the built-in detectors take, what they return, and how they draw a sample."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainrig.data.threads import idle_cores
from trainrig.models.base import Examples, Model
from trainrig.models.detector.distances import Fitted
from trainrig.models.detector.features import Measured

MOST_RECORDS, FEWEST_RECORDS = 8192, 512
"""Of more training records than this, a random sample is used."""
PRIOR_RECORDS = 10
"""With this many records, a distance's scale is half measured and half assumed."""


class Verdict(NamedTuple):
    """What a detector finds for each record of a batch."""

    score: Tensor
    channel: Tensor
    first: Tensor
    """The first point of the worst stretch, in the outline of that channel."""
    last: Tensor
    neighbours: Tensor
    """(records, neighbours, points): that channel's nearest normal outlines, in its own unit."""
    durations: Tensor
    """(records, neighbours): of each neighbour, as a multiple of the record's own."""
    view: Tensor | None = None
    """The view in which the record is most unusual, as an index into `VIEWS`."""
    band: Tensor | None = None
    """(records, 2): the frequencies to blame in cycles per row, or NaN for another view."""
    symptoms: Sequence[Tensor] = ()
    """How the record departs from normal, with signs: each is (records, ...), in normal spreads.

    The first is (records, points, channels), and runs along the curve. A table has one point.
    """
    distances: Tensor | None = None
    """(records, ...): the standardised distances that make up the score."""


class Screening(NamedTuple):
    """What a fit found out about the training records that it used."""

    positions: Tensor
    """Among the records as they were handed in."""
    scores: Tensor
    """Each is from a refit that left its record out."""
    groups: Tensor | None = None
    """-1 for a normal record, 0 for a lone suspect, and from 1 for each group of suspects."""
    fence: float | None = None
    """The score above which a record that is said to be normal is taken for a fault."""


class Detector(Fitted, Model):
    """A model that learns from normal records, and gives a `Verdict` on any record."""

    holds_records = True

    def fit(self, examples: Examples) -> None:
        batches = (measured for (measured,) in examples.inputs(np.arange(examples.count)))
        found = self.learn(batches)
        examples.note_left_out(found.positions.numpy(), found)

    @torch.no_grad()
    def learn(self, batches: Iterable[Measured]) -> Screening:
        """Fit to normal records. That runs on the CPU, so that every device gives one result."""
        device = next(self.buffers()).device
        with idle_cores():
            found = self.cpu()._learn(batches)
        self.to(device)
        return found

    @abstractmethod
    def _learn(self, batches: Iterable[Measured]) -> Screening: ...

    @abstractmethod
    def from_mean(self, measured: Measured) -> Tensor:
        """Return the plain distance of each outline from the expected one, as a baseline."""

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *more: Any) -> None:
        # A run may start from the weights of one that had no detector.
        if not any(name.startswith(prefix) for name in state):
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *more)


def random_sample(
    batches: Iterable[Sequence[Tensor | None]], most_values: int = 2**62
) -> tuple[Tensor, list[Any]]:
    """Draw records in random order, and return their positions and their parts.

    Each batch is a list of parts with a row per record, or None. The sample has `MOST_RECORDS` at
    most, or fewer to stay within `most_values`. No more than twice as many are in memory.
    """
    random = torch.Generator().manual_seed(0)
    held: list[list[Tensor]] = []

    def best() -> list[Tensor]:
        lots, *parts = (torch.cat(column) for column in zip(*held, strict=True))
        kept = lots.argsort()[:most]
        return [part[kept] for part in (lots, *parts)]

    count = seen = 0
    for batch in batches:
        given = [part.cpu() for part in batch if part is not None]
        values = sum(part[0].numel() for part in given)
        most = min(MOST_RECORDS, max(FEWEST_RECORDS, most_values // values))
        lots = torch.rand(len(given[0]), generator=random, dtype=torch.float64)
        held.append([lots, torch.arange(seen, seen := seen + len(lots)), *given])
        if (count := count + len(lots)) > 2 * most:
            held, count = [best()], most
    _, positions, *parts = best()
    return positions, [None if part is None else parts.pop(0) for part in batch]
