"""`serve log=DIR`: what the log keeps, and that `data=DIR` reads it."""

import json
import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
import pytest

from serving.client import metrics_in, serving
from support import ROOT, infer, read_json, read_rows, run, train, write_rows
from trainrig import Run, load_model
from trainrig.config.schema import InferConfig
from trainrig.datasets.series import SeriesDataLoader
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import ConfigError, DataError
from trainrig.io.tables import read_table
from trainrig.serving.log import open_log
from trainrig.serving.messages import Refusal
from trainrig.serving.service import ServerOptions, Service


def row(n):
    """A row as a German spreadsheet writes it, with a code that is no number."""
    cells = {"width": f"{n % 7},5", "made": f"{n % 28 + 1:02}/03/2024", "tool": f"00{n % 2}"}
    return cells | {"depth": "-999" if n % 9 == 4 else str(n % 5)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("logged")
    rows = [{"serial": n, **row(n), "prediction": n % 7 + n % 5} for n in range(40)]
    lines = [";".join(map(str, cells)) for cells in (rows[0], *(r.values() for r in rows))]
    (home / "parts.csv").write_text("\n".join(lines), encoding="utf-16")
    args = "id_column:serial,target:prediction,encoding:utf-16,missing_values:[-999]"
    data = f"data_loader.args.data_dir={home / 'parts.csv'}", f"data_loader.args={{{args}}}"
    options = "data_loader.args.fill_missing=true", "model=mlp", "trainer.epochs=1", "report=false"
    return train("data_loader=table", *data, *options, to=home / "run")


@contextmanager
def logging_to(folder, trained, megabytes=1.0):
    """Yield a function that answers records as the server does, in this process."""
    service = Service(InferConfig(run=str(trained)), ServerOptions(log=folder))
    with open_log(Path(folder), round(megabytes * 1e6)) as service.log:
        yield lambda records: json.loads(service.answer(json.dumps({"records": records}).encode()))


def logged_ids(folder="log"):
    return read_table(Path(folder), ["id"]).ids.tolist()


def test_infer_gives_the_served_answers_whatever_the_training_files_looked_like(trained):
    with logging_to("log", trained) as ask:
        named = ask([row(n) | {"id": f"P{n}", "line": "A"} for n in range(9)])["predictions"]
        others = ask([row(9), row(10) | {"serial": 77}, row(9)])["predictions"]
        out = infer(trained, "data=log")
    assert others[1]["id"] == 77
    assert others[0]["id"] != others[2]["id"]
    rows = read_rows(out / "predictions.csv")
    assert [r["id"] for r in rows] == [str(answer["id"]) for answer in named + others]
    served = [answer["prediction"] for answer in named + others]
    assert [float(r["prediction"]) for r in rows] == pytest.approx(served, rel=1e-5)
    # The target is called `prediction`, as the answer is, and the log must not seem to have it.
    assert read_json(out / "metrics.json")["metrics"] == {}

    line = json.loads(Path("log/trainrig-log-000001.jsonl").read_text().splitlines()[4])
    made = "2024-03-05T00:00:00.000000Z"
    assert line["record"] == {"width": 4.5, "made": made, "tool": "000", "depth": None, "line": "A"}
    assert line["answer"] == {"prediction": named[4]["prediction"]}
    assert line["model"] == read_json(out / "run.json")["model"]["digest"]
    assert abs(np.datetime64(line["time"][:-1]) - np.datetime64("now")) < np.timedelta64(1, "h")


def test_a_table_in_the_log_trains_on_the_labels_of_the_feedback_alone(trained):
    with logging_to("log", trained) as ask:
        ask([row(n) | {"id": n} for n in range(30)])
    lines = ["serial,prediction", *(f"{n},{1 + n % 2}" for n in range(20))]
    Path("feedback.csv").write_text("\n".join(lines), encoding="utf-16")
    options = "data=log", "feedback=feedback.csv", "trainer.epochs=1", "report=false"
    tuned = train(f"init_from={trained}", *options, to="tuned")
    args = "id_column:serial,fill_missing:true,encoding:utf-16"
    named = "target=prediction", f"data_loader.args={{{args}}}"
    for new in (tuned, train(*named, "model=mlp", *options, to="anew")):
        assert sorted(id for ids in read_json(new / "splits.json").values() for id in ids) == [
            *range(20)
        ]
        inputs = read_json(new / "model/model.json")["recipe"]["inputs"]
        assert sorted(inputs) == sorted(row(0))
    assert load_model(new).scaling.categories("prediction") == [1, 2]


@pytest.mark.parametrize("data", ["log", "log/trainrig-log-000001.jsonl"])
def test_neither_the_answers_nor_the_time_become_inputs(data):
    anomaly = ROOT / "tests/stored/tasks-v2/anomaly_table/run"
    service = Service(InferConfig(run=str(anomaly)), ServerOptions())
    record = service.model.example[0]["records"][0]
    with logging_to("log", anomaly) as ask:
        ask([record | {"grade": n % 2} for n in range(5)])
    loader = TableDataLoader(data, target="grade")
    assert loader.options.input_names == list(record)
    assert set(loader.source.columns) - set(record) == {
        "id",
        "grade",
        "logged_at",
        "logged_is_anomaly",
    }


@pytest.mark.parametrize("stored", ["table-v1", "formats-v2/anomaly", "formats-v2/rocket"])
def test_a_model_of_an_earlier_release_reads_its_own_log(stored):
    old = ROOT / "tests/stored" / stored / "run"
    request = Service(InferConfig(run=str(old)), ServerOptions()).model.example[0]
    with logging_to("log", old) as ask:
        (served,) = ask(request["records"])["predictions"]
    (found,) = Run(old).predict("log").to_dict("records")
    assert {name: found[name] for name in served} == pytest.approx(
        {name: np.nan if value is None else value for name, value in served.items()}, nan_ok=True
    )


def test_a_repeated_request_counts_once_and_a_part_measured_again_takes_its_id(trained):
    with logging_to("log", trained) as ask:
        for id, n in [("A", 1), (7, 2), ("A", 1), ("007", 3), ("7~1", 5)]:
            ask([row(n) | {"id": id}])
    table = read_table(Path("log"), ["id"])
    widths = dict(zip(table.ids, table.columns["width"], strict=True))
    assert widths == {"A": 1.5, "7~2": 2.5, "007": 3.5, "7~1": 5.5}


def test_no_request_makes_the_log_unreadable(trained):
    odd = [{"note": "\ud800\n"}, {"note": 10**30}, {"note": {"a": []}}, {"logged_at": 1, "ID": 2}]
    with logging_to("log", trained) as ask:
        ask([row(n) | more | {"id": n} for n, more in enumerate(odd)])
        for id in ("", "a\nb", "\ud800", "x" * 201):
            with pytest.raises(Refusal, match=r"Record 1: .*'id'"):
                ask([row(0), row(1) | {"id": id}])
        with pytest.raises(Refusal, match=r"Record 1: .*'wide' in column 'width'"):
            ask([row(0), row(1) | {"width": "wide"}])
    assert logged_ids() == [0, 1, 2, 3]


def test_a_line_that_was_cut_short_at_any_byte_is_no_record_and_spoils_no_later_one(trained):
    with logging_to("log", trained) as ask:
        ask([row(n) | {"id": n} for n in range(2)])
    file = Path("log/trainrig-log-000001.jsonl")
    content = file.read_bytes()
    for size in range(len(content) - 1, content.index(b"\n"), -17):
        file.write_bytes(content[:size])
        assert logged_ids() == [0]
    with logging_to("log", trained) as ask:
        ask([row(2) | {"id": 2}])
    assert logged_ids() == [0, 2]
    file.write_bytes(b"{broken\n" + content)
    with pytest.raises(DataError, match=r"000001\.jsonl, line 1"):
        logged_ids()


def test_it_is_private_and_bounded_and_deletes_only_its_own_oldest_records(trained):
    Path("log").mkdir(0o755)
    with logging_to("log", trained, megabytes=0.02) as ask:
        others = [Path("log", name) for name in ("feedback.csv", "trainrig-log-000000.jsonl.bak")]
        for other in others:
            other.write_text("id,result\n1,OK\n")
        for start in range(0, 150, 50):
            ask([row(n) | {"id": n} for n in range(start, start + 50)])
    files = list(Path("log").glob("*.jsonl"))
    assert 0.9 * 20_000 < sum(file.stat().st_size for file in files) <= 20_000
    ids = TableDataLoader("log").source.ids.tolist()
    assert ids == list(range(ids[0], 150))
    assert all(other.exists() for other in others)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (Path("log"), *files)} == {0}
    with pytest.raises(ConfigError, match=r"log_mb: .*would delete"), open_log(Path("log"), 10_000):
        pass


