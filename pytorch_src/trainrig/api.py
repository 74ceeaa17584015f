"""Training and predicting from Python: `train`, and the `Run` that it returns."""

import io
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainrig.compute.process import borrowed_process, scratch_folder
from trainrig.config.overrides import as_layers, as_overrides, lay_over, parse_overrides
from trainrig.config.schema import InferConfig
from trainrig.errors import ConfigError, RunError
from trainrig.formatting import measured, one_line, suggestion
from trainrig.io.files import absolute
from trainrig.runs.folder import RECORD, REPORT, Folder
from trainrig.terminal import short
from trainrig.training.launch import launch

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from trainrig.inference.frames import Inference

PathLike = str | os.PathLike[str]


def train(
    config: PathLike | Mapping[str, Any] | None = None,
    /,
    *overrides: str,
    verbose: bool = True,
    **settings: Any,
) -> "Run":
    """Train a model as `trainrig train` does, and return the finished `Run`.

    Data in memory is saved in the run's folder as `data_copy/data.parquet`, so that the run can
    be resumed and verified. The process is left as it was found. Calls from several threads take
    turns.

    Args:
        config: A YAML or JSON file of options, or a dict with the same content.
        *overrides: Options as on the command line, such as `"trainer.epochs=5"`.
        verbose: Whether to print progress. Warnings always go to the logger `trainrig`.
        **settings: Top-level options as Python values, such as `model="mlp"`, `run_dir="run"` or
            `trainer={"epochs": 5}`. They win over `overrides`. Four are short for longer keys:

            - `data` is a path, a DataFrame (a table, or a long table of curves), a 2-D array (a
              table), a 3-D array or a list of arrays (curves of (samples, channels)), or `(X, y)`.
            - `target` names the column or columns to predict, or holds a value for each record.
              Without it, the run learns to detect anomalies.
            - `inputs` names the columns to predict from. The default is all others.
            - `normal` tells normal records from known faults: a condition such as
              `{"result": "OK"}`, or a boolean for each record.

    Raises:
        TrainrigError: A `ConfigError`, `DataError` or `RunError`, with the command's message.

    Example:
        >>> import numpy as np, pandas as pd, trainrig
        >>> parts = pd.DataFrame({"length": np.linspace(1, 2, 100)})
        >>> parts["mass"] = 3 * parts["length"]
        >>> run = trainrig.train(
        ...     data=parts, target="mass", trainer={"epochs": 3}, report=False, verbose=False
        ... )
        >>> list(run.predict(parts).columns)
        ['id', 'prediction', 'target']
    """
    if isinstance(config, str) and "=" in config and not Path(config).exists():
        overrides, config = (config, *overrides), None
    if isinstance(config, str | os.PathLike):
        source: Any = absolute(config)
        is_config = source.suffix not in (".csv", ".parquet", ".xlsx") and not source.is_dir()
    else:
        is_config = isinstance(config, Mapping | None)
        source = _plain(config) if is_config else None
    if not is_config or not all(isinstance(override, str) for override in overrides):
        raise ConfigError("Give the data by its keyword, as in train(data=X, target=y).")
    data = settings.get("data")
    is_in_memory = not isinstance(data, str | os.PathLike | None)
    with ExitStack() as stack:
        # A cache entry for a copy that no other run reads would only be one more copy.
        cache = stack.enter_context(scratch_folder()) if is_in_memory else None
        stack.enter_context(borrowed_process(verbose=verbose, cache=cache))
        if is_in_memory:
            from trainrig.training.data_copy import as_table, copied_into_run

            table, settings = as_table(settings)
        for key in ("target", "normal"):
            if hasattr(settings.get(key), "cumsum") and settings[key].ndim:  # An array, no Index.
                raise ConfigError("for data in a file, name a column instead.", key)
        options = [*parse_overrides(overrides), *as_overrides(_plain(settings))]
        if is_in_memory:
            options = stack.enter_context(copied_into_run(table, source, options))
        command = ["trainrig.train", *overrides]
        return Run(launch(source, options, command).path, trust=True)


