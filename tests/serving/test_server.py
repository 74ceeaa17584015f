"""A real server process, with a classifier of curves and a column."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from serving.client import serving
from support import hide_package, infer, read_rows, run, train, write_rows
from trainrig import load_model
from trainrig.errors import ConfigError
from trainrig.serving.messages import Answerer, example_exchange
from trainrig.serving.server import token_for
from trainrig.serving.service import ServerOptions

TOKEN = "correct-horse"
COLOURS = ("red", "<b>green", "blue")


def curve(id):
    random, rows = np.random.RandomState(id), 12 + id % 9
    torque = 5 * (id % 2) + random.rand(rows)
    return {"angle": np.arange(rows).tolist(), "torque": torque.round(3).tolist()}


def record(id):
    return {"id": id, "signal": curve(id), "colour": COLOURS[id % 3]}


def changed(**values):
    """The body of a request whose second record has other values. `...` leaves one out."""
    second = {key: value for key, value in (record(1) | values).items() if value is not ...}
    return json.dumps({"records": [record(0), second]})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (data := folder / "data").mkdir()
    samples = [
        {"id": id, "angle (deg)": angle, "torque (N m)": torque}
        for id in range(32)
        for angle, torque in zip(*curve(id).values(), strict=True)
    ]
    write_rows(data / "samples.csv", samples)
    labels = [{"id": n, "colour": COLOURS[n % 3], "fit": ("ok", "tight")[n % 2]} for n in range(32)]
    write_rows(data / "parts.csv", labels)
    args = (
        f"data_loader.args.data_dir={data}",
        "data_loader.args={inputs:[signal,colour],target:fit}",
    )
    settings = "task=classification", "model=mlp", "trainer.epochs=3", "report=false"
    return train("data_loader=series", *args, *settings, to=folder / "run")


@pytest.fixture(scope="module")
def server(trained):
    with serving(trained, "max_mb=0.2", "max_records=40", token=TOKEN) as started:
        yield started


def test_it_answers_with_the_columns_and_the_values_of_infer(server, trained):
    rows = read_rows(infer(trained, "split=all") / "predictions.csv")
    answer = server.predict([record(id) for id in range(32)])
    for row, found in zip(rows, answer["predictions"], strict=True):
        assert list(found) == [name for name in row if name != "target"]
        assert (found["id"], found["prediction"]) == (int(row["id"]), row["prediction"])
        assert found["probability_ok"] == pytest.approx(float(row["probability_ok"]), abs=1e-6)


def test_a_list_of_rows_is_the_same_as_a_list_per_channel(server):
    rows = np.column_stack(list(curve(3).values())).tolist()
    assert server.predict([record(3) | {"signal": rows}]) == server.predict([record(3)])


def test_it_warns_of_another_unit_and_of_a_key_that_it_does_not_use(server):
    assert server.predict([record(1)])["warnings"] == []
    signal = curve(1) | {"torque": [1000 * value for value in curve(1)["torque"]]}
    unit, key = server.predict([record(1) | {"signal": signal, "color": 1}])["warnings"]
    assert "'torque', lies far outside the training range" in unit
    assert "does not use color" in key


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ('{"records": [', 400, ["not JSON"]),
        (b"\xff\xfe\xfd", 400, ["not JSON"]),
        ("[" * 100_000, 400, ["nested"]),
        ("[]", 422, ["records"]),
        ('{"records": []}', 422, ["no record"]),
        ('{"records": [3]}', 422, ["Record 0"]),
        (changed(signal=...), 422, ["Record 1", "signal"]),
        (changed(signal=None), 422, ["Record 1", "signal"]),
        (changed(signal={"angle": [1, 2]}), 422, ["signal", "torque"]),
        (changed(signal={"angle": [1, 2], "torque": [1, np.nan]}), 422, ["signal", "torque"]),
        (changed(signal={"angle": [1, 2], "torque": [1, None]}), 422, ["signal", "torque"]),
        (changed(signal={"angle": [1] * 12, "torque": [1, 1e300] * 6}), 422, ["signal"]),
        (changed(signal={"angle": [1, 2], "torque": [1, 10**400]}), 422, ["signal"]),
        (changed(signal={"angle": [1, 2], "torque": [1, "x"]}), 422, ["signal"]),
        (changed(signal={"angle": [1, 2, 3], "torque": [1, 2]}), 422, ["signal", "length"]),
        (changed(signal={"angle": [], "torque": []}), 422, ["signal"]),
        (changed(signal=[[1, 2], [3]]), 422, ["signal"]),
        (changed(colour="pink"), 422, ["colour", "pink"]),
        (changed(colour=None), 422, ["colour", "empty"]),
        (changed(colour=["red"]), 422, ["colour"]),
        (changed(id=np.nan), 422, ["'id'"]),
        (changed(note="x" * 200_000), 413, ["200,000 bytes"]),
        (json.dumps({"records": [{}] * 41}), 413, ["41 records", "40"]),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_gets_its_status_and_the_server_lives_on(server, body, status, words):
    found, text = server.ask("/predict", body)
    assert found == status, text
    assert all(word in json.loads(text)["detail"] for word in words), text
    assert server.predict([record(0)])["predictions"]


def test_a_body_of_unstated_size_is_refused_at_the_limit(server):
    assert server.ask("/predict", iter([b" " * 50_000] * 5))[0] == 413


def test_a_client_that_leaves_in_mid_body_does_no_harm(server):
    with server.connect() as connection:
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Length": "1000"}
        connection.request("POST", "/predict", "{", headers)
    assert server.predict([record(0)])["predictions"]


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], "é"])
def test_all_but_health_needs_the_token(server, token):
    assert server.ask("/predict", changed(), token)[0] == 401
    paths = "/model", "/docs", "/openapi.json", "/drift", "/metrics"
    assert {server.ask(path, None, token)[0] for path in paths} == {401}
    assert server.ask("/health", None, token)[0] == 200


def test_sixteen_clients_at_once_get_the_same_answers_as_one(server):
    requests = [[record(id % 32)] for id in range(64)]
    alone = list(map(server.predict, requests))
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(server.predict, requests)) == alone
    assert len({json.dumps(answer) for answer in alone}) == 32


def test_it_describes_this_models_fields_units_and_categories(server):
    fields = json.loads(server.ask("/model")[1])["fields"]
    assert (fields["signal"]["units"], fields["fit"]["required"]) == (["deg", "N m"], False)
    api = json.loads(server.ask("/openapi.json")[1])
    content = api["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]
    schema = content["schema"]["properties"]["records"]["items"]
    assert schema["required"] == ["colour", "signal"]
    assert schema["properties"]["colour"]["enum"] == sorted(COLOURS)
    assert schema["properties"]["signal"]["properties"]["torque"]["description"] == "In N m."
    assert server.predict(content["example"]["records"])["warnings"] == []


@pytest.mark.parametrize("axis", ["time=angle", "sample_rate=50"])
def test_the_example_request_is_as_long_as_the_model_needs(trained, axis):
    data = f"data_loader.args.data_dir={trained.parent / 'data'}", f"data_loader.args.{axis}"
    options = "data_loader.args.target=fit", "task=classification", "model=mlp", "trainer.epochs=1"
    timed = load_model(train("data_loader=series", *data, *options, "report=false"))
    request, answer = example_exchange(Answerer(timed, 1))
    assert timed.predict(request["records"])["prediction"] == answer["predictions"][0]["prediction"]


def test_its_page_loads_nothing_from_elsewhere_and_shows_labels_as_text(server):
    page = server.ask("/docs")[1]
    assert all(word in page for word in ("torque", "N m", "&lt;b&gt;green", "POST /predict"))
    assert not any(word in page for word in ("<script", "http:", "https:", "<b>"))


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        (["prot=1"], {}, "port"),
        (["port=70000"], {}, "port"),
        ([], {"env": {"TRAINRIG_TOKEN": ""}}, "TRAINRIG_TOKEN"),
        ([], {"before": partial(hide_package, "uvicorn")}, ".[serve]"),
    ],
)
def test_a_mistake_in_starting_it_is_refused(trained, settings, options, words):
    run("serve", trained, *settings, **options).refused(words)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "press-4"])
def test_a_host_that_others_can_reach_needs_a_token_or_a_word(host, monkeypatch):
    monkeypatch.delenv("TRAINRIG_TOKEN", raising=False)
    with pytest.raises(ConfigError, match="require_token=false"):
        token_for(ServerOptions(host=host))
    assert token_for(ServerOptions(host=host, require_token=False)) is None
    assert {token_for(ServerOptions(host=own)) for own in ("localhost", "::1", "127.0.0.2")} == {
        None
    }
    monkeypatch.setenv("TRAINRIG_TOKEN", TOKEN)
    assert token_for(ServerOptions(host=host)) == TOKEN


def test_an_open_host_is_refused_before_a_model_is_loaded_or_a_socket_bound():
    run("serve", "no-such-run", "host=0.0.0.0").refused("TRAINRIG_TOKEN", "require_token=false")


def test_a_port_in_use_is_refused(trained):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run("serve", trained, f"port={taken.getsockname()[1]}").refused("Cannot listen")
