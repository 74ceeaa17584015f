"""The credentials in a URL reach the part that needs them, and nothing else."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from support import ROOT, read_json, run, series_config
from trainrig.config.credentials import VARIABLE, restored, set_aside
from trainrig.config.overrides import parse_overrides, with_credentials_aside
from trainrig.errors import ConfigError
from trainrig.formatting import without_credentials
from trainrig.runs.folder import Folder

PASSWORD = "hunter2-Zq"
URL = f"postgresql://ann:{PASSWORD}@db.invalid/runs"
SHOWN = "postgresql://***@db.invalid/runs"
# Like many a library, these parts print their URL, and quote it in their errors.
PARTS = """
import hashlib, pathlib, torch
from lightning_fabric.loggers import CSVLogger
from trainrig.data import FieldTransform

def connect(who, url):
    print("Connecting to", url)
    pathlib.Path(who).write_text(url.encode().hex())

class Tracker(CSVLogger):
    def __init__(self, root_dir, url, fails=False):
        super().__init__(root_dir)
        connect("tracker", url)
        if fails:
            raise OSError(f"No route to {url}")

class Lookup(FieldTransform):
    def __init__(self, field, url):
        super().__init__(field)
        connect("lookup", url)
    def apply(self, values, field):
        return values
"""
TRACKER = "logger.module=parts", "logger.type=Tracker"


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    Path("parts.py").write_text(PARTS)
    monkeypatch.setenv(VARIABLE, "{}")


def received(who):
    url = bytes.fromhex(Path(who).read_text()).decode()
    Path(who).unlink()
    return url


def assert_secret_kept(*results):
    """Search all files in the test's folder, and all that the commands have printed."""
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []
    for result in results:
        assert PASSWORD not in result.out + result.err


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (URL, SHOWN),
        ("mysql+pymysql://ann:p@ss@db:3306/x", "mysql+pymysql://***@db:3306/x"),
        ("postgresql://ann:a/b?c#d e@db/x", "postgresql://***@db/x"),
        ("redis://:pw@db", "redis://***@db"),
        ("https://ghp_token@host/x", "https://***@host/x"),
        ("/here/postgresql:/ann:pw@db/x", "/here/postgresql:/***@db/x"),
        ("db://h/x?user=ann&password=p;w#1&ssl=1", "db://h/x?user=ann&password=***&ssl=1"),
        ("https://h/f?X-Amz-Signature=ab&api_key=c", "https://h/f?X-Amz-Signature=***&api_key=***"),
        ("failed with url: '/api?token=abc'.", "failed with url: '/api?token=***'."),
        ("a=http://u:1@one b=http://u:2@two", "a=http://***@one b=http://***@two"),
        ("postgresql://ann@db/x", None),
        ("https://host:8000/@ann?author=x&tokenizer=y", None),
        ("See http://host:8000. Or ask ann@example.org", None),
        ("sqlite:///runs/a:b@c.db", None),
    ],
)
def test_only_the_credentials_of_a_url_are_hidden(text, shown):
    assert without_credentials(text) == (shown or text)


def test_a_run_stores_no_password_and_takes_it_from_the_command_or_the_environment(series):
    signed = f"https://files.invalid/table?token={PASSWORD}"
    lookup = {"module": "parts", "type": "Lookup"}
    lookup["args"] = {"field": "signal", "url": "${oc.env:SIGNED}"}
    config = *series_config(series, transforms=[lookup]), *TRACKER, f"logger.args.url={URL}"
    first = run("train", *config, "run_dir=run", "report=true", env={"SIGNED": signed}).ok()
    assert (received("tracker"), received("lookup")) == (URL, signed)
    assert read_json("run/run.json")["config"]["logger"]["args"]["url"] == SHOWN
    assert f"Connecting to {SHOWN}" in first.out

    resume = "train", "resume=run", "trust=true", "trainer.epochs=4", "report=false"
    run(*resume, env={"SIGNED": signed}).refused("logger.args.url", SHOWN, "environment")
    assert read_json("run/run.json")["status"] == "finished"
    assert_secret_kept(first)
    again = run(*resume, f"logger.args.url={URL}", env={"ANY_NAME": signed}).ok()
    assert (received("tracker"), received("lookup")) == (URL, signed)
    assert_secret_kept(again)


