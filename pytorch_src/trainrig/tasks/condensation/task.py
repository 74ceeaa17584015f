"""The task: group an event's hits into clusters, and flag those that fire the trigger.

Object condensation is a loss that draws hits together, and the clusters that follow. Its baseline
is DBSCAN on column, row and scaled time, with an energy sum for the trigger."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from trainrig.config.schema import Seed
from trainrig.data import Batch, Source
from trainrig.data.batch import to_numpy
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.tasks.base import Outputs, Problem, Tally, Task
from trainrig.tasks.condensation import TRIGGER_MEV, results
from trainrig.tasks.condensation.results import Agreement, groups_of, matrix_scores
from trainrig.tasks.hooks import Exportable

Probability = Annotated[float, pydantic.Field(ge=0, le=1)]
TUNING_EVENTS = 400

Rule = Literal["paper", "upstream"]


class ObjectCondensation(Task, Exportable):
    """Calls `model(x, pos, batch)` for `x_c` (N, C), `beta` (N, 1) and a trigger logit (N, 1).

    The arguments down to `noise_idx` shape the loss, and the rest the clustering and its figures.
    """

    score = "pairwise_f1"
    maximised = (
        "pairwise_f1",
        "pairwise_precision",
        "pairwise_recall",
        "trigger_roc_auc",
        "trigger_accuracy",
    )
    outside_the_graph = ("Clustering the hits, and pooling each cluster's trigger logit",)
    adjustable = (
        *("q_min", "beta_thres", "dist_thres", "sig_thres", "empty_idx", "clustering"),
        *("figures", "num_det_plots", "seed"),
    )

    def __init__(
        self,
        q_min: PositiveFloat = 0.3,
        margin: PositiveFloat = 1.0,
        attr_scale: NonNegativeFloat = 1.0,
        repul_scale: NonNegativeFloat = 1.0,
        coward_scale: NonNegativeFloat = 1.0,
        noise_scale: NonNegativeFloat = 0.1,
        feat_scale: NonNegativeFloat = 1.0,
        noise_idx: int = -1,
        beta_thres: Probability = 0.5,
        dist_thres: NonNegativeFloat = 0.5,
        sig_thres: Probability = 0.5,
        empty_idx: int = -1,
        clustering: Rule = "paper",
        figures: bool = True,
        num_det_plots: NonNegativeInt = 10,
        seed: Seed = 42,
    ) -> None:
        super().__init__()
        self.scales = {
            "attr": attr_scale,
            "repul": repul_scale,
            "coward": coward_scale,
            "noise": noise_scale,
            "feat": feat_scale,
        }
        self.q_min, self.margin, self.sig_thres = q_min, margin, sig_thres
        self.marks = results.Marks(noise_idx, empty_idx)
        self.rule: dict[str, Any] = {
            "beta_thres": beta_thres,
            "dist_thres": dist_thres,
            "clustering": clustering,
        }
        self.figures, self.num_det_plots, self.seed = figures, num_det_plots, seed

    def setup(self, problem: Problem) -> None:
        super().setup(problem)
        if {field.name for field in problem.targets} != {"y", "cluster_type"}:
            raise ConfigError(
                "object condensation needs [y, cluster_type], which only npy events have.",
                "data_loader.args.target",
            )

    @property
    def out_features(self) -> None:
        """Offer the model no sizes, since upstream builds it from its `args` alone."""
        return None

    def fit(self, batches: Iterable[Batch]) -> None:
        parts: list[Outputs] = []
        for batch in batches:
            parts.append(results.by_event(_measured(batch), to_numpy(batch["ptr"])))
            if sum(len(part["time"]) for part in parts) >= TUNING_EVENTS:
                break
        events = {n: np.concatenate([part[n] for part in parts])[:TUNING_EVENTS] for n in parts[0]}
        self.fitted["dbscan"] = tune_dbscan(results.by_hit(events), self.marks.noise)

    def call(self, model: Callable[..., Any], inputs: Sequence[Tensor], batch: Batch) -> Any:
        if len(inputs) != 2:
            raise ConfigError("object condensation needs [x, pos].", "data_loader.args.inputs")
        hits, output = inputs[0].shape[0], model(*inputs, batch["batch"])
        parts = output if isinstance(output, tuple | list) else [output]
        shapes = [tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
        if (
            len(parts) != 3
            or any(shape not in ((hits,), (hits, 1)) for shape in shapes[1:])
            or (len(shapes[0]), shapes[0][:1]) != (2, (hits,))
        ):
            raise ConfigError(
                f"for N = {hits} hits it should return x_c (N, C), beta (N, 1) and a trigger "
                f"logit (N, 1), but it returns {', '.join(map(str, shapes))}.",
                "model",
            )
        return parts[0].float(), parts[1].float().flatten(), parts[2].float().flatten()

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, float]:
        (x_c, beta, logit), labels = output, (batch["y"], batch["cluster_type"], batch["batch"])
        terms = condensation_terms(
            x_c,
            beta,
            logit,
            *labels,
            q_min=self.q_min,
            margin=self.margin,
            noise_idx=self.marks.noise,
        )
        total: Any = sum(self.scales[name] * term for name, term in terms.items())
        return total, len(batch.ids)

    def decode(self, output: Any, batch: Batch) -> Outputs:
        x_c, beta, logit = map(to_numpy, output)
        if ((beta < 0) | (beta > 1)).any():
            raise ConfigError("its beta should lie between 0 and 1, as after a sigmoid.", "model")
        events, ptr = to_numpy(batch["batch"]), to_numpy(batch["ptr"])
        found = cluster_hits(
            x_c, beta, logit, events, q_min=self.q_min, empty_idx=self.marks.empty, **self.rule
        )
        probability = np.exp(-np.logaddexp(0, -found["trigger_logit"]))
        hits = {
            "min_d": found["min_d"].astype(np.float32),
            "beta": beta,
            "x_c": x_c,
            "object_ids": found["object_ids"],
            **_measured(batch),
            "trigger_logit": found["trigger_logit"],
            "trigger_probability": probability,
            "is_triggered": probability > self.sig_thres,
        }
        return results.counts(hits, events, ptr, self.marks) | results.by_event(hits, ptr)

    def graph_outputs(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        return dict(zip(("x_c", "beta", "trigger_logit"), output, strict=True))

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        hits = results.by_hit(outputs, ("object_ids", "trigger_logit", "is_triggered"))
        hits |= _measured(batch)
        truth, flagged, logit = results.known_triggers(hits)
        pairs = results.agreement(hits, len(batch.ids), self.marks).pair_matrices().sum(axis=0)
        return {
            "pairs": (pairs, 1),
            "trigger": (results.confusion(truth, flagged), 1),
            # ROC AUC is no sum over batches, so the logits are kept: tuples add up by joining.
            "ranking": (((truth, logit),), 1),
        }

    def summarise(self, tally: Tally) -> dict[str, float]:
        pairs = results.matrix_scores(tally["pairs"][0])
        ranking = map(np.concatenate, zip(*tally["ranking"][0], strict=True))
        trigger = results.trigger_scores(tally["trigger"][0], *ranking)
        found = {f"pairwise_{name}": pairs[name] for name in ("f1", "precision", "recall")}
        found |= {f"trigger_{name}": trigger[name] for name in ("roc_auc", "accuracy")}
        return {name: value for name, value in found.items() if value is not None}

    def baselines(self, batch: Batch) -> dict[str, Outputs]:
        hits = _measured(batch) | {"event": to_numpy(batch["batch"])}
        found = dbscan_clusters(hits, self.fitted["dbscan"], self.marks.empty)
        return {"dbscan": results.by_event(found, to_numpy(batch["ptr"]))}

    def write_summary(
        self, folder: Path, source: Source, ids: Sequence[Any], outputs: Outputs
    ) -> dict[str, Any]:
        results.write_results(folder, ids, outputs, self.marks)
        return results.metrics(ids, outputs, self.marks)

    def findings(self, outputs: Outputs) -> list[str]:
        def in_words(prefix: str) -> str:
            objects, triggered = (outputs[f"{prefix}_{n}"].sum() for n in ("objects", "triggered"))
            return f"{counted(int(objects), 'cluster')}, {triggered:,} of them triggered"

        events = counted(len(outputs["num_hits"]), "event")
        truth = f" The truth has {in_words('true')}." if "true_objects" in outputs else ""
        return [f"Found in {events}: {in_words('num')}.{truth}"]


def _measured(batch: Batch) -> dict[str, np.ndarray]:
    """The unscaled columns of `results.csv`, with the truth if the batch has it."""
    columns = [*to_numpy(batch["x"]).T, *to_numpy(batch["pos"]).T]
    hits = dict(zip(("energy", "time", "col", "row"), columns, strict=True))
    if "y" in batch and "cluster_type" in batch:
        hits["cluster_type"] = to_numpy(batch["cluster_type"])
        hits["truth_ids"] = to_numpy(batch["y"]).ravel()
    return hits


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


Hits = Mapping[str, np.ndarray]
"""Columns of `results.csv`, with each hit's event numbered from 0 as `event`."""