def test_a_folder_with_other_data_and_a_format_without_a_log_are_refused(trained):
    with pytest.raises(ConfigError, match=r"parts\.csv"), open_log(trained.parent, 10**6):
        pass
    force = ROOT / "tests/stored/formats-v2/rddac_force/run"
    run("serve", force, "log=log").refused("log", "tables and curves")
    assert not Path("log").exists()


def test_curves_keep_their_units_and_rate_and_channels_may_change_with_the_model():
    wave = np.sin(np.arange(40) / 3)
    samples = [
        {"id": id, "Motor_DE (g)": id + value, "fan (A)": value}
        for id in range(12)
        for value in wave
    ]
    write_rows("samples.csv", samples)
    options = "data_loader=series", "data_loader.args.data_dir=samples.csv", "task=anomaly"
    options += "data_loader.args.sample_rate=50", "model=distances", "report=false"
    both = train(*options, "data_loader.args.channels={drive:'*_DE',fan:fan}", to="both")
    one = train(*options, "data_loader.args.channels={drive:'*_DE'}", to="one")
    with logging_to("log", both) as ask:
        curve = {"Motor_DE": wave.tolist(), "fan": (2 * wave).tolist()}
        (served,) = ask([{"id": "a", "signal": curve}])["predictions"]
    with logging_to("log", one) as ask:
        ask([{"id": "b", "signal": wave[::-1].tolist()}])

    source = SeriesDataLoader("log").source
    field = source.fields["signal"]
    assert (field.channels, field.units, source.curves.rate) == (("drive",), ("g",), 50)
    assert source.read(1, ["signal"])["signal"][:, 0].tolist() == wave[::-1].tolist()
    out = infer(both, "data=log", "data_loader.args.on_error=skip")
    (found,) = read_rows(out / "predictions.csv")
    assert float(found["anomaly_score"]) == pytest.approx(served["anomaly_score"], rel=1e-5)
    assert "'fan'" in read_json(out / "run.json")["data"]["skipped_records"]["b"]