def test_a_tuning_keeps_the_passwords_of_its_logger_and_its_storage_even_in_a_crash(series):
    storage = f"hydra.sweeper.storage=sqlite:///study.db?password={PASSWORD}"
    sweep = "train", "-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", storage
    logger = *TRACKER, f"logger.args.url={URL}", "logger.args.fails=false,true"
    result = run(*sweep, *series_config(series), *logger, "run_dir=sweep").ok()
    assert f"OSError: No route to {SHOWN}" in result.err
    assert received("tracker") == URL
    assert SHOWN in Path("sweep/best.yaml").read_text()
    assert_secret_kept(result)


@pytest.mark.slow
def test_the_jobs_of_a_launcher_and_their_ranks_get_a_swept_url(series):
    urls = f"logger.args.url={URL},{URL}2"
    launcher = "hydra/launcher=submitit_local", "trainer.devices=2"
    result = run("train", "-m", *series_config(series), *TRACKER, urls, *launcher).ok()
    assert received("tracker") in (URL, f"{URL}2")
    assert_secret_kept(result)


@pytest.mark.slow
def test_mlflow_sends_the_password_to_its_server_and_stores_it_nowhere(series):
    logins = []

    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            self.send_error(403)

    config = *series_config(series), "logger=mlflow"
    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        uri = f"logger.args.tracking_uri=http://ann:{PASSWORD}@127.0.0.1:{server.server_port}"
        refusal = run("train", *config, uri).refused("MLflow cannot use its store")
        server.shutdown()
    assert set(logins) == {f"ann:{PASSWORD}"}

    store = f"logger.args.tracking_uri=sqlite:///store.db?password={PASSWORD}"
    study = f"hydra.sweeper.storage=sqlite:///study.db?password={PASSWORD}"
    tuning = "train", "-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "seed=0,1", study
    result = run(*tuning, *config, store, f"logger.args.tags.db={URL}", "report=true").ok()
    assert list(Path("mlruns").rglob("report.html"))
    assert_secret_kept(refusal, result)


@pytest.mark.parametrize(
    "argument",
    [f"data_loader.args.data_dir={URL}", f"seed={URL}", URL, f"logger=[{URL}", f"resume={URL}"],
    ids=["path", "number", "no key", "syntax", "run"],
)
def test_the_message_for_a_misplaced_url_has_no_password(argument):
    assert_secret_kept(run("train", "data_loader=table", argument).refused("***"))


def test_the_password_in_a_run_of_an_earlier_release_is_not_shown():
    record = read_json(ROOT / "tests/stored/v1/run/run.json")
    record["config"]["logger"] = {"module": "parts", "type": "Tracker", "args": {"url": URL}}
    Path("run.json").write_text(json.dumps(record))
    assert Folder.open(".").record["config"]["logger"]["args"]["url"] == SHOWN


def test_credentials_go_only_to_the_url_that_they_were_given_for():
    assert restored(set_aside({"url": URL})) == {"url": URL}
    with pytest.raises(ConfigError, match="does not store the credentials"):
        restored(SHOWN.replace("db.invalid", "db.invalid.other"))
    with pytest.raises(ConfigError, match=r"second: .* other credentials"):
        set_aside({"first": URL, "second": URL.replace("ann", "bob")})


def test_an_override_means_the_same_with_its_credentials_set_aside():
    typed = "+logger.args={url:'http://a:b,c\\'d@h',owner:me@x,n:[1,2.5,true,null]}"
    (hidden,) = map(with_credentials_aside, parse_overrides([typed]))
    assert "b,c" not in hidden.input_line
    expected = {"url": "http://a:b,c'd@h", "owner": "me@x", "n": [1, 2.5, True, None]}
    assert restored(hidden.value()) == expected
