"""scikit-learn estimators that fit by `trainrig.train`, and keep the model in memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from trainrig.api import train
from trainrig.compute.process import borrowed_process, scratch_folder
from trainrig.config.schema import InferConfig
from trainrig.datasets.memory import as_frame, holds_curves
from trainrig.errors import DataError
from trainrig.formatting import listed
from trainrig.io.tables import folded
from trainrig.io.tables.cells import Cells
from trainrig.io.tables.dates import are_dates
from trainrig.terminal import log, log_for_caller

__all__ = ["Classifier", "Detector", "Regressor"]

Seed = int | np.random.RandomState | None
FEWEST_NAMES = 20
"""In fewer rows, text that never repeats may still be a category."""
RESERVED = ("", "id", "index", "split", "target")
"""A table's columns of these names have a role. In `X`, they are features like any other."""


class _SavedModel:
    """The files of a run's `model/`, loaded. A pickle holds them, so later releases open it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        with scratch_folder() as folder, borrowed_process():
            from trainrig.predictor import load_model

            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            self.predictor = load_model(folder, trust=True)  # A pickle can run any code anyway.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files,)


def _names_of_rows(frame: pd.DataFrame) -> list[str]:
    """Return the columns of text, but for dates, that have another value in each row."""
    names = []
    for name, column in frame.items() if len(frame) >= FEWEST_NAMES else ():
        if pd.api.types.is_string_dtype(column) and column.is_unique and not column.hasnans:
            cells = Cells.of(str(name), pa.chunked_array([column.tolist()]), str)
            if not are_dates(cells, np.ones(len(cells.values), bool), None):
                names.append(str(name))
    if names:
        with log_for_caller(False):
            log.warning(f"Left out of X: {listed(names)}, where each value only names its row.")
    return names


class _Estimator(BaseEstimator):
    """What the three estimators share: checking `X`, and the calls of trainrig."""

    _task: ClassVar[str]
    model: str
    options: Mapping[str, Any] | None
    random_state: Seed
    _left_out: Sequence[str] = ()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self._task != "anomaly"
        return tags

    def _fit(self, X: Any, y: Any, own: Mapping[str, Any]) -> Self:
        """Train on `X` and `y`. `own` are the estimator's options by dotted key, None if unset."""
        self._takes_curves = holds_curves(X)
        seed = self.random_state
        options = {
            "task": self._task,
            "model": self.model,
            "seed": seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31),
        }
        if self._takes_curves:
            for name in vars(self).keys() & {"n_features_in_", "feature_names_in_"}:
                delattr(self, name)
        else:
            X = self._as_table(X, is_fit=True)
            options |= {"data_loader": "table", "inputs": list(X.columns)}
        options |= {key: value for key, value in own.items() if value is not None}
        with scratch_folder() as folder:
            options |= {"run_dir": folder / "run", "report": False, **(self.options or {})}
            run = train(data=X if y is None else (X, y), verbose=False, **options)
            model, self.metrics_ = run.path / "model", run.metrics
            files = [path for path in model.rglob("*") if path.is_file()]
            self._saved = _SavedModel(
                {f.relative_to(model).as_posix(): f.read_bytes() for f in files}
            )
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_saved")

    def _outputs(self, X: Any) -> pd.DataFrame:
        """Return the columns of `predictions.csv`, with a row for each record of `X`."""
        check_is_fitted(self)
        if self._takes_curves and not holds_curves(X):
            raise DataError("X must be curves, as in fit: a 3-D array or a list of arrays.")
        X = X if self._takes_curves else self._as_table(X, is_fit=False)
        # Training may skip or filter records, but each must get a prediction.
        args = {"on_error": "raise", "where": None}
        config = InferConfig.parse({"run": "", "drift": False, "data_loader": {"args": args}})
        with scratch_folder() as folder, borrowed_process(cache=folder / "cache"):
            from trainrig.inference.frames import infer_in_memory

            return infer_in_memory(self._saved.predictor, config, X, folder).as_frame()

    def _as_table(self, X: Any, *, is_fit: bool) -> pd.DataFrame:
        """Check `X` by scikit-learn's rules. A DataFrame keeps its text, categories and dates."""
        if hasattr(X, "columns") and (frame := as_frame(X)) is not None:
            validate_data(self, X, reset=is_fit, skip_check_array=True)
        else:
            values = validate_data(
                self,
                X,
                reset=is_fit,
                dtype=[np.float64, np.float32],
                ensure_all_finite="allow-nan" if self._task != "anomaly" else True,
                ensure_min_samples=2 if is_fit else 1,
            )
            frame = pd.DataFrame(values)
        names = getattr(self, "feature_names_in_", [f"x{n}" for n in range(frame.shape[1])])
        names = [f"X[{name}]" if folded(name) in RESERVED else name for name in names]
        frame = frame.set_axis(names, axis=1).reset_index(drop=True)
        if is_fit:
            is_chosen = any(key.endswith("inputs") for key in self.options or ())
            self._left_out = [] if is_chosen else _names_of_rows(frame)
        return frame.drop(columns=list(self._left_out))

    def _checked_target(self, y: Any, dtype: Any) -> np.ndarray:
        if y is None:
            raise DataError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return check_array(y, ensure_2d=False, dtype=dtype, input_name="y", estimator=self)