def test_a_full_disk_stops_no_answer_and_a_kill_loses_no_answered_record(trained, tmp_path):
    log = tmp_path / "log"
    with serving(trained, f"log={log}", survives=False) as server:
        pid = server.command.process.pid
        with pytest.raises(ConfigError, match="another server"), open_log(log, 10**6):
            pass
        server.predict([row(0) | {"id": "before"}])
        # No file can grow, not even the one that the server's warnings go to.
        room = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, room[1]))
        assert len(server.predict([row(n) | {"id": "lost"} for n in range(3)])["predictions"]) == 3
        size = (log / "trainrig-log-000001.jsonl").stat().st_size
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size + 20, room[1]))
        server.predict([row(1) | {"id": "half"}])
        resource.prlimit(pid, resource.RLIMIT_FSIZE, room)
        found = metrics_in(server)
        assert (found["log_faults_total"], found["log_records_total"]) == (4, 1)

        answered = ["before"]

        def send(client):
            with suppress(OSError, HTTPException):
                while True:
                    answer = server.predict([row(client)] * 10)
                    answered.extend(own["id"] for own in answer["predictions"])

        with ThreadPoolExecutor(4) as clients:
            sent = clients.map(send, range(4))
            server.command.wait_for(lambda: len(answered) > 50)
            assert set(answered) <= set(logged_ids(log))
            os.kill(pid, signal.SIGKILL)
        list(sent)
    assert set(answered) <= set(logged_ids(log)) - {"lost", "half"}
    with open_log(log, 10**6):
        pass
