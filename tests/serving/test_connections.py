"""A served sweep, with clients that stall and a model that can give NaN."""

import json
import socket
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from serving.client import serving
from support import run, series_config, train, write_series
from trainrig import load_model
from trainrig.serving.messages import Answerer

SIGNAL = np.full((16, 2), 12.0)
HEAD = b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n"
MODEL = """
from trainrig.models import MLP

class Rooted(MLP):
    def forward(self, signal):
        return super().forward(signal) + 0 * (signal.amin((1, 2))[:, None] + 100).sqrt()
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    home = tmp_path_factory.mktemp("sweep")
    (home / "rooted.py").write_text(MODEL)
    config = *series_config(write_series(home / "series"), home / "c.json"), "trainer.epochs=1"
    model = "model.module=rooted", "model.type=Rooted"
    run("train", "-m", *config, *model, "seed=0,1", "run_dir=sweep", cwd=home).ok()
    return home / "sweep"


@pytest.fixture(scope="module")
def server(sweep):
    with serving(sweep, "trust=true", "idle_seconds=2") as started:
        yield started


def connected(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def read_to_end(connection):
    received = b""
    with suppress(ConnectionResetError):
        while part := connection.recv(2**16):
            received += part
    return received


def test_a_sweep_is_served_as_the_mean_of_its_runs(server, sweep):
    (found,) = server.predict([{"signal": SIGNAL.tolist()}])["predictions"]
    each = [load_model(sweep / job, trust=True).predict({"signal": SIGNAL}) for job in "01"]
    first, second = (own["prediction"].item() for own in each)
    assert first != pytest.approx(second)
    assert found["prediction"] == pytest.approx((first + second) / 2)


def test_a_prediction_that_is_no_number_is_refused_by_its_record(server):
    records = [{"signal": SIGNAL.tolist()}, {"signal": (-1000 * SIGNAL).tolist()}]
    status, text = server.ask("/predict", json.dumps({"records": records}))
    assert status == 422
    assert "Record 1: its prediction is NaN" in json.loads(text)["detail"]


def test_a_score_that_overflows_is_never_answered_as_normal(series):
    table = "data_loader=table", f"data_loader.args.data_dir={series / 'table.csv'}"
    trained = train(*table, "data_loader.args.inputs=[height]", "task=anomaly", "report=false")
    records = [{"height": height} for height in (10.5, 3e38, 1e300)]
    answer = Answerer(load_model(trained), 10).answer(records)
    assert json.dumps(answer, allow_nan=False)
    assert [found["is_anomaly"] for found in answer["predictions"]] == [False, True, True]


def test_256_connections_that_stall_time_out_and_others_are_served(server):
    after_an_answer = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nG"
    beginnings = [HEAD + b"{", after_an_answer, HEAD[:20], *[b""] * 253]
    with ExitStack() as stack:
        stalled = []
        for beginning in beginnings:
            stalled.append(stack.enter_context(connected(server)))
            stalled[-1].sendall(beginning)
            if beginning is after_an_answer:  # Once all are open, it would get 503.
                stalled[-1].recv(1, socket.MSG_PEEK)
        statuses = [read_to_end(connection)[9:12] for connection in stalled]
        assert statuses == [b"408", b"200", *[b""] * 254]
        assert server.predict([{"signal": SIGNAL.tolist()}])["predictions"]


def test_a_head_that_trickles_in_times_out_too(server):
    with connected(server) as connection, pytest.raises(ConnectionError):
        connection.settimeout(0.2)
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: ")
        for _ in range(150):
            connection.sendall(b"a")
            with suppress(TimeoutError):
                connection.recv(1)
