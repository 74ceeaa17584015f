"""Events, configs and plain reference calculations that the NPS tests share."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from support import read_json
from trainrig.datasets.nps.demo import write_event

TRUTH_FILES = ("cluster_index.npy", "cluster_type.npy", "edge_index.npy")
CLUSTER_SCORES = {
    "adjusted_rand": metrics.adjusted_rand_score,
    "homogeneity": metrics.homogeneity_score,
    "completeness": metrics.completeness_score,
    "v_measure": metrics.v_measure_score,
    "fowlkes_mallows": metrics.fowlkes_mallows_score,
}


def event(labels=(0, 0, 0, 1, 1), energy=100.0, **changes):
    """The six arrays, with no edges. Cluster 0 is triggered."""
    labels = np.array(labels, np.int64)
    steps = np.arange(len(labels), dtype=float)
    return {
        "hits": np.column_stack([energy + steps, 40 + steps]),
        "geometry": np.column_stack([steps % 30, 2 * steps % 36]),
        "cluster_index": labels,
        "cluster_type": (labels == 0).astype(np.int64),
        "edge_index": np.zeros((2, 0), np.int64),
        "waveforms": np.outer(steps, np.ones(110)),
    } | {name: np.asarray(values) for name, values in changes.items()}


def write_events(folder, events):
    """`events` maps names to arrays, or lists arrays to be numbered from 0."""
    for name, arrays in events.items() if isinstance(events, dict) else enumerate(events):
        write_event(folder / str(name), arrays)
    return folder


def loader_block(data_dir, **args):
    tutorial = {"data_dir": str(data_dir), "source": "npy", "feature_mode": "hit"}
    tutorial |= {"batch_size": 16, "shuffle": True, "validation_split": 0.2, "num_workers": 4}
    tutorial |= {"use_torch_loader": False}
    return {"module": "datasets.nps", "type": "NPSDataLoader", "args": tutorial | args}


def training_config(data_dir, save_dir="saved", **trainer):
    """The values of upstream's tutorial."""
    return {
        "name": "vtp_hit",
        "save_dir": str(save_dir),
        "n_gpu": 1,
        "data_loader": loader_block(data_dir),
        "arch": {
            "module": "models.hit_gnn_oc",
            "type": "HitGnnOcModel",
            "args": {"d_model": 32, "n_gravnet_layers": 2, "gravnet_k": 8, "oc_mlp_pos_out": 2},
        },
        "optimizer": {
            "module": "torch.optim",
            "type": "AdamW",
            "args": {"lr": 0.001, "weight_decay": 0.0001},
        },
        "lr_scheduler": {
            "module": "torch.optim.lr_scheduler",
            "type": "StepLR",
            "args": {"step_size": 20, "gamma": 0.5},
        },
        "trainer": {
            "module": "training.vtp_hit_oc_trainer",
            "type": "ObjectCondensationTrainer",
            "epochs": 100,
            "save_period": 5,
            "early_stop": 15,
            "mnt_mode": "min",
            "mnt_metric": "val_loss",
            "noise_idx": -1,
            "q_min": 0.3,
            "margin": 1,
            "noise_scale": 0.1,
            "attr_scale": 1,
            "repul_scale": 1,
            "coward_scale": 1,
            "feat_scale": 1,
            "apply_downsample": False,
            "mask_scale": 5,
            **trainer,
        },
    }


def inference_config(data_dir, model, **args):
    thresholds = {"beta_thres": 0.5, "dist_thres": 0.5, "sig_thres": 0.5}
    return {
        "name": "vtp_hit",
        "n_gpu": 1,
        "data_loader": loader_block(data_dir, shuffle=False, **args),
        "model_pth": str(model),
        "inference": {
            "module": "inference.vtp_hit_inference",
            "type": "VtpHitOcInferenceManager",
            "args": {"hyperparameters": thresholds | {"q_min": 0.3, "empty_idx": -1}},
        },
        "report": {"seed": 42, "num_det_plots": 10},
    }


def as_file(path, config):
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")
    return path


def singletons(labels):
    labels = np.asarray(labels)
    return np.where(labels == -1, -1 - np.arange(len(labels)), labels)


def assert_scikit_learn_agrees(found, table):
    """`found` holds upstream's keys of metrics.json, and `table` the rows of results.csv."""

    def groupings(rows):
        by_event = rows.groupby("event_id", sort=False)
        return {id: (singletons(e.truth_ids), singletons(e.object_ids)) for id, e in by_event}

    def pairs(events):
        matrices = (metrics.pair_confusion_matrix(*labels) for labels in events.values())
        return sum(matrices, np.zeros((2, 2), int))

    def decisions(truth, flagged, weights=None):
        scores = metrics.precision_recall_fscore_support(
            truth, flagged, average="binary", zero_division=0, sample_weight=weights
        )
        accuracy = metrics.accuracy_score(truth, flagged, sample_weight=weights)
        return dict(zip(("precision", "recall", "f1"), scores, strict=False), accuracy=accuracy)

    whole, triggered = groupings(table), groupings(table[table.cluster_type == 1])
    assert found["num_hits"] == len(table)
    assert found["aggr_cm"] == pairs(whole).tolist()
    assert found["trig_aggr_cm"] == pairs(triggered).tolist()
    assert found["hit_metrics"] == pytest.approx(
        decisions([0, 0, 1, 1], [0, 1, 0, 1], pairs(whole).ravel())
    )
    assert [entry["event_id"] for entry in found["trig_clus_metrics"]] == list(triggered)
    for name, score in CLUSTER_SCORES.items():
        values = [score(*labels) for labels in whole.values()]
        spread = {"mean": np.mean(values), "std": np.std(values)}
        assert found["clus_metrics"][name] == pytest.approx(spread, abs=1e-9)
        assert [entry[name] for entry in found["trig_clus_metrics"]] == pytest.approx(
            [score(*labels) for labels in triggered.values()], abs=1e-9
        )

    known = table[table.cluster_type >= 0]
    truth, flagged = known.cluster_type, known.is_triggered.astype(int)
    assert found["trig_cm"] == metrics.confusion_matrix(truth, flagged, labels=[0, 1]).tolist()
    assert found["trig_metrics"] == pytest.approx(
        decisions(truth, flagged)
        | {
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, flagged),
            "matthews_correlation": metrics.matthews_corrcoef(truth, flagged),
            "roc_auc": metrics.roc_auc_score(truth, known.trigger_probability),
            "average_precision": metrics.average_precision_score(truth, known.trigger_probability),
        }
    )


def results_of(folder):
    table = pd.read_csv(folder / "results.csv")
    return read_json(folder / "metrics.json"), table


def shuffle_rows(folder):
    """Rewrite each event with its rows in a random order, and without edges."""
    random = np.random.RandomState(0)
    for home in sorted(path for path in folder.iterdir() if path.is_dir()):
        order = random.permutation(len(np.load(home / "hits.npy")))
        for name in ("hits.npy", "geometry.npy", *TRUTH_FILES[:2]):
            np.save(home / name, np.load(home / name)[order])
        np.save(home / "edge_index.npy", np.zeros((2, 0), np.int64))
