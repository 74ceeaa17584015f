"""The task: group an event's hits into clusters, and flag those that fire the trigger."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from trainrig.config.schema import Seed
from trainrig.data import Batch, Source
from trainrig.data.batch import to_numpy
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.tasks.base import Outputs, Problem, Tally, Task
from trainrig.tasks.condensation import baseline, results
from trainrig.tasks.condensation.algorithm import Rule, cluster_hits, condensation_terms
from trainrig.tasks.hooks import Exportable

Probability = Annotated[float, pydantic.Field(ge=0, le=1)]
TUNING_EVENTS = 400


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
        self.fitted["dbscan"] = baseline.tune(results.by_hit(events), self.marks.noise)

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
        found = baseline.predict(hits, self.fitted["dbscan"], self.marks.empty)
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