RADII = (1.05, 1.2, 1.45, 1.6, 1.9)
"""In blocks: from a cross of neighbours, to the 3 x 3 window with room for time."""
BLOCKS_PER_SAMPLE = (0.1, 0.2, 0.3, 0.45)
LEAST_HITS = (1, 3, 5)


def tune_dbscan(hits: Hits, noise_idx: int) -> dict[str, float]:
    """The settings with the best pairwise F1, and the threshold that flags the most hits right."""
    events = hits["event"]
    truth, count = groups_of(events, hits["truth_ids"], noise_idx), events.max(initial=0) + 1

    def f1(settings: Mapping[str, float]) -> float:
        found = groups_of(events, _dbscan(hits, settings), -1)
        return matrix_scores(Agreement(events, truth, found, count).pair_matrices().sum(0))["f1"]

    grid = product(RADII, BLOCKS_PER_SAMPLE)
    best = max(({"eps": e, "time_scale": t, "min_samples": 1.0} for e, t in grid), key=f1)
    best = max((best | {"min_samples": least} for least in LEAST_HITS), key=f1)
    is_known = hits["cluster_type"] >= 0
    sums = _energy_sums(hits, _dbscan(hits, best))
    return best | {"threshold": _best_threshold(sums[is_known], hits["cluster_type"][is_known])}


