"""What loggers are told, read back from their own stores."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import trainrig
from support import hide_package, history, read_json, read_rows, run, series_config, train, weights


def scores(trained, split):
    return read_json(trained / "run.json")["scores"][split]["metrics"]


def test_tensorboard_gets_the_settings_and_the_test_scores(series):
    trained = train(*series_config(series), "logger=tensorboard", "optimizer.args.lr=0.02")
    events = EventAccumulator(str(trained / "logs")).Reload()
    assert events.Scalars("test/mae")[-1].value == pytest.approx(scores(trained, "test")["mae"])
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    settings = parse_session_start_info_plugin_data(content).hparams
    assert settings["optimizer.args.lr"].number_value == 0.02


def test_a_logger_that_takes_no_settings_still_gets_the_scores(series):
    logger = "logger={module:lightning_fabric.loggers,type:CSVLogger}"
    trained = train(*series_config(series), logger)
    last = read_rows(next(trained.rglob("metrics.csv")))[-1]
    assert float(last["test/mae"]) == pytest.approx(scores(trained, "test")["mae"])


def test_mlflow_names_its_extra(series):
    config = *series_config(series), "logger=mlflow"
    run("train", *config, before=partial(hide_package, "mlflow")).refused(".[mlflow]")


@pytest.fixture
def store(monkeypatch):
    """Gives the client of the default store, and its only run."""
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def opened():
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').resolve()}")
        (logged,) = client.search_runs([client.get_experiment_by_name("croissant").experiment_id])
        return client, logged

    return opened


@pytest.mark.slow
def test_a_local_mlflow_store_holds_the_whole_run_across_a_resume(series, store):
    config = *series_config(series), "logger=mlflow", "optimizer.args.lr=0.02", "report=true"
    trained = train(*config)
    run("train", f"resume={trained}", "trainer.epochs=5").ok()
    assert {path.name for path in Path().iterdir()} == {"run", "runs", "series", "series.json"}

    client, logged = store()
    id, data = logged.info.run_id, logged.data
    assert (logged.info.status, data.params["optimizer.args.lr"]) == ("FINISHED", "0.02")
    assert (data.params["trainer.epochs"], data.tags["resumed.trainer.epochs"]) == ("3", "5")
    curve = sorted((point.step, point.value) for point in client.get_metric_history(id, "val/mae"))
    assert curve == [(line["step"], line["val/mae"]) for line in history(trained)]
    assert data.metrics["test/mae"] == scores(trained, "test")["mae"]
    Path("fetched").mkdir()
    fetched = Path(client.download_artifacts(id, "", "fetched"))
    assert (fetched / "report.html").read_bytes() == (trained / "report.html").read_bytes()
    assert weights(fetched) == weights(trained)
    assert trainrig.load_model(fetched / "model").recipe.targets == ["height"]


@pytest.mark.slow
def test_a_run_that_diverges_is_failed_in_mlflow(series, store):
    config = *series_config(series), "logger=mlflow", "optimizer=sgd", "optimizer.args.lr=1e30"
    run("train", *config).refused()
    assert store()[1].info.status == "FAILED"


@pytest.mark.slow
def test_mlflows_telemetry_is_off(series, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY", raising=False)
    Path("probe.py").write_text(
        "from trainrig.callbacks import Callback\n"
        "class Probe(Callback):\n"
        "    def on_epoch_end(self, run):\n"
        "        from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY as off\n"
        "        run.log('off', off.get())\n"
    )
    probe = "callbacks.probe={module:probe,type:Probe}"
    assert history(train(*series_config(series), "logger=mlflow", probe))[0]["off"] == 1


@pytest.mark.slow
def test_a_store_that_cannot_be_opened_is_refused(series):
    config = *series_config(series), "logger=mlflow", "logger.args.tracking_uri=nonsense://x"
    run("train", *config).refused("MLflow cannot use its store")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.0.*", "2.1.*"])
def test_the_default_store_lies_in_a_runs_dir_of_any_name(series, tmp_path, version):
    install = "install", "--quiet", "--no-deps", "--target", "other", f"sqlalchemy=={version}"
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    config = *series_config(series), "logger=mlflow", "runs_dir=März 100%25"
    command = [sys.executable, "-m", "trainrig", "train", *config]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "other")}, check=True)
    assert list(Path().rglob("mlflow.db")) == [Path("März 100%25/mlflow.db")]
