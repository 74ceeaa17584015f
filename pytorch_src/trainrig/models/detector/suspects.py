"""Finding the training records that may be faults, before anything is known to be normal."""

import torch
from torch import Tensor

from trainrig.data.threads import side_by_side
from trainrig.models.detector.distances import nearest_rows, smallest_distances, squared_distances
from trainrig.models.detector.views import ASPECTS, Aspects, robust_spread, rows_of

CROWD = 0.06
"""A share of the records. Faults are taken to be rarer than this, and so to have no crowd."""
MOST_SUSPECTS = 0.1
MOST_FAULTS = 0.08
"""If a larger share of the records stands out, those are not faults that slipped through."""
SCREEN_REFERENCES = 1024
FEWEST_OF_A_KIND = 6
MOST_COPIES = 16
CORE = 0.005
"""The share of the records that may stay normal as the core of a group that trails off."""


def remote_records(departure: Aspects) -> tuple[Tensor, Tensor]:
    """Return which records lie far from any crowd, in some aspect of some channel.

    The second result says which have no few close neighbours there either.
    """
    each = side_by_side(_remoteness, (rows_of(departure, a) for a in ASPECTS if a in departure))
    remoteness, near, far = (torch.cat(parts) for parts in zip(*each, strict=True))
    most, where = remoteness.max(dim=0, keepdim=True)
    is_remote = most > most.quantile(1 - MOST_SUSPECTS).clamp(min=2)
    return is_remote[0], (near > far / 2).gather(0, where)[0]


def regular_kinds(departure: Aspects, marks: Tensor, is_suspect: Tensor) -> Tensor:
    """Return which suspects are a kind of their own, by `marks` of (records, values).

    Marks are what a machine's program fixes, such as the duration. A kind has marks that no crowd
    has, and repeats them closely. Faults scatter, so of a group that trails off only the core is a
    kind: the few that lie closest together, if that is as close as most normal records do.
    """
    if not is_suspect.any():
        return is_suspect
    marks = marks - marks.median(dim=0).values
    marks = marks / robust_spread(marks).clamp(min=0.01)
    remoteness, near, far = (part[0] for part in _remoteness(marks[None]))
    apart = (is_suspect & (remoteness > 2)).nonzero()[:, 0]
    is_tight, far = (near < far / 10)[apart], far[apart]
    if not is_tight.any():
        return torch.zeros_like(is_suspect)
    is_beyond = (far >= far[:, None]) & (torch.cdist(marks[apart], marks[apart]) < far)
    rows = rows_of(departure, next(a for a in ("joint", "summary", "values") if a in departure))[0]
    count = min(FEWEST_OF_A_KIND, len(rows))
    spacing = smallest_distances(rows, rows, count).sqrt().mean(dim=1)
    own = spacing[apart].where(is_tight, torch.inf)
    is_core = own.argsort().argsort() < CORE * len(rows)
    is_core &= own < spacing[~is_suspect].quantile(0.85)
    is_kind = is_tight & (is_core | ((is_beyond & ~is_tight).sum(dim=1) < 2))
    return torch.zeros_like(is_suspect).index_put((apart,), is_kind)


def groups_of(rows: Tensor, is_suspect: Tensor) -> Tensor:
    """Number the groups of suspects from 1, the largest first. All other records get 0.

    Two suspects belong together if they are nearer to each other than to any normal record.
    `rows` are as `compressed` gives them.
    """
    if not is_suspect.any():
        return is_suspect.long()
    own = rows[is_suspect]
    to_normal = squared_distances(own, rows[~is_suspect]).amin(dim=1)
    linked = squared_distances(own, own) < to_normal.minimum(to_normal[:, None])
    first = torch.arange(len(own))
    while (lower := first.where(linked, first[:, None]).amin(dim=1)).ne(first).any():
        first = lower
    _, group, sizes = first.unique(return_inverse=True, return_counts=True)
    numbers = sizes.argsort(descending=True, stable=True).argsort() + 1
    groups = torch.zeros(len(rows), dtype=torch.int64)
    return groups.masked_scatter(is_suspect, (numbers * (sizes >= 3))[group])


def first_copies(rows: Tensor) -> Tensor:
    """Return for each `compressed` record the first that is an exact or near copy, or itself.

    A record that recurs more than `MOST_COPIES` times, or makes up an eighth of all, is a usual
    value and has no copies.
    """
    count = min(MOST_COPIES + 1, len(rows) // 8 + 1)
    squares, nearest = nearest_rows(rows, count)
    usual = squares[:, -1:].minimum(squares[:, -1].median())
    itself = torch.arange(len(rows))[:, None]
    return nearest.where(squares + 1e-9 < usual / 100, itself).amin(dim=1)


def _remoteness(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For (channels, records, features): how remote each record is, and two distances.

    They are those to its few nearest records and to a crowd. The remoteness is the latter on a
    scale where the median record has 0, and the ninth of ten has 1.
    """
    references = rows[:, : max(256, min(SCREEN_REFERENCES, 2 * SCREEN_REFERENCES // len(rows)))]
    count = references.shape[1]
    crowd = min(count, max(3, round(CROWD * count)))
    few = min(crowd, FEWEST_OF_A_KIND) - 1
    near, far = smallest_distances(rows, references, crowd)[..., [few, -1]].sqrt().unbind(dim=2)
    logarithm = (far + 0.01).log()
    middle, ninth = logarithm.quantile(torch.tensor([0.5, 0.9]), 1, True, interpolation="lower")
    return (logarithm - middle) / (ninth - middle).clamp(min=0.05), near, far


def compressed(departure: Aspects) -> Tensor:
    """All aspects with equal weight, in 64 random directions, which keep distances roughly."""
    flat = torch.cat([part.flatten(1) / part.shape[1] ** 0.5 for part in departure.values()], dim=1)
    random = torch.Generator().manual_seed(0)
    return (flat @ torch.randn(flat.shape[1], 64, generator=random)).double()
