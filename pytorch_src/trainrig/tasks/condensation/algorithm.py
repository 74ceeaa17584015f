"""Object condensation itself: the loss that draws hits together, and the clusters that follow."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

MOST_BETA = 0.9999
"""At 1, a hit's charge would be infinite."""


def condensation_terms(
    x_c: Tensor,
    beta: Tensor,
    logit: Tensor,
    y: Tensor,
    cluster_type: Tensor,
    batch: Tensor,
    *,
    q_min: float = 0.3,
    margin: float = 1.0,
    noise_idx: int = -1,
) -> dict[str, Tensor]:
    """Return the unweighted terms `attr`, `repul`, `coward`, `noise` and `feat`, summed.

    `x_c` is (N, C), and the rest are (N,) or (N, 1). Clusters are numbered within each event.
    """
    beta, logit, y, cluster_type = (v.reshape(-1) for v in (beta, logit, y, cluster_type))
    is_noise, hits = y == noise_idx, batch.bincount()
    signal = (~is_noise).nonzero()[:, 0]
    object_of, event_of, sizes = _objects(y[signal], batch[signal])
    centres = _highest(beta.detach()[signal], signal, object_of, len(sizes))
    beta = beta.clamp(max=MOST_BETA)
    charge = beta.atanh().square() + q_min

    def per_event(values: Tensor, events: Tensor) -> Tensor:
        return beta.new_zeros(len(hits)).index_add(0, events, values.to(beta.dtype))

    objects = event_of.bincount(minlength=len(hits))
    pull = 1 / (sizes * per_event(sizes > 1, event_of).clamp(min=1)[event_of])
    push = 1 / ((hits[event_of] - sizes).clamp(min=1) * objects[event_of])

    hit, target = _pairs(batch, objects)
    centre = centres[target]
    is_member = torch.full_like(y, -1).index_put((signal,), object_of)[hit] == target
    distance = torch.linalg.vector_norm(
        x_c.index_select(0, hit) - x_c.index_select(0, centre), dim=1
    )
    charges = charge.index_select(0, hit) * charge.index_select(0, centre)

    is_known = (cluster_type >= 0) & (objects[batch] > 0)
    errors = torch.nn.functional.binary_cross_entropy_with_logits(
        logit, (cluster_type > 0).to(logit.dtype), reduction="none"
    )
    weighted_errors = per_event(charge.masked_fill(is_noise, q_min) * errors * is_known, batch)
    weights = per_event(charge * is_known, batch)
    return {
        "attr": (charges * distance.square() * (pull[target] * is_member)).sum(),
        "repul": (charges * (margin - distance).relu() * (push[target] * ~is_member)).sum(),
        "coward": ((1 - beta.index_select(0, centres)) / objects[event_of]).sum(),
        "noise": (beta * (is_noise / per_event(is_noise, batch).clamp(min=1)[batch])).sum(),
        "feat": (weighted_errors / weights.where(weights > 0, 1)).sum(),
    }


def _objects(labels: Tensor, events: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Objects numbered through the batch, by event: each hit's, and each one's event and size."""
    distinct, codes = labels.unique(return_inverse=True)
    span = max(1, len(distinct))
    keys, object_of, sizes = (events * span + codes).unique(return_inverse=True, return_counts=True)
    return object_of, keys // span, sizes


def _highest(beta: Tensor, rows: Tensor, object_of: Tensor, count: int) -> Tensor:
    """The row of each object's highest beta, and the first of equals. NaN counts as highest."""
    peak = beta.new_zeros(count).scatter_reduce(0, object_of, beta, "amax", include_self=False)
    is_peak = ~(beta < peak[object_of])
    return rows.new_zeros(count).scatter_reduce(
        0, object_of[is_peak], rows[is_peak], "amin", include_self=False
    )


def _pairs(batch: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """Every hit with every object of its own event."""
    counts, first_object = objects[batch], (objects.cumsum(0) - objects)[batch]
    hit = torch.repeat_interleave(counts)
    shifts = first_object - (counts.cumsum(0) - counts)
    return hit, torch.arange(len(hit), device=hit.device) + shifts[hit]


Rule = Literal["paper", "upstream"]


def cluster_hits(
    x_c: ArrayLike,
    beta: ArrayLike,
    logit: ArrayLike,
    batch: ArrayLike,
    *,
    beta_thres: float = 0.5,
    dist_thres: float = 0.5,
    q_min: float = 0.3,
    empty_idx: int = -1,
    clustering: Rule = "paper",
) -> dict[str, np.ndarray]:
    """Each hit's `object_ids`, its `min_d` to a seed, and its object's mean `trigger_logit`.

    By the `paper`, seeds are taken by falling beta, and none lies within `dist_thres` of another.
    By `upstream`, every hit above `beta_thres` is one, in row order. A hit that is in no object
    gets `empty_idx`, and keeps its own logit. `x_c` is (N, C), and the rest are (N,) or (N, 1).
    """
    space, events = np.asarray(x_c, float), np.asarray(batch, int).ravel()
    betas, logits = np.asarray(beta).ravel(), np.asarray(logit, float).ravel()
    # Equal betas are told apart by their places, so that the order of rows decides nothing.
    keys = [*space.T, -betas] if clustering == "paper" else []
    waiting = np.lexsort([*keys, events])
    waiting = waiting[betas[waiting] > beta_thres]

    nearest, min_d = np.full(len(space), -1), np.full(len(space), np.inf)
    seed_of, number = np.empty(events.max(initial=-1) + 1, int), np.full(len(space), -1)
    turn = 0
    while len(waiting):  # In each turn, every event that has a seed left takes its next.
        is_seed = np.diff(events[waiting], prepend=-1) > 0
        seed_of[:] = -1
        seed_of[events[waiting[is_seed]]] = waiting[is_seed]
        hits = np.flatnonzero(seed_of[events] >= 0)
        distances = np.linalg.norm(space[hits] - space[seed_of[events[hits]]], axis=1)
        is_nearer = distances < min_d[hits]
        hits = hits[is_nearer]
        nearest[hits], number[hits], min_d[hits] = seed_of[events[hits]], turn, distances[is_nearer]
        waiting, turn = waiting[~is_seed], turn + 1
        if clustering == "paper":
            waiting = waiting[min_d[waiting] > dist_thres]

    joined = min_d <= dist_thres
    seeds = nearest[joined]
    charge = np.arctanh(np.minimum(betas[joined], MOST_BETA, dtype=float)) ** 2 + q_min
    pooled = logits.copy()
    pooled[joined] = (
        np.bincount(seeds, charge * logits[joined])[seeds] / np.bincount(seeds, charge)[seeds]
    )
    return {
        "object_ids": np.where(joined, number + 1, 0) + empty_idx,
        "min_d": min_d,
        "trigger_logit": pooled,
    }