class Run:
    """A trained model with its scores, as its folder holds them. `trainrig.train` returns one.

    It stands for that folder wherever a path is taken, as in `init_from=run` or `load_model(run)`.

    Args:
        path: The folder of a training, whether the command or `trainrig.train` made it.
        trust: Whether the model may import modules outside trainrig, which runs their code.

    Example:
        >>> import numpy as np, trainrig
        >>> X = np.random.default_rng(0).normal(size=(600, 2))
        >>> path = trainrig.train(data=X, report=False, verbose=False).path
        >>> run = trainrig.Run(path)
        >>> run.predict([[0.1, 0.2], [9.0, 9.0]])["is_anomaly"].tolist()
        [False, True]
    """

    path: Path
    """The run's folder."""

    def __init__(self, path: PathLike, *, trust: bool = False) -> None:
        self.path, self.trust = Folder.open(Path(path), "training").path, trust

    @property
    def scores(self) -> dict[str, Any]:
        """The `records`, `metrics` and `baselines` of each split that was scored."""
        folder = Folder(self.path)
        if "scores" not in (record := folder.record):
            raise RunError(f"The run {self.path} is {record['status']}. {folder.way_on()}")
        return record["scores"]

    @property
    def metrics(self) -> dict[str, float]:
        """The model's scores by name, on the test records or else on the validation records.

        If no record was held out, they are those of the training records. `scores` names the split.
        """
        return next(iter(self.scores.values()))["metrics"]

    def predict(self, data: Any = None, **settings: Any) -> "DataFrame":
        """Return the predictions for `data`, with the columns of `predictions.csv`.

        The rows of a DataFrame keep their index, so a column can be assigned back to it. Nothing
        is written to the run. `attrs["drift"]` says whether the data differs from training's.

        Args:
            data: Anything that `trainrig.train` takes as `data`. An array has the model's inputs
                or channels, in their order. The default is the run's own held-out records.
            **settings: Options of `trainrig infer`, such as `split="val"` or
                `task={"args": {"false_alarm_rate": 0.05}}`.

        Example:
            >>> import numpy as np, trainrig
            >>> curves = np.random.default_rng(0).normal(size=(20, 30, 1))
            >>> curves[10:] += 5
            >>> labels = ["low"] * 10 + ["high"] * 10
            >>> run = trainrig.train(data=(curves, labels), report=False, verbose=False)
            >>> run.predict(curves[[0, 19]])["prediction"].tolist()
            ['low', 'high']
        """
        with scratch_folder() as scratch, borrowed_process(cache=_cache_for(data, scratch)):
            return self._applied(data, settings, scratch).as_frame()

    def plot(self, data: Any = None, *, title: str | None = None, **settings: Any) -> "Figure":
        """Return a Matplotlib figure of the predictions, as the report draws it.

        It is predicted against measured values, the confusion matrix, or the anomalies.

        Args:
            data: As for `predict`. The default is the run's own held-out records.
            title: Chooses another of the report's figures of predictions, such as `"ROC curve"`.
            **settings: As for `predict`.

        Example:
            >>> import numpy as np, trainrig
            >>> X = np.random.default_rng(0).normal(size=(100, 2))
            >>> trainrig.train(data=X, report=False, verbose=False).plot().savefig("scores.png")
        """
        with scratch_folder() as scratch, borrowed_process(cache=_cache_for(data, scratch)):
            import matplotlib

            from trainrig.report.page import STYLE
            from trainrig.report.run import predictions_drawn
            from trainrig.tasks import Chart

            applied = self._applied(data, settings, scratch)
            task, source, found = applied.predictor.task, applied.loader.source, applied.found
            with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
                parts = [
                    *predictions_drawn(task, source, found.ids, found.outputs),
                    *task.charts(found.ids, found.outputs),
                ]
                figures = {part.title: part.figure for part in parts if isinstance(part, Chart)}
                if not figures:
                    raise RunError(f"The task {type(task).__name__} draws no figure.")
                if title not in (None, *figures):
                    raise ConfigError(f"no such figure. {suggestion(title, figures)}", "title")
                title = title or next(iter(figures))
                figure = figures[title]
                figure.suptitle(f"{title} (synthetic data)" if source.synthetic else title)
                figure.draw_without_rendering()  # Ticks take on the style as they are made.
        # A notebook shows figures by itself only once pyplot has chosen its backend.
        figure._repr_png_ = partial(_as_png, figure)  # type: ignore[attr-defined]
        return figure

    def _applied(self, data: Any, settings: Mapping[str, Any], scratch: Path) -> "Inference":
        from trainrig.inference.frames import infer_in_memory
        from trainrig.inference.run import load_predictor

        layers = as_layers(as_overrides(_plain(settings)))
        options = reduce(lay_over, layers, {"run": str(self.path), "trust": self.trust})
        config = InferConfig.parse(options)
        return infer_in_memory(load_predictor(config), config, data, scratch)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        if not (self.path / RECORD).is_file():
            return f"<Run {short(self.path)}: deleted>"
        return one_line(f"<Run {short(self.path)}: {_outcome(Folder(self.path).record)}>")

    def _repr_html_(self) -> str:
        import pandas as pd

        record = Folder(self.path).record
        rows = {}
        for split, found in record.get("scores", {}).items():
            rows[split, "model"] = found["metrics"]
            for name, metrics in found["baselines"].items():
                rows[split, f"baseline: {name.replace('_', ' ')}"] = metrics
        table = pd.DataFrame(list(rows.values()), pd.Index(list(rows))).filter(regex="^(?!loss)")
        place = self.path / REPORT if (self.path / REPORT).is_file() else self.path
        lines = "".join(f"<p>{escape(line)}</p>" for line in record.get("summary", ()))
        warnings = "".join(f"<li>{escape(text)}</li>" for text in record.get("warnings", ()))
        return (
            # The classes keep a notebook from setting a label between dollar signs as a formula.
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{escape(_outcome(record, with_score=not lines))}</strong></p>{lines}"
            f"{table.to_html(float_format=measured, na_rep='', border=0) if table.size else ''}"
            f"{f'<p>Warnings:</p><ul>{warnings}</ul>' if warnings else ''}"
            f"<p><code>{escape(str(short(place)))}</code></p></div>"
        )