class Classifier(ClassifierMixin, _Estimator):
    """Predicts a class for each row of a table, or for each curve.

    A 2-D `X` is a table, which may have empty cells and, as a DataFrame, text and dates. A 3-D
    array or a list of arrays is curves, as (records, samples, channels). A tenth of the records
    is held out to stop the training and to calibrate the probabilities.

    Args:
        model: A preset's name, such as `"mlp"` or `"fcn"`. `"auto"` chooses from the data.
        epochs: The most passes over the data. None leaves that to the model's preset.
        learning_rate: That of the optimizer. None leaves it to the model's preset.
        class_weight: `"balanced"`, or a weight for each class by its label.
        options: Any other options by dotted key, such as `{"model.args.hidden": [64]}`. There,
            a class goes by its position in `classes_`.
        random_state: The seed.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        metrics_: The scores on the held-out records, as in `Run.metrics`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from trainrig.sklearn import Classifier
        >>> X, y = load_iris(return_X_y=True)
        >>> Classifier(epochs=30).fit(X, y).predict(X[[0, 100]]).tolist()
        [0, 2]
    """

    _task = "classification"

    def __init__(
        self,
        model: str = "auto",
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.model, self.epochs, self.learning_rate = model, epochs, learning_rate
        self.class_weight, self.options, self.random_state = class_weight, options, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the records `X` with the labels `y`, and return the estimator."""
        y = column_or_1d(self._checked_target(y, None), warn=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError(f"y has one class, '{y[0]}', and a classifier needs two or more.")
        with borrowed_process():  # The run sees only the codes.
            from trainrig.scalers import warn_of_alike
            from trainrig.tasks.classification import warn_of_misspelt

            warn_of_alike("y", self.classes_.tolist())
            warn_of_misspelt("y", Counter(y.tolist()))
        weights: Any = self.class_weight
        if isinstance(weights, Mapping):
            by_class = compute_class_weight(dict(weights), classes=self.classes_, y=y)
            weights = dict(enumerate(by_class))
        own = {"trainer.epochs": self.epochs, "optimizer.args.lr": self.learning_rate}
        return self._fit(X, codes, own | {"task.args.class_weights": weights})

    def predict(self, X: Any) -> np.ndarray:
        """Return the label of each record."""
        codes = self._outputs(X)["prediction"].to_numpy()
        return self.classes_[codes]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities as (records, classes)."""
        outputs = self._outputs(X)
        # A class whose only records were held out is unknown to the model.
        names = [f"probability_{code}" for code in range(len(self.classes_))]
        return outputs.reindex(columns=names, fill_value=0).to_numpy(np.float32, copy=True)


class Regressor(RegressorMixin, _Estimator):
    """Predicts a number, or several, for each row of a table or for each curve.

    `X` is as for `Classifier`. A tenth of the records is held out to stop the training.

    Args:
        model: A preset's name, such as `"mlp"` or `"fcn"`. `"auto"` chooses from the data.
        epochs: The most passes over the data. None leaves that to the model's preset.
        learning_rate: That of the optimizer. None leaves it to the model's preset.
        options: Any other options by dotted key, such as `{"model.args.hidden": [64]}`.
        random_state: The seed.

    Attributes:
        metrics_: The scores on the held-out records, as in `Run.metrics`.

    Example:
        >>> import numpy as np
        >>> from trainrig.sklearn import Regressor
        >>> heights = np.linspace(1, 5, 30)
        >>> curves = heights[:, None, None] * np.hanning(20)[:, None]
        >>> Regressor().fit(curves, heights).score(curves, heights) > 0.9
        True
    """

    _task = "regression"

    def __init__(
        self,
        model: str = "auto",
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.model, self.epochs, self.learning_rate = model, epochs, learning_rate
        self.options, self.random_state = options, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the records `X`, with `y` as (records,) or (records, targets)."""
        y = self._checked_target(y, np.float64)
        self._target_shape = y.shape[1:]
        own = {"trainer.epochs": self.epochs, "optimizer.args.lr": self.learning_rate}
        return self._fit(X, y, own)

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions, with as many axes as `y` had."""
        outputs, targets = self._outputs(X), self._saved.predictor.recipe.targets
        names = [f"prediction_{name}" for name in targets] if len(targets) > 1 else ["prediction"]
        return outputs[names].to_numpy(copy=True).reshape(len(outputs), *self._target_shape)


class Detector(OutlierMixin, _Estimator):
    """Learns what normal records look like, and finds those that differ.

    `X` is a table without empty cells, or curves as for `Classifier`. It may hold a few faults.
    As with scikit-learn's outlier detectors, lower scores are more abnormal.

    Args:
        model: A preset's name, such as `"distances"`. `"auto"` is the default detector.
        false_alarm_rate: The share of new normal records that may be taken for outliers.
        options: Any other options by dotted key, such as `{"data_loader.args.length": 200}`.
        random_state: The seed.

    Attributes:
        offset_: The value of `score_samples` below which a record is an outlier.

    Example:
        >>> import numpy as np
        >>> from trainrig.sklearn import Detector
        >>> X = np.random.default_rng(0).normal(size=(600, 2))
        >>> Detector().fit(X).predict([[0.1, 0.2], [9.0, 9.0]]).tolist()
        [1, -1]
    """

    _task = "anomaly"

    def __init__(
        self,
        model: str = "auto",
        *,
        false_alarm_rate: float = 0.01,
        options: Mapping[str, Any] | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.model, self.false_alarm_rate = model, false_alarm_rate
        self.options, self.random_state = options, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on the records `X`, and return the estimator. `y` is ignored."""
        self._fit(X, None, {"task.args.false_alarm_rate": self.false_alarm_rate})
        task: Any = self._saved.predictor.task
        self.offset_ = -task.inspection.threshold.value
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Return minus each record's `anomaly_score`."""
        return -self._outputs(X)["anomaly_score"].to_numpy(float)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return `score_samples(X) - offset_`, which is negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Return -1 for each outlier, and 1 for any other record."""
        return np.where(self.decision_function(X) < 0, -1, 1)
