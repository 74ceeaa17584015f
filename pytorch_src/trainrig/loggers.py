"""Loggers beyond those of Lightning Fabric."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from lightning_fabric.loggers import Logger

from trainrig.errors import ConfigError
from trainrig.formatting import without_credentials
from trainrig.predictor.storage import CODE, load_model
from trainrig.runs.folder import CONFIG, RECORD, REPORT, Folder
from trainrig.terminal import log

__all__ = ["MLflowLogger"]

DATABASE, ARTIFACTS = "mlflow.db", "mlflow-artifacts"
SECONDS_BETWEEN_WRITES = 5.0
LONGEST_NAME, LONGEST_VALUE = 250, 6000
STATUSES = {"success": "FINISHED", "failed": "FAILED"}


class MLflowLogger(Logger):
    """Records a run's options, curves, scores, report and model in MLflow.

    `tracking_uri` defaults to `MLFLOW_TRACKING_URI`, else to a SQLite file in `runs_dir`.
    `experiment` defaults to the run's `name`. A resume goes on in the same MLflow run.

    The user's code in `model/code` is uploaded only with `include_code`, and a model that holds
    training records only with `include_records`.
    """

    def __init__(
        self,
        root_dir: str,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        tags: dict[str, str | float] | None = None,
        include_code: bool = False,
        include_records: bool = False,
    ) -> None:
        # MLflow reads these as it is imported. It would otherwise report its use to its makers.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "1")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        import mlflow

        self._folder, self._entities = Folder(Path(root_dir)), mlflow.entities
        record = self._folder.record
        self._experiment = experiment or record["config"]["name"]
        self._include_code, self._include_records = include_code, include_records
        self._pending: list[Any] = []
        self._written_at, self._is_lost = time.monotonic(), False
        home, artifacts = Path(record["config"]["runs_dir"]), None
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        try:
            with ExitStack() as stack:
                if not uri:
                    uri = _sqlite_url(home / DATABASE)
                    artifacts = (home / ARTIFACTS).as_uri()
                    home.mkdir(parents=True, exist_ok=True)
                    # The jobs of a sweep may all come to create the tables at once.
                    stack.enter_context(FileLock(home / f".{DATABASE}.lock"))
                self._client = mlflow.MlflowClient(uri)
                self._run_id = self._earlier_run(record) or self._new_run(record, artifacts, tags)
        except Exception as error:  # Each kind of store has errors of its own.
            cause = _first_line(error)
            raise ConfigError(f"MLflow cannot use its store: {cause}", "logger") from error
        self._folder.note(mlflow_run_id=self._run_id)
        log.info(f"MLflow: experiment {self._experiment} in {without_credentials(uri)}")

    @property
    def name(self) -> str:
        return self._experiment

    @property
    def version(self) -> str:
        return self._run_id

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """MLflow cannot change a parameter, so a value that a resume has changed becomes a tag."""
        texts = {_valid(key): str(value)[:LONGEST_VALUE] for key, value in params.items()}
        with self._tolerating():
            known = self._client.get_run(self._run_id).data.params
            new = [self._entities.Param(k, text) for k, text in texts.items() if k not in known]
            changed = [
                self._entities.RunTag(f"resumed.{key}", text)
                for key, text in texts.items()
                if known.get(key, text) != text
            ]
            self._client.log_batch(self._run_id, params=new, tags=changed)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        now = int(time.time() * 1000)
        self._pending += [
            self._entities.Metric(_valid(key), float(value), now, step or 0)
            for key, value in metrics.items()
        ]
        if time.monotonic() > self._written_at + SECONDS_BETWEEN_WRITES:
            self.save()

    def save(self) -> None:
        pending, self._pending = self._pending, []
        with self._tolerating():
            self._client.log_batch(self._run_id, metrics=pending)
        self._written_at = time.monotonic()

    def finalize(self, status: str) -> None:
        self.save()
        folder = self._folder.path
        with self._tolerating():
            for name in (CONFIG, RECORD, REPORT):
                if (folder / name).is_file():
                    self._client.log_artifact(self._run_id, str(folder / name))
            for path in self._model_files():
                place = path.parent.relative_to(folder).as_posix()
                self._client.log_artifact(self._run_id, str(path), place)
        with self._tolerating():
            was_stopped = self._folder.record["status"] == "stopped"
            self._client.set_terminated(self._run_id, "KILLED" if was_stopped else STATUSES[status])

    def _model_files(self) -> list[Path]:
        """Return the files of `model/` that may leave the machine."""
        model = self._folder.path / "model"
        files = [path for path in model.glob("*") if path.is_file()]
        # This run is the process's own, so its code is trusted.
        if files and not self._include_records and load_model(model, trust=True).holds_records:
            log.info(
                "The model holds training records, so it is not sent to MLflow without "
                "logger.args.include_records=true."
            )
            return []
        if self._include_code:
            files += (model / CODE).rglob("*.py")
        elif (model / CODE).is_dir():
            log.info("Your code is not sent to MLflow without logger.args.include_code=true.")
        return files

    def _earlier_run(self, record: Mapping[str, Any]) -> str | None:
        """Return the run that this folder was logged to before a resume, if the store has it."""
        from mlflow.exceptions import MlflowException

        if run_id := record.get("mlflow_run_id"):
            with suppress(MlflowException):
                self._client.update_run(run_id, status="RUNNING")
                return run_id
        return None

    def _new_run(self, record: Mapping[str, Any], artifacts: str | None, tags: Any) -> str:
        client, path = self._client, self._folder.path
        if found := client.get_experiment_by_name(self._experiment):
            experiment = found.experiment_id
        else:
            experiment = client.create_experiment(self._experiment, artifacts)
        own = {
            "run_dir": path,
            **{key: record["data"][key] for key in ("fingerprint", "synthetic")},
        }
        tags = {f"trainrig.{key}": value for key, value in own.items()} | (tags or {})
        name = f"{path.parent.name}/{path.name}" if path.name.isdecimal() else path.name
        texts = {_valid(key): without_credentials(str(value)) for key, value in tags.items()}
        return client.create_run(experiment, tags=texts, run_name=name).info.run_id

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        """A store that fails must not end a training, whose own folder holds all of this."""
        try:
            yield
        except Exception as error:
            if not self._is_lost:
                log.warning(f"MLflow's record of this run is incomplete: {_first_line(error)}")
            self._is_lost = True


def _sqlite_url(path: Path) -> str:
    """SQLAlchemy 2.1 unquotes the path in a URL and 2.0 does not, so it writes the URL itself."""
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


def _valid(name: str) -> str:
    """Return a name that MLflow accepts, and does not read as a path that leads elsewhere."""
    return re.sub(r"[^\w./ -]|^[./]|(?<=/)[./]|/$", "_", name[:LONGEST_NAME])


def _first_line(error: Exception) -> str:
    return without_credentials(str(error).strip().partition("\n")[0])
