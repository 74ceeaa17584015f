"""From a model's output to objects and their trigger decisions, for all events at once."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from trainrig.tasks.condensation.loss import MOST_BETA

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
