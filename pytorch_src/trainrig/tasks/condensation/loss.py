"""The loss of object condensation (Kieseler 2020), normalised as upstream does it."""

import torch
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
