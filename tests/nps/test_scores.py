"""Scores, statistics, the baseline, and the simulation that they are tried on."""

import numpy as np
import pandas as pd
import pytest

from nps.events import assert_scikit_learn_agrees
from trainrig.datasets.nps.demo import label, shower_shape, simulate_event
from trainrig.tasks.condensation import results
from trainrig.tasks.condensation.task import dbscan_clusters, tune_dbscan

MARKS = results.Marks(noise=-1, empty=-1)


def outputs_of(sizes, **columns):
    hits = {name: np.array(values) for name, values in columns.items()}
    return results.by_event(hits, np.cumsum([0, *sizes]))


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_scikit_learns(seed):
    random, sizes = np.random.RandomState(seed), [0, 1, 1, 2, 2, 2, 3, 3, 9, 0, 25]
    truth = random.randint(-1, 3, sum(sizes))
    logit = random.randint(-3, 4, len(truth)).astype(float)
    columns = {
        "truth_ids": truth,
        "object_ids": np.where(random.rand(len(truth)) < 0.6, truth, random.randint(-1, 2)),
        "cluster_type": random.randint(-1, 2, len(truth)),
        "trigger_logit": logit,
        "trigger_probability": 1 / (1 + np.exp(-logit)),
        "is_triggered": logit > 0,
    }
    found = results.metrics(range(len(sizes)), outputs_of(sizes, **columns), MARKS)
    table = pd.DataFrame(columns | {"event_id": np.arange(len(sizes)).repeat(sizes)})
    assert found["num_events"] == len(sizes)
    assert_scikit_learn_agrees(found, table)


def test_true_noise_is_singletons_and_untriggered_events_are_skipped():
    same = {"truth_ids": [-1] * 3, "object_ids": [0] * 3, "cluster_type": [0] * 3}
    outputs = outputs_of([3], **same, trigger_logit=[1.0] * 3, is_triggered=[True] * 3)
    found = results.metrics([0], outputs, MARKS)
    assert found["aggr_cm"] == [[0, 6], [0, 0]]
    assert found["hit_metrics"] == {"accuracy": 0, "precision": 0, "recall": 0, "f1": 0}
    assert found["trig_clus_metrics"] == []
    assert found["trig_metrics"]["roc_auc"] is found["trig_metrics"]["average_precision"] is None


def test_true_statistics_come_from_the_truth():
    outputs = outputs_of(
        [6, 2],
        truth_ids=[0, 0, 0, 1, 1, -1, 0, 0],
        cluster_type=[1, 1, 1, 0, 0, 0, 0, 0],
        object_ids=[0, 0, 0, 0, -1, -1, 0, 1],
        is_triggered=[True] * 4 + [False] * 4,
    )
    assert results.statistics(results.by_hit(outputs), MARKS) == {
        "true_trig": {"nobjs": {1: 1}, "nbkgs": {0: 1}, "obj_sizes": {3: 1}},
        "true_non_trig": {"nobjs": {1: 2}, "nbkgs": {0: 1, 1: 1}, "obj_sizes": {2: 2}},
        "true_all": {"nobjs": {1: 1, 2: 1}, "nbkgs": {0: 1, 1: 1}, "obj_sizes": {2: 2, 3: 1}},
        "pred_trig": {"nobjs": {1: 1}, "nbkgs": {0: 1}, "obj_sizes": {4: 1}},
        "pred_non_trig": {"nobjs": {0: 1, 2: 1}, "nbkgs": {0: 1, 2: 1}, "obj_sizes": {1: 2}},
        "pred_all": {"nobjs": {1: 1, 2: 1}, "nbkgs": {0: 1, 2: 1}, "obj_sizes": {1: 2, 4: 1}},
    }


def test_the_baseline_learns_its_radius_and_threshold_and_keeps_events_apart():
    hits = {
        "event": np.array([0, 0, 0, 0, 1, 1]),
        "col": np.array([4.0, 5, 4, 5, 4, 5]),
        "row": np.array([4.0, 5, 4, 5, 4, 5]),
        "time": np.array([20.0, 20, 60, 60, 20, 20]),
        "energy": np.array([700.0, 200, 400, 100, 200, 100]),
        "truth_ids": np.array([0, 0, 1, 1, 0, 0]),
        "cluster_type": np.array([1, 1, 0, 0, 0, 0]),
    }
    settings = tune_dbscan(hits, -1)
    assert settings["eps"] > 2**0.5
    assert settings["threshold"] == (900 + 500) / 2
    found = dbscan_clusters(hits, settings, -1)
    assert found["object_ids"].tolist() == [0, 0, 1, 1, 2, 2]
    assert found["is_triggered"].tolist() == [True, True, False, False, False, False]


def test_a_centred_shower_leaves_73_and_96_percent():
    shares = shower_shape(np.zeros(2))
    middle = len(shares) // 2
    window = shares[middle - 1 : middle + 2, middle - 1 : middle + 2]
    assert [window[1, 1], window.sum()] == pytest.approx([0.73, 0.96], abs=0.012)


def test_labels_follow_the_hardware_rule():
    shared, late, faint = [200, 45, 6, 5], [90, 46, 4, 5], [149, 40, 20, 20]
    hits = np.array([shared, [1400, 40, 5, 5], late, [300, 44, 7, 5], faint], float)
    found = label(hits, noise=True)
    assert found["hits"][:, 0].tolist() == [1400, 200, 300, 200, 90, 149]
    assert found["cluster_index"].tolist() == [0, 0, 1, 1, -1, -1]
    assert found["cluster_type"].tolist() == [1, 1, 0, 0, 0, 0]
    assert found["edge_index"].tolist() == [[0, 1], [2, 3]]
    assert len(label(hits, noise=False)["hits"]) == 4


def test_simulated_hits_are_ones_that_the_detector_could_record():
    for seed in range(30):
        arrays = simulate_event(np.random.default_rng(seed), crowded=seed % 2 == 1, noise=True)
        hits = np.unique(np.hstack([arrays["geometry"], arrays["hits"][:, ::-1]]), axis=0)
        assert ((hits >= [0, 0, 0, 10]) & (hits <= [29, 35, 109, 8191])).all()
        assert not (hits[:, :3] % 1).any()
        steps = np.diff(hits, axis=0)
        assert (steps[~steps[:, :2].any(axis=1), 2] >= 8).all()
