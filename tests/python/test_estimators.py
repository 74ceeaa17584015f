"""The scikit-learn estimators, by scikit-learn's own checks and inside its tools."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
    estimator_checks_generator,
)

import trainrig
from trainrig.sklearn import Classifier, Detector, Regressor

X, Y = make_blobs(60, centers=[[0, 0], [8, 8]], random_state=0)
QUICK_CHECKS = {
    *("check_estimator_cloneable", "check_no_attributes_set_in_init", "check_set_params"),
    *("check_estimators_unfitted", "check_n_features_in_after_fitting", "check_dict_unchanged"),
    *("check_fit1d", "check_fit2d_1sample", "check_complex_data", "check_requires_y_none"),
    *("check_estimators_empty_data_messages", "check_supervised_y_no_nan"),
    *("check_classifiers_regression_target", "check_outliers_fit_predict"),
}
MAY_FAIL = {
    "check_methods_sample_order_invariance": "A record's place in its batch changes the last digit "
    "of a float32 result, and the check allows less than that.",
}


@pytest.mark.parametrize("estimator", [Classifier(epochs=1), Regressor(epochs=1), Detector()])
def test_scikit_learns_quick_checks_pass(estimator):
    checks = [
        c for _, c in estimator_checks_generator(estimator) if c.func.__name__ in QUICK_CHECKS
    ]
    assert len(checks) >= 11
    for check in checks:
        check(estimator)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [Classifier(), Regressor(), Detector()])
def test_all_of_scikit_learns_checks_pass_but_for_rounding(estimator):
    results = check_estimator(estimator, expected_failed_checks=MAY_FAIL, on_skip=None)
    # scikit-learn skips its check of the array API unless SciPy is set up for that.
    assert sum(result["status"] == "passed" for result in results) >= max(len(results) - 2, 40)
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_a_search_over_a_pipeline_finds_the_rate_that_learns():
    labels = np.array(["NA", ""])[Y]
    pipeline = make_pipeline(StandardScaler(), Classifier("mlp", epochs=5))
    search = GridSearchCV(pipeline, {"classifier__learning_rate": [1e-9, 1e-2]}, cv=2)
    assert search.fit(X, labels).best_params_ == {"classifier__learning_rate": 1e-2}
    assert search.predict(X).tolist() == labels.tolist()
    assert search.classes_[search.predict_proba(X).argmax(axis=1)].tolist() == labels.tolist()
    np.testing.assert_allclose(search.predict_proba(X[::-1])[::-1], search.predict_proba(X), 1e-5)


def test_curves_of_any_length_cross_validate_and_leave_no_file(cache, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").resolve()))
    heights = np.random.default_rng(0).uniform(1, 5, 30)
    curves = [height * np.hanning(20 + id % 3) for id, height in enumerate(heights)]
    estimator = Regressor(options={"model.args.kernels": 64})
    assert cross_val_score(estimator, curves, heights, cv=2).min() > 0.9
    assert list(Path().rglob("*")) == [Path("temporary")]


def test_every_column_of_a_frame_is_a_feature_whatever_its_name():
    frame = pd.DataFrame({"id": Y, "Split": np.array(["x", "y"])[Y], "target": X[:, 0]})
    renamed = frame.set_axis(["a", "b", "c"], axis=1)
    found = Regressor("mlp", epochs=2).fit(frame.set_axis([7] * 60), X).predict(frame)
    run = trainrig.train("trainer.epochs=2", data=(renamed, X), model="mlp", task="regression")
    expected = run.predict(renamed)[["prediction_target_0", "prediction_target_1"]]
    np.testing.assert_array_equal(found, expected)


def test_serial_numbers_are_left_out_and_a_misspelt_label_is_named(caplog):
    days = pd.date_range("2024-01-01", periods=len(Y)).astype(str)
    frame = pd.DataFrame({"serial": [f"SN-{n}" for n in range(len(Y))], "x": X[:, 0], "day": days})
    labels = ["Good", *np.array(["good", "bad"])[Y[1:]]]
    model = Classifier("mlp", epochs=1).fit(frame, labels)
    assert "Left out of X: serial, where" in caplog.text
    assert "'Good', 'good' differ only in letter case" in caplog.text
    renamed = frame.assign(serial="new")
    np.testing.assert_array_equal(model.predict_proba(renamed), model.predict_proba(frame))


def test_a_detector_flags_what_the_run_flags_and_survives_pickling():
    normal = np.random.default_rng(0).normal(size=(40, 16, 2))
    new = np.concatenate([normal[:2], normal[:1] + 50])
    detector = pickle.loads(pickle.dumps(clone(Detector(false_alarm_rate=0.2)).fit(normal)))
    run = trainrig.train("task.args.false_alarm_rate=0.2", data=normal, report=False)
    expected = run.predict(new)
    np.testing.assert_array_equal(detector.score_samples(new), -expected["anomaly_score"])
    assert detector.predict(new).tolist() == np.where(expected["is_anomaly"], -1, 1).tolist()
    assert set(detector.predict(new)) == {-1, 1}
    with pytest.raises(ValueError, match="must be curves"):
        detector.predict(normal[0])


@pytest.mark.slow
def test_other_processes_fit_and_load_estimators():
    estimator = Classifier(epochs=20)
    in_turn = cross_val_score(estimator, X, Y, cv=2, scoring="neg_log_loss")
    at_once = cross_val_score(estimator, X, Y, cv=2, scoring="neg_log_loss", n_jobs=2)
    assert at_once.tolist() == in_turn.tolist()

    Path("fitted.pickle").write_bytes(pickle.dumps((estimator.fit(X, Y), X)))
    script = "import pickle; m, X = pickle.load(open('fitted.pickle', 'rb')); "
    script += "print(m.predict_proba(X).tolist())"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert printed.decode().strip() == str(estimator.predict_proba(X).tolist())
