"""SIGHUP, `/metrics` and `/drift`, on one server whose model is a link."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from serving.client import metrics_in, serving
from support import ROOT, run, train
from trainrig import load_model
from trainrig.config.schema import InferConfig
from trainrig.predictor.storage import identify, save_model
from trainrig.serving.service import ServerOptions, Service

PART = {"pressure": 900, "cooling_time": 18}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("reloaded")
    run("demo", "table", home / "parts", "--records", "200").ok()
    options = "data_loader=table", f"data_loader.args.data_dir={home / 'parts'}", "report=false"
    options += "data_loader.args.target=weight", "model=mlp", "trainer.epochs=1"
    train(*options, "data_loader.args.inputs=[pressure]", to=home / "old")
    train(*options, "data_loader.args.inputs=[pressure,cooling_time]", to=home / "new")
    return home


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


@pytest.fixture(scope="module")
def started(home):
    point(home / "live", home / "old")
    with serving(home / "live", "drift_records=60") as server:
        yield server


@pytest.fixture
def server(started, home):
    point(home / "live", home / "old")
    started.reload()
    return started


def test_the_answers_the_description_and_the_drift_follow_a_link_that_was_moved(server, home):
    server.predict([PART] * 5)
    assert "cooling_time" not in server.ask("/docs")[1]
    point(home / "live", home / "new")
    described, digest = server.reload(), identify(home / "new")["digest"]
    assert (described["digest"], described["reload_error"]) == (digest, None)
    assert all("cooling_time" in server.ask(path)[1] for path in ("/docs", "/openapi.json"))
    assert (server.get("/drift")["records"], server.get("/drift")["model"]) == (0, digest)
    assert [name for name in metrics_in(server) if "model_info" in name] == [f"model_info {digest}"]
    (found,) = server.predict([PART])["predictions"]
    assert found["prediction"] == pytest.approx(
        load_model(home / "new").predict(PART)["prediction"]
    )


def cut_short(model):
    weights = model / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])


def with_nan_weights(model):
    predictor = load_model(model)
    for parameter in predictor.parameters():
        parameter.data.fill_(np.nan)
    save_model(predictor, model)


def with_own_code(model, module="mine", more=""):
    (model / "code").mkdir(exist_ok=True)
    source = f"open({str(model / 'ran')!r}, 'w')\nfrom trainrig.models import MLP\n"
    (model / "code" / f"{module}.py").write_text(source + more)
    description = json.loads((model / "model.json").read_text())
    description["model"]["module"] = module
    (model / "model.json").write_text(json.dumps(description))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (shutil.rmtree, "neither a run nor a model"),
        (cut_short, "Cannot load the weights"),
        (with_nan_weights, "cannot answer its example"),
        (with_own_code, "trust=true"),
    ],
)
def test_a_model_that_fails_leaves_the_old_one_serving_and_says_why(server, home, spoil, words):
    answer, failures = server.predict([PART]), metrics_in(server)["reloads_total failed"]
    model = Path(shutil.copytree(home / "new" / "model", "model")).resolve()
    spoil(model)
    point(home / "live", model)
    described = server.reload()
    assert described["digest"] == identify(home / "old")["digest"]
    assert words in described["reload_error"]
    assert words in server.command._streams[1].read_text()
    assert server.predict([PART]) == answer
    assert metrics_in(server)["reloads_total failed"] == failures + 1
    assert not (model / "ran").exists()


def test_a_trusted_model_whose_module_has_changed_is_not_run_with_the_old_code(home, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, factor in (("first", 1), ("second", 2)):
        model = Path(shutil.copytree(home / "old" / "model", name)).resolve()
        with_own_code(model, "scaled_for_reload", f"FACTOR = {factor}\n")
    point(Path("live"), "first")
    service = Service(InferConfig(run="live", trust=True), ServerOptions())
    point(Path("live"), "second")
    service.reload()
    assert service.model.digest == identify("first")["digest"]
    assert "scaled_for_reload.py has changed" in service.reload_error


def test_metrics_count_requests_under_labels_that_no_client_chooses(server):
    before = metrics_in(server)
    server.predict([PART] * 3)
    assert server.ask("/predict", "{")[0] == 400
    assert {server.ask(f"/nothing/{n}")[0] for n in range(2)} == {404}
    after = metrics_in(server)
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    assert gained["requests_total /predict 200"] == gained["requests_total /predict 400"] == 1
    assert gained["requests_total other 404"] == gained["request_seconds_count /predict"] == 2
    assert gained["records_total"] == 3
    assert not any("nothing" in name for name in after)


def test_drift_is_judged_on_the_latest_records_only(server):
    pressures = np.random.RandomState(0).normal(900, 80, 60)
    server.predict([{"pressure": value + 200} for value in pressures])
    drift, found = server.get("/drift"), metrics_in(server)
    assert (drift["found"], drift["causes"][0]["name"]) == (True, "pressure")
    assert (found["drift"], found["drift_cause higher pressure"]) == (1, 1)
    server.predict([{"pressure": value} for value in pressures])
    drift, found = server.get("/drift"), metrics_in(server)
    assert (drift["found"], drift["records"], found["drift"]) == (False, 60, 0)
    assert not any("drift_cause" in name for name in found)


@pytest.mark.parametrize("stored", ["table-v1", "formats-v2/anomaly", "tasks-v2/ensemble"])
def test_a_model_of_an_earlier_release_serves_and_says_that_it_has_no_summary(stored):
    config = InferConfig(run=str(ROOT / "tests/stored" / stored / "run"))
    service = Service(config, ServerOptions())
    request, expected = service.model.example
    assert json.loads(service.answer(json.dumps(request).encode())) == expected
    drift = service.drift()
    assert (drift["found"], drift["status"]) == (None, "no_summary")
    assert "no summary" in drift["message"]
    assert b"trainrig_drift NaN" in service.exposition()