def dbscan_clusters(
    hits: Hits, settings: Mapping[str, float], empty_idx: int
) -> dict[str, np.ndarray]:
    """The logit is the sum's excess over the threshold in MeV, of which only the rank counts."""
    labels = _dbscan(hits, settings)
    excess = _energy_sums(hits, labels) - settings["threshold"]
    return {
        "object_ids": labels + 1 + empty_idx,
        "trigger_logit": excess,
        "is_triggered": excess >= 0,
    }


def _dbscan(hits: Hits, settings: Mapping[str, float]) -> np.ndarray:
    from sklearn.cluster import dbscan

    if not len(hits["event"]):
        return np.zeros(0, int)
    # On an axis of their own, events lie too far apart to mix, so one call clusters them all.
    axes = [hits["col"], hits["row"], hits["time"] * settings["time_scale"], hits["event"] * 100.0]
    # A hit between two clusters goes to the one found first, so rows get an order of their own.
    order = np.lexsort(axes)
    labels = np.empty(len(order), int)
    labels[order] = dbscan(
        np.column_stack(axes)[order],
        settings["eps"],
        min_samples=int(settings["min_samples"]),
        algorithm="kd_tree",
    )[1]
    return labels


def _energy_sums(hits: Hits, labels: np.ndarray) -> np.ndarray:
    groups = groups_of(hits["event"], labels, -1)
    return np.bincount(groups, hits["energy"])[groups]


def _best_threshold(sums: np.ndarray, truth: np.ndarray) -> float:
    levels, places = np.unique(sums, return_inverse=True)
    if len(levels) < 2 or truth.all() or not truth.any():
        return TRIGGER_MEV
    last_below = np.bincount(places, 1 - 2 * truth).cumsum()[:-1].argmax()
    return float(levels[last_below : last_below + 2].mean())