def _outcome(record: Mapping[str, Any], *, with_score: bool = True) -> str:
    """Say what a run is and how it did, as in `Regression of 'y' by TabM, mae 0.9 on ...`."""
    config, score = record["config"], record["score"]
    target = config["data_loader"]["args"].get("target")
    task, model = (config[key]["type"] for key in ("task", "model"))
    what = f"{task} of {target!r} by {model}" if target else f"{task} by {model}"
    if record["status"] != "finished":
        return f"{what}, {record['status']}"
    split, found = next(iter(record["scores"].items()))
    if (value := found["metrics"].get(score["name"])) is None or not with_score:
        return f"{what}, fitted to {record['data']['records']['train']:,} records"
    kind = f"synthetic {split}" if record["data"]["synthetic"] else split
    value = measured(value, score["unit"])
    return f"{what}, {score['name']} {value} on {found['records']:,} {kind} records"


def _plain(value: Any, key: str = "") -> Any:
    """Return options in the types of a config file, and not those of NumPy or OmegaConf."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_plain(k): _plain(v, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), key)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Sequence):
        return [_plain(item, key) for item in value]
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise ConfigError(
        f"got a {type(value).__name__}, which a stored config cannot hold. Name a class as "
        "{'module': ..., 'type': ..., 'args': {...}}.",
        key,
    )


def _cache_for(data: Any, scratch: Path) -> Path | None:
    return None if isinstance(data, str | os.PathLike | None) else scratch / "cache"


def _as_png(figure: "Figure") -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()
