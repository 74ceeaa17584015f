"""ROC AUC and class weights, against scikit-learn and PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from trainrig import ConfigError
from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.data import Field, FieldBatch
from trainrig.data.recipe import Recipe
from trainrig.predictor.evaluation import BatchResult, combine
from trainrig.predictor.scaling import Scaling, choose_scalers
from trainrig.report.figures import head_charts
from trainrig.tasks import Task
from trainrig.tasks.base import Problem


def batch_of(labels):
    return FieldBatch(range(len(labels)), {"y": np.array(labels)})


def fitted(labels, **args):
    """The task, as training on `labels` sets it up."""
    field, batch = Field.of_column("y", np.array(labels)), batch_of(labels)
    recipe = Recipe([], ["y"], fields={"y": field})
    scaling = Scaling(recipe, choose_scalers({}, recipe, True))
    scaling.by_name["y"].observe(batch)
    scaling.by_name["y"].finish()
    task = build(Spec(module="trainrig.tasks", type="Classification", args=args), Task, "task")
    task.setup(Problem([field], scaling))
    task.fit([batch])
    return task


def evaluated(task, logits, labels, batch_size=7):
    results = []
    for start in range(0, len(labels), batch_size):
        batch = batch_of(labels[start : start + batch_size])
        output = torch.tensor(logits[start : start + batch_size], dtype=torch.float32)
        outputs, (total, count) = task.decode(output, batch), task.loss(output, batch)
        baselines = {
            name: task.tally(found, batch) for name, found in task.baselines(batch).items()
        }
        loss, tally = {"loss": (float(total), count)}, task.tally(outputs, batch)
        results.append(BatchResult(batch.ids, loss, tally, baselines, outputs))
    return combine(task, results)


@given(classes=st.integers(2, 4), seed=st.integers(0, 999), batch_size=st.integers(1, 40))
def test_roc_auc_is_exact_with_ties_at_any_batch_size(classes, seed, batch_size):
    random = np.random.RandomState(seed)
    labels = np.r_[range(classes), random.randint(classes, size=30) * (random.rand(30) < 0.5)]
    found = evaluated(
        fitted(labels), random.randint(3, size=(len(labels), classes)), labels, batch_size
    )
    chances = np.stack([found.outputs[f"probability_{n}"] for n in range(classes)], axis=1)
    expected = metrics.roc_auc_score(
        labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr"
    )
    assert found.metrics["roc_auc"] == pytest.approx(expected, abs=1e-12)
    assert found.metrics["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, found.outputs["prediction"])
    )
    assert found.baselines["most_frequent_class"]["roc_auc"] == 0.5


def test_records_of_one_class_have_no_roc_auc_and_no_curve():
    task = fitted(["a", "b"])
    found = evaluated(task, [[1, 0], [0, 1]], ["a", "a"])
    assert found.metrics.keys() == {"accuracy", "balanced_accuracy", "loss"}
    assert [chart.title for chart in head_charts(task, found.outputs)] == ["Confusion matrix"]


def test_an_unknown_class_is_misclassified_and_an_absent_one_has_no_curve():
    task = fitted(["a", "b", "c"])
    found = evaluated(task, [[2, 0, 0], [0, 2, 0], [9, 0, 0]], ["a", "b", "new"])
    assert (found.metrics["accuracy"], found.metrics["roc_auc"]) == (2 / 3, 1)
    legend = head_charts(task, found.outputs)[1].figure.axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [f"y = {c}: AUC 1" for c in "ab"]


LABELS = np.array([0] * 15 + [1] * 4 + [2])


@pytest.mark.parametrize(
    ("given", "weights"),
    [
        (None, [1, 1, 1]),
        ("balanced", compute_class_weight("balanced", classes=np.arange(3), y=LABELS)),
        ({2: 5, "0": 0.0}, [0, 1, 5]),
    ],
)
def test_the_weighted_loss_is_pytorch_s_whatever_the_batches(given, weights):
    logits = np.random.RandomState(0).randn(20, 3)
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(logits), torch.tensor(LABELS), torch.tensor(weights, dtype=torch.float64)
    )
    task = fitted(LABELS, class_weights=given)
    assert evaluated(task, logits, LABELS).metrics["loss"] == pytest.approx(float(expected))
    assert task.score == ("balanced_accuracy" if given else "accuracy")


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        *(([False, True], name) for name in (True, "true", "True", 1, "1")),
        ([0.5, 2.0], 2),
        (["fine", "worn"], "Worn"),
        (["A", "a"], "a"),
    ],
)
def test_a_class_is_named_as_a_config_spells_it(labels, name):
    assert (
        fitted(labels, class_weights={name: 3}).loss(torch.zeros(1, 2), batch_of(labels[1:]))[1]
        == 3
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"wron": 2}, "no training record has the class 'wron'. Did you mean 'worn'"),
        ({"fine": 0, "worn": 0}, "have the weight 0"),
        ({"worn": -1}, "-1"),
        ("balance", "'balanced'"),
    ],
)
def test_wrong_weights_are_refused(given, cause):
    with pytest.raises(ConfigError, match=f"task.args.class_weights.*{cause}"):
        fitted(["fine", "worn"], class_weights=given)


def test_only_lopsided_classes_bring_a_word_on_accuracy():
    labels = [False] * 18 + [True] * 2
    task, logits = fitted(labels), [[1, 0]] * 17 + [[0, 1], [0, 2], [1, 0]]
    (finding,) = task.findings(evaluated(task, logits, labels).outputs)
    for part in ("False in 90%", "Of the 2 ", "finds 1,", "1 false alarm ", "AUC of 0.736"):
        assert part in finding
    assert "class_weights=balanced" in finding
    assert task.findings(evaluated(task, logits[-4:], labels[-4:]).outputs) == []
